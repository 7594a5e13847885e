"""An input as ranges of rows that workers read by themselves.

Matrix files and Parquet can be entered at any row, and are read in place. The rest is first copied into
scratch space: a Dask array by all workers, a block each; text and Arrow files by one worker, since a
row's number and a column's type depend on all that comes before.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from engine.distributed.folder import attempt_path
from engine.formats import Chunk, Source, open_source
from engine.formats.columns import Layout
from engine.formats.inputs import Input
from engine.formats.pieces import Matrix


def source_of(chunks: Iterator[Chunk], layout: Layout | None) -> Source:
    source = Source(next(chunks), None, chunks)
    source.layout = layout
    return source


def save_block(block: Any, scratch: Path) -> str:
    """Copy a block of a Dask array to a file."""
    rows = np.ma.filled(block.astype(np.float64), np.nan) if np.ma.is_masked(block) else np.asarray(block)
    path = attempt_path(scratch, ".npy")
    np.save(path, rows.astype(Matrix(rows).dtype, copy=False))  # Matrix refuses what is not numbers
    return str(path)


@dataclass(frozen=True)
class FilesInPlace:
    """A seekable input, and the arguments with which `open_source` reads it."""

    files: Input
    options: dict[str, Any]

    @property
    def rows(self) -> int:
        return self.files.rows or 0

    def chunks(self, start: int, stop: int, labels: dict[str, Any]) -> Iterator[Chunk]:
        """These rows, as they are when the whole input is read. `labels` has values for them alone."""
        return open_source(self.files.window(start, stop), **self.options | labels).chunks()


@dataclass(frozen=True)
class CopiedRows:
    """Checked chunks in an Arrow stream: vector, row number, id, key, and then the attributes."""

    path: Path
    rows: int
    step: int

    @classmethod
    def write(cls, chunks: Iterator[Chunk], scratch: Path) -> CopiedRows:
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
    table = pa.table([vectors, chunk.row_numbers, *labels], names=["vector", "row", "id", "key"])
    if chunk.attributes is None:
        return table
    return pa.table(
        table.columns + chunk.attributes.columns, schema=pa.schema([*table.schema, *chunk.attributes.schema])
    )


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
