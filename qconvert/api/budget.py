"""--budget: from an average of bits per weight to a recipe that meets it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qconvert.errors import InputError
from qconvert.options import ReadOptions
from qconvert.plan.activations import importance_of
from qconvert.plan.budget import fill, fused_sets, harms, patterns_for, stored_bits
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.quantize import plan_quantize
from qconvert.plan.recipe import Recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import SCHEMES, Scheme

# What a set is lifted to: the first that the layout can hold. Both take any shape, and activations in FP8 cost little.
FINER = (SCHEMES["fp8-token"], SCHEMES["fp8-tensor"])
Sets = Mapping[str, Sequence[InScheme]]


def within_budget(opened: StoredModel, request: Request, bits: float, options: ReadOptions) -> Recipe:
    """The request's recipe, with as many fused sets lifted to 8 bits as the budget allows, the most useful first."""
    if not 0 < bits < math.inf:
        raise InputError(f"--budget is {bits}. Give an average of bits per weight, such as 5.")
    if request.recipe.scheme is None or request.recipe.scheme.element.bits >= 8:
        raise InputError("--budget lifts layers from 4 bits to 8, so it needs a 4-bit --scheme, such as nvfp4.")
    plan = plan_quantize(opened, request)
    sets = fused_sets(opened, plan.operations)
    parameters = sum(op.target.parameters for members in sets.values() for op in members)
    sizes = {key: stored_bits(opened, members) for key, members in sets.items()}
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
        if all(isinstance(op, Quantize) and not op.reason.startswith("set by") for op in members)
    }
    if not free:
        return request.recipe
    finer, lifted = _all_lifted(opened, replace(request, layout=plan.layout), free)
    costs = {key: stored_bits(opened, lifted[key]) - sizes[key] for key in free}
    order = list(free)
    if sum(costs.values()) > room:
        found = _survey(opened, request, sets, options)
        order.sort(key=lambda key: -found[key] / max(costs[key], 1))
    taken = set(fill(order, costs, room))
    return _lifting(request.recipe, [members for key, members in free.items() if key in taken], finer)


def _lifting(recipe: Recipe, sets: Sequence[Sequence[Operation]], scheme: Scheme) -> Recipe:
    return recipe.then(Recipe(rules=tuple((pattern, scheme) for members in sets for pattern in patterns_for(members))))


def _all_lifted(opened: StoredModel, request: Request, free: Sets) -> tuple[Scheme, Sets]:
    """The finer scheme, and the operations of each set under it."""
    sets, refusal = list(free.values()), None
    for scheme in FINER:
        try:
            # A layout may hold either scheme and not their mixture.
            plan_quantize(opened, replace(request, recipe=_lifting(request.recipe, sets[:1], scheme)))
            plan = plan_quantize(opened, replace(request, recipe=_lifting(request.recipe, sets, scheme)))
        except InputError as error:
            refusal = refusal or error
        else:
            return scheme, fused_sets(opened, plan.operations)
    raise InputError(f"--budget cannot lift layers to {FINER[0].name} here. {refusal}")


def _survey(opened: StoredModel, request: Request, sets: Sets, options: ReadOptions) -> dict[str, float]:
    # Imported here, so that a refusal loads neither NumPy nor a compiler.
    from qconvert.backends.select import choose, workload
    from qconvert.runtime.survey import survey

    operations = [op for members in sets.values() for op in members if isinstance(op, Quantize)]
    guides = importance_of(operations, opened, request.calibration)
    operations = [replace(op, importance=guide) for op, guide in zip(operations, guides, strict=True)]
    load = workload(opened.checkpoint.size, len(operations), request.rule.name == "search")
    device = choose(options.get("device", "auto"), options.get("threads"), load)
    return harms(fused_sets(opened, operations), survey(opened.checkpoint, operations, request.rule, device))
