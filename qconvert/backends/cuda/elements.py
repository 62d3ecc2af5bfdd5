"""Rounding and widening values inside a kernel. `format` and `element` are `Format` records, fixed when it compiles.

Triton's FP8 casts are missing on sm_80 and round twice on sm_89, and its interpreter rounds FP8 and BF16 wrongly, so
before sm_90 those formats are handled on the bits. FP32 subnormals must survive: no kernel may flush them.
A value is "scaled" when it has been divided by its block's scale, and so can be compared with the format's grid.
"""

import triton
import triton.language as tl

from qconvert.schemes import scaling as scaling_constants
from qconvert.schemes.formats import Format

# The fields of an FP32 number, with the masks as signed 32-bit integers.
MANTISSA_BITS = tl.constexpr(23)
EXPONENT_BIAS = tl.constexpr(127)
SIGN_MASK = tl.constexpr(-0x80000000)
MAGNITUDE_MASK = tl.constexpr(0x7FFFFFFF)
EXPONENT_MASK = tl.constexpr(0x7F800000)

NAN_BITS = tl.constexpr(0x7FFFFFFF)
LEAST_E8M0_BITS = tl.constexpr(0x400000)  # 2^−127, which is subnormal in FP32
ZERO_BLOCK_SCALE = tl.constexpr(scaling_constants.ZERO_BLOCK_SCALE)
# This number's last place in FP32 is 1, so adding it rounds to an integer, ties to even, which the low bits then hold.
INTEGER_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.constexpr_function
def _cast_type(format: Format) -> tl.dtype | None:
    """Returns Triton's type for a format, if this GPU's own casts to it can be trusted."""
    types = {"bfloat16": tl.bfloat16, "e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
    return types.get(format.name) if tl.target_info.cuda_capability_geq(9) else None


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(stored: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """Converts a float format's bit patterns to FP32. Reserved codes become NaN."""
    code = stored.to(tl.int32)
    if format.name == "float32":
        x = from_bits(code)
    elif format.name == "bfloat16":
        x = from_bits(code << 16)
    elif format.name == "float16":
        x = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif format.name == "e8m0":
        x = from_bits(tl.where(code == 255, NAN_BITS, tl.maximum(code << MANTISSA_BITS, LEAST_E8M0_BITS)))
    elif _cast_type(format) is not None:
        x = stored.to(_cast_type(format), bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # Lined up with FP32's fields, subnormals land on subnormals, and one multiplication mends the bias.
        unsigned_code = code & (format.midpoint - 1)
        magnitude_bits = unsigned_code << (MANTISSA_BITS - format.mantissa_bits)
        sign = (code & format.midpoint) << (32 - format.bits)
        bits = magnitude_bits | sign
        if format.reserved == "negative-zero":
            bits = tl.where(code == format.midpoint, NAN_BITS, bits)
        elif format.reserved != "none":
            bits = tl.where(unsigned_code > format.top_code, NAN_BITS, bits)
        REBIAS_BITS: tl.constexpr = (2 * EXPONENT_BIAS - format.bias) << MANTISSA_BITS  # of 2^(127 − bias)
        x = from_bits(bits) * from_bits(tl.full((), REBIAS_BITS, tl.int32))
    return x


@triton.jit
def narrow(x: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """Converts FP32 to a float format's bit patterns, to nearest even. Formats under 16 bits saturate."""
    bits = bits_of(x)
    if format.name == "float32":
        code = bits
    elif _cast_type(format) is not None:
        code = x.to(_cast_type(format)).to(tl.int16 if format.bits == 16 else tl.uint8, bitcast=True)
    elif format.name == "bfloat16":
        # Just under half of the last kept place is added, so that a tie carries only from an odd code.
        is_odd = (bits >> 16) & 1
        code = ((bits + is_odd + 0x7FFF) >> 16).to(tl.int16)
    elif format.name == "float16":
        code = x.to(tl.float16).to(tl.int16, bitcast=True)
    elif format.name == "e8m0":  # only ever given powers of two
        code = (bits >> MANTISSA_BITS).to(tl.uint8)
    elif format.name == "e2m1":
        unsigned_code = e2m1_code(tl.abs(x))
        sign = (bits >> 28) & 8
        code = (unsigned_code | sign).to(tl.uint8)
    else:
        magnitude = tl.minimum(tl.abs(x), format.largest)
        rounder = _rounder_bits(magnitude, format)
        # The sum's low byte counts steps from zero. Each binade below this one holds 2^mantissa_bits more codes, which
        # the rounder's exponent counts, from the one that it has for the format's subnormals.
        SHIFT: tl.constexpr = MANTISSA_BITS - format.mantissa_bits
        LOWEST: tl.constexpr = (EXPONENT_BIAS + format.min_exponent + SHIFT) << format.mantissa_bits
        unsigned_code = bits_of(magnitude + from_bits(rounder)) + (rounder >> SHIFT) - LOWEST
        sign = (bits >> (32 - format.bits)) & format.midpoint
        code = (unsigned_code | sign).to(tl.uint8)
    return code


@triton.jit
def e2m1_code(magnitude: tl.tensor) -> tl.tensor:
    """Returns the nearest E2M1 code in the low byte.

    The codes lie on three lines: 2x up to 2, x + 2 up to 4, and x / 2 + 4. Each is flatter than the last, so the
    lowest of the three is the right one.
    """
    on_first_line = bits_of(tl.fma(magnitude, 2.0, INTEGER_ROUNDER))
    on_second_line = bits_of(magnitude + (INTEGER_ROUNDER + 2))
    lower = tl.minimum(on_first_line, on_second_line)
    on_third_line = bits_of(tl.fma(tl.minimum(magnitude, 6.0), 0.5, INTEGER_ROUNDER + 4))
    return tl.minimum(lower, on_third_line)


@triton.jit
def _rounder_bits(magnitude: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Returns the bits of the power of two whose last place is the grid's step there. Adding it rounds `magnitude`."""
    exponent = tl.maximum(bits_of(magnitude) & EXPONENT_MASK, (EXPONENT_BIAS + element.min_exponent) << MANTISSA_BITS)
    return exponent + ((MANTISSA_BITS - element.mantissa_bits) << MANTISSA_BITS)


@triton.jit
def clamp(scaled: tl.tensor, zero_point: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Clamps into the range that the format's codes cover."""
    if element.is_integer:
        clamped = tl.minimum(tl.maximum(scaled, 0.0 - zero_point), element.top_code - zero_point)
    else:
        clamped = tl.minimum(tl.maximum(scaled, 0.0 - element.largest), element.largest)
    return clamped


@triton.jit
def to_codes(scaled: tl.tensor, zero_point: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Returns the nearest codes, as bytes."""
    if element.is_integer:
        # The low byte of the sum is the rounded value in two's complement.
        rounded = bits_of(clamp(scaled, zero_point, element) + INTEGER_ROUNDER)
        code = (rounded + zero_point.to(tl.int32)).to(tl.uint8)
    else:
        code = narrow(scaled, element)
    return code


@triton.jit
def rounding_error(scaled: tl.tensor, zero_point: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Returns the distance to the nearest value on the grid. For a float format, its sign means nothing."""
    if element.is_integer:
        nearest = (clamp(scaled, zero_point, element) + INTEGER_ROUNDER) - INTEGER_ROUNDER
        error = scaled - nearest
    else:
        magnitude = tl.minimum(tl.abs(scaled), element.largest)
        rounder = from_bits(_rounder_bits(magnitude, element))
        error = tl.abs(scaled) - ((magnitude + rounder) - rounder)
    return error


@triton.jit
def nearest_scale(scale: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """Returns the nearest positive, finite value of a scale format, as `reference.narrow` does."""
    scale = tl.minimum(tl.maximum(scale, format.smallest), format.largest)
    stored = widen(narrow(scale, format), format)
    if format.name == "float16":  # its subnormals are coarse, and rounding far down would clip the block
        stored = tl.where(stored < scale * (1 - 2.0**-8), stored + format.smallest, stored)
    return stored


@triton.jit
def quotient(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divides many values by one divisor as `tl.div_rn` does, at a third of its cost. The divisor is within 2^±64.

    A product with the reciprocal, corrected once by its exact remainder, is the rounded quotient (Markstein). Only a
    quotient far under any grid loses that remainder.
    """
    inverse = tl.div_rn(tl.full((), 1, tl.float32), divisor)
    estimate = x * inverse
    # This way round, the corrections keep the sign of a zero.
    excess = tl.fma(estimate, divisor, x * -1.0)
    return tl.fma(excess, inverse * -1.0, estimate)


@triton.jit
def divide(x: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Returns `quotient` for any positive, normal step. Both sides are first brought to the middle of the range."""
    centring = tl.where(step < 2.0**-32, 2.0**64, tl.where(step > 2.0**32, 2.0**-64, 1.0))
    return quotient(x * centring, step * centring)


@triton.jit
def combine(scale: tl.tensor, factor: tl.tensor, divides: tl.constexpr, moderate: tl.constexpr = False) -> tl.tensor:
    """Multiplies or divides scales by one number. `moderate` promises that `quotient` can take that number."""
    if not divides:
        scale = scale * factor
    elif moderate:
        scale = quotient(scale, factor)
    else:  # Triton's `/` is an approximation, good to two units in the last place
        scale = tl.div_rn(scale, factor)
    return scale


@triton.jit
def scale_by_rule(
    extent: tl.tensor, global_scale: tl.tensor, tile_type: tl.constexpr, scaling: tl.constexpr
) -> tl.tensor:
    """Returns the stored scale of blocks of this extent, as `reference.scale_by_rule` does."""
    SCALE_FORMAT: tl.constexpr = tile_type.scale_format
    scale = combine(extent * scaling.boost, tl.full((), scaling.divisor, tl.float32), True, tile_type.moderate)
    if tile_type.global_scale:
        scale = combine(scale, global_scale, not tile_type.global_divides, tile_type.moderate)
    scale = tl.where(extent == 0, ZERO_BLOCK_SCALE, scale)
    scale = tl.minimum(tl.maximum(scale, scaling.floor), SCALE_FORMAT.largest)
    if scaling.power_carry:
        scale = from_bits((bits_of(scale) + scaling.power_carry) & EXPONENT_MASK)
    return nearest_scale(scale, SCALE_FORMAT)
