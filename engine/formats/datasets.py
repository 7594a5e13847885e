"""Tables on disk: Parquet files and folders of them, and Arrow files."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from engine.attributes.types import stored_type
from engine.errors import InvalidInputError
from engine.formats.arrow import REFUSALS, contiguous, plain
from engine.formats.chunk import CHUNK_BYTES
from engine.formats.frames import Stream
from engine.formats.pieces import Batches, Table, Wanted, reading

# Only their logs say which of their Parquet files still count.
_LOGGED_TABLES = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
# Without a buffer, Arrow loads a column's whole row group at once.
_BUFFER_BYTES = 1 << 16
# One huge value in a dictionary must not make every batch tiny.
_LEAST_DICTIONARY_ROWS = 64


def open_arrow(path: str) -> Table:
    """An Arrow file or stream, memory-mapped."""
    with reading(path, "Arrow", pa.ArrowException):
        return Stream(_arrow_reader(path).schema, partial(_arrow_batches, path), path)


def _arrow_reader(path: str) -> Any:
    mapped = pa.memory_map(path)
    return pa.ipc.open_file(mapped) if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream(mapped)


def _arrow_batches(path: str) -> Iterator[pa.RecordBatch]:
    with reading(path, "Arrow", pa.ArrowException):
        reader = _arrow_reader(path)
        is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
        yield from map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader


class Parquet(Table):
    """A Parquet file, read a page at a time. `partitions` are further columns, each with one value."""

    file: str
    seekable = True

    def __init__(self, path: str, partitions: dict[str, pa.Scalar] | None = None) -> None:
        self.file, self.partitions = path, list(partitions or ())
        kind = "Parquet" if partitions is None else "one of a folder of Parquet files"
        with reading(path, kind, pa.ArrowException), self._open() as file:
            schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self._partitions = {
            name: value for name, value in (partitions or {}).items() if name not in schema.names
        }
        kinds = [value.type for value in self._partitions.values()]
        self.describe([*schema.names, *self._partitions], schema.types + kinds, schema)

    def _open(self, **options: Any) -> Any:
        import pyarrow.parquet as pq

        return pq.ParquetFile(
            self.file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True, **options
        )

    def read(self, wanted: Wanted, most_rows: int, most_bytes: int) -> Batches:
        names = [self.names[position] for position, _ in wanted]
        stored = set(names) - set(self._partitions)
        if sum(name in stored for name in self.names) > len(stored):
            raise InvalidInputError(f"{self.file} has several columns of one name. Rename them.")
        span = range(self.rows or 0) if self.span is None else self.span
        if not span:
            yield [pa.nulls(0, self.types[position]) for position, _ in wanted]
            return
        with reading(self.file, "Parquet", pa.ArrowException), self._open() as file:
            edges = [0, *accumulate(file.metadata.row_group(g).num_rows for g in range(file.num_row_groups))]
            groups = [g for g, (a, b) in enumerate(pairwise(edges)) if max(a, span.start) < min(b, span.stop)]
            start = edges[groups[0]]
            varying = {self.names[p] for p, _ in wanted if not pa.types.is_primitive(self.types[p])} & stored
            step = min(most_rows, most_bytes // self._row_bytes(file, groups, varying, most_bytes))
            for batch in file.iter_batches(max(1, step), groups, list(stored)):
                wanted_rows, start = batch[max(0, span.start - start) : span.stop - start], start + len(batch)
                if len(wanted_rows):
                    yield [
                        contiguous(wanted_rows[name])
                        if name in stored
                        else pa.repeat(self._partitions[name], len(wanted_rows))
                        for name in names
                    ]
                if most_bytes < CHUNK_BYTES:  # Memory is short, and Arrow keeps what it has freed.
                    pa.default_memory_pool().release_unused()
                if start >= span.stop:
                    return

    def _row_bytes(self, file: Any, groups: list[int], names: set[str], most_bytes: int) -> int:
        """About the most that a row of these columns takes once it is decoded."""
        total, longest = 1, most_bytes // _LEAST_DICTIONARY_ROWS
        for number in range(len(file.schema) if names else 0):
            leaf = file.schema.column(number)
            if not any(f"{leaf.path}.".startswith(f"{name}.") for name in names):
                continue
            most = 0
            for group in groups:
                stated = file.metadata.row_group(group)
                rows, chunk = stated.num_rows, stated.column(number)
                size = chunk.total_uncompressed_size
                most = max(most, max(size, 8 * chunk.num_values) // rows)
                # A dictionary holds a value once, however many rows repeat it.
                may_repeat = leaf.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
                may_repeat &= all(leaf.path != self.names[position] for position in self.distinct)
                if may_repeat and size * file.metadata.num_rows > most_bytes and 2 * most < longest:
                    repeated = self._longest_word(file, group, leaf.path) * chunk.num_values // rows
                    most = max(most, min(repeated, longest))
            total += most
        return total

    def _longest_word(self, file: Any, group: int, leaf: str) -> int:
        """Asking for one row as a dictionary gives all of the row group's dictionary."""
        with self._open(metadata=file.metadata, read_dictionary=[leaf]) as encoded:
            column = next(encoded.iter_batches(1, [group], [leaf])).column(0)
        while column.type.num_fields:
            column = column.field(0) if pa.types.is_struct(column.type) else column.values
        if not pa.types.is_dictionary(column.type):
            return 0
        return int(pc.max(pc.binary_length(plain(column.dictionary))).as_py() or 0)


