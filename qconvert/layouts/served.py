"""What a checkpoint's config tells an engine to round at run time: the inputs of layers, and the KV cache.

Reading a checkpoint never calls this, so a rounding that we cannot reproduce stops only a run of the model.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.activation_settings import ActivationFormat, parse_activations
from qconvert.layouts.common.cache_settings import FP8_CACHE, SCALE_ENDINGS, declared_cache
from qconvert.layouts.common.config_section import quantization_of
from qconvert.layouts.common.input_rounding import Rounding, inexpressible, usual_input_scheme
from qconvert.layouts.reading import Reading
from qconvert.weights.weight import Weight

__all__ = ["CacheRounding", "Rounding", "cache_roundings", "input_rounding", "usual_input_scheme"]

EVERY_MODULE = ""  # the key that stands for each attention module with no entry of its own
_CACHE = "The KV cache"  # in errors
_PROJECTIONS = {"q_proj": "q", "k_proj": "k", "v_proj": "v"}
_PARTS = ("scale", "global_scale", "zero_point")
_STORED_NAMES = frozenset(f"{states}_{part}" for states in ("q", "k", "v", "kv") for part in _PARTS)
_UNSIMULATED = {"prob_scale": "rounded attention probabilities", "k_bias": "a KV cache with a bias"}

_StoredScales = dict[str, Tensor]  # of one attention module, by names such as `k_scale` and `v_zero_point`


class CacheRounding(NamedTuple):
    """How an engine rounds the states of one attention module, after any rotary embedding."""

    keys: Rounding
    values: Rounding
    queries: Rounding | None


def input_rounding(reading: Reading, weight: Weight) -> Rounding | None:
    """Returns how an engine rounds the inputs of a weight's layer, or None if it does not.

    It raises InputError for a rounding that `Rounding` cannot express.
    """
    if reading.reader is None:
        return None
    return reading.reader.input_rounding(weight)


def cache_roundings(reading: Reading, config: Json) -> dict[str, CacheRounding]:
    """Returns how an engine rounds keys and values, by the attention module's name in the files.

    A declared format with no stored scales has the one key "", which stands for every attention module. The result is
    empty if the cache is not rounded. It raises InputError for a rounding that `Rounding` cannot express.
    """
    reader = reading.reader
    if reader is None:
        return {}
    attention_settings = reader.attention_settings()
    declared = attention_settings or reader.cache_settings() or declared_cache(quantization_of(config))
    if isinstance(declared, str):
        raise inexpressible(_CACHE, f"a cache in the format {declared!r:.60}")
    if declared is None and not any(tensor.name.endswith(SCALE_ENDINGS) for tensor in reading.loose):
        return {}
    cache_format = parse_activations(declared or FP8_CACHE, _CACHE, "kv_cache_scheme")
    # Under a declared format, a projection's companions count too. Otherwise only what is known to be no parameter.
    tensors = reader.catalog.tensors.values() if declared else reading.loose
    stored = _stored_scales(tensors, reading) if cache_format.is_static else {}
    if not stored:
        rounding = Rounding(cache_format.scheme, cache_format.is_static)
        return {EVERY_MODULE: CacheRounding(rounding, rounding, rounding if attention_settings else None)}
    return {module: _module_rounding(module, scales, cache_format) for module, scales in stored.items()}


def _stored_scales(tensors: Iterable[Tensor], reading: Reading) -> Mapping[str, _StoredScales]:
    """Returns the scales and zero points of keys, values and queries, by attention module."""
    parents_of_layers = {name.rsplit(".", 2)[0] for name in reading.weights if name.endswith(".weight")}
    stored: dict[str, _StoredScales] = defaultdict(dict)
    for tensor in tensors:
        module, _, last_name = tensor.name.rpartition(".")
        parent, _, child = module.rpartition(".")
        if last_name in _UNSIMULATED:
            raise inexpressible(module, f"{_UNSIMULATED[last_name]} ({last_name})")
        if child in _PROJECTIONS and last_name.startswith("output_"):
            last_name = last_name.replace("output", _PROJECTIONS[child])
        if last_name not in _STORED_NAMES:
            continue
        # A scale lies on the attention module, on one of its projections, or on vLLM's inner `attn`.
        is_inside = child in _PROJECTIONS or (module not in parents_of_layers and parent in parents_of_layers)
        stored[parent if is_inside else module][last_name] = tensor
    return stored


def _module_rounding(module: str, scales: _StoredScales, cache_format: ActivationFormat) -> CacheRounding:
    keys = _states_rounding(module, scales, ("k", "kv"), cache_format)
    values = _states_rounding(module, scales, ("v", "kv"), cache_format)
    if keys is None or values is None:
        missing = "keys" if keys is None else "values"
        raise InputError(f"{module} cannot be run: its KV cache has static scales, but none for the {missing}.")
    return CacheRounding(keys, values, _states_rounding(module, scales, ("q",), cache_format))


def _states_rounding(
    module: str, scales: _StoredScales, prefixes: Iterable[str], cache_format: ActivationFormat
) -> Rounding | None:
    """Returns the rounding by the first of these prefixes that has a stored scale, or None if none has."""
    scheme = cache_format.scheme
    for prefix in prefixes:
        scale = scales.get(f"{prefix}_global_scale" if scheme.global_scale else f"{prefix}_scale")
        if scale is None:
            continue
        if math.prod(scale.shape) != max(scale.shape, default=1):
            raise inexpressible(module, f"a {prefix}_scale of shape {list(scale.shape)}")
        zero = scales.get(f"{prefix}_zero_point") if scheme.zero_point else None
        if scheme.zero_point and zero is None:
            raise InputError(f"{module} cannot be run: its KV cache is asymmetric, but it has no {prefix}_zero_point.")
        return Rounding(scheme, is_static=True, scale=scale, scale_divides=scheme.global_scale, zero=zero)
    return None
