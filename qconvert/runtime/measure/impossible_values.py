"""Finding impossible values in codes, scales and dense tensors."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qconvert.backends.base import Backend, FloatTile, QuantizedTile, Tile, carrier
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Store
from qconvert.layouts.common.interfaces import FLOATS
from qconvert.runtime import numpy_decoding
from qconvert.runtime.packed_rows import ROW_ALIGNMENT
from qconvert.runtime.tiles import (
    Span,
    as_bytes,
    is_single,
    position,
    read_numbers,
    read_tile,
    spans,
    wrong_constants,
)
from qconvert.schemes.formats import BY_DTYPE
from qconvert.schemes.scheme import TENSOR
from qconvert.weights.weight import INPUT_SCALES, View, Weight, weights_in

AGAIN = "Convert the model again from a sound source"
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
FEW_CODES = 64  # bytes, which may well be all alike by chance


def non_finite(view: View, span: Span, tile: Tile, whose: str) -> Finding | None:
    place = numpy_decoding.first_beyond(numpy_decoding.decode(tile))
    if place is None:
        return None
    problem = f"{whose}{position(view, span, *place)} is NaN or infinite"
    return Finding(
        FindingCode.NON_FINITE, weights_in(view)[0].name, problem, "It spreads to the model's every output", AGAIN
    )


def scan_floats(backend: Backend, store: Store, weight: Weight) -> Iterator[Finding]:
    """In an unquantized tensor of any shape."""
    assert weight.format
    for span in spans(as_bytes(weight.data.tensor), backend.tile_values):
        store.read(weight.data.tensor.name, span.start, data := backend.buffer("tile", span.stop - span.start))
        tile = FloatTile(data.view(carrier(weight.format))[None], weight.format)
        if not np.isfinite(numpy_decoding.widen(tile)).all():
            yield _non_finite_float(weight, tile, span.start)


def _non_finite_float(weight: Weight, tile: FloatTile, offset: int) -> Finding:
    found = numpy_decoding.widen(tile)[0]
    is_nan = np.isnan(found)
    first = int((is_nan if is_nan.any() else np.isinf(found)).argmax()) + offset * 8 // tile.format.bits
    place = [int(index) for index in np.unravel_index(first, weight.shape)]
    which = f"the value at {place}" if place else "its value"
    problem = f"{which} is {'NaN' if is_nan.any() else 'infinite'}"
    # Masks and biases hold infinities on purpose; a layer's weight never does.
    if is_nan.any() or weight.name.endswith(".weight"):
        return Finding(FindingCode.NON_FINITE, weight.name, problem, "It spreads to the model's every output", AGAIN)
    return Finding(
        FindingCode.NON_FINITE,
        weight.name,
        problem,
        "That is sound only in a mask",
        "Check that it is meant",
        "warning",
    )


def scan_scales(weight: Weight, tile: QuantizedTile) -> Finding | None:
    if weight.scale is None:
        return None
    name, scales = weight.scale.tensor.name, numpy_decoding.widen(tile.scales.values)
    if not np.isfinite(scales).all():
        return Finding(
            FindingCode.BAD_SCALE, name, "a scale is NaN or infinite", "Its whole block decodes to NaN", AGAIN
        )
    if (scales < 0).any() and not tile.element.is_integer:  # some integer quantizers do flip a block on purpose
        return Finding(
            FindingCode.BAD_SCALE,
            name,
            "a scale is negative",
            "Its block changes sign, or kernels ignore the sign",
            AGAIN,
        )
    if (scales == 0).any() and not weight.bias:  # a constant block is all bias
        # An all-zero block may honestly have no scale. Under codes that are not zero, one was lost.
        unscaled = numpy_decoding.decode(
            replace(tile, scales=replace(tile.scales, values=numpy_decoding.as_tile(scales == 0), global_scale=None))
        )
        lost = tile.element.bits > 4 and bool(np.abs(unscaled).max() > 0)
        effect = "Its block decodes to zeros, and to NaN where an engine divides by it"
        return Finding(
            FindingCode.BAD_SCALE,
            name,
            "a scale is zero",
            effect,
            AGAIN,
            "error" if lost or not scales.any() else "warning",
        )
    return None


def all_zero(weight: Weight) -> Finding:
    """For an unquantized tensor. Whether that is a fault depends on its role, which the gate knows."""
    if weight.name.endswith(CACHE_SCALES):
        return _bad_cache_scale(weight.name, 0.0)
    return _dead(weight.name, "all its values are zero")


def _bad_cache_scale(name: str, value: float) -> Finding:
    effect = "An engine with a quantized KV cache divides by it"
    return Finding(FindingCode.BAD_SCALE, name, f"it is {value:g}", effect, "Calibrate the model again")


def _dead(name: str, problem: str) -> Finding:
    return Finding(FindingCode.DEAD_LAYER, name, problem, "The model loads, and computes without it", AGAIN)


def scan_codes(backend: Backend, store: Store, weight: Weight) -> Finding | None:
    """A matrix whose bytes are zero, or whose codes all stand for zero. A sound one is told by its first few."""
    tensor, (batch, rows, _) = weight.data.tensor, weight.geometry
    size = tensor.nbytes // max(batch, 1)
    for matrix in range(batch if size >= FEW_CODES else 0):
        store.read(tensor.name, matrix * size, first := bytearray(FEW_CODES))
        if first.count(first[0]) < FEW_CODES:
            continue
        for start in range(0, size, backend.tile_values):
            data = backend.buffer("tile", min(size - start, backend.tile_values))
            store.read(tensor.name, matrix * size + start, data)
            if (data != first[0]).any():
                break
        else:
            row = read_tile(backend, store, weight, Span(matrix, 0, min(rows, ROW_ALIGNMENT)))
            if not (first[0] and numpy_decoding.decode(row).any()):
                return _dead(
                    weight.name,
                    f"all the codes of its matrix {matrix} are zero" if batch > 1 else "all its codes are zero",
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
            findings.append(Finding(FindingCode.BAD_SCALE, shared.tensor.name, f"it is {numbers.min()}", effect, AGAIN))
    for tensor, kind, content in weight.extras:
        if content is None and tensor.dtype in FLOATS and tensor.nbytes:
            numbers = read_numbers(store, tensor)
            if tensor.name.endswith(CACHE_SCALES) and numbers.min() <= 0:
                findings.append(_bad_cache_scale(tensor.name, numbers.min()))
            elif not np.isfinite(numbers).all() or (kind in INPUT_SCALES and numbers[0] <= 0):
                effect, mend = "The layer's inputs become NaN or zero", "Calibrate the model again"
                findings.append(Finding(FindingCode.BAD_SCALE, tensor.name, f"it is {numbers.min()}", effect, mend))
            elif kind in INPUT_SCALES:
                input_scale = float(numbers[0])
    return findings, shared_scale, input_scale
