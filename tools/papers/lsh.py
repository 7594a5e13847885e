"""Euclidean locality-sensitive hashing (Datar and others, 2004), with candidates checked exactly.

A table's key joins several hashes ⌊(a·x + u) / w⌋. A table is its keys, sorted, beside their rows' ids.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tools.papers.compiled import compiled, squared_distance
from tools.papers.data import Integers, Rows


class Tables(NamedTuple):
    """A line of each array per table. The directions and offsets are in units of w."""

    directions: Rows
    offsets: Rows
    keys: NDArray[np.uint32]
    ids: NDArray[np.int32]


class EuclideanLSH:
    """An approximate radius search that never returns a row outside the radius."""

    def __init__(self, rows: Rows, width: float, hashes: int, tables: int) -> None:
        self._rows = rows
        self._tables = Tables(
            np.empty((tables, hashes, rows.shape[1]), np.float32),
            np.empty((tables, hashes), np.float32),
            np.empty((tables, len(rows)), np.uint32),
            np.empty((tables, len(rows)), np.int32),
        )
        random = np.random.default_rng(0)
        for directions, offsets, keys, ids in zip(*self._tables, strict=True):
            directions[:], offsets[:] = random.normal(size=directions.shape) / width, random.random(hashes)
            unsorted = _keys(rows, directions, offsets)
            ids[:] = np.argsort(unsorted)
            keys[:] = unsorted[ids]

    def keep_tables(self, count: int) -> None:
        """Become the index that `tables=count` would have built."""
        self._tables = Tables(*(array[:count] for array in self._tables))  # type: ignore[arg-type]

    @property
    def bytes(self) -> int:
        return self._rows.nbytes + sum(array.nbytes for array in self._tables)

    def search_radius(self, queries: Rows, radius: float) -> tuple[Integers, Integers, int]:
        """The hits' ids, each query's offset into them, and the number of rows checked."""
        return _search(self._rows, self._tables, queries, radius)


@compiled
def _keys(rows: Rows, directions: Rows, offsets: Rows) -> NDArray[np.uint32]:
    keys = np.empty(len(rows), np.uint32)
    for row in range(len(rows)):
        key = 0
        for index in range(len(offsets)):
            position = offsets[index]
            for axis in range(rows.shape[1]):
                position += directions[index, axis] * rows[row, axis]
            key = (key * 1_000_003 + int(np.floor(position))) & 0xFFFFFFFF
        keys[row] = key
    return keys


@compiled
def _search(rows: Rows, tables: Tables, queries: Rows, radius: float) -> tuple[Integers, Integers, int]:
    wanted = [_keys(queries, tables.directions[t], tables.offsets[t]) for t in range(len(tables.keys))]
    last_seen_by = np.full(len(rows), -1, np.int32)
    hits, offsets, checked = [], np.zeros(len(queries) + 1, np.int64), 0
    for query in range(len(queries)):
        for table in range(len(wanted)):
            keys, key = tables.keys[table], wanted[table][query]
            place = np.searchsorted(keys, key)
            while place < len(keys) and keys[place] == key:
                row = tables.ids[table, place]
                place += 1
                if last_seen_by[row] != query:
                    last_seen_by[row] = query
                    checked += 1
                    if squared_distance(rows[row], queries[query]) <= radius * radius:
                        hits.append(np.int64(row))
        offsets[query + 1] = len(hits)
    return np.array(hits), offsets, checked
