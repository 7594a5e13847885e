"""Normalized spectral clustering: on the full affinity matrix for few rows, through landmarks for many.

Either way the fitted model is a set of landmarks, each with a place in the spectral embedding, and
the k-means centres of that embedding. A row's place is the weighted mean of its nearest landmarks'.
"""

import warnings
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.linalg import eigh
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from sklearn.utils import check_random_state, gen_batches
from sklearn.utils.validation import check_is_fitted, validate_data

from engine.errors import InvalidInputError
from engine.trees.sampling import CHUNK_VALUES, FARTHEST, Floats, Integers, check_count, rescaled, sample_of

# The eigenproblem is dense in the landmarks: 200 MB at the limit.
LANDMARK_LIMIT = 5_000
SAMPLE_PER_LANDMARK = 30
# Wide rows get a smaller sample: 32 MB of it.
SAMPLE_VALUES = 1 << 22
LEAST_ROWS_PER_LANDMARK = 4
LANDMARK_ITERATIONS = 5
NEAREST_LANDMARKS = 5
# A row's own σ is half its distance to this neighbour.
SCALE_NEIGHBOUR = 7
# Beyond this many dimensions a matrix product finds neighbours sooner than a k-d tree.
TREE_DIMENSIONS = 4
NEGLIGIBLE = 1e-100  # Its square and cube are still normal numbers.


