"""Choosing a vantage point, and ranking points by their distance from it."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, greatest, load, splat, total
from engine.kernels.norms import L1, L2, accumulate
from engine.kernels.points import Points, point_at, sampled_point
from engine.kernels.scalars import lesser, payload_of, ranked
from engine.kernels.spans import Floats
from engine.trees.nodes import NodeShape, write_point
from engine.vptree.shells import vantage_points_of


@inline
def _separation(norm: int, a: Floats, b: Floats) -> float:
    reduced = splat(0.0)
    for axis in range(0, len(a), LANES):
        reduced = accumulate(norm, reduced, load(a, axis) - load(b, axis))
    if norm == L2:
        return math.sqrt(total(reduced))
    return total(reduced) if norm == L1 else greatest(reduced)


@kernel
def _choose_vantage_point(norm: int, points: Points, start: int, end: int) -> Floats:
    """Of a few random candidates, the one whose distances to a sample spread most."""
    candidates, draws = lesser(4 + ((end - start) >> 5), 24), lesser(8 + ((end - start) >> 3), 64)
    best, best_spread = 0, -1.0
    for candidate in range(draws, draws + candidates):
        vantage = sampled_point(points, start, end, candidate)
        first_moment = second_moment = 0.0
        for draw in range(draws):
            separation = _separation(norm, vantage, sampled_point(points, start, end, draw))
            first_moment += separation
            second_moment += separation * separation
        spread = second_moment - first_moment * first_moment / draws
        if spread > best_spread:
            best, best_spread = candidate, spread
    return sampled_point(points, start, end, best)


@kernel
def rank(shape: NodeShape, bounds: Floats, cut: int, points: Points, start: int, end: int) -> int:
    """Equal distances fall back on the points' numbers, so a cut at the median always divides."""
    norm, vantage = shape.norm, _choose_vantage_point(shape.norm, points, start, end)
    write_point(vantage_points_of(shape, bounds), cut, vantage)
    for index in range(start, end):
        separation = _separation(norm, point_at(points, index), vantage)
        points.order[index] = ranked(separation, payload_of(points.order[index]))
    return (end - start) >> 1
