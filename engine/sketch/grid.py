"""Grid sketches: every axis of every point, as one byte on a grid laid over its run.

A run's sketch is float32 `step`, float32 `lows[axes]`, and then for each group of 16 rows, axis by
axis, their codes. A point lies within `step × shape.grid_error` of `lows + step × codes`. Nothing
is left out, so the grid bounds a distance from above as well as from below.
"""

import math

from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.lanes import LANES, Lanes, at_most, load_codes, multiply_add, splat
from engine.kernels.norms import L1, L2, accumulate, length_of
from engine.kernels.points import Points, point_at
from engine.kernels.scalars import greater, lesser, nearest_whole
from engine.kernels.spans import Bytes, Floats, as_floats, part
from engine.sketch.model import Shape

_LEAST_STEP = 2.0**-100


def grid_bytes(axes: int, run_rows: int) -> int:
    return 4 + 4 * axes + run_rows * axes


def grid_error(norm: int, axes: int) -> float:
    """Half a step on every axis, and a little more for decoding in float32."""
    return 0.501 * {L2: math.sqrt(axes), L1: axes}.get(norm, 1.0)


@inline
def frame_of(shape: Shape, run: Bytes) -> Floats:
    """The step, then the lows."""
    return as_floats(part(run, 0, 4 + 4 * shape.tree_axes))


@inline
def _codes_of(shape: Shape, run: Bytes, first_row: int) -> Bytes:
    return part(run, 4 + (4 + first_row) * shape.tree_axes, LANES * shape.tree_axes)


@EntryPoint
def encode_grids(shape: Shape, points: Points, out: Bytes) -> None:
    """Sketch the points, in their order, a run at a time."""
    for start in range(0, len(points.order), shape.run_rows):
        end = lesser(start + shape.run_rows, len(points.order))
        run = part(out, start // shape.run_rows * shape.run_bytes, shape.run_bytes)
        frame = frame_of(shape, run)
        extent = _LEAST_STEP
        for axis in range(shape.tree_axes):
            low = high = point_at(points, start)[axis]
            for index in range(start, end):
                coordinate = point_at(points, index)[axis]
                low, high = lesser(low, coordinate), greater(high, coordinate)
            frame[1 + axis] = low
            extent = greater(extent, high - low)
        frame[0] = extent / 255.0
        per_step = 1.0 / frame[0]
        for row in range(end - start):
            point, codes = point_at(points, start + row), _codes_of(shape, run, row & -LANES)
            for axis in range(shape.tree_axes):
                codes[axis * LANES + (row & 15)] = int(
                    nearest_whole((point[axis] - frame[1 + axis]) * per_step)
                )


@inline
def grid_distances(shape: Shape, run: Bytes, first_row: int, query: Floats, limit: float) -> Lanes:
    """From the query to one group's grid points. It stops short once all are past the limit."""
    frame, codes = frame_of(shape, run), _codes_of(shape, run, first_row)
    step, reduced = splat(frame[0]), splat(0.0)
    for first in range(0, shape.tree_axes, 16):
        for axis in range(first, lesser(first + 16, shape.tree_axes)):
            offset = splat(frame[1 + axis]) - splat(query[axis])
            reduced = accumulate(
                shape.norm, reduced, multiply_add(load_codes(codes, axis * LANES), step, offset)
            )
        lengths = length_of(shape.norm, reduced)
        if not at_most(lengths, splat(limit)):
            break
    return lengths
