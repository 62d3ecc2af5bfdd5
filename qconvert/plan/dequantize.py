"""Planning a dense output: each weight under its dense name and shape, with experts stacked as they were."""

from qconvert.io.header import Tensor
from qconvert.layouts.common.config_section import with_dtype, without_quantization
from qconvert.layouts.registry import DENSE
from qconvert.layouts.stamp import Stamp
from qconvert.models.stacks import SWITCH_STACK, Stacking, experts_in_stack, stacking_named
from qconvert.plan import expert_views
from qconvert.plan.expert_kinds import Operations, stand_ins_of
from qconvert.plan.files.assemble import assemble
from qconvert.plan.operation_choice import dropped_note, keep
from qconvert.plan.operations import Dequantize, Operation
from qconvert.plan.reading_back import judged
from qconvert.plan.records import Plan, UnshardedPlan
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format
from qconvert.weights.weight import Slice, Stack, View, Weight, dense, weights_in


def plan_dequantize(source: StoredModel, format: Format, max_shard_size: int | None) -> Plan:
    weights, stamp = source.reading.weights, source.reading.stamp
    stacking = stacking_named(stamp.stacked_experts) or source.model.required_stacking
    restacked = _experts(source, stacking, format) if source.is_quantized and not source.is_rearranged else {}
    stand_ins = stand_ins_of(source, {name: name for name in restacked})
    kept = (weights[name] for name in dict.fromkeys(stand_ins) if name not in restacked)
    planned = {weight.name: keep(source, weight, _reason(weight), format) for weight in kept}
    operations = Operations.for_weights(source, stand_ins, {**planned, **restacked})
    new_stamp = Stamp(format.name, scale_rule=stamp.scale_rule, margin=stamp.margin, method=stamp.method)
    config = without_quantization(source.checkpoint.config)
    config = with_dtype(config, format.name) if source.is_quantized else config
    plan = UnshardedPlan(DENSE, operations, new_stamp, dropped_note(source, operations), config)
    return assemble(source, judged(source, plan), max_shard_size)


def _experts(source: StoredModel, stacking: Stacking | None, format: Format) -> dict[str, Operations]:
    """For each weight whose experts change their arrangement, the operations that take its place."""
    weights, model = source.reading.weights, source.model
    apart: dict[str, Weight | Slice] = {}
    for name, shape in model.shapes.items():
        if len(shape) == 3 and SWITCH_STACK.fullmatch(name):
            apart |= expert_views.split(weights[name], Stacking.SEPARATE, expert_views.is_numbered(model))
        elif stacking and _is_renamed_stack(source, name, stacking):
            apart |= expert_views.slices_of(model, weights[name])
    views: dict[str, View] = dict(expert_views.stacks({**weights, **apart}, stacking)) if stacking else {}
    used = {member.name for view in views.values() for member in weights_in(view)}
    views |= {name: view for name, view in apart.items() if weights_in(view)[0].name not in used}
    planned: dict[str, list[Operation]] = {member.name: [] for view in views.values() for member in weights_in(view)}
    for name, view in views.items():
        is_stack, first = isinstance(view, Stack), weights_in(view)[0]
        transposed = is_stack and bool(stacking and stacking.is_transposed)
        shape = expert_views.dense_shape(view, transposed)
        if not is_stack or stacking is Stacking.FLATTENED:
            shape = shape[1:]
        target = dense(Tensor(name, str(format.dtype), shape), transposed)
        reason = "experts, stacked again" if is_stack else "experts, taken apart again"
        planned[first.name].append(Dequantize(view, target, reason, first.scheme))  # in its first member's place
    return {name: Operations.of(operations) for name, operations in planned.items()}


def _is_renamed_stack(source: StoredModel, name: str, original: Stacking) -> bool:
    """Whether this is a stack that we wrote under a loader's name for it, where the original had another."""
    model = source.model
    if len(model.shapes[name]) != 3 or source.reading.stamp.stacked_experts != original.value:
        return False
    return expert_views.has_names_apart(model, name) and name not in original.stacks_of(experts_in_stack(name))


def _reason(weight: Weight) -> str:
    return "changed by the adapter" if weight.update else "quantized" if weight.scheme else "unquantized"
