"""Plain scans: what a query costs without an index, and the answers that an index must match.

Where a metric ranks rows as a matrix product does, the scan is one, in float32, and shares no bound or
distance with the search. Otherwise it is the engine's compiled distance, taken to every row.
"""

import math
from collections.abc import Callable

import numpy as np

from engine.kernels.compiler import EntryPoint
from engine.kernels.heaps import sink_hit
from engine.kernels.lanes import LANES, at_most, lane, load, padded, splat
from engine.kernels.scalars import lowest_one, quotient
from engine.kernels.spans import Doubles, Floats, Longs, subspan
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
    "cosine": lambda length: length**2 / 2,
    "haversine": lambda length: EARTH_DIAMETER * np.arcsin(np.minimum(length / 2, 1)),
}
_VALUES_AT_ONCE = 1 << 18  # Products are sifted while they are in the CPU's cache.
_QUERIES_AT_ONCE = 512
_SPARE = 8  # Float32 may misorder rows near the k-th, so a few more are measured in float64.


def scan_for(rows: np.ndarray, settings: Settings) -> Scan:
    if settings.metric in (*_FROM_LENGTH, "inner_product"):
        return ProductScan(rows, settings).search
    parts = [Searched(Segment.of_rows(rows, np.arange(len(rows)), settings), None, len(rows))]

    def measure_all(queries: np.ndarray, k: int, threads: int) -> np.ndarray:
        # A named strategy shares nothing between queries, so no bound spares a row.
        request = nearest_request(settings.metric, k, None, "best-first", None, 0.0)
        if k not in plans:
            plans[k] = Plan(request, parts, TotalIO(), {})
        return plans[k].nearest(queries, threads)[0]

    plans: dict[int, Plan] = {}
    return measure_all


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


class ProductScan:
    """Holds the rows once more: embedded, centred and scaled, so that float32 can tell them apart."""

    def __init__(self, rows: np.ndarray, settings: Settings) -> None:
        self._rows, self._metric, self._scales = rows, settings.metric, np.array(settings.scales or 1.0)
        self._is_product = settings.metric == "inner_product"
        sample = self._embedded(rows[:: max(len(rows) * rows.shape[1] // _VALUES_AT_ONCE, 1)])
        self._centre = np.median(sample, axis=0)
        self._unit = float(np.abs((sample - self._centre) / self._scales).max()) or 1.0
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
        return points / _lengths(points)[..., None] if self._metric == "cosine" else points

    def _placed(self, points: np.ndarray) -> np.ndarray:
        return np.asarray((points - self._centre) / (self._scales * self._unit))

    def search(self, queries: np.ndarray, k: int, threads: int) -> np.ndarray:
        """Call it with one BLAS thread: its own each take a share of the rows."""
        points, found = self._embedded(queries), np.empty((len(queries), k))
        threads = min(threads, 1 + self._points.size * len(queries) // (4 * _VALUES_AT_ONCE))
        step = min(
            max(64 * _VALUES_AT_ONCE // (threads * (k + _SPARE) * points.shape[1]), 1), _QUERIES_AT_ONCE
        )
        for start in range(0, len(points), step):
            found[start : start + step] = self._nearest(points[start : start + step], k, threads)
        return found

    def _nearest(self, points: np.ndarray, k: int, threads: int) -> np.ndarray:
        with np.errstate(over="ignore"):
            placed = (
                points / (_lengths(points)[:, None] + 1e-300) if self._is_product else self._placed(points)
            )
            weights = (-2 * placed).astype(np.float32)
        scores = np.full((threads, len(points), k + _SPARE), math.inf)
        numbers = np.full(scores.shape, -1)
        step = padded(min(_VALUES_AT_ONCE // len(points), -(-len(self._points) // threads)))

        def sift(thread: int) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                for start in range(thread * step, len(self._points), threads * step):
                    products, norms = (
                        weights @ self._points[start : start + step].T,
                        self._norms[start:][:step],
                    )
                    _keep_least(products, norms, start, scores[thread], numbers[thread])

        share_out(sift, range(threads), threads)
        candidates = np.concatenate(numbers, axis=1)
        others, points = self._embedded(self._rows[candidates]), points[:, None]
        if self._is_product:
            distances = -(points * others).sum(axis=-1)
        else:
            distances = _FROM_LENGTH[self._metric](_lengths((points - others) / self._scales))
        return np.sort(np.where(candidates < 0, math.inf, distances), axis=1)[:, :k]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis, with no square overflowing or vanishing."""
    units = np.maximum(np.abs(vectors).max(axis=-1), 1e-300)
    return np.asarray(np.linalg.norm(vectors / units[..., None], axis=-1) * units)
