"""From the name that a user types to a scheme. llm-compressor's names also say how activations are treated."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from qconvert.errors import InputError
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES, Scheme


class Preset(NamedTuple):
    scheme: str
    activations: Literal["none", "dynamic", "static"] | None = None


W8A8 = Preset("int8-row", "dynamic")

# Its NVFP4, MXFP4 and MXFP8 are our own names too, and those leave the activations open.
PRESETS = {
    "FP8_DYNAMIC": Preset("fp8-token", "dynamic"),
    "FP8_BLOCK": Preset("fp8-block128", "dynamic"),
    "FP8": Preset("fp8-tensor", "static"),
    "W8A8": W8A8,
    "INT8": W8A8,
    "W8A16": Preset("int8-group128", "none"),
    "W4A16": Preset("int4-group128", "none"),
    "W4A16_ASYM": Preset("int4-group128-asym", "none"),
    "NVFP4A16": Preset("nvfp4", "none"),
    "MXFP4A16": Preset("mxfp4", "none"),
    "MXFP8A16": Preset("mxfp8", "none"),
}
ALIASES = {
    "fp8-row": "fp8-token",
    "fp8-e5m2-row": "fp8-e5m2-token",
    "int8-token": "int8-row",
    "int8-token-asym": "int8-row-asym",
}


def _key(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def preset_named(name: str) -> Preset:
    key = _key(name)
    return next((preset for each, preset in PRESETS.items() if _key(each) == key), Preset(ALIASES.get(key, key)))


def scheme_named(name: str, among: Mapping[str, Scheme] = SCHEMES | MLX_SCHEMES) -> Scheme:
    if found := among.get(preset_named(name).scheme):
        return found
    from difflib import get_close_matches

    spellings = {_key(each): each for each in (*among, *PRESETS)}
    typed = _key(name)[:60]
    longer = [key for key in spellings if key.startswith(f"{typed}-")]
    near = " or ".join(spellings[key] for key in longer[:4] or get_close_matches(typed, spellings, 2, 0.7))
    hint = (
        f"Did you mean {near}? `qconvert quantize --help` lists them all."
        if near
        else f"Choose from {', '.join(SCHEMES)}."
    )
    raise InputError(f"There is no scheme {name!r}. {hint}")
