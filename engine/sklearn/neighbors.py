"""Subclasses of scikit-learn's estimators that take their neighbours from an index.

All else is inherited: validation, errors, predictions, and the search itself where an index cannot help.
That rests on three names which scikit-learn's estimators use among themselves: `_fit`, `_fit_X` and
`_fit_method`. `make test-sklearn` tries them against the installed release.
"""

import inspect
import os
import warnings
from functools import cache
from numbers import Integral
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs  # type: ignore[import-untyped, unused-ignore]
from scipy import sparse
from sklearn import get_config, neighbors
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import EfficiencyWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController

from engine.errors import InvalidInputError
from engine.index import Index
from engine.planning.request import checked_limits, checked_recall
from engine.sklearn.fitted import FittedRows
from engine.sklearn.metrics import Translation, may_index

_InMemory = neighbors.NearestNeighbors  # Even if a program puts ours in its place.
SEARCH_PARAMETERS = ("algorithm", "leaf_size", "metric", "p", "metric_params", "n_jobs")
_NAMES_IN_TREES = {"infinity": "chebyshev", "p": "minkowski"}  # Its brute force knows neither.

# Beyond this, scikit-learn leaves its trees for a brute force that runs on all of OpenMP's threads.
_MOST_TREE_FEATURES = 15


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def _split(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """An array of arrays, even if all have the same length."""
    cuts = offsets.tolist()
    return np.fromiter(
        map(values.__getitem__, map(slice, cuts, cuts[1:], strict=False)), object, len(cuts) - 1
    )


def _samples_of(X: Any) -> Any:
    """What a neighbours estimator or one of scikit-learn's trees was fitted on. Anything else is itself."""
    if isinstance(X, neighbors.KDTree | neighbors.BallTree):
        return np.asarray(X.data)
    if not isinstance(X, BaseEstimator):
        return X
    check_is_fitted(X)
    samples = getattr(X, "_fit_X", None)
    return X if samples is None or X.get_params().get("metric") == "precomputed" else samples


class _Indexed(BaseEstimator):  # type: ignore[misc]
    """Goes before scikit-learn's class among the bases."""

    algorithm: str
    metric: Any
    effective_metric_: Any
    _fitted: FittedRows | None = None
    _own_parameters: tuple[str, ...] = ("path",)

    def __init_subclass__(cls, **options: Any) -> None:
        """Take that class's parameters, whatever they are in its release, and ours."""
        super().__init_subclass__(**options)
        inherited = cls.__init__
        if not getattr(inherited, "__module__", "").startswith("sklearn."):
            return

        def initialize(self: Any, *arguments: Any, **named: Any) -> None:
            own = {name: named.pop(name, None) for name in cls._own_parameters}
            inherited(self, *arguments, **named)
            vars(self).update(own)

        kind = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, kind, default=None) for name in cls._own_parameters]
        signature = inspect.Signature([*inspect.signature(inherited).parameters.values(), *added])
        vars(initialize)["__signature__"] = signature
        cls.__init__ = initialize  # type: ignore[method-assign]

    @property
    def index_(self) -> Index | None:
        """The fitted index, whose ids are sample numbers. None if scikit-learn does the search."""
        check_is_fitted(self)
        return None if self._fitted is None else self._fitted.index

    @property
    def _fit_X(self) -> Any:
        """Read from the index when it is wanted, which a query never does."""
        return self._samples if self._fitted is None else self._fitted.metric.samples(self._fitted.rows)

    @_fit_X.setter
    def _fit_X(self, samples: Any) -> None:
        self._fitted, self._samples = None, samples

    def _fit(self, X: Any, y: Any = None) -> Self:
        if not isinstance(self.path, str | os.PathLike | None):
            raise InvalidInputError(f"path must be a path or None, not {self.path!r}")
        before = dict(vars(self))
        try:
            if not self._fit_index(samples := _samples_of(X), y):
                super()._fit(samples, y)
                if self.path is not None:
                    message = f"No index is made at {self.path}: it cannot help with this metric or input"
                    warnings.warn(message, EfficiencyWarning, stacklevel=4)
        except BaseException:
            # Validation has already noted the new features, which the old index does not have.
            self.__dict__ = before
            raise
        if isinstance(X, BaseEstimator) and hasattr(X, "feature_names_in_"):
            self.feature_names_in_ = X.feature_names_in_
        return self

    def _fit_index(self, X: Any, y: Any) -> bool:
        algorithm, metric = self.algorithm, self.metric
        name = _NAMES_IN_TREES.get(metric, metric) if isinstance(metric, str) else metric
        if callable(metric):  # A brute force takes what is no metric.
            is_allowed = algorithm in ("auto", "ball_tree")
        else:
            is_allowed = algorithm == "auto" or metric in neighbors.VALID_METRICS[algorithm]
        p: Any = (self.metric_params or {}).get("p", self.p) if name == "minkowski" else 1
        if (
            not (is_allowed and may_index(name) and p >= 1)
            or sparse.issparse(X)
            or isinstance(X, BaseEstimator)
        ):
            return False
        # Its brute force checks everything, and builds nothing.
        self.algorithm, self.metric = "brute", name
        try:
            super()._fit(X, y)
        finally:
            self.algorithm, self.metric = algorithm, metric
        samples = self._samples
        translation = Translation.of(self.effective_metric_, self.effective_metric_params_, samples)
        if translation is None or (rows := translation.rows(samples)) is None:
            return False
        self._fitted, self._samples = FittedRows.build(rows, translation, self.path, self._threads()), None
        if name != metric:
            self.effective_metric_ = metric
        if is_classifier(self):  # Under "brute" it would predict without asking for neighbours.
            self._fit_method = "index"
        return True

    def _threads(self) -> int:
        threads = int(effective_n_jobs(self.n_jobs))
        if self.n_jobs is None and self.n_features_in_ > _MOST_TREE_FEATURES:
            return max(threads, min((int(pool["num_threads"]) for pool in _openmp().info()), default=1))
        return threads

    def _queries(self, fitted: FittedRows, X: Any) -> tuple[Any, np.ndarray | None]:
        """Validated, and as rows of the index if it can take them."""
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return X, fitted.metric.rows(X)

    def _in_memory(self) -> Any:
        """scikit-learn's own search of the samples, for queries that the index cannot take."""
        parameters = {name: getattr(self, name) for name in SEARCH_PARAMETERS}
        return _InMemory(**parameters).fit(self._fit_X)


class _KNeighbors(_Indexed):
    _own_parameters = ("path", "recall")

    def _fit(self, X: Any, y: Any = None) -> Self:
        checked_recall(self.recall)
        return super()._fit(X, y)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Each query's nearest samples: (distances, indices) of shape (m, n_neighbors), or the indices alone.

        If X is None, the queries are the fitted samples, and none is its own neighbour.
        """
        fitted, k = self._fitted, self.n_neighbors if n_neighbors is None else n_neighbors
        if fitted is None or not (
            isinstance(k, Integral) and 0 < int(k) <= self.n_samples_fit_ - (X is None)
        ):
            return super().kneighbors(X, n_neighbors, return_distance)
        found: Any
        if X is None:
            found = fitted.index.knn_graph(int(k), recall=self.recall, threads=self._threads())
        else:
            X, queries = self._queries(fitted, X)
            if queries is None:
                return self._in_memory().kneighbors(X, k, return_distance)
            found = fitted.index.search(queries, int(k), recall=self.recall, threads=self._threads())
        return (fitted.metric.distances(found.distances), found.ids) if return_distance else found.ids


class _RadiusNeighbors(_Indexed):
    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """The samples at most `radius` from each query: (distances, indices) as arrays of arrays, or indices.

        If X is None, the queries are the fitted samples, and none is its own neighbour. An index gives
        them nearest first, whether or not `sort_results` asks for it.
        """
        if self._fitted is None or (sort_results and not return_distance):
            return super().radius_neighbors(X, radius, return_distance, sort_results)
        distances, ids, offsets = self._within(self._fitted, X, radius)
        return (_split(distances, offsets), _split(ids, offsets)) if return_distance else _split(ids, offsets)

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """`radius_neighbors` as a CSR graph of shape (m, n_samples_fit), of ones or of distances."""
        if self._fitted is None or mode not in ("connectivity", "distance"):
            return super().radius_neighbors_graph(X, radius, mode, sort_results)
        distances, ids, offsets = self._within(self._fitted, X, radius)
        kind = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        values = distances if mode == "distance" else np.ones(len(ids))
        return kind((values, ids, offsets), shape=(len(offsets) - 1, self.n_samples_fit_))

    def _within(self, fitted: FittedRows, X: Any, radius: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All hits' distances and ids, and where each query's start."""
        index, metric, radius = fitted.index, fitted.metric, self.radius if radius is None else radius
        X, queries = (None, fitted.rows) if X is None else self._queries(fitted, X)
        if queries is None:
            graph = self._in_memory().radius_neighbors_graph(X, radius, "distance", sort_results=True)
            return graph.data, graph.indices.astype(np.int64), graph.indptr
        radii = checked_limits(radius, "radius", metric.settings.metric, len(queries))
        # The radius applies to the distance as returned, so a change of unit searches a little farther.
        reach = radii if metric.unit == 1 else radii * (metric.unit * (1 + 1e-12))
        hits = index.search_radius(queries, reach, threads=self._threads())
        distances = metric.distances(hits.distances)
        if X is not None and metric.unit == 1:
            return distances, hits.ids, hits.offsets
        is_kept = distances <= np.repeat(radii, hits.counts)
        if X is None:
            is_kept &= hits.ids != np.repeat(np.arange(len(queries)), hits.counts)
        offsets = hits.offsets - np.flatnonzero(~is_kept).searchsorted(hits.offsets)
        return distances[is_kept], hits.ids[is_kept], offsets


class NearestNeighbors(_KNeighbors, _RadiusNeighbors, neighbors.NearestNeighbors):  # type: ignore[misc]
    """`sklearn.neighbors.NearestNeighbors` on an index on disk. It has the same parameters, and two more.

    Parameters
    ----------
    path
        Where `fit` builds the index. It replaces only what an earlier fit left. By default it is temporary.
    recall
        For k-NN queries, the least mean share of the true neighbours to return. By default they are exact.
    """


class KNeighborsTransformer(_KNeighbors, neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """`sklearn.neighbors.KNeighborsTransformer` on disk. See `NearestNeighbors` for `path`."""


class RadiusNeighborsTransformer(_RadiusNeighbors, neighbors.RadiusNeighborsTransformer):  # type: ignore[misc]
    """`sklearn.neighbors.RadiusNeighborsTransformer` on disk. See `NearestNeighbors` for `path`."""


class KNeighborsClassifier(_KNeighbors, neighbors.KNeighborsClassifier):  # type: ignore[misc]
    """`sklearn.neighbors.KNeighborsClassifier` on disk. See `NearestNeighbors` for `path`."""


class KNeighborsRegressor(_KNeighbors, neighbors.KNeighborsRegressor):  # type: ignore[misc]
    """`sklearn.neighbors.KNeighborsRegressor` on disk. See `NearestNeighbors` for `path`."""


class LocalOutlierFactor(_KNeighbors, neighbors.LocalOutlierFactor):  # type: ignore[misc]
    """`sklearn.neighbors.LocalOutlierFactor` on disk. See `NearestNeighbors` for `path`."""
