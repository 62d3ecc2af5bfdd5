"""Finding the factors by which another tool rescaled a weight's channels.

SmoothQuant and AWQ rescale a layer's columns, and divide a norm, or the rows of the layer before (its feeder), by the
same factors. The factors are taken from there, so the error that remains is small only if they cancel.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from qconvert.backends.base import Array
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Store
from qconvert.plan.verification import Check, Rescaling
from qconvert.runtime.measure.channel_errors import WRONG_WEIGHTS, ChannelStudy, ChannelSums
from qconvert.runtime.tiles.small_tensors import read_numbers
from qconvert.weights.weight import Weight

MOST_BIAS_ERROR = 0.03  # the relative error of a rescaled bias, once its factors are taken out
MOST_ERROR_LEFT = 0.99  # a feeder's factors are accepted if they leave less than this share of the squared error


def find_rescalings(studies: Mapping[str, ChannelStudy]) -> None:
    """Gives each study the factors that explain its weight, or a finding if a norm was rescaled and it was not."""
    rescalable = [(study, study.check.rescaling) for study in studies.values() if study.check.rescaling]
    feeder_names = {rescaling.feeder for _, rescaling in rescalable}
    for study, rescaling in rescalable:
        _try_norm_factors(study, rescaling, is_feeder=study.check.candidate.name in feeder_names)
    for study, rescaling in rescalable:
        feeder = studies.get(rescaling.feeder)
        if feeder and not (study.is_nearest and feeder.is_nearest):
            _try_feeder_factors(study, rescaling, feeder)


def _try_norm_factors(study: ChannelStudy, rescaling: Rescaling, is_feeder: bool) -> None:
    """If the norm before the weight was rescaled, the weight's columns must have been too."""
    if rescaling.norm is None:
        return
    factors = _norm_factors(study.stores, rescaling.norm, rescaling.gain_offset)
    if factors is None:
        return
    before = study.profile()
    after = study.try_column_factors(factors)
    # A feeder's rows may be rescaled too, by factors that are not known yet, so their gains are left out.
    fits_feeder_better = is_feeder and after.rows.residual.sum() < before.rows.residual.sum()
    if after.errors.ee < before.errors.ee or fits_feeder_better:
        study.accept_column_factors(factors, after)
        _account_for_vectors(study, rescaling, 1 / np.where(factors == 0, 1, factors))
    else:
        study.result.add(_unmatched(rescaling.norm.candidate.name, study.check.candidate.name))


def _try_feeder_factors(study: ChannelStudy, rescaling: Rescaling, feeder: ChannelStudy) -> None:
    """Takes the gains of the feeder's rows as a rescaling, if their inverses explain the weight's columns."""
    columns = study.check.candidate.geometry[2]
    row_factors, column_factors = _feeder_factors(feeder.profile().rows, rescaling.head_size, columns)
    after = study.try_column_factors(column_factors)
    if after.errors.ee < MOST_ERROR_LEFT * study.profile().errors.ee:
        study.accept_column_factors(column_factors, after)
        feeder.accept_row_factors(row_factors)
        _account_for_vectors(study, rescaling, row_factors)


def _read_vectors(stores: Sequence[Store], check: Check) -> tuple[Array, Array]:
    """Returns a norm's or a bias's values in the candidate, and in the source."""
    assert isinstance(check.reference, Weight)
    return read_numbers(stores[0], check.candidate.data.tensor), read_numbers(stores[1], check.reference.data.tensor)


def _norm_factors(stores: Sequence[Store], norm: Check, gain_offset: float) -> Array | None:
    """Returns what the norm's gains were divided by, or None if they are the source's or are no rescaling of those.

    A channel that both shut off has the factor zero.
    """
    candidate, source = _read_vectors(stores, norm)
    candidate_gains = candidate + np.float32(gain_offset)
    source_gains = source + np.float32(gain_offset)
    is_shut = (candidate_gains == 0) & (source_gains == 0)
    factors = np.where(is_shut, 1, source_gains / candidate_gains)
    is_rescaling = ((factors > 0) & np.isfinite(factors)).all()
    if not is_rescaling or (factors == 1).all():
        return None
    return np.where(is_shut, 0, factors)


def _feeder_factors(row_sums: ChannelSums, head_size: int, columns: int) -> tuple[Array, Array]:
    """Returns the factors of a feeder's rows, and of the columns that they feed.

    The rows tell them best, since each has separate scales.
    """
    row_factors = np.where(row_sums.gains > 0, row_sums.gains, 1)
    row_factors[: max(len(row_factors) - columns, 0)] = 1  # the other projections of a fused layer
    heads = row_factors[-columns:].reshape(-1, head_size or columns)
    column_factors = 1 / heads.repeat(columns // heads.size, axis=0).reshape(-1)
    return row_factors, column_factors


def _account_for_vectors(study: ChannelStudy, rescaling: Rescaling, factors: Array) -> None:
    """Notes that the rescaling explains why its norm and bias differ, and holds the bias to the same factors.

    `factors` are those by which the norm, or the feeder's rows, were multiplied.
    """
    if rescaling.bias:
        candidate, source = _read_vectors(study.stores, rescaling.bias)
        matches = np.linalg.norm(candidate / factors - source) <= MOST_BIAS_ERROR * np.linalg.norm(source)
        if not matches:
            study.result.add(_unmatched(study.check.candidate.name, rescaling.bias.candidate.name))
    study.result.explains = [vector.candidate.name for vector in (rescaling.norm, rescaling.bias) if vector]


def _unmatched(changed: str, unchanged: str) -> Finding:
    return Finding(
        FindingCode.RESCALING,
        changed,
        problem=f"it differs from the source, and {unchanged} is not rescaled to match",
        effect=WRONG_WEIGHTS,
        mend="Convert the model again, with all that a norm feeds rescaled",
    )
