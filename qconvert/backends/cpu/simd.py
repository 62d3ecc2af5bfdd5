"""Sixteen-lane vectors as a Numba type.

LLVM does not vectorise loops over 16-long blocks or nibbles by itself. With explicit lanes the kernels read like
array code, compile in a fraction of the time, and become AVX2, AVX-512 or NEON as the processor allows.
Operators work lane by lane, a scalar operand stands for all lanes, and a comparison gives −1 or 0 in each.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from qconvert.backends.cpu.operands import LANES

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
TARGET = _TRIPLE, _CPU, _FEATURES
HAS_AVX512 = "+avx512dq" in _FEATURES
HAS_HALVES = "+f16c" in _FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))  # or `from_halves` cannot be linked


class Lanes(types.Type):
    def __init__(self, scalar: Any, count: int = LANES) -> None:
        self.scalar, self.count = scalar, count
        super().__init__(name=f"lanes({scalar}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.scalar).get_value_type(), lanes.count))


FLOATS, DOUBLES, INTS, SHORTS = map(Lanes, (types.float32, types.float64, types.int32, types.int16))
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
            pairs = zip(values, signature.args, strict=True)
            out = emit(builder, *(_spread(context, builder, *pair, spread) if spread else pair[0] for pair in pairs))
            return context.get_dummy_value() if out is None else out

        return emit

    return register


def _binary(function: Any, on_floats: Emit | None, on_ints: Emit | None, result: Lanes | None = None) -> None:
    def lanes_of(*given: Any) -> Any:
        return next((kind for kind in given if isinstance(kind, Lanes)), None)

    type_callable(function)(lambda _: lambda a, b: lanes_of(a, b) and (result or lanes_of(a, b)))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = lanes_of(*signature.args)
        emit: Any = on_ints if lanes in (INTS, SHORTS) else on_floats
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


def signed_shift(a: Any, b: Any) -> Any:
    """`>>` brings in zeros, and this the sign."""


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
_binary(signed_shift, None, _IR.ashr)
maximum, minimum = _extreme(">"), _extreme("<")

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
floats = _primitive(FLOATS, 1, spread=FLOATS)(lambda b, x: x)
doubles = _primitive(DOUBLES, 1, spread=DOUBLES)(lambda b, x: x)
ints = _primitive(INTS, 1, spread=INTS)(lambda b, x: x)
shorts = _primitive(SHORTS, 1, spread=SHORTS)(lambda b, x: x)
lane_numbers = _primitive(INTS, 0)(lambda b: _constant(range(LANES)))
bits_of = _primitive(INTS, 1)(lambda b, x: b.bitcast(x, _vector(32)))
from_bits = _primitive(FLOATS, 1)(lambda b, x: b.bitcast(x, _FLOATS))
from_halves = _primitive(FLOATS, 1)(lambda b, x: b.fpext(b.bitcast(x, ir.VectorType(ir.HalfType(), LANES)), _FLOATS))
narrow = _primitive(SHORTS, 1)(lambda b, x: b.trunc(x, _vector(16)))
extend = _primitive(INTS, 1)(lambda b, x: b.zext(x, _vector(32)))
to_floats = _primitive(FLOATS, 1)(lambda b, x: b.sitofp(x, _FLOATS))
to_doubles = _primitive(DOUBLES, 1)(lambda b, x: b.sitofp(x, ir.VectorType(ir.DoubleType(), LANES)))
truncate = _primitive(INTS, 1)(lambda b, x: b.fptosi(x, _vector(32)))
absolute = _primitive(FLOATS, 1)(
    lambda b, x: b.bitcast(b.and_(b.bitcast(x, _vector(32)), _constant([0x7FFFFFFF] * LANES)), _FLOATS)
)
where = _primitive(lambda mask, a, b: a, 3)(
    lambda b, mask, x, y: b.select(b.icmp_signed("<", mask, _constant([0] * LANES)), x, y)
)


# Without AVX-512's 32 registers, running results have half as many lanes. Whole ones would leave none to work in.

_PART = LANES if HAS_AVX512 else LANES // 2
SUMS, TALLIES = Lanes(types.float32, _PART), Lanes(types.int32, _PART)
no_sums = _primitive(SUMS, 0)(lambda b: ir.Constant(ir.VectorType(ir.FloatType(), _PART), None))
no_tallies = _primitive(TALLIES, 0)(lambda b: _constant([0] * _PART))


def _parts(builder: Any, x: Any) -> list[Any]:
    return [builder.shuffle_vector(x, x, _constant(range(first, first + _PART))) for first in range(0, LANES, _PART)]


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@_primitive(SUMS, 3)
def add_products(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    """Rounded once or twice as the processor prefers: for statistics, never for bytes."""
    for pair in zip(_parts(builder, x), _parts(builder, y), strict=True):
        sums = _call(builder, f"llvm.fmuladd.v{_PART}f32", sums.type, *pair, sums)
    return sums


def _count(builder: Any, counts: Any, test: Emit, x: Any, y: Any) -> Any:
    """In floats, which makes it one masked addition. Each part is tested by itself, or LLVM packs the mask."""
    for pair in zip(_parts(builder, x), _parts(builder, y), strict=True):
        counts = builder.select(test(*pair), builder.fadd(counts, ir.Constant(counts.type, [1.0] * _PART)), counts)
    return counts


@_primitive(SUMS, 3)
def count_greater(builder: Any, counts: Any, x: Any, y: Any) -> Any:
    return _count(builder, counts, partial(builder.fcmp_ordered, ">"), x, y)


@_primitive(SUMS, 3)
def count_zeroed(builder: Any, counts: Any, before: Any, after: Any) -> Any:
    def test(x: Any, y: Any) -> Any:
        zero = ir.Constant(x.type, None)
        return builder.and_(builder.fcmp_unordered("!=", x, zero), builder.fcmp_ordered("==", y, zero))

    return _count(builder, counts, test, before, after)


@_primitive(FLOATS, 3, spread=FLOATS)
def multiply_add(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """Rounded once, or twice on a processor without FMA. An exact product gives the same result either way."""
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, z)


def _range(builder: Any, x: Any, y: Any, mode: int) -> Any:
    """AVX-512's minimum or maximum of magnitudes. It passes over a NaN."""
    constants = ir.IntType(32)(mode), x, ir.IntType(16)(-1), ir.IntType(32)(4)
    return _call(builder, "llvm.x86.avx512.mask.range.ps.512", _FLOATS, x, y, *constants)


