"""Reading and writing rows of a packed matrix."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.finding_codes import FindingCode
from qconvert.io.header import DTYPE_BITS
from qconvert.io.store import Store
from qconvert.weights.packing import PLAIN, Packing, Part

Bytes = NDArray[np.uint8]
# Writes start on multiples of this many rows, which holds whole words of any field width and whole swizzle tiles.
ROW_ALIGNMENT = 128


class Matrix(NamedTuple):
    """A part's content as tiles hold it: fields of up to 8 bits take a byte each, unless `nibbles` pairs them."""

    part: Part
    batch: int
    rows: int
    columns: int
    bits: int
    nibbles: bool = False

    @property
    def row_bytes(self) -> int:
        return (self.columns + 1) // 2 if self.nibbles else self.columns * max(self.bits // 8, 1)

    @property
    def alignment(self) -> int:
        packing = self.part.packing
        return ROW_ALIGNMENT if packing.across or packing.swizzled else 1


def read_rows(cpu: CpuBackend, store: Store, matrix: Matrix, index: int, start: int, stop: int, out: Bytes) -> Bytes:
    """Rows of the batch's matrix number `index`, as bytes. `out` is flat, and just large enough."""
    packing, result = matrix.part.packing, out.reshape(stop - start, matrix.row_bytes)
    if is_direct(matrix):
        store.read(matrix.part.tensor.name, (index * matrix.rows + start) * matrix.row_bytes, out)
        return cpu.flip_signs(result, result) if packing.signed else result
    first, last = start - start % matrix.alignment, min(stop + -stop % matrix.alignment, matrix.rows)
    window = _window(matrix, index, first, last)
    raw = np.empty((window.lines, window.length), np.uint8)
    for offset, run in window.runs(raw):
        store.read(matrix.part.tensor.name, offset, run)
    if packing.swizzled:
        raw = raw.reshape(-1, window.length // 4, 32, 4, 4).transpose(0, 3, 2, 1, 4).reshape(-1, window.length)
    elif packing.transposed != packing.across:
        raw = _transpose(raw, _item_bytes(matrix))
    if matrix.bits > 8 or (matrix.nibbles and packing in (PLAIN, Packing(transposed=True))):
        fields = raw
    elif packing.across:
        fields = _pair(_unpack(raw, matrix).T[:, : matrix.columns], matrix)
    else:
        fields = _pair(_unpack(raw, matrix)[:, : matrix.columns], matrix)
    result[...] = fields[start - first : stop - first, : matrix.row_bytes]
    return result


def write_rows(cpu: CpuBackend, store: Store, matrix: Matrix, index: int, start: int, data: Bytes) -> None:
    """The inverse of `read_rows`. Spare rows are not written: a new file holds zeros there."""
    packing, name = matrix.part.packing, matrix.part.tensor.name
    if is_direct(matrix):
        data = cpu.flip_signs(data, cpu.buffer("flipped", data.size)) if packing.signed else data
        store.write(name, (index * matrix.rows + start) * matrix.row_bytes, data.reshape(-1))
        return
    window = _window(matrix, index, start, start + len(data))
    if matrix.bits <= 8:
        fields = _split(data)[:, : matrix.columns] if matrix.nibbles else data
        data = _pack(fields.T if packing.across else fields, matrix)
    turned, item = packing.transposed != packing.across, _item_bytes(matrix)
    raw = np.zeros((window.length // item, window.lines * item) if turned else (window.lines, window.length), np.uint8)
    data = data[:, : raw.shape[1]]
    raw[: len(data), : data.shape[1]] = data
    if packing.swizzled:
        raw = raw.reshape(-1, 4, 32, window.length // 4, 4).transpose(0, 3, 2, 1, 4).reshape(-1, window.length)
    elif turned:
        raw = _transpose(raw, item)
    for offset, run in window.runs(raw):
        store.write(name, offset, run)


class _Window(NamedTuple):
    """Equal runs of bytes, evenly spaced in a tensor."""

    offset: int
    lines: int
    length: int
    stride: int

    def runs(self, raw: Bytes) -> list[tuple[int, Bytes]]:
        if self.length == self.stride:
            return [(self.offset, raw.reshape(-1))]
        return [(self.offset + line * self.stride, raw[line]) for line in range(self.lines)]


def _window(matrix: Matrix, index: int, start: int, stop: int) -> _Window:
    tensor, packing = matrix.part.tensor, matrix.part.packing
    size, item = tensor.nbytes // matrix.batch, _item_bytes(matrix)
    if packing.swizzled:
        stride = tensor.shape[1] if packing.padded else matrix.columns + -matrix.columns % 4
        return _Window(index * size + start * stride, stop + -stop % 128 - start, stride, stride)
    count = tensor.shape[0] if packing.padded else matrix.rows
    if packing.across:
        start, stop, count = (-(-row * matrix.bits // (8 * item)) for row in (start, stop, count))
    if packing.transposed:
        return _Window(index * size + start * item, size // (count * item), (stop - start) * item, count * item)
    return _Window(index * size + start * (size // count), stop - start, size // count, size // count)


def is_direct(matrix: Matrix) -> bool:
    """Whether the stored bytes are the tile's, but for sign bits. Then only kernels touch them."""
    p = matrix.part.packing
    return (
        not (p.transposed or p.across or p.order or p.offset or p.spread or p.swizzled)
        and (matrix.bits >= 8 or (matrix.nibbles and not p.signed))
        and matrix.part.tensor.nbytes == matrix.batch * matrix.rows * matrix.row_bytes
    )


def _item_bytes(matrix: Matrix) -> int:
    return max(DTYPE_BITS[matrix.part.tensor.dtype] // 8, 1)


def _transpose(raw: Bytes, item: int) -> Bytes:
    items: NDArray[Any] = np.ascontiguousarray(raw).view(f"u{item}")
    turned = np.empty(items.shape[::-1], items.dtype)
    for start in range(0, len(items), 64):  # in bands, whose cache lines are each used whole
        turned[:, start : start + 64] = items[start : start + 64].T
    return turned.view(np.uint8)


def _split(pairs: Bytes) -> Bytes:
    wide = pairs.astype(np.uint16, order="C")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def _join(fields: Bytes) -> Bytes:
    wide = _padded(fields, 2).view(np.uint16)
    return (wide | wide >> 4).astype(np.uint8)


def _pair(fields: Bytes, matrix: Matrix) -> Bytes:
    return _join(fields) if matrix.nibbles else fields


def _padded(fields: Bytes, multiple: int) -> Bytes:
    spare = -fields.shape[1] % multiple
    return np.ascontiguousarray(np.pad(fields, ((0, 0), (0, spare))) if spare else fields)


def _bias(matrix: Matrix) -> int:
    return matrix.part.packing.offset + (1 << (matrix.bits - 1) if matrix.part.packing.signed else 0)


def _unpack(raw: Bytes, matrix: Matrix) -> Bytes:
    """Each line's bytes to its fields, one a byte."""
    packing, bits = matrix.part.packing, matrix.bits
    if bits == 8:
        fields = raw
    elif packing.spread:
        fields = raw
        if raw.size and (raw + np.uint8(_bias(matrix))).max() >> bits:
            problem = f"it holds values that do not fit the {bits} bits that its config gives them"
            effect, mend = "The weight is decoded wrongly", "Correct the config, or convert the model again"
            raise BrokenCheckpointError(
                Finding(FindingCode.MISFIT_PART, matrix.part.tensor.name, problem, effect, mend)
            )
    elif bits == 4:
        fields = _split(raw)
    else:
        fields = _spread(raw, bits, packing.whole_fields)
    if packing.order:
        fields = fields.reshape(len(raw), -1, len(packing.order))[..., packing.order].reshape(len(raw), -1)
    return (fields + np.uint8(_bias(matrix))) & np.uint8((1 << bits) - 1) if _bias(matrix) else fields


def _pack(fields: Bytes, matrix: Matrix) -> Bytes:
    packing, bits = matrix.part.packing, matrix.bits
    if _bias(matrix):
        fields = fields - np.uint8(_bias(matrix))
    if bits == 8 or packing.spread:
        return fields if not packing.order else _reorder(fields, packing.order)
    fields = fields & np.uint8((1 << bits) - 1)
    if packing.order:
        fields = _reorder(fields, packing.order)
    if bits == 4:
        return _join(fields)
    return _gather(fields, bits, packing.whole_fields)


def _spread(raw: Bytes, bits: int, whole_fields: bool) -> Bytes:
    """Eight fields fill `bits` bytes exactly, so each such run is widened to one word and shifted apart."""
    size, count = (4, 32 // bits) if whole_fields else (bits, 8)
    runs = _padded(raw, size).reshape(len(raw), -1, size)
    words = np.zeros((*runs.shape[:2], 8), np.uint8)
    words[..., :size] = runs
    fields = np.empty((*runs.shape[:2], count), np.uint8)
    for place in range(count):
        fields[..., place] = words.view(np.uint64)[..., 0] >> np.uint64(place * bits)
    return fields.reshape(len(raw), -1) & np.uint8((1 << bits) - 1)


def _gather(fields: Bytes, bits: int, whole_fields: bool) -> Bytes:
    size, count = (4, 32 // bits) if whole_fields else (bits, 8)
    runs = _padded(fields, count).reshape(len(fields), -1, count)
    words = np.zeros((*runs.shape[:2], 1), np.uint64)
    for place in range(count):
        words[..., 0] |= runs[..., place].astype(np.uint64) << np.uint64(place * bits)
    return words.view(np.uint8)[..., :size].reshape(len(fields), -1)


def _reorder(fields: Bytes, order: tuple[int, ...]) -> Bytes:
    runs = _padded(fields, len(order)).reshape(len(fields), -1, len(order))
    return runs[..., np.argsort(order)].reshape(len(fields), -1)
