"""The CPU's arithmetic. `backends/reference.py` is its specification.

Each function here returns a kernel for the formats that it is given. A kernel takes the address of its arguments, which
are 64-bit words, and that of a tally. It moves sixteen values at a time, so it may touch 64 bytes past a buffer's end.
"""

from collections.abc import Callable

import numpy as np

from qconvert.backends.base import step_grid
from qconvert.backends.cpu import elements as e
from qconvert.backends.cpu import operands as o
from qconvert.backends.cpu import simd as v
from qconvert.backends.cpu.operands import LANES, Kind, grid_of
from qconvert.schemes.formats import BF16, F32, Format
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE

Kernel = Callable[[int, int], None]
VECTOR = 4 * LANES  # bytes


@v.inlined
def _raise(at: int, bits: int) -> None:
    v.store(at, max(v.word(at), bits))


def maxima(kind: Kind, mask: int, flip: int) -> Kernel:
    """Each block's greatest (bits & mask) ^ flip, or 0. With nowhere to put them, they raise the tally's peak."""
    form, as_stored = kind.form, kind == Kind(BF16)

    def kernel(a: int, tally: int) -> None:
        tile, rows, columns = e.operand(a), v.word(a + 56), v.word(a + 64)
        height, width, out = v.word(a + 72), v.word(a + 80), v.word(a + 88)
        across = -(-columns // width)
        for row in range(rows):
            first, band, is_first = e.first_block(form, tile, row), out + row // height * across * 4, row % height == 0
            for index in range(across):
                column = index * width
                end, peak, high_half = min(column + width, columns), v.ints(0), v.shorts(0)
                while column < end:
                    if as_stored:
                        code = v.load16(e.address_of(form, tile, row, column))
                        high_half = v.maximum(high_half, (code & (mask >> 16)) ^ (flip >> 16))
                    else:
                        x = e.read(form, tile, row, column, columns, first)
                        peak = v.maximum(peak, (v.bits_of(x) & mask) ^ flip)
                    column += LANES
                found, at = v.greatest(high_half) << 16 if as_stored else v.greatest(peak), band + 4 * index
                if out:
                    v.store(at, np.int32(found if is_first else max(found, v.int32(at))))
                else:
                    _raise(tally + o.PEAK, found)

    return kernel


def choose_scales(scale_format: Format, zero_point: bool, affine: bool) -> Kernel:
    """From each block's greatest value, and if asymmetric its least, to its stored scale and zero point or bias."""
    grid, tiny = grid_of(scale_format), F32.smallest

    def kernel(a: int, tally: int) -> None:
        highs, lows, count, scales, zeros = v.word(a), v.word(a + 8), v.word(a + 16), v.word(a + 24), v.word(a + 32)
        shared, overall, divides, carry = v.word(a + 40), v.item(v.word(a + 48)), v.word(a + 56), v.word(a + 64)
        boost, divisor, floor, top_code = v.number(a + 72), v.number(a + 80), v.number(a + 88), v.word(a + 96)
        for at in range(0, count, LANES):
            extent = v.floats(v.item(shared)) if shared else v.load_floats(highs + 4 * at)
            if zero_point or affine:
                extent = extent + v.load_floats(lows + 4 * at)
            if affine:
                high, low = v.load_floats(highs + 4 * at), v.load_floats(lows + 4 * at)
                point = (low / v.maximum(extent, tiny) * top_code + e.WHOLE) - e.WHOLE
                step = v.where(low < high, high / v.maximum(top_code - point, 1.0), low / v.maximum(point, 1.0))
                extent = step * top_code
            ideal = extent * boost / divisor
            ideal = ideal * overall if divides else ideal / overall
            ideal = v.where(extent == 0.0, v.floats(ZERO_BLOCK_SCALE), ideal)
            ideal = v.minimum(v.maximum(ideal, floor), grid.largest)
            if carry:
                ideal = v.from_bits((v.bits_of(ideal) + carry) & e.EXPONENT_BITS)
            scale = e.nearest_scale(ideal, grid)
            e.store(grid, scales + (at >> 3) * grid.width, e.code_of(scale, grid, scale))
            if zero_point:
                v.store8(zeros + at, v.bits_of(v.minimum(v.load_floats(lows + 4 * at) / scale, top_code) + e.WHOLE))
            if affine:
                bias = e.bias_below(point * scale, grid)
                e.store(grid, zeros + (at >> 3) * grid.width, e.code_of(bias, grid, bias))

    return kernel


def widen_scales(scale_format: Format) -> Kernel:
    """Stored scales to FP32, with the global scale folded in."""
    grid = grid_of(scale_format)

    def kernel(a: int, tally: int) -> None:
        scales, count, steps = v.word(a), v.word(a + 8), v.word(a + 16)
        overall, divides = v.item(v.word(a + 24)), v.word(a + 32)
        for at in range(0, count, LANES):
            scale = e.load(grid, scales + (at >> 3) * grid.width, v.floats(0))
            v.store(steps + 4 * at, scale / overall if divides else scale * overall)

    return kernel


def scan_scales(scale_format: Format, signed: bool) -> Kernel:
    """Flags a scale that is not a positive number, whatever its sign if that is allowed."""
    grid, mask = grid_of(scale_format), o.MAGNITUDE if signed else -1

    def kernel(a: int, tally: int) -> None:
        scales, count, bad = v.word(a), v.word(a + 8), v.ints(0)
        for at in range(0, count, LANES):
            bits = v.bits_of(e.load(grid, scales + (at >> 3) * grid.width, v.floats(0))) & mask
            bad = bad | (((bits < 1) | (bits > e.EXPONENT_BITS - 1)) & (v.lane_numbers() < min(count - at, LANES)))
        _raise(tally + o.FLAGGED, v.greatest(bad & 1))

    return kernel


def transcode(source_kind: Kind, kind: Kind, writes: bool, compares: bool, gained: bool) -> Kernel:
    """Encodes, decodes or casts; compares; or does both at once, which saves reading and dividing twice.

    Either way, the comparison decodes the candidate from its bytes.
    """
    source_form, form = source_kind.form, kind.form
    grid, (mantissa_bits, least) = form.grid, step_grid(kind.format, kind.quantized)
    per_step, least_exponent, tiny = (254 + mantissa_bits) << 23, (127 + least) << 23, F32.smallest

    def kernel(a: int, tally: int) -> None:
        v.align_stack()
        source, target = e.operand(a), e.operand(a + 56)
        rows, columns, gain = v.word(a + 112), v.word(a + 120), v.number(a + 128)
        xx = xe = ee = 0.0
        peak = largest = worst = v.no_tallies()
        clipped = flushed = 0
        for row in range(rows):
            source_first, first = e.first_block(source_form, source, row), e.first_block(form, target, row)
            row_xx = row_xe = row_ee = row_clipped = row_flushed = v.no_sums()
            for column in range(0, columns, LANES):
                x = e.read(source_form, source, row, column, columns, source_first)
                block, at = e.block_of(form, target, first, column), e.address_of(form, target, row, column)
                step, zero = e.step_of(form, target, block), e.zero_of(form, target, block)
                t = e.biased(form, target, block, x, -1.0, columns - column)
                if writes or not form.quantized:
                    t = t / step
                else:  # a stranger's scale may be zero
                    t = t / v.from_bits(v.bits_of(v.maximum(v.absolute(step), tiny)) | (v.bits_of(step) & o.SIGN))
                if writes:
                    e.store(grid, at, e.inside(form, e.code_of(t, grid, zero), columns - column))
                    if not form.quantized:
                        peak = v.raise_to(peak, e.magnitude(x))
                if not compares:
                    continue
                held = v.from_bits(e.inside(form, v.bits_of(e.load(grid, at, zero)), columns - column))
                wanted = e.clamp(t, grid, zero) if form.quantized else t
                y = e.biased(form, target, block, held * step, 1.0, columns - column)
                if grid.kind == o.INTEGER:
                    worst = v.raise_to_size(worst, wanted - held)
                    row_clipped = v.count_greater(row_clipped, v.absolute(t - wanted), v.floats(0.5))
                else:
                    exponent = v.maximum(v.minimum(e.magnitude(wanted), e.magnitude(held)), least_exponent)
                    in_steps = (wanted - held) * v.from_bits(per_step - (exponent & e.EXPONENT_BITS))
                    worst = v.raise_to_size(worst, in_steps)
                    if form.quantized:
                        row_clipped = v.count_greater(row_clipped, v.absolute(t), v.floats(grid.clipping))
                row_flushed = v.count_zeroed(row_flushed, x, y)
                if gained:
                    x, y = x * gain, y * gain
                error = y - x
                largest = v.raise_to_size(largest, error)
                row_xx, row_xe = v.add_products(row_xx, x, x), v.add_products(row_xe, x, error)
                row_ee = v.add_products(row_ee, error, error)
            xx, xe, ee = xx + v.total(row_xx), xe + v.total(row_xe), ee + v.total(row_ee)
            clipped, flushed = clipped + int(v.total(row_clipped)), flushed + int(v.total(row_flushed))
        _raise(tally + o.PEAK, v.greatest(peak))
        if compares:
            _raise(tally + o.LARGEST, v.greatest(largest))
            _raise(tally + o.STEPS, v.greatest(worst))
            for field, total in ((o.XX, xx), (o.XE, xe), (o.EE, ee)):
                v.store(tally + field, v.number(tally + field) + total)
            v.store(tally + o.COUNT, v.word(tally + o.COUNT) + rows * columns)
            v.store(tally + o.CLIPPED, v.word(tally + o.CLIPPED) + clipped)
            v.store(tally + o.FLUSHED, v.word(tally + o.FLUSHED) + flushed)

    return kernel
