"""A VP-tree node's vantage points and shells.

A node is four levels of a binary VP-tree, with up to sixteen vantage points. Each entry keeps its
least and greatest distance to every one of them, not only to its ancestors'. The bound lines hold
the vantage points, axis by axis, and then for each of them the inner and the outer radii.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, lane, load, maximum, minimum, splat
from engine.kernels.norms import L2, distances_to
from engine.kernels.points import Points, point_at
from engine.kernels.spans import Floats, as_bytes, copy, subspan
from engine.trees.nodes import NodeShape, bounds_of, empty_intervals, stretch_intervals

_SHELL_LINES = 2 * LANES


def bound_lines(axes: int) -> int:
    return axes + _SHELL_LINES


@inline
def vantage_points_of(shape: NodeShape, bounds: Floats) -> Floats:
    return subspan(bounds, 0, shape.axes * LANES)


@inline
def _shells_of(shape: NodeShape, bounds: Floats) -> Floats:
    return subspan(bounds, shape.axes * LANES, _SHELL_LINES * LANES)


@inline
def clear(shape: NodeShape, bounds: Floats, centres: Floats) -> None:
    """Above the clusters no cut chooses vantage points, so their centres serve."""
    copy(as_bytes(centres), as_bytes(vantage_points_of(shape, bounds)))
    empty_intervals(_shells_of(shape, bounds))


@kernel
def stretch(shape: NodeShape, bounds: Floats, slot: int, points: Points, start: int, end: int) -> None:
    inner, outer = splat(math.inf), splat(-math.inf)
    for index in range(start, end):
        distances = distances_to(shape.norm, point_at(points, index), vantage_points_of(shape, bounds))
        inner, outer = minimum(inner, distances), maximum(outer, distances)
    stretch_intervals(_shells_of(shape, bounds), 0, slot, inner, outer)


@inline
def lower_bounds(shape: NodeShape, node: Floats, point: Floats, runs_are_leaves: bool) -> Lanes:
    """How far the point lies outside each entry's shells, by the triangle inequality.

    Radii and distances were both rounded, so each distance gives up the slack of both.
    """
    bounds = bounds_of(shape, node)
    vantages = vantage_points_of(shape, bounds)
    # As a constant, the usual norm gets a loop with no choice inside.
    distances = (
        distances_to(L2, point, vantages) if shape.norm == L2 else distances_to(shape.norm, point, vantages)
    )
    at_least = distances * splat(1.0 - 3.0 * shape.slack)
    at_most = distances * splat(1.0 + 3.0 * shape.slack)
    shells = _shells_of(shape, bounds)
    inside = outside = splat(0.0)
    for vantage in range(LANES):
        inside = maximum(inside, load(shells, 2 * vantage * LANES) - splat(lane(at_most, vantage)))
        outside = maximum(outside, splat(lane(at_least, vantage)) - load(shells, (2 * vantage + 1) * LANES))
    return maximum(inside, outside)
