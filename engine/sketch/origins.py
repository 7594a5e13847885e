"""Where runs are: their centres, and the origins that their planes are coded from.

A code's error is a share of the row's offset, so an origin should be near. But a query is coded again for
each origin that it meets. So neighbouring runs share one, while it is not far beside their spread.
"""

import numpy as np

from engine.kernels.compiler import EntryPoint
from engine.kernels.lanes import LANES, load, splat, store
from engine.kernels.points import Points, point_at, squared_gap
from engine.kernels.scalars import lesser
from engine.kernels.spans import Doubles, Floats, subspan

# An origin serves a run up to this many of its mean squares away: offsets are then twice the least.
_FARTHEST_ORIGIN = 3.0
# An origin that takes less than this share off the offsets' squares is not worth leaving zero for.
_LEAST_GAIN = 0.2
_LEAST_SPREAD = 1e-40  # Copies of one row have none.


@EntryPoint
def _describe_runs(points: Points, run_rows: int, centres: Floats, spreads: Doubles) -> None:
    for run in range(len(spreads)):
        start, end = run * run_rows, lesser((run + 1) * run_rows, len(points.order))
        centre, share, squares = (
            subspan(centres, run * points.stride, points.stride),
            1.0 / (end - start),
            0.0,
        )
        for index in range(start, end):
            for axis in range(0, points.stride, LANES):
                store(centre, axis, load(centre, axis) + load(point_at(points, index), axis) * splat(share))
        for index in range(start, end):
            squares += squared_gap(point_at(points, index), centre)
        spreads[run] = squares * share


def describe_runs(points: Points, run_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each run's mean, and the mean square of its points' distances from that."""
    runs = -(-len(points.array("order")) // run_rows)
    centres, spreads = np.zeros((runs, points.stride), np.float32), np.empty(runs)
    _describe_runs(points, run_rows, centres, spreads)
    return centres, spreads


def choose_origins(centres: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Origins, of which the first is zero; and each run's number among them."""
    spreads = np.maximum(spreads, _LEAST_SPREAD)
    origins, numbers = [np.zeros(centres.shape[1])], np.zeros(len(centres), np.int32)
    start = 0
    while start < len(centres):
        # Tight runs count most, so that one with a wild row in it does not drag the origin away.
        origin, weight, end = centres[start].astype(np.float64), 1 / spreads[start], start + 1
        while end < len(centres):
            gap, share = centres[end] - origin, 1 / (1 + weight * spreads[end])
            if gap @ gap > _FARTHEST_ORIGIN * spreads[end]:
                break
            origin, weight, end = origin + share * gap, weight + 1 / spreads[end], end + 1
        offsets = np.square(centres[start:end] - origin).sum(axis=1) + spreads[start:end]
        if origin @ origin > _LEAST_GAIN * np.median(offsets):
            numbers[start:end] = len(origins)
            origins.append(origin)
        start = end
    return np.array(origins, np.float32), numbers
