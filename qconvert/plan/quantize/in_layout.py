"""A quantization in one given layout: the decisions that it can hold, and the operations that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from qconvert.engines import demands
from qconvert.engines.deployment import Deployment
from qconvert.errors import InputError
from qconvert.layouts.common.config_section import without_quantization
from qconvert.layouts.common.reader_and_writer import Writer, WriterOptions
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.registry import DENSE, WRITERS, only_writer_of
from qconvert.layouts.stamp import Stamp
from qconvert.models.model import Model
from qconvert.models.roles import BY_DEFAULT, OPTIONAL, Role
from qconvert.models.stacks import SWITCH_STACK
from qconvert.plan import expert_views
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.planned_output import UnshardedPlan
from qconvert.plan.quantize import layout_limits
from qconvert.plan.quantize.decisions import Decision, Layer, Selection
from qconvert.plan.quantize.describing import Describer
from qconvert.plan.quantize.kv_cache import with_cache_scales
from qconvert.plan.quantize.layer_operations import LayerPlanner, rows_as_outputs
from qconvert.plan.reading_back import read_back
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import input_scale_of

Decisions = Mapping[str, Decision]  # by module


@dataclass(frozen=True)
class LayoutPlan:
    """The plan in one layout, with the figures by which it is compared with the plans in others."""

    plan: UnshardedPlan
    deployment: Deployment  # the planned output, as an engine would read it
    selection: Selection  # as this layout can store it
    forced: int  # how many layers stay unquantized only because the format cannot hold them
    parameters: int  # how many are quantized


class _Sample(NamedTuple):
    """A quantized layer that stands for all those of its name, role, shape and scheme."""

    layer: Layer
    scheme: Scheme


def plan_in_layout(source: StoredModel, request: Request, layout: str, selection: Selection) -> LayoutPlan:
    """Plans a quantization in one layout. Raises InputError if the layout cannot do what is asked."""
    # The dense layout holds the values that compressed-tensors would.
    writer_class = WRITERS.get(layout, CompressedTensorsWriter)
    selection = layout_limits.for_writer(selection, source.model, writer_class)
    if request.layout is None:
        selection = layout_limits.runnable_in(selection, layout)
    decisions = _decide(selection, source.model, layout, writer_class)
    samples = _quantized_samples(source, selection.layers, decisions)
    if layout != DENSE:
        _require_schemes_fit(samples, writer_class)
    if writer_class.only_stacks:
        _require_all_experts(selection.layers, decisions, layout)

    writer = writer_class(_writer_options(source, request, samples))
    planner = _layer_planner(source, request, layout, writer)
    operations = _operations(planner, selection, decisions)
    _require_activations(operations, request, layout, samples[0].scheme)
    if request.kv_cache:
        operations = _with_kv_cache(operations, planner)

    forced_layers = [layer for layer in selection.layers if decisions[layer.module].forced]
    describer = _describer(planner, operations)
    plan = UnshardedPlan(
        layout=layout,
        operations=operations,
        notes=_forced_notes(forced_layers, decisions) + _loader_notes(writer, selection, samples),
        config=without_quantization(source.checkpoint.config) | writer.settings,
        stamp=_stamp(planner, samples),
        describe=describer.describe,
        whole=describer.describe(operations),
        named_sets={layer.fused for layer in selection.layers if decisions[layer.module].asked},
    )
    plan, deployment = _spelled_for_engines(source, plan, request.tensor_parallel)
    return LayoutPlan(
        plan=plan,
        deployment=deployment,
        selection=selection,
        forced=sum(layer.copies for layer in forced_layers),
        parameters=_quantized_parameters(selection.layers, decisions),
    )


def _decide(selection: Selection, model: Model, layout: str, writer_class: type[Writer]) -> Decisions:
    """Returns each layer's scheme, once the layers whose shapes the layout cannot hold have been left out."""
    cannot_shape = cache(writer_class.cannot_shape)

    def shape_problem(layer: Layer, scheme: Scheme) -> str | None:
        _, rows, columns = rows_as_outputs(model, layer).geometry
        return None if layout == DENSE else cannot_shape(scheme, rows, columns)

    return selection.agreed(shape_problem)


