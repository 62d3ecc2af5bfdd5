"""Experts gathered into one stack for each projection, for a layout whose loader takes them so."""

from collections.abc import Mapping

from qconvert.models.names import expert_in, experts_of
from qconvert.models.roles import Role
from qconvert.models.stacks import NUMBERED, SWITCH_STACK, experts_in_stack
from qconvert.plan import expert_views
from qconvert.plan.source import StoredModel
from qconvert.weights.weight import Slice, View, Weight


def projection_stacks(source: StoredModel, weight: Weight, stack_module: str) -> dict[str, View] | None:
    """Returns the stacks that take a weight's place, by name. None if the weight stays as it is.

    Where experts are stored one by one, the first one's weights bring the stacks, and the others' bring nothing.
    `stack_module` is what stands for `experts` in the stacks' names.
    """
    model = source.model
    if len(weight.shape) == 3 and SWITCH_STACK.fullmatch(weight.name):
        return {weight.name: weight}
    if not stack_module:
        return None
    expert = expert_in(weight.name) if experts_of(weight.name) else None
    members: Mapping[str, Weight | Slice]
    if expert:
        if expert.number:
            return {}
        experts = expert.parent
        members = source.reading.weights
        leaf = expert.inner.partition(".")[0]
        projections = [usual for usual, numbered in NUMBERED.items() if leaf in (usual, numbered)]
    elif model.role(weight.name) is Role.STACKED_EXPERTS:
        experts = experts_in_stack(weight.name)
        members = expert_views.split(weight, expert_views.known_stacking(model, weight.name))
        projections = list(NUMBERED)
    else:
        return None
    parent = experts.removesuffix(".experts")
    stacks: dict[str, View] = {}
    for projection in projections:
        stack = expert_views.gathered(members, parent, projection)
        if stack:
            stacks[f"{parent}.{stack_module}.{projection}.weight"] = stack
    return stacks or None
