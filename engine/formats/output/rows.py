"""Exports rows, in forms that `open_source` reads back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.arrow import arrow_column
from engine.formats.binary import BIN_TYPES, VECS_TYPES
from engine.formats.chunk import CHUNK_BYTES, Array, Chunk
from engine.formats.columns import Layout
from engine.formats.output.npz import write_npy
from engine.formats.output.results import TABLE_FORMATS, ResultWriter
from engine.formats.output.target import Destination, Target, open_target
from engine.formats.values import convert

_MATRIX_TYPES = {suffix[1:]: dtype for suffix, dtype in (VECS_TYPES | BIN_TYPES).items()}
ROW_FORMATS = (*TABLE_FORMATS, "npy", *_MATRIX_TYPES)


@dataclass(frozen=True)
class Exported:
    """How many rows were written, and which of "ids", "keys" and "attributes" the format had no room for."""

    rows: int
    omitted: tuple[str, ...] = ()


def write_rows(
    destination: Destination,
    chunks: Iterable[Chunk],
    *,
    dimensions: int,
    dtype: Any,
    layout: Layout | None = None,
    format: str | None = None,
) -> Exported:
    """Write rows to a file that appears, or is replaced, only if all goes well.

    A table has the columns id, key, the coordinates and the attributes, with rows in the order given.
    A bare matrix (.npy, .fvecs, .fbin and their kin) has the rows in order of id, which takes 16 bytes of
    memory for each; its type must hold them exactly.

    Parameters
    ----------
    destination, format
        As for `open_results`, with a format from `ROW_FORMATS`.
    chunks
        The rows. Those without ids are known by their row numbers.
    dimensions, dtype
        Those of the rows, in case there are none.
    layout
        The index's, which names the coordinates in CSV and TSV.
    """
    with open_target(destination, format, ROW_FORMATS) as target:
        chunks = iter(chunks)
        first = next(chunks, None) or Chunk(np.empty((0, dimensions), dtype), None, np.empty(0, np.int64))
        if target.format not in TABLE_FORMATS:
            return _write_matrix(target, first, chain([first], chunks))
        writer = ResultWriter(target)
        for chunk in chain([first], chunks):
            writer.write(_table(chunk, target.format in ("csv", "tsv"), (layout or {}).get("columns")))
        writer.finish()
        return Exported(writer.rows)


def _ids(chunk: Chunk) -> Array:
    return chunk.row_numbers if chunk.ids is None else chunk.ids


def _table(chunk: Chunk, spread: bool, names: list[str] | None) -> pa.Table:
    """A chunk with a column for each dimension if `spread`, and otherwise one column of vectors."""
    columns = [("id", _ids(chunk))] + ([] if chunk.keys is None else [("key", chunk.keys)])
    if spread:
        width = chunk.vectors.shape[1]
        if not names or len(names) != width or not all(names):
            names = [f"x{number + 1}" for number in range(width)]
        columns += zip(names, np.ascontiguousarray(chunk.vectors.T), strict=True)
    else:
        columns.append(("vector", arrow_column(chunk.vectors, "the rows")))
    # Attributes keep their names, since conditions refer to them, and their fields, which hold an order.
    attributes = pa.table({}) if chunk.attributes is None else chunk.attributes
    taken, own = set(attributes.column_names), dict[str, Any]()
    for name, values in columns:
        while name in own or name in taken:
            name += "_"
        own[name] = values
    table = pa.table(own)
    return pa.table(table.columns + attributes.columns, schema=pa.schema([*table.schema, *attributes.schema]))


def _write_matrix(target: Target, first: Chunk, chunks: Iterable[Chunk]) -> Exported:
    dtype, width = np.dtype(_MATRIX_TYPES.get(target.format, first.vectors.dtype)), first.vectors.shape[1]
    spool, pieces = target.spool(), []
    for chunk in chunks:
        pieces.append(np.array(_ids(chunk)))
        try:
            spool.write(convert(chunk.vectors, dtype, True, lambda row: f"id {pieces[-1][row]}").tobytes())
        except InvalidInputError as error:
            cause = str(error).partition(" exactly.")[0]
            raise InvalidInputError(f"In .{target.format}, {cause}. Write .npy or Parquet instead.") from None
    spool.flush()
    ids = np.concatenate(pieces)
    pieces.clear()
    order, rows = np.argsort(ids), len(ids)

    def ordered() -> Iterator[Array]:
        if rows:
            matrix = np.memmap(spool, dtype, "r", shape=(rows, width))
            step = max(1, CHUNK_BYTES // matrix.strides[0])
            for start in range(0, rows, step):
                yield matrix.take(order[start : start + step], axis=0)

    if target.format == "npy":
        write_npy(target.file, dtype, (rows, width), ordered())
    elif f".{target.format}" in BIN_TYPES:
        target.file.write(np.array([rows, width], "<u4").tobytes())
        target.file.writelines(piece.tobytes() for piece in ordered())
    else:
        length = np.array([width], "<i4").view(np.uint8)
        for piece in ordered():
            target.file.write(np.hstack([np.tile(length, (len(piece), 1)), piece.view(np.uint8)]).tobytes())
    lost = {
        "ids": rows > 0 and ids.max() != rows - 1,
        "keys": first.keys is not None,
        "attributes": first.attributes is not None,
    }
    return Exported(rows, tuple(name for name, is_lost in lost.items() if is_lost))
