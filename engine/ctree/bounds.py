"""A CTree entry's box and sphere. The bound lines hold, for each axis, the lows and then the highs."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, load, maximum, minimum, splat
from engine.kernels.norms import L2, accumulate, combine, length_of
from engine.kernels.points import Points, point_at
from engine.kernels.spans import Floats
from engine.trees.nodes import (
    RADIUS,
    NodeShape,
    bounds_of,
    centre_distances,
    empty_intervals,
    spreads_of,
    stretch_intervals,
)


def bound_lines(axes: int) -> int:
    return 2 * axes


@inline
def clear(shape: NodeShape, bounds: Floats, centres: Floats) -> None:
    empty_intervals(bounds)


@kernel
def stretch(shape: NodeShape, bounds: Floats, slot: int, points: Points, start: int, end: int) -> None:
    for axis in range(0, points.stride, LANES):
        lows, highs = splat(math.inf), splat(-math.inf)
        for index in range(start, end):
            coordinates = load(point_at(points, index), axis)
            lows, highs = minimum(lows, coordinates), maximum(highs, coordinates)
        stretch_intervals(bounds, axis, slot, lows, highs)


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
def lower_bounds(shape: NodeShape, node: Floats, point: Floats, runs_are_leaves: bool) -> Lanes:
    """The distance to the nearest point of each box, or of its sphere if that is farther."""
    if shape.norm != L2:
        return _box_distances(shape.norm, shape.axes, bounds_of(shape, node), point)
    # As a constant, the usual norm gets a loop with no choice inside.
    bounds = _box_distances(L2, shape.axes, bounds_of(shape, node), point)
    if runs_are_leaves:  # a sphere is worth its time only where a wasted visit reads a leaf, not a sketch
        # The distance and the radius were both rounded, so the distance gives up their slack.
        to_centres = centre_distances(shape, node, point) * splat(1.0 - 3.0 * shape.slack)
        bounds = maximum(bounds, to_centres - load(spreads_of(shape, node), RADIUS))
    return bounds
