"""A whole conversion: a plan for each of the source's parts, and the files that go with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from qconvert.checkpoint.contents import Checkpoint
from qconvert.checkpoint.side_files import CARD_FILE, RECIPE_FILE, REPORT_FILE
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.json_documents import Json
from qconvert.output.destination import inputs_of
from qconvert.plan.dequantize import plan_dequantize
from qconvert.plan.files.copied_files import SideFiles, plan_sides
from qconvert.plan.planned_output import Plan, PlannedShard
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
from qconvert.plan.request import Dataset, Request
from qconvert.plan.schedule import Job
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule

# How the default name of an output spells each dtype.
SHORT_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
# Takes one part and its request, and returns the recipe that meets `--budget` for that part.
SpendBudget = Callable[[StoredModel, Request], Recipe]


class ModelRun(NamedTuple):
    """The run of the model by which a method chooses codes, before any shard is written."""

    method: str  # its name in `methods.METHODS`
    source: StoredModel
    dataset: Dataset


@dataclass(frozen=True)
class Conversion:
    """Everything that quantize, dequantize or convert will write."""

    command: str
    plans: Sequence[Plan]
    # The name of the result, such as "nvfp4", from which the default output is named.
    name: str
    # The options, as the record states them.
    settings: Json = field(default_factory=dict)
    # The files that it reads besides the checkpoints, such as a recipe.
    input_files: Sequence[Path] = ()
    # The checkpoint that `--like` names.
    template: Checkpoint | None = None
    # More files for the output folder, by name.
    documents: Mapping[str, bytes] = field(default_factory=dict)
    sides: SideFiles = field(default_factory=SideFiles)
    model_run: ModelRun | None = None
    # If the plan depends on a run of the model, this is a first one, for a dry run and for refusing early. The function
    # takes its jobs and a folder that outlives an interrupted run, and returns the conversion to carry out.
    replan: Callable[[Sequence[Job], Path], "Conversion"] | None = None
    # The record's `summary.transform`, if the source is transformed.
    transform: Json | None = None
    # For the record, beside those of the plans.
    notes: Sequence[str] = ()

    @property
    def source(self) -> Checkpoint:
        """The source's first part, which stands for the whole of it."""
        return self.plans[0].source

    @cached_property
    def inputs(self) -> set[Path]:
        """Every local path that the conversion reads."""
        paths = {*self.input_files, *inputs_of(self.source)}
        if self.template:
            paths.update(inputs_of(self.template))
        return paths

    @property
    def shards(self) -> list[PlannedShard]:
        """The output's shards, of all its parts."""
        shards: list[PlannedShard] = []
        for plan in self.plans:
            shards += plan.shards
        return shards

    @property
    def files(self) -> list[str]:
        """The names of the output's shards and of the files that are copied into it."""
        shard_files = [shard.file for shard in self.shards]
        return [*shard_files, *self.sides.copies]

    @property
    def card(self) -> bytes | None:
        """The model card that goes into the output, as it is before any figures are added."""
        if CARD_FILE in self.documents:
            return self.documents[CARD_FILE]
        if CARD_FILE not in self.sides.copies:
            return None
        origin = self.source.origin
        size = origin.files[CARD_FILE]
        if size > limits.CONFIG_BYTES:
            raise InputError(
                f"{origin.label(CARD_FILE)} is past the limit of {limits.CONFIG_BYTES:,} bytes. "
                "Leave it out with --exclude."
            )
        return origin.read(CARD_FILE, 0, size)

    @property
    def others(self) -> list[str]:
        """The names of all the output's files but its shards."""
        files = [REPORT_FILE, *self.documents, *self.sides.copies]
        for plan in self.plans:
            files.append(plan.source.config_file or "config.json")
            files.append(plan.index_file or "")
            files += [plan.source.root + name for name in plan.side_configs]
        return files


def with_side_files(conversion: Conversion, exclude: Sequence[str], include: Sequence[str]) -> Conversion:
    """Returns the conversion with a plan for the source's other files, given the globs of the two flags."""
    shard_files = {shard.file for shard in conversion.shards}
    return replace(conversion, sides=plan_sides(conversion.source, shard_files, exclude, include))


