"""Reads a table by its plan: coordinates as a matrix, and labels in their final form."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.errors import InvalidInputError
from engine.formats import cells
from engine.formats.chunk import Array
from engine.formats.columns import ColumnPlan, is_list, is_number
from engine.formats.labels import as_ids, as_keys, attribute_table, bad_id, plain
from engine.formats.parts import Columns
from engine.formats.values import FLOAT64, STORED, Place, convert

_LABEL_BYTES = 32


class TableReader:
    """Reads one table. `types` has every attribute's name, and its type if it comes from text."""

    def __init__(self, plan: ColumnPlan, types: dict[str, str], dimensions: int | None) -> None:
        self._plan, self._part, self._types = plan, plan.part, types
        self._text = plan.part.decimal is not None
        kinds = [plan.part.types[position] for position in plan.coordinates]
        self._vectors = len(kinds) == 1 and is_list(kinds[0])
        self._width = len(kinds)
        if self._vectors:
            kind = getattr(kinds[0], "storage_type", kinds[0])
            self._width, kinds = getattr(kind, "list_size", 0), [kind.value_type]
        self._empty_width = dimensions or 0
        found = {_numpy_type(kind) for kind in set(kinds)}
        self.dtype = found.pop() if len(found) == 1 and found <= STORED and not self._text else FLOAT64

    def batches(self, chunk_bytes: int) -> Iterator[Columns]:
        plan = self._plan
        if not self._width:
            self._width = self._first_length()
        row_bytes = 8 * max(1, self._width) + _LABEL_BYTES * len(plan.label_positions)
        batch_rows = max(1, chunk_bytes // row_bytes)
        numbers = sorted(set(plan.coordinates) - set(plan.label_positions))
        return self._part.batches(numbers, plan.label_positions, batch_rows)

    def _first_length(self) -> int:
        """The length of the first vector, which lists do not state in their type."""
        if self._part.rows is None and self._part.file is None:
            return 0
        for batch in self._part.batches(self._plan.coordinates, [], 16):
            if length := _length(batch[self._plan.coordinates[0]]):
                return length
        return 0

    def matrix(self, batch: Columns, place: Place, exact: bool) -> Array:
        """The coordinates, with NaN where one is missing."""
        positions = self._plan.coordinates
        if self._vectors:
            return self._list_matrix(batch[positions[0]], place)
        columns = [batch[position] for position in positions]
        if len(columns[0]) and (floats := self._floats(columns)) is not None:
            return floats
        arrays = [self._numbers(batch[position], position, place) for position in positions]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [convert(array[:, None], FLOAT64, exact, place)[:, 0] for array in arrays]
        return np.array(arrays).T

    def _floats(self, columns: list[pa.Array]) -> Array | None:
        """The usual cases, with few calls for each column: floats of one type, or text of plain numbers."""
        kind = columns[0].type
        if not all(column.type == kind for column in columns):
            return None
        if kind == pa.string() and self._part.decimal == ".":
            try:
                values: Array = pa.concat_arrays(columns).cast(pa.float64()).to_numpy()
            except pa.ArrowInvalid:
                return None
            return values.reshape(len(columns), -1).T
        if kind not in (pa.float32(), pa.float64()):
            return None
        batch = pa.RecordBatch.from_arrays(columns, names=[""] * len(columns))
        matrix: Array = batch.to_tensor(null_to_nan=True).to_numpy()
        return matrix

    def _numbers(self, column: pa.Array, position: int, place: Place) -> Array:
        name = self._part.names[position]
        if self._part.decimal and pa.types.is_string(column.type):
            column = cells.parse_numbers(column, self._part.decimal, lambda i: f"{place(i)}, column {name!r}")
        elif not (is_number(column.type) or column.type in (pa.bool_(), pa.null())):
            raise InvalidInputError(
                f"Column {name!r} holds {column.type}, not numbers. Convert it, or leave it out of columns=."
            )
        return _to_numpy(column, 1, place)

    def _list_matrix(self, column: pa.Array, place: Place) -> Array:
        column = getattr(column, "storage", column)
        width = self._width = self._width or _length(column)
        if not width:
            return np.full((len(column), self._empty_width), np.nan)
        present = np.flatnonzero(column.is_valid()) if column.null_count else None
        if not pa.types.is_fixed_size_list(column.type):
            lengths = pc.list_value_length(column)
            row = pc.index(pc.not_equal(lengths, width), True).as_py()
            if row >= 0:
                raise InvalidInputError(
                    f"The vector in {place(row)} has {lengths[row]} values, but those before it have {width}."
                )
        if present is None:
            return _to_numpy(column.flatten(), width, place).reshape(-1, width)
        values = _to_numpy(column.flatten(), width, lambda i: place(int(present[i]))).reshape(-1, width)
        matrix = np.full((len(column), width), np.nan)
        matrix[present] = convert(values, FLOAT64, True, lambda i: place(int(present[i])))
        return matrix

    def labels(self, batch: Columns, place: Place, kept: Array | None) -> dict[str, Any]:
        """The ids, keys and attributes that are columns, of the rows in `kept` (None for all)."""
        found: dict[str, Any] = {}
        for role, positions in self._plan.labels.items():
            columns = [plain(batch[position]) for position in positions]
            if kept is not None:
                columns = [column.take(kept) for column in columns]
            if role == "ids":
                found[role] = self._ids(columns[0], place)
            elif role == "keys":
                keys = cells.parse_text(columns[0]) if self._text else columns[0]
                found[role] = as_keys(
                    keys.cast(pa.string()) if pa.types.is_integer(keys.type) else keys, place
                )
            else:
                names = list(self._types)
                if decimal := self._part.decimal:
                    pairs = zip(names, columns, strict=True)
                    columns = [cells.parse(column, self._types[name], decimal) for name, column in pairs]
                found[role] = attribute_table(names, columns)
        return found

    def _ids(self, column: pa.Array, place: Place) -> Array:
        if self._text:
            return as_ids(cells.parse_ids(column, place), place)
        if column.null_count:
            raise bad_id("missing", place(pc.index(column.is_null(), True).as_py()))
        return as_ids(column.to_numpy(zero_copy_only=False), place)


def _length(column: pa.Array) -> int:
    lengths = pc.list_value_length(getattr(column, "storage", column)).drop_null()
    return int(lengths[0].as_py()) if len(lengths) else 0


def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        dtype: np.dtype[Any] = np.dtype(kind.to_pandas_dtype())
        return dtype
    return FLOAT64


def _to_numpy(values: pa.Array, width: int, place: Place) -> Array:
    """Numbers with NaN for nulls. `width` values make a row."""
    if pa.types.is_integer(values.type) and values.null_count:
        # Arrow would round large integers on the way to floats.
        whole = values.fill_null(0).to_numpy().reshape(-1, width)
        floats = convert(whole, FLOAT64, True, place).reshape(-1)
        return np.where(values.is_null().to_numpy(zero_copy_only=False), np.nan, floats)
    if pa.types.is_decimal(values.type):
        # Through text, since Arrow's direct cast does not always give the nearest float.
        values = values.cast(pa.string())
    if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type)):
        values = values.cast(pa.float64())
    result: Array = values.to_numpy(zero_copy_only=False)
    return result
