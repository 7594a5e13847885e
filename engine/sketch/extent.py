"""The few facts that must come from every row, not from a sample."""

import math

import numpy as np

from engine.settings import Settings


class Extent:
    """Watches the chunks go by."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._rows = 0
        self.magnitude = 0.0
        self.greatest_norm = 0.0
        self._lows, self._highs = np.full((2, settings.dimensions), [[np.inf], [-np.inf]])
        self._origin, self._mean, self._deviation = np.zeros((3, settings.dimensions))

    def add(self, vectors: np.ndarray) -> None:
        magnitude = max(float(vectors.max()), -float(vectors.min()))
        self.magnitude = max(self.magnitude, magnitude)
        if self._settings.metric == "inner_product" and magnitude:
            shrunk = vectors.astype(np.float64) / magnitude
            norm = math.sqrt(np.einsum("ij,ij->i", shrunk, shrunk).max()) * magnitude
            # Rounded up, so that every row's extra coordinate is the root of a positive number.
            self.greatest_norm = max(self.greatest_norm, norm * (1 + 1e-10) + 1e-320)
        elif self._settings.metric == "seuclidean":
            self._add_moments(vectors.astype(np.float64))
        self._rows += len(vectors)

    def _add_moments(self, vectors: np.ndarray) -> None:
        self._lows = np.minimum(self._lows, vectors.min(axis=0))
        self._highs = np.maximum(self._highs, vectors.max(axis=0))
        if not self._rows:
            self._origin = vectors[0].copy()
        # From the first row and in units of the range, so that no offset or magnitude loses digits.
        unit = np.where(self._highs > self._lows, self._highs - self._lows, 1.0)
        vectors -= self._origin
        vectors /= unit
        weight = len(vectors) / (self._rows + len(vectors))
        shift = vectors.mean(axis=0) - self._mean / unit
        earlier = (self._deviation / unit) ** 2 + weight * shift**2
        variance = (1 - weight) * earlier + weight * vectors.var(axis=0)
        self._mean, self._deviation = self._mean + weight * shift * unit, np.sqrt(variance) * unit

    def scales(self) -> tuple[float, ...] | None:
        """For seuclidean: the scales given, or each column's population deviation, 1 if it is constant."""
        if self._settings.metric != "seuclidean":
            return None
        return self._settings.scales or tuple(np.where(self._deviation > 0, self._deviation, 1.0).tolist())

    def embedded_magnitude(self) -> float:
        """No coordinate of a row's embedding is larger."""
        if (scales := self.scales()) is not None:
            with np.errstate(over="ignore"):
                return float((np.maximum(self._highs, -self._lows) / scales).max())
        return 1.0 if self._settings.metric in ("cosine", "inner_product", "haversine") else self.magnitude
