"""The CPU kernels. `backends/reference.py` is their specification.

They move sixteen values at a time, so they may touch up to 64 bytes past the end of a row: callers leave slack.
Numba's cache watches this file alone. After a change to simd.py or operands.py, touch it.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import njit

from qconvert.backends.base import Array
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
    Kind,
    Operand,
    Rule,
)
from qconvert.schemes.formats import BF16
from qconvert.schemes.scaling import COST_CAP, ZERO_BLOCK_SCALE

Lanes = Any
EXPONENT_BITS = 0x7F800000
WHOLE = 1.5 * 2**23  # its last place is 1, so adding it rounds to an integer, which the low bits then hold

# Nothing here allocates, so reference counting (_nrt) is off.
_helper = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def _kernel(function: Callable[..., Any], *variant: str, brief: bool = False) -> Any:
    """A `brief` one keeps Python's lock: among many workers, getting it back would take longer than the kernel."""
    # A name of its own gives it a cache index of its own. Two processes that add to one can swap their entries.
    function.__qualname__ = "__".join([function.__name__, *variant, *(["brief"] if brief else [])])
    compiled = njit(nogil=not brief, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)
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
def _widen(code: Lanes, grid: Grid) -> Lanes:
    """A float of up to 16 bits. Reserved codes become NaN, or stay infinite."""
    if grid.kind == BRAIN_FLOAT:
        return v.from_bits(v.extend(code) << 16)
    if grid.kind == EXPONENT:
        return v.from_bits(v.maximum(v.extend(code) << 23, 0x400000))
    if v.HAS_HALVES and grid.half_gain:
        # The sign goes to the top, and its copies fill the exponent's spare bits until they are cleared.
        spare = 15 - (32 - grid.sign_shift - 1) - (grid.shift - 13)
        half = v.signed_shift(code << (grid.sign_shift - 16), spare)
        if grid.width == 4:
            half = half & ~0x7000
        elif spare:  # E4M3. Only its NaN carries into the spare bit, which is then left set
            half = half ^ ((half + 0x80) & 0x4000)
        return v.from_halves(half) * grid.half_gain
    wide = v.extend(code)
    magnitude = wide & (grid.sign_bit - 1)
    size = v.from_bits((magnitude << grid.shift) + grid.rebias)
    # Read as if normal, a subnormal is halfway between its value and the least normal.
    size = v.minimum(size, size + size - v.from_bits(v.ints(grid.least_normal)))
    excess = (wide ^ grid.nan_code) - 1 if grid.nan_code > 0 else grid.top_code - magnitude
    # All ones is a NaN.
    return v.from_bits(v.bits_of(size) | ((wide ^ magnitude) << grid.sign_shift) | v.signed_shift(excess, 31))


@_helper
def _block(form: Form, tile: Operand, first_block: int, column: int) -> int:
    return first_block + (column >> tile.column_shift) if form.grouped else first_block


@_helper
def _first_block(form: Form, tile: Operand, row: int) -> int:
    return row // tile.block_rows * tile.blocks_across if form.coded else 0


@_helper
def _zero(form: Form, tile: Operand, block: int) -> Lanes:
    return v.floats(v.item(tile.zeros, block)) if form.zero_point else v.floats(form.grid.sign_bit)


@_helper
def _read(form: Form, tile: Operand, row: int, column: int, block: int, columns: int) -> tuple[Lanes, Lanes]:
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
        held = v.to_floats(v.extend(code)) - _zero(form, tile, block) if grid.kind == INTEGER else _widen(code, grid)
    if form.ragged:
        held = v.from_bits(v.bits_of(held) & (v.lane_numbers() < min(columns - column, LANES)))
    return held * v.item(tile.scales, block) if form.coded else held, held


@_helper
def _magnitude(x: Lanes) -> Lanes:
    """As integers, magnitudes keep their order, NaN and infinity outrank any number, and maxima cost less."""
    return v.bits_of(x) & MAGNITUDE


@cache
def block_maxima(kind: Kind, mask: int, flip: int) -> Any:
    """Its kernel raises `out` to each block's greatest (bits & mask) ^ flip, and returns the greatest of all."""
    form, as_stored = kind.form, kind == Kind(BF16)

    def maxima(tile: Operand, shape: tuple[int, int], block: tuple[int, int], out: Array) -> Any:
        rows, columns = shape
        across, overall = -(-columns // block[1]), 0
        for row in range(rows):
            first, at = _first_block(form, tile, row), row // block[0] * across
            for index in range(across):
                column = index * block[1]
                end, peak, high_half = min(column + block[1], columns), v.ints(0), v.shorts(0)
                while column < end:
                    if as_stored:
                        code = v.load16(tile.data, row * tile.stride + 2 * column)
                        high_half = v.maximum(high_half, (code & (mask >> 16)) ^ (flip >> 16))
                    else:
                        x = _read(form, tile, row, column, _block(form, tile, first, column), columns)[0]
                        peak = v.maximum(peak, (v.bits_of(x) & mask) ^ flip)
                    column += LANES
                found = v.greatest(high_half) << 16 if as_stored else v.greatest(peak)
                out[at + index], overall = max(out[at + index], found), max(overall, found)
        return overall

    return _kernel(maxima, kind.label, f"{mask & 0xFFFFFFFF:x}", f"{flip & 0xFFFFFFFF:x}")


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


@partial(_kernel, brief=True)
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


@_helper
def _write(form: Form, tile: Operand, row: int, column: int, block: int, x: Lanes) -> None:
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
        zero = _zero(form, tile, block)
        code = v.bits_of(_clamp(t, grid, zero) + WHOLE) + v.truncate(zero)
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


@cache
def transcode(source_kind: Kind, target_kind: Kind, brief: bool) -> Any:
    """Its kernel encodes, decodes or casts. For a dense target it returns the bits of the largest magnitude read."""
    source_form, form = source_kind.form, target_kind.form

    def transcode(source: Operand, target: Operand, shape: tuple[int, int]) -> Any:
        v.align_stack()
        rows, columns = shape
        peak = v.no_tallies()
        for row in range(rows):
            source_first, first = _first_block(source_form, source, row), _first_block(form, target, row)
            column = 0
            while column < columns:
                x = _read(source_form, source, row, column, _block(source_form, source, source_first, column), columns)[
                    0
                ]
                if not form.coded:
                    peak = v.raise_to(peak, _magnitude(x))
                _write(form, target, row, column, _block(form, target, first, column), x)
                column += LANES
        return v.greatest(peak)

    return _kernel(transcode, source_kind.label, target_kind.label, brief=brief)


@cache
def compare(reference_kind: Kind, kind: Kind, steps: tuple[int, int], gained: bool) -> Any:
    """Its kernel returns the fields of `Errors` after the count: the maxima as FP32 bits, the first still times `gain`.

    `divisors` are the candidate's scales, moved out to the least normal number if they lie within it.
    """
    reference_form, form = reference_kind.form, kind.form
    per_step, least_exponent = (254 + steps[0]) << 23, (127 + steps[1]) << 23

    def compare(reference: Operand, candidate: Operand, divisors: Array, shape: tuple[int, int], gain: float) -> Any:
        v.align_stack()
        rows, columns = shape
        xx = xe = ee = 0.0
        largest = worst = clipped = flushed = v.no_tallies()
        for row in range(rows):
            reference_first, first = _first_block(reference_form, reference, row), _first_block(form, candidate, row)
            row_xx = row_xe = row_ee = v.no_sums()
            column = 0
            while column < columns:
                block = _block(reference_form, reference, reference_first, column)
                x = _read(reference_form, reference, row, column, block, columns)[0]
                block = _block(form, candidate, first, column)
                y, held = _read(form, candidate, row, column, block, columns)
                t = x / v.item(divisors, block) if form.coded else x
                if form.grid.kind == INTEGER:
                    wanted = _clamp(t, form.grid, _zero(form, candidate, block))
                    worst = v.raise_to(worst, _magnitude(wanted - held))
                    clipped = v.count_negative(clipped, v.bits_of(0.5 - v.absolute(t - wanted)))
                else:
                    wanted = _clamp(t, form.grid, t) if form.coded else t
                    exponent = v.maximum(v.minimum(_magnitude(t), _magnitude(held)), least_exponent) & EXPONENT_BITS
                    worst = v.raise_to(worst, _magnitude((wanted - held) * v.from_bits(per_step - exponent)))
                    if form.coded:
                        clipped = v.count_negative(clipped, v.bits_of(form.grid.clipping - v.absolute(t)))
                flushed = v.count_negative(flushed, (_magnitude(y) - 1) & (0 - _magnitude(x)))
                if gained:
                    x, y = x * gain, y * gain
                error = y - x
                largest = v.raise_to(largest, _magnitude(error))
                row_xx, row_xe = v.add_products(row_xx, x, x), v.add_products(row_xe, x, error)
                row_ee = v.add_products(row_ee, error, error)
                column += LANES
            xx, xe, ee = xx + v.total(row_xx), xe + v.total(row_xe), ee + v.total(row_ee)
        return xx, xe, ee, v.greatest(largest), v.greatest(worst), v.total(clipped), v.total(flushed)

    return _kernel(compare, reference_kind.label, kind.label, *(["gained"] if gained else []))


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
