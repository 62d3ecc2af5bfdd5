"""Planning a quantization: what holds in any layout."""

from dataclasses import replace

from qconvert.checkpoint.checkpoint import SHARD_NUMBER
from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.weight import weights_in
from qconvert.plan.assemble import assemble
from qconvert.plan.choice import best_drafter
from qconvert.plan.guidance import guided
from qconvert.plan.plan import Draft, Plan, Task
from qconvert.plan.reading_back import read_back
from qconvert.plan.request import Request
from qconvert.plan.source import Opened
from qconvert.schemes.scaling import scaling
from qconvert.targets import verdicts


def plan_quantize(source: Opened, request: Request) -> Plan:
    if request.layout not in (None, DENSE, *WRITERS):
        raise InputError(f"There is no layout {request.layout!r}. Choose from {', '.join((*WRITERS, DENSE))}.")
    draft = best_drafter(source, request).draft()
    same_form = draft.layout == source.reading.layout and not (request.max_shard_size or request.activations)
    if same_form and all(_only_moves(task, request) for task in draft.tasks):
        raise InputError(
            f"{source.checkpoint.label} is in that scheme and layout already. Name another --scheme or --layout."
        )
    return finish(source, request, draft)


def _only_moves(task: Task, request: Request) -> bool:
    widens = request.scale_format and task.scale_format != weights_in(task.source)[0].scale_format
    return task.action == "copy" or (task.action == "repack" and not widens)


def finish(source: Opened, request: Request, draft: Draft) -> Plan:
    found = verdicts(read_back(source, draft, request.tensor_parallel, source.checkpoint.is_file))
    for verdict in found:
        if verdict.engine in request.targets and not verdict.loads:
            raise InputError(f"--target {verdict.engine} is not met by the {draft.layout} layout. {verdict.reason}")
    for scheme, scale_format in {(task.scheme, task.scale_format) for task in draft.tasks if task.scale_set}:
        assert scheme and scale_format
        scaling(scheme, scale_format, request.rule)  # refuses a rule that the scheme cannot follow
    tasks, notes = guided(draft.tasks, source, request.rule, request.calibration)
    # Codes that are only moved have the error of the rule that chose them, and `verify` sets its limit by the stamp.
    moved, earlier = any(task.scale_format and not task.scale_set for task in tasks), source.reading.stamp
    name, margin = (earlier.scale_rule, earlier.margin) if moved else (request.rule.name, request.rule.margin)
    stamp = replace(draft.stamp, scale_rule=name, margin=margin)
    notes = [*draft.notes, *notes, *source.model.notes]
    lone_shard = source.checkpoint.is_file and SHARD_NUMBER.search(source.checkpoint.shards[0].file)
    if lone_shard and any(task.scale_set and task.scheme and task.scheme.shares_scale for task in tasks):
        notes.append("This is one shard. Fused layers in other shards will not share its scales: convert the folder.")
    return assemble(
        source, replace(draft, tasks=tasks, stamp=stamp, notes=notes), request.rule, found, request.max_shard_size
    )
