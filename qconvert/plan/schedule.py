"""From a plan to jobs. The planned output is first read back as a loader would read it.

Verification then decodes each weight as its layout's reader finds it, not as the writer meant it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, islice

from qconvert.errors import InputError
from qconvert.io.store import Extent
from qconvert.layouts.reading import Reading
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.files.sharding import batches, extents_of, source_size
from qconvert.plan.operations import Operation
from qconvert.plan.reading_back import reading_of
from qconvert.plan.records import Plan, PlannedShard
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
        return Check(self.as_read.get(op.target.name, op.target), op.source)

    @property
    def count(self) -> int:
        return len(self.operations)

    @cached_property
    def size(self) -> int:
        return sum(self.operations.each(lambda op: Check(op.target, op.source).size))


@dataclass(frozen=True)
class Job:
    """The making of one shard. It depends on no other, and can be pickled and run anywhere."""

    shard: PlannedShard
    batches: Sequence[Batch]


def schedule(plan: Plan) -> tuple[list[Job], Reading]:
    """And the output as it reads back. Jobs hold operations by kind, so they take little memory until they run."""
    operations, metadata = [op for shard in plan.shards for op in shard.contents], [s.metadata for s in plan.shards]
    written = reading_of(operations, plan.config, plan.side_configs, metadata, plan.hints).whole()
    jobs, left = [], iter(operations)
    for shard in plan.shards:
        units, start, own = (list(islice(left, len([*unit]))) for _, unit in groupby(shard.unit_keys)), 0, []
        for some in batches(units, _cost, BATCH_BYTES):
            made = [op for unit in some for op in unit]
            extents = extents_of(plan.source, (weight for op in made for weight in op.inputs))
            own.append(Batch(shard.contents.at(range(start, start + len(made))), _misread(made, written), extents))
            start += len(made)
        jobs.append(Job(shard, own))
    return jobs, written


def _cost(unit: list[Operation]) -> int:
    return max(source_size(unit), len(unit) * BATCH_BYTES // BATCH_WEIGHTS)


def _misread(operations: Sequence[Operation], written: Reading) -> dict[str, Weight]:
    found = {}
    for target in (op.target for op in operations):
        if target.name not in written.weights:
            raise InputError(f"Loaders would take {target.name} for a part of a quantized layer. --skip that layer.")
        if (weight := oriented(written.weights[target.name], target.transposed)) != target:
            found[target.name] = weight
    return found
