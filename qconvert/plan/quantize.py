"""Planning a quantization: decisions, then a layout, then tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qconvert.checkpoint.calibration import Calibration
from qconvert.checkpoint.header import Tensor
from qconvert.errors import InputError
from qconvert.layouts.base import Circumstances, Writer
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.registry import DENSE, WRITERS
from qconvert.layouts.stamp import Stamp
from qconvert.layouts.weight import Activations, View, Weight, dense, geometry_of
from qconvert.models.fusion import experts_of, scheme_set
from qconvert.models.model import Stacking
from qconvert.models.roles import OPTIONAL, Role
from qconvert.plan import experts
from qconvert.plan.assemble import Draft, assemble
from qconvert.plan.guidance import guided, has_input_scale
from qconvert.plan.plan import Plan
from qconvert.plan.source import Opened
from qconvert.plan.tasks import convert, keep, keeps_codes
from qconvert.recipe.decide import Decision, Layer, decide
from qconvert.recipe.recipe import Recipe
from qconvert.schemes import formats
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule, scaling
from qconvert.schemes.scheme import SCHEMES, Scheme
from qconvert.targets import Verdict, verdicts

DEFAULT_ENGINES = ("transformers", "vllm")
DEFAULT_LAYOUTS = ("compressed-tensors", "fp8")


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    rule: ScaleRule
    layout: str | None = None
    scale_format: Format | None = None
    activations: Activations | None = None
    calibration: Calibration | None = None
    targets: Sequence[str] = ()
    tensor_parallel: int = 1
    max_shard_size: int | None = None

    @property
    def fresh(self) -> bool:
        """Whether scales must be chosen anew, even for a source that has the scheme already."""
        return self.rule != ScaleRule()


def plan_quantize(source: Opened, request: Request) -> Plan:
    if request.layout not in (None, DENSE, *WRITERS):
        raise InputError(f"There is no layout {request.layout!r}. Choose from {', '.join((*WRITERS, DENSE))}.")
    engines = request.targets or DEFAULT_ENGINES
    names = [request.layout] if request.layout else list(WRITERS) if request.targets else DEFAULT_LAYOUTS
    drafts: list[tuple[int, Draft, list[Verdict]]] = []
    refusals = []
    for name in names:
        try:
            draft = _draft(source, request, name)
        except InputError as error:
            refusals.append(error)
            continue
        found = verdicts(name, [task.target for task in draft.tasks], source.model, request.tensor_parallel)
        drafts.append((sum(verdict.engine in engines and bool(verdict.loads) for verdict in found), draft, found))
        if drafts[-1][0] == len(set(engines)):
            break
    if not drafts:
        raise refusals[0]
    _, draft, found = max(drafts, key=lambda entry: entry[0])
    actions = {task.action for task in draft.tasks}
    same_form = draft.layout == source.reading.layout and not (request.max_shard_size or request.activations)
    if actions <= {"copy", "repack"} and same_form:
        raise InputError(
            f"{source.checkpoint.label} is in that scheme and layout already. Name another --scheme or --layout."
        )
    return finish(source, request, draft, found)


def finish(source: Opened, request: Request, draft: Draft, found: Sequence[Verdict]) -> Plan:
    for verdict in found:
        if verdict.engine in request.targets and not verdict.loads:
            raise InputError(f"--target {verdict.engine} is not met by the {draft.layout} layout. {verdict.reason}")
    for scheme, scale_format in {(task.scheme, task.scale_format) for task in draft.tasks if task.scale_set}:
        assert scheme and scale_format
        scaling(scheme, scale_format, request.rule)  # refuses a rule that the scheme cannot follow
    tasks, notes = guided(draft.tasks, source, request.rule, request.calibration)
    carried = frozenset(task.target.name for task in tasks if has_input_scale(task.target))
    stamp = replace(draft.stamp, scale_rule=request.rule.name, margin=request.rule.margin)
    notes = [*draft.notes, *notes, *source.dropped_note(carried), *source.model.notes]
    return assemble(
        source, replace(draft, tasks=tasks, stamp=stamp, notes=notes), request.rule, found, request.max_shard_size
    )


def layers_of(source: Opened, layout: str) -> Iterator[Layer]:
    for name, weight in source.reading.weights.items():
        role, obstacle = source.model.role(name), None
        if role is Role.CONV1D and layout != DENSE:
            obstacle = "Conv1D layer, which loaders do not run quantized; --layout dense can round it"
        elif role not in (Role.LINEAR, Role.CONV1D, Role.STACKED_EXPERTS) and role not in OPTIONAL:
            obstacle = role.value
        elif not weight.scheme and weight.format not in formats.DENSE.values():
            obstacle = f"stored as {weight.data.tensor.dtype}"
        fused = name.rpartition(".")[0] if role is Role.STACKED_EXPERTS else scheme_set(weight.module)
        held = weight.scheme and SCHEMES.get(weight.scheme.name, weight.scheme)
        # A tensor that is no module's `.weight` goes by its own name, which no module may shadow.
        module = name if weight.module != name and weight.module in source.reading.weights else weight.module
        yield Layer(module, role, fused, held, obstacle)


def _draft(source: Opened, request: Request, layout: str) -> Draft:
    model, kind = source.model, WRITERS.get(layout)
    layers = list(layers_of(source, layout))
    weights = dict(zip((layer.module for layer in layers), source.reading.weights.values(), strict=True))

    def facing(layer: Layer) -> Weight:
        """The weight with its output channels as rows."""
        weight = weights[layer.module]
        if layer.role is Role.STACKED_EXPERTS:
            return experts.oriented(weight, experts.stacking_of(model, weight.name) is not Stacking.PLAIN)
        return experts.oriented(weight, True) if layer.role is Role.CONV1D else weight

    def cannot_shape(layer: Layer, scheme: Scheme) -> str | None:
        return kind.cannot_shape(scheme, *facing(layer).geometry[1:]) if kind else None

    decisions = decide(request.recipe, layers, model.absent_heads, cannot_shape)
    chosen = [(layer, scheme) for layer in layers if (scheme := decisions[layer.module].scheme)]
    if not chosen:
        raise _nothing_to_do(source, layers, decisions)
    if kind and (problem := kind.cannot_hold({scheme for _, scheme in chosen})):
        raise InputError(f"--layout {layout} does not fit: {problem}.")
    keeps_inputs = all(has_input_scale(weights[layer.module]) and layer.held == scheme for layer, scheme in chosen)
    circumstances = Circumstances(
        model,
        activations=request.activations or ("static" if keeps_inputs else None),
        ragged=any(scheme.is_ragged(facing(layer).geometry[2]) for layer, scheme in chosen),
        experts=any(layer.role is Role.STACKED_EXPERTS or experts_of(layer.module) for layer, _ in chosen),
    )
    # The dense layout holds the values that compressed-tensors would.
    writer = (kind or CompressedTensorsWriter)(circumstances)
    tasks, stacked = [], source.reading.stamp.stacked_experts
    for layer in layers:
        weight, (scheme, reason, *_) = weights[layer.module], decisions[layer.module]
        if scheme is None:
            tasks.append(keep(weight, source.model_format(weight), reason))
            continue
        weight = facing(layer)
        views: dict[str, View] = {weight.name: weight}
        if kind and layer.role is Role.STACKED_EXPERTS:
            stacking = experts.stacking_of(model, weight.name)
            views, stacked = dict(experts.split(weight, stacking)), stacking.value
        for name, view in views.items():
            scale_format = _scale_format(source, request, writer, weight, view, scheme)
            if kind:
                target = writer.weight(name.removesuffix(".weight"), geometry_of(view)[1:], scheme, scale_format)
            else:
                dtype = source.model_format(weight).dtype if weight.scheme else weight.data.tensor.dtype
                target = dense(Tensor(name, str(dtype), weight.shape), weight.transposed)
            tasks.append(convert(view, target, reason, scheme, scale_format, request.fresh))
    if request.activations in ("static", "dynamic") and not any(
        task.target.activations == request.activations for task in tasks
    ):
        raise InputError(
            f"--activations {request.activations} does not apply to {chosen[0][1].name} in the {layout} layout."
        )
    notes = []
    if forced := [layer.module for layer in layers if decisions[layer.module].forced]:
        notes.append(
            f"{len(forced)} layers stay dense because the format cannot hold them or a fused partner, "
            f"such as {forced[0]}: {decisions[forced[0]].reason}."
        )
    rounded = sorted({scheme.name for _, scheme in chosen}) if kind is None else []
    stamp = Stamp(source.model_format(weights[chosen[0][0].module]).name, stacked_experts=stacked, rounded_to=rounded)
    return Draft(layout, tasks, stamp, notes, writer if kind else None)


def _scale_format(
    source: Opened, request: Request, writer: Writer, weight: Weight, view: View, scheme: Scheme
) -> Format:
    if fixed := scheme.scale_format or request.scale_format:
        return fixed
    if request.fresh or not keeps_codes(view, scheme):
        return writer.scale_format(scheme, source.model_format(weight))
    # Codes that are kept need their very scales, so these are never narrowed.
    held = weight.scale_format
    return (
        held if held in formats.DENSE.values() and held and writer.scale_format(scheme, held) == held else formats.F32
    )


def _nothing_to_do(source: Opened, layers: list[Layer], decisions: dict[str, Decision]) -> InputError:
    telling = [layer for layer in layers if layer.role in (Role.LINEAR, Role.CONV1D, Role.STACKED_EXPERTS)]
    telling = telling or [layer for layer in layers if layer.role in OPTIONAL]
    why = "it has no linear layer's weight, which is a matrix whose name ends in .weight"
    if telling:
        why = f"every layer would stay dense, as {telling[0].module} does ({decisions[telling[0].module].reason})"
    return InputError(f"Nothing in {source.checkpoint.label} would be quantized: {why}.")
