"""Number formats. Each is a few independent facts; its limits are derived."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal


@dataclass(frozen=True, eq=False)
class Format:
    """A float format, or with no exponent bits an integer one.

    Integer codes are offset binary: the value is the code less its zero point, `midpoint` unless one is stored.
    """

    name: str
    bits: int
    exponent_bits: int = 0
    bias: int = 0
    # Which codes are not numbers: none, the top magnitude, the whole top exponent, or negative zero.
    reserved: Literal["none", "top", "ieee", "negative-zero"] = "none"
    signed: bool = True
    dtype: str | None = None  # its safetensors name
    listed: bool = False  # each file lists its values, and the other facts only say how coarse they are

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str | tuple[object, ...]:
        """Each format exists once and is compared by identity, so it is pickled as the way to find it."""
        if self.is_integer:
            return integer, (self.bits,)
        constant_names = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
        return constant_names.get(self.name, self.name.upper())

    @cached_property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @cached_property
    def midpoint(self) -> int:
        """The code that is halfway up the range: a float's sign bit, and an integer's default zero point."""
        return 1 << (self.bits - 1)

    @cached_property
    def mantissa_bits(self) -> int:
        if self.is_integer:
            return self.bits
        sign_bits = 1 if self.signed else 0
        return self.bits - self.exponent_bits - sign_bits

    @cached_property
    def min_exponent(self) -> int:
        """The exponent of the least normal value.

        Near x the grid's step is 2^(max(exponent of x, min_exponent) − mantissa_bits). Integers obey the same formula,
        as floats that are all subnormal, so one rounding serves both.
        """
        return self.bits if self.is_integer else 1 - self.bias

    @cached_property
    def top_code(self) -> int:
        """The code of the largest finite value."""
        has_sign_bit = self.signed and not self.is_integer
        last_code = self.midpoint - 1 if has_sign_bit else (1 << self.bits) - 1
        if self.reserved == "top":
            return last_code - 1
        if self.reserved == "ieee":
            return last_code - (1 << self.mantissa_bits)
        return last_code

    @cached_property
    def largest(self) -> float:
        return self.value(self.top_code)

    @cached_property
    def top_step(self) -> float:
        """The distance from the largest value to the one below it."""
        return self.largest - self.value(self.top_code - 1)

    @cached_property
    def overflow(self) -> float:
        """Half a step past the largest value: the least magnitude that rounds to infinity, where there is one."""
        return self.largest + self.top_step / 2

    @cached_property
    def smallest(self) -> float:
        """The least positive value that is still a normal FP32 number, which no device flushes to zero."""
        least_subnormal = 2.0 ** (self.min_exponent - self.mantissa_bits)
        return max(least_subnormal, 2.0**-126)

    def value(self, code: int) -> float:
        """Returns the number that a code stands for. Every reserved code, infinities included, is NaN."""
        if self.is_integer:
            return float(code - self.midpoint)
        is_negative, unsigned_code = divmod(code, self.midpoint) if self.signed else (0, code)
        is_reserved_zero = self.reserved == "negative-zero" and code == self.midpoint
        if unsigned_code > self.top_code or is_reserved_zero:
            return math.nan
        exponent, fraction = divmod(unsigned_code, 1 << self.mantissa_bits)
        if exponent == 0 and self.mantissa_bits:  # a subnormal
            magnitude = math.ldexp(fraction, self.min_exponent - self.mantissa_bits)
        else:
            magnitude = math.ldexp(1 + fraction / (1 << self.mantissa_bits), exponent - self.bias)
        return -magnitude if is_negative else magnitude


F32 = Format("float32", bits=32, exponent_bits=8, bias=127, reserved="ieee", dtype="F32")
F16 = Format("float16", bits=16, exponent_bits=5, bias=15, reserved="ieee", dtype="F16")
BF16 = Format("bfloat16", bits=16, exponent_bits=8, bias=127, reserved="ieee", dtype="BF16")
E4M3 = Format("e4m3", bits=8, exponent_bits=4, bias=7, reserved="top", dtype="F8_E4M3")
E5M2 = Format("e5m2", bits=8, exponent_bits=5, bias=15, reserved="ieee", dtype="F8_E5M2")
E4M3FNUZ = Format("e4m3fnuz", bits=8, exponent_bits=4, bias=8, reserved="negative-zero", dtype="F8_E4M3FNUZ")
E5M2FNUZ = Format("e5m2fnuz", bits=8, exponent_bits=5, bias=16, reserved="negative-zero", dtype="F8_E5M2FNUZ")
E8M0 = Format("e8m0", bits=8, exponent_bits=8, bias=127, reserved="top", signed=False, dtype="F8_E8M0")
E2M3 = Format("e2m3", bits=6, exponent_bits=2, bias=1)
E3M2 = Format("e3m2", bits=6, exponent_bits=3, bias=3)
E2M1 = Format("e2m1", bits=4, exponent_bits=2, bias=1, dtype="F4")
# The two formats of bitsandbytes.
NF4 = Format("nf4", bits=4, exponent_bits=2, bias=1, listed=True)
FP4 = Format("fp4", bits=4, exponent_bits=2, bias=1, listed=True)


@cache
def integer(bits: int) -> Format:
    """Returns the integer format of this width, which is the same object each time."""
    return Format(f"int{bits}", bits)


INT8 = integer(8)
INT4 = integer(4)

# The formats of weights that are not quantized, by name.
DENSE = {format.name: format for format in (BF16, F16, F32)}
# The formats that safetensors has a dtype for, by that dtype.
BY_DTYPE = {
    format.dtype: format
    for format in (F32, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E8M0, E2M1)
    if format.dtype is not None
}
