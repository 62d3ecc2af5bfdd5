"""Kernels that measure blocks, and that choose, widen and scan their scales.

Each function here returns a kernel for the formats that it is given. `arguments.py` says how a kernel is called.
"""

import numpy as np

from qconvert.backends.cpu import elements, memory, reductions, simd
from qconvert.backends.cpu.arguments import (
    TALLY,
    BlockMaximaArguments,
    ChooseScalesArguments,
    Kernel,
    ScanScalesArguments,
    WidenScalesArguments,
)
from qconvert.backends.cpu.elements import INTEGER_ROUNDER
from qconvert.backends.cpu.operands import ALL_BITS, EXPONENT_MASK, LANES, MAGNITUDE_MASK, TileType, grid_of
from qconvert.schemes.formats import BF16, F32, Format
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE

LEAST_NORMAL = F32.smallest


def block_maxima(tile_type: TileType, mask: int, flip: int) -> Kernel:
    """Finds each block's greatest (bits & mask) ^ flip, as a signed integer that is at least 0.

    The bits are those of the values in FP32. Masking the sign off gives the largest magnitude, keeping all bits the
    greatest value, and flipping the sign the depth below zero.
    """
    read_arguments = memory.record_reader(BlockMaximaArguments)
    traits = tile_type.traits
    is_plain_bfloat16 = tile_type == TileType(BF16)  # its codes are the top halves of those bits, and need no widening

    def kernel(arguments: int, tally: int) -> None:
        tile, rows, columns, block_rows, block_columns, out = read_arguments(arguments)
        blocks_across = -(-columns // block_columns)
        for row in range(rows):
            row_block = elements.first_block(traits, tile, row)
            row_out = out + row // block_rows * blocks_across * 4
            starts_blocks = row % block_rows == 0
            for index in range(blocks_across):
                column = index * block_columns
                end = min(column + block_columns, columns)
                maxima = simd.ints(0)
                top_halves = simd.shorts(0)
                while column < end:
                    if is_plain_bfloat16:
                        code = memory.load_shorts(elements.address_of(traits, tile, row, column))
                        top_halves = simd.maximum(top_halves, (code & (mask >> 16)) ^ (flip >> 16))
                    else:
                        x = elements.read(traits, tile, row, column, columns, row_block)
                        maxima = simd.maximum(maxima, (simd.bits_of(x) & mask) ^ flip)
                    column += LANES
                greatest = reductions.greatest(top_halves) << 16 if is_plain_bfloat16 else reductions.greatest(maxima)
                address = row_out + 4 * index
                if out:
                    so_far = greatest if starts_blocks else max(greatest, memory.int32_at(address))
                    memory.store(address, np.int32(so_far))
                else:
                    memory.raise_word(tally + TALLY.peak, greatest)

    return kernel


def choose_scales(scale_format: Format, zero_point: bool, affine: bool) -> Kernel:
    """Turns each block's extremes into its stored scale, and its zero point or bias if the scheme has one."""
    read_arguments = memory.record_reader(ChooseScalesArguments)
    grid = grid_of(scale_format)

    def kernel(arguments: int, tally: int) -> None:
        given = read_arguments(arguments)
        global_scale = memory.float32_at(given.global_scale)
        top_code = given.top_code
        for block in range(0, given.blocks, LANES):
            if given.shared_amax:
                extent = simd.floats(memory.float32_at(given.shared_amax))
            else:
                extent = memory.load_floats(given.highs + 4 * block)
            if zero_point or affine:
                extent = extent + memory.load_floats(given.depths + 4 * block)
            if affine:
                # Zero lies on the grid, and so does the end of the range that is further from it.
                high = memory.load_floats(given.highs + 4 * block)
                depth = memory.load_floats(given.depths + 4 * block)
                share_below_zero = depth / simd.maximum(extent, LEAST_NORMAL)
                code_of_zero = (share_below_zero * top_code + INTEGER_ROUNDER) - INTEGER_ROUNDER
                step_above = high / simd.maximum(top_code - code_of_zero, 1.0)
                step_below = depth / simd.maximum(code_of_zero, 1.0)
                extent = simd.where(depth < high, step_above, step_below) * top_code

            ideal = extent * given.boost / given.divisor
            ideal = ideal * global_scale if given.global_divides else ideal / global_scale
            ideal = simd.where(extent == 0.0, simd.floats(ZERO_BLOCK_SCALE), ideal)
            ideal = simd.minimum(simd.maximum(ideal, given.floor), grid.largest)
            if given.power_carry:
                ideal = simd.from_bits((simd.bits_of(ideal) + given.power_carry) & EXPONENT_MASK)
            scale = elements.nearest_scale(ideal, grid)

            offset = elements.code_offset(grid, block)
            elements.store(grid, given.scales_out + offset, elements.code_of(scale, grid, simd.floats(0)))
            if zero_point:
                steps_below_zero = simd.minimum(memory.load_floats(given.depths + 4 * block) / scale, top_code)
                memory.store_bytes(given.zeros_out + block, simd.bits_of(steps_below_zero + INTEGER_ROUNDER))
            if affine:
                bias = elements.bias_below(code_of_zero * scale, grid)
                elements.store(grid, given.zeros_out + offset, elements.code_of(bias, grid, simd.floats(0)))

    return kernel


def widen_scales(scale_format: Format) -> Kernel:
    """Converts stored scales to FP32, and folds the global scale into them."""
    read_arguments = memory.record_reader(WidenScalesArguments)
    grid = grid_of(scale_format)

    def kernel(arguments: int, tally: int) -> None:
        given = read_arguments(arguments)
        global_scale = memory.float32_at(given.global_scale)
        for block in range(0, given.blocks, LANES):
            scale = elements.load(grid, given.scales + elements.code_offset(grid, block), simd.floats(0))
            step = scale / global_scale if given.global_divides else scale * global_scale
            memory.store(given.out + 4 * block, step)

    return kernel


def scan_scales(scale_format: Format, may_be_negative: bool) -> Kernel:
    """Flags the tally if a scale is zero, infinite or NaN, or is negative where it may not be."""
    read_arguments = memory.record_reader(ScanScalesArguments)
    grid = grid_of(scale_format)
    mask = MAGNITUDE_MASK if may_be_negative else ALL_BITS
    largest_finite_bits = EXPONENT_MASK - 1

    def kernel(arguments: int, tally: int) -> None:
        scales, blocks = read_arguments(arguments)
        any_bad = simd.ints(0)
        for block in range(0, blocks, LANES):
            scale = elements.load(grid, scales + elements.code_offset(grid, block), simd.floats(0))
            bits = simd.bits_of(scale) & mask
            is_bad = (bits < 1) | (bits > largest_finite_bits)
            is_inside = simd.lane_numbers() < min(blocks - block, LANES)
            any_bad = any_bad | (is_bad & is_inside)
        memory.raise_word(tally + TALLY.flagged, reductions.greatest(any_bad & 1))

    return kernel
