"""Reading, rounding and writing sixteen values of a tile.

These functions are inlined into kernels, where a `Grid` and `TileTraits` are constants, so only one branch remains.
A value is "scaled" when it has been divided by its block's scale, and so can be compared with the format's grid.
"""

from typing import Any

from qconvert.backends.cpu import memory, simd
from qconvert.backends.cpu.arguments import Operand
from qconvert.backends.cpu.lanes import inlined
from qconvert.backends.cpu.operands import (
    BRAIN_FLOAT,
    EXPONENT_MASK,
    FULL_FLOAT,
    INTEGER,
    LANES,
    MAGNITUDE_MASK,
    MANTISSA_BITS,
    POWER_OF_TWO,
    SIGN_MASK,
    Grid,
    TileTraits,
)

Vector = Any
# This number's last place in FP32 is 1, so adding it rounds to an integer, which the low bits then hold.
INTEGER_ROUNDER = 1.5 * 2**MANTISSA_BITS
LARGEST_FLOAT_BITS = 0x7F7FFFFF
LEAST_E8M0_BITS = 0x400000  # 2^−127, which is subnormal in FP32
HALF_TO_FLOAT_SHIFT = 3  # with their signs aligned, FP16's exponent ends so many bits before FP32's


# Rounding.


@inlined
def round_to(scaled: Vector, grid: Grid) -> Vector:
    """Rounds to the nearest value of the grid, and a tie to the even one.

    Adding a number whose last place is one step of the grid, and taking it away again, leaves that to the FPU.
    """
    if grid.family == INTEGER:
        return (scaled + INTEGER_ROUNDER) - INTEGER_ROUNDER
    binade = simd.from_bits(simd.maximum(simd.bits_of(scaled) & EXPONENT_MASK, grid.least_normal))
    factor = 1.5 * (1 << grid.mantissa_shift)
    shifted = simd.multiply_add(binade, factor, scaled)
    return simd.multiply_add(binade, -factor, shifted)


@inlined
def _bfloat16_code(x: Vector) -> Vector:
    """Rounds to the nearest BF16 on the bits. With FP32's range, the number that `round_to` adds could overflow."""
    bits = simd.bits_of(x)
    is_odd = (bits >> 16) & 1
    # Just under half of the last kept place is added, so that a tie carries only from an odd code.
    return (bits + is_odd + 0x7FFF) >> 16


@inlined
def clamp(scaled: Vector, grid: Grid, zero_point: Vector) -> Vector:
    """Clamps into the range that the format's codes cover."""
    if grid.family == INTEGER:
        return simd.minimum(simd.maximum(scaled, 0.0 - zero_point), grid.top_code - zero_point)
    return simd.limit(scaled, grid.largest)


@inlined
def magnitude_bits(x: Vector) -> Vector:
    """Returns |x| as integers. Those keep their order, put NaN and infinity above any number, and compare faster."""
    return simd.bits_of(x) & MAGNITUDE_MASK


@inlined
def nearest_scale(scale: Vector, grid: Grid) -> Vector:
    """Returns the nearest positive, finite value of a scale format. For E8M0, it must be given powers of two."""
    scale = simd.minimum(simd.maximum(scale, grid.smallest), grid.largest)
    if grid.family in (FULL_FLOAT, POWER_OF_TWO):
        return scale
    if grid.family == BRAIN_FLOAT:
        return simd.from_bits(_bfloat16_code(scale) << 16)
    stored = round_to(scale, grid)
    if grid.width == 16:
        # FP16's subnormals are coarse, and rounding far down would clip the block.
        return simd.where(stored < scale * (1 - 2.0**-8), stored + grid.smallest, stored)
    return stored


@inlined
def candidate_scale(initial_scale: Vector, offset: int, scale_grid: Grid) -> Vector:
    """Returns the stored scale nearest to the one that lies `offset` FP32 bit patterns from the initial one."""
    moved_bits = simd.minimum(simd.bits_of(initial_scale) + offset, LARGEST_FLOAT_BITS)
    return nearest_scale(simd.from_bits(moved_bits), scale_grid)


