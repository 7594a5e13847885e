"""What a tree's package fills in. Growing, storing and searching are written once, against this."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from engine.kernels.lanes import Lanes
from engine.kernels.points import Points
from engine.kernels.spans import Floats
from engine.trees.nodes import NodeShape


class Tree(Protocol):
    """The functions that take a `NodeShape` are kernels. `bounds` is a node's bound lines."""

    CLUSTERING: str
    """The name of the top level that the tree's paper gives it."""
    MOST_ROTATED_AXES: int
    """How many principal axes its nodes bound."""

    def clusterer(self, rows: int, seed: int) -> Any:
        """That top level, to be fitted to so many rows."""

    def rank(self, shape: NodeShape, bounds: Floats, cut: int, points: Points, start: int, end: int) -> int:
        """Rank a range of points for a node's `cut`-th cut. Returns how many should fall before it."""

    def round_runs(
        self, points: Points, axes: int, run_rows: int, is_fixed: np.ndarray, heed: Callable[[], None]
    ) -> bool:
        """Where bounds prune little, perhaps move points among the runs. True if it may have."""

    def bound_lines(self, axes: int) -> int:
        """How many lines of a node are the tree's own."""

    def clear(self, shape: NodeShape, bounds: Floats, centres: Floats) -> None:
        """Make zeroed bounds cover nothing. `centres` are those of the top-level clusters, or zeros."""

    def stretch(
        self, shape: NodeShape, bounds: Floats, slot: int, points: Points, start: int, end: int
    ) -> None:
        """Make an entry cover a range of points too."""

    def lower_bounds(self, shape: NodeShape, node: Floats, point: Floats, runs_are_leaves: bool) -> Lanes:
        """For each entry: none of its rows is nearer to the point than this."""
