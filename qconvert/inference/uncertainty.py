"""The uncertainty of a mean over tokens, from the means of consecutive parts of them.

Neighbouring tokens are alike, so a standard error from single tokens would be too small. Long parts are nearly
independent of each other.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

SIGNIFICANT_ERRORS = 2  # a difference within this many standard errors may be chance


class Difference(NamedTuple):
    """How much larger one mean is than another, and the standard error of that."""

    mean: float
    error: float

    @property
    def is_significant(self) -> bool:
        """Whether it is further from zero than chance explains."""
        return abs(self.mean) > SIGNIFICANT_ERRORS * self.error


def standard_error(parts: Sequence[float]) -> float | None:
    """Returns the standard error of the mean of equal parts, or None if there are under two or one is not finite."""
    if len(parts) < 2 or not all(math.isfinite(part) for part in parts):
        return None
    return statistics.stdev(parts) / math.sqrt(len(parts))


def paired_difference(parts: Sequence[float], other_parts: Sequence[float]) -> Difference | None:
    """Returns the first mean less the other, for two runs on the same tokens, or None if their parts do not pair up.

    A passage that is hard for one run is hard for the other, so this is far more certain than either mean.
    """
    if len(parts) != len(other_parts):
        return None
    differences = [part - other for part, other in zip(parts, other_parts, strict=True)]
    error = standard_error(differences)
    if error is None:
        return None
    return Difference(statistics.fmean(differences), error)


def unpaired_difference(mean: float, error: float, other_mean: float, other_error: float) -> Difference:
    """Returns the first mean less the other, for two runs whose standard errors are taken to be independent."""
    return Difference(mean - other_mean, math.hypot(error, other_error))