def open_folder(path: str) -> list[Table]:
    """The Parquet files in and below a folder, in order of name, with `name=value` folders as columns."""
    import pyarrow.dataset as ds
    from pyarrow.fs import FileSelector, LocalFileSystem

    for log, kind in _LOGGED_TABLES.items():
        if os.path.exists(os.path.join(path, log)):
            raise InvalidInputError(
                f"{path} is a {kind} table, whose files also hold deleted rows. Read it with its own library."
            )
    path, system = os.path.abspath(path), LocalFileSystem()
    with reading(path, "a folder of Parquet files", pa.ArrowException):
        found = ds.FileSystemDatasetFactory(
            system, FileSelector(path, recursive=True), ds.ParquetFileFormat()
        )
        files = sorted(found.finish(pa.schema([])).files)
    if not files:
        raise InvalidInputError(f"The folder {path} has no Parquet files. Name the files to read.")
    # Read as text, since Arrow would take zip=007 for the number 7.
    folders = [os.path.relpath(file, path).split(os.sep) for file in files]
    names = list(
        dict.fromkeys(unquote(name.split("=")[0]) for each in folders for name in each[:-1] if "=" in name)
    )
    hive = ds.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    keys = [ds.get_partition_keys(hive.parse("/".join(each))) for each in folders]
    columns = {name: _typed(pa.array([each.get(name) for each in keys], pa.string())) for name in names}
    return [Parquet(file, {name: columns[name][row] for name in names}) for row, file in enumerate(files)]


def _typed(words: pa.Array) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        if words.cast(pa.int64()).cast(pa.string()).equals(words):
            return words.cast(pa.int64())
    return words


def _has_values(table: Table, position: int) -> bool:
    if table.rows is None and table.file is None:
        return True  # A stream cannot be read ahead.
    batches = table.read([(position, table.types[position])], CHUNK_BYTES // 8, CHUNK_BYTES)
    return any(column.null_count < len(column) for (column,) in batches)


def unify_types(tables: list[Table]) -> None:
    """Give columns of one name the type that Arrow promotes them to, so that no file's order matters."""
    typed = [table for table in tables if table.named and not table.is_delimited]
    found = defaultdict(list)
    for table in typed:
        for position, name in enumerate(table.names):
            found[name].append((table, position))
    common = {}
    for name, places in found.items():
        if len(kinds := {table.types[position] for table, position in places}) == 1:
            continue
        # pandas saves a column without values as floats.
        floats = [(table, position) for table, position in places if table.types[position] == pa.float64()]
        if kinds - {pa.null(), pa.float64()} and not any(starmap(_has_values, floats)):
            kinds.discard(pa.float64())
        # Columns that share no type are an error only if they are read.
        for forms in (map(stored_type, kinds), kinds):
            with suppress(*REFUSALS):
                schemas = [pa.schema([(name, kind)]) for kind in sorted(forms, key=str)]
                common[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    for table in typed:
        table.types = [common.get(name, kind) for name, kind in zip(table.names, table.types, strict=True)]
