"""Checking several checkpoints against one source, each part of which is fetched once for all of them.

The work goes in rounds. A round has one batch for each candidate, and those batches read the same part of the source.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from typing import NamedTuple

from qconvert.backends.select import Device
from qconvert.io.origin import Origin, unchanging
from qconvert.io.store import Extent
from qconvert.plan.files.sharding import batches
from qconvert.plan.verification import BATCH_BYTES, Check, CheckBatch
from qconvert.runtime.local_jobs import run_batch
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.pool import Advance, Pool
from qconvert.weights.weight import View, weights_in


class _LocatedCheck(NamedTuple):
    """One candidate's check, with the tensors that it reads."""

    candidate_number: int
    check: Check
    candidate_extents: list[Extent]
    reference_extents: list[Extent]
    feeder_extents: list[Extent]  # the source's, for a weight that may have been rescaled together with this one


class _LinkedExtents:
    """Sets of the source's tensors that must be fetched in one round. One member stands for each set."""

    def __init__(self) -> None:
        self._parents: dict[Extent, Extent] = {}

    def representative(self, extent: Extent) -> Extent:
        while (parent := self._parents.get(extent, extent)) != extent:
            extent = parent
        return extent

    def link(self, extents: Sequence[Extent]) -> None:
        """Joins the sets of all these tensors into that of the first."""
        for extent in extents:
            self._parents[self.representative(extent)] = self.representative(extents[0])


def run_comparison(
    plans: Sequence[Sequence[CheckBatch]],
    candidates: Sequence[Origin],
    reference: Origin,
    device: Device,
    advance: Advance | None,
) -> list[list[Measurement]]:
    """Returns each candidate's measurements, in the order of the checks in its plan."""
    rounds = _plan_rounds(plans)
    by_check_id: dict[int, Measurement] = {}
    with unchanging(reference, *candidates), Pool(device, advance) as pool, ExitStack() as stack:
        source_extents = [_distinct(batch.reference_extents for batch in round_batches) for round_batches in rounds]
        sources = stack.enter_context(closing(reference.stream(source_extents, None)))
        streams = []
        for number, origin in enumerate(candidates):
            extents = [round_batches[number].candidate_extents for round_batches in rounds]
            streams.append(stack.enter_context(closing(origin.stream(extents, None))))
        for round_batches, source in zip(rounds, sources, strict=False):
            for batch, stream in zip(round_batches, streams, strict=True):
                results = run_batch(pool, (next(stream), source), batch)
                for check, result in zip(batch.checks, results, strict=True):
                    by_check_id[id(check)] = result
    measurements = []
    for plan in plans:
        checks = chain.from_iterable(batch.checks for batch in plan)
        measurements.append([by_check_id[id(check)] for check in checks])
    return measurements


def _plan_rounds(plans: Sequence[Sequence[CheckBatch]]) -> list[list[CheckBatch]]:
    """Regroups the plans' checks into rounds, so that those that read the same tensor of the source share one."""
    located: list[_LocatedCheck] = []
    for number, plan in enumerate(plans):
        for batch in plan:
            located += _locate_checks(number, batch)
    rounds = []
    for groups in batches(_group_by_source(located), _size_of_group, BATCH_BYTES * len(plans)):
        by_candidate: list[list[_LocatedCheck]] = [[] for _ in plans]
        for item in chain.from_iterable(groups):
            by_candidate[item.candidate_number].append(item)
        rounds.append([_as_batch(items) for items in by_candidate])
    return rounds


def _locate_checks(candidate_number: int, batch: CheckBatch) -> Iterator[_LocatedCheck]:
    in_candidate = {extent.name: extent for extent in batch.candidate_extents}
    in_reference = {extent.name: extent for extent in batch.reference_extents}
    references = {check.candidate.name: check.reference for check in batch.checks}
    for check in batch.checks:
        feeder = references.get(check.rescaling.feeder) if check.rescaling else None
        yield _LocatedCheck(
            candidate_number,
            check,
            candidate_extents=_extents_of([member.candidate for member in check.with_vectors], in_candidate),
            reference_extents=_extents_of([member.reference for member in check.with_vectors], in_reference),
            feeder_extents=_extents_of([feeder], in_reference),
        )


def _group_by_source(located: Sequence[_LocatedCheck]) -> list[list[_LocatedCheck]]:
    """Groups the checks that share tensors of the source, in the order of those tensors in its files."""
    linked = _LinkedExtents()
    for item in located:
        if item.reference_extents:
            linked.link(item.reference_extents + item.feeder_extents)
    groups: dict[Extent, list[_LocatedCheck]] = defaultdict(list)
    for item in located:
        if item.reference_extents:
            groups[linked.representative(item.reference_extents[0])].append(item)
        else:
            groups[item.candidate_extents[0]].append(item)
    in_file_order = sorted(groups, key=lambda extent: (extent.file, extent.offset))
    return [groups[extent] for extent in in_file_order]


def _size_of_group(group: Sequence[_LocatedCheck]) -> int:
    return sum(item.check.size for item in group)


def _as_batch(items: Sequence[_LocatedCheck]) -> CheckBatch:
    return CheckBatch(
        checks=[item.check for item in items],
        candidate_extents=_distinct(item.candidate_extents for item in items),
        reference_extents=_distinct(item.reference_extents for item in items),
    )


def _distinct(lists: Iterable[Iterable[Extent]]) -> list[Extent]:
    """Joins the lists, keeping the first of equal extents."""
    return list(dict.fromkeys(chain.from_iterable(lists)))


def _extents_of(views: Iterable[View | None], by_name: Mapping[str, Extent]) -> list[Extent]:
    extents = []
    for view in views:
        if view is None:
            continue
        for weight in weights_in(view):
            extents += [by_name[tensor.name] for tensor in weight.tensors]
    return extents
