"""A closer look, by row and by column, at weights whose error rounding to nearest does not account for.

Other tools leave such errors on purpose. SmoothQuant and AWQ rescale channels. GPTQ moves values to make up for the
errors of other columns: it leaves its first column as it was rounded, and moves some of nearly every row. auto-round
rounds some values of every row the other way. What none of these explains is a fault.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qconvert.backends.base import Array
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Store
from qconvert.plan.verification import Check
from qconvert.runtime.measure.channel_errors import WRONG_WEIGHTS, ChannelStudy, ChannelSums, Profile
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.measure.rescaled_channels import find_rescalings
from qconvert.runtime.pool import Pool

# docs/verify.md has what sound outputs reach.
TUNED_STEPS = 2  # the error of rounding to the other neighbour, counted in the finer of a float's two steps
# These two are ratios of a channel's squared error to that of rounding to nearest under the same scales.
MOVED_RATIO = 1.02  # above it, values were moved
BF16_RATIO = 1.3  # computing in BF16 can give this much by itself
# A channel's gain may differ from 1 by this much, plus so many times the weight's relative error.
GAIN_TOLERANCE = 0.03
GAIN_TOLERANCE_PER_ERROR = 3
COMPENSATED_GAIN_TOLERANCE = 0.45  # how far compensation takes one channel's gain from 1
ZEROED_GAIN = 1e-3
SCALED_RATIO = 2  # a wrongly scaled column's squared error from its gain, over the rest; GPTQ can leave nearly 1
LOUD_RATIO = 6  # a wrong channel's squared error, over the usual
STANDARD_ERRORS = 6  # by which a wrong channel's gain differs from 1


def check_channels(
    pool: Pool, stores: Sequence[Store], checks: Sequence[Check], results: Sequence[Measurement]
) -> None:
    """Revises the results of weights that another tool rescaled or moved, and adds findings for wrong channels."""
    studies = {}
    for check, result in zip(checks, results, strict=True):
        if (check.by_channel or check.rescaling) and _is_sound(result):
            studies[check.candidate.name] = ChannelStudy(pool, stores, check, result)
    with np.errstate(all="ignore"):
        find_rescalings(studies)
        for study in studies.values():
            if study.is_rescaled or (study.check.by_channel and not study.is_nearest):
                _judge(study)


def _is_sound(result: Measurement) -> bool:
    """Whether the weight has been compared with its source, and no error has been found in it so far."""
    is_measured = result.identical or (result.errors is not None and math.isfinite(result.errors.ee))
    return bool(is_measured) and all(finding.severity != "error" for finding in result.findings)


def _judge(study: ChannelStudy) -> None:
    """Records how the weight was rescaled and rounded, and then looks for channels that neither explains."""
    profile = study.profile()
    rows = profile.rows
    if study.is_rescaled:
        study.result.errors = profile.errors
        study.result.identical = None
        study.result.is_rescaled = True
    usual_row_error = np.full_like(rows.ee, np.median(rows.ee))
    if rows.nn.any():
        ratio = _ratio_to_nearest(rows)
        usual_row_error = np.where(rows.nn > 0, np.minimum(usual_row_error, max(ratio, 1) * rows.nn), usual_row_error)
        if ratio > MOVED_RATIO:
            _recognise_rounding(study, profile, ratio)
    if profile.errors.ee and profile.errors.xx:
        _find_wrong_channels(study, profile, usual_row_error)


def _ratio_to_nearest(rows: ChannelSums) -> float:
    """Returns the median, over rows, of the squared error divided by that of rounding to nearest.

    The gain's part is left out of both, or else a wrong scale would pass for moved values.
    """
    nearest_residual = rows.nn - rows.xn**2 / rows.xx
    has_residual = nearest_residual > 0
    if not has_residual.any():
        return 1.0
    return float(np.median((rows.residual / nearest_residual)[has_residual]))


def _recognise_rounding(study: ChannelStudy, profile: Profile, ratio: float) -> None:
    """Tells tuning, which moves no value far, from compensation, which leaves one column as it was rounded."""
    if profile.errors.steps <= TUNED_STEPS:
        study.result.rounding = "" if study.is_nearest else "tuning"
    elif np.nanmin(profile.columns.ee / profile.columns.nn) < BF16_RATIO:
        study.result.rounding = "compensation"
        study.result.is_doubtful = ratio < BF16_RATIO


def _find_wrong_channels(study: ChannelStudy, profile: Profile, usual_row_error: Array) -> None:
    errors, rows, columns = profile
    weight = study.check.candidate
    relative_error = math.sqrt(errors.ee / errors.xx)
    tolerance = min(GAIN_TOLERANCE + GAIN_TOLERANCE_PER_ERROR * relative_error, COMPENSATED_GAIN_TOLERANCE)
    if study.result.rounding == "compensation" or weight.groups:
        tolerance = COMPENSATED_GAIN_TOLERANCE
        # GPTQ zeroes a column whose input was always zero, and can load one with more error than it has weight.
        is_moved = (abs(columns.gains) < ZEROED_GAIN) | (columns.gain_error < SCALED_RATIO * columns.residual)
        columns = columns._replace(xe=np.where(is_moved, 0, columns.xe))
    row = _first_wrong_channel(rows, usual_row_error, len(columns.xx), tolerance)
    if row is not None:
        study.result.add(_wrong_gain(weight.name, f"row {row}", rows.gains[row]))
    column = _first_wrong_channel(columns, np.median(columns.ee), len(rows.xx), tolerance)
    if column is not None:
        study.result.add(_wrong_gain(weight.name, f"column {column}", columns.gains[column]))


def _first_wrong_channel(sums: ChannelSums, usual_error: Any, length: int, tolerance: float) -> int | None:
    """Finds a channel whose gain is off by more than the tolerance, than rounding explains, and than chance gives.

    `usual_error` is the squared error of a sound channel, and `length` is the number of values in one.
    """
    by_chance = STANDARD_ERRORS**2 * sums.residual / length
    is_certain = sums.gain_error > np.maximum(LOUD_RATIO * usual_error, by_chance)
    wrong = np.flatnonzero(is_certain & (abs(sums.gains - 1) > tolerance))
    return int(wrong[0]) if len(wrong) else None


def _wrong_gain(name: str, channel: str, gain: float) -> Finding:
    problem = f"its {channel} is {gain:.3g} times what the source implies"
    mend = "Check that this is its source, and convert it again"
    return Finding(FindingCode.CHANNEL_ERROR, name, problem, WRONG_WEIGHTS, mend)
