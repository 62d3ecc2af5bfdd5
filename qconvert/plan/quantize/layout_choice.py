"""Choosing what the user left open, so that the output loads: the layout, and layers to spare."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from qconvert.engines import ENGINES, Verdict, demands, verdicts
from qconvert.engines.interface import RANKS, Engine
from qconvert.engines.registry import DEFAULT_ENGINES, DEFAULT_LAYOUTS, TARGETED_LAYOUTS
from qconvert.errors import InputError
from qconvert.layouts.registry import WRITERS, only_writer_of
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.plan.planned_output import UnshardedPlan
from qconvert.plan.quantize.decisions import Layer, Selection
from qconvert.plan.quantize.in_layout import LayoutPlan, plan_in_layout
from qconvert.plan.quantize.layout_limits import runnable_in
from qconvert.plan.quantize.selecting import select
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel

NATIVE_LAYOUTS = {"gpt_oss": ("gpt-oss",)}  # by model type: the layouts of its own releases, which are tried first


@dataclass(frozen=True)
class Candidate:
    """The conversion in one layout, and each engine's verdict on it."""

    planned: LayoutPlan
    verdicts: Mapping[str, Verdict]

    def meets(self, targets: Sequence[str]) -> bool:
        """Whether all these engines are known to load it."""
        return all(self.verdicts[engine].loads for engine in targets)

    def ranks(self, engines: Sequence[str]) -> list[int]:
        """Returns the rank of each engine's verdict. The higher is the better."""
        return [self.verdicts[engine].rank for engine in engines]


def choose_layout(source: StoredModel, request: Request) -> UnshardedPlan:
    """Returns the plan in the first layout that most of the wanted engines load, with every engine's verdict.

    A single shard gets the choice that the whole model would.
    """
    selection = select(source, request.recipe)
    if request.layout:
        selection = runnable_in(selection, request.layout)
    best = _best_candidate(source, request, selection)
    planned = best.planned
    if source.checkpoint.is_file:
        return replace(planned.plan, verdicts=verdicts(replace(planned.deployment, one_file=True)))
    return replace(planned.plan, verdicts=list(best.verdicts.values()))


def _best_candidate(source: StoredModel, request: Request, selection: Selection) -> Candidate:
    """Tries the usual layouts, and the others if none of those holds the request or meets its targets."""
    try:
        best = _best_usual(source, request, selection)
    except InputError:
        fallback = _first_that_loads(_other_candidates(source, request, selection), request.targets)
        if fallback is None:
            raise
        return fallback
    if best.meets(request.targets):
        return best
    for other in _other_candidates(source, request, selection):
        # An engine is no reason to quantize less than was asked for.
        if other.planned.forced <= best.planned.forced and other.meets(request.targets):
            return other
    return best


def _candidate(source: StoredModel, request: Request, layout: str, selection: Selection) -> Candidate:
    """Plans the conversion in one layout, and judges it. Raises InputError if the layout cannot hold what is asked."""
    planned = plan_in_layout(source, request, layout, selection)
    wanted = request.targets or DEFAULT_ENGINES
    for engine in ENGINES.values():
        if engine.name in wanted:
            planned = _sparing_layers(source, request, planned, engine)
    return Candidate(planned, {verdict.engine: verdict for verdict in verdicts(planned.deployment)})


def _best_usual(source: StoredModel, request: Request, selection: Selection) -> Candidate:
    """Returns the best of the layouts that the wanted engines usually get. Its verdicts explain an unmet target."""
    engines = request.targets or DEFAULT_ENGINES
    good_enough = RANKS[True] if request.targets else RANKS[None]
    native = () if request.layout else NATIVE_LAYOUTS.get(source.model.type, ())
    candidates: list[Candidate] = []
    refusals = []
    for layout in [*native, *_usual_layouts(request)]:
        try:
            candidate = _candidate(source, request, layout, selection)
        except InputError as error:
            if layout not in native:
                refusals.append(error)
            continue
        if candidates and candidate.planned.forced > candidates[0].planned.forced:
            continue
        candidates.append(candidate)
        if min(candidate.ranks(engines)) >= good_enough:
            break
    if not candidates:
        raise refusals[0]

    def merit(candidate: Candidate) -> tuple[int, list[int]]:
        ranks = candidate.ranks(engines)
        return sum(ranks), ranks

    return max(candidates, key=merit)


def _usual_layouts(request: Request) -> Sequence[str]:
    """Returns the layouts to try first. A scheme, or a target, that has only one layout gets that one."""
    if request.layout:
        return [request.layout]
    schemes = [request.recipe.scheme]
    schemes += [scheme for _, scheme in request.recipe.rules]
    for scheme in filter(None, schemes):
        writer = only_writer_of(scheme)
        if writer:
            return [writer.name]
    if request.targets:
        return demands.required_layouts(request.targets) or TARGETED_LAYOUTS
    return DEFAULT_LAYOUTS


def _other_candidates(source: StoredModel, request: Request, selection: Selection) -> Iterator[Candidate]:
    """Yields the conversion in each remaining layout that can hold it, unless the user named a layout."""
    if request.layout:
        return
    usual = _usual_layouts(request)
    for layout, writer in WRITERS.items():
        if layout not in usual and not writer.only_stacks:
            with suppress(InputError):
                yield _candidate(source, request, layout, selection)


def _first_that_loads(candidates: Iterator[Candidate], targets: Sequence[str]) -> Candidate | None:
    """Returns the first that meets the targets or, with none named, the first that a default engine loads."""
    for candidate in candidates:
        is_met = candidate.meets(targets) if targets else RANKS[True] in candidate.ranks(DEFAULT_ENGINES)
        if is_met:
            return candidate
    return None


def _sparing_layers(source: StoredModel, request: Request, planned: LayoutPlan, engine: Engine) -> LayoutPlan:
    """Returns the plan without the layers that an engine builds unquantized, unless those are most of the model."""
    selection = planned.selection
    modules = (layer.module for layer in selection.layers if _is_plain_linear(layer))
    spared = engine.never_quantizes(planned.deployment, modules)
    if not spared:
        return planned
    reason = f"layer that {engine.title} does not quantize"
    layers = []
    for layer in selection.layers:
        if layer.module in spared:
            layer = layer._replace(role=Role.UNQUANTIZED_IN_ENGINE, spared_because=reason)
        layers.append(layer)
    try:
        sparing = plan_in_layout(source, request, planned.plan.layout, replace(selection, layers=layers))
    except InputError:  # nothing is left to quantize
        return planned
    return sparing if 2 * sparing.parameters >= planned.parameters else planned


def _is_plain_linear(layer: Layer) -> bool:
    return layer.role is Role.LINEAR and not experts_of(layer.module)
