"""Reading, rounding and writing sixteen values. These are inlined into kernels, where a `Form` is a constant."""

from typing import Any

from numba import njit

from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.operands import (
    BRAIN_FLOAT,
    EXPONENT,
    FULL_FLOAT,
    INTEGER,
    LANES,
    MAGNITUDE,
    SIGN,
    Form,
    Grid,
    Operand,
    Rule,
)

Lanes = Any
EXPONENT_BITS = 0x7F800000
WHOLE = 1.5 * 2**23  # its last place is 1, so adding it rounds to an integer, which the low bits then hold

# Nothing here allocates, so reference counting (_nrt) is off.
_helper = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


@_helper
def round_to(t: Lanes, grid: Grid) -> Lanes:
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
def clamp(t: Lanes, grid: Grid, zero: Lanes) -> Lanes:
    if grid.kind == INTEGER:
        return v.minimum(v.maximum(t, 0.0 - zero), grid.top_code - zero)
    return v.minimum(v.maximum(t, -grid.largest), grid.largest)


@_helper
def _widen(code: Lanes, grid: Grid) -> Lanes:
    """A float of up to 16 bits. Reserved codes become NaN, or stay infinite."""
    if grid.kind == BRAIN_FLOAT:
        return v.from_bits(v.extend(code) << 16)
    if grid.kind == EXPONENT:
        return v.from_bits(v.maximum(v.extend(code) << 23, 0x400000))
    if v.HAS_HALVES and grid.half_gain:
        # The sign goes to the top, and its copies fill the exponent's spare bits until they are cleared.
        spare = grid.sign_shift - grid.shift - 3
        half = v.signed_shift(code << (grid.sign_shift - 16), spare)
        if grid.width == 4:
            half = half & ~0x7000
        elif spare:  # E4M3. Only its NaN carries into the spare bit, which is then left set
            half = half ^ ((half + 0x80) & 0x4000)
        return v.from_halves(half) * grid.half_gain
    wide = v.extend(code)
    low = wide & (grid.sign_bit - 1)
    size = v.from_bits((low << grid.shift) + grid.rebias)
    # Read as if normal, a subnormal is halfway between its value and the least normal.
    size = v.minimum(size, size + size - v.from_bits(v.ints(grid.least_normal)))
    excess = (wide ^ grid.nan_code) - 1 if grid.nan_code > 0 else grid.top_code - low
    # All ones is a NaN.
    return v.from_bits(v.bits_of(size) | ((wide ^ low) << grid.sign_shift) | v.signed_shift(excess, 31))


@_helper
def block_of(form: Form, tile: Operand, first: int, column: int) -> int:
    return first + (column >> tile.column_shift) if form.grouped else first


@_helper
def first_block(form: Form, tile: Operand, row: int) -> int:
    return row // tile.block_rows * tile.blocks_across if form.coded else 0


@_helper
def zero_of(form: Form, tile: Operand, block: int) -> Lanes:
    return v.floats(v.item(tile.zeros, block)) if form.zero_point else v.floats(form.grid.sign_bit)


@_helper
def read(form: Form, tile: Operand, row: int, column: int, block: int, columns: int) -> tuple[Lanes, Lanes]:
    """Values, and the grid values that they come from. Past the row's end, lanes read zero."""
    grid = form.grid
    at = row * tile.stride + (column >> 3) * grid.width
    if grid.kind == FULL_FLOAT:
        held = v.from_bits(v.load32(tile.data, at))
    else:
        if grid.width == 8:
            code = v.load8(tile.data, at)
        elif grid.width == 4:
            code = v.load4(tile.data, at)
        else:
            code = v.load16(tile.data, at)
        held = v.to_floats(v.extend(code)) - zero_of(form, tile, block) if grid.kind == INTEGER else _widen(code, grid)
    if form.ragged:
        held = v.from_bits(v.bits_of(held) & (v.lane_numbers() < min(columns - column, LANES)))
    return held * v.item(tile.scales, block) if form.coded else held, held


@_helper
def magnitude(x: Lanes) -> Lanes:
    """As integers, magnitudes keep their order, NaN and infinity outrank any number, and maxima cost less."""
    return v.bits_of(x) & MAGNITUDE


@_helper
def nearest_scale(scale: Lanes, rule: Rule) -> Lanes:
    grid = rule.grid
    scale = v.minimum(v.maximum(scale, grid.smallest), grid.largest)
    if grid.kind in (FULL_FLOAT, EXPONENT):
        return scale
    if grid.kind == BRAIN_FLOAT:
        return v.from_bits(_round_mantissa(scale, 16) << 16)
    stored = round_to(scale, grid)
    return v.where(stored < scale * rule.tolerance, stored + grid.smallest, stored)


@_helper
def write(form: Form, tile: Operand, row: int, column: int, block: int, x: Lanes) -> None:
    grid = form.grid
    at = row * tile.stride + (column >> 3) * grid.width
    t = x / v.item(tile.scales, block) if form.coded else x
    if grid.kind == FULL_FLOAT:
        code = v.bits_of(t)
    elif grid.kind == BRAIN_FLOAT:
        code = _round_mantissa(t, 16)
    elif grid.kind == EXPONENT:
        code = v.bits_of(t) >> 23
    elif grid.kind == INTEGER:
        zero = zero_of(form, tile, block)
        code = v.bits_of(clamp(t, grid, zero) + WHOLE) + v.truncate(zero)
    else:
        size = v.minimum(v.absolute(t), grid.largest)
        exponent = v.maximum(v.bits_of(size) & EXPONENT_BITS, grid.least_normal)
        # The sum's low bits count steps from zero, and each binade below this one holds as many codes again.
        # The binades that the format lacks are taken off in the addend's low bits, which keeps it even.
        lacking = -(grid.least_normal >> grid.shift) % (1 << grid.width)
        steps = v.bits_of(size + v.from_bits(exponent + ((grid.shift << 23) + lacking)))
        code = (steps + (exponent >> grid.shift)) | ((v.bits_of(t) & SIGN) >> grid.sign_shift)
    if grid.width == 8:
        v.store8(tile.data, at, code)
    elif grid.width == 4:
        v.store4(tile.data, at, code)
    elif grid.width == 16:
        v.store16(tile.data, at, code)
    else:
        v.store32(tile.data, at, code)
