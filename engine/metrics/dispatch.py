"""Calling the kernels of a segment's metric, so that one entry point serves them all."""

from typing import TYPE_CHECKING

from engine.kernels.compiler import inline, kernel, switch
from engine.kernels.distances import euclidean
from engine.kernels.spans import Doubles
from engine.metrics import BY_CODE
from engine.settings import METRIC_CODES

if TYPE_CHECKING:
    from engine.sketch.model import Model

EUCLIDEAN = METRIC_CODES.index("euclidean")

prepare_query = switch([metric.prepare for metric in BY_CODE])
embed = switch([metric.embed for metric in BY_CODE])
length_for = switch([metric.length for metric in BY_CODE])
_distance = switch([metric.distance for metric in BY_CODE])


@kernel
def _any_distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
    return _distance(model.shape.metric, model, query, row, limit)


@inline
def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
    """As `Metric.distance`. The usual one is spared a call."""
    if model.shape.metric == EUCLIDEAN:
        return euclidean(query, row)
    return _any_distance(model, query, row, limit)
