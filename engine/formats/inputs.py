"""Turns whatever a caller passes as data into pieces."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.files import FileOptions, open_path
from engine.formats.pieces import LazyArray, Matrix, Piece, Table
from engine.formats.values import EXACT_INTEGERS, FLOAT64, from_tensor, loss_error, widened

# Rows from an iterator wait as Python objects, which take several times the room of an array.
_ROW_BATCH_VALUES = 1 << 18


@dataclass(frozen=True)
class Input:
    """At least one piece. They are a list if they can be read more than once."""

    pieces: list[Piece] | Iterator[Piece]
    rows: int | None = None
    start: int = 0
    """The number of the first row."""

    @property
    def seekable(self) -> bool:
        return isinstance(self.pieces, list) and all(piece.seekable for piece in self.pieces)

    def window(self, start: int, stop: int) -> Input:
        """Some rows of a seekable input. The first piece stays, so that they are read as in the whole."""
        pieces: list[Piece] = []
        end = 0
        for piece in map(copy, self.pieces):
            first, end = end, end + (piece.rows or 0)
            piece.span = range(end - first)[max(start - first, 0) : max(stop - first, 0)]
            if piece.span or not pieces:
                pieces.append(piece)
        return Input(pieces, stop - start, start)


def open_input(data: Any, options: FileOptions) -> Input:
    """Open every file of a list at once, so that a missing one is reported before any work is done."""
    if isinstance(data, Input):
        return data
    if hasattr(data, "read_next_batch"):
        return Input(iter(_pieces_of(data, options) or ()))
    pieces = _pieces_of(data, options)
    if pieces is None:
        if not isinstance(data, Iterable):
            raise InvalidInputError(
                f"A value of type {type(data).__name__} is not rows. "
                "Give an (n, d) array, a table, a path, or an iterable of those."
            )
        if not isinstance(data, list | tuple):
            return Input(_with_rows(_chained(iter(data), options), options))
        pieces = list(_chained(iter(data), options))
    if len(pieces) != 1:
        pieces = list(_with_rows(iter(pieces), options))
        if tables := [piece for piece in pieces if isinstance(piece, Table)]:
            from engine.formats.datasets import unify_types

            unify_types(tables)
    counts = [piece.rows for piece in pieces if piece.rows is not None]
    return Input(pieces, sum(counts) if len(counts) == len(pieces) else None)


def _with_rows(pieces: Iterator[Piece], options: FileOptions) -> Iterator[Piece]:
    """Leave out tables without rows, whose columns and types mean little, unless there is nothing else."""
    empty: Piece | None = None
    found = False
    for piece in pieces:
        if isinstance(piece, Table) and (piece.rows == 0 or (not found and piece.is_empty())):
            empty = empty or piece
        else:
            found = True
            yield piece
    if not found:
        if empty is None and options.dimensions is None:
            raise InvalidInputError("The input is empty. For an empty index, give a (0, d) array.")
        yield empty or Matrix(np.empty((0, options.dimensions or 0)))


def _chained(items: Iterator[Any], options: FileOptions) -> Iterator[Piece]:
    """The pieces of a sequence of rows, or of a sequence of inputs."""
    head = list(islice(items, 1))
    items = chain(head, items)
    if head and _is_row(head[0]):
        # A generator may fill the same buffer for every row.
        rows = (row.copy() if hasattr(row, "copy") else row for row in map(from_tensor, items))
        start, width = 0, len(head[0])
        while batch := list(islice(rows, max(1, _ROW_BATCH_VALUES // max(1, width)))):
            yield _listed_rows(batch, start, width, options)
            start += len(batch)
        return
    for item in items:
        pieces = _pieces_of(item, replace(options, dimensions=None)) or [Matrix(_as_array(item))]
        yield from pieces
        if isinstance(first := pieces[0], Table) and first.named and not options.text.get("known_names"):
            options = replace(options, text=options.text | {"known_names": first.names})


def _pieces_of(data: Any, options: FileOptions) -> list[Piece] | None:
    """The pieces of one array, table or path. None for a sequence of those, or an iterator."""
    if isinstance(data, str | os.PathLike):
        return open_path(os.fspath(data), options)
    if options.dimensions and _has_fields(data) and not _holds_rows(data.to_numpy()):
        data = dict(data.items())
    elif options.dimensions and hasattr(data, "_fields") and data and np.isscalar(data[0]):
        data = [data]
    if _is_table(data):
        from engine.formats.frames import open_table

        return [open_table(data)]
    if hasattr(data, "toarray") or "sparse" in str(getattr(data, "layout", "")):
        raise InvalidInputError("Rows must be dense, not sparse. Convert them with .toarray(), or in chunks.")
    if isinstance(data, bytes | Set):
        raise InvalidInputError(f"Rows cannot be given as {type(data).__name__}. Give an (n, d) array.")
    if isinstance(data, list | tuple | range):
        if data and not isinstance(data, range) and _is_row(data[0]):
            return [_listed_rows(data, 0, len(data[0]), options)]
        if not data or not (data[0] is None or np.isscalar(data[0])) or isinstance(data[0], str):
            return None
    elif not hasattr(data, "__array__") and not isinstance(data, memoryview):
        return None
    shape, dtype = tuple(getattr(data, "shape", ())), getattr(data, "dtype", None)
    if len(shape) == 2 and hasattr(data, "detach"):
        array: Any = LazyArray(shape, from_tensor(data[:0]).dtype, lambda rows: from_tensor(data[rows]))
    elif len(shape) == 2 and isinstance(dtype, np.dtype) and widened(dtype).kind in "biuf":
        array = data  # It may be on disk, as with HDF5 or Zarr.
    elif len(shape) == 1 and _holds_rows(values := np.asarray(from_tensor(data))):
        return [_listed_rows(values, 0, len(values[0]), options)]
    else:
        array = _as_array(from_tensor(data))
    if len(array.shape) == 1 and options.dimensions is not None:
        array = array.reshape(1, -1) if array.size else array.reshape(0, options.dimensions)
    return [Matrix(array)]


def _is_table(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, Mapping) or hasattr(data, "collect_batches") or hasattr(data, "column_names"):
        return True
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(data, arrow.Array | arrow.ChunkedArray):
        return hasattr(getattr(data.type, "storage_type", data.type), "value_field")
    return hasattr(data, "__arrow_c_stream__") and (
        hasattr(data, "columns") or hasattr(data, "read_next_batch")
    )


def _is_row(item: Any) -> bool:
    if isinstance(item, list | tuple | range):
        return not item or not hasattr(item[0], "__len__") or isinstance(item[0], str)
    return len(getattr(item, "shape", ())) == 1 and not _is_table(item)


def _has_fields(data: Any) -> bool:
    """Whether this is a pandas Series with a name for each value, such as one row of a frame."""
    is_series = hasattr(data, "iloc") and data.ndim == 1
    return bool(is_series and data.index.inferred_type == "string" and data.index.is_unique)


def _holds_rows(values: Array) -> bool:
    return values.dtype == object and len(values) > 0 and _is_row(values[0])


def _listed_rows(rows: Any, start: int, width: int, options: FileOptions) -> Piece:
    """A sequence of rows, the first of which has the number `start`."""
    if _has_fields(rows[0]):
        from engine.formats.frames import open_table

        if not all(map(_has_fields, rows)):
            raise InvalidInputError("Only some rows name their fields. Give all as Series, or none.")
        return open_table(sys.modules["pandas"].DataFrame(list(rows)))
    if hasattr(rows[0], "iloc") and (labels := rows[0].index).is_unique:
        rows = [
            row.loc[labels] if hasattr(row, "iloc") and set(row.index) == set(labels) else row for row in rows
        ]
    if fields := getattr(rows[0], "_fields", None):  # named tuples
        rows, known = [_in_order(row, fields) for row in rows], set(options.text.get("known_names", ()))
        # They are a table if they name the index's coordinates, or start with pandas' index.
        if (fields[0] == "Index" or set() < known <= set(fields)) and set(map(len, rows)) == {len(fields)}:
            from engine.formats.frames import Frame

            return Frame(zip(fields, zip(*rows, strict=True), strict=True))
    if hasattr(rows[0], "detach"):
        rows = [from_tensor(row) for row in rows]
    kinds = {getattr(row, "dtype", FLOAT64) for row in rows}
    if not all(isinstance(kind, np.dtype) for kind in kinds):
        kinds = {np.asarray(row).dtype for row in rows}
    dtype = np.result_type(*(kind if kind.kind in "biuf" else FLOAT64 for kind in map(widened, kinds)))
    return Matrix(
        LazyArray((len(rows), width), dtype, lambda at: _as_array(list(rows[at]), start + at.start, width))
    )


def _in_order(row: Any, fields: tuple[str, ...]) -> Any:
    own = getattr(row, "_fields", fields)
    return [getattr(row, name) for name in fields] if own != fields and set(own) == set(fields) else row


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


def _as_array(data: Any, start: int = 0, width: int | None = None) -> Array:
    """Convert rows that are in memory. `start` is the number of the first, for messages."""
    if np.ma.isMaskedArray(data):
        return data
    listed = isinstance(data, list | tuple)
    try:
        if listed and np.ma.MaskedArray in set(map(type, data)):
            return np.ma.stack(data)
        array = np.asarray(data)
    except ValueError:
        raise _row_error(data, start, width) from None
    if array.dtype.kind in "US" or (width is not None and array.shape[1:] != (width,)):
        raise _row_error(data, start, width)
    if array.dtype == object:
        data, listed = array.tolist(), True
        try:
            array = np.array(data, dtype=np.float64)
        except TypeError, ValueError, OverflowError:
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
        except TypeError, ValueError, OverflowError:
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
