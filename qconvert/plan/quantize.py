"""Planning a quantization: what holds in any layout."""

from dataclasses import replace

from qconvert.engines import verdicts
from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.weight import weights_in
from qconvert.methods import method_for
from qconvert.plan.activations import with_activations
from qconvert.plan.assemble import assemble
from qconvert.plan.choice import best_drafter
from qconvert.plan.operations import Copy, Operation, Quantize, Repack
from qconvert.plan.plan import Plan, UnshardedPlan
from qconvert.plan.reading_back import read_back
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.storage.checkpoint import SHARD_NUMBER


def plan_quantize(source: StoredModel, request: Request) -> Plan:
    if request.layout not in (None, DENSE, *WRITERS):
        raise InputError(f"There is no layout {request.layout!r}. Choose from {', '.join((*WRITERS, DENSE))}.")
    draft = best_drafter(source, request).draft()
    same_form = draft.layout == source.reading.layout and not (request.max_shard_size or request.activations)
    if same_form and all(_only_moves(op, request) for op in draft.operations):
        raise InputError(
            f"{source.checkpoint.label} is in that scheme and layout already. Name another --scheme or --layout."
        )
    return finish(source, request, draft)


def _only_moves(op: Operation, request: Request) -> bool:
    if isinstance(op, Repack) and op.target.scheme:
        return not request.scale_format or op.scale_format == weights_in(op.source)[0].scale_format
    return isinstance(op, Copy)


def finish(source: StoredModel, request: Request, draft: UnshardedPlan) -> Plan:
    found = verdicts(read_back(source, draft, request.tensor_parallel, source.checkpoint.is_file))
    for verdict in found:
        if verdict.engine in request.targets and not verdict.loads:
            raise InputError(f"--target {verdict.engine} is not met by the {draft.layout} layout. {verdict.reason}")
    for scheme, scale_format in {(op.scheme, op.scale_format) for op in draft.operations if isinstance(op, Quantize)}:
        method_for(scheme, scale_format, request.rule)  # refuses a rule that the scheme cannot follow
    operations, notes = with_activations(draft.operations, source, request.rule, request.calibration)
    # Codes that are only moved have the error of the rule that chose them, and `verify` sets its limit by the stamp.
    moved, earlier = any(isinstance(op, Repack) for op in operations), source.reading.stamp
    name, margin = (earlier.scale_rule, earlier.margin) if moved else (request.rule.name, request.rule.margin)
    stamp = replace(draft.stamp, scale_rule=name, margin=margin)
    notes = [*draft.notes, *notes, *source.model.notes]
    lone_shard = source.checkpoint.is_file and SHARD_NUMBER.search(source.checkpoint.shards[0].file)
    if lone_shard and any(isinstance(op, Quantize) and op.scheme.shares_scale for op in operations):
        notes.append("This is one shard. Fused layers in other shards will not share its scales: convert the folder.")
    return assemble(
        source,
        replace(draft, operations=operations, stamp=stamp, notes=notes),
        request.rule,
        found,
        request.max_shard_size,
    )
