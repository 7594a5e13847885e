"""Columns for given ids, gathered from the tables of several parts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from engine.arrays import IntArray
from engine.attributes.buffers import arrow_integers
from engine.attributes.schema import concatenate, conform
from engine.attributes.table import Excerpt, Table
from engine.pager.counter import IO_COUNTERS


class Gathered:
    """Copies of some rows' columns, which need no file and become Arrow arrays when they are asked for.

    The tables come newest first. Of the copies of an id only the newest can be live, so deletions
    need not be consulted. Query i has `ids[offsets[i]:offsets[i + 1]]`, where -1 is padding.
    """

    __slots__ = ("_excerpts", "_left", "_schema", "counters")

    def __init__(
        self, tables: Sequence[Table], schema: pa.Schema, ids: IntArray, offsets: IntArray | None = None
    ) -> None:
        offsets = np.array([0, ids.size]) if offsets is None else offsets
        self._schema, self._left = schema, ids.flatten()
        self._excerpts: list[Excerpt] = []
        self.counters, found = np.zeros((len(offsets) - 1, IO_COUNTERS), np.int64), 0
        """What each query read."""
        for table in tables:
            if found < ids.size:
                excerpt = table.take(self._left, offsets, self.counters)
                found += len(excerpt.places)
                if len(excerpt.places):
                    self._excerpts.append(excerpt)

    def batch(self, with_padding: bool = True) -> pa.RecordBatch:
        """A row for each id, null for those in no table."""
        sources, found = np.full(len(self._left), -1), 0
        for excerpt in self._excerpts:
            sources[excerpt.places] = np.arange(found, found + len(excerpt.places))
            found += len(excerpt.places)
        if not with_padding:
            sources = sources[self._left != -1]
        batches = [conform(each.decode(), self._schema, len(each.places)) for each in self._excerpts]
        if not batches:
            return conform(None, self._schema, len(sources))
        if len(batches) == 1 and found == len(sources):
            return batches[0]
        return concatenate(batches).take(arrow_integers(sources, sources >= 0))

    def __call__(self) -> pa.Table:
        """A row for each hit."""
        return pa.Table.from_batches([self.batch(with_padding=False)])

    def __reduce__(self) -> tuple[Any, ...]:
        # As the finished table, because an excerpt of pending rows holds all of them.
        return pa.table, (self(),)
