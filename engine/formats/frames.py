"""Tables whose columns have types: data frames, Arrow tables, Parquet and Arrow files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.binary import unreadable
from engine.formats.parts import Columns, TablePart, numbered


def table_part(data: Any) -> TablePart:
    """Wrap a table that is in memory."""
    if isinstance(data, np.ndarray):
        return ArrayColumns(data)
    if isinstance(data, Mapping):
        return ArrowPart(mapping_table(data))
    if hasattr(data, "iloc"):
        return PandasPart(data)
    if isinstance(data, pa.RecordBatchReader | pa.Table | pa.RecordBatch):
        return ArrowPart(data)
    if hasattr(data, "collect_batches"):
        raise InvalidInputError(
            "A lazy frame has no rows yet. Pass frame.collect() or frame.collect_batches()."
        )
    if not hasattr(data, "__arrow_c_stream__"):
        raise InvalidInputError(f"A {type(data).__name__} cannot be read. Convert it to an Arrow table.")
    return ArrowPart(pa.table(data))


def arrow_column(values: Any, name: str) -> pa.Array:
    """Convert one column. Rows of a matrix become lists, and a single value becomes one row."""
    if isinstance(values, set | frozenset):
        raise InvalidInputError(
            f"Cannot read {name}: a set has no order. Give a list, in the order of the rows."
        )
    if isinstance(values, Mapping) and not all(isinstance(field, str) for field in values):
        raise InvalidInputError(f'Cannot read {name} from a dict. Give a list, as to_dict("list") does.')
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        values = [values]
    if isinstance(values, np.ndarray):
        if not values.dtype.isnative:
            values = values.astype(values.dtype.newbyteorder("="))
        if values.ndim == 2 and values.shape[1]:
            return pa.FixedSizeListArray.from_arrays(arrow_column(values.reshape(-1), name), values.shape[1])
    try:
        if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
            return contiguous(pa.chunked_array(values))
        return values if isinstance(values, pa.Array) else contiguous(pa.array(values, from_pandas=True))
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"Cannot read {name} ({error}). Give values of one type.") from error


def mapping_table(data: Mapping[Any, Any]) -> pa.Table:
    columns = {str(name): arrow_column(values, f"column {name!r}") for name, values in data.items()}
    if len(columns) < len(data):
        raise InvalidInputError("Two columns have the same name once it is written as text. Rename one.")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column):,}" for name, column in columns.items())
        raise InvalidInputError(f"The columns differ in length: {lengths}. Give one value for each row.")
    return pa.table(columns)


def contiguous(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class _SchemaPart(TablePart):
    """A table that Arrow describes."""

    def _describe(self, schema: pa.Schema) -> None:
        self.names = schema.names
        # pandas saves its index as columns.
        labels = (schema.pandas_metadata or {}).get("index_columns", [])
        self.types = [pa.null() if field.name in labels else field.type for field in schema]

    @staticmethod
    def _slices(tables: Iterable[Any], positions: list[int], batch_rows: int) -> Iterator[Columns]:
        for table in tables:
            for start in range(0, max(1, table.num_rows), batch_rows):
                piece = table.slice(start, batch_rows)
                yield {position: contiguous(piece.column(position)) for position in positions}


class ArrowPart(_SchemaPart):
    """An Arrow table, record batch or stream of batches."""

    def __init__(self, table: Any) -> None:
        self._describe(table.schema)
        self.rows = getattr(table, "num_rows", None)
        self._table = table

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        tables = [self._table] if self.rows is not None else _or_empty(self._table, self._table.schema)
        return self._slices(tables, numbers + others, batch_rows)


class ArrowFilePart(_SchemaPart):
    """An Arrow IPC file or stream, memory-mapped."""

    file: str

    def __init__(self, path: str) -> None:
        self.file = path
        with _reading(path, "Arrow"):
            self._schema = self._open().schema
        self._describe(self._schema)

    def _open(self) -> Any:
        mapped = pa.memory_map(self.file)
        return pa.ipc.open_file(mapped) if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream(mapped)

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        with _reading(self.file, "Arrow"):
            reader = self._open()
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                reader = map(reader.get_batch, range(reader.num_record_batches))
            yield from self._slices(_or_empty(reader, self._schema), numbers + others, batch_rows)


class ParquetPart(_SchemaPart):
    """A Parquet file, read a page at a time however large its row groups are."""

    file: str

    def __init__(self, path: str) -> None:
        self.file = path
        with _reading(path, "Parquet"), self._open() as file:
            self._schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self._describe(self._schema)

    def _open(self) -> Any:
        import pyarrow.parquet as pq

        return pq.ParquetFile(self.file, memory_map=True, pre_buffer=False, page_checksum_verification=True)

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        names = {position: self.names[position] for position in numbers + others}
        if any(self._schema.get_field_index(name) < 0 for name in names.values()):
            raise InvalidInputError(f"{self.file} has several columns of one name. Rename them.")
        with _reading(self.file, "Parquet"), self._open() as file:
            for batch in _or_empty(file.iter_batches(batch_rows, columns=list(names.values())), self._schema):
                yield {position: contiguous(batch.column(name)) for position, name in names.items()}


class PandasPart(TablePart):
    """A pandas frame, converted a slice at a time. A named index counts as further columns."""

    def __init__(self, frame: Any) -> None:
        self.named = list(frame.columns) != list(range(frame.shape[1]))
        self.names = [str(name) for name in frame.columns]
        self._columns = [column for _, column in frame.items()]
        self.types = [self._type(column) for column in self._columns]
        for level, name in enumerate(frame.index.names):
            if name is not None and str(name) not in self.names:
                self.names.append(str(name))
                self._columns.append(frame.index.get_level_values(level).to_series())
                self.types.append(pa.null())
        self.rows: int = len(frame)

    @staticmethod
    def _type(column: Any) -> pa.DataType:
        try:
            if column.dtype == object:
                return pa.infer_type(column.to_numpy(), from_pandas=True)
            return pa.array(column.iloc[:0]).type
        except (pa.ArrowException, TypeError):
            # Reading such a column is an error, but leaving it unused is not.
            return pa.binary()

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        # Converted whole, so that a slice of nothing but None has the column's type too.
        whole = {position: self._convert(position, slice(None)) for position in others}
        for start in range(0, max(1, self.rows), batch_rows):
            rows = slice(start, start + batch_rows)
            batch = {position: self._convert(position, rows) for position in numbers}
            yield batch | {position: column[rows] for position, column in whole.items()}

    def _convert(self, position: int, rows: slice) -> pa.Array:
        column = self._columns[position]
        plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf"
        values = column.to_numpy()[rows] if plain else column.iloc[rows]
        return arrow_column(values, f"column {self.names[position]!r}")


class ArrayColumns(TablePart):
    """A structured array, or a matrix whose columns are chosen by number."""

    def __init__(self, array: Any, file: str | None = None) -> None:
        self._array, self.file = array, file
        self.named = array.dtype.names is not None
        self.names = list(array.dtype.names) if self.named else numbered(array.shape[1])
        self.rows: int = array.shape[0]
        head = array[:0]
        self.types = [self._column(head, position).type for position in range(len(self.names))]

    def _column(self, block: Any, position: int) -> pa.Array:
        name = self.names[position]
        return arrow_column(block[name] if self.named else block[:, position], f"column {name!r}")

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        for start in range(0, max(1, self.rows), batch_rows):
            block = self._array[start : start + batch_rows]
            yield {position: self._column(block, position) for position in numbers + others}


def _or_empty(batches: Iterable[Any], schema: pa.Schema) -> Iterator[Any]:
    """The batches, or one without rows if there are none, which still carries the types."""
    batch = None
    for batch in batches:
        yield batch
    if batch is None:
        yield schema.empty_table()


@contextmanager
def _reading(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise unreadable(path, kind, error) from error
