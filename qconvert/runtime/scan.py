"""Finding impossible values in codes, scales and dense tensors."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qconvert.backends.base import Backend, FloatTile, QuantizedTile, Tile, carrier
from qconvert.errors import Finding
from qconvert.layouts.base import FLOATS
from qconvert.layouts.weight import View, Weight, weights_in
from qconvert.runtime import values
from qconvert.runtime.tiles import (
    Span,
    as_bytes,
    is_single,
    position,
    read_numbers,
    spans,
    wrong_constants,
)
from qconvert.schemes.formats import BY_DTYPE
from qconvert.schemes.scheme import TENSOR
from qconvert.storage.store import Store

AGAIN = "Convert the model again from a sound source"


def non_finite(view: View, span: Span, tile: Tile, whose: str) -> Finding | None:
    place = values.first_beyond(values.decode(tile))
    if place is None:
        return None
    problem = f"{whose}{position(view, span, *place)} is NaN or infinite"
    return Finding("non-finite", weights_in(view)[0].name, problem, "It spreads to the model's every output", AGAIN)


def scan_floats(backend: Backend, store: Store, weight: Weight) -> Iterator[Finding]:
    """In an unquantized tensor of any shape."""
    assert weight.format
    for span in spans(as_bytes(weight.data.tensor), backend.tile_values):
        store.read(weight.data.tensor.name, span.start, data := backend.buffer("tile", span.stop - span.start))
        tile = FloatTile(data.view(carrier(weight.format))[None], weight.format)
        if not np.isfinite(values.widen(tile)).all():
            yield _non_finite_float(weight, tile, span.start)


def _non_finite_float(weight: Weight, tile: FloatTile, offset: int) -> Finding:
    found = values.widen(tile)[0]
    is_nan = np.isnan(found)
    first = int((is_nan if is_nan.any() else np.isinf(found)).argmax()) + offset * 8 // tile.format.bits
    place = [int(index) for index in np.unravel_index(first, weight.shape)]
    problem = f"the value at {place} is {'NaN' if is_nan.any() else 'infinite'}"
    # Masks and biases hold infinities on purpose; a layer's weight never does.
    if is_nan.any() or weight.name.endswith(".weight"):
        return Finding("non-finite", weight.name, problem, "It spreads to the model's every output", AGAIN)
    return Finding(
        "non-finite", weight.name, problem, "That is sound only in a mask", "Check that it is meant", "warning"
    )


def scan_scales(weight: Weight, tile: QuantizedTile) -> Finding | None:
    if weight.scale is None:
        return None
    name, scales = weight.scale.tensor.name, values.widen(tile.scales.values)
    if not np.isfinite(scales).all():
        return Finding("bad-scale", name, "a scale is NaN or infinite", "Its whole block decodes to NaN", AGAIN)
    if (scales < 0).any() and not tile.element.is_integer:  # some integer quantizers do flip a block on purpose
        return Finding(
            "bad-scale", name, "a scale is negative", "Its block changes sign, or kernels ignore the sign", AGAIN
        )
    if (scales == 0).any():
        # An all-zero block may honestly have no scale. Under codes that are not zero, one was lost.
        unscaled = values.decode(
            replace(tile, scales=replace(tile.scales, values=values.as_tile(scales == 0), global_scale=None))
        )
        lost = tile.element.bits > 4 and bool(np.abs(unscaled).max() > 0)
        effect = "Its block decodes to zeros, and to NaN where an engine divides by it"
        return Finding(
            "bad-scale", name, "a scale is zero", effect, AGAIN, "error" if lost or not scales.any() else "warning"
        )
    return None


def scan_companions(store: Store, weight: Weight) -> tuple[list[Finding], float | None, float | None]:
    """Findings in a quantized weight's small parts; its global or per-tensor scale; and its input scale."""
    assert weight.scheme
    findings, shared_scale, input_scale = list(wrong_constants(store, weight)), None, None
    shared = weight.global_scale or (weight.scale if weight.scheme.block == TENSOR else None)
    if shared and shared.tensor.dtype in BY_DTYPE and shared.tensor.nbytes:
        numbers = read_numbers(store, shared.tensor)
        if is_single(shared) and weight.parameters and math.isfinite(numbers[0]):
            shared_scale = float(numbers[0])
        if weight.global_scale and not ((numbers > 0) & np.isfinite(numbers)).all():
            effect = "The whole weight decodes wrongly"
            findings.append(Finding("bad-scale", shared.tensor.name, f"it is {numbers.min()}", effect, AGAIN))
    for tensor, kind, content in weight.extras:
        if content is None and tensor.dtype in FLOATS and tensor.nbytes:
            numbers = read_numbers(store, tensor)
            if not np.isfinite(numbers).all() or (kind != "other" and numbers[0] <= 0):
                effect, mend = "The layer's inputs become NaN or zero", "Calibrate the model again"
                findings.append(Finding("bad-scale", tensor.name, f"it is {numbers.min()}", effect, mend))
            elif kind != "other":
                input_scale = float(numbers[0])
    return findings, shared_scale, input_scale
