"""--kv-cache fp8: a scale for each attention layer's keys, and one for its values."""

import math
import re
import struct
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from qconvert.errors import InputError
from qconvert.inputs.calibration_file import Calibration
from qconvert.io.header import Tensor
from qconvert.layouts.common.reader_and_writer import Writer
from qconvert.models.model import Model
from qconvert.models.names import layer_in
from qconvert.models.roles import Role
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import InScheme, Operation
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import BF16, E4M3, F16, F32
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE
from qconvert.schemes.scheme import TENSOR, Scheme
from qconvert.weights.weight import Extra

CACHE_SCHEME = Scheme(E4M3, TENSOR)

# The weight that makes the queries of a self-attention module. A layer that shares a cache has no other.
_QUERY_WEIGHT = re.compile(
    r"(?P<attention>.+\.(?:self_?)?(?:attn|attention|mixer))"
    r"\.(?:q_proj|qkv_proj|qkv|query|query_key_value|c_attn|[Ww]qkv|wq|W_pack|att_proj)\.weight",
    re.DOTALL,
)
# No check passes a negative scale, so this could never be published.
_PLACEHOLDER = struct.pack("<f", -1.0)
_CALIBRATE_FIRST = "Run `qconvert calibrate` on this model, and give its file as --calibration."
_CACHE_SCALE = re.compile(r"(?P<attention>.*?)(?:\.[kv]_proj|\.attn)?\.(?P<side>[kv])_scale", re.DOTALL)
# Config keys by which some layers read the cache that another wrote.
_SHARING_KEYS = ("num_kv_shared_layers", "use_cla", "kv_source_layers")
_LEAST_NORMAL_F16 = 2**-14
_BF16_EPSILON = 2**-7


def with_cache_scales(operations: Operations, source: StoredModel, request: Request, writer: Writer) -> Operations:
    """Returns the operations with each attention layer's two scales.

    They are written with the first of the layer's weights, so they land in its shard. If the method measures them, they
    hold a placeholder until `PlannedCaches.with_scales` fills them in. Otherwise the calibration gives them.
    """
    if source.model.count("kv_lora_rank"):
        raise InputError(f"--kv-cache does not apply to {source.checkpoint.label}, whose cache holds latent vectors.")
    calibration = request.calibration
    maxima = calibration.cache if calibration else {}
    if calibration and maxima:
        _require_sharing_layers(source.model, calibration)
    is_measured_later = request.method.gives_input_scales
    unplaced = set(maxima)
    if is_measured_later and not unplaced:
        unplaced = _attention_modules(source.model)
    if not unplaced:
        raise _unmeasured(request)

    like = list(operations.like)
    for place, name in enumerate(operations.names):
        attention = _grandparent(name)
        if attention not in unplaced:
            continue
        unplaced.remove(attention)
        extras = []
        for side, tensor in enumerate(writer.cache_scales(attention)):
            content = _PLACEHOLDER
            if not is_measured_later:
                content = _scale_bytes(tensor, maxima[attention][side], request.rule.margin)
            extras.append(Extra(tensor, "other", content))
        target = like[place].target
        like[place] = replace(like[place], target=target._replace(extras=(*target.extras, *extras)))
    if unplaced and calibration:
        raise InputError(
            f"{calibration.label} has the keys of {min(unplaced)}, which this model lacks. Calibrate again."
        )
    return replace(operations, like=like)


def _unmeasured(request: Request) -> InputError:
    lack = "there is no --calibration"
    if request.calibration:
        lack = f"{request.calibration.label} has no keys or values"
    elif request.method.gives_input_scales:
        lack = "no layer's name shows it to be attention"
    return InputError(f"--kv-cache needs measured scales, and {lack}. Run `qconvert calibrate` on this model.")


def _attention_modules(model: Model) -> set[str]:
    """Returns the modules that, by their names, attend to the text's own keys and values."""
    matches = filter(None, map(_QUERY_WEIGHT.fullmatch, model.shapes))
    return {match["attention"] for match in matches if model.role(match[0]) not in (Role.VISION, Role.DRAFT)}


def _grandparent(name: str) -> str:
    return name.rsplit(".", 2)[0]


@dataclass(frozen=True)
class PlannedCaches:
    """The attention modules whose scales wait for a method's pass.

    The files' layout is fixed before the model runs, so the pass must find keys and values in exactly these modules.
    """

    modules: frozenset[str]
    margin: int

    def among(self, weight_names: Iterable[str]) -> set[str]:
        """Returns those of the modules that hold any of these weights."""
        return {module for module in map(_grandparent, weight_names) if module in self.modules}

    def require_planned(self, module: str) -> None:
        """Raises InputError if a module that has keys and values has no place for their scales."""
        if module not in self.modules:
            raise InputError(f"--kv-cache did not expect {module} to have keys and values. {_CALIBRATE_FIRST}")

    def require_measured(self, modules: Set[str], maxima: Mapping[str, tuple[float, float]]) -> None:
        """Raises InputError if one of these modules has been given scales, but has shown no keys and values."""
        unmeasured = modules - maxima.keys()
        if unmeasured:
            raise InputError(f"--kv-cache found no keys and values in {min(unmeasured)}. {_CALIBRATE_FIRST}")

    def with_scales(
        self, operations: Iterable[Operation], maxima: Mapping[str, tuple[float, float]]
    ) -> list[Operation]:
        """Returns the operations with scales for these largest keys and values, in place of the placeholders."""
        revised = []
        for operation in operations:
            waiting = _placeholders(operation)
            if waiting:
                others = [extra for extra in operation.target.extras if extra not in waiting]
                for extra, amax in zip(waiting, maxima[_grandparent(operation.target.name)], strict=True):
                    others.append(extra._replace(content=_scale_bytes(extra.tensor, amax, self.margin)))
                operation = replace(operation, target=operation.target._replace(extras=tuple(others)))
            revised.append(operation)
        return revised


def planned_caches(operations: Sequence[Operation]) -> PlannedCaches | None:
    """Returns the caches whose scales these operations still lack, or None if they lack none."""
    modules = frozenset(_grandparent(operation.target.name) for operation in operations if _placeholders(operation))
    if not modules:
        return None
    margins = [operation.rule.margin for operation in operations if isinstance(operation, InScheme)]
    return PlannedCaches(modules, max(margins, default=0))


def _placeholders(operation: Operation) -> list[Extra]:
    return [extra for extra in operation.target.extras if extra.kind == "other" and extra.content == _PLACEHOLDER]


def cache_scale_for(amax: float, margin: int) -> float:
    """Returns the scale under which this magnitude, times 2^margin, is the largest that the cache holds."""
    scale: float = amax * 2**margin / E4M3.largest
    return max(scale, ZERO_BLOCK_SCALE)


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
    return _scale_bytes(tensor, key_amax if match["side"] == "k" else value_amax, request.rule.margin)


def _scale_bytes(tensor: Tensor, amax: float, margin: int) -> bytes:
    """Returns the content of a scale's tensor. Where there is a scale for each head, they all get the layer's."""
    scale = cache_scale_for(amax, margin)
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
        attention = _grandparent(name)
        layer = layer_in(attention)
        if layer and (layer.parent, layer.inner) in measured and attention not in calibration.cache:
            raise InputError(
                f"{attention} shares another layer's KV cache, and {calibration.label} has no keys or values for it. "
                "Run `qconvert calibrate` again, or leave --kv-cache out."
            )