class LandmarkSpectralClustering(ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Normalized spectral clustering whose time is linear in the rows and whose memory is bounded.

    Parameters
    ----------
    n_clusters : int
        The most clusters to find. There are fewer when there are fewer distinct rows.
    n_landmarks : int
        The most landmarks, up to 5,000. The fit samples 30 rows for each, or 32 MB if that is less.
        A sample with at most two distinct rows for each is clustered on its full affinity matrix.
    sigma : float or None
        The width of the Gaussian affinity, in the data's units. None gives each row its own, from
        the distances to its neighbours.
    random_state : int, RandomState or None
        Draws the sample and starts k-means.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        Every row's cluster, from 0.
    n_clusters_ : int
        The number of clusters found.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        n_landmarks: int = 1000,
        sigma: float | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.n_landmarks = n_landmarks
        self.sigma = sigma
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the clusters of the rows of `X`. `y` is ignored."""
        check_count("n_landmarks", self.n_landmarks, LANDMARK_LIMIT)
        check_count("n_clusters", self.n_clusters, self.n_landmarks)
        if self.sigma is not None and not (isinstance(self.sigma, Real) and 0 < self.sigma < np.inf):
            raise InvalidInputError(f"sigma is {self.sigma!r}: give None or a positive number.")
        rows = validate_data(self, X, dtype="numeric")
        random = check_random_state(self.random_state)
        affordable = max(SAMPLE_VALUES // rows.shape[1], LEAST_ROWS_PER_LANDMARK * self.n_clusters)
        sample = sample_of(rows, min(SAMPLE_PER_LANDMARK * self.n_landmarks, affordable), random)
        # Distances from matrix products lose digits under a large offset, and squares can underflow.
        self._origin = np.median(sample, axis=0)
        self._unit = float(np.ptp(sample, axis=0).max()) or 1.0

        distinct = _distinct_rows(rescaled(sample, self._origin, self._unit))
        if len(distinct) <= min(2 * self.n_landmarks, LANDMARK_LIMIT):
            places = self._embed_densely(distinct)
        else:
            places = self._embed_by_landmarks(distinct, random)
        self._centres = _kmeans_centres(places, min(self.n_clusters, len(places)), random, n_init=5)

        used, self.labels_ = np.unique(self._assign(rows), return_inverse=True)
        self._centres = self._centres[used]
        self.n_clusters_ = len(used)
        return self

    def predict(self, X: ArrayLike) -> Integers:
        """The cluster of each row, from its nearest landmarks."""
        check_is_fitted(self)
        return self._assign(validate_data(self, X, dtype="numeric", reset=False))

    def _widths(self, own: Floats) -> Floats:
        """Each row's σ, as a column."""
        widths = own if self.sigma is None else np.full_like(own, self.sigma / self._unit)
        return np.clip(widths, NEGLIGIBLE, FARTHEST)[:, None]

    def _embed_densely(self, points: Floats) -> Floats:
        """The leading eigenvectors of D^−½ A D^−½. Every row is its own landmark."""
        squares = euclidean_distances(points, squared=True)
        # Among few rows the seventh neighbour would be in another cluster.
        neighbour = min(SCALE_NEIGHBOUR, len(points) // (2 * self.n_clusters) + 1, len(points) - 1)
        widths = self._widths(np.sqrt(np.partition(squares, neighbour, axis=1)[:, neighbour]) / 2)
        affinity = _gaussian(squares / (widths * widths.T))
        np.fill_diagonal(affinity, 0)
        scales = _inverse_roots(affinity.sum(axis=1))
        self._places = _leading_eigenpairs(affinity * scales * scales[:, None], self.n_clusters)[1]
        self._landmarks = _neighbour_finder(points, 1)
        return np.asarray(normalize(self._places))

    def _embed_by_landmarks(self, points: Floats, random: np.random.RandomState) -> Floats:
        """The leading left singular vectors of Ẑ = Z · diag(column sums)^−½, through ẐᵀẐ."""
        count = max(min(self.n_landmarks, len(points) // LEAST_ROWS_PER_LANDMARK), self.n_clusters)
        landmarks = _kmeans_centres(
            points, count, random, init="random", n_init=1, max_iter=LANDMARK_ITERATIONS
        )
        self._landmarks = _neighbour_finder(landmarks, min(NEAREST_LANDMARKS, count))
        weights = self._weights(points)
        scales = _inverse_roots(weights.sum(axis=0))
        gram = (weights.T @ weights).toarray() * scales * scales[:, None]
        values, vectors = _leading_eigenpairs(gram, self.n_clusters)
        self._places = scales[:, None] * vectors * _inverse_roots(values)
        return np.asarray(normalize(weights @ self._places))

    def _weights(self, points: Floats) -> Any:
        """Z: each row's Gaussian weights to its nearest landmarks, summing to 1."""
        distances, nearest = self._landmarks.kneighbors(points)
        # Measured from the nearest, so that a remote row's weights do not all underflow.
        excess = distances**2 - distances[:, :1] ** 2
        weights = _gaussian(excess / self._widths(distances.mean(axis=1) / 2) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        starts = np.arange(0, weights.size + 1, weights.shape[1])
        shape = (len(points), self._landmarks.n_samples_fit_)
        return sparse.csr_array((weights.ravel(), nearest.ravel(), starts), shape)

    def _assign(self, rows: NDArray[Any]) -> Integers:
        labels = np.empty(len(rows), np.intp)
        width = max(rows.shape[1], self.n_clusters, 4 * NEAREST_LANDMARKS)
        for chunk in gen_batches(len(rows), max(1, CHUNK_VALUES // width)):
            places = normalize(self._weights(rescaled(rows[chunk], self._origin, self._unit)) @ self._places)
            labels[chunk] = euclidean_distances(places, self._centres, squared=True).argmin(axis=1)
        return labels


def _distinct_rows(points: Floats) -> Floats:
    """Copies of a row would give it a width of zero. Comparing bytes is quicker than `axis=0`."""
    points = np.ascontiguousarray(points + 0.0)  # Adding 0 turns −0 into 0.
    as_bytes = points.view(np.dtype((np.void, points.itemsize * points.shape[1]))).ravel()
    return points[np.sort(np.unique(as_bytes, return_index=True)[1])]


def _gaussian(squares: Floats) -> Floats:
    """exp(−x² / 2), with no subnormal results: they slow the eigensolver many times over."""
    weights = np.exp(-squares / 2)
    weights[weights < NEGLIGIBLE] = 0
    return weights


def _inverse_roots(values: Floats) -> Floats:
    """1 / √x, and 0 for a row or landmark that nothing is joined to."""
    return np.where(values > NEGLIGIBLE, 1 / np.sqrt(np.maximum(values, NEGLIGIBLE)), 0)


def _leading_eigenpairs(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    values, vectors = eigh(matrix, subset_by_index=(max(0, len(matrix) - count), len(matrix) - 1))
    if len(values) < min(count, len(matrix)):
        # LAPACK's bisection can return too few when the cut falls among equal eigenvalues.
        values, vectors = eigh(matrix, driver="evd")
    return values[-count:], vectors[:, -count:]


def _neighbour_finder(landmarks: Floats, count: int) -> Any:
    algorithm = "kd_tree" if landmarks.shape[1] <= TREE_DIMENSIONS else "brute"
    return NearestNeighbors(n_neighbors=count, algorithm=algorithm).fit(landmarks)


def _kmeans_centres(points: Floats, count: int, random: np.random.RandomState, **options: Any) -> Floats:
    with warnings.catch_warnings():
        # It warns of fewer distinct points than centres; `fit` drops the centres that get no rows.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return np.asarray(KMeans(count, random_state=random, **options).fit(points).cluster_centers_)
