"""Judging the weights of a stored model, whose past is known only from its stamp and from its source's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from qconvert.checkpoint.contents import folder_of
from qconvert.checkpoint.submodels import open_submodels
from qconvert.checks.pairing import Pair, pair_submodels
from qconvert.checks.thresholds import Thresholds
from qconvert.checks.values.error_statistics import ErrorTotals
from qconvert.checks.values.value_judge import ValueJudge
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.json_documents import Json
from qconvert.io.origin import Folder, Origin
from qconvert.layouts.stamp import Stamp
from qconvert.models.roles import BY_DEFAULT, OPTIONAL
from qconvert.plan.source import StoredModel, roundings
from qconvert.plan.verification import Check, CheckBatch, plan_verify
from qconvert.report.joined_parts import named_findings
from qconvert.report.record import weight_row
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.weights.weight import Weight

_ROUNDABLE_ROLES = OPTIONAL | BY_DEFAULT
_NO_STAMP = Stamp()


@dataclass(frozen=True)
class PlannedPair:
    """A model beside its reference, with the plan for reading both."""

    pair: Pair
    batches: list[CheckBatch]
    unpaired_tensors: list[Finding]  # those that only one side has, or that have another shape in each


def plan_pair(pair: Pair) -> PlannedPair:
    batches, unpaired_tensors = plan_verify(pair.candidate, pair.reference)
    return PlannedPair(pair, batches, unpaired_tensors)


class JudgedModel(NamedTuple):
    """What the measurements of one model's weights come to."""

    rows: list[Json]
    totals: ErrorTotals
    findings: list[Finding]
    cache_findings: list[Finding]  # on the scales of the KV cache, which belong to no weight


def judge_pair(planned: PlannedPair, measurements: Iterator[Measurement], thresholds: Thresholds) -> JudgedModel:
    """Judges a model's weights. It takes from `measurements` one for each check of the plan, and leaves the rest."""
    candidate, reference = planned.pair
    reading = candidate.reading
    judge = ValueJudge(thresholds, reading.stamp, candidate.model, has_digests=bool(candidate.checkpoint.digests))
    is_stamped = reading.stamp != _NO_STAMP
    rows = []
    cache_findings = []
    for check, measurement in _in_stored_order(planned, measurements):
        weight = check.candidate
        if weight.name not in reading.weights:
            cache_findings += [finding for finding in measurement.findings if finding.code != FindingCode.DEAD_LAYER]
            continue
        history = set(candidate.history.get(weight.name, ()))
        row = weight_row(weight)
        if history and not weight.scheme:
            row["scheme"] = max(history)
        rows.append(row)
        source_history = roundings(reference, check.reference) if reference and check.reference else set()
        judge.add(
            row,
            check,
            measurement,
            earlier_schemes=_schemes_between(weight, history, source_history, is_stamped),
            may_differ=_may_be_rounded_elsewhere(weight, candidate, thresholds),
            is_direct=not source_history,
        )
    return JudgedModel(rows, judge.totals, judge.findings(), cache_findings)


def _in_stored_order(planned: PlannedPair, measurements: Iterator[Measurement]) -> list[tuple[Check, Measurement]]:
    """Pairs checks and measurements in the checkpoint's order. A batch's order keeps a weight beside its feeder."""
    checks: list[Check] = []
    for batch in planned.batches:
        checks += batch.checks
    measured = zip(checks, islice(measurements, len(checks)), strict=True)
    places = {name: place for place, name in enumerate(planned.pair.candidate.reading.weights)}
    return sorted(measured, key=lambda item: places.get(item[0].candidate.name, len(places)))


def _schemes_between(weight: Weight, history: set[str], source_history: set[str], is_stamped: bool) -> set[str]:
    """Returns the schemes whose rounding lies between a weight and its reference, other than the weight's own."""
    if not is_stamped or weight.scheme is None:
        return history - source_history
    # Our own output knows its past. A scheme that only the reference has been through makes the two siblings.
    schemes = history ^ source_history
    if weight.scheme_name in source_history:
        schemes.discard(weight.scheme_name)
    return schemes


def _may_be_rounded_elsewhere(weight: Weight, candidate: StoredModel, thresholds: Thresholds) -> bool:
    """Whether an unquantized model's layer may hold another tool's rounding, which needs a limit from the user."""
    if thresholds.max_error is None or weight.scheme or candidate.reading.reader:
        return False
    return candidate.model.role(weight.name) in _ROUNDABLE_ROLES


def judge_submodels(
    submodels: Mapping[str, PlannedPair], measurements: Iterator[Measurement], thresholds: Thresholds
) -> list[Finding]:
    """Returns the findings on the submodels, which are given by the names of their files. They have no rows."""
    findings = []
    for file, planned in submodels.items():
        judged = judge_pair(planned, measurements, thresholds)
        findings += named_findings(folder_of(file) or f"{file}/", [*planned.unpaired_tensors, *judged.findings])
    return findings


def scan_copied_submodels(
    output: Path,
    copies: Sequence[str],
    measure: Callable[[list[CheckBatch], Origin], list[Measurement]],
    thresholds: Thresholds,
) -> list[Finding]:
    """Returns what `verify --against` would find in the submodels that a conversion has copied into `output`.

    They are the source's own files, so only the copies are read, and the source is not fetched again.
    """
    origin = Folder(output)
    pairs = pair_submodels(open_submodels(origin, copies), None)
    submodels = {file: plan_pair(pair) for file, pair in pairs.items()}
    batches = []
    for planned in submodels.values():
        batches += planned.batches
    findings = judge_submodels(submodels, iter(measure(batches, origin)), thresholds)
    return [finding for finding in findings if finding.code != FindingCode.DEAD_LAYER]  # the source's is zero too
