"""AMD Quark: FP8, FP4 and integers, with a scheme for the whole model and overrides by glob."""

import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from qconvert.errors import Finding
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    byte_codes,
    narrow_codes,
    scheme_of,
    with_nvfp4_scales,
    with_scale,
    with_zero_point,
    zeros,
)
from qconvert.layouts.common.config_section import (
    bad_config,
    block_setting,
    config_fault,
    names_setting,
    setting,
    size_setting,
)
from qconvert.layouts.common.expressions import Pattern
from qconvert.layouts.common.interfaces import FLOATS, FP8, Catalog, Reader, misfit
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import Globs
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import INT4
from qconvert.schemes.scheme import COLUMN, NVFP4, ROW, TENSOR, Block
from qconvert.weights.packing import AWQ_ORDER, TRANSPOSED, Packing, Part
from qconvert.weights.weight import Activations, Weight

DTYPES = ("fp8_e4m3", "fp8_e5m2", "fp4", "int8", "int4", "uint4")
COMPANIONS = {
    **dict.fromkeys(("input_scale", "input_scale_2"), "input_scale"),
    **dict.fromkeys(("input_zero_point", "output_scale", "output_zero_point"), "other"),
}


@dataclass(frozen=True)
class Spec:
    dtype: str
    block: Block
    symmetric: bool
    two_stages: bool  # its scales are quantized in turn: NVFP4
    activations: Activations


def _stages(section: Json, key: str) -> list[Json]:
    value = setting(section, key, dict | list, [])
    stages = value if isinstance(value, list) else [value]
    if not all(isinstance(stage, dict) for stage in stages):
        raise bad_config(f"{key} must hold objects")
    return stages


def _block(weight: Json) -> Block:
    qscheme, axis = setting(weight, "qscheme", str), setting(weight, "ch_axis", int)
    if qscheme == "per_tensor":
        return TENSOR
    if qscheme == "per_channel":
        return COLUMN if axis in (1, -1) else ROW
    if qscheme == "per_group" and axis in (None, 1, -1):
        return 1, size_setting(weight, "group_size")
    if qscheme == "per_block" and (block := block_setting(weight, "block_size")):
        return block
    raise unread("The config", f"has Quark's {qscheme} scales along axis {axis}")


def _spec(section: Json) -> Spec | None:
    stages, inputs = _stages(section, "weight"), _stages(section, "input_tensors")
    dtype = setting(stages[0], "dtype", str) if stages else None
    if not stages or dtype in ("bfloat16", "float16"):
        return None
    if dtype not in DTYPES:
        raise unread("The config", f"has Quark's {dtype} weights")
    if stages[0].get("scale_format") == "e5m3" or section.get("bias"):
        raise unread("The config", "has Quark's E5M3 scales or quantized biases")
    block = _block(stages[0])
    if len(stages) > 1 and (dtype, block, len(stages)) != ("fp4", NVFP4.block, 2):
        raise unread("The config", f"has Quark's {dtype} weights quantized in {len(stages)} stages")
    # Quark transposes integers in groups, and packs int4 along whichever axis comes last.
    if "int" in dtype and (block[1] is not None and block[0] == 1) == (dtype == "int8"):
        raise unread("The config", f"has Quark's {dtype} weights with {stages[0]['qscheme']} scales")
    static = any(not stage.get("is_dynamic") for stage in inputs)
    symmetric = setting(stages[0], "symmetric", bool, True) and dtype != "uint4"
    return Spec(dtype, block, symmetric, len(stages) > 1, "static" if static else "dynamic" if inputs else "none")


class QuarkReader(Reader):
    name = "quark"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = catalog.quantization
        export = setting(config, "export", dict, {})
        if setting(export, "weight_format", str, "real_quantized") != "real_quantized":
            raise unread("The config", "has Quark's fake-quantized weights")
        for algorithm in _stages(config, "algo_config"):
            if any(algorithm.get(key) for key in ("online_r1_rotation", "online_config", "r4")):
                raise unread("The config", "has weights that are rotated")
        self.order = AWQ_ORDER if setting(export, "pack_method", str, "reorder") == "reorder" else ()
        linear = setting(setting(config, "layer_type_quant_config", dict, {}), "Linear", dict)
        self.default = _spec(linear or setting(config, "global_quant_config", dict, {}))
        layers = setting(config, "layer_quant_config", dict, {})
        self.named = {key: _spec(setting(layers, key, dict, {})) for key in layers}
        self.globs = [(Pattern(fnmatch.translate(key)), spec) for key, spec in self.named.items() if "*" in key]
        self.excluded = Globs(names_setting(config, "exclude"))
        self.names = ModuleNames(catalog.config)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return catalog.method == "quark"

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale",), (*FP8, "U8", "I8", "I32"))

    def _spec_of(self, module: str) -> Spec | None:
        names = self.names.of(module) if self.named else []
        for name in names:
            if name in self.named:
                return self.named[name]
        return next((spec for pattern, spec in self.globs if any(map(pattern.match, names))), self.default)

    def declares(self, module: str) -> bool:
        return self._spec_of(module) is not None and module not in self.excluded

    def weight(self, module: str) -> Weight:
        catalog, name, spec = self.catalog, f"{module}.weight", self._spec_of(module)
        if spec is None:
            raise misfit(name, "it is quantized, but the config gives it no scheme")
        if spec.two_stages:
            weight = with_nvfp4_scales(catalog, narrow_codes(catalog, name), f"{name}_scale", f"{name}_scale_2")
        elif spec.dtype == "fp4":
            weight = with_scale(catalog, narrow_codes(catalog, name), f"{name}_scale", spec.block)
        elif spec.dtype.endswith("int4"):
            weight = self._int4(name, spec)
        else:
            weight = byte_codes(catalog, name, ("I8",) if spec.dtype == "int8" else FP8)
            weight = with_scale(catalog, weight, f"{name}_scale", spec.block)
        extras, points = catalog.extras(f"{module}.", COMPANIONS), catalog.tensors.get(f"{name}_zero_point")
        if spec.dtype == "int8" and not spec.symmetric:
            weight = with_zero_point(catalog, weight, f"{name}_zero_point")
        elif points and not weight.zero:
            extras += (zeros(points),)
        return weight._replace(extras=extras, activations=spec.activations)

    def _int4(self, name: str, spec: Spec) -> Weight:
        catalog, data = self.catalog, self.catalog.need(name, ("I32",), 2)
        packing = Packing(transposed=True, across=True, order=self.order, signed=spec.dtype == "int4")
        shape = data.shape[1] * 8, data.shape[0]
        scheme = scheme_of(INT4, spec.block, zero_point=not spec.symmetric)
        rows, groups = scheme.grid(*shape)
        scale = catalog.part(f"{name}_scale", FLOATS, (groups, rows), TRANSPOSED)
        zero = None if spec.symmetric else catalog.part(f"{name}_zero_point", ("I32",), (groups, rows // 8), packing)
        return Weight(name, shape, Part(data, packing), scheme, scale, zero)

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and not self.catalog.quantization.get("export"):
            yield config_fault("it lacks export", "vLLM refuses it", "Add the section")
