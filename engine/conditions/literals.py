"""Values that are written in a condition or given as parameters. Each is kept as text, and so exactly."""

import datetime
import uuid
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from engine.attributes.types import DECIMAL_DIGITS
from engine.errors import InvalidInputError


class Literal(NamedTuple):
    """A value of a SQL type."""

    type: str
    text: str = ""
    items: tuple[Literal, ...] = ()
    """Of a LIST."""


class Parameters(tuple[tuple[str, Literal], ...]):
    """Names and their values, in a form that can be hashed, and that the caller can no longer change."""


NULL, NO_PARAMETERS = Literal("NULL"), Parameters()

_WHOLE_TYPES = (("INTEGER", 31), ("BIGINT", 63), ("HUGEINT", 127))


def number(text: str) -> Literal:
    """A finite number, in the narrowest type that SQL would give it."""
    value = Decimal(text)
    places = -int(value.as_tuple().exponent)
    if "e" in text.lower() or max(value.adjusted() + 1, 0) + places > DECIMAL_DIGITS + (not places):
        return Literal("DOUBLE", text)
    if places:
        return Literal(f"DECIMAL({DECIMAL_DIGITS},{places})", text)
    whole = int(value)
    return Literal(next((name for name, bits in _WHOLE_TYPES if whole.bit_length() <= bits), "DOUBLE"), text)


def is_number(literal: Literal | None) -> bool:
    """Whether it is one, and not just text that could be read as one."""
    return literal is not None and literal.type.startswith(("DOUBLE", "DECIMAL", *dict(_WHOLE_TYPES)))


def real(value: float) -> Literal:
    """A float. Its shortest digits are what was meant, unless they would change a whole number."""
    if np.isnan(value):
        return NULL
    return Literal("DOUBLE", str(int(value)) if value.is_integer() else repr(value))


def as_float32(literal: Literal) -> Literal:
    """The float32 that prints as this literal, if there is one: 4.7, but not 4.7000001."""
    if literal.type == "LIST":
        return literal._replace(items=tuple(as_float32(item) for item in literal.items))
    if not literal.type.startswith(("DECIMAL", "DOUBLE")):
        return literal
    with np.errstate(all="ignore"):
        nearest = np.float32(float(literal.text))
    # A whole number is meant as it is, though 2**30 prints as 1073741800.
    is_printed = Decimal(np.format_float_scientific(nearest)) == Decimal(literal.text)
    return real(float(nearest)) if is_printed and not float(nearest).is_integer() else literal


def parameters(given: Any) -> Parameters:
    """A user's `params`, checked."""
    if given is None or isinstance(given, Parameters):
        return given or NO_PARAMETERS
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InvalidInputError('params must be a dict from names to values, such as {"year": 1990}.')
    return Parameters((name, _parameter(name, given[name])) for name in sorted(given))


def _parameter(name: str, value: Any) -> Literal:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        value = value.to_pylist()
    if not isinstance(value, list | tuple | range | Set) and not getattr(value, "ndim", 0):
        return _scalar(name, value)
    return Literal("LIST", items=tuple(_scalar(name, item) for item in value))


def _scalar(name: str, value: Any) -> Literal:
    match value:
        case None:
            return NULL
        case str():
            return Literal("VARCHAR", str.__str__(value))
        case bool() | np.bool_():
            return Literal("BOOLEAN", str(value).lower())
        case np.datetime64() | np.timedelta64() | datetime.date() if value != value:
            return NULL
        case np.timedelta64() | datetime.timedelta():
            span = value.to_numpy() if hasattr(value, "to_numpy") else np.timedelta64(value)
            if (whole := span.astype("m8[us]")) == span:
                return Literal("INTERVAL", f"{whole.astype(np.int64)} microseconds")
        case int() | np.integer():
            return number(str(Decimal(int(value))))
        case float() | np.floating():
            return real(float(value))
        case Decimal():
            return number(str(value)) if value.is_finite() else real(float(value))
        case np.datetime64():
            return Literal("TIMESTAMP", str(value + np.timedelta64(0, "s")))
        case datetime.datetime():
            return Literal("TIMESTAMPTZ" if value.tzinfo else "TIMESTAMP", value.isoformat())
        case datetime.date():
            return Literal("DATE", value.isoformat())
        case datetime.time(tzinfo=None):
            return Literal("TIME", value.isoformat())
        case bytes():
            return Literal("BLOB", "".join(f"\\x{byte:02x}" for byte in value))
        case uuid.UUID():
            return Literal("UUID", str(value))
    raise InvalidInputError(
        f"params[{name!r}] holds a value of type {type(value).__name__}, which a condition cannot take. "
        "Give a number, text, bytes, a boolean, a date, a time, a duration in whole microseconds, "
        "a UUID, or a flat list of those."
    )
