"""The bounding space: where every metric becomes a norm, and every bound is taken.

A row is embedded, centred, scaled and perhaps rotated, all in float64, and so becomes a *point*.
Where a few wild values would leave no digits for the others, points are *clamped* to a box, which makes no
length longer.

`engine/metrics/` has each embedding, and the length between points that stands for a distance.

A query's *reach* is that length, widened for all rounding: a row whose computed lower bound exceeds
the reach cannot be in the answer. docs/bounds.md derives the slack.
"""

import ctypes
import math

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    LANES,
    load_wide,
    maximum,
    minimum,
    multiply_add,
    only,
    padded,
    splat_wide,
    store,
    total,
)
from engine.kernels.norms import L1, float32_slack
from engine.kernels.scalars import greater, lesser, low_ones, quotient
from engine.kernels.spans import Doubles, Floats, Span, SpanType, aligned_zeros, subspan
from engine.kernels.structs import Struct
from engine.metrics import BY_CODE, Metric
from engine.metrics.dispatch import EUCLIDEAN, embed, length_for
from engine.sketch.model import BITS, PRINCIPAL, ROTATION_STEP, Model, Shape, plain_shape, rotated_room
from engine.sketch.rotation import rotate

ROW_EXTENT = 2.0**20
"""Rows are scaled to within this, so that a fourth power of a length fits in a float32."""
MOST_EMBEDDED = 1e300
"""Sums of such values stay finite."""
UNBOUNDED = 1e37
"""A reach that prunes nothing, yet stays below the infinite bounds of unused slots."""

# Points that are rotated together stay in the CPU's first cache; and very long ones would take much room.
_ROTATED_AT_ONCE, _MOST_AT_ONCE = 8, 8192
_FARTHEST_SQUARED = 2.0**100  # Beyond it, sums of squares could overflow a float32.


class Point(Struct):
    """Where `place` leaves its result, and room to work."""

    room: Doubles
    centred: Doubles
    coordinates: Doubles
    """After rotation; the same memory as `centred` if there is none."""
    mixed: Doubles
    squares: float
    product_unit: float
    slack: float
    headroom: float
    """A point that is nearer than this has not been clamped, and neither has this one."""


class PointSpan(Span[Point]):
    numba_type = SpanType(Point.numba_type, ctypes.sizeof(Point))


class Placed(Struct):
    """A few points, whose rooms follow each other so that they can be rotated together."""

    points: PointSpan
    rooms: Doubles


def new_placed(shapes: list[Shape]) -> Placed:
    """With room for any of these models."""
    size = (
        max(max(padded(shape.dimensions), rotated_room(shape.rotated_axes)) for shape in shapes) + 3 * LANES
    )
    count = _ROTATED_AT_ONCE if any(shape.rotated_axes for shape in shapes) and size < _MOST_AT_ONCE else 1
    rooms, points = aligned_zeros(3 * size * count, np.float64), np.zeros(count, np.dtype(Point))
    points["room"]["address"], points["room"]["length"] = (
        rooms.ctypes.data + 24 * size * np.arange(count),
        3 * size,
    )
    return Placed(points=points, rooms=rooms)


def fit_space(metric: Metric, sample: np.ndarray) -> Shape:
    """A plain shape whose embedding and scale suit the rows that the metric saw. `sample` is of records."""
    shape = plain_shape(metric.settled())
    ids = np.ascontiguousarray(sample[:, :8]).view("<i8")[:, 0]
    metric.fit(shape, sample[:, -shape.row_bytes :].view(metric.settings.dtype), ids)
    magnitude = metric.embedded_magnitude()
    if magnitude > MOST_EMBEDDED:
        raise InvalidInputError("a row divided by its scales exceeds 1e300: give larger scales")
    shape.scale = 2.0 ** min(math.frexp(ROW_EXTENT)[1] - 2 - math.frexp(magnitude)[1], 1000)
    shape.curvature = metric.curvature(shape.scale)
    return shape


def set_slack(shape: Shape, centre: np.ndarray, defect: float) -> None:
    """Work out what rounding can do in this space, whose axes are orthonormal to within `defect`."""
    # A point is off by a fraction of its norm, and a row's norm is at most the query's plus their gap.
    drift = 2.0**-23
    if shape.sketch in (PRINCIPAL, BITS):
        error = (shape.dimensions + 16) * math.sqrt(shape.dimensions) * 2.0**-51
        # The length of the axes that no plane has is taken from a difference of squares.
        shape.rest_slack = 2.0 * math.sqrt(error + defect) * (0 < shape.plane_axes < shape.dimensions)
        drift += error
    as_norm = math.sqrt(shape.dimensions) if shape.norm == L1 else 1.0
    shape.relative_slack = float32_slack(shape.tree_axes) + 2.0 * (drift + defect)
    shape.position_slack = 2.0 * drift * as_norm
    float32_underflow = 2.0**-52
    shape.absolute_slack = BY_CODE[shape.metric].rounding(shape, centre) * shape.scale + float32_underflow


