"""Choosing the operation that turns a weight of the source into a weight of the output."""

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
    """Returns the operation that leaves a weight unquantized: a copy, a cast, or the decoding of a quantized one.

    `decoded` is the dtype for a quantized weight. By default that is the model's own.
    """
    format = decoded if weight.scheme and decoded else source.dense_format(weight)
    is_unchanged = not weight.scheme and not weight.update and format == weight.format
    if format is None or is_unchanged:
        return Copy(weight, weight, reason)
    target = dense(Tensor(weight.name, str(format.dtype), weight.shape), weight.transposed)
    if weight.scheme:
        return Dequantize(weight, target, reason, weight.scheme)
    return Cast(weight, target, reason)


def keeps_codes(view: View, scheme: Scheme) -> bool:
    """Whether the view's own codes and scales can be stored in this scheme, with no rounding."""
    if isinstance(view, Stack):
        return all(len(members) == 1 and keeps_codes(members[0], scheme) for members in view.members)
    weight = view.weight if isinstance(view, Slice) else view
    if weight.scheme is None or weight.update or not scheme.includes(weight.scheme):
        return False
    block_height = scheme.block[0] or 1
    if isinstance(view, Slice) and block_height > 1:
        cuts_blocks = view.step != 1 or view.first % block_height != 0
        if cuts_blocks:
            return False
    return weight.is_aligned


def convert(
    source: StoredModel, view: View, target: Weight, reason: str, scheme: Scheme, scale_format: Format, rule: ScaleRule
) -> Operation:
    """Returns the operation that stores a view in a scheme.

    Under the plain `max` rule, codes that already fit the scheme are only repacked. Any other rule chooses new scales.
    """
    if geometry_of(view)[2] > limits.COLUMNS:
        raise InputError(f"{target.name} has rows past the limit of {limits.COLUMNS:,} values. Keep it with --skip.")
    stored = weights_in(view)[0]
    if rule == ScaleRule() and keeps_codes(view, scheme):
        if _holds_scales(scale_format, stored):
            return Repack(view, target, reason, scheme=scheme, scale_format=scale_format)
        if stored.scheme_name == scheme.name:
            raise InputError(
                f"{stored.name} is in {scheme.name} already, and {scale_format.name} cannot hold its scales, so its "
                "values would be rounded a second time. To keep them, choose the form with --layout alone, and not "
                "with --scale-dtype or --like. To round them again, add --scale-rule search."
            )
    operation_type = Quantize if target.scheme else FakeQuantize
    scale_set = fused_sets.scale_set(source.model, target.module)
    return operation_type(
        view, target, reason, scheme=scheme, scale_format=scale_format, rule=rule, scale_set=scale_set
    )


def _holds_scales(scale_format: Format, weight: Weight) -> bool:
    """Whether this format can store the weight's scales. One that divides is inverted, which takes FP32."""
    return scale_format == F32 or (scale_format == weight.scale_format and not weight.scale_divides)


def dropped_note(source: StoredModel, operations: Operations) -> list[str]:
    """Returns a note on the source's activation and cache scales that the output leaves out, if there are any."""
    if not source.reading.reader:
        return []
    has_input_scale = operations.each(lambda operation: input_scale_of(operation.target))
    keep_input_scales: set[str] = set()
    for view in compress(operations.sources, has_input_scale):
        keep_input_scales.update(weight.name for weight in held_in(view))

    dropped = [tensor.name for tensor in source.reading.loose]
    for weight in source.reading.weights.quantized:
        carried: list[str] = ["constant", "table"]
        if weight.name in keep_input_scales:
            carried += INPUT_SCALES
        dropped += [extra.tensor.name for extra in weight.extras if extra.kind not in carried]
    if not dropped:
        return []
    last_words = {name.rpartition(".")[2] for name in dropped}
    listed = ", ".join(sorted(last_words))
    return [f"Dropped {len(dropped)} activation or cache scales, which are not carried into the output: {listed}."]
