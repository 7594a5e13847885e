"""The bounding space: where every metric becomes a norm, and every bound is taken.

A row is embedded, centred, scaled and perhaps rotated, all in float64, and so becomes a *point*.

`engine/metrics/` has each embedding, and the length between points that stands for a distance.

A query's *reach* is that length, widened for all rounding: a row whose computed lower bound exceeds
the reach cannot be in the answer. docs/design.md derives the slack.
"""

import math

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, load_wide, multiply_add, only, padded, splat_wide, store, total
from engine.kernels.norms import L1, float32_slack
from engine.kernels.scalars import greater, lesser, low_ones
from engine.kernels.spans import Doubles, Floats, aligned_zeros, subspan
from engine.kernels.structs import Struct
from engine.metrics import BY_CODE, Metric
from engine.metrics.dispatch import EUCLIDEAN, embed, length_for
from engine.sketch.model import BITS, PRINCIPAL, ROTATION_STEP, Model, Shape, plain_shape, rotated_room

ROW_EXTENT = 2.0**20
"""Rows are scaled to within this, so that a fourth power of a length fits in a float32."""
MOST_EMBEDDED = 1e300
"""Sums of such values stay finite."""
UNBOUNDED = 1e37
"""A reach that prunes nothing, yet stays below the infinite bounds of unused slots."""

_FARTHEST_SQUARED = 2.0**100  # Beyond it, sums of squares could overflow a float32.


class Point(Struct):
    """Where `place` leaves its result, and room to work."""

    room: Doubles
    centred: Doubles
    coordinates: Doubles
    """After rotation; the same memory as `centred` if there is none."""
    head: Doubles
    mixed: Doubles
    squares: float
    product_unit: float
    slack: float


def new_point(shapes: list[Shape]) -> Point:
    """A point with room for any of these models."""
    size = (
        max(max(padded(shape.dimensions), rotated_room(shape.rotated_axes)) for shape in shapes) + 3 * LANES
    )
    return Point(room=aligned_zeros(4 * size, np.float64))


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
    # A point is off by a fraction of its norm: float32 rounding and, with heads, the error of a norm
    # that is taken from a difference of squares. A row's norm is at most the query's plus their gap.
    drift = 2.0**-23
    if shape.sketch in (PRINCIPAL, BITS):
        error = defect + (shape.dimensions + 16) * math.sqrt(shape.dimensions) * 2.0**-51
        drift += error + math.sqrt(error)
    as_norm = math.sqrt(shape.dimensions) if shape.norm == L1 else 1.0
    shape.relative_slack = float32_slack(max(shape.tree_axes, shape.fine_bytes)) + 2.0 * drift
    shape.position_slack = 2.0 * drift * as_norm
    float32_underflow = 2.0**-52
    shape.absolute_slack = BY_CODE[shape.metric].rounding(shape, centre) * shape.scale + float32_underflow


@inline
def _lay_out(shape: Shape, point: Point) -> None:
    room = point.room
    quarter = len(room) >> 2
    point.centred = subspan(room, 0, (shape.dimensions + LANES - 1) & -LANES)
    point.coordinates = subspan(room, quarter if shape.rotated_axes else 0, quarter)
    point.head, point.mixed = subspan(room, 2 * quarter, quarter), subspan(room, 3 * quarter, quarter)


@kernel
def _rotate(rotation: Floats, centred: Doubles, axes: int, out: Doubles) -> None:
    for first in range(0, axes, ROTATION_STEP):
        weights = subspan(rotation, first * len(centred), ROTATION_STEP * len(centred))
        # Even and odd dimensions sum apart, so that a step need not wait for the last.
        low_even = high_even = low_odd = high_odd = splat_wide(0.0)
        for j in range(0, len(centred), 2):
            even, odd, at = splat_wide(centred[j]), splat_wide(centred[j + 1]), j * ROTATION_STEP
            low_even = multiply_add(load_wide(weights, at), even, low_even)
            high_even = multiply_add(load_wide(weights, at + LANES), even, high_even)
            low_odd = multiply_add(load_wide(weights, at + 2 * LANES), odd, low_odd)
            high_odd = multiply_add(load_wide(weights, at + 3 * LANES), odd, high_odd)
        store(out, first, low_even + low_odd)
        store(out, first + LANES, high_even + high_odd)


@kernel
def place(model: Model, values: Doubles, is_query: bool, axes: int, point: Point) -> None:
    """Find a widened row's point, as far as its first `axes` coordinates, and its slack."""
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
        store(centred, j, coordinates)
        squares = multiply_add(coordinates, coordinates, squares)
    point.squares = total(squares)
    point.slack = (
        point.slack * shape.scale + shape.position_slack * math.sqrt(point.squares) + shape.absolute_slack
    )
    if not (point.squares < _FARTHEST_SQUARED) & (point.slack < UNBOUNDED or not is_query):
        # No bound can be trusted for this query, so every row will be measured.
        for j in range(0, len(centred), LANES):
            store(centred, j, splat_wide(0.0))
        point.squares, point.product_unit, point.slack = 0.0, 1.0, UNBOUNDED
    if shape.rotated_axes:
        _rotate(model.rotation, centred, axes, point.coordinates)


@inline
def write_tree_point(shape: Shape, point: Point, out: Floats) -> None:
    """The leading coordinates in float32, then zeros."""
    for axis in range(0, shape.tree_axes, LANES):
        kept = low_ones(shape.tree_axes - axis)
        store(out, axis, only(load_wide(point.coordinates, axis), kept, splat_wide(0.0)))


@kernel
def head_of(shape: Shape, point: Point, axes: int, width: int) -> Doubles:
    """The first `axes` coordinates, the norm of all the others, then zeros up to `width`.

    Two heads are no farther apart than their points.
    """
    head = subspan(point.head, 0, (width + LANES - 1) & -LANES)
    squares = splat_wide(0.0)
    for axis in range(0, len(head), LANES):
        kept = only(load_wide(point.coordinates, axis), low_ones(axes - axis), splat_wide(0.0))
        store(head, axis, kept)
        squares = multiply_add(kept, kept, squares)
    if axes < shape.dimensions:
        head[axes] = math.sqrt(greater(point.squares - total(squares), 0.0))
    return head


@kernel
def coarse_head_of(model: Model, point: Point) -> Doubles:
    head = head_of(model.shape, point, model.shape.coarse_axes, model.shape.coarse_bytes)
    if not model.shape.is_mixed:
        return head
    _rotate(model.mixing, head, model.shape.coarse_bytes, point.mixed)
    return subspan(point.mixed, 0, len(head))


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
