"""compressed-tensors: what llm-compressor writes, and transformers and vLLM load."""

import re
import struct
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.layouts.common.codes_and_scales import narrow_codes, parts_of, scheme_of, signed_bytes, zeros
from qconvert.layouts.common.config_section import (
    bad_config,
    block_setting,
    config_fault,
    names_setting,
    setting,
    size_setting,
)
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
    words,
)
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import BY_CLASS, Targets
from qconvert.layouts.common.unread_encodings import unread
from qconvert.schemes.formats import BY_DTYPE, E2M1, E2M3, E4M3, E5M2, E8M0, Format, integer
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme
from qconvert.weights.packing import PLAIN, SIGNED, Packing, Part
from qconvert.weights.weight import Activations, Extra, Weight

NAME = "compressed-tensors"
MXFP6 = Scheme(E2M3, (1, 32), E8M0)
NAMED_FORMATS = {
    NVFP4: "nvfp4-pack-quantized",
    MXFP4: "mxfp4-pack-quantized",
    MXFP6: "mxfp6-pack-quantized",
    MXFP8: "mxfp8-quantized",
}
UNPACKED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized")  # they differ only in name
OPEN_FORMATS = ("mixed-precision", "")  # these leave it to the scheme
FORMATS = (*NAMED_FORMATS.values(), "pack-quantized", *UNPACKED_FORMATS, *OPEN_FORMATS)
ACROSS = Packing(across=True)
FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
COMPANIONS = {
    "input_scale": "input_scale",
    "input_global_scale": "input_scale_inverse",
    **dict.fromkeys(("input_zero_point", "output_scale", "output_zero_point"), "other"),
}


def _shape_extra(tensor: Tensor, shape: tuple[int, int]) -> Extra:
    return Extra(tensor, "constant", struct.pack("<2q" if tensor.dtype == "I64" else "<2i", *shape))


@dataclass(frozen=True)
class Group:
    targets: Targets
    scheme: Scheme
    format: str
    activations: Activations
    inputs: Json  # how the activations are rounded

    def describes(self, scheme: Scheme | None) -> bool:
        """As far as a config can: it does not say which FP8 it means."""
        return (replace(scheme, element=E4M3) if scheme and scheme.element == E5M2 else scheme) == self.scheme

    @property
    def has_unusual_inputs(self) -> bool:
        """Whether activations are rounded to another type than the weights, or with a zero point."""
        element = self.scheme.element
        usual = {"type": "int" if element.is_integer else "float", "num_bits": element.bits, "symmetric": True}
        return any(self.inputs.get(key, value) != value for key, value in usual.items())

    @property
    def mixes_tensor_and_token(self) -> bool:
        return self.scheme.block == TENSOR and self.inputs.get("strategy") == "token"


def _block(weights: Json) -> Block:
    size = setting(weights, "group_size", int)
    strategy = setting(weights, "strategy", str, "tensor" if size is None else "group").lower()
    if strategy == "tensor":
        return TENSOR
    if strategy == "channel" or (strategy == "group" and size == -1):
        return ROW
    if strategy in ("group", "tensor_group"):
        return 1, size_setting(weights, "group_size")
    if spelled := re.fullmatch(r"(\d{1,9})x(\d{1,9})", str(weights.get("block_structure"))):  # as older releases did
        weights = {"block_structure": [int(spelled[1]), int(spelled[2])]}
    if strategy == "block" and (block := block_setting(weights, "block_structure")):
        return block
    raise bad_config(f"the strategy {strategy!r:.60} is unknown, or lacks its size")


def _format_of(weight: Weight) -> str:
    assert weight.scheme
    by_dtype = {"I32": "pack-quantized", "I8": "int-quantized"}
    return NAMED_FORMATS.get(weight.scheme) or by_dtype.get(weight.data.tensor.dtype, "float-quantized")


