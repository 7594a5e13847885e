"""Finds the columns of floats that have held no value, and so can still take another type."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from engine.attributes.table import SCAN_BYTES, Table
from engine.attributes.types import without_nan

# Tables never change, and a series of small additions asks the same of them each time.
_vacancies: WeakKeyDictionary[Table, dict[str, bool]] = WeakKeyDictionary()


def reopened(schema: pa.Schema, given: pa.Schema, tables: Iterable[Table]) -> pa.Schema:
    """The schema without the type of floats that were all NaN, where `given` brings another kind of value.

    pandas and NumPy call a column of missing values float64, which says nothing of what it is for.
    """
    names = [
        name
        for name, kind in zip(given.names, given.types, strict=True)
        if not pa.types.is_floating(kind) and not pa.types.is_null(kind)
        if (number := schema.get_field_index(name)) >= 0 and pa.types.is_floating(schema.field(number).type)
    ]
    for table in tables if names else ():
        if not (names := [name for name in names if _is_vacant(table, name)]):
            break
    for name in names:
        schema = schema.set(schema.get_field_index(name), pa.field(name, pa.null()))
    return schema


def _is_vacant(table: Table, name: str) -> bool:
    known = _vacancies.setdefault(table, {})
    if name not in known:
        rows, step = table.rows * (name in table.numbers), SCAN_BYTES // (8 + table.record_bytes) + 1
        pieces = (np.arange(start, min(start + step, rows)) for start in range(0, rows, step))
        values = (table.fetch(piece, [name]).batch(slice(None)).column(0) for piece in pieces)
        known[name] = all(without_nan(each).null_count == len(each) for each in values)
    return known[name]
