"""The other p-norms: Manhattan, Chebyshev, and any p from 1 up."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline, kernel
from engine.kernels.distances import TINY_SUM, divide, take_gaps
from engine.kernels.lanes import LANES, WideLanes, absolute, load_wide, splat_wide, square_root, total
from engine.kernels.norms import L1, L2, L_INFINITY
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Doubles
from engine.metrics.euclidean import Euclidean
from engine.metrics.interface import Metric, numbers_in, parameter_in
from engine.settings import Settings

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

_P, _DIVISOR = range(2)
_ORDERS = {L1: 1.0, L2: 2.0, L_INFINITY: math.inf}
_PAIRS_JUDGED = 256
_WORTH_OF_L2 = 1.1  # Only it survives a rotation, and so has the quickest sketches.
_GREATEST_P_MULTIPLIED = 64.0
_HUGE_SUM = 1e300
_LEAST_LIMIT, _SURELY_ABOVE_ONE = 1e-290, 1 + 1e-9  # Beyond the rounding of a distance near that limit.


class Manhattan(Metric):
    NAME, NORM = "manhattan", L1

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        gaps = splat_wide(0.0)
        for j in range(0, len(query), LANES):
            gaps = gaps + absolute(load_wide(query, j) - load_wide(row, j))
        return total(gaps)


class Chebyshev(Metric):
    NAME, NORM = "chebyshev", L_INFINITY

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return take_gaps(query, row)


@inline
def _raised(base: WideLanes, eighths: int) -> WideLanes:
    """To a power given in eighths: its binary digits call for squares, lowest first, and then for roots."""
    power, square, whole, rest = splat_wide(1.0), base, eighths >> 3, eighths & 7
    while whole:
        if whole & 1:
            power = power * square
        square, whole = square * square, whole >> 1
    while rest:
        base = square_root(base)
        if rest & 4:
            power = power * base
        rest = rest << 1 & 7
    return power


@kernel
def _sum_of_powers(gaps: Doubles, factor: float, p: float) -> float:
    """In lanes if p is a few eighths. Otherwise by the C library, column after column."""
    if p > _GREATEST_P_MULTIPLIED or 8.0 * p != int(8.0 * p):
        powers = 0.0
        for j in range(len(gaps)):
            powers += math.pow(abs(gaps[j]) * factor, p) if gaps[j] != 0.0 else 0.0
        return powers
    sums = splat_wide(0.0)
    for j in range(0, len(gaps), LANES):
        sums = sums + _raised(absolute(load_wide(gaps, j)) * splat_wide(factor), int(8.0 * p))
    return total(sums)


class Minkowski(Metric):
    """Bounded by whichever of L1, L2 and L∞ comes nearest to it on the segment's rows."""

    NAME, PARAMETER, IS_ONE_SIDED = "minkowski", "p", True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._divisor = 1.0

    @classmethod
    def variant(cls, settings: Settings) -> type[Metric]:
        return {1: Manhattan, 2: Euclidean, math.inf: Chebyshev}.get(parameter_in(settings)[0], cls)

    def checked_parameter(self, value: Any) -> np.ndarray:
        p = numbers_in(2 if value is None else value)
        if p.shape not in ((), (1,)) or not p >= 1:
            raise InvalidInputError(
                f"p must be a number from 1 up, not {value!r}: below 1 there is no metric"
            )
        return p

    @staticmethod
    def count_constants(shape: "Shape") -> int:
        return 2

    def constants(self) -> np.ndarray:
        return np.append(parameter_in(self.settings), self._divisor)

    def fit(self, shape: "Shape", sample: np.ndarray, ids: np.ndarray) -> None:
        """By Hölder's inequality, a lower order's norm is at most a power of the columns times this one."""
        p = float(parameter_in(self.settings)[0])
        gaps = np.abs(np.diff(sample[: _PAIRS_JUDGED + 1].astype(np.float64), axis=0))
        gaps = gaps[gaps.any(axis=1)]
        gaps /= gaps.max(axis=1, keepdims=True)
        divisors = {norm: self.columns ** max(1 / order - 1 / p, 0.0) for norm, order in _ORDERS.items()}
        true = np.linalg.norm(gaps, p, axis=1)

        def tightness(norm: int) -> float:
            bounds = np.linalg.norm(gaps, _ORDERS[norm], axis=1) / divisors[norm]
            return float((bounds / true).sum()) * (_WORTH_OF_L2 if norm == L2 else 1.0)

        shape.norm = max(_ORDERS, key=tightness)
        self._divisor = divisors[shape.norm]

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return 2.0**-50 * float(np.abs(centre).sum()) + 1e-318

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        p, largest = model.constants[_P], take_gaps(query, row)
        if largest == 0.0 or largest > limit:
            return largest
        # Most rows are beyond the limit even under the next higher p that is quick.
        quick = math.ceil(8.0 * lesser(p, _GREATEST_P_MULTIPLIED)) / 8.0
        is_screened = (quick >= p) & (limit > _LEAST_LIMIT)
        if is_screened and _sum_of_powers(row, 1.0 / limit, quick) > _SURELY_ABOVE_ONE:
            return math.inf
        powers, unit = _sum_of_powers(row, 1.0, p), 1.0
        if not TINY_SUM <= powers <= _HUGE_SUM:
            divide(row, largest)
            powers, unit = _sum_of_powers(row, 1.0, p), largest
        return greater(math.pow(powers, 1.0 / p) * unit, largest)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        divide(point.centred, model.constants[_DIVISOR])