def _group(group: Json, default_format: str) -> Group:
    weights, format = setting(group, "weights", dict), setting(group, "format", str, default_format)
    if format not in FORMATS:
        raise unread("The config", f"has weights in compressed-tensors' format {format}")
    kind, bits = setting(weights, "type", str, "int").lower(), setting(weights, "num_bits", int, 8)
    block, symmetric = _block(weights), setting(weights, "symmetric", bool, True)
    narrow = {(scheme.element.bits, scheme.block): scheme for scheme in (NVFP4, MXFP4, MXFP6)}
    if kind == "int" and 2 <= bits <= 8 and str(weights.get("strategy")).lower() != "tensor_group":
        scheme = Scheme(integer(bits), block, zero_point=not symmetric)
    elif kind == "float" and (bits, block) in narrow and symmetric:
        scheme = narrow[bits, block]
    elif kind == "float" and bits == 8 and symmetric:
        is_mx = format == "mxfp8-quantized" or weights.get("scale_dtype") in ("torch.uint8", "uint8")
        scheme = Scheme(E4M3, block, E8M0 if is_mx else None)
    else:
        what = f"{bits}-bit {'' if symmetric else 'asymmetric '}{kind} weights with {weights.get('strategy')} scales"
        raise unread("The config", f"has {what}")
    inputs = setting(group, "input_activations", dict)
    activations: Activations = "none" if not inputs else "dynamic" if inputs.get("dynamic") is True else "static"
    return Group(Targets(names_setting(group, "targets")), scheme, format, activations, inputs or {})


