"""Finding impossible values in codes, scales and dense tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qconvert.backends.base import Backend, FloatTile, QuantizedTile, Tile, carrier
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.store import Store
from qconvert.layouts.common.reader_and_writer import FLOATS
from qconvert.runtime import numpy_decoding
from qconvert.runtime.tiles.cutting import Span, as_bytes, position, spans, tensor_index
from qconvert.runtime.tiles.packed_rows import ROW_ALIGNMENT
from qconvert.runtime.tiles.read_tiles import read_tile
from qconvert.runtime.tiles.small_tensors import read_numbers, wrong_constants
from qconvert.runtime.tiles.stored_forms import is_single
from qconvert.schemes.formats import BY_DTYPE
from qconvert.schemes.scheme import TENSOR
from qconvert.weights.weight import INPUT_SCALES, View, Weight, weights_in

AGAIN = "Convert the model again from a sound source"
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".prob_scale")
FEW_CODES = 64  # bytes. Fewer than this may well be all alike by chance
_CALIBRATE_AGAIN = "Calibrate the model again"
_SPREADS = "It spreads to the model's every output"


@dataclass(slots=True)
class Companions:
    """What a quantized weight's small tensors hold, and what is wrong with them."""

    findings: list[Finding]
    shared_scale: float | None = None  # the global or per-tensor scale, if it is one finite number
    input_scale: float | None = None


def non_finite(view: View, span: Span, tile: Tile, is_source: bool = False) -> Finding | None:
    """Returns a finding that names the tile's first NaN or infinity, if it has one."""
    place = numpy_decoding.first_beyond(numpy_decoding.decode(tile))
    if place is None:
        return None
    problem = f"{position(view, span, *place)} is NaN or infinite"
    if is_source:
        problem = f"the source's {problem}"
    return Finding(FindingCode.NON_FINITE, weights_in(view)[0].name, problem, _SPREADS, AGAIN)


def scan_floats(backend: Backend, store: Store, weight: Weight) -> Iterator[Finding]:
    """Yields a finding for each tile of an unquantized tensor, of any shape, that has a NaN or an infinity."""
    assert weight.format
    tensor = weight.data.tensor
    for span in spans(as_bytes(tensor), backend.tile_values):
        data = backend.buffer("tile", span.stop - span.start)
        store.read(tensor.name, span.start, data)
        tile = FloatTile(data.view(carrier(weight.format))[None], weight.format)
        if not np.isfinite(numpy_decoding.widen(tile)).all():
            yield _non_finite_float(weight, tile, span.start)


