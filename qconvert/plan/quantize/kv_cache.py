"""--kv-cache fp8: a scale for each attention layer's keys, and one for its values."""

import math
import re
import struct
from dataclasses import replace

from qconvert.errors import InputError
from qconvert.inputs.calibration_file import Calibration
from qconvert.io.header import Tensor
from qconvert.layouts.common.reader_and_writer import Writer
from qconvert.models.model import Model
from qconvert.models.names import layer_in
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import BF16, E4M3, F16, F32
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE
from qconvert.weights.weight import Extra

_CACHE_SCALE = re.compile(r"(?P<attention>.*?)(?:\.[kv]_proj|\.attn)?\.(?P<side>[kv])_scale", re.DOTALL)
# Config keys by which some layers read the cache that another wrote.
_SHARING_KEYS = ("num_kv_shared_layers", "use_cla", "kv_source_layers")
_LEAST_NORMAL_F16 = 2**-14
_BF16_EPSILON = 2**-7


def with_cache_scales(operations: Operations, source: StoredModel, request: Request, writer: Writer) -> Operations:
    """Returns the operations with each attention layer's two scales, which the calibration has measured.

    They are written with the first of the layer's weights, so they land in its shard.
    """
    calibration = _measurements(source, request)
    _require_sharing_layers(source.model, calibration)
    unplaced = dict(calibration.cache)
    like = list(operations.like)
    for place, name in enumerate(operations.names):
        attention = name.rsplit(".", 2)[0]
        if attention not in unplaced:
            continue
        pairs = zip(writer.cache_scales(attention), unplaced.pop(attention), strict=True)
        extras = tuple(Extra(tensor, "other", _scale_bytes(tensor, amax, request)) for tensor, amax in pairs)
        target = like[place].target
        like[place] = replace(like[place], target=target._replace(extras=target.extras + extras))
    if unplaced:
        raise InputError(
            f"{calibration.label} has the keys of {min(unplaced)}, which this model lacks. Calibrate again."
        )
    return replace(operations, like=like)


def _measurements(source: StoredModel, request: Request) -> Calibration:
    """Returns the calibration. Raises InputError if the model has no such cache, or that was not measured."""
    if source.model.count("kv_lora_rank"):
        raise InputError(f"--kv-cache does not apply to {source.checkpoint.label}, whose cache holds latent vectors.")
    calibration = request.calibration
    if calibration is None or not calibration.cache:
        lack = f"{calibration.label} has no keys or values" if calibration else "there is no --calibration"
        raise InputError(f"--kv-cache needs measured scales, and {lack}. Run `qconvert calibrate` on this model.")
    return calibration


def measured_cache_scale(tensor: Tensor, request: Request) -> bytes | None:
    """Returns the bytes for a template's key or value scale. None if it is no such scale, or was not measured."""
    match = _CACHE_SCALE.fullmatch(tensor.name)
    if not (match and request.calibration and tensor.dtype in (F32.dtype, F16.dtype, BF16.dtype)):
        return None
    cache = request.calibration.cache
    # A model's own attention module may be called `attn`, as an engine's inner one is.
    maxima = cache.get(match["attention"]) or cache.get(tensor.name.rpartition(".")[0])
    if maxima is None:
        return None
    key_amax, value_amax = maxima
    return _scale_bytes(tensor, key_amax if match["side"] == "k" else value_amax, request)


def _scale_bytes(tensor: Tensor, amax: float, request: Request) -> bytes:
    """Returns the content of a scale's tensor. Where there is a scale for each head, they all get the layer's."""
    scale = max(amax * 2**request.rule.margin / E4M3.largest, ZERO_BLOCK_SCALE)
    if tensor.dtype == F16.dtype:
        content = struct.pack("<e", min(max(scale, _LEAST_NORMAL_F16), F16.largest))
    elif tensor.dtype == BF16.dtype:  # rounded up, so that it still covers the largest value
        content = struct.pack("<f", scale * (1 + _BF16_EPSILON))[2:]
    else:
        content = struct.pack("<f", scale)
    return content * math.prod(tensor.shape)


def _shares_caches(model: Model) -> bool:
    for section in (model.config, *model.config.values()):
        if isinstance(section, dict) and any(map(section.get, _SHARING_KEYS)):
            return True
    return False


def _require_sharing_layers(model: Model, calibration: Calibration) -> None:
    """Raises InputError if a layer that reads another's cache has no measurements.

    An engine decodes a shared cache by the reading layer's own scales, and by 1.0 if that layer has none.
    """
    if not _shares_caches(model):
        return
    measured = {(layer.parent, layer.inner) for layer in map(layer_in, calibration.cache) if layer}
    for name in model.shapes:
        attention = name.rsplit(".", 2)[0]
        layer = layer_in(attention)
        if layer and (layer.parent, layer.inner) in measured and attention not in calibration.cache:
            raise InputError(
                f"{attention} shares another layer's KV cache, and {calibration.label} has no keys or values for it. "
                "Run `qconvert calibrate` again, or leave --kv-cache out."
            )
