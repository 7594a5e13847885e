"""A part is what a query searches: a segment, less its deleted rows, with its keys and attributes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.caching import RecentValues
from engine.catalog.edits import NO_EDITS, Edits
from engine.catalog.manifest import NO_IDS, SegmentEntry
from engine.catalog.masks import Mask
from engine.pager.blocks import BlockFile
from engine.pager.file import Reads
from engine.segment import Segment

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.columns import Columns
    from engine.attributes.table import FileTable, Readers, Table

OnDamage = Callable[[str], None]

KEPT_CONDITIONS = 32
_KEPT_SCANS = 4


class Piece(NamedTuple):
    """Some rows of a part, in order of position."""

    positions: IntArray
    ids: IntArray
    columns: pa.RecordBatch


class Verdicts(NamedTuple):
    """A condition's answer for a segment, deleted rows included, so that other snapshots can use it."""

    passed: Mask
    reads: Reads
    skipped: Mask | None
    """Deleted rows that were left out, because one of them caused an error."""
    edited: tuple[Table, ...] = ()
    """The edits to the condition's columns that it took into account."""


@dataclass
class KeptScan:
    """Some columns as a segment's files hold them, for a condition that recurs with other values."""

    bytes: float = math.inf
    """Known once they have been read."""
    pages: int = 0
    pieces: list[Piece] | None = None


