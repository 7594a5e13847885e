"""A CTree entry's box and sphere. The bound lines hold, for each axis, the lows and then the highs."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, load, maximum, minimum, splat
from engine.kernels.norms import accumulate, length_of
from engine.kernels.points import Points, point_at
from engine.kernels.spans import Floats
from engine.pager.nodes import NodeShape, stretch_intervals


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
def box_lower_bounds(shape: NodeShape, boxes: Floats, query: Floats) -> Lanes:
    """The distance to the nearest point of each box."""
    reduced = splat(0.0)
    for axis in range(shape.axes):
        at = splat(query[axis])
        nearest = minimum(maximum(at, load(boxes, 2 * axis * LANES)), load(boxes, (2 * axis + 1) * LANES))
        reduced = accumulate(shape.norm, reduced, nearest - at)
    return length_of(shape.norm, reduced)


@inline
def sphere_lower_bounds(shape: NodeShape, centre_distances: Lanes, radii: Lanes) -> Lanes:
    """By the triangle inequality. Both lengths were rounded, so the distance gives up their slack."""
    return centre_distances * splat(1.0 - 3.0 * shape.slack) - radii
