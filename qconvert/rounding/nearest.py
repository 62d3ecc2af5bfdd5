"""Round to nearest, under scales that fit each block's extremes: the rules `max` and `pow2`."""

import math
import struct
from typing import TYPE_CHECKING

from qconvert.schemes.formats import E8M0, Format
from qconvert.schemes.scaling import ZERO_BLOCK_SCALE, Encoding, ScaleRule, Scaling
from qconvert.schemes.scheme import Scheme

if TYPE_CHECKING:  # a dry run makes rounders, and has no use for NumPy
    from qconvert.backends.base import Array, Backend, Scales, Tile

# Values of `Scaling.power_carry`. Added to an FP32 number's bits, each carries into its exponent from some significand.
CARRY_ABOVE_ONE = 0x7FFFFF  # any above 1, so the scale is rounded up
CARRY_FROM_ONE_AND_THREE_QUARTERS = 0x200000

# A global scale is worked out from a magnitude in this range, so that it is a finite FP32 number.
LEAST_EXTENT = 2.0**-100
GREATEST_EXTENT = 2.0**127


class RoundToNearest:
    """Gives each block the scale that fits its extremes."""

    headroom = 1  # block scales reach 1/headroom of their format's range under the global scale

    def __init__(self, scaling: Scaling) -> None:
        self.scaling = scaling

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.scaling)

    def shared(self, amax: float) -> float:
        """Returns what `choose_scales` needs for a scheme that `shares_scale`, given the fused set's largest magnitude.

        That is the global scale if the scheme has one, and otherwise the magnitude itself.
        """
        scaling = self.scaling
        if not scaling.scheme.global_scale:
            return amax
        if not amax:
            return 1.0
        extent = min(max(amax * scaling.boost, LEAST_EXTENT), GREATEST_EXTENT)
        top_scale = scaling.scale_format.largest / self.headroom
        if scaling.power_carry:  # the global scale is a power of two as well, so that no product is rounded
            extent = scaling.divisor * _power_of_two_above(extent / scaling.divisor)
            top_scale = _power_of_two_above(top_scale) / 2
        top_value = scaling.divisor * top_scale
        return _to_float32(top_value / extent if scaling.global_divides else extent / top_value)

    def choose_scales(
        self, backend: "Backend", x: "Tile", shared: "Array | None", importance: "Array | None"
    ) -> "Scales":
        """Returns a tile's scales. `shared` holds what `shared` returned, and only a search uses `importance`."""
        return backend.choose_scales(x, self.scaling, shared)


def scaling_for(scheme: Scheme, scale_format: Format, rule: ScaleRule, global_divides: bool) -> Scaling:
    """Returns the constants through which a backend applies a scale rule to a scheme."""
    divisor = _grid_extent(scheme)
    if rule.name == "pow2":
        power_carry = CARRY_ABOVE_ONE
    elif scheme.scale_format == E8M0:  # an MX scheme, whose scales are chosen as compressed-tensors chooses them
        divisor = 2.0 ** math.floor(math.log2(divisor))
        power_carry = CARRY_FROM_ONE_AND_THREE_QUARTERS
    elif scale_format == E8M0:
        power_carry = CARRY_ABOVE_ONE
    else:
        power_carry = 0

    floor = scale_format.smallest
    if not scheme.element.is_integer and scheme.scale_format is None:
        floor = max(floor, _to_float32(ZERO_BLOCK_SCALE))

    return Scaling(
        scheme,
        scale_format,
        boost=2.0**rule.margin,
        divisor=divisor,
        floor=floor,
        power_carry=power_carry,
        global_divides=global_divides,
    )


def _grid_extent(scheme: Scheme) -> float:
    """Returns what a block's extent is scaled to: the whole range of codes if asymmetric, or else one side of it."""
    element = scheme.element
    if not element.is_integer:
        return element.largest
    return float(element.top_code) if scheme.is_asymmetric else element.top_code / 2


def _power_of_two_above(value: float) -> float:
    """Returns the least power of two that is no smaller than the value."""
    fraction, exponent = math.frexp(value)
    return value if fraction == 0.5 else math.ldexp(1.0, exponent)


def _to_float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded
