"""Results by query, as benchmarks keep their ground truth. Everything is little-endian.

==================  =========================================================================
ivecs               for each query: a count, then that many ids, all int32
gt, ibin: k-NN      m and k, then m × k ids, all 32-bit; then m × k distances as float32
gt, ibin: radius    m and the total, then m counts, then the ids, all 32-bit; then the distances
==================  =========================================================================

With k, short rows are padded with the id -1 (all bits set) and an infinite distance.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.output.target import Encoder, Target

_HIT = np.dtype([("id", np.int64), ("distance", np.float64)])
_HITS_AT_ONCE = 1 << 20
# DiskANN keeps the square of L2, which for cosine is between unit vectors, and the product itself.
_AS_DISKANN: dict[bytes, Callable[[Array], Array]] = {
    b"euclidean": np.square,
    b"cosine": lambda distances: 2 * distances,
    b"inner_product": lambda distances: 0 - distances,
}


class Hits:
    """Keeps a long table's hits in a temporary file, and gives them back by query."""

    def __init__(self, target: Target) -> None:
        self._k, self._queries, self._spool = target.k, target.queries, target.spool()
        self._runs: list[tuple[Array, Array]] = []
        self._last = -1

    def add(self, table: pa.Table) -> None:
        query, ids, distances = (table[name].to_numpy() for name in ("query", "id", "distance"))
        steps = np.diff(query, prepend=self._last)
        numbered = steps.max() <= 1 if self._queries is None else query[-1] < self._queries
        if steps.min() < 0 or query[0] < 0 or not numbered:
            raise InvalidInputError(
                "This format has a row for each query, so queries must be numbered 0, 1, 2... in order. "
                "Write CSV or Parquet instead."
            )
        self._last = int(query[-1])
        self._runs.append(np.unique(query, return_counts=True))
        self._spool.write(np.rec.fromarrays([ids, distances], _HIT).tobytes())

    def counts(self) -> Array:
        counts = np.zeros(self._last + 1 if self._queries is None else self._queries, np.int64)
        for queries, hits in self._runs:
            counts[queries] += hits
        if self._k is not None and counts.max(initial=0) > self._k:
            raise InvalidInputError(f"A query has {counts.max()} hits, which is more than k={self._k}.")
        return counts

    def pieces(self) -> Iterator[tuple[Array, Array]]:
        """The counts and the hits of some queries at a time, padded to k."""
        every = self.counts()
        sizes = every if self._k is None else np.full(len(every), self._k)
        cuts = np.flatnonzero(np.diff(sizes.cumsum() // _HITS_AT_ONCE)) + 1
        self._spool.seek(0)
        for counts, padded in zip(np.split(every, cuts), np.split(sizes, cuts), strict=True):
            hits = np.full(padded.sum(), np.array((-1, np.inf), _HIT))
            real = slice(None) if self._k is None else (np.arange(self._k) < counts[:, None]).reshape(-1)
            hits[real] = np.frombuffer(self._spool.read(counts.sum() * _HIT.itemsize), _HIT)
            yield padded, hits


class GroundTruth(Encoder):
    """ivecs, or the layouts of DiskANN and big-ann. A result's table has its metric in the metadata."""

    def __init__(self, target: Target, schema: pa.Schema) -> None:
        super().__init__(target, schema)
        if not {"query", "id", "distance"} <= set(schema.names):
            raise InvalidInputError(f".{target.format} holds the hits of queries only. Write CSV or Parquet.")
        self._hits = Hits(target)

    def write(self, table: pa.Table) -> None:
        self._check(table["id"].to_numpy().max(), "id")
        self._hits.add(table)

    def finish(self) -> None:
        file, k, every = self.target.file, self.target.k, self._hits.counts()
        if self.target.format == "ivecs":
            for counts, hits in self._hits.pieces():
                file.write(np.insert(hits["id"], counts.cumsum() - counts, counts).astype("<i4").tobytes())
            return
        sizes = np.array([len(every), k]) if k else np.append([len(every), every.sum()], every)
        self._check(sizes.max(), "count")
        file.write(sizes.astype("<u4").tobytes())
        file.writelines(hits["id"].astype("<u4").tobytes() for _, hits in self._hits.pieces())
        rescaled = _AS_DISKANN.get((self.schema.metadata or {}).get(b"metric", b""), np.positive)
        for _, hits in self._hits.pieces():
            with np.errstate(over="ignore"):
                distances = rescaled(hits["distance"]).astype("<f4")
            if (np.isinf(distances) & np.isfinite(hits["distance"])).any():
                raise InvalidInputError("A distance overflows this format's float32. Write .npz or Parquet.")
            file.write(distances.tobytes())

    def _check(self, value: int, what: str) -> None:
        largest = 2**32 - 2 if self.target.format == "gt" else 2**31 - 1
        if value > largest:
            raise InvalidInputError(
                f"The {what} {value} is over this format's limit of {largest}. Write .npz or Parquet."
            )
