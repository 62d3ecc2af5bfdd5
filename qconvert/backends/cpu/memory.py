"""Loads, stores and calls by address. An address is an integer, is not checked, and need not be aligned.

A function that is marked `@primitive` is called in a kernel without its first parameter, the builder.
"""

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from qconvert.backends.cpu.arguments import field_offsets, is_record
from qconvert.backends.cpu.lanes import (
    FLOAT_VECTOR,
    FLOATS,
    INT32,
    INT64,
    INTS,
    SHORTS,
    Builder,
    Value,
    constant_vector,
    inlined,
    int_vector,
    primitive,
)
from qconvert.backends.cpu.operands import LANES, VECTOR_BYTES
from qconvert.backends.cpu.simd import HAS_AVX512


def _load(builder: Builder, address: Value, value_type: Any) -> Value:
    pointer = builder.inttoptr(address, value_type.as_pointer())
    return builder.load(pointer, align=1, typ=value_type)


def _store(builder: Builder, address: Value, value: Value) -> None:
    pointer = builder.inttoptr(address, value.type.as_pointer())
    builder.store(value, pointer, align=1)


# Scalars.


@primitive(types.int64)
def int64_at(builder: Builder, address: Value) -> Value:
    return _load(builder, address, INT64)


@primitive(types.int32)
def int32_at(builder: Builder, address: Value) -> Value:
    return _load(builder, address, INT32)


@primitive(types.uint8)
def byte_at(builder: Builder, address: Value) -> Value:
    return _load(builder, address, ir.IntType(8))


@primitive(types.float64)
def float64_at(builder: Builder, address: Value) -> Value:
    return _load(builder, address, ir.DoubleType())


@primitive(types.float32)
def float32_at(builder: Builder, address: Value) -> Value:
    return _load(builder, address, ir.FloatType())


@primitive(types.none)
def store(builder: Builder, address: Value, value: Value) -> None:
    """Stores a scalar or a vector, in as many bytes as its type has."""
    _store(builder, address, value)


@inlined
def raise_word(address: int, value: int) -> None:
    """Stores the value, unless the 64-bit integer at the address is greater."""
    store(address, max(int64_at(address), value))


# Records.


@cache
def record_reader(record: Any) -> Any:
    """Returns a function for kernels, which loads a record of this class from an address. See `arguments.py`."""

    @primitive(_numba_type(record))
    def read(builder: Builder, address: Value) -> Value:
        return _load_record(builder, address, record)

    return read


