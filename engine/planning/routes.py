"""Whether a filter's rows are quicker to find by the tree, to measure one by one, or to screen.

The costs are rough nanoseconds on one core, which the benchmark's `filters` section puts to the test.
A poor guess costs time, never an answer.
"""

import math

from engine.search.task import BY_TREE, MEASURED
from engine.segment import Segment
from engine.segment.layout import NO_ROOT
from engine.sketch.model import FEW_DIMENSIONS, GRID, NO_SKETCH

NEVER = 1 << 62

# Measuring one row, and how many rows a search by bounds measures for each hit.
_DISTANCE, _DISTANCE_PER_COLUMN, _DISTANCES_PER_HIT = 20, 1 / 5, 4
# A descent in few dimensions. Under a filter it grows with this power of the rows for each allowed one.
_DESCENT, _DESCENT_PER_SQUARED_AXIS, _DESCENT_GROWTH = 500.0, 60, 0.35
# Placing and seeding a query for a sweep.
_SEEDING, _ROTATION_PER_WEIGHT = 5000, 1 / 8
# A node and a byte of sketches in a sweep: for a query alone, and for one of a large batch.
_NODE, _SHARED_NODE, _BYTE, _SHARED_BYTE = 250, 60, 1 / 8, 1 / 100
# One survivor, of which there are about the root of the rows.
_SURVIVOR, _SURVIVOR_PER_COLUMN = 100, 1
# Screening: for each query; for each query and row; and to copy a row, once for the batch.
_SCREENING, _DISTANCES_PER_SCREENED_HIT = 300, 4 / 3
_COMPARISON, _COMPARISON_PER_DIMENSION = 6 / 45, 1 / 90
_COPY, _COPY_PER_DIMENSION = 40, 1

# Packing a row takes as long as scanning it for this many queries.
_SCANS_PER_PACKING = 100

# The screen compares this many queries at a time.
_LEAST_SCREENED = 4
# With more allowed than this, the tree reads much less of the file, whichever is quicker.
_GREATEST_SHARE_SCREENED = 1 / 6


def is_descended(segment: Segment) -> bool:
    """Whether the tree does most of the pruning, so that a query is best alone, and needs no sweep."""
    shape = segment.header.shape
    return shape.sketch in (NO_SKETCH, GRID) and shape.tree_axes <= FEW_DIMENSIONS


def _tree_costs(segment: Segment, rows: int) -> tuple[float, float]:
    """For a query alone, and for one of a large batch."""
    shape, nodes = segment.header.shape, segment.header.nodes
    if is_descended(segment):
        descent = _DESCENT + _DESCENT_PER_SQUARED_AXIS * shape.tree_axes**2
        descent *= (segment.rows / rows) ** _DESCENT_GROWTH
        return descent, descent
    swept = rows * shape.run_bytes / shape.run_rows
    either = _SEEDING + _ROTATION_PER_WEIGHT * shape.rotated_axes * shape.dimensions
    either += math.sqrt(rows) * (_SURVIVOR + _SURVIVOR_PER_COLUMN * shape.columns)
    return either + _NODE * nodes + _BYTE * swept, either + _SHARED_NODE * nodes + _SHARED_BYTE * swept


def screening_cost(segment: Segment) -> float:
    """Of a row for one query of a batch, in distances. 0 if the segment cannot be screened."""
    shape = segment.header.shape
    if shape.sketch == NO_SKETCH or shape.is_one_sided:
        return 0.0
    return (_COMPARISON + _COMPARISON_PER_DIMENSION * shape.dimensions) / (
        _DISTANCE + _DISTANCE_PER_COLUMN * shape.columns
    )


def least_packed(segment: Segment, rows: int) -> int:
    """How many queries repay packing the planes of so many allowed rows. 0 if none do."""
    return (
        0
        if 3 * rows > segment.rows
        else math.ceil(_SCANS_PER_PACKING * rows / segment.rows) + _LEAST_SCREENED
    )


def routes_for(segment: Segment, rows: int, k: int, may_screen: bool) -> tuple[int, int]:
    """With so many rows allowed: the route of a query alone, and how many queries it takes to screen."""
    shape = segment.header.shape
    distance = _DISTANCE + _DISTANCE_PER_COLUMN * shape.columns
    route, unscreened, hits = MEASURED, rows * distance, _DISTANCES_PER_HIT * k * distance
    if segment.header.root != NO_ROOT:
        if shape.sketch == NO_SKETCH:
            return BY_TREE, NEVER
        alone, in_batch = _tree_costs(segment, rows)
        if unscreened > alone + hits:
            route, unscreened = BY_TREE, in_batch + hits
            may_screen &= rows <= _GREATEST_SHARE_SCREENED * segment.rows
    screened = _SCREENING + _DISTANCES_PER_SCREENED_HIT * k * distance
    screened += rows * (_COMPARISON + _COMPARISON_PER_DIMENSION * shape.dimensions)
    has_bounding_space = shape.relative_slack > 0 and not shape.is_one_sided
    if not may_screen or not has_bounding_space or screened >= unscreened:
        return route, NEVER
    copying = rows * (_COPY + _COPY_PER_DIMENSION * shape.dimensions)
    return route, max(math.ceil(copying / (unscreened - screened)), _LEAST_SCREENED)
