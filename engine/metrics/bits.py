"""Metrics on bits that are packed into bytes."""

import math
from typing import TYPE_CHECKING

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.bits import ones_in, ones_that_differ
from engine.kernels.compiler import inline
from engine.kernels.lanes import splat_wide, store
from engine.kernels.scalars import greater
from engine.kernels.spans import Doubles
from engine.metrics.interface import Metric, Refuse

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

_LEAST_SHARE = 1e-7  # No count of bits is a smaller share of another, nor is half a bit.


class _OnBits(Metric):
    PACKS_BITS = True

    def check_layout(self) -> None:
        if self.settings.dtype != "uint8":
            raise InvalidInputError(
                f"{self.NAME} needs bits packed into unsigned integers, not {self.settings.dtype}: use "
                'numpy.packbits(rows, axis=1), or dtype="uint8" if they are packed already'
            )

    @staticmethod
    def check_rows(vectors: np.ndarray, refuse: Refuse) -> None:
        if vectors.dtype != np.uint8:
            not_bytes = (vectors < 0) | (vectors > 255) | (vectors % 1 != 0)
            refuse(not_bytes.any(axis=1), "is not bits packed into bytes: use numpy.packbits(rows, axis=1)")


class Hamming(_OnBits):
    """The bits that differ. Each bit is an axis."""

    NAME = "hamming"

    def dimensions(self) -> int:
        return 8 * self.columns

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        return ones_that_differ(query, row)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        out = point.centred
        for bit in range(model.shape.dimensions):
            out[bit] = int(values[bit >> 3]) >> (bit & 7) & 1

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return math.sqrt(greater(distance, 0.0))


class Jaccard(_OnBits):
    """Of the bits that either row has, the share that differ.

    Within a distance t, one row has at least 1 − t times as many as the other. So a point is the
    logarithm of the count, and the sketches do the rest.
    """

    NAME, IS_ONE_SIDED = "jaccard", True

    def dimensions(self) -> int:
        return 1

    def embedded_magnitude(self) -> float:
        return -math.log(_LEAST_SHARE)

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        return 2.0**-50 / _LEAST_SHARE

    @staticmethod
    @inline
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        differing = ones_that_differ(query, row)
        return differing / greater((differing + ones_in(query) + ones_in(row)) / 2.0, 1.0)

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        store(point.centred, 0, splat_wide(0.0))
        point.centred[0] = math.log(greater(ones_in(values), 0.5))

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return -math.log(greater(1.0 - distance, _LEAST_SHARE))
