"""Fitting a model to a sample. A poor fit costs speed, never an answer."""

import math
from dataclasses import replace

import numpy as np

from engine.kernels.norms import L2
from engine.metrics import BY_CODE, Metric, metric_of
from engine.settings import Settings
from engine.sketch.bits import folded_bytes
from engine.sketch.encode import embedded_points
from engine.sketch.grid import grid_bytes, grid_error
from engine.sketch.model import (
    BITS,
    FEW_DIMENSIONS,
    GRID,
    PRINCIPAL,
    Model,
    Shape,
    new_model,
    plain_shape,
    rotation_weights,
)
from engine.sketch.space import MOST_EMBEDDED, fit_space, set_slack
from engine.sketch.widths import PROBES, choose_widths, fills_many_dimensions
from engine.threads import one_blas_thread

_LEAST_ROWS_SKETCHED = 128  # Fewer are measured sooner than a query is coded.
_LEAST_ROWS_BOUNDED = 48  # The same, for screening.
_LEAST_JUDGED = 4096  # A smaller sample cannot tell how many dimensions the rows fill.
_SWEPT_RUN_ROWS = 256  # Where the tree prunes little, long runs spread the cost of visiting an entry.
_MOST_AXES = 1024  # No sketch is wider.
_MOST_FACTORING = 7e9  # Dimensions × axes²: a step of QR then takes half a second, which Ctrl-C can wait.
_LEAST_STEP = 2.0**-60  # Its square is a normal float32.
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
    points = _inliers(sampled)
    centre = points.mean(axis=0)
    probes = (
        embedded_points(uncentred, sample[:PROBES], True) if metric.EMBEDS_QUERIES_APART else sampled[:PROBES]
    )
    if not np.shares_memory(probes, points):  # wide rows leave no room for a needless copy
        probes -= centre
    del sampled
    points -= centre
    arrays["centre"] = centre / shape.scale
    defect = 0.0
    is_sketched = settings.sketches and rows >= _LEAST_ROWS_SKETCHED
    if shape.dimensions * (_ROTATED_BYTES if is_sketched and shape.norm == L2 else _UNROTATED_BYTES) > memory:
        shape.tree_axes = _CRAMPED_AXES
    elif is_sketched:
        if _suits_grid(shape, points, probes):
            _choose_grid(shape)
        else:
            if metric.PACKS_BITS:
                shape.coarse_bytes = folded_bytes(sample[:, -shape.row_bytes :])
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


def _inliers(points: np.ndarray) -> np.ndarray:
    """Leave out the few points that would stretch a code's step for all the others."""
    gaps = points - np.median(points[:255], axis=0)
    norms = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
    if not norms.any():
        return points
    most, nearly_all = np.quantile(norms[norms > 0], [0.9, 0.998])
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
    shape.run_rows = 32 if 2 <= axes <= 8 else 64 if axes <= FEW_DIMENSIONS else _SWEPT_RUN_ROWS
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
    coordinates = points.astype(np.float32) @ axes
    shape.run_rows, mixing_defect = _SWEPT_RUN_ROWS, 0.0
    if BY_CODE[shape.metric].PACKS_BITS:
        shape.sketch = BITS
        shape.rotated_axes = shape.tree_axes = min(axes.shape[1], tree_axes)
    else:
        shape.sketch = PRINCIPAL
        choose_widths(shape, points, coordinates, probes, probes.astype(np.float32) @ axes, rows, block_size)
        shape.tree_axes = min(shape.coarse_axes, tree_axes)
        mixing_defect = _fit_codes(shape, arrays, points, coordinates if shape.rotated_axes else points)
    shape.run_bytes = shape.run_rows * (4 + shape.coarse_bytes)
    arrays["rotation"], defect = rotation_weights(axes[:, : shape.rotated_axes], dimensions)
    return defect + mixing_defect


def _fit_codes(
    shape: Shape, arrays: dict[str, np.ndarray], points: np.ndarray, coordinates: np.ndarray
) -> float:
    """Set the steps and ranges. Returns how far the mixing is from orthonormal."""
    squares = np.einsum("ij,ij->i", points, points)

    def heads(axes: int) -> np.ndarray:
        head = coordinates[:, :axes].astype(np.float64)
        if axes == shape.dimensions:
            return head
        return np.column_stack([head, np.sqrt(np.maximum(squares - np.einsum("ij,ij->i", head, head), 0))])

    # Ranges get a margin, because rows outside the sample lie a little farther out.
    head = heads(shape.coarse_axes)
    defect = 0.0
    if shape.rotated_axes:
        # One step serves every byte, and the first axis would make it large. Any rotation shares it out.
        mixing = np.linalg.qr(np.random.default_rng(0).standard_normal((head.shape[1],) * 2))[0]
        mixed = head @ mixing
        if np.ptp(mixed, axis=0).max() < 0.85 * np.ptp(head, axis=0).max():
            head, shape.is_mixed = mixed, 1
            square = np.eye(shape.coarse_bytes)
            square[: len(mixing), : len(mixing)] = mixing
            arrays["mixing"], defect = rotation_weights(square, shape.coarse_bytes)
    lows, highs = head.min(axis=0), head.max(axis=0)
    arrays["coarse_centre"] = (lows + highs) / 2
    shape.coarse_step = max(1.05 * float((highs - lows).max()) / 254, _LEAST_STEP)
    steps = (head - arrays["coarse_centre"]) / shape.coarse_step
    shape.coarse_error = 1.02 * float(np.linalg.norm(steps - np.rint(steps), axis=1).max()) + 0.1
    shape.coarse_norm = 1.25 * float(np.linalg.norm(steps, axis=1).max()) + shape.coarse_error
    if shape.fine_bytes:
        head = heads(shape.fine_axes)
        lows, ranges = head.min(axis=0), np.ptp(head, axis=0)
        arrays["fine_lows"] = lows - 0.1 * ranges
        arrays["fine_steps"] = np.maximum(1.2 * ranges / 255, _LEAST_STEP)
        usual_error = float(np.linalg.norm(arrays["fine_steps"])) / math.sqrt(12)
        shape.fine_error_step = usual_error / 24**2
    return defect
