"""Operations on sixteen-lane vectors, lane by lane.

Operators work on vectors, a scalar operand stands for all lanes, and a comparison gives −1 or 0 in each lane.
A function that is marked `@primitive` is called in a kernel without its first parameter, the builder.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from qconvert.backends.cpu.lanes import (
    DOUBLES,
    FLOAT_VECTOR,
    FLOATS,
    INT32,
    INTS,
    SHORTS,
    Builder,
    Value,
    call_intrinsic,
    constant_vector,
    define_binary,
    int_vector,
    primitive,
)
from qconvert.backends.cpu.operands import LANES, MAGNITUDE_MASK, MANTISSA_BITS, SIGN_MASK

# The processor that Numba compiles for.
TRIPLE, CPU_NAME, CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()
HAS_AVX512 = "+avx512dq" in CPU_FEATURES
# Without instructions for FP16, a kernel that calls `from_halves` cannot be linked.
HAS_HALVES = "+f16c" in CPU_FEATURES or TRIPLE.startswith(("aarch64", "arm64"))

# Modes of AVX-512's VRANGEPS. The low two bits choose an operand, and the high two the result's sign.
LESSER_MAGNITUDE_WITH_FIRST_SIGN = 0b0010
GREATER_MAGNITUDE_WITHOUT_SIGN = 0b1011
ROUND_DOWN = 0b1001  # in one AVX-512 instruction, and with no exception flagged


def signed_shift(x: Any, places: Any) -> Any:
    """Shifts right and brings in copies of the sign bit, where `>>` brings in zeros."""


def maximum(x: Any, y: Any) -> Any:
    """Returns the greater operand. As x86's instruction does, it returns `y` if either is NaN."""


def minimum(x: Any, y: Any) -> Any:
    """Returns the lesser operand. As x86's instruction does, it returns `y` if either is NaN."""


def _define_comparison(function: Any, relation: str) -> None:
    def on_floats(builder: Builder, x: Value, y: Value) -> Value:
        return builder.sext(builder.fcmp_ordered(relation, x, y), int_vector(32))

    def on_ints(builder: Builder, x: Value, y: Value) -> Value:
        return builder.sext(builder.icmp_signed(relation, x, y), int_vector(32))

    define_binary(function, on_floats=on_floats, on_ints=on_ints, result=INTS)


def _define_selection(function: Any, relation: str) -> None:
    """Defines `function(x, y)` as x where the relation holds between them, and y elsewhere."""

    def on_floats(builder: Builder, x: Value, y: Value) -> Value:
        return builder.select(builder.fcmp_ordered(relation, x, y), x, y)

    def on_ints(builder: Builder, x: Value, y: Value) -> Value:
        return builder.select(builder.icmp_signed(relation, x, y), x, y)

    define_binary(function, on_floats=on_floats, on_ints=on_ints)


define_binary(operator.add, on_floats=ir.IRBuilder.fadd, on_ints=ir.IRBuilder.add)
define_binary(operator.sub, on_floats=ir.IRBuilder.fsub, on_ints=ir.IRBuilder.sub)
define_binary(operator.mul, on_floats=ir.IRBuilder.fmul)
define_binary(operator.truediv, on_floats=ir.IRBuilder.fdiv)
define_binary(operator.and_, on_ints=ir.IRBuilder.and_)
define_binary(operator.or_, on_ints=ir.IRBuilder.or_)
define_binary(operator.xor, on_ints=ir.IRBuilder.xor)
define_binary(operator.lshift, on_ints=ir.IRBuilder.shl)
define_binary(operator.rshift, on_ints=ir.IRBuilder.lshr)
define_binary(signed_shift, on_ints=ir.IRBuilder.ashr)
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.eq, "==")
_define_selection(maximum, ">")
_define_selection(minimum, "<")


# Vectors that hold one scalar in every lane.


@primitive(FLOATS, broadcast=FLOATS)
def floats(builder: Builder, scalar: Value) -> Value:
    return scalar


@primitive(DOUBLES, broadcast=DOUBLES)
def doubles(builder: Builder, scalar: Value) -> Value:
    return scalar


@primitive(INTS, broadcast=INTS)
def ints(builder: Builder, scalar: Value) -> Value:
    return scalar


@primitive(SHORTS, broadcast=SHORTS)
def shorts(builder: Builder, scalar: Value) -> Value:
    return scalar


@primitive(INTS)
def lane_numbers(builder: Builder) -> Value:
    """Returns the integers from 0 to 15."""
    return constant_vector(range(LANES))


# Conversions.


@primitive(INTS)
def bits_of(builder: Builder, x: Value) -> Value:
    """Returns the bit patterns of FP32 numbers."""
    return builder.bitcast(x, int_vector(32))


@primitive(FLOATS)
def from_bits(builder: Builder, bits: Value) -> Value:
    """Returns the FP32 numbers that have these bit patterns."""
    return builder.bitcast(bits, FLOAT_VECTOR)


@primitive(FLOATS)
def from_halves(builder: Builder, bits: Value) -> Value:
    """Returns the FP16 numbers that have these bit patterns, in FP32."""
    halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES))
    return builder.fpext(halves, FLOAT_VECTOR)


