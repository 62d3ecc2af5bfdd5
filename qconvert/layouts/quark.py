"""AMD Quark: FP8, FP4 and integers, with a scheme for the whole model and overrides by glob."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    byte_codes,
    constant_zeros,
    narrow_codes,
    scheme_of,
    with_nvfp4_scales,
    with_scale,
    with_zero_point,
)
from qconvert.layouts.common.config_section import (
    bad_config,
    block_setting,
    config_fault,
    is_size,
    names_setting,
    setting,
    size_setting,
)
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.input_rounding import Rounding, inexpressible, static_rounding, stored_module
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import Globs
from qconvert.layouts.common.reader_and_writer import FLOATS, FP8, Catalog, Reader, misfit
from qconvert.layouts.common.shape_arithmetic import INT4_IN_A_WORD
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, INT4, INT8
from qconvert.schemes.scheme import COLUMN, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import AWQ_ORDER, TRANSPOSED, Packing, Part
from qconvert.weights.weight import Activations, Weight, with_input_bits

_INT4_DTYPES = ("int4", "uint4")
_DTYPES = ("fp8_e4m3", "fp8_e5m2", "fp4", "int8", *_INT4_DTYPES)
_UNQUANTIZED_DTYPES = ("bfloat16", "float16")
_INPUT_ELEMENTS = {
    "fp8_e4m3": E4M3,
    "fp8_e5m2": E5M2,
    "fp6_e2m3": E2M3,
    "fp6_e3m2": E3M2,
    "fp4": E2M1,
    "int8": INT8,
    "int4": INT4,
}
_TOKEN_AXES = (0, 1, -2)  # of activations, with or without an axis for the batch
_ROTATION_KEYS = ("online_r1_rotation", "online_config", "r4")
_COMPANIONS = {
    "input_scale": "input_scale",
    "input_scale_2": "input_scale",
    "input_zero_point": "other",
    "output_scale": "other",
    "output_zero_point": "other",
}


@dataclass(frozen=True)
class _LayerConfig:
    """How Quark's config says that a layer is quantized."""

    dtype: str  # Quark's name for the codes' type
    block: Block
    is_symmetric: bool
    is_nvfp4: bool  # its scales are quantized in a second stage
    activations: Activations
    input_bits: int | None


class _Entry(NamedTuple):
    """A section of the config, and what it says of the weights of the layers that it covers."""

    section: Json
    layer: _LayerConfig | None  # None leaves them dense


