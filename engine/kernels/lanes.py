"""Sixteen numbers as one value. LLVM lowers them to whatever vector registers the CPU has.

`Lanes` are float32, for bounds. `WideLanes` are float64, for distances. The operators round each
step as IEEE 754 says; only `multiply_add` may fuse, and distances never use it.
"""

import operator
from typing import TYPE_CHECKING, Any, ClassVar, Self

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from engine.kernels.compiler import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    effect,
    instruction,
    same_type,
)
from engine.kernels.spans import Bytes, Doubles, Floats, Ints, Longs, Span, address_of, define_operator

LANES = 16
ALL_LANES = (1 << LANES) - 1


def vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def padded(count: int) -> int:
    """The least multiple of LANES that holds `count`."""
    return -(-count // LANES) * LANES


class _LanesType(types.Type):  # type: ignore[misc]
    pass


class _Vector:
    numba_type: ClassVar[Any]

    if TYPE_CHECKING:

        def __add__(self, other: Self) -> Self: ...
        def __sub__(self, other: Self) -> Self: ...
        def __mul__(self, other: Self) -> Self: ...
        def __truediv__(self, other: Self) -> Self: ...


class Lanes(_Vector):
    numba_type = _LanesType("float32x16")


class WideLanes(_Vector):
    numba_type = _LanesType("float64x16")


register_model(_LanesType)(
    lambda manager, kind: models.PrimitiveModel(
        manager, kind, vector(F32 if kind == Lanes.numba_type else F64)
    )
)


def _define_arithmetic(operation: Any, name: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Value:
        return getattr(builder, name)(*operands)

    define_operator(operation, _LanesType, 2, lambda kind: kind(kind, kind), lower)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")


def shuffle(emit: Emitter, a: Value, picks: Any, b: Value = None) -> Value:
    picks = list(picks)
    return emit.shuffle_vector(a, a if b is None else b, ir.Constant(vector(I32, len(picks)), picks))


def broadcast(emit: Emitter, scalar: Value, count: int = LANES) -> Value:
    first = emit.insert_element(ir.Constant(vector(scalar.type, count), None), scalar, I32(0))
    return shuffle(emit, first, [0] * count)


def joined(emit: Emitter, parts: list[Value]) -> Value:
    """One vector from a power of two of them."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(emit, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]


def words_at(emit: Emitter, span: Value, index: Value, count: int = LANES) -> Value:
    """From a span of `Ints`."""
    return emit.load(address_of(emit, Ints.numba_type, span, index, I64(count), vector(I32, count)), align=1)


def bits_of(emit: Emitter, flags: Value) -> Value:
    """A bit per lane, as an int64."""
    return emit.zext(emit.bitcast(flags, I16), I64)


def _flags_of(emit: Emitter, bits: Value) -> Value:
    return emit.bitcast(emit.trunc(bits, I16), vector(ir.IntType(1)))


def _read(emit: Emitter, span: Value, index: Value, element: Any) -> Value:
    return emit.load(address_of(emit, emit.types[0], span, index, I64(LANES), vector(element)), align=1)


def _math(emit: Emitter, name: str, *operands: Value) -> Value:
    kind = operands[0].type
    return emit.call_named(f"llvm.{name}.v{kind.count}f{32 if kind.element == F32 else 64}", kind, *operands)


def _extreme(emit: Emitter, comparison: str, a: Value, b: Value) -> Value:
    """Of numbers only: ruling out NaN makes this one instruction."""
    result = _math(emit, "maxnum" if comparison == ">" else "minnum", a, b)
    result.fastmath.add("nnan")
    return result


def _fold(emit: Emitter, lanes: Value, combine: Any) -> Value:
    """Combine halves until one lane is left. The order is part of a distance's definition."""
    while (half := lanes.type.count // 2) >= 1:
        lanes = combine(shuffle(emit, lanes, range(half)), shuffle(emit, lanes, range(half, 2 * half)))
    return emit.extract_element(lanes, I32(0))


def _as_double(emit: Emitter, scalar: Value) -> Value:
    return scalar if scalar.type == F64 else emit.fpext(scalar, F64)


@instruction(bool)
def has_many_registers(emit: Emitter) -> Value:
    """Whether they hold four `WideLanes` with room to spare."""
    return ir.IntType(1)(emit.has("avx512f"))


@instruction(Lanes)
def splat(emit: Emitter, value: float) -> Value:
    return broadcast(emit, emit.fptrunc(value, F32))


@instruction(WideLanes)
def splat_wide(emit: Emitter, value: float) -> Value:
    return broadcast(emit, value)


@instruction(Lanes)
def load(emit: Emitter, span: Floats, index: int) -> Value:
    return _read(emit, span, index, F32)


@instruction(Lanes)
def load_codes(emit: Emitter, span: Bytes, index: int) -> Value:
    """Sixteen unsigned bytes, as floats."""
    return emit.sitofp(emit.zext(_read(emit, span, index, I8), vector(I32)), vector(F32))


@instruction(WideLanes)
def load_wide(emit: Emitter, span: Doubles | Floats, index: int) -> Value:
    if emit.types[0].element == "float64":
        return _read(emit, span, index, F64)
    return emit.fpext(_read(emit, span, index, F32), vector(F64))


@effect
def store(emit: Emitter, span: Span[Any], index: int, lanes: Lanes | WideLanes) -> None:
    """Write the lanes, rounded or (into bytes) truncated to the span's type."""
    value: Value = lanes
    element = emit.types[0].element
    if element == "uint8":
        value = emit.trunc(emit.fptosi(value, vector(I32)), vector(I8))
    elif element == "float32" and value.type.element == F64:
        value = emit.fptrunc(value, vector(F32))
    emit.store(value, address_of(emit, emit.types[0], span, index, I64(LANES), value.type), align=1)


@same_type
def multiply_add[V: (Lanes, WideLanes)](emit: Emitter, a: V, b: V, c: V) -> Value:
    return _math(emit, "fmuladd", a, b, c)


@same_type
def maximum[V: (Lanes, WideLanes)](emit: Emitter, a: V, b: V) -> Value:
    return _extreme(emit, ">", a, b)


@same_type
def minimum[V: (Lanes, WideLanes)](emit: Emitter, a: V, b: V) -> Value:
    return _extreme(emit, "<", a, b)


@same_type
def absolute[V: (Lanes, WideLanes)](emit: Emitter, lanes: V) -> Value:
    return _math(emit, "fabs", lanes)


@same_type
def square_root[V: (Lanes, WideLanes)](emit: Emitter, lanes: V) -> Value:
    return _math(emit, "sqrt", lanes)


@same_type
def rounded[V: (Lanes, WideLanes)](emit: Emitter, lanes: V) -> Value:
    return _math(emit, "rint", lanes)


@same_type
def only[V: (Lanes, WideLanes)](emit: Emitter, lanes: V, bits: int, otherwise: V) -> Value:
    """`lanes` where a bit is set, and `otherwise` elsewhere."""
    return emit.select(_flags_of(emit, bits), lanes, otherwise)


@instruction(int)
def at_most[V: (Lanes, WideLanes)](emit: Emitter, a: V, b: V) -> Value:
    """A bit per lane, set where a <= b. A NaN sets none."""
    return bits_of(emit, emit.fcmp_ordered("<=", a, b))


@instruction(float)
def total[V: (Lanes, WideLanes)](emit: Emitter, lanes: V) -> Value:
    return _as_double(emit, _fold(emit, lanes, emit.fadd))


@instruction(float)
def greatest[V: (Lanes, WideLanes)](emit: Emitter, lanes: V) -> Value:
    return _as_double(emit, _fold(emit, lanes, lambda a, b: _extreme(emit, ">", a, b)))


@instruction(float)
def lane(emit: Emitter, lanes: Lanes, index: int) -> Value:
    return emit.fpext(emit.extract_element(lanes, index), F64)


@instruction(int)
def least_lane(emit: Emitter, lanes: Lanes) -> Value:
    """The index of the least lane, give or take its last four bits. No lane may be negative."""
    coarse = emit.and_(emit.bitcast(lanes, vector(I32)), broadcast(emit, I32(-LANES)))
    numbered = emit.or_(coarse, ir.Constant(vector(I32), list(range(LANES))))
    least = emit.call_named("llvm.vector.reduce.umin.v16i32", I32, numbered)
    return emit.zext(emit.and_(least, I32(LANES - 1)), I64)


@instruction(Lanes)
def shifted_up(emit: Emitter, lanes: Lanes) -> Value:
    """Each lane moved to the next; the first becomes zero."""
    return shuffle(emit, lanes, [LANES, *range(LANES - 1)], ir.Constant(vector(F32), None))


def _store_one_by_one(
    emit: Emitter, span: Value, index: Value, ranks: Value, first_payload: Value, chosen: Value
) -> Value:
    left, count = emit.variable(chosen), emit.ctpop(chosen)
    held = emit.bitcast(emit.variable(ranks), I32.as_pointer())
    out = address_of(emit, emit.types[0], span, index, I64(LANES), I64)
    with emit.loop(I64(0), count) as place:
        bits = emit.load(left)
        number = emit.cttz(bits, ir.IntType(1)(1))
        rank = emit.shl(emit.zext(emit.load(emit.gep(held, [number])), I64), I64(32))
        emit.store(emit.or_(rank, emit.add(first_payload, number)), emit.gep(out, [place]))
        emit.store(emit.and_(bits, emit.sub(bits, I64(1))), left)
    return count


@instruction(int)
def store_ranked(
    emit: Emitter, span: Longs, index: int, ranks: Lanes, first_payload: int, chosen: int
) -> Value:
    """Write the chosen lanes, none negative, as `ranked` integers side by side. Returns how many.

    Lane i has the payload `first_payload` + i. There must be room for all sixteen.
    """
    if not emit.has("avx512f"):  # LLVM's stand-in for the instruction is slower than a loop
        return _store_one_by_one(emit, span, index, ranks, first_payload, chosen)
    payloads = emit.add(
        broadcast(emit, emit.trunc(first_payload, I32)), ir.Constant(vector(I32), list(range(LANES)))
    )
    name, flags = "llvm.experimental.vector.compress.v16i32", _flags_of(emit, chosen)
    low, high = (
        emit.call_named(name, vector(I32), half, flags, ir.Constant(vector(I32), None))
        for half in (payloads, emit.bitcast(ranks, vector(I32)))
    )
    packed = emit.bitcast(
        shuffle(emit, low, [i // 2 + i % 2 * LANES for i in range(2 * LANES)], high), vector(I64)
    )
    emit.store(packed, address_of(emit, emit.types[0], span, index, I64(LANES), vector(I64)), align=1)
    return emit.ctpop(chosen)
