"""A shortcut in NVFP4's search: estimated costs, which nearly always show the scale that exact ones would choose."""

from qconvert.backends.base import Array
from qconvert.backends.cpu import elements, memory, reductions, simd
from qconvert.backends.cpu.arguments import SearchArguments
from qconvert.backends.cpu.elements import Vector
from qconvert.backends.cpu.lanes import inlined
from qconvert.backends.cpu.operands import LANES, SQUARE_BYTES, VECTOR_BYTES, Grid
from qconvert.schemes.scaling import COST_CAP

QUARTERS = 4  # in a step
# Estimates count in quarters of a step with AVX-512, and elsewhere in steps. An `inverse` is that of one such unit.
UNITS = QUARTERS if simd.HAS_AVX512 else 1
UNITS_IN_RANGE = 8 * UNITS


@inlined
def _nearest_quarters(first: int, grid: Grid) -> Vector:
    """Returns what a magnitude rounds to in E2M1, for sixteen counts of its whole quarters from `first` on.

    Every midpoint of that grid is a whole number of quarters, so the count decides.
    """
    middles = (simd.to_floats(simd.lane_numbers() + first) + 0.5) / QUARTERS
    return elements.round_to(simd.minimum(middles, grid.largest), grid) * QUARTERS


@inlined
def _add_term(cost: Vector, address: int, inverse: Vector, grid: Grid) -> Vector:
    """Adds the weighted squared error, in units, of the gathered magnitudes at an address.

    With AVX-512 that takes five instructions, and holds only for magnitudes under 8 steps.
    """
    magnitude = memory.load_floats(address)
    if simd.HAS_AVX512:
        whole_quarters = simd.floor_of_product(magnitude, inverse)
        nearest = simd.look_up_among_32(_nearest_quarters(0, grid), _nearest_quarters(LANES, grid), whole_quarters)
        error = simd.multiply_subtract(magnitude, inverse, nearest)
    else:
        scaled = magnitude * inverse
        # Magnitudes keep their order as integers, whose minimum leaves the multipliers free.
        clamped = simd.minimum(simd.bits_of(scaled), simd.bits_of(simd.floats(grid.largest)))
        error = scaled - elements.round_to(simd.from_bits(clamped), grid)
    return simd.multiply_add(error * error, memory.load_floats(address + SQUARE_BYTES), cost)


@inlined
def _estimated_cost(magnitudes: int, inverse: Vector, grid: Grid) -> Vector:
    """Returns the cost of sixteen blocks under one candidate. Two sums take turns, so that no addition waits."""
    even = odd = simd.floats(0)
    for term in range(0, LANES, 2):
        even = _add_term(even, magnitudes + term * VECTOR_BYTES, inverse, grid)
        odd = _add_term(odd, magnitudes + (term + 1) * VECTOR_BYTES, inverse, grid)
    return even + odd


@inlined
def clear_winner(
    given: SearchArguments, initial_scale: Vector, offsets: Array, grid: Grid, scale_grid: Grid
) -> tuple[Vector, bool]:
    """Returns each NVFP4 block's cheapest scale by estimates, and whether the exact costs must agree in every block.

    An estimate takes a third of the time of the exact cost, which is a sum of whole numbers. Truncation takes less than
    1 from each of its terms, and the initial scale is favoured by as much again. The estimate may also leave the scaled
    value unrounded, which moves an error by up to 2^-21 of a step, and so a cost by up to 2^-16 of itself, plus 4.
    A lead of more than all that is safe. It is found in nearly all groups of blocks.
    """
    # Each loop leaves a vector for each candidate in the scratch buffer, so none waits for a long chain of results.
    scales = given.scratch + 2 * SQUARE_BYTES
    inverses = scales + len(offsets) * VECTOR_BYTES
    costs = inverses + len(offsets) * VECTOR_BYTES

    global_scale = memory.float32_at(given.global_scale)
    largest_inverse = simd.floats(0)
    for number in range(len(offsets)):
        scale = elements.candidate_scale(initial_scale, offsets[number], scale_grid)
        step = scale / global_scale if given.global_divides else scale * global_scale
        inverse = 1.0 / step * UNITS
        largest_inverse = simd.maximum(largest_inverse, inverse)
        memory.store(scales + number * VECTOR_BYTES, scale)
        memory.store(inverses + number * VECTOR_BYTES, inverse)

    for offset in range(0, len(offsets) * VECTOR_BYTES, VECTOR_BYTES):
        memory.store(costs + offset, _estimated_cost(given.scratch, memory.load_floats(inverses + offset), grid))

    initial_inverse = (1.0 / UNITS) / initial_scale
    best_scale = initial_scale
    # A block's exact cost is at least its estimate or the cap, whichever is less.
    least = second_least = simd.floats(COST_CAP)
    for offset in range(0, len(offsets) * VECTOR_BYTES, VECTOR_BYTES):
        scale = memory.load_floats(scales + offset)
        ratio = scale * initial_inverse
        cost = simd.minimum(memory.load_floats(costs + offset) * (ratio * ratio), COST_CAP)
        best_scale = simd.where(cost < least, scale, best_scale)
        second_least = simd.minimum(second_least, simd.maximum(cost, least))
        least = simd.minimum(cost, least)

    largest = simd.floats(0)
    for term in range(LANES):
        largest = simd.maximum(largest, memory.load_floats(given.scratch + term * VECTOR_BYTES))
    is_in_range = largest * largest_inverse < UNITS_IN_RANGE
    doubt = second_least * 2.0**-14 + 4 * LANES
    is_clear = is_in_range & (doubt < second_least - least)
    return best_scale, reductions.greatest(is_clear + 1) == 0  # a comparison gives −1 where it holds
