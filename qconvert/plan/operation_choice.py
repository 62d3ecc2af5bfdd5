"""The operation that takes a view of the source to a target weight, and what none takes along."""

from itertools import compress

from qconvert.engines import fused_sets
from qconvert.errors import InputError
from qconvert.io import limits
from qconvert.io.header import Tensor
from qconvert.plan.expert_kinds import Operations, held_in
from qconvert.plan.operations import Cast, Copy, Dequantize, FakeQuantize, Operation, Quantize, Repack
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import F32, Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import (
    INPUT_SCALES,
    Slice,
    Stack,
    View,
    Weight,
    dense,
    geometry_of,
    input_scale_of,
    weights_in,
)


def keep(source: StoredModel, weight: Weight, reason: str, decoded: Format | None = None) -> Operation:
    """A dense weight is copied or cast. A quantized one is decoded, by default into the model's own dtype."""
    format = (weight.scheme and decoded) or source.dense_format(weight)
    if format is None or not (weight.scheme or weight.update or format != weight.format):
        return Copy(weight, weight, reason)
    target = dense(Tensor(weight.name, str(format.dtype), weight.shape), weight.transposed)
    return Dequantize(weight, target, reason, weight.scheme) if weight.scheme else Cast(weight, target, reason)


def keeps_codes(view: View, scheme: Scheme) -> bool:
    """Whether the view's own codes and scales can be stored in this scheme, with no rounding."""
    if isinstance(view, Stack):
        return all(len(members) == 1 and keeps_codes(members[0], scheme) for members in view.members)
    weight = view.weight if isinstance(view, Slice) else view
    if weight.scheme is None or weight.update or not scheme.includes(weight.scheme):
        return False
    height = scheme.block[0] or 1
    on_grid = not isinstance(view, Slice) or height == 1 or (view.step == 1 and view.first % height == 0)
    return on_grid and weight.is_aligned


def convert(
    source: StoredModel, view: View, target: Weight, reason: str, scheme: Scheme, scale_format: Format, rule: ScaleRule
) -> Operation:
    """The operation that stores a view in a scheme. Any rule but `max` has scales chosen anew, even ones that fit."""
    if geometry_of(view)[2] > limits.COLUMNS:
        raise InputError(f"{target.name} has rows past the limit of {limits.COLUMNS:,} values. Keep it with --skip.")
    held = weights_in(view)[0]
    if rule == ScaleRule() and keeps_codes(view, scheme):
        if _holds_scales(scale_format, held):
            return Repack(view, target, reason, scheme=scheme, scale_format=scale_format)
        if held.scheme_name == scheme.name:
            raise InputError(
                f"{held.name} is in {scheme.name} already, and {scale_format.name} cannot hold its scales, so its "
                "values would be rounded a second time. To keep them, choose the form with --layout alone, and not "
                "with --scale-dtype or --like. To round them again, add --scale-rule search."
            )
    kind = Quantize if target.scheme else FakeQuantize
    scale_set = fused_sets.scale_set(source.model, target.module)
    return kind(view, target, reason, scheme=scheme, scale_format=scale_format, rule=rule, scale_set=scale_set)


def _holds_scales(scale_format: Format, weight: Weight) -> bool:
    """A scale that divides is turned over, and only FP32 holds the result closely enough."""
    return scale_format == F32 or (scale_format == weight.scale_format and not weight.scale_divides)


def dropped_note(source: StoredModel, operations: Operations) -> list[str]:
    """Says which of the source's run-time scales have no place in the output."""
    if not source.reading.reader:
        return []
    carriers = compress(operations.sources, operations.each(lambda op: input_scale_of(op.target)))
    kept = {held.name for view in carriers for held in held_in(view)}
    names = [tensor.name for tensor in source.reading.loose]
    for weight in source.reading.weights.quantized:
        carried = ("constant", "table", *(INPUT_SCALES if weight.name in kept else ()))
        names += [extra.tensor.name for extra in weight.extras if extra.kind not in carried]
    kinds = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
    note = f"Dropped {len(names)} activation or cache scales, which are not carried into the output: {kinds}."
    return [note] if names else []
