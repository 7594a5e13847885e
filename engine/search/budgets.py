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
from engine.kernels.spans import Ints, as_bytes, as_ints, part
from engine.kernels.tiles import TILE_ROWS
from engine.search.nodes import node_pages, run_pages
from engine.search.reach import keep_within_reach, tighten
from engine.search.runs import note_survivors, run_offset, tile_words
from engine.search.settle import can_afford, settle_candidates
from engine.search.state import SCAN_SURVIVORS, SURVIVOR_BATCH, UNPROVEN, Query, Search
from engine.search.survivors import refine_survivors
from engine.sketch.principal import coarse_lower_bound
from engine.sketch.space import UNBOUNDED
from engine.trees.nodes import FIRST_RUN, RUN, START

MOST_DEFERRED = 4096
_PAGES_PER_PAGE_KEPT_BACK = 9
_RUNS_BEFORE_A_REACH = 24
_FEWEST_FETCHED, _FEWEST_KEPT, _KEPT_IF_AMPLE = 16, 128, 3584


@inline
def _spare_pages(query: Query) -> int:
    return query.pages_left - query.pages.size - query.reserve


@kernel
def _drop_unreachable(search: Search, query: Query) -> None:
    search.deferred_count = keep_within_reach(query, search.deferred, search.deferred_count)


@kernel
def _fetch_nearest(search: Search, slot: int, most: int) -> None:
    """Send up to `most` of the deferred rows on down the cascade."""
    query, deferred = search.queries[slot], search.deferred
    _drop_unreachable(search, query)
    count = search.deferred_count
    most = lesser(most, count)
    if most < count:
        select(deferred, 0, count, most)
    for index in range(most):
        search.survivor_mask_count = note_survivors(
            search.survivor_masks, search.survivor_mask_count, 1, slot, payload_of(deferred[index])
        )
        deferred[index] = deferred[count - 1 - index]
        if search.survivor_mask_count >= SURVIVOR_BATCH or index + 1 == most:
            refine_survivors(search)
    query.counters[SCAN_SURVIVORS] -= most  # counted when they were deferred
    search.deferred_count = count - most


@kernel
def _fetch_affordable(search: Search, slot: int) -> None:
    query = search.queries[slot]
    while search.deferred_count and _spare_pages(query) > 0:
        _fetch_nearest(search, slot, greater(_spare_pages(query), _FEWEST_FETCHED))


@inline
def _most_kept(search: Search, query: Query) -> int:
    """How many rows go on waiting when room is made. Far more than a tight budget can fetch is a waste."""
    regions = search.task.segment.regions
    if 2 * query.pages_left > regions.fine - regions.sketches:
        return _KEPT_IF_AMPLE
    return lesser(greater(quotient(query.pages_left, 3), _FEWEST_KEPT + search.task.k), _KEPT_IF_AMPLE - 1)


@kernel
def _make_room(search: Search, slot: int, kept: int) -> None:
    query = search.queries[slot]
    _drop_unreachable(search, query)
    if search.deferred_count <= kept:
        return
    select(search.deferred, 0, search.deferred_count, kept)
    nearest_lost = search.deferred[kept]
    for index in range(kept, search.deferred_count):
        nearest_lost = lesser(nearest_lost, search.deferred[index])
    # Bounds no greater than the codes' own error do not tell which rows to give up.
    shape = search.task.segment.model.shape
    is_blind = rank_of(nearest_lost) <= (shape.coarse_error + query.terms.error) * shape.coarse_step
    if (is_blind and _spare_pages(query) > 0) or (
        kept == _KEPT_IF_AMPLE and 4 * _spare_pages(query) > query.pages_left
    ):
        _fetch_nearest(search, slot, greater(search.deferred_count - kept, _FEWEST_KEPT))
        settle_candidates(search, query)
        return
    search.deferred_count, query.cutoff = kept, lesser(query.cutoff, rank_of(nearest_lost))
    tighten(search, query)


@kernel
def defer_survivors(search: Search, slot: int, entry: Ints, runs: int) -> None:
    """Those of the `runs`-th run scanned, whose tiles are still in the CPU's cache."""
    segment, query = search.task.segment, search.queries[slot]
    masks, words = search.survivor_masks, tile_words(search)
    run = as_ints(
        part(segment.file.data, run_offset(segment, entry[FIRST_RUN]), segment.model.shape.run_bytes)
    )
    codes, each, count = search.packed_tile, len(query.coarse) >> 2, search.deferred_count
    for index in range(0, search.survivor_mask_count, 2):
        first = payload_of(masks[index + 1])
        tile = part(run, quotient(first - entry[START], TILE_ROWS) * words, words)
        # All are copied before any is read back, or each read would wait for its own writes.
        mask, at = masks[index], 0
        while mask:
            for word in range(segment.model.shape.coarse_bytes >> 2):
                codes[at + word] = tile[(word + 1) * TILE_ROWS + lowest_one(mask)]
            mask, at = mask & mask - 1, at + each
        mask, at = masks[index], 0
        query.counters[SCAN_SURVIVORS] += count_ones(mask)
        while mask:
            row = lowest_one(mask)
            bound = coarse_lower_bound(
                segment.model.shape, tile[row], as_bytes(part(codes, at, each)), query.coarse, query.terms
            )
            search.deferred[count] = ranked(bound, first + row)
            mask, at, count = mask & mask - 1, at + each, count + 1
    search.survivor_mask_count, search.deferred_count = 0, count
    kept = _most_kept(search, query)
    if count > lesser(kept + (kept >> 1), MOST_DEFERRED - segment.model.shape.run_rows):
        _make_room(search, slot, kept)
    # A few of the nearest give a reach. Pages enough for a proof are worth keeping it tight with.
    is_due = kept == _KEPT_IF_AMPLE and runs & (runs - 1) == 0 and lowest_one(runs) & 1 == 0
    if is_due or (runs >= _RUNS_BEFORE_A_REACH and query.reach == UNBOUNDED):
        _fetch_nearest(search, slot, search.task.k + (search.task.k >> 1) * is_due)
        settle_candidates(search, query)


@kernel
def fits_budget(search: Search, slot: int, link: int, run: int) -> bool:
    """Whether an entry can be visited. What is kept back goes to the waiting rows, then to entries."""
    segment, query = search.task.segment, search.queries[slot]
    if link < RUN:
        return True
    first, last = node_pages(segment, link) if link >= 0 else run_pages(segment, run, 1)
    unproven = query.counters[UNPROVEN]
    kept_back = lesser(
        search.deferred_count, quotient(greater(query.pages_left, 0), _PAGES_PER_PAGE_KEPT_BACK)
    )
    if can_afford(query, first, last, query.reserve + kept_back):
        return True
    query.counters[UNPROVEN] = unproven
    _fetch_affordable(search, slot)
    settle_candidates(search, query)
    if _spare_pages(query) <= last - first:
        query.reserve = 2 if query.reserve > 2 else 0
        _fetch_affordable(search, slot)
    return can_afford(query, first, last, query.reserve)


@kernel
def finish_deferred(search: Search, slot: int) -> None:
    query = search.queries[slot]
    _fetch_affordable(search, slot)
    settle_candidates(search, query)
    _drop_unreachable(search, query)
    query.counters[UNPROVEN] |= (search.deferred_count > 0) | (query.cutoff <= query.reach)
    search.deferred_count = 0
