"""torchao: tensor subclasses flattened into `_weight_qdata` and its siblings, each described in the header."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    batch_axes,
    byte_codes,
    global_scale,
    narrow_codes,
    parts_of,
    scheme_of,
    signed_bytes,
    swizzled_scales,
    with_scale,
    with_zero_point,
)
from qconvert.layouts.common.config_section import names_setting, setting, size_setting
from qconvert.layouts.common.interfaces import (
    EXPONENTS,
    FLOATS,
    FP8,
    Catalog,
    Description,
    Layers,
    Reader,
    Writer,
    misfit,
)
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E2M1, E2M3, E3M2, E4M3, E8M0, INT8, Format, integer
from qconvert.schemes.scheme import ROW, TENSOR, Scheme
from qconvert.weights.packing import PLAIN, SIGNED, Packing, Part
from qconvert.weights.weight import Activations, Weight

NAMES_KEY = "tensor_names"
COMPANIONS = {"act_per_tensor_scale": "input_scale", "act_quant_scale": "input_scale", "act_quant_zero_point": "other"}
INTEGERS = {f"int{bits}": integer(bits) for bits in range(1, 9)}
SIX_BITS = {"fp6_e2m3": E2M3, "fp6_e3m2": E3M2}
WRITTEN = (Scheme(E4M3, TENSOR), Scheme(E4M3, ROW), Scheme(INT8, ROW), Scheme(INT8, (1, 128)))


def _dtype(value: Any) -> str:
    return str(value.get("_data") if isinstance(value, dict) else value)


class TorchaoReader(Reader):
    name = "torchao"

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.skipped = SkipList(names_setting(catalog.quantization, "modules_to_not_convert"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:
            return catalog.method == "torchao"
        return any(last.startswith("_") and last.endswith("_qdata") for last in catalog.last_names)

    def modules(self) -> Iterable[str]:
        """A key is what its tensors' names start with, such as `proj._weight`."""
        ends = (name.removesuffix("_qdata") for name in self.catalog.tensors if name.endswith("_qdata"))
        return [key for key in ends if key.rpartition(".")[2].startswith("_")]

    def declares(self, module: str) -> bool | None:
        return False if module in self.skipped else None

    def weight(self, module: str) -> Weight:
        catalog, (parent, dot, last) = self.catalog, module.rpartition(".")
        name = parent + dot + last[1:]
        if name not in catalog.metadata:
            raise misfit(
                f"{module}_qdata", f"the header's metadata has no entry for {name}, which says how it is stored"
            )
        entry = catalog.parse(catalog.metadata[name], f"The header's entry for {name}")
        kind, data = setting(entry, "_type", str), setting(entry, "_data", dict, {})
        if kind in ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor"):
            weight = self._affine(module, kind, data)
        elif kind in ("NVFP4Tensor", "MXTensor"):
            weight = self._microscaled(module, kind, data)
        else:
            raise unread(name, f"is torchao's {kind}")
        parts = names_setting(entry, "_tensor_data_names")
        scheme = weight.scheme
        assert scheme
        if "zero_point" in parts and scheme.element.is_integer:
            weight = with_zero_point(catalog, weight, f"{module}_zero_point")
        if "per_tensor_scale" in parts and kind == "NVFP4Tensor":
            scale = global_scale(catalog, weight, f"{module}_per_tensor_scale")
            weight = weight._replace(scheme=scheme_of(E2M1, scheme.block, E4M3, global_scale=True), global_scale=scale)
        extras = catalog.extras(f"{module}_", COMPANIONS)
        activations: Activations = (
            "dynamic" if data.get("act_quant_kwargs") or data.get("activation_quantization") else "none"
        )
        static = any(extra.kind == "input_scale" for extra in extras)
        return weight._replace(name=name, extras=extras, activations="static" if static else activations)

    def _affine(self, module: str, kind: str, data: Json) -> Weight:
        weight = byte_codes(self.catalog, f"{module}_qdata", FP8 if kind == "Float8Tensor" else ("I8",))
        element = INTEGERS.get(_dtype(data.get("target_dtype"))) if kind.startswith("Intx") else None
        if element and element.bits < 8:
            codes = Part(weight.data.tensor, signed_bytes(element))
            weight = weight._replace(data=codes, scheme=scheme_of(element, TENSOR))
        sizes = setting(data, "block_size", list, [])
        if len(sizes) != len(weight.shape) or len(sizes) < 2 or not all(type(n) is int and n > 0 for n in sizes):
            raise misfit(weight.name, f"its block_size is {sizes!r:.60}, which does not fit its shape")
        height, width = (None if n >= size else n for n, size in zip(sizes[-2:], weight.shape[-2:], strict=True))
        # A block that is exactly as tall or as wide as a small weight is still a block.
        block = (sizes[-2], sizes[-1]) if sizes[-2] == sizes[-1] and (height or width) else (height, width)
        return with_scale(self.catalog, weight, f"{module}_scale", block, FLOATS)

    def _microscaled(self, module: str, kind: str, data: Json) -> Weight:
        catalog, name, element = self.catalog, f"{module}_qdata", _dtype(data.get("elem_dtype"))
        if element in SIX_BITS:
            codes = Part(catalog.need(name, ("U8",)), Packing(spread=True))
            weight = Weight(name, codes.tensor.shape, codes, scheme_of(SIX_BITS[element], TENSOR))
        else:
            weight = byte_codes(catalog, name) if element.startswith("float8") else narrow_codes(catalog, name)
        assert weight.scheme
        format, dtypes = (E4M3, ("F8_E4M3",)) if kind == "NVFP4Tensor" else (E8M0, EXPONENTS)
        scheme = scheme_of(weight.scheme.element, (1, size_setting(data, "block_size")), format)
        weight = weight._replace(scheme=scheme)
        if data.get("is_swizzled_scales"):
            return weight._replace(scale=swizzled_scales(catalog, weight, f"{module}_scale", dtypes))
        grid = (*batch_axes(weight), *scheme.grid(*weight.geometry[1:]))
        return weight._replace(scale=catalog.part(f"{module}_scale", dtypes, grid))

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and NAMES_KEY not in self.catalog.metadata:
            problem, effect = "the header's metadata lacks it", "torchao does not recognise the file"
            yield Finding(FindingCode.BAD_CONFIG, NAMES_KEY, problem, effect, "Save the model again")


