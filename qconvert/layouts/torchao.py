"""torchao: tensor subclasses flattened into `_weight_qdata` and its siblings, each described in the header."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import (
    byte_codes,
    global_scale,
    has_input_scale,
    narrow_codes,
    new_part,
    scale_shape,
    scheme_of,
    signed_bytes,
    swizzled_scales,
    with_scale,
    with_zero_point,
)
from qconvert.layouts.common.config_section import names_setting, setting, size_setting
from qconvert.layouts.common.input_rounding import Rounding, has_stored_scale, inexpressible, static_rounding
from qconvert.layouts.common.patterns import SkipList
from qconvert.layouts.common.reader_and_writer import (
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
from qconvert.layouts.common.shape_arithmetic import are_positive_integers
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, INT8, Format, integer
from qconvert.schemes.scheme import ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import SIGNED, Packing, Part
from qconvert.weights.weight import Activations, Extra, Weight

NAME = "torchao"
NAMES_KEY = "tensor_names"
_COMPANIONS = {"act_per_tensor_scale": "input_scale", "act_quant_scale": "input_scale", "act_quant_zero_point": "other"}
_NARROW_INTEGERS = {f"int{bits}": integer(bits) for bits in range(1, 8)}
_SIX_BIT_FLOATS = {"fp6_e2m3": E2M3, "fp6_e3m2": E3M2}
_INPUT_ELEMENTS = {"float8_e4m3fn": E4M3, "float8_e5m2": E5M2, "float4_e2m1fn_x2": E2M1, **_SIX_BIT_FLOATS}
_INPUT_BLOCKS = {"PerRow": ROW, "PerTensor": TENSOR}  # by granularity
_WRITTEN_SCHEMES = (Scheme(E4M3, TENSOR), Scheme(E4M3, ROW), Scheme(INT8, ROW), Scheme(INT8, (1, 128)))


class TorchaoReader(Reader):
    """Reads each weight by its entry in the header, which names its tensor subclass and gives its attributes."""

    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        self.skipped = SkipList(names_setting(catalog.quantization, "modules_to_not_convert"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        if catalog.quantization:
            return catalog.method == NAME
        return any(last_name.startswith("_") and last_name.endswith("_qdata") for last_name in catalog.last_names)

    def modules(self) -> Iterable[str]:
        """Returns what each weight's tensors' names start with, such as `proj._weight`."""
        keys = [name.removesuffix("_qdata") for name in self.catalog.tensors if name.endswith("_qdata")]
        return [key for key in keys if key.rpartition(".")[2].startswith("_")]

    def declares(self, module: str) -> bool | None:
        return False if module in self.skipped else None

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        name = _dense_name(module)
        entry = self._header_entry(module, name)
        subclass = setting(entry, "_type", str)
        attributes = setting(entry, "_data", dict, {})
        if subclass in ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor"):
            weight = self._byte_weight(module, subclass, attributes)
        elif subclass in ("NVFP4Tensor", "MXTensor"):
            weight = self._microscaled_weight(module, subclass, attributes)
        else:
            raise unread(name, f"is torchao's {subclass}")
        weight = self._with_listed_parts(weight, module, subclass, names_setting(entry, "_tensor_data_names"))
        extras = catalog.extras(f"{module}_", _COMPANIONS)
        return weight._replace(name=name, extras=extras, activations=_activations(attributes, extras))

    def _header_entry(self, module: str, name: str) -> Json:
        if name not in self.catalog.metadata:
            problem = f"the header's metadata has no entry for {name}, which says how it is stored"
            raise misfit(f"{module}_qdata", problem)
        return self.catalog.parse(self.catalog.metadata[name], f"The header's entry for {name}")

    def _byte_weight(self, module: str, subclass: str, attributes: Json) -> Weight:
        """Returns FP8 or integer codes, one to a byte, with float scales."""
        weight = byte_codes(self.catalog, f"{module}_qdata", FP8 if subclass == "Float8Tensor" else ("I8",))
        element = _NARROW_INTEGERS.get(_dtype_name(attributes.get("target_dtype")))
        if element and subclass == "IntxUnpackedToInt8Tensor":
            codes = Part(weight.data.tensor, signed_bytes(element))
            weight = weight._replace(data=codes, scheme=scheme_of(element, TENSOR))
        return with_scale(self.catalog, weight, f"{module}_scale", _parse_block(attributes, weight), FLOATS)

    def _microscaled_weight(self, module: str, subclass: str, attributes: Json) -> Weight:
        """Returns the codes of NVFP4 or of an MX scheme with their block scales, which may be swizzled."""
        catalog = self.catalog
        weight = self._microscaled_codes(f"{module}_qdata", _dtype_name(attributes.get("elem_dtype")))
        assert weight.scheme
        is_nvfp4 = subclass == "NVFP4Tensor"
        block = (1, size_setting(attributes, "block_size"))
        scheme = scheme_of(weight.scheme.element, block, E4M3 if is_nvfp4 else E8M0)
        weight = weight._replace(scheme=scheme)
        scale_dtypes = ("F8_E4M3",) if is_nvfp4 else EXPONENTS
        if attributes.get("is_swizzled_scales"):
            scale = swizzled_scales(catalog, weight, f"{module}_scale", scale_dtypes)
        else:
            scale = catalog.part(f"{module}_scale", scale_dtypes, scale_shape(weight, scheme))
        return weight._replace(scale=scale)

    def _microscaled_codes(self, name: str, element_name: str) -> Weight:
        if element_name in _SIX_BIT_FLOATS:
            codes = self.catalog.need(name, ("U8",))
            scheme = scheme_of(_SIX_BIT_FLOATS[element_name], TENSOR)
            return Weight(name, codes.shape, Part(codes, Packing(spread=True)), scheme)
        if element_name.startswith("float8"):
            return byte_codes(self.catalog, name)
        return narrow_codes(self.catalog, name)

    def _with_listed_parts(self, weight: Weight, module: str, subclass: str, part_names: list[str]) -> Weight:
        """Returns the weight with its zero points or its global scale, if its entry lists them."""
        scheme = weight.scheme
        assert scheme
        if "zero_point" in part_names and scheme.element.is_integer:
            return with_zero_point(self.catalog, weight, f"{module}_zero_point")
        if "per_tensor_scale" in part_names and subclass == "NVFP4Tensor":
            return weight._replace(
                scheme=scheme_of(E2M1, scheme.block, E4M3, global_scale=True),
                global_scale=global_scale(self.catalog, weight, f"{module}_per_tensor_scale"),
            )
        return weight

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.activations == "none":
            return None
        module = weight.data.tensor.name.removesuffix("_qdata")
        attributes = setting(self._header_entry(module, _dense_name(module)), "_data", dict, {})
        if attributes.get("activation_quantization"):
            name = _dtype_name(attributes["activation_quantization"])
            if name.lower() != "int8_asym_per_token":
                raise inexpressible(weight.module, f"the activation_quantization {name:.60}")
            return Rounding(Scheme(INT8, ROW, zero_point=True), is_static=False)
        arguments = setting(attributes, "act_quant_kwargs", dict)
        if not arguments:  # torchao then ignores a stored scale
            return None
        return _input_rounding(weight, setting(arguments, "_type", str, ""), setting(arguments, "_data", dict, {}))

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and NAMES_KEY not in self.catalog.metadata:
            yield Finding(
                FindingCode.BAD_CONFIG,
                NAMES_KEY,
                problem="the header's metadata lacks it",
                effect="torchao does not recognise the file",
                mend="Save the model again",
            )


def _dense_name(module: str) -> str:
    """Returns the name of the weight whose tensors' names start so: `proj.weight` for `proj._weight`."""
    parent, dot, last_name = module.rpartition(".")
    return parent + dot + last_name.removeprefix("_")


