"""Reading every live row: for export, for salvage, and for merging."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.manifest import Definition
from engine.catalog.masks import Mask
from engine.catalog.part import OnDamage, Part, StoredPart
from engine.catalog.pending import Pending
from engine.errors import reading_index

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.formats import Chunk

_CHUNK_BYTES = 16 << 20


class Rows(NamedTuple):
    """Some rows. They have columns if their index has."""

    ids: IntArray
    vectors: NDArray[Any]
    columns: pa.RecordBatch | None = None


def live_chunks(definition: Definition, parts: Iterable[Part], on_damage: OnDamage | None) -> Iterator[Chunk]:
    """The rows of `live_rows` for some parts."""
    return _chunks(definition, (rows for part in parts for rows in live_rows(definition, part, on_damage)))


def selected_chunks(definition: Definition, selected: Iterable[tuple[Part, Mask | None]]) -> Iterator[Chunk]:
    """The rows in each part's mask. Their vectors are read only if they are used."""
    from engine.attributes.schema import decode

    schema, step = decode(definition.schema), _CHUNK_BYTES // (8 * definition.settings.dimensions + 32) + 1
    pieces = (
        (ids[at], partial(_rows_at, part, positions[at]), columns[at])
        for part, mask in selected
        for positions, ids, columns in part.scan(schema, mask)
        for at in (slice(start, start + step) for start in range(0, len(ids), step))
    )
    return _chunks(definition, pieces)


def _rows_at(part: Part, positions: IntArray) -> NDArray[Any]:
    with reading_index(None):
        return part.segment.rows_at(positions)


def _chunks(definition: Definition, pieces: Iterable[tuple[IntArray, Any, Any]]) -> Iterator[Chunk]:
    """There is at least one, which shows the schema."""
    count, settings = 0, definition.settings
    with reading_index(None):
        for ids, vectors, columns in pieces:
            yield _chunk(definition, Rows(ids, vectors, columns), count)
            count += len(ids)
    if not count:
        yield _chunk(
            definition, Rows(np.empty(0, np.int64), np.empty((0, settings.dimensions), settings.dtype)), 0
        )


def live_rows(definition: Definition, part: Part, on_damage: OnDamage | None = None) -> Iterator[Rows]:
    """With `on_damage`, what cannot be read is described to it."""
    pieces = _vectors(part, on_damage)
    if not definition.schema:
        yield from (Rows(ids, vectors) for _, vectors, ids in pieces)
        return
    from engine.attributes.schema import conform, decode, narrowed

    schema, lost = decode(definition.schema), Counter[Any]()
    tables = part.columns.sources(schema.names) if on_damage else {}
    for positions, vectors, ids in pieces:
        damage = {table: table.unreadable(positions) for table in tables}
        if not (damage := {table: is_lost for table, is_lost in damage.items() if is_lost.any()}):
            for at, columns in part.columns.read(schema, positions):
                yield Rows(ids[at], vectors[at], columns)
            continue
        lost.update({table: int(is_lost.sum()) for table, is_lost in damage.items()})
        # Rows that have lost the same tables are read together, without those tables' columns.
        losses, loss_of = np.unique(list(damage.values()), axis=1, return_inverse=True)
        for number, loss in enumerate(losses.T):
            gone = {name for table in compress(damage, loss) for name in table.numbers}
            left = narrowed(definition.schema, *(name for name in schema.names if name not in gone))
            rows = loss_of.ravel() == number
            own_ids, own_vectors = ids[rows], vectors[rows]
            for at, columns in part.columns.read(left, positions[rows]):
                yield Rows(own_ids[at], own_vectors[at], conform(columns, schema, at.stop - at.start))
    for table, count in lost.items():
        assert on_damage is not None
        on_damage(f"{table.path}: its columns of {count} rows cannot be read. They are left null.")


def _vectors(part: Part, on_damage: OnDamage | None) -> Iterator[tuple[IntArray, NDArray[Any], IntArray]]:
    """As `Segment.chunks`."""
    if isinstance(part, Pending):
        yield np.arange(part.rows), part.vectors, part.ids.copy()
    else:
        assert isinstance(part, StoredPart)
        deleted = part.deleted(on_damage) if part.rows < part.entry.rows else None
        for positions, vectors, ids in part.segment.chunks(on_damage):
            if deleted is None:
                yield positions, vectors, ids
            elif (live := ~masks.contains(deleted, positions)).any():
                yield positions[live], vectors[live], ids[live]


def _chunk(definition: Definition, rows: Rows, first: int) -> Chunk:
    from engine.formats.chunk import Chunk, LazyChunk

    keys = attributes = None
    if definition.schema:
        import pyarrow as pa

        from engine.attributes.schema import conform, decode

        columns = conform(rows.columns, decode(definition.schema), len(rows.ids))
        keys = columns.column(0) if definition.has_keys else None
        if definition.attribute_names:
            attributes = pa.Table.from_batches([columns]).select(definition.attribute_names)
    numbers = np.arange(first, first + len(rows.ids))
    return (LazyChunk if callable(rows.vectors) else Chunk)(rows.vectors, rows.ids, numbers, keys, attributes)
