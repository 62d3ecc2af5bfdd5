"""--kv-cache fp8: a scale for each attention layer's keys, and one for its values."""

import struct
from dataclasses import replace

from qconvert.errors import InputError
from qconvert.layouts.base import Writer
from qconvert.layouts.weight import Extra
from qconvert.plan.alike import Operations
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import E4M3
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE


def with_cache_scales(operations: Operations, source: StoredModel, request: Request, writer: Writer) -> Operations:
    """Each layer's pair is written with the first of its weights, so it lands in that shard."""
    calibration, model = request.calibration, source.model
    if model.count("kv_lora_rank"):
        raise InputError(f"--kv-cache does not apply to {source.checkpoint.label}, whose cache holds latent vectors.")
    if calibration is None or not calibration.cache:
        lack = f"{calibration.label} has no keys or values" if calibration else "there is no --calibration"
        raise InputError(f"--kv-cache needs measured scales, and {lack}. Run `qconvert calibrate` on this model.")
    left, like = dict(calibration.cache), list(operations.like)
    for place, name in enumerate(operations.names):
        if maxima := left.pop(attention := name.rsplit(".", 2)[0], None):
            scales = (max(amax * 2**request.rule.margin / E4M3.largest, ZERO_BLOCK_SCALE) for amax in maxima)
            pairs = zip(writer.cache_scales(attention), scales, strict=True)
            extras = tuple(Extra(tensor, "other", struct.pack("<f", scale)) for tensor, scale in pairs)
            target = like[place].target
            like[place] = replace(like[place], target=target._replace(extras=target.extras + extras))
    if left:
        raise InputError(f"{calibration.label} has the keys of {min(left)}, which this model lacks. Calibrate again.")
    return replace(operations, like=like)
