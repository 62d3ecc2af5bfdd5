"""quantize and dequantize: from options to a plan."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from qconvert.api.execute import Conversion, execute
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.options import WriteOptions, gates_of, one_of, open_whole_parts, size_of, targets_of
from qconvert.errors import InputError
from qconvert.plan.dequantize import plan_dequantize
from qconvert.plan.like import plan_like
from qconvert.plan.parts import is_affected, joined_recipe, plan_unchanged, requests_for, result_name, template_for
from qconvert.plan.plan import Plan
from qconvert.plan.quantize import plan_quantize
from qconvert.plan.recipe import Recipe, make_recipe, read_recipe
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import DENSE, Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.storage.calibration import read_calibration
from qconvert.storage.documents import Json
from qconvert.storage.locate import Source, path_of
from qconvert.storage.sides import RECIPE_FILE

SHORT_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def quantize(
    source: Source = ".",
    scheme: str | None = None,
    *,
    skip: Iterable[str] = (),
    set: Mapping[str, str] | None = None,
    recipe: Source | None = None,
    like: Source | None = None,
    budget: float | None = None,
    layout: str | None = None,
    target: str | Sequence[str] = (),
    tensor_parallel: int = 1,
    scale_rule: str | None = None,
    margin: int | None = None,
    scale_dtype: str | None = None,
    activations: str | None = None,
    calibration: Source | None = None,
    **options: Unpack[WriteOptions],
) -> Json:
    """Quantize a checkpoint, verify the result and publish it. The arguments are the command's flags.

    A failed gate is not an exception: the record's `passed` is False, and nothing is published.
    """
    refuse_unknown("quantize", options, WriteOptions)
    with guarded():
        started, gates = time.monotonic(), gates_of(options)
        saved = Recipe() if recipe is None else read_recipe(path_of(recipe))
        chosen = saved.then(make_recipe(scheme, skip, set, scale_rule, margin))
        request = Request(
            recipe=chosen,
            rule=ScaleRule(cast(Any, "max" if chosen.scale_rule is None else chosen.scale_rule), chosen.margin or 0),
            layout=layout,
            scale_format=DENSE[one_of("--scale-dtype", scale_dtype, DENSE)] if scale_dtype else None,
            activations=cast(Any, activations and one_of("--activations", activations, ("none", "dynamic", "static"))),
            calibration=None if calibration is None else read_calibration(path_of(calibration)),
            targets=tuple(targets_of(target, tensor_parallel)),
            tensor_parallel=tensor_parallel,
            max_shard_size=size_of("--max-shard-size", options.get("max_shard_size")),
        )
        parts = open_whole_parts(source, options)
        inputs = [path_of(path).resolve() for path in (recipe, calibration) if path]
        template, documents, is_quantized = None, {}, any(part.reading.reader for part in parts)
        reshards = is_quantized and like is None and budget is None and _only_reshards(request)
        if like is not None:
            if chosen.scheme or chosen.skip or chosen.rules or layout or budget or scale_dtype or activations:
                raise InputError(
                    "--like takes the schemes, skips and layout from its checkpoint. Drop the flags that set them."
                )
            templates = open_whole_parts(like, options | {"revision": None})
            template, plans = templates[0], _plans_like(parts, templates, request)
        elif reshards:
            plans = _plans_like(parts, parts, request)
        else:
            if not (chosen.scheme or chosen.rules or is_quantized):
                raise InputError("Name a scheme with --scheme, such as fp8-block128, or give --recipe or --like.")
            plans, followed = _plans(parts, request, budget, options)
            documents = {} if budget is None else {RECIPE_FILE: followed.toml().encode()}
        settings = {
            "scheme": chosen.scheme and chosen.scheme.name,
            "skip": list(chosen.skip),
            "set": {pattern: scheme.name if scheme else "dense" for pattern, scheme in chosen.rules},
            "like": template and template.checkpoint.origin.name,
            "budget": budget,
            "layout": layout,
            "target": list(request.targets),
            "tensor_parallel": tensor_parallel,
            "scale_rule": request.rule.name,
            "margin": request.rule.margin,
            "scale_dtype": scale_dtype,
            "activations": activations,
            "calibration": request.calibration and request.calibration.digest,
            "max_shard_size": request.max_shard_size,
        }
        name = "resharded" if reshards else result_name(plans, chosen.scheme, layout)
        others = [template.checkpoint] if template else []
        conversion = Conversion("quantize", plans, name, settings, gates, started, inputs, others, documents)
        return execute(conversion, options)


def _plans(
    parts: Sequence[StoredModel], request: Request, budget: float | None, options: WriteOptions
) -> tuple[list[Plan], Recipe]:
    """And the recipe that they follow. Each denoiser meets the budget by itself."""
    pairs = list(zip(parts, requests_for(parts, request), strict=True))
    affected = [len(parts) == 1 or is_affected(*pair) for pair in pairs]
    plans, recipes = [], []
    for (part, own), changes in zip(pairs, affected, strict=True):
        if any(affected) and not changes:  # if none would change, the planner says why
            plans.append(plan_unchanged(part, own))
        else:
            if budget is not None:
                from qconvert.api.budget import within_budget

                own = replace(own, recipe=within_budget(part, own, budget, options))
            plans.append(plan_quantize(part, own))
        recipes.append(own.recipe)
    return plans, joined_recipe(parts, request.recipe, recipes)


def _plans_like(parts: Sequence[StoredModel], templates: Sequence[StoredModel], request: Request) -> list[Plan]:
    plans, models = [], [template_for(part, templates) for part in parts]
    for part, template, own in zip(parts, models, requests_for(parts, request), strict=True):
        if template.is_quantized or not any(model.is_quantized for model in models):
            plans.append(plan_like(part, template, own))
        else:
            plans.append(_plan_dense(part, None, own.max_shard_size))
    return plans


def _plan_dense(part: StoredModel, format: Format | None, max_shard_size: int | None) -> Plan:
    if part.is_quantized:
        return plan_dequantize(part, format or part.model_format(), max_shard_size)
    return plan_unchanged(part, Request(Recipe(), ScaleRule(), max_shard_size=max_shard_size))


def _only_reshards(request: Request) -> bool:
    size = request.max_shard_size
    return size is not None and request == Request(Recipe(), ScaleRule(), max_shard_size=size)


def dequantize(source: Source = ".", *, dtype: str | None = None, **options: Unpack[WriteOptions]) -> Json:
    """Decode a quantized checkpoint exactly, into `dtype` or else the model's own, verify it and publish it."""
    refuse_unknown("dequantize", options, WriteOptions)
    with guarded():
        started, gates = time.monotonic(), gates_of(options)
        max_shard_size = size_of("--max-shard-size", options.get("max_shard_size"))
        asked = DENSE[one_of("--dtype", dtype, DENSE)] if dtype else None
        parts = open_whole_parts(source, options)
        if not (quantized := [part for part in parts if part.is_quantized]):
            label = parts[0].checkpoint.origin.label("") if len(parts) > 1 else parts[0].checkpoint.label
            raise InputError(f"{label} holds no quantized weight, so there is nothing to dequantize.")
        format = asked or quantized[0].model_format()
        plans = [_plan_dense(part, asked, max_shard_size) for part in parts]
        settings = {"dtype": format.name, "max_shard_size": max_shard_size}
        return execute(Conversion("dequantize", plans, SHORT_NAMES[format.name], settings, gates, started), options)
