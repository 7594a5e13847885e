"""Spans: an address and a length, in place of Numba's arrays.

A span has no reference count, no negative indices and no read-only twin. Integers load as int64
and floats as float64. With NUMBA_BOUNDSCHECK=1 every access is checked and raises IndexError.
"""

import ctypes
import operator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.extending import NativeValue, models, register_model, unbox

from engine.kernels.compiler import (
    F32,
    F64,
    I8,
    I32,
    I64,
    Emitter,
    Value,
    declare,
    effect,
    instruction,
    same_type,
)

ADDRESS = I8.as_pointer()
SPAN = ir.LiteralStructType([ADDRESS, I64])
_ELEMENTS = {"uint8": I8, "int32": I32, "int64": I64, "float32": F32, "float64": F64}


class SpanType(types.Type):  # type: ignore[misc]
    """Numba's view of a span. `element` is a dtype's name, or a struct's type."""

    def __init__(self, element: Any, itemsize: int) -> None:
        self.element, self.itemsize = element, itemsize
        super().__init__(f"span[{element}]")

    @property
    def loaded(self) -> Any:
        """The type of `span[i]`."""
        if not isinstance(self.element, str):
            return self.element
        return types.float64 if self.element.startswith("float") else types.int64


class Span[T](ctypes.Structure):
    """Python's view of a span, as a field of a struct."""

    _fields_ = (("address", ctypes.c_void_p), ("length", ctypes.c_int64))
    numba_type: ClassVar[SpanType]

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...
        def __len__(self) -> int: ...

    @classmethod
    def over(cls, array: np.ndarray) -> Self:
        """The memory of a contiguous array, which the caller keeps alive."""
        if not array.flags.c_contiguous:
            raise ValueError("a span needs a contiguous array")
        return cls(array.ctypes.data, array.nbytes // cls.numba_type.itemsize)


class Bytes(Span[int]):
    numba_type = SpanType("uint8", 1)


class Ints(Span[int]):
    numba_type = SpanType("int32", 4)


class Longs(Span[int]):
    numba_type = SpanType("int64", 8)


class Floats(Span[float]):
    numba_type = SpanType("float32", 4)


class Doubles(Span[float]):
    numba_type = SpanType("float64", 8)


def aligned_zeros(count: int, dtype: type) -> np.ndarray:
    """Starting on a cache line, so that no load of lanes straddles two."""
    size = count * np.dtype(dtype).itemsize
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype)


register_model(SpanType)(lambda manager, kind: models.PrimitiveModel(manager, kind, SPAN))


def make_span(emit: Emitter, address: Value, length: Value) -> Value:
    return emit.insert_value(emit.insert_value(ir.Constant(SPAN, None), address, 0), length, 1)


def address_of(emit: Emitter, kind: SpanType, span: Value, index: Value, count: Value, to: Any = I8) -> Value:
    """A pointer to `count` elements from `index`. Every access goes through here."""
    if config.BOUNDSCHECK:
        negative = emit.icmp_signed("<", emit.or_(index, count), I64(0))
        beyond = emit.icmp_signed(">", emit.add(index, count), emit.extract_value(span, 1))
        with emit.if_then(emit.or_(negative, beyond), likely=False):
            message = f"outside a {kind} in {emit.function.name}"
            emit.context.call_conv.return_user_exc(emit.builder, IndexError, (message,))
    address = emit.gep(emit.extract_value(span, 0), [emit.mul(index, I64(kind.itemsize))])
    return emit.bitcast(address, to.as_pointer())


def buffer_of(boxer: Any, exporter: Value) -> tuple[Value, Value, Value]:
    """The address and size of a Python object's contiguous memory, and whether getting them failed."""
    emit = Emitter(boxer.context, boxer.builder)
    view = emit.variable(ir.ArrayType(I64, 10)(None))  # a Py_buffer
    failed = emit.call_named("PyObject_GetBuffer", I32, exporter, emit.bitcast(view, ADDRESS), I32(0))
    fields = emit.load(view)
    # The caller's own reference keeps the memory alive for the call.
    emit.call_named("PyBuffer_Release", ir.VoidType(), emit.bitcast(view, ADDRESS))
    address = emit.inttoptr(emit.extract_value(fields, 0), ADDRESS)
    return address, emit.extract_value(fields, 2), emit.icmp_signed("!=", failed, I32(0))


