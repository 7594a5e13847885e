"""The changes of one transaction. Nothing here is visible to others, or durable, before `commit`."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from engine.arrays import IntArray
from engine.catalog import commits, masks, merging
from engine.catalog.clusters import kept_labels
from engine.catalog.commits import Commit
from engine.catalog.database import Database
from engine.catalog.edits import edit_of
from engine.catalog.export import Rows, live_rows
from engine.catalog.folder import clear_litter
from engine.catalog.intake import Intake, Mode, check_first_scales, require_distinct, widened
from engine.catalog.manifest import NO_IDS, PENDING, Batch, Change, Definition
from engine.catalog.part import Part, StoredPart
from engine.catalog.pending import Pending
from engine.catalog.snapshot import Selection, Snapshot
from engine.catalog.writing import FileMaker
from engine.errors import InvalidInputError
from engine.metrics import metric_of
from engine.pager.cache import Cache
from engine.segment import BuildOptions
from engine.settings import FORMAT_VERSION, Settings
from engine.system import files
from engine.system.locks import WriterLock

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.formats import Source

_log = logging.getLogger("engine")


class Draft:
    """Belongs to one thread, which holds the writer's lock. Each operation runs inside `savepoint`."""

    def __init__(
        self, base: Commit, first_file: int, options: BuildOptions, lock: WriterLock, cache: Cache | None
    ) -> None:
        self.thread = threading.get_ident()
        self.lock = lock
        self.snapshot = base.snapshot
        self.maker = FileMaker(base.snapshot.folder, first_file, options, cache)
        self._base, self._first_file = base, first_file
        self._changes: list[Change] | None = []
        """What leads from the base to the snapshot, or None if the catalog is to be written afresh."""
        self._savepoints: list[Snapshot] = []
        self._reading_input = False
        self.erases = False
        """Whether the commit has to leave nothing in the directory that it does not need."""

    @property
    def made_files(self) -> bool:
        """Whether there may be anything to sync, or litter to clear."""
        return self.maker.next_file != self._first_file

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo what is done inside if it raises."""
        if self._reading_input:
            raise InvalidInputError("The index cannot be changed by the iterable that is being added to it.")
        self._savepoints.append(self.snapshot)
        first_file = self.maker.next_file
        try:
            yield
            if len(self._savepoints) > 1 and self.maker.next_file != first_file:
                # A long transaction must not keep every segment that it has merged away.
                needed = (snapshot.file_names for snapshot in (*self._savepoints, self.snapshot))
                clear_litter(self.maker.folder, frozenset().union(*needed))
        except BaseException:
            self.snapshot, self._changes = self._savepoints[-1], None
            raise
        finally:
            self._savepoints.pop()

    def put(self, source: Source, mode: Mode) -> IntArray:
        """Add or upsert a source's rows, and return their ids."""
        self._reading_input = True
        try:
            intake = Intake(self.snapshot, source, mode)
            definition = self._with_open_scales(intake.definition)
            batch, overflow = _take_small(intake.rows(), definition)
            part = None
            if overflow is not None:
                part, definition = self.maker.write_part(definition, overflow)
        finally:
            self._reading_input = False
        if not intake.ids:
            return NO_IDS.copy()
        ids = np.concatenate(intake.ids)
        if mode is Mode.UPSERT:
            self._remove(ids)
        pending = self.snapshot.pending
        if definition is not self.snapshot.definition:
            pending = pending.repacked(definition)
        pending = pending.extended(batch)
        if not metric_of(definition.settings).is_settled:
            definition = replace(definition, settings=_settled(definition.settings, pending))
            pending = pending.repacked(definition)
        self._advance([*self.snapshot.stored, *filter(None, [part])], pending, definition, intake.next_id)
        self._log(Change(added=batch))
        self.settle()
        return ids

    def delete(self, ids: IntArray) -> int:
        """Delete those of these ids that exist, and return how many did."""
        before = self.snapshot.rows
        self._remove(np.unique(ids))
        self.settle()
        return before - self.snapshot.rows

    def delete_selected(self, selection: Selection) -> int:
        """Delete a selection of the current snapshot, and return how many rows it had."""
        snapshot = self.snapshot
        if not any(selection.counts):
            return 0
        stored, pending = {part.entry.number: part for part in snapshot.stored}, snapshot.pending
        for part, mask, count in zip(snapshot.parts, selection.masks, selection.counts, strict=True):
            if isinstance(part, StoredPart) and count == part.rows:
                del stored[part.entry.number]
            elif isinstance(part, StoredPart) and count:
                assert mask is not None
                if count > merging.MAX_RECENT_DELETIONS:
                    stored[part.entry.number] = self.maker.write_deletions(part, part.deleted() | mask)
                else:
                    stored[part.entry.number] = self._without(part, masks.members(mask))
            elif count:
                ids = pending.ids if mask is None else part.ids_at(masks.members(mask))
                pending = pending.without(ids)
                self._log(Change.deleting(PENDING, ids))
        self._advance(list(stored.values()), pending)
        self.settle()
        return sum(selection.counts)

    def update(self, places: IntArray, attributes: pa.Table) -> None:
        """Give new values to the rows at these distinct places, which stay valid until `settle`."""
        from engine.attributes.buffers import arrow_integers
        from engine.attributes.schema import assemble, narrowed

        snapshot, names = self.snapshot, attributes.column_names
        definition = widened(snapshot, attributes.schema)
        batch = assemble(narrowed(definition.schema, *names), len(places), None, attributes)
        stored = {part.entry.number: part for part in snapshot.stored}
        pending = (
            snapshot.pending if definition is snapshot.definition else snapshot.pending.repacked(definition)
        )
        for part, held, positions in snapshot.by_part(places):
            values = batch
            if len(places) > 1:
                order = np.argsort(positions)
                positions, values = positions[order], batch.take(arrow_integers(held[order]))
            if isinstance(part, StoredPart):
                edit = edit_of(part.entry.number, positions, values)
                part = replace(part, edits=part.edits.extended([edit]))
                if part.edits.bytes > merging.MAX_EDIT_BYTES:
                    is_large = 2 * (positions.nbytes + len(edit.columns)) > merging.MAX_EDIT_BYTES
                    part = self.maker.write_patch(part, definition, names if is_large else part.edits.tables)
                    self._changes = None
                stored[part.entry.number] = part
            else:
                edit = edit_of(PENDING, pending.arrivals[positions], values)
                pending = pending.edited([edit])
                if pending.edits.bytes > merging.MAX_EDIT_BYTES:
                    pending, self._changes = pending.repacked(definition), None
            self._log(Change(edits=(edit,)))
        self._advance(list(stored.values()), pending, definition)

    def compact(self) -> None:
        """Leave one segment of the current format, and no file with a deleted or replaced value."""
        snapshot, self.erases = self.snapshot, True
        is_untidy = any(
            part.entry.format < FORMAT_VERSION or part.patches or part.edits.bytes for part in snapshot.stored
        )
        if is_untidy or len(snapshot.stored) > 1 or snapshot.pending_rows or snapshot.deleted_rows:
            self._merge(snapshot.parts)
        elif snapshot.format_version < FORMAT_VERSION or self._base.summary.changes > 1:
            self._advance(snapshot.stored, snapshot.pending)

    def commit(self, database: Database) -> Commit:
        """Make the snapshot durable and visible, and let go of the files that it has replaced."""
        self._base = self._commit(database)
        return self._base

    def _commit(self, database: Database) -> Commit:
        base, snapshot, changes = self._base, self.snapshot, self._changes
        if snapshot is base.snapshot and not self.erases:
            return base
        if base.snapshot.settings.scales is None:
            check_first_scales(snapshot)
        if self.erases:
            return commits.replace_catalog(snapshot, self.maker)
        if self.made_files:
            files.sync_directory(snapshot.folder)
        if (
            changes is not None
            and base.summary.changes + len(changes) <= commits.MAX_CHANGES
            # An earlier release would misread an edit, and only a rewrite raises the version.
            and (snapshot.format_version == FORMAT_VERSION or not any(change.edits for change in changes))
            and snapshot.definition is base.snapshot.definition
            and tuple(part.entry for part in snapshot.stored) == base.manifest.segments
        ):
            return commits.append_changes(database, base, snapshot, changes)
        return commits.rewrite_catalog(database, snapshot, self.maker.next_file)

    def _with_open_scales(self, definition: Definition) -> Definition:
        """Scales that this transaction gave to an empty index are taken anew until it has a segment."""
        if definition.settings.scales is None or self._base.snapshot.settings.scales or self.snapshot.stored:
            return definition
        return replace(definition, settings=replace(definition.settings, scales=None))

    def _advance(
        self,
        stored: Sequence[StoredPart],
        pending: Pending,
        definition: Definition | None = None,
        next_id: int = 0,
    ) -> None:
        old = self.snapshot
        self.snapshot = Snapshot(
            old.folder,
            definition or old.definition,
            tuple(part for part in stored if part.rows),
            pending,
            self._base.summary.generation + 1,
            max(next_id, old.next_id),
            old.format_version,
        )

    def _log(self, change: Change) -> None:
        if self._changes is not None:
            self._changes.append(change)
            if len(self._changes) > commits.MAX_CHANGES:
                self._changes = None

    def _remove(self, ids: IntArray) -> None:
        """Delete those of these distinct ids that exist."""
        snapshot = self.snapshot
        stored = []
        for part in snapshot.stored:
            positions = part.positions_of(ids)
            stored.append(self._without(part, positions[positions >= 0]))
        if len(held := ids[snapshot.pending.holds(ids)]):
            self._log(Change.deleting(PENDING, held))
        if len(held) or tuple(stored) != snapshot.stored:
            self._advance(stored, snapshot.pending.without(held))

    def _without(self, part: StoredPart, positions: IntArray) -> StoredPart:
        if not len(positions):
            return part
        part = part.without(positions)
        if part.rows and len(part.recent) > merging.MAX_RECENT_DELETIONS:
            return self.maker.write_deletions(part, part.deleted())
        self._log(Change.deleting(part.entry.number, positions))
        return part

    def settle(self) -> None:
        """Keep the catalog small, the segments few, and their deleted share low."""
        pending = self.snapshot.pending
        if not merging.fits_in_catalog(len(pending.held_ids), pending.bytes) and 2 * pending.rows < len(
            pending.held_ids
        ):
            # Mostly rows that were replaced: dropping them makes room without a segment.
            self._advance(self.snapshot.stored, pending.repacked(self.snapshot.definition))
            self._changes = None
        # Only a segment keeps the distances that tell a metric function from another.
        if self.snapshot.settings.function and not self.snapshot.stored and self.snapshot.pending.rows > 1:
            self._merge([self.snapshot.pending])
        while parts := merging.plan_merge(self.snapshot.stored, self.snapshot.pending):
            self._merge(parts)

    def _merge(self, parts: Sequence[Part]) -> None:
        snapshot, started = self.snapshot, time.perf_counter()
        _log.info(
            "Merging %d rows of %s, from %d parts",
            sum(part.rows for part in parts),
            snapshot.folder,
            len(parts),
        )
        rows = chain.from_iterable(live_rows(snapshot.definition, part) for part in parts)
        merged, _ = self.maker.write_part(snapshot.definition, rows, kept_labels(parts))
        assert merged is not None
        _log.info("Merged them into %s in %.2f s", merged.entry.segment.name, time.perf_counter() - started)
        stored = [part for part in snapshot.stored if part not in parts]
        self._advance(
            [*stored, merged], Pending(snapshot.definition) if snapshot.pending in parts else snapshot.pending
        )
        self._changes = None


