"""Experts, stacked in one 3-D tensor or apart, and the views that give either form from the other."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, cast

from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.models.model import Model
from qconvert.models.names import expert_in, glob_of
from qconvert.models.roles import Role
from qconvert.models.stacks import (
    NUMBERED,
    SWITCH_STACK,
    Stacking,
    experts_in_stack,
    is_stack,
    projections_in,
    separate_stack,
)
from qconvert.weights.derived import oriented
from qconvert.weights.weight import Slice, Stack, View, Weight, geometry_of


def known_stacking(model: Model, name: str) -> Stacking:
    """Returns how the tensor `name` stacks its experts. Raises InputError if nothing tells."""
    stacking = model.stacking(name)
    if stacking is None:
        raise InputError(
            f"{name} {list(model.shapes[name])} looks like stacked experts, but nothing tells which axis holds their "
            f"inputs. Leave it unquantized with --skip '{glob_of(name)}'."
        )
    return stacking


def facing(model: Model, stack: Weight) -> Weight:
    """Returns the stack as a batch of matrices, one for each expert, with their output channels as rows."""
    stacking = known_stacking(model, stack.name)
    if stacking is not Stacking.FLATTENED:
        return oriented(stack, stacking.is_transposed)
    experts = model.count("moe_num_experts") or 1
    rows, columns = stack.shape
    batched = stack._replace(shape=(experts, rows // experts, columns))
    return oriented(batched, _is_flattened_output(stack.name))


def _is_flattened_output(stack: str) -> bool:
    """Whether this is the one of DBRX's stacks that holds each expert's matrix transposed."""
    return stack.endswith(".w2")


def slices_of(model: Model, stack: Weight, numbered: bool = False) -> dict[str, Slice]:
    """Splits a stack of this model into its experts' weights. Raises InputError if loaders have no names for those."""
    stacking = known_stacking(model, stack.name)
    if not has_names_apart(model, stack.name):
        raise InputError(
            f"{stack.name} stacks experts that loaders have no names for one by one. Round them in place with "
            f"--layout dense, or keep them with --skip '{glob_of(stack.module.rpartition('.')[0])}'."
        )
    if len(stack.shape) != 3:
        stack = facing(model, stack)
    return split(stack, stacking, numbered)


def has_names_apart(model: Model, name: str) -> bool:
    """Whether this is a stack whose experts loaders can take one by one."""
    stacking = model.stacking(name)
    return stacking is not None and bool(projections_in(name, model.shapes, stacking))


def stack_led_by(model: Model, member: str) -> str | None:
    """Returns the module of the stack whose first projection is `member`, a name such as `mlp.experts.*.gate_proj`."""
    parent, _, projection = member.rpartition(".*.")
    for stacking in Stacking:
        for stack, projections in stacking.stacks_of(parent).items():
            if projection == projections[0] and stack in model.shapes:
                return stack.removesuffix(".weight")
    return None


def split(weight: Weight, stacking: Stacking, numbered: bool = False) -> dict[str, Slice]:
    """Returns each expert's projections as slices of the stack, under the names that they would have apart.

    With `numbered` they are named as Mixtral's are: w1, w2 and w3.
    """
    if stacking is not Stacking.FLATTENED:  # `facing` has turned such a stack already
        weight = oriented(weight, stacking.is_transposed)
    experts, rows, _ = weight.geometry
    most = limits.EXPERTS if weight.parameters else 0
    if experts > most:
        raise InputError(f"{weight.name} {list(weight.shape)} stacks {experts:,} experts, past the limit of {most:,}.")
    parent = experts_in_stack(weight.name)
    separate = separate_stack(weight.name)
    if separate:
        projection = NUMBERED[separate[2]] if numbered else separate[2]
        projections: Sequence[str] = [projection]
    else:
        projections = stacking.stacks_of(parent)[weight.name]

    rows_each = rows // len(projections)
    row_step = len(projections) if stacking is Stacking.INTERLEAVED else 1
    slices = {}
    for expert in range(experts):
        for place, projection in enumerate(projections):
            first_row = place if row_step > 1 else place * rows_each
            slices[f"{parent}.{expert}.{projection}.weight"] = Slice(weight, expert, first_row, row_step, rows_each)
    return slices


def stacks(weights: Mapping[str, Weight | Slice], stacking: Stacking) -> dict[str, Stack]:
    """Returns the stacks that these experts' weights add up to, by name. One that lacks a member is left out."""
    complete = {}
    for parent, experts in _expert_counts(weights).items():
        for stack_name, projections in stacking.stacks_of(parent).items():
            members = _members(weights, parent, experts, projections)
            if members is None:
                continue
            if stacking is Stacking.FLATTENED:
                complete[stack_name] = _end_to_end(stack_name, members)
            else:
                complete[stack_name] = Stack(members, stacking is Stacking.INTERLEAVED)
    return complete


