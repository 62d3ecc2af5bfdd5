"""The CPU kernels. `backends/reference.py` is their specification.

They move sixteen values at a time, so they may touch up to 64 bytes past the end of a row: callers leave slack.
Numba's cache watches this file alone. After a change to simd.py or operands.py, touch it.
"""

from collections.abc import Callable
from typing import Any

from numba import njit

from qconvert.backends.base import Array
from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.operands import BRAIN_FLOAT, EXPONENT, FULL_FLOAT, INTEGER, Grid, Operand, Rule
from qconvert.backends.cpu.simd import LANES
from qconvert.schemes.scaling import COST_CAP, ZERO_BLOCK_SCALE

Lanes = Any
MAGNITUDE, SIGN, EXPONENT_BITS, HALF = 0x7FFFFFFF, -0x80000000, 0x7F800000, 0x3F000000

# Nothing here allocates, so reference counting (_nrt) is off.
_helper = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def _kernel(function: Callable[..., Any]) -> Any:
    compiled = njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:  # no folder is writable, the user's cache included: compile on every run
        return compiled
    return compiled


@_helper
def _round(t: Lanes, grid: Grid) -> Lanes:
    """To nearest even on a grid: adding a number whose last place is one step leaves the rounding to the FPU."""
    exponent = v.maximum(v.bits_of(t) & EXPONENT_BITS, grid.least_normal)
    magic = v.from_bits(exponent + ((grid.shift << 23) | 0x400000))
    return (t + magic) - magic


@_helper
def _round_mantissa(x: Lanes, shift: int) -> Lanes:
    """The same on the bits, for formats with FP32's range, where the magic number could overflow."""
    bits = v.bits_of(x)
    return (bits + ((bits >> shift) & 1) + ((1 << (shift - 1)) - 1)) >> shift


@_helper
def _clamp(t: Lanes, grid: Grid, zero: Lanes) -> Lanes:
    if grid.kind == INTEGER:
        return v.minimum(v.maximum(t, 0.0 - zero), grid.top_code - zero)
    return v.minimum(v.maximum(t, -grid.largest), grid.largest)


