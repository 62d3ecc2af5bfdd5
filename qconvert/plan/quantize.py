"""Planning a quantization: what holds in any layout."""

from dataclasses import replace

from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.weight import weights_in
from qconvert.methods import method_for
from qconvert.plan.activations import with_activations
from qconvert.plan.assemble import assemble
from qconvert.plan.choice import choose_layout
from qconvert.plan.conversions import dropped_note
from qconvert.plan.operations import Copy, Operation, Quantize, Repack
from qconvert.plan.plan import Plan, UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.storage.checkpoint import SHARD_NUMBER


def plan_quantize(source: StoredModel, request: Request) -> Plan:
    return assemble(source, unsharded_quantize(source, request), request.max_shard_size)


def unsharded_quantize(source: StoredModel, request: Request) -> UnshardedPlan:
    if request.layout not in (None, DENSE, *WRITERS):
        raise InputError(f"There is no layout {request.layout!r}. Choose from {', '.join((*WRITERS, DENSE))}.")
    plan = choose_layout(source, request)
    same_form = plan.layout == source.reading.layout and not (
        request.max_shard_size or request.activations or request.kv_cache
    )
    if same_form and all(_only_moves(op, request) for op in plan.operations.kinds):
        raise InputError(
            f"{source.checkpoint.label} is in that scheme and layout already. Name another --scheme or --layout."
        )
    return finish(source, request, replace(plan, notes=[*plan.notes, *dropped_note(source, plan.operations)]))


def _only_moves(op: Operation, request: Request) -> bool:
    if isinstance(op, Repack) and op.target.scheme:
        return not request.scale_format or op.scale_format == weights_in(op.source)[0].scale_format
    return isinstance(op, Copy)


def finish(source: StoredModel, request: Request, plan: UnshardedPlan) -> UnshardedPlan:
    """Holds it to the targets, and adds what the scale rule and the calibration bring."""
    kinds = plan.operations.kinds
    for verdict in plan.verdicts:
        if verdict.engine in request.targets and not verdict.loads:
            raise InputError(f"--target {verdict.engine} is not met by the {plan.layout} layout. {verdict.reason}")
    for scheme, scale_format in {(op.scheme, op.scale_format) for op in kinds if isinstance(op, Quantize)}:
        method_for(scheme, scale_format, request.rule)  # refuses a rule that the scheme cannot follow
    operations, notes = with_activations(plan.operations, source, request)
    # Codes that are only moved have the error of the rule that chose them, and `verify` sets its limit by the stamp.
    moved, earlier = any(isinstance(op, Repack) for op in kinds), source.reading.stamp
    name, margin = (earlier.scale_rule, earlier.margin) if moved else (request.rule.name, request.rule.margin)
    method = earlier.method if moved and request.method == "rtn" else request.method
    stamp = replace(plan.stamp, scale_rule=name, margin=margin, method=method)
    notes = [*plan.notes, *notes, *source.model.notes]
    lone_shard = source.checkpoint.is_file and SHARD_NUMBER.search(source.checkpoint.shards[0].file)
    if lone_shard and any(isinstance(op, Quantize) and op.scheme.shares_scale for op in kinds):
        notes.append("This is one shard. Fused layers in other shards will not share its scales: convert the folder.")
    return replace(plan, operations=operations, stamp=stamp, notes=notes, rule=request.rule)