@inline
def _lay_out(shape: Shape, point: Point) -> None:
    room = point.room
    third = quotient(len(room), 3)
    point.centred = subspan(room, 0, (shape.dimensions + LANES - 1) & -LANES)
    point.coordinates = subspan(room, third if shape.rotated_axes else 0, third)
    point.mixed = subspan(room, 2 * third, third)


@kernel
def place(model: Model, values: Doubles, is_query: bool, point: Point) -> None:
    """Find a widened row's point, short of any rotation, and its slack."""
    _lay_out(model.shape, point)
    shape, centred = model.shape, point.centred
    embedded, point.slack, point.product_unit = values, 0.0, 1.0
    if shape.metric != EUCLIDEAN:
        for j in range(0, len(centred), LANES):
            store(centred, j, load_wide(values, j) if j < len(values) else splat_wide(0.0))
        embed(shape.metric, model, values, is_query, point)
        embedded = centred
    squares = splat_wide(0.0)
    for j in range(0, len(centred), LANES):
        coordinates = (load_wide(embedded, j) - load_wide(model.centre, j)) * splat_wide(shape.scale)
        if shape.is_clamped:
            coordinates = minimum(maximum(coordinates, splat_wide(-ROW_EXTENT)), splat_wide(ROW_EXTENT))
        store(centred, j, coordinates)
        squares = multiply_add(coordinates, coordinates, squares)
    point.squares = total(squares)
    point.headroom = ROW_EXTENT / 2 - math.sqrt(point.squares) if shape.is_clamped else math.inf
    point.slack = (
        point.slack * shape.scale + shape.position_slack * math.sqrt(point.squares) + shape.absolute_slack
    )
    if not (point.squares < _FARTHEST_SQUARED) & (point.slack < UNBOUNDED or not is_query):
        # No bound can be trusted for this query, so every row will be measured.
        for j in range(0, len(centred), LANES):
            store(centred, j, splat_wide(0.0))
        point.squares, point.product_unit, point.slack = 0.0, 1.0, UNBOUNDED


@inline
def rotate_placed(model: Model, placed: Placed, count: int, axes: int) -> None:
    """The first `count` points, as far as so many coordinates."""
    point, rooms = placed.points[0], placed.rooms
    out = subspan(rooms, len(point.mixed), len(rooms) - len(point.mixed))
    rotate(model.rotation, axes, len(point.centred), rooms, out, len(point.room), count)


@inline
def write_tree_point(shape: Shape, point: Point, out: Floats) -> None:
    """The leading coordinates in float32, then zeros."""
    for axis in range(0, shape.tree_axes, LANES):
        kept = low_ones(shape.tree_axes - axis)
        store(out, axis, only(load_wide(point.coordinates, axis), kept, splat_wide(0.0)))


@kernel
def write_plane_point(model: Model, point: Point, out: Floats) -> None:
    """Two of these are no farther apart than their points."""
    shape, squares = model.shape, splat_wide(0.0)
    axes = shape.rotated_axes if shape.rotated_axes else shape.dimensions
    for axis in range(0, shape.plane_axes, LANES):
        kept = only(load_wide(point.coordinates, axis), low_ones(axes - axis), splat_wide(0.0))
        store(out, axis, kept)
        squares = multiply_add(kept, kept, squares)
    store(out, shape.plane_axes, splat_wide(0.0))
    if lesser(axes, shape.plane_axes) < shape.dimensions:
        out[shape.plane_axes] = math.sqrt(greater(point.squares - total(squares), 0.0))
    if shape.rotated_axes:
        rotate(model.mixing, ROTATION_STEP, ROTATION_STEP, point.coordinates, point.mixed, 1, 1)
        for axis in range(0, ROTATION_STEP, LANES):
            store(out, axis, load_wide(point.mixed, axis))


@kernel
def length_of_distance(shape: Shape, distance: float, product_unit: float) -> float:
    """The length in the bounding space that stands for a distance, before any slack."""
    return length_for(shape.metric, distance, product_unit) * shape.scale


@inline
def bend(shape: Shape, chord: float) -> float:
    """The greatest ratio of a distance to this length. On a circle, asin(u) / u ≤ 1 + (π/2 − 1) u²."""
    return 1.0 + (math.pi / 2 - 1.0) * lesser(shape.curvature * chord * chord / 4.0, 1.0)


@inline
def widened(shape: Shape, length: float, slack: float) -> float:
    """A length that is at least any computed value of this ideal one, and the other way round."""
    return lesser(length * (1.0 + shape.relative_slack) + slack, UNBOUNDED)
