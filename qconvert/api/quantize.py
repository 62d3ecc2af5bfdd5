"""quantize: from its options to a `Request`, and from that to a plan for the pipeline."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, cast, get_args

from qconvert import defaults, pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.quantizer import Quantizer
from qconvert.api.reporting import reported
from qconvert.api.text_flags import TextFlags
from qconvert.errors import InputError
from qconvert.inputs.calibration_file import read_calibration
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json
from qconvert.methods import METHODS
from qconvert.methods.method import Method
from qconvert.methods.transforms import TRANSFORMS
from qconvert.options import (
    WriteOptions,
    dense_format_of,
    device_of,
    file_name,
    max_shard_size_of,
    one_of,
    targets_of,
)
from qconvert.plan.recipe import Recipe, make_recipe, read_recipe
from qconvert.plan.request import KvCache, Request
from qconvert.plan.steps import StepOptions
from qconvert.schemes.presets import W8A8, preset_named
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import Activations

if TYPE_CHECKING:
    from qconvert.api.own_engine import OwnEngine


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
    tensor_parallel: int = defaults.TENSOR_PARALLEL,
    scale_rule: str | None = None,
    margin: int | None = None,
    scale_dtype: str | None = None,
    activations: str | None = None,
    calibration: Source | None = None,
    method: str = defaults.METHOD,
    transform: str | None = None,
    text: Source | None = None,
    tokens: int | None = None,
    sequence_length: int | None = None,
    seed: int | None = None,
    trust_remote_code: bool = False,
    adapter: Source | None = None,
    dtype: str | None = None,
    kv_cache: str | None = None,
    max_kl: float | None = None,
    run: str | None = None,
    engine_python: Source | None = None,
    run_timeout: float | None = None,
    **options: Unpack[WriteOptions],
) -> Json:
    """Quantize a checkpoint, verify the result and publish it. The arguments are the command's flags.

    A failed gate is not an exception: the record's `passed` is False, and nothing is published.
    """
    refuse_unknown("quantize", options, WriteOptions)
    with guarded():
        file_recipe = Recipe() if recipe is None else read_recipe(path_of(recipe))
        flag_recipe = make_recipe(scheme, skip, set, scale_rule, margin)
        whole_recipe = file_recipe.then(flag_recipe)
        # The record's other settings are resolved. As flags, some of those would ask for more than was asked, so the
        # command in a report shows these.
        as_given = {
            "scheme": scheme,
            "skip": list(flag_recipe.skip),
            "set": dict(set or {}),
            "recipe": file_name(recipe),
            "scale_rule": scale_rule,
            "margin": margin,
            "activations": activations,
            "calibration": file_name(calibration),
            "transform": transform,
            "text": file_name(text),
            "trust_remote_code": trust_remote_code,
        }
        resolved_activations = _resolve_activations(whole_recipe, activations, layout)

        chosen_method = METHODS[one_of("--method", method, METHODS)]

        targets = targets_of(target, tensor_parallel)
        engine = _own_engine(run, engine_python, run_timeout, targets, tensor_parallel, trust_remote_code, options)
        request = Request(
            recipe=whole_recipe,
            rule=_scale_rule(whole_recipe, chosen_method),
            method=chosen_method.traits,
            layout=layout,
            scale_format=dense_format_of("--scale-dtype", scale_dtype),
            activations=_checked_activations(resolved_activations),
            calibration=None if calibration is None else read_calibration(path_of(calibration)),
            targets=tuple(targets),
            left_to_run=engine.left_to_run if engine else {},
            tensor_parallel=tensor_parallel,
            max_shard_size=max_shard_size_of(options),
            kv_cache=_stores_kv_scales(kv_cache),
            int8_activations=_int8_activations(whole_recipe, activations),
            picks_rule=whole_recipe.scale_rule is None and chosen_method.scale_rule is None,
        )
        if like is not None:
            _refuse_flags_beside_like(request, budget)

        quantizer = Quantizer(
            source=source,
            options=options,
            steps=StepOptions(adapter=adapter, dtype=dense_format_of("--dtype", dtype)),
            request=request,
            like=like,
            budget=budget,
            asked_transform=None if transform is None else one_of("--transform", transform, TRANSFORMS),
            texts=TextFlags(text, tokens, sequence_length, seed, trust_remote_code),
            has_kl_limit=max_kl is not None,
            input_files=[path for path in (recipe, calibration, text) if path],
            settings=_settings(request, budget, kv_cache) | {"run": run, "as_given": as_given},
        )
        if engine is None:
            return pipeline.convert(quantizer.plan, options, max_kl, quantizer.judge)
        with engine.answering_for(quantizer.source_model) as notes:
            plan = partial(quantizer.plan, notes)
            return pipeline.convert(plan, options, max_kl, quantizer.judge, engine.runner)


def _own_engine(
    run: str | None,
    python: Source | None,
    seconds: float | None,
    targets: Sequence[str],
    tensor_parallel: int,
    trust_remote_code: bool,
    options: WriteOptions,
) -> "OwnEngine | None":
    """Returns the engine that these flags name, if any. Raises InputError for a bad flag or an absent engine."""
    if run is None and python is None:
        if seconds is not None:
            raise InputError("--run-timeout needs --run.")
        return None
    from qconvert.api.own_engine import OwnEngine, engine_to_ask  # a plain dry run does without NumPy
    from qconvert.inference.trial.trial_flags import trial_of

    name = engine_to_ask(run, targets)
    threads = options.get("threads")
    trial = trial_of(name, python, seconds, None, trust_remote_code, tensor_parallel, device_of(options), threads)
    return OwnEngine(trial, loads_output=run is not None) if trial else None


def _resolve_activations(recipe: Recipe, flag: str | None, layout: str | None) -> str | None:
    """Returns `--activations`, or else what a scheme's name such as W8A8 implies. The dense layout implies none."""
    implied = preset_named(recipe.typed).activations
    if implied and flag not in (None, implied):
        scheme_name = recipe.scheme.name if recipe.scheme else None
        raise InputError(f"{recipe.typed} means --activations {implied}. For {flag}, use --scheme {scheme_name}.")
    if flag:
        return flag
    return None if layout == "dense" else implied


