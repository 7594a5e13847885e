"""Which planes a segment gets: those that a simulated search finds cheapest."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from engine.kernels.lanes import LANES
from engine.kernels.nibbles import BLOCK_AXES
from engine.sketch.model import Shape, rotated_room
from engine.sketch.planes import MOST_PLANE_AXES, MOST_WIDTHS

PROBES = 64
"""The sampled rows that stand for queries."""

# Where a plane may end. The first is always the narrowest, for the queries that it settles alone.
_ENDS = (32, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 896, 1024)
_NEIGHBOURS = 10  # The k that the planes are chosen for.
_RANKS = 16  # The neighbours from whose distances the sample is extrapolated.
_MOST_PRUNABLE = 9  # In more true dimensions, a scan of planes beats a tree of grids.
_LEAST_UNROTATED = 64  # In fewer, rotating costs next to nothing.
# More axes than these, or than have this share of the rows' spread, hardly change which runs are nearest.
_CENTRE_AXES, _CENTRE_SPREAD = 128, 0.88
_CUT_AXES = 8  # A tree is cut along about this many.

_CODE_ERROR = 0.1  # Of what is coded, if it is spread evenly over the axes.
_EVEN_PEAK = 2.3  # The greatest of 32 coordinates over their root mean square, if they are.
_NEAR_ORIGIN = 0.75  # The squared offset from an origin, over that from the nearest probe.
_REST_SLACK = 2e-3  # About what rounding costs where a rotation leaves some axes out.
_ROWS_APART = 8  # Survivors lie together, so a group survives about as often as one of so many rows would.

# In CPU cycles, between what a batch and a single query pay.
_PER_GROUP, _PER_GROUP_AXIS = 12.0, 1 / 4
_PER_LEAF, _PER_ROW_BYTE = 300.0, 1 / 2
_PER_CACHED_WEIGHT, _PER_WEIGHT, _CACHED_WEIGHTS = 1 / 8, 1 / 5, 150_000
_PER_STORED_BYTE = 1 / 1000  # So that a plane has to earn its room.

# The manual promises 1.3; or 1.35 where little can be left out, and more planes make a search much quicker.
_MOST_OF_FLOAT32_SIZE, _MORE_OF_FLOAT32_SIZE, _GAIN_WORTH_MORE = 1.295, 0.05, 1.4
_OTHER_BYTES = 24  # For each row: its id, its place in the look-up, its length, and its share of the nodes.


def _squared_gaps(probes: np.ndarray, points: np.ndarray) -> np.ndarray:
    gaps: np.ndarray = probes @ points.T
    gaps *= -2
    gaps += np.einsum("ij,ij->i", probes, probes)[:, None] + np.einsum("ij,ij->i", points, points)
    return gaps


def _neighbour_distances(probes: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """To each probe's nearest points. It and its copies do not count: a query is seldom a stored row."""
    is_copy = gaps <= 1e-10 * np.einsum("ij,ij->i", probes, probes)[:, None]
    others, ranks = np.where(is_copy, max(gaps.max(), 1e-200), gaps), min(_RANKS, gaps.shape[1])
    others.partition(ranks - 1, axis=1)
    return np.asarray(np.sqrt(np.sort(others[:, :ranks], axis=1)))


def _growth(nearest: np.ndarray) -> float:
    """Distance grows as this power of rank: one over the dimensions that the points really fill."""
    if nearest.shape[1] < _RANKS:
        return 0.0
    # Between the second and the last rank, the logarithm of rank grows by the sum of 1 / rank.
    return float(np.log(nearest[:, -1] / nearest[:, 1]).mean()) / sum(1 / rank for rank in range(2, _RANKS))


def fills_many_dimensions(points: np.ndarray, probes: np.ndarray) -> bool:
    """Whether neighbours lie in so many directions that a tree would prune little."""
    return 0 < _growth(_neighbour_distances(probes, _squared_gaps(probes, points))) < 1 / _MOST_PRUNABLE


def _expected_reach(probes: np.ndarray, gaps: np.ndarray, rows: int) -> np.ndarray:
    """Each probe's distance to its tenth neighbour among all rows, judged from the sample's."""
    nearest, rank = _neighbour_distances(probes, gaps), _NEIGHBOURS * gaps.shape[1] / rows
    known = min(max(round(rank), 2), nearest.shape[1])
    return np.asarray(nearest[:, known - 1, None] * (rank / known) ** _growth(nearest))


class _Choice(NamedTuple):
    cycles: float
    ends: list[int]
    """Of the planes of the first pass."""
    residuals: int
    is_rotated: bool


class _Simulation:
    """A search among sampled points, whose coordinates are given on all the axes that planes could have."""

    def __init__(
        self,
        points: np.ndarray,
        probes: np.ndarray,
        axes: np.ndarray | None,
        reach: np.ndarray,
        ends: list[int],
    ) -> None:
        dimensions = points.shape[1]
        tails, probe_tails = (np.einsum("ij,ij->i", each, each) for each in (points, probes))
        points, probes = (each.astype(np.float32) for each in (points, probes))
        self._error = _CODE_ERROR * (_unevenness(points) if axes is None else 1.0)
        if axes is not None:
            points, probes = points @ axes, probes @ axes
        self._spread, rest_slack = (
            tails.sum(),
            _REST_SLACK * (axes is not None) * (reach + np.sqrt(probe_tails)[:, None]),
        )
        self.cut_share = float(
            np.mean(_squared_gaps(probes[:, :_CUT_AXES], points[:, :_CUT_AXES]) <= reach**2)
        )
        self._heads, self.shares = {0: np.zeros(len(points), np.float32)}, {0: np.ones(len(probes))}
        self._coded = dict(self._heads)
        gaps, probe_heads = np.zeros((len(probes), len(points)), np.float32), 0.0
        for start, end in itertools.pairwise([0, *ends]):
            added, probe_added = points[:, start:end], probes[:, start:end]
            gaps += _squared_gaps(probe_added, added)
            self._heads[end] = self._heads[start] + np.einsum("ij,ij->i", added, added)
            probe_heads += np.einsum("ij,ij->i", probe_added, probe_added)
            rest, probe_rest = (
                np.sqrt(np.maximum(whole - head, 0), dtype=np.float32)
                for whole, head in ((tails, self._heads[end]), (probe_tails, probe_heads))
            )
            self._bounds = gaps + (probe_rest[:, None] - rest) ** 2
            self._probe_heads = np.sqrt(probe_heads)[:, None]
            self._coded[end] = np.minimum(self._heads[end], _NEAR_ORIGIN * np.maximum(gaps.min(axis=0), 0))
            self._reach = (reach + rest_slack * (end < dimensions)).astype(np.float32)
            self.shares[end] = self._surviving(np.minimum(self._probe_heads, self._reach), self._coded[end])

    def _surviving(self, weights: np.ndarray, coded: np.ndarray) -> np.ndarray:
        """For each probe, the share of the other points that an error on so much squared length lets pass."""
        passing = self._bounds - weights * (2 * self._error * np.sqrt(coded)) <= self._reach**2
        return np.asarray(np.maximum(np.count_nonzero(passing, axis=1) - 1, 0) / passing.shape[1])

    def share_of_spread(self, end: int) -> float:
        return float(self._heads[end].sum() / (self._spread or 1.0))

    def after_residuals(self, end: int) -> np.ndarray:
        """The shares once every axis is coded, and those up to `end` twice."""
        once = self._coded[max(self._coded)] - (1 - self._error**2) * self._coded[end]
        shares: np.ndarray = np.minimum(
            self._surviving(self._probe_heads, np.maximum(once, 0)), self.shares[max(self.shares)]
        )
        return shares


