"""A part is what a query searches: a segment, less its deleted rows, with its keys and attributes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.blocks import BlockFile
from engine.catalog import masks
from engine.catalog.caching import RecentValues, lazy
from engine.catalog.manifest import NO_IDS, SegmentEntry
from engine.catalog.masks import Mask
from engine.segment import Segment

if TYPE_CHECKING:
    from engine.attributes.condition import Condition
    from engine.attributes.table import FileTable, Table

OnDamage = Callable[[str], None]

KEPT_CONDITIONS = 32


class Match(NamedTuple):
    """The rows of a part that pass a filter, and the blocks that it took to find them."""

    mask: Mask | None
    rows: int
    pages: int = 0


class Part(ABC):
    """Immutable, and safe to share among threads."""

    rows: int
    """How many are live."""

    if TYPE_CHECKING:

        @property
        def segment(self) -> Segment:
            """The rows, deleted ones included."""

        @property
        def live(self) -> Mask | None:
            """The positions that are not deleted."""

        @property
        def table(self) -> Table | None:
            """None if the index had no columns when the rows were written."""

    @abstractmethod
    def holds(self, ids: IntArray) -> NDArray[np.bool_]:
        """Whether each id is a live row here."""

    def passing(self, condition: Condition) -> Match:
        """The live rows that pass."""
        if self.table is None:
            return Match(self.live, self.rows) if condition.passes_nulls() else self.among(NO_IDS)
        mask, pages = self._evaluated(condition, self.table)
        return self._live_only(mask, pages)

    def among(self, ids: IntArray) -> Match:
        """The live rows with these ids."""
        mask = masks.empty(self.segment.positions)
        self._mark(mask, ids)
        return self._live_only(mask, 0)

    def _evaluated(self, condition: Condition, table: Table) -> tuple[Mask, int]:
        mask = masks.empty(self.segment.positions)
        needed = np.zeros(table.blocks, np.bool_)
        for ids, blocks in condition.matches(table):
            self._mark(mask, ids)
            needed[blocks] = True
        return mask, int(needed.sum())

    def _mark(self, mask: Mask, ids: IntArray) -> None:
        positions = self.segment.positions_of(ids)
        masks.insert(mask, positions[positions >= 0])

    def _live_only(self, mask: Mask, pages: int) -> Match:
        if self.live is not None:
            mask = mask & self.live
        return Match(mask, masks.count(mask), pages)


class SegmentFiles:
    """A segment and its table, mapped. Outlives snapshots, and so does what is cached here."""

    def __init__(self, inode: int, segment: Segment, table_file: BlockFile | None) -> None:
        self.segment = segment
        self.table_file = table_file
        self.evaluated: RecentValues[tuple[Mask, int]] = RecentValues(KEPT_CONDITIONS)
        # A mapped file's inode cannot be given to another, so this tells whether the path is still ours.
        self.inode = inode

    @lazy
    def table(self) -> FileTable | None:
        """Made on first use, because it imports pyarrow."""
        if self.table_file is None:
            return None
        from engine.attributes.table import FileTable

        return FileTable(self.table_file)


class StoredPart(Part):
    """A part on disk. Its deletions are those in its file of bits, and `recent`, which the catalog holds."""

    def __init__(
        self,
        entry: SegmentEntry,
        files: SegmentFiles,
        deletions: BlockFile | None = None,
        recent: IntArray = NO_IDS,
    ) -> None:
        self.entry = entry
        self.files = files
        self.deletions = deletions
        self.recent = recent
        self.rows = entry.rows - entry.deleted - len(recent)

    @lazy
    def segment(self) -> Segment:
        return self.files.segment

    @lazy
    def table(self) -> FileTable | None:
        return self.files.table

    @lazy
    def live(self) -> Mask | None:
        return None if self.rows == self.entry.rows else ~self.deleted()

    def deleted(self, on_damage: OnDamage | None = None) -> Mask:
        """A new mask of the deleted positions. With `on_damage`, those in doubt count as deleted."""
        mask = masks.empty(self.segment.positions)
        if (file := self.deletions) is not None:
            blocks = np.arange(file.blocks)
            if on_damage is None:
                file.require(blocks)
            mask |= file.data[: len(mask)]
            for block in blocks[~file.sound(blocks)].tolist():
                mask[block * file.block_size : (block + 1) * file.block_size] = 0xFF
                assert on_damage is not None
                on_damage(
                    f"{file.path}: block {block} is damaged. Up to {8 * file.block_size} rows are left out, "
                    "because they may have been deleted."
                )
        masks.insert(mask, self.recent)
        return mask

    def positions_of(self, ids: IntArray) -> IntArray:
        """Each id's position, or -1 unless it is live. Needs no mask as long as the part."""
        positions = self.segment.positions_of(ids)
        if self.rows == self.entry.rows or not len(places := (positions >= 0).nonzero()[0]):
            return positions
        found = positions[places]
        dead = np.zeros(len(found), np.bool_)
        if len(self.recent):
            dead |= self.recent.take(self.recent.searchsorted(found), mode="clip") == found
        if self.deletions is not None:
            self.deletions.require((found >> 3) // self.deletions.block_size)
            dead |= masks.contains(self.deletions.data, found)
        positions[places[dead]] = -1
        return positions

    def holds(self, ids: IntArray) -> NDArray[np.bool_]:
        return self.positions_of(ids) >= 0

    def without(self, positions: IntArray) -> StoredPart:
        """The part after deleting these distinct, live positions."""
        # The stable sort is quick on an array that is sorted but for its end.
        recent = np.sort(np.concatenate([self.recent, positions]), kind="stable")
        return StoredPart(self.entry, self.files, self.deletions, recent)

    def _evaluated(self, condition: Condition, table: Table) -> tuple[Mask, int]:
        evaluate = super()._evaluated
        return self.files.evaluated.get(condition, lambda: evaluate(condition, table))
