"""scikit-learn's unsupervised neighbour estimators, on a nearpage index.

They take its parameters and keep its conventions. A metric that the engine cannot search exactly is refused.
"""

import math
import os
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs  # type: ignore[import-untyped, unused-ignore]
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.neighbors import BallTree, KDTree
from sklearn.utils.validation import check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController

from engine.arguments import one_of, whole_number
from engine.building import build
from engine.catalog import create_index
from engine.errors import EngineError, InvalidInputError
from engine.formats import open_source
from engine.index import Index
from engine.metrics.angles import EARTH_DIAMETER
from engine.pager.geometry import choose_block_size
from engine.planning.request import checked_limits
from engine.segment import BuildOptions
from engine.settings import STORED_TYPES, Settings
from engine.system import files
from engine.system.locks import WriterLock

__all__ = ["KNeighborsTransformer", "NearestNeighbors", "RadiusNeighborsTransformer"]

_ALGORITHMS = ("auto", "ball_tree", "kd_tree", "brute")
_MODES = ("connectivity", "distance")
_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}
_ALIASES = {"l1": "manhattan", "cityblock": "manhattan", "l2": "euclidean", "infinity": "chebyshev"}
_SAME_NAMES = (*_POWERS.values(), "sqeuclidean", "seuclidean", "cosine", "haversine", "hamming")
_METRICS = ("minkowski", "p", *_SAME_NAMES, *_ALIASES)

# Beyond this, scikit-learn leaves its trees for a brute force that runs on all of OpenMP's threads.
_MOST_TREE_FEATURES = 15


@dataclass(frozen=True)
class _Metric:
    """One of scikit-learn's metrics in the engine's terms. The engine's distances are `unit` times its."""

    name: str
    unit: float = 1.0
    scales: Any = None

    @classmethod
    def of(cls, metric: Any, p: Any, parameters: dict[str, Any] | None, features: int) -> Self:
        one_of(metric, "metric", _METRICS)
        name = _ALIASES.get(metric, metric)
        rest = {key: value for key, value in (parameters or {}).items() if value is not None}
        p = rest.pop("p", p)
        if name in ("minkowski", "p"):
            if not np.isscalar(p) or p not in _POWERS:
                raise InvalidInputError(
                    f"p must be 1, 2 or infinity, not {p!r}. For others use scikit-learn."
                )
            name = _POWERS[p]  # type: ignore[index]
        scales = None
        if name == "seuclidean":
            variances = np.asarray(rest.pop("V", ()), np.float64)
            if variances.shape != (features,) or not (np.isfinite(variances) & (variances > 0)).all():
                raise InvalidInputError(
                    f'seuclidean needs metric_params={{"V": {features} variances above 0}}'
                )
            scales = tuple(np.sqrt(variances).tolist())
        if rest:
            raise InvalidInputError(
                f"metric_params {list(rest)} cannot be used with {metric!r}. Remove them."
            )
        return cls(name, {"haversine": EARTH_DIAMETER / 2, "hamming": features}.get(name, 1.0), scales)

    def rows(self, X: np.ndarray) -> np.ndarray:
        if self.name == "haversine":
            degrees: np.ndarray = np.degrees(X, dtype=np.float64)
            # A pole, rounded to float32, lies just beyond 90 degrees.
            if X.shape[1] != 2 or (np.abs(degrees) > [90.0001, 360.0001]).any():
                raise InvalidInputError("haversine takes two columns: latitude, then longitude, in radians")
            return degrees.clip([-90, -360], [90, 360])
        if self.name == "hamming":
            if ((X != 0) & (X != 1)).any():
                raise InvalidInputError(
                    "hamming takes features that are 0 or 1. For others use scikit-learn."
                )
            return np.packbits(X != 0, axis=1)
        return X

    def samples(self, rows: np.ndarray, features: int) -> np.ndarray:
        """The inverse of `rows`."""
        if self.name == "hamming":
            return np.unpackbits(rows, axis=1, count=features)
        return np.radians(rows) if self.name == "haversine" else rows

    def distances(self, found: np.ndarray) -> np.ndarray:
        return found if self.unit == 1 else found / self.unit


