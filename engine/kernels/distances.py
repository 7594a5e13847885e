"""The one float64 routine that defines each metric.

Column j is summed in lane j mod 16, in order, and the lanes are then added half to half. Nothing
is fused or reordered, so a pair has the same bits on every CPU, trigonometry aside. Both operands
are padded with zeros to a multiple of LANES.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, absolute, greatest, load_wide, maximum, splat_wide, store, total
from engine.kernels.scalars import count_ones, greater, lesser, power_of_two_below
from engine.kernels.spans import Doubles
from engine.settings import MAX_LATITUDE, MAX_LONGITUDE, METRICS

EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, CHEBYSHEV, SEUCLIDEAN, COSINE, INNER_PRODUCT, HAVERSINE, HAMMING = range(
    len(METRICS)
)

EARTH_DIAMETER = 2 * 6371.0088
RADIANS = math.pi / 180

# Below this a sum of squares may have lost terms to underflow, so it is redone magnified.
# Only tiny scales can make one overflow, and then it is redone shrunk.
_TINY_SUM = 1e-270
_MAGNIFIED = 2.0**600
_LATITUDE_COSINE = 2


@inline
def _sum_of_squares(a: Doubles, b: Doubles, scales: Doubles, factor: float) -> float:
    sums = splat_wide(0.0)
    for j in range(0, len(a), LANES):
        gap = (load_wide(a, j) - load_wide(b, j)) * splat_wide(greater(factor, 1.0))
        if len(scales):
            gap = gap / load_wide(scales, j) * splat_wide(lesser(factor, 1.0))
        sums = sums + gap * gap
    return total(sums)


@kernel
def dot(a: Doubles, b: Doubles) -> float:
    sums = splat_wide(0.0)
    for j in range(0, len(a), LANES):
        sums = sums + load_wide(a, j) * load_wide(b, j)
    return total(sums)


@kernel
def normalise(values: Doubles) -> float:
    """Divide by a power of two, which is returned, so that squares neither overflow nor vanish."""
    largest = splat_wide(0.0)
    for j in range(0, len(values), LANES):
        largest = maximum(largest, absolute(load_wide(values, j)))
    unit = power_of_two_below(greatest(largest))
    for j in range(0, len(values), LANES):
        store(values, j, load_wide(values, j) * splat_wide(1.0 / unit))
    return unit


@inline
def prepare_query(metric: int, query: Doubles) -> bool:
    """Do once, in place, what every distance from this widened query needs. False if it has none."""
    if metric == COSINE:
        normalise(query)
        return dot(query, query) > 0.0
    if metric == HAVERSINE:
        query[_LATITUDE_COSINE] = math.cos(query[0] * RADIANS)
        return abs(query[0]) <= MAX_LATITUDE and abs(query[1]) <= MAX_LONGITUDE
    return True


@kernel
def _rarer_distance(metric: int, query: Doubles, row: Doubles) -> float:
    if metric == INNER_PRODUCT:
        return 0.0 - dot(query, row)
    if metric == COSINE:
        squares = dot(row, row)
        if not 1e-140 < squares < 1e140:
            normalise(row)
            squares = dot(row, row)
        # One root of the product, so that a row is at exactly 0 from itself.
        return lesser(greater(1.0 - dot(query, row) / math.sqrt(dot(query, query) * squares), 0.0), 2.0)
    if metric == HAVERSINE:
        north = math.sin((query[0] - row[0]) * (RADIANS / 2))
        east = math.sin((query[1] - row[1]) * (RADIANS / 2))
        narrowing = query[_LATITUDE_COSINE] * math.cos(row[0] * RADIANS)
        return EARTH_DIAMETER * math.asin(lesser(math.sqrt(north * north + narrowing * (east * east)), 1.0))
    if metric == HAMMING:
        bits = 0
        for j in range(len(query)):
            bits += count_ones(int(query[j]) ^ int(row[j]))
        return float(bits)
    gaps = splat_wide(0.0)
    for j in range(0, len(query), LANES):
        gap = absolute(load_wide(query, j) - load_wide(row, j))
        gaps = gaps + gap if metric == MANHATTAN else maximum(gaps, gap)
    return total(gaps) if metric == MANHATTAN else greatest(gaps)


@inline
def distance(metric: int, query: Doubles, row: Doubles, scales: Doubles) -> float:
    """The distance between two widened rows.

    The query has been through `prepare_query`, and for cosine the row may be rescaled in place.
    `scales` is empty except for seuclidean.
    """
    if metric > SQEUCLIDEAN and metric != SEUCLIDEAN:
        return _rarer_distance(metric, query, row)
    squares = _sum_of_squares(query, row, scales, 1.0)
    if metric == SQEUCLIDEAN:
        return squares
    if not _TINY_SUM <= squares < math.inf:
        factor = _MAGNIFIED if squares < _TINY_SUM else 1.0 / _MAGNIFIED
        return math.sqrt(_sum_of_squares(query, row, scales, factor)) / factor
    return math.sqrt(squares)