def _quantized_samples(source: StoredModel, layers: Sequence[Layer], decisions: Decisions) -> list[_Sample]:
    """Returns one quantized layer of each kind. Raises InputError if there is none.

    A model repeats a few kinds of layer, and one of each tells all that the writer's options depend on.
    """
    by_kind = {}
    for layer in reversed(layers):  # so that the first of each kind is the one that stays
        by_kind[_kind_of(layer, decisions[layer.module])] = layer
    distinct_layers = list(reversed(by_kind.values()))
    samples = []
    for layer in distinct_layers:
        scheme = decisions[layer.module].scheme
        if scheme:
            samples.append(_Sample(layer, scheme))
    if not samples:
        why = _why_nothing_is_quantized(distinct_layers, decisions)
        raise InputError(f"Nothing in {source.checkpoint.label} would be quantized: {why}.")
    return samples


def _kind_of(layer: Layer, decision: Decision) -> tuple[object, ...]:
    leaf = layer.module.rpartition(".")[2]
    is_expert = layer.fused.endswith("experts")
    return (
        leaf,
        is_expert,
        layer.role,
        layer.weight.shape,
        layer.source_scheme,
        decision.scheme,
        len(layer.weight.extras),
    )


def _why_nothing_is_quantized(layers: Sequence[Layer], decisions: Decisions) -> str:
    for roles in (BY_DEFAULT, OPTIONAL):
        for layer in layers:
            if layer.role in roles:
                return f"every layer would stay unquantized, as {layer.module} does ({decisions[layer.module].reason})"
    return "it has no linear layer's weight, which is a matrix whose name ends in .weight"


def _require_schemes_fit(samples: Sequence[_Sample], writer_class: type[Writer]) -> None:
    schemes = [sample.scheme for sample in samples]
    problem = _foreign_scheme(schemes, writer_class) or writer_class.cannot_hold(schemes)
    if problem:
        raise InputError(f"--layout {writer_class.name} does not fit: {problem}.")


def _foreign_scheme(schemes: Sequence[Scheme], writer_class: type[Writer]) -> str | None:
    """Returns the problem, if one of these schemes belongs to another layout alone."""
    for scheme in schemes:
        only_writer = only_writer_of(scheme)
        if only_writer and only_writer is not writer_class:
            return f"only --layout {only_writer.name} holds {scheme.name}"
    return None


def _require_all_experts(layers: Sequence[Layer], decisions: Decisions, layout: str) -> None:
    for layer in layers:
        if layer.role is Role.STACKED_EXPERTS and not decisions[layer.module].scheme:
            raise InputError(f"--layout {layout} takes all experts or none, and {layer.module} would stay unquantized.")


def _writer_options(source: StoredModel, request: Request, samples: Sequence[_Sample]) -> WriterOptions:
    """Returns the facts about the whole conversion that bear on how each weight is stored."""
    keeps_input_scales = True
    is_ragged = False
    has_experts = False
    for layer, scheme in samples:
        weight = rows_as_outputs(source.model, layer)
        if not (input_scale_of(weight) and layer.source_scheme == scheme):
            keeps_input_scales = False
        if scheme.is_ragged(weight.geometry[2]):
            is_ragged = True
        if layer.role is Role.STACKED_EXPERTS or layer.fused.endswith("experts"):
            has_experts = True
    activations = request.activations
    if not activations and keeps_input_scales:
        activations = "static"
    return WriterOptions(
        model=source.model,
        activations=activations,
        ragged=is_ragged,
        experts=has_experts,
        powers_of_two=request.rule.name == "pow2",
        kv_cache=request.kv_cache,
        dtype=source.model_format(samples[0].layer.weight),
        int8_activations=request.int8_activations,
    )


