"""Rows that are committed to the catalog but in no segment yet. Queries scan them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.lookup import places_in
from engine.catalog.edits import NO_EDITS
from engine.catalog.manifest import NO_IDS, Batch, Definition, Edit
from engine.catalog.masks import Mask
from engine.catalog.part import Part, Piece
from engine.pager.file import Reads
from engine.segment import Segment
from engine.segment.reader import PackedModel, packed_model

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.columns import Columns
    from engine.attributes.table import MemoryTable, Readers

REMOVED = -1


class _Decoded(NamedTuple):
    """The columns of the first so many batches, after these edits."""

    batches: int
    columns: list[pa.RecordBatch]
    edits: dict[str, MemoryTable]


class Pending(Part):
    """Batches in order of arrival. A row that is deleted stays, with the id `REMOVED`.

    Edits number the rows by arrival, and positions number only the live ones.
    Adding a batch copies no earlier row. They are put together when a query first needs them,
    and a successor inherits what has been decoded.
    """

    def __init__(self, definition: Definition) -> None:
        self.rows = self.positions = self.bytes = 0
        self.edits = NO_EDITS
        self.held_ids: IntArray = NO_IDS
        self._definition = definition
        self._batches: tuple[Batch, ...] = ()
        self._model: PackedModel | None = None
        self._decoded = _Decoded(0, [], {})
        self._keys: tuple[int, dict[str, int]] = (0, {})
        """The last arrival of each key of the first so many batches."""

    def extended(self, batch: Batch | None) -> Pending:
        """With these rows too."""
        if batch is None:
            return self
        pending = self._successor(np.concatenate([self.held_ids, batch.ids]), self.rows + len(batch.ids))
        pending._batches += (batch,)
        pending.bytes += batch.vectors.nbytes + len(batch.columns)
        return pending

    def without(self, ids: IntArray) -> Pending:
        """Without these distinct, live rows."""
        if not len(ids):
            return self
        held_ids = self.held_ids.copy()
        held_ids[places_in(held_ids, ids)] = REMOVED
        return self._successor(held_ids, self.rows - len(ids))

    def edited(self, edits: Sequence[Edit]) -> Pending:
        """With new attributes for some rows."""
        if not edits:
            return self
        pending = self._successor(self.held_ids, self.rows)
        pending.edits = self.edits.extended(edits)
        vars(pending).update(
            (name, made) for name, made in vars(self).copy().items() if isinstance(made, Segment)
        )
        return pending

    def repacked(self, definition: Definition) -> Pending:
        """The same positions without removed rows or edits, for this definition or a later one."""
        return Pending(definition).extended(self.packed(definition))

    def packed(self, definition: Definition) -> Batch | None:
        """The live rows as one batch, for this definition or a later one."""
        if not self.rows:
            return None
        columns = b""
        if definition.schema:
            from engine.attributes.schema import conform, decode

            held = self._batch if self._definition.schema else None
            columns = conform(held, decode(definition.schema), self.rows).serialize().to_pybytes()
        return Batch(self.ids, self.vectors, columns)

    def positions_of(self, ids: IntArray, reads: Reads | None = None) -> IntArray:
        return places_in(self.ids, ids)

    def positions_of_keys(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        done, known = self._keys
        if rest := [batch.column(0).to_pylist() for batch in self._read(done)]:
            new = list(chain.from_iterable(rest))
            known = known | dict(zip(new, count(len(self.held_ids) - len(new))))
            self._keys = (len(self._batches), known)
        arrivals = np.array([known.get(key, -1) for key in keys.to_pylist()], np.int64)
        if self.rows == len(self.held_ids):
            return arrivals
        is_live = (arrivals >= 0) & (self.held_ids[arrivals] != REMOVED)
        return np.where(is_live, self.arrivals.searchsorted(arrivals), -1)

    def ids_at(self, positions: IntArray, readers: Readers | None = None) -> IntArray:
        return self.ids[positions]

    def scan(
        self, schema: pa.Schema, mask: Mask | None, reads: Reads | None = None, with_ids: bool = True
    ) -> Iterator[Piece]:
        if mask is not None or not schema or not self.rows:
            return super().scan(schema, mask, reads, with_ids)
        return iter([Piece(np.arange(self.rows), self.ids.copy(), self._batch.select(schema.names))])

    @property
    def live(self) -> None:
        return None

    @cached_property
    def ids(self) -> IntArray:
        """Of the live rows."""
        return self.held_ids.compress(self.held_ids != REMOVED)

    @property
    def vectors(self) -> NDArray[Any]:
        """A copy of the live rows, of which there must be some."""
        vectors = np.concatenate([batch.vectors for batch in self._batches])
        return vectors if self.rows == len(vectors) else vectors[self.held_ids != REMOVED]

    @cached_property
    def segment(self) -> Segment:
        """Quick to make, since a query may follow each change."""
        vectors, settings = self.vectors, self._definition.settings
        self._model = self._model or packed_model(settings, vectors[:1])
        return Segment.of_rows(vectors, self.ids, settings, self._model)

    @cached_property
    def segment_for_batches(self) -> Segment:
        return Segment.of_rows(self.vectors, self.ids, self._definition.settings)

    @cached_property
    def arrivals(self) -> IntArray:
        """For each position, how many rows arrived before it."""
        return np.flatnonzero(self.held_ids != REMOVED)

    @cached_property
    def columns(self) -> Columns:
        from engine.attributes.columns import Columns
        from engine.attributes.table import MemoryTable

        return Columns([MemoryTable(self._batch)] if self._definition.schema and self.rows else [], self.rows)

    @cached_property
    def _batch(self) -> pa.RecordBatch:
        from engine.attributes.buffers import arrow_integers
        from engine.attributes.columns import overlaid
        from engine.attributes.schema import concatenate

        decoded, edits = self._decoded, self.edits.tables
        columns = concatenate(decoded.columns + self._read(decoded.batches))
        if new := [
            (each.positions, each.batch)
            for name, each in edits.items()
            if each.positions is not None and each is not decoded.edits.get(name)
        ]:
            columns = overlaid(columns.schema, len(columns), [(np.arange(len(columns)), columns), *new])
        self._decoded = _Decoded(len(self._batches), [columns], edits)
        return columns if self.rows == len(self.held_ids) else columns.take(arrow_integers(self.arrivals))

    def _read(self, first: int) -> list[pa.RecordBatch]:
        """The columns of the batches from this one on, as they arrived."""
        import pyarrow as pa

        from engine.attributes.schema import decode

        schema = decode(self._definition.schema)
        return [
            pa.ipc.read_record_batch(pa.py_buffer(each.columns), schema) for each in self._batches[first:]
        ]

    def _successor(self, held_ids: IntArray, rows: int) -> Pending:
        pending = Pending(self._definition)
        pending.held_ids, pending.rows, pending.positions, pending.bytes = held_ids, rows, rows, self.bytes
        pending._batches, pending._decoded, pending.edits = self._batches, self._decoded, self.edits
        pending._keys, pending._model = self._keys, self._model
        return pending
