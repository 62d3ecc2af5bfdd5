"""Checking several checkpoints against one source, each part of which is fetched once for all of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

from qconvert.backends.select import Device
from qconvert.io.origin import Origin, unchanging
from qconvert.io.store import Extent
from qconvert.plan.files.sharding import batches
from qconvert.plan.verification import BATCH_BYTES, Check, CheckBatch
from qconvert.runtime.local_jobs import Advance, run_batch
from qconvert.runtime.measure.errors_against_source import Measurement
from qconvert.runtime.pool import Pool
from qconvert.weights.weight import View, weights_in


def run_comparison(
    plans: Sequence[Sequence[CheckBatch]],
    candidates: Sequence[Origin],
    reference: Origin,
    device: Device,
    advance: Advance | None,
) -> list[list[Measurement]]:
    """Each candidate's measurements, in the order of its own plan."""
    rounds, found = _rounds(plans), dict[int, Measurement]()
    with unchanging(reference, *candidates), ExitStack() as stack:
        pool = stack.enter_context(Pool(device, advance))
        shared = [[*dict.fromkeys(extent for batch in each for extent in batch.reference_extents)] for each in rounds]
        sources = stack.enter_context(closing(reference.stream(shared, None)))
        own = [
            stack.enter_context(closing(origin.stream([each[number].candidate_extents for each in rounds], None)))
            for number, origin in enumerate(candidates)
        ]
        for each, source in zip(rounds, sources, strict=False):
            for batch, stores in zip(each, own, strict=True):
                found |= zip(map(id, batch.checks), run_batch(pool, (next(stores), source), batch), strict=True)
    return [[found[id(check)] for batch in plan for check in batch.checks] for plan in plans]


class _Item(NamedTuple):
    candidate: int
    check: Check
    ours: list[Extent]
    theirs: list[Extent]


def _rounds(plans: Sequence[Sequence[CheckBatch]]) -> list[list[CheckBatch]]:
    """A batch of each candidate's in every round. Checks that read the same tensor of the source share a round."""
    leaders, items = dict[Extent, Extent](), list[_Item]()

    def leader(extent: Extent) -> Extent:
        while (above := leaders.get(extent, extent)) != extent:
            extent = above
        return extent

    for number, batch in ((number, batch) for number, plan in enumerate(plans) for batch in plan):
        ours, theirs = ({e.name: e for e in side} for side in (batch.candidate_extents, batch.reference_extents))
        references = {check.candidate.name: check.reference for check in batch.checks}
        for check in batch.checks:
            read = _extents(theirs, (each.reference for each in check.with_vectors))
            items.append(_Item(number, check, _extents(ours, (each.candidate for each in check.with_vectors)), read))
            feeder = references.get(check.rescaling.feeder) if check.rescaling else None
            for extent in (*read, *_extents(theirs, [feeder])) if read else ():
                leaders[leader(extent)] = leader(read[0])
    groups = defaultdict[Extent, list[_Item]](list)
    for item in items:
        groups[leader(item.theirs[0]) if item.theirs else item.ours[0]].append(item)
    ordered = (groups[key] for key in sorted(groups, key=lambda extent: (extent.file, extent.offset)))
    return [
        [_batch([item for group in some for item in group if item.candidate == n]) for n in range(len(plans))]
        for some in batches(ordered, lambda group: sum(item.check.size for item in group), BATCH_BYTES * len(plans))
    ]


def _batch(items: Sequence[_Item]) -> CheckBatch:
    ours, theirs = (e for item in items for e in item.ours), (e for item in items for e in item.theirs)
    return CheckBatch([item.check for item in items], [*dict.fromkeys(ours)], [*dict.fromkeys(theirs)])


def _extents(known: Mapping[str, Extent], views: Iterable[View | None]) -> list[Extent]:
    return [known[tensor.name] for view in views if view for weight in weights_in(view) for tensor in weight.tensors]
