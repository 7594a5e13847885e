"""The VP-tree: cuts at the median distance from a vantage point, bounded by shells. It fills in `Tree`."""

from typing import Any

from engine.kernels.lanes import LANES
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
    "stretch",
]

CLUSTERING = "spectral"
MOST_ROTATED_AXES = 32  # Shells gain from more axes than boxes do.


def clusterer(rows: int, seed: int) -> Any:
    from engine.vptree.spectral import LandmarkSpectralClustering

    return LandmarkSpectralClustering(n_clusters=min(LANES, rows), random_state=seed)
