"""From a plan to jobs. The planned output is first read back as a loader would read it.

Verification then decodes each weight as its layout's reader finds it, not as the writer meant it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice
from operator import itemgetter

from qconvert.errors import InputError
from qconvert.io.store import Extent
from qconvert.layouts.reading import Reading
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.files.sharding import batches, extents_of, source_size
from qconvert.plan.operations import Operation
from qconvert.plan.planned_output import Plan, PlannedShard
from qconvert.plan.reading_back import reading_of
from qconvert.plan.verification import BATCH_BYTES, BATCH_WEIGHTS, Check
from qconvert.weights.derived import oriented
from qconvert.weights.weight import Weight


@dataclass(frozen=True)
class Batch:
    """Operations that are measured, converted and verified together."""

    operations: Operations
    as_read: dict[str, Weight]  # each target that the layout's reader finds otherwise than it was planned
    extents: Sequence[Extent]  # all that it reads of the source

    def check_of(self, op: Operation) -> Check:
        """Returns the comparison of the operation's target, as a loader will read it, with its source."""
        return Check(self.as_read.get(op.target.name, op.target), op.source)

    @property
    def count(self) -> int:
        return len(self.operations)

    @cached_property
    def size(self) -> int:
        """The bytes that the batch counts for in progress."""
        sizes = self.operations.each(lambda operation: Check(operation.target, operation.source).size)
        return sum(sizes)


@dataclass(frozen=True)
class Job:
    """The making of one shard. It depends on no other, and can be pickled and run anywhere."""

    shard: PlannedShard
    batches: Sequence[Batch]


def schedule(plan: Plan) -> tuple[list[Job], Reading]:
    """Returns a job for each shard, and the planned output as its layout's reader finds it.

    Jobs hold their operations by kind, so they take little memory until they run.
    """
    # What outlives this function is made first. Made among the targets, it would keep their memory from being freed.
    cuts_by_shard = [_cuts(plan, shard) for shard in plan.shards]
    targets = [target for shard in plan.shards for target in shard.contents.targets()]
    metadata = [shard.metadata for shard in plan.shards]
    written = reading_of(targets, plan.config, plan.side_configs, metadata, plan.hints).whole()
    remaining = iter(targets)
    jobs = []
    for shard, cuts in zip(plan.shards, cuts_by_shard, strict=True):
        job_batches = []
        for operations, extents in cuts:
            as_read = _read_otherwise(islice(remaining, len(operations)), written)
            job_batches.append(Batch(operations, as_read, extents))
        jobs.append(Job(shard, job_batches))
    return jobs, written


def _cuts(plan: Plan, shard: PlannedShard) -> list[tuple[Operations, list[Extent]]]:
    """Cuts a shard's operations into batches, with each unit whole, and returns each with what it reads."""
    cuts = []
    start = 0
    for units in batches(_units(shard), _cost, BATCH_BYTES):
        batched = list(chain.from_iterable(units))
        inputs = chain.from_iterable(operation.inputs for operation in batched)
        extents = extents_of(plan.source, inputs)
        stop = start + len(batched)
        contents = shard.contents.at(range(start, stop))
        cuts.append((contents, extents))
        start = stop
    return cuts


def _units(shard: PlannedShard) -> Iterator[list[Operation]]:
    """Yields the runs of operations that must go into one batch."""
    keyed = zip(shard.unit_keys, shard.contents, strict=True)
    for _, run in groupby(keyed, key=itemgetter(0)):
        yield [operation for _, operation in run]


def _cost(unit: list[Operation]) -> int:
    """Returns a unit's share of a batch, in bytes. A small weight counts for more, which caps the weights in one."""
    least = len(unit) * BATCH_BYTES // BATCH_WEIGHTS
    return max(source_size(unit), least)


def _read_otherwise(targets: Iterable[Weight], written: Reading) -> dict[str, Weight]:
    """Returns the targets that the layout's reader finds otherwise than they were planned, as it finds them."""
    differing = {}
    for target in targets:
        if target.name not in written.weights:
            raise InputError(f"Loaders would take {target.name} for a part of a quantized layer. --skip that layer.")
        as_read = oriented(written.weights[target.name], target.transposed)
        if as_read != target:
            differing[target.name] = as_read
    return differing
