"""Results by query, as benchmarks keep their ground truth. Everything is little-endian.

=================  =========================================================================
ivecs              for each query: a count, then that many ids, all int32
DiskANN, k-NN      m and k, then m × k ids, all uint32; then m × k distances as float32
DiskANN, radius    m and the total, then m counts, then the ids, all uint32; then the distances
=================  =========================================================================

With k, short rows are padded with the id -1 (all bits set) and an infinite distance.
"""

import shutil
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.output.encoders import Encoder
from engine.formats.output.target import Target

_HITS_AT_ONCE = 1 << 20


class Hits(NamedTuple):
    """The hits of consecutive queries, one query after the other."""

    counts: Array
    ids: Array
    distances: Array


class Grouper:
    """Regroups a long table, ordered by query, into whole queries, with those that had no hits."""

    def __init__(self, k: int | None, queries: int | None) -> None:
        self._k, self._queries = k, queries
        self.done = 0
        # The last query seen, whose hits may continue in the next table.
        self._held: list[tuple[Array, ...]] = []
        self._last = -1

    def add(self, table: pa.Table) -> Iterator[Hits]:
        if not len(table):
            return
        columns = tuple(table[name].to_numpy() for name in ("query", "id", "distance"))
        query = columns[0]
        steps = np.diff(query, prepend=self._last)
        numbered = steps.max() <= 1 if self._queries is None else query[-1] < self._queries
        if steps.min() < 0 or query[0] < 0 or not numbered:
            raise InvalidInputError(
                "This format has a row for each query, so queries must be numbered 0, 1, 2... in order. "
                "Write CSV or Parquet instead."
            )
        self._last = int(query[-1])
        if self._last > self.done:
            cut = int(np.searchsorted(query, self._last))
            self._held.append(tuple(column[:cut] for column in columns))
            yield from self._release(self._last)
            columns = tuple(column[cut:] for column in columns)
        self._held.append(columns)

    def finish(self) -> Iterator[Hits]:
        return self._release(self._last + 1 if self._queries is None else self._queries)

    def _release(self, end: int) -> Iterator[Hits]:
        held, self._held = self._held or [(np.empty(0, np.int64),) * 3], []
        query, ids, distances = map(np.concatenate, zip(*held, strict=True))
        while self.done < end:
            stop = min(end, self.done + max(1, _HITS_AT_ONCE // (self._k or 1)))
            rows = slice(*np.searchsorted(query, [self.done, stop]))
            counts = np.bincount(query[rows] - self.done, minlength=stop - self.done)
            self.done = stop
            yield self._padded(Hits(counts, ids[rows], distances[rows]))

    def _padded(self, hits: Hits) -> Hits:
        if self._k is None or (hits.counts == self._k).all():
            return hits
        if hits.counts.max() > self._k:
            raise InvalidInputError(f"A query has {hits.counts.max()} hits, which is more than k={self._k}.")
        real = (np.arange(self._k) < hits.counts[:, None]).reshape(-1)
        ids, distances = np.full(len(real), -1), np.full(len(real), np.inf)
        ids[real], distances[real] = hits.ids, hits.distances
        return Hits(np.full(len(hits.counts), self._k), ids, distances)


class GroundTruth(Encoder):
    """ivecs, or one of DiskANN's two layouts."""

    def __init__(self, target: Target, schema: pa.Schema, k: int | None, queries: int | None) -> None:
        super().__init__(target, schema)
        if not {"query", "id", "distance"} <= set(schema.names):
            raise InvalidInputError(f".{target.format} holds the hits of queries only. Write CSV or Parquet.")
        self._k, self._grouper, self._total = k, Grouper(k, queries), 0
        self._sections = [] if target.format == "ivecs" else [target.spool() for _ in Hits._fields]

    def write(self, table: pa.Table) -> None:
        for hits in self._grouper.add(table):
            self._write(hits)

    def finish(self) -> None:
        for hits in self._grouper.finish():
            self._write(hits)
        if self._sections:
            sizes = np.array([self._grouper.done, self._k or self._total])
            self.target.file.write(self._narrow(sizes, "count").tobytes())
            for section in self._sections[1 if self._k else 0 :]:
                section.seek(0)
                shutil.copyfileobj(section, self.target.file)

    def _write(self, hits: Hits) -> None:
        counts, ids = self._narrow(hits.counts, "count"), self._narrow(hits.ids, "id")
        self._total += len(ids)
        if not self._sections:
            self.target.file.write(np.insert(ids, np.cumsum(hits.counts) - hits.counts, counts).tobytes())
            return
        with np.errstate(over="ignore"):
            distances = hits.distances.astype("<f4")
        if (np.isinf(distances) & np.isfinite(hits.distances)).any():
            raise InvalidInputError("A distance overflows this format's float32. Write .npz or Parquet.")
        for section, values in zip(self._sections, (counts, ids, distances), strict=True):
            section.write(values.tobytes())

    def _narrow(self, values: Array, what: str) -> Array:
        largest = 2**32 - 2 if self._sections else 2**31 - 1
        if values.max(initial=0) > largest:
            raise InvalidInputError(
                f"The {what} {values.max()} is over this format's limit of {largest}. Write .npz or Parquet."
            )
        return values.astype("<u4")
