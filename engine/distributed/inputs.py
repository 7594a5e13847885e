"""An input as ranges of rows that workers read by themselves.

Matrix files and Parquet can be entered at any row, and are read in place. The rest is first copied into
scratch space: a Dask array by all workers, a block each; text and Arrow files by one worker, since a
row's number and a column's type depend on all that comes before.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from engine.distributed.folder import attempt_path
from engine.errors import InvalidInputError
from engine.formats import Chunk, Source, open_source
from engine.formats.binary import unreadable
from engine.formats.columns import Layout
from engine.formats.files import PARQUET_SUFFIXES, FileOptions, open_file
from engine.formats.parts import ArrayPart

_ROW = re.compile(r"(?<=\brow )[0-9]+")


def source_of(chunks: Iterator[Chunk], layout: Layout | None) -> Source:
    source = Source(next(chunks), None, chunks)
    source.layout = layout
    return source


def save_block(block: Any, scratch: Path) -> str:
    """Copy a block of a Dask array to a file."""
    rows = np.ma.filled(block.astype(np.float64), np.nan) if np.ma.is_masked(block) else np.asarray(block)
    ArrayPart(rows)  # refuses what is no matrix of numbers
    path = attempt_path(scratch, ".npy")
    np.save(path, rows)
    return str(path)


def seekable_rows(path: str, options: FileOptions) -> int | None:
    """The rows in a file that can be entered at any of them. None for any other."""
    part = open_file(path, options)
    return part.rows if isinstance(part, ArrayPart) or _is_parquet(path) else None


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(PARQUET_SUFFIXES)


@dataclass(frozen=True)
class FilesInPlace:
    """Files with their numbers of rows, and the arguments with which `open_source` reads them."""

    paths: list[str]
    counts: list[int]
    options: dict[str, Any]

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def chunks(self, start: int, stop: int, labels: dict[str, Any]) -> Iterator[Chunk]:
        """These rows, as they are when the whole input is read. `labels` has values for them alone."""
        step = max(1, self.options["chunk_bytes"] // (8 * self.options["dimensions"]))
        current = self.paths[0]

        def pieces() -> Iterator[Any]:
            nonlocal current
            # The first file sets the columns and types, for every shard alike.
            yield _no_rows(current)
            first = 0
            for path, count in zip(self.paths, self.counts, strict=True):
                if max(start, first) < min(stop, first + count):
                    current = path
                    yield from _read(path, max(start - first, 0), min(stop - first, count), step)
                first += count

        try:
            for chunk in open_source(pieces(), **self.options | labels).chunks():
                yield replace(chunk, row_numbers=chunk.row_numbers + start)
        except InvalidInputError as error:
            if str(error).startswith(current):
                raise
            # The reader has counted from the start of the range.
            message = _ROW.sub(lambda number: str(start + int(number[0])), str(error))
            raise InvalidInputError(f"{current}: {message}") from None


def _matrix(path: str) -> Any:
    part = open_file(path, FileOptions())
    assert isinstance(part, ArrayPart)
    return part.array


def _no_rows(path: str) -> Any:
    if not _is_parquet(path):
        return _matrix(path)[:0]
    import pyarrow.parquet as pq

    return pq.read_schema(path).empty_table()


def _read(path: str, start: int, stop: int, step: int) -> Iterator[Any]:
    if _is_parquet(path):
        return _read_parquet(path, start, stop, step)
    matrix = _matrix(path)
    return (matrix[first : min(first + step, stop)] for first in range(start, stop, step))


def _read_parquet(path: str, start: int, stop: int, step: int) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, pre_buffer=False, memory_map=True, page_checksum_verification=True) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            starts = np.cumsum([0, *sizes])
            groups = np.flatnonzero((starts[:-1] < stop) & (starts[1:] > start)).tolist()
            first = int(starts[groups[0]])
            for batch in file.iter_batches(step, row_groups=groups):
                if first + len(batch) > start:
                    yield batch[max(start - first, 0) : stop - first]
                first += len(batch)
                if first >= stop:
                    return
    except (pa.ArrowException, OSError) as error:
        raise unreadable(path, "Parquet", error) from error


@dataclass(frozen=True)
class CopiedRows:
    """Checked chunks in an Arrow stream: vector, row number, id, key, and then the attributes."""

    path: Path
    rows: int
    step: int

    @classmethod
    def write(cls, chunks: Iterator[Chunk], scratch: Path) -> "CopiedRows":
        import pyarrow as pa

        path, rows, step = attempt_path(scratch, ".arrows"), 0, 1
        tables = map(_as_table, chunks)
        first = next(tables)
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                rows, step = rows + len(table), max(step, len(table))
        return cls(path, rows, step)

    def chunks(self, start: int, stop: int, labels: dict[str, Any]) -> Iterator[Chunk]:
        """These of the rows. Their labels were copied with them."""
        import pyarrow as pa

        table = pa.ipc.open_stream(pa.memory_map(str(self.path))).read_all()
        for first in range(start, max(stop, start + 1), self.step):
            yield _as_chunk(table.slice(first, min(self.step, stop - first)))


def _as_table(chunk: Chunk) -> Any:
    import pyarrow as pa

    vectors = pa.FixedSizeListArray.from_arrays(pa.array(chunk.vectors.reshape(-1)), chunk.vectors.shape[1])
    labels = [pa.nulls(len(vectors)) if each is None else each for each in (chunk.ids, chunk.keys)]
    arrays, names = [vectors, chunk.row_numbers, *labels], ["vector", "row", "id", "key"]
    if chunk.attributes is not None:
        arrays, names = arrays + chunk.attributes.columns, names + chunk.attributes.column_names
    return pa.table(arrays, names=names)


def _as_chunk(table: Any) -> Chunk:
    import pyarrow as pa

    vectors, numbers, ids, keys = (column.combine_chunks() for column in table.columns[:4])
    return Chunk(
        vectors.flatten().to_numpy().reshape(-1, vectors.type.list_size),
        None if ids.type == pa.null() else ids.to_numpy(),
        numbers.to_numpy(),
        None if keys.type == pa.null() else keys,
        table.select(range(4, table.num_columns)) if table.num_columns > 4 else None,
    )