def _checked_activations(activations: str | None) -> Activations | None:
    if activations is None:
        return None
    return cast(Activations, one_of("--activations", activations, get_args(Activations)))


def _int8_activations(recipe: Recipe, flag: str | None) -> Activations | None:
    """Returns how engines are to treat the inputs of int8 layers, where that differs from the other layers'.

    They are rounded only if `--activations` or the name W8A8 asks for it. A name such as FP8_DYNAMIC does not.
    """
    preset = preset_named(recipe.typed)
    if flag or preset == W8A8:
        return None
    if recipe.sets_w8a8:
        return "dynamic"
    return "none" if preset.activations else None


def _stores_kv_scales(kv_cache: str | None) -> bool:
    """Whether `--kv-cache` was given. Raises if its value is unknown."""
    if kv_cache is None:
        return False
    one_of("--kv-cache", kv_cache, get_args(KvCache))
    return True


def _scale_rule(recipe: Recipe, method: Method) -> ScaleRule:
    """Returns the scale rule that the user named, or else the method's, or else the plain one."""
    name = recipe.scale_rule
    if name is None:
        name = method.scale_rule or ScaleRule().name
    return ScaleRule(cast(Any, name), recipe.margin or 0)


def _refuse_flags_beside_like(request: Request, budget: float | None) -> None:
    recipe = request.recipe
    chooses_layers = recipe.scheme or recipe.skip or recipe.rules or budget
    chooses_format = request.layout or request.scale_format or request.activations or request.kv_cache
    if chooses_layers or chooses_format:
        raise InputError(
            "--like takes the schemes, skips and layout from its checkpoint. Drop the flags that set them."
        )


def _settings(request: Request, budget: float | None, kv_cache: str | None) -> Json:
    """Returns the resolved options, as the record states them. The plan later fills in `like` and `scale_rule`."""
    recipe = request.recipe
    return {
        "scheme": recipe.scheme.name if recipe.scheme else None,
        "skip": list(recipe.skip),
        "set": {pattern: scheme.name if scheme else "dense" for pattern, scheme in recipe.rules},
        "like": None,
        "budget": budget,
        "layout": request.layout,
        "target": list(request.targets),
        "tensor_parallel": request.tensor_parallel,
        "scale_rule": request.rule.name,
        "margin": request.rule.margin,
        "scale_dtype": request.scale_format.name if request.scale_format else None,
        "activations": request.activations,
        "calibration": request.calibration.digest if request.calibration else None,
        "max_shard_size": request.max_shard_size,
        "method": request.method.name,
        "kv_cache": kv_cache,
    }
