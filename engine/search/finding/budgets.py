"""Spending `max_pages` well.

Fetching the fine sketch of every row that survives the coarse one would take half of a tight budget.
So those rows are *deferred*: they wait with their coarse bounds, and the nearest get the pages kept
back for them. With pages enough all are fetched or ruled out, and the answer is still proven.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.points import select
from engine.kernels.scalars import (
    count_ones,
    greater,
    lesser,
    lowest_one,
    payload_of,
    quotient,
    rank_of,
    ranked,
)
from engine.kernels.spans import Floats, Ints, Longs, as_bytes, as_ints, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import TILE_ROWS
from engine.search.allowance import PAGES_PER_HIT, can_afford, spare_pages
from engine.search.finding.runs import Scanner, tile_words
from engine.search.finding.survivors import Refiner, add_survivor, refine_survivors
from engine.search.measuring import measure_candidates
from engine.search.query import Query, tighten
from engine.search.reach import keep_within_reach
from engine.search.task import SCAN_SURVIVORS, UNPROVEN, Task
from engine.segment.pages import node_pages, run_pages
from engine.sketch.principal import coarse_lower_bound, write_coarse_query
from engine.sketch.space import UNBOUNDED
from engine.trees.nodes import IDENTICAL

# Room for the deferred rows, which still fits the CPU's first cache; and how many stay when it fills.
MOST_DEFERRED, _MOST_KEPT = 4096, 3584
# A tight budget keeps a row for every few pages, since it can fetch no more; but some, however tight it is.
_PAGES_PER_ROW_KEPT, _FEWEST_KEPT = 3, 128
# Recall is highest with about this share of the budget spent on fine sketches.
_PAGES_PER_PAGE_KEPT_BACK = 9
# A reach from fewer runs is too loose to repay the pages that it costs.
_RUNS_BEFORE_A_REACH = 24
# Selecting the nearest takes a pass over all, so it is not done for fewer.
_FEWEST_FETCHED = 16


class Budget(Struct):
    """For the one query that is descending."""

    deferred: Longs
    """Positions, `ranked` by coarse bound."""
    count: int
    is_ample: int
    """Whether the pages may be enough for a proof."""
    most_kept: int
    coarse_query: Floats
    codes: Ints
    """Room for those of a tile's survivors, row by row."""


@inline
def start_budget(task: Task, budget: Budget, query: Query) -> None:
    regions, pages = task.segment.regions, greater(query.allowance.pages, 0)
    budget.count, budget.is_ample = 0, 2 * pages > regions.fine - regions.sketches
    if_tight = greater(quotient(pages, _PAGES_PER_ROW_KEPT), _FEWEST_KEPT + task.k)
    budget.most_kept = _MOST_KEPT if budget.is_ample else lesser(if_tight, _MOST_KEPT)
    if task.defers:
        write_coarse_query(
            task.segment.model.shape, query.probe.codes, query.probe.terms, budget.coarse_query
        )


@kernel
def _drop_unreachable(budget: Budget, query: Query) -> None:
    budget.count = keep_within_reach(query.reach, budget.deferred, budget.count)


@kernel
def _fetch_nearest(task: Task, budget: Budget, refiner: Refiner, member: int, most: int) -> None:
    """Send up to `most` of the deferred rows on down the cascade."""
    query, deferred = refiner.queries[member], budget.deferred
    _drop_unreachable(budget, query)
    most = lesser(most, budget.count)
    if most < budget.count:
        select(deferred, 0, budget.count, most)
    for index in range(most):
        add_survivor(task, refiner, 1, member, payload_of(deferred[index]))
        deferred[index] = deferred[budget.count - 1 - index]
    refine_survivors(task, refiner)
    query.tally.counters[SCAN_SURVIVORS] -= most  # counted when they were deferred
    budget.count -= most


@kernel
def _fetch_affordable(task: Task, budget: Budget, refiner: Refiner, member: int) -> None:
    query = refiner.queries[member]
    while budget.count and spare_pages(query.allowance, query.tally) > 0:
        most = greater(spare_pages(query.allowance, query.tally), _FEWEST_FETCHED)
        _fetch_nearest(task, budget, refiner, member, most)


