"""One request over a pipeline's denoisers: which patterns each one gets, and which of them stay as they are."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from qconvert.errors import InputError
from qconvert.layouts.registry import DENSE
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.files.assemble import assemble
from qconvert.plan.operation_choice import keep
from qconvert.plan.operations import InScheme
from qconvert.plan.planned_output import Plan, UnshardedPlan
from qconvert.plan.quantize.layout_limits import runnable_in
from qconvert.plan.quantize.like_template import plan_like
from qconvert.plan.quantize.selecting import select
from qconvert.plan.recipe import Recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import INT8
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme

ENCODER = "text_encoder"
_ENCODER_GLOB = re.compile(rf"{ENCODER}[\w*?]*")
_INT8_ACTIVATIONS_NOTE = (
    "Engines will round activations to int8, which ruins some models that have outliers. "
    "Measure it with --max-kl, or keep them unrounded with --scheme int8-row alone."
)


def encoders_named(recipe: Recipe) -> list[str]:
    """Returns globs for the text encoders that a rule names, as `text_encoder_2` or `text_encoder*/*.mlp.*` do."""
    return [pattern.partition("/")[0] for pattern, scheme in recipe.rules if scheme and pattern.startswith(ENCODER)]


def _is_encoder(part: StoredModel) -> bool:
    return ENCODER in part.checkpoint.root and not part.model.is_diffusers


def requests_for(parts: Sequence[StoredModel], request: Request) -> list[Request]:
    """Returns the request for each part, whose recipe has only the patterns that match there.

    A pattern needs a match in only one part, and `NAME/PATTERN` is for the parts that NAME matches.
    """
    if not parts[0].checkpoint.root:
        return [request]
    if request.calibration and len(parts) > 1:
        raise InputError(f"--calibration describes one model, and this pipeline has {len(parts)} denoisers.")
    recipe = request.recipe
    skips = [_by_part(parts, pattern, is_skip=True) for pattern in recipe.skip]
    rules = {pattern: _by_part(parts, pattern, is_skip=pattern in recipe.skip_rules) for pattern, _ in recipe.rules}
    requests = []
    for number, part in enumerate(parts):
        default = None if _is_encoder(part) else recipe.scheme  # an encoder is quantized only by a rule
        part_recipe = replace(recipe, scheme=default, rules=(), skip=(), skip_rules=frozenset())
        for pattern, scheme in recipe.rules:
            if number in rules[pattern]:
                rule = _one_rule(rules[pattern][number], scheme, is_skip=pattern in recipe.skip_rules)
                part_recipe = part_recipe.then(rule)
        part_skips = tuple(patterns[number] for patterns in skips if number in patterns)
        requests.append(replace(request, recipe=replace(part_recipe, skip=part_skips)))
    return requests


def _one_rule(pattern: str, scheme: Scheme | None, is_skip: bool) -> Recipe:
    skip_rules = frozenset([pattern]) if is_skip else frozenset()
    return Recipe(rules=((pattern, scheme),), skip_rules=skip_rules)


def _by_part(parts: Sequence[StoredModel], pattern: str, is_skip: bool) -> dict[int, str]:
    """Returns a pattern as each part that it matches is to read it, by the part's number.

    Raises InputError if it matches in none.
    """
    names = [part.checkpoint.root.rstrip("/") for part in parts]
    scope, inner = _scope_and_pattern(pattern, names)
    recipe = Recipe(skip=(inner,)) if is_skip else Recipe(rules=((inner, None),))
    patterns = {}
    refusals = []
    for number, (name, part) in enumerate(zip(names, parts, strict=True)):
        if not fnmatchcase(name, scope) or (_is_encoder(part) and not scope.startswith(ENCODER)):
            continue
        try:
            select(part, recipe).agreed()
        except InputError as error:
            refusals.append(error)
        else:
            patterns[number] = inner
    if patterns:
        return patterns
    if refusals:
        raise refusals[0]
    flag = "--skip" if is_skip else "--set"
    raise InputError(f"{flag} {pattern!r} names no denoiser. There are {', '.join(names)}.")


def _scope_and_pattern(pattern: str, part_names: Sequence[str]) -> tuple[str, str]:
    """Splits a pattern into a glob for the parts and a glob for their modules. Either may be a star."""
    scope, slash, inner = pattern.partition("/")
    if slash or scope in part_names or _ENCODER_GLOB.fullmatch(scope):
        return scope, inner or "*"
    return "*", pattern


def is_affected(part: StoredModel, request: Request) -> bool:
    """Whether the request changes a part: not if that is skipped whole, has no linear layer, or is so already."""
    selection = select(part, request.recipe)
    if request.layout:
        selection = runnable_in(selection, request.layout)
    wanted = {module: decision.scheme.name for module, decision in selection.agreed().items() if decision.scheme}
    present = {layer.module: layer.source_scheme.name for layer in selection.layers if layer.source_scheme}
    if wanted != present:
        return True
    changes_form = request.layout not in (None, part.reading.layout) or request.activations or request.scale_format
    return bool(present and (request.fresh or changes_form))


def plan_unchanged(part: StoredModel, request: Request) -> Plan:
    """Returns the plan for a part that stays as it is. It still goes through the checks, and counts in the totals."""
    if part.is_quantized:
        return plan_like(part, part, replace(request, recipe=Recipe(), rule=ScaleRule()))
    operations = [keep(part, weight, "as in the source") for weight in part.reading.weights.values()]
    plan = UnshardedPlan(
        layout=DENSE,
        operations=Operations.of(operations),
        stamp=replace(part.reading.stamp, dtype=part.model_format().name),
        notes=["It is left unquantized."],
        config=part.checkpoint.config,
    )
    return assemble(part, plan, request.max_shard_size)


def template_for(part: StoredModel, templates: Sequence[StoredModel]) -> StoredModel:
    """Returns the template's part of the same name, or else its first."""
    for template in templates:
        if template.checkpoint.root == part.checkpoint.root:
            return template
    return templates[0]


def joined_recipe(parts: Sequence[StoredModel], recipe: Recipe, part_recipes: Sequence[Recipe]) -> Recipe:
    """Returns one recipe that gives each part the rules of its own recipe."""
    if len(parts) == 1:
        return part_recipes[0]
    rules = []
    skip_rules = []
    for part, part_recipe in zip(parts, part_recipes, strict=True):
        scope = glob.escape(part.checkpoint.root)
        rules += [(scope + pattern, scheme) for pattern, scheme in part_recipe.rules]
        skip_rules += [scope + pattern for pattern in part_recipe.skip_rules]
    return replace(recipe, rules=tuple(rules), skip_rules=frozenset(skip_rules))


def result_name(plans: Sequence[Plan], scheme: Scheme | None, layout: str | None) -> str:
    """Returns what a quantization's default output is called after, such as `nvfp4` or `nvfp4-mixed`."""
    schemes: set[str] = set()
    for plan in plans:
        schemes.update(op.scheme.name for op in plan.kinds if isinstance(op, InScheme))
    if len(schemes) == 1:
        name = schemes.pop()
    elif scheme:
        name = f"{scheme.name}-mixed"
    else:
        name = "mixed"
    names_layout = layout == DENSE or (layout and not scheme)
    return f"{name}-{layout}" if names_layout else name


def advice(plans: Sequence[Plan]) -> list[str]:
    """Returns notes on the flags that would give a closer model, for one that was not transformed."""
    for plan in plans:
        if any(op.target.activations != "none" and op.target.format == INT8 for op in plan.kinds):
            return [_INT8_ACTIVATIONS_NOTE]
    return []
