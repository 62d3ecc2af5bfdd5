"""From a recipe's rules to a decision for each layer, with its reason."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.models.roles import OPTIONAL, Role
from qconvert.plan.recipe import Recipe
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight


class Layer(NamedTuple):
    """A weight of the source that gets a decision, for itself and for any experts that are like it."""

    module: str
    weight: Weight
    role: Role
    fused: str  # equal for layers that need one scheme
    source_scheme: Scheme | None
    obstacle: str | None  # why it cannot be quantized at all
    copies: int  # how many it stands for: itself, and the experts that are like it
    is_usual: bool = False  # the layout's loader quantizes it by default, whatever its role
    spared_because: str | None = None  # why a scheme does not apply to it, where its role does not say


class Decision(NamedTuple):
    """A layer's scheme, or None to leave it unquantized, with the reason that a dry run shows."""

    scheme: Scheme | None
    reason: str
    asked: bool = False  # a pattern named it
    forced: bool = False  # the user wanted it quantized, and the format cannot hold it or a partner


ShapeCheck = Callable[[Layer, Scheme], str | None]  # gives the reason, if a layout cannot hold the layer in the scheme


def _any_shape(layer: Layer, scheme: Scheme) -> None:
    return None


def _as_it_is(scheme: Scheme) -> Scheme:
    return scheme


@dataclass(frozen=True)
class Selection:
    """A recipe, and one layer of each kind to apply it to."""

    recipe: Recipe
    layers: Sequence[Layer]
    stand_ins: Sequence[str]  # for each weight of the source, the name of the one that stands for it
    matches: Callable[[str, bool], list[str]]  # the modules that a pattern takes, by whether it is a skip
    stored: Callable[[Scheme], Scheme] = _as_it_is  # gives the layout's own form of a scheme

    def agreed(self, cannot_shape: ShapeCheck = _any_shape) -> dict[str, Decision]:
        """Returns each module's decision, once fused layers agree with each other and with what a layout can hold."""
        decisions = dict(self._wanted)
        for members in self._fused_sets.values():
            _agree(members, decisions, cannot_shape)
        return decisions

    @cached_property
    def _fused_sets(self) -> dict[str, list[Layer]]:
        """The layers that can be quantized, by the set that needs one scheme."""
        sets = defaultdict(list)
        for layer in self.layers:
            if layer.obstacle is None:
                sets[layer.fused].append(layer)
        return dict(sets)

    @cached_property
    def _by_module(self) -> dict[str, Layer]:
        return {layer.module: layer for layer in self.layers}

    @cached_property
    def _wanted(self) -> dict[str, Decision]:
        """What the recipe asks for each module: its scheme, then its rules in order, then its skips."""
        default = self._default_scheme()
        decisions = {layer.module: _default_decision(layer, default) for layer in self.layers}
        for pattern, scheme in self.recipe.rules:
            if pattern in self.recipe.skip_rules:
                self._skip_fused_sets(decisions, pattern)
            else:
                self._set(decisions, pattern, scheme)
        for pattern in self.recipe.skip:
            for layer in self._named(pattern, is_skip=True):
                decisions[layer.module] = _skipped(decisions[layer.module], pattern, asked=True)
        for module, decision in decisions.items():
            if decision.scheme:
                decisions[module] = decision._replace(scheme=self.stored(decision.scheme))
        return decisions

    def _default_scheme(self) -> Scheme | None:
        """Returns the scheme of the layers that no rule names. None keeps each as it is in the source.

        Given the scheme that it already has, a quantized source only changes layout: its dense layers stay dense.
        """
        scheme = self.recipe.scheme
        present = {layer.source_scheme.name for layer in self.layers if layer.source_scheme}
        return None if scheme and present == {scheme.name} else scheme

    def _named(self, pattern: str, is_skip: bool) -> list[Layer]:
        return [self._by_module[module] for module in self.matches(pattern, is_skip) if module in self._by_module]

    def _skip_fused_sets(self, decisions: dict[str, Decision], pattern: str) -> None:
        """Leaves whole fused sets dense, but not as asked for, so that a later rule for one member takes all along."""
        for key in {layer.fused for layer in self._named(pattern, is_skip=True)}:
            for layer in self._fused_sets.get(key, ()):
                decisions[layer.module] = _skipped(decisions[layer.module], pattern, asked=False)

    def _set(self, decisions: dict[str, Decision], pattern: str, scheme: Scheme | None) -> None:
        """Applies one rule of --set."""
        named = self._named(pattern, is_skip=False)
        layers = [layer for layer in named if layer.obstacle is None]
        if scheme:
            if not layers:
                raise InputError(f"--set {pattern}: {named[0].module} cannot be quantized: {named[0].obstacle}.")
            # A broad pattern must not sweep up the head; one that matches nothing else is there to name it.
            usual = [layer for layer in layers if layer.role not in OPTIONAL or layer.source_scheme or layer.is_usual]
            layers = usual or layers
        for layer in layers:
            decisions[layer.module] = Decision(scheme, f"set by {pattern}", asked=True)


def _default_decision(layer: Layer, scheme: Scheme | None) -> Decision:
    """Returns the decision for a layer that no rule names."""
    if layer.obstacle:
        return Decision(None, layer.obstacle)
    keeps_source_scheme = layer.source_scheme is not None and scheme is None
    if layer.role in OPTIONAL and not layer.is_usual and not keeps_source_scheme:
        return Decision(None, layer.spared_because or layer.role.value)
    if scheme:
        return Decision(scheme, layer.role.value)
    return Decision(layer.source_scheme, "as in the source")


def _skipped(before: Decision, pattern: str, asked: bool) -> Decision:
    """Returns the decision for a layer that a pattern skips. One that is dense anyway keeps its reason."""
    reason = f"skipped by {pattern}" if before.scheme else before.reason
    return Decision(None, reason, asked)


def _agree(members: Sequence[Layer], decisions: dict[str, Decision], cannot_shape: ShapeCheck) -> None:
    """Gives the members of a fused set one scheme, since engines refuse a set that is quantized in part or two ways."""
    leader = _leader(members, decisions)
    scheme = decisions[leader.module].scheme
    if scheme:
        for layer in members:
            problem = cannot_shape(layer, scheme)
            if problem:
                leader = layer
                decisions[layer.module] = Decision(None, problem, forced=True)
                break
    lead = decisions[leader.module]
    for layer in members:
        if decisions[layer.module].scheme != lead.scheme:
            decisions[layer.module] = Decision(lead.scheme, f"fused with {leader.module}", forced=lead.forced)


def _leader(members: Sequence[Layer], decisions: Mapping[str, Decision]) -> Layer:
    """Returns the member of a fused set that the others follow. Raises InputError if patterns give it two schemes.

    Those that a pattern names prevail over the others and, among equals, a dense one prevails.
    """
    asked = [layer for layer in members if decisions[layer.module].asked]
    candidates = asked or members
    for layer in candidates:
        if decisions[layer.module].scheme is None:
            return layer
    leader = candidates[0]
    for layer in asked:
        if decisions[layer.module].scheme != decisions[leader.module].scheme:
            raise InputError(
                f"{leader.module} and {layer.module} are fused by engines, so they need one scheme. Change --set."
            )
    return leader
