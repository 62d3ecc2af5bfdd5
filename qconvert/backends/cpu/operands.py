"""Formats, tiles and rules as flat tuples of plain numbers and arrays."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Bytes
from qconvert.schemes.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, Format
from qconvert.schemes.scaling import Scaling

LANES = 16
MAGNITUDE, SIGN = 0x7FFFFFFF, -0x80000000
SMALL_FLOAT, INTEGER, BRAIN_FLOAT, FULL_FLOAT, EXPONENT = range(5)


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
    coded: bool = False
    grouped: bool = False  # a row has several blocks
    zero_point: bool = False
    ragged: bool = False  # a row ends inside a run of lanes

    @property
    def label(self) -> str:
        return "_".join([self.format.name, *(field for field in self._fields[1:] if getattr(self, field))])

    @property
    def form(self) -> "Form":
        return Form(grid_of(self.format), *self[1:])


class Form(NamedTuple):
    """A `Kind` as a kernel sees it."""

    grid: Grid
    coded: bool
    grouped: bool
    zero_point: bool
    ragged: bool


class Operand(NamedTuple):
    data: Bytes
    stride: int  # bytes a row
    scales: Array  # FP32, with the global scale folded in
    zeros: Array  # FP32
    block_rows: int
    column_shift: int  # from a column to its block
    blocks_across: int


class Rule(NamedTuple):
    grid: Grid  # of the scales
    boost: np.float32
    divisor: np.float32
    floor: np.float32
    power_carry: int
    global_scale: np.float32
    global_divides: bool
    tolerance: np.float32  # a scale that rounds below this share of itself goes up a step
    cost_gain: np.float32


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


@lru_cache(maxsize=256)
def rule_of(scaling: Scaling) -> Rule:
    return Rule(
        grid=grid_of(scaling.scale_format),
        boost=np.float32(scaling.boost),
        divisor=np.float32(scaling.divisor),
        floor=np.float32(scaling.floor),
        power_carry=scaling.power_carry,
        global_scale=np.float32(scaling.global_scale),
        global_divides=scaling.global_divides,
        tolerance=np.float32(1 - 2.0**-8 if scaling.scale_format == F16 else 0),
        cost_gain=np.float32(scaling.cost_gain),
    )
