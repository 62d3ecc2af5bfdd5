"""The kernel that encodes, decodes, casts and compares tiles. `arguments.py` says how a kernel is called."""

from qconvert.backends.base import step_grid
from qconvert.backends.cpu import elements, memory, reductions, simd
from qconvert.backends.cpu.arguments import TALLY, Kernel, TranscodeArguments
from qconvert.backends.cpu.elements import Vector
from qconvert.backends.cpu.lanes import inlined
from qconvert.backends.cpu.operands import (
    EXPONENT_BIAS,
    EXPONENT_MASK,
    INTEGER,
    LANES,
    MANTISSA_BITS,
    SIGN_MASK,
    TileType,
)
from qconvert.schemes.formats import F32

LEAST_NORMAL = F32.smallest


@inlined
def _away_from_zero(step: Vector) -> Vector:
    """Raises a scale's magnitude to FP32's least normal number, and keeps its sign."""
    magnitude = simd.maximum(simd.absolute(step), LEAST_NORMAL)
    return simd.from_bits(simd.bits_of(magnitude) | (simd.bits_of(step) & SIGN_MASK))


@inlined
def _in_steps(distance: Vector, place: Vector, mantissa_bits: int, min_exponent: int) -> Vector:
    """Returns a distance in steps of a float grid, as the grid is at the number whose bits are `place`."""
    exponent = simd.maximum(place & EXPONENT_MASK, (EXPONENT_BIAS + min_exponent) << MANTISSA_BITS)
    # A step is 2^(exponent − mantissa_bits). Taking a biased exponent from twice the bias inverts its power of two.
    steps_per_unit = simd.from_bits(((2 * EXPONENT_BIAS + mantissa_bits) << MANTISSA_BITS) - exponent)
    return distance * steps_per_unit


def transcode(source_type: TileType, target_type: TileType, writes: bool, compares: bool, has_gain: bool) -> Kernel:
    """Writes the source's values to the target in the target's format, or compares the two tiles, or does both.

    Doing both at once saves reading and dividing twice. Either way, the comparison decodes the target from its bytes.
    `ErrorSums` defines the statistics. They are summed in FP32 along a row, and in FP64 over the rows.
    """
    read_arguments = memory.record_reader(TranscodeArguments)
    source_traits = source_type.traits
    traits = target_type.traits
    grid = traits.grid
    scales_may_be_zero = target_type.quantized and not writes  # another tool may have written them
    mantissa_bits, min_exponent = step_grid(target_type.format, target_type.quantized)

    def kernel(arguments: int, tally: int) -> None:
        memory.align_stack()
        source, target, rows, columns, gain = read_arguments(arguments)
        xx = xe = ee = 0.0
        peak = largest_error = most_steps = reductions.zero_maxima()
        clipped = flushed = 0
        for row in range(rows):
            source_row_block = elements.first_block(source_traits, source, row)
            row_block = elements.first_block(traits, target, row)
            row_xx = row_xe = row_ee = reductions.zero_sums()
            row_clipped = row_flushed = reductions.zero_counts()
            for column in range(0, columns, LANES):
                # Read the source, and scale it as the target's block is scaled.
                remaining = columns - column
                x = elements.read(source_traits, source, row, column, columns, source_row_block)
                block = elements.block_of(traits, target, row_block, column)
                address = elements.address_of(traits, target, row, column)
                step = elements.step_of(traits, target, block)
                zero_point = elements.zero_point_of(traits, target, block)
                unbiased = elements.add_bias(traits, target, block, x, -1.0, remaining)
                divisor = _away_from_zero(step) if scales_may_be_zero else step
                scaled = unbiased / divisor

                if writes:
                    code = elements.code_of(scaled, grid, zero_point)
                    elements.store(grid, address, elements.within_row(traits, code, remaining))
                    if not traits.quantized:
                        peak = reductions.raise_to(peak, elements.magnitude_bits(x))
                if not compares:
                    continue

                # Compare on the target's grid.
                stored_bits = simd.bits_of(elements.load(grid, address, zero_point))
                stored = simd.from_bits(elements.within_row(traits, stored_bits, remaining))
                wanted = elements.clamp(scaled, grid, zero_point) if traits.quantized else scaled
                decoded = elements.add_bias(traits, target, block, stored * step, 1.0, remaining)
                if grid.family == INTEGER:
                    most_steps = reductions.raise_to_magnitude(most_steps, wanted - stored)
                    beyond_range = simd.absolute(scaled - wanted)
                    row_clipped = reductions.count_greater(row_clipped, beyond_range, simd.floats(0.5))
                else:
                    # Steps are counted at the lesser magnitude. Rounding never crosses a power of two downward, so
                    # where this kernel has rounded, the wanted value's steps are the same, and known already.
                    place = elements.magnitude_bits(wanted)
                    if not writes:
                        place = simd.minimum(place, elements.magnitude_bits(stored))
                    steps = _in_steps(wanted - stored, place, mantissa_bits, min_exponent)
                    most_steps = reductions.raise_to_magnitude(most_steps, steps)
                    if traits.quantized:
                        magnitude = simd.absolute(scaled)
                        row_clipped = reductions.count_greater(row_clipped, magnitude, simd.floats(grid.clipping))

                # Compare the values themselves.
                row_flushed = reductions.count_zeroed(row_flushed, x, decoded)
                if has_gain:
                    x = x * gain
                    decoded = decoded * gain
                error = decoded - x
                largest_error = reductions.raise_to_magnitude(largest_error, error)
                row_xx = reductions.add_products(row_xx, x, x)
                row_xe = reductions.add_products(row_xe, x, error)
                row_ee = reductions.add_products(row_ee, error, error)
            xx += reductions.total(row_xx)
            xe += reductions.total(row_xe)
            ee += reductions.total(row_ee)
            clipped += int(reductions.total(row_clipped))
            flushed += int(reductions.total(row_flushed))

        memory.raise_word(tally + TALLY.peak, reductions.greatest(peak))
        if compares:
            memory.raise_word(tally + TALLY.largest, reductions.greatest(largest_error))
            memory.raise_word(tally + TALLY.steps, reductions.greatest(most_steps))
            for offset, addend in ((TALLY.xx, xx), (TALLY.xe, xe), (TALLY.ee, ee)):
                memory.store(tally + offset, memory.float64_at(tally + offset) + addend)
            memory.store(tally + TALLY.values, memory.int64_at(tally + TALLY.values) + rows * columns)
            memory.store(tally + TALLY.clipped, memory.int64_at(tally + TALLY.clipped) + clipped)
            memory.store(tally + TALLY.flushed, memory.int64_at(tally + TALLY.flushed) + flushed)

    return kernel
