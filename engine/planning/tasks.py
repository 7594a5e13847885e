"""A request, turned into one task for each segment that has rows to offer."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.pager.counter import bitmap_words, pages_in
from engine.pager.geometry import blocks_for
from engine.planning.planes import plan_planes
from engine.planning.request import Request
from engine.planning.routes import NEVER, is_descended, routes_for, screening_cost
from engine.search.admission import Filter
from engine.search.allowance import PAGES_PER_HIT
from engine.search.finding.strategies import AUTO, BEST_FIRST, LIKELIEST_FIRST, MDS
from engine.search.reach import MOST_UPPER_BOUNDS
from engine.search.task import ANY, BY_TREE, MEASURED, NEAREST, NO_PAGE_LIMIT, SCREENED, WITHIN, Task
from engine.segment import Segment
from engine.segment.layout import NO_ROOT
from engine.settings import PLACES_PER_PART

# A limit that no index reaches, and that still counts as one.
_AMPLE_PAGES = 1 << 50
# A descent scans this many times the root of rows × k. More seeds cost more than their reach saves.
_SEEDING_FACTOR = 2


class Searched(NamedTuple):
    """A segment, the mask of its allowed positions (None for all), and how many rows that is."""

    segment: Segment
    mask: np.ndarray | None
    rows: int
    groups: np.ndarray | None = None
    stretches: np.ndarray | None = None


class Step:
    """A segment's task, and the one that takes its place in a batch of `least_screened` or more."""

    def __init__(self, segment: Segment, task: Task, least_screened: int) -> None:
        self.segment, self.task, self.least_screened = segment, task, least_screened

    @functools.cached_property
    def screened(self) -> Task:
        task = Task.from_buffer_copy(self.task)
        task.route = SCREENED
        return task


