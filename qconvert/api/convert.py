"""quantize, dequantize and convert: from options to a plan for the pipeline."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast, get_args

from qconvert import pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.measured_scales import with_scales_checked
from qconvert.api.reporting import reported
from qconvert.api.spend_budget import within_budget
from qconvert.errors import InputError
from qconvert.inputs.calibration_file import read_calibration
from qconvert.inputs.locate import Source, path_of
from qconvert.inputs.text_file import read_text
from qconvert.io.json_documents import Json
from qconvert.options import WriteOptions, adapter_name, check_tokens, file_name, one_of, size_of, targets_of
from qconvert.plan.conversion import Conversion, dense_conversion, dequantization, quantization
from qconvert.plan.quantize.pipeline_parts import encoders_named
from qconvert.plan.recipe import Recipe, make_recipe, read_recipe
from qconvert.plan.request import TOKENS, Calibrating, KvCache, Method, Request
from qconvert.plan.source import matching
from qconvert.schemes.formats import DENSE, Format
from qconvert.schemes.presets import W8A8, preset_named
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import Activations

if TYPE_CHECKING:
    from qconvert.inference.trial.engine_trial import Tried
    from qconvert.plan.source import StoredModel


@reported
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
    method: str = "rtn",
    text: Source | None = None,
    tokens: int | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
    adapter: Source | None = None,
    dtype: str | None = None,
    kv_cache: str | None = None,
    max_kl: float | None = None,
    **options: Unpack[WriteOptions],
) -> Json:
    """Quantize a checkpoint, verify the result and publish it. The arguments are the command's flags.

    A failed gate is not an exception: the record's `passed` is False, and nothing is published.
    """
    refuse_unknown("quantize", options, WriteOptions)
    with guarded():
        saved = Recipe() if recipe is None else read_recipe(path_of(recipe))
        flagged = make_recipe(scheme, skip, set, scale_rule, margin)
        chosen = saved.then(flagged)
        # The settings below are resolved. As flags some would ask for more than was asked, so a report shows these.
        as_given = {
            "scheme": scheme,
            "skip": list(flagged.skip),
            "set": dict(set or {}),
            "recipe": file_name(recipe),
            "scale_rule": scale_rule,
            "margin": margin,
            "activations": activations,
            "calibration": file_name(calibration),
            "text": file_name(text),
            "trust_remote_code": trust_remote_code,
        }
        int8_activations = _int8_activations(chosen, activations)
        activations = _activations(chosen, activations, layout)
        # GPTQ's output is not judged on the text that it was fitted to.
        fitted, judged = (None, text) if max_kl is not None and method == "rtn" else (text, None)
        calibrating = _calibrating(
            one_of("--method", method, get_args(Method)), fitted, tokens, seed, trust_remote_code
        )
        rule = chosen.scale_rule if chosen.scale_rule is not None else "search" if calibrating else "max"
        request = Request(
            recipe=chosen,
            rule=ScaleRule(cast(Any, rule), chosen.margin or 0),
            method=cast(Method, method),
            layout=layout,
            scale_format=DENSE[one_of("--scale-dtype", scale_dtype, DENSE)] if scale_dtype else None,
            activations=cast(Any, activations and one_of("--activations", activations, get_args(Activations))),
            calibration=None if calibration is None else read_calibration(path_of(calibration)),
            targets=tuple(targets_of(target, tensor_parallel)),
            tensor_parallel=tensor_parallel,
            max_shard_size=size_of("--max-shard-size", options.get("max_shard_size")),
            kv_cache=kv_cache is not None and bool(one_of("--kv-cache", kv_cache, get_args(KvCache))),
            int8_activations=int8_activations,
            picks_rule=chosen.scale_rule is None and not calibrating,
        )
        others = (
            chosen.scheme or chosen.skip or chosen.rules or layout or budget or scale_dtype or activations or kv_cache
        )
        if like is not None and others:
            raise InputError(
                "--like takes the schemes, skips and layout from its checkpoint. Drop the flags that set them."
            )
        settings = {
            "scheme": chosen.scheme and chosen.scheme.name,
            "skip": list(chosen.skip),
            "set": {pattern: scheme.name if scheme else "dense" for pattern, scheme in chosen.rules},
            "like": None,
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
            "method": method,
            "kv_cache": kv_cache,
            "as_given": as_given,
        }
        if calibrating:
            named = path_of(text).name if text else None
            settings |= {"text": named, "tokens": calibrating.tokens, "seed": calibrating.seed}

        read = cache(partial(pipeline.read, source, options, adapter, _dense(dtype), encoders_named(chosen)))

        def run_source() -> "Callable[[StoredModel], Tried]":
            from qconvert.api.predictions import predicting

            return predicting(read()[0], judged, trust_remote_code, options, needs_kl=True)

        def plan() -> Conversion:
            parts = read()
            templates = [] if like is None else pipeline.read(like, options | {"revision": None})
            parts, templates = matching(parts, templates), matching(templates, parts)
            parts = with_scales_checked(parts, templates, request, bool(options.get("dry_run")))
            spend = None if budget is None else partial(within_budget, bits=budget, options=options)
            conversion = quantization(parts, request, templates, spend)
            rules = (each.rule.name for each in conversion.plans if each.rule.name != "max")
            planned = {
                "like": templates[0].checkpoint.origin.name if templates else None,
                "scale_rule": next(rules, "max"),
            }
            conversion = replace(
                conversion,
                settings=settings | planned,
                input_files=[path_of(path).resolve() for path in (recipe, calibration, text) if path],
                gptq=(parts[0], calibrating) if calibrating else None,
            )
            return _noting(conversion, adapter, dtype)

        return pipeline.convert(plan, options, None if max_kl is None else pipeline.KlThreshold(max_kl, run_source))


def _activations(recipe: Recipe, asked: str | None, layout: str | None) -> str | None:
    """A name such as W8A8 settles them. An unquantized layout has none to settle."""
    implied = preset_named(recipe.typed).activations
    if implied and asked not in (None, implied):
        name = recipe.scheme and recipe.scheme.name
        raise InputError(f"{recipe.typed} means --activations {implied}. For {asked}, use --scheme {name}.")
    return asked or (None if layout == "dense" else implied)


def _int8_activations(recipe: Recipe, flag: str | None) -> Activations | None:
    """How engines are to treat the inputs of int8 layers, where that differs from the other layers'.

    They are rounded only if `--activations` or the name W8A8 asks for it. A name such as FP8_DYNAMIC does not.
    """
    preset = preset_named(recipe.typed)
    if flag or preset == W8A8:
        return None
    if recipe.sets_w8a8:
        return "dynamic"
    return "none" if preset.activations else None


def _dense(dtype: str | None) -> Format | None:
    return DENSE[one_of("--dtype", dtype, DENSE)] if dtype else None


def _noting(conversion: Conversion, adapter: Source | None, dtype: str | None) -> Conversion:
    """With what was done to its source in the record, and the adapter among the files that are never written to."""
    files = {Path(extent.file) for extent in conversion.source.overlay.values() if os.path.isabs(extent.file)}
    settings = conversion.settings | {"adapter": adapter_name(adapter), "dtype": dtype}
    return replace(conversion, settings=settings, input_files=[*conversion.input_files, *files])


def _calibrating(
    method: str, text: Source | None, tokens: int | None, seed: int | None, trust_remote_code: bool
) -> Calibrating | None:
    if method == "rtn":
        if (text, tokens, seed) != (None, None, None):
            raise InputError("--text, --tokens and --seed need --method gptq. --text also serves --max-kl.")
        return None
    tokens = TOKENS if tokens is None else tokens
    check_tokens(tokens, seed or 0)
    return Calibrating(None if text is None else read_text(text, tokens), tokens, seed or 0, trust_remote_code)


@reported
def dequantize(source: Source = ".", *, dtype: str | None = None, **options: Unpack[WriteOptions]) -> Json:
    """Decode a quantized checkpoint exactly, into `dtype` or else the model's own, verify it and publish it."""
    refuse_unknown("dequantize", options, WriteOptions)
    with guarded():
        max_shard_size = size_of("--max-shard-size", options.get("max_shard_size"))
        asked = _dense(dtype)
        return pipeline.convert(lambda: dequantization(pipeline.read(source, options), asked, max_shard_size), options)


@reported
def convert(
    source: Source = ".", *, dtype: str | None = None, adapter: Source | None = None, **options: Unpack[WriteOptions]
) -> Json:
    """Cast a checkpoint, merge a LoRA adapter into it or reshard it, verify the dense result and publish it."""
    refuse_unknown("convert", options, WriteOptions)
    with guarded():
        max_shard_size = size_of("--max-shard-size", options.get("max_shard_size"))

        def plan() -> Conversion:
            parts = pipeline.read(source, options, adapter, _dense(dtype))
            return _noting(dense_conversion(parts, max_shard_size), adapter, dtype)

        return pipeline.convert(plan, options)
