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
    is_local = all(model.checkpoint.origin.is_local for model in (*parts, *templates))
    if is_dry_run and not is_local:
        return list(parts)
    if templates:
        for part in parts:
            check_template(part, template_for(part, templates), request)
    # The planner refuses a calibration file for several denoisers.
    if not request.calibration or len(parts) > 1:
        return list(parts)
    source = parts[0]
    notes = _check_calibration(source, request.calibration)
    return [replace(source, notes=[*source.notes, *notes])]


def _check_calibration(source: StoredModel, calibration: Calibration) -> list[str]:
    """Raises if the file was measured on another model. Returns a note if it does not say which weights it measured."""
    checkpoint = source.checkpoint
    if checkpoint.overlay:
        model = f"{checkpoint.label} with this adapter"
        advice = "Run `qconvert calibrate` with the same --adapter."
    else:
        model = checkpoint.label
        advice = "Run `qconvert calibrate` on this model."

    if calibration.weights:
        difference = _difference(source, calibration.weights)
        if difference:
            raise InputError(f"{calibration.label} was measured on another model than {model}: {difference}. {advice}")
        return []
    if checkpoint.overlay and calibration.source == identity(checkpoint):
        raise InputError(f"{calibration.label} was measured on {checkpoint.label} without the adapter. {advice}")
    return ["The calibration file does not say which weights it measured. Calibrate again to have that checked."]


def check_template(source: StoredModel, template: StoredModel, request: Request) -> None:
    """Raises if activation or cache scales would be copied from a template that was made from another model."""
    borrowed = borrowed_scales(template, request)
    if not borrowed:
        return
    from qconvert.runtime.measure.weight_samples import sample_weights

    difference: str | None
    if source.checkpoint.overlay:
        # Samples could not tell, since an adapter's change may be smaller than the template's rounding.
        difference = "this one has an adapter"
    else:
        difference = _difference(source, sample_weights(template))
    if not difference:
        return

    if request.calibration:
        advice = "--calibration does not give it, so name the scheme and layout in place of --like"
    else:
        advice = "Run `qconvert calibrate` on this model, and pass the file as --calibration"
    raise InputError(
        f"--like {template.checkpoint.label}: its {borrowed[0]} was measured on another model than "
        f"{source.checkpoint.label} ({difference}). {advice}."
    )


def _difference(source: StoredModel, measured: Mapping[str, WeightSample]) -> str | None:
    """Says in words how the source differs from the model whose samples these are. Returns None if it is that model."""
    from qconvert.runtime.measure.weight_samples import differing_weight, sample_weights

    source_samples = sample_weights(source, among=measured)
    if not source_samples:
        return "they have no weight in common"
    name = differing_weight(source_samples, measured)
    return None if name is None else f"{name} differs"
