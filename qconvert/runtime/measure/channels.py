"""A closer look, by row and by column, at weights whose error rounding to nearest does not account for.

SmoothQuant and AWQ rescale a layer's columns, and divide a norm or the rows of the layer before by the same factors.
The factors are taken from there, so the error that remains is small only if they cancel. GPTQ moves values to make up
for the errors of other columns. It leaves its first column as it was rounded, and moves some of nearly every row.
auto-round rounds some values of every row the other way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qconvert.backends.base import Array, Backend, ErrorSums, QuantizedTile
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Store
from qconvert.plan.verification import Check, Rescaling
from qconvert.runtime import numpy_decoding, tiles
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.pool import Pool
from qconvert.weights.weight import Weight

TILE_VALUES = 1 << 18  # NumPy makes several passes, so its tiles are small enough to stay in cache
# docs/verify.md has what sound outputs reach.
NEAREST_STEPS, NARROW_STEPS = 1.5, 0.6  # from a tool that computes in BF16: for 8 bits, and for 4 or fewer
TUNED_STEPS = 2  # to the other neighbour, counted in the finer of a float's two steps
# A channel's squared error, over that of rounding to nearest under the same scales. BF16 alone can give NEARLY.
MOVED, NEARLY = 1.02, 1.3
MOVED_GAIN = 0.45  # how far compensation takes one channel's gain from 1
SCALED = 2  # a wrongly scaled column's squared error from its gain, over the rest; GPTQ can leave nearly 1
LOUD = 6  # a channel's squared error, over the usual
SIGMAS = 6
BIAS_ERROR = 0.03
_EFFECT, _MEND = (
    "The model loads, and computes with wrong weights",
    "Check that this is its source, and convert it again",
)


class Sums(NamedTuple):
    """For each channel, as in `ErrorSums`; and the same for rounding to nearest, if it has a grid."""

    xx: Array
    xe: Array
    ee: Array
    xn: Array
    nearest: Array

    @property
    def gains(self) -> Array:
        return 1 + np.divide(self.xe, self.xx, out=np.zeros_like(self.xx), where=self.xx > 0)

    @property
    def bias(self) -> Array:
        """The part of the squared error that the gain accounts for."""
        return np.asarray((self.gains - 1) * self.xe)


class Profile(NamedTuple):
    errors: ErrorSums
    rows: Sums
    columns: Sums


@dataclass
class _Case:
    check: Check
    result: Measurement
    rows: Array | None = None  # the factors by which the reference is multiplied
    columns: Array | None = None
    profile: Profile | None = None  # under those factors

    @property
    def is_nearest(self) -> bool:
        errors, weight = self.result.errors, self.check.candidate
        if errors is None or not errors.ee:
            return True
        if weight.scheme is None:  # its own dtype is its grid
            return errors.steps <= NEAREST_STEPS
        if not weight.is_regular:
            return False
        return errors.steps <= (NARROW_STEPS if weight.scheme.element.bits <= 4 else NEAREST_STEPS)


def check_channels(
    pool: Pool, stores: Sequence[Store], checks: Sequence[Check], results: Sequence[Measurement]
) -> None:
    """Revises the results."""
    cases = {
        check.candidate.name: _Case(check, result)
        for check, result in zip(checks, results, strict=True)
        if (check.by_channel or check.rescaling) and _is_sound(result)
    }

    def profile(case: _Case) -> Profile:
        case.profile = case.profile or _profile(pool, stores, case.check, case.rows, case.columns)
        return case.profile

    links = [(case, case.check.rescaling) for case in cases.values() if case.check.rescaling]
    feeders = {link.feeder for _, link in links}
    with np.errstate(all="ignore"):
        for case, link in links:
            if link.norm and (factors := _norm_factors(stores, link.norm, link.gain_offset)) is not None:
                before, after = profile(case), _profile(pool, stores, case.check, None, factors)
                # A feeder's rows may be rescaled too, by factors that are not known yet.
                unbiased = [(each.rows.ee - each.rows.bias).sum() for each in (after, before)]
                is_feeder = case.check.candidate.name in feeders
                if after.errors.ee < before.errors.ee or (is_feeder and unbiased[0] < unbiased[1]):
                    case.columns, case.profile = factors, after
                    _explain(stores, case, link, 1 / np.where(factors == 0, 1, factors))
                else:
                    case.result.add(_mismatch(link.norm.candidate.name, case.check.candidate.name))
        for case, link in links:
            if (feeder := cases.get(link.feeder)) and not (case.is_nearest and feeder.is_nearest):
                rows, columns = _feeder_factors(profile(feeder).rows, link, case.check.candidate.geometry[2])
                if (after := _profile(pool, stores, case.check, None, columns)).errors.ee < 0.99 * profile(
                    case
                ).errors.ee:
                    case.columns, case.profile, feeder.rows, feeder.profile = columns, after, rows, None
                    _explain(stores, case, link, rows)
        for case in cases.values():
            is_rescaled = case.rows is not None or case.columns is not None
            if is_rescaled or (case.check.by_channel and not case.is_nearest):
                _judge(case, profile(case), is_rescaled)


def _is_sound(result: Measurement) -> bool:
    is_measured = result.identical or (result.errors is not None and math.isfinite(result.errors.ee))
    return bool(is_measured) and all(finding.severity != "error" for finding in result.findings)


def _both(stores: Sequence[Store], check: Check) -> tuple[Array, Array]:
    assert isinstance(check.reference, Weight)
    ours, theirs = check.candidate.data.tensor, check.reference.data.tensor
    return tiles.read_numbers(stores[0], ours), tiles.read_numbers(stores[1], theirs)


def _norm_factors(stores: Sequence[Store], norm: Check, offset: float) -> Array | None:
    """None if it is the source's, or is no rescaling of that. A channel that both shut off has the factor zero."""
    ours, theirs = (each + np.float32(offset) for each in _both(stores, norm))
    is_shut = (ours == 0) & (theirs == 0)
    factors = np.where(is_shut, 1, theirs / ours)
    is_sound = ((factors > 0) & np.isfinite(factors)).all()
    return np.where(is_shut, 0, factors) if is_sound and (factors != 1).any() else None


