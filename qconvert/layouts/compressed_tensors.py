"""compressed-tensors: what llm-compressor writes, and transformers and vLLM load."""

import re
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from qconvert.checkpoint.documents import Json
from qconvert.checkpoint.header import Tensor
from qconvert.errors import Finding, InputError
from qconvert.layouts.base import (
    EXPONENTS,
    FLOATS,
    FP8,
    Catalog,
    Description,
    Reader,
    Writer,
    bad_config,
    block_setting,
    misfit,
    names_setting,
    setting,
)
from qconvert.layouts.weight import Activations, Extra, Weight
from qconvert.packing import PLAIN, SIGNED, Packing, Part
from qconvert.schemes.formats import BY_DTYPE, E2M1, E4M3, E5M2, E8M0, Format, integer
from qconvert.schemes.scheme import MXFP4, MXFP8, NVFP4, ROW, TENSOR, Block, Scheme

NAME = "compressed-tensors"
ACROSS = Packing(across=True)
COMPANIONS = {
    "input_scale": "input_scale",
    "input_global_scale": "input_scale_inverse",
    **dict.fromkeys(("input_zero_point", "output_scale", "output_zero_point"), "other"),
}


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _shape_extra(tensor: Tensor, shape: tuple[int, int]) -> Extra:
    return Extra(tensor, "constant", struct.pack("<2q" if tensor.dtype == "I64" else "<2i", *shape))


class Patterns:
    """A list of targets or of exclusions: exact module names, `re:` patterns and class names."""

    def __init__(self, entries: list[str]) -> None:
        self.names = frozenset(entries)
        try:
            self.patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except (re.error, OverflowError, RecursionError) as error:
            raise bad_config(f"a re: pattern is not valid ({error})") from None

    def rank(self, module: str) -> int:
        """0 for no match. A name outranks a pattern, and a pattern a class."""
        if module in self.names:
            return 3
        return 2 if any(pattern.match(module) for pattern in self.patterns) else int("Linear" in self.names)


@dataclass(frozen=True)
class Group:
    targets: Patterns
    scheme: Scheme
    format: str
    activations: Activations


def _block(weights: Json) -> Block:
    size = setting(weights, "group_size", int)
    strategy = setting(weights, "strategy", str, "tensor" if size is None else "group").lower()
    if strategy == "tensor":
        return TENSOR
    if strategy == "channel" or (strategy == "group" and size == -1):
        return ROW
    if strategy in ("group", "tensor_group") and size is not None and 0 < size < 1 << 31:
        return 1, size
    if strategy == "block" and (block := block_setting(weights, "block_structure")):
        return block
    raise bad_config(f"the strategy {strategy!r} is unknown, or lacks its size")


def _group(group: Json, default_format: str) -> Group:
    weights, format = setting(group, "weights", dict), setting(group, "format", str, default_format)
    kind, bits, block = (
        setting(weights, "type", str, "int").lower(),
        setting(weights, "num_bits", int, 8),
        _block(weights),
    )
    if kind == "int" and 2 <= bits <= 8:
        scheme = Scheme(integer(bits), block, zero_point=not setting(weights, "symmetric", bool, True))
    elif (kind, bits) == ("float", 4) and block in (NVFP4.block, MXFP4.block):
        scheme = NVFP4 if block == NVFP4.block else MXFP4
    elif (kind, bits) == ("float", 8):
        is_mx = format == "mxfp8-quantized" or weights.get("scale_dtype") == "torch.uint8"
        scheme = Scheme(E4M3, block, E8M0 if is_mx else None)
    else:
        raise InputError(
            f"The config has {bits}-bit {kind} weights in the format {format}, which qconvert does not read."
        )
    inputs = setting(group, "input_activations", dict)
    activations: Activations = "none" if not inputs else "dynamic" if inputs.get("dynamic") is True else "static"
    return Group(Patterns(names_setting(group, "targets")), scheme, format, activations)