def _expert_counts(weights: Mapping[str, Weight | Slice]) -> dict[str, int]:
    """Returns the number of experts under each module, by the highest number that a name has."""
    counts: dict[str, int] = defaultdict(int)
    for name in weights:
        expert = expert_in(name)
        if expert and expert.inner.endswith(".weight"):
            implied = min(expert.number + 1, len(weights))  # a huge number in a name must not cost a huge loop
            counts[expert.parent] = max(counts[expert.parent], implied)
    return counts


def _members(
    weights: Mapping[str, Weight | Slice], parent: str, experts: int, projections: Sequence[str]
) -> tuple[tuple[Weight | Slice, ...], ...] | None:
    """Returns these projections for each expert, or None if one is missing or their shapes differ."""
    members = []
    geometries: set[tuple[int, int, int]] = set()
    for expert in range(experts):
        names = [f"{parent}.{expert}.{projection}.weight" for projection in projections]
        if not all(name in weights for name in names):
            return None
        matrices = tuple(weights[name] for name in names)
        geometries.update(map(geometry_of, matrices))
        members.append(matrices)
    return tuple(members) if len(geometries) == 1 else None


def _end_to_end(stack: str, members: Sequence[Sequence[Weight | Slice]]) -> Stack:
    """Returns one of DBRX's stacks: a single matrix, in which each expert's rows follow the last one's."""
    matrices = [matrix for (matrix,) in members]
    if _is_flattened_output(stack):
        matrices = [oriented(matrix, True) if isinstance(matrix, Weight) else matrix for matrix in matrices]
    return Stack((tuple(matrices),), False)


def is_numbered(model: Model) -> bool:
    """Whether the model names its experts' projections w1, w2 and w3, as Mixtral does."""
    return model.expert_form == NUMBERED["down_proj"]


def gathered(apart: Mapping[str, Weight | Slice], parent: str, projection: str) -> Stack | None:
    """Stacks one projection of all the experts under `parent`. Returns None if there are none, or shapes differ."""
    for leaf in (projection, NUMBERED[projection]):
        members = []
        for number in count():
            member = apart.get(f"{parent}.experts.{number}.{leaf}.weight")
            if member is None:
                break
            members.append(member)
        geometries = {geometry_of(member) for member in members}
        if len(geometries) == 1:
            return Stack(tuple((member,) for member in members), False)
    return None


def dense_shape(view: View, transposed: bool) -> tuple[int, ...]:
    """Returns the 3-D shape of the tensor that holds this view unquantized."""
    batch, rows, columns = geometry_of(view)
    return (batch, columns, rows) if transposed else (batch, rows, columns)


class Matcher:
    """Finds the counterparts of another model's weights among these, whether either side stacks its experts or not."""

    def __init__(self, weights: Mapping[str, Weight], model: Model, other: Model) -> None:
        self.weights = weights
        self.other = other
        self.slices = _slices_of_unmatched_stacks(weights, model, other)
        self.stacks: dict[Stacking, dict[str, Stack]] = {}

    def match(self, wanted: Weight) -> tuple[Weight, View | None]:
        """Returns `wanted` and its counterpart, with one of them transposed if need be. Shapes are not compared."""
        namesake = self.weights.get(wanted.name)
        if namesake is not None:
            if wanted.scheme is None and namesake.scheme and namesake.shape == wanted.shape:
                return oriented(wanted, namesake.transposed), namesake
            return wanted, oriented(namesake, wanted.transposed)

        is_stacked = self.other.role(wanted.name) is Role.STACKED_EXPERTS
        stacking = self.other.stacking(wanted.name) if is_stacked else None
        if stacking is None:
            return wanted, self.slices.get(wanted.name)

        apart = ChainMap[str, Any](self.slices, cast(dict[str, Weight], self.weights))
        one_projection = SWITCH_STACK.fullmatch(wanted.name)
        if one_projection:
            return wanted, gathered(apart, one_projection[1], one_projection[2])
        if stacking not in self.stacks:
            self.stacks[stacking] = stacks(apart, stacking)
        return oriented(wanted, stacking.is_transposed), self.stacks[stacking].get(wanted.name)


def _slices_of_unmatched_stacks(weights: Mapping[str, Weight], model: Model, other: Model) -> dict[str, Slice]:
    """Splits each of the model's stacks that the other model has no tensor for, into slices under the other's names."""
    slices: dict[str, Slice] = {}
    for name, weight in weights.items():
        if name in other.shapes or not is_stack(name, weight.shape) or not has_names_apart(model, weight.name):
            continue
        stacking = known_stacking(model, weight.name)
        if separate_stack(name) or name in stacking.stacks_of(experts_in_stack(name)):
            stack = facing(model, weight)._replace(name=name)
            slices |= split(stack, stacking, is_numbered(other))
    return slices
