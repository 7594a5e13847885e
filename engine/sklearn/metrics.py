"""scikit-learn's metrics and samples in the engine's terms. None stands for what an index cannot do."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba.extending import is_jitted

from engine.building import settings_for
from engine.errors import InvalidInputError
from engine.formats import open_source
from engine.metrics import check_rows, packs_bits
from engine.metrics.angles import EARTH_DIAMETER
from engine.settings import METRICS, STORED_TYPES, Settings
from engine.trees.dispatch import tree_for

_ALIASES = {"l1": "manhattan", "cityblock": "manhattan", "l2": "euclidean"}


def may_index(metric: Any) -> bool:
    """Of functions, only the compiled: a plain one may do anything."""
    return _ALIASES.get(metric, metric) in METRICS if isinstance(metric, str) else is_jitted(metric)


def _options(metric: Any, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """For `build`."""
    match metric, list(parameters):
        case "seuclidean", ["V"]:
            return {"metric": metric, "scales": np.sqrt(parameters["V"])}
        case "mahalanobis", ["V"]:
            return {"metric": metric, "metric_params": {"VI": np.linalg.inv(parameters["V"])}}
        case ("mahalanobis", ["VI"]) | ("minkowski", ["p"]):
            return {"metric": metric, "metric_params": parameters}
        case _, [] if metric not in ("seuclidean", "mahalanobis"):
            return {"metric": _ALIASES.get(metric, metric)}
    return None


@dataclass(frozen=True)
class Translation:
    settings: Settings
    features: int
    dtype: np.dtype
    """Of the samples."""

    @classmethod
    def of(cls, metric: Any, parameters: dict[str, Any], samples: np.ndarray) -> Self | None:
        """From an estimator's effective metric and parameters."""
        options = _options(metric, {name: value for name, value in parameters.items() if value is not None})
        if options is None or (first := _as_rows(samples[:1], options["metric"])) is None:
            return None
        source = open_source(first)
        try:
            return cls(
                settings_for(source, tree=tree_for(metric), **options), samples.shape[1], samples.dtype
            )
        except InvalidInputError:
            return None

    @property
    def unit(self) -> float:
        """The engine's distances are this many times scikit-learn's."""
        return {"haversine": EARTH_DIAMETER / 2, "hamming": self.features}.get(self.settings.metric, 1.0)

    def rows(self, samples: Any) -> np.ndarray | None:
        rows = _as_rows(samples, self.settings.metric) if isinstance(samples, np.ndarray) else None
        try:
            if rows is not None:
                check_rows(rows, self.settings.metric)
        except InvalidInputError:
            return None
        return rows

    def samples(self, rows: np.ndarray) -> np.ndarray:
        """The inverse of `rows`."""
        if packs_bits(self.settings.metric):
            rows = np.unpackbits(rows, axis=1, count=self.features)
        elif self.settings.metric == "haversine":
            return np.radians(rows).astype(self.dtype if self.dtype.kind == "f" else float, copy=False)
        return rows.astype(self.dtype, copy=False)

    def distances(self, found: np.ndarray) -> np.ndarray:
        return found if self.unit == 1 else found / self.unit


def _as_rows(samples: np.ndarray, metric: Any) -> np.ndarray | None:
    if metric == "haversine":
        degrees = np.degrees(samples, dtype=np.float64)
        # A pole, rounded to float32, lies just beyond 90 degrees.
        if samples.shape[1] != 2 or (np.abs(degrees) > [90.0001, 360.0001]).any():
            return None
        return np.clip(degrees, [-90, -360], [90, 360])
    if packs_bits(metric):
        is_binary = metric == "jaccard" or ((samples == 0) | (samples == 1)).all()
        return np.packbits(samples != 0, axis=1) if is_binary else None
    return samples if samples.dtype.name in STORED_TYPES else samples.astype(np.float64)
