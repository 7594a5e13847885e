"""Rows to points and sketches, in bulk."""

from collections.abc import Callable

import numpy as np

from engine.kernels.compiler import EntryPoint
from engine.kernels.lanes import padded
from engine.kernels.points import SAMPLE_SIZE, SCRATCH_POINTS, Points
from engine.kernels.rows import widen
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Doubles, Floats, Ints, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import TILE_ROWS
from engine.sketch.bits import write_bit_words
from engine.sketch.grid import encode_grids
from engine.sketch.model import BITS, GRID, PRINCIPAL, ROTATION_STEP, Model
from engine.sketch.principal import encode_coarse, encode_fine
from engine.sketch.space import Point, new_point, place, write_tree_point

# Multiplications in one compiled call: a twentieth of a second, after which Ctrl-C is heeded.
_WORK_AT_ONCE = 1 << 28


class Encoded(Struct):
    """One row of each array per input row. An empty array is not wanted."""

    rows: int
    are_queries: int
    embedded: Doubles
    tree_points: Floats
    coarse: Ints
    fine: Bytes


@EntryPoint
def _encode(
    model: Model, rows: Bytes, values: Doubles, point: Point, out: Encoded, start: int, end: int
) -> None:
    """Each row is the last `row_bytes` of an equal slice of `rows`."""
    shape, stride = model.shape, quotient(len(rows), out.rows)
    axes = shape.rotated_axes if len(out.coarse) else shape.tree_axes
    embedded, tree_point = quotient(len(out.embedded), out.rows), quotient(len(out.tree_points), out.rows)
    coarse, fine = quotient(len(out.coarse), out.rows), quotient(len(out.fine), out.rows)
    for row in range(start, end):
        content = subspan(rows, (row + 1) * stride - shape.row_bytes, shape.row_bytes)
        widen(content, shape.stored_type, shape.columns, values)
        place(model, values, out.are_queries != 0, axes, point)
        for j in range(embedded):
            out.embedded[row * embedded + j] = point.centred[j]
        if tree_point:
            write_tree_point(shape, point, subspan(out.tree_points, row * tree_point, tree_point))
        if coarse:
            encode_coarse(model, point, subspan(out.coarse, row * coarse, coarse))
        if fine:
            encode_fine(model, point, subspan(out.fine, row * fine, fine))


def _fill(
    model: Model, records: np.ndarray, out: Encoded, heed: Callable[[], None] = lambda: None
) -> Encoded:
    shape, out.rows = model.shape, len(records)
    values, point = np.zeros(padded(shape.columns)), new_point([shape])
    work = padded(max(shape.dimensions, shape.columns)) * max(shape.rotated_axes, ROTATION_STEP)
    step = max(1, _WORK_AT_ONCE // (work + model.array("constants").size + model.call_work * shape.tree_axes))
    for start in range(0, len(records), step):
        heed()
        _encode(model, records, values, point, out, start, min(start + step, len(records)))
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


def encode_rows(model: Model, records: np.ndarray, heed: Callable[[], None]) -> Encoded:
    """Those points, and the sketches that do not depend on order. `heed` may raise to stop the work."""
    shape, rows = model.shape, len(records)
    out = Encoded(tree_points=np.empty((rows, padded(shape.tree_axes)), np.float32))
    if shape.sketch == PRINCIPAL:
        out.assign(
            coarse=np.empty((rows, 1 + padded(shape.coarse_bytes) // 4), np.int32),
            fine=np.empty((rows, shape.fine_bytes), np.uint8),
        )
    return _fill(model, records, out, heed)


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


def run_sketches(model: Model, records: np.ndarray, encoded: Encoded, order: np.ndarray) -> np.ndarray:
    """The sketches that are scanned, a run after another, for rows in this order."""
    shape = model.shape
    runs = -(-len(order) // shape.run_rows)
    if shape.sketch == GRID:
        grids = np.zeros(runs * shape.run_bytes, np.uint8)
        encode_grids(shape, points_of(encoded.array("tree_points"), order), grids)
        return grids
    words = np.zeros((runs * shape.run_rows, 1 + shape.coarse_bytes // 4), np.int32)
    if shape.sketch == BITS:
        write_bit_words(records[order, -shape.row_bytes :], words[: len(order)])
    else:
        words[: len(order)] = encoded.array("coarse").take(order, axis=0)[:, : words.shape[1]]
    return np.ascontiguousarray(words.reshape(-1, TILE_ROWS, words.shape[1]).transpose(0, 2, 1))