class QuarkReader(Reader):
    """Reads each layer by its entry in `layer_quant_config`, or else by the config for all linear layers."""

    name = "quark"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = catalog.quantization
        export = setting(config, "export", dict, {})
        _refuse_fake_or_rotated(config, export)
        self._int4_order = AWQ_ORDER if setting(export, "pack_method", str, "reorder") == "reorder" else ()
        by_layer_type = setting(config, "layer_type_quant_config", dict, {})
        default_section = setting(by_layer_type, "Linear", dict) or setting(config, "global_quant_config", dict, {})
        self._default = _parse_entry(default_section)
        entries = setting(config, "layer_quant_config", dict, {})
        self._by_name = {key: _parse_entry(setting(entries, key, dict, {})) for key in entries}
        self._by_glob = [(Pattern(fnmatch.translate(key)), self._by_name[key]) for key in entries if "*" in key]
        self.excluded = Globs(names_setting(config, "exclude"))
        self.names = ModuleNames(catalog.config)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return catalog.method == "quark"

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale",), weight_dtypes=(*FP8, "U8", "I8", "I32"))

    def _config_of(self, module: str) -> _LayerConfig | None:
        """Returns how a module is quantized, or None if it is dense."""
        return self._entry_of(module).layer

    def _entry_of(self, module: str) -> _Entry:
        """Returns the entry that covers a module. One for any of its names outranks a glob."""
        if not self._by_name:
            return self._default
        names = self.names.of(module)
        for name in names:
            if name in self._by_name:
                return self._by_name[name]
        for pattern, entry in self._by_glob:
            if any(map(pattern.match, names)):
                return entry
        return self._default

    def declares(self, module: str) -> bool:
        return self._config_of(module) is not None and not self.is_skipped(module)

    def is_skipped(self, module: str) -> bool:
        return module in self.excluded

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        name = f"{module}.weight"
        layer = self._config_of(module)
        if layer is None:
            raise misfit(name, "it is quantized, but the config gives it no scheme")
        weight = with_input_bits(self._scaled_codes(name, layer), layer.input_bits)
        extras = catalog.extras(f"{module}.", _COMPANIONS)
        zero_points = catalog.tensors.get(f"{name}_zero_point")
        if layer.dtype == "int8" and not layer.is_symmetric:
            weight = with_zero_point(catalog, weight, f"{name}_zero_point")
        elif zero_points and not weight.zero:
            extras += (constant_zeros(zero_points),)
        return weight._replace(extras=extras, activations=layer.activations)

    def _scaled_codes(self, name: str, layer: _LayerConfig) -> Weight:
        """Returns the weight with its codes and scales."""
        catalog = self.catalog
        if layer.is_nvfp4:
            return with_nvfp4_scales(catalog, narrow_codes(catalog, name), f"{name}_scale", f"{name}_scale_2")
        if layer.dtype in _INT4_DTYPES:
            return self._int4_weight(name, layer)
        if layer.dtype == "fp4":
            weight = narrow_codes(catalog, name)
        else:
            weight = byte_codes(catalog, name, ("I8",) if layer.dtype == "int8" else FP8)
        return with_scale(catalog, weight, f"{name}_scale", layer.block)

    def _int4_weight(self, name: str, layer: _LayerConfig) -> Weight:
        """Returns 4-bit integers, which lie [inputs, outputs] with the outputs packed into words, as AWQ's do."""
        catalog = self.catalog
        codes = catalog.need(name, ("I32",), rank=2)
        columns, words_in_column = codes.shape
        rows = words_in_column * INT4_IN_A_WORD
        packing = Packing(transposed=True, across=True, order=self._int4_order, signed=layer.dtype == "int4")
        scheme = scheme_of(INT4, layer.block, zero_point=not layer.is_symmetric)
        grid_rows, groups = scheme.grid(rows, columns)
        scale = catalog.part(f"{name}_scale", FLOATS, (groups, grid_rows), TRANSPOSED)
        zero = None
        if not layer.is_symmetric:
            zero = catalog.part(f"{name}_zero_point", ("I32",), (groups, grid_rows // INT4_IN_A_WORD), packing)
        return Weight(name, (rows, columns), data=Part(codes, packing), scheme=scheme, scale=scale, zero=zero)

    def input_rounding(self, weight: Weight) -> Rounding | None:
        module = stored_module(weight)
        if len(weight.shape) < 2 or (weight.scheme is None and self.is_skipped(module)):
            return None
        section, layer = self._entry_of(module)
        if weight.scheme is None and layer is not None:  # Quark left it alone, as it does a table
            return None
        if section.get("output_tensors") and not module.endswith(("q_proj", "k_proj", "v_proj")):
            raise inexpressible(module, "Quark's output_tensors")
        stages = _objects_setting(section, "input_tensors")
        if not stages or stages[0].get("dtype") in _UNQUANTIZED_DTYPES:
            return None
        if weight.scheme is None:
            raise inexpressible(module, "Quark's input_tensors for an unquantized layer")
        scheme = _input_scheme(module, stages)
        if stages[-1].get("is_dynamic"):
            return Rounding(scheme, is_static=False)
        return static_rounding(weight, scheme)

    def attention_settings(self) -> Json | None:
        if self.catalog.quantization.get("softmax_quant_spec"):
            raise inexpressible("Attention", "Quark's softmax_quant_spec")
        return None

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and not self.catalog.quantization.get("export"):
            yield config_fault("it lacks export", "vLLM refuses it", "Add the section")


def _refuse_fake_or_rotated(config: Json, export: Json) -> None:
    if setting(export, "weight_format", str, "real_quantized") != "real_quantized":
        raise unread("The config", "has Quark's fake-quantized weights")
    for algorithm in _objects_setting(config, "algo_config"):
        if any(algorithm.get(key) for key in _ROTATION_KEYS):
            raise unread("The config", "has weights that are rotated")


def _objects_setting(section: Json, key: str) -> list[Json]:
    """Returns a config's value as a list of objects. Quark writes a single object without the list."""
    value = setting(section, key, dict | list, [])
    objects = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, dict) for entry in objects):
        raise bad_config(f"{key} must hold objects")
    return objects


