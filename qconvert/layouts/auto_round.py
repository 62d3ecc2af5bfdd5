"""Intel's auto-round: GPTQ's or AWQ's words, or plain pairs of float codes and scales, under a config of its own."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.layouts.bare import BareReader
from qconvert.layouts.common.config_section import block_setting, is_size, setting, size_setting
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.input_rounding import (
    Rounding,
    inexpressible,
    static_rounding,
    stored_module,
    usual_rounding,
)
from qconvert.layouts.common.reader_and_writer import FP8, Catalog, misfit
from qconvert.layouts.common.unread_encodings import unread
from qconvert.layouts.gptq_awq import WHOLE_ROW, WordReader, integer_scheme
from qconvert.schemes.formats import E4M3, E5M2
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Scheme
from qconvert.weights.weight import Activations, Weight, with_input_bits

# Packings in GPTQ's words, by how much less than each zero point they store.
_ZERO_OFFSETS = {
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,
    "auto": 1,
    "auto_round": 0,
    "auto_round:gptqmodel": 0,
}
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")
_FLOAT_PACKINGS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
_ROTATION_KEYS = ("rotation_config", "spinquant_config", "hadamard_config")
_PATTERN_SIGNS = frozenset("*+?^$()[]{}|\\")  # a key of `extra_config` with any of these is a regular expression
_WHOLE_TENSOR = 0  # as a group_size


class LayerConfig(NamedTuple):
    """How auto-round's config says that a layer is quantized."""

    scheme: Scheme  # E4M3 stands for any FP8
    activations: Activations
    inputs: Json  # the settings whose names start with `act_`


class AutoRoundReader(WordReader):
    """Reads each layer by its entry in `extra_config`, or else by the config for the whole model."""

    name = "auto-round"
    side_file = "quantization_config.json"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self._packing = _packing_format(self.config)
        self._default = _parse_layer_config(self.config, self._packing)
        self._quantized_blocks = _block_names(self.config)
        self._by_name = _parse_extra_config(self.config, self._packing)
        self._by_pattern = [(Pattern(key), layer) for key, layer in self._by_name.items() if _PATTERN_SIGNS & set(key)]

    @classmethod
    def recognises(cls, catalog: Catalog) -> bool:
        return catalog.method in (cls.name, "auto_round", "intel/auto-round")

    def _entries_for(self, module: str) -> list[LayerConfig | None]:
        """Returns a module's entries in `extra_config`, the best match first. None is an entry that keeps it dense.

        Patterns count only if no key is one of its names, or the end of one.
        """
        if not self._by_name:
            return []
        names = self.names.of(module)
        entries = [self._by_name[ending] for ending in _endings(names) if ending in self._by_name]
        if entries:
            return entries
        return [layer for pattern, layer in self._by_pattern if any(map(pattern.search, names))]

    def modules(self) -> Iterable[str]:
        lists_floats = any(layer and not layer.scheme.element.is_integer for layer in self._by_name.values())
        if self._packing in _FLOAT_PACKINGS or lists_floats:
            return self.catalog.modules_with(("qweight", "qzeros", "weight_scale", "weight_packed"), weight_dtypes=FP8)
        return super().modules()

    def declares(self, module: str) -> bool | None:
        entries = self._entries_for(module)
        if entries:
            return entries[0] is not None
        blocks = self._quantized_blocks
        if blocks and not any(name.startswith(blocks) for name in self.names.of(module)):
            return None
        if self._default is None:
            return False
        return self.in_quantized_stack(module)

    def is_skipped(self, module: str) -> bool:
        entries = self._entries_for(module)
        return bool(entries) and entries[0] is None

    def _config_of(self, module: str) -> LayerConfig | None:
        """Returns the config of a module that is stored quantized."""
        entries = self._entries_for(module)
        return entries[0] if entries and entries[0] else self._default

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.activations == "none":
            return None
        layer = self._config_of(stored_module(weight))
        if layer is None or "act_data_type" not in layer.inputs:
            return usual_rounding(weight)
        scheme = _input_scheme(weight.module, layer)
        if scheme == NVFP4 or not layer.inputs.get("act_dynamic", True):
            return static_rounding(weight, scheme)
        return Rounding(scheme, is_static=False)

    def weight(self, module: str) -> Weight:
        layer = self._config_of(module)
        if layer is None:
            raise misfit(f"{module}.weight", "it is quantized, but the config gives it no scheme")
        if not layer.scheme.element.is_integer:
            weight = self._float_weight(module, layer.scheme)._replace(activations=layer.activations)
            return weight if layer.activations == "none" else with_input_bits(weight, layer.inputs["act_bits"])
        if self._packing in _AWQ_PACKINGS:
            return self.awq_weight(module, layer.scheme)
        return self.gptq_weight(module, layer.scheme, _ZERO_OFFSETS[self._packing], is_reordered=False)

    @cached_property
    def _bare_reader(self) -> BareReader:
        return BareReader(self.catalog)

    def _float_weight(self, module: str, scheme: Scheme) -> Weight:
        """Returns FP4 or FP8 codes with their scales, which have the names that other tools give them."""
        catalog = self.catalog
        if scheme.element.bits == 4:
            codes = catalog.need(f"{module}.weight_packed", ("U8",), rank=2)
        else:
            codes = catalog.need(f"{module}.weight", FP8, rank=2)
        scale_name = catalog.first(f"{module}.weight_scale_inv") or f"{module}.weight_scale"
        return self._bare_reader.read_pair(codes.name, scale_name, block=scheme.block)