def quantization(
    parts: Sequence[StoredModel],
    request: Request,
    templates: Sequence[StoredModel] = (),
    spend_budget: SpendBudget | None = None,
) -> Conversion:
    """Plans `quantize`. `templates` are the parts of the checkpoint that `--like` names."""
    recipe = request.recipe
    if templates:
        plans = _plans_like(parts, templates, request)
        name = result_name(plans, recipe.scheme, request.layout)
        return Conversion("quantize", plans, name, template=templates[0].checkpoint)

    is_quantized = any(part.reading.reader for part in parts)
    changes_values = spend_budget is not None or parts[0].is_altered
    if is_quantized and not changes_values and _only_reshards(request):
        return Conversion("quantize", _plans_like(parts, parts, request), "resharded")
    if not (recipe.scheme or recipe.rules or is_quantized):
        raise InputError("Name a scheme with --scheme, such as fp8-block128, or give --recipe or --like.")

    plans, part_recipes = _plan_parts(parts, request, spend_budget)
    documents = {}
    if spend_budget:
        documents[RECIPE_FILE] = joined_recipe(parts, recipe, part_recipes).toml().encode()
    return Conversion("quantize", plans, result_name(plans, recipe.scheme, request.layout), documents=documents)


def dequantization(parts: Sequence[StoredModel], dtype: Format | None, max_shard_size: int | None) -> Conversion:
    """Plans `dequantize`, into `dtype` or else into the model's own."""
    quantized = [part for part in parts if part.is_quantized]
    if not quantized:
        checkpoint = parts[0].checkpoint
        label = checkpoint.origin.label("") if len(parts) > 1 else checkpoint.label
        raise InputError(f"{label} holds no quantized weight, so there is nothing to dequantize.")
    dtype_name = (dtype or quantized[0].model_format()).name
    plans = [_plan_dense(part, dtype, max_shard_size) for part in parts]
    settings = {"dtype": dtype_name, "max_shard_size": max_shard_size}
    return Conversion("dequantize", plans, SHORT_NAMES[dtype_name], settings)


def dense_conversion(parts: Sequence[StoredModel], max_shard_size: int | None) -> Conversion:
    """Plans `convert`, which writes the parts as the steps have left them. A quantized part is decoded."""
    plans = [plan_dequantize(part, part.model_format(), max_shard_size) for part in parts]
    name = _dense_name(parts[0], max_shard_size)
    return Conversion("convert", plans, name, {"max_shard_size": max_shard_size})


def _dense_name(source: StoredModel, max_shard_size: int | None) -> str:
    """Names the result of `convert` after what was done, as in "merged-bf16"."""
    words = []
    if source.checkpoint.overlay:
        words.append("merged")
    if source.cast:
        words.append(SHORT_NAMES[source.cast.name])
    if words:
        return "-".join(words)
    return "resharded" if max_shard_size else "converted"


def _resharding(max_shard_size: int | None) -> Request:
    """Returns a request that changes nothing but the size of the shards."""
    return Request(Recipe(), ScaleRule(), max_shard_size=max_shard_size)


def _only_reshards(request: Request) -> bool:
    return bool(request.max_shard_size) and request == _resharding(request.max_shard_size)


def _plan_parts(
    parts: Sequence[StoredModel], request: Request, spend_budget: SpendBudget | None
) -> tuple[list[Plan], list[Recipe]]:
    """Returns each part's plan, and the recipe that it follows. Each denoiser meets a budget by itself."""
    part_requests = requests_for(parts, request)
    affected = [True]
    if len(parts) > 1:
        affected = list(map(is_affected, parts, part_requests))

    plans = []
    recipes = []
    for part, part_request, is_part_affected in zip(parts, part_requests, affected, strict=True):
        # If no part would change, each goes to the planner all the same, which says why not.
        if any(affected) and not is_part_affected:
            plans.append(plan_unchanged(part, part_request))
        else:
            if spend_budget:
                part_request = replace(part_request, recipe=spend_budget(part, part_request))
            plans.append(plan_quantize(part, part_request))
        recipes.append(part_request.recipe)
    return plans, recipes


def _plans_like(parts: Sequence[StoredModel], templates: Sequence[StoredModel], request: Request) -> list[Plan]:
    """Plans each part after its counterpart among the templates. Where that one is dense, the part becomes so too."""
    counterparts = [template_for(part, templates) for part in parts]
    plans = []
    for part, template, part_request in zip(parts, counterparts, requests_for(parts, request), strict=True):
        # If no counterpart is quantized, the planner says that there is nothing to imitate.
        if template.is_quantized or not any(other.is_quantized for other in counterparts):
            plans.append(plan_like(part, template, part_request))
        else:
            plans.append(_plan_dense(part, None, part_request.max_shard_size))
    return plans


def _plan_dense(part: StoredModel, dtype: Format | None, max_shard_size: int | None) -> Plan:
    """Plans to decode a quantized part, into `dtype` or else the model's own, and to copy a dense one."""
    if part.is_quantized:
        return plan_dequantize(part, dtype or part.model_format(), max_shard_size)
    return plan_unchanged(part, _resharding(max_shard_size))