class CompressedTensorsReader(Reader):
    name = NAME

    def __init__(self, catalog: Catalog) -> None:
        super().__init__(catalog)
        config = catalog.quantization
        sparsity = setting(setting(config, "sparsity_config", dict, {}), "format", str, "dense")
        if sparsity != "dense" or config.get("transform_config"):
            what = "rotated by a transform_config" if sparsity == "dense" else f"stored as {sparsity}"
            raise InputError(f"The config says that the weights are {what}, which qconvert does not read.")
        groups, format = setting(config, "config_groups", dict, {}), setting(config, "format", str, "")
        sections = [setting(groups, key, dict, {}) for key in groups]
        self.groups = [_group(section, format) for section in sections if setting(section, "weights", dict)]
        self.ignore = Patterns(names_setting(config, "ignore"))

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return catalog.quantization.get("quant_method") in (NAME, "compressed_tensors")

    def modules(self) -> Iterable[str]:
        return self.catalog.modules_with(("weight_scale", "weight_packed"), (*FP8, "I8"))

    def declares(self, module: str) -> bool:
        return self.ignore.rank(module) < 2 and any(group.targets.rank(module) for group in self.groups)

    def weight(self, module: str) -> Weight:
        catalog = self.catalog
        group = max(self.groups, key=lambda group: group.targets.rank(module), default=None)
        if group is None or (len(self.groups) > 1 and not group.targets.rank(module)):
            raise misfit(f"{module}.weight", "it is quantized, but no group in the config covers it")
        scheme, extras = group.scheme, catalog.extras(module, COMPANIONS)
        bits, packed = scheme.element.bits, f"{module}.weight_packed" in catalog.tensors
        if scheme.element == E2M1:
            data = Part(catalog.need(f"{module}.weight_packed", ("U8",), 2))
            shape = data.tensor.shape[0], data.tensor.shape[1] * 2
        elif scheme.element.is_integer and (packed or group.format == "pack-quantized"):
            stored = catalog.part(f"{module}.weight_shape", ("I64", "I32"), (2,)).tensor
            shape = self._packed_shape(module, scheme, stored)
            data = catalog.part(f"{module}.weight_packed", ("I32",), (shape[0], _words(shape[1], bits)))
            extras += (_shape_extra(stored, shape),)
        else:
            tensor = catalog.need(f"{module}.weight", ("I8",) if scheme.element.is_integer else FP8, 2)
            shape = tensor.shape[0], tensor.shape[1]
            data = Part(tensor, Packing(signed=True, spread=bits < 8) if scheme.element.is_integer else PLAIN)
            if tensor.dtype in FP8 and tensor.dtype != E4M3.dtype:
                scheme = Scheme(BY_DTYPE[tensor.dtype], scheme.block, scheme.scale_format)
        grid = scheme.grid(*shape)
        dtypes = {E8M0: EXPONENTS, E4M3: ("F8_E4M3",), None: FLOATS}[scheme.scale_format]
        scale = catalog.part(f"{module}.weight_scale", dtypes, grid)
        zero, points = None, catalog.tensors.get(f"{module}.weight_zero_point")
        if scheme.zero_point and packed and scheme.block != TENSOR:
            zero = catalog.part(f"{module}.weight_zero_point", ("I32",), (_words(grid[0], bits), grid[1]), ACROSS)
        elif scheme.zero_point:
            zero = catalog.part(f"{module}.weight_zero_point", ("I8",), grid, Packing(signed=True, spread=bits < 8))
        elif points:  # older releases stored zeros for symmetric weights
            extras += (Extra(points, "constant", bytes(points.nbytes)),)
        has_groups = f"{module}.weight_g_idx" in catalog.tensors
        return Weight(
            f"{module}.weight",
            shape,
            data,
            scheme,
            scale,
            zero,
            global_scale=catalog.part(f"{module}.weight_global_scale", ("F32",), (1,)) if scheme.global_scale else None,
            global_divides=scheme.global_scale,
            groups=catalog.part(f"{module}.weight_g_idx", ("I32",), shape[1:]) if has_groups else None,
            extras=extras,
            activations=group.activations,
        )

    def _packed_shape(self, module: str, scheme: Scheme, stored: Tensor) -> tuple[int, int]:
        rows, words = self.catalog.need(f"{module}.weight_packed", ("I32",), 2).shape
        most, bits = words * 32 // scheme.element.bits, scheme.element.bits
        # Groups divide a row exactly, which spares a read; a conversion checks the stored shape all the same.
        if (group := scheme.block[1]) and group * bits >= 32 and _words(most - most % group, bits) == words:
            return rows, most - most % group
        shape: tuple[int, int] = struct.unpack(
            "<2q" if stored.dtype == "I64" else "<2i", self.catalog.read(stored.name)
        )
        if min(shape) < 0:
            raise misfit(stored.name, f"it holds the impossible shape {list(shape)}")
        return shape

    def findings(self, weights: Sequence[Weight]) -> Iterable[Finding]:
        if weights and self.catalog.quantization.get("quantization_status") not in ("compressed", "frozen"):
            problem, mend = "quantization_status is not set to compressed", 'Set it to "compressed"'
            yield Finding(
                "bad-config", "quantization_config", problem, "transformers loads it and gives NaN logits", mend
            )
        for weight in weights:
            assert weight.scheme and weight.scale
            scale = weight.scale.tensor
            if scale.dtype == "F8_E8M0":
                yield Finding(
                    "misfit-part",
                    scale.name,
                    "it is stored as F8_E8M0",
                    "transformers loads it and gives garbage",
                    "Store the same bytes as U8",
                )
            if weight.scheme.block != TENSOR and scale.shape != (grid := weight.scheme.grid(*weight.shape)):
                yield Finding(
                    "misfit-part",
                    scale.name,
                    f"its shape is {list(scale.shape)}",
                    "Loading fails",
                    f"Reshape it to {list(grid)}",
                )


