"""The top level of a tree: which cluster each row belongs to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import EntryPoint
from engine.kernels.lanes import LANES, least_lane, only, splat
from engine.kernels.norms import L2, distances_to
from engine.kernels.scalars import low_ones, quotient
from engine.kernels.spans import Floats, Longs, subspan
from engine.segment.spool import ids_of
from engine.settings import Settings
from engine.sketch.encode import embedded_points
from engine.sketch.model import FEW_DIMENSIONS, Model, Shape
from engine.trees.dispatch import BY_CLUSTERING, BY_NAME

GIVEN = "labels"
"""The name of a clustering that the user gave as a label for each row."""

_KMEANS_ROUNDS = 8  # Later rounds change no query's cost.
_FITTED_ROWS = 4000  # Enough for a few dozen clusters, and quick for a clusterer that is quadratic.
# Of a build's memory, for the trees' own clusterers. Beyond the last, their own limits are the tighter.
_BYTES_PER_PAIR, _BYTES_PER_VALUE, _AMPLE_MEMORY = 160, 300, 640_000_000


@dataclass(frozen=True)
class Clusters:
    """Labels from 0 up to `count`, for records and their tree points."""

    count: int
    label: Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Labels:
    """A user's own clusters: their distinct labels, and each id's rank among those, or one more for none."""

    values: np.ndarray
    ranks_of: Callable[[np.ndarray], np.ndarray]

    def clusters(self) -> Clusters:
        return Clusters(len(self.values) + 1, lambda records, _: self.ranks_of(ids_of(records)))


def resolve_clustering(settings: Settings, shape: Shape) -> str:
    """What "auto" stands for: the papers' methods, except with sketches, where they only cost time.

    In few dimensions any clusters' boxes overlap more than the tree's own cuts do.
    """
    if settings.clustering != "auto":
        return settings.clustering
    if settings.sketches:
        return "none" if shape.dimensions <= FEW_DIMENSIONS or settings.function else "kmeans"
    return BY_NAME[settings.tree].CLUSTERING


@EntryPoint
def _nearest_centres(points: Floats, centres: Floats, count: int, labels: Longs) -> None:
    stride = quotient(len(points), len(labels))
    for row in range(len(labels)):
        distances = distances_to(L2, subspan(points, row * stride, stride), centres)
        labels[row] = least_lane(only(distances, low_ones(count), splat(math.inf)))


def means_by_label(points: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The origin for a label that no point has."""
    means = np.zeros((count, points.shape[1]), np.float32)
    for label in np.unique(labels):
        means[label] = points[labels == label].mean(axis=0)
    return means


def _around(centres: np.ndarray, axes: int) -> Clusters:
    lines = np.zeros((axes, LANES), np.float32)
    lines[:, : len(centres)] = centres[:, :axes].T

    def label(_: np.ndarray, points: np.ndarray) -> np.ndarray:
        labels = np.empty(len(points), np.int64)
        _nearest_centres(points, lines, len(centres), labels)
        return labels

    return Clusters(len(centres), label)


def kmeans(points: np.ndarray, axes: int, count: int) -> Clusters:
    """Of a shuffled sample. Starting from random rows gives dense regions their due of the centres."""
    clusters = _around(points[:count], axes)
    for _ in range(_KMEANS_ROUNDS):
        clusters = _around(means_by_label(points, clusters.label(points, points), clusters.count), axes)
    return clusters


def by_turns(count: int) -> Clusters:
    """Equal piles, for rows that nothing tells apart."""
    return Clusters(count, lambda records, _: np.arange(len(records)) * count // len(records))


def fit_clusterer(
    name: str, clusterer: Any, model: Model, sample: np.ndarray, seed: int, memory: int
) -> Clusters | None:
    """Fit HARP, spectral clustering or the user's own clusterer to embedded rows, in the rows' units."""
    from sklearn.base import clone
    from sklearn.neighbors import KNeighborsClassifier

    tree = BY_CLUSTERING.get(name)
    sample = sample[:_FITTED_ROWS]
    if tree is not None and memory < _AMPLE_MEMORY:
        by_width = memory // (_BYTES_PER_VALUE * model.shape.dimensions)
        if by_width < LANES:  # too few rows to show any cluster
            return None
        sample = sample[: min(math.isqrt(memory // _BYTES_PER_PAIR), by_width)]
    clusterer = clone(clusterer, safe=False) if tree is None else tree.clusterer(len(sample), seed)

    def embedded(records: np.ndarray) -> np.ndarray:
        points = embedded_points(model, records)
        if tree is not None:  # the trees' own ignore scale, and these units cannot overflow
            return points
        unscaled: np.ndarray = points / model.shape.scale + model.array("centre")[: points.shape[1]]
        return unscaled

    points = embedded(sample)
    try:
        labels = clusterer.fit_predict(points)
    except ValueError as error:
        raise InvalidInputError(f"clustering failed on a sample of {len(points)} rows: {error}") from error
    known = np.unique(labels)
    if not hasattr(clusterer, "predict"):
        clusterer = KNeighborsClassifier(1).fit(points, labels)

    def label(records: np.ndarray, _: np.ndarray) -> np.ndarray:
        return np.asarray(known[:-1].searchsorted(clusterer.predict(embedded(records))))

    return Clusters(len(known), label)
