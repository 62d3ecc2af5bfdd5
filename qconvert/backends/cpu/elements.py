"""Reading, rounding and writing sixteen values. These are inlined into kernels, where a `Form` is a constant."""

from typing import Any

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
)

Lanes = Any
EXPONENT_BITS = 0x7F800000
WHOLE = 1.5 * 2**23  # its last place is 1, so adding it rounds to an integer, which the low bits then hold


@v.inlined
def round_to(t: Lanes, grid: Grid) -> Lanes:
    """To nearest even on a grid: adding a number whose last place is one step leaves the rounding to the FPU."""
    if grid.kind == INTEGER:
        return (t + WHOLE) - WHOLE
    binade, factor = v.from_bits(v.maximum(v.bits_of(t) & EXPONENT_BITS, grid.least_normal)), 1.5 * (1 << grid.shift)
    return v.multiply_add(binade, -factor, v.multiply_add(binade, factor, t))


@v.inlined
def _round_mantissa(x: Lanes, shift: int) -> Lanes:
    """The same on the bits, for formats with FP32's range, where the magic number could overflow."""
    bits = v.bits_of(x)
    return (bits + ((bits >> shift) & 1) + ((1 << (shift - 1)) - 1)) >> shift


@v.inlined
def clamp(t: Lanes, grid: Grid, zero: Lanes) -> Lanes:
    if grid.kind == INTEGER:
        return v.minimum(v.maximum(t, 0.0 - zero), grid.top_code - zero)
    return v.limit(t, grid.largest)


@v.inlined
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


@v.inlined
def operand(at: int) -> Operand:
    w = v.word
    return Operand(w(at), w(at + 8), w(at + 16), w(at + 24), w(at + 32), w(at + 40), w(at + 48))


@v.inlined
def block_of(form: Form, tile: Operand, first: int, column: int) -> int:
    return first + (column >> tile.column_shift) if form.grouped else first


@v.inlined
def first_block(form: Form, tile: Operand, row: int) -> int:
    return row // tile.block_rows * tile.blocks_across if form.quantized else 0


@v.inlined
def zero_of(form: Form, tile: Operand, block: int) -> Lanes:
    if form.biased:
        return v.floats(0)
    return v.floats(v.byte(tile.zeros + block)) if form.zero_point else v.floats(form.grid.sign_bit)


@v.inlined
def biased(form: Form, tile: Operand, block: int, x: Lanes, sign: float, left: int) -> Lanes:
    """With its block's bias added or taken away, as far as the row goes."""
    if form.biased:
        return v.from_bits(inside(form, v.bits_of(x + v.floats(v.item(tile.zeros + 4 * block)) * sign), left))
    return x


@v.inlined
def step_of(form: Form, tile: Operand, block: int) -> Lanes:
    return v.floats(v.item(tile.steps + 4 * block)) if form.quantized else v.floats(1)


@v.inlined
def address_of(form: Form, tile: Operand, row: int, column: int) -> int:
    return tile.data + row * tile.stride + (column >> 3) * form.grid.width


@v.inlined
def inside(form: Form, x: Lanes, left: int) -> Lanes:
    """Zeros past the row's end, which is `left` values away."""
    return x & (v.lane_numbers() < min(left, LANES)) if form.ragged else x


@v.inlined
def load(grid: Grid, at: int, zero: Lanes) -> Lanes:
    """Values on a format's own grid."""
    if grid.kind == FULL_FLOAT:
        return v.load_floats(at)
    if grid.width == 4:
        if grid.kind == INTEGER:
            return v.to_floats(v.load4(at) & 15) - zero
        if v.HAS_AVX512:
            return v.look_up(_widen(v.narrow(v.lane_numbers()), grid), v.load4(at))
        return _widen(v.narrow(v.load4(at) & 15), grid)
    code = v.load8(at) if grid.width == 8 else v.load16(at)
    return v.to_floats(v.extend(code)) - zero if grid.kind == INTEGER else _widen(code, grid)


@v.inlined
def read(form: Form, tile: Operand, row: int, column: int, columns: int, first: int) -> Lanes:
    block = block_of(form, tile, first, column)
    held = load(form.grid, address_of(form, tile, row, column), zero_of(form, tile, block))
    x = v.from_bits(inside(form, v.bits_of(held), columns - column)) * step_of(form, tile, block)
    return biased(form, tile, block, x, 1.0, columns - column)


@v.inlined
def magnitude(x: Lanes) -> Lanes:
    """As integers, magnitudes keep their order, NaN and infinity outrank any number, and maxima cost less."""
    return v.bits_of(x) & MAGNITUDE


@v.inlined
def nearest_scale(scale: Lanes, grid: Grid) -> Lanes:
    scale = v.minimum(v.maximum(scale, grid.smallest), grid.largest)
    if grid.kind in (FULL_FLOAT, EXPONENT):
        return scale
    if grid.kind == BRAIN_FLOAT:
        return v.from_bits(_round_mantissa(scale, 16) << 16)
    stored = round_to(scale, grid)
    # FP16's subnormals are coarse, and rounding far down would clip the block.
    return v.where(stored < scale * (1 - 2.0**-8), stored + grid.smallest, stored) if grid.width == 16 else stored


@v.inlined
def bias_below(depth: Lanes, grid: Grid) -> Lanes:
    return v.where(depth > 0.0, 0.0 - nearest_scale(depth, grid), v.floats(0))


@v.inlined
def code_of(t: Lanes, grid: Grid, zero: Lanes) -> Lanes:
    """The nearest code, in each lane's low bits."""
    if grid.kind == FULL_FLOAT:
        return v.bits_of(t)
    if grid.kind == BRAIN_FLOAT:
        return _round_mantissa(t, 16)
    if grid.kind == EXPONENT:
        return v.bits_of(t) >> 23
    if grid.kind == INTEGER:
        return v.bits_of(clamp(t, grid, zero) + WHOLE) + v.truncate(zero)
    size = v.absolute(v.limit(t, grid.largest))
    exponent = v.maximum(v.bits_of(size) & EXPONENT_BITS, grid.least_normal)
    # The sum's low bits count steps from zero, and each binade below this one holds as many codes again.
    # The binades that the format lacks are taken off in the addend's low bits, which keeps it even.
    lacking = -(grid.least_normal >> grid.shift) % (1 << grid.width)
    steps = v.bits_of(size + v.from_bits(exponent + ((grid.shift << 23) + lacking)))
    return (steps + (exponent >> grid.shift)) | ((v.bits_of(t) & SIGN) >> grid.sign_shift)


@v.inlined
def store(grid: Grid, at: int, code: Lanes) -> None:
    if grid.width == 8:
        v.store8(at, code)
    elif grid.width == 4:
        v.store4(at, code)
    elif grid.width == 16:
        v.store16(at, code)
    else:
        v.store(at, code)
