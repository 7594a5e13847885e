"""A CTree entry's box and sphere. The bound lines hold, for each axis, the lows and then the highs."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, load, maximum, minimum, splat
from engine.kernels.norms import L2, accumulate, combine, length_of
from engine.kernels.points import Points, point_at
from engine.kernels.spans import Floats
from engine.trees.nodes import NodeShape, stretch_intervals


def box_lines(axes: int) -> int:
    return 2 * axes


@kernel
def stretch_box(boxes: Floats, slot: int, points: Points, start: int, end: int) -> None:
    for axis in range(0, points.stride, LANES):
        lows, highs = splat(math.inf), splat(-math.inf)
        for index in range(start, end):
            coordinates = load(point_at(points, index), axis)
            lows, highs = minimum(lows, coordinates), maximum(highs, coordinates)
        stretch_intervals(boxes, axis, slot, lows, highs)


@inline
def _gap_to_boxes(boxes: Floats, query: Floats, axis: int) -> Lanes:
    at = splat(query[axis])
    return minimum(maximum(at, load(boxes, 2 * axis * LANES)), load(boxes, (2 * axis + 1) * LANES)) - at


@inline
def _box_distances(norm: int, axes: int, boxes: Floats, query: Floats) -> Lanes:
    even = odd = splat(0.0)
    if axes & 1:
        odd = accumulate(norm, odd, _gap_to_boxes(boxes, query, 0))
    for axis in range(axes & 1, axes, 2):
        even = accumulate(norm, even, _gap_to_boxes(boxes, query, axis))
        odd = accumulate(norm, odd, _gap_to_boxes(boxes, query, axis + 1))
    return length_of(norm, combine(norm, even, odd))


@inline
def box_lower_bounds(shape: NodeShape, boxes: Floats, query: Floats) -> Lanes:
    """The distance to the nearest point of each box."""
    if shape.norm == L2:  # as a constant, it gets a loop with no choice inside
        return _box_distances(L2, shape.axes, boxes, query)
    return _box_distances(shape.norm, shape.axes, boxes, query)


@inline
def sphere_lower_bounds(shape: NodeShape, centre_distances: Lanes, radii: Lanes) -> Lanes:
    """By the triangle inequality. Both lengths were rounded, so the distance gives up their slack."""
    return centre_distances * splat(1.0 - 3.0 * shape.slack) - radii
