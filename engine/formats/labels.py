"""Checks ids, keys and attributes, and gives each its one form."""

from collections.abc import Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.values import EXACT_INTEGERS, Place

if TYPE_CHECKING:
    import pyarrow as pa

_LARGEST_ID = 2**63 - 1


def names_columns(role: str, given: Any, table: bool) -> bool:
    """Whether an argument chooses columns or gives values. Beside an array, a lone key is a value."""
    if role == "attributes":
        listed = isinstance(given, list | tuple | range) and all(isinstance(x, str | Integral) for x in given)
        return listed or isinstance(given, str)
    if table:
        return isinstance(given, str | Integral)
    return role == "ids" and isinstance(given, str)


def as_ids(given: Any, place: Place) -> Array:
    """Ids as int64."""
    if hasattr(given, "compressed") and np.ma.is_masked(given):
        raise bad_id("masked", place(int(np.ma.getmaskarray(given).argmax())))
    ids = np.atleast_1d(given) if not isinstance(given, list | tuple) else _listed_ids(given)
    if ids.ndim != 1 or ids.dtype.kind not in "iufO":
        raise InvalidInputError(
            f"ids must be a list of integers, not {ids.dtype} of shape {ids.shape}. For names, use keys=."
        )
    if ids.dtype.kind == "O":
        good = np.array([isinstance(x, Integral) and 0 <= int(x) <= _LARGEST_ID for x in ids], dtype=bool)
    elif ids.dtype.kind == "f":
        # Beyond this, a float may be the rounded form of another id.
        exact = min(EXACT_INTEGERS, 2 ** (np.finfo(ids.dtype).nmant + 1))
        good = (ids >= 0) & (ids < exact) & (ids == np.floor(ids))
    else:
        good = ids >= 0 if ids.dtype.kind == "i" else ids <= _LARGEST_ID
    if not good.all():
        row = int(good.argmin())
        raise bad_id(ids[row], place(row))
    return np.require(ids, np.int64, ["C", "A", "E"])


def bad_id(value: Any, where: str) -> InvalidInputError:
    return InvalidInputError(
        f"The id in {where} is {value}, but ids are integers from 0 to 2**63 - 1. "
        "For other names, use keys= (--key-column)."
    )


def as_keys(given: Any, place: Place) -> "pa.Array":
    """Keys as Arrow strings."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from engine.formats.frames import arrow_column

    keys = plain(arrow_column(given, "keys"))
    if keys.null_count:
        row = pc.index(keys.is_null(), True).as_py()
        raise InvalidInputError(f"The key in {place(row)} is missing. Give every row a key.")
    if len(keys) and not pa.types.is_string(keys.type):
        raise InvalidInputError(
            f"keys must be strings, not {keys.type}. Convert them, or use ids= for numbers."
        )
    return keys if len(keys) else pa.array([], pa.string())


def as_attributes(given: Any) -> "pa.Table | None":
    """A dict, data frame or Arrow table as an Arrow table, or None if it has no columns."""
    import pyarrow as pa

    from engine.formats.frames import arrow_column, mapping_table

    if isinstance(given, np.ndarray) and given.dtype.names:
        given = {name: given[name] for name in given.dtype.names}
    if isinstance(given, Mapping):
        table = mapping_table(given)
    elif hasattr(given, "iloc") and hasattr(given, "columns"):
        columns = [arrow_column(column, f"attribute {name!r}") for name, column in given.items()]
        table = pa.table(columns, names=[str(name) for name in given.columns])
    elif hasattr(given, "__arrow_c_stream__") and hasattr(given, "schema"):
        table = pa.table(given)
    else:
        raise InvalidInputError(
            f"attributes must be a dict of columns, a table or column names, not {type(given).__name__}."
        )
    return attribute_table(table.column_names, table.columns) if table.num_columns else None


def attribute_table(names: list[str], columns: list[Any]) -> "pa.Table":
    import pyarrow as pa

    if len(set(names)) < len(names):
        raise InvalidInputError(f"Attributes need distinct names, but got {', '.join(names)}. Rename them.")
    return pa.table([plain(column) for column in columns], names=names)


def plain(column: Any) -> Any:
    """Undo encodings that differ between libraries and chunks but mean nothing."""
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        values = column.type.value_type
        if isinstance(values, pa.BaseExtensionType) or pa.types.is_nested(values):
            return column  # Arrow cannot cast to these.
        if pa.types.is_string_view(values):
            values = pa.string()
            column = column.cast(pa.dictionary(column.type.index_type, values))
        column = column.cast(values)
    if pa.types.is_large_string(column.type) or pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    return column


def _listed_ids(given: Any) -> Array:
    # NumPy would round a list that mixes large integers with floats.
    try:
        ids = np.array(given)
    except ValueError:
        raise InvalidInputError("ids must be a flat list of whole numbers.") from None
    if ids.dtype.kind == "f" and np.abs(ids).max(initial=0) >= EXACT_INTEGERS:
        return np.array(given, dtype=object)
    return ids
