"""Grid sketches: every axis of every point, as one byte on a grid laid over its run.

A run's sketch is float32 `lows[axes]`, float32 `step`, and then for each group of 16 rows, axis by
axis, their codes. A point lies within `step × shape.grid_error` of `lows + step × codes`. Nothing
is left out, so the grid bounds a distance from above as well as from below.
"""

import math

from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.lanes import LANES, Lanes, at_most, load, load_codes, multiply_add, splat, store
from engine.kernels.norms import L1, L2, L_INFINITY, accumulate, combine
from engine.kernels.points import Points, point_at
from engine.kernels.scalars import greater, lesser, nearest_whole
from engine.kernels.spans import Bytes, Floats, as_floats, subspan
from engine.sketch.model import Shape

_LEAST_STEP = 2.0**-100  # So that its inverse is finite.
# A check costs about as much as two axes. A greatest gap passes the limit far sooner than a sum does.
_AXES_BETWEEN_CHECKS, _GAPS_BETWEEN_CHECKS = 32, 8


def grid_bytes(axes: int, run_rows: int) -> int:
    return 4 + 4 * axes + run_rows * axes


def grid_error(norm: int, axes: int) -> float:
    """Half a step on every axis, and a little more for decoding in float32."""
    return 0.501 * {L2: math.sqrt(axes), L1: axes}.get(norm, 1.0)


@inline
def _frame_of(shape: Shape, run: Bytes) -> Floats:
    """The lows, then the step."""
    return as_floats(subspan(run, 0, 4 + 4 * shape.tree_axes))


@inline
def _codes_of(shape: Shape, run: Bytes, first_row: int) -> Bytes:
    return subspan(run, 4 + (4 + first_row) * shape.tree_axes, LANES * shape.tree_axes)


@EntryPoint
def encode_grids(shape: Shape, points: Points, out: Bytes) -> None:
    """Sketch the points, in their order, a run at a time."""
    for start in range(0, len(points.order), shape.run_rows):
        end = lesser(start + shape.run_rows, len(points.order))
        run = subspan(out, start // shape.run_rows * shape.run_bytes, shape.run_bytes)
        frame = _frame_of(shape, run)
        extent = _LEAST_STEP
        for axis in range(shape.tree_axes):
            low = high = point_at(points, start)[axis]
            for index in range(start, end):
                coordinate = point_at(points, index)[axis]
                low, high = lesser(low, coordinate), greater(high, coordinate)
            frame[axis] = low
            extent = greater(extent, high - low)
        frame[shape.tree_axes] = extent / 255.0
        per_step = 1.0 / frame[shape.tree_axes]
        for row in range(end - start):
            point, codes = point_at(points, start + row), _codes_of(shape, run, row & -LANES)
            for axis in range(shape.tree_axes):
                codes[axis * LANES + (row & 15)] = int(nearest_whole((point[axis] - frame[axis]) * per_step))


@inline
def grid_step(shape: Shape, run: Bytes) -> float:
    return _frame_of(shape, run)[shape.tree_axes]


@inline
def offsets_from(shape: Shape, run: Bytes, query: Floats, out: Floats) -> None:
    """From the query to the grid's lows. The spare lanes, read from the rest of the run, mean nothing."""
    for axis in range(0, shape.tree_axes, LANES):
        store(out, axis, load(as_floats(run), axis) - load(query, axis))


@inline
def _gap(codes: Bytes, step: Lanes, offsets: Floats, axis: int) -> Lanes:
    return multiply_add(load_codes(codes, axis * LANES), step, splat(offsets[axis]))


@inline
def _reduced_distances(norm: int, codes: Bytes, step: Lanes, offsets: Floats, limit: Lanes) -> Lanes:
    # Two sums, so that a step need not wait for the last.
    even = odd = splat(0.0)
    due = (_GAPS_BETWEEN_CHECKS if norm == L_INFINITY else _AXES_BETWEEN_CHECKS) - 2
    if len(offsets) & 1:
        odd = accumulate(norm, odd, _gap(codes, step, offsets, 0))
    for axis in range(len(offsets) & 1, len(offsets), 2):
        even = accumulate(norm, even, _gap(codes, step, offsets, axis))
        odd = accumulate(norm, odd, _gap(codes, step, offsets, axis + 1))
        if axis & due == due and not at_most(combine(norm, even, odd), limit):
            break
    return combine(norm, even, odd)


@inline
def grid_distances(shape: Shape, run: Bytes, first_row: int, offsets: Floats, limit: Lanes) -> Lanes:
    """Reduced, from the query to one group's grid points. It stops short once all are past the limit."""
    codes, step = _codes_of(shape, run, first_row), splat(grid_step(shape, run))
    # A constant norm gives each its own loop, with no choice inside.
    if shape.norm == L2:
        return _reduced_distances(L2, codes, step, offsets, limit)
    if shape.norm == L1:
        return _reduced_distances(L1, codes, step, offsets, limit)
    return _reduced_distances(L_INFINITY, codes, step, offsets, limit)
