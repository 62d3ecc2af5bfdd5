"""From a recipe's rules to a decision for each layer, with its reason."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qconvert.errors import InputError
from qconvert.models.roles import OPTIONAL, Role
from qconvert.plan.recipe import Recipe
from qconvert.schemes.scheme import Scheme


class Layer(NamedTuple):
    module: str
    name: str  # of its weight
    role: Role
    fused: str  # equal for layers that need one scheme
    held: Scheme | None  # in the source
    obstacle: str | None  # why it cannot be quantized at all


class Decision(NamedTuple):
    scheme: Scheme | None
    reason: str
    asked: bool = False  # a pattern named it
    forced: bool = False  # the user wanted it quantized, and the format cannot hold it or a partner


def decide(
    recipe: Recipe,
    layers: Sequence[Layer],
    absent: Collection[str],
    cannot_shape: Callable[[Layer, Scheme], str | None],
) -> dict[str, Decision]:
    """`absent` names modules with no weight of their own, which a skip may name all the same."""
    modules = {layer.module: layer for layer in layers}
    # Given the scheme that it already has, a quantized source only changes layout: its dense layers stay dense.
    held = {layer.held.name for layer in layers if layer.held}
    default = None if recipe.scheme and held == {recipe.scheme.name} else recipe.scheme
    decisions = {layer.module: _default(layer, default) for layer in layers}
    fused = defaultdict(list)
    for layer in layers:
        if layer.obstacle is None:
            fused[layer.fused].append(layer)
    skippable = {*modules, *absent} if absent else modules
    for pattern, scheme in recipe.rules:
        if pattern in recipe.skip_rules:
            # Whole fused sets go dense, but not as asked for, so that a later rule for one member takes all along.
            keys = {modules[module].fused for module in _matches("--skip", pattern, skippable) if module in modules}
            for layer in (layer for key in keys for layer in fused.get(key, ())):
                before = decisions[layer.module]
                decisions[layer.module] = Decision(None, f"skipped by {pattern}" if before.scheme else before.reason)
            continue
        matches = [modules[module] for module in _matches("--set", pattern, modules)]
        able = [layer for layer in matches if layer.obstacle is None]
        # A broad pattern must not sweep up the head; one that matches nothing else is there to name it.
        chosen = [layer for layer in able if layer.role not in OPTIONAL or layer.held] or able
        if scheme and not chosen:
            raise InputError(f"--set {pattern}: {matches[0].module} cannot be quantized: {matches[0].obstacle}.")
        for layer in chosen if scheme else able:
            decisions[layer.module] = Decision(scheme, f"set by {pattern}", asked=True)
    for pattern in recipe.skip:
        for module in _matches("--skip", pattern, skippable):
            if module in decisions:
                before = decisions[module]
                # One that is dense anyway keeps its reason, but may no longer follow a fused partner.
                reason = f"skipped by {pattern}" if before.scheme else before.reason
                decisions[module] = Decision(None, reason, asked=True)
    for members in fused.values():
        _agree(members, decisions, cannot_shape)
    return decisions


def _default(layer: Layer, scheme: Scheme | None) -> Decision:
    if layer.obstacle:
        return Decision(None, layer.obstacle)
    if layer.role in OPTIONAL and not (layer.held and scheme is None):
        return Decision(None, layer.role.value)
    if scheme:
        return Decision(scheme, layer.role.value)
    return Decision(layer.held, "as in the source")


def _matches(flag: str, pattern: str, modules: Collection[str]) -> list[str]:
    """A pattern takes the modules that it names and all that lie inside them. It may end in `.weight`."""
    glob = pattern.removesuffix(".weight")
    if glob in modules:
        return [glob]
    named = re.compile(f"{fnmatch.translate(glob)}|{fnmatch.translate(glob + '.*')}")
    if found := [module for module in modules if named.match(module)]:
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
