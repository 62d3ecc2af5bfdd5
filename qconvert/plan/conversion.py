"""A whole conversion: a plan for each of the source's parts, and the files that go with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.side_files import CARD_FILE, RECIPE_FILE, REPORT_FILE
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json
from qconvert.output.destination import inputs_of
from qconvert.plan.dequantize import plan_dequantize
from qconvert.plan.files.copied_files import SideFiles, plan_sides
from qconvert.plan.quantize.like_template import plan_like
from qconvert.plan.quantize.pipeline_parts import (
    is_affected,
    joined_recipe,
    plan_unchanged,
    requests_for,
    result_name,
    template_for,
)
from qconvert.plan.quantize.planner import plan_quantize
from qconvert.plan.recipe import Recipe
from qconvert.plan.records import Plan, PlannedShard
from qconvert.plan.request import Calibrating, Request
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule

SHORT_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True)
class Conversion:
    command: str
    plans: Sequence[Plan]
    name: str  # of the result, for the default output
    settings: Json = field(default_factory=dict)  # for the record
    input_files: Sequence[Path] = ()  # such as a recipe
    template: Checkpoint | None = None
    documents: Mapping[str, bytes] = field(default_factory=dict)  # more files for the output folder
    sides: SideFiles = field(default_factory=SideFiles)
    gptq: tuple[StoredModel, Calibrating] | None = None  # the model to run first, and what on

    @property
    def source(self) -> Checkpoint:
        return self.plans[0].source

    @cached_property
    def inputs(self) -> set[Path]:
        """Every local path that it reads."""
        return {*self.input_files, *inputs_of(self.source), *(inputs_of(self.template) if self.template else ())}

    @property
    def shards(self) -> list[PlannedShard]:
        return [shard for plan in self.plans for shard in plan.shards]

    @property
    def files(self) -> list[str]:
        """The output's shards and copies."""
        return [*(shard.file for shard in self.shards), *self.sides.copies]

    @property
    def card(self) -> bytes | None:
        """The model card that goes into the output, as it is before any figures are added."""
        if CARD_FILE in self.documents or CARD_FILE not in self.sides.copies:
            return self.documents.get(CARD_FILE)
        if self.source.origin.files[CARD_FILE] > limits.CONFIG_BYTES:
            label = self.source.origin.label(CARD_FILE)
            raise InputError(
                f"{label} is past the limit of {limits.CONFIG_BYTES:,} bytes. Leave it out with --exclude."
            )
        return self.source.origin.read(CARD_FILE, 0, self.source.origin.files[CARD_FILE])

    @property
    def others(self) -> list[str]:
        """All its files but the shards."""
        files = [REPORT_FILE, *self.documents, *self.sides.copies]
        for plan in self.plans:
            files += [plan.source.config_file or "config.json", plan.index_file or ""]
            files += [plan.source.root + name for name in plan.side_configs]
        return files


def with_side_files(conversion: Conversion, exclude: Sequence[str], include: Sequence[str]) -> Conversion:
    written = {shard.file for shard in conversion.shards}
    return replace(conversion, sides=plan_sides(conversion.source, written, exclude, include))


def quantization(
    parts: Sequence[StoredModel],
    request: Request,
    templates: Sequence[StoredModel] = (),
    within_budget: Callable[[StoredModel, Request], Recipe] | None = None,
) -> Conversion:
    """`templates` are the parts of the checkpoint that --like names. Each denoiser meets a budget by itself."""
    recipe, size, is_quantized = request.recipe, request.max_shard_size, any(part.reading.reader for part in parts)
    if templates:
        plans = _plans_like(parts, templates, request)
        name = result_name(plans, recipe.scheme, request.layout)
        return Conversion("quantize", plans, name, template=templates[0].checkpoint)
    is_plain = not (within_budget or parts[0].is_altered)
    if is_quantized and size and is_plain and request == Request(Recipe(), ScaleRule(), max_shard_size=size):
        return Conversion("quantize", _plans_like(parts, parts, request), "resharded")
    if not (recipe.scheme or recipe.rules or is_quantized):
        raise InputError("Name a scheme with --scheme, such as fp8-block128, or give --recipe or --like.")
    pairs = list(zip(parts, requests_for(parts, request), strict=True))
    affected = [len(parts) == 1 or is_affected(*pair) for pair in pairs]
    plans, recipes = [], []
    for (part, own), changes in zip(pairs, affected, strict=True):
        if any(affected) and not changes:  # if none would change, the planner says why
            plans.append(plan_unchanged(part, own))
        else:
            own = replace(own, recipe=within_budget(part, own)) if within_budget else own
            plans.append(plan_quantize(part, own))
        recipes.append(own.recipe)
    documents = {RECIPE_FILE: joined_recipe(parts, recipe, recipes).toml().encode()} if within_budget else {}
    return Conversion("quantize", plans, result_name(plans, recipe.scheme, request.layout), documents=documents)


def dequantization(parts: Sequence[StoredModel], asked: Format | None, max_shard_size: int | None) -> Conversion:
    if not (quantized := [part for part in parts if part.is_quantized]):
        label = parts[0].checkpoint.origin.label("") if len(parts) > 1 else parts[0].checkpoint.label
        raise InputError(f"{label} holds no quantized weight, so there is nothing to dequantize.")
    dtype, plans = (
        (asked or quantized[0].model_format()).name,
        [_plan_dense(part, asked, max_shard_size) for part in parts],
    )
    return Conversion("dequantize", plans, SHORT_NAMES[dtype], {"dtype": dtype, "max_shard_size": max_shard_size})


def dense_conversion(parts: Sequence[StoredModel], max_shard_size: int | None) -> Conversion:
    """Of parts as they have been cast or adapted. A quantized one is decoded."""
    first, plans = parts[0], [plan_dequantize(part, part.model_format(), max_shard_size) for part in parts]
    words = ["merged"] * bool(first.checkpoint.overlay) + ([SHORT_NAMES[first.cast.name]] if first.cast else [])
    name = "-".join(words) or ("resharded" if max_shard_size else "converted")
    return Conversion("convert", plans, name, {"max_shard_size": max_shard_size})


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
