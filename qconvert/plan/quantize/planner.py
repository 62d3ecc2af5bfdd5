"""Planning a quantization: what holds in any layout."""

from dataclasses import replace

from qconvert.checkpoint.contents import SHARD_NUMBER
from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.stamp import Stamp
from qconvert.plan.files.assemble import assemble
from qconvert.plan.method_traits import MethodTraits
from qconvert.plan.operation_choice import dropped_note
from qconvert.plan.operations import Copy, Operation, Quantize, Repack
from qconvert.plan.quantize.activations import with_activations
from qconvert.plan.quantize.default_scale_rule import with_best_rule
from qconvert.plan.quantize.layout_choice import choose_layout
from qconvert.plan.records import Plan, UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import weights_in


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
    """Whether the operation leaves its weight in the scheme, and with the scales, that it has."""
    if not (isinstance(op, Repack) and op.target.scheme):
        return isinstance(op, Copy)
    held = weights_in(op.source)[0]
    if held.scheme_name != op.target.scheme_name:
        return False
    return not request.scale_format or op.scale_format == held.scale_format


def finish(source: StoredModel, request: Request, plan: UnshardedPlan) -> UnshardedPlan:
    """Holds it to the targets, and adds what the scale rule and the calibration bring."""
    kinds = plan.operations.kinds
    for verdict in plan.verdicts:
        if verdict.engine in request.targets and not verdict.loads:
            raise InputError(f"--target {verdict.engine} is not met by the {plan.layout} layout. {verdict.reason}")
    operations, rule = plan.operations, request.rule
    # A search would give up the headroom that a margin asks for.
    if request.picks_rule and not rule.margin:
        operations, rule = with_best_rule(operations, source)
    operations, notes = with_activations(operations, source, replace(request, rule=rule))
    stamp = _stamped(plan, source, rule, request.method)
    notes = [*plan.notes, *notes, *source.model.notes]
    lone_shard = source.checkpoint.is_file and SHARD_NUMBER.search(source.checkpoint.shards[0].file)
    if lone_shard and any(isinstance(op, Quantize) and op.scheme.shares_scale for op in kinds):
        notes.append("This is one shard. Fused layers in other shards will not share its scales: convert the folder.")
    return replace(plan, operations=operations, stamp=stamp, notes=notes, rule=rule)


def _stamped(plan: UnshardedPlan, source: StoredModel, rule: ScaleRule, method: MethodTraits) -> Stamp:
    """The plan's stamp, with how its codes were chosen. `verify` sets its limits by that.

    Codes that are only moved have the error of the rule and the method that first chose them.
    """
    if not any(isinstance(op, Repack) for op in plan.operations.kinds):
        return replace(plan.stamp, scale_rule=rule.name, margin=rule.margin, method=method.name)
    earlier = source.reading.stamp
    return replace(
        plan.stamp,
        scale_rule=rule.name if earlier.scale_rule == "max" else earlier.scale_rule,
        margin=earlier.margin,
        method=method.name if method.runs_model else earlier.method,
    )
