"""Turns whatever a caller passes as data into parts."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.files import FileOptions, open_file
from engine.formats.parts import ArrayPart, Part
from engine.formats.values import EXACT_INTEGERS, FLOAT64, loss_error

_ROW_BATCH_VALUES = 1 << 18
_NOTHING = object()


@dataclass
class Input:
    """Data whose parts can be listed, once if it is an iterator and otherwise again and again."""

    data: Any
    dimensions: int | None
    options: FileOptions

    def __post_init__(self) -> None:
        self.data = _unwrapped(self.data, self.dimensions)
        self._whole = _single_part(self.data, self.dimensions, self.options)
        self.rows = self._whole.rows if self._whole else None
        self.repeatable = isinstance(self.data, list | tuple) or (
            self._whole is not None and not hasattr(self.data, "read_next_batch")
        )
        if self._whole is None and not isinstance(self.data, Iterable):
            raise InvalidInputError(
                f"A value of type {type(self.data).__name__} is not rows. "
                "Give an (n, d) array, a table, a path, or an iterable of those."
            )
        if self._whole is None and self.repeatable:
            self.rows = self._count_rows()

    def parts(self) -> Iterator[Part]:
        if self._whole is not None:
            yield self._whole
            return
        items = iter(self.data)
        first: Any = next(items, _NOTHING)
        if first is _NOTHING:
            if self.dimensions is None:
                raise InvalidInputError("The input is empty. For an empty index, give a (0, d) array.")
            yield ArrayPart(np.empty((0, self.dimensions)))
        elif _is_row(first):
            yield from _batched_rows(chain([first], items), len(first))
        else:
            for item in chain([first], items):
                yield self._item_part(item)

    def _item_part(self, item: Any) -> Part:
        return _single_part(item, None, self.options) or ArrayPart(_as_array(item))

    def _count_rows(self) -> int | None:
        if not self.data or _is_row(self.data[0]):
            return len(self.data)
        # Opening every file now also reports a missing one before any work is done.
        counts = [self._item_part(item).rows for item in self.data]
        return None if None in counts else sum(count or 0 for count in counts)


def small_numbers(data: list[Any]) -> Any:
    """A list of Python numbers, or of lists of them, as float64 if that is plainly exact; else the list."""
    first = data[0][0] if type(data[0]) is list and data[0] else data[0]
    if type(first) not in (float, int):
        return data
    try:
        array = np.array(data)
    except ValueError:
        return data
    if array.dtype.kind not in "if":
        return data
    array = array.astype(FLOAT64, copy=False)
    return array if np.abs(array).max() < EXACT_INTEGERS else data


def _unwrapped(data: Any, dimensions: int | None) -> Any:
    """A series of vectors as a list of rows, and one row of a pandas frame as a table, to keep its names."""
    series = hasattr(data, "__array__") and hasattr(data, "__len__") and getattr(data, "ndim", 1) == 1
    if not series or _is_table(data) or len(getattr(data, "shape", (0,))) != 1:
        return data
    values = np.asarray(data)
    if (
        values.dtype == object
        and len(values)
        and hasattr(values[0], "__len__")
        and not isinstance(values[0], str)
    ):
        return list(values)
    if dimensions and hasattr(data, "iloc") and data.index.inferred_type == "string" and data.index.is_unique:
        return dict(data.items())
    return data


def _single_part(data: Any, dimensions: int | None, options: FileOptions) -> Part | None:
    """The one part that `data` is, or None if it is a sequence of rows or parts."""
    if isinstance(data, str | os.PathLike):
        return open_file(os.fspath(data), options, dimensions)
    if _is_table(data):
        from engine.formats.frames import table_part

        return table_part(data)
    if hasattr(data, "toarray"):
        raise InvalidInputError("Rows must be dense, not sparse. Convert them with .toarray(), or in chunks.")
    if isinstance(data, bytes | set | frozenset):
        raise InvalidInputError(f"Rows cannot be given as {type(data).__name__}. Give an (n, d) array.")
    if isinstance(data, list | tuple | range):
        if not data or not (data[0] is None or np.isscalar(data[0])) or isinstance(data[0], str):
            return None
    elif not hasattr(data, "__array__") and not isinstance(data, memoryview):
        return None
    # Sliceable arrays (HDF5, Zarr) are read by the block rather than converted whole.
    lazy = isinstance(getattr(data, "dtype", None), np.dtype) and data.dtype.kind in "biuf"
    array = data if lazy and len(getattr(data, "shape", ())) == 2 else _as_array(data)
    if len(array.shape) == 1 and dimensions is not None:
        array = array.reshape(1, -1) if array.size else array.reshape(0, dimensions)
    return ArrayPart(array)


def _is_table(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, Mapping) or hasattr(data, "collect_batches") or hasattr(data, "column_names"):
        return True
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(data, arrow.RecordBatchReader):
        return True
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def _is_row(item: Any) -> bool:
    if isinstance(item, list | tuple | range):
        return not item or not hasattr(item[0], "__len__") or isinstance(item[0], str)
    return len(getattr(item, "shape", ())) == 1 and not _is_table(item)


def _batched_rows(rows: Iterator[Any], width: int) -> Iterator[Part]:
    # A generator may fill the same buffer for every row.
    copies = (row.copy() if isinstance(row, np.ndarray | list) else row for row in rows)
    start = 0
    while batch := list(islice(copies, max(1, _ROW_BATCH_VALUES // max(1, width)))):
        yield ArrayPart(_as_array(batch, start, width))
        start += len(batch)


def _as_array(data: Any, start: int = 0, width: int | None = None) -> Array:
    """Convert rows that are in memory. `start` is the number of the first, for messages."""
    if np.ma.isMaskedArray(data):
        return data
    listed = isinstance(data, list | tuple)
    if listed and data and np.ma.isMaskedArray(data[0]):
        return np.ma.stack(data)
    try:
        array = np.asarray(data)
    except ValueError:
        raise _row_error(data, start, width) from None
    if array.dtype.kind in "US" or (width is not None and array.shape[1:] != (width,)):
        raise _row_error(data, start, width)
    if array.dtype == object:
        data, listed = array.tolist(), True
        try:
            array = np.array(data, dtype=np.float64)
        except (TypeError, ValueError, OverflowError):
            raise _row_error(data, start, width) from None
    if listed and array.dtype == FLOAT64 and array.ndim in (1, 2):
        # Beside floats, NumPy rounds large integers without a word.
        for index in np.argwhere(np.abs(array) >= EXACT_INTEGERS).tolist():
            row = index[0] if array.ndim == 2 else 0
            value = list(data[row] if array.ndim == 2 else data)[index[-1]]
            if isinstance(value, int | np.integer) and int(value) != float(value):
                raise loss_error(value, FLOAT64, f"row {start + row}")
    return array


def _row_error(data: Any, start: int, width: int | None) -> InvalidInputError:
    """Find the row that keeps `data` from being an array of numbers."""
    for number, row in enumerate(data if np.iterable(data) else (), start):
        try:
            values = np.asarray(row)
            numeric = values.dtype.kind not in "US" and values.astype(np.float64).ndim == 1
        except (TypeError, ValueError, OverflowError):
            numeric = False
        if not numeric:
            return InvalidInputError(f"Expected a list of numbers in row {number}, but got {row!r:.60}.")
        width = len(values) if width is None else width
        if len(values) != width:
            return InvalidInputError(
                f"There are {len(values)} values in row {number}, but {width} in the rows before it. "
                "Give rows of one length."
            )
    return InvalidInputError(f"Expected rows of numbers, but got {data!r:.60}.")
