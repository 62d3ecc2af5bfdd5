"""Choosing what the user left open, so that the output loads: the layout, the activations, and layers to spare."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from qconvert.engines import verdicts
from qconvert.engines.case import Deployment
from qconvert.engines.rules import RANKS
from qconvert.engines.vllm_names import lists_of
from qconvert.errors import InputError
from qconvert.layouts.registry import WRITERS
from qconvert.models.names import experts_of
from qconvert.models.roles import Role
from qconvert.plan.decide import Layer
from qconvert.plan.drafting import LayoutPlanner, layers_of
from qconvert.plan.reading_back import read_back
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import SCHEMES

DEFAULT_ENGINES = ("vllm", "transformers")  # where no file suits both, the first prevails
DEFAULT_LAYOUTS = ("compressed-tensors", "fp8")


class Candidate(NamedTuple):
    drafter: LayoutPlanner
    deployment: Deployment


def best_drafter(source: StoredModel, request: Request) -> LayoutPlanner:
    """The first that most of the wanted engines load. A lone shard gets the choice of a whole model."""
    engines, refusals = request.targets or DEFAULT_ENGINES, list[InputError]()
    scores: dict[LayoutPlanner, tuple[int, ...]] = {}
    for drafter, deployment in _candidates(source, request, "vllm" in engines, refusals):
        # An engine is no reason to quantize less than was asked for.
        if scores and len(drafter.forced) > len(next(iter(scores)).forced):
            continue
        found = {verdict.engine: verdict.rank for verdict in verdicts(deployment)}
        points = [found[engine] for engine in engines]
        scores[drafter] = sum(points), *points
        if min(points) >= RANKS[True if request.targets else None]:
            break
    if not scores:
        raise refusals[0]
    return max(scores, key=scores.__getitem__)


def _candidates(
    source: StoredModel, request: Request, for_vllm: bool, refusals: list[InputError]
) -> Iterator[Candidate]:
    layers = list(layers_of(source, request.layout))
    for layout in [request.layout] if request.layout else WRITERS if request.targets else DEFAULT_LAYOUTS:
        try:
            first = _candidate(source, request, layout, layers)
        except InputError as error:
            refusals.append(error)
            continue
        first = _sparing(first) if for_vllm else first
        yield first
        # No one form of int8 experts suits both engines. This one suits transformers.
        if request.activations is None and any(case.scheme == SCHEMES["int8-row"] for case in first.deployment.cases):
            yield _candidate(source, replace(request, activations="none"), layout, first.drafter.layers)


def _candidate(source: StoredModel, request: Request, layout: str, layers: Sequence[Layer]) -> Candidate:
    drafter = LayoutPlanner(source, request, layout, layers)
    return Candidate(drafter, read_back(source, drafter.draft(sketch=True), request.tensor_parallel))


def _sparing(candidate: Candidate) -> Candidate:
    """The same without the layers that vLLM builds unquantized, unless those are most of the model."""
    drafter, model = candidate.drafter, candidate.deployment.model
    if (lists := lists_of(candidate.deployment.reader, model.vllm)) is None:
        return candidate

    def is_spared(layer: Layer) -> bool:
        is_plain = layer.role is Role.LINEAR and not experts_of(layer.module)
        built = model.vllm_layer(layer.module, lists.method) if is_plain else None
        return built is not None and bool(built.kind) and built.prefix is None

    if spared := {layer.name for layer in drafter.layers if is_spared(layer)}:
        layers = [
            each._replace(role=Role.UNQUANTIZED_IN_VLLM) if each.name in spared else each for each in drafter.layers
        ]
        with suppress(InputError):  # nothing is left to quantize
            other = _candidate(drafter.source, drafter.request, drafter.layout, layers)
            if 2 * other.drafter.parameters >= drafter.parameters:
                return other
    return candidate