def _dtype_name(value: object) -> str:
    """Returns the name of a dtype, which torchao writes as an object if torch has it, and otherwise as a string."""
    return str(value.get("_data") if isinstance(value, dict) else value)


def _parse_block(attributes: Json, weight: Weight) -> Block:
    """Returns the block from `block_size`, which has a length for each of the weight's axes."""
    sizes = setting(attributes, "block_size", list, [])
    if len(sizes) != len(weight.shape) or len(sizes) < 2 or not are_positive_integers(sizes):
        raise misfit(weight.name, f"its block_size is {sizes!r:.60}, which does not fit its shape")
    height, width = sizes[-2:]
    rows, columns = weight.shape[-2:]
    block = (height if height < rows else None, width if width < columns else None)
    # A square block that is exactly as tall or as wide as a small weight is still a block.
    if height == width and block != TENSOR:
        return height, width
    return block


def _activations(attributes: Json, extras: Sequence[Extra]) -> Activations:
    if has_input_scale(extras):
        return "static"
    if attributes.get("act_quant_kwargs") or attributes.get("activation_quantization"):
        return "dynamic"
    return "none"


def _input_rounding(weight: Weight, kind: str, settings: Json) -> Rounding:
    """Returns the rounding that `act_quant_kwargs` of this class and with these settings ask for."""
    for key in ("hp_value_lb", "reduce_range"):
        if settings.get(key):
            raise inexpressible(weight.module, f"{key} in act_quant_kwargs")
    scheme = _input_scheme(weight, kind, settings)
    if scheme is None:
        raise inexpressible(weight.module, f"the act_quant_kwargs {kind:.60} with {settings!r:.200}")
    if has_stored_scale(weight) and not settings.get("use_dynamic_per_tensor_scale"):
        return static_rounding(weight, scheme)
    return Rounding(
        scheme,
        is_static=False,
        powers_of_two=_dtype_name(settings.get("scaling_mode")) == "RCEIL",
        limit=setting(settings, "hp_value_ub", int | float),
    )


