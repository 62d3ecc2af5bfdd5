"""Planning a quantization: the steps that hold in any layout."""

from collections.abc import Sequence
from dataclasses import replace

from qconvert.checkpoint.contents import SHARD_NUMBER
from qconvert.engines import ENGINES, Verdict
from qconvert.engines.registry import RUNNABLE
from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.stamp import Stamp
from qconvert.plan.files.assemble import assemble
from qconvert.plan.method_traits import MethodTraits
from qconvert.plan.operation_choice import dropped_note
from qconvert.plan.operations import Copy, Operation, Quantize, Repack
from qconvert.plan.planned_output import Plan, UnshardedPlan
from qconvert.plan.quantize.activations import with_activations
from qconvert.plan.quantize.default_scale_rule import with_best_rule
from qconvert.plan.quantize.layout_choice import choose_layout
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import weights_in

_SINGLE_SHARD_NOTE = "This is one shard. Fused layers in other shards will not share its scales: convert the folder."


def plan_quantize(source: StoredModel, request: Request) -> Plan:
    """Returns the whole plan of a quantization: an operation for each weight, and the shards that hold them."""
    return assemble(source, unsharded_quantize(source, request), request.max_shard_size)


def unsharded_quantize(source: StoredModel, request: Request) -> UnshardedPlan:
    """Returns the plan of a quantization, before its operations are given to shards."""
    layouts = [*WRITERS, DENSE]
    if request.layout is not None and request.layout not in layouts:
        raise InputError(f"There is no layout {request.layout!r}. Choose from {', '.join(layouts)}.")
    plan = choose_layout(source, request)
    if _changes_nothing(source, request, plan):
        raise InputError(
            f"{source.checkpoint.label} is in that scheme and layout already. Name another --scheme or --layout."
        )
    notes = [*plan.notes, *dropped_note(source, plan.operations)]
    return finish(source, request, replace(plan, notes=notes))


def _changes_nothing(source: StoredModel, request: Request, plan: UnshardedPlan) -> bool:
    if plan.layout != source.reading.layout or request.max_shard_size or request.activations or request.kv_cache:
        return False
    return all(_only_moves(op, request) for op in plan.operations.kinds)


def _only_moves(op: Operation, request: Request) -> bool:
    """Whether the operation leaves its weight in the scheme, and with the scales, that it has."""
    if not (isinstance(op, Repack) and op.target.scheme):
        return isinstance(op, Copy)
    weight = weights_in(op.source)[0]
    if weight.scheme_name != op.target.scheme_name:
        return False
    return not request.scale_format or op.scale_format == weight.scale_format


def finish(source: StoredModel, request: Request, plan: UnshardedPlan) -> UnshardedPlan:
    """Holds a plan to the targets, and adds what the scale rule and the calibration bring."""
    _require_targets(plan, request)
    operations = plan.operations
    rule = request.rule
    if request.picks_rule and not rule.margin:  # a search would give up the headroom that a margin asks for
        operations, rule = with_best_rule(operations, source)
    operations, activation_notes = with_activations(operations, source, replace(request, rule=rule))
    notes = [*plan.notes, *activation_notes, *source.model.notes]
    if _is_single_shard(source) and _shares_scales(plan):
        notes.append(_SINGLE_SHARD_NOTE)
    stamp = _stamped(plan, source, rule, request.method)
    return replace(plan, operations=operations, stamp=stamp, notes=notes, rule=rule)


def _require_targets(plan: UnshardedPlan, request: Request) -> None:
    """Raises InputError for the targets that do not load the plan, which is the best of all the layouts'."""
    unmet = []
    for verdict in plan.verdicts:
        is_left_to_run = verdict.loads in request.left_to_run.get(verdict.engine, ())
        if verdict.engine in request.targets and not verdict.loads and not is_left_to_run:
            unmet.append(verdict)
    if not unmet:
        return
    problems = [f"--target {each.engine} is not met by the {plan.layout} layout. {each.reason}" for each in unmet]
    if len(set(request.targets)) > 1 and not request.layout:
        problems.append(f"No layout holds this conversion for {' and '.join(dict.fromkeys(request.targets))} at once.")
    raise InputError(" ".join([*problems, *_ways_to_settle(unmet)]))


def _ways_to_settle(unmet: Sequence[Verdict]) -> list[str]:
    """Returns how to finish, where nothing is known against the conversion."""
    engine = unmet[0].engine
    if any(verdict.loads is False for verdict in unmet) or engine not in RUNNABLE:
        return []
    return [
        f"To have your own {ENGINES[engine].title} settle it, add --run {engine} --engine-python VENV/bin/python. "
        f"Without one, leave out --target {engine}, and check the output where it is served with verify --run {engine}."
    ]


def _is_single_shard(source: StoredModel) -> bool:
    """Whether the source is one file whose name says that it is one of several."""
    checkpoint = source.checkpoint
    return checkpoint.is_file and SHARD_NUMBER.search(checkpoint.shards[0].file) is not None


def _shares_scales(plan: UnshardedPlan) -> bool:
    return any(isinstance(op, Quantize) and op.scheme.shares_scale for op in plan.operations.kinds)


def _stamped(plan: UnshardedPlan, source: StoredModel, rule: ScaleRule, method: MethodTraits) -> Stamp:
    """Returns the plan's stamp, with how its codes were chosen. `verify` sets its limits by that.

    Codes that are only moved have the error of the rule and the method that first chose them.
    """
    if not any(isinstance(op, Repack) for op in plan.operations.kinds):
        return replace(plan.stamp, scale_rule=rule.name, margin=rule.margin, method=method.name)
    source_stamp = source.reading.stamp
    return replace(
        plan.stamp,
        scale_rule=rule.name if source_stamp.scale_rule == "max" else source_stamp.scale_rule,
        margin=source_stamp.margin,
        method=method.name if method.runs_model else source_stamp.method,
    )
