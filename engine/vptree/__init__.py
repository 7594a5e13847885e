"""The VP-tree: cuts at the median distance from a vantage point, bounded by shells. It fills in `Tree`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from engine.kernels.lanes import LANES
from engine.kernels.points import Points
from engine.vptree.shells import bound_lines, clear, lower_bounds, stretch
from engine.vptree.vantage import rank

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

CLUSTERING = "spectral"
MOST_ROTATED_AXES = 32  # Shells gain from more axes than boxes do.


def round_runs(
    points: Points, axes: int, run_rows: int, is_fixed: np.ndarray, heed: Callable[[], None]
) -> bool:
    """Its runs stay between their shells."""
    return False


def clusterer(rows: int, seed: int) -> Any:
    from engine.vptree.spectral import LandmarkSpectralClustering

    return LandmarkSpectralClustering(n_clusters=min(LANES, rows), random_state=seed)