def _numba_type(annotation: Any) -> Any:
    """Returns the type that a record, or one of its fields, has inside a kernel."""
    if is_record(annotation):
        field_types = [_numba_type(field) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(field_types, annotation)
    return types.float64 if annotation is float else types.int64


def _load_record(builder: Builder, address: Value, record: Any) -> Value:
    """Emits a load of every field. LLVM drops those that the kernel does not use."""
    fields = []
    for name, offset in field_offsets(record).items():
        annotation = record.__annotations__[name]
        field_address = builder.add(address, INT64(offset))
        if is_record(annotation):
            fields.append(_load_record(builder, field_address, annotation))
        else:
            fields.append(_load(builder, field_address, ir.DoubleType() if annotation is float else INT64))
    return cpu_target.target_context.make_tuple(builder, _numba_type(record), fields)


# Vectors.


@primitive(FLOATS)
def load_floats(builder: Builder, address: Value) -> Value:
    return _load(builder, address, FLOAT_VECTOR)


@primitive(INTS)
def load_ints(builder: Builder, address: Value) -> Value:
    return _load(builder, address, int_vector(32))


@primitive(SHORTS)
def load_shorts(builder: Builder, address: Value) -> Value:
    return _load(builder, address, int_vector(16))


@primitive(SHORTS)
def load_bytes(builder: Builder, address: Value) -> Value:
    """Loads sixteen unsigned bytes, each into a 16-bit lane."""
    return builder.zext(_load(builder, address, int_vector(8)), int_vector(16))


@primitive(INTS)
def load_nibbles(builder: Builder, address: Value) -> Value:
    """Loads sixteen nibbles, each into a lane's low four bits. The bits above those hold later nibbles."""
    two_words = _load(builder, address, int_vector(32, 2))
    word_of_lane = constant_vector(lane // 8 for lane in range(LANES))
    shift_of_lane = constant_vector(lane % 8 * 4 for lane in range(LANES))
    return builder.lshr(builder.shuffle_vector(two_words, two_words, word_of_lane), shift_of_lane)


@primitive(types.none)
def store_shorts(builder: Builder, address: Value, x: Value) -> None:
    """Stores the low 16 bits of each lane."""
    _store(builder, address, builder.trunc(x, int_vector(16)))


@primitive(types.none)
def store_bytes(builder: Builder, address: Value, x: Value) -> None:
    """Stores the low 8 bits of each lane."""
    _store(builder, address, builder.trunc(x, int_vector(8)))


@primitive(types.none)
def store_nibbles(builder: Builder, address: Value, x: Value) -> None:
    """Stores the low 4 bits of each lane, two to a byte, with the even lane's low."""
    nibbles = builder.and_(x, constant_vector([0xF] * LANES))
    pairs = builder.bitcast(builder.trunc(nibbles, int_vector(8)), int_vector(16, 8))
    # A pair is 0x0H0L, so shifting it by four bits puts H beside L in the low byte.
    joined = builder.or_(pairs, builder.lshr(pairs, constant_vector([4] * 8, 16)))
    _store(builder, address, builder.trunc(joined, int_vector(8, 8)))


@primitive(types.none)
def transpose(builder: Builder, address: Value) -> None:
    """Transposes, in place, the matrix of sixteen FP32 vectors that lie end to end."""
    if HAS_AVX512:
        _transpose_whole(builder, address)
    else:
        _transpose_by_quarters(builder, address)


def _transpose_by_quarters(builder: Builder, address: Value) -> None:
    """Transposes each 8 × 8 quarter, and exchanges the two off the diagonal. A quarter fits in AVX2's registers."""
    side = LANES // 2
    for corners in ([(0, 0)], [(side, side)], [(0, side), (side, 0)]):
        quarters = [_transposed_quarter(builder, address, top, left) for top, left in corners]
        for (top, left), rows in zip(corners, quarters, strict=True):
            for number, row in enumerate(rows):
                _store(builder, _value_address(builder, address, left + number, top), row)


def _transposed_quarter(builder: Builder, address: Value, top: int, left: int) -> list[Value]:
    """Returns the eight columns of a quarter. Only the loads cross the halves of a register, which is slow on x86."""
    four_floats = ir.VectorType(ir.FloatType(), 4)

    def shuffled(first: Value, second: Value, lanes: tuple[int, ...]) -> Value:
        return builder.shuffle_vector(first, second, constant_vector(lanes))

    columns = []
    for column in (left, left + 4):
        rows = []
        for row in range(top, top + 4):
            low = _load(builder, _value_address(builder, address, row, column), four_floats)
            high = _load(builder, _value_address(builder, address, row + 4, column), four_floats)
            rows.append(shuffled(low, high, tuple(range(8))))
        for pairs in ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)):
            upper = shuffled(rows[0], rows[1], pairs)
            lower = shuffled(rows[2], rows[3], pairs)
            columns.append(shuffled(upper, lower, (0, 1, 8, 9, 4, 5, 12, 13)))
            columns.append(shuffled(upper, lower, (2, 3, 10, 11, 6, 7, 14, 15)))
    return columns


def _value_address(builder: Builder, matrix: Value, row: int, column: int) -> Value:
    return builder.add(matrix, INT64(VECTOR_BYTES * row + 4 * column))


def _transpose_whole(builder: Builder, address: Value) -> None:
    """Transposes all sixteen vectors at once, by four perfect shuffles."""
    half = LANES // 2
    row_addresses = [builder.add(address, INT64(VECTOR_BYTES * row)) for row in range(LANES)]
    rows = [_load(builder, row_address, FLOAT_VECTOR) for row_address in row_addresses]
    for _ in range(4):
        shuffled = []
        for upper, lower in zip(rows[:half], rows[half:], strict=True):
            shuffled.append(builder.shuffle_vector(upper, lower, _interleaving(first_lane=0)))
            shuffled.append(builder.shuffle_vector(upper, lower, _interleaving(first_lane=half)))
        rows = shuffled
    for row_address, row in zip(row_addresses, rows, strict=True):
        _store(builder, row_address, row)


def _interleaving(first_lane: int) -> Value:
    """Returns the shuffle mask that takes lanes from two vectors in turn, starting at `first_lane` in both."""
    return constant_vector(first_lane + lane // 2 + lane % 2 * LANES for lane in range(LANES))


# The stack, and calls.


@primitive(types.none)
def align_stack(builder: Builder) -> None:
    """Aligns the kernel's stack frame. Otherwise spilled registers straddle cache lines, and even pages.

    One aligned slot aligns the whole frame, and the empty assembly that uses the slot keeps LLVM from dropping it.
    """
    slot = cgutils.alloca_once(builder, FLOAT_VECTOR)
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)


@primitive(types.none)
def call_kernel(builder: Builder, kernel: Value, arguments: Value, tally: Value) -> None:
    """Calls the kernel whose machine code is at the address `kernel`."""
    kernel_type = ir.FunctionType(ir.VoidType(), [INT64, INT64])
    builder.call(builder.inttoptr(kernel, ir.PointerType(kernel_type)), [arguments, tally])
