"""Spending a budget of bits: which fused sets gain most from a finer scheme, for the bytes that it adds."""

import glob
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.layouts.common.interfaces import WriterOptions
from qconvert.layouts.compressed_tensors import CompressedTensorsWriter
from qconvert.layouts.registry import only_writer_of
from qconvert.models.names import BLOCK, experts_of
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.quantize.activations import importance_of
from qconvert.plan.quantize.decisions import fused_set
from qconvert.plan.quantize.planner import unsharded_quantize
from qconvert.plan.recipe import Recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import INT8
from qconvert.schemes.scheme import SCHEMES, Scheme
from qconvert.weights.weight import geometry_of, weights_in

# What a set is lifted to: the first that the layout can hold. Both take any shape, and activations in FP8 cost little.
FINER = (SCHEMES["fp8-token"], SCHEMES["fp8-tensor"])


class Noise(NamedTuple):
    """The expected squares of a layer's output, and of the error that rounding adds to it."""

    signal: float
    error: float


Sets = Mapping[str, Sequence[InScheme]]
Survey = Callable[[Sequence[Quantize]], Mapping[str, Noise]]  # reads the weights; by the name of each target


def spend_budget(source: StoredModel, request: Request, bits: float, survey: Survey) -> Recipe:
    """The request's recipe, with as many fused sets lifted to 8 bits as the budget allows, the most useful first."""
    if not 0 < bits < math.inf:
        raise InputError(f"--budget is {bits}. Give an average of bits per weight, such as 5.")
    if request.recipe.scheme is None or request.recipe.scheme.element.bits >= 8:
        raise InputError("--budget lifts layers from 4 bits to 8, so it needs a 4-bit --scheme, such as nvfp4.")
    plan = unsharded_quantize(source, request)
    sets = fused_sets(source, plan.operations)
    parameters = sum(op.target.parameters for members in sets.values() for op in members)
    sizes = {key: stored_bits(source, members) for key, members in sets.items()}
    if (room := bits * parameters - sum(sizes.values())) < 0:
        least = math.ceil(1000 * sum(sizes.values()) / max(parameters, 1)) / 1000
        raise InputError(
            f"--budget is {bits:g}, but these layers take {least:g} bits per weight, scales included, before any is "
            "lifted. Give at least that."
        )
    # What the user has set stays as it is, and so do codes that are only moved.
    free = {
        key: members
        for key, members in sets.items()
        if key not in plan.named_sets and all(isinstance(op, Quantize) for op in members)
    }
    if not free:
        return request.recipe
    finer, lifted = _all_lifted(source, replace(request, layout=plan.layout), free)
    costs = {key: stored_bits(source, lifted[key]) - sizes[key] for key in free}
    order = list(free)
    if sum(costs.values()) > room:
        operations = [op for members in sets.values() for op in members if isinstance(op, Quantize)]
        pairs = zip(operations, importance_of(operations, source, request.calibration), strict=True)
        operations = [replace(op, importance=importance) for op, importance in pairs]
        found = harms(fused_sets(source, operations), survey(operations))
        order.sort(key=lambda key: -found[key] / max(costs[key], 1))
    taken = set(fill(order, costs, room))
    return _lifting(request.recipe, [members for key, members in free.items() if key in taken], finer)


def _lifting(recipe: Recipe, sets: Sequence[Sequence[Operation]], scheme: Scheme) -> Recipe:
    return recipe.then(Recipe(rules=tuple((pattern, scheme) for members in sets for pattern in patterns_for(members))))


def _all_lifted(source: StoredModel, request: Request, free: Sets) -> tuple[Scheme, Sets]:
    """The finer scheme, and the operations of each set under it."""
    sets, refusal = list(free.values()), None
    width = max(sets[0][0].scheme.block[1] or 0, 32)
    for scheme in (*FINER, Scheme(INT8, (1, width), affine=True)):
        try:
            # A layout may hold either scheme and not their mixture.
            unsharded_quantize(source, replace(request, recipe=_lifting(request.recipe, sets[:1], scheme)))
            plan = unsharded_quantize(source, replace(request, recipe=_lifting(request.recipe, sets, scheme)))
        except InputError as error:
            refusal = refusal or error
        else:
            return scheme, fused_sets(source, plan.operations)
    raise InputError(f"--budget cannot lift layers to {FINER[0].name} here. {refusal}")


def fused_sets(source: StoredModel, operations: Iterable[Operation]) -> dict[str, list[InScheme]]:
    """The rounded operations, by the set that must have one scheme."""
    sets = defaultdict(list)
    for op in operations:
        if isinstance(op, InScheme):
            sets[fused_set(source, weights_in(op.source)[0])].append(op)
    return dict(sets)


def patterns_for(members: Sequence[Operation]) -> list[str]:
    """Recipe patterns for a fused set. A layer's many experts need only one."""
    modules = (weights_in(op.source)[0].module for op in members)
    return list(
        dict.fromkeys(glob.escape(experts) if (experts := experts_of(module)) else module for module in modules)
    )


def stored_bits(source: StoredModel, members: Iterable[InScheme]) -> int:
    """Scales included. The dense layout counts as the compressed-tensors file whose values it holds."""
    options, size = WriterOptions(source.model, None, ragged=False, experts=False), 0
    for op in members:
        writer = (only_writer_of(op.scheme) or CompressedTensorsWriter)(options)
        batch, rows, columns = geometry_of(op.source)
        if op.target.scheme:
            size += op.target.nbytes
        else:
            size += batch * writer.weight("", (rows, columns), op.scheme, op.scale_format).nbytes
    return 8 * size


def harms(sets: Mapping[str, Sequence[Operation]], noise: Mapping[str, Noise]) -> dict[str, float]:
    """An estimate, in no unit, of what rounding each set costs the model.

    It is a layer's error relative to its output, which is much the same everywhere, raised where that output is
    loud for a layer of its kind. A set's experts are averaged, since a token meets only a few of them.
    """

    def kind(op: Operation) -> tuple[str, bool]:
        return BLOCK.sub(".", op.target.name), isinstance(op, Quantize) and bool(
            op.importance and op.importance.squares
        )

    signals = defaultdict(list)
    for members in sets.values():
        for op in members:
            signals[kind(op)].append(noise[op.target.name].signal)
    usual = {key: statistics.median(found) for key, found in signals.items()}

    def harm(members: Sequence[Operation]) -> float:
        shares = defaultdict(list)
        for op in members:
            signal, error = noise[op.target.name]
            shares[kind(op)].append(error and error / math.sqrt(signal) / math.sqrt(usual[kind(op)] or signal))
        return sum(map(statistics.fmean, shares.values()))

    return {key: harm(members) for key, members in sets.items()}


def fill(order: Iterable[str], costs: Mapping[str, int], room: float) -> list[str]:
    """Each set in turn that still fits."""
    taken = []
    for key in order:
        if costs[key] <= room:
            taken.append(key)
            room -= costs[key]
    return taken
