"""Scales that were measured on a model hold only for that model. These checks come before any are used."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qconvert.errors import InputError
from qconvert.inputs.calibration_file import Calibration, WeightSample
from qconvert.plan.quantize.like_template import borrowed_scales
from qconvert.plan.quantize.pipeline_parts import template_for
from qconvert.plan.request import Request
from qconvert.plan.source import StoredModel
from qconvert.report.record import identity


def with_scales_checked(
    parts: Sequence[StoredModel], templates: Sequence[StoredModel], request: Request, is_dry_run: bool
) -> list[StoredModel]:
    """Refuses a --calibration, or scales in --like, that were measured on other weights. Returns the parts with notes.

    A dry run reads no weights from the Hub, so it leaves the check of such a model to the real run.
    """
    if is_dry_run and not all(model.checkpoint.origin.is_local for model in (*parts, *templates)):
        return list(parts)
    if templates:
        for part in parts:
            _check_template(part, template_for(part, templates), request)
    first, *others = parts
    if request.calibration and not others:  # the planner refuses one for several denoisers
        notes = _check_calibration(first, request.calibration)
        first = replace(first, notes=[*first.notes, *notes])
    return [first, *others]


def _check_calibration(source: StoredModel, calibration: Calibration) -> list[str]:
    """Returns a note for a file that does not say which weights it measured."""
    checkpoint = source.checkpoint
    if checkpoint.overlay:
        model = f"{checkpoint.label} with this adapter"
        mend = "Run `qconvert calibrate` with the same --adapter."
    else:
        model = checkpoint.label
        mend = "Run `qconvert calibrate` on this model."
    if calibration.weights:
        if difference := _difference(source, calibration.weights):
            raise InputError(f"{calibration.label} was measured on another model than {model}: {difference}. {mend}")
        return []
    if checkpoint.overlay and calibration.source == identity(checkpoint):
        raise InputError(f"{calibration.label} was measured on {checkpoint.label} without the adapter. {mend}")
    return ["The calibration file does not say which weights it measured. Calibrate again to have that checked."]


def _check_template(source: StoredModel, template: StoredModel, request: Request) -> None:
    borrowed = borrowed_scales(template, request)
    if not borrowed:
        return
    from qconvert.runtime.measure.weight_samples import sample_weights

    if source.checkpoint.overlay:  # its change may be smaller than the template's rounding
        difference: str | None = "this one has an adapter"
    else:
        difference = _difference(source, sample_weights(template))
    if difference:
        mend = "Run `qconvert calibrate` on this model, and pass the file as --calibration"
        if request.calibration:
            mend = "--calibration does not give it, so name the scheme and layout in place of --like"
        raise InputError(
            f"--like {template.checkpoint.label}: its {borrowed[0]} was measured on another model than "
            f"{source.checkpoint.label} ({difference}). {mend}."
        )


def _difference(source: StoredModel, measured: Mapping[str, WeightSample]) -> str | None:
    """In words, how the source differs from the model whose samples these are. None if it is that model."""
    from qconvert.runtime.measure.weight_samples import differing_weight, sample_weights

    own = sample_weights(source, among=measured)
    if not own:
        return "they have no weight in common"
    name = differing_weight(own, measured)
    return None if name is None else f"{name} differs"
