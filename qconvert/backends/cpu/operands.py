"""Formats and kinds of tile as kernels see them: plain numbers, which the compiler folds into the machine code."""

from functools import cache
from typing import NamedTuple

import numpy as np

from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, Format

LANES = 16
VECTOR_BYTES = 4 * LANES
SQUARE_BYTES = LANES * VECTOR_BYTES  # of the sixteen vectors that are transposed together

# The fields of an FP32 number, with the masks as signed 32-bit integers.
MANTISSA_BITS = 23
EXPONENT_BIAS = 127
SIGN_MASK = -0x80000000
MAGNITUDE_MASK = 0x7FFFFFFF
EXPONENT_MASK = 0x7F800000
ALL_BITS = -1

# The families of formats, each of which has its own code for rounding and widening.
SMALL_FLOAT = 0  # FP16 and narrower
INTEGER = 1
BRAIN_FLOAT = 2  # BF16, which is the top half of FP32
FULL_FLOAT = 3  # FP32
POWER_OF_TWO = 4  # E8M0


class Grid(NamedTuple):
    """A `Format` as a kernel sees it: the grid of values that its codes stand for."""

    family: int
    width: int  # the bits that a code takes in a tile
    sign_bit: int  # or an integer format's default zero point
    sign_shift: int  # from its sign bit to FP32's
    mantissa_shift: int  # from its mantissa to FP32's
    rebias: int  # what turns its exponent into FP32's, as FP32 bits
    least_normal: int  # as FP32 bits
    top_code: int
    nan_code: int  # a code that is NaN although its magnitude is not above `top_code`, or −1
    largest: np.float32
    smallest: np.float32
    clipping: np.float32  # half a step past the largest
    half_gain: np.float32  # if not 0: its fields fit FP16's, and are then worth this many times more


class TileTraits(NamedTuple):
    """A `TileType` as a kernel sees it."""

    grid: Grid
    quantized: bool
    grouped: bool
    zero_point: bool
    ragged: bool
    biased: bool


class TileType(NamedTuple):
    """All that a kernel is compiled for, of a tile that it reads or writes."""

    format: Format
    quantized: bool = False
    grouped: bool = False  # a row has several blocks
    zero_point: bool = False
    ragged: bool = False  # a row ends inside a vector
    biased: bool = False

    @property
    def traits(self) -> TileTraits:
        return TileTraits(
            grid=grid_of(self.format),
            quantized=self.quantized,
            grouped=self.grouped,
            zero_point=self.zero_point,
            ragged=self.ragged,
            biased=self.biased,
        )


@cache
def grid_of(format: Format) -> Grid:
    fits_half = format in (F16, E5M2, E4M3, E2M1)
    return Grid(
        family=_family(format),
        width=format.bits if format.bits in (4, 16, 32) else 8,
        sign_bit=format.midpoint,
        sign_shift=32 - format.bits,
        mantissa_shift=MANTISSA_BITS - format.mantissa_bits,
        rebias=(EXPONENT_BIAS - format.bias) << MANTISSA_BITS,
        least_normal=(EXPONENT_BIAS + format.min_exponent) << MANTISSA_BITS,
        top_code=format.top_code,
        nan_code=format.midpoint if format.reserved == "negative-zero" else -1,
        largest=np.float32(format.largest),
        smallest=np.float32(format.smallest),
        clipping=np.float32(min(format.overflow, F32.largest)),
        half_gain=np.float32(2.0 ** (F16.bias - format.bias) if fits_half else 0),
    )


def _family(format: Format) -> int:
    if format.is_integer:
        return INTEGER
    return {BF16: BRAIN_FLOAT, F32: FULL_FLOAT, E8M0: POWER_OF_TWO}.get(format, SMALL_FLOAT)
