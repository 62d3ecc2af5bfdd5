"""From a plan to jobs. The planned output is first read back as a loader would read it, and audited.

Verification then decodes each weight as its layout's reader finds it, not as the writer meant it.
"""

from collections.abc import Sequence

from qconvert.audit.completeness import audit_experts
from qconvert.audit.weights import audit_weights
from qconvert.errors import Finding, InputError
from qconvert.layouts.reading import Reading
from qconvert.layouts.weight import oriented
from qconvert.models.model import Model
from qconvert.plan.plan import WAVE_BYTES, WAVE_TASKS, Check, Job, Plan, Wave
from qconvert.plan.reading_back import reading_of
from qconvert.plan.sharding import Unit, batches, extents_of, source_size


def schedule(plan: Plan) -> tuple[list[Job], list[Finding]]:
    each = [shard.metadata for shard in plan.shards]
    written = reading_of(plan.tasks, plan.config, plan.side_configs, each, plan.hints).whole()
    jobs = [
        Job(shard, [_wave(plan, units, written) for units in batches(shard.units, _cost, WAVE_BYTES)], plan.rule)
        for shard in plan.shards
    ]
    model = Model(plan.config, {name: weight.shape for name, weight in written.weights.items()})
    whole = not plan.source.is_file
    return jobs, [*audit_weights(written, model, whole), *(audit_experts(model, False) if whole else ())]


def _cost(unit: Unit) -> int:
    return max(source_size(unit), len(unit) * WAVE_BYTES // WAVE_TASKS)


def _wave(plan: Plan, units: Sequence[Unit], written: Reading) -> Wave:
    tasks, checks = [task for unit in units for task in unit], []
    for task in tasks:
        if task.target.name not in written.weights:
            raise InputError(
                f"Loaders would take {task.target.name} for a part of a quantized layer. --skip that layer."
            )
        found = oriented(written.weights[task.target.name], task.target.transposed)
        found = task.target if found == task.target else found  # one copy is enough to keep
        checks.append(Check(found, task.source, block_rows=task.block_rows))
    return Wave(tasks, checks, extents_of(plan.source, (weight for task in tasks for weight in task.needs)))
