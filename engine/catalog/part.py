"""A part is what a query searches: a segment, less its deleted rows, with its keys and attributes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.caching import RecentValues, lazy
from engine.catalog.manifest import NO_IDS, SegmentEntry
from engine.catalog.masks import Mask
from engine.errors import InvalidInputError
from engine.pager.blocks import BlockFile
from engine.pager.file import Reader, Reads
from engine.segment import Segment

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.table import FileTable, Table
    from engine.conditions.condition import Condition

OnDamage = Callable[[str], None]

KEPT_CONDITIONS = 32
# As many bytes as a table is scanned by.
_IDS_AT_ONCE = 1 << 20


class Match(NamedTuple):
    """The rows of a part that pass a filter, and what was read to find them."""

    mask: Mask | None
    rows: int
    reads: tuple[Reads, ...] = ()


class Verdicts(NamedTuple):
    """A condition's answer for a segment, deleted rows included, so that other snapshots can use it."""

    passed: Mask
    reads: Reads
    skipped: Mask | None
    """Deleted rows that were left out, because one of them caused an error."""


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
        if self.table is None and not condition.uses_id:
            all_pass = condition.passes(np.zeros(1, np.int64), {})[0]
            return Match(self.live, self.rows) if all_pass else self.among(NO_IDS)
        verdicts = self._verdicts(condition)
        return self._live_only(verdicts.passed, verdicts.reads)

    def among(self, ids: IntArray) -> Match:
        """The live rows with these ids."""
        mask, reads = masks.empty(self.segment.positions), Reads()
        with self.segment.pages.counting(reads) as reader:
            self._mark(mask, ids, reader)
        return self._live_only(mask, reads)

    def _verdicts(self, condition: Condition) -> Verdicts:
        passed, skipped, reads = masks.empty(self.segment.positions), None, Reads()
        with self.segment.pages.counting(reads) as reader:
            for ids, columns in self._pieces(condition, reads, reader):
                try:
                    self._mark(passed, ids[condition.passes(ids, columns)], reader)
                except InvalidInputError:
                    if (live := self.holds(ids)).all():
                        raise
                    self._mark(passed, ids[live][condition.passes(ids, columns, only=live)], reader)
                    skipped = np.zeros_like(passed) if skipped is None else skipped
                    self._mark(skipped, ids[~live], reader)
        return Verdicts(passed, reads, skipped)

    def _pieces(
        self, condition: Condition, reads: Reads, reader: Reader
    ) -> Iterator[tuple[IntArray, dict[str, pa.Array]]]:
        """Every row's id, and the columns that the condition names."""
        if self.table is not None:
            held = set(self.table.schema.names)
            names = [name for name in condition.names if name in held]
            for ids, arrays in self.table.scan(names, reads):
                yield ids, dict(zip(names, arrays, strict=True))
            return
        segment = self.segment
        for start in range(0, segment.positions, _IDS_AT_ONCE):
            ids = segment.ids_at(np.arange(start, min(start + _IDS_AT_ONCE, segment.positions)), reader)
            yield ids[ids >= 0], {}

    def _mark(self, mask: Mask, ids: IntArray, reader: Reader) -> None:
        positions = self.segment.positions_of(ids, reader)
        masks.insert(mask, positions[positions >= 0])

    def _live_only(self, mask: Mask, reads: Reads) -> Match:
        if self.live is not None:
            mask = mask & self.live
        return Match(mask, masks.count(mask), (reads,))


class SegmentFiles:
    """A segment and its table, mapped. Outlives snapshots, and so does what is cached here."""

    def __init__(self, inode: int, segment: Segment, table_file: BlockFile | None) -> None:
        self.segment = segment
        self.table_file = table_file
        self.evaluated: RecentValues[Verdicts] = RecentValues(KEPT_CONDITIONS)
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
            dead |= self.deletions.pages.gather(found >> 3, 1) >> (found & 7) & 1 == 1
        positions[places[dead]] = -1
        return positions

    def holds(self, ids: IntArray) -> NDArray[np.bool_]:
        return self.positions_of(ids) >= 0

    def without(self, positions: IntArray) -> StoredPart:
        """The part after deleting these distinct, live positions."""
        # The stable sort is quick on an array that is sorted but for its end.
        recent = np.sort(np.concatenate([self.recent, positions]), kind="stable")
        return StoredPart(self.entry, self.files, self.deletions, recent)

    def _verdicts(self, condition: Condition) -> Verdicts:
        evaluate = super()._verdicts
        return self.files.evaluated.get(condition, lambda: evaluate(condition), self._is_covered_by)

    def _is_covered_by(self, verdicts: Verdicts) -> bool:
        """Rows that another snapshot skipped may be live in an older one, or after a rollback."""
        return verdicts.skipped is None or (
            self.live is not None and not (verdicts.skipped & self.live).any()
        )
