"""The CPU's kernels for the scale search. `arguments.py` says how a kernel is called."""

import numpy as np

from qconvert.backends.cpu import elements, memory, simd
from qconvert.backends.cpu.arguments import Kernel, SearchArguments, WeightedSquaresArguments, field_offsets
from qconvert.backends.cpu.lanes import inlined
from qconvert.backends.cpu.operands import LANES, SQUARE_BYTES, VECTOR_BYTES, TileType, grid_of
from qconvert.backends.cpu.search_estimates import clear_winner
from qconvert.schemes.formats import E2M1, E4M3, Format
from qconvert.schemes.scaling import COST_CAP

FIRST_BLOCK_OFFSET = field_offsets(SearchArguments)["first_block"]

_read_search_arguments = memory.record_reader(SearchArguments)


def weighted_squares(tile_type: TileType) -> Kernel:
    """Sums each row's squares, each times its column's weight, into sixteen partial sums.

    Every product is rounded before it is added, so the sums are the same on any processor.
    """
    read_arguments = memory.record_reader(WeightedSquaresArguments)
    traits = tile_type.traits

    def kernel(arguments: int, tally: int) -> None:
        tile, rows, columns, weights, out = read_arguments(arguments)
        for row in range(rows):
            row_block = elements.first_block(traits, tile, row)
            sums = simd.floats(0)
            for column in range(0, columns, LANES):
                x = elements.read(traits, tile, row, column, columns, row_block)
                sums = sums + x * x * memory.load_floats(weights + 4 * column)
            memory.store(out + row * VECTOR_BYTES, sums)

    return kernel


