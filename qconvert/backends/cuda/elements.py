"""Number formats inside a kernel. `format` and `element` are `Format` records, fixed when it compiles.

Triton's FP8 casts are missing on sm_80 and round twice on sm_89, and its interpreter rounds FP8 and BF16 wrongly, so
before sm_90 those formats are handled on the bits. FP32 subnormals must survive: no kernel may flush them.
"""

import triton
import triton.language as tl

from qconvert.schemes import scaling
from qconvert.schemes.formats import Format

MAGNITUDE = tl.constexpr(0x7FFFFFFF)
SIGN = tl.constexpr(-0x80000000)
EXPONENT = tl.constexpr(0x7F800000)
ZERO_BLOCK_SCALE = tl.constexpr(scaling.ZERO_BLOCK_SCALE)
WHOLE = tl.constexpr(1.5 * 2**23)  # its last place is 1, so adding it rounds to an integer, ties to even


@triton.constexpr_function
def _cast_type(format: Format) -> tl.dtype | None:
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
    """A float format's bit patterns to FP32. Reserved codes become NaN."""
    code = stored.to(tl.int32)
    if format.name == "float32":
        x = from_bits(code)
    elif format.name == "bfloat16":
        x = from_bits(code << 16)
    elif format.name == "float16":
        x = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif format.name == "e8m0":
        x = from_bits(tl.where(code == 255, MAGNITUDE, tl.maximum(code << 23, 0x400000)))
    elif _cast_type(format) is not None:
        x = stored.to(_cast_type(format), bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # Lined up with FP32's fields, subnormals land on subnormals, and one multiplication mends the bias.
        magnitude = code & (format.midpoint - 1)
        bits = (magnitude << (23 - format.mantissa_bits)) | ((code & format.midpoint) << (32 - format.bits))
        if format.reserved == "negative-zero":
            bits = tl.where(code == format.midpoint, MAGNITUDE, bits)
        elif format.reserved != "none":
            bits = tl.where(magnitude > format.top_code, MAGNITUDE, bits)
        x = from_bits(bits) * from_bits(tl.full((), (254 - format.bias) << 23, tl.int32))
    return x


@triton.jit
def narrow(x: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """FP32 to a float format's bit patterns, to nearest even. Formats under 16 bits saturate."""
    bits = bits_of(x)
    if format.name == "float32":
        code = bits
    elif _cast_type(format) is not None:
        code = x.to(_cast_type(format)).to(tl.int16 if format.bits == 16 else tl.uint8, bitcast=True)
    elif format.name == "bfloat16":
        code = ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).to(tl.int16)
    elif format.name == "float16":
        code = x.to(tl.float16).to(tl.int16, bitcast=True)
    elif format.name == "e8m0":  # only ever given powers of two
        code = (bits >> 23).to(tl.uint8)
    elif format.name == "e2m1":
        code = (e2m1_code(tl.abs(x)) | ((bits >> 28) & 8)).to(tl.uint8)
    else:
        size = tl.minimum(tl.abs(x), format.largest)
        magic = _magic(size, format)
        # The sum's low byte counts steps from zero; each binade below this one holds 2^mantissa_bits more codes.
        LOWEST: tl.constexpr = (150 + format.min_exponent - format.mantissa_bits) << format.mantissa_bits
        steps = bits_of(size + from_bits(magic)) + (magic >> (23 - format.mantissa_bits)) - LOWEST
        code = (steps | ((bits >> (32 - format.bits)) & format.midpoint)).to(tl.uint8)
    return code


@triton.jit
def e2m1_code(size: tl.tensor) -> tl.tensor:
    """In the low byte. The codes lie on three lines, each flatter than the last, so the lowest is right."""
    lines = tl.minimum(bits_of(tl.fma(size, 2.0, WHOLE)), bits_of(size + (WHOLE + 2)))
    return tl.minimum(lines, bits_of(tl.fma(tl.minimum(size, 6.0), 0.5, WHOLE + 4)))


@triton.jit
def _magic(size: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """The bits of the power of two whose last place is the grid's step near `size`. Adding it rounds `size`."""
    exponent = tl.maximum(bits_of(size) & EXPONENT, (127 + element.min_exponent) << 23)
    return exponent + ((23 - element.mantissa_bits) << 23)


@triton.jit
def clamp(t: tl.tensor, zero: tl.tensor, element: tl.constexpr) -> tl.tensor:
    if element.is_integer:
        t = tl.minimum(tl.maximum(t, 0.0 - zero), element.top_code - zero)
    else:
        t = tl.minimum(tl.maximum(t, 0.0 - element.largest), element.largest)
    return t


@triton.jit
def to_codes(t: tl.tensor, zero: tl.tensor, element: tl.constexpr) -> tl.tensor:
    if element.is_integer:
        # The low byte of the sum is the rounded value in two's complement.
        code = (bits_of(clamp(t, zero, element) + WHOLE) + zero.to(tl.int32)).to(tl.uint8)
    else:
        code = narrow(t, element)
    return code


@triton.jit
def rounding_error(t: tl.tensor, zero: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """From `t` to the nearest value on the grid, with either sign."""
    if element.is_integer:
        error = t - ((clamp(t, zero, element) + WHOLE) - WHOLE)
    else:
        size = tl.minimum(tl.abs(t), element.largest)
        magic = from_bits(_magic(size, element))
        error = tl.abs(t) - ((size + magic) - magic)
    return error


@triton.jit
def nearest_scale(scale: tl.tensor, format: tl.constexpr) -> tl.tensor:
    """`reference.narrow`: the nearest positive, finite value of a scale format."""
    scale = tl.minimum(tl.maximum(scale, format.smallest), format.largest)
    stored = widen(narrow(scale, format), format)
    if format.name == "float16":
        stored = tl.where(stored < scale * (1 - 2.0**-8), stored + format.smallest, stored)
    return stored


@triton.jit
def quotient(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`tl.div_rn` for many values over one divisor, at a third of its cost. The divisor must be within 2^±64.

    A product with the reciprocal, corrected once by its exact remainder, is the rounded quotient (Markstein). Only a
    quotient far under any grid loses that remainder.
    """
    inverse = tl.div_rn(tl.full((), 1, tl.float32), divisor)
    first = x * inverse
    # This way round, the corrections keep the sign of a zero.
    return tl.fma(tl.fma(first, divisor, x * -1.0), inverse * -1.0, first)


@triton.jit
def divide(x: tl.tensor, step: tl.tensor) -> tl.tensor:
    """`quotient` for any positive, normal step: both sides are first brought to the middle of the range."""
    centre = tl.where(step < 2.0**-32, 2.0**64, tl.where(step > 2.0**32, 2.0**-64, 1.0))
    return quotient(x * centre, step * centre)


@triton.jit
def combine(
    scale: tl.tensor, global_scale: tl.tensor, divides: tl.constexpr, moderate: tl.constexpr = False
) -> tl.tensor:
    if not divides:
        scale = scale * global_scale
    elif moderate:
        scale = quotient(scale, global_scale)
    else:  # Triton's `/` is an approximation, good to two units in the last place
        scale = tl.div_rn(scale, global_scale)
    return scale


@triton.jit
def scale_by_rule(extent: tl.tensor, global_scale: tl.tensor, kind: tl.constexpr, rule: tl.constexpr) -> tl.tensor:
    """`reference.scale_by_rule`. `rule` is the `Scaling`."""
    SCALE: tl.constexpr = kind.scale_format
    scale = combine(extent * rule.boost, tl.full((), rule.divisor, tl.float32), True, kind.moderate)
    if kind.global_scale:
        scale = combine(scale, global_scale, not kind.divides, kind.moderate)
    scale = tl.where(extent == 0, ZERO_BLOCK_SCALE, scale)
    scale = tl.minimum(tl.maximum(scale, rule.floor), SCALE.largest)
    if rule.power_carry:
        scale = from_bits((bits_of(scale) + rule.power_carry) & EXPONENT)
    return nearest_scale(scale, SCALE)
