"""Sixteen-lane vectors as a Numba type, and the means to define operations on them in LLVM's instructions.

LLVM does not vectorise loops over 16-long blocks or nibbles by itself. With explicit lanes the kernels read like
array code, compile in a fraction of the time, and become AVX2, AVX-512 or NEON as the processor allows.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from qconvert.backends.cpu.operands import LANES

Builder = Any  # llvmlite's IRBuilder, which appends instructions to the function that is being compiled
Value = Any  # the result of an LLVM instruction
Emitter = Callable[..., Value]  # takes a builder and the operands, appends instructions, and returns their result

# The decorator for functions that kernels inline. Nothing allocates, so reference counting (_nrt) is off.
inlined = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class Lanes(types.Type):
    """Numba's type for a vector of `count` scalars."""

    def __init__(self, scalar: Any, count: int = LANES) -> None:
        self.scalar = scalar
        self.count = count
        super().__init__(name=f"lanes({scalar}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    """Tells Numba to keep lanes in one LLVM vector."""

    def __init__(self, manager: Any, lanes: Lanes) -> None:
        scalar_type = manager.lookup(lanes.scalar).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(scalar_type, lanes.count))


FLOATS = Lanes(types.float32)
DOUBLES = Lanes(types.float64)
INTS = Lanes(types.int32)
SHORTS = Lanes(types.int16)

FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def int_vector(bits: int, count: int = LANES) -> Any:
    """Returns LLVM's type for `count` integers of `bits` bits."""
    return ir.VectorType(ir.IntType(bits), count)


def constant_vector(values: Iterable[int], bits: int = 32) -> Value:
    listed = list(values)
    return ir.Constant(int_vector(bits, len(listed)), listed)


def call_intrinsic(builder: Builder, name: str, result_type: Any, *operands: Value) -> Value:
    """Emits a call of one of LLVM's built-in functions."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands)


def primitive(result: Any, *, broadcast: Lanes | None = None) -> Callable[[Emitter], Any]:
    """Returns a decorator that turns `emit(builder, *operands)` into a function that kernels call with the operands.

    `result` is the Numba type that the function returns, or a function from the operands' types to that type.
    With `broadcast`, each scalar operand is first copied into every lane of a vector of that type.
    """

    def result_type(*operand_types: Any) -> Any:
        return result if isinstance(result, types.Type) else result(*operand_types)

    # Numba takes the number of operands from the signature of the function that gives the result's type.
    typers_by_arity = (
        lambda: result_type(),
        lambda first: result_type(first),
        lambda first, second: result_type(first, second),
        lambda first, second, third: result_type(first, second, third),
    )

    def register(emit: Emitter) -> Any:
        arity = len(inspect.signature(emit).parameters) - 1
        type_callable(emit)(lambda context: typers_by_arity[arity])

        def lower(context: Any, builder: Builder, signature: Any, operands: Any) -> Value:
            if broadcast is not None:
                operands = _as_vectors(context, builder, operands, signature.args, broadcast)
            value = emit(builder, *operands)
            return context.get_dummy_value() if value is None else value

        any_operands = [types.Any] * arity
        lower_builtin(emit, *any_operands)(lower)
        return emit

    return register


def define_binary(
    function: Any, *, on_floats: Emitter | None = None, on_ints: Emitter | None = None, result: Lanes | None = None
) -> None:
    """Makes an operator, or a function of two operands, work lane by lane. A scalar operand stands for all lanes.

    The result has the type of the vector operand, unless `result` gives another.
    """

    def result_type(left: Any, right: Any) -> Lanes | None:
        lanes = _vector_type(left, right)
        if lanes is None:
            return None  # two scalars, which Numba handles itself
        return result or lanes

    def lower(context: Any, builder: Builder, signature: Any, operands: Any) -> Value:
        lanes = _vector_type(*signature.args)
        emit = on_ints if lanes in (INTS, SHORTS) else on_floats
        assert lanes is not None and emit is not None
        return emit(builder, *_as_vectors(context, builder, operands, signature.args, lanes))

    type_callable(function)(lambda context: result_type)
    lower_builtin(function, Lanes, Lanes)(lower)
    lower_builtin(function, Lanes, types.Number)(lower)
    lower_builtin(function, types.Number, Lanes)(lower)


def _vector_type(left: Any, right: Any) -> Lanes | None:
    """Returns the first of two Numba types that is a vector's."""
    if isinstance(left, Lanes):
        return left
    return right if isinstance(right, Lanes) else None


def _as_vectors(context: Any, builder: Builder, operands: Any, operand_types: Any, lanes: Lanes) -> list[Value]:
    """Returns the operands, with each scalar among them cast and copied into every lane of a vector."""
    vectors = []
    for operand, operand_type in zip(operands, operand_types, strict=True):
        if isinstance(operand_type, Lanes):
            vectors.append(operand)
            continue
        scalar = context.cast(builder, operand, operand_type, lanes.scalar)
        blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)
        in_first_lane = builder.insert_element(blank, scalar, INT32(0))
        vectors.append(builder.shuffle_vector(in_first_lane, blank, constant_vector([0] * LANES)))
    return vectors
