"""One query's progress through one segment."""

import ctypes

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES
from engine.kernels.scalars import lesser, ranked
from engine.kernels.spans import Doubles, Ints, Longs, Span, SpanType
from engine.kernels.structs import Struct
from engine.pager.counter import Tally
from engine.search.admission import Window
from engine.search.allowance import Allowance
from engine.search.hits import Nearest
from engine.search.probe import Probe, set_threshold
from engine.search.reach import Reach, reach_to
from engine.search.task import BY_TREE, HITS, UNPROVEN, Task

# Below zero, dividing by 1 − eps tightens the limit, which needs eps below 1.
_GREATEST_EPS_BELOW_ZERO = 0.5


class Query(Struct):
    """The fields that a sweep touches come first."""

    tally: Tally
    reach: Reach
    probe: Probe
    window: Window
    candidates: Longs
    """Positions, `ranked` by lower bound, whose leaves have not been read."""
    candidate_count: int
    peeked: Ints
    """The positions that a peek has measured, ascending."""
    peeked_count: int
    allowance: Allowance
    limit: float
    """In the metric's units: the radius, or the k-th distance so far."""
    nearest: Nearest
    values: Doubles
    number: int
    """Among the queries of its chunk."""


class Queries(Span[Query]):
    """Those that are under way together. A *member* is a place among them."""

    numba_type = SpanType(Query.numba_type, ctypes.sizeof(Query))


@inline
def add_candidate(query: Query, lower_bound: float, position: int) -> None:
    query.candidates[query.candidate_count] = ranked(lower_bound, position)
    query.candidate_count += 1


@inline
def unpeeked(query: Query, first: int, rows: int) -> int:
    """Of a bit for each of sixteen positions from `first`, those that have not been measured."""
    low, size = 0, query.peeked_count * (rows != 0)
    while size > 1:
        low, size = low + (size >> 1) * (query.peeked[low + (size >> 1) - 1] < first), size - (size >> 1)
    for index in range(low, query.peeked_count * size):
        row = query.peeked[index] - first
        if row >= LANES:
            break
        rows &= ~((row >= 0) << (row & 15))
    return rows


@kernel
def tighten(task: Task, query: Query) -> None:
    """Bring the reach, and what follows from it, down to the query's limit."""
    shape, limit, reach, counters = task.segment.model.shape, query.limit, query.reach, query.tally.counters
    if task.eps > 0.0 and counters[HITS] == task.k:
        # Any row left out is then within a factor of 1 + eps, on either side of zero.
        limit /= 1.0 + task.eps if limit > 0.0 else 1.0 - lesser(task.eps, _GREATEST_EPS_BELOW_ZERO)
        counters[UNPROVEN] |= limit < query.limit
    reach_to(reach, shape, limit)
    if task.route == BY_TREE:
        set_threshold(query.probe, task.segment, reach.length, limit, task.boldness)