@_primitive(FLOATS, 2, spread=FLOATS)
def limit(builder: Any, x: Any, bound: Any) -> Any:
    """Into [−bound, bound]. A NaN becomes an end of it."""
    if HAS_AVX512:
        return _range(builder, x, bound, 0b0010)
    x = builder.select(builder.fcmp_ordered(">", x, builder.fneg(bound)), x, builder.fneg(bound))
    return builder.select(builder.fcmp_ordered("<", x, bound), x, bound)


@_primitive(TALLIES, 2)
def raise_to_size(builder: Any, peaks: Any, x: Any) -> Any:
    """`raise_to` the magnitudes of floats, where a NaN may be lost."""
    if HAS_AVX512:
        return builder.bitcast(_range(builder, builder.bitcast(peaks, _FLOATS), x, 0b1011), peaks.type)
    return raise_to(builder, peaks, builder.and_(builder.bitcast(x, _vector(32)), _constant([0x7FFFFFFF] * LANES)))


@_primitive(FLOATS, 2)
def look_up(builder: Any, table: Any, indices: Any) -> Any:
    """By each index's low four bits. With AVX-512 it is one instruction."""
    return _call(builder, "llvm.x86.avx512.permvar.sf.512", _FLOATS, table, indices)


@_primitive(types.none, 0)
def align_stack(builder: Any) -> None:
    """An aligned slot aligns the whole frame. Or else spilled registers straddle cache lines, and even pages."""
    slot = cgutils.alloca_once(builder, _FLOATS)
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)  # keeps the slot


@_primitive(TALLIES, 2)
def raise_to(builder: Any, peaks: Any, x: Any) -> Any:
    return reduce(partial(_call, builder, f"llvm.smax.v{_PART}i32", peaks.type), _parts(builder, x), peaks)


