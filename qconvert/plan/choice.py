"""Choosing what the user left open, so that the output loads: the layout, the activations, and layers to spare."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from qconvert.engines import Verdict, verdicts
from qconvert.engines.rules import RANKS
from qconvert.errors import InputError
from qconvert.layouts.mlx import NAME as MLX
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.plan.decide import Layer, select
from qconvert.plan.in_layout import InLayout
from qconvert.plan.plan import UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES

DEFAULT_ENGINES = ("vllm", "transformers")  # where no file suits both, the first prevails
DEFAULT_LAYOUTS = ("compressed-tensors", "fp8")
TARGETED_LAYOUTS = (*DEFAULT_LAYOUTS, "modelopt", "comfyui")
ENGINE_LAYOUTS = {"mlx": MLX, "diffusers": "torchao"}
OWN_LAYOUTS = {"gpt_oss": ("gpt-oss",)}  # by model type: those that come first


def choose_layout(source: StoredModel, request: Request) -> UnshardedPlan:
    """The first that most of the wanted engines load. A lone shard gets the choice of a whole model."""
    engines, refusals = request.targets or DEFAULT_ENGINES, list[InputError]()
    judged: list[tuple[tuple[int, ...], InLayout, list[Verdict]]] = []
    for candidate in _candidates(source, request, "vllm" in engines, refusals):
        # An engine is no reason to quantize less than was asked for.
        if judged and candidate.forced > judged[0][1].forced:
            continue
        found = {verdict.engine: verdict for verdict in verdicts(candidate.deployment)}
        points = [found[engine].rank for engine in engines]
        judged.append(((sum(points), *points), candidate, list(found.values())))
        if min(points) >= RANKS[True if request.targets else None]:
            break
    if not judged:
        raise refusals[0]
    _, best, own = max(judged, key=lambda each: each[0])
    return replace(
        best.plan, verdicts=verdicts(replace(best.deployment, one_file=True)) if source.checkpoint.is_file else own
    )


def _candidates(
    source: StoredModel, request: Request, for_vllm: bool, refusals: list[InputError]
) -> Iterator[InLayout]:
    selection = select(source, request.recipe, request.layout)
    own = OWN_LAYOUTS.get(source.model.type, ())
    usual = _layouts(request)
    for layout in [request.layout] if request.layout else (*own, *usual):
        try:
            first = InLayout(source, request, layout, selection)
        except InputError as error:
            refusals += [error] * (layout == request.layout or layout not in own)
            continue
        first = _sparing(first) if for_vllm else first
        yield first
        # No one form of int8 experts suits both engines. This one suits transformers.
        if request.activations is None and any(case.scheme == SCHEMES["int8-row"] for case in first.deployment.cases):
            yield InLayout(source, replace(request, activations="none"), layout, first.selection)


def _layouts(request: Request) -> Sequence[str]:
    """An engine with a layout of its own gets that one, and so does a scheme."""
    recipe = request.recipe
    if any(each in MLX_SCHEMES.values() for each in (recipe.scheme, *(scheme for _, scheme in recipe.rules))):
        return [MLX]
    own = [layout for engine, layout in ENGINE_LAYOUTS.items() if engine in request.targets]
    return own or (TARGETED_LAYOUTS if request.targets else DEFAULT_LAYOUTS)


def _sparing(candidate: InLayout) -> InLayout:
    """The same without the layers that vLLM builds unquantized, unless those are most of the model."""
    model, selection = candidate.deployment.model, candidate.selection
    if (lists := candidate.deployment.vllm_lists) is None:
        return candidate

    def is_spared(layer: Layer) -> bool:
        is_plain = layer.role is Role.LINEAR and not experts_of(layer.module)
        built = model.vllm_layer(layer.module, lists.method) if is_plain else None
        return built is not None and bool(built.kind) and built.prefix is None

    layers = [each._replace(role=Role.UNQUANTIZED_IN_VLLM) if is_spared(each) else each for each in selection.layers]
    if layers != selection.layers:
        with suppress(InputError):  # nothing is left to quantize
            other = InLayout(candidate.source, candidate.request, candidate.layout, replace(selection, layers=layers))
            if 2 * other.parameters >= candidate.parameters:
                return other
    return candidate