def _take_small(rows: Iterator[Rows], definition: Definition) -> tuple[Batch | None, Iterator[Rows] | None]:
    """All the rows as one batch if they fit in the catalog, or else all of them still to be read."""
    taken: list[Rows] = []
    count = size = 0
    for ids, vectors, columns in rows:
        count += len(ids)
        size += vectors.nbytes + (0 if columns is None else columns.nbytes)
        if not merging.fits_in_catalog(count, size):
            return None, chain(taken, [Rows(ids, vectors, columns)], rows)
        # The caller may fill its arrays anew for the next chunk, or after the call.
        taken.append(Rows(ids, vectors.copy(), None if columns is None else _detached(columns)))
    if not taken:
        return None, None
    ids, vectors, columns = taken[0]
    if len(taken) > 1:
        ids, vectors = (
            np.concatenate([piece.ids for piece in taken]),
            np.concatenate([piece[1] for piece in taken]),
        )
        if definition.schema:
            from engine.attributes.schema import concatenate

            columns = concatenate([piece.columns for piece in taken])
    require_distinct(Rows(ids, vectors, columns), definition.has_keys)
    return Batch(ids, vectors, b"" if columns is None else columns.serialize().to_pybytes()), None


def _detached(columns: pa.RecordBatch) -> pa.RecordBatch:
    import pyarrow as pa

    return pa.ipc.read_record_batch(columns.serialize(), columns.schema)


def _settled(settings: Settings, pending: Pending) -> Settings:
    metric = metric_of(settings)
    metric.observe(pending.vectors)
    return metric.settled()
