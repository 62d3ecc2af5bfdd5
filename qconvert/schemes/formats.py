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
        return (
            (integer, (self.bits,))
            if self.is_integer
            else {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}.get(self.name, self.name.upper())
        )

    @cached_property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @cached_property
    def midpoint(self) -> int:
        """A float's sign bit, and an integer's default zero point."""
        return 1 << (self.bits - 1)

    @cached_property
    def mantissa_bits(self) -> int:
        return self.bits if self.is_integer else self.bits - self.exponent_bits - self.signed

    @cached_property
    def min_exponent(self) -> int:
        """Near x the grid's step is 2^(max(exponent of x, min_exponent) − mantissa_bits).

        Integers obey the same formula, as floats that are all subnormal, so one rounding serves both.
        """
        return self.bits if self.is_integer else 1 - self.bias

    @cached_property
    def top_code(self) -> int:
        """The code of the largest finite value."""
        codes = 1 << self.bits if self.is_integer or not self.signed else self.midpoint
        return codes - 1 - {"top": 1, "ieee": 1 << self.mantissa_bits}.get(self.reserved, 0)

    @cached_property
    def largest(self) -> float:
        return self.value(self.top_code)

    @cached_property
    def top_step(self) -> float:
        return self.largest - self.value(self.top_code - 1)

    @cached_property
    def overflow(self) -> float:
        """Half a step past the largest value: the least magnitude that rounds to infinity, where there is one."""
        return self.largest + self.top_step / 2

    @cached_property
    def smallest(self) -> float:
        """The least positive value that is still a normal FP32 number, which no device flushes to zero."""
        return max(2.0 ** (self.min_exponent - self.mantissa_bits), 2.0**-126)

    def value(self, code: int) -> float:
        """What a code stands for. Every reserved code, infinities included, is NaN."""
        if self.is_integer:
            return float(code - self.midpoint)
        negative, magnitude = divmod(code, self.midpoint) if self.signed else (0, code)
        if magnitude > self.top_code or (self.reserved == "negative-zero" and code == self.midpoint):
            return math.nan
        exponent, fraction = divmod(magnitude, 1 << self.mantissa_bits)
        if exponent == 0 and self.mantissa_bits:
            size = math.ldexp(fraction, self.min_exponent - self.mantissa_bits)
        else:
            size = math.ldexp(1 + fraction / (1 << self.mantissa_bits), exponent - self.bias)
        return -size if negative else size


F32 = Format("float32", 32, 8, 127, "ieee", dtype="F32")
F16 = Format("float16", 16, 5, 15, "ieee", dtype="F16")
BF16 = Format("bfloat16", 16, 8, 127, "ieee", dtype="BF16")
E4M3 = Format("e4m3", 8, 4, 7, "top", dtype="F8_E4M3")
E5M2 = Format("e5m2", 8, 5, 15, "ieee", dtype="F8_E5M2")
E4M3FNUZ = Format("e4m3fnuz", 8, 4, 8, "negative-zero", dtype="F8_E4M3FNUZ")
E5M2FNUZ = Format("e5m2fnuz", 8, 5, 16, "negative-zero", dtype="F8_E5M2FNUZ")
E8M0 = Format("e8m0", 8, 8, 127, "top", signed=False, dtype="F8_E8M0")
E2M3 = Format("e2m3", 6, 2, 1)
E3M2 = Format("e3m2", 6, 3, 3)
E2M1 = Format("e2m1", 4, 2, 1, dtype="F4")
NF4, FP4 = (Format(name, 4, 2, 1, listed=True) for name in ("nf4", "fp4"))  # bitsandbytes' two


@cache
def integer(bits: int) -> Format:
    return Format(f"int{bits}", bits)


INT8 = integer(8)
INT4 = integer(4)

DENSE = {format.name: format for format in (BF16, F16, F32)}
BY_DTYPE = {
    format.dtype: format
    for format in (F32, F16, BF16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E8M0, E2M1)
    if format.dtype is not None
}
