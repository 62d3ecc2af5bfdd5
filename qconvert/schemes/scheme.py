"""Schemes: what is stored for a weight, whichever layout names it and whichever rule chose it."""

from dataclasses import dataclass
from functools import cached_property

from qconvert.schemes.formats import E2M1, E4M3, E5M2, E8M0, INT4, INT8, Format, integer

Block = tuple[int | None, int | None]  # rows and columns under one scale; None is the whole axis

TENSOR: Block = (None, None)
ROW: Block = (1, None)
COLUMN: Block = (None, 1)


@dataclass(frozen=True)
class Scheme:
    """The format of a weight's codes, the blocks that share a scale, and what else is stored beside the scales."""

    element: Format
    block: Block
    scale_format: Format | None = None  # None leaves the scale's dtype to the layout
    global_scale: bool = False
    zero_point: bool = False
    affine: bool = False  # value = scale × code + bias, with a real bias for each block

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def name(self) -> str:
        """The name is derived from the fields, so that schemes met only in other tools' files are named like ours."""
        if self.global_scale and self.element == E2M1 and self.block == (1, 16):
            return "nvfp4"
        if self.scale_format == E8M0 and self.block == (1, 32):
            return f"mx{self._element_name()}"
        name = f"{self._element_name()}-{self._block_name()}"
        if self.affine:
            return f"{name}-affine"
        if self.zero_point:
            return f"{name}-asym"
        return name

    def _element_name(self) -> str:
        """Returns "int4", "nf4", "fp8" for the usual float of a width, or "fp8-e5m2" for another."""
        element = self.element
        if element.is_integer or element.listed:
            return element.name
        if element in (E4M3, E2M1):
            return f"fp{element.bits}"
        return f"fp{element.bits}-{element.name}"

    def _block_name(self) -> str:
        rows, columns = self.block
        if self.block == TENSOR:
            return "tensor"
        if self.block == COLUMN:
            return "column"
        if self.block == ROW:
            return "token" if self._element_name().startswith("fp8") else "row"
        if rows == 1:
            return f"group{columns}"
        if rows == columns:
            return f"block{rows}"
        return f"block{rows}x{columns}"

    @property
    def is_asymmetric(self) -> bool:
        return self.zero_point or self.affine

    @cached_property
    def shares_scale(self) -> bool:
        """Whether one number covers the whole weight, and so must be measured first and shared with fused layers."""
        return self.global_scale or self.block == TENSOR

    def includes(self, other: "Scheme") -> bool:
        """Whether any weight in the other scheme is one in this scheme too, with the same codes.

        It is if each block here lies inside one block there, whose scale it can repeat. So `fp8-token` includes
        `fp8-tensor`. A zero point can hold the symmetric one, and a bias can hold any zero point.
        """
        if self.element != other.element or self.global_scale != other.global_scale:
            return False
        if self.name == other.name:
            return True
        if self.scale_format is not None:
            return False
        if other.affine and not self.affine:
            return False
        if other.zero_point and not self.is_asymmetric:
            return False
        return all(_side_divides(inner, outer) for inner, outer in zip(self.block, other.block, strict=True))

    def block_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the rows and columns of one block, in a matrix of this shape. Neither is ever 0."""
        block_rows, block_columns = self.block
        return block_rows or max(rows, 1), block_columns or max(columns, 1)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the shape of a matrix's scales. It is rounded up, since the last block of an axis may be short."""
        block_rows, block_columns = self.block
        blocks_down = -(-rows // block_rows) if block_rows else 1
        blocks_across = -(-columns // block_columns) if block_columns else 1
        return blocks_down, blocks_across

    def is_ragged(self, columns: int) -> bool:
        """Whether a row of this length ends in a short block."""
        block_columns = self.block[1] or 1
        return columns % block_columns != 0


def _side_divides(inner: int | None, outer: int | None) -> bool:
    """Whether blocks of side `inner` fit a whole number of times in one of side `outer`. None is the whole axis."""
    if outer is None:
        return True
    return inner is not None and outer % inner == 0


NVFP4 = Scheme(E2M1, (1, 16), E4M3, global_scale=True)
MXFP4 = Scheme(E2M1, (1, 32), E8M0)
MXFP8 = Scheme(E4M3, (1, 32), E8M0)
FP4_GROUP16 = Scheme(E2M1, (1, 16), E4M3)  # NVFP4 with no global scale

# The schemes that users can ask for, by name.
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(INT8, ROW),
        Scheme(INT8, ROW, zero_point=True),
        Scheme(INT8, (1, 128)),
        Scheme(E4M3, TENSOR),
        Scheme(E4M3, ROW),
        Scheme(E4M3, (1, 128)),
        Scheme(E4M3, (128, 128)),
        Scheme(E5M2, TENSOR),
        Scheme(E5M2, ROW),
        Scheme(E5M2, (1, 128)),
        Scheme(E5M2, (128, 128)),
        Scheme(INT4, (1, 32)),
        Scheme(INT4, (1, 64)),
        Scheme(INT4, (1, 128)),
        Scheme(INT4, (1, 32), zero_point=True),
        Scheme(INT4, (1, 64), zero_point=True),
        Scheme(INT4, (1, 128), zero_point=True),
        NVFP4,
        MXFP4,
        MXFP8,
    )
}


def _mlx_schemes() -> dict[str, Scheme]:
    schemes = {}
    for bits in (2, 3, 4, 5, 6, 8):
        for group_size in (32, 64, 128):
            scheme = Scheme(integer(bits), (1, group_size), affine=True)
            schemes[scheme.name] = scheme
    schemes[FP4_GROUP16.name] = FP4_GROUP16
    return schemes


# The further schemes that only MLX's layout can hold, by name.
MLX_SCHEMES = _mlx_schemes()
