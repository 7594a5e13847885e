"""The tables of format 1, whose records lie in order of arrival and begin with their ids."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.lookup import Lookup, LookupShape
from engine.attributes.table import UNCOUNTED, FileTable, Hits, Layer, Readers
from engine.pager.blocks import BlockFile
from engine.segment import Segment
from engine.settings import PLACES_PER_PART


class Format1Table(FileTable):
    """A position finds its record by way of its id."""

    def __init__(self, file: BlockFile, segment: Segment) -> None:
        super().__init__(file, has_ids=True)
        self._segment, self._first_id = segment, int(file.description["first_id"] or 0)
        shape = file.description["by_id"] and LookupShape(*file.description["by_id"])
        self._by_id = Lookup(file.pages, shape) if shape else None
        self.row_blocks += shape.height if shape else 0

    def rows_at(self, positions: IntArray, readers: Readers = UNCOUNTED) -> IntArray:
        ids = self._segment.ids_at(positions, readers.of(self._segment.pages))
        if self._by_id is None:
            return np.where(ids < self._first_id, -1, ids - self._first_id)
        return self._by_id.records_of(ids, 0, readers.of(self._pages))

    def take(self, hits: Hits, first_place: int) -> Callable[[], Layer | None]:
        is_here = hits.places // PLACES_PER_PART == first_place // PLACES_PER_PART
        return self._take(hits, np.where(is_here, hits.ids, -1), self._first_id)

    def covers(self, segment: Segment) -> bool:
        for positions, _, ids in segment.chunks():
            rows = self.rows_at(positions)
            if not 0 <= rows.min() <= rows.max() < self.rows or (self._records(rows)["id"] != ids).any():
                return False
        return self.rows == segment.rows

    def unreadable(self, positions: IntArray) -> NDArray[np.bool_]:
        return self._excerpts.unreadable(self._segment.ids_at(positions), self._first_id)

    def positions_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        found = super().positions_of(keys, hashes)
        found[found >= 0] = self._segment.positions_of(self._records(found[found >= 0])["id"])
        return found
