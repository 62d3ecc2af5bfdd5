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
from qconvert.plan.quantize.decisions import select
from qconvert.plan.quantize.layout_limits import runnable_in
from qconvert.plan.quantize.like_template import plan_like
from qconvert.plan.recipe import Recipe
from qconvert.plan.records import Plan, UnshardedPlan
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import INT8
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme

ENCODER = "text_encoder"


def encoders_named(recipe: Recipe) -> list[str]:
    """Globs for the text encoders that a rule names, as `text_encoder_2` or `text_encoder*/*.mlp.*` do."""
    return [pattern.partition("/")[0] for pattern, scheme in recipe.rules if scheme and pattern.startswith(ENCODER)]


def _is_encoder(part: StoredModel) -> bool:
    return ENCODER in part.checkpoint.root and not part.model.is_diffusers


def requests_for(parts: Sequence[StoredModel], request: Request) -> list[Request]:
    """A pattern needs a match in only one denoiser, and `NAME/PATTERN` is for the denoisers that NAME matches."""
    if not parts[0].checkpoint.root:
        return [request]
    if request.calibration and len(parts) > 1:
        raise InputError(f"--calibration describes one model, and this pipeline has {len(parts)} denoisers.")
    recipe = request.recipe
    skips = [_spread(parts, pattern, True) for pattern in recipe.skip]
    spread = {pattern: _spread(parts, pattern, pattern in recipe.skip_rules) for pattern, _ in recipe.rules}
    requests = []
    for number, part in enumerate(parts):
        own = replace(recipe, rules=(), skip=(), skip_rules=frozenset())
        own = replace(own, scheme=None) if _is_encoder(part) else own
        for pattern, scheme in recipe.rules:
            if (inner := spread[pattern].get(number)) is not None:
                is_skip = pattern in recipe.skip_rules
                own = own.then(Recipe(rules=((inner, scheme),), skip_rules=frozenset([inner] * is_skip)))
        own = replace(own, skip=tuple(each[number] for each in skips if number in each))
        requests.append(replace(request, recipe=own))
    return requests


def _spread(parts: Sequence[StoredModel], pattern: str, is_skip: bool) -> dict[int, str]:
    """The pattern as each part that it matches is to read it."""
    names = [part.checkpoint.root.rstrip("/") for part in parts]
    scope, slash, inner = pattern.partition("/")
    scope, inner = (
        (scope, inner or "*")
        if slash or scope in names or re.fullmatch(rf"{ENCODER}[\w*?]*", scope)
        else ("*", pattern)
    )
    found, refusals = {}, []
    for number, (name, part) in enumerate(zip(names, parts, strict=True)):
        if fnmatchcase(name, scope) and (scope.startswith(ENCODER) or not _is_encoder(part)):
            try:
                select(part, Recipe(skip=(inner,)) if is_skip else Recipe(rules=((inner, None),))).agreed()
                found[number] = inner
            except InputError as error:
                refusals.append(error)
    if found:
        return found
    flag = "--skip" if is_skip else "--set"
    raise (
        refusals[0] if refusals else InputError(f"{flag} {pattern!r} names no denoiser. There are {', '.join(names)}.")
    )


def is_affected(part: StoredModel, request: Request) -> bool:
    """Not if it is skipped whole, has no linear layer, or is as the request wants it already."""
    selection = select(part, request.recipe)
    if request.layout:
        selection = runnable_in(selection, request.layout)
    wanted = {module: decision.scheme.name for module, decision in selection.agreed().items() if decision.scheme}
    held = {layer.module: layer.held.name for layer in selection.layers if layer.held}
    other_form = request.layout not in (None, part.reading.layout) or request.activations or request.scale_format
    return wanted != held or bool(held and (request.fresh or other_form))


def plan_unchanged(part: StoredModel, request: Request) -> Plan:
    """A denoiser that stays as it is still goes through the checks, and counts in the totals."""
    if part.is_quantized:
        return plan_like(part, part, replace(request, recipe=Recipe(), rule=ScaleRule()))
    operations = [keep(part, weight, "as in the source") for weight in part.reading.weights.values()]
    stamp = replace(part.reading.stamp, dtype=part.model_format().name)
    plan = UnshardedPlan(DENSE, Operations.of(operations), stamp, ["It is left unquantized."], part.checkpoint.config)
    return assemble(part, plan, request.max_shard_size)


def template_for(part: StoredModel, templates: Sequence[StoredModel]) -> StoredModel:
    """The denoiser of the same name, or else the first."""
    return next((each for each in templates if each.checkpoint.root == part.checkpoint.root), templates[0])


def joined_recipe(parts: Sequence[StoredModel], recipe: Recipe, own: Sequence[Recipe]) -> Recipe:
    """One recipe that gives each part the rules of its own."""
    if len(parts) == 1:
        return own[0]
    scoped = [(glob.escape(part.checkpoint.root), each) for part, each in zip(parts, own, strict=True)]
    return replace(
        recipe,
        rules=tuple((scope + pattern, scheme) for scope, each in scoped for pattern, scheme in each.rules),
        skip_rules=frozenset(scope + pattern for scope, each in scoped for pattern in each.skip_rules),
    )


def result_name(plans: Sequence[Plan], scheme: Scheme | None, layout: str | None) -> str:
    """What a quantization's default output is called after."""
    schemes = {op.scheme.name for plan in plans for op in plan.kinds if isinstance(op, InScheme)}
    name = schemes.pop() if len(schemes) == 1 else f"{scheme.name}-mixed" if scheme else "mixed"
    return f"{name}-{layout}" if layout == DENSE or (layout and not scheme) else name


def advice(plans: Sequence[Plan]) -> list[str]:
    """Notes on the flags that would give a closer model."""
    targets = (op.target for plan in plans for op in plan.kinds)
    if any(target.activations != "none" and target.format == INT8 for target in targets):
        return [
            "Engines will round activations to int8, which ruins some models that have outliers. "
            "Measure it with --max-kl, or keep them unrounded with --scheme int8-row alone."
        ]
    return []
