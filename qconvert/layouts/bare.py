"""Weights and scales with no config. Names and shapes say what they can, and flags must say the rest."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import Tensor
from qconvert.layouts.common.codes_and_scales import (
    SCALES,
    as_stacked,
    batch_axes,
    byte_codes,
    narrow_codes,
    with_nvfp4_scales,
    with_scale,
    with_zero_point,
    zeros,
)
from qconvert.layouts.common.interfaces import EXPONENTS, FP8, PART_NAME, Catalog, Reader, fits, misfit, open_question
from qconvert.schemes.formats import E2M1
from qconvert.schemes.scheme import COLUMN, MXFP4, NVFP4, ROW, TENSOR, Block
from qconvert.weights.weight import Weight

SMALL_FLOATS = (*FP8, "F8_E8M0", "F4")
BYTES = ("I8", "U8")
WEIGHT_NAMES = ("weight", "weight_packed")
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight", "scale")
COMPANIONS = {
    **dict.fromkeys(("input_scale", "scale_input", "activation_scale", "qscale_act", "input_scale_2"), "input_scale"),
    "input_global_scale": "input_scale_inverse",
    **dict.fromkeys(("input_zero_point", "output_scale"), "other"),
}
_PIECE = re.compile(r"(.+)\.(?:\w+_)?\d+\.weight(?:_packed)?")  # such as `table.shard_3.weight`


def _scale_names(name: str) -> list[str]:
    module, dot, last = name.rpartition(".")
    known = [module + dot + scale for scale in SCALE_NAMES] if last in WEIGHT_NAMES else []
    return [*known, f"{name}_scale", f"{name}_scale_inv", f"{name}_weight_scale", f"{name}.scale"]


def _inherited(catalog: Catalog, name: str, lasts: Iterable[str]) -> str | None:
    """One number for all the numbered pieces of a module that has no weight of its own."""
    piece = _PIECE.fullmatch(name)
    if piece is None or catalog.first(*(f"{piece[1]}.{last}" for last in WEIGHT_NAMES)):
        return None
    found = catalog.first(*(f"{piece[1]}.{last}" for last in lasts))
    return found if found and math.prod(catalog.tensors[found].shape) == 1 else None


def _pairs(catalog: Catalog) -> Iterator[tuple[str, str | None]]:
    for name, tensor in () if catalog.dtypes.isdisjoint((*SMALL_FLOATS, *BYTES)) else catalog.tensors.items():
        if tensor.dtype in SMALL_FLOATS or tensor.dtype in BYTES:
            last = name.rpartition(".")[2]
            if last in WEIGHT_NAMES or not (last == "scaled_fp8" or PART_NAME.fullmatch(last)):
                scale = catalog.first(*_scale_names(name)) or _inherited(catalog, name, SCALE_NAMES[:-1])
                if scale or tensor.dtype in SMALL_FLOATS:
                    yield name, scale


def _only_extent(size: int, count: int) -> int | None:
    """The block size that cuts an axis into `count` blocks, if just one does; 0 for the whole axis."""
    if count <= 1:
        return 0
    least = -(-size // count)
    return least if least == (size - 1) // (count - 1) else None


class BareReader(Reader):
    name = "bare"
    admits_others = False  # it has tried them

    @staticmethod
    def recognises(catalog: Catalog) -> bool:
        return not catalog.quantization and any(_pairs(catalog))

    @cached_property
    def scales(self) -> dict[str, str | None]:
        """Each tensor of codes, and its scale if it has one."""
        found = dict(_pairs(self.catalog))
        taken = set(found.values())
        return {name: scale for name, scale in found.items() if name not in taken}

    def modules(self) -> Iterable[str]:
        return [self.key(name) for name in self.scales]

    def key(self, name: str) -> str:
        module, _, last = name.rpartition(".")
        alone = last == "weight" or f"{module}.weight" not in self.scales
        return module if module and last in WEIGHT_NAMES and alone and module not in self.scales else name

    def weight(self, module: str) -> Weight:
        name = next(name for name in (module, f"{module}.weight", f"{module}.weight_packed") if name in self.scales)
        return self.pair(name, self.scales[name])

    def pair(
        self, name: str, scale_name: str | None, likely: Sequence[Block] = (), block: Block | None = None
    ) -> Weight:
        """A config may state the `block`, or suggest `likely` ones."""
        catalog, hints = self.catalog, self.catalog.hints
        last = name.rpartition(".")[2]
        stem = name.removesuffix("_packed") if last in WEIGHT_NAMES else name
        scale = catalog.need(scale_name, (*SCALES, "F8_E4M3")) if scale_name else None
        weight = self._codes(catalog.tensors[name], scale)._replace(name=stem)
        extras = catalog.extras(name.removesuffix(last) if last in WEIGHT_NAMES else f"{name}_", COMPANIONS)
        static = any(extra.kind != "other" for extra in extras)
        weight = weight._replace(extras=extras, activations="static" if static else "none")
        if scale is None:
            if hints.unscaled:
                return weight
            problem = f"it is {weight.data.tensor.dtype}, and has no scale"
            mend = "Restore its scale, or pass --unscaled if it truly has none"
            raise BrokenCheckpointError(
                Finding(FindingCode.MISSING_PART, name, problem, "A loader casts it as it is", mend)
            )
        outer = catalog.first(f"{stem}_global_scale", f"{scale.name}_2")
        parents = None if outer else _inherited(catalog, name, ("weight_global_scale", "weight_scale_2"))
        if weight.format == E2M1 and (outer or parents or scale.dtype == "F8_E4M3" or block == NVFP4.block):
            outer = outer or parents or (f"{stem}_global_scale" if stem != name else f"{scale.name}_2")
            weight = weight._replace(inherits=parents is not None)
            return with_nvfp4_scales(catalog, weight, scale.name, outer, divides=outer.endswith("_global_scale"))
        catalog.need(scale.name, SCALES)
        block = block or self._block(weight, scale, likely)
        weight = weight._replace(inherits=scale.name not in _scale_names(name))
        # Which way round stacked experts lie matters only to a later quantization, and only blocks can be turned.
        if block == TENSOR or block[0] == block[1]:
            weight = as_stacked(catalog, weight)
        weight = with_scale(catalog, weight, scale.name, block)._replace(scale_divides=hints.scale_divides)
        if (points := catalog.tensors.get(f"{stem}_zero_point")) is None:
            return weight
        if weight.data.tensor.dtype == "I8":
            return with_zero_point(catalog, weight, points.name)
        if weight.data.tensor.dtype == "U8":
            raise misfit(name, "bytes with a zero point are integers of a width that only a config can tell")
        return weight._replace(extras=(*extras, zeros(points)))

    def _codes(self, tensor: Tensor, scale: Tensor | None) -> Weight:
        # DeepSeek-V4 keeps FP4 pairs as I8. Its exponents, one to 16 bytes, tell them from int8.
        pairs = tensor.dtype == "I8" and scale and scale.dtype in EXPONENTS and tensor.shape
        if pairs and scale and scale.shape == (*tensor.shape[:-1], tensor.shape[-1] / 16):
            return narrow_codes(self.catalog, tensor.name)
        if tensor.dtype in ("U8", "F4"):
            return narrow_codes(self.catalog, tensor.name)
        return byte_codes(self.catalog, tensor.name, (*SMALL_FLOATS, "I8"))

    def _block(self, weight: Weight, scale: Tensor, suggested: Sequence[Block]) -> Block:
        hints, batch, (_, rows, columns) = self.catalog.hints, batch_axes(weight), weight.geometry

        def suits(block: Block) -> bool:
            height, width = block
            return fits(
                scale.shape, (*batch, -(-rows // height) if height else 1, -(-columns // width) if width else 1)
            )

        if math.prod(scale.shape) == 1 or suits(TENSOR):
            return TENSOR
        if hints.block_size and suits(hints.block_size):
            return hints.block_size
        if suits(ROW) and suits(COLUMN) and hints.scale_axis is None:
            problem = f"its {rows} scales could belong to the rows or to the columns of a square weight"
            raise open_question(scale.name, problem, "Pass --scale-axis row or --scale-axis column")
        for block in (COLUMN, ROW) if hints.scale_axis == "column" else (ROW, COLUMN):
            if suits(block):
                return block
        if scale.dtype in EXPONENTS and columns % 32 == 0 and suits(MXFP4.block):
            return MXFP4.block
        for block in filter(suits, suggested):
            return block
        # DeepSeek's names come with its block, unless blocks that divide the weight evenly would fit as well.
        rival = any(size > 128 and size % 128 and size % -(-size // 128) == 0 for size in (rows, columns))
        if scale.name.endswith(("_scale_inv", ".scale")) and suits((128, 128)) and not (rival or hints.block_size):
            return 128, 128
        shapes = f"the shape {list(scale.shape)} of these scales, for a weight of {list(weight.shape)},"
        *_, down, across = (1, 1, *scale.shape)
        if down > rows or across > columns or not fits(scale.shape, (*batch, down, across)) or not down * across:
            raise misfit(scale.name, f"{shapes} fits no block")
        height, width = _only_extent(rows, down), _only_extent(columns, across)
        if height is not None and width is not None:
            return height or None, width or None
        if hints.block_size:
            problem = "{} does not fit blocks of {}x{}".format(shapes, *hints.block_size)
            raise open_question(scale.name, problem, "Pass the right --block-size")
        likely = next((block for block in ((128, 128), (1, 128), (64, 64), (1, 64), (1, 32)) if suits(block)), None)
        example = ", such as {}x{}".format(*likely) if likely else ""
        raise open_question(scale.name, f"{shapes} does not settle the block size", f"Pass --block-size{example}")
