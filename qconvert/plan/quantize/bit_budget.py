"""Spending a budget of bits: which fused sets gain most from a finer scheme, for the bytes that it adds."""

import glob
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from qconvert.engines.registry import DEFAULT_ENGINES
from qconvert.errors import InputError
from qconvert.layouts.common.reader_and_writer import WriterOptions
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.registry import only_writer_of
from qconvert.models.names import BLOCK, experts_of
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.planned_output import UnshardedPlan
from qconvert.plan.quantize.column_importance import importance_of
from qconvert.plan.quantize.planner import unsharded_quantize
from qconvert.plan.quantize.selecting import fused_set
from qconvert.plan.recipe import Recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import INT8
from qconvert.schemes.scheme import SCHEMES, Scheme
from qconvert.weights.weight import geometry_of, weights_in

# What a set is lifted to: the first that the layout can hold. Both take any shape, and activations in FP8 cost little.
FINER = (SCHEMES["fp8-token"], SCHEMES["fp8-tensor"])
# Closer than FP8, but only tried where inputs are not rounded, since int8 inputs can ruin a model.
INTEGER_FINER = SCHEMES["int8-row"]
FINER_BITS = 8
# A layout with no FP8 gets affine int8, in groups as wide as the coarse scheme's, and at least this wide.
LEAST_GROUP = 32


class Noise(NamedTuple):
    """The expected squares of a layer's output, and of the error that rounding adds to it."""

    signal: float
    error: float


Sets = Mapping[str, Sequence[InScheme]]
Survey = Callable[[Sequence[Quantize]], Mapping[str, Noise]]  # reads the weights; by the name of each target
# Runs the model. Given the same sets in several schemes, it returns for each what every set would add to the KL.
MeasureHarms = Callable[[Sequence[Sets]], Sequence[Mapping[str, float]]]


class _Lift(NamedTuple):
    """One finer scheme, and what the sets become when all are lifted to it."""

    scheme: Scheme
    sets: Sets
    engines: frozenset[str]  # those that load a mixture with it


def spend_budget(
    source: StoredModel, request: Request, bits: float, survey: Survey, measure: MeasureHarms | None = None
) -> Recipe:
    """Returns the request's recipe, with as many fused sets lifted to 8 bits as the budget allows.

    `bits` is the average for each quantized weight, scales included. The sets that gain most for their cost go first.
    With `measure` the gain is measured and the finer scheme chosen by it, and otherwise it is estimated.
    """
    if not 0 < bits < math.inf:
        raise InputError(f"--budget is {bits}. Give an average of bits per weight, such as 5.")
    if request.recipe.scheme is None or request.recipe.scheme.element.bits >= FINER_BITS:
        raise InputError("--budget lifts layers from 4 bits to 8, so it needs a 4-bit --scheme, such as nvfp4.")
    plan = unsharded_quantize(source, request)
    sets = fused_sets(source, plan.operations)
    sizes = {key: stored_bits(source, members) for key, members in sets.items()}
    room = _spare_bits(bits, sets, sum(sizes.values()))
    liftable = _liftable(sets, plan.named_sets)
    if not liftable:
        return request.recipe
    lifts = _possible_lifts(source, replace(request, layout=plan.layout), liftable)
    first = next(lifts)
    candidates = [first]
    if measure:
        candidates += [lift for lift in lifts if lift.engines >= first.engines]
        coarse_harm, *finer_harms = measure([liftable, *(lift.sets for lift in candidates)])
        gains = [{key: coarse_harm[key] - harm[key] for key in liftable} for harm in finer_harms]
    elif sum(_costs(source, first, sizes).values()) > room:
        gains = [_surveyed_harms(source, request, sets, survey)]
    else:  # all fit, and no weight need be read
        gains = [dict.fromkeys(liftable, 0.0)]

    outcomes = []
    for lift, gain in zip(candidates, gains, strict=True):
        taken = _best_sets(gain, _costs(source, lift, sizes), room)
        outcomes.append((sum(gain[key] for key in taken), lift.scheme, taken))
    _, finer, taken = max(outcomes, key=itemgetter(0))
    return _lifting(request.recipe, [members for key, members in liftable.items() if key in taken], finer)


