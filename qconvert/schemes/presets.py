"""From the name that a user types to a scheme. llm-compressor's names also say how activations are treated."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from qconvert.errors import InputError
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES, Scheme


class Preset(NamedTuple):
    """The name of a scheme for weights, and how activations are quantized, unless that is left open."""

    scheme: str
    activations: Literal["none", "dynamic", "static"] | None = None


W8A8 = Preset("int8-row", "dynamic")

# llm-compressor's presets. Its NVFP4, MXFP4 and MXFP8 are our own names too, and those leave the activations open.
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

# Only the start of a mistyped name is compared with the real ones, since that takes quadratic time.
LONGEST_COMPARED_NAME = 60


def _normalized(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def preset_named(name: str) -> Preset:
    """Returns what a name means, however it is capitalised. The scheme that it names need not exist."""
    typed = _normalized(name)
    for preset_name, preset in PRESETS.items():
        if _normalized(preset_name) == typed:
            return preset
    return Preset(ALIASES.get(typed, typed))


def scheme_named(name: str, among: Mapping[str, Scheme] = SCHEMES | MLX_SCHEMES) -> Scheme:
    """Returns the scheme that a name, an alias or a preset means, or raises an error that suggests other names."""
    scheme = among.get(preset_named(name).scheme)
    if scheme is not None:
        return scheme
    suggestions = _similar_names(name, [*among, *PRESETS])
    if suggestions:
        hint = f"Did you mean {' or '.join(suggestions)}? `qconvert quantize --help` lists them all."
    else:
        hint = f"Choose from {', '.join(SCHEMES)}."
    raise InputError(f"There is no scheme {name!r}. {hint}")


def _similar_names(name: str, known_names: list[str]) -> list[str]:
    """Returns up to four names that begin with this one, or else up to two that are spelt nearly like it."""
    from difflib import get_close_matches

    spellings = {_normalized(known): known for known in known_names}
    typed = _normalized(name)[:LONGEST_COMPARED_NAME]
    completions = [key for key in spellings if key.startswith(f"{typed}-")]
    similar = completions[:4] or get_close_matches(typed, spellings, n=2, cutoff=0.7)
    return [spellings[key] for key in similar]