class CompressedTensorsReader(Reader):
    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        outer = catalog.quantization
        sparsity = setting(setting(outer, "sparsity_config", dict, {}), "format", str, "dense")
        if sparsity != "dense" or outer.get("transform_config"):
            what = "rotated by a transform_config" if sparsity == "dense" else f"stored as {sparsity}"
            raise unread("The config", f"has weights that are {what}")
        self.config: Json = setting(outer, "quantization_config", dict, outer)  # the first releases nested it
        groups, format = setting(self.config, "config_groups", dict, {}), setting(self.config, "format", str, "")
        sections = [setting(groups, key, dict, {}) for key in groups]
        self.groups = [_group(section, format) for section in sections if setting(section, "weights", dict)]
        self.ignore = Targets(names_setting(self.config, "ignore"))
        self.names = ModuleNames(catalog.config)

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        config = catalog.quantization
        unnamed = not catalog.method and "quant_algo" not in config and "config_groups" in config
        return catalog.method in (NAME, "compressed_tensors", "sparseml") or unnamed

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale", "weight_packed"), (*FP8, "I8"))

    def declares(self, module: str) -> bool:
        return self.ignore.rank(module) <= BY_CLASS and any(group.targets.rank(module) for group in self.groups)

    def group_named(self, module: str) -> Group | None:
        """The group that the library itself gives a linear layer of this name."""
        return max(self.groups, key=lambda group: group.targets.rank(module)) if self.declares(module) else None

    def _ranks(self, module: str) -> list[int]:
        """How closely each group targets this module. If none names it as it is stored, loaders' names for it count."""
        ranks = [group.targets.rank(module) for group in self.groups]
        if max(ranks, default=0) > BY_CLASS:
            return ranks
        names = self.names.of(module)
        return [max(map(group.targets.rank, names)) for group in self.groups]

    def weight(self, module: str) -> Weight:
        if len(self.groups) == 1:
            return self._weight(module, self.groups[0])
        ranks = self._ranks(module)
        best = max(ranks, default=0)
        # An architecture that we do not know may have still other names: then the tensors must settle it.
        fitting, faults = [], []
        for group in (group for group, rank in zip(self.groups, ranks, strict=True) if rank == best):
            try:
                fitting.append(self._weight(module, group))
            except BrokenCheckpointError as error:
                faults.append(error)
        if fitting and (best or len({weight.scheme for weight in fitting}) == 1):
            return fitting[0]
        raise faults[0] if best else misfit(f"{module}.weight", "it is quantized, but no group in the config covers it")

    def _weight(self, module: str, group: Group) -> Weight:
        catalog, name = self.catalog, f"{module}.weight"
        weight = self._codes(name, group)
        assert weight.scheme
        scheme, grid = weight.scheme, weight.scheme.grid(*weight.shape)
        dtypes = {E8M0: EXPONENTS, E4M3: ("F8_E4M3",), None: FLOATS}[scheme.scale_format]
        scale, zero = catalog.part(f"{name}_scale", dtypes, grid), None
        points = catalog.tensors.get(f"{name}_zero_point")
        extras = catalog.extras(f"{module}.", COMPANIONS) + weight.extras
        # Older releases left zero points unpacked, and stored zeros for symmetric weights.
        if scheme.zero_point and points and points.dtype == "I32" and not weight.data.packing.whole_fields:
            zero = catalog.part(points.name, ("I32",), (words(grid[0], scheme.element.bits), grid[1]), ACROSS)
        elif scheme.zero_point:
            zero = catalog.part(f"{name}_zero_point", ("I8",), grid, signed_bytes(scheme.element))
        elif points:
            extras += (zeros(points),)
        has_groups = f"{name}_g_idx" in catalog.tensors
        return weight._replace(
            scale=scale,
            zero=zero,
            global_scale=catalog.part(f"{name}_global_scale", FLOATS, (1,)) if scheme.global_scale else None,
            global_divides=scheme.global_scale,
            groups=catalog.part(f"{name}_g_idx", ("I32",), weight.shape[1:]) if has_groups else None,
            extras=extras,
            activations=group.activations,
        )

    def _codes(self, name: str, group: Group) -> Weight:
        catalog, scheme, element = self.catalog, group.scheme, group.scheme.element
        if element in (E2M1, E2M3):
            catalog.need(f"{name}_packed", ("U8",), 2)
            return narrow_codes(catalog, f"{name}_packed", element)._replace(name=name, scheme=scheme)
        if not element.is_integer:  # the config cannot say which FP8 it is
            tensor = catalog.need(name, FP8, 2)
            scheme = scheme_of(BY_DTYPE[tensor.dtype], scheme.block, scheme.scale_format)
            return Weight(name, tensor.shape, Part(tensor), scheme)
        if f"{name}_packed" in catalog.tensors or group.format == "pack-quantized":
            return self._packed(name, scheme)
        tensor = catalog.need(name, ("I8",), 2)
        return Weight(name, tensor.shape, Part(tensor, signed_bytes(element)), scheme)

    def _packed(self, name: str, scheme: Scheme) -> Weight:
        catalog, bits, (height, width) = self.catalog, scheme.element.bits, scheme.block
        rows, count = catalog.need(f"{name}_packed", ("I32",), 2).shape
        stored = catalog.part(f"{name}_shape", ("I64", "I32"), (2,)).tensor
        # Groups divide a row exactly, which spares a read; a conversion checks the stored shape all the same.
        if height == 1 and width and 32 % bits == 0 and width * bits >= 32 and count * 32 % (width * bits) == 0:
            shape = rows, count * 32 // bits
        else:
            shape = struct.unpack("<2q" if stored.dtype == "I64" else "<2i", catalog.read(stored.name))
        if min(shape) < 0:
            raise misfit(stored.name, f"it holds the impossible shape {list(shape)}")
        # Older releases let no field straddle two words.
        old = count != words(shape[1], bits) and count == -(-shape[1] // (32 // bits))
        wanted = shape[0], count if old else words(shape[1], bits)
        data = catalog.part(f"{name}_packed", ("I32",), wanted, Packing(whole_fields=True) if old else PLAIN)
        return Weight(name, shape, data, scheme, extras=(_shape_extra(stored, shape),))

    def absences(self) -> Iterable[Finding]:
        cache = self.config.get("kv_cache_scheme")
        if not isinstance(cache, dict) or cache.get("dynamic"):
            return
        for scale in ("k_scale", "v_scale"):
            # Older releases had one scale for both, or called them the projections' output scales.
            if self.catalog.last_names.isdisjoint((scale, "kv_scale", "output_scale")):
                problem = f"it declares a static kv_cache_scheme, but there is no {scale}"
                yield config_fault(
                    problem, "vLLM rounds the cache with a scale that nobody measured", "Calibrate, or remove it"
                )
                return

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        status = str(self.config.get("quantization_status")).lower()
        if weights and status != "compressed":  # older releases left it "frozen", which vLLM takes
            problem, effect = "quantization_status is not set to compressed", "transformers gives NaN logits"
            yield config_fault(problem, effect, 'Set it to "compressed"', "warning" if status == "frozen" else "error")
        for weight in {(weight.scheme, weight.data.tensor.dtype): weight for weight in weights}.values():
            assert weight.format
            named = [group.format for group in self.groups if group.scheme.element.bits == weight.format.bits]
            wanted = _format_of(weight)
            if {wanted, *OPEN_FORMATS, *(UNPACKED_FORMATS if wanted in UNPACKED_FORMATS else ())}.isdisjoint(named):
                problem = f"it is stored as {wanted}, but the config's format is {named[0]}"
                yield Finding(
                    FindingCode.BAD_CONFIG, weight.name, problem, "Loading fails", f"Set the format to {wanted}"
                )
        for weight in weights:
            assert weight.scheme
            assert weight.scale
            name, dtype, shape = weight.scale.tensor
            if dtype == "F8_E8M0":
                effect = "transformers loads it and gives garbage"
                yield Finding(
                    FindingCode.MISFIT_PART, name, "it is stored as F8_E8M0", effect, "Store the same bytes as U8"
                )
            grid = (*weight.shape[:-2], *weight.scheme.grid(*weight.geometry[1:]))
            if weight.scheme.block != TENSOR and not weight.transposed and shape != grid:
                problem = f"its shape is {list(shape)}"
                yield Finding(FindingCode.MISFIT_PART, name, problem, "Loading fails", f"Reshape it to {list(grid)}")


class CompressedTensorsWriter(Writer):
    name = NAME

    @staticmethod
    def cannot_hold(schemes: Collection[Scheme]) -> str | None:
        for scheme in schemes:
            plain = scheme.scale_format is None and (scheme.element.is_integer or scheme.element in (E4M3, E5M2))
            if not (plain and (scheme.block == TENSOR or scheme.block[0])) and scheme not in (NVFP4, MXFP4, MXFP8):
                return f"it has no format for {scheme.name}"
        return None

    @staticmethod
    def cannot_shape(scheme: Scheme, rows: int, columns: int) -> str | None:
        # Ragged FP8 groups can be spelled as blocks; no other group may be short.
        if scheme.is_ragged(columns) and (scheme.element.is_integer or scheme.scale_format):
            return f"{scheme.name} needs rows that divide by {scheme.block[1]}, and these hold {columns}"
        return None

    def scale_format(self, model_format: Format) -> Format:
        return model_format

    def cache_scales(self, attention: str) -> tuple[Tensor, Tensor]:
        return Tensor(f"{attention}.k_scale", "F32", (1,)), Tensor(f"{attention}.v_scale", "F32", (1,))

    def _activations(self, scheme: Scheme) -> Activations:
        asked = self.options.activations_for(scheme)
        fp8 = scheme.element.bits == 8 and not scheme.element.is_integer and scheme != MXFP8
        int8 = scheme.element.bits == 8 and scheme.element.is_integer and scheme.block == ROW and not scheme.zero_point
        if asked == "static" and (scheme == NVFP4 or int8 or (fp8 and scheme.block[1] is None)):
            return "static"
        # transformers cannot round activations in groups that do not divide the row.
        groupable = not (self.options.ragged and scheme.block[1])
        if asked in ("dynamic", "static"):
            return "dynamic" if (fp8 or int8 or scheme.scale_format == E8M0) and groupable else "none"
        # vLLM takes FP8 blocks and FP8 experts only with activations.
        wanted = fp8 and groupable and scheme.block != (1, 128)
        return "dynamic" if wanted and asked is None else "none"

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        part, (rows, columns), grid, bits = parts_of(module), shape, scheme.grid(*shape), scheme.element.bits
        activations, zero = self._activations(scheme), None
        extras: tuple[Extra, ...] = ()
        if activations == "static" and scheme.global_scale:
            extras = (Extra(part("input_global_scale", "F32", 1).tensor, "input_scale_inverse"),)
        elif activations == "static":
            extras = (Extra(part("input_scale", scale_format.dtype, 1).tensor, "input_scale"),)
        if scheme.element == E2M1:
            data = part("weight_packed", "U8", rows, columns // 2)
        elif not scheme.element.is_integer:
            data = part("weight", scheme.element.dtype, *shape)
        elif activations != "none":
            data = part("weight", "I8", *shape, packing=SIGNED)
        else:
            data = part("weight_packed", "I32", rows, words(columns, bits))
            extras += (_shape_extra(part("weight_shape", "I64", 2).tensor, shape),)
            if scheme.zero_point and scheme.block == TENSOR:
                zero = part("weight_zero_point", "I8", 1, packing=signed_bytes(scheme.element))
            elif scheme.zero_point:
                zero = part("weight_zero_point", "I32", words(grid[0], bits), grid[1], packing=ACROSS)
        scale_dtype = "U8" if scale_format == E8M0 else scale_format.dtype
        return Weight(
            f"{module}.weight",
            shape,
            data,
            scheme,
            scale=part("weight_scale", scale_dtype, *((1,) if scheme.block == TENSOR else grid)),
            zero=zero,
            global_scale=part("weight_global_scale", "F32", 1) if scheme.global_scale else None,
            global_divides=scheme.global_scale,
            extras=extras,
            activations=activations,
        )

    def describe(self, kinds: Sequence[Weight], quantized: Layers, kept: Sequence[str]) -> Description:
        model = self.options.model
        by_scheme = {weight.scheme: weight for weight in reversed(kinds)}
        modules: dict[Scheme | None, list[str]] = {weight.scheme: [] for weight in kinds}
        for module, weight in quantized if len(modules) > 1 else ():
            modules[weight.scheme].append(module)
        groups = {}
        # The commonest scheme takes every linear layer that is neither ignored nor named by another group.
        for number, scheme in enumerate(sorted(modules, key=lambda scheme: -len(modules[scheme]))):
            targets = model.loader_names(modules[scheme]) if number else ["Linear"]
            groups[f"group_{number}"] = {"targets": targets, **self._group(by_scheme[scheme])}
        formats = {group["format"] for group in groups.values()}
        return Description(
            {
                "quant_method": NAME,
                "format": formats.pop() if len(formats) == 1 else "mixed-precision",
                "quantization_status": "compressed",
                "config_groups": groups,
                "ignore": model.loader_names(kept),
                **({"kv_cache_scheme": FP8_CACHE} if self.options.kv_cache else {}),
                **({"dequantize": True} if model.dequantizes_on_load({*filter(None, by_scheme)}) else {}),
            }
        )

    def _group(self, weight: Weight) -> Json:
        scheme = weight.scheme
        assert scheme
        element, (height, width) = scheme.element, scheme.block
        common = {"type": "int" if element.is_integer else "float", "num_bits": element.bits}
        shape: Json
        if width is None:
            shape = {"strategy": "channel" if height else "tensor"}
        elif scheme.scale_format:
            strategy = "tensor_group" if scheme.global_scale else "group"
            dtype = "torch.uint8" if scheme.scale_format == E8M0 else "torch.float8_e4m3fn"
            shape = {"strategy": strategy, "group_size": width, "scale_dtype": dtype}
        elif height == 1 and (element.is_integer or not self.options.ragged):
            shape = {"strategy": "group", "group_size": width}
        else:
            shape = {"strategy": "block", "block_structure": [height, width]}
        inputs: Json | None = None
        if weight.activations == "static":
            inputs = {**shape, "dynamic": "local"} if scheme.global_scale else {"strategy": "tensor", "dynamic": False}
        elif weight.activations == "dynamic" and width:
            inputs = {**(shape if scheme.scale_format else {"strategy": "group", "group_size": width}), "dynamic": True}
        elif weight.activations == "dynamic":
            # vLLM's experts pair per-tensor weights with per-tensor activations only.
            per_tensor = height is None and self.options.experts
            inputs = {"strategy": "tensor" if per_tensor else "token", "dynamic": True}
        return {
            "format": _format_of(weight),
            "weights": {**common, **shape, "symmetric": not scheme.zero_point, "dynamic": False},
            "input_activations": inputs and {**common, **inputs, "symmetric": True},
        }
