"""The statistics of a record: those of each weight's row, and those of its summary."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qconvert.backends.base import ErrorSums
from qconvert.io.json_documents import Json, finite
from qconvert.report.record import STATISTICS


def statistics_of(errors: ErrorSums | None) -> Json:
    """Returns the figures of a row. One is null if it was not measured or is not finite, as an exact copy's SNR is.

    With x the source, y the checkpoint and e = y − x, the sums are named by the two that they multiply.
    """
    if errors is None or not math.isfinite(errors.ee):
        return dict.fromkeys(STATISTICS)
    xx = errors.xx
    ee = errors.ee
    xy = xx + errors.xe
    yy = max(xx + 2 * errors.xe + ee, 0.0)
    count = max(errors.count, 1)
    return {
        "relative_error": _relative_error(xx, ee),
        "snr_db": 10 * math.log10(xx / ee) if xx and ee else None,
        "cosine": _cosine(xx, xy, yy, ee),
        "gain": xy / xx if xx else 1.0,
        "max_abs_error": finite(errors.largest),
        "block_error": finite(errors.steps),
        "clipped_share": errors.clipped / count,
        "flushed_share": errors.flushed / count,
    }


def _relative_error(xx: float, ee: float) -> float | None:
    """Returns ‖e‖ / ‖x‖. For a source of zeros, that is zero if the copy is exact, and otherwise has no value."""
    if xx:
        return math.sqrt(ee / xx)
    return None if ee else 0.0


def _cosine(xx: float, xy: float, yy: float, ee: float) -> float:
    """Returns the cosine between x and y. If one is all zeros, it is 1 for an exact copy and otherwise 0."""
    if xx and yy:
        return max(-1.0, min(xy / math.sqrt(xx) / math.sqrt(yy), 1.0))
    return 0.0 if ee else 1.0


class WorstWeight(NamedTuple):
    """The weight with the largest relative error."""

    relative_error: float
    name: str


# A scheme, the limit on its weights' relative error, and the limit on their block error if they have one.
Limits = tuple[str, float, float | None]


@dataclass(slots=True)
class WorstErrors:
    """The largest errors among the weights that are held to one set of limits."""

    relative_error: float = 0.0
    block_error: float = 0.0


@dataclass
class ErrorTotals:
    """What a summary says of the weights that were converted. Copies are left out, as they would only dilute it."""

    method: str = ""  # as the stamp names it
    sums: ErrorSums | None = None
    worst: WorstWeight | None = None
    worst_by_limits: dict[Limits, WorstErrors] = field(default_factory=dict)
    recognised: Counter[str] = field(default_factory=Counter)  # weights, by what another tool did beyond rounding

    def add_errors(self, errors: ErrorSums) -> None:
        self.sums = self.sums + errors if self.sums else errors

    def note_weight(self, name: str, relative_error: float | None) -> None:
        """Keeps this weight as the worst, if it is worse than all before it."""
        if relative_error is not None and (self.worst is None or relative_error > self.worst.relative_error):
            self.worst = WorstWeight(relative_error, name)

    def note_limits(self, limits: Limits, relative_error: float, block_error: float) -> None:
        """Notes that a weight with these errors was held to these limits."""
        worst = self.worst_by_limits.get(limits)
        if worst is None:
            worst = WorstErrors()
            self.worst_by_limits[limits] = worst
        worst.relative_error = max(worst.relative_error, relative_error)
        worst.block_error = max(worst.block_error, block_error)

    def summary(self, rows: Sequence[Json]) -> Json:
        """Returns the summary's entries on errors. They are null if no row was compared with a source."""
        is_compared = any(row["relative_error"] is not None for row in rows)
        sums = self.sums
        if sums is None and is_compared:
            sums = ErrorSums()
        summary = statistics_of(sums)
        if self.worst:
            summary["max_relative_error"] = self.worst.relative_error
            summary["worst_tensor"] = self.worst.name
        else:
            summary["max_relative_error"] = 0.0 if is_compared else None
            summary["worst_tensor"] = None
        summary["limits"] = [_limits_entry(limits, worst) for limits, worst in self.worst_by_limits.items()]
        if self.method:
            summary["rounding"] = self.method
        if self.recognised:
            summary["recognised"] = dict(self.recognised)
        return summary


def _limits_entry(limits: Limits, worst: WorstErrors) -> Json:
    scheme, max_error, max_block_error = limits
    return {
        "scheme": scheme,
        "max_error": max_error,
        "max_block_error": max_block_error,
        "relative_error": worst.relative_error,
        "block_error": worst.block_error,
    }


def joined_totals(prefixes: Sequence[str], parts: Sequence[ErrorTotals]) -> ErrorTotals:
    """Returns the totals over a pipeline's denoisers, given what stands before the names in each."""
    joined = ErrorTotals(parts[0].method)
    for prefix, part in zip(prefixes, parts, strict=True):
        joined.recognised += part.recognised
        if part.sums:
            joined.add_errors(part.sums)
        if part.worst:
            joined.note_weight(prefix + part.worst.name, part.worst.relative_error)
        for limits, worst in part.worst_by_limits.items():
            joined.note_limits(limits, worst.relative_error, worst.block_error)
    return joined
