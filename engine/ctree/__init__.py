"""The CTree: clusters, split around medoids, bounded by spheres and boxes. It fills in `Tree`."""

from typing import Any

from engine.ctree.bounds import bound_lines, clear, lower_bounds, stretch
from engine.ctree.medoids import rank
from engine.ctree.subclusters import round_runs

__all__ = [
    "CLUSTERING",
    "MOST_ROTATED_AXES",
    "bound_lines",
    "clear",
    "clusterer",
    "lower_bounds",
    "rank",
    "round_runs",
    "stretch",
]

CLUSTERING = "harp"
MOST_ROTATED_AXES = 19  # It is cut along few axes, and with 19 a node is exactly 4 KiB.


def clusterer(rows: int, seed: int) -> Any:
    from engine.ctree.harp import HARP

    return HARP(random_state=seed)
