"""How many bytes each principal sketch gets: the widths that a simulated search finds cheapest."""

import math

import numpy as np

from engine.kernels.lanes import padded
from engine.sketch.model import Shape

PROBES = 64
"""The sampled rows that stand for queries."""

# Each about a fifth more than the last, with more choice where embeddings usually end up.
_WIDTHS = (*range(8, 48, 8), *range(48, 161, 16), *range(192, 257, 16), 320, 384, 512, 640, 768, 1024)
_NEIGHBOURS = 10  # The k that the widths are chosen for.
_RANKS = 16  # The neighbours from whose distances the sample is extrapolated.
_MOST_PRUNABLE = 9  # In more true dimensions, a scan of tiles beats a tree of grids.
_LEAST_UNROTATED = 64  # In fewer, rotating costs next to nothing.
_MOST_UNROTATED = 8192  # So that sums of byte products stay under 2²⁸.

# In CPU cycles, between what a batch and a single query pay.
_PER_BYTE_SWEPT = 1 / 80
_PER_FETCH = 110.0
_PER_FINE_BYTE = 1 / 4
_PER_LEAF = 300.0
_PER_ROW_BYTE = 1 / 2
_PER_CACHED_WEIGHT, _PER_WEIGHT, _CACHED_WEIGHTS = 1 / 8, 1 / 3, 150_000

_MOST_OF_FLOAT32_SIZE = 1.345  # The manual promises 1.35.
_ID_BYTES = 12  # With its place in the look-up.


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


def choose_widths(
    shape: Shape,
    points: np.ndarray,
    coordinates: np.ndarray,
    probes: np.ndarray,
    probe_coordinates: np.ndarray,
    rows: int,
    block_size: int,
) -> None:
    """Set the shape's coarse, fine and rotated widths. `coordinates` are the points on principal axes."""
    dimensions, available = shape.dimensions, coordinates.shape[1]
    gaps = _squared_gaps(probes, points)
    reach = _expected_reach(probes, gaps, rows)
    tails, probe_tails = (np.einsum("ij,ij->i", each, each) for each in (points, probes))
    ranges = np.ptp(coordinates, axis=0).astype(np.float64)

    def survivors(bounds: np.ndarray, error: float) -> float:
        others = np.count_nonzero(bounds <= (reach + error) ** 2) / len(probes) - 1
        return _NEIGHBOURS + max(others, 0) * rows / len(points)

    def coarse_error(widest_range: float, axes: int) -> float:
        return 2.3 * widest_range / 254 * math.sqrt(axes / 12)

    # By the number of axes kept. The norm of the rest takes a byte, and a fine sketch's error another.
    coarse, fine = {}, {}
    head, done = np.zeros(gaps.shape, np.float32), 0
    for width in [width for width in _WIDTHS if width < available] + [available + 1]:
        axes = width - 1
        added, probe_added = coordinates[:, done:axes], probe_coordinates[:, done:axes]
        head += _squared_gaps(probe_added, added)
        if not done:  # a tree is cut along about this many axes
            shape.unpruned_share = float(np.mean(head <= reach**2))
        tails = np.maximum(tails - np.einsum("ij,ij->i", added, added), 0)
        probe_tails = np.maximum(probe_tails - np.einsum("ij,ij->i", probe_added, probe_added), 0)
        bounds = (
            head + (np.sqrt(probe_tails, dtype=np.float32)[:, None] - np.sqrt(tails, dtype=np.float32)) ** 2
        )
        mixed_range = min(ranges.max(), 1.1 * math.sqrt(np.mean(ranges[:axes] ** 2)))
        coarse[axes], done = survivors(bounds, coarse_error(mixed_range, axes)), axes
        if width % 16 == 0 or axes == available:
            fine_error = 1.3 * float(np.linalg.norm(ranges[:axes])) / 255 / math.sqrt(12)
            fine[axes - (width % 16 == 0 and axes < available)] = survivors(bounds, fine_error)

    def coarse_bytes(axes: int) -> int:
        return -(-(axes + (axes < dimensions)) // 4) * 4

    def fine_bytes(axes: int) -> int:
        return padded(axes + (axes < dimensions) + 1) if axes else 0

    leaf_bytes = block_size / (block_size // shape.row_bytes) * 4 * shape.columns / shape.row_bytes
    room = _MOST_OF_FLOAT32_SIZE * 4 * shape.columns - leaf_bytes - _ID_BYTES - 8

    def cost(coarse_axes: int, fine_axes: int, rotated: int, swept_survivors: float) -> float:
        extra = coarse_bytes(coarse_axes) + fine_bytes(fine_axes) + 4 * rotated * dimensions / rows
        too_large = extra > room and shape.columns >= 100 and fine_axes > 0
        if too_large or fine_bytes(fine_axes) > shape.row_bytes:
            return math.inf
        cycles = rows * (4 + coarse_bytes(coarse_axes)) * _PER_BYTE_SWEPT
        weights = rotated * dimensions
        cycles += weights * (_PER_CACHED_WEIGHT if weights <= _CACHED_WEIGHTS else _PER_WEIGHT)
        measured = swept_survivors
        if fine_axes:
            cycles += swept_survivors * (_PER_FETCH + fine_bytes(fine_axes) * _PER_FINE_BYTE)
            measured = fine[fine_axes]
        # Unless they come in the order of a fine bound, several times as many rows are measured.
        measured += _NEIGHBOURS * (2 if fine_axes else 10)
        return cycles + measured * (_PER_LEAF + shape.row_bytes * _PER_ROW_BYTE)

    options = [
        (coarse_axes, fine_axes, max(coarse_axes, fine_axes), coarse[coarse_axes])
        for coarse_axes in coarse
        for fine_axes in (0, *fine)
        if not fine_axes or fine_axes >= coarse_axes - 1
    ]
    if _LEAST_UNROTATED <= dimensions <= _MOST_UNROTATED:
        # Where no axes stand out, as in noise, rotating gains nothing.
        error = coarse_error(float(np.ptp(points, axis=0).max()), dimensions)
        options.append((dimensions, 0, 0, survivors(gaps, error)))
    shape.coarse_axes, shape.fine_axes, shape.rotated_axes, _ = min(options, key=lambda option: cost(*option))
    shape.coarse_bytes, shape.fine_bytes = coarse_bytes(shape.coarse_axes), fine_bytes(shape.fine_axes)