def _parse_entry(section: Json) -> _Entry:
    return _Entry(section, _parse_layer_config(section))


def _parse_layer_config(section: Json) -> _LayerConfig | None:
    """Returns what a section says of a layer, or None if it leaves the layer's weight dense."""
    stages = _objects_setting(section, "weight")
    input_stages = _objects_setting(section, "input_tensors")
    if not stages:
        return None
    first_stage = stages[0]
    dtype = setting(first_stage, "dtype", str)
    if dtype in _UNQUANTIZED_DTYPES:
        return None
    if dtype not in _DTYPES:
        raise unread("The config", f"has Quark's {dtype} weights")
    if first_stage.get("scale_format") == "e5m3" or section.get("bias"):
        raise unread("The config", "has Quark's E5M3 scales or quantized biases")
    block = _parse_block(first_stage)
    is_nvfp4 = len(stages) == 2 and dtype == "fp4" and block == NVFP4.block
    if len(stages) > 1 and not is_nvfp4:
        raise unread("The config", f"has Quark's {dtype} weights quantized in {len(stages)} stages")
    # Quark transposes integers in groups, and packs int4 along whichever axis comes last.
    has_groups = block[0] == 1 and block[1] is not None
    if (dtype == "int8" and has_groups) or (dtype in _INT4_DTYPES and not has_groups):
        raise unread("The config", f"has Quark's {dtype} weights with {first_stage['qscheme']} scales")
    input_element = _INPUT_ELEMENTS.get(str(input_stages[0].get("dtype"))) if input_stages else None
    return _LayerConfig(
        dtype,
        block,
        is_symmetric=setting(first_stage, "symmetric", bool, True) and dtype != "uint4",
        is_nvfp4=is_nvfp4,
        activations=_activations(input_stages),
        input_bits=input_element.bits if input_element else None,
    )


def _parse_block(stage: Json) -> Block:
    qscheme = setting(stage, "qscheme", str)
    axis = setting(stage, "ch_axis", int)
    if qscheme == "per_tensor":
        return TENSOR
    if qscheme == "per_channel":
        return COLUMN if axis in (1, -1) else ROW
    if qscheme == "per_group" and axis in (None, 1, -1):
        return 1, size_setting(stage, "group_size")
    block = block_setting(stage, "block_size") if qscheme == "per_block" else None
    if block is None:
        raise unread("The config", f"has Quark's {qscheme} scales along axis {axis}")
    return block


def _activations(input_stages: list[Json]) -> Activations:
    if not input_stages:
        return "none"
    return "dynamic" if all(stage.get("is_dynamic") for stage in input_stages) else "static"


def _input_scheme(module: str, stages: list[Json]) -> Scheme:
    """Returns the scheme of `input_tensors`. A second stage rounds the scales of the first, which only NVFP4 does."""
    first = stages[0]
    element = _INPUT_ELEMENTS.get(str(first.get("dtype")))
    block = _input_block(first)
    if len(stages) == 2 and (element, block) == (NVFP4.element, NVFP4.block) and first.get("is_dynamic"):
        second = stages[1]
        if second.get("is_scale_quant") and (second.get("dtype"), second.get("qscheme")) == ("fp8_e4m3", "per_tensor"):
            return NVFP4
    scale_format = first.get("scale_format")
    if len(stages) > 1 or element is None or block is None or scale_format not in (None, "float32", "e8m0"):
        described = " then ".join(f"{stage.get('dtype')!s:.30} {stage.get('qscheme')!s:.30}" for stage in stages[:3])
        raise inexpressible(module, f"Quark's input_tensors in {described}")
    has_zero_point = element.is_integer and first.get("symmetric") is False
    return Scheme(element, block, E8M0 if scale_format == "e8m0" else None, zero_point=has_zero_point)


def _input_block(stage: Json) -> Block | None:
    """Returns which inputs share a scale, or None if that is not a tensor, a token or a group of channels."""
    qscheme = stage.get("qscheme")
    axis = stage.get("ch_axis")
    if qscheme == "per_tensor":
        return TENSOR
    if qscheme == "per_channel" and axis in _TOKEN_AXES:
        return ROW
    if qscheme == "per_group" and axis in (None, -1) and is_size(stage.get("group_size")):
        return 1, stage["group_size"]
    return None