def gather_blocks(tile_type: TileType, as_magnitudes: bool) -> Kernel:
    """Copies sixteen blocks to the scratch buffer so that each lies in one lane, and no sum has to cross lanes."""
    traits = tile_type.traits
    is_plain = tile_type == TileType(tile_type.format)

    def kernel(arguments: int, tally: int) -> None:
        given = _read_search_arguments(arguments)
        has_blocks_of_one_vector = given.block_rows == 1 and given.block_columns == LANES
        if is_plain and has_blocks_of_one_vector and given.first_block + LANES <= given.blocks:
            # The blocks lie end to end.
            for lane in range(LANES):
                x = elements.read(traits, given.tile, 0, (given.first_block + lane) * LANES, given.columns, 0)
                memory.store(given.scratch + lane * VECTOR_BYTES, simd.absolute(x) if as_magnitudes else x)
            memory.transpose(given.scratch)
            return

        blocks_across = -(-given.columns // given.block_columns)
        top = given.first_block // blocks_across * given.block_rows
        left = given.first_block % blocks_across * given.block_columns
        for lane in range(LANES):
            address = given.scratch + lane * VECTOR_BYTES
            for row in range(top, top + given.block_rows):
                row_block = elements.first_block(traits, given.tile, row) if row < given.rows else 0
                for column in range(left, left + given.block_columns, LANES):
                    x = simd.floats(0)
                    if row < given.rows and column < given.columns:
                        x = elements.read(traits, given.tile, row, column, given.columns, row_block)
                    memory.store(address, simd.absolute(x) if as_magnitudes else x)
                    address += SQUARE_BYTES
            left += given.block_columns
            if left >= given.columns:
                top += given.block_rows
                left = 0
        for address in range(given.scratch, given.scratch + given.group_bytes, SQUARE_BYTES):
            memory.transpose(address)

    return kernel


@inlined
def _gather_weights(arguments: int, first_block: int, weights: int) -> None:
    """Lays out the weights of sixteen blocks' columns as `gather_blocks` lays out their values."""
    given = _read_search_arguments(arguments)
    blocks_across = -(-given.columns // given.block_columns)
    for lane in range(LANES):
        address = weights + lane * VECTOR_BYTES
        left = (first_block + lane) % blocks_across * given.block_columns
        for _ in range(given.block_rows):
            for column in range(left, left + given.block_columns, LANES):
                weight = simd.floats(given.cost_gain)
                if given.importance and column < given.columns:
                    weight = memory.load_floats(given.importance + 4 * column) * given.cost_gain
                is_inside = simd.lane_numbers() < min(given.columns - column, LANES)
                memory.store(address, simd.bits_of(weight) & is_inside)
                address += SQUARE_BYTES
    for address in range(weights, weights + given.group_bytes, SQUARE_BYTES):
        memory.transpose(address)


def search_scales(element: Format, scale_format: Format, offsets: tuple[int, ...], shifts: tuple[float, ...]) -> Kernel:
    """Tries every candidate scale on sixteen blocks at a time, and stores the cheapest for each.

    `offsets` and `shifts` are those of `Candidates`, and `reference.search_scales` explains the cost.
    Groups of blocks that lie over the same columns are taken one after another, so that they share their weights.
    """
    grid = grid_of(element)
    scale_grid = grid_of(scale_format)
    scale_offsets = np.array(offsets, np.int32)
    bias_shifts = np.array(shifts or offsets, np.float32)  # only an affine scheme reads them
    is_affine = bool(shifts)
    has_magnitudes = not element.is_integer  # a float's error does not depend on its sign
    penalises_clipping = element.is_integer and not is_affine
    estimates_first = (element, scale_format) == (E2M1, E4M3)  # NVFP4, for which the search is the default

    def kernel(arguments: int, tally: int) -> None:
        memory.align_stack()
        given = _read_search_arguments(arguments)
        terms_per_block = given.block_rows * given.block_columns
        global_scale = memory.float32_at(given.global_scale)
        weights = given.scratch + given.group_bytes
        for start in range(0, min(given.period, given.blocks), LANES):
            _gather_weights(arguments, start, weights)
            groups_over_these_columns = -((start - given.blocks) // given.period)
            for group in range(groups_over_these_columns):
                first_block = start + group * given.period
                memory.store(arguments + FIRST_BLOCK_OFFSET, first_block)
                memory.call_kernel(given.gather_kernel, arguments, tally)

                # What the max rule chose for these blocks.
                offset = elements.code_offset(scale_grid, first_block)
                initial_bias = zero_point = simd.floats(0)
                initial_scale = elements.load(scale_grid, given.scales + offset, zero_point)
                if is_affine:
                    initial_bias = elements.load(scale_grid, given.zeros + offset, zero_point)
                elif given.zeros:
                    zero_point = simd.to_floats(simd.extend(memory.load_bytes(given.zeros + first_block)))
                else:
                    zero_point = simd.floats(grid.sign_bit)

                if estimates_first and terms_per_block == LANES:
                    winner, is_certain = clear_winner(given, initial_scale, scale_offsets, grid, scale_grid)
                    if is_certain:
                        winner_code = elements.code_of(winner, scale_grid, simd.floats(0))
                        elements.store(scale_grid, given.scales_out + offset, winner_code)
                        continue

                best_scale = initial_scale
                best_bias = bias = initial_bias
                least_cost = simd.doubles(0)
                for number in range(len(scale_offsets)):
                    scale = elements.candidate_scale(initial_scale, scale_offsets[number], scale_grid)
                    if is_affine:
                        depth = (scale - initial_scale) * bias_shifts[number] - initial_bias
                        bias = elements.bias_below(depth, scale_grid)
                    step = scale / global_scale if given.global_divides else scale * global_scale
                    inverse_step = 1.0 / step
                    ratio = scale / initial_scale
                    clipping_penalty = simd.floats(1 if number else 0)

                    cost = simd.doubles(0)
                    for square in range(given.scratch, weights, SQUARE_BYTES):
                        terms = simd.ints(0)
                        for term in range(LANES):
                            x = memory.load_floats(square + term * VECTOR_BYTES)
                            scaled = (x - bias if is_affine else x) * inverse_step
                            if has_magnitudes:
                                clamped = simd.minimum(scaled, grid.largest)
                            else:
                                clamped = elements.clamp(scaled, grid, zero_point)
                            error = scaled - elements.round_to(clamped, grid)
                            if penalises_clipping:
                                error = simd.multiply_add(scaled - clamped, clipping_penalty, error)
                            error = error * ratio
                            weight_address = square + given.group_bytes + term * VECTOR_BYTES
                            weighted = error * error * memory.load_floats(weight_address)
                            terms = terms + simd.truncate(simd.minimum(weighted, COST_CAP))
                        cost = cost + simd.to_doubles(terms)  # whole numbers, so still exact

                    if number == 0:
                        least_cost = cost - terms_per_block  # truncation hides less than 1 a term
                    else:
                        best_scale = simd.where(cost < least_cost, scale, best_scale)
                        best_bias = simd.where(cost < least_cost, bias, best_bias)
                        least_cost = simd.minimum(cost, least_cost)

                scale_code = elements.code_of(best_scale, scale_grid, simd.floats(0))
                elements.store(scale_grid, given.scales_out + offset, scale_code)
                if is_affine:
                    bias_code = elements.code_of(best_bias, scale_grid, simd.floats(0))
                    elements.store(scale_grid, given.biases_out + offset, bias_code)

    return kernel