@inlined
def bias_below(depth: Vector, grid: Grid) -> Vector:
    """Returns the storable bias that lies nearest to `depth` below zero. No bias lies above zero."""
    return simd.where(depth > 0.0, 0.0 - nearest_scale(depth, grid), simd.floats(0))


# From values to codes, and back.


@inlined
def code_of(scaled: Vector, grid: Grid, zero_point: Vector) -> Vector:
    """Returns the nearest code, in each lane's low bits. Only an integer format uses the zero point."""
    if grid.family == FULL_FLOAT:
        return simd.bits_of(scaled)
    if grid.family == BRAIN_FLOAT:
        return _bfloat16_code(scaled)
    if grid.family == POWER_OF_TWO:
        return simd.bits_of(scaled) >> MANTISSA_BITS
    if grid.family == INTEGER:
        return simd.bits_of(clamp(scaled, grid, zero_point) + INTEGER_ROUNDER) + simd.truncate(zero_point)
    magnitude = simd.absolute(simd.limit(scaled, grid.largest))
    exponent = simd.maximum(simd.bits_of(magnitude) & EXPONENT_MASK, grid.least_normal)
    # The addend's last place is one step of the grid, so the sum's low bits count steps from zero. Each binade below
    # this one holds as many codes again. Those that the format lacks are taken off in the addend's low bits, which
    # keeps it even.
    missing_codes = -(grid.least_normal >> grid.mantissa_shift) % (1 << grid.width)
    addend = simd.from_bits(exponent + ((grid.mantissa_shift << MANTISSA_BITS) + missing_codes))
    unsigned_code = simd.bits_of(magnitude + addend) + (exponent >> grid.mantissa_shift)
    sign = (simd.bits_of(scaled) & SIGN_MASK) >> grid.sign_shift
    return unsigned_code | sign


@inlined
def _float_value(code: Vector, grid: Grid) -> Vector:
    """Returns the values of 16-bit lanes of float codes, in FP32. Reserved codes become NaN, or stay infinite."""
    if grid.family == BRAIN_FLOAT:
        return simd.from_bits(simd.extend(code) << 16)
    if grid.family == POWER_OF_TWO:
        return simd.from_bits(simd.maximum(simd.extend(code) << MANTISSA_BITS, LEAST_E8M0_BITS))

    if simd.HAS_HALVES and grid.half_gain:
        # The code becomes an FP16 number, which the processor widens. Its sign goes to the top, and copies of the
        # sign fill the exponent bits that it does not have, until they are cleared.
        spare_bits = grid.sign_shift - grid.mantissa_shift - HALF_TO_FLOAT_SHIFT
        half = simd.signed_shift(code << (grid.sign_shift - 16), spare_bits)
        if grid.width == 4:
            half = half & ~0x7000  # E2M1 has three spare bits
        elif spare_bits:
            # E4M3 has one, 0x4000. Adding its last place carries into that only from its NaN, which leaves it set.
            half = half ^ ((half + 0x80) & 0x4000)
        return simd.from_halves(half) * grid.half_gain

    wide_code = simd.extend(code)
    unsigned_code = wide_code & (grid.sign_bit - 1)
    as_normal = simd.from_bits((unsigned_code << grid.mantissa_shift) + grid.rebias)
    # Read as if it were normal, a subnormal lies halfway between its value and the least normal.
    as_subnormal = as_normal + as_normal - simd.from_bits(simd.ints(grid.least_normal))
    magnitude = simd.minimum(as_normal, as_subnormal)
    negative_if_reserved = (wide_code ^ grid.nan_code) - 1 if grid.nan_code > 0 else grid.top_code - unsigned_code
    signed_bits = simd.bits_of(magnitude) | ((wide_code ^ unsigned_code) << grid.sign_shift)
    # The shift gives all ones for a reserved code, and all ones is a NaN.
    return simd.from_bits(signed_bits | simd.signed_shift(negative_if_reserved, 31))