class _FittedRows:
    """The index of a fitted estimator. It pickles as its path if that still holds it, or else as its rows."""

    def __init__(self, index: Index, metric: _Metric, is_kept: bool) -> None:
        self.index, self.metric, self._is_kept = index, metric, is_kept

    @classmethod
    def build(cls, rows: np.ndarray, metric: _Metric, path: Any = None, threads: int | None = 1) -> Self:
        if path is None:
            return cls(_temporary_index(rows, metric, threads), metric, False)
        source = open_source(rows)
        block_size = choose_block_size(None, source.dimensions * source.dtype.itemsize)
        settings = Settings(
            source.dimensions, source.dtype.name, block_size, metric.name, scales=metric.scales
        )
        # Clones share a path. Taking turns, each opens the index that it built, and keeps that snapshot.
        with WriterLock(Path(os.path.realpath(path)).parent, math.inf):
            create_index(path, source, settings, BuildOptions(threads=threads), fitted=True)
            return cls(Index(path), metric, True)

    @property
    def rows(self) -> np.ndarray:
        return self.index.get(np.arange(len(self.index)))

    @classmethod
    def reopen(cls, path: Path, contents: Any, metric: _Metric) -> Self:
        index = Index(path)
        if _contents(index) != contents:
            raise InvalidInputError(
                f"The index {path} has changed since this estimator was fitted. Fit again."
            )
        return cls(index, metric, True)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_kept:
            reference = (self.index.path, _contents(self.index), self.metric)
            try:
                self.reopen(*reference)
                return _FittedRows.reopen, reference
            except (EngineError, FileNotFoundError):
                pass
        return _FittedRows.build, (self.rows, self.metric)


def _temporary_index(rows: np.ndarray, metric: _Metric, threads: int | None) -> Index:
    """Mapped files outlive their names, so nothing is left behind even if the process is killed."""
    with tempfile.TemporaryDirectory(prefix="nearpage-", ignore_cleanup_errors=True) as folder:
        index = build(Path(folder, "index"), rows, metric=metric.name, scales=metric.scales, threads=threads)
    if os.path.exists(folder):
        # On Windows the names last as long as the maps, which the handle's attributes hold.
        weakref.finalize(index, _remove_unmapped, vars(index), Path(folder))
    return index


def _remove_unmapped(attributes: dict[str, Any], folder: Path) -> None:
    attributes.clear()
    with suppress(OSError):
        files.remove(folder)


def _contents(index: Index) -> tuple[Any, ...]:
    snapshot = index.snapshot
    checksums = [file.checksum for part in snapshot.stored for file in part.entry.files]
    return snapshot.rows, snapshot.pending_rows, snapshot.deleted_rows, checksums


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


