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
        """Derived, so that schemes met only in other tools' files are named like ours."""
        element, (rows, columns) = self.element, self.block
        if self.global_scale and (element, self.block) == (E2M1, (1, 16)):
            return "nvfp4"
        family = element.name if element.is_integer or element.listed else f"fp{element.bits}"
        variant = "" if family == element.name or element in (E4M3, E2M1) else f"-{element.name}"
        if self.scale_format == E8M0 and self.block == (1, 32):
            return f"mx{family}{variant}"
        shapes = {TENSOR: "tensor", COLUMN: "column", ROW: "token" if family == "fp8" else "row"}
        blocked = f"group{columns}" if rows == 1 else f"block{rows}" if rows == columns else f"block{rows}x{columns}"
        offset = "-affine" if self.affine else "-asym" if self.zero_point else ""
        return f"{family}{variant}-{shapes.get(self.block, blocked)}{offset}"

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
        if self.scale_format or (other.affine and not self.affine) or (other.zero_point and not self.is_asymmetric):
            return False
        sides = zip(self.block, other.block, strict=True)
        return all(outer is None or (inner is not None and outer % inner == 0) for inner, outer in sides)

    def block_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return self.block[0] or max(rows, 1), self.block[1] or max(columns, 1)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales. It is rounded up: the last block of an axis may be short."""
        height, width = self.block
        return -(-rows // height) if height else 1, -(-columns // width) if width else 1

    def is_ragged(self, columns: int) -> bool:
        return columns % (self.block[1] or 1) != 0


NVFP4 = Scheme(E2M1, (1, 16), E4M3, global_scale=True)
MXFP4 = Scheme(E2M1, (1, 32), E8M0)
MXFP8 = Scheme(E4M3, (1, 32), E8M0)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(INT8, ROW),
        Scheme(INT8, ROW, zero_point=True),
        Scheme(INT8, (1, 128)),
        *(Scheme(fp8, block) for fp8 in (E4M3, E5M2) for block in (TENSOR, ROW, (1, 128), (128, 128))),
        *(Scheme(INT4, (1, size), zero_point=asym) for asym in (False, True) for size in (32, 64, 128)),
        NVFP4,
        MXFP4,
        MXFP8,
    )
}
FP4_GROUP16 = Scheme(E2M1, (1, 16), E4M3)  # NVFP4 with no global scale
_AFFINE = (Scheme(integer(bits), (1, size), affine=True) for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128))
MLX_SCHEMES = {scheme.name: scheme for scheme in (*_AFFINE, FP4_GROUP16)}  # no other layout holds them