@inlined
def load(grid: Grid, address: int, zero_point: Vector) -> Vector:
    """Loads sixteen codes, and returns their values on the grid. Only an integer format uses the zero point."""
    if grid.family == FULL_FLOAT:
        return memory.load_floats(address)
    if grid.width == 4:
        if grid.family == INTEGER:
            return simd.to_floats(memory.load_nibbles(address) & 0xF) - zero_point
        if simd.HAS_AVX512:
            value_of_every_code = _float_value(simd.narrow(simd.lane_numbers()), grid)
            return simd.look_up(value_of_every_code, memory.load_nibbles(address))
        return _float_value(simd.narrow(memory.load_nibbles(address) & 0xF), grid)
    code = memory.load_bytes(address) if grid.width == 8 else memory.load_shorts(address)
    if grid.family == INTEGER:
        return simd.to_floats(simd.extend(code)) - zero_point
    return _float_value(code, grid)


@inlined
def store(grid: Grid, address: int, code: Vector) -> None:
    """Stores sixteen codes, in as many bits as the format takes in a tile."""
    if grid.width == 8:
        memory.store_bytes(address, code)
    elif grid.width == 4:
        memory.store_nibbles(address, code)
    elif grid.width == 16:
        memory.store_shorts(address, code)
    else:
        memory.store(address, code)


# Finding one's way in a tile.


@inlined
def code_offset(grid: Grid, index: int) -> int:
    """Returns how many bytes the first `index` codes take. The index is a multiple of 8."""
    return (index >> 3) * grid.width


@inlined
def address_of(traits: TileTraits, tile: Operand, row: int, column: int) -> int:
    return tile.data + row * tile.row_bytes + code_offset(traits.grid, column)  # type: ignore[no-any-return]


@inlined
def first_block(traits: TileTraits, tile: Operand, row: int) -> int:
    """Returns the number of the block in which a row begins."""
    if traits.quantized:
        return row // tile.block_rows * tile.blocks_across
    return 0


@inlined
def block_of(traits: TileTraits, tile: Operand, row_block: int, column: int) -> int:
    """Returns the number of a column's block, in the row that begins in `row_block`."""
    if traits.grouped:
        return row_block + (column >> tile.column_shift)
    return row_block


@inlined
def step_of(traits: TileTraits, tile: Operand, block: int) -> Vector:
    """Returns a block's scale, with the global scale folded in. It is 1 in a tile that is not quantized."""
    if traits.quantized:
        return simd.floats(memory.float32_at(tile.steps + 4 * block))
    return simd.floats(1)


@inlined
def zero_point_of(traits: TileTraits, tile: Operand, block: int) -> Vector:
    if traits.biased:
        return simd.floats(0)
    if traits.zero_point:
        return simd.floats(memory.byte_at(tile.zeros + block))
    return simd.floats(traits.grid.sign_bit)


@inlined
def within_row(traits: TileTraits, bits: Vector, remaining: int) -> Vector:
    """Clears the lanes that lie past the row's end, which is `remaining` values away."""
    if traits.ragged:
        return bits & (simd.lane_numbers() < min(remaining, LANES))
    return bits


@inlined
def add_bias(traits: TileTraits, tile: Operand, block: int, x: Vector, sign: float, remaining: int) -> Vector:
    """Adds the block's bias times `sign`, if the tile has biases. Lanes past the row's end are then zero."""
    if traits.biased:
        bias = simd.floats(memory.float32_at(tile.zeros + 4 * block))
        return simd.from_bits(within_row(traits, simd.bits_of(x + bias * sign), remaining))
    return x


@inlined
def read(traits: TileTraits, tile: Operand, row: int, column: int, columns: int, row_block: int) -> Vector:
    """Returns sixteen values of a tile, decoded to FP32, with zeros past the row's end."""
    block = block_of(traits, tile, row_block, column)
    on_grid = load(traits.grid, address_of(traits, tile, row, column), zero_point_of(traits, tile, block))
    on_grid = simd.from_bits(within_row(traits, simd.bits_of(on_grid), columns - column))
    x = on_grid * step_of(traits, tile, block)
    return add_bias(traits, tile, block, x, 1.0, columns - column)
