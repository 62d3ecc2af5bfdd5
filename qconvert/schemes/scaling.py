"""How scales are chosen: a rule, worked out into the constants that every backend applies."""

import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from qconvert.errors import InputError
from qconvert.schemes.formats import E4M3, E8M0, Format
from qconvert.schemes.scheme import Scheme

RuleName = Literal["max", "search", "pow2"]
RULES: tuple[RuleName, ...] = ("max", "search", "pow2")
MAX_MARGIN = 8
ZERO_BLOCK_SCALE = 1e-10
# A term of the search's objective saturates here, so that sixteen of them fit 32 bits.
COST_CAP = 2.0**26


@dataclass(frozen=True)
class ScaleRule:
    name: RuleName = "max"
    margin: int = 0  # 2^margin of headroom

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise InputError(f"There is no scale rule {self.name!r}. Choose from {', '.join(RULES)}.")
        if not 0 <= self.margin <= MAX_MARGIN:
            raise InputError(f"--margin is {self.margin}. Give a whole number from 0 to {MAX_MARGIN}.")


@dataclass(frozen=True)
class Scaling:
    """The constants of one weight's encoding. `backends/reference.py` says exactly how each is used."""

    scheme: Scheme
    scale_format: Format
    boost: float
    divisor: float
    floor: float
    power_carry: int  # if not 0: added to a scale's FP32 bits before its mantissa is dropped
    amax: float | None  # of the fused set, standing in for a per-tensor block's own
    global_scale: float
    global_divides: bool
    offsets: tuple[int, ...]  # candidate scales, as distances from the rule's own in FP32 bits; 0 comes first
    cost_gain: float


@lru_cache(maxsize=256)
def scaling(
    scheme: Scheme, scale_format: Format, rule: ScaleRule, amax: float | None = None, global_divides: bool = False
) -> Scaling:
    """`amax` is the fused set's largest magnitude, which a scheme that `shares_scale` needs."""
    element, boost = scheme.element, 2.0**rule.margin
    divisor = element.top_code / (1 if scheme.zero_point else 2) if element.is_integer else element.largest
    power_carry = 0
    if rule.name == "pow2":
        if scheme.global_scale:
            raise InputError(f"--scale-rule pow2 does not apply to {scheme.name}. Use mxfp4 for power-of-two scales.")
        power_carry = 0x7FFFFF
    elif scheme.scale_format == E8M0:
        # As compressed-tensors does: the exponent goes up by one from a significand of 1.75.
        divisor, power_carry = 2.0 ** math.floor(math.log2(divisor)), 0x200000
    elif scale_format == E8M0:
        power_carry = 0x7FFFFF
    # Floats round relative to magnitude, so one scale for a whole tensor leaves nothing to search for.
    searching = rule.name == "search" and scheme.block[0] is not None
    offsets, worst_error = _candidates(element, scale_format) if searching else ((0,), 1.0)
    global_scale = 1.0
    if scheme.global_scale and amax:
        # Exactly half the range: the search gets room above the max rule's scale, on the same grid.
        reach = divisor * scale_format.largest / (2 if searching else 1)
        extent = min(max(amax * boost, 2.0**-100), 2.0**127)
        global_scale = to_float32(reach / extent if global_divides else extent / reach)
    plain_float = not element.is_integer and scheme.scale_format is None
    return Scaling(
        scheme=scheme,
        scale_format=scale_format,
        boost=boost,
        divisor=divisor,
        floor=max(to_float32(ZERO_BLOCK_SCALE) if plain_float else 0.0, scale_format.smallest),
        power_carry=power_carry,
        amax=None if scheme.global_scale else amax,
        global_scale=global_scale,
        global_divides=global_divides,
        offsets=offsets,
        cost_gain=COST_CAP / worst_error**2,
    )


def _candidates(element: Format, scale_format: Format) -> tuple[tuple[int, ...], float]:
    """The search's offsets, and the largest error that it must tell apart, in units of the rule's own scale."""
    if scale_format == E8M0:
        steps, shift, reach = range(-1, 2), 23, 2
    elif scale_format == E4M3:
        steps, shift, reach = range(-2, 8), 20, 2
    elif not element.is_integer:
        steps, shift, reach = range(16), 19, 1  # one octave up: the same precision, other rounding points
    elif element.bits > 4:
        steps, shift, reach = range(-12, 4), 16, 16
    else:
        steps, shift, reach = range(-14, 4), 18, 8
    return tuple(step << shift for step in sorted(steps, key=abs)), element.top_step * reach


def to_float32(value: float) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded
