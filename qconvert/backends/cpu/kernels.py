"""The CPU kernels. `backends/reference.py` is their specification.

They move sixteen values at a time, so they may touch up to 64 bytes past the end of a row: callers leave slack.
"""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from numba import njit

from qconvert import schemes
from qconvert.backends.base import Array
from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.elements import (
    EXPONENT_BITS,
    block_of,
    clamp,
    first_block,
    magnitude,
    nearest_scale,
    read,
    round_to,
    write,
    zero_of,
)
from qconvert.backends.cpu.operands import INTEGER, LANES, Grid, Kind, Operand, Rule
from qconvert.schemes.formats import BF16
from qconvert.schemes.scaling import COST_CAP, ZERO_BLOCK_SCALE


@cache
def _sources_digest() -> str:
    """Numba's cache watches only a kernel's own file, but code and constants from all of these are compiled in."""
    folders = Path(__file__).parent, Path(schemes.__file__).parent
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _kernel(function: Callable[..., Any], *variant: str, brief: bool = False) -> Any:
    """A `brief` one keeps Python's lock: among many workers, getting it back would take longer than the kernel."""
    # A name of its own gives it a cache index of its own. Two processes that add to one index can mix entries up.
    function.__qualname__ = "__".join([function.__name__, *variant, *(["brief"] if brief else []), _sources_digest()])
    compiled = njit(nogil=not brief, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:  # no folder is writable, the user's cache included: compile on every run
        return compiled
    return compiled


@cache
def block_maxima(kind: Kind, mask: int, flip: int) -> Any:
    """Its kernel raises `out` to each block's greatest (bits & mask) ^ flip, and returns the greatest of all."""
    form, as_stored = kind.form, kind == Kind(BF16)

    def maxima(tile: Operand, shape: tuple[int, int], block: tuple[int, int], out: Array) -> Any:
        rows, columns = shape
        across, overall = -(-columns // block[1]), 0
        for row in range(rows):
            first, at = first_block(form, tile, row), row // block[0] * across
            for index in range(across):
                column = index * block[1]
                end, peak, high_half = min(column + block[1], columns), v.ints(0), v.shorts(0)
                while column < end:
                    if as_stored:
                        code = v.load16(tile.data, row * tile.stride + 2 * column)
                        high_half = v.maximum(high_half, (code & (mask >> 16)) ^ (flip >> 16))
                    else:
                        x = read(form, tile, row, column, block_of(form, tile, first, column), columns)[0]
                        peak = v.maximum(peak, (v.bits_of(x) & mask) ^ flip)
                    column += LANES
                found = v.greatest(high_half) << 16 if as_stored else v.greatest(peak)
                out[at + index], overall = max(out[at + index], found), max(overall, found)
        return overall

    return _kernel(maxima, kind.label, f"{mask & 0xFFFFFFFF:x}", f"{flip & 0xFFFFFFFF:x}")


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
        v.store32(extents, at, nearest_scale(ideal, rule))


@cache
def transcode(source_kind: Kind, target_kind: Kind, brief: bool) -> Any:
    """Its kernel encodes, decodes or casts. For a dense target it returns the bits of the largest magnitude read."""
    source_form, form = source_kind.form, target_kind.form

    def transcode(source: Operand, target: Operand, shape: tuple[int, int]) -> Any:
        v.align_stack()
        rows, columns = shape
        peak = v.no_tallies()
        for row in range(rows):
            source_first, first = first_block(source_form, source, row), first_block(form, target, row)
            column = 0
            while column < columns:
                block = block_of(source_form, source, source_first, column)
                x = read(source_form, source, row, column, block, columns)[0]
                if not form.coded:
                    peak = v.raise_to(peak, magnitude(x))
                write(form, target, row, column, block_of(form, target, first, column), x)
                column += LANES
        return v.greatest(peak)

    return _kernel(transcode, source_kind.label, target_kind.label, brief=brief)


@cache
def compare(reference_kind: Kind, kind: Kind, steps: tuple[int, int], gained: bool) -> Any:
    """Its kernel returns the fields of `ErrorSums` after the count: maxima as FP32 bits, the first times `gain`.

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
            reference_first, first = first_block(reference_form, reference, row), first_block(form, candidate, row)
            row_xx = row_xe = row_ee = v.no_sums()
            column = 0
            while column < columns:
                block = block_of(reference_form, reference, reference_first, column)
                x = read(reference_form, reference, row, column, block, columns)[0]
                block = block_of(form, candidate, first, column)
                y, held = read(form, candidate, row, column, block, columns)
                t = x / v.item(divisors, block) if form.coded else x
                if form.grid.kind == INTEGER:
                    wanted = clamp(t, form.grid, zero_of(form, candidate, block))
                    worst = v.raise_to(worst, magnitude(wanted - held))
                    clipped = v.count_greater(clipped, v.absolute(t - wanted), v.floats(0.5))
                else:
                    wanted = clamp(t, form.grid, t) if form.coded else t
                    exponent = v.maximum(v.minimum(magnitude(t), magnitude(held)), least_exponent) & EXPONENT_BITS
                    worst = v.raise_to(worst, magnitude((wanted - held) * v.from_bits(per_step - exponent)))
                    if form.coded:
                        clipped = v.count_greater(clipped, v.absolute(t), v.floats(form.grid.clipping))
                flushed = v.count_zeroed(flushed, x, y)
                if gained:
                    x, y = x * gain, y * gain
                error = y - x
                largest = v.raise_to(largest, magnitude(error))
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
            candidate = nearest_scale(v.from_bits(v.minimum(v.bits_of(own) + offset, 0x7F7FFFFF)), rule)
            step = candidate / rule.global_scale if rule.global_divides else candidate * rule.global_scale
            inverse, ratio, cost = 1.0 / step, candidate / own, v.doubles(0)
            for run in range(0, size, LANES * LANES):
                terms = v.ints(0)
                for term in range(LANES):
                    t = v.load_floats(values, run + term * LANES) * inverse
                    error = (t - round_to(clamp(t, grid, zero), grid)) * ratio
                    weighted = error * error * v.load_floats(weights, run + term * LANES)
                    terms = terms + v.truncate(v.minimum(weighted, COST_CAP))
                cost = cost + v.to_doubles(terms)  # whole numbers, so still exact
            if offset == 0:
                least = cost - block[0] * block[1]
            else:
                best, least = v.where(cost < least, candidate, best), v.minimum(cost, least)
        v.store32(scales, first, best)