@_helper
def _read(tile: Operand, row: int, column: int, first_block: int, columns: int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Values; and the grid values, scale and zero point that they come from. Past the row's end, lanes read zero."""
    grid, block = tile.grid, first_block + (column >> tile.column_shift)
    at = row * tile.stride + (column >> 3) * grid.width
    zero = v.floats(v.item(tile.zeros, block & tile.zero_mask))
    if grid.kind == BRAIN_FLOAT:
        bits = v.load16(tile.data, at) << 16
    elif grid.kind == FULL_FLOAT:
        bits = v.load32(tile.data, at)
    else:
        if grid.width == 8:
            code = v.load8(tile.data, at)
        elif grid.width == 4:
            code = v.load4(tile.data, at)
        else:
            code = v.load16(tile.data, at)
        if grid.kind == INTEGER:
            bits = v.bits_of(v.to_floats(code) - zero)
        elif grid.kind == EXPONENT:
            bits = v.maximum(code << 23, 0x400000)
        else:
            magnitude = code & (grid.sign_bit - 1)
            size = v.from_bits((magnitude << grid.shift) + grid.rebias)
            # Read as if normal, a subnormal is halfway between its value and the least normal.
            size = v.minimum(size, size + size - v.from_bits(v.ints(grid.least_normal)))
            bits = v.bits_of(size) | ((code ^ magnitude) << grid.sign_shift)
            if grid.width != 4:
                excess = (code ^ grid.nan_code) - 1 if grid.nan_code > 0 else grid.top_code - magnitude
                bits = bits | v.sign_mask(excess)  # all ones is a NaN
    if column + LANES > columns:
        bits = bits & (v.lane_numbers() < columns - column)
    held, scale = v.from_bits(bits), v.floats(v.item(tile.scales, block))
    return held * scale if tile.coded else held, held, scale, zero


@_helper
def _first_block(tile: Operand, row: int) -> int:
    return row // tile.block_rows * tile.blocks_across


@_kernel
def block_maxima(
    tile: Operand, shape: tuple[int, int], block: tuple[int, int], mask: int, flip: int, out: Array
) -> Any:
    """Raise `out` to each block's greatest (bits & mask) ^ flip. As integers, NaN and infinity outrank any number."""
    rows, columns = shape
    across, overall = -(-columns // block[1]), v.ints(0)
    for row in range(rows):
        first, at = _first_block(tile, row), row // block[0] * across
        for index in range(across):
            peak, column = v.ints(0), index * block[1]
            end = min(column + block[1], columns)
            while column < end:
                peak = v.maximum(peak, (v.bits_of(_read(tile, row, column, first, columns)[0]) & mask) ^ flip)
                column += LANES
            overall = v.maximum(overall, peak)
            out[at + index] = max(out[at + index], v.greatest(peak))
    return v.greatest(overall)


@_helper
def _narrow(scale: Lanes, rule: Rule) -> Lanes:
    grid = rule.grid
    scale = v.minimum(v.maximum(scale, grid.smallest), grid.largest)
    if grid.kind in (FULL_FLOAT, EXPONENT):
        return scale
    if grid.kind == BRAIN_FLOAT:
        return v.from_bits(_round_mantissa(scale, 16) << 16)
    stored = _round(scale, grid)
    return v.where(stored < scale * rule.tolerance, stored + grid.smallest, stored)


@_kernel
def choose_scales(extents: Array, count: int, rule: Rule) -> None:
    """Replace each block's extent by its scale."""
    for at in range(0, count, LANES):
        extent = v.load_floats(extents, at)
        ideal = extent * rule.boost / rule.divisor
        ideal = ideal * rule.global_scale if rule.global_divides else ideal / rule.global_scale
        ideal = v.where(extent == 0.0, v.floats(ZERO_BLOCK_SCALE), ideal)
        ideal = v.minimum(v.maximum(ideal, rule.floor), rule.grid.largest)
        if rule.power_carry:
            ideal = v.from_bits((v.bits_of(ideal) + rule.power_carry) & EXPONENT_BITS)
        v.store32(extents, at, _narrow(ideal, rule))


@_kernel
def transcode(source: Operand, target: Operand, shape: tuple[int, int]) -> Any:
    """Encode, decode or cast. Returns the bits of the largest magnitude that it read."""
    rows, columns = shape
    grid, peak = target.grid, v.ints(0)
    for row in range(rows):
        source_first, target_first = _first_block(source, row), _first_block(target, row)
        column = 0
        while column < columns:
            x = _read(source, row, column, source_first, columns)[0]
            peak = v.maximum(peak, v.bits_of(x) & MAGNITUDE)
            at = row * target.stride + (column >> 3) * grid.width
            if grid.kind == BRAIN_FLOAT:
                v.store16(target.data, at, _round_mantissa(x, 16))
            elif grid.kind == FULL_FLOAT:
                v.store32(target.data, at, x)
            elif grid.kind == EXPONENT:
                v.store8(target.data, at, v.bits_of(x) >> 23)
            else:
                block = target_first + (column >> target.column_shift)
                t = x / v.item(target.scales, block)
                if grid.kind == INTEGER:
                    zero = v.floats(v.item(target.zeros, block & target.zero_mask))
                    code = v.truncate(_round(_clamp(t, grid, zero), grid) + zero)
                else:
                    size = _round(v.minimum(v.absolute(t), grid.largest), grid)
                    size = v.maximum(size, (size + v.from_bits(v.ints(grid.least_normal))) * 0.5)
                    code = ((v.bits_of(size) - grid.rebias) >> grid.shift) | ((v.bits_of(t) & SIGN) >> grid.sign_shift)
                if grid.width == 8:
                    v.store8(target.data, at, code)
                elif grid.width == 4:
                    v.store4(target.data, at, code)
                else:
                    v.store16(target.data, at, code)
            column += LANES
    return v.greatest(peak)


@_kernel
def compare(
    reference: Operand, candidate: Operand, shape: tuple[int, int], steps: tuple[int, int], gain: float
) -> tuple[float, float, float, int, int, int, int]:
    """The fields of `Errors` after its count; the two maxima as FP32 bits, the first still times `gain`."""
    rows, columns = shape
    per_step, least_exponent = (254 + steps[0]) << 23, (127 + steps[1]) << 23
    xx = xe = ee = 0.0
    largest, worst, clipped, flushed = v.floats(0), v.floats(0), v.ints(0), v.ints(0)
    for row in range(rows):
        reference_first, candidate_first = _first_block(reference, row), _first_block(candidate, row)
        row_xx, row_xe, row_ee = v.floats(0), v.floats(0), v.floats(0)
        column = 0
        while column < columns:
            x = _read(reference, row, column, reference_first, columns)[0]
            y, held, scale, zero = _read(candidate, row, column, candidate_first, columns)
            t = wanted = x
            if candidate.coded:
                t = x / v.from_bits(v.maximum(v.bits_of(scale) & MAGNITUDE, 1 << 23) | (v.bits_of(scale) & SIGN))
                wanted = _clamp(t, candidate.grid, zero)
            exponent = v.minimum(v.bits_of(wanted) & EXPONENT_BITS, v.bits_of(held) & EXPONENT_BITS)
            inverse_step = v.from_bits(per_step - v.maximum(exponent, least_exponent))
            worst = v.maximum(v.absolute(wanted - held) * inverse_step, worst)
            # Counted by the sign of a difference: LLVM packs and unpacks a comparison's mask, at twice the cost.
            clipped = clipped + ((HALF - v.bits_of(v.absolute(t - wanted) * inverse_step)) >> 31)
            flushed = flushed + ((((v.bits_of(y) & MAGNITUDE) - 1) & (0 - (v.bits_of(x) & MAGNITUDE))) >> 31)
            if gain != 1:
                x, y = x * gain, y * gain
            error = y - x
            largest = v.maximum(v.absolute(error), largest)
            row_xx, row_xe, row_ee = v.fma(x, x, row_xx), v.fma(x, error, row_xe), v.fma(error, error, row_ee)
            column += LANES
        xx, xe, ee = xx + v.total(row_xx), xe + v.total(row_xe), ee + v.total(row_ee)
    return xx, xe, ee, v.greatest(v.bits_of(largest)), v.greatest(v.bits_of(worst)), v.total(clipped), v.total(flushed)


@_kernel
def search(
    x: Array,
    importance: Array,
    block: tuple[int, int],
    grid: Grid,
    rule: Rule,
    offsets: Array,
    scales: Array,
    zeros: Array,
    turned: Array,
) -> None:
    """Improve `scales` in place. Sixteen blocks at a time are turned to lie one in each lane, so no sum crosses lanes.

    `turned` is scratch for their values and weights: 2 × (block size rounded up to 16) × 16.
    """
    rows, columns = x.shape
    across, size = -(-columns // block[1]), turned.size // 2
    count = -(-rows // block[0]) * across
    values, weights = turned[:size], turned[size:]
    top = left = 0
    for first in range(0, count, LANES):
        for at in range(0, size, LANES):
            v.store32(values, at, v.floats(0))
            v.store32(weights, at, v.floats(0))
        for lane in range(min(LANES, count - first)):
            at = lane
            for row in range(top, min(top + block[0], rows)):
                for column in range(left, min(left + block[1], columns)):
                    v.put(values, at, v.item(x, row * columns + column))
                    v.put(weights, at, v.item(importance, column) * rule.cost_gain)
                    at += LANES
            left += block[1]
            if left >= columns:
                top, left = top + block[0], 0
        own, zero = v.load_floats(scales, first), v.load_floats(zeros, first)
        best, least = own, v.doubles(0)
        for offset in offsets:
            candidate = _narrow(v.from_bits(v.minimum(v.bits_of(own) + offset, 0x7F7FFFFF)), rule)
            step = candidate / rule.global_scale if rule.global_divides else candidate * rule.global_scale
            inverse, ratio, cost = 1.0 / step, candidate / own, v.doubles(0)
            for run in range(0, size, LANES * LANES):
                terms = v.ints(0)
                for term in range(LANES):
                    t = v.load_floats(values, run + term * LANES) * inverse
                    error = (t - _round(_clamp(t, grid, zero), grid)) * ratio
                    weighted = error * error * v.load_floats(weights, run + term * LANES)
                    terms = terms + v.truncate(v.minimum(weighted, COST_CAP))
                cost = cost + v.to_doubles(terms)  # whole numbers, so still exact
            if offset == 0:
                least = cost - block[0] * block[1]
            else:
                best, least = v.where(cost < least, candidate, best), v.minimum(cost, least)
        v.store32(scales, first, best)
