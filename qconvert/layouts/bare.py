"""Weights and scales with no config. Names and shapes say what they can, and flags must say the rest."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.layouts.common.block_from_shape import infer_block
from qconvert.layouts.common.codes_and_scales import (
    SCALES,
    byte_codes,
    constant_zeros,
    narrow_codes,
    oriented_as_dense_stack,
    with_nvfp4_scales,
    with_scale,
    with_zero_point,
)
from qconvert.layouts.common.input_rounding import Rounding, has_stored_zero, static_rounding, usual_rounding
from qconvert.layouts.common.reader_and_writer import EXPONENTS, FP8, PART_NAME, Catalog, Reader, misfit
from qconvert.schemes.formats import E2M1, INT8
from qconvert.schemes.scheme import NVFP4, TENSOR, Block, Scheme
from qconvert.weights.weight import Weight

COMPANIONS = {
    "input_scale": "input_scale",
    "scale_input": "input_scale",
    "activation_scale": "input_scale",
    "qscale_act": "input_scale",
    "input_scale_2": "input_scale",
    "input_global_scale": "input_scale_inverse",
    "input_zero_point": "other",
    "output_scale": "other",
}
_SMALL_FLOATS = (*FP8, "F8_E8M0", "F4")
_CODE_DTYPES = (*_SMALL_FLOATS, "I8", "U8")
_WEIGHT_NAMES = ("weight", "weight_packed")
_WEIGHT_SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight")
_SCALE_NAMES = (*_WEIGHT_SCALE_NAMES, "scale")
_GLOBAL_SCALE_NAMES = ("weight_global_scale", "weight_scale_2")
_PIECE = re.compile(r"(.+)\.(?:\w+_)?\d+\.weight(?:_packed)?")  # such as `table.shard_3.weight`
_MXFP4_BLOCK_BYTES = 16


class BareReader(Reader):
    """Reads pairs of codes and scales by their names, dtypes and shapes alone."""

    name = "bare"
    admits_others = False  # it has tried them

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return not catalog.quantization and any(_pairs(catalog))

    @cached_property
    def scale_names(self) -> dict[str, str | None]:
        """The name of each tensor of codes, with that of its scale if it has one."""
        pairs = dict(_pairs(self.catalog))
        scales = set(pairs.values())
        return {name: scale for name, scale in pairs.items() if name not in scales}

    def modules(self) -> Iterable[str]:
        return [self.module_of(name) for name in self.scale_names]

    def module_of(self, name: str) -> str:
        """Returns the key for a tensor of codes: its module's name, or its own if that could mean another tensor."""
        module, _, last_name = name.rpartition(".")
        if not module or last_name not in _WEIGHT_NAMES or module in self.scale_names:
            return name
        if last_name != "weight" and f"{module}.weight" in self.scale_names:
            return name
        return module

    def weight(self, module: str) -> Weight:
        candidates = (module, f"{module}.weight", f"{module}.weight_packed")
        name = next(candidate for candidate in candidates if candidate in self.scale_names)
        return self.read_pair(name, self.scale_names[name])

    def input_rounding(self, weight: Weight) -> Rounding | None:
        if weight.activations == "static" and weight.format == INT8 and has_stored_zero(weight):
            return static_rounding(weight, Scheme(INT8, TENSOR, zero_point=True))
        return usual_rounding(weight)

    def read_pair(
        self, name: str, scale_name: str | None, likely: Sequence[Block] = (), block: Block | None = None
    ) -> Weight:
        """Returns the weight of these codes and scales. A config may state the `block`, or suggest `likely` ones."""
        catalog = self.catalog
        scale = catalog.need(scale_name, (*SCALES, "F8_E4M3")) if scale_name else None
        weight = self._unscaled_weight(name, scale)
        if scale is None:
            if catalog.hints.unscaled:
                return weight
            raise _missing_scale(weight.data.tensor)
        nvfp4 = self._as_nvfp4(weight, scale, block)
        if nvfp4:
            return nvfp4
        catalog.need(scale.name, SCALES)
        block = block or infer_block(weight, scale, catalog.hints, likely)
        # Which way round stacked experts lie matters only to a later quantization, and only squares can be turned.
        if block[0] == block[1]:
            weight = oriented_as_dense_stack(catalog, weight)
        weight = with_scale(catalog, weight, scale.name, block)
        is_parents_scale = scale.name not in _possible_scale_names(name)
        weight = weight._replace(inherits=is_parents_scale, scale_divides=catalog.hints.scale_divides)
        return self._with_any_zero_point(weight)

    def _unscaled_weight(self, name: str, scale: Tensor | None) -> Weight:
        """Returns the weight whose codes this tensor holds, under its dense name and with its companions."""
        catalog = self.catalog
        codes = catalog.tensors[name]
        if codes.dtype in ("U8", "F4") or _is_fp4_stored_as_int8(codes, scale):
            weight = narrow_codes(catalog, name)
        else:
            weight = byte_codes(catalog, name, (*_SMALL_FLOATS, "I8"))
        last_name = name.rpartition(".")[2]
        if last_name in _WEIGHT_NAMES:
            dense_name = name.removesuffix("_packed")
            extras = catalog.extras(name.removesuffix(last_name), COMPANIONS)
        else:
            dense_name = name
            extras = catalog.extras(f"{name}_", COMPANIONS)
        is_static = any(extra.kind != "other" for extra in extras)
        return weight._replace(name=dense_name, extras=extras, activations="static" if is_static else "none")

    def _as_nvfp4(self, weight: Weight, scale: Tensor, block: Block | None) -> Weight | None:
        """Returns FP4 codes with NVFP4's scales, if a global scale, the scales' dtype or the block shows NVFP4."""
        if weight.format != E2M1:
            return None
        codes_name = weight.data.tensor.name
        compressed_tensors_name = f"{weight.name}_global_scale"
        modelopt_name = f"{scale.name}_2"
        global_name = self.catalog.first(compressed_tensors_name, modelopt_name)
        if global_name is None:
            global_name = _parents_scale(self.catalog, codes_name, _GLOBAL_SCALE_NAMES)
            weight = weight._replace(inherits=global_name is not None)
        if global_name is None:
            if scale.dtype != "F8_E4M3" and block != NVFP4.block:
                return None
            # The global scale is missing, and the fault names the one that such codes usually come with.
            global_name = modelopt_name if codes_name == weight.name else compressed_tensors_name
        divides = global_name.endswith("_global_scale")
        return with_nvfp4_scales(self.catalog, weight, scale.name, global_name, divides=divides)

    def _with_any_zero_point(self, weight: Weight) -> Weight:
        """Returns the weight with its stored zero points, if it has any. Those of float codes must all be zero."""
        zero_points = self.catalog.tensors.get(f"{weight.name}_zero_point")
        if zero_points is None:
            return weight
        codes = weight.data.tensor
        if codes.dtype == "I8":
            return with_zero_point(self.catalog, weight, zero_points.name)
        if codes.dtype == "U8":
            raise misfit(codes.name, "bytes with a zero point are integers of a width that only a config can tell")
        return weight._replace(extras=(*weight.extras, constant_zeros(zero_points)))


