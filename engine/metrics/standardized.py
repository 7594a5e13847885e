"""The Euclidean distance with each column in units of its own deviation."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import GuessWarning, InvalidInputError
from engine.kernels.compiler import inline
from engine.kernels.distances import scaled_length
from engine.kernels.lanes import LANES, load_wide, padded, store
from engine.kernels.spans import Doubles
from engine.metrics.interface import Metric
from engine.settings import Settings

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

# A column that is constant over this many rows is so by nature, like an image's corner, not by chance.
_ROWS_FOR_A_CONSTANT = 32


class Standardized(Metric):
    NAME = "seuclidean"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._lows, self._highs = np.full((2, self.columns), [[np.inf], [-np.inf]])
        self._origin, self._mean, self._deviation = np.zeros((3, self.columns))

    @property
    def is_settled(self) -> bool:
        return self.settings.scales is not None

    def observe(self, vectors: np.ndarray) -> None:
        values = vectors.astype(np.float64)
        self._lows = np.minimum(self._lows, values.min(axis=0))
        self._highs = np.maximum(self._highs, values.max(axis=0))
        if not self.rows:
            self._origin = values[0].copy()
        # From the first row and in units of the range, so that no offset or magnitude loses digits.
        unit = np.where(self._highs > self._lows, self._highs - self._lows, 1.0)
        values -= self._origin
        values /= unit
        weight = len(values) / (self.rows + len(values))
        shift = values.mean(axis=0) - self._mean / unit
        earlier = (self._deviation / unit) ** 2 + weight * shift**2
        variance = (1 - weight) * earlier + weight * values.var(axis=0)
        self._mean, self._deviation = self._mean + weight * shift * unit, np.sqrt(variance) * unit
        self.rows += len(values)

    def settled(self) -> Settings:
        """Each column's population deviation, or 1 if it is constant."""
        if self.is_settled or not self.rows:
            return self.settings
        deviations = np.where(self._deviation > 0, self._deviation, 1.0)
        return replace(self.settings, scales=tuple(deviations.tolist()))

    @staticmethod
    def count_constants(shape: "Shape") -> int:
        return padded(shape.columns)

    def constants(self) -> np.ndarray:
        return np.append(self.settled().scales or np.ones(self.columns), np.ones(-self.columns % LANES))

    def embedded_magnitude(self) -> float:
        with np.errstate(over="ignore"):
            return float((np.maximum(self._highs, -self._lows) / self.constants()[: self.columns]).max())

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return 2.0**-50 * float(np.abs(centre).sum()) + 1e-320

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return scaled_length(query, row, model.constants)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        for j in range(0, len(values), LANES):
            store(point.centred, j, load_wide(values, j) / load_wide(model.constants, j))


def check_spread(chunks: Iterable[np.ndarray]) -> None:
    """Refuse to fix seuclidean's scales for ever from rows that are too few to show them."""
    rows, origin, varies = 0, None, np.zeros(1, bool)
    for vectors in filter(len, chunks):
        origin = vectors[0].copy() if origin is None else origin
        rows, varies = rows + len(vectors), varies | (vectors != origin).any(axis=0)
        if varies.all():
            return
    if not rows:
        return
    found = f"dimension {varies.argmin()} has one value in all {rows:,} row(s)"
    if rows < _ROWS_FOR_A_CONSTANT or not varies.any():
        raise InvalidInputError(
            f"seuclidean keeps the deviations of its first rows as scales, but {found}. "
            "Begin with more rows, or pass scales= (--scales) to build."
        )
    warnings.warn(f"For seuclidean, {found}, so its scale is 1. Set it with scales=.", GuessWarning, 2)
