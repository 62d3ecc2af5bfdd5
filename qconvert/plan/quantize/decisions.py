"""From a recipe's rules to a decision for each layer, with its reason."""

import fnmatch
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from qconvert.engines import fused_sets
from qconvert.errors import InputError
from qconvert.layouts.common.interfaces import FLOATS
from qconvert.models.roles import BY_DEFAULT, OPTIONAL, Role
from qconvert.models.stacks import experts_in_stack
from qconvert.plan.expert_kinds import stand_ins_of
from qconvert.plan.recipe import Recipe
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import SCHEMES, Scheme
from qconvert.weights.weight import Weight


class Layer(NamedTuple):
    module: str
    weight: Weight
    role: Role
    fused: str  # equal for layers that need one scheme
    held: Scheme | None  # in the source
    obstacle: str | None  # why it cannot be quantized at all
    copies: int  # how many it stands for: itself, and the experts that are like it
    is_usual: bool = False  # the layout's engine quantizes it by default, whatever its role
    spared_because: str | None = None  # why a scheme does not apply to it, where its role does not say


class Decision(NamedTuple):
    scheme: Scheme | None
    reason: str
    asked: bool = False  # a pattern named it
    forced: bool = False  # the user wanted it quantized, and the format cannot hold it or a partner


@dataclass(frozen=True)
class Selection:
    """A recipe, applied to one layer of each kind."""

    recipe: Recipe
    layers: Sequence[Layer]
    stand_ins: Sequence[str]  # for each weight of the source, the name of the one that stands for it
    matches: Callable[[str, bool], list[str]]  # the modules that a pattern takes, by whether it is a skip
    stored: Callable[[Scheme], Scheme] = lambda scheme: scheme  # the layout's own form of each

    def agreed(self, cannot_shape: Callable[[Layer, Scheme], str | None] = lambda *_: None) -> dict[str, Decision]:
        """By module, once fused layers agree with each other, and with the shapes that a layout can hold."""
        decisions = dict(self._wanted)
        for members in self._fused.values():
            _agree(members, decisions, cannot_shape)
        return decisions

    @cached_property
    def _fused(self) -> dict[str, list[Layer]]:
        fused = defaultdict(list)
        for layer in self.layers:
            if layer.obstacle is None:
                fused[layer.fused].append(layer)
        return dict(fused)

    @cached_property
    def _wanted(self) -> dict[str, Decision]:
        recipe, modules = self.recipe, {layer.module: layer for layer in self.layers}
        # Given the scheme that it already has, a quantized source only changes layout: its dense layers stay dense.
        held = {layer.held.name for layer in self.layers if layer.held}
        default = None if recipe.scheme and held == {recipe.scheme.name} else recipe.scheme
        decisions = {layer.module: _default(layer, default) for layer in self.layers}

        def named(pattern: str, is_skip: bool) -> list[Layer]:
            return [modules[module] for module in self.matches(pattern, is_skip) if module in modules]

        def skip(layer: Layer, pattern: str, asked: bool) -> None:
            before = decisions[layer.module]  # one that is dense anyway keeps its reason
            decisions[layer.module] = Decision(None, f"skipped by {pattern}" if before.scheme else before.reason, asked)

        for pattern, scheme in recipe.rules:
            if pattern in recipe.skip_rules:
                # Whole fused sets go dense, but not as asked for, so that a later rule for one member takes all along.
                for key in {layer.fused for layer in named(pattern, True)}:
                    for layer in self._fused.get(key, ()):
                        skip(layer, pattern, False)
                continue
            matches = named(pattern, False)
            able = [layer for layer in matches if layer.obstacle is None]
            # A broad pattern must not sweep up the head; one that matches nothing else is there to name it.
            chosen = [layer for layer in able if layer.role not in OPTIONAL or layer.held or layer.is_usual] or able
            if scheme and not chosen:
                raise InputError(f"--set {pattern}: {matches[0].module} cannot be quantized: {matches[0].obstacle}.")
            for layer in chosen if scheme else able:
                decisions[layer.module] = Decision(scheme, f"set by {pattern}", asked=True)
        for pattern in recipe.skip:
            for layer in named(pattern, True):
                skip(layer, pattern, True)
        return {
            module: each._replace(scheme=each.scheme and self.stored(each.scheme)) for module, each in decisions.items()
        }


