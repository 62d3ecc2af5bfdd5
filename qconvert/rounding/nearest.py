"""Round to nearest, under scales that fit each block's extremes: the rules `max` and `pow2`."""

import math
import struct
from typing import TYPE_CHECKING

from qconvert.schemes.formats import E8M0, Format
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE, Encoding, ScaleRule, Scaling
from qconvert.schemes.scheme import Scheme

if TYPE_CHECKING:  # a dry run makes methods, and has no use for NumPy
    from qconvert.backends.base import Array, Backend, Scales, Tile


class RoundToNearest:
    headroom = 1  # block scales reach 1/headroom of their format's range under the global scale

    def __init__(self, scheme: Scheme, scale_format: Format, rule: ScaleRule, global_divides: bool) -> None:
        element, power_carry = scheme.element, 0
        divisor = element.top_code / (1 if scheme.is_asymmetric else 2) if element.is_integer else element.largest
        if rule.name == "pow2":
            power_carry = 0x7FFFFF
        elif scheme.scale_format == E8M0:
            # As compressed-tensors does: the exponent goes up by one from a significand of 1.75.
            divisor, power_carry = 2.0 ** math.floor(math.log2(divisor)), 0x200000
        elif scale_format == E8M0:
            power_carry = 0x7FFFFF
        plain_float = not element.is_integer and scheme.scale_format is None
        floor = max(_to_float32(ZERO_BLOCK_SCALE) if plain_float else 0.0, scale_format.smallest)
        self.scaling = Scaling(scheme, scale_format, 2.0**rule.margin, divisor, floor, power_carry, global_divides)

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.scaling)

    def shared(self, amax: float) -> float:
        """What `choose_scales` needs for a scheme that `shares_scale`, from the fused set's largest magnitude."""
        scaling = self.scaling
        if not scaling.scheme.global_scale:
            return amax
        if not amax:
            return 1.0
        extent = min(max(amax * scaling.boost, 2.0**-100), 2.0**127)
        top_scale = scaling.scale_format.largest / self.headroom
        if scaling.power_carry:  # the global scale is a power of two as well, so that no product is rounded
            extent = scaling.divisor * _power_of_two_above(extent / scaling.divisor)
            top_scale = _power_of_two_above(top_scale) / 2
        reach = scaling.divisor * top_scale
        return _to_float32(reach / extent if scaling.global_divides else extent / reach)

    def choose_scales(
        self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None"
    ) -> "Scales":
        return backend.choose_scales(x, self.scaling, shared)


def _power_of_two_above(value: float) -> float:
    """The least power of two that is no smaller than the value."""
    fraction, exponent = math.frexp(value)
    return value if fraction == 0.5 else math.ldexp(1.0, exponent)


def _to_float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded
