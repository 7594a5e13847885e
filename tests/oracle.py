"""A float64 brute force that shares no code with the engine.

It adds in the documented order (column j in lane j mod 16, then half to half), so that answers can
be compared bit for bit, ties and all. metrics/test_distances.py holds it to SciPy's values.
"""

import math

import numpy as np

EARTH_RADIUS = 6371.0088
_NORMS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}

# NumPy's vectorised trigonometry may differ from the C library's in the last bit.
_sin, _cos, _asin = (np.vectorize(each, otypes=[float]) for each in (math.sin, math.cos, math.asin))
_pow = np.vectorize(math.pow, otypes=[float])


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


def _periodic(query, columns, periods):
    gaps = np.abs(np.fmod(query, periods) - np.fmod(columns, periods))
    return _euclidean(np.min([gaps, np.abs(gaps - periods), np.abs(gaps - 2 * periods)], axis=0), 1.0)


def _powers(gaps, p):
    if p > 64 or 8 * p % 1:
        return sum(_pow(gaps.clip(max=1e300 ** (1 / p)), p)) + np.where(
            (gaps > 1e300 ** (1 / p)).any(axis=0), np.inf, 0
        )
    digits, powers = f"{int(8 * p):04b}", 1.0
    for wanted, step, factor in ((digits[-4::-1], np.square, gaps), (digits[-3:], np.sqrt, np.sqrt(gaps))):
        for digit in wanted:
            powers, factor = powers * factor if digit == "1" else powers, step(factor)
    return _sum(powers)


def _minkowski(gaps, p):
    largest = gaps.max(axis=0)
    with np.errstate(over="ignore"):
        sums = _powers(gaps, p)
    units = np.where(((sums < 1e-270) | (sums > 1e300)) & (largest > 0), largest, 1.0)
    sums = sums if (units == 1).all() else _powers(gaps / units, p)
    return np.maximum(_pow(sums, 1 / p) * units, largest)


def _root_of(matrix):
    """Cholesky's factor of the matrix with its diagonal made 1, the greatest pivot first; scaled back."""
    matrix = np.array(matrix)
    units = np.where(matrix.diagonal() > 0, np.sqrt(matrix.diagonal()), 1)
    left, axes = (matrix + matrix.T) / 2 / units / units[:, None], []
    while left.diagonal().max() > 1e-13:
        pivot = np.argmax(left.diagonal())
        axes.append(left[pivot] / math.sqrt(left[pivot, pivot]))
        others = np.arange(len(left)) != pivot
        left = (left - np.outer(axes[-1], axes[-1])) * np.outer(others, others)
    return np.reshape(axes, (-1, len(units))).T * units[:, None]


def _mahalanobis(gaps, root):
    exponents = np.frexp(np.abs(gaps).max(axis=0))[1]
    turned = sum(np.outer(*pair) for pair in zip(root, np.ldexp(gaps, -exponents), strict=True))
    return np.ldexp(np.sqrt(_sum(turned**2)), exponents)


def _centred(columns):
    columns = _near_one(columns)
    return columns - _sum(columns) / len(columns)


def root_of_gaps(a, b):
    """A metric that is no norm, for an index to take as a function. It serves many rows `b` at once too."""
    total = abs(a[0] - b[0])
    for j in range(1, len(a)):
        total = total + abs(a[j] - b[j])
    return np.sqrt(total)


def _from_one(metric, query, columns, scales, parameter):
    match metric:
        case "euclidean" if parameter is not None:
            return _periodic(query, columns, parameter[:, None])
        case "minkowski" if parameter in _NORMS:
            return _from_one(_NORMS[parameter], query, columns, scales, None)
        case "minkowski":
            return _minkowski(np.abs(query - columns), parameter)
        case "mahalanobis":
            return _mahalanobis(query - columns, parameter)
        case "correlation":
            return _from_one("cosine", _centred(query), _centred(columns), scales, None)
        case "jaccard":
            either = np.bitwise_count(query.astype(np.uint8) | columns.astype(np.uint8)).sum(axis=0)
            return _from_one("hamming", query, columns, scales, None) / np.maximum(either, 1)
        case "function":
            return root_of_gaps(query, columns)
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


def distances(metric, queries, rows, scales=None, params=None):
    """Every query's distance to every row, as an (m, n) array."""
    columns = np.ascontiguousarray(np.asarray(rows, np.float64).T)
    scales = 1.0 if scales is None else np.array(scales)[:, None]
    readers = {"p": float, "period": np.array, "VI": _root_of}
    parameter = next((readers[name](value) for name, value in (params or {}).items()), None)
    found = np.empty((len(queries), len(rows)))
    for at, query in enumerate(np.asarray(queries, np.float64)):
        found[at] = _from_one(metric, query[:, None], columns, scales, parameter)
    return found


class Ranking:
    """For each query, every row in order of (distance, id)."""

    def __init__(self, distances, ids):
        self.distances, self.ids = distances, ids

    @classmethod
    def of(cls, queries, rows, ids=None, metric="euclidean", scales=None, params=None):
        ids = np.arange(len(rows)) if ids is None else np.asarray(ids)
        gaps = distances(metric, queries, rows, scales, params)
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
