"""Reading every live row: for export, for salvage, and for merging."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.manifest import Definition
from engine.catalog.part import OnDamage, Part, StoredPart
from engine.catalog.pending import Pending
from engine.errors import CorruptIndexError, reading_index

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.formats import Chunk


class Rows(NamedTuple):
    """Some rows. A merge reads vectors and columns apart, each in its file's order, so either may be None."""

    ids: IntArray
    vectors: NDArray[Any] | None
    columns: pa.RecordBatch | None = None


def rows_to_merge(definition: Definition, parts: Sequence[Part]) -> Iterator[Rows]:
    """The live rows of some parts: all their vectors, and then all their columns."""
    for part in parts:
        for ids, vectors in _live_vectors(part, None):
            yield Rows(ids, vectors)
    if definition.schema:
        for part in parts:
            yield from _live_columns(definition, part)


def live_chunks(
    definition: Definition, stored: Sequence[StoredPart], pending: Pending, on_damage: OnDamage | None
) -> Iterator[Chunk]:
    """The live rows, each with its own columns. There is at least one chunk, which shows the schema."""
    count = 0
    parts: list[Part] = [*stored, *[pending] * bool(pending.rows)]
    with reading_index(None):
        for part in parts:
            pieces: Iterator[Rows] = (Rows(*piece) for piece in _live_vectors(part, on_damage))
            if definition.schema:
                pieces = _with_columns(definition, part, pieces, on_damage)
            for rows in pieces:
                yield _chunk(definition, rows, count)
                count += len(rows.ids)
    if not count:
        settings = definition.settings
        yield _chunk(
            definition, Rows(np.empty(0, np.int64), np.empty((0, settings.dimensions), settings.dtype)), 0
        )


def _live_vectors(part: Part, on_damage: OnDamage | None) -> Iterator[tuple[IntArray, NDArray[Any]]]:
    if isinstance(part, Pending):
        yield part.ids.copy(), part.vectors
        return
    assert isinstance(part, StoredPart)
    deleted = part.deleted(on_damage) if part.rows < part.entry.rows else None
    for positions, vectors, ids in part.segment.chunks(on_damage):
        if deleted is not None:
            live = ~masks.contains(deleted, positions)
            vectors, ids = vectors[live], ids[live]
        if len(ids):
            yield ids, vectors


def _live_columns(definition: Definition, part: Part) -> Iterator[Rows]:
    import pyarrow as pa

    from engine.attributes.buffers import arrow_integers
    from engine.attributes.schema import conform, decode

    schema = decode(definition.schema)
    if part.table is None:
        for ids, _ in _live_vectors(part, None):
            yield Rows(ids, None, conform(None, schema, len(ids)))
        return
    for ids, arrays in part.table.scan(part.table.schema.names):
        batch = pa.RecordBatch.from_arrays(arrays, schema=part.table.schema)
        if part.live is not None:
            live = np.flatnonzero(part.holds(ids))
            ids, batch = ids[live], batch.take(arrow_integers(live))
        yield Rows(ids, None, conform(batch, schema, len(ids)))


def _with_columns(
    definition: Definition, part: Part, pieces: Iterator[Rows], on_damage: OnDamage | None
) -> Iterator[Rows]:
    from engine.attributes.gather import Gathered
    from engine.attributes.schema import decode
    from engine.attributes.table import SCAN_BYTES, FileTable

    schema, table, lost = decode(definition.schema), part.table, 0
    for ids, vectors, _ in pieces:
        assert vectors is not None
        weights = table.weights(ids) if isinstance(table, FileTable) else np.zeros(len(ids), np.int64)
        lost += int((weights < 0).sum())
        cuts = np.flatnonzero(np.diff(np.cumsum(weights.clip(0)) // SCAN_BYTES)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(ids)]):
            wanted = (
                ids[start:stop]
                if on_damage is None
                else np.where(weights[start:stop] < 0, -1, ids[start:stop])
            )
            yield Rows(
                ids[start:stop],
                vectors[start:stop],
                Gathered([table] if table else [], schema, wanted).batch(),
            )
    if lost:
        assert isinstance(table, FileTable)
        message = f"{table.path}: the keys and attributes of {lost} rows cannot be read."
        if on_damage is None:
            raise CorruptIndexError(message)
        on_damage(f"{message} They are left null.")


def _chunk(definition: Definition, rows: Rows, first: int) -> Chunk:
    from engine.formats import Chunk

    keys = attributes = None
    if definition.schema:
        import pyarrow as pa

        from engine.attributes.schema import conform, decode

        columns = conform(rows.columns, decode(definition.schema), len(rows.ids))
        keys = columns.column(0) if definition.has_keys else None
        if definition.attribute_names:
            attributes = pa.Table.from_batches([columns]).select(definition.attribute_names)
    assert rows.vectors is not None
    numbers = np.arange(first, first + len(rows.ids))
    return Chunk(vectors=rows.vectors, ids=rows.ids, row_numbers=numbers, keys=keys, attributes=attributes)
