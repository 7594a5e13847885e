"""Structs: named fields that Python and compiled code both read and write.

Compiled code holds a struct by its address, so passing one costs a register whatever it holds.
"""

import ctypes
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numba import types
from numba.extending import (
    NativeValue,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

from engine.kernels.compiler import I64, Emitter, Value, declare_fields, numba_type
from engine.kernels.spans import ADDRESS, Span, buffer_of

_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_double}
_CLASSES: dict[str, Any] = {}


class StructType(types.Type):  # type: ignore[misc]
    """Numba's view of a struct. It holds only a name, so that a cached signature can be pickled."""

    @property
    def layout(self) -> Any:
        """The subclass of Struct."""
        return _CLASSES[self.name]

    def field(self, name: str) -> Any:
        """The Numba type of a field, or None if there is no such field."""
        return numba_type(self.layout.field_types.get(name))


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureClass
else:
    _StructureClass = type(ctypes.Structure)


class _StructClass(_StructureClass):
    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        if bases != (ctypes.Structure,):
            cls.field_types = dict(cls.__annotations__)
            cls._fields_ = [(field, _C_TYPES.get(kind, kind)) for field, kind in cls.field_types.items()]
            cls.span_names = {field for field, kind in cls.field_types.items() if issubclass(kind, Span)}
            cls.numba_type = StructType(f"{cls.__module__}.{name}")
            _CLASSES[cls.numba_type.name] = cls
            declare_fields(StructType, cls.field_types, _get_field)


class Struct(ctypes.Structure, metaclass=_StructClass):
    """Subclasses annotate their fields as int, float, a span or another struct. All start as zero.

    A struct inside another is a copy. From Python, give arrays for spans: they are kept alive.
    """

    field_types: ClassVar[dict[str, Any]]
    span_names: ClassVar[set[str]]
    numba_type: ClassVar[StructType]

    def __init__(self, **fields: Any) -> None:
        self.assign(**fields)

    def assign(self, **fields: Any) -> None:
        """Set fields from Python."""
        held = self.__dict__.setdefault("_held", {})
        held.update(fields)
        for name, value in fields.items():
            kind = self.field_types[name]
            setattr(self, name, kind.over(value) if name in self.span_names else value)

    def array(self, name: str) -> np.ndarray:
        """The array that was given for a span."""
        given: np.ndarray = self.__dict__["_held"][name]
        return given


def _field_address(context: Any, builder: Any, kind: StructType, struct: Value, name: str) -> Value:
    address = builder.gep(struct, [I64(getattr(kind.layout, name).offset)])
    field = kind.field(name)
    if isinstance(field, StructType):
        return address
    return builder.bitcast(address, context.get_value_type(field).as_pointer())


def _get_field(context: Any, builder: Any, kind: StructType, struct: Value, name: str) -> Value:
    address = _field_address(context, builder, kind, struct, name)
    return address if isinstance(kind.field(name), StructType) else builder.load(address)


def _set_field(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    kind, given = signature.args
    address, field = _field_address(context, builder, kind, arguments[0], name), kind.field(name)
    if isinstance(field, StructType):
        Emitter(context, builder).copy_bytes(arguments[1], address, I64(ctypes.sizeof(field.layout)))
    else:
        builder.store(context.cast(builder, arguments[1], given, field), address)


def _unbox(kind: StructType, exporter: Value, boxer: Any) -> Any:
    address, _, failed = buffer_of(boxer, exporter)
    return NativeValue(address, is_error=failed)


register_model(StructType)(lambda manager, kind: models.PrimitiveModel(manager, kind, ADDRESS))
lower_getattr_generic(StructType)(_get_field)
lower_setattr_generic(StructType)(_set_field)
unbox(StructType)(_unbox)
