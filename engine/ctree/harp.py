"""HARP: projected clustering, in which each cluster is tight in dimensions of its own.

A fit standardizes a sample (`harp_space`), merges it bottom-up (`harp_merging`) while setting
outliers aside, and then reassigns every row to the cluster with which it scores best.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import xlogy
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils import check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from engine.ctree.harp_merging import Agglomeration
from engine.ctree.harp_space import Histograms, fit_histograms, fit_space, validate
from engine.trees.sampling import CHUNK_VALUES, Floats, Integers, check_count, sample_of

# Merging keeps a score for each pair of sampled rows: 400 MB at the limit.
SAMPLE_LIMIT = 10_000
DEFAULT_SAMPLE = 2_000
SMALLEST_DEFAULT_SAMPLE = 200
# Sampled rows² × dimensions, the work of one loosening step.
STEP_BUDGET = 400_000_000
MOST_AUTOMATIC_CLUSTERS = 32  # Two nodes' worth.
# A cluster is tiny below this share of the mean size.
TINY = 0.2
# Tiny clusters that together hold more of the rows than this are a loose cluster yet to form.
MOST_SET_ASIDE = 0.05
# A dimension is selected when its relevance is at least this share of the cluster's highest.
SELECTED = 0.6
# A finished cluster's dimension needs no validation at this relevance. Where every cluster is tight
# in a dimension, the widest of them is less dense than average, and yet real.
BEYOND_CHANCE = 0.6
OUTLIER_DEVIATIONS = 3.0
REASSIGNMENTS = 10  # Only a guard against a cycle.
# Keeps a cluster of equal values from having an infinite likelihood, or no width at all.
LEAST_VARIANCE = 1e-4


class Clusters(NamedTuple):
    """A row per cluster and a column per standardized dimension."""

    means: Floats
    variances: Floats
    selected: NDArray[np.bool_]

    def only(self, labels: Integers) -> Clusters:
        return Clusters(self.means[labels], self.variances[labels], self.selected[labels])

    def assign(self, points: Floats) -> tuple[Integers, NDArray[np.bool_]]:
        """Each point's best cluster, and whether it is an outlier even there.

        The score is that of merging the point with the cluster, over the cluster's dimensions.
        """
        means = self.means * self.selected
        gaps = points**2 @ self.selected.T - 2 * points @ means.T + (means**2).sum(axis=1)
        labels = (np.sum(1 - self.variances / 2, axis=1, where=self.selected) - gaps).argmax(axis=1)
        spread = np.sum(self.variances + LEAST_VARIANCE, axis=1, where=self.selected)
        return labels, gaps[np.arange(len(points)), labels] > OUTLIER_DEVIATIONS**2 * spread[labels]


class HARP(ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Hierarchical projected clustering that selects each cluster's relevant dimensions.

    Parameters
    ----------
    n_clusters : int or None
        The most clusters to find. None chooses up to 32 by the Bayesian information criterion.
    max_samples : int or None
        How many rows are merged, at most 10,000; the rest are assigned. Time and memory grow with
        its square. None takes 2,000, and fewer beyond 100 dimensions.
    random_state : int, RandomState or None
        Draws the sample. The rest is deterministic.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Every row's cluster, from 0. Outliers have one too.
    outliers_ : ndarray of bool, shape (n_samples,)
        Rows more than three deviations from their cluster, in its relevant dimensions.
    n_clusters_ : int
        The number of clusters found.
    relevant_dimensions_ : list of ndarray
        Each cluster's relevant columns, ascending.
    relevance_ : ndarray of shape (n_clusters_, n_features)
        1 − the cluster's variance / the sample's variance; 0 for a constant or uniform column.
    """

    def __init__(
        self, n_clusters: int | None = None, *, max_samples: int | None = None, random_state: Any = None
    ) -> None:
        self.n_clusters = n_clusters
        self.max_samples = max_samples
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the clusters of the rows of `X`. `y` is ignored."""
        for name, value in (("n_clusters", self.n_clusters), ("max_samples", self.max_samples)):
            if value is not None:
                check_count(name, value, SAMPLE_LIMIT)
        rows = validate_data(self, X, dtype="numeric")
        sample = self._sample(rows)
        self._space = fit_space(sample)
        self._clusters = _cluster(self._space.project(sample), self.n_clusters)

        labels, self.outliers_ = self._assign(rows)
        used, self.labels_ = np.unique(labels, return_inverse=True)
        self._clusters = self._clusters.only(used)
        self.n_clusters_ = len(used)
        self.relevant_dimensions_ = [self._space.columns[selected] for selected in self._clusters.selected]
        self.relevance_ = np.zeros((len(used), rows.shape[1]))
        self.relevance_[:, self._space.columns] = 1 - self._clusters.variances
        return self

    def predict(self, X: ArrayLike) -> Integers:
        """The cluster with which each row scores best. Every row gets one."""
        check_is_fitted(self)
        return self._assign(validate_data(self, X, dtype="numeric", reset=False))[0]

    def _sample(self, rows: NDArray[Any]) -> Floats:
        affordable = np.clip(np.sqrt(STEP_BUDGET / rows.shape[1]), SMALLEST_DEFAULT_SAMPLE, DEFAULT_SAMPLE)
        size = self.max_samples or max(int(affordable), self.n_clusters or 1)
        return sample_of(rows, size, check_random_state(self.random_state))

    def _assign(self, rows: NDArray[Any]) -> tuple[Integers, NDArray[np.bool_]]:
        labels, outliers = np.empty(len(rows), np.intp), np.empty(len(rows), np.bool_)
        width = max(rows.shape[1], len(self._clusters.means))
        for chunk in gen_batches(len(rows), max(1, CHUNK_VALUES // width)):
            labels[chunk], outliers[chunk] = self._clusters.assign(self._space.project(rows[chunk]))
        return labels, outliers


def _find_cores(points: Floats, histograms: Histograms | None, wanted: int | None) -> list[Integers]:
    """Merge down to `wanted` clusters, or to one, and return the large clusters of the best stage.

    The last stage need not be the best: real clusters can join while stray rows are still alone.
    Rows in none of the clusters returned are outliers until they are reassigned.
    """
    clusters = Agglomeration(points, histograms)
    most, fewest = wanted or MOST_AUTOMATIC_CLUSTERS, wanted or 1
    part_way = max(len(points) // 4, most)
    best, cores = -np.inf, []
    clusters.merge_down_to(part_way)
    while True:
        if len(clusters) in (part_way, 3 * most):
            _set_tiny_aside(clusters, most)
        largest = np.argsort(-clusters.sizes, kind="stable")[: min(most, len(clusters))]
        gains = _gains(clusters.sizes[largest], clusters.variances[largest], len(points))
        if not wanted:
            worthwhile = (gains > 0) | (gains == gains.max())
            largest, gains = largest[worthwhile], gains[worthwhile]
        strays = len(points) - clusters.sizes[largest].sum()
        evidence = gains.sum() + xlogy(strays, strays / len(points))
        if evidence >= best:
            best, cores = evidence, clusters.members(largest)
        if len(clusters) <= fewest:
            return cores
        clusters.merge_down_to(len(clusters) - 1)


def _set_tiny_aside(clusters: Agglomeration, keep: int) -> None:
    sizes = clusters.sizes
    tiny = (sizes > 0) & (sizes < max(2, TINY * sizes.sum() / len(clusters)))
    if 0 < sizes[tiny].sum() <= MOST_SET_ASIDE * sizes.sum() and len(clusters) - tiny.sum() >= keep:
        clusters.set_aside(tiny)


def _gains(sizes: Integers, variances: Floats, rows: int) -> Floats:
    """What each cluster, as an axis-parallel Gaussian, adds to the Bayesian information criterion."""
    # One row's worth of the global variance, so that a few close rows do not look like a cluster.
    spreads = (sizes[:, None] * variances + 1) / (sizes[:, None] + 1)
    likelihoods = sizes * (np.log(sizes / rows) - np.log(spreads).sum(axis=1) / 2)
    return np.asarray(likelihoods - (variances.shape[1] + 0.5) * np.log(rows))


def _partition(points: Floats, clusters: Clusters) -> list[Integers]:
    labels = clusters.assign(points)[0]
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _evidence(points: Floats, clusters: Clusters) -> float:
    """The criterion for all the points as these clusters share them out. Higher is better."""
    members = _partition(points, clusters)
    variances = np.array([points[rows].var(axis=0) for rows in members])
    return float(_gains(np.array([len(rows) for rows in members]), variances, len(points)).sum())


def _describe(points: Floats, histograms: Histograms, cores: list[Integers]) -> Clusters:
    means = np.array([points[core].mean(axis=0) for core in cores])
    variances = np.array([points[core].var(axis=0) for core in cores])
    valid = validate(histograms, means, variances) | (1 - variances >= BEYOND_CHANCE)
    # A cluster that lies wholly where the data are sparse still needs dimensions to be scored in.
    valid[~(valid & (variances < 1)).any(axis=1)] = True
    relevance = np.where(valid, 1 - variances, 0)
    highest = relevance.max(axis=1, initial=0, keepdims=True)
    return Clusters(means, variances, relevance > SELECTED * highest + LEAST_VARIANCE)


def _reassign(points: Floats, histograms: Histograms, cores: list[Integers]) -> Clusters:
    """Move each point to its best cluster and describe the clusters again, until nothing moves."""
    clusters = _describe(points, histograms, cores)
    for _ in range(REASSIGNMENTS):
        labels, outliers = clusters.assign(points)
        moved = [np.flatnonzero((labels == label) & ~outliers) for label in range(len(cores))]
        moved = [core for core in moved if len(core)]
        if not moved or (len(moved) == len(cores) and all(map(np.array_equal, moved, cores, strict=True))):
            break
        cores, clusters = moved, _describe(points, histograms, moved)
    return clusters


def _dissolve_splinters(points: Floats, histograms: Histograms, clusters: Clusters) -> Clusters:
    """Share out each cluster among the others, smallest first, where that improves the evidence.

    Stray rows from several clusters can look like one until the real clusters have been described.
    """
    sizes = np.bincount(clusters.assign(points)[0], minlength=len(clusters.means))
    kept, best = np.arange(len(sizes)), _evidence(points, clusters)
    for label in np.argsort(sizes)[:-1]:
        others = kept[kept != label]
        evidence = _evidence(points, clusters.only(others))
        if evidence >= best:
            kept, best = others, evidence
    return _reassign(points, histograms, _partition(points, clusters.only(kept)))


def _cluster(points: Floats, wanted: int | None) -> Clusters:
    """Merge with validation and without, and keep the result with more evidence.

    Validation stops chance agreements from joining rows, but it also keeps a real cluster that lies
    in sparse bins from forming.
    """
    histograms = fit_histograms(points)
    if not points.shape[1]:
        return _describe(points, histograms, [np.arange(len(points))])
    results = [
        _reassign(points, histograms, _find_cores(points, each, wanted)) for each in (histograms, None)
    ]
    if not wanted:
        results = [_dissolve_splinters(points, histograms, clusters) for clusters in results]
    return max(results, key=lambda clusters: _evidence(points, clusters))
