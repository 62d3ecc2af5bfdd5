"""compressed-tensors' `config_groups`, each of which gives a scheme and a storage format to the layers it targets."""

import re
from dataclasses import dataclass, replace

from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import bad_config, block_setting, names_setting, setting, size_setting
from qconvert.layouts.common.patterns import Targets
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E2M3, E4M3, E5M2, E8M0, Format, integer
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.weight import Activations, Weight

NAME = "compressed-tensors"
_MXFP6 = Scheme(E2M3, (1, 32), E8M0)
NAMED_FORMATS = {
    NVFP4: "nvfp4-pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
    _MXFP6: "mxfp6-pack-quantized",
    MXFP8: "mxfp8-quantized",
}
PACKED_FORMAT = "pack-quantized"  # integers in 32-bit words
_UNPACKED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")  # they differ only in name
_OPEN_FORMATS = ("mixed-precision", "")  # these leave it to the scheme
_FORMATS = (*NAMED_FORMATS.values(), PACKED_FORMAT, *_UNPACKED_FORMATS, *_OPEN_FORMATS)
_NARROW_FLOAT_SCHEMES = {(scheme.element.bits, scheme.block): scheme for scheme in (NVFP4, MXFP4, _MXFP6)}
_BLOCK_AS_TEXT = re.compile(r"(\d{1,9})x(\d{1,9})")  # as older releases wrote it


@dataclass(frozen=True)
class Group:
    """One entry of `config_groups`."""

    targets: Targets
    scheme: Scheme
    format: str
    activations: Activations
    inputs: Json  # how the activations are rounded
    outputs: Json

    def describes(self, scheme: Scheme | None) -> bool:
        """Returns whether this is the group's scheme, given that a config does not say which FP8 it means."""
        if scheme and scheme.element == E5M2:
            scheme = replace(scheme, element=E4M3)
        return scheme == self.scheme

    def allows_format(self, stored_format: str) -> bool:
        """Returns whether a loader that goes by this group's format reads weights that are stored in that one."""
        if self.format == stored_format or self.format in _OPEN_FORMATS:
            return True
        return self.format in _UNPACKED_FORMATS and stored_format in _UNPACKED_FORMATS

    @property
    def has_unusual_inputs(self) -> bool:
        """Whether activations are rounded to another type than the weights, or with a zero point."""
        usual = {**type_settings(self.scheme.element), "symmetric": True}
        return any(self.inputs.get(key, value) != value for key, value in usual.items())

    @property
    def mixes_tensor_and_token(self) -> bool:
        """Whether weights have one scale a tensor, and activations one a token."""
        return self.scheme.block == TENSOR and self.inputs.get("strategy") == "token"


def type_settings(element: Format) -> Json:
    """Returns the keys by which a group states the type of its weights or its activations."""
    return {"type": "int" if element.is_integer else "float", "num_bits": element.bits}


def format_of(weight: Weight) -> str:
    """Returns the name of the format in which a quantized weight is stored."""
    assert weight.scheme
    if weight.scheme in NAMED_FORMATS:
        return NAMED_FORMATS[weight.scheme]
    by_dtype = {"I32": PACKED_FORMAT, "I8": "int-quantized"}
    return by_dtype.get(weight.data.tensor.dtype, "float-quantized")


def parse_groups(config: Json) -> list[Group]:
    """Returns the groups of a quantization config, without those that quantize only activations."""
    entries = setting(config, "config_groups", dict, {})
    default_format = setting(config, "format", str, "")
    sections = [setting(entries, key, dict, {}) for key in entries]
    return [_parse_group(section, default_format) for section in sections if setting(section, "weights", dict)]


def _parse_group(section: Json, default_format: str) -> Group:
    group_format = setting(section, "format", str, default_format)
    if group_format not in _FORMATS:
        raise unread("The config", f"has weights in compressed-tensors' format {group_format}")
    scheme = _parse_scheme(section["weights"], group_format)
    inputs = setting(section, "input_activations", dict, {})
    activations: Activations = "none"
    if inputs:
        activations = "dynamic" if inputs.get("dynamic") is True else "static"
    outputs = section.get("output_activations") or {}
    return Group(Targets(names_setting(section, "targets")), scheme, group_format, activations, inputs, outputs)


def _parse_scheme(weights: Json, group_format: str) -> Scheme:
    """Returns the scheme that a group's `weights` describe. E4M3 stands for any FP8."""
    number_type = setting(weights, "type", str, "int").lower()
    bits = setting(weights, "num_bits", int, 8)
    block = _parse_block(weights)
    is_symmetric = setting(weights, "symmetric", bool, True)
    strategy = weights.get("strategy")
    if number_type == "int" and 2 <= bits <= 8 and str(strategy).lower() != "tensor_group":
        return Scheme(integer(bits), block, zero_point=not is_symmetric)
    if number_type == "float" and is_symmetric:
        if (bits, block) in _NARROW_FLOAT_SCHEMES:
            return _NARROW_FLOAT_SCHEMES[bits, block]
        if bits == 8:
            is_mx = group_format == NAMED_FORMATS[MXFP8] or weights.get("scale_dtype") in ("torch.uint8", "uint8")
            return Scheme(E4M3, block, E8M0 if is_mx else None)
    described_type = number_type if is_symmetric else f"asymmetric {number_type}"
    raise unread("The config", f"has {bits}-bit {described_type} weights with {strategy} scales")


def _parse_block(weights: Json) -> Block:
    group_size = setting(weights, "group_size", int)
    default_strategy = "tensor" if group_size is None else "group"
    strategy = setting(weights, "strategy", str, default_strategy).lower()
    if strategy == "tensor":
        return TENSOR
    if strategy == "channel" or (strategy == "group" and group_size == -1):
        return ROW
    if strategy in ("group", "tensor_group"):
        return 1, size_setting(weights, "group_size")
    block = _block_structure(weights) if strategy == "block" else None
    if block is None:
        raise bad_config(f"the strategy {strategy!r:.60} is unknown, or lacks its size")
    return block


def _block_structure(weights: Json) -> tuple[int, int] | None:
    """Returns the `block_structure`, whether it is a list or text such as "128x128"."""
    as_text = _BLOCK_AS_TEXT.fullmatch(str(weights.get("block_structure")))
    if as_text:
        weights = {"block_structure": [int(as_text[1]), int(as_text[2])]}
    return block_setting(weights, "block_structure")
