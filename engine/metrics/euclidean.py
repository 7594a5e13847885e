"""The Euclidean distance: plain, squared, and in a periodic box."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import F64, Emitter, Value, inline, instruction, kernel
from engine.kernels.distances import TINY_SUM, dot, euclidean, normalise, sum_of_squares
from engine.kernels.lanes import LANES, absolute, at_most, load_wide, minimum, padded, store
from engine.kernels.scalars import greater
from engine.kernels.spans import Doubles, subspan
from engine.metrics.interface import Metric, numbers_in, parameter_in
from engine.settings import MAX_MAGNITUDE, Settings

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

_TURN = 2 * math.pi
_ANGLE_ROUNDING = 2.0**-48  # As a share of the period.
_LEAST_RADIUS = 1e-100  # Among points, where a smaller circle is lost in the absolute slack.


class Euclidean(Metric):
    NAME, PARAMETER, PARAMETER_AXES = "euclidean", "period", 1

    @classmethod
    def variant(cls, settings: Settings) -> type[Metric]:
        return Periodic if settings.metric_params else cls

    def checked_parameter(self, value: Any) -> np.ndarray | None:
        if value is None:
            return None
        periods = numbers_in(value)
        is_usable = ((periods >= 1 / MAX_MAGNITUDE) & (periods <= MAX_MAGNITUDE)) | (periods == np.inf)
        if periods.shape not in ((), (1,), (self.columns,)) or not is_usable.all():
            raise InvalidInputError(
                f"period must be one length, or one for each of the {self.columns} columns: "
                "from 1e-150 to 1e150, or inf for an open axis"
            )
        return np.broadcast_to(periods, self.columns)

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return euclidean(query, row)


class SquaredEuclidean(Metric):
    NAME = "sqeuclidean"

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return 1e-155

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return sum_of_squares(query, row, subspan(row, 0, 0), 1.0)

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return math.sqrt(greater(distance, 0.0))


@instruction(float)
def _remainder(emit: Emitter, value: float, period: float) -> Value:
    """With the sign of the value. It is always exact."""
    return emit.call_named("fmod", F64, value, period)


@kernel
def _wrap(values: Doubles, periods: Doubles) -> None:
    """Bring each value to within a period of zero, so that no gap loses digits."""
    for j in range(len(values)):
        if abs(values[j]) >= periods[j]:
            values[j] = _remainder(values[j], periods[j])


class Periodic(Metric):
    """Each axis with a period is bent into a circle of that length. A chord is a little less than its arc."""

    NAME = "periodic"

    def _radii(self) -> np.ndarray:
        periods = parameter_in(self.settings)
        radii: np.ndarray = periods[periods < np.inf] / _TURN
        return radii

    def dimensions(self) -> int:
        return self.columns + len(self._radii())

    @staticmethod
    def count_constants(shape: "Shape") -> int:
        return padded(shape.columns)

    def constants(self) -> np.ndarray:
        return np.append(parameter_in(self.settings), [np.inf] * (-self.columns % LANES))

    def embedded_magnitude(self) -> float:
        return float(self._radii().max(initial=self.magnitude))

    def curvature(self, scale: float) -> float:
        return max(float(self._radii().min(initial=np.inf)) * scale, _LEAST_RADIUS) ** -2

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        for j in range(0, len(row), LANES):
            periods = load_wide(model.constants, j)
            if at_most(periods, absolute(load_wide(query, j))) | at_most(
                periods, absolute(load_wide(row, j))
            ):
                _wrap(query, model.constants)
                _wrap(row, model.constants)
            gap = absolute(load_wide(query, j) - load_wide(row, j))
            store(row, j, minimum(minimum(gap, absolute(gap - periods)), absolute(gap - (periods + periods))))
        squares, unit = dot(row, row), 1.0
        if squares < TINY_SUM:
            unit = normalise(row)
            squares = dot(row, row)
        return math.sqrt(squares) * unit

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        out, spare = point.centred, model.shape.columns
        _wrap(subspan(out, 0, spare), model.constants)
        for j in range(model.shape.columns):
            period = model.constants[j]
            if period < math.inf:
                radius = period * (1.0 / _TURN)
                angle = out[j] / radius
                out[j], out[spare] = radius * math.sin(angle), radius * math.cos(angle)
                point.slack += period * _ANGLE_ROUNDING
                spare += 1
