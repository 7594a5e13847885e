"""A float64 brute force that shares no code with the engine.

It adds in the documented order (column j in lane j mod 16, then half to half), so that answers can
be compared bit for bit, ties and all. kernels/test_distances.py holds it to SciPy's values.
"""

import math

import numpy as np

EARTH_RADIUS = 6371.0088

# NumPy's vectorised trigonometry may differ from the C library's in the last bit.
_sin, _cos, _asin = (np.vectorize(each, otypes=[float]) for each in (math.sin, math.cos, math.asin))


def _sum(terms):
    lanes = np.zeros((16, terms.shape[1]))
    for first in range(0, len(terms), 16):
        lanes[: len(terms) - first] += terms[first : first + 16]
    for half in (8, 4, 2, 1):
        lanes = lanes[:half] + lanes[half:]
    return lanes[0]


def _near_one(columns):
    return np.ldexp(columns, -np.frexp(np.abs(columns).max(axis=0))[1])


def _euclidean(gaps, scales):
    squares = _sum((gaps / scales) ** 2)
    lengths, tiny = np.sqrt(squares), squares < 1e-270
    lengths[tiny] = np.sqrt(_sum((gaps[:, tiny] * 2.0**600 / scales) ** 2)) / 2.0**600
    return lengths


def _haversine(query, columns):
    north, east = _sin((query - columns) * (math.pi / 360))
    narrowing = _cos(query[0] * (math.pi / 180)) * _cos(columns[0] * (math.pi / 180))
    return 2 * EARTH_RADIUS * _asin(np.minimum(np.sqrt(north**2 + narrowing * east**2), 1))


def _from_one(metric, query, columns, scales):
    match metric:
        case "euclidean" | "seuclidean":
            return _euclidean(query - columns, scales)
        case "sqeuclidean":
            return _sum((query - columns) ** 2)
        case "manhattan":
            return _sum(np.abs(query - columns))
        case "chebyshev":
            return np.abs(query - columns).max(axis=0)
        case "cosine":
            query, columns = _near_one(query), _near_one(columns)
            return np.clip(1 - _sum(query * columns) / np.sqrt(_sum(query**2) * _sum(columns**2)), 0, 2)
        case "inner_product":
            return 0.0 - _sum(query * columns)
        case "haversine":
            return _haversine(query, columns)
        case "hamming":
            return np.bitwise_count(query.astype(np.uint8) ^ columns.astype(np.uint8)).sum(axis=0)
    raise AssertionError(metric)


def distances(metric, queries, rows, scales=None):
    """Every query's distance to every row, as an (m, n) array."""
    columns = np.ascontiguousarray(np.asarray(rows, np.float64).T)
    scales = 1.0 if scales is None else np.array(scales)[:, None]
    found = np.empty((len(queries), len(rows)))
    for at, query in enumerate(np.asarray(queries, np.float64)):
        found[at] = _from_one(metric, query[:, None], columns, scales)
    return found


class Ranking:
    """For each query, every row in order of (distance, id)."""

    def __init__(self, distances, ids):
        self.distances, self.ids = distances, ids

    @classmethod
    def of(cls, queries, rows, ids=None, metric="euclidean", scales=None):
        ids = np.arange(len(rows)) if ids is None else np.asarray(ids)
        gaps = distances(metric, queries, rows, scales)
        order = np.lexsort((np.broadcast_to(ids, gaps.shape), gaps))
        return cls(np.take_along_axis(gaps, order, axis=1), ids[order])

    def among(self, allowed):
        kept = np.isin(self.ids, allowed)
        return Ranking(*(each[kept].reshape(len(kept), -1) for each in (self.distances, self.ids)))

    def nearest(self, k, max_distance=np.inf):
        """(distances, ids), padded with inf and -1."""
        padding = ((0, 0), (0, max(k - self.ids.shape[1], 0)))
        gaps = np.pad(self.distances[:, :k], padding, constant_values=np.inf)
        ids = np.pad(self.ids[:, :k], padding, constant_values=-1)
        return np.where(gaps <= max_distance, gaps, np.inf), np.where(gaps <= max_distance, ids, -1)

    def within(self, radii):
        """(distances, ids, counts): every query's hits, one query after another."""
        inside = self.distances <= np.reshape(radii, (-1, 1))
        return self.distances[inside], self.ids[inside], inside.sum(axis=1)
