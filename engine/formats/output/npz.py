"""Tables as NumPy archives that load without pickle."""

import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.errors import InvalidInputError
from engine.formats.arrow import contiguous, plain
from engine.formats.chunk import CHUNK_BYTES, Array
from engine.formats.output.encoders import text_column
from engine.formats.output.target import Encoder, Target
from engine.formats.output.truth import Hits


def write_npy(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
    """Write an array that comes in pieces along its first axis."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for piece in pieces:
        file.write(piece.astype(dtype, copy=False).tobytes())


class Npz(Encoder):
    """An array for each column, and `<name>_missing` beside one with gaps.

    With `k` and `queries`, also `ids` and `distances` of shape (queries, k). An archive is written array by
    array, so the rows wait in a temporary file.
    """

    def __init__(self, target: Target, schema: pa.Schema) -> None:
        super().__init__(target, schema)
        self._hits = None if None in (target.k, target.queries) else Hits(target)
        self._spool = target.spool()
        self._sizes: list[int] = []
        self._rows = 0
        self._characters = dict.fromkeys(schema.names, 1)
        self._gaps: set[str] = set()
        self._stored = self._storable(schema.empty_table()).schema

    @staticmethod
    def _storable(table: pa.Table) -> pa.Table:
        columns = [plain(column) for column in table.columns]
        columns = [column if _has_numpy_type(column.type) else text_column(column) for column in columns]
        return pa.table(columns, names=table.column_names)

    def write(self, table: pa.Table) -> None:
        if self._hits:
            self._hits.add(table)
        table = self._storable(table)
        self._rows += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.null_count:
                self._gaps.add(name)
            if pa.types.is_string(column.type):
                if pc.any(pc.ends_with(column, "\0")).as_py():
                    raise InvalidInputError(f"NumPy drops the NUL that ends text in {name!r}. Write Parquet.")
                longest = pc.max(pc.utf8_length(column)).as_py() or 0
                self._characters[name] = max(self._characters[name], longest)
        for batch in table.to_batches():
            self._sizes.append(self._spool.write(batch.serialize()))

    def _batches(self) -> Iterator[pa.RecordBatch]:
        self._spool.seek(0)
        for size in self._sizes:
            yield pa.ipc.read_record_batch(pa.py_buffer(self._spool.read(size)), self._stored)

    def finish(self) -> None:
        with zipfile.ZipFile(self.target.file, "w") as archive:

            def add(name: str, dtype: Any, shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
                if f"{name}.npy" in archive.namelist():
                    raise InvalidInputError(f"Two arrays would be named {name!r}. Write Parquet instead.")
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    write_npy(member, np.dtype(dtype), shape, pieces)

            for position, field in enumerate(self._stored):
                empty = _to_numpy(contiguous(self._stored.empty_table().column(position)))
                dtype = np.dtype(f"U{self._characters[field.name]}") if empty.dtype == object else empty.dtype
                add(field.name, dtype, (self._rows, *empty.shape[1:]), self._pieces(position, dtype))
                if field.name in self._gaps:
                    gaps = (_to_numpy(batch.column(position).is_null()) for batch in self._batches())
                    add(f"{field.name}_missing", bool, (self._rows,), gaps)
            if self._hits:
                shape = (self.target.queries or 0, self.target.k or 0)
                add("ids", np.int64, shape, (hits["id"] for _, hits in self._hits.pieces()))
                add("distances", np.float64, shape, (hits["distance"] for _, hits in self._hits.pieces()))

    def _pieces(self, position: int, dtype: np.dtype[Any]) -> Iterator[Array]:
        # One long string widens every row.
        step = max(1, CHUNK_BYTES // dtype.itemsize)
        for batch in self._batches():
            for start in range(0, len(batch), step):
                yield _to_numpy(batch.column(position).slice(start, step))


def _has_numpy_type(kind: pa.DataType) -> bool:
    types = pa.types
    if types.is_fixed_size_list(kind):
        return bool(types.is_floating(kind.value_type) or types.is_integer(kind.value_type))
    tests = (types.is_floating, types.is_integer, types.is_boolean, types.is_timestamp, types.is_date)
    return any(test(kind) for test in tests)


def _to_numpy(column: pa.Array) -> Array:
    kind = column.type
    if pa.types.is_fixed_size_list(kind):
        size = kind.list_size
        return _to_numpy(column.values.slice(column.offset * size, len(column) * size)).reshape(-1, size)
    if column.null_count and not (pa.types.is_floating(kind) or pa.types.is_temporal(kind)):
        column = column.fill_null("" if pa.types.is_string(kind) else pa.scalar(0).cast(kind))
    array: Array = column.to_numpy(zero_copy_only=False)
    return array