def select(source: StoredModel, recipe: Recipe) -> Selection:
    """Experts that the same patterns take are decided together."""
    weights = source.reading.weights
    # A tensor that is no module's `.weight` goes by its own name, which no module may shadow.
    shadowing = {f"{name}.weight" for name in weights if not name.endswith(".weight")} & weights.stored.keys()

    def module_of(name: str) -> str:
        return name if name in shadowing else name.removesuffix(".weight")

    names = {module_of(name): name for name in weights} if recipe.rules or recipe.skip else {}

    @cache
    def matches(pattern: str, is_skip: bool) -> list[str]:
        absent = source.model.absent_heads if is_skip else ()  # they have no weight, and a skip may name them
        return _matches("--skip" if is_skip else "--set", pattern, [*names, *absent] if absent else names)

    marks: dict[str, tuple[object, ...]] = {name: (name,) for name in shadowing}
    patterns = [(pattern, pattern in recipe.skip_rules) for pattern, _ in recipe.rules]
    for number, pattern in enumerate((*patterns, *((pattern, True) for pattern in recipe.skip))):
        with suppress(InputError):  # it is raised again in its turn
            for name in filter(None, map(names.get, matches(*pattern))):
                marks[name] = *marks.get(name, ()), number
    stand_ins = stand_ins_of(source, marks)
    layers = [_layer(source, weights[name], module_of(name), count) for name, count in Counter(stand_ins).items()]
    return Selection(recipe, layers, stand_ins, matches)


def fused_set(source: StoredModel, weight: Weight) -> str:
    """A key that is equal for weights that need one scheme."""
    is_stack = source.model.role(weight.name) is Role.STACKED_EXPERTS
    return experts_in_stack(weight.name) if is_stack else fused_sets.scheme_set(source.model, weight.module)


def _layer(source: StoredModel, weight: Weight, module: str, copies: int) -> Layer:
    role, obstacle = source.model.role(weight.name), None
    if role not in BY_DEFAULT and role not in OPTIONAL:
        obstacle = role.value
    elif not weight.scheme and weight.data.tensor.dtype not in FLOATS:
        obstacle = f"stored as {weight.data.tensor.dtype}"
    held = weight.scheme and SCHEMES.get(weight.scheme.name, weight.scheme)
    return Layer(module, weight, role, fused_set(source, weight), held, obstacle, copies)


def _default(layer: Layer, scheme: Scheme | None) -> Decision:
    if layer.obstacle:
        return Decision(None, layer.obstacle)
    if layer.role in OPTIONAL and not layer.is_usual and not (layer.held and scheme is None):
        return Decision(None, layer.spared_because or layer.role.value)
    if scheme:
        return Decision(scheme, layer.role.value)
    return Decision(layer.held, "as in the source")


def _matches(flag: str, pattern: str, modules: Collection[str]) -> list[str]:
    """A pattern takes the modules that it names and all that lie inside them. It may end in `.weight`."""
    glob = pattern.removesuffix(".weight")
    if glob in modules:
        return [glob]
    named = re.compile(f"{fnmatch.translate(glob)}|{fnmatch.translate(glob + '.*')}")
    if found := list(filter(named.match, modules)):
        return found
    near = next((module for module in modules if glob.strip("*.") in module), None)
    hint = (
        f"A pattern is a glob over the whole name, such as '*{glob.strip('*')}*' for {near}"
        if near
        else "`qconvert inspect` lists the names"
    )
    raise InputError(f"{flag} {pattern!r} matches no module. {hint}.")


def _agree(
    members: list[Layer], decisions: dict[str, Decision], cannot_shape: Callable[[Layer, Scheme], str | None]
) -> None:
    """Engines refuse a fused set that is quantized in part, or in two ways. Dense prevails, then a named scheme."""
    asked = [layer for layer in members if decisions[layer.module].asked]
    leader = next(
        (layer for layer in asked or members if decisions[layer.module].scheme is None), (asked or members)[0]
    )
    lead = decisions[leader.module]
    if lead.scheme:
        for layer in asked:
            if decisions[layer.module].scheme != lead.scheme:
                raise InputError(
                    f"{leader.module} and {layer.module} are fused by engines, so they need one scheme. Change --set."
                )
        for layer in members:
            if problem := cannot_shape(layer, lead.scheme):
                leader, lead = layer, Decision(None, problem, forced=True)
                decisions[layer.module] = lead
                break
    for layer in members:
        if decisions[layer.module].scheme != lead.scheme:
            decisions[layer.module] = Decision(lead.scheme, f"fused with {leader.module}", forced=lead.forced)
