"""The last level of the cascade: reading a row, measuring it, and keeping it if it is a hit."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.distances import distance
from engine.kernels.heaps import heapify_hits, precedes, sink, sink_hit
from engine.kernels.rows import widen
from engine.kernels.scalars import greater, lesser, lowest_one, payload_of, quotient, rank_of
from engine.kernels.spans import Longs, as_longs, part, prefetch
from engine.pager.counter import pages_missing
from engine.pager.reading import announce, read_page
from engine.search.admission import allowed_between, allowed_bits, window_bits
from engine.search.reach import keep_within_reach, tighten
from engine.search.state import (
    CANDIDATES,
    COUNT,
    DISTANCES,
    HITS,
    LEAF_PAGES,
    LEAF_ROWS,
    NEAREST,
    OTHER_PAGES,
    UNPROVEN,
    Query,
    Recent,
    Search,
)
from engine.segment.reader import SegmentView

_CACHE_LINE = 64
_BYTES_AHEAD = 8192
_PREFETCHED_BYTES = 4096
_MOST_ROWS_AHEAD = 16


@inline
def can_afford(query: Query, first: int, last: int, reserve: int) -> bool:
    """Whether these pages fit in the budget. If not, the answer is no longer proven."""
    spare = query.pages_left - query.pages.size - reserve
    if last - first < spare or pages_missing(query.pages.words, first, last) <= greater(spare, 0):
        return True
    query.counters[UNPROVEN] = 1
    return False


@inline
def leaf_page(segment: SegmentView, position: int) -> int:
    return segment.regions.leaves + quotient(position, segment.regions.page_size)


@inline
def _leaf_origin(segment: SegmentView, page: int) -> int:
    rows_before = (page - segment.regions.leaves) * segment.regions.page_size
    return page * segment.file.block_size - rows_before * segment.model.shape.row_bytes


@inline
def _ids_origin(segment: SegmentView) -> int:
    return segment.regions.ids * segment.file.block_size


@inline
def _holds(recent: Recent, position: int) -> bool:
    return (recent.start <= position) & (position < recent.end)


@kernel
def expect_row(search: Search, position: int) -> None:
    """Start bringing a row from the device, or from memory."""
    segment, row_bytes = search.task.segment, search.task.segment.model.shape.row_bytes
    page = leaf_page(segment, position)
    announce(segment.file, page, page)
    offset = _leaf_origin(segment, page) + position * row_bytes
    for line in range(offset & -_CACHE_LINE, offset + lesser(row_bytes, _PREFETCHED_BYTES), _CACHE_LINE):
        prefetch(segment.file.data, line)
    prefetch(segment.file.data, _ids_origin(segment) + 8 * position)


@kernel
def _turn_to_leaf(segment: SegmentView, query: Query, position: int, rows_end: int) -> bool:
    page, leaf = leaf_page(segment, position), query.leaf
    if not can_afford(query, page, page, 0):
        return False
    is_new = 0 if query.shares_leaves else read_page(segment.file, query.pages, page)
    leaf.start = (page - segment.regions.leaves) * segment.regions.page_size
    leaf.end = lesser(leaf.start + segment.regions.page_size, rows_end)
    leaf.origin = _leaf_origin(segment, page)
    query.counters[LEAF_PAGES] += is_new
    query.counters[LEAF_ROWS] += is_new * (leaf.end - leaf.start)
    return True


@kernel
def _turn_to_ids(segment: SegmentView, query: Query, position: int) -> bool:
    per_page, recent = segment.file.block_size >> 3, query.id_page
    number = quotient(position, per_page)
    page = segment.regions.ids + number
    if not can_afford(query, page, page, 0):
        return False
    query.counters[OTHER_PAGES] += read_page(segment.file, query.pages, page)
    recent.start, recent.end, recent.origin = number * per_page, (number + 1) * per_page, _ids_origin(segment)
    return True


@inline
def load_row(search: Search, query: Query, position: int, rows_end: int) -> bool:
    """Widen a row into `search.row`, unless its leaf is beyond the budget. No leaf goes past `rows_end`."""
    segment, shape = search.task.segment, search.task.segment.model.shape
    if not _holds(query.leaf, position) and not _turn_to_leaf(segment, query, position, rows_end):
        return False
    content = part(segment.file.data, query.leaf.origin + position * shape.row_bytes, shape.row_bytes)
    widen(content, shape.stored_type, shape.columns, search.row)
    return True


@inline
def _measure(search: Search, query: Query, position: int, rows_end: int) -> float:
    """The row's distance, or NaN if its leaf is beyond the budget."""
    model = search.task.segment.model
    if not load_row(search, query, position, rows_end):
        return math.nan
    query.counters[DISTANCES] += 1
    return distance(model.shape.metric, query.values, search.row, model.scales)


@inline
def farthest_hit(query: Query, k: int) -> float:
    farthest = query.distances[0]
    for hit in range(1, k):
        farthest = greater(farthest, query.distances[hit])
    return farthest


@kernel
def _replace_farthest(search: Search, query: Query, gap: float, row_id: int) -> bool:
    if not query.is_heap:
        heapify_hits(query.distances, query.ids, search.task.k)
        query.is_heap = 1
    if not precedes(gap, row_id, query.distances[0], query.ids[0]):
        return False
    sink_hit(query.distances, query.ids, search.task.k, 0, gap, row_id)
    query.limit = query.distances[0]
    tighten(search, query)
    return True