class Part(ABC):
    """Immutable, and safe to share among threads."""

    rows: int
    """How many are live."""
    positions: int
    """Those of deleted rows and padding too."""
    has_padding = False

    if TYPE_CHECKING:

        @property
        def segment(self) -> Segment:
            """The rows, deleted ones included."""

        @property
        def live(self) -> Mask | None:
            """The positions that are not deleted."""

        @property
        def columns(self) -> Columns:
            """The keys and attributes. Asking for them imports pyarrow."""

    @property
    def segment_for_batches(self) -> Segment:
        """The same positions, with whatever it takes many queries to repay."""
        return self.segment

    @abstractmethod
    def positions_of(self, ids: IntArray, reads: Reads | None = None) -> IntArray:
        """Each id's position, or -1 unless it is live."""

    @abstractmethod
    def ids_at(self, positions: IntArray, readers: Readers | None = None) -> IntArray:
        """With -1 for padding."""

    @abstractmethod
    def positions_of_keys(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        """Each key's position, or -1 unless it is live."""

    def holds(self, ids: IntArray) -> NDArray[np.bool_]:
        """Whether each id is a live row here."""
        return self.positions_of(ids) >= 0

    def scan(
        self, schema: pa.Schema, mask: Mask | None, reads: Reads | None = None, with_ids: bool = True
    ) -> Iterator[Piece]:
        """Some columns of the rows in a mask, in bounded pieces. Unless `with_ids`, the ids mean nothing."""
        from engine.attributes.table import Readers

        with Readers(reads) as readers:
            for positions in masks.in_pieces(mask, self.positions, self.columns.rows_at_once(schema.names)):
                ids = self.ids_at(positions, readers) if with_ids or self.has_padding else positions
                if self.has_padding:
                    positions, ids = positions[ids >= 0], ids[ids >= 0]
                for at, batch in self.columns.read(schema, positions, readers):
                    yield Piece(positions[at], ids[at], batch)

    def scan_for_keys(self, keys: pa.Array) -> IntArray:
        """Each key's position, or -1 unless it is live. It reads all the part's keys."""
        import pyarrow as pa

        from engine.attributes.schema import KEY
        from engine.attributes.table import rows_among

        found = np.full(len(keys), -1)
        for positions, _, batch in self.scan(pa.schema({KEY: pa.string()}), self.live, with_ids=False):
            rows = rows_among(batch.column(0), keys)
            found[rows >= 0] = positions[rows[rows >= 0]]
        return found


class TableFile:
    """A table or a patch, mapped. It is decoded on first use, because that imports pyarrow."""

    def __init__(self, blocks: BlockFile | None, segment: Segment, names: tuple[str, ...] = ()) -> None:
        """For salvage, a lost patch has no `blocks`. Its columns, `names`, are then null throughout."""
        self.blocks, self._segment, self._names = blocks, segment, names

    @cached_property
    def table(self) -> Table:
        import pyarrow as pa

        from engine.attributes.format1 import Format1Table
        from engine.attributes.table import FileTable, MemoryTable

        if self.blocks is None:
            nulls = [pa.nulls(self._segment.positions)] * len(self._names)
            return MemoryTable(pa.RecordBatch.from_arrays(nulls, self._names))
        if "first_id" in self.blocks.description:
            return Format1Table(self.blocks, self._segment)
        return FileTable(self.blocks)


class SegmentFiles:
    """A segment and its table. Outlives snapshots, and so does what is cached here."""

    def __init__(self, inode: int, segment: Segment, table: TableFile | None) -> None:
        self.segment, self.table = segment, table
        self.verdicts: RecentValues[Verdicts] = RecentValues(KEPT_CONDITIONS)
        self.scans: RecentValues[KeptScan] = RecentValues(_KEPT_SCANS)
        # A mapped file's inode cannot be given to another, so this tells whether the path is still ours.
        self.inode = inode


@dataclass(eq=False)
class StoredPart(Part):
    """A part on disk. Beyond its files, it has the `recent` deletions and the `edits` in the catalog."""

    entry: SegmentEntry
    files: SegmentFiles
    deletions: BlockFile | None = None
    recent: IntArray = field(default_factory=lambda: NO_IDS)
    patches: tuple[TableFile, ...] = ()
    edits: Edits = NO_EDITS

    def __post_init__(self) -> None:
        self.rows = self.entry.rows - self.entry.deleted - len(self.recent)
        self.positions = self.files.segment.positions
        self.has_padding = self.positions > self.entry.rows

    @cached_property
    def segment(self) -> Segment:
        return self.files.segment

    @property
    def tables(self) -> list[TableFile]:
        """Lowest first."""
        return [*filter(None, [self.files.table]), *self.patches]

    @property
    def block_files(self) -> list[BlockFile]:
        """All files but the segment."""
        return [*filter(None, [*(table.blocks for table in self.tables), self.deletions])]

    @cached_property
    def columns(self) -> Columns:
        from engine.attributes.columns import Columns

        return Columns([*(file.table for file in self.tables), *self.edits.tables.values()], self.positions)

    @cached_property
    def live(self) -> Mask | None:
        return None if self.rows == self.entry.rows else ~self.deleted()

    def deleted(self, on_damage: OnDamage | None = None) -> Mask:
        """A new mask of the deleted positions. With `on_damage`, those in doubt count as deleted."""
        mask = masks.empty(self.segment.positions)
        if (file := self.deletions) is not None:
            size = file.block_size
            damaged = [] if on_damage is None else list(file.pages.damaged_pages(0, file.blocks))
            sound, blocks = (
                np.delete(np.arange(file.blocks), damaged),
                np.full((file.blocks, size), 0xFF, np.uint8),
            )
            blocks[sound] = file.pages.gather(sound * size, size).reshape(-1, size)
            mask |= blocks.reshape(-1)[: len(mask)]
            for block in damaged:
                assert on_damage is not None
                on_damage(
                    f"{file.path}: block {block} is damaged. Up to {8 * file.block_size} rows are left out, "
                    "because they may have been deleted."
                )
        masks.insert(mask, self.recent)
        return mask

    def positions_of(self, ids: IntArray, reads: Reads | None = None) -> IntArray:
        with nullcontext() if reads is None else self.segment.pages.counting(reads) as reader:
            return self.only_live(self.segment.positions_of(ids, reader))

    def ids_at(self, positions: IntArray, readers: Readers | None = None) -> IntArray:
        return self.segment.ids_at(positions, None if readers is None else readers.of(self.segment.pages))

    def positions_of_keys(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        # Not through `columns`, which would decode the edits.
        return self.only_live(cast("FileTable", self.tables[0].table).positions_of(keys, hashes))

    def only_live(self, positions: IntArray) -> IntArray:
        """Puts -1 in place of those that are deleted. It needs no mask as long as the part."""
        if self.rows == self.entry.rows or not len(held := (positions >= 0).nonzero()[0]):
            return positions
        found = positions[held]
        dead = np.zeros(len(found), np.bool_)
        if len(self.recent):
            dead |= self.recent.take(self.recent.searchsorted(found), mode="clip") == found
        if self.deletions is not None:
            dead |= self.deletions.pages.gather(found >> 3, 1) >> (found & 7) & 1 == 1
        positions[held[dead]] = -1
        return positions

    def without(self, positions: IntArray) -> StoredPart:
        """The part after deleting these distinct, live positions."""
        # The stable sort is quick on an array that is sorted but for its end.
        return replace(self, recent=np.sort(np.concatenate([self.recent, positions]), kind="stable"))
