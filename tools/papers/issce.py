"""ISSCE (Yu and others, 2016), an ensemble of constrained spectral clusterings, used as an index.

Each member clusters a random subspace after spreading pair constraints over its neighbour graph.
Members join the ensemble one by one while they improve it, and a normalized cut of their
co-association gives the clusters. The method has no search: ours scans the nearest clusters.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from sklearn.cluster import KMeans
from sklearn.metrics import euclidean_distances, pairwise_distances_argmin
from sklearn.preprocessing import normalize

from tools.papers.compiled import compiled, squared_distance
from tools.papers.data import Floats, Integers, Rows

SAMPLE = 1000
MEMBERS = 8
SUBSPACE_SHARE = 0.7
GRAPH_NEIGHBOURS = 10
# How much of a constraint passes along each edge of the graph.
SPREAD = 0.6


class Member(NamedTuple):
    subspace: Integers
    labels: Integers


def derive_constraints(points: Floats, random: np.random.Generator) -> Floats:
    """A matrix of 1 (must link), −1 (cannot link) and 0, for data that come with none.

    Each row must link with its nearest neighbour, and cannot with a random row of its farther half.
    """
    count = len(points)
    order = np.argsort(euclidean_distances(points) - np.eye(count), axis=1)
    constraints, each = np.zeros((count, count)), np.arange(count)
    constraints[each, order[each, random.integers(count // 2, count, count)]] = -1
    constraints[each, order[:, 1]] = 1
    return np.asarray(np.sign(constraints + constraints.T))


def cluster_ensemble(
    points: Floats, constraints: Floats, clusters: int, random: np.random.Generator
) -> Integers:
    """The consensus labels of the members that incremental selection keeps."""
    members = []
    for _ in range(MEMBERS):
        subspace = random.permutation(points.shape[1])[: int(np.ceil(SUBSPACE_SHARE * points.shape[1]))]
        affinity = _constrained_affinity(points[:, subspace], constraints)
        members.append(Member(subspace, _normalized_cut(affinity, clusters)))

    waiting = sorted(members, key=lambda member: _cost(points, constraints, member.labels))
    chosen = [waiting.pop(0)]
    consensus = chosen[0].labels

    def local_cost(member: Member) -> float:
        """Good members come first, and those that look at other dimensions than the last one chosen."""
        overlap = np.isin(member.subspace, chosen[-1].subspace).mean()
        return _cost(points, constraints, member.labels) + float(overlap)

    while waiting:
        waiting.sort(key=local_cost)
        trial = [*chosen, waiting.pop(0)]
        together = np.mean([member.labels[:, None] == member.labels for member in trial], axis=0)
        labels = _normalized_cut(together, clusters)
        if _cost(points, constraints, labels) <= _cost(points, constraints, consensus):
            chosen, consensus = trial, labels
    return consensus


def _normalized(affinity: Floats) -> Floats:
    scales = 1 / np.sqrt(np.maximum(affinity.sum(axis=1), 1e-12))
    return np.asarray(affinity * scales * scales[:, None])


def _constrained_affinity(points: Floats, constraints: Floats) -> Floats:
    """A Gaussian neighbour graph, raised or lowered by the constraints spread over it from both ends."""
    distances = euclidean_distances(points)
    reach = np.sort(distances, axis=1)[:, min(GRAPH_NEIGHBOURS, len(points) - 1)]
    affinity = np.exp(-((distances / max(reach.mean(), 1e-12)) ** 2)) * (distances <= reach[:, None])
    affinity = np.maximum(affinity, affinity.T)
    np.fill_diagonal(affinity, 0)
    spreader = np.linalg.inv(np.eye(len(points)) - SPREAD * _normalized(affinity))
    belief = spreader @ constraints @ spreader
    belief /= max(np.abs(belief).max(), 1e-12)
    return np.asarray(affinity + belief * np.where(belief >= 0, 1 - affinity, affinity))


def _normalized_cut(affinity: Floats, clusters: int) -> Integers:
    embedding = normalize(eigh(_normalized(affinity), driver="evd")[1][:, -clusters:])
    labels = KMeans(clusters, n_init=1, random_state=0).fit_predict(embedding)
    return np.unique(labels, return_inverse=True)[1]


def _centroids(points: Floats, labels: Integers) -> Floats:
    return np.array([points[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


def _cost(points: Floats, constraints: Floats, labels: Integers) -> float:
    """The share of the variance left within clusters, plus the share of the constraints broken."""
    within = np.sum((points - _centroids(points, labels)[labels]) ** 2) / (
        len(points) * points.var(axis=0).sum()
    )
    broken = np.where(labels[:, None] == labels, constraints < 0, constraints > 0)
    return float(within + broken.sum() / max(np.count_nonzero(constraints), 1))


class Lists(NamedTuple):
    """The rows, cluster after cluster."""

    centroids: Rows
    starts: Integers
    rows: Rows
    ids: NDArray[np.int32]


class ISSCE:
    """Clusters a sample, and files every row under the nearest cluster's centroid."""

    def __init__(self, rows: Rows, clusters: int) -> None:
        random = np.random.default_rng(0)
        sample = rows[random.permutation(len(rows))[:SAMPLE]].astype(np.float64)
        consensus = cluster_ensemble(sample, derive_constraints(sample, random), clusters, random)
        centroids = _centroids(sample, consensus).astype(np.float32)
        labels = pairwise_distances_argmin(rows, centroids)
        ids = np.argsort(labels, kind="stable").astype(np.int32)
        self._lists = Lists(
            centroids, np.searchsorted(labels[ids], np.arange(len(centroids) + 1)), rows[ids], ids
        )
        self.probes = 1
        """How many of the nearest clusters a search scans."""

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self._lists)

    def search_radius(self, queries: Rows, radius: float) -> tuple[Integers, Integers, int]:
        """The hits' ids, each query's offset into them, and the number of rows checked."""
        return _search(self._lists, self.probes, queries, radius)


@compiled
def _search(lists: Lists, probes: int, queries: Rows, radius: float) -> tuple[Integers, Integers, int]:
    hits, offsets, checked = [], np.zeros(len(queries) + 1, np.int64), 0
    for number, query in enumerate(queries):
        gaps = np.array([squared_distance(centroid, query) for centroid in lists.centroids])
        for _ in range(min(probes, len(gaps))):
            cluster = gaps.argmin()
            gaps[cluster] = np.inf
            checked += lists.starts[cluster + 1] - lists.starts[cluster]
            for place in range(lists.starts[cluster], lists.starts[cluster + 1]):
                if squared_distance(lists.rows[place], query) <= radius * radius:
                    hits.append(np.int64(lists.ids[place]))
        offsets[number + 1] = len(hits)
    return np.array(hits), offsets, checked
