"""The data of the experiments, and their true answers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import make_blobs
from sklearn.neighbors import NearestNeighbors

from tools import datasets

Rows = NDArray[np.float32]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

HELD_OUT = 1000
QUERIES = 200
TUNING_QUERIES = 100
ELNINO_ROWS = 178_080 - HELD_OUT


class Workload(NamedTuple):
    """Rows to index, queries to measure with, and other queries to tune the baselines on."""

    rows: Rows
    queries: Rows
    tuning: Rows


def _workload(rows: Rows, held_out: Rows) -> Workload:
    return Workload(rows, held_out[:QUERIES], held_out[-TUNING_QUERIES:])


def blobs(rows: int, dimensions: int) -> Workload:
    """Five round Gaussian clusters."""
    points = make_blobs(rows + HELD_OUT, dimensions, centers=5, cluster_std=1.0, random_state=0)[0]
    points = points.astype(np.float32)
    return _workload(points[:rows], points[rows:])


def elnino(rows: int) -> Workload:
    """A random part of the El Niño table, in the table's order."""
    table = datasets.load("elnino")
    order = np.random.default_rng(0).permutation(len(table))
    return _workload(table[np.sort(order[HELD_OUT : HELD_OUT + rows])], table[order[:HELD_OUT]])


def projected_clusters(
    rows: int, relevant: int, seed: int, dimensions: int = 20, clusters: int = 5
) -> tuple[Floats, Integers, list[Integers]]:
    """HARP's test data: each cluster is Gaussian in its own dimensions and uniform in the others.

    Returns the rows, their clusters, and each cluster's dimensions.
    """
    random = np.random.default_rng(seed)
    points, labels = random.random((rows, dimensions)), random.integers(clusters, size=rows)
    subspaces = [np.sort(random.choice(dimensions, relevant, replace=False)) for _ in range(clusters)]
    for label, subspace in enumerate(subspaces):
        members = np.flatnonzero(labels == label)
        centre, deviation = random.uniform(0.1, 0.9, relevant), random.uniform(0.02, 0.04, relevant)
        points[np.ix_(members, subspace)] = random.normal(centre, deviation, (len(members), relevant))
    return points, labels, subspaces


def rings(rows: int, seed: int, count: int = 3, noise: float = 0.1) -> tuple[Floats, Integers]:
    """Concentric rings of radius 1, 2, …, and each row's ring."""
    random = np.random.default_rng(seed)
    labels, angles = random.integers(count, size=rows), random.uniform(0, 2 * np.pi, rows)
    radii = random.normal(labels + 1, noise)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]), labels


def distances_to(rows: Rows, queries: Rows, ids: Integers) -> Floats:
    """From each query to the rows named in its line of `ids`, by direct differences."""
    return np.asarray(np.linalg.norm(rows[ids].astype(np.float64) - queries[:, None], axis=2))


def true_distances(rows: Rows, queries: Rows, count: int) -> Floats:
    """Each query's `count` least distances, ascending, by brute force."""
    scan = NearestNeighbors(n_neighbors=count, algorithm="brute").fit(rows.astype(np.float64))
    ids = scan.kneighbors(queries.astype(np.float64), return_distance=False)
    return np.sort(distances_to(rows, queries, ids), axis=1)


def accuracy(rows: Rows, queries: Rows, ids: Integers, truth: Floats) -> float:
    """The share of the answers that lie within the true p-th distance, so that any of a tie counts."""
    limits = truth[:, ids.shape[1] - 1, None] * (1 + 1e-9)
    return float(np.mean((ids >= 0) & (distances_to(rows, queries, ids) <= limits)))


def true_hits(rows: Rows, queries: Rows, radius: float) -> list[Integers]:
    """The rows within the radius of each query, by brute force."""
    scan = NearestNeighbors(radius=radius, algorithm="brute").fit(rows.astype(np.float64))
    return list(scan.radius_neighbors(queries.astype(np.float64), return_distance=False))
