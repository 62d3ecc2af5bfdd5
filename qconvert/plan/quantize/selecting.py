"""Finding the layers of a source that a recipe is applied to, and the modules that each of its patterns takes."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cache

from qconvert.engines import demands, fused_sets
from qconvert.errors import InputError
from qconvert.layouts.common.reader_and_writer import FLOATS
from qconvert.models.roles import BY_DEFAULT, OPTIONAL, Role
from qconvert.models.stacks import experts_in_stack
from qconvert.plan.expert_kinds import stand_ins_of
from qconvert.plan.quantize.decisions import Layer, Selection
from qconvert.plan.recipe import Recipe
from qconvert.plan.source import StoredModel
from qconvert.schemes.scheme import SCHEMES
from qconvert.weights.weight import Weight

# A layer of an unknown name that is narrower than this may be a gate, which is small and sensitive.
_LEAST_PROJECTION = 128


def select(source: StoredModel, recipe: Recipe) -> Selection:
    """Returns a source's layers with the recipe for them. Experts that the same patterns take count as one layer."""
    weights = source.reading.weights
    # A tensor that is no module's `.weight` goes by its own name, which no module may shadow.
    shadowing = {f"{name}.weight" for name in weights if not name.endswith(".weight")} & weights.stored.keys()

    def module_of(name: str) -> str:
        return name if name in shadowing else name.removesuffix(".weight")

    names_by_module = {}
    if recipe.rules or recipe.skip:
        names_by_module = {module_of(name): name for name in weights}

    @cache
    def matches(pattern: str, is_skip: bool) -> list[str]:
        modules: Collection[str] = names_by_module
        if is_skip and source.model.absent_heads:  # they have no weight, and a skip may name them
            modules = [*names_by_module, *source.model.absent_heads]
        return _matching_modules("--skip" if is_skip else "--set", pattern, modules)

    stand_ins = stand_ins_of(source, _marks(recipe, matches, names_by_module, shadowing))
    layers = [_layer(source, weights[name], module_of(name), copies) for name, copies in Counter(stand_ins).items()]
    return Selection(recipe, layers, stand_ins, matches)


def fused_set(source: StoredModel, weight: Weight) -> str:
    """Returns a key that is equal for weights that need one scheme."""
    if source.model.role(weight.name) is Role.STACKED_EXPERTS:
        return experts_in_stack(weight.name)
    return fused_sets.scheme_set(source.model, weight.module)


def _marks(
    recipe: Recipe,
    matches: Callable[[str, bool], list[str]],
    names_by_module: Mapping[str, str],
    shadowing: Collection[str],
) -> dict[str, tuple[object, ...]]:
    """Returns what sets weights apart, by name: the numbers of the patterns that take each.

    Only experts with equal marks may stand for one another.
    """
    marks: dict[str, tuple[object, ...]] = {name: (name,) for name in shadowing}
    patterns = [(pattern, pattern in recipe.skip_rules) for pattern, _ in recipe.rules]
    patterns += [(pattern, True) for pattern in recipe.skip]
    for number, (pattern, is_skip) in enumerate(patterns):
        try:
            modules = matches(pattern, is_skip)
        except InputError:  # it is raised again when the pattern is applied
            continue
        for module in modules:
            name = names_by_module.get(module)
            if name:
                marks[name] = (*marks.get(name, ()), number)
    return marks


def _layer(source: StoredModel, weight: Weight, module: str, copies: int) -> Layer:
    role = source.model.role(weight.name)
    if role is Role.UNKNOWN and min(weight.shape) >= _LEAST_PROJECTION and demands.can_quantize(source.model, module):
        role = Role.LINEAR
    obstacle = None
    if role not in BY_DEFAULT and role not in OPTIONAL:
        obstacle = role.value
    elif not weight.scheme and weight.data.tensor.dtype not in FLOATS:
        obstacle = f"stored as {weight.data.tensor.dtype}"
    source_scheme = SCHEMES.get(weight.scheme.name, weight.scheme) if weight.scheme else None
    return Layer(module, weight, role, fused_set(source, weight), source_scheme, obstacle, copies)


def _matching_modules(flag: str, pattern: str, modules: Collection[str]) -> list[str]:
    """Returns the modules that a pattern names, and all that lie inside them. Raises InputError if there is none.

    The pattern may end in `.weight`.
    """
    glob = pattern.removesuffix(".weight")
    if glob in modules:
        return [glob]
    expression = re.compile(f"{fnmatch.translate(glob)}|{fnmatch.translate(glob + '.*')}")
    matching = list(filter(expression.match, modules))
    if matching:
        return matching
    similar = next((module for module in modules if glob.strip("*.") in module), None)
    if similar:
        hint = f"A pattern is a glob over the whole name, such as '*{glob.strip('*')}*' for {similar}"
    else:
        hint = "`qconvert inspect` lists the names"
    raise InputError(f"{flag} {pattern!r} matches no module. {hint}.")
