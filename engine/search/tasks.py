"""A request, turned into one task for each segment that has rows to offer."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.kernels.norms import float32_slack
from engine.search.request import Request
from engine.search.routes import NEVER, may_share, routes_for
from engine.search.state import BY_TREE, MEASURED, NEAREST, NO_PAGE_LIMIT, Task
from engine.segment import Segment
from engine.segment.layout import NO_ROOT
from engine.sketch.model import FEW_DIMENSIONS, GRID

_AMPLE_PAGES = 1 << 50


class Searched(NamedTuple):
    """A segment, the mask of its allowed positions (None for all), and how many rows that is."""

    segment: Segment
    mask: np.ndarray | None
    rows: int


def _mask_fields(segment: Segment, mask: np.ndarray, is_listed: bool) -> dict[str, np.ndarray]:
    words = np.zeros(segment.positions // 64 + 2, "<u8")
    words.view(np.uint8)[: len(mask)] = mask
    before = np.zeros(len(words), np.int32)
    np.cumsum(np.bitwise_count(words[:-1]), out=before[1:])
    fields = {"allowed": words, "allowed_before": before}
    if is_listed:
        used = np.flatnonzero(words)
        bits = np.flatnonzero(np.unpackbits(words[used].view(np.uint8), bitorder="little").view(np.bool_))
        listed = used[bits >> 6] * 64 + (bits & 63)
        fields["listed"] = listed[listed < segment.positions]
    return fields


def _seed_rows(segment: Segment, k: int, is_first: bool) -> int:
    shape = segment.header.shape
    if shape.sketch <= GRID and shape.tree_axes <= FEW_DIMENSIONS:
        return -1
    # A later segment inherits its reach from the first, which is the largest.
    return int(2 * math.sqrt(segment.rows * k) + 2 * k) + 1 if is_first else 0


def _with_page_limits(parts: list[Searched], budget: int) -> list[tuple[Searched, int]]:
    """The order of the search, and the pages spent by the end of each part. What one leaves goes on."""
    # A budget that covers every page cannot be exceeded, so no row need be given up to save some of it.
    if sum(part.segment.regions.checksums for part in parts) <= budget < NO_PAGE_LIMIT:
        budget = _AMPLE_PAGES
    if budget == NO_PAGE_LIMIT or len(parts) == 1:
        return [(part, budget) for part in parts]
    # Rows with no tree cannot be taken nearest first, so they go first, and may use up to half.
    untreed = [(part, budget // 2) for part in parts if part.segment.header.root == NO_ROOT]
    treed = [part for part in parts if part.segment.header.root != NO_ROOT]
    spent = sum(min(part.segment.regions.lookup, limit) for part, limit in untreed)
    shares = list(itertools.accumulate(math.sqrt(part.rows) for part in treed))
    limits = [spent + int((budget - spent) * (share / shares[-1])) for share in shares]
    return untreed + list(zip(treed, limits, strict=True))


def tasks_for(
    request: Request, parts: Sequence[Searched], k: int, totals: np.ndarray, filter_pages: int
) -> list[tuple[Segment, Task]]:
    """In the order that they must run. `k` is no more than the rows allowed."""
    has_budget = request.max_pages < NO_PAGE_LIMIT
    budget = request.max_pages - filter_pages * has_budget
    ordered = (
        _with_page_limits([part for part in parts if part.rows], budget)
        if any(part.rows for part in parts)
        else []
    )
    tasks, spent = [], 0
    for number, ((segment, mask, rows), limit) in enumerate(ordered):
        route, least_screened = BY_TREE, NEVER
        # Listed rows are read in file order, which is only right if the budget covers them all.
        if segment.header.root == NO_ROOT or (mask is not None and rows < (limit - spent) // 2):
            route, least_screened = routes_for(segment, rows, k, may_share(request))
        is_listed = route == MEASURED or least_screened < NEVER
        fields = {} if mask is None else _mask_fields(segment, mask, is_listed)
        if mask is None and is_listed:
            fields["listed"] = np.arange(segment.positions)
        task = Task(
            segment=segment.view,
            goal=request.goal,
            k=k if request.goal == NEAREST else 1,
            strategy=request.strategy,
            limit=request.limit,
            eps=0.0 if route == MEASURED else request.eps,
            lone_route=route,
            least_screened=least_screened,
            screening_slack=float32_slack(segment.header.shape.dimensions),
            page_limit=limit + filter_pages * has_budget,
            after_distance=request.after[0],
            after_id=request.after[1],
            seed_rows=_seed_rows(segment, k, number == 0),
            filter_pages=filter_pages,
            is_first=int(number == 0),
            is_last=int(number == len(ordered) - 1),
            totals=totals,
            **fields,
        )
        tasks.append((segment, task))
        spent = limit * has_budget
    return tasks