@kernel
def _make_room(task: Task, budget: Budget, refiner: Refiner, member: int) -> None:
    query, kept, shape = refiner.queries[member], budget.most_kept, task.segment.model.shape
    _drop_unreachable(budget, query)
    if budget.count <= kept:
        return
    select(budget.deferred, 0, budget.count, kept)
    nearest_lost, spare = budget.deferred[kept], spare_pages(query.allowance, query.tally)
    for index in range(kept, budget.count):
        nearest_lost = lesser(nearest_lost, budget.deferred[index])
    # Bounds no greater than the codes' own error do not tell which rows to give up.
    is_blind = rank_of(nearest_lost) <= (shape.coarse_error + query.probe.terms.error) * shape.coarse_step
    if (is_blind and spare > 0) or (budget.is_ample and 4 * spare > query.allowance.pages):
        _fetch_nearest(task, budget, refiner, member, greater(budget.count - kept, _FEWEST_KEPT))
        measure_candidates(task, refiner.measurer, query)
        return
    budget.count, query.reach.cutoff = kept, lesser(query.reach.cutoff, rank_of(nearest_lost))
    tighten(task, query)


@inline
def _defer_tile(task: Task, budget: Budget, query: Query, tile: Ints, first: int, survivors: int) -> None:
    shape, codes = task.segment.model.shape, budget.codes
    each = ((shape.coarse_bytes + 15) & -16) >> 2
    # All are copied before any is read back, or each read would wait for its own writes.
    mask, at = survivors, 0
    while mask:
        for word in range(shape.coarse_bytes >> 2):
            codes[at + word] = tile[(word + 1) * TILE_ROWS + lowest_one(mask)]
        mask, at = mask & mask - 1, at + each
    mask, at, count = survivors, 0, budget.count
    while mask:
        row, own = lowest_one(mask), as_bytes(subspan(codes, at, each))
        bound = coarse_lower_bound(shape, tile[row], own, budget.coarse_query, query.probe.terms)
        budget.deferred[count] = ranked(bound, first + row)
        mask, at, count = mask & mask - 1, at + each, count + 1
    budget.count = count
    query.tally.counters[SCAN_SURVIVORS] += count_ones(survivors)


@kernel
def defer_survivors(task: Task, budget: Budget, scanner: Scanner, member: int, start: int, runs: int) -> None:
    """Those of the run from position `start`, the `runs`-th, which has just been scanned."""
    refiner, query, shape = scanner.refiner, scanner.queries[member], task.segment.model.shape
    words = tile_words(shape)
    for index in range(0, refiner.mask_words, 2):
        first = payload_of(refiner.masks[index + 1])
        tile = subspan(as_ints(scanner.run), quotient(first - start, TILE_ROWS) * words, words)
        _defer_tile(task, budget, query, tile, first, refiner.masks[index])
    refiner.mask_words = 0
    if budget.count > lesser(budget.most_kept + (budget.most_kept >> 1), MOST_DEFERRED - shape.run_rows):
        _make_room(task, budget, refiner, member)
    # A few of the nearest give a reach. An ample budget keeps it tight, after 1, 4, 16... runs.
    is_due = budget.is_ample != 0 and runs & (runs - 1) == 0 and lowest_one(runs) & 1 == 0
    if is_due or (runs >= _RUNS_BEFORE_A_REACH and query.reach.length == UNBOUNDED):
        _fetch_nearest(task, budget, refiner, member, task.k + (task.k >> 1) * is_due)
        measure_candidates(task, refiner.measurer, query)


@kernel
def fits_budget(task: Task, budget: Budget, scanner: Scanner, member: int, link: int, run: int) -> bool:
    """Whether an entry can be visited. What is kept back goes to the waiting rows, then to entries."""
    query, refiner = scanner.queries[member], scanner.refiner
    allowance, tally = query.allowance, query.tally
    if link == IDENTICAL:
        return True
    first, last = node_pages(task.segment, link) if link >= 0 else run_pages(task.segment, run, 1)
    unproven = tally.counters[UNPROVEN]
    kept_back = lesser(
        budget.count, greater(quotient(greater(allowance.pages, 0), _PAGES_PER_PAGE_KEPT_BACK), 1)
    )
    if can_afford(allowance, tally, first, last, allowance.reserve + kept_back):
        return True
    tally.counters[UNPROVEN] = unproven
    _fetch_affordable(task, budget, refiner, member)
    measure_candidates(task, refiner.measurer, query)
    if spare_pages(allowance, tally) <= last - first:
        allowance.reserve = PAGES_PER_HIT if allowance.reserve > PAGES_PER_HIT else 0
        _fetch_affordable(task, budget, refiner, member)
    return can_afford(allowance, tally, first, last, allowance.reserve)


@kernel
def finish_deferred(task: Task, budget: Budget, refiner: Refiner, member: int) -> None:
    query = refiner.queries[member]
    _fetch_affordable(task, budget, refiner, member)
    measure_candidates(task, refiner.measurer, query)
    _drop_unreachable(budget, query)
    query.tally.counters[UNPROVEN] |= (budget.count > 0) | (query.reach.cutoff <= query.reach.length)
