"""Plain scans: what a query costs without an index, and the answers that an index must match.

Where a metric ranks rows as a matrix product does, the scan is one, in float32; bits are counted a word at
a time. Neither shares a bound or distance with the search. Other metrics take their compiled distance.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from engine.kernels.compiler import EntryPoint
from engine.kernels.heaps import sink_hit
from engine.kernels.lanes import LANES, at_most, lane, load, padded, splat
from engine.kernels.scalars import count_ones, greater, lowest_one, quotient
from engine.kernels.spans import Doubles, Floats, Longs, subspan
from engine.metrics import packs_bits, parameters_of
from engine.metrics.angles import EARTH_DIAMETER
from engine.pager.report import TotalIO
from engine.planning.plan import Plan
from engine.planning.request import nearest_request
from engine.planning.tasks import Searched
from engine.segment import Segment
from engine.settings import Settings
from engine.threads import share_out

type Scan = Callable[[np.ndarray, int, int], np.ndarray]
"""Takes queries, a k of at most the rows, and threads. Returns each query's k least distances, ascending."""

# From the length between two embedded rows. An inner product is no length.
_FROM_LENGTH: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "euclidean": np.positive,
    "sqeuclidean": np.square,
    "seuclidean": np.positive,
    "mahalanobis": np.positive,
    "minkowski": np.positive,
    "cosine": lambda length: length**2 / 2,
    "correlation": lambda length: length**2 / 2,
    "haversine": lambda length: EARTH_DIAMETER * np.arcsin(np.minimum(length / 2, 1)),
}
_VALUES_AT_ONCE = 1 << 18  # Products are sifted while they are in the CPU's cache.
_QUERIES_AT_ONCE = 512
_ANGULAR_ERROR, _UNDERFLOW = 1e-9, 1e-300
_SPARE = 8  # Float32 may misorder rows near the k-th, so a few more are measured in float64.


def scan_for(rows: np.ndarray, settings: Settings) -> Scan:
    parameters = parameters_of(settings)
    is_flat = "period" not in parameters and parameters.get("p", 2) == 2
    if is_flat and settings.metric in (*_FROM_LENGTH, "inner_product"):
        return ProductScan(rows, settings).search
    if packs_bits(settings.metric):
        return BitScan(rows, settings).search
    plans: dict[int, Plan] = {}
    parts = [Searched(Segment.of_rows(rows, np.arange(len(rows)), settings), None, len(rows))]

    def measure_all(queries: np.ndarray, k: int, threads: int) -> np.ndarray:
        # A named strategy shares nothing between queries, so no bound spares a row.
        request = nearest_request(settings.metric, k, None, "best-first", None, 0.0)
        if k not in plans:
            plans[k] = Plan(request, parts, TotalIO(), {})
        return plans[k].nearest(queries, threads)[0]

    return measure_all


def absolute_error(queries: np.ndarray, metric: str) -> float:
    """How far a scan's least distances may be from the engine's, beyond a share of them."""
    if metric == "correlation":  # the rounding of a mean tilts a row that lies far from zero
        points = queries.astype(np.float64)
        tilt = 2.0**-48 * (np.abs(points).max(axis=1) / np.ptp(points, axis=1)).max()
        return float(_ANGULAR_ERROR + tilt**2)
    return _ANGULAR_ERROR if metric in ("cosine", "haversine") else _UNDERFLOW


@EntryPoint
def _keep_least(products: Floats, norms: Floats, first: int, scores: Doubles, numbers: Longs) -> None:
    """Offer product + norm, for the rows from `first` on, to a max-heap for each query."""
    queries = quotient(len(products), len(norms))
    kept, no_places = quotient(len(scores), queries), subspan(numbers, 0, 0)
    for query in range(queries):
        heap, its_numbers = subspan(scores, query * kept, kept), subspan(numbers, query * kept, kept)
        worst = splat(heap[0])
        for at in range(0, len(norms), LANES):
            sums = load(products, query * len(norms) + at) + load(norms, at)
            better = at_most(sums, worst) & ~at_most(worst, sums)
            while better:
                slot = lowest_one(better)
                if lane(sums, slot) < heap[0]:
                    sink_hit(heap, its_numbers, no_places, kept, 0, lane(sums, slot), first + at + slot, 0)
                    worst = splat(heap[0])
                better &= better - 1