def _unevenness(points: np.ndarray) -> float:
    """How much a few large coordinates add to the error of unrotated codes."""
    blocks = (
        points[:PROBES, : points.shape[1] // BLOCK_AXES * BLOCK_AXES].reshape(-1, BLOCK_AXES).astype(float)
    )
    peaks = np.square(blocks).max(axis=1).sum() / (np.square(blocks).mean(axis=1).sum() or 1.0)
    return max(math.sqrt(peaks) / _EVEN_PEAK, 1.0)


def _groups_left(shares: np.ndarray) -> float:
    return float(np.mean(1 - (1 - shares) ** _ROWS_APART))


def _choices(shape: Shape, search: _Simulation, rows: int, room: float, is_rotated: bool) -> list[_Choice]:
    """For each number of axes, the cheapest planes up to there; and all axes with residual planes too."""

    def plane_cycles(shares: np.ndarray, axes: int) -> float:
        scanning = _groups_left(shares) * (_PER_GROUP + _PER_GROUP_AXIS * axes) / LANES
        return rows * (scanning + _PER_STORED_BYTE * (4 + axes / 2))

    def choice(cycles: float, ends: list[int], residuals: int, shares: np.ndarray) -> _Choice:
        weights = is_rotated * ends[-1] * shape.dimensions
        size = 4 * (len(ends) + residuals) + (ends[-1] + [0, *ends][residuals]) / 2 + 4 * weights / rows
        cycles += weights * (_PER_CACHED_WEIGHT if weights <= _CACHED_WEIGHTS else _PER_WEIGHT)
        cycles += float(shares.mean()) * rows * (_PER_LEAF + shape.row_bytes * _PER_ROW_BYTE)
        if size > room and len(ends) > 1:
            cycles *= (
                _GAIN_WORTH_MORE if size <= room + _MORE_OF_FLOAT32_SIZE * 4 * shape.columns else math.inf
            )
        return _Choice(cycles, ends, residuals, is_rotated)

    first, *later = list(search.shares)[1:]
    best = {first: (plane_cycles(search.shares[0], first), [first])}
    for end in later:
        options = [
            (cycles + plane_cycles(search.shares[start], end - start), [*ends, end])
            for start, (cycles, ends) in best.items()
            if end - start <= MOST_PLANE_AXES and len(ends) < MOST_WIDTHS
        ]
        if options:
            best[end] = min(options)
    choices = [choice(cycles, ends, 0, search.shares[end]) for end, (cycles, ends) in best.items()]
    last, layouts = max(search.shares), []
    if last in best:
        layouts.append(best[last][1])
    if len(later) < MOST_WIDTHS:  # narrow planes let residual ones fill the room
        layouts.append([first, *later])
    for ends in layouts:
        pairs, shares = list(itertools.pairwise([0, *ends])), search.shares[last]
        cycles = sum(plane_cycles(search.shares[start], end - start) for start, end in pairs)
        for count, (start, end) in enumerate(pairs, 1):
            cycles, shares = cycles + plane_cycles(shares, end - start), search.after_residuals(end)
            choices.append(choice(cycles, ends, count, shares))
    return choices


def choose_planes(
    shape: Shape, points: np.ndarray, probes: np.ndarray, axes: np.ndarray, rows: int, block_size: int
) -> None:
    """Fill in the shape's planes and rotated axes. `axes` has the principal ones as columns."""
    dimensions, reach = shape.dimensions, _expected_reach(probes, _squared_gaps(probes, points), rows)
    leaf_bytes = block_size / (block_size // shape.row_bytes) * 4 * shape.columns / shape.row_bytes
    room = _MOST_OF_FLOAT32_SIZE * 4 * shape.columns - leaf_bytes - _OTHER_BYTES
    room = room if shape.columns >= 100 else math.inf
    searches = {}
    # A plane may reach past the last axis, if there are no other dimensions.
    most = (
        rotated_room(dimensions) if axes.shape[1] == dimensions else axes.shape[1] // BLOCK_AXES * BLOCK_AXES
    )
    if most:
        searches[True] = _Simulation(
            points, probes, axes, reach, [end for end in _ENDS if end < most] + [most]
        )
    if dimensions >= _LEAST_UNROTATED or not most:
        most = min(rotated_room(dimensions), BLOCK_AXES + (MOST_WIDTHS - 1) * MOST_PLANE_AXES)
        width = rotated_room(-(-(most - BLOCK_AXES) // (MOST_WIDTHS - 1))) or BLOCK_AXES
        ends = [*range(BLOCK_AXES, most, width), most]
        searches[False] = _Simulation(points, probes, None, reach, ends)
    best = min(
        choice
        for is_rotated, each in searches.items()
        for choice in _choices(shape, each, rows, room, is_rotated)
    )
    search, starts = searches[best.is_rotated], [0, *best.ends[:-1]]
    blocks = bytes((end - start) // BLOCK_AXES for start, end in zip(starts, best.ends, strict=True))
    shape.assign(
        planes=len(best.ends) + best.residuals,
        plane_blocks=int.from_bytes(blocks, "little"),
        plane_axes=best.ends[-1],
        rotated_axes=best.ends[-1] * best.is_rotated,
        centre_planes=sum(
            start < _CENTRE_AXES and search.share_of_spread(start) < _CENTRE_SPREAD for start in starts
        ),
        unpruned_share=search.cut_share,
    )
    shape.scanned_planes = shape.is_round * sum(_groups_left(search.shares[start]) > 0.5 for start in starts)
