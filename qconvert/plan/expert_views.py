"""Experts, stacked in one 3-D tensor or apart, and the views that give either form from the other."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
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
    stacking = model.stacking(name)
    if stacking is None:
        raise InputError(
            f"{name} {list(model.shapes[name])} looks like stacked experts, but nothing tells which axis holds their "
            f"inputs. Leave it unquantized with --skip '{glob_of(name)}'."
        )
    return stacking


def facing(model: Model, stack: Weight) -> Weight:
    """The stack as a batch of matrices, one for each expert, with their output channels as rows."""
    stacking = known_stacking(model, stack.name)
    if stacking is not Stacking.FLATTENED:
        return oriented(stack, stacking.is_transposed)
    experts = model.count("moe_num_experts") or 1
    rows, columns = stack.shape
    return oriented(stack._replace(shape=(experts, rows // experts, columns)), _is_flattened_output(stack.name))


def _is_flattened_output(stack: str) -> bool:
    """Whether this is the one of DBRX's stacks that holds each expert's matrix transposed."""
    return stack.endswith(".w2")


def slices_of(model: Model, stack: Weight, numbered: bool = False) -> dict[str, Slice]:
    """`split`, for a stack as this model stores it. Raises InputError if its experts have no names one by one."""
    stacking = known_stacking(model, stack.name)
    if not has_names_apart(model, stack.name):
        raise InputError(
            f"{stack.name} stacks experts that loaders have no names for one by one. Round them in place with "
            f"--layout dense, or keep them with --skip '{glob_of(stack.module.rpartition('.')[0])}'."
        )
    return split(stack if len(stack.shape) == 3 else facing(model, stack), stacking, numbered)


def has_names_apart(model: Model, name: str) -> bool:
    """Whether this is a stack whose experts loaders can take one by one."""
    stacking = model.stacking(name)
    return stacking is not None and bool(projections_in(name, model.shapes, stacking))


def stack_led_by(model: Model, member: str) -> str | None:
    """The module of the stack whose first projection this is. `member` has a star for its expert's number."""
    parent, _, projection = member.rpartition(".*.")
    for stacking in Stacking:
        for stack, projections in stacking.stacks_of(parent).items():
            if projection == projections[0] and stack in model.shapes:
                return stack.removesuffix(".weight")
    return None


def split(weight: Weight, stacking: Stacking, numbered: bool = False) -> dict[str, Slice]:
    """Each expert's projections, by the name of the weight that it would be. `numbered` names them as Mixtral does."""
    if stacking is not Stacking.FLATTENED:  # which `facing` has turned
        weight = oriented(weight, stacking.is_transposed)
    experts, rows, _ = weight.geometry
    if experts > (most := limits.EXPERTS if weight.parameters else 0):
        raise InputError(f"{weight.name} {list(weight.shape)} stacks {experts:,} experts, past the limit of {most:,}.")
    parent = experts_in_stack(weight.name)
    if separate := separate_stack(weight.name):
        projection = NUMBERED[separate[2]] if numbered else separate[2]
        return {f"{parent}.{n}.{projection}.weight": Slice(weight, n, 0, 1, rows) for n in range(experts)}
    projections = stacking.stacks_of(parent)[weight.name]
    each, step = rows // len(projections), len(projections) if stacking is Stacking.INTERLEAVED else 1
    return {
        f"{parent}.{index}.{projection}.weight": Slice(weight, index, place if step > 1 else place * each, step, each)
        for index in range(experts)
        for place, projection in enumerate(projections)
    }


def stacks(weights: Mapping[str, Weight | Slice], stacking: Stacking) -> dict[str, Stack]:
    """The stacks that these weights add up to, by name."""
    counts: dict[str, int] = defaultdict(int)
    for name in weights:
        if (expert := expert_in(name)) and expert.inner.endswith(".weight"):
            counts[expert.parent] = max(counts[expert.parent], min(expert.number + 1, len(weights)))
    is_interleaved = stacking is Stacking.INTERLEAVED
    found = {}
    for parent, number in counts.items():
        for stack, projections in stacking.stacks_of(parent).items():
            names = [[f"{parent}.{index}.{projection}.weight" for projection in projections] for index in range(number)]
            shapes = {geometry_of(weights[name]) if name in weights else None for group in names for name in group}
            if len(shapes) == 1 and None not in shapes:
                members = tuple(tuple(weights[name] for name in group) for group in names)
                is_flat = stacking is Stacking.FLATTENED
                found[stack] = _end_to_end(stack, members) if is_flat else Stack(members, is_interleaved)
    return found


def _end_to_end(stack: str, members: Sequence[Sequence[Weight | Slice]]) -> Stack:
    """One of DBRX's stacks: a single matrix, in which each expert's rows follow the last one's."""
    matrices = [matrix for (matrix,) in members]
    if _is_flattened_output(stack):
        matrices = [oriented(each, True) if isinstance(each, Weight) else each for each in matrices]
    return Stack((tuple(matrices),), False)


def is_numbered(model: Model) -> bool:
    return model.expert_form == NUMBERED["down_proj"]


def gathered(apart: Mapping[str, Weight | Slice], parent: str, projection: str) -> Stack | None:
    """One projection of all the experts that a module holds, under either of its names."""
    for leaf in (projection, NUMBERED[projection]):
        names = takewhile(apart.__contains__, (f"{parent}.experts.{number}.{leaf}.weight" for number in count()))
        members = [apart[name] for name in names]
        if len(set(map(geometry_of, members))) == 1:
            return Stack(tuple((member,) for member in members), False)
    return None


def dense_shape(view: View, transposed: bool) -> tuple[int, ...]:
    batch, rows, columns = geometry_of(view)
    return (batch, columns, rows) if transposed else (batch, rows, columns)


class Matcher:
    """Finds, among one checkpoint's weights, the counterpart of a weight of another."""

    def __init__(self, weights: Mapping[str, Weight], model: Model, other: Model) -> None:
        self.weights, self.other = weights, other
        self.slices: dict[str, Slice] = {}
        for name, weight in weights.items():
            if name in other.shapes or not is_stack(name, weight.shape) or not has_names_apart(model, weight.name):
                continue
            how = known_stacking(model, weight.name)
            if separate_stack(name) or name in how.stacks_of(experts_in_stack(name)):
                self.slices |= split(facing(model, weight)._replace(name=name), how, is_numbered(other))
        self.stacks: dict[Stacking, dict[str, Stack]] = {}

    def match(self, wanted: Weight) -> tuple[Weight, View | None]:
        """`wanted`, turned if need be, and the view that lies the same way round. Shapes are not compared."""
        if (own := self.weights.get(wanted.name)) is not None:
            if wanted.scheme is None and own.scheme and own.shape == wanted.shape:
                return oriented(wanted, own.transposed), own
            return wanted, oriented(own, wanted.transposed)
        if self.other.role(wanted.name) is Role.STACKED_EXPERTS and (how := self.other.stacking(wanted.name)):
            apart = ChainMap[str, Any](self.slices, cast(dict[str, Weight], self.weights))
            if stack := SWITCH_STACK.fullmatch(wanted.name):
                return wanted, gathered(apart, stack[1], stack[2])
            if how not in self.stacks:
                self.stacks[how] = stacks(apart, how)
            return oriented(wanted, how.is_transposed), self.stacks[how].get(wanted.name)
        return wanted, self.slices.get(wanted.name)
