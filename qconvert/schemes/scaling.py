"""Scale rules, and the constants through which a rounder has a backend apply them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from qconvert.errors import InputError
from qconvert.schemes.formats import Format
from qconvert.schemes.scheme import Scheme

RuleName = Literal["max", "search", "pow2"]
RULES: tuple[RuleName, ...] = ("max", "search", "pow2")
MAX_MARGIN = 8
ZERO_BLOCK_SCALE = 1e-10  # the scale of a block of zeros, where the format has one so small
# A term of the search's objective saturates here, so that sixteen of them fit 32 bits.
COST_CAP = 2.0**26


@dataclass(frozen=True)
class ScaleRule:
    """How scales are chosen, as --scale-rule and --margin ask."""

    name: RuleName = "max"
    margin: int = 0  # scales are 2^margin times what the values need

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise InputError(f"There is no scale rule {self.name!r}. Choose from {', '.join(RULES)}.")
        if not 0 <= self.margin <= MAX_MARGIN:
            raise InputError(f"--margin is {self.margin}. Give a whole number from 0 to {MAX_MARGIN}.")


@dataclass(frozen=True)
class Scaling:
    """The constants that turn a block's extremes into its scale. `reference.scale_by_rule` defines their use."""

    scheme: Scheme
    scale_format: Format
    boost: float  # 2^margin
    divisor: float  # a block's extent, divided by this, is its scale
    floor: float  # the least scale
    power_carry: int  # if not 0, scales are powers of two: this is added to the FP32 bits, and the mantissa dropped
    global_divides: bool  # block scales are divided by the global scale, and not multiplied by it


@dataclass(frozen=True)
class Candidates:
    """The scales that a search tries for each block."""

    # What is added to the FP32 bits of the max rule's scale. 0 comes first, and the earlier wins a tie.
    offsets: tuple[int, ...]
    # Squared errors are multiplied by this before they are truncated to integers.
    cost_gain: float
    # In an affine scheme, one for each offset: the bias falls by this many times what the scale rises by.
    shifts: tuple[float, ...] = ()


class Encoding(NamedTuple):
    """All that decides which kernels quantize a tile."""

    scaling: Scaling
    candidates: Candidates | None = None  # if the scales are searched