def _split(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """An array of arrays, even if all have the same length."""
    cuts = offsets.tolist()
    return np.fromiter(map(values.__getitem__, map(slice, cuts, cuts[1:])), object, len(cuts) - 1)


def _samples_of(X: Any) -> Any:
    """What a neighbours estimator or one of scikit-learn's trees was fitted on. Anything else is itself."""
    if isinstance(X, KDTree | BallTree):
        return np.asarray(X.data)
    if not isinstance(X, BaseEstimator):
        return X
    check_is_fitted(X)
    if isinstance(X, _Neighbors):
        return X._fitted.metric.samples(X._fitted.rows, X.n_features_in_)
    # scikit-learn has no public name for an estimator's samples.
    if not hasattr(X, "_fit_X") or getattr(X, "metric", None) == "precomputed":
        raise InvalidInputError(f"This {type(X).__name__} holds no samples. Give fit the samples themselves.")
    return X._fit_X


class _Neighbors(BaseEstimator):  # type: ignore[misc]
    """Fitting, and what both kinds of query share."""

    _fitted: _FittedRows

    def fit(self, X: Any, y: Any = None) -> Self:
        """Build the index from X, dense (n_samples, n_features) or a fitted estimator. y is ignored."""
        self._check_parameters()
        names = getattr(X, "feature_names_in_", None) if isinstance(X, BaseEstimator) else None
        X = _samples_of(X)
        before = dict(vars(self))
        try:
            X = validate_data(self, X, dtype=list(STORED_TYPES))
            metric = _Metric.of(self.metric, self.p, self.metric_params, X.shape[1])
            self._fitted = _FittedRows.build(metric.rows(X), metric, self.path, self._threads())
        except BaseException:
            # Validation has already noted the new features, which the old index does not have.
            self.__dict__ = before
            raise
        if names is not None:
            self.feature_names_in_ = names
        self.n_samples_fit_ = self._n_features_out = len(X)
        is_minkowski = self.metric == "minkowski"
        self.effective_metric_ = metric.name if is_minkowski else self.metric
        self.effective_metric_params_ = {} if is_minkowski else dict(self.metric_params or {})
        return self

    def _check_parameters(self) -> None:
        one_of(self.algorithm, "algorithm", _ALGORITHMS)
        one_of(getattr(self, "mode", "distance"), "mode", _MODES)
        whole_number(self.leaf_size, "leaf_size")
        if getattr(self, "n_neighbors", None) is not None:
            whole_number(self.n_neighbors, "n_neighbors")
        if getattr(self, "radius", None) is not None:
            checked_limits(self.radius, "radius", "euclidean", 1)
        for name, kinds in (("n_jobs", Integral), ("metric_params", dict), ("path", (str, os.PathLike))):
            if (value := getattr(self, name)) is not None and not isinstance(value, kinds):
                raise InvalidInputError(
                    f"{name} cannot be {value!r}. Leave it as None, or see its description."
                )

    @property
    def index_(self) -> Index:
        """The fitted index, whose ids are sample numbers."""
        check_is_fitted(self)
        return self._fitted.index

    def _threads(self) -> int:
        threads = int(effective_n_jobs(self.n_jobs))
        if self.n_jobs is None and self.n_features_in_ > _MOST_TREE_FEATURES:
            return max(threads, min((int(pool["num_threads"]) for pool in _openmp().info()), default=1))
        return threads

    def _queries(self, X: Any) -> np.ndarray:
        return self._fitted.metric.rows(validate_data(self, X, dtype=list(STORED_TYPES), reset=False))

    def _graph(self, distances: np.ndarray, ids: np.ndarray, offsets: np.ndarray, mode: str) -> Any:
        """Each row's entries stay nearest first, and distances of 0 stay as explicit zeros."""
        kind = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        values = distances if mode == "distance" else np.ones(len(ids))
        return kind((values, ids, offsets), shape=(len(offsets) - 1, self.n_samples_fit_))


class _KNeighbors(_Neighbors):
    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Each query's nearest samples: (distances, indices) of shape (m, n_neighbors), or the indices alone.

        If X is None, the queries are the fitted samples, and none is its own neighbour.
        """
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, Integral):
            raise TypeError(f"n_neighbors must be an integer, not {k!r}")
        k = whole_number(k, "n_neighbors")
        queries, fitted = None if X is None else self._queries(X), self.n_samples_fit_
        if k + (queries is None) > fitted:
            raise InvalidInputError(
                f"Expected n_neighbors {'<' if queries is None else '<='} n_samples_fit, but "
                f"n_neighbors = {k}, n_samples_fit = {fitted}, "
                f"n_samples = {fitted if queries is None else len(queries)}"
            )
        index, threads = self._fitted.index, self._threads()
        found = (
            index.knn_graph(k, threads=threads) if X is None else index.search(queries, k, threads=threads)
        )
        return (self._fitted.metric.distances(found.distances), found.ids) if return_distance else found.ids

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """`kneighbors` as a CSR graph of shape (m, n_samples_fit), of ones or of distances."""
        one_of(mode, "mode", _MODES)
        distances, ids = self.kneighbors(X, n_neighbors)
        return self._graph(distances.ravel(), ids.ravel(), np.arange(0, ids.size + 1, ids.shape[1]), mode)


class _RadiusNeighbors(_Neighbors):
    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """The samples at most `radius` from each query: (distances, indices) as arrays of arrays, or indices.

        If X is None, the queries are the fitted samples, and none is its own neighbour. Results are
        nearest first, whether or not `sort_results` asks for it.
        """
        check_is_fitted(self)
        if sort_results and not return_distance:
            raise InvalidInputError("return_distance must be True if sort_results is True.")
        distances, ids, offsets = self._within(X, radius)
        return (_split(distances, offsets), _split(ids, offsets)) if return_distance else _split(ids, offsets)

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """`radius_neighbors` as a CSR graph of shape (m, n_samples_fit), of ones or of distances."""
        check_is_fitted(self)
        one_of(mode, "mode", _MODES)
        return self._graph(*self._within(X, radius), mode)

    def _within(self, X: Any, radius: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All hits' distances and ids, and where each query's start."""
        index, metric = self._fitted.index, self._fitted.metric
        queries = self._fitted.rows if X is None else self._queries(X)
        radii = checked_limits(self.radius if radius is None else radius, "radius", metric.name, len(queries))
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


class NearestNeighbors(_KNeighbors, _RadiusNeighbors):
    """`sklearn.neighbors.NearestNeighbors` on an index on disk.

    Parameters
    ----------
    n_neighbors, radius, metric, p, metric_params, n_jobs
        As in scikit-learn.
    algorithm, leaf_size
        Accepted and without effect: every algorithm gives the same neighbours.
    path
        Where `fit` builds the index. It replaces only what an earlier fit left. By default it is temporary.

    Attributes
    ----------
    n_features_in_, feature_names_in_, n_samples_fit_, effective_metric_, effective_metric_params_
        As in scikit-learn.
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.n_neighbors, self.radius, self.path = n_neighbors, radius, path
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _KNeighbors):  # type: ignore[misc]
    """`sklearn.neighbors.KNeighborsTransformer` on disk. See `NearestNeighbors` for `path`."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.mode, self.n_neighbors, self.path = mode, n_neighbors, path
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    def transform(self, X: Any) -> Any:
        """The graph of X's neighbours. Distances include one more, as a fitted sample finds itself."""
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)


class RadiusNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _RadiusNeighbors):  # type: ignore[misc]
    """`sklearn.neighbors.RadiusNeighborsTransformer` on disk. See `NearestNeighbors` for `path`."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.mode, self.radius, self.path = mode, radius, path
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.algorithm, self.leaf_size, self.n_jobs = algorithm, leaf_size, n_jobs

    def transform(self, X: Any) -> Any:
        """The graph of the fitted samples within `radius` of X, each row nearest first."""
        return self.radius_neighbors_graph(X, mode=self.mode)
