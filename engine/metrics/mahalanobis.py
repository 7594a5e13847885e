"""The Mahalanobis distance: with VI = L Lᵀ, the Euclidean length of a gap times L."""

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline, kernel
from engine.kernels.distances import normalise, take_gaps
from engine.kernels.lanes import LANES, WideLanes, load_wide, padded, splat_wide, store, total
from engine.kernels.spans import Doubles, subspan
from engine.metrics.interface import Metric, numbers_in, parameter_in
from engine.settings import Settings
from engine.threads import one_blas_thread

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

MOST_COLUMNS = 1024
"""The matrix is kept in the catalog, and each distance takes all of it."""

_GREATEST_WEIGHT = 1e200  # With these, no sum of squares leaves the range of a float64.
# In a matrix with a unit diagonal: what is zero but for rounding, and what rounding cannot have left.
_NEGLIGIBLE, _SURELY_NEGATIVE = 1e-13, 1e-7
_GIVE_VI = 'Give metric_params={"VI": matrix}'


@functools.lru_cache(maxsize=4)
def _factor(matrix: bytes) -> np.ndarray:
    """L, by Cholesky's method with pivots. LAPACK's would differ from one CPU to the next."""
    rest = np.frombuffer(matrix, "<f8").reshape(math.isqrt(len(matrix) // 8), -1)
    units = np.sqrt(np.abs(rest.diagonal()))
    units[units == 0] = 1.0
    with np.errstate(over="ignore", invalid="ignore"):
        rest, factor = (rest / 2 + rest.T / 2) / units / units[:, None], np.zeros(rest.shape)
        for axis in range(len(rest)):
            pivot = rest.diagonal().argmax()
            if not rest[pivot, pivot] > _NEGLIGIBLE:
                break
            column = factor[:, axis] = rest[pivot] / np.sqrt(rest[pivot, pivot])
            rest -= column * column[:, None]
            rest[pivot] = rest[:, pivot] = 0.0
    if not np.abs(rest).max() < _SURELY_NEGATIVE:
        raise InvalidInputError("VI must be positive semi-definite, or some distances would have no root")
    scaled: np.ndarray = factor * units[:, None]
    return scaled


@kernel
def _transformed(model: "Model", values: Doubles, first: int) -> WideLanes:
    """Sixteen coordinates of the values times L, each summed column after column."""
    columns, sums = model.shape.columns, splat_wide(0.0)
    weights = subspan(model.constants, first * columns, LANES * columns)
    for j in range(columns):
        sums = sums + load_wide(weights, j * LANES) * splat_wide(values[j])
    return sums


class Mahalanobis(Metric):
    """Its constants are L, sixteen axes at a time; each column's rounding; and the most that any row has."""

    NAME, PARAMETER, PARAMETER_AXES = "mahalanobis", "VI", 2

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._sizes, self._mean = np.zeros((2, self.columns))
        self._scatter: Any = 0.0

    def check_layout(self) -> None:
        if self.columns > MOST_COLUMNS:
            raise InvalidInputError(
                f"mahalanobis takes at most {MOST_COLUMNS:,} columns, not {self.columns:,}. "
                "Whiten the rows, and use euclidean."
            )

    def checked_parameter(self, value: Any) -> np.ndarray | None:
        if value is None:
            return None
        matrix, count = numbers_in(value), self.columns
        if matrix.shape not in ((count, count), (count * count,)) or not np.isfinite(matrix).all():
            raise InvalidInputError(f"VI must be a {count} × {count} matrix of finite numbers")
        sizes = np.abs(matrix.reshape(count, count).diagonal())
        if not ((sizes == 0) | ((sizes >= 1 / _GREATEST_WEIGHT) & (sizes <= _GREATEST_WEIGHT))).all():
            raise InvalidInputError("The diagonal of VI must lie from 1e-200 to 1e200: rescale the rows")
        _factor(matrix.tobytes())
        return matrix

    @property
    def is_settled(self) -> bool:
        return bool(self.settings.metric_params)

    def observe(self, vectors: np.ndarray) -> None:
        values = vectors.astype(np.float64)
        self._sizes = np.maximum(self._sizes, np.abs(values).max(axis=0))
        if not self.is_settled:
            origin = values[0].copy()  # so that a constant column has no spread at all
            values -= origin
            mean, weight = values.mean(axis=0), len(values) / (self.rows + len(values))
            shift = origin - self._mean + mean
            values -= mean
            with one_blas_thread, np.errstate(over="ignore", invalid="ignore"):
                self._scatter += values.T @ values + np.outer(shift, shift * (self.rows * weight))
            self._mean += weight * shift
        self.rows += len(values)

    def settled(self) -> Settings:
        """As in SciPy, VI is by default the inverse of the sample covariance."""
        if not self.is_settled:
            matrix = self.checked_parameter(self._inverse_covariance())
            self.settings = replace(self.settings, metric_params={"VI": np.asarray(matrix).tobytes()})
        return self.settings

    def _inverse_covariance(self) -> np.ndarray:
        if self.rows <= self.columns:
            raise InvalidInputError(
                f"{self.rows:,} row(s) are too few to show a covariance of {self.columns:,} columns. "
                f"{_GIVE_VI}."
            )
        units = np.sqrt(self._scatter.diagonal())
        with one_blas_thread, np.errstate(all="ignore"):
            correlations = self._scatter / units / units[:, None]
            if not np.isfinite(correlations).all() or np.linalg.cond(correlations) > 1 / _NEGLIGIBLE:
                raise InvalidInputError(
                    "The rows' covariance has no inverse: a column is constant, or follows from others. "
                    f"{_GIVE_VI}, such as numpy.linalg.pinv(numpy.cov(rows.T))."
                )
            inverse: np.ndarray = np.linalg.inv(correlations) / units / units[:, None] * (self.rows - 1)
        return inverse

    @staticmethod
    def count_constants(shape: "Shape") -> int:
        return (padded(shape.columns) + 1) * shape.columns + 1

    def constants(self) -> np.ndarray:
        factor = _factor(parameter_in(self.settled()).tobytes())
        weights = np.pad(factor, ((0, 0), (0, -self.columns % LANES))).reshape(self.columns, -1, LANES)
        # Once in the embedding, and once in the distance.
        roundings = np.sqrt((factor * factor).sum(axis=1)) * (self.columns + 16) * 2.0**-51
        return np.hstack([weights.transpose(1, 0, 2).ravel(), roundings, (roundings * self._sizes).sum()])

    def embedded_magnitude(self) -> float:
        factor = _factor(parameter_in(self.settled()).tobytes())
        return float((np.abs(factor) * self._sizes[:, None]).sum(axis=0).max())

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return 1e-318

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        take_gaps(query, row)
        unit, squares = normalise(row), splat_wide(0.0)
        for first in range(0, len(row), LANES):
            gaps = _transformed(model, row, first)
            squares = squares + gaps * gaps
        return math.sqrt(total(squares)) * unit

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        columns = model.shape.columns
        for first in range(0, len(values), LANES):
            store(point.centred, first, _transformed(model, values, first))
        roundings = subspan(model.constants, len(values) * columns, columns + 1)
        slack = roundings[columns]
        for j in range(columns):
            slack += roundings[j] * abs(values[j])
        point.slack = slack
