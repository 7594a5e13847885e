"""Rows of any stored type, read as float64. Every type widens exactly."""

from typing import Any

from llvmlite import ir

from engine.kernels.compiler import F32, F64, I8, I16, I32, I64, Emitter, Value, effect
from engine.kernels.lanes import LANES, broadcast, vector
from engine.kernels.spans import Bytes, Doubles, address_of
from engine.settings import STORED_TYPES

_ELEMENTS = {"float64": (F64, 8), "float32": (F32, 4), "float16": (I16, 2), "int8": (I8, 1), "uint8": (I8, 1)}


def _from_half(emit: Emitter, halves: Value) -> Value:
    """Move the fields into a float32 and correct the exponent's bias: not every CPU can convert."""
    bits = emit.zext(halves, vector(I32))
    sign = emit.shl(emit.and_(bits, broadcast(emit, I32(0x8000))), broadcast(emit, I32(16)))
    size = emit.shl(emit.and_(bits, broadcast(emit, I32(0x7FFF))), broadcast(emit, I32(13)))
    return emit.fmul(emit.bitcast(emit.or_(sign, size), vector(F32)), broadcast(emit, F32(2.0**112)))


def _to_doubles(emit: Emitter, name: str, lanes: Value) -> Value:
    if name.endswith("int8"):
        return emit.sitofp((emit.sext if name == "int8" else emit.zext)(lanes, vector(I32)), vector(F64))
    if name == "float16":
        lanes = _from_half(emit, lanes)
    return lanes if name == "float64" else emit.fpext(lanes, vector(F64))


def _load_first(emit: Emitter, address: Value, count: Value, element: Any) -> Value:
    """`count` elements and then zeros, without touching memory beyond them."""
    wanted = emit.icmp_signed(
        "<", ir.Constant(vector(I32), list(range(LANES))), broadcast(emit, emit.trunc(count, I32))
    )
    name = f"llvm.masked.load.v16{element.intrinsic_name}.p0"
    return emit.call_named(name, vector(element), address, I32(1), wanted, ir.Constant(vector(element), None))


def _widen_as(emit: Emitter, name: str, row: Value, columns: Value, out: Value) -> None:
    element, size = _ELEMENTS[name]

    def source(start: Value, count: Value) -> Value:
        offset, length = emit.mul(start, I64(size)), emit.mul(count, I64(size))
        return address_of(emit, Bytes.numba_type, row, offset, length, vector(element))

    def put(start: Value, lanes: Value) -> None:
        target = address_of(emit, Doubles.numba_type, out, start, I64(LANES), vector(F64))
        emit.store(_to_doubles(emit, name, lanes), target, align=1)

    whole = emit.and_(columns, I64(-LANES))
    with emit.loop(I64(0), whole, LANES) as start:
        put(start, emit.load(source(start, I64(LANES)), align=1))
    rest = emit.sub(columns, whole)
    with emit.if_then(emit.icmp_signed(">", rest, I64(0))):
        put(whole, _load_first(emit, source(whole, rest), rest, element))


@effect
def widen(emit: Emitter, row: Bytes, stored_type: int, columns: int, out: Doubles) -> None:
    """Write the row into `out`, with zeros up to a multiple of LANES. The type indexes STORED_TYPES."""
    done = emit.append_basic_block("widened")
    cases = emit.switch(stored_type, done)
    for code, name in enumerate(STORED_TYPES):
        block = emit.append_basic_block(name)
        cases.add_case(I64(code), block)
        emit.position_at_end(block)
        _widen_as(emit, name, row, columns, out)
        emit.branch(done)
    emit.position_at_end(done)