def _object(kind: str, data: object, version: int | None = None) -> Json:
    """As torchao writes one. It gives versions in a config, and none in a header."""
    return {"_type": kind, **({"_version": version} if version else {}), "_data": data}


def _granularity(scheme: Scheme, version: int | None = None) -> Json:
    if scheme.block[1]:
        return _object("PerGroup", {"group_size": scheme.block[1]}, version)
    return _object("PerRow", {"dim": -1}, version) if scheme.block == ROW else _object("PerTensor", {}, version)


class TorchaoWriter(Writer):
    """Weight-only unless asked otherwise, which runs on any device."""

    name = TorchaoReader.name

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            if scheme not in WRITTEN:
                return f"it is written in {', '.join(each.name for each in WRITTEN)}, and not in {scheme.name}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        width = scheme.block[1] or 1
        return f"torchao needs rows that divide by {width}, and these hold {columns}" if columns % width else None

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        part, is_int = parts_of(module), scheme.element.is_integer
        data = part("_weight_qdata", "I8" if is_int else E4M3.dtype, *shape, packing=SIGNED if is_int else PLAIN)
        scale = part("_weight_scale", scale_format.dtype, *scheme.grid(*shape))
        is_dynamic = self.options.activations_for(scheme) == "dynamic" and scheme.block == ROW
        return Weight(f"{module}.weight", shape, data, scheme, scale, activations="dynamic" if is_dynamic else "none")

    def metadata(self, weights: Layers) -> Mapping[str, str]:
        """Loaders take one shard's list of names for the whole model's, and drop any tensor that it lacks."""
        entries = {}
        for name, weight in weights:
            if "." not in name and not self.options.model.is_diffusers:  # torchao cannot parse it, as diffusers knows
                continue
            entries[name] = json.dumps(self._entry(weight))
            # transformers looks a weight up under the name that it has given it by then.
            if weight.scheme and (loaded := self.options.model.transformers_name(name.removesuffix(".weight"))):
                entries[f"{loaded}.weight"] = entries[name]
        return {**entries, NAMES_KEY: json.dumps(list(entries))}

    def _entry(self, weight: Weight) -> Json:
        if (scheme := weight.scheme) is None:
            return {"_type": "Tensor"}
        is_dynamic, (_, rows, columns) = weight.activations == "dynamic", weight.geometry
        data: Json = {"block_size": [*(1 for _ in weight.shape[:-2]), *scheme.block_shape(rows, columns)]}
        data["dtype"] = _object("torch.dtype", self.options.dtype.name)
        inputs: Json = {"granularity": _granularity(scheme)}
        if scheme.element.is_integer:
            kind, inputs = "Int8", inputs | {"mapping_type": _object("MappingType", "SYMMETRIC")}
        else:
            kind, inputs = "Float8", inputs | {"float8_dtype": _object("torch.dtype", "float8_e4m3fn")}
            data["mm_config"] = _object("Float8MMConfig", {"use_fast_accum": True}) if is_dynamic else None
            data["kernel_preference"] = _object("KernelPreference", "AUTO")
        data["act_quant_kwargs"] = _object(f"QuantizeTensorTo{kind}Kwargs", inputs) if is_dynamic else None
        return {**_object(f"{kind}Tensor", data), "_tensor_data_names": ["qdata", "scale"]}

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        """Loaders go by each tensor's own entry, so the config need only name the first kind."""
        scheme = kinds[0].scheme
        assert scheme
        kind = "Int8" if scheme.element.is_integer else "Float8"
        is_dynamic = kinds[0].activations == "dynamic"
        name = f"{kind}DynamicActivation{kind}WeightConfig" if is_dynamic else f"{kind}WeightOnlyConfig"
        config = _object(name, {"granularity": _granularity(scheme, 1)}, 2)
        return Description(
            {"quant_method": self.name, "quant_type": {"default": config}, "modules_to_not_convert": None}
        )
