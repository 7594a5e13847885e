"""What a segment knows about its rows as a whole: how they map to points, and how points are coded."""

import numpy as np

from engine.kernels.lanes import padded
from engine.kernels.spans import Doubles, Floats
from engine.kernels.structs import Struct
from engine.metrics import BY_CODE, Metric, metric_of
from engine.pager.geometry import page_size
from engine.settings import METRIC_CODES, STORED_TYPES, Settings

SKETCHES = ("none", "grid", "principal", "bits")
NO_SKETCH, GRID, PRINCIPAL, BITS = range(len(SKETCHES))

FEW_DIMENSIONS = 16
"""Up to here the tree does most of the pruning, and a query descends it alone."""

ROTATION_STEP = 32
"""The axes that are rotated at once: as many as fit in registers."""


class Shape(Struct):
    """The model's sizes and constants, kept in the segment's header."""

    metric: int
    stored_type: int
    columns: int
    row_bytes: int
    dimensions: int
    """Of the bounding space: one more than `columns` for inner product, eight times for Hamming."""
    norm: int
    sketch: int
    run_rows: int
    run_bytes: int
    tree_axes: int
    rotated_axes: int
    """0 if the space is not rotated."""
    coarse_axes: int
    coarse_bytes: int
    is_mixed: int
    """Whether the coarse head is rotated once more, to spread its range evenly over its bytes."""
    fine_axes: int
    fine_bytes: int
    """0 if there is no fine sketch."""
    scale: float
    greatest_norm: float
    relative_slack: float
    position_slack: float
    absolute_slack: float
    grid_error: float
    coarse_step: float
    coarse_error: float
    coarse_norm: float
    fine_error_step: float
    unpruned_share: float
    """Of the rows, those within a usual k-NN query's reach on the leading axes. 0 if unknown."""
    is_one_sided: int
    """Whether lengths bound distances only from below."""
    curvature: float
    """1 / r² for the least circle that an axis is bent into, or 0."""


class Model(Struct):
    """The shape, and the arrays on the segment's model pages."""

    shape: Shape
    constants: Doubles
    """The metric's own."""
    centre: Doubles
    coarse_centre: Doubles
    fine_lows: Doubles
    fine_steps: Floats
    rotation: Floats
    """For each ROTATION_STEP axes, their weights on one dimension after another."""
    mixing: Floats
    function: int
    """The address of a user's function, and a call's worth in the watch's units. Neither is stored."""
    call_work: int


def plain_shape(settings: Settings) -> Shape:
    """The shape of a segment with no sketches, whose runs are its leaves."""
    columns, metric = settings.dimensions, metric_of(settings)
    row_bytes = columns * np.dtype(settings.dtype).itemsize
    dimensions = metric.dimensions()
    return Shape(
        metric=METRIC_CODES.index(metric.NAME),
        stored_type=STORED_TYPES.index(settings.dtype),
        columns=columns,
        row_bytes=row_bytes,
        dimensions=dimensions,
        norm=metric.NORM,
        run_rows=page_size(settings.block_size, row_bytes),
        run_bytes=settings.block_size,
        tree_axes=dimensions,
        scale=1.0,
        greatest_norm=1.0,
        is_one_sided=metric.IS_ONE_SIDED,
    )


def rotated_room(axes: int) -> int:
    return -(-axes // ROTATION_STEP) * ROTATION_STEP


def rotation_weights(axes: np.ndarray, dimensions: int) -> tuple[np.ndarray, float]:
    """Columns that are axes, laid out as a rotation; and how far rounding leaves them from orthonormal."""
    weights = np.zeros(
        (rotated_room(axes.shape[1]) // ROTATION_STEP, padded(dimensions), ROTATION_STEP), np.float32
    )
    for step, first in zip(weights, range(0, axes.shape[1], ROTATION_STEP), strict=True):
        step[: len(axes), : axes.shape[1] - first] = axes[:, first : first + ROTATION_STEP]
    stored = np.zeros((padded(dimensions), axes.shape[1]))
    stored[: len(axes)] = axes.astype(np.float32, copy=False)
    return weights, float(np.linalg.norm(stored.T @ stored - np.eye(axes.shape[1])))


def _arrays(shape: Shape) -> dict[str, tuple[str, int]]:
    return {
        "constants": ("<f8", BY_CODE[shape.metric].count_constants(shape)),
        "centre": ("<f8", padded(shape.dimensions)),
        "coarse_centre": ("<f8", padded(shape.coarse_bytes) if shape.sketch == PRINCIPAL else 0),
        "fine_lows": ("<f8", shape.fine_bytes),
        "fine_steps": ("<f4", shape.fine_bytes),
        "rotation": ("<f4", rotated_room(shape.rotated_axes) * padded(shape.dimensions)),
        "mixing": ("<f4", shape.is_mixed * rotated_room(shape.coarse_bytes) * padded(shape.coarse_bytes)),
    }


def model_bytes(shape: Shape) -> int:
    return sum(np.dtype(dtype).itemsize * length for dtype, length in _arrays(shape).values())


def model_over(shape: Shape, content: np.ndarray) -> Model:
    """Lay the model's arrays over bytes, without reading them."""
    model, offset = Model(shape=shape), 0
    for name, (dtype, length) in _arrays(shape).items():
        array = np.frombuffer(content, dtype, length, offset)
        model.assign(**{name: array})
        offset += array.nbytes
    return model


def model_arrays(model: Model) -> list[np.ndarray]:
    return [model.array(name) for name in _arrays(model.shape)]


def new_model(shape: Shape, metric: Metric, **arrays: np.ndarray) -> Model:
    """A model in memory, holding the metric's constants and the given arrays at the start of its own."""
    model = model_over(shape, np.zeros(model_bytes(shape), np.uint8))
    metric.link(model)
    for name, values in (arrays | {"constants": metric.constants()}).items():
        model.array(name)[: values.size] = values.reshape(-1)
    return model
