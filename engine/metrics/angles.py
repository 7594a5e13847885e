"""Metrics whose rows are embedded on the unit sphere."""

import math
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline, kernel
from engine.kernels.distances import divide, dot, normalise
from engine.kernels.lanes import LANES, load_wide, only, splat_wide, store, total
from engine.kernels.scalars import greater, lesser, low_ones
from engine.kernels.spans import Doubles
from engine.metrics.interface import Metric, Refuse
from engine.settings import Settings

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

EARTH_DIAMETER = 2 * 6371.0088
RADIANS = math.pi / 180

_MAX_LATITUDE, _MAX_LONGITUDE = 90.0, 360.0
_LATITUDE_COSINE = 2
_LEAST_PRODUCT = 1e-290  # Of two lengths. Below it, products underflow.


class _OnSphere(Metric):
    def embedded_magnitude(self) -> float:
        return 1.0

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return math.sqrt((shape.dimensions + 8) * 2.0**-49)


@kernel
def _make_unit(values: Doubles) -> float:
    """Returns the length that they had."""
    unit = normalise(values)
    length = math.sqrt(dot(values, values))
    divide(values, length)
    return unit * length


@kernel
def _cosine_distance(query: Doubles, row: Doubles) -> float:
    squares = dot(row, row)
    if not 1e-140 < squares < 1e140:
        normalise(row)
        squares = dot(row, row)
    # One root of the product, so that a row is at exactly 0 from itself.
    return lesser(greater(1.0 - dot(query, row) / math.sqrt(dot(query, query) * squares), 0.0), 2.0)


class Cosine(_OnSphere):
    NAME = "cosine"

    @staticmethod
    def check_rows(vectors: np.ndarray, refuse: Refuse) -> None:
        refuse(~vectors.any(axis=1), "is a zero vector, which has no cosine distance: drop it")

    @staticmethod
    @inline
    def prepare(model: "Model", query: Doubles) -> bool:
        normalise(query)
        return dot(query, query) > 0.0

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return _cosine_distance(query, row)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        _make_unit(point.centred)

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return math.sqrt(greater(2.0 * distance, 0.0))


@kernel
def _subtract_mean(values: Doubles, columns: int) -> None:
    normalise(values)
    sums = splat_wide(0.0)
    for j in range(0, len(values), LANES):
        sums = sums + load_wide(values, j)
    mean = splat_wide(total(sums) / columns)
    for j in range(0, len(values), LANES):
        store(values, j, only(load_wide(values, j) - mean, low_ones(columns - j), splat_wide(0.0)))


class Correlation(Cosine):
    """The cosine distance between rows less their means."""

    NAME = "correlation"

    def check_layout(self) -> None:
        if self.columns < 2:
            raise InvalidInputError("correlation needs at least two columns")

    @staticmethod
    def check_rows(vectors: np.ndarray, refuse: Refuse) -> None:
        refuse((vectors == vectors[:, :1]).all(axis=1), "is constant, and so has no correlation: drop it")

    @staticmethod
    @inline
    def prepare(model: "Model", query: Doubles) -> bool:
        for j in range(1, model.shape.columns):
            if query[j] != query[0]:
                _subtract_mean(query, model.shape.columns)
                return True
        return False

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        _subtract_mean(row, model.shape.columns)
        return _cosine_distance(query, row)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        if not is_query:
            _subtract_mean(point.centred, model.shape.columns)
        _make_unit(point.centred)


class InnerProduct(_OnSphere):
    """A row is x / M and then √(1 − ‖x / M‖²), for the greatest norm M. A query is its direction."""

    NAME, EMBEDS_QUERIES_APART, LEAST_DISTANCE = "inner_product", True, -math.inf

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._greatest_norm = 0.0

    def observe(self, vectors: np.ndarray) -> None:
        self.rows += len(vectors)
        if magnitude := max(float(vectors.max()), -float(vectors.min())):
            shrunk = vectors.astype(np.float64) / magnitude
            norm = math.sqrt(np.einsum("ij,ij->i", shrunk, shrunk).max()) * magnitude
            # Rounded up, so that every row's extra coordinate is the root of a positive number.
            self._greatest_norm = max(self._greatest_norm, norm * (1 + 1e-10) + 1e-320)

    def dimensions(self) -> int:
        return self.columns + 1

    def fit(self, shape: "Shape", sample: np.ndarray, ids: np.ndarray) -> None:
        shape.greatest_norm = self._greatest_norm or 1.0

    def self_distances(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(1e-300 - np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64) * (1 - 1e-9))

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return 0.0 - dot(query, row)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        out = point.centred
        if is_query:
            point.product_unit = _make_unit(out) * model.shape.greatest_norm
            point.slack = 0.0 if point.product_unit >= _LEAST_PRODUCT else math.inf
        else:
            divide(out, model.shape.greatest_norm)
            out[model.shape.columns] = math.sqrt(greater(1.0 - dot(out, out), 0.0))

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return math.sqrt(greater(2.0 + 2.0 * distance / product_unit, 0.0))


class Haversine(_OnSphere):
    """Kilometres between (latitude, longitude) in degrees. A length is the chord."""

    NAME = "haversine"

    def check_layout(self) -> None:
        if self.columns != 2:
            raise InvalidInputError(
                f"haversine needs two columns, latitude then longitude in degrees; not {self.columns}"
            )

    @staticmethod
    def check_rows(vectors: np.ndarray, refuse: Refuse) -> None:
        latitude, longitude = np.abs(vectors.astype(np.float64)).T
        refuse(
            latitude > _MAX_LATITUDE,
            "has latitude {0}, outside -90 to 90: are the columns swapped? Give latitude, then longitude",
        )
        refuse(longitude > _MAX_LONGITUDE, "has longitude {1}, outside -360 to 360: give degrees")

    def dimensions(self) -> int:
        return 3

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return 2.0**-45

    @staticmethod
    @inline
    def prepare(model: "Model", query: Doubles) -> bool:
        query[_LATITUDE_COSINE] = math.cos(query[0] * RADIANS)
        return abs(query[0]) <= _MAX_LATITUDE and abs(query[1]) <= _MAX_LONGITUDE

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        north = math.sin((query[0] - row[0]) * (RADIANS / 2))
        east = math.sin((query[1] - row[1]) * (RADIANS / 2))
        narrowing = query[_LATITUDE_COSINE] * math.cos(row[0] * RADIANS)
        return EARTH_DIAMETER * math.asin(lesser(math.sqrt(north * north + narrowing * (east * east)), 1.0))

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        out, latitude, longitude = point.centred, values[0] * RADIANS, values[1] * RADIANS
        out[0] = math.cos(latitude) * math.cos(longitude)
        out[1] = math.cos(latitude) * math.sin(longitude)
        out[2] = math.sin(latitude)

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return 2.0 * math.sin(lesser(distance / EARTH_DIAMETER, math.pi / 2))
