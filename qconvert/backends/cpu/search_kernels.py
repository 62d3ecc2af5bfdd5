"""The CPU's kernels for the scale search. `kernels.py` says how a kernel is called."""

import numpy as np

from qconvert.backends.cpu import elements as e
from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.kernels import VECTOR, Kernel
from qconvert.backends.cpu.operands import LANES, Kind, grid_of
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import COST_CAP

SQUARE = LANES * VECTOR  # bytes of the sixteen vectors that are transposed together
LARGEST_FLOAT_BITS = 0x7F7FFFFF


def weighted_squares(kind: Kind) -> Kernel:
    """Sums each row's squares, each times its column's weight, into sixteen partial sums.

    Every product is rounded before it is added, so the sums are the same on any processor.
    """
    form = kind.form

    def kernel(a: int, tally: int) -> None:
        tile = e.operand(a)
        rows = v.word(a + 56)
        columns = v.word(a + 64)
        weights = v.word(a + 72)
        out = v.word(a + 80)
        for row in range(rows):
            first = e.first_block(form, tile, row)
            sums = v.floats(0)
            for column in range(0, columns, LANES):
                x = e.read(form, tile, row, column, columns, first)
                sums = sums + x * x * v.load_floats(weights + 4 * column)
            v.store(out + row * VECTOR, sums)

    return kernel


def gather_blocks(kind: Kind, as_magnitudes: bool) -> Kernel:
    """Copies sixteen blocks so that each lies in one lane, and no sum has to cross lanes.

    It reads the arguments of `search_scales`, whose word at 120 is the number of the first block.
    """
    form = kind.form

    def kernel(a: int, tally: int) -> None:
        tile = e.operand(a)
        rows = v.word(a + 56)
        columns = v.word(a + 64)
        height = v.word(a + 72)
        width = v.word(a + 80)
        values = v.word(a + 96)
        size = v.word(a + 104)
        first = v.word(a + 120)
        across = -(-columns // width)
        top = first // across * height
        left = first % across * width
        for lane in range(LANES):
            at = values + lane * VECTOR
            for row in range(top, top + height):
                row_first = e.first_block(form, tile, row) if row < rows else 0
                for column in range(left, left + width, LANES):
                    x = v.floats(0)
                    if row < rows and column < columns:
                        x = e.read(form, tile, row, column, columns, row_first)
                    v.store(at, v.absolute(x) if as_magnitudes else x)
                    at += SQUARE
            left += width
            if left >= columns:
                top += height
                left = 0
        for at in range(values, values + size, SQUARE):
            v.transpose(at)

    return kernel


@v.inlined
def _gather_weights(a: int, first: int, weights: int) -> None:
    """Lays out the weights of sixteen blocks' columns as `gather_blocks` lays out their values."""
    columns = v.word(a + 64)
    height = v.word(a + 72)
    width = v.word(a + 80)
    importance = v.word(a + 88)
    size = v.word(a + 104)
    gain = v.number(a + 112)
    across = -(-columns // width)
    for lane in range(LANES):
        at = weights + lane * VECTOR
        left = (first + lane) % across * width
        for _ in range(height):
            for column in range(left, left + width, LANES):
                weight = v.floats(gain)
                if importance and column < columns:
                    weight = v.load_floats(importance + 4 * column) * gain
                is_inside = v.lane_numbers() < min(columns - column, LANES)
                v.store(at, v.bits_of(weight) & is_inside)
                at += SQUARE
    for at in range(weights, weights + size, SQUARE):
        v.transpose(at)


def search_scales(element: Format, scale_format: Format, offsets: tuple[int, ...], shifts: tuple[float, ...]) -> Kernel:
    """Tries every candidate scale on sixteen blocks at a time, and stores the cheapest for each.

    Groups of blocks that lie over the same columns are taken one after another, so that they share their weights.
    """
    grid = grid_of(element)
    scale_grid = grid_of(scale_format)
    candidates = np.array(offsets, np.int32)
    moves = np.array(shifts or offsets, np.float32)
    is_affine = bool(shifts)
    has_magnitudes = not element.is_integer  # a float's error does not depend on its sign
    penalises_clipping = element.is_integer and not is_affine

    def kernel(a: int, tally: int) -> None:
        terms_a_block = v.word(a + 72) * v.word(a + 80)
        values = v.word(a + 96)
        size = v.word(a + 104)
        gather = v.word(a + 128)
        count = v.word(a + 136)
        scales = v.word(a + 144)
        zeros = v.word(a + 152)
        overall = v.item(v.word(a + 160))
        divides = v.word(a + 168)
        out = v.word(a + 176)
        biases = v.word(a + 184)
        period = v.word(a + 192)
        for start in range(0, min(period, count), LANES):
            _gather_weights(a, start, values + size)
            for turn in range(-((start - count) // period)):
                first = start + turn * period
                v.store(a + 120, first)
                v.call(gather, a, tally)
                place = (first >> 3) * scale_grid.width
                own_bias = zero = v.floats(0)
                own = e.load(scale_grid, scales + place, zero)
                if is_affine:
                    own_bias = e.load(scale_grid, zeros + place, zero)
                else:
                    zero = v.to_floats(v.extend(v.load8(zeros + first))) if zeros else v.floats(grid.sign_bit)
                best = own
                best_bias = bias = own_bias
                least = v.doubles(0)
                for number in range(len(candidates)):
                    moved = v.from_bits(v.minimum(v.bits_of(own) + candidates[number], LARGEST_FLOAT_BITS))
                    candidate = e.nearest_scale(moved, scale_grid)
                    if is_affine:
                        bias = e.bias_below((candidate - own) * moves[number] - own_bias, scale_grid)
                    step = candidate / overall if divides else candidate * overall
                    inverse = 1.0 / step
                    ratio = candidate / own
                    penalty = v.floats(1 if number else 0)
                    cost = v.doubles(0)
                    for run in range(values, values + size, SQUARE):
                        terms = v.ints(0)
                        for term in range(LANES):
                            x = v.load_floats(run + term * VECTOR)
                            t = (x - bias if is_affine else x) * inverse
                            clamped = v.minimum(t, grid.largest) if has_magnitudes else e.clamp(t, grid, zero)
                            error = t - e.round_to(clamped, grid)
                            if penalises_clipping:
                                error = v.multiply_add(t - clamped, penalty, error)
                            error = error * ratio
                            weighted = error * error * v.load_floats(run + size + term * VECTOR)
                            terms = terms + v.truncate(v.minimum(weighted, COST_CAP))
                        cost = cost + v.to_doubles(terms)  # whole numbers, so still exact
                    if number == 0:
                        least = cost - terms_a_block
                    else:
                        best = v.where(cost < least, candidate, best)
                        best_bias = v.where(cost < least, bias, best_bias)
                        least = v.minimum(cost, least)
                e.store(scale_grid, out + place, e.code_of(best, scale_grid, best))
                if is_affine:
                    e.store(scale_grid, biases + place, e.code_of(best_bias, scale_grid, best_bias))

    return kernel