class CompressedTensorsWriter(Writer):
    name = NAME

    @classmethod
    def cannot_hold(cls, schemes: Collection[Scheme]) -> str | None:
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

    def scale_format(self, scheme: Scheme, model_format: Format) -> Format:
        return model_format

    def _activations(self, scheme: Scheme) -> Activations:
        asked, ragged = self.circumstances.activations, self.circumstances.ragged
        fp8 = scheme.element.bits == 8 and not scheme.element.is_integer and scheme != MXFP8
        int8 = scheme.element.bits == 8 and scheme.element.is_integer and scheme.block == ROW and not scheme.zero_point
        if asked == "static" and (scheme == NVFP4 or int8 or (fp8 and scheme.block[1] is None)):
            return "static"
        # transformers cannot round activations in groups that do not divide the row.
        groupable = not (ragged and scheme.block[1])
        if asked in ("dynamic", "static"):
            return "dynamic" if (fp8 or int8 or scheme.scale_format == E8M0) and groupable else "none"
        # vLLM takes block FP8 and unpacked int8 only with activations; transformers takes int8 experts only packed.
        wanted = (fp8 and groupable and scheme.block != (1, 128)) or (int8 and not self.circumstances.experts)
        return "dynamic" if wanted and asked is None else "none"

    def weight(self, module: str, shape: tuple[int, int], scheme: Scheme, scale_format: Format) -> Weight:
        def tensor(suffix: str, dtype: str | None, *dimensions: int) -> Tensor:
            return Tensor(f"{module}.{suffix}", str(dtype), dimensions)

        (rows, columns), grid, bits = shape, scheme.grid(*shape), scheme.element.bits
        activations, zero = self._activations(scheme), None
        extras: tuple[Extra, ...] = ()
        if activations == "static" and scheme.global_scale:
            extras = (Extra(tensor("input_global_scale", "F32", 1), "input_scale_inverse"),)
        elif activations == "static":
            extras = (Extra(tensor("input_scale", scale_format.dtype, 1), "input_scale"),)
        if scheme.element == E2M1:
            data = Part(tensor("weight_packed", "U8", rows, columns // 2))
        elif not scheme.element.is_integer:
            data = Part(tensor("weight", scheme.element.dtype, *shape))
        elif activations != "none":
            data = Part(tensor("weight", "I8", *shape), SIGNED)
        else:
            data = Part(tensor("weight_packed", "I32", rows, _words(columns, bits)))
            extras += (_shape_extra(tensor("weight_shape", "I64", 2), shape),)
            if scheme.zero_point and scheme.block == TENSOR:
                zero = Part(tensor("weight_zero_point", "I8", 1), Packing(signed=True, spread=bits < 8))
            elif scheme.zero_point:
                zero = Part(tensor("weight_zero_point", "I32", _words(grid[0], bits), grid[1]), ACROSS)
        scale_dtype = "U8" if scale_format == E8M0 else scale_format.dtype
        return Weight(
            f"{module}.weight",
            shape,
            data,
            scheme,
            scale=Part(tensor("weight_scale", scale_dtype, *((1,) if scheme.block == TENSOR else grid))),
            zero=zero,
            global_scale=Part(tensor("weight_global_scale", "F32", 1)) if scheme.global_scale else None,
            global_divides=scheme.global_scale,
            extras=extras,
            activations=activations,
        )

    def describe(self, quantized: Sequence[Weight], kept: Sequence[str]) -> Description:
        model = self.circumstances.model
        by_scheme = defaultdict(list)
        for weight in quantized:
            by_scheme[weight.scheme].append(weight)
        groups = {}
        # The commonest scheme takes every linear layer that is neither ignored nor named by another group.
        for number, weights in enumerate(sorted(by_scheme.values(), key=len, reverse=True)):
            targets = model.loader_names([weight.module for weight in weights]) if number else ["Linear"]
            groups[f"group_{number}"] = {"targets": targets, **self._group(weights[0])}
        formats = {group["format"] for group in groups.values()}
        return Description(
            {
                "quant_method": NAME,
                "format": formats.pop() if len(formats) == 1 else "mixed-precision",
                "quantization_status": "compressed",
                "config_groups": groups,
                "ignore": model.loader_names(kept),
            }
        )

    def _group(self, weight: Weight) -> Json:
        scheme = weight.scheme
        assert scheme
        element, (height, width) = scheme.element, scheme.block
        common = {"type": "int" if element.is_integer else "float", "num_bits": element.bits}
        shape: dict[str, Any]
        if width is None:
            shape = {"strategy": "channel" if height else "tensor"}
        elif scheme.scale_format:
            dtype = "torch.uint8" if scheme.scale_format == E8M0 else "torch.float8_e4m3fn"
            shape = {
                "strategy": "tensor_group" if scheme.global_scale else "group",
                "group_size": width,
                "scale_dtype": dtype,
            }
        elif height == 1 and (element.is_integer or not self.circumstances.ragged):
            shape = {"strategy": "group", "group_size": width}
        else:
            shape = {"strategy": "block", "block_structure": [height, width]}
        inputs: dict[str, Any] | None = None
        if weight.activations == "static":
            inputs = {**shape, "dynamic": "local"} if scheme.global_scale else {"strategy": "tensor", "dynamic": False}
        elif weight.activations == "dynamic" and width:
            inputs = {**(shape if scheme.scale_format else {"strategy": "group", "group_size": width}), "dynamic": True}
        elif weight.activations == "dynamic":
            # vLLM's experts pair per-tensor weights with per-tensor activations only.
            inputs = {
                "strategy": "tensor" if height is None and self.circumstances.experts else "token",
                "dynamic": True,
            }
        named = {NVFP4: "nvfp4-pack-quantized", MXFP4: "mxfp4-pack-quantized", MXFP8: "mxfp8-quantized"}
        by_dtype = {"I32": "pack-quantized", "I8": "int-quantized"}
        return {
            "format": named.get(scheme) or by_dtype.get(weight.data.tensor.dtype, "float-quantized"),
            "weights": {**common, **shape, "symmetric": not scheme.zero_point, "dynamic": False},
            "input_activations": inputs and {**common, **inputs, "symmetric": True},
        }
