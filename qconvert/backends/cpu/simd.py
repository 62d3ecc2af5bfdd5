"""Sixteen-lane vectors as a Numba type.

LLVM does not vectorise loops over 16-long blocks or nibbles by itself. With explicit lanes the kernels read like
array code, compile in a fraction of the time, and become AVX2, AVX-512 or NEON as the processor allows.
Operators work lane by lane, a scalar operand stands for all lanes, and a comparison gives −1 or 0 in each.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16


class Lanes(types.Type):
    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(name=f"lanes({scalar})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.scalar).get_value_type(), LANES))


FLOATS, DOUBLES, INTS = Lanes(types.float32), Lanes(types.float64), Lanes(types.int32)
Emit = Callable[..., Any]


def _vector(bits: int, count: int = LANES) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _constant(values: Any, bits: int = 32) -> Any:
    values = list(values)
    return ir.Constant(_vector(bits, len(values)), values)


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    blank = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, lanes.scalar), ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, _constant([0] * LANES))


def _primitive(result: Any, arity: int, *, spread: Lanes | None = None) -> Callable[[Emit], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call. With `spread`, scalars become lanes."""

    def register(emit: Emit) -> Any:
        def typer(*given: Any) -> Any:
            return result(*given) if callable(result) and not isinstance(result, types.Type) else result

        fixed = (lambda: typer(), lambda a: typer(a), lambda a, b: typer(a, b), lambda a, b, c: typer(a, b, c))
        type_callable(emit)(lambda _: fixed[arity])

        @lower_builtin(emit, *[types.Any] * arity)
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def prepare(value: Any, given: Any) -> Any:
                if isinstance(given, types.Array):
                    return context.make_array(given)(context, builder, value).data
                return _spread(context, builder, value, given, spread) if spread else value

            out = emit(builder, *map(prepare, values, signature.args))
            return context.get_dummy_value() if out is None else out

        return emit

    return register


def _binary(function: Any, on_floats: Emit | None, on_ints: Emit | None, result: Lanes | None = None) -> None:
    def lanes_of(*given: Any) -> Any:
        return next((kind for kind in given if isinstance(kind, Lanes)), None)

    type_callable(function)(lambda _: lambda a, b: lanes_of(a, b) and (result or lanes_of(a, b)))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = lanes_of(*signature.args)
        emit: Any = on_ints if lanes == INTS else on_floats
        return emit(
            builder, *(_spread(context, builder, *pair, lanes) for pair in zip(values, signature.args, strict=True))
        )

    for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *pair)(lower)


def _compare(function: Any, sign: str) -> None:
    _binary(
        function,
        lambda b, x, y: b.sext(b.fcmp_ordered(sign, x, y), _vector(32)),
        lambda b, x, y: b.sext(b.icmp_signed(sign, x, y), _vector(32)),
        INTS,
    )


def _extreme(sign: str) -> Any:
    """As the x86 instructions do, it gives the second operand if either is NaN."""

    def function(a: Any, b: Any) -> Any: ...

    _binary(
        function,
        lambda b, x, y: b.select(b.fcmp_ordered(sign, x, y), x, y),
        lambda b, x, y: b.select(b.icmp_signed(sign, x, y), x, y),
    )
    return function


