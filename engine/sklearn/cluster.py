"""scikit-learn's DBSCAN as a whole job, which holds no neighbourhoods."""

import math
from typing import Any, Self

import numpy as np
from sklearn import cluster
from sklearn.utils.validation import check_array, validate_data

from engine.errors import InvalidInputError
from engine.jobs.clustering import Job, Tasks
from engine.jobs.members import Members
from engine.pager.report import TotalIO
from engine.querying import Querier
from engine.sklearn.neighbors import SEARCH_PARAMETERS, NearestNeighbors


class DBSCAN(cluster.DBSCAN):  # type: ignore[misc]
    """`sklearn.cluster.DBSCAN`, with the same labels, in memory that does not grow with `eps`."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find `labels_`, `core_sample_indices_` and `components_`. Where an index cannot help, inherit."""
        self._validate_params()
        samples = validate_data(self, X, accept_sparse="csr")
        shared = {name: getattr(self, name) for name in SEARCH_PARAMETERS}
        if self.p is None and "p" not in (self.metric_params or {}):
            shared["p"] = 2
        search = NearestNeighbors(**shared).fit(samples)
        if (fitted := search._fitted) is None:
            super().fit(X, y, sample_weight)
            return self
        members = Members(Querier(fitted.index.snapshot, TotalIO()))
        radius, weights = _radius(self.eps, fitted.metric.unit), _weights(sample_weight, len(samples))
        job = Job([lambda: members], radius, self.min_samples, search._threads(), weights=weights)
        _, self.labels_, is_core = job.run(Tasks())
        self.core_sample_indices_ = np.flatnonzero(is_core)
        self.components_ = samples[is_core]
        return self


def _radius(eps: float, unit: float) -> float:
    """The greatest of the engine's distances that is within `eps` once it is divided by the unit."""
    radius = math.nextafter(math.nextafter(float(eps) * unit, math.inf), math.inf)
    while radius / unit > float(eps):
        radius = math.nextafter(radius, 0)
    return radius


def _weights(given: Any, count: int) -> np.ndarray | None:
    if given is None:
        return None
    weights = np.full(count, given) if np.isscalar(given) else given
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,):
        raise InvalidInputError(f"sample_weight has shape {weights.shape}, but there are {count:,} samples")
    if not weights.any():
        raise InvalidInputError("Every sample weight is zero: at least one must not be")
    return np.asarray(weights)
