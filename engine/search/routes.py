"""Whether a filter's rows are quicker to find by the tree, to measure one by one, or to screen.

The costs are rough nanoseconds. A poor guess costs time, never an answer.
"""

import math

from engine.search.request import Request
from engine.search.state import BY_TREE, MEASURED, MOST_SLOTS, NO_PAGE_LIMIT
from engine.search.strategies import AUTO
from engine.segment import Segment
from engine.segment.layout import NO_ROOT
from engine.sketch.model import FEW_DIMENSIONS, GRID, NO_SKETCH

NEVER = 1 << 62
_LEAST_SCREENED = 4
# With more allowed than this, the tree reads much less of the file, whichever is quicker.
_GREATEST_SHARE_SCREENED = 1 / 6


def may_share(request: Request) -> bool:
    """Whether a batch's queries may go through a segment together."""
    return request.strategy == AUTO and request.max_pages == NO_PAGE_LIMIT


def _tree_costs(segment: Segment, rows: int) -> tuple[float, float]:
    """For a query alone, and for one of a large batch."""
    shape, nodes = segment.header.shape, segment.header.nodes
    if shape.tree_axes <= FEW_DIMENSIONS and shape.sketch == GRID:
        descent = (500 + 60 * shape.tree_axes**2) * (segment.rows / rows) ** 0.35
        return descent, descent
    swept = rows * shape.run_bytes / shape.run_rows
    fixed = 5000 + shape.rotated_axes * shape.dimensions / 8
    survivors = math.sqrt(rows) * (100 + shape.columns)
    return fixed + 250 * nodes + swept / 8 + survivors, fixed + 60 * nodes + swept / 100 + survivors


def routes_for(segment: Segment, rows: int, k: int, may_screen: bool) -> tuple[int, int]:
    """With so many rows allowed: the route of a query alone, and how many queries it takes to screen."""
    shape = segment.header.shape
    each = 20 + shape.columns / 5
    route, unscreened, hits = MEASURED, rows * each, 4 * k * each
    if segment.header.root != NO_ROOT:
        if shape.sketch == NO_SKETCH:
            return BY_TREE, NEVER
        alone, in_batch = _tree_costs(segment, rows)
        if unscreened > alone + hits:
            route, unscreened = BY_TREE, in_batch + hits
            may_screen &= rows <= _GREATEST_SHARE_SCREENED * segment.rows
    saved = unscreened - (300 + hits / 3 + rows * (6 + shape.dimensions) / 45)
    has_bounding_space = shape.relative_slack > 0
    if not may_screen or not has_bounding_space or saved <= 0:
        return route, NEVER
    least = max(math.ceil(rows * (40 + shape.dimensions) / saved), _LEAST_SCREENED)
    return route, least if least <= MOST_SLOTS else NEVER
