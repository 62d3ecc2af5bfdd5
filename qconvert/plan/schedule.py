"""From a plan to jobs. The planned output is first read back as a loader would read it, and audited.

Verification then decodes each weight as its layout's reader finds it, not as the writer meant it.
"""

from collections.abc import Sequence

from qconvert.errors import InputError
from qconvert.layouts.reading import Reading
from qconvert.layouts.weight import oriented
from qconvert.plan.operations import Operation
from qconvert.plan.plan import BATCH_BYTES, BATCH_WEIGHTS, Batch, Check, Job, Plan
from qconvert.plan.reading_back import reading_of
from qconvert.plan.sharding import batches, extents_of, source_size


def schedule(plan: Plan) -> tuple[list[Job], Reading]:
    """And the output as it reads back."""
    each = [shard.metadata for shard in plan.shards]
    written = reading_of(plan.operations, plan.config, plan.side_configs, each, plan.hints).whole()
    jobs = [
        Job(shard, [_batch(plan, units, written) for units in batches(shard.units, _cost, BATCH_BYTES)])
        for shard in plan.shards
    ]
    return jobs, written


def _cost(unit: list[Operation]) -> int:
    return max(source_size(unit), len(unit) * BATCH_BYTES // BATCH_WEIGHTS)


def _batch(plan: Plan, units: Sequence[list[Operation]], written: Reading) -> Batch:
    operations, checks = [op for unit in units for op in unit], []
    for op in operations:
        if op.target.name not in written.weights:
            raise InputError(f"Loaders would take {op.target.name} for a part of a quantized layer. --skip that layer.")
        found = oriented(written.weights[op.target.name], op.target.transposed)
        found = op.target if found == op.target else found  # one copy is enough to keep
        checks.append(Check(found, op.source))
    return Batch(operations, checks, extents_of(plan.source, (weight for op in operations for weight in op.inputs)))
