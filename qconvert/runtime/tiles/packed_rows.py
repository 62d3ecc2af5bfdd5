"""Reading and writing rows of a matrix that may be stored packed, transposed, padded or swizzled."""

from typing import NamedTuple

import numpy as np

from qconvert.backends.base import Array, Bytes
from qconvert.backends.cpu.backend import CpuBackend
from qconvert.io.header import DTYPE_BITS
from qconvert.io.store import Store
from qconvert.runtime.tiles.bit_fields import join_nibbles, pack_fields, split_nibbles, unpack_fields
from qconvert.weights.packing import PLAIN, TRANSPOSED, Part

# Writes start on multiples of this many rows, which holds whole words of any field width and whole swizzle tiles.
ROW_ALIGNMENT = 128
# Blackwell's scale layout has tiles of 128 × 4. Each stores its rows in the order 0, 32, 64, 96, 1, 33 and so on.
SWIZZLE_ROWS = 128
SWIZZLE_COLUMNS = 4
SWIZZLE_BANDS = 4
SWIZZLE_BAND_ROWS = SWIZZLE_ROWS // SWIZZLE_BANDS
TRANSPOSE_BAND_ROWS = 64  # transposed at a time, so that each cache line is used whole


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
        """The size of one row in a tile."""
        if self.nibbles:
            return (self.columns + 1) // 2
        return self.columns * max(self.bits // 8, 1)

    @property
    def alignment(self) -> int:
        """The number of rows on whose multiples a read or a write of the stored tensor starts."""
        packing = self.part.packing
        return ROW_ALIGNMENT if packing.across or packing.swizzled else 1

    @property
    def item_bytes(self) -> int:
        """The size of one item of the stored tensor, such as 4 for codes that are packed into I32."""
        return max(DTYPE_BITS[self.part.tensor.dtype] // 8, 1)

    @property
    def needs_transpose(self) -> bool:
        """Whether stored items must be transposed, for the fields that share an item to run along a line."""
        packing = self.part.packing
        return packing.transposed != packing.across


class _Window(NamedTuple):
    """The bytes of a stored tensor that hold some rows: `lines` runs of `length` bytes, which start `stride` apart."""

    offset: int
    lines: int
    length: int
    stride: int

    def runs(self, raw: Bytes) -> list[tuple[int, Bytes]]:
        """Pairs each contiguous run's offset in the tensor with its part of `raw`, which has a row for each line."""
        if self.length == self.stride:
            return [(self.offset, raw.reshape(-1))]
        return [(self.offset + line * self.stride, raw[line]) for line in range(self.lines)]


def is_direct(matrix: Matrix) -> bool:
    """Whether the stored bytes are the tile's, but for sign bits. Then only kernels touch them."""
    packing = matrix.part.packing
    if packing.transposed or packing.across or packing.order or packing.offset or packing.spread or packing.swizzled:
        return False
    fills_bytes = matrix.bits >= 8 or (matrix.nibbles and not packing.signed)
    return fills_bytes and matrix.part.tensor.nbytes == matrix.batch * matrix.rows * matrix.row_bytes


def read_rows(cpu: CpuBackend, store: Store, matrix: Matrix, index: int, start: int, stop: int, out: Bytes) -> Bytes:
    """Reads rows of the batch's matrix number `index` into `out`, which is flat and just large enough.

    Returns `out`, with one row of bytes for each row that was read.
    """
    result = out.reshape(stop - start, matrix.row_bytes)
    if is_direct(matrix):
        store.read(matrix.part.tensor.name, (index * matrix.rows + start) * matrix.row_bytes, out)
        return cpu.flip_signs(result, result) if matrix.part.packing.signed else result
    aligned_start = start - start % matrix.alignment
    aligned_stop = min(_round_up(stop, matrix.alignment), matrix.rows)
    window = _window(matrix, index, aligned_start, aligned_stop)
    raw = np.empty((window.lines, window.length), np.uint8)
    for offset, run in window.runs(raw):
        store.read(matrix.part.tensor.name, offset, run)
    rows = _to_tile_rows(raw, matrix)
    result[...] = rows[start - aligned_start : stop - aligned_start, : matrix.row_bytes]
    return result


def write_rows(cpu: CpuBackend, store: Store, matrix: Matrix, index: int, start: int, data: Bytes) -> None:
    """Writes rows as `read_rows` gives them. Spare rows are not written, since a new file holds zeros there."""
    name = matrix.part.tensor.name
    if is_direct(matrix):
        if matrix.part.packing.signed:
            data = cpu.flip_signs(data, cpu.buffer("flipped", data.size))
        store.write(name, (index * matrix.rows + start) * matrix.row_bytes, data.reshape(-1))
        return
    window = _window(matrix, index, start, start + len(data))
    for offset, run in window.runs(_to_stored_lines(data, matrix, window)):
        store.write(name, offset, run)


def _to_tile_rows(raw: Bytes, matrix: Matrix) -> Bytes:
    """Rearranges and unpacks a window's bytes into rows as a tile holds them. There may be rows and bytes to spare."""
    packing = matrix.part.packing
    if packing.swizzled:
        raw = _unswizzle(raw)
    elif matrix.needs_transpose:
        raw = _transpose(raw, matrix.item_bytes)
    if matrix.bits > 8 or (matrix.nibbles and packing in (PLAIN, TRANSPOSED)):
        return raw
    fields = unpack_fields(raw, matrix.part, matrix.bits)
    if packing.across:
        fields = fields.T
    fields = fields[:, : matrix.columns]
    return join_nibbles(fields) if matrix.nibbles else fields


def _to_stored_lines(data: Bytes, matrix: Matrix, window: _Window) -> Bytes:
    """Packs, pads and rearranges a tile's rows into the bytes of their window."""
    packing = matrix.part.packing
    if matrix.bits <= 8:
        fields = split_nibbles(data)[:, : matrix.columns] if matrix.nibbles else data
        if packing.across:
            fields = fields.T
        data = pack_fields(fields, packing, matrix.bits)
    if matrix.needs_transpose:
        raw = np.zeros((window.length // matrix.item_bytes, window.lines * matrix.item_bytes), np.uint8)
    else:
        raw = np.zeros((window.lines, window.length), np.uint8)
    data = data[:, : raw.shape[1]]
    raw[: len(data), : data.shape[1]] = data
    if packing.swizzled:
        return _swizzle(raw)
    if matrix.needs_transpose:
        return _transpose(raw, matrix.item_bytes)
    return raw


def _window(matrix: Matrix, index: int, start: int, stop: int) -> _Window:
    """Finds the stored bytes that hold the rows from `start` up to `stop` of the batch's matrix number `index`."""
    tensor, packing = matrix.part
    matrix_bytes = tensor.nbytes // matrix.batch
    matrix_offset = index * matrix_bytes
    if packing.swizzled:
        stride = tensor.shape[1] if packing.padded else _round_up(matrix.columns, SWIZZLE_COLUMNS)
        lines = _round_up(stop, SWIZZLE_ROWS) - start
        return _Window(matrix_offset + start * stride, lines, length=stride, stride=stride)
    height = tensor.shape[0] if packing.padded else matrix.rows
    if packing.across:  # several rows share each stored item, so count items instead of rows
        start = _items_for_rows(matrix, start)
        stop = _items_for_rows(matrix, stop)
        height = _items_for_rows(matrix, height)
    if packing.transposed:
        stride = height * matrix.item_bytes
        length = (stop - start) * matrix.item_bytes
        return _Window(matrix_offset + start * matrix.item_bytes, matrix_bytes // stride, length, stride)
    stride = matrix_bytes // height
    return _Window(matrix_offset + start * stride, stop - start, length=stride, stride=stride)


def _items_for_rows(matrix: Matrix, rows: int) -> int:
    """Returns how many stored items one column of so many rows takes, where successive rows share an item."""
    return -(-rows * matrix.bits // (8 * matrix.item_bytes))


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def _swizzle(rows: Bytes) -> Bytes:
    width = rows.shape[1]
    tiles = rows.reshape(-1, SWIZZLE_BANDS, SWIZZLE_BAND_ROWS, width // SWIZZLE_COLUMNS, SWIZZLE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1, width)


def _unswizzle(raw: Bytes) -> Bytes:
    width = raw.shape[1]
    tiles = raw.reshape(-1, width // SWIZZLE_COLUMNS, SWIZZLE_BAND_ROWS, SWIZZLE_BANDS, SWIZZLE_COLUMNS)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(-1, width)


def _transpose(raw: Bytes, item_bytes: int) -> Bytes:
    """Transposes a matrix whose items take `item_bytes` bytes each."""
    items: Array = np.ascontiguousarray(raw).view(f"u{item_bytes}")
    transposed = np.empty(items.shape[::-1], items.dtype)
    for start in range(0, len(items), TRANSPOSE_BAND_ROWS):
        stop = start + TRANSPOSE_BAND_ROWS
        transposed[:, start:stop] = items[start:stop].T
    return transposed.view(np.uint8)
