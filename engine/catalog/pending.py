"""Rows that are committed to the catalog but in no segment yet. Queries scan them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.lookup import places_in
from engine.catalog.edits import NO_EDITS
from engine.catalog.manifest import NO_IDS, Batch, Definition, Edit
from engine.catalog.part import Part
from engine.pager.file import Reads
from engine.segment import Segment

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.columns import Columns
    from engine.attributes.table import Readers

REMOVED = -1


class Pending(Part):
    """Batches in order of arrival. A row that is deleted stays, with the id `REMOVED`.

    Edits number the rows by arrival, and positions number only the live ones.
    Adding a batch copies no earlier row. They are put together when a query first needs them.
    """

    def __init__(self, definition: Definition) -> None:
        self.rows = self.positions = self.bytes = 0
        self.edits = NO_EDITS
        self.held_ids: IntArray = NO_IDS
        self._definition = definition
        self._batches: tuple[Batch, ...] = ()
        # The columns of the first so many batches. Successors inherit it, and decode only the rest.
        self._decoded: tuple[int, list[pa.RecordBatch]] = (0, [])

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
        if "segment" in vars(self):
            vars(pending)["segment"] = self.segment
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

    def ids_at(self, positions: IntArray, readers: Readers | None = None) -> IntArray:
        return self.ids[positions]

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
        import pyarrow as pa

        from engine.attributes.buffers import arrow_integers
        from engine.attributes.columns import overlaid
        from engine.attributes.schema import concatenate, decode

        schema = decode(self._definition.schema)
        done, decoded = self._decoded
        rest = [
            pa.ipc.read_record_batch(pa.py_buffer(batch.columns), schema) for batch in self._batches[done:]
        ]
        columns = concatenate(decoded + rest)
        self._decoded = (len(self._batches), [columns])
        if edited := [table.whole for table in self.edits.tables.values()]:
            columns = overlaid(schema, len(columns), [(np.arange(len(columns)), columns), *edited])
        return columns if self.rows == len(self.held_ids) else columns.take(arrow_integers(self.arrivals))

    def _successor(self, held_ids: IntArray, rows: int) -> Pending:
        pending = Pending(self._definition)
        pending.held_ids, pending.rows, pending.positions, pending.bytes = held_ids, rows, rows, self.bytes
        pending._batches, pending._decoded, pending.edits = self._batches, self._decoded, self.edits
        return pending