def _non_finite_float(weight: Weight, tile: FloatTile, byte_offset: int) -> Finding:
    """Names the first NaN, or else the first infinity, in a tile that starts so many bytes into its tensor."""
    values = numpy_decoding.widen(tile)[0]
    has_nan = np.isnan(values).any()
    is_bad = np.isnan(values) if has_nan else np.isinf(values)
    index = tensor_index(byte_offset * 8 // tile.format.bits + int(is_bad.argmax()), weight.shape)
    which = f"the value at {index}" if index else "its value"
    problem = f"{which} is NaN" if has_nan else f"{which} is infinite"
    # Masks and biases hold infinities on purpose; a layer's weight never does.
    if has_nan or weight.name.endswith(".weight"):
        return Finding(FindingCode.NON_FINITE, weight.name, problem, _SPREADS, AGAIN)
    effect = "That is sound only in a mask"
    return Finding(FindingCode.NON_FINITE, weight.name, problem, effect, "Check that it is meant", severity="warning")


def scan_scales(weight: Weight, tile: QuantizedTile) -> Finding | None:
    """Returns a finding if any of the tile's scales is not finite, is negative or is zero."""
    if weight.scale is None:
        return None
    name = weight.scale.tensor.name
    scales = numpy_decoding.widen(tile.scales.values)
    if not np.isfinite(scales).all():
        effect = "Its whole block decodes to NaN"
        return Finding(FindingCode.BAD_SCALE, name, "a scale is NaN or infinite", effect, AGAIN)
    if (scales < 0).any() and not tile.element.is_integer:  # some integer quantizers do flip a block on purpose
        effect = "Its block changes sign, or kernels ignore the sign"
        return Finding(FindingCode.BAD_SCALE, name, "a scale is negative", effect, AGAIN)
    if (scales == 0).any() and not weight.bias:  # a constant block is all bias
        # An all-zero block may honestly have no scale. Under codes that are not zero, one was lost.
        is_lost = not scales.any() or (tile.element.bits > 4 and _has_codes_under_zero_scale(tile))
        effect = "Its block decodes to zeros, and to NaN where an engine divides by it"
        return Finding(FindingCode.BAD_SCALE, name, "a scale is zero", effect, AGAIN, "error" if is_lost else "warning")
    return None


def _has_codes_under_zero_scale(tile: QuantizedTile) -> bool:
    """Decodes with a scale of 1 where the tile's is zero, and of 0 elsewhere, which leaves only those blocks' codes."""
    is_zero = numpy_decoding.widen(tile.scales.values) == 0
    mask = replace(tile.scales, values=numpy_decoding.as_tile(is_zero), global_scale=None)
    return bool(np.abs(numpy_decoding.decode(replace(tile, scales=mask))).max() > 0)


def all_zero(weight: Weight) -> Finding:
    """Returns the finding for an unquantized tensor of zeros. The gate keeps it only if its role makes that a fault."""
    if weight.name.endswith(CACHE_SCALES):
        return _bad_cache_scale(weight.name, 0.0)
    return _dead_layer(weight.name, "all its values are zero")


def _bad_cache_scale(name: str, value: float) -> Finding:
    effect = "An engine with a quantized KV cache divides by it"
    return Finding(FindingCode.BAD_SCALE, name, f"it is {value:g}", effect, _CALIBRATE_AGAIN)


def _dead_layer(name: str, problem: str) -> Finding:
    return Finding(FindingCode.DEAD_LAYER, name, problem, "The model loads, and computes without it", AGAIN)


def scan_codes(backend: Backend, store: Store, weight: Weight) -> Finding | None:
    """Returns a finding if a matrix of a quantized weight has only zero bytes, or only codes that stand for zero."""
    tensor = weight.data.tensor
    batch, rows, _ = weight.geometry
    size = tensor.nbytes // max(batch, 1)
    if size < FEW_CODES:
        return None
    for matrix in range(batch):
        byte = _only_byte(backend, store, tensor.name, matrix * size, size)
        if byte is None:
            continue
        first_rows = read_tile(backend, store, weight, Span(matrix, 0, min(rows, ROW_ALIGNMENT)))
        if byte == 0 or not numpy_decoding.decode(first_rows).any():
            problem = f"all the codes of its matrix {matrix} are zero" if batch > 1 else "all its codes are zero"
            return _dead_layer(weight.name, problem)
    return None


def _only_byte(backend: Backend, store: Store, name: str, offset: int, size: int) -> int | None:
    """Returns the byte that fills a range of a tensor, or None if it has several. A sound one shows that at once."""
    first_bytes = bytearray(FEW_CODES)
    store.read(name, offset, first_bytes)
    byte = first_bytes[0]
    if first_bytes.count(byte) < FEW_CODES:
        return None
    for start in range(0, size, backend.tile_values):
        data = backend.buffer("tile", min(size - start, backend.tile_values))
        store.read(name, offset + start, data)
        if (data != byte).any():
            return None
    return byte


def scan_companions(store: Store, weight: Weight) -> Companions:
    """Reads a quantized weight's small tensors: its constants, its shared scale, and its input and cache scales."""
    companions = Companions(list(wrong_constants(store, weight)))
    _scan_shared_scale(store, weight, companions)
    for tensor, kind, content in weight.extras:
        if content is not None or tensor.dtype not in FLOATS or not tensor.nbytes:
            continue
        numbers = read_numbers(store, tensor)
        if tensor.name.endswith(CACHE_SCALES) and numbers.min() <= 0:
            companions.findings.append(_bad_cache_scale(tensor.name, numbers.min()))
        elif not np.isfinite(numbers).all() or (kind in INPUT_SCALES and numbers[0] <= 0):
            problem = f"it is {numbers.min()}"
            effect = "The layer's inputs become NaN or zero"
            companions.findings.append(Finding(FindingCode.BAD_SCALE, tensor.name, problem, effect, _CALIBRATE_AGAIN))
        elif kind in INPUT_SCALES:
            companions.input_scale = float(numbers[0])
    return companions


def _scan_shared_scale(store: Store, weight: Weight, companions: Companions) -> None:
    """Notes the weight's global or per-tensor scale, and a finding if a global scale is not positive and finite."""
    assert weight.scheme
    part = weight.global_scale
    if part is None and weight.scheme.block == TENSOR:
        part = weight.scale
    if part is None or part.tensor.dtype not in BY_DTYPE or not part.tensor.nbytes:
        return
    numbers = read_numbers(store, part.tensor)
    if is_single(part) and weight.parameters and math.isfinite(numbers[0]):
        companions.shared_scale = float(numbers[0])
    if weight.global_scale and not ((numbers > 0) & np.isfinite(numbers)).all():
        problem = f"it is {numbers.min()}"
        effect = "The whole weight decodes wrongly"
        companions.findings.append(Finding(FindingCode.BAD_SCALE, part.tensor.name, problem, effect, AGAIN))
