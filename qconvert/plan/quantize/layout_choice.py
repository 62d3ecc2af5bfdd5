"""Choosing what the user left open, so that the output loads: the layout, and layers to spare."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from qconvert.engines import Verdict, verdicts
from qconvert.engines.interface import RANKS
from qconvert.errors import InputError
from qconvert.layouts.mlx import NAME as MLX
from qconvert.layouts.registry import WRITERS
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.plan.quantize.decisions import Layer, Selection, select
from qconvert.plan.quantize.in_layout import InLayout
from qconvert.plan.records import UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import MLX_SCHEMES

DEFAULT_ENGINES = ("vllm", "transformers")  # where no file suits both, the first prevails
DEFAULT_LAYOUTS = ("compressed-tensors", "fp8")
TARGETED_LAYOUTS = (*DEFAULT_LAYOUTS, "modelopt", "comfyui")
ENGINE_LAYOUTS = {"mlx": MLX, "diffusers": "torchao"}
OWN_LAYOUTS = {"gpt_oss": ("gpt-oss",)}  # by model type: those that come first


def choose_layout(source: StoredModel, request: Request) -> UnshardedPlan:
    """The plan in the first layout that most of the wanted engines load.

    A lone shard gets the choice that the whole model would.
    """
    selection = select(source, request.recipe, request.layout)
    try:
        best = _best_usual(source, request, selection)
    except InputError:
        best_other = _first_that_loads(_other_candidates(source, request, selection), request.targets)
        if best_other is None:
            raise
        best = best_other
    if not best.meets(request.targets):
        others = _other_candidates(source, request, selection)
        # An engine is no reason to quantize less than was asked for.
        fitting = (each for each in others if each.planned.forced <= best.planned.forced)
        best = next((each for each in fitting if each.meets(request.targets)), best)
    if source.checkpoint.is_file:
        return replace(best.planned.plan, verdicts=verdicts(replace(best.planned.deployment, one_file=True)))
    return replace(best.planned.plan, verdicts=list(best.verdicts.values()))


@dataclass(frozen=True)
class Candidate:
    """The conversion in one layout, and each engine's verdict on it."""

    planned: InLayout
    verdicts: Mapping[str, Verdict]

    def meets(self, targets: Sequence[str]) -> bool:
        return all(self.verdicts[engine].loads for engine in targets)

    def ranks(self, engines: Sequence[str]) -> list[int]:
        return [self.verdicts[engine].rank for engine in engines]


def _candidate(source: StoredModel, request: Request, layout: str, selection: Selection) -> Candidate:
    """Raises InputError if the layout cannot hold what is asked."""
    planned = InLayout(source, request, layout, selection)
    if "vllm" in (request.targets or DEFAULT_ENGINES):
        planned = _sparing(planned)
    return Candidate(planned, {verdict.engine: verdict for verdict in verdicts(planned.deployment)})


def _best_usual(source: StoredModel, request: Request, selection: Selection) -> Candidate:
    """The best among the layouts that these engines are usually given. Its verdicts explain an unmet target."""
    engines = request.targets or DEFAULT_ENGINES
    good_enough = RANKS[True if request.targets else None]
    own = () if request.layout else OWN_LAYOUTS.get(source.model.type, ())
    candidates: list[Candidate] = []
    refusals = []
    for layout in (*own, *_usual_layouts(request)):
        try:
            candidate = _candidate(source, request, layout, selection)
        except InputError as error:
            if layout not in own:
                refusals.append(error)
            continue
        if candidates and candidate.planned.forced > candidates[0].planned.forced:
            continue
        candidates.append(candidate)
        if min(candidate.ranks(engines)) >= good_enough:
            break
    if not candidates:
        raise refusals[0]
    return max(candidates, key=lambda each: (sum(each.ranks(engines)), each.ranks(engines)))


def _usual_layouts(request: Request) -> Sequence[str]:
    """An engine with a layout of its own gets that one, and so does a scheme."""
    if request.layout:
        return [request.layout]
    recipe = request.recipe
    if any(each in MLX_SCHEMES.values() for each in (recipe.scheme, *(scheme for _, scheme in recipe.rules))):
        return [MLX]
    own = [layout for engine, layout in ENGINE_LAYOUTS.items() if engine in request.targets]
    return own or (TARGETED_LAYOUTS if request.targets else DEFAULT_LAYOUTS)


def _other_candidates(source: StoredModel, request: Request, selection: Selection) -> Iterator[Candidate]:
    """The conversion in each remaining layout that can hold it, unless the user named a layout."""
    if request.layout:
        return
    usual = _usual_layouts(request)
    for layout, writer in WRITERS.items():
        if layout not in usual and not writer.only_stacks:
            with suppress(InputError):
                yield _candidate(source, request, layout, selection)


def _first_that_loads(candidates: Iterator[Candidate], targets: Sequence[str]) -> Candidate | None:
    """The first that meets the targets. With none named, the first that either default engine loads."""
    for candidate in candidates:
        is_met = candidate.meets(targets) if targets else RANKS[True] in candidate.ranks(DEFAULT_ENGINES)
        if is_met:
            return candidate
    return None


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