@primitive(SHORTS)
def narrow(builder: Builder, x: Value) -> Value:
    """Returns the low 16 bits of 32-bit integers."""
    return builder.trunc(x, int_vector(16))


@primitive(INTS)
def extend(builder: Builder, x: Value) -> Value:
    """Widens unsigned 16-bit integers to 32 bits."""
    return builder.zext(x, int_vector(32))


@primitive(FLOATS)
def to_floats(builder: Builder, x: Value) -> Value:
    return builder.sitofp(x, FLOAT_VECTOR)


@primitive(DOUBLES)
def to_doubles(builder: Builder, x: Value) -> Value:
    return builder.sitofp(x, ir.VectorType(ir.DoubleType(), LANES))


@primitive(INTS)
def truncate(builder: Builder, x: Value) -> Value:
    """Converts floats to integers, rounding toward zero."""
    return builder.fptosi(x, int_vector(32))


# Arithmetic and selection.


def emit_magnitude_bits(builder: Builder, x: Value) -> Value:
    """Emits the bit patterns of FP32 numbers, without their signs."""
    bits = builder.bitcast(x, int_vector(32))
    return builder.and_(bits, constant_vector([MAGNITUDE_MASK] * LANES))


def emit_range(builder: Builder, x: Value, y: Value, mode: int) -> Value:
    """Emits AVX-512's minimum or maximum of magnitudes, which passes over a NaN."""
    all_lanes = ir.IntType(16)(-1)
    current_rounding = INT32(4)
    operands = (x, y, INT32(mode), x, all_lanes, current_rounding)
    return call_intrinsic(builder, "llvm.x86.avx512.mask.range.ps.512", FLOAT_VECTOR, *operands)


@primitive(FLOATS)
def absolute(builder: Builder, x: Value) -> Value:
    return builder.bitcast(emit_magnitude_bits(builder, x), FLOAT_VECTOR)


def _type_of_choices(mask: types.Type, if_set: types.Type, if_clear: types.Type) -> types.Type:
    return if_set


@primitive(_type_of_choices)
def where(builder: Builder, mask: Value, if_set: Value, if_clear: Value) -> Value:
    """Chooses between two vectors, lane by lane, by the result of a comparison."""
    is_set = builder.icmp_signed("<", mask, constant_vector([0] * LANES))
    return builder.select(is_set, if_set, if_clear)


@primitive(FLOATS, broadcast=FLOATS)
def multiply_add(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    """Returns x × y + z, rounded once, or twice on a processor without FMA. An exact product makes those the same."""
    return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, x, y, z)


@primitive(FLOATS, broadcast=FLOATS)
def multiply_subtract(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    """Returns x × y − z, rounded as `multiply_add` rounds."""
    return multiply_add(builder, x, y, builder.fneg(z))


@primitive(FLOATS, broadcast=FLOATS)
def limit(builder: Builder, x: Value, bound: Value) -> Value:
    """Clamps x into [−bound, bound]. A NaN becomes an end of that range."""
    if HAS_AVX512:
        return emit_range(builder, x, bound, LESSER_MAGNITUDE_WITH_FIRST_SIGN)
    # Callers want the magnitude and the sign too, so this shares its instructions with them.
    magnitude = builder.bitcast(emit_magnitude_bits(builder, x), FLOAT_VECTOR)
    limited = builder.select(builder.fcmp_ordered("<", magnitude, bound), magnitude, bound)
    sign = builder.and_(builder.bitcast(x, int_vector(32)), constant_vector([SIGN_MASK] * LANES))
    return builder.bitcast(builder.or_(builder.bitcast(limited, int_vector(32)), sign), FLOAT_VECTOR)


@primitive(FLOATS)
def look_up(builder: Builder, table: Value, indices: Value) -> Value:
    """Returns the table's lanes that the indices' low four bits name. It needs AVX-512, and is one instruction."""
    return call_intrinsic(builder, "llvm.x86.avx512.permvar.sf.512", FLOAT_VECTOR, table, indices)


@primitive(FLOATS)
def look_up_among_32(builder: Builder, first_table: Value, second_table: Value, indices: Value) -> Value:
    """Does what `look_up` does, by the low five bits, in two tables that lie end to end. It needs AVX-512."""
    name = "llvm.x86.avx512.vpermi2var.ps.512"
    return call_intrinsic(builder, name, FLOAT_VECTOR, first_table, indices, second_table)


@primitive(INTS)
def floor_of_product(builder: Builder, x: Value, y: Value) -> Value:
    """Returns the whole part of x × y in the low 23 bits, if it is not negative and fits there. It needs AVX-512.

    It is one instruction, which adds a number whose last place is 1, and rounds down.
    """
    addend = ir.Constant(FLOAT_VECTOR, [2.0**MANTISSA_BITS] * LANES)
    total = call_intrinsic(builder, "llvm.x86.avx512.vfmadd.ps.512", FLOAT_VECTOR, x, y, addend, INT32(ROUND_DOWN))
    return builder.bitcast(total, int_vector(32))
