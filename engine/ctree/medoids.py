"""Splitting a cluster around two medoids. Four rounds of this give a node's sixteen sub-clusters."""

import os

from engine.kernels.compiler import kernel
from engine.kernels.points import Points, move_toward, point_at, sampled_point, scratch_point, squared_gap
from engine.kernels.scalars import lesser, payload_of, ranked
from engine.kernels.spans import Floats

_REFINEMENTS = 2
_SNAP = int(os.environ.get("SNAP", 1))
_AXIS = int(os.environ.get("AXIS", 0))


@kernel
def _take_sampled(
    points: Points, start: int, end: int, draws: int, anchor: Floats, sign: float, out: Floats
) -> None:
    """Copy out the sampled point that is farthest from the anchor, or with a negative sign the nearest."""
    best, best_score = 0, -1e300
    for draw in range(draws):
        score = sign * squared_gap(sampled_point(points, start, end, draw), anchor)
        if score > best_score:
            best, best_score = draw, score
    move_toward(out, sampled_point(points, start, end, best), 1.0)


@kernel
def rank_by_medoids(points: Points, start: int, end: int) -> int:
    """Rank the points from one medoid to the other. Returns how many are nearer the first."""
    draws = lesser(12 + ((end - start) >> 3), 128)
    first, second = scratch_point(points, 0), scratch_point(points, 1)
    first_mean, second_mean = scratch_point(points, 2), scratch_point(points, 3)
    _take_sampled(points, start, end, draws, point_at(points, start), 1.0, first)
    _take_sampled(points, start, end, draws, first, 1.0, second)
    for _ in range(_REFINEMENTS):
        firsts = seconds = 0
        for draw in range(draws):
            point = sampled_point(points, start, end, draw)
            if squared_gap(point, first) <= squared_gap(point, second):
                firsts += 1
                move_toward(first_mean, point, 1.0 / firsts)
            else:
                seconds += 1
                move_toward(second_mean, point, 1.0 / seconds)
        if firsts and seconds:
            if _SNAP:
                _take_sampled(points, start, end, draws, first_mean, -1.0, first)
                _take_sampled(points, start, end, draws, second_mean, -1.0, second)
            else:
                move_toward(first, first_mean, 1.0)
                move_toward(second, second_mean, 1.0)
    if _AXIS:
        widest = 0
        for axis in range(points.stride):
            if abs(first[axis] - second[axis]) > abs(first[widest] - second[widest]):
                widest = axis
        for axis in range(points.stride):
            if axis != widest:
                first[axis] = second[axis]
    nearer_first = 0
    for index in range(start, end):
        point = point_at(points, index)
        lead = squared_gap(point, first) - squared_gap(point, second)
        points.order[index] = ranked(lead, payload_of(points.order[index]))
        nearer_first += lead < 0.0
    return nearer_first