def _pairs(catalog: Catalog) -> Iterator[tuple[str, str | None]]:
    """Yields the name of each tensor that may hold codes, and that of its scale. Integers count only with a scale."""
    if catalog.dtypes.isdisjoint(_CODE_DTYPES):
        return
    for name, tensor in catalog.tensors.items():
        if tensor.dtype not in _CODE_DTYPES:
            continue
        last_name = name.rpartition(".")[2]
        if last_name not in _WEIGHT_NAMES and (last_name == "scaled_fp8" or PART_NAME.fullmatch(last_name)):
            continue
        scale_name = catalog.first(*_possible_scale_names(name)) or _parents_scale(catalog, name, _WEIGHT_SCALE_NAMES)
        if scale_name or tensor.dtype in _SMALL_FLOATS:
            yield name, scale_name


def _possible_scale_names(name: str) -> list[str]:
    """Returns the names that tools give the scale of a tensor of codes, in the order in which they are tried."""
    module, dot, last_name = name.rpartition(".")
    suffixed = [f"{name}_scale", f"{name}_scale_inv", f"{name}_weight_scale", f"{name}.scale"]
    if last_name not in _WEIGHT_NAMES:
        return suffixed
    return [module + dot + scale_name for scale_name in _SCALE_NAMES] + suffixed


def _parents_scale(catalog: Catalog, name: str, last_names: Iterable[str]) -> str | None:
    """Returns the name of one number that scales all the numbered pieces of a module with no weight of its own."""
    piece = _PIECE.fullmatch(name)
    if piece is None:
        return None
    parent = piece[1]
    if any(f"{parent}.{last_name}" in catalog.tensors for last_name in _WEIGHT_NAMES):
        return None
    candidates = [f"{parent}.{last_name}" for last_name in last_names]
    scale_name = catalog.first(*candidates)
    if scale_name and math.prod(catalog.tensors[scale_name].shape) == 1:
        return scale_name
    return None


def _is_fp4_stored_as_int8(codes: Tensor, scale: Tensor | None) -> bool:
    """Returns whether I8 codes are FP4 pairs, as in DeepSeek-V4. One exponent to 16 bytes tells them from int8."""
    if codes.dtype != "I8" or not codes.shape or scale is None or scale.dtype not in EXPONENTS:
        return False
    blocks, spare_bytes = divmod(codes.shape[-1], _MXFP4_BLOCK_BYTES)
    return not spare_bytes and scale.shape == (*codes.shape[:-1], blocks)


def _missing_scale(codes: Tensor) -> BrokenCheckpointError:
    finding = Finding(
        FindingCode.MISSING_PART,
        codes.name,
        problem=f"it is {codes.dtype}, and has no scale",
        effect="A loader casts it as it is",
        mend="Restore its scale, or pass --unscaled if it truly has none",
    )
    return BrokenCheckpointError(finding)
