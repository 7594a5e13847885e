"""Tables in memory: dicts, data frames, Arrow tables and streams, and arrays read as columns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.arrow import ARRAYS, REFUSALS, arrow_column, is_vector, plain, sequence
from engine.formats.pieces import Batches, LazyArray, Table, Wanted
from engine.formats.values import from_tensor, widened

# A column's size is judged from up to this many runs of this many rows, spread evenly over it.
_SAMPLE = 16
# Runs lie at least this far apart, since each takes as long to judge as some hundreds of rows take to read.
_LEAST_STRIDE = 512


class Column:
    """One column of any library. Numbers, text and vectors are converted a slice at a time."""

    def __init__(self, values: Any, name: str) -> None:
        self._name, self._values = name, values if hasattr(values, "iloc") else sequence(values, name)
        try:
            self.type = self._find_type()
        except REFUSALS:
            self.type = pa.binary()  # Reading such a column is an error, but leaving it unused is not.

    def __len__(self) -> int:
        return len(self._values)

    def _find_type(self) -> pa.DataType:
        values = self._values = sequence(self._values, self._name)
        if isinstance(values, ARRAYS):
            return values.type
        if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind != "O":
            return arrow_column(np.empty((0, *values.shape[1:]), dtype), self._name).type
        first = values[0] if isinstance(values, list | np.ndarray) and len(values) else None
        if hasattr(first, "detach") or (
            isinstance(first, np.ndarray) and widened(first.dtype) != first.dtype
        ):
            rows = map(from_tensor, values)  # Arrow reads neither tensors nor bfloat16.
            values = self._values = [
                np.asarray(r, widened(r.dtype)) if hasattr(r, "dtype") else r for r in rows
            ]
        if len(values) > 2 * _LEAST_STRIDE and not isinstance(values, LazyArray):
            kind = pa.infer_type(values, from_pandas=True)
            if kind == pa.string() or is_vector(kind):
                return kind
        # Any value can change the type of the others.
        self._values = arrow_column(values[:], self._name)
        return self._values.type

    def __getitem__(self, rows: slice) -> pa.Array:
        if isinstance(self._values, pa.Array):
            return self._values if rows == slice(0, len(self._values)) else self._values[rows]
        column, kind = arrow_column(self._values[rows], self._name), self.type
        return (
            column if column.type == kind or len(column) > column.null_count else pa.nulls(len(column), kind)
        )

    def row_bytes(self) -> int:
        """About the most that a row takes once it is read."""
        kind, values = self.type, self._values
        if len(values) < 2 or pa.types.is_primitive(kind):
            return 8
        if pa.types.is_fixed_size_list(kind) and is_vector(kind):
            return int(8 * max(1, kind.list_size))
        if isinstance(values, LazyArray):
            return max(8, values.dtype.itemsize) * int(np.prod(values.shape[1:]))
        sizes = []
        for start in range(0, len(values), max(_LEAST_STRIDE, len(values) // _SAMPLE)):
            run = self[start : start + _SAMPLE]
            size = (
                8 * len(getattr(run, "storage", run).flatten()) if is_vector(run.type) else plain(run).nbytes
            )
            sizes.append(size // len(run))
        return int(max(8, *sizes))


class Frame(Table):
    """Columns side by side. Those of a file may differ in length, as long as the ones that are read agree."""

    def __init__(
        self, columns: Iterable[tuple[Any, Any]], file: str | None = None, schema: Any = None
    ) -> None:
        pairs, self.file = list(columns), file
        self.columns = [Column(values, f"column {name!r}") for name, values in pairs]
        self.describe([str(name) for name, _ in pairs], [column.type for column in self.columns], schema)
        if file is None or len(set(map(len, self.columns))) < 2:
            self.rows = self._length(range(len(pairs)))

    def _length(self, positions: Iterable[int]) -> int:
        lengths = {position: len(self.columns[position]) for position in positions}
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{self.names[position]!r} has {rows:,}" for position, rows in lengths.items())
            raise InvalidInputError(f"The columns differ in length: {found}. Give one value for each row.")
        return max(lengths.values(), default=0)

    def read(self, wanted: Wanted, most_rows: int, most_bytes: int) -> Batches:
        self.rows = self._length(position for position, _ in wanted)
        columns = [self.columns[position] for position, _ in wanted]
        step = min(most_rows, most_bytes // sum(column.row_bytes() for column in columns))
        return ([column[rows] for column in columns] for rows in self.slices(step))


class Stream(Table):
    """Arrow tables or record batches, one after the other. `batches` starts a pass over them."""

    def __init__(
        self, schema: pa.Schema, batches: Callable[[], Iterable[Any]], file: str | None = None
    ) -> None:
        self._schema, self._batches, self.file = schema, batches, file
        self.describe(schema.names, schema.types, schema)

    def read(self, wanted: Wanted, most_rows: int, most_bytes: int) -> Batches:
        batch = None
        for batch in self._batches():
            frame = Frame((self.names[position], batch.column(position)) for position, _ in wanted)
            yield from frame.read(list(enumerate(frame.types)), most_rows, most_bytes)
        if batch is None:
            yield [pa.nulls(0, self._schema.field(position).type) for position, _ in wanted]


class ArrayColumns(Table):
    """A structured array, or a matrix whose columns are chosen by number."""

    def __init__(self, array: Any, file: str | None = None, seekable: bool = False) -> None:
        self._array, self.file, self.seekable = array, file, seekable
        self.rows, self.named = array.shape[0], array.dtype.names is not None
        self.names = list(array.dtype.names or map(str, range(1, array.shape[1] + 1)))
        head = np.empty((0, *array.shape[1:]), array.dtype)
        self.describe(self.names, [self._column(head, position).type for position in range(len(self.names))])
        self._row_bytes = array.dtype.itemsize * int(np.prod(array.shape[1:]))

    def _column(self, some: Any, position: int) -> pa.Array:
        name = self.names[position]
        return arrow_column(some[name] if self.named else some[:, position], f"column {name!r}")

    def read(self, wanted: Wanted, most_rows: int, most_bytes: int) -> Batches:
        for rows in self.slices(min(most_rows, most_bytes // self._row_bytes)):
            some = self._array[rows]
            yield [self._column(some, position) for position, _ in wanted]


def open_table(data: Any) -> Table:
    if isinstance(data, np.ndarray):
        return ArrayColumns(data)
    if isinstance(data, pa.RecordBatchReader):
        return Stream(data.schema, lambda: data)
    if isinstance(data, ARRAYS):
        vectors = Frame([("1", data)])
        vectors.named = False
        return vectors
    return open_frame(data, with_index=True)


def open_frame(data: Any, with_index: bool) -> Frame:
    """With `with_index`, the named levels of pandas' index count as further columns."""
    if isinstance(data, np.ndarray):
        data = {name: data[name] for name in data.dtype.names or ()}
    if isinstance(data, Mapping):
        if len(set(map(str, data))) < len(data):
            raise InvalidInputError("Two columns have the same name once it is written as text. Rename one.")
        return Frame(data.items())
    if hasattr(data, "iloc"):
        taken = set(map(str, data.columns))
        levels = [
            name for name in data.index.names if with_index and name is not None and str(name) not in taken
        ]
        frame = Frame(
            [*data.items(), *((name, data.index.get_level_values(name).to_series()) for name in levels)]
        )
        frame.named = list(data.columns) != list(range(data.shape[1]))
        frame.row_labels.update(range(data.shape[1], len(frame.names)))
        return frame
    if hasattr(data, "collect_batches"):
        raise InvalidInputError(
            "A lazy frame has no rows yet. Pass frame.collect() or frame.collect_batches()."
        )
    if not hasattr(data, "__arrow_c_stream__"):
        raise InvalidInputError(f"A {type(data).__name__} cannot be read. Convert it to an Arrow table.")
    table = data if isinstance(data, pa.Table | pa.RecordBatch) else pa.table(data)
    return Frame(zip(table.column_names, table.columns, strict=True), schema=table.schema)
