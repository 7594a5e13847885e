"""The space in which HARP works: the dimensions that can show a cluster, at unit variance.

With every global variance at 1, a dimension's relevance to a cluster is 1 − the cluster's variance.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import kolmogorov

from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Bytes, Doubles, subspan
from engine.trees.sampling import Floats, Integers, rescaled

UNIFORMITY_LEVEL = 0.05  # The usual level of a statistical test.


class Histograms(NamedTuple):
    """Per dimension, √N bins of equal width over the sample's range."""

    start: Floats
    width: Floats
    cumulative: Floats
    """(dimensions, bins + 1): the share of the rows below each bin edge."""


class Space(NamedTuple):
    """The map from a row to its standardized, informative dimensions."""

    columns: Integers
    low: Floats
    span: Floats
    mean: Floats
    deviation: Floats

    def project(self, rows: NDArray[np.floating]) -> Floats:
        points = rescaled(rows[:, self.columns], self.low, self.span)
        points -= self.mean
        points /= self.deviation
        return np.ascontiguousarray(points)


def fit_space(sample: Floats) -> Space:
    """Leave out constant dimensions, and uniform ones unless there is no other kind."""
    low, span = sample.min(axis=0), np.ptp(sample, axis=0)
    columns = np.flatnonzero(span > 0)
    # Dividing by the range first keeps the variance of tiny values from underflowing.
    unit = (sample[:, columns] - low[columns]) / span[columns]
    uneven = ~_looks_uniform(unit)
    if uneven.any():
        columns, unit = columns[uneven], unit[:, uneven]
    return Space(columns, low[columns], span[columns], unit.mean(axis=0), unit.std(axis=0))


def _looks_uniform(unit: Floats) -> NDArray[np.bool_]:
    """The Kolmogorov–Smirnov test of each column against the uniform distribution on [0, 1]."""
    count = len(unit)
    excess = np.sort(unit, axis=0) - (np.arange(count)[:, None] + 0.5) / count
    statistic = np.abs(excess).max(axis=0) + 0.5 / count
    return np.asarray(kolmogorov(np.sqrt(count) * statistic) > UNIFORMITY_LEVEL)


def fit_histograms(points: Floats) -> Histograms:
    bins = max(1, int(np.sqrt(len(points))))
    start, width = points.min(axis=0), np.ptp(points, axis=0) / bins
    places = np.minimum(((points - start) / width).astype(np.intp), bins - 1)
    cumulative = np.zeros((points.shape[1], bins + 1))
    for dimension, column in enumerate(places.T):
        cumulative[dimension, 1:] = np.bincount(column, minlength=bins).cumsum() / len(points)
    return Histograms(start, width, cumulative)


@inline
def _bin(place: float, lowest: int, highest: int) -> int:
    return int(lesser(greater(place, float(lowest)), float(highest)))


@EntryPoint
def _validate(
    start: Doubles, width: Doubles, cumulative: Doubles, means: Doubles, variances: Doubles, valid: Bytes
) -> None:
    bins = quotient(len(cumulative), len(start)) - 1
    for cluster in range(0, len(valid), len(start)):
        for dimension in range(len(start)):
            centre = (means[cluster + dimension] - start[dimension]) / width[dimension]
            reach = 2 * math.sqrt(variances[cluster + dimension]) / width[dimension]
            first = _bin(centre - reach, 0, bins - 1)
            end = _bin(centre + reach, first, bins - 1) + 1
            shares = subspan(cumulative, dimension * (bins + 1), bins + 1)
            valid[cluster + dimension] = (shares[end] - shares[first]) * bins >= end - first - 1e-9


def validate(histograms: Histograms, means: Floats, variances: Floats) -> NDArray[np.bool_]:
    """For each cluster and dimension: are the bins under μ ± 2s at least averagely full?

    A cluster that is narrow where the data are sparse is narrow by chance.
    """
    valid = np.empty(means.shape, np.bool_)
    if valid.size:
        _validate(
            *histograms, np.ascontiguousarray(means, float), np.ascontiguousarray(variances, float), valid
        )
    return valid
