"""The work that queries did, from their counters and never from a clock, so that choices can be repeated.

The costs are rough nanoseconds on one core. A poor guess costs time, never recall.
"""

import numpy as np

from engine.pager.counter import NODE_PAGES, SKETCH_PAGES
from engine.search.task import DISTANCES, RUN_ROWS

LEAST_SHARING = 8
"""So many queries in a call share enough of their reads to have a batch's costs."""
ASSESSING = 30_000
"""One query."""
LEAST_WORTH_SAVING = 18_000
"""An exact query that takes less is as quick as ranking the runs and peeking."""
GREATEST_SHARE_WORTHWHILE = 0.8
"""Of exact search's work. The rest pays for the checks."""

_QUERY, _QUERY_PER_DIMENSION = 3000, 20
_DISTANCE, _DISTANCE_PER_DIMENSION = 120, 0.4
# A row that is scanned, and a byte of nodes or sketches: for a query alone, and for one of a batch.
_ROW, _SHARED_ROW = 1.0, 0.3
_BYTE, _SHARED_BYTE = 1 / 20, 1 / 40
_ROW_BYTES, _ROW_BYTES_PER_DIMENSION = 40, 0.4  # About the most that is read of one row's planes.


def work_of(counters: np.ndarray, dimensions: int, block_size: int, is_shared: bool) -> float:
    """Of all these queries together."""
    totals = counters.sum(axis=0).tolist()
    rows, read = totals[RUN_ROWS], block_size * (totals[NODE_PAGES] + totals[SKETCH_PAGES])
    if (
        is_shared
    ):  # Each counts all the pages that a filter's rows were packed from, but scans only those rows.
        scanning = _SHARED_ROW * rows + _SHARED_BYTE * min(
            read, rows * (_ROW_BYTES + _ROW_BYTES_PER_DIMENSION * dimensions)
        )
    else:
        scanning = _ROW * rows + _BYTE * read
    measuring = totals[DISTANCES] * (_DISTANCE + _DISTANCE_PER_DIMENSION * dimensions)
    return float(len(counters) * (_QUERY + _QUERY_PER_DIMENSION * dimensions) + scanning + measuring)