def _unbox(kind: SpanType, exporter: Value, boxer: Any) -> Any:
    address, size, failed = buffer_of(boxer, exporter)
    emit = Emitter(boxer.context, boxer.builder)
    return NativeValue(make_span(emit, address, emit.udiv(size, I64(kind.itemsize))), is_error=failed)


def _get(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
    emit, kind = Emitter(context, builder), signature.args[0]
    if kind.element not in _ELEMENTS:
        return address_of(emit, kind, arguments[0], arguments[1], I64(1))
    value = emit.load(
        address_of(emit, kind, arguments[0], arguments[1], I64(1), _ELEMENTS[kind.element]), align=1
    )
    return context.cast(builder, value, getattr(types, kind.element), kind.loaded)


def _set(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
    emit, kind = Emitter(context, builder), signature.args[0]
    value = context.cast(builder, arguments[2], kind.loaded, getattr(types, kind.element))
    emit.store(value, address_of(emit, kind, arguments[0], arguments[1], I64(1), value.type), align=1)
    return context.get_dummy_value()


def define_operator(operation: Any, owner: type, arity: int, typer: Any, lowerer: Any) -> None:
    """Give a Python operator or builtin a meaning when its first operand is of the type `owner`."""

    def signature(first: Any, *others: Any) -> Any:
        return typer(first) if isinstance(first, owner) else None

    declare(operation, [owner, *[types.Any] * (arity - 1)], signature, lowerer)


unbox(SpanType)(_unbox)
define_operator(operator.getitem, SpanType, 2, lambda kind: kind.loaded(kind, types.int64), _get)
define_operator(operator.setitem, SpanType, 3, lambda kind: types.none(kind, types.int64, kind.loaded), _set)
define_operator(
    len, SpanType, 1, types.int64, lambda _, builder, __, spans: builder.extract_value(spans[0], 1)
)


@same_type
def subspan[S: "Span[Any]"](emit: Emitter, span: S, start: int, count: int) -> Value:
    """`count` elements from `start`."""
    return make_span(emit, address_of(emit, emit.types[0], span, start, count), count)


def _reinterpret(emit: Emitter, span: Value, itemsize: int) -> Value:
    size = emit.mul(emit.extract_value(span, 1), I64(emit.types[0].itemsize))
    return make_span(emit, emit.extract_value(span, 0), emit.udiv(size, I64(itemsize)))


@instruction(Bytes)
def as_bytes(emit: Emitter, span: Span[Any]) -> Value:
    return _reinterpret(emit, span, 1)


@instruction(Ints)
def as_ints(emit: Emitter, span: Span[Any]) -> Value:
    return _reinterpret(emit, span, 4)


@instruction(Floats)
def as_floats(emit: Emitter, span: Span[Any]) -> Value:
    return _reinterpret(emit, span, 4)


@instruction(Longs)
def as_longs(emit: Emitter, span: Span[Any]) -> Value:
    return _reinterpret(emit, span, 8)


@instruction(Doubles)
def as_doubles(emit: Emitter, span: Span[Any]) -> Value:
    return _reinterpret(emit, span, 8)


@effect
def copy(emit: Emitter, source: Bytes, target: Bytes) -> None:
    """To the start of `target`, which must not overlap the source."""
    size = emit.extract_value(source, 1)
    start = address_of(emit, Bytes.numba_type, target, I64(0), size)
    emit.copy_bytes(emit.extract_value(source, 0), start, size)


def prefetch_at(emit: Emitter, kind: SpanType, span: Value, index: Value) -> None:
    address = emit.gep(emit.extract_value(span, 0), [emit.mul(index, I64(kind.itemsize))])
    emit.call_named("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@effect
def prefetch(emit: Emitter, span: Span[Any], index: int) -> None:
    """Start moving an element into the CPU's cache. Never faults, whatever the address."""
    prefetch_at(emit, emit.types[0], span, index)


@effect
def add_atomically(emit: Emitter, span: Longs, index: int, amount: int) -> None:
    emit.atomic_rmw("add", address_of(emit, emit.types[0], span, index, I64(1), I64), amount, "monotonic")
