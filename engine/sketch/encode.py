"""Rows to points and sketches, in bulk."""

from collections.abc import Callable

import numpy as np

from engine.kernels.bits import TILE_ROWS
from engine.kernels.compiler import EntryPoint
from engine.kernels.lanes import padded
from engine.kernels.points import SAMPLE_SIZE, SCRATCH_POINTS, Points
from engine.kernels.rows import widen
from engine.kernels.scalars import lesser, quotient
from engine.kernels.spans import Bytes, Doubles, Floats, subspan
from engine.kernels.structs import Struct
from engine.sketch.bits import write_bit_words
from engine.sketch.grid import encode_grids
from engine.sketch.model import GRID, ROTATION_STEP, Model, Shape, plane_stride
from engine.sketch.space import Placed, new_placed, place, rotate_placed, write_plane_point, write_tree_point

# Multiplications in one compiled call: a twentieth of a second, after which Ctrl-C is heeded.
_WORK_AT_ONCE = 1 << 28


class Encoded(Struct):
    """One row of each array per input row. An empty array is not wanted."""

    rows: int
    are_queries: int
    embedded: Doubles
    tree_points: Floats
    plane_points: Floats


@EntryPoint
def _encode(
    model: Model, rows: Bytes, values: Doubles, placed: Placed, out: Encoded, start: int, end: int
) -> None:
    """Each row is the last `row_bytes` of an equal slice of `rows`."""
    shape, stride = model.shape, quotient(len(rows), out.rows)
    axes = shape.rotated_axes if len(out.plane_points) else shape.tree_axes
    embedded, tree_point = quotient(len(out.embedded), out.rows), quotient(len(out.tree_points), out.rows)
    plane_point = quotient(len(out.plane_points), out.rows)
    for first in range(start, end, len(placed.points)):
        last = lesser(first + len(placed.points), end)
        for row in range(first, last):
            content = subspan(rows, (row + 1) * stride - shape.row_bytes, shape.row_bytes)
            widen(content, shape.stored_type, shape.columns, values)
            place(model, values, out.are_queries != 0, placed.points[row - first])
        if shape.rotated_axes and not embedded:
            rotate_placed(model, placed, last - first, axes)
        for row in range(first, last):
            point = placed.points[row - first]
            for j in range(embedded):
                out.embedded[row * embedded + j] = point.centred[j]
            if tree_point:
                write_tree_point(shape, point, subspan(out.tree_points, row * tree_point, tree_point))
            if plane_point:
                write_plane_point(model, point, subspan(out.plane_points, row * plane_point, plane_point))


def _fill(
    model: Model, records: np.ndarray, out: Encoded, heed: Callable[[], None] = lambda: None
) -> Encoded:
    shape, out.rows = model.shape, len(records)
    values, placed = np.zeros(padded(shape.columns)), new_placed([shape])
    work = padded(max(shape.dimensions, shape.columns)) * max(shape.rotated_axes, ROTATION_STEP)
    step = max(1, _WORK_AT_ONCE // (work + model.array("constants").size + model.call_work * shape.tree_axes))
    for start in range(0, len(records), step):
        heed()
        _encode(model, records, values, placed, out, start, min(start + step, len(records)))
    return out


def embedded_points(model: Model, records: np.ndarray, are_queries: bool = False) -> np.ndarray:
    """Float64 points before any rotation. Each record ends in a row's bytes."""
    points = np.empty((len(records), model.shape.dimensions))
    _fill(model, records, Encoded(embedded=points, are_queries=int(are_queries)))
    return points


def tree_points(model: Model, records: np.ndarray) -> np.ndarray:
    """The points that a tree is grown on."""
    points = np.empty((len(records), padded(model.shape.tree_axes)), np.float32)
    return _fill(model, records, Encoded(tree_points=points)).array("tree_points")


def encode_rows(model: Model, records: np.ndarray, heed: Callable[[], None]) -> tuple[np.ndarray, np.ndarray]:
    """Those points, and the ones that planes are made of. `heed` may raise to stop the work."""
    shape, rows = model.shape, len(records)
    tree, planes = (
        np.empty((rows, each), np.float32) for each in (padded(shape.tree_axes), plane_stride(shape))
    )
    _fill(model, records, Encoded(tree_points=tree, plane_points=planes), heed)
    return tree, planes


def points_of(coordinates: np.ndarray, order: np.ndarray, seed: int = 0) -> Points:
    stride = coordinates.shape[1]
    scratch = np.zeros(SCRATCH_POINTS * stride, np.float32)
    return Points(
        coordinates=coordinates,
        stride=stride,
        order=order,
        scratch=scratch,
        sample=np.empty(SAMPLE_SIZE, np.float32),
        seed=seed,
    )


def run_sketches(shape: Shape, records: np.ndarray, points: Points) -> np.ndarray:
    """Grids or tiles of bits, a run after another, for rows in the points' order."""
    order = points.array("order")
    runs = -(-len(order) // shape.run_rows)
    if shape.sketch == GRID:
        grids = np.zeros(runs * shape.run_bytes, np.uint8)
        encode_grids(shape, points, grids)
        return grids
    words = np.zeros((runs * shape.run_rows, 1 + shape.tile_bytes // 4), np.int32)
    write_bit_words(records[order, -shape.row_bytes :], words[: len(order)])
    return np.ascontiguousarray(words.reshape(-1, TILE_ROWS, words.shape[1]).transpose(0, 2, 1))
