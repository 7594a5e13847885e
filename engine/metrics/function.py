"""A metric that the user gives as a function, of which only the triangle inequality is known.

A segment has a few vantage points, and a row's point is its distance to each. No such distance differs
between two rows by more than their own does, so the norm is L∞. A box of points is then a shell around every
vantage point, and a grid sketch is a row's distances to them, a byte each.

The constants are the vantage points, and then the *witnesses*: distances between them, which tell the
function from another.
"""

from typing import TYPE_CHECKING

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline
from engine.kernels.lanes import LANES, splat_wide, store
from engine.kernels.norms import L_INFINITY
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Doubles, subspan
from engine.metrics.compiling import Compiled, call_function
from engine.metrics.interface import Metric
from engine.metrics.vantage import MOST_VANTAGE_POINTS, TOLERANCE, check_axioms, choose_vantage_points
from engine.settings import Settings

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

_WITNESSES = 64
_ROWS_TRIED = 24  # Of each chunk that is added: enough to show a function that is plainly no metric.
_FARTHEST_POINT = 2.0**28  # 512 times the sample's greatest distance. Clipping brings no two points apart.
_WORK_PER_SECOND = 1 << 34  # In the watch's units.


def _witnessed_pairs(vantage_points: int) -> tuple[np.ndarray, np.ndarray]:
    steps, first = np.divmod(np.arange(_WITNESSES), vantage_points)
    return first, (first + steps + 1) % vantage_points


class UserFunction(Metric):
    NAME, NORM, IS_ONE_SIDED = "function", L_INFINITY, True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._constants, self._farthest = np.empty(0), 0.0

    @property
    def _compiled(self) -> Compiled:
        if self.settings.function is None:
            raise InvalidInputError(
                "This index's metric is a function, which is never stored. "
                "Give it again: engine.open(path, metric=function)."
            )
        return self.settings.function.compiled(self.columns, self.settings.dtype)

    def check_layout(self) -> None:
        self.require_distances()

    @property
    def has_distances(self) -> bool:
        return self.settings.function is not None

    def require_distances(self) -> None:
        self._compiled  # noqa: B018

    def check_added(self, vectors: np.ndarray, row_numbers: np.ndarray) -> None:
        """A pending row for which the function fails would fail every query, so each row is tried."""
        check_axioms(self._compiled, vectors[:_ROWS_TRIED], row_numbers)
        numbers = np.arange(len(vectors))
        self._compiled.between(vectors, numbers, np.roll(numbers, 1))

    def observe(self, vectors: np.ndarray) -> None:
        self.rows += len(vectors)

    def dimensions(self) -> int:
        return MOST_VANTAGE_POINTS

    @staticmethod
    def count_constants(shape: "Shape") -> int:
        return shape.tree_axes * shape.columns + _WITNESSES

    def constants(self) -> np.ndarray:
        return self._constants

    def fit(self, shape: "Shape", sample: np.ndarray, ids: np.ndarray) -> None:
        chosen, self._farthest = choose_vantage_points(self._compiled, sample, ids, self.rows)
        shape.tree_axes, vantage_points = len(chosen), sample[chosen]
        witnesses = self._compiled.between(vantage_points, *_witnessed_pairs(len(chosen)))
        self._constants = np.append(vantage_points, witnesses)

    def embedded_magnitude(self) -> float:
        return self._farthest

    def self_distances(self, vectors: np.ndarray) -> np.ndarray:
        return self._compiled.between(vectors, np.arange(len(vectors)), np.arange(len(vectors)))

    def check_constants(self, constants: np.ndarray) -> None:
        vantage_points, kept = constants[:-_WITNESSES].reshape(-1, self.columns), constants[-_WITNESSES:]
        found = self._compiled.between(vantage_points, *_witnessed_pairs(len(vantage_points)))
        if (differs := np.abs(found - kept) > TOLERANCE / 4 * kept.max()).any():
            raise InvalidInputError(
                "This is not the function that the index was built with: it gives "
                f"{found[differs][0]} for two rows that were {kept[differs][0]} apart."
            )

    def link(self, model: "Model") -> None:
        if self.has_distances:
            model.function = self._compiled.address
            model.call_work = int(self._compiled.seconds * _WORK_PER_SECOND)

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return call_function(model.function, query, row)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        shape, out, farthest = model.shape, point.centred, 0.0
        for axis in range(0, len(out), LANES):
            store(out, axis, splat_wide(0.0))
        for axis in range(shape.tree_axes):
            vantage_point = subspan(model.constants, axis * shape.columns, shape.columns)
            distance = call_function(model.function, values, vantage_point)
            out[axis], farthest = lesser(distance, _FARTHEST_POINT / shape.scale), greater(farthest, distance)
        point.slack = 4.0 * TOLERANCE * farthest

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return distance * (1.0 + 4.0 * TOLERANCE)