@_primitive(lambda x: x.scalar, 1)
def greatest(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.vector.reduce.smax.v{x.type.count}{x.type.element}", x.type.element, x)


@_primitive(lambda x: x.scalar, 1)
def total(builder: Any, x: Any) -> Any:
    for apart in (8, 4, 2, 1)[_PART < LANES :]:
        x = builder.fadd(x, builder.shuffle_vector(x, x, _constant(lane ^ apart for lane in range(_PART))))
    return builder.extract_element(x, ir.IntType(32)(0))


_LONGS = _vector(64, LANES // 2)
LONGS = Lanes(types.int64, LANES // 2)
no_longs = _primitive(LONGS, 0)(lambda b: ir.Constant(_LONGS, None))
total_of_longs = _primitive(types.int64, 1)(lambda b, x: _call(b, "llvm.vector.reduce.add.v8i64", _LONGS.element, x))


@_primitive(LONGS, 3)
def add_wide_products(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    """Of unsigned 32-bit lanes, in 64 bits."""
    x, y = builder.bitcast(x, _LONGS), builder.bitcast(y, _LONGS)
    for half, operand in ((builder.and_, 0xFFFFFFFF), (builder.lshr, 32)):
        constant = _constant([operand] * _LONGS.count, 64)
        sums = builder.add(sums, builder.mul(half(x, constant), half(y, constant)))
    return sums


# Memory. An address is an integer, is not checked, and need not be aligned.


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1, typ=kind)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _loader(result: Any, kind: Any) -> Any:
    return _primitive(result, 1)(lambda b, address: _load(b, address, kind))


_WORD = ir.IntType(64)
word, number = _loader(types.int64, _WORD), _loader(types.float64, ir.DoubleType())
item, byte = _loader(types.float32, ir.FloatType()), _loader(types.uint8, ir.IntType(8))
int32 = _loader(types.int32, ir.IntType(32))
load32, load16, load_floats = _loader(INTS, _vector(32)), _loader(SHORTS, _vector(16)), _loader(FLOATS, _FLOATS)
load8 = _primitive(SHORTS, 1)(lambda b, address: b.zext(_load(b, address, _vector(8)), _vector(16)))
store = _primitive(types.none, 2)(lambda b, address, x: _store(b, address, x))
store16 = _primitive(types.none, 2)(lambda b, address, x: _store(b, address, b.trunc(x, _vector(16))))
store8 = _primitive(types.none, 2)(lambda b, address, x: _store(b, address, b.trunc(x, _vector(8))))


@_primitive(INTS, 1)
def load4(builder: Any, address: Any) -> Any:
    """Each lane's low bits are its own nibble, and the bits above are others'."""
    words = _load(builder, address, _vector(32, 2))
    spread = builder.shuffle_vector(words, words, _constant(lane // 8 for lane in range(LANES)))
    return builder.lshr(spread, _constant(lane % 8 * 4 for lane in range(LANES)))


@_primitive(types.none, 2)
def store4(builder: Any, address: Any, x: Any) -> None:
    pairs = builder.bitcast(builder.trunc(builder.and_(x, _constant([15] * LANES)), _vector(8)), _vector(16, 8))
    joined = builder.or_(pairs, builder.lshr(pairs, _constant([4] * 8, 16)))
    _store(builder, address, builder.trunc(joined, _vector(8, 8)))


@_primitive(types.none, 1)
def transpose(builder: Any, address: Any) -> None:
    """Of sixteen vectors that lie end to end. Four perfect shuffles do it."""
    places = [builder.add(address, _WORD(4 * LANES * row)) for row in range(LANES)]
    rows, half = [_load(builder, place, _FLOATS) for place in places], LANES // 2
    zips = [_constant(first + lane // 2 + lane % 2 * LANES for lane in range(LANES)) for first in (0, half)]
    for _ in range(4):
        rows = [builder.shuffle_vector(rows[row], rows[row + half], mask) for row in range(half) for mask in zips]
    for place, row in zip(places, rows, strict=True):
        _store(builder, place, row)


@_primitive(types.none, 3)
def call(builder: Any, kernel: Any, arguments: Any, tally: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_WORD, _WORD])
    builder.call(builder.inttoptr(kernel, ir.PointerType(kind)), [arguments, tally])


# For what kernels inline. Nothing allocates, so reference counting (_nrt) is off.
inlined = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
