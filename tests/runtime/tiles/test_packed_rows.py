"""Rows read and written through every packing, against an encoder that places one bit at a time."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from qconvert.backends.cpu.backend import CpuBackend
from qconvert.errors import BrokenCheckpointError
from qconvert.io.header import DTYPE_BITS, Tensor
from qconvert.runtime.tiles.packed_rows import ROW_ALIGNMENT, Matrix, read_rows, write_rows
from qconvert.weights.packing import AWQ_ORDER, HIGH_FIRST, PLAIN, SIGNED, SWIZZLED, TRANSPOSED, Packing, Part

CPU = CpuBackend()
TURNED_ACROSS = Packing(transposed=True, across=True)
CASES = [
    *((PLAIN, bits, "I32") for bits in range(2, 9)),
    *((Packing(whole_fields=True), bits, "I32") for bits in (3, 5, 6, 7)),
    *((Packing(across=True), bits, "I32") for bits in range(2, 9)),
    *((TRANSPOSED, bits, "I32") for bits in (2, 3, 4, 8)),
    *((replace(TURNED_ACROSS, offset=offset), bits, "I32") for bits in (2, 3, 4, 8) for offset in (0, 1)),
    *((replace(TURNED_ACROSS, order=AWQ_ORDER, signed=signed), 4, "I32") for signed in (False, True)),
    *((Packing(signed=True, spread=True), bits, "I8") for bits in (2, 4, 7)),
    *((packing, bits, "U8") for packing in (PLAIN, TRANSPOSED, SIGNED, TURNED_ACROSS) for bits in (4, 8)),
    *((packing, DTYPE_BITS[dtype], dtype) for packing in (PLAIN, TRANSPOSED) for dtype in ("BF16", "F32")),
    (Packing(signed=True, transposed=True), 8, "I8"),
    (PLAIN, 6, "U8"),
    (Packing(spread=True), 6, "U8"),
    (Packing(order=HIGH_FIRST), 4, "U8"),
    (Packing(order=HIGH_FIRST, padded=True), 4, "U8"),
    (Packing(padded=True), 8, "U8"),
    (SWIZZLED, 8, "U8"),
]


class Memory:
    """A store that holds one tensor."""

    def __init__(self, content):
        self.content = bytearray(content)

    def read(self, name, offset, into):
        memoryview(into)[:] = self.content[offset : offset + into.nbytes]

    def write(self, name, offset, data):
        assert offset + data.nbytes <= len(self.content)
        self.content[offset : offset + data.nbytes] = memoryview(data).tobytes()


def pack_line(values, packing, bits, item_bits):
    number, end = 0, 0
    for index, value in enumerate(values):
        value -= packing.offset + (1 << (bits - 1) if packing.signed else 0)
        width, run = 8 if packing.spread else bits, len(packing.order)
        place = index - index % run + packing.order[index % run] if run else index
        start = place * width
        if packing.whole_fields:
            start = place // (32 // bits) * 32 + place % (32 // bits) * bits
        number, end = number | value % (1 << width) << start, max(end, start + width)
    return [number >> start & ((1 << item_bits) - 1) for start in range(0, end, item_bits)]


def store_matrix(values, packing, bits, dtype):
    item_bits = DTYPE_BITS[dtype]
    if packing.swizzled:
        rows, columns = values.shape
        stored = np.zeros((-(-rows // 128) * 128, -(-columns // 4) * 4), np.uint8)
        for r, c in itertools.product(range(rows), range(columns)):
            tile = r // 128 * (stored.shape[1] // 4) + c // 4
            stored.flat[tile * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = values[r, c]
        return stored
    lines = (values.T if packing.across else values).tolist()
    stored = np.array([pack_line(line, packing, bits, item_bits) for line in lines], f"u{item_bits // 8}")
    stored = stored.T if packing.across != packing.transposed else stored
    return np.pad(stored, ((0, 5), (0, 3))) if packing.padded else stored


def as_tile(values, matrix):
    if matrix.nibbles:
        even = np.pad(values, ((0, 0), (0, matrix.columns % 2)))
        return (even[:, ::2] | even[:, 1::2] << 4).astype(np.uint8)
    return values.astype(f"u{max(matrix.bits // 8, 1)}").view(np.uint8)


def case_name(case):
    flags = [key for key, value in vars(case[0]).items() if value]
    return "-".join([*flags, str(case[1]), case[2]])


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_any_rows_read_and_all_rows_write_as_the_packing_says(case):
    (packing, bits, dtype), random = case, np.random.default_rng(CASES.index(case))
    shapes = [(1, 1), (8, 32), (257, 6), *random.integers(1, (300, 24), (3, 2)).tolist()]
    for (rows, columns), nibbles in itertools.product(shapes, {False, bits == 4}):
        batch = 1 if packing.padded else int(random.integers(1, 3))
        values = random.integers(0, 1 << bits, (batch, rows, columns))
        stored = np.stack([store_matrix(matrix, packing, bits, dtype) for matrix in values])
        part = Part(Tensor("t", dtype, stored.shape[batch == 1 :]), packing)
        matrix, source, target = (
            Matrix(part, batch, rows, columns, bits, nibbles),
            Memory(stored.tobytes()),
            Memory(stored.nbytes),
        )
        for index in range(batch):
            tile = as_tile(values[index], matrix)
            for start, stop in [(0, rows), *(sorted(random.choice(rows + 1, 2, replace=False)) for _ in range(3))]:
                out = np.empty((stop - start) * matrix.row_bytes, np.uint8)
                got = read_rows(CPU, source, matrix, index, int(start), int(stop), out)
                if nibbles and columns % 2:  # the spare half of the last byte means nothing
                    got[:, -1] &= 15
                np.testing.assert_array_equal(got, tile[start:stop])
            step = ROW_ALIGNMENT if matrix.alignment > 1 else int(random.integers(1, rows + 1))
            for start in reversed(range(0, rows, step)):
                write_rows(CPU, target, matrix, index, start, tile[start : start + step])
        assert target.content == source.content


def test_bytes_too_wide_for_their_declared_bits_are_refused():
    matrix = Matrix(Part(Tensor("w", "I8", (1, 2)), Packing(signed=True, spread=True)), 1, 1, 2, 4)
    with pytest.raises(BrokenCheckpointError, match=r"w: .*4 bits"):
        read_rows(CPU, Memory([7, 8]), matrix, 0, 0, 1, np.empty(2, np.uint8))
