"""Any library's column as an Arrow array, with no value changed on the way."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from engine.attributes.types import converted, stored_type
from engine.errors import InvalidInputError
from engine.formats.values import FLOAT64, from_tensor, widened

REFUSALS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, TypeError, ValueError, OverflowError)
"""What Arrow raises for values that it cannot convert."""

ARRAYS = (pa.Array, pa.ChunkedArray)
_TIMES = re.compile("date32|timestamp")


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def is_vector(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    is_list = kind.num_fields == 1 and pa.types.is_list(stored_type(kind))
    return is_list and (is_number(kind.value_type) or pa.types.is_null(kind.value_type))


def contiguous(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def plain(column: Any) -> Any:
    """Undo the encodings of text and categories, which differ between libraries and chunks."""
    if pa.types.is_string(column.type):
        return column
    kind = stored_type(column.type)
    encoded = kind != column.type and (pa.types.is_dictionary(column.type) or kind == pa.string())
    return converted(contiguous(column), kind) if encoded else column


def sequence(values: Any, name: str) -> Any:
    """A column's values as something with a length and slices. A single value becomes one row."""
    if type(values) is list or isinstance(values, ARRAYS):
        return values
    if isinstance(values, set | frozenset):
        raise InvalidInputError(
            f"Cannot read {name}: a set has no order. Give a list, in the order of the rows."
        )
    if isinstance(values, Mapping) and not all(isinstance(field, str) for field in values):
        raise InvalidInputError(f'Cannot read {name} from a dict. Give a list, as to_dict("list") does.')
    values = from_tensor(values)
    if hasattr(values, "isna"):  # from pandas, whose own types NumPy would spoil
        is_numpy = isinstance(getattr(values, "dtype", FLOAT64), np.dtype)
        return values.to_numpy() if is_numpy else _converted(values, name)
    if hasattr(values, "__arrow_c_stream__"):
        return pa.chunked_array(values)
    if hasattr(values, "shape"):
        return values if values.shape else np.reshape(values, 1)
    is_single = isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__")
    return [values] if is_single else list(values)


def arrow_column(values: Any, name: str) -> pa.Array:
    """Convert one column. Rows of a matrix become lists."""
    values = sequence(values, name)
    if isinstance(values, ARRAYS):
        return contiguous(values)
    if hasattr(values, "shape"):
        values = np.asanyarray(values)
        kind = widened(values.dtype)
        values = values.astype(kind if kind.isnative else kind.newbyteorder("="), copy=False)
        if kind.kind in "US" and values.size:
            values = values.astype(object)  # Arrow would cut text at a NUL.
        if values.ndim == 2 and values.shape[1]:
            return pa.FixedSizeListArray.from_arrays(arrow_column(values.reshape(-1), name), values.shape[1])
    return _converted(values, name)


def _converted(values: Any, name: str) -> pa.Array:
    are_objects = type(values) is list or getattr(values, "dtype", None) == np.dtype(object)
    try:
        try:
            column = pa.array(values, from_pandas=True)
        except pa.ArrowTypeError:  # such as a date after a datetime
            if not are_objects:
                raise
        else:
            kind = column.type
            may_hold_times = _TIMES.search(str(kind)) if kind.num_fields else pa.types.is_temporal(kind)
            if not (are_objects and may_hold_times):
                return contiguous(column)
        return contiguous(_with_times(values))
    except REFUSALS as error:
        raise InvalidInputError(f"Cannot read {name} ({error}). Give values of one type.") from error


def _with_times(values: Any) -> Any:
    """Arrow gives a whole column the type of its first date, which would drop later times and zones."""
    forms: dict[str, set[str]] = defaultdict(set)

    def note(value: Any, field: str) -> None:
        if isinstance(value, date) and value == value:
            forms[field].add("date" if type(value) is date else "zoned" if value.tzinfo else "time")  # type: ignore[attr-defined]
        elif isinstance(value, int):
            forms[field].add("integer")
        elif isinstance(value, time) and value.tzinfo:
            raise ValueError("a time of day cannot keep its zone")
        elif isinstance(value, time | timedelta):
            forms[field].add("duration")
        if getattr(value, "nanosecond", 0) > 0 or getattr(value, "nanoseconds", 0) > 0:
            forms[field].add("nanoseconds")

    def as_time(value: Any, field: str) -> Any:
        return datetime.combine(value, time()) if type(value) is date and "time" in forms[field] else value

    _each_leaf(list(values), note)
    if any("zoned" in found and found & {"date", "time"} for found in forms.values()):
        raise ValueError("only some of its dates and times have a time zone")
    if any(found > {"integer"} for found in forms.values()):
        raise ValueError("it has integers among times")
    if any({"date", "time"} <= found for found in forms.values()):
        values = _each_leaf(list(values), as_time)
    column = pa.array(values, from_pandas=True)
    if "nanoseconds" in forms[""]:
        finest = pa.duration("ns") if "duration" in forms[""] else pa.timestamp("ns", column.type.tz)
        return pa.array(values, finest, from_pandas=True)
    return column


def _each_leaf(value: Any, change: Callable[[Any, str], Any], field: str = "") -> Any:
    if isinstance(value, list | tuple):
        return [_each_leaf(item, change, field) for item in value]
    if isinstance(value, dict):
        return {name: _each_leaf(item, change, f"{field}.{name}") for name, item in value.items()}
    return change(value, field)