def _layer_planner(source: StoredModel, request: Request, layout: str, writer: Writer) -> LayerPlanner:
    splits_stacks = layout != DENSE and not writer.only_stacks
    splits_all = splits_stacks and demands.splits_unquantized_stacks(source.model, layout, writer.options.experts)
    return LayerPlanner(
        source=source,
        request=request,
        layout=layout,
        writer=writer,
        conv1d_form=demands.conv1d_form(layout, request.targets),
        splits_stacks=splits_stacks,
        splits_unquantized_stacks=splits_all,
    )


def _operations(planner: LayerPlanner, selection: Selection, decisions: Decisions) -> Operations:
    """Returns the operations for every weight of the source."""
    planned = {layer.weight.name: planner.operations(layer, decisions[layer.module]) for layer in selection.layers}
    return Operations.for_weights(planner.source, selection.stand_ins, planned)


def _require_activations(operations: Operations, request: Request, layout: str, scheme: Scheme) -> None:
    """Raises InputError if activations were to be rounded, and no layer's would be."""
    asked = request.activations
    if asked in ("static", "dynamic") and all(op.target.activations != asked for op in operations.kinds):
        raise InputError(f"--activations {asked} does not apply to {scheme.name} in the {layout} layout.")


def _with_kv_cache(operations: Operations, planner: LayerPlanner) -> Operations:
    if planner.layout == DENSE:
        raise InputError("--layout dense has no place for --kv-cache. Use compressed-tensors or modelopt.")
    return with_cache_scales(operations, planner.source, planner.request, planner.writer)


def _describer(planner: LayerPlanner, operations: Operations) -> Describer:
    targets = ((name, op.target) for name, op in zip(operations.names, operations.like, strict=True))
    return Describer(
        model=planner.source.model,
        layout=planner.layout,
        writer=planner.writer,
        conv1d_form=planner.conv1d_form,
        metadata=planner.writer.metadata(targets),
    )


def _forced_notes(forced_layers: Sequence[Layer], decisions: Decisions) -> list[str]:
    if not forced_layers:
        return []
    count = sum(layer.copies for layer in forced_layers)
    example = forced_layers[0].module
    return [
        f"{count} layers stay unquantized because the format cannot hold them, or a layer fused with them, "
        f"such as {example}: {decisions[example].reason}."
    ]


def _loader_notes(writer: Writer, selection: Selection, samples: Sequence[_Sample]) -> list[str]:
    if writer.loader is None:
        return []
    tied_heads = [layer.weight.name for layer in selection.layers if layer.role is Role.TIED_HEAD]
    return writer.loader.notes([sample.scheme for sample in samples], tied_heads)


def _stamp(planner: LayerPlanner, samples: Sequence[_Sample]) -> Stamp:
    source = planner.source
    stacking = source.reading.stamp.stacked_experts
    if not stacking and planner.splits_stacks:
        stacking = _original_stacking(source.model, samples) or stacking
    dtype = source.model_format(samples[0].layer.weight).name
    return Stamp(dtype, stacked_experts=stacking, cache_scales=planner.request.kv_cache)


def _original_stacking(model: Model, samples: Sequence[_Sample]) -> str | None:
    """Returns how the source's stacks of experts lie, so that `dequantize` can restore them. None if it has none."""
    for layer, _ in samples:
        name = layer.weight.name
        if layer.role is Role.STACKED_EXPERTS and not SWITCH_STACK.fullmatch(name):
            return expert_views.known_stacking(model, name).value
    return None


def _spelled_for_engines(source: StoredModel, plan: UnshardedPlan, ranks: int) -> tuple[UnshardedPlan, Deployment]:
    """Returns the plan with the names that engines would miss added to its config, and how it then reads back."""
    description, deployment = demands.respelled(
        plan.whole, lambda whole: read_back(source, replace(plan, whole=whole), ranks)
    )
    return replace(plan, whole=description), deployment


def _quantized_parameters(layers: Sequence[Layer], decisions: Decisions) -> int:
    return sum(layer.copies * layer.weight.parameters for layer in layers if decisions[layer.module].scheme)
