"""The last level of the cascade: reading a row, measuring it, and keeping it if it is a hit."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.distances import distance
from engine.kernels.heaps import heapify_hits, precedes, sink, sink_hit
from engine.kernels.rows import widen
from engine.kernels.scalars import greater, lesser, lowest_one, payload_of, quotient, rank_of
from engine.kernels.spans import as_longs, part, prefetch
from engine.kernels.tiles import THRESHOLD
from engine.pager.counter import pages_missing
from engine.pager.reading import announce, read_page
from engine.search.admission import allowed_between, allowed_bits, window_bits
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
    Search,
)
from engine.segment.reader import SegmentView
from engine.sketch.model import BITS, PRINCIPAL
from engine.sketch.principal import coarse_threshold
from engine.sketch.space import length_of_distance, widened

_CACHE_LINE = 64
_BYTES_AHEAD = 8192
_MOST_ROWS_AHEAD = 16


@kernel
def tighten(search: Search, query: Query) -> None:
    """Bring the reach, and what follows from it, down to the query's limit."""
    task, shape, limit = search.task, search.task.segment.model.shape, query.limit
    if task.eps > 0.0 and query.counters[HITS] == task.k:
        # Any row left out is then within a factor of 1 + eps, on either side of zero.
        limit /= 1.0 + task.eps if limit > 0.0 else 1.0 - lesser(task.eps, 0.5)
        query.counters[UNPROVEN] |= limit < query.limit
    length = length_of_distance(shape, limit, query.product_unit)
    query.reach = lesser(query.reach, widened(shape, length, query.slack))
    if shape.sketch == PRINCIPAL:
        query.probe[THRESHOLD] = coarse_threshold(shape, query.terms, query.reach)
    elif shape.sketch == BITS:
        query.probe[THRESHOLD] = -int(lesser(limit, 1e9))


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
def _row_offset(segment: SegmentView, position: int, page: int) -> int:
    place = position - (page - segment.regions.leaves) * segment.regions.page_size
    return page * segment.file.block_size + place * segment.model.shape.row_bytes


@inline
def _id_page(segment: SegmentView, position: int) -> int:
    return segment.regions.ids + quotient(8 * position, segment.file.block_size)


@inline
def _id_offset(segment: SegmentView, position: int) -> int:
    return segment.regions.ids * segment.file.block_size + 8 * position


@kernel
def expect_row(search: Search, position: int) -> None:
    """Start bringing a row from the device, or from memory."""
    segment = search.task.segment
    page = leaf_page(segment, position)
    announce(segment.file, page, page)
    offset = _row_offset(segment, position, page)
    for line in range(
        offset & -_CACHE_LINE, offset + lesser(segment.model.shape.row_bytes, _BYTES_AHEAD), _CACHE_LINE
    ):
        prefetch(segment.file.data, line)
    prefetch(segment.file.data, _id_offset(segment, position))


@kernel
def _measure(search: Search, query: Query, position: int, rows_end: int) -> float:
    """The row's distance, or NaN if its leaf is beyond the budget. No leaf holds rows past `rows_end`."""
    segment, counters = search.task.segment, query.counters
    shape, regions, page = segment.model.shape, segment.regions, leaf_page(segment, position)
    if not can_afford(query, page, page, 0):
        return math.nan
    is_new = read_page(segment.file, query.pages, page)
    counters[LEAF_PAGES] += is_new
    counters[LEAF_ROWS] += is_new * lesser(
        regions.page_size, rows_end - (page - regions.leaves) * regions.page_size
    )
    counters[DISTANCES] += 1
    row = part(search.row, 0, len(query.values))
    widen(
        part(segment.file.data, _row_offset(segment, position, page), shape.row_bytes),
        shape.stored_type,
        shape.columns,
        row,
    )
    return distance(shape.metric, query.values, row, segment.model.scales)


@kernel
def _offer(search: Search, query: Query, position: int, gap: float) -> bool:
    """Keep a row that is within the limit. False if a greater id at this distance would not be kept."""
    task, segment, counters = search.task, search.task.segment, query.counters
    if task.goal == COUNT:
        counters[HITS] += 1
        return True
    if gap < task.after_distance:
        return True
    page = _id_page(segment, position)
    if not can_afford(query, page, page, 0):
        return False
    counters[OTHER_PAGES] += read_page(segment.file, query.pages, page)
    row_id = as_longs(part(segment.file.data, _id_offset(segment, position), 8))[0]
    hits = counters[HITS]
    if task.goal != NEAREST:
        if search.found < len(search.found_ids):
            search.found_distances[search.found], search.found_ids[search.found] = gap, row_id
            search.found_queries[search.found] = query.number
        search.found += 1
        counters[HITS] = hits + 1
        return True
    if not precedes(task.after_distance, task.after_id, gap, row_id):
        return True
    if hits < task.k:
        query.distances[hits], query.ids[hits], counters[HITS] = gap, row_id, hits + 1
        if hits + 1 < task.k:
            return True
        heapify_hits(query.distances, query.ids, task.k)
    elif precedes(gap, row_id, query.distances[0], query.ids[0]):
        sink_hit(query.distances, query.ids, hits, 0, gap, row_id)
    else:
        return False
    query.limit = query.distances[0]
    tighten(search, query)
    return True


@inline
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
def settle_candidates(search: Search, query: Query) -> None:
    """Measure the waiting candidates, least bound first, since each hit may rule out the rest."""
    task, candidates, count = search.task, query.candidates, 0
    for index in range(query.candidate_count):
        candidates[count] = candidates[index]
        count += rank_of(candidates[index]) <= query.reach
    query.counters[CANDIDATES] += count
    query.candidate_count = 0
    in_order = task.goal == NEAREST and count + query.counters[HITS] > task.k + 4
    if in_order:
        for hole in range((count >> 1) - 1, -1, -1):
            sink(candidates, count, hole, candidates[hole])
    ahead = lesser(quotient(_BYTES_AHEAD, task.segment.model.shape.row_bytes) + 1, _MOST_ROWS_AHEAD)
    # The heap shrinks from the back, and leaves there the next few candidates, already on their way.
    heap_size = count
    for index in range(count - 1, -1, -1):
        while heap_size > greater(index - ahead, 0):
            heap_size -= 1
            if in_order:
                least = candidates[0]
                sink(candidates, heap_size, 0, candidates[heap_size])
                candidates[heap_size] = least
            if rank_of(candidates[heap_size]) <= query.reach:
                expect_row(search, payload_of(candidates[heap_size]))
        if rank_of(candidates[index]) <= query.reach:
            settle(search, query, payload_of(candidates[index]), task.segment.positions)
        elif in_order:
            break
