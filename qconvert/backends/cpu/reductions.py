"""Running sums, counts and maxima of vectors, and their reduction to one number.

A function that is marked `@primitive` is called in a kernel without its first parameter, the builder.
"""

from typing import Any

from llvmlite import ir
from numba import types

from qconvert.backends.cpu import simd
from qconvert.backends.cpu.lanes import (
    FLOAT_VECTOR,
    INT32,
    Builder,
    Emitter,
    Lanes,
    Value,
    call_intrinsic,
    constant_vector,
    int_vector,
    primitive,
)
from qconvert.backends.cpu.operands import LANES

# Without AVX-512's 32 registers, running results have half as many lanes. Whole ones would leave none to work in.
RUNNING_LANES = LANES if simd.HAS_AVX512 else LANES // 2
SUMS = Lanes(types.float32, RUNNING_LANES)
# Counting is one instruction: a masked addition of floats in AVX-512, and elsewhere taking away a comparison's −1.
COUNTS = Lanes(types.float32 if simd.HAS_AVX512 else types.int32, RUNNING_LANES)
MAXIMA = Lanes(types.int32, RUNNING_LANES)  # the bit patterns of FP32 magnitudes
WIDE_SUMS = Lanes(types.int64, LANES // 2)

_WIDE_VECTOR = int_vector(64, LANES // 2)


def _pieces(builder: Builder, x: Value) -> list[Value]:
    """Cuts a vector into pieces that are as long as a running result."""
    pieces = []
    for first in range(0, LANES, RUNNING_LANES):
        lanes = constant_vector(range(first, first + RUNNING_LANES))
        pieces.append(builder.shuffle_vector(x, x, lanes))
    return pieces


def _scalar_type(lanes: Lanes) -> Any:
    return lanes.scalar


# Sums and counts.


@primitive(SUMS)
def zero_sums(builder: Builder) -> Value:
    return ir.Constant(ir.VectorType(ir.FloatType(), RUNNING_LANES), None)


@primitive(SUMS)
def add_products(builder: Builder, sums: Value, x: Value, y: Value) -> Value:
    """Adds x × y, rounded once or twice as the processor prefers. So it is for statistics, and never for bytes."""
    for x_piece, y_piece in zip(_pieces(builder, x), _pieces(builder, y), strict=True):
        sums = call_intrinsic(builder, f"llvm.fmuladd.v{RUNNING_LANES}f32", sums.type, x_piece, y_piece, sums)
    return sums


@primitive(COUNTS)
def zero_counts(builder: Builder) -> Value:
    return ir.Constant(ir.VectorType(ir.FloatType() if simd.HAS_AVX512 else INT32, RUNNING_LANES), None)


def _count(builder: Builder, counts: Value, test: Emitter, x: Value, y: Value) -> Value:
    """Adds 1 for each lane in which `test(x, y)` holds. Each piece is tested by itself, or LLVM packs the mask."""
    for x_piece, y_piece in zip(_pieces(builder, x), _pieces(builder, y), strict=True):
        holds = test(x_piece, y_piece)
        if simd.HAS_AVX512:
            ones = ir.Constant(counts.type, [1.0] * RUNNING_LANES)
            counts = builder.select(holds, builder.fadd(counts, ones), counts)
        else:
            counts = builder.sub(counts, builder.sext(holds, counts.type))
    return counts


@primitive(COUNTS)
def count_greater(builder: Builder, counts: Value, x: Value, y: Value) -> Value:
    """Adds 1 for each lane in which x is greater than y."""

    def is_greater(x_piece: Value, y_piece: Value) -> Value:
        return builder.fcmp_ordered(">", x_piece, y_piece)

    return _count(builder, counts, is_greater, x, y)


@primitive(COUNTS)
def count_zeroed(builder: Builder, counts: Value, before: Value, after: Value) -> Value:
    """Adds 1 for each lane that was not zero before, and is zero after."""

    def became_zero(before_piece: Value, after_piece: Value) -> Value:
        zero = ir.Constant(before_piece.type, None)
        was_nonzero = builder.fcmp_unordered("!=", before_piece, zero)
        is_zero = builder.fcmp_ordered("==", after_piece, zero)
        return builder.and_(was_nonzero, is_zero)

    return _count(builder, counts, became_zero, before, after)


@primitive(_scalar_type)
def total(builder: Builder, sums: Value) -> Value:
    """Adds the lanes of running sums or counts together, in pairs, in an order that is fixed."""
    add = builder.add if sums.type.element == INT32 else builder.fadd
    distance = RUNNING_LANES // 2
    while distance:
        partners = constant_vector(lane ^ distance for lane in range(RUNNING_LANES))
        sums = add(sums, builder.shuffle_vector(sums, sums, partners))
        distance //= 2
    return builder.extract_element(sums, INT32(0))


# Maxima, as integers.


@primitive(MAXIMA)
def zero_maxima(builder: Builder) -> Value:
    return constant_vector([0] * RUNNING_LANES)


@primitive(MAXIMA)
def raise_to(builder: Builder, maxima: Value, x: Value) -> Value:
    """Raises running maxima to the integers x."""
    for piece in _pieces(builder, x):
        maxima = call_intrinsic(builder, f"llvm.smax.v{RUNNING_LANES}i32", maxima.type, maxima, piece)
    return maxima


@primitive(MAXIMA)
def raise_to_magnitude(builder: Builder, maxima: Value, x: Value) -> Value:
    """Raises running maxima to the magnitudes of the floats x. A NaN may be lost."""
    if simd.HAS_AVX512:
        as_floats = builder.bitcast(maxima, FLOAT_VECTOR)
        raised = simd.emit_range(builder, as_floats, x, simd.GREATER_MAGNITUDE_WITHOUT_SIGN)
        return builder.bitcast(raised, maxima.type)
    return raise_to(builder, maxima, simd.emit_magnitude_bits(builder, x))


@primitive(_scalar_type)
def greatest(builder: Builder, x: Value) -> Value:
    """Returns the greatest lane of any vector of signed integers."""
    name = f"llvm.vector.reduce.smax.v{x.type.count}{x.type.element}"
    return call_intrinsic(builder, name, x.type.element, x)


# Sums modulo 2^64.


@primitive(WIDE_SUMS)
def zero_wide_sums(builder: Builder) -> Value:
    return ir.Constant(_WIDE_VECTOR, None)


@primitive(WIDE_SUMS)
def add_wide_products(builder: Builder, sums: Value, x: Value, y: Value) -> Value:
    """Adds the 64-bit products of unsigned 32-bit lanes: first the even lanes', and then the odd lanes'."""
    x_pairs = builder.bitcast(x, _WIDE_VECTOR)
    y_pairs = builder.bitcast(y, _WIDE_VECTOR)
    low_half = constant_vector([0xFFFFFFFF] * _WIDE_VECTOR.count, 64)
    even_products = builder.mul(builder.and_(x_pairs, low_half), builder.and_(y_pairs, low_half))
    sums = builder.add(sums, even_products)
    half_width = constant_vector([32] * _WIDE_VECTOR.count, 64)
    odd_products = builder.mul(builder.lshr(x_pairs, half_width), builder.lshr(y_pairs, half_width))
    return builder.add(sums, odd_products)


@primitive(types.int64)
def wide_total(builder: Builder, sums: Value) -> Value:
    return call_intrinsic(builder, "llvm.vector.reduce.add.v8i64", _WIDE_VECTOR.element, sums)