_IR = ir.IRBuilder
_binary(operator.add, _IR.fadd, _IR.add)
_binary(operator.sub, _IR.fsub, _IR.sub)
_binary(operator.mul, _IR.fmul, None)
_binary(operator.truediv, _IR.fdiv, None)
_binary(operator.and_, None, _IR.and_)
_binary(operator.or_, None, _IR.or_)
_binary(operator.xor, None, _IR.xor)
_binary(operator.lshift, None, _IR.shl)
_binary(operator.rshift, None, _IR.lshr)
_compare(operator.lt, "<")
_compare(operator.gt, ">")
_compare(operator.eq, "==")
maximum, minimum = _extreme(">"), _extreme("<")

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
floats = _primitive(FLOATS, 1, spread=FLOATS)(lambda b, x: x)
doubles = _primitive(DOUBLES, 1, spread=DOUBLES)(lambda b, x: x)
ints = _primitive(INTS, 1, spread=INTS)(lambda b, x: x)
lane_numbers = _primitive(INTS, 0)(lambda b: _constant(range(LANES)))
bits_of = _primitive(INTS, 1)(lambda b, x: b.bitcast(x, _vector(32)))
from_bits = _primitive(FLOATS, 1)(lambda b, x: b.bitcast(x, _FLOATS))
to_floats = _primitive(FLOATS, 1)(lambda b, x: b.sitofp(x, _FLOATS))
to_doubles = _primitive(DOUBLES, 1)(lambda b, x: b.sitofp(x, ir.VectorType(ir.DoubleType(), LANES)))
truncate = _primitive(INTS, 1)(lambda b, x: b.fptosi(x, _vector(32)))
sign_mask = _primitive(INTS, 1)(lambda b, x: b.ashr(x, _constant([31] * LANES)))
absolute = _primitive(FLOATS, 1)(
    lambda b, x: b.bitcast(b.and_(b.bitcast(x, _vector(32)), _constant([0x7FFFFFFF] * LANES)), _FLOATS)
)
where = _primitive(lambda mask, a, b: a, 3)(
    lambda b, mask, x, y: b.select(b.icmp_signed("<", mask, _constant([0] * LANES)), x, y)
)


@_primitive(FLOATS, 3)
def fma(builder: Any, *operands: Any) -> Any:
    """a × b + c, rounded once or twice as the processor prefers: for statistics, never for bytes."""
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.fmuladd.v16f32"), operands)


@_primitive(types.int32, 1)
def greatest(builder: Any, x: Any) -> Any:
    kind = ir.FunctionType(ir.IntType(32), [x.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.smax.v16i32"), [x])


@_primitive(lambda x: x.scalar, 1)
def total(builder: Any, x: Any) -> Any:
    add = builder.add if isinstance(x.type.element, ir.IntType) else builder.fadd
    for half in (8, 4, 2, 1):
        x = add(x, builder.shuffle_vector(x, x, _constant(lane ^ half for lane in range(LANES))))
    return builder.extract_element(x, ir.IntType(32)(0))


# Memory. An index counts the array's own items, is not checked, and need not be aligned.


def _address(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def _load(builder: Any, data: Any, index: Any, kind: Any) -> Any:
    return builder.load(_address(builder, data, index, kind), align=1, typ=kind)


def _store(builder: Any, data: Any, index: Any, value: Any) -> None:
    builder.store(value, _address(builder, data, index, value.type), align=1)


item = _primitive(types.float32, 2)(lambda b, data, index: _load(b, data, index, ir.FloatType()))
store32 = put = _primitive(types.none, 3)(lambda b, data, index, x: _store(b, data, index, x))
load32 = _primitive(INTS, 2)(lambda b, data, index: _load(b, data, index, _vector(32)))
load16 = _primitive(INTS, 2)(lambda b, data, index: b.zext(_load(b, data, index, _vector(16)), _vector(32)))
load8 = _primitive(INTS, 2)(lambda b, data, index: b.zext(_load(b, data, index, _vector(8)), _vector(32)))
load_floats = _primitive(FLOATS, 2)(lambda b, data, index: _load(b, data, index, _FLOATS))
store16 = _primitive(types.none, 3)(lambda b, data, index, x: _store(b, data, index, b.trunc(x, _vector(16))))
store8 = _primitive(types.none, 3)(lambda b, data, index, x: _store(b, data, index, b.trunc(x, _vector(8))))


@_primitive(INTS, 2)
def load4(builder: Any, data: Any, index: Any) -> Any:
    """Each half of the lanes takes one 32-bit word, and each lane shifts its own nibble down."""
    words = _load(builder, data, index, _vector(32, 2))
    spread = builder.shuffle_vector(words, words, _constant(lane // 8 for lane in range(LANES)))
    shifted = builder.lshr(spread, _constant(lane % 8 * 4 for lane in range(LANES)))
    return builder.and_(shifted, _constant([15] * LANES))


@_primitive(types.none, 3)
def store4(builder: Any, data: Any, index: Any, x: Any) -> None:
    pairs = builder.bitcast(builder.trunc(x, _vector(8)), _vector(16, 8))
    joined = builder.or_(pairs, builder.lshr(pairs, _constant([4] * 8, 16)))
    _store(builder, data, index, builder.trunc(joined, _vector(8, 8)))
