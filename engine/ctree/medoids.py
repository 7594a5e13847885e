"""Splitting a cluster around two medoids. Four rounds of this give a node's sixteen sub-clusters.

Rows go to the nearer medoid as measured on one axis, the one along which the cluster spreads most.
Measuring on all axes makes slanting cuts, whose boxes overlap: searches then scan several times the rows.
"""

from engine.kernels.compiler import kernel
from engine.kernels.lanes import LANES, at_most, greatest, load, multiply_add, splat
from engine.kernels.points import SAMPLE_SIZE, Points, point_at, sampled_point
from engine.kernels.scalars import greater, lesser, lowest_one, payload_of, ranked
from engine.kernels.spans import Floats, subspan
from engine.trees.nodes import NodeShape

_REFINEMENTS = 3  # Two means on one axis barely move after that.


@kernel
def _widest_axis(points: Points, start: int, end: int, draws: int) -> int:
    widest, most = 0, -1.0
    for first in range(0, points.stride, LANES):
        origin, sums, squares = load(point_at(points, start), first), splat(0.0), splat(0.0)
        for draw in range(draws):
            offsets = load(sampled_point(points, start, end, draw), first) - origin
            sums, squares = sums + offsets, multiply_add(offsets, offsets, squares)
        spreads = squares - sums * sums / splat(draws)
        if greatest(spreads) > most:
            most = greatest(spreads)
            widest = first + lowest_one(at_most(splat(most), spreads))
    return widest


@kernel
def _nearest_value(values: Floats, target: float) -> float:
    nearest = values[0]
    for index in range(1, len(values)):
        nearest = values[index] if abs(values[index] - target) < abs(nearest - target) else nearest
    return nearest


@kernel
def _medoids(values: Floats) -> tuple[float, float]:
    """Start from the extremes, refine two means, and take the values nearest to them."""
    low = high = values[0]
    for index in range(len(values)):
        low, high = lesser(low, values[index]), greater(high, values[index])
    for _ in range(_REFINEMENTS):
        middle, lows, low_sum, high_sum = (low + high) / 2, 0, 0.0, 0.0
        for index in range(len(values)):
            is_low = int(values[index] < middle)
            lows += is_low
            low_sum += values[index] * is_low
            high_sum += values[index] * (1 - is_low)
        if 0 < lows < len(values):
            low, high = low_sum / lows, high_sum / (len(values) - lows)
    return _nearest_value(values, low), _nearest_value(values, high)


@kernel
def rank(shape: NodeShape, bounds: Floats, cut: int, points: Points, start: int, end: int) -> int:
    """Rank the points from one medoid toward the other. Returns how many are nearer the first."""
    draws = lesser(end - start, SAMPLE_SIZE)
    axis, sample = _widest_axis(points, start, end, draws), subspan(points.sample, 0, draws)
    for draw in range(draws):
        sample[draw] = sampled_point(points, start, end, draw)[axis]
    low, high = _medoids(sample)
    nearer_first = 0
    for index in range(start, end):
        coordinate = point_at(points, index)[axis]
        points.order[index] = ranked(coordinate, payload_of(points.order[index]))
        nearer_first += coordinate < (low + high) / 2
    return nearer_first
