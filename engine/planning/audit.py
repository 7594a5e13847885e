"""The invariants of a segment's tree and sketches, checked by the search that relies on them."""

import numpy as np

from engine.errors import CorruptIndexError
from engine.pager.report import TotalIO
from engine.planning.plan import Plan
from engine.planning.request import Request
from engine.planning.tasks import Searched
from engine.search.task import COUNT, HITS, UnusableQueryError
from engine.segment import Segment
from engine.trees.nodes import IDENTICAL, LINK, entries_of


def search_problems(segment: Segment) -> list[str]:
    """Look for each row, at its own distance and position. A bound that excludes it is a problem."""
    if not segment.metric.has_distances:
        return []
    try:
        return _unfindable_rows(segment) or _unordered_copies(segment)
    except CorruptIndexError as error:
        return [str(error)]
    except UnusableQueryError:
        return [f"{segment.path}: a leaf holds a value that is not a finite number"]


def _unfindable_rows(segment: Segment) -> list[str]:
    plan = Plan(Request(COUNT), [Searched(segment, None, segment.rows)], TotalIO(), {})
    problems = []
    for positions, vectors, ids in segment.chunks():
        limits = segment.metric.self_distances(vectors)
        found = plan.count(vectors, limits, None, np.column_stack([positions, positions + 1]))[:, HITS]
        if len(lost := np.flatnonzero(found != 1)):
            page = segment.regions.leaves + positions[lost[0]] // segment.regions.page_size
            problems.append(
                f"{segment.path}: {len(lost)} rows lie outside their bounds, "
                f"the first id {ids[lost[0]]} on page {page}"
            )
    return problems


def _unordered_copies(segment: Segment) -> list[str]:
    entries = entries_of(segment.nodes())
    for _, _, start, end in entries[entries[..., LINK] == IDENTICAL].tolist():
        if (np.diff(segment.ids_at(np.arange(start, end))) <= 0).any():
            return [f"{segment.path}: the identical rows from position {start} are not in order of id"]
    return []
