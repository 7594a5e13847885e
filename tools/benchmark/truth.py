"""Float64 brute force by direct differences. It shares no code with the engine."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
from numba import njit

from tools.datasets import on_sphere, unit_length

EARTH_RADIUS = 6371.0088
MINKOWSKI_P, PERIOD = 3, 100.0
SQUARES, ABSOLUTES, GREATEST, PRODUCTS, CUBES, WRAPPED, SHARES, UNSHARED_BITS = range(8)
_SUMS = {"manhattan": ABSOLUTES, "hamming": ABSOLUTES, "chebyshev": GREATEST, "inner_product": PRODUCTS}
_SUMS |= {"minkowski": CUBES, "periodic": WRAPPED, "canberra": SHARES, "jaccard": UNSHARED_BITS}
_CHUNK_VALUES, _CACHED_VALUES = 1 << 22, 1 << 15


def compiled[F: Callable[..., Any]](function: F) -> F:
    return cast(F, njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"})(function))


@compiled
def _ones(word: int) -> int:
    count = 0
    while word:
        word, count = word & (word - 1), count + 1
    return count


@compiled
def _sums(kind: int, rows: np.ndarray, query: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(rows)):
        total = 0.0
        if kind == SQUARES:
            for axis in range(len(query)):
                total += (rows[row, axis] - query[axis]) ** 2
        elif kind == ABSOLUTES:
            for axis in range(len(query)):
                total += abs(rows[row, axis] - query[axis])
        elif kind == GREATEST:
            for axis in range(len(query)):
                total = max(total, abs(rows[row, axis] - query[axis]))
        elif kind == CUBES:
            for axis in range(len(query)):
                total += abs(rows[row, axis] - query[axis]) ** MINKOWSKI_P
        elif kind == WRAPPED:
            for axis in range(len(query)):
                gap = rows[row, axis] - query[axis]
                total += (gap - PERIOD * np.rint(gap / PERIOD)) ** 2
        elif kind == SHARES:
            for axis in range(len(query)):
                size = abs(rows[row, axis]) + abs(query[axis])
                total += abs(rows[row, axis] - query[axis]) / size if size else 0.0
        elif kind == UNSHARED_BITS:
            shared = either = 0
            for axis in range(len(query)):
                a, b = int(rows[row, axis]), int(query[axis])
                shared, either = shared + _ones(a & b), either + _ones(a | b)
            total = 1 - shared / either if either else 0.0
        else:
            for axis in range(len(query)):
                total -= rows[row, axis] * query[axis]
        sums[row] = total


@compiled
def _scan(
    kind: int, rows: np.ndarray, queries: np.ndarray, least: np.ndarray, limit: float, counts: np.ndarray
) -> None:
    """Update each query's least sums, which ascend, and its count of sums up to the limit."""
    step = max(_CACHED_VALUES // rows.shape[1], 1)
    sums = np.empty(step)
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        for query in range(len(queries)):
            _sums(kind, block, queries[query], sums)
            best, within = least[query], 0
            for total in sums[: len(block)]:
                within += total <= limit
                place = len(best) - 1
                if total < best[place]:
                    while place and best[place - 1] > total:
                        best[place] = best[place - 1]
                        place -= 1
                    best[place] = total
            counts[query] += within


@compiled
def _paired(kind: int, rows: np.ndarray, queries: np.ndarray, sums: np.ndarray) -> None:
    for pair in range(len(rows)):
        _sums(kind, rows[pair : pair + 1], queries[pair], sums[pair : pair + 1])


class Space:
    """A metric, as a map of rows to points, a sum over two points, and an increasing function of it."""

    def __init__(self, metric: str, rows: np.ndarray | None = None) -> None:
        self.metric, self.kind = metric, _SUMS.get(metric, SQUARES)
        self._scales = np.ones(1)
        if metric == "seuclidean" and rows is not None:
            deviations = rows.std(axis=0, dtype=np.float64)
            self._scales = np.where(deviations > 0, deviations, 1)
        if metric == "mahalanobis" and rows is not None:
            self._whitening = np.linalg.cholesky(np.linalg.inv(np.cov(rows.T, dtype=np.float64)))

    def mapped(self, rows: np.ndarray) -> np.ndarray:
        """In the rows' own precision. The peers index these too, for metrics that they lack."""
        if self.metric == "seuclidean":
            return np.asarray(rows / self._scales.astype(rows.dtype))
        if self.metric == "mahalanobis":
            return np.asarray(rows @ self._whitening.astype(rows.dtype))
        if self.metric in ("cosine", "correlation"):
            return unit_length(rows if self.metric == "cosine" else rows - rows.mean(axis=1, keepdims=True))
        return on_sphere(rows) if self.metric == "haversine" else rows

    def points(self, rows: np.ndarray) -> np.ndarray:
        if self.metric == "jaccard":
            rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).view(np.uint32)
        values = np.unpackbits(rows, axis=1) if self.metric == "hamming" else rows
        return np.ascontiguousarray(self.mapped(values.astype(np.float64)))

    def distances(self, sums: np.ndarray) -> np.ndarray:
        if self.metric == "haversine":
            return np.asarray(2 * EARTH_RADIUS * np.arcsin(np.minimum(np.sqrt(sums) / 2, 1)))
        if self.metric in ("cosine", "correlation"):
            return np.asarray(sums / 2)
        if self.metric == "minkowski":
            return np.asarray(sums ** (1 / MINKOWSKI_P))
        return (
            np.asarray(np.sqrt(sums))
            if self.kind in (SQUARES, WRAPPED) and self.metric != "sqeuclidean"
            else sums
        )

    def between(self, rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """The distance from each row to the query beside it."""
        sums = np.empty(len(rows))
        _paired(self.kind, self.points(rows), self.points(queries), sums)
        return self.distances(sums)


class BruteForce:
    """Takes rows a chunk at a time. Keeps the k least distances, and counts within a Euclidean radius."""

    def __init__(self, space: Space, queries: np.ndarray, k: int = 1, radius: float = 0.0) -> None:
        self._space, self._queries, self._limit = space, space.points(queries), radius**2
        self._least = np.full((len(queries), k), np.inf)
        self.counts = np.zeros(len(queries), np.int64)

    def add(self, rows: np.ndarray) -> BruteForce:
        threads = os.cpu_count() or 1
        parts = [np.array_split(each, threads) for each in (self._queries, self._least, self.counts)]
        step = _CHUNK_VALUES // self._queries.shape[1]
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(rows), step):
                points = self._space.points(rows[start : start + step])
                scans = [
                    pool.submit(_scan, self._space.kind, points, queries, least, self._limit, counts)
                    for queries, least, counts in zip(*parts, strict=True)
                ]
                for scan in scans:
                    scan.result()
        return self

    @property
    def distances(self) -> np.ndarray:
        return self._space.distances(self._least)