@inline
def _offer(search: Search, query: Query, position: int, gap: float) -> bool:
    """Keep a row that is within the limit. False if a greater id at this distance would not be kept."""
    task, segment, counters = search.task, search.task.segment, query.counters
    hits = counters[HITS]
    if task.goal == COUNT:
        counters[HITS] = hits + 1
        return True
    if gap < task.after_distance:
        return True
    if not _holds(query.id_page, position) and not _turn_to_ids(segment, query, position):
        return False
    row_id = as_longs(part(segment.file.data, query.id_page.origin + 8 * position, 8))[0]
    if task.goal != NEAREST:
        if search.found < len(search.found_ids):
            search.found_distances[search.found], search.found_ids[search.found] = gap, row_id
            search.found_queries[search.found] = query.number
        search.found += 1
        counters[HITS] = hits + 1
    elif precedes(task.after_distance, task.after_id, gap, row_id):
        if hits == task.k:
            return _replace_farthest(search, query, gap, row_id)
        query.distances[hits], query.ids[hits], counters[HITS] = gap, row_id, hits + 1
        if hits + 1 == task.k:
            query.limit = farthest_hit(query, task.k)
            tighten(search, query)
    return True


@kernel
def settle(search: Search, query: Query, position: int, rows_end: int) -> None:
    gap = _measure(search, query, position, rows_end)
    if gap <= query.limit:
        _offer(search, query, position, gap)


@kernel
def settle_range(search: Search, query: Query, start: int, end: int) -> None:
    """Measure every admitted row of a leaf, or of a segment that has no tree."""
    for first in range(start, end, 64):
        admitted = allowed_bits(search.task, first, end) & window_bits(query, first)
        while admitted:
            settle(search, query, first + lowest_one(admitted), end)
            admitted &= admitted - 1


@kernel
def settle_identical(search: Search, query: Query, start: int, end: int, rows_end: int) -> None:
    """Copies of one row, in order of id: one distance, and then only as many ids as are kept."""
    start, end = greater(start, query.window_start), lesser(end, query.window_end)
    gap = _measure(search, query, start, rows_end)
    if not gap <= query.limit or gap < search.task.after_distance:
        return
    if search.task.goal == COUNT:
        query.counters[HITS] += allowed_between(search.task, start, end)
        return
    for first in range(start, end, 64):
        admitted = allowed_bits(search.task, first, end)
        while admitted:
            if not _offer(search, query, first + lowest_one(admitted), gap):
                return
            admitted &= admitted - 1


@kernel
def _settle_in_order(search: Search, query: Query, count: int) -> None:
    """Least bound first, since each hit may rule out the rest."""
    segment, candidates = search.task.segment, query.candidates
    for hole in range((count >> 1) - 1, -1, -1):
        sink(candidates, count, hole, candidates[hole])
    ahead = lesser(quotient(_BYTES_AHEAD, segment.model.shape.row_bytes) + 1, _MOST_ROWS_AHEAD)
    # The heap shrinks from the back, and leaves there the next few candidates, already on their way.
    heap_size = count
    for index in range(count - 1, -1, -1):
        while heap_size > greater(index - ahead, 0) and rank_of(candidates[0]) <= query.reach:
            heap_size, least = heap_size - 1, candidates[0]
            sink(candidates, heap_size, 0, candidates[heap_size])
            candidates[heap_size] = least
            expect_row(search, payload_of(least))
        if index < heap_size or rank_of(candidates[index]) > query.reach:
            break
        settle(search, query, payload_of(candidates[index]), segment.positions)


@kernel
def settle_all(search: Search, query: Query, positions: Longs, fetch_ahead: bool) -> None:
    """Measure the rows at the payloads of `positions`, as they come."""
    segment = search.task.segment
    # Rows this short arrive several to a cache line, and the CPU overlaps their loads by itself.
    is_quick = not fetch_ahead or (
        segment.model.shape.row_bytes <= _CACHE_LINE and not segment.file.newly_checked
    )
    ahead = (
        0 if is_quick else lesser(quotient(_BYTES_AHEAD, segment.model.shape.row_bytes) + 1, _MOST_ROWS_AHEAD)
    )
    for index in range(-ahead, len(positions)):
        if ahead and index + ahead < len(positions):
            expect_row(search, payload_of(positions[index + ahead]))
        if index >= 0 and query.window_start <= payload_of(positions[index]) < query.window_end:
            position = payload_of(positions[index])
            gap = _measure(search, query, position, segment.positions)
            if gap <= query.limit:
                _offer(search, query, position, gap)


@kernel
def settle_candidates(search: Search, query: Query) -> None:
    """Measure the waiting candidates that are still within reach."""
    task, candidates = search.task, query.candidates
    count = keep_within_reach(query, candidates, query.candidate_count)
    query.counters[CANDIDATES] += count
    query.candidate_count = 0
    if task.goal == NEAREST and count + query.counters[HITS] > task.k + (task.k >> 2) + 4:
        _settle_in_order(search, query, count)
    else:
        settle_all(search, query, part(candidates, 0, count), True)
