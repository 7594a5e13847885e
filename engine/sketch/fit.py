"""Fitting a model to a sample. A poor fit costs speed, never an answer."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from engine.kernels.norms import L2
from engine.metrics import BY_CODE, Metric, metric_of
from engine.metrics.function import UserFunction
from engine.settings import Settings
from engine.sketch.bits import folded_bytes
from engine.sketch.encode import embedded_points
from engine.sketch.grid import grid_bytes, grid_error
from engine.sketch.model import (
    BITS,
    FEW_DIMENSIONS,
    GRID,
    PRINCIPAL,
    ROTATION_STEP,
    Model,
    Shape,
    new_model,
    plain_shape,
    rotation_weights,
)
from engine.sketch.planes import lay_out_planes, plane_widths
from engine.sketch.space import MOST_EMBEDDED, fit_space, set_slack
from engine.sketch.widths import PROBES, choose_planes, fills_many_dimensions
from engine.threads import one_blas_thread

_LEAST_ROWS_SKETCHED = 128  # Fewer are measured sooner than a query is coded.
_LEAST_ROWS_BOUNDED = 48  # The same, for screening.
_LEAST_JUDGED = 4096  # A smaller sample cannot tell how many dimensions the rows fill.
_SWEPT_RUN_ROWS = 256  # Where the tree prunes little, long runs spread the cost of visiting an entry.
_PLANE_RUN_ROWS = 128  # Shorter runs are rounder, and so fewer rows give a recall; but each costs a visit.
_ROWS_FOR_MEDIANS = 255
# Smaller offsets come within a few million times of what float32 loses by underflow in their squares.
_LEAST_USUAL, _MOST_EXPONENT = 2.0**-20, 1000
_MOST_AXES = 1024  # No sketch is wider.
_MOST_FACTORING = 7e9  # Dimensions × axes²: a step of QR then takes half a second, which Ctrl-C can wait.
# Bytes of a build's memory that a dimension needs, for a rotation and its copy, or for nodes and runs
# over every axis, in shares large enough to fill them.
_ROTATED_BYTES, _UNROTATED_BYTES = 400, 10_000
_CRAMPED_AXES = 256  # What nodes bound where even that is lacking: 48 KiB a node.


def fit_model(metric: Metric, sample: np.ndarray, rows: int, tree_axes: int, memory: float) -> Model:
    """Choose the bounding space and the sketches for `rows` rows, from a sample of their records.

    If the space is rotated, nodes bound at most `tree_axes` of its axes.
    """
    settings, shape, arrays = metric.settings, fit_space(metric, sample), dict[str, np.ndarray]()
    uncentred = new_model(shape, metric)
    sampled = embedded_points(uncentred, sample)
    middle = np.median(sampled[:_ROWS_FOR_MEDIANS], axis=0)
    if (magnifying := _magnifying(shape, sampled[:_ROWS_FOR_MEDIANS] - middle)) > 1:
        shape.scale, shape.is_clamped, arrays["centre"] = shape.scale * magnifying, 1, middle / shape.scale
        uncentred = new_model(shape, metric, **arrays)
        sampled, middle = embedded_points(uncentred, sample), np.zeros_like(middle)
    points = _inliers(sampled, middle)
    centre = points.mean(axis=0)
    probes = (
        embedded_points(uncentred, sample[:PROBES], True) if metric.EMBEDS_QUERIES_APART else sampled[:PROBES]
    )
    if not np.shares_memory(probes, points):  # wide rows leave no room for a needless copy
        probes -= centre
    del sampled
    points -= centre
    arrays["centre"] = arrays.get("centre", 0.0) + centre / shape.scale
    defect = 0.0
    is_sketched = settings.sketches and rows >= _LEAST_ROWS_SKETCHED
    if shape.dimensions * (_ROTATED_BYTES if is_sketched and shape.norm == L2 else _UNROTATED_BYTES) > memory:
        shape.tree_axes = _CRAMPED_AXES
    elif is_sketched:
        if _suits_grid(shape, points, probes):
            _choose_grid(shape)
        else:
            if metric.PACKS_BITS:
                shape.tile_bytes = folded_bytes(sample[:, -shape.row_bytes :])
            with one_blas_thread:
                defect = _choose_principal(
                    shape, arrays, points, probes, rows, settings.block_size, tree_axes
                )
    del points, probes
    set_slack(shape, arrays["centre"], defect)
    return new_model(shape, metric, **arrays)


def model_without_tree(settings: Settings, vectors: np.ndarray, records: np.ndarray) -> Model:
    """For rows that are always scanned: with a bounding space to screen them in, unless they are few."""
    metric = metric_of(replace(settings, sketches=False))
    if len(vectors) >= _LEAST_ROWS_BOUNDED and not metric.IS_ONE_SIDED:
        metric.observe(vectors)
        if metric.embedded_magnitude() <= MOST_EMBEDDED:
            return fit_model(metric, records[:1], len(vectors), 0, math.inf)
    return new_model(plain_shape(settings), metric)


def _magnifying(shape: Shape, offsets: np.ndarray) -> float:
    """A power of two that makes usual offsets large enough for float32, whatever it does to the wildest."""
    sizes = np.abs(offsets).max(axis=1)
    usual = float(np.median(sizes[sizes > 0])) if sizes.any() and not shape.curvature else _LEAST_USUAL
    room = min(-math.frexp(usual)[1], _MOST_EXPONENT, _MOST_EXPONENT - math.frexp(shape.scale)[1])
    return 2.0**room if usual < _LEAST_USUAL else 1.0


def _inliers(points: np.ndarray, middle: np.ndarray) -> np.ndarray:
    """Leave out the points that would turn the axes their way, and so away from all the others."""
    gaps = points - middle
    norms = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
    if not norms.any():
        return points
    most, nearly_all = np.quantile(norms[norms > 0], [0.75, 0.998])
    inside = norms <= min(8 * most, 1.5 * nearly_all)
    return points if inside.all() else points[inside]


def _suits_grid(shape: Shape, points: np.ndarray, probes: np.ndarray) -> bool:
    if shape.norm != L2:  # only Euclidean lengths survive a rotation
        return True
    if BY_CODE[shape.metric].PACKS_BITS or shape.dimensions > FEW_DIMENSIONS:
        return False
    if (
        shape.dimensions <= FEW_DIMENSIONS // 2
        or BY_CODE[shape.metric].EMBEDS_QUERIES_APART
        or len(points) < _LEAST_JUDGED
    ):
        return True
    with one_blas_thread:
        return not fills_many_dimensions(points, probes)


def _choose_grid(shape: Shape) -> None:
    # A box costs about as much to test as a group does to scan, and prunes less as axes are added.
    axes = shape.tree_axes
    shape.sketch = GRID
    # A run is never under 64 bytes, because its lows are read sixteen at a time.
    # Distances to vantage points say much the same as each other, so they count as few.
    is_few = axes <= FEW_DIMENSIONS or BY_CODE[shape.metric] is UserFunction
    shape.run_rows = 32 if 2 <= axes <= 8 else 64 if is_few else _SWEPT_RUN_ROWS
    shape.run_bytes = grid_bytes(axes, shape.run_rows)
    shape.grid_error = grid_error(shape.norm, axes)


def _principal_axes(points: np.ndarray, count: int) -> np.ndarray:
    """`count` orthonormal columns, by falling variance."""
    narrow = points.astype(np.float32)
    narrow /= np.abs(narrow).max() or 1.0
    if count == points.shape[1]:
        return np.linalg.eigh((narrow.T @ narrow).astype(np.float64))[1][:, ::-1]
    # The whole covariance would cost too much: one power step from the sample finds the subspace.
    basis = np.linalg.qr(np.matmul(narrow.T, np.matmul(narrow, narrow[:count].T)).astype(np.float64))[0]
    inside = _principal_axes(narrow @ basis.astype(np.float32), count)
    axes: np.ndarray = basis @ inside
    return axes


def _choose_principal(
    shape: Shape,
    arrays: dict[str, np.ndarray],
    points: np.ndarray,
    probes: np.ndarray,
    rows: int,
    block_size: int,
    tree_axes: int,
) -> float:
    """Fill in the shape and arrays. Returns how far the stored axes are from orthonormal."""
    dimensions = shape.dimensions
    affordable = dimensions <= _MOST_AXES and dimensions <= len(points)
    count = (
        dimensions
        if affordable
        else min(_MOST_AXES, max(len(points) // 2, 1), int(math.sqrt(_MOST_FACTORING / dimensions)))
    )
    axes = _principal_axes(points, count).astype(np.float32)
    if BY_CODE[shape.metric].PACKS_BITS:
        shape.sketch, shape.run_rows = BITS, _SWEPT_RUN_ROWS
        shape.rotated_axes = shape.tree_axes = min(axes.shape[1], tree_axes)
        shape.run_bytes = shape.run_rows * (4 + shape.tile_bytes)
        arrays["rotation"], defect = rotation_weights(axes[:, : shape.rotated_axes], dimensions)
        return defect
    shape.sketch, shape.run_rows = PRINCIPAL, _PLANE_RUN_ROWS
    choose_planes(shape, points, probes, axes, rows, block_size)
    shape.tree_axes = min(dimensions, axes.shape[1] if shape.rotated_axes else dimensions, tree_axes)
    shape.run_bytes = 4 * int(lay_out_planes(shape, shape.planes, 1, 0, 4)[0]["run_words"].sum())
    if not shape.rotated_axes:
        return 0.0
    arrays["rotation"], defect = rotation_weights(_mixed_by_plane(axes, plane_widths(shape)), dimensions)
    arrays["mixing"], mixing_defect = rotation_weights(_mixing(ROTATION_STEP), ROTATION_STEP)
    return defect + mixing_defect


@functools.cache
def _mixing(axes: int) -> np.ndarray:
    """One step serves a plane's axes, and the first would make it long. Any rotation shares it out."""
    return np.linalg.qr(np.random.default_rng(0).standard_normal((axes, axes)))[0].astype(np.float32)


def _mixed_by_plane(axes: np.ndarray, widths: list[int]) -> np.ndarray:
    """The first plane's stay as they are, for the nodes. The last plane may have fewer, and spreads them."""
    mixed = np.zeros((len(axes), sum(widths)), np.float32)
    mixed[:, : min(axes.shape[1], widths[0])] = axes[:, : widths[0]]
    for start, width in zip(itertools.accumulate(widths), widths[1:], strict=False):
        own = axes[:, start : start + width]
        mixed[:, start : start + width] = own @ _mixing(width)[: own.shape[1]]
    return mixed