def _filter(segment: Segment, mask: np.ndarray | None, is_listed: bool) -> Filter:
    if mask is None:
        return Filter(listed=np.arange(segment.positions)) if is_listed else Filter()
    words = np.zeros(segment.positions // 64 + 2, "<u8")
    words.view(np.uint8)[: len(mask)] = mask
    before = np.zeros(len(words), np.int32)
    np.cumsum(np.bitwise_count(words[:-1]), out=before[1:])
    rows = Filter(allowed=words, allowed_before=before)
    if is_listed:
        listed = pages_in(words)
        rows.assign(listed=listed[: listed.searchsorted(segment.positions)])
    return rows


def _pages_to_a_run(segment: Segment) -> int:
    """The most that a node of each level, a run and a fine sketch can take. Each may straddle one more."""
    view, size = segment.view, segment.header.block_size
    node = blocks_for(4 * view.nodes.words, size) + (4 * view.nodes.words % size > 0)
    return (segment.height - 1) * node + blocks_for(segment.header.shape.run_bytes, size) + 2


def least_pages(segment: Segment, k: int) -> int:
    """A budget with which a query is sure to reach a row of this segment."""
    before_hits = segment.regions.sketches - segment.regions.model + _pages_to_a_run(segment)
    # A quarter of a budget is reserved for hits, unless they need less.
    return before_hits + min(PAGES_PER_HIT * (k + 1), max(-(-before_hits // 3), PAGES_PER_HIT))


def _with_page_limits(parts: list[Searched], budget: int) -> list[tuple[Searched, int]]:
    """The order of the search, and the pages spent by the end of each part. What one leaves goes on."""
    # A budget that covers every page cannot be exceeded, so no row need be given up to save some of it.
    if sum(part.segment.regions.checksums for part in parts) <= budget < NO_PAGE_LIMIT:
        budget = _AMPLE_PAGES
    if budget == NO_PAGE_LIMIT or len(parts) <= 1:
        return [(part, budget) for part in parts]
    # Rows with no tree cannot be taken nearest first, so they go first, and may use up to half.
    untreed = [(part, budget // 2) for part in parts if part.segment.header.root == NO_ROOT]
    treed = [part for part in parts if part.segment.header.root != NO_ROOT]
    spent = sum(min(part.segment.regions.lookup, limit) for part, limit in untreed)
    shares = list(itertools.accumulate(math.sqrt(part.rows) for part in treed))
    limits = [spent + int((budget - spent) * (share / shares[-1])) for share in shares]
    return untreed + list(zip(treed, limits, strict=True))


def _strategy(request: Request, segment: Segment) -> int:
    if request.strategy != AUTO:
        return request.strategy
    if not is_descended(segment):
        return LIKELIEST_FIRST
    return BEST_FIRST if request.has_budget else MDS


def steps_for(
    request: Request, parts: Sequence[Searched], k: int, totals: np.ndarray, filter_pages: int
) -> list[Step]:
    """In the order that they must run. `k` is no more than the rows allowed."""
    set_aside = filter_pages * request.has_budget
    ordered = _with_page_limits([part for part in parts if part.rows], request.max_pages - set_aside)
    may_share = request.strategy == AUTO and not request.has_budget
    is_plain = request.goal == NEAREST and not request.has_budget and request.takes_any_row
    steps: list[Step] = []
    spent, shared_words, most_rows = 0, 0, max((part.rows for part in parts), default=0)
    for number, ((segment, mask, rows, groups, stretches), limit) in enumerate(ordered):
        route, least_screened = BY_TREE, NEVER
        # Listed rows are read in file order, which is only right if the budget covers them all.
        if segment.header.root == NO_ROOT or (mask is not None and rows < (limit - spent) // PAGES_PER_HIT):
            # A screen compares every pair, however soon a query has enough.
            may_screen = may_share and (request.goal != ANY or segment.header.root == NO_ROOT)
            route, least_screened = routes_for(segment, rows, k, may_screen)
        eps = 0.0 if route == MEASURED else request.eps
        keeps_upper_bounds = (
            is_plain and not eps and k <= MOST_UPPER_BOUNDS and not segment.header.shape.is_one_sided
        )
        # A later segment inherits its reach from the first, which is the largest.
        seed_rows = _SEEDING_FACTOR * (math.sqrt(segment.rows * k) + k) + 1
        allowed = _filter(segment, mask, route == MEASURED)
        task = Task(
            segment=segment.view,
            goal=request.goal,
            k=k if request.goal in (NEAREST, ANY) else 1,
            limit=request.limit,
            eps=eps,
            after_distance=request.after[0],
            after_id=request.after[1],
            filter=allowed,
            route=route,
            strategy=_strategy(request, segment),
            sweeps=may_share and not is_descended(segment),
            seed_rows=int(seed_rows) if number == 0 and request.goal == NEAREST else 0,
            keeps_upper_bounds=keeps_upper_bounds,
            screening_cost=screening_cost(segment) * (not eps and not request.groups and request.goal != ANY),
            page_limit=limit + set_aside,
            number=number,
            is_first=number == 0,
            is_last=number == len(ordered) - 1,
            filter_pages=filter_pages,
            first_place=PLACES_PER_PART * [part.segment for part in parts].index(segment),
            first_shared_word=shared_words,
            # A radius search may have to be run twice.
            totals=totals[:0] if request.goal == WITHIN else totals,
        )
        if groups is not None:
            task.assign(groups=groups)
        if stretches is not None:
            task.assign(stretches=stretches)
        if request.has_budget:
            task.pages_to_a_run = _pages_to_a_run(segment)
        if segment.header.shape.planes and route == BY_TREE:
            plan_planes(task, request, segment, allowed, rows, most_rows, limit - spent)
        if segment.pages.is_cached and not any(step.task.ticks for step in steps):
            task.ticks = True
        steps.append(Step(segment, task, least_screened))
        spent, shared_words = limit * request.has_budget, shared_words + bitmap_words(segment.regions.end)
    return steps
