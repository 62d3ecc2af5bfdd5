"""What a config declares of the KV cache, in any layout's words."""

from qconvert.io.json_documents import Json

FP8_CACHE: Json = {"type": "float", "num_bits": 8}
SCALE_ENDINGS = (".k_scale", ".kv_scale")  # engines that find these keep the cache in FP8, with no word in the config
# In compressed-tensors' settings. AutoFP8 says only "static", and Quark has its own names for types.
_SETTINGS_BY_NAME = {
    "fp8": FP8_CACHE,
    "static": FP8_CACHE,
    "fp8_e4m3": FP8_CACHE,
    "int8": {"type": "int", "num_bits": 8},
}
_QUARK_STRATEGIES = {"per_tensor": "tensor", "per_group": "group"}


def declared_cache(quantization: Json) -> Json | str | None:
    """Returns the cache's format in compressed-tensors' settings, or None if the config's section declares none.

    A format that those settings cannot spell is returned as its name.
    """
    declared = quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")
    if isinstance(declared, dict):
        return declared
    if isinstance(declared, str):
        return _SETTINGS_BY_NAME.get(declared.lower(), declared.lower())
    return _quark_cache(quantization)


def cache_format_name(declared: Json | str) -> str:
    """Returns a short name, such as fp8, for what `declared_cache` found."""
    if isinstance(declared, str):
        return declared
    kind = "int" if declared.get("type") == "int" else "fp"
    return f"{kind}{declared.get('num_bits', 8)}"


def _quark_cache(quantization: Json) -> Json | str | None:
    """Returns the format of the outputs of the key and value projections, which is how Quark describes a cache."""
    formats = []
    for key in ("kv_cache_quant_config", "layer_quant_config"):
        entries = quantization.get(key)
        if not isinstance(entries, dict):
            continue
        for pattern, entry in entries.items():
            is_cache = key == "kv_cache_quant_config" or pattern.endswith(("k_proj", "v_proj"))
            if is_cache and isinstance(entry, dict) and entry.get("output_tensors"):
                formats.append(_quark_format(entry["output_tensors"]))
    if not formats:
        return None
    return formats[0] if formats.count(formats[0]) == len(formats) else "mixed"


def _quark_format(stage: object) -> Json | str:
    if not isinstance(stage, dict):
        return "multi-stage"
    dtype = str(stage.get("dtype"))
    if dtype not in _SETTINGS_BY_NAME:
        return dtype
    qscheme = str(stage.get("qscheme"))
    return {
        **_SETTINGS_BY_NAME[dtype],
        "strategy": _QUARK_STRATEGIES.get(qscheme, qscheme),
        "group_size": stage.get("group_size"),
        "dynamic": bool(stage.get("is_dynamic")),
        "symmetric": stage.get("symmetric"),
    }