def _input_scheme(weight: Weight, kind: str, settings: Json) -> Scheme | None:
    """Returns the scheme that `act_quant_kwargs` describe, or None if it is none that we know."""
    if kind == "QuantizeTensorToNVFP4Kwargs":
        has_global_scale = bool(settings.get("use_dynamic_per_tensor_scale")) or has_stored_scale(weight)
        return Scheme(E2M1, (1, size_setting(settings, "block_size", 16)), E4M3, global_scale=has_global_scale)
    element = _INPUT_ELEMENTS.get(_dtype_name(settings.get("elem_dtype") or settings.get("float8_dtype")))
    if kind == "QuantizeTensorToMXKwargs" and element:
        return Scheme(element, (1, size_setting(settings, "block_size", 32)), E8M0)
    block = _INPUT_BLOCKS.get(setting(setting(settings, "granularity", dict, {}), "_type", str))
    if kind == "QuantizeTensorToFloat8Kwargs" and element and block:
        return Scheme(element, block)
    if kind == "QuantizeTensorToInt8Kwargs" and block:
        return Scheme(INT8, block, zero_point=_dtype_name(settings.get("mapping_type")) == "ASYMMETRIC")
    return None


class TorchaoWriter(Writer):
    """Writes FP8 or int8. Layers are weight-only unless asked otherwise, which runs on any device."""

    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            if scheme not in _WRITTEN_SCHEMES:
                names = ", ".join(other.name for other in _WRITTEN_SCHEMES)
                return f"it is written in {names}, and not in {scheme.name}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        if scheme.is_ragged(columns):
            return f"torchao needs rows that divide by {scheme.block[1]}, and these hold {columns}"
        return None

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        if scheme.element.is_integer:
            codes = new_part(module, "_weight_qdata", "I8", shape, SIGNED)
        else:
            codes = new_part(module, "_weight_qdata", E4M3.dtype, shape)
        is_dynamic = self.options.activations_for(scheme) == "dynamic" and scheme.block == ROW
        return Weight(
            f"{module}.weight",
            shape,
            data=codes,
            scheme=scheme,
            scale=new_part(module, "_weight_scale", scale_format.dtype, scheme.grid(*shape)),
            activations="dynamic" if is_dynamic else "none",
        )

    def metadata(self, weights: Layers) -> Mapping[str, str]:
        """Returns an entry for every weight of the model, and the list of their names.

        Loaders take one shard's list for the whole model's, and drop any tensor that it lacks.
        """
        model = self.options.model
        entries = {}
        for name, weight in weights:
            if "." not in name and not model.is_diffusers:  # torchao cannot parse it, as diffusers knows
                continue
            entries[name] = json.dumps(self._header_entry(weight))
            # transformers looks a weight up under the name that it has given it by then.
            loaded_module = model.transformers_name(name.removesuffix(".weight")) if weight.scheme else None
            if loaded_module:
                entries[f"{loaded_module}.weight"] = entries[name]
        return {**entries, NAMES_KEY: json.dumps(list(entries))}

    def _header_entry(self, weight: Weight) -> Json:
        """Returns the entry from which torchao rebuilds a weight's tensor subclass."""
        scheme = weight.scheme
        if scheme is None:
            return {"_type": "Tensor"}
        type_name = _type_name(scheme)
        is_dynamic = weight.activations == "dynamic"
        _, rows, columns = weight.geometry
        batch_sizes = [1 for _ in weight.shape[:-2]]
        attributes: Json = {
            "block_size": batch_sizes + list(scheme.block_shape(rows, columns)),
            "dtype": _object("torch.dtype", self.options.dtype.name),
        }
        input_settings: Json = {"granularity": _granularity(scheme)}
        if scheme.element.is_integer:
            input_settings["mapping_type"] = _object("MappingType", "SYMMETRIC")
        else:
            input_settings["float8_dtype"] = _object("torch.dtype", "float8_e4m3fn")
            attributes["mm_config"] = _object("Float8MMConfig", {"use_fast_accum": True}) if is_dynamic else None
            attributes["kernel_preference"] = _object("KernelPreference", "AUTO")
        attributes["act_quant_kwargs"] = None
        if is_dynamic:
            attributes["act_quant_kwargs"] = _object(f"QuantizeTensorTo{type_name}Kwargs", input_settings)
        entry = _object(f"{type_name}Tensor", attributes)
        entry["_tensor_data_names"] = ["qdata", "scale"]
        return entry

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        """Returns a config that names only the first kind, since loaders go by each tensor's own entry."""
        weight = kinds[0]
        assert weight.scheme
        type_name = _type_name(weight.scheme)
        if weight.activations == "dynamic":
            class_name = f"{type_name}DynamicActivation{type_name}WeightConfig"
        else:
            class_name = f"{type_name}WeightOnlyConfig"
        config = _object(class_name, {"granularity": _granularity(weight.scheme, version=1)}, version=2)
        return Description({"quant_method": NAME, "quant_type": {"default": config}, "modules_to_not_convert": None})


def _type_name(scheme: Scheme) -> str:
    """Returns the word for a scheme's codes in the names of torchao's classes."""
    return "Int8" if scheme.element.is_integer else "Float8"


def _object(class_name: str, data: object, version: int | None = None) -> Json:
    """Returns an object as torchao writes one in JSON. It gives versions in a config, and none in a header."""
    if version:
        return {"_type": class_name, "_version": version, "_data": data}
    return {"_type": class_name, "_data": data}


def _granularity(scheme: Scheme, version: int | None = None) -> Json:
    """Returns torchao's object for which values share a scale."""
    if scheme.block[1]:
        return _object("PerGroup", {"group_size": scheme.block[1]}, version)
    if scheme.block == ROW:
        return _object("PerRow", {"dim": -1}, version)
    return _object("PerTensor", {}, version)
