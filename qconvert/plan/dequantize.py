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
from qconvert.plan.planned_output import Plan, UnshardedPlan
from qconvert.plan.reading_back import judged
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format
from qconvert.weights.weight import Slice, Stack, View, Weight, dense, weights_in


def plan_dequantize(source: StoredModel, format: Format, max_shard_size: int | None) -> Plan:
    """Plans an output in which every quantized weight is decoded into `format`, and every other one is kept."""
    weights = source.reading.weights
    stamp = source.reading.stamp
    planned: dict[str, Operation | Operations] = {}
    if source.is_quantized and not source.is_rearranged:
        planned |= rearranged_experts(source, original_stacking(source), format)
    stand_ins = stand_ins_of(source, marks={name: name for name in planned})
    for name in dict.fromkeys(stand_ins):
        if name not in planned:
            weight = weights[name]
            planned[name] = keep(source, weight, _reason(weight), format)
    operations = Operations.for_weights(source, stand_ins, planned)

    config = without_quantization(source.checkpoint.config)
    if source.is_quantized:
        config = with_dtype(config, format.name)
    new_stamp = Stamp(format.name, scale_rule=stamp.scale_rule, margin=stamp.margin, method=stamp.method)
    plan = UnshardedPlan(DENSE, operations, new_stamp, dropped_note(source, operations), config)
    return assemble(source, judged(source, plan), max_shard_size)


def original_stacking(source: StoredModel) -> Stacking | None:
    """Returns how the unquantized model stacks its experts, if the stamp or the architecture says that it does."""
    return stacking_named(source.reading.stamp.stacked_experts) or source.model.required_stacking


def rearranged_experts(source: StoredModel, stacking: Stacking | None, format: Format) -> dict[str, Operations]:
    """Maps each weight whose experts are stacked or split anew to the operations that take its place.

    A stack's operation takes the place of its first member. Its other members get no operation.
    """
    views = _expert_views(source, stacking)
    planned: dict[str, list[Operation]] = {}
    for view in views.values():
        for member in weights_in(view):
            planned[member.name] = []
    for name, view in views.items():
        is_stack = isinstance(view, Stack)
        transposed = is_stack and stacking is not None and stacking.is_transposed
        shape = expert_views.dense_shape(view, transposed)
        if not is_stack or stacking is Stacking.FLATTENED:
            shape = shape[1:]
        target = dense(Tensor(name, str(format.dtype), shape), transposed)
        reason = "experts, stacked again" if is_stack else "experts, taken apart again"
        first_member = weights_in(view)[0]
        planned[first_member.name].append(Dequantize(view, target, reason, first_member.scheme))
    return {name: Operations.of(operations) for name, operations in planned.items()}


def _expert_views(source: StoredModel, stacking: Stacking | None) -> dict[str, View]:
    """Returns the experts' tensors as the original model had them, by name, where they are now stored otherwise."""
    weights = source.reading.weights
    model = source.model
    slices: dict[str, Weight | Slice] = {}
    for name, shape in model.shapes.items():
        if len(shape) == 3 and SWITCH_STACK.fullmatch(name):
            slices |= expert_views.split(weights[name], Stacking.SEPARATE, expert_views.is_numbered(model))
        elif stacking and _is_renamed_stack(source, name, stacking):
            slices |= expert_views.slices_of(model, weights[name])

    views: dict[str, View] = {}
    if stacking:
        views |= expert_views.stacks({**weights, **slices}, stacking)
    stacked: set[str] = set()
    for stack in views.values():
        stacked.update(member.name for member in weights_in(stack))
    for name, view in slices.items():
        if weights_in(view)[0].name not in stacked:
            views[name] = view
    return views


def _is_renamed_stack(source: StoredModel, name: str, original: Stacking) -> bool:
    """Whether this is a stack that we wrote under a loader's name for it, where the original had another."""
    model = source.model
    if len(model.shapes[name]) != 3 or source.reading.stamp.stacked_experts != original.value:
        return False
    return expert_views.has_names_apart(model, name) and name not in original.stacks_of(experts_in_stack(name))


def _reason(weight: Weight) -> str:
    """Returns the words that a dry run shows beside a weight."""
    if weight.update:
        return "changed by the adapter"
    return "quantized" if weight.scheme else "unquantized"
