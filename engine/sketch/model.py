"""What a segment knows about its rows as a whole: how they map to points, and how points are coded."""

import numpy as np

from engine.kernels.lanes import LANES, padded
from engine.kernels.spans import Doubles, Floats
from engine.kernels.structs import Struct
from engine.metrics import BY_CODE, Metric, metric_of
from engine.pager.geometry import page_size
from engine.settings import METRIC_CODES, STORED_TYPES, Settings

SKETCHES = ("none", "grid", "principal", "bits")
NO_SKETCH, GRID, PRINCIPAL, BITS = range(len(SKETCHES))

FEW_DIMENSIONS = 16
"""Up to here the tree does most of the pruning, and a query descends it alone."""

_LEAST_UNPRUNED_IF_ROUND = 0.03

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
    tile_bytes: int
    """Of a row in a tile of bits."""
    planes: int
    """0 in the principal sketches of format 1, which are not read."""
    plane_blocks: int
    """A byte for each plane of the first pass: its axes / 32."""
    plane_axes: int
    centre_planes: int
    """How many planes the centres of the runs have."""
    scanned_planes: int
    """How many a usual k-NN query reads nearly whole. It only guides cold reads."""
    is_clamped: int
    retired_bytes: int
    """Of the model, which only format 1 has."""
    scale: float
    greatest_norm: float
    relative_slack: float
    position_slack: float
    absolute_slack: float
    rest_slack: float
    """What planes that leave axes out add to a reach, as a share of it and of the query's length."""
    grid_error: float
    unpruned_share: float
    """Of the rows, those within a usual k-NN query's reach on the axes that a tree is cut along."""
    is_one_sided: int
    """Whether lengths bound distances only from below."""
    curvature: float
    """1 / r² for the least circle that an axis is bent into, or 0."""

    @property
    def is_round(self) -> bool:
        """Whether boxes would prune so little that runs are better round."""
        return self.unpruned_share > _LEAST_UNPRUNED_IF_ROUND


class Model(Struct):
    """The shape, and the arrays on the segment's model pages."""

    shape: Shape
    constants: Doubles
    """The metric's own."""
    centre: Doubles
    retired: Doubles
    mixing: Floats
    """Nodes bound the first axes as they are. The first plane turns them again, to even them out."""
    rotation: Floats
    """For each ROTATION_STEP axes, their weights on one dimension after another."""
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


def plane_stride(shape: Shape) -> int:
    """The floats in a point as planes see it: their axes, then the length of all others, then zeros."""
    return shape.plane_axes + LANES if shape.planes else 0


def rotated_room(axes: int) -> int:
    return -(-axes // ROTATION_STEP) * ROTATION_STEP


def rotation_weights(axes: np.ndarray, dimensions: int) -> tuple[np.ndarray, float]:
    """Columns that are axes, laid out as a rotation; and how far rounding leaves them from orthonormal."""
    weights = np.zeros(
        (rotated_room(axes.shape[1]) // ROTATION_STEP, padded(dimensions), ROTATION_STEP), np.float32
    )
    for step, first in zip(weights, range(0, axes.shape[1], ROTATION_STEP), strict=True):
        step[: len(axes), : axes.shape[1] - first] = axes[:, first : first + ROTATION_STEP]
    stored = axes.astype(np.float32, copy=False).astype(np.float64)
    # More axes than dimensions keep every length, and fewer are a projection.
    products = stored.T @ stored if axes.shape[1] <= len(axes) else stored @ stored.T
    return weights, float(np.linalg.norm(products - np.eye(len(products))))


def _arrays(shape: Shape) -> dict[str, tuple[str, int]]:
    return {
        "constants": ("<f8", BY_CODE[shape.metric].count_constants(shape)),
        "centre": ("<f8", padded(shape.dimensions)),
        "retired": ("<f8", shape.retired_bytes // 8),
        "mixing": ("<f4", ROTATION_STEP**2 if shape.planes and shape.rotated_axes else 0),
        "rotation": ("<f4", rotated_room(shape.rotated_axes) * padded(shape.dimensions)),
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