class _SiftingScan(ABC):
    """Scores every row in float32, and takes the distances of the few with the least."""

    _points: np.ndarray
    _norms: np.ndarray
    """What is added to each row's score. Infinite for those that fill the last lanes."""

    @abstractmethod
    def _prepared(self, queries: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _scores(self, prepared: np.ndarray, points: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _distances(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray: ...

    def search(self, queries: np.ndarray, k: int, threads: int) -> np.ndarray:
        """Call it with one BLAS thread: its own each take a share of the rows."""
        threads = min(threads, 1 + self._points.size * len(queries) // (4 * _VALUES_AT_ONCE))
        step = 64 * _VALUES_AT_ONCE // (threads * (k + _SPARE) * self._points.shape[1])
        step = min(max(step, 1), _QUERIES_AT_ONCE)
        starts = range(0, len(queries), step)
        return np.concatenate([self._nearest(queries[at : at + step], k, threads) for at in starts])

    def _nearest(self, queries: np.ndarray, k: int, threads: int) -> np.ndarray:
        prepared, scores = self._prepared(queries), np.full((threads, len(queries), k + _SPARE), math.inf)
        numbers = np.full(scores.shape, -1)
        step = padded(min(_VALUES_AT_ONCE // len(queries), -(-len(self._points) // threads)))

        def sift(thread: int) -> None:
            for start in range(thread * step, len(self._points), threads * step):
                at = slice(start, start + step)
                offered = self._scores(prepared, self._points[at])
                _keep_least(offered, self._norms[at], start, scores[thread], numbers[thread])

        share_out(sift, range(threads), threads)
        candidates = np.concatenate(numbers, axis=1)
        distances = np.where(candidates < 0, math.inf, self._distances(queries, candidates))
        return np.sort(distances, axis=1)[:, :k]


@EntryPoint
def _score_bits(queries: Longs, rows: Longs, words: int, is_share: int, scores: Floats) -> None:
    count = quotient(len(rows), words)
    for number in range(quotient(len(queries), words)):
        for row in range(count):
            differing = either = 0
            for word in range(words):
                ours, theirs = queries[number * words + word], rows[row * words + word]
                differing, either = differing + count_ones(ours ^ theirs), either + count_ones(ours | theirs)
            scores[number * count + row] = differing / greater(either, 1) if is_share else differing


class BitScan(_SiftingScan):
    def __init__(self, rows: np.ndarray, settings: Settings) -> None:
        self._is_share, spare = settings.metric == "jaccard", (0, -len(rows) % LANES)
        self._points = np.pad(self._prepared(rows), (spare, (0, 0)))
        self._norms = np.pad(np.zeros(len(rows), np.float32), spare, constant_values=math.inf)

    def _prepared(self, queries: np.ndarray) -> np.ndarray:
        words = np.zeros((len(queries), -(-queries.shape[1] // 8)), np.int64)
        words.view(np.uint8)[:, : queries.shape[1]] = queries
        return words

    def _scores(self, prepared: np.ndarray, points: np.ndarray) -> np.ndarray:
        scores = np.empty((len(prepared), len(points)), np.float32)
        _score_bits(prepared, points, points.shape[1], self._is_share, scores)
        return scores

    def _distances(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        ours, theirs = self._prepared(queries)[:, None], self._points[candidates]
        differing, either = (
            np.bitwise_count(bits.view(np.uint64)).sum(axis=-1) for bits in (ours ^ theirs, ours | theirs)
        )
        return np.asarray(differing / (np.maximum(either, 1) if self._is_share else 1))


class ProductScan(_SiftingScan):
    """Holds the rows once more: embedded, centred and scaled, so that float32 can tell them apart."""

    def __init__(self, rows: np.ndarray, settings: Settings) -> None:
        self._rows, self._metric, self._scales = rows, settings.metric, np.array(settings.scales or 1.0)
        self._is_product = settings.metric == "inner_product"
        self._root = (
            _root_of(np.array(parameters_of(settings)["VI"])) if self._metric == "mahalanobis" else None
        )
        sample = self._embedded(rows[:: max(rows.size // _VALUES_AT_ONCE, 1)])
        self._centre = np.median(sample, axis=0)
        self._unit = float(np.abs(self._stretched(sample - self._centre)).max()) or 1.0
        self._points = np.zeros((padded(len(rows)), sample.shape[1]), np.float32)
        step = max(_VALUES_AT_ONCE // rows.shape[1], 1)
        with np.errstate(over="ignore"):
            for start in range(0, len(rows), step):
                points = self._placed(self._embedded(rows[start : start + step]))
                self._points[start : start + len(points)] = points
            self._norms = np.einsum("ij,ij->i", self._points, self._points)
        if self._is_product:
            self._norms[:] = 0
        self._norms[len(rows) :] = math.inf

    def _embedded(self, rows: np.ndarray) -> np.ndarray:
        points = rows.astype(np.float64)
        if self._metric == "haversine":
            north, east = np.moveaxis(np.radians(points), -1, 0)
            return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1)
        if self._metric == "correlation":
            points -= points[..., :1].copy()  # exactly, where the row lies far from zero
            points -= points.mean(axis=-1, keepdims=True)
        return points / _lengths(points)[..., None] if self._metric in ("cosine", "correlation") else points

    def _stretched(self, gaps: np.ndarray) -> np.ndarray:
        return np.asarray(gaps / self._scales if self._root is None else gaps @ self._root)

    def _placed(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self._stretched(points - self._centre) / self._unit)

    def _prepared(self, queries: np.ndarray) -> np.ndarray:
        points = self._embedded(queries)
        with np.errstate(over="ignore"):
            if self._is_product:
                return np.asarray(-points / (_lengths(points)[:, None] + 1e-300), np.float32)
            return np.asarray(-2 * self._placed(points), np.float32)

    def _scores(self, prepared: np.ndarray, points: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(prepared @ points.T)

    def _distances(self, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        points, others = self._embedded(queries)[:, None], self._embedded(self._rows[candidates])
        if self._is_product:
            return np.asarray(-(points * others).sum(axis=-1))
        return _FROM_LENGTH[self._metric](_lengths(self._stretched(points - others)))


def _root_of(matrix: np.ndarray) -> np.ndarray:
    """R such that R Rᵀ is the matrix. A unit diagonal keeps columns of any size equally accurate."""
    units = np.sqrt(matrix.diagonal()) + (matrix.diagonal() == 0)
    values, vectors = np.linalg.eigh((matrix / 2 + matrix.T / 2) / units / units[:, None])
    return np.asarray(units[:, None] * vectors * np.sqrt(np.maximum(values, 0)))


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis, with no square overflowing or vanishing."""
    units = np.maximum(np.abs(vectors).max(axis=-1), 1e-300)
    return np.asarray(np.linalg.norm(vectors / units[..., None], axis=-1) * units)
