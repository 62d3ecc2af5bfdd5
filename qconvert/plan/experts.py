"""Experts, stacked in one 3-D tensor or apart, and the views that give either form from the other."""

from collections import ChainMap, defaultdict
from collections.abc import Mapping
from itertools import chain, count, takewhile
from typing import Any, cast

from qconvert.errors import InputError
from qconvert.layouts.weight import Slice, Stack, View, Weight, geometry_of, oriented
from qconvert.models.model import Model
from qconvert.models.names import expert_in, glob_of
from qconvert.models.roles import Role
from qconvert.models.stacks import MLX_STACK, NUMBERED, STACKS, Stacking, separate_stack
from qconvert.storage import limits


def known_stacking(model: Model, name: str) -> Stacking:
    stacking = model.stacking(name)
    if stacking is None:
        raise InputError(
            f"{name} {list(model.shapes[name])} looks like stacked experts, but nothing tells which axis holds their "
            f"inputs. Leave it unquantized with --skip '{glob_of(name)}'."
        )
    return stacking


def split(weight: Weight, stacking: Stacking, numbered: bool = False) -> dict[str, Slice]:
    """Each expert's projections, by the name of the weight that it would be. `numbered` names them as Mixtral does."""
    weight = oriented(weight, stacking.is_transposed)
    experts, rows, _ = weight.geometry
    if experts > (most := limits.EXPERTS if weight.parameters else 0):
        raise InputError(f"{weight.name} {list(weight.shape)} stacks {experts:,} experts, past the limit of {most:,}.")
    if separate := separate_stack(weight.name):
        parent, projection = separate[1], NUMBERED[separate[2]] if numbered else separate[2]
        return {f"{parent}.experts.{n}.{projection}.weight": Slice(weight, n, 0, 1, rows) for n in range(experts)}
    parent, _, leaf = weight.name.rpartition(".")
    if leaf not in STACKS:
        raise InputError(
            f"{weight.name} stacks experts that loaders have no names for one by one. Round them in place with "
            f"--layout dense, or keep them with --skip '{glob_of(parent)}'."
        )
    projections = STACKS[leaf]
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
    found = {}
    for parent, number in counts.items():
        held = {f"{parent}.{leaf}": projections for leaf, projections in STACKS.items()}
        if stacking is Stacking.SEPARATE:
            held = {f"{parent.removesuffix('experts')}{each}.weight": (each,) for each in chain(*STACKS.values())}
        for stack, projections in held.items():
            names = [[f"{parent}.{index}.{projection}.weight" for projection in projections] for index in range(number)]
            shapes = {geometry_of(weights[name]) if name in weights else None for group in names for name in group}
            if len(shapes) == 1 and None not in shapes:
                members = tuple(tuple(weights[name] for name in group) for group in names)
                found[stack] = Stack(members, stacking is Stacking.INTERLEAVED)
    return found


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
            has_names = name.rpartition(".")[2] in STACKS or (len(weight.shape) == 3 and separate_stack(name))
            if has_names and name not in other.shapes and (how := model.stacking(weight.name)):
                self.slices |= split(weight._replace(name=name), how, is_numbered(other))
        self.stacks: dict[Stacking, dict[str, Stack]] = {}

    def match(self, wanted: Weight) -> tuple[Weight, View | None]:
        """`wanted`, turned if need be, and the view that lies the same way round. Shapes are not compared."""
        if (own := self.weights.get(wanted.name)) is not None:
            if wanted.scheme is None and own.scheme and own.shape == wanted.shape:
                return oriented(wanted, own.transposed), own
            return wanted, oriented(own, wanted.transposed)
        if self.other.role(wanted.name) is Role.STACKED_EXPERTS and (how := self.other.stacking(wanted.name)):
            apart = ChainMap[str, Any](self.slices, cast(dict[str, Weight], self.weights))
            if stack := MLX_STACK.fullmatch(wanted.name):
                return wanted, gathered(apart, stack[1], stack[2])
            if how not in self.stacks:
                self.stacks[how] = stacks(apart, how)
            return oriented(wanted, how.is_transposed), self.stacks[how].get(wanted.name)
        return wanted, self.slices.get(wanted.name)