def _costs(source: StoredModel, lift: _Lift, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the bits that lifting each set adds."""
    return {key: stored_bits(source, members) - sizes[key] for key, members in lift.sets.items()}


def _best_sets(gains: Mapping[str, float], costs: Mapping[str, int], room: float) -> set[str]:
    order = sorted((key for key in costs if gains[key] >= 0), key=lambda key: -gains[key] / max(costs[key], 1))
    return set(fill(order, costs, room))


def _spare_bits(bits: float, sets: Sets, used_bits: int) -> float:
    """Returns how many bits the budget leaves over before any set is lifted. Raises InputError if it is too small."""
    parameters = 0
    for members in sets.values():
        parameters += sum(op.target.parameters for op in members)
    room = bits * parameters - used_bits
    if room < 0:
        least = math.ceil(1000 * used_bits / max(parameters, 1)) / 1000
        raise InputError(
            f"--budget is {bits:g}, but these layers take {least:g} bits per weight, scales included, before any is "
            "lifted. Give at least that."
        )
    return room


def _liftable(sets: Sets, named_sets: Collection[str]) -> Sets:
    """Returns the sets that may be lifted. What the user has set stays, and so do codes that are only moved."""
    liftable = {}
    for key, members in sets.items():
        if key not in named_sets and all(isinstance(op, Quantize) for op in members):
            liftable[key] = members
    return liftable


def _lifting(recipe: Recipe, sets: Sequence[Sequence[Operation]], scheme: Scheme) -> Recipe:
    """Returns the recipe, followed by rules that give these sets a scheme."""
    rules = []
    for members in sets:
        rules += [(pattern, scheme) for pattern in patterns_for(members)]
    return recipe.then(Recipe(rules=tuple(rules)))


def _possible_lifts(source: StoredModel, request: Request, liftable: Sets) -> Iterator[_Lift]:
    """Yields each finer scheme that the layout holds and the targets load. Raises InputError if there is none."""
    sets = list(liftable.values())
    coarse_width = sets[0][0].scheme.block[1] or 0
    affine = Scheme(INT8, (1, max(coarse_width, LEAST_GROUP)), affine=True)
    refusals = []
    schemes = [*FINER, affine]
    if request.activations in (None, "none"):
        schemes.append(INTEGER_FINER)
    for scheme in schemes:
        try:
            # A layout may hold either scheme and not their mixture.
            mixture = unsharded_quantize(source, replace(request, recipe=_lifting(request.recipe, sets[:1], scheme)))
            plan = unsharded_quantize(source, replace(request, recipe=_lifting(request.recipe, sets, scheme)))
        except InputError as error:
            refusals.append(error)
            continue
        lifted = fused_sets(source, plan.operations)
        engines = frozenset(_loading_engines(mixture) & _loading_engines(plan))
        yield _Lift(scheme, {key: lifted[key] for key in liftable}, engines)
    if len(refusals) == len(schemes):
        raise InputError(f"--budget cannot lift layers to {FINER[0].name} here. {refusals[0]}")


def _loading_engines(plan: UnshardedPlan) -> set[str]:
    return {verdict.engine for verdict in plan.verdicts if verdict.loads and verdict.engine in DEFAULT_ENGINES}


def _surveyed_harms(source: StoredModel, request: Request, sets: Sets, survey: Survey) -> dict[str, float]:
    """Reads the weights, and returns what rounding each set costs the model."""
    operations = []
    for members in sets.values():
        operations += [op for op in members if isinstance(op, Quantize)]
    pairs = zip(operations, importance_of(operations, source, request.calibration), strict=True)
    weighed = [replace(op, importance=importance) for op, importance in pairs]
    return harms(fused_sets(source, weighed), survey(weighed))


def fused_sets(source: StoredModel, operations: Iterable[Operation]) -> dict[str, list[InScheme]]:
    """Returns the operations that give a scheme, by the set that must have one scheme."""
    sets = defaultdict(list)
    for op in operations:
        if isinstance(op, InScheme):
            sets[fused_set(source, weights_in(op.source)[0])].append(op)
    return dict(sets)


def patterns_for(members: Sequence[Operation]) -> list[str]:
    """Returns a recipe's patterns for a fused set. A layer's many experts need only one."""
    patterns = []
    for op in members:
        module = weights_in(op.source)[0].module
        experts = experts_of(module)
        patterns.append(glob.escape(experts) if experts else module)
    return list(dict.fromkeys(patterns))


def stored_bits(source: StoredModel, members: Iterable[InScheme]) -> int:
    """Returns the bits that these operations write, scales included.

    The dense layout counts as the compressed-tensors file whose values it holds.
    """
    options = WriterOptions(source.model, activations=None, ragged=False, experts=False)
    size = 0
    for op in members:
        if op.target.scheme:
            size += op.target.nbytes
            continue
        writer_class = only_writer_of(op.scheme) or CompressedTensorsWriter
        count, rows, columns = geometry_of(op.source)
        size += count * writer_class(options).weight("", (rows, columns), op.scheme, op.scale_format).nbytes
    return 8 * size


def harms(sets: Mapping[str, Sequence[Operation]], noise: Mapping[str, Noise]) -> dict[str, float]:
    """Returns an estimate, in no unit, of what rounding each set costs the model.

    It is a layer's error relative to its output, which is much the same everywhere, raised where that output is
    loud for a layer of its kind. A set's experts are averaged, since a token meets only a few of them.
    """
    signals = defaultdict(list)
    for members in sets.values():
        for op in members:
            signals[_kind_of(op)].append(noise[op.target.name].signal)
    usual_signals = {kind: statistics.median(values) for kind, values in signals.items()}

    def harm(members: Sequence[Operation]) -> float:
        shares = defaultdict(list)
        for op in members:
            kind = _kind_of(op)
            shares[kind].append(_relative_error(noise[op.target.name], usual_signals[kind]))
        return sum(map(statistics.fmean, shares.values()))

    return {key: harm(members) for key, members in sets.items()}


def _kind_of(op: Operation) -> tuple[str, bool]:
    """Returns a key that is equal for layers whose signals compare: one name in any block, and measured alike."""
    is_calibrated = isinstance(op, Quantize) and bool(op.importance and op.importance.squares)
    return BLOCK.sub(".", op.target.name), is_calibrated


def _relative_error(noise: Noise, usual_signal: float) -> float:
    """Returns the error over the geometric mean of the layer's signal and the usual one."""
    if not noise.error:
        return 0.0
    return noise.error / math.sqrt(noise.signal) / math.sqrt(usual_signal or noise.signal)


def fill(order: Iterable[str], costs: Mapping[str, int], room: float) -> list[str]:
    """Returns the sets that are taken if each in turn is taken when it still fits."""
    taken = []
    for key in order:
        if costs[key] <= room:
            taken.append(key)
            room -= costs[key]
    return taken
