"""One call of `quantize` once its flags are checked: what it will run the model for, and its plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert import defaults, pipeline
from qconvert.api.convert import with_steps_recorded
from qconvert.api.guard import advising
from qconvert.api.measured_scales import check_template, with_scales_checked
from qconvert.api.spend_budget import within_budget
from qconvert.api.text_flags import TextFlags
from qconvert.checkpoint.side_files import RECIPE_FILE, TRANSFORM_FILE
from qconvert.errors import InputError
from qconvert.inference.logits_request import LogitsRequest
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json
from qconvert.methods.transforms import AUTO, NONE
from qconvert.options import WriteOptions, file_name
from qconvert.plan.conversion import Conversion, ModelRun, quantization
from qconvert.plan.quantize.like_template import borrowed_scales
from qconvert.plan.quantize.pipeline_parts import encoders_named
from qconvert.plan.request import Dataset, Request
from qconvert.plan.schedule import Job
from qconvert.plan.source import StoredModel, matching
from qconvert.plan.steps import StepOptions
from qconvert.schemes.formats import INT8
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import SCHEMES
from qconvert.weights.weight import input_scale_of

if TYPE_CHECKING:
    from qconvert.api.predictions import Predictions

# The scale rule of a request that names none, until the planner has picked the best.
_PLAIN_RULE = ScaleRule().name
_PLAIN_INT8 = "int8 activations are smoothed and measured by default. For the plain conversion, add --transform none."
_CALIBRATED_AGAIN = (
    "The transform changes what the layers are given, so they were measured again, not by --calibration."
)


@dataclass(frozen=True)
class Quantizer:
    """The checked options. The source is read only when the pipeline asks for the plan."""

    source: Source
    options: WriteOptions
    steps: StepOptions
    request: Request
    like: Source | None
    budget: float | None
    asked_transform: str | None
    texts: TextFlags
    has_kl_limit: bool
    input_files: Sequence[Source]
    settings: Json

    @cached_property
    def _source_parts(self) -> list[StoredModel]:
        return pipeline.read(self.source, self.options, self.steps, encoders_named(self.request.recipe))

    @property
    def source_model(self) -> StoredModel:
        return self._source_parts[0]

    @cached_property
    def _like_parts(self) -> list[StoredModel]:
        return [] if self.like is None else pipeline.read(self.like, self.options | {"revision": None})

    @cached_property
    def _parts(self) -> list[StoredModel]:
        """The source's parts, once any measured scales are known to be theirs."""
        parts = matching(self._source_parts, self._like_parts)
        # With a transform, a template's scales are measured again, and `_replan` checks any that cannot be.
        lenders = self._templates if self._transform == NONE else []
        return with_scales_checked(parts, lenders, self.request, is_dry_run=bool(self.options.get("dry_run")))

    @cached_property
    def _templates(self) -> list[StoredModel]:
        return matching(self._like_parts, self._source_parts)

    @cached_property
    def _rounds_decoder_to_int8(self) -> bool:
        """Whether a decoder is to get int8 activations, which ruin one that has outliers unless it is smoothed."""
        source = self._source_parts[0]
        is_int8_already = any(weight.format == INT8 for weight in source.reading.weights.quantized)
        if source.checkpoint.is_file or not source.model.is_text_decoder or is_int8_already:
            return False
        for template in self._templates:
            if any(
                weight.format == INT8 and weight.activations != "none" for weight in template.reading.weights.quantized
            ):
                return True
        recipe = self.request.recipe
        schemes = [recipe.scheme, *(scheme for _, scheme in recipe.rules)]
        activations = self.request.int8_activations or self.request.activations
        return SCHEMES["int8-row"] in schemes and activations in ("dynamic", "static")

    @cached_property
    def _transform(self) -> str:
        """The value of `--transform`, or its default."""
        is_file = self._source_parts[0].checkpoint.is_file
        if self.asked_transform is None:
            is_wanted = self.request.method.runs_model or self._rounds_decoder_to_int8
            return AUTO if is_wanted and not is_file else NONE
        if is_file and self.asked_transform != NONE:
            raise InputError("--transform needs a folder as the source, since the output keeps a file of what it did.")
        return self.asked_transform

    @cached_property
    def _texts(self) -> tuple[Dataset | None, LogitsRequest | None]:
        """What the model is fitted to and what the output is judged on, where either is done."""
        runs_model = self.request.method.runs_model
        is_transformed = self._transform != NONE
        return self.texts.divide(
            fits=runs_model or is_transformed,
            measures=self.has_kl_limit or (is_transformed and self._rounds_decoder_to_int8),
            usual_tokens=defaults.METHOD_TOKENS if runs_model else defaults.CALIBRATE_TOKENS,
        )

    def judge(self) -> "Predictions | None":
        """Returns what compares the output's predictions with the source's, if that is done. Raises if it cannot be.

        A dry run builds the model, and so imports torch, only for `--max-kl`.
        """
        _, request = self._texts
        if request is None or (self.options.get("dry_run") and not self.has_kl_limit):
            return None
        from qconvert.api.predictions import predictions_of

        way_out = "" if self.has_kl_limit else _PLAIN_INT8
        with advising(way_out):
            predictions = predictions_of(self._source_parts[0], request, self.options)
        return replace(predictions, way_out=way_out)

    def plan(self, notes: Sequence[str] = ()) -> Conversion:
        """Plans the output. If that takes a run of the model, this is a first plan that says how to make the next.

        `notes` are for the record, beside the plan's own.
        """
        dataset, _ = self._texts
        request = self.request
        if self._transform != NONE:  # any scales are measured after the transform
            request = replace(request, method=replace(request.method, gives_input_scales=True))
        spend_budget = None if self.budget is None else partial(within_budget, bits=self.budget, options=self.options)
        conversion = self._recorded(quantization(self._parts, request, self._templates, spend_budget), self._parts[0])
        conversion = replace(conversion, notes=notes)
        has_measured_budget = self.budget is not None and request.method.runs_model
        if dataset and (has_measured_budget or self._transform != NONE):
            return replace(conversion, replan=partial(self._replan, conversion, request, dataset))
        return conversion

    def _replan(
        self, first: Conversion, first_request: Request, dataset: Dataset, jobs: Sequence[Job], folder: Path
    ) -> Conversion:
        """Runs the model for a budget, a transform and the scales after that, and plans again with what it finds."""
        from qconvert.inference.architecture import require_extra

        require_extra("--transform")
        from qconvert.api.plan_runs import plan_runs
        from qconvert.plan.steps.transform.step import transformed
        from qconvert.plan.steps.transform.stored_transform import file_content, stored_transforms

        source = self._parts[0]
        notes = first.notes
        runs = plan_runs(source, dataset, jobs, folder, self.options)
        request = self.request
        documents = dict(first.documents)
        if self.budget is not None:
            recipe = runs.budget_recipe(first, first_request, self.budget)
            request = replace(request, recipe=recipe)
            documents[RECIPE_FILE] = recipe.toml().encode()
            first = quantization([source], replace(first_request, recipe=recipe))

        transform = None if self._transform == NONE else runs.transform(self._transform, first, request.method)
        if transform:
            documents[TRANSFORM_FILE] = file_content([*stored_transforms(source), transform])
            source = transformed(source, transform)
        if self._needs_calibrating(first, transform is not None):
            if request.calibration:
                source = replace(source, notes=[*source.notes, _CALIBRATED_AGAIN])
            request = replace(request, calibration=runs.calibration(source))
        if self._templates:
            check_template(self._parts[0], self._templates[0], request)

        conversion = self._recorded(quantization([source], request, self._templates), source)
        summary = transform.summary if transform else None
        return replace(conversion, documents=documents, transform=summary, notes=notes)

    def _needs_calibrating(self, first: Conversion, is_transformed: bool) -> bool:
        """Whether the model must be run for statistics: there are none, or those that there are no longer hold."""
        request = self.request
        if request.calibration and not is_transformed:
            return False
        if request.method.gives_input_scales:  # its pass gives every scale but those of a template's KV cache
            uncalibrated = replace(request, calibration=None)
            return any(borrowed_scales(template, uncalibrated) for template in self._templates)
        targets = [operation.target for operation in first.plans[0].kinds]
        has_cache_scales = any(extra.kind == "other" for target in targets for extra in target.extras)
        return bool(request.calibration) or has_cache_scales or any(map(input_scale_of, targets))

    def _recorded(self, conversion: Conversion, source: StoredModel) -> Conversion:
        """Returns the conversion with its settings, the files that it reads, and any run of its method."""
        dataset, logits_request = self._texts
        settings = self.settings | {
            "like": self._templates[0].checkpoint.origin.name if self._templates else None,
            "scale_rule": _planned_scale_rule(conversion),
            "transform": self._transform,
        }
        if logits_request:
            settings |= {"tokens": self.texts.tokens, "sequence_length": self.texts.sequence_length}
        if dataset:
            settings |= {"text": file_name(self.texts.text), "tokens": dataset.tokens, "seed": dataset.seed}
        method = self.request.method
        conversion = replace(
            conversion,
            settings=settings,
            input_files=[path_of(path).resolve() for path in self.input_files],
            model_run=ModelRun(method.name, source, dataset) if dataset and method.runs_model else None,
        )
        return with_steps_recorded(conversion, self.steps)


def _planned_scale_rule(conversion: Conversion) -> str:
    """Returns the rule that the record names: the first that any part uses besides the plain one."""
    for plan in conversion.plans:
        if plan.rule.name != _PLAIN_RULE:
            return plan.rule.name
    return _PLAIN_RULE
