"""Formats, tiles and tallies as kernels see them: plain numbers and addresses."""

from functools import cache
from typing import NamedTuple

import numpy as np

from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, Format

LANES = 16
MAGNITUDE, SIGN = 0x7FFFFFFF, -0x80000000
SMALL_FLOAT, INTEGER, BRAIN_FLOAT, FULL_FLOAT, EXPONENT = range(5)
# A tally is a row of 64-bit words, at these offsets. The sums are FP64, and the maxima the bits of FP32 numbers.
COUNT, XX, XE, EE, LARGEST, STEPS, CLIPPED, FLUSHED, PEAK, DIGEST, FLAGGED, FAILED, TALLY_BYTES = range(0, 104, 8)


class Grid(NamedTuple):
    kind: int
    width: int  # bits that a code takes in a tile
    sign_bit: int
    sign_shift: int  # from there to FP32's
    shift: int  # from its mantissa to FP32's
    rebias: int
    least_normal: int  # as FP32 bits
    top_code: int
    nan_code: int  # one below the top that is NaN all the same, or −1
    largest: np.float32
    smallest: np.float32
    clipping: np.float32  # half a step past the largest
    half_gain: np.float32  # if not 0: its fields fit FP16's, and are then worth this much more


class Kind(NamedTuple):
    """What a kernel is compiled for."""

    format: Format
    quantized: bool = False
    grouped: bool = False  # a row has several blocks
    zero_point: bool = False
    ragged: bool = False  # a row ends inside a run of lanes
    biased: bool = False

    @property
    def form(self) -> "Form":
        return Form(grid_of(self.format), *self[1:])


class Form(NamedTuple):
    """A `Kind` as a kernel sees it."""

    grid: Grid
    quantized: bool
    grouped: bool
    zero_point: bool
    ragged: bool
    biased: bool


class Operand(NamedTuple):
    """A tile, as seven of a kernel's arguments."""

    data: int
    stride: int  # bytes a row
    steps: int  # the scales in FP32, with the global scale folded in
    zeros: int  # or the biases, in FP32
    block_rows: int
    column_shift: int  # from a column to its block
    blocks_across: int


@cache
def grid_of(format: Format) -> Grid:
    kinds = {BF16: BRAIN_FLOAT, F32: FULL_FLOAT, E8M0: EXPONENT}
    return Grid(
        kind=INTEGER if format.is_integer else kinds.get(format, SMALL_FLOAT),
        width=format.bits if format.bits in (4, 16, 32) else 8,
        sign_bit=format.midpoint,
        sign_shift=32 - format.bits,
        shift=23 - format.mantissa_bits,
        rebias=(127 - format.bias) << 23,
        least_normal=(127 + format.min_exponent) << 23,
        top_code=format.top_code,
        nan_code=format.midpoint if format.reserved == "negative-zero" else -1,
        largest=np.float32(format.largest),
        smallest=np.float32(format.smallest),
        clipping=np.float32(min(format.overflow, F32.largest)),
        half_gain=np.float32(2.0 ** (F16.bias - format.bias) if format in (F16, E5M2, E4M3, E2M1) else 0),
    )
