"""Scale rules, and the constants through which a method has a backend apply them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from qconvert.errors import InputError
from qconvert.schemes.formats import Format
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
    """From a block's extremes to its scale. `backends/reference.py` says exactly how each constant is used."""

    scheme: Scheme
    scale_format: Format
    boost: float
    divisor: float
    floor: float
    power_carry: int  # if not 0: added to a scale's FP32 bits before its mantissa is dropped
    global_divides: bool


@dataclass(frozen=True)
class Candidates:
    """The scales that a search tries."""

    offsets: tuple[int, ...]  # from the block's own scale, in FP32 bits. 0 comes first, and the earlier wins a tie
    cost_gain: float
    shifts: tuple[
        float, ...
    ] = ()  # with biases, one for each offset: codes' worth of the scale's change that they take up


class Encoding(NamedTuple):
    """All that decides which kernels quantize a tile."""

    scaling: Scaling
    candidates: Candidates | None = None  # if the scales are searched