def _feeder_factors(sums: Sums, link: Rescaling, columns: int) -> tuple[Array, Array]:
    """For its rows, and for the columns that they feed. Rows tell them best, since each has scales of its own."""
    gains = np.where(sums.gains > 0, sums.gains, 1)
    gains[: max(len(gains) - columns, 0)] = 1  # the other projections of a fused layer
    own = gains[-columns:].reshape(-1, link.head_size or columns)
    return gains, 1 / own.repeat(columns // own.size, axis=0).reshape(-1)


def _explain(stores: Sequence[Store], case: _Case, link: Rescaling, factors: Array) -> None:
    """`factors` are those of the norm, or of the feeder's rows. Its bias must have them too."""
    if link.bias:
        ours, theirs = _both(stores, link.bias)
        if not np.linalg.norm(ours / factors - theirs) <= BIAS_ERROR * np.linalg.norm(theirs):
            case.result.add(_mismatch(case.check.candidate.name, link.bias.candidate.name))
    case.result.explains = [each.candidate.name for each in (link.norm, link.bias) if each]


def _mismatch(changed: str, other: str) -> Finding:
    problem = f"it differs from the source, and {other} is not rescaled to match"
    return Finding(
        FindingCode.RESCALING, changed, problem, _EFFECT, "Convert the model again, with all that a norm feeds rescaled"
    )


def _profile(pool: Pool, stores: Sequence[Store], check: Check, rows: Array | None, columns: Array | None) -> Profile:
    weight, reference = check.candidate, check.reference
    assert reference

    def measure(backend: Backend, span: tiles.Span) -> tuple[ErrorSums, Array, Array]:
        host = backend.host
        x = numpy_decoding.to_float32(host, tiles.read_tile(host, stores[1], reference, span, "reference")).copy()
        tile = tiles.read_tile(host, stores[0], weight, span)
        y = numpy_decoding.to_float32(host, tile).copy()
        x *= 1 if rows is None else rows[span.start : span.stop, None].astype(np.float32)
        x = x if columns is None else np.where(columns == 0, y, x * columns.astype(np.float32))
        errors, nearest = host.errors(numpy_decoding.as_tile(x), tile), np.zeros_like(x)
        if isinstance(tile, QuantizedTile):
            nearest = (
                numpy_decoding.to_float32(
                    host, host.encode(numpy_decoding.as_tile(x), tile.scales, tile.element, False)
                )
                - x
            )
        host.collect()
        pairs = (x, x), (x, e := y - x), (e, e), (x, nearest), (nearest, nearest)
        by_row, by_column = ([np.einsum(f"ij,ij->{axis}", *pair) for pair in pairs] for axis in "ij")
        return errors, np.array(by_row, np.float64), np.array(by_column, np.float32)

    errors, by_row, by_column = ErrorSums(), [], np.zeros((5, weight.geometry[2]))
    spans = list(tiles.spans(weight, TILE_VALUES, reference, (weight.scheme and weight.scheme.block[0]) or 1))
    for first in range(0, len(spans), 64):  # so that few tiles' columns are held at a time
        for own, own_rows, own_columns in pool.map(measure, spans[first : first + 64]):
            errors, by_column = errors + own, by_column + own_columns
            by_row.append(own_rows)
    return Profile(errors, Sums(*np.concatenate(by_row or [np.zeros((5, 0))], axis=1)), Sums(*by_column))


def _judge(case: _Case, profile: Profile, is_rescaled: bool) -> None:
    result, (errors, rows, columns) = case.result, profile
    if is_rescaled:
        result.errors, result.identical, result.is_rescaled = errors, None, True
    usual = np.full_like(rows.ee, np.median(rows.ee))
    if rows.nearest.any():
        # Without the gain's part, or else a wrong scale would pass for moved values.
        plain = rows.nearest - rows.xn**2 / rows.xx
        moved = np.median(((rows.ee - rows.bias) / plain)[plain > 0]) if (plain > 0).any() else 1.0
        usual = np.where(rows.nearest > 0, np.minimum(usual, max(moved, 1) * rows.nearest), usual)
        if moved > MOVED and errors.steps <= TUNED_STEPS:
            result.rounding = "" if case.is_nearest else "tuning"
        elif moved > MOVED and np.nanmin(columns.ee / columns.nearest) < NEARLY:
            result.rounding, result.is_doubtful = "compensation", bool(moved < NEARLY)
    if not (errors.ee and errors.xx):
        return
    weight, limit = case.check.candidate, min(0.03 + 3 * math.sqrt(errors.ee / errors.xx), MOVED_GAIN)
    if result.rounding == "compensation" or weight.groups:
        # GPTQ zeroes a column whose input was always zero, and can load one with more error than it has weight.
        is_moved = (abs(columns.gains) < 1e-3) | (columns.bias < SCALED * (columns.ee - columns.bias))
        limit, columns = MOVED_GAIN, columns._replace(xe=np.where(is_moved, 0, columns.xe))
    result.add(_misfit(weight.name, "row", rows, usual, len(columns.xx), limit))
    result.add(_misfit(weight.name, "column", columns, np.median(columns.ee), len(rows.xx), limit))


def _misfit(name: str, kind: str, sums: Sums, usual: Any, length: int, limit: float) -> Finding | None:
    """A channel whose gain is off by more than the limit, than its rounding explains, and than chance would give."""
    is_certain = sums.bias > np.maximum(LOUD * usual, SIGMAS**2 * (sums.ee - sums.bias) / length)
    for at in np.flatnonzero(is_certain & (abs(sums.gains - 1) > limit)):
        problem = f"its {kind} {at} is {sums.gains[at]:.3g} times what the source implies"
        return Finding(FindingCode.CHANNEL_ERROR, name, problem, _EFFECT, _MEND)
    return None