def _endings(names: list[str]) -> Iterator[str]:
    """Yields each name, and then what follows each of its dots."""
    for name in names:
        for dots in range(name.count(".") + 1):
            yield name.split(".", dots)[-1]


def _packing_format(config: Json) -> str:
    """Returns the config's packing, and raises if it is none that we read."""
    packing: str = setting(config, "packing_format", str) or _packing_of_early_release(config)
    if packing not in (*_ZERO_OFFSETS, *_AWQ_PACKINGS, *_FLOAT_PACKINGS):
        raise unread("The config", f"has weights packed for {packing}")
    return packing


def _packing_of_early_release(config: Json) -> str:
    """Returns the packing of a config that names only a backend, as those of early releases do."""
    backend: str = setting(config, "backend", str, "auto")
    if "marlin" in backend or backend in ("auto_round:auto_gptq", "auto_round:gptq", *_AWQ_PACKINGS):
        return backend
    if not setting(config, "sym", bool, True):
        raise unread("The config", "has auto-round's zero points, with no packing_format to say how they are stored")
    return "auto"  # symmetric zero points are checked, so GPTQ's packing is safe to try


def _block_names(config: Json) -> tuple[str, ...]:
    """Returns the prefixes in `block_name_to_quantize`, which is a list or a string with commas."""
    names = setting(config, "block_name_to_quantize", str | list, [])
    if isinstance(names, str):
        names = names.split(",")
    return tuple(str(name).strip() for name in names)


def _parse_extra_config(config: Json, packing: str) -> dict[str, LayerConfig | None]:
    """Returns each entry of `extra_config`. What an entry leaves out, or sets to null, is as for the whole model."""
    entries = setting(config, "extra_config", dict, {})
    layers = {}
    for name in entries:
        entry = setting(entries, name, dict, {})
        stated = {key: value for key, value in entry.items() if value is not None}
        layers[name] = _parse_layer_config(config | stated, packing)
    return layers


def _parse_layer_config(config: Json, packing: str) -> LayerConfig | None:
    """Returns what these settings say of a layer, or None if they leave it dense."""
    bits = setting(config, "bits", int)
    data_type = setting(config, "data_type", str, "int").lower()
    if bits is None:
        raise unread("The config", "has auto-round weights of no stated width")
    if bits > 8:
        return None
    if any(config.get(key) for key in _ROTATION_KEYS):
        raise unread("The config", "has weights that are rotated")
    inputs = {key: value for key, value in config.items() if key.startswith("act_") and value is not None}
    activations: Activations = "none"
    if setting(config, "act_bits", int, 16) <= 8:
        activations = "dynamic" if setting(config, "act_dynamic", bool, True) else "static"
    if data_type not in ("int", "int_sym", "int_asym"):
        scheme = _float_scheme(config, data_type, bits)
        if scheme == NVFP4 and activations != "none":  # its inputs have a static global scale, whatever blocks have
            activations = "static"
        return LayerConfig(scheme, activations, inputs)
    if activations != "none" or packing in _FLOAT_PACKINGS:
        raise unread("The config", f"has auto-round's {bits}-bit integers, packed for quantized activations")
    readable_bits = (4,) if packing in _AWQ_PACKINGS else range(2, 9)
    group_size = setting(config, "group_size", int, WHOLE_ROW)
    is_symmetric = setting(config, "sym", bool, True)
    scheme = integer_scheme("auto-round", bits, group_size, readable_bits, zero_point=not is_symmetric)
    return LayerConfig(scheme, activations, inputs)


def _float_scheme(config: Json, data_type: str, bits: int) -> Scheme:
    if data_type.startswith("mx_fp") and bits in (4, 8):
        return MXFP4 if bits == 4 else MXFP8
    if data_type.startswith("nv_fp") and bits == 4:
        return NVFP4
    is_fp8 = bits == 8 and (data_type == "fp" or data_type.startswith("fp8"))
    if not is_fp8:
        raise unread("The config", f"has auto-round's {bits}-bit {data_type} weights")
    group_size = setting(config, "group_size", int | list, WHOLE_ROW)
    if group_size == _WHOLE_TENSOR:
        return Scheme(E4M3, TENSOR)
    if group_size == WHOLE_ROW:
        return Scheme(E4M3, ROW)
    block = block_setting(config, "group_size") if isinstance(group_size, list) else None
    return Scheme(E4M3, block or (1, size_setting(config, "group_size")))


def _input_scheme(module: str, layer: LayerConfig) -> Scheme:
    """Returns the scheme of a layer's inputs. With no `act_group_size`, their groups are as wide as the weight's."""
    data_type = str(layer.inputs["act_data_type"]).lower()
    bits = layer.inputs["act_bits"]
    if data_type.startswith("mx_fp") and bits in (4, 8):
        return MXFP4 if bits == 4 else MXFP8
    if data_type.startswith("nv_fp") and bits == 4:
        return NVFP4
    height, width = layer.scheme.block
    group_size = layer.inputs.get("act_group_size", width or (WHOLE_ROW if height else _WHOLE_TENSOR))
    if bits == 8 and (data_type == "fp" or data_type.startswith("fp8")):
        element = E5M2 if "e5m2" in data_type else E4M3
        if group_size == _WHOLE_TENSOR:
            return Scheme(element, TENSOR)
        if group_size == WHOLE_ROW:
            return Scheme(element, ROW)
        if is_size(group_size):
            return Scheme(element, (1, group_size))
    raise inexpressible(module, f"the act_data_type {data_type:.60} in {bits} bits and groups of {group_size!s:.30}")
