"""The last level of the cascade: reading a row, measuring it, and keeping it if it is a hit."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.heaps import precedes, sink
from engine.kernels.rows import widen
from engine.kernels.scalars import greater, lesser, lowest_one, payload_of, quotient, rank_of
from engine.kernels.spans import Bytes, Doubles, Longs, as_longs, subspan
from engine.kernels.structs import Struct
from engine.metrics.dispatch import distance
from engine.pager.ahead import CACHE_LINE
from engine.pager.counter import LEAF_ROWS, Tally, has_page
from engine.pager.reading import read_page, reread_page
from engine.pager.state import Cursor
from engine.search.admission import allowed_between, allowed_bits, overlaps, window_bits
from engine.search.allowance import can_afford
from engine.search.grouping import farthest_seat, keep_if_best
from engine.search.hits import Found, add_found, farthest, keep, replace_farthest
from engine.search.query import Query, tighten, unpeeked
from engine.search.reach import keep_within_reach
from engine.search.task import ANY, CANDIDATES, COUNT, DISTANCES, HITS, NEAREST, SCREENED, Task
from engine.search.watch import Watch, note_work
from engine.segment.pages import ID_BYTES, expect_row, leaf_page

# Rows on their way at once: enough to hide memory's latency, and no more than the CPU keeps track of.
_BYTES_AHEAD, _MOST_ROWS_AHEAD = 8192, 16
# Ordering candidates pays only if it may rule out this many, beyond a quarter of k.
_FEWEST_WORTH_ORDERING = 4
# For the watch: a distance beside a scan of sketches, for each column and for the call.
_WORK_PER_COLUMN, _WORK_PER_DISTANCE = 8, 256


class OpenPage(Struct):
    """The page that a cursor read last, which the same query's next row often shares."""

    cursor: Cursor
    content: Bytes
    query: int
    start: int
    end: int
    """The positions that it holds."""


class Measurer(Struct):
    leaf: OpenPage
    ids: OpenPage
    row: Doubles
    found: Found
    watch: Watch
    shared_tally: Tally
    """What is copied for several queries is read through this: leaves to screen, or planes to pack."""
    distances: int
    """How many it has taken."""


@inline
def _holds(page: OpenPage, query: Query, position: int) -> bool:
    return (page.start <= position) & (position < page.end) & (page.query == query.number)


@inline
def _open_leaf(task: Task, measurer: Measurer, query: Query, position: int, rows_end: int) -> bool:
    segment, leaf, page = task.segment, measurer.leaf, leaf_page(task.segment, position)
    leaf.start, leaf.query = (page - segment.regions.leaves) * segment.regions.page_size, query.number
    leaf.end = lesser(leaf.start + segment.regions.page_size, rows_end)
    tally = measurer.shared_tally if task.route == SCREENED else query.tally
    if task.route == SCREENED and has_page(tally.words, page):
        leaf.content = reread_page(segment.file, tally, leaf.cursor, page)
        return True
    if not can_afford(query.allowance, query.tally, page, page, 0):
        leaf.end = 0
        return False
    pages_before = tally.pages
    leaf.content = read_page(segment.file, tally, leaf.cursor, page)
    tally.counters[LEAF_ROWS] += (tally.pages - pages_before) * (leaf.end - leaf.start)
    return True


@kernel
def _open_ids(task: Task, ids: OpenPage, query: Query, position: int) -> bool:
    per_page = quotient(task.segment.file.block_size, ID_BYTES)
    number = quotient(position, per_page)
    page = task.segment.regions.ids + number
    if not can_afford(query.allowance, query.tally, page, page, 0):
        return False
    ids.content, ids.query = read_page(task.segment.file, query.tally, ids.cursor, page), query.number
    ids.start, ids.end = number * per_page, (number + 1) * per_page
    return True


@inline
def load_row(task: Task, measurer: Measurer, query: Query, position: int, rows_end: int) -> bool:
    """Widen a row into `measurer.row`, unless its leaf is beyond the budget. No leaf goes past `rows_end`."""
    leaf, shape = measurer.leaf, task.segment.model.shape
    if not _holds(leaf, query, position) and not _open_leaf(task, measurer, query, position, rows_end):
        return False
    content = subspan(leaf.content, (position - leaf.start) * shape.row_bytes, shape.row_bytes)
    widen(content, shape.stored_type, shape.columns, measurer.row)
    return True


@inline
def _distance_to(task: Task, measurer: Measurer, query: Query, position: int, rows_end: int) -> float:
    """NaN if the row's leaf is beyond the budget."""
    model = task.segment.model
    if not load_row(task, measurer, query, position, rows_end):
        return math.nan
    query.tally.counters[DISTANCES] += 1
    return distance(model, query.values, measurer.row, query.limit)


@inline
def _note_distances(task: Task, measurer: Measurer, count: int) -> None:
    model = task.segment.model
    each = (
        _WORK_PER_DISTANCE + _WORK_PER_COLUMN * (model.shape.columns + len(model.constants)) + model.call_work
    )
    if task.segment.file.frames.sets:  # a row may cost a copy of its whole leaf
        each += _WORK_PER_COLUMN * task.segment.file.block_size
    measurer.distances += count
    note_work(measurer.watch, task.segment.file, count * each)


@kernel
def _displace(task: Task, query: Query, gap: float, row_id: int, place: int) -> bool:
    if not replace_farthest(query.nearest, task.k, gap, row_id, place):
        return False
    query.limit = query.nearest.distances[0]
    tighten(task, query)
    return True


@kernel
def _offer_to_group(task: Task, query: Query, group: int, gap: float, row_id: int, place: int) -> bool:
    nearest, counters = query.nearest, query.tally.counters
    if counters[HITS] == task.k:
        last = farthest_seat(nearest, task.k)
        if not precedes(gap, row_id, nearest.distances[last], nearest.ids[last]):
            return False
    counters[HITS] = keep_if_best(nearest, task.k, counters[HITS], group, gap, row_id, place)
    if counters[HITS] == task.k:
        query.limit = nearest.distances[farthest_seat(nearest, task.k)]
        tighten(task, query)
    return True


@inline
def _offer(task: Task, measurer: Measurer, query: Query, position: int, gap: float) -> bool:
    """Keep a row that is within the limit. False if a greater id at this distance would not be kept."""
    counters, ids = query.tally.counters, measurer.ids
    hits = counters[HITS]
    if task.goal == COUNT:
        counters[HITS] = hits + 1
        return True
    if task.goal == ANY:
        query.nearest.ids[hits], counters[HITS] = task.stretches[2 * position], hits + 1
        query.window.end *= hits + 1 < task.k  # with enough, it wants no more
        return True
    if gap < task.after_distance:
        return True
    if not _holds(ids, query, position) and not _open_ids(task, ids, query, position):
        return False
    row_id, place = as_longs(ids.content)[position - ids.start], task.first_place + position
    if task.goal != NEAREST:
        add_found(measurer.found, query.number, gap, row_id, place)
        counters[HITS] = hits + 1
    elif precedes(task.after_distance, task.after_id, gap, row_id) & (row_id != query.nearest.left_out):
        if len(task.groups):
            return _offer_to_group(task, query, task.groups[position], gap, row_id, place)
        if hits == task.k:
            return _displace(task, query, gap, row_id, place)
        keep(query.nearest, hits, gap, row_id, place)
        counters[HITS] = hits + 1
        if hits + 1 == task.k:
            query.limit = farthest(query.nearest, task.k)
            tighten(task, query)
    return True


@inline
def _measure(task: Task, measurer: Measurer, query: Query, position: int, rows_end: int) -> None:
    if task.goal == ANY and not overlaps(query.window, position, position + 1):
        return
    gap = _distance_to(task, measurer, query, position, rows_end)
    if gap <= query.limit:
        _offer(task, measurer, query, position, gap)


@kernel
def measure(task: Task, measurer: Measurer, query: Query, position: int, rows_end: int) -> None:
    _note_distances(task, measurer, 1)
    _measure(task, measurer, query, position, rows_end)


@kernel
def measure_run(task: Task, measurer: Measurer, query: Query, start: int, end: int, rows_end: int) -> None:
    """Every admitted row of a run that has no sketches."""
    for first in range(start, end, 64):
        admitted = allowed_bits(task.filter, first, end) & window_bits(query.window, first)
        while admitted:
            measure(task, measurer, query, first + lowest_one(admitted), rows_end)
            admitted &= admitted - 1


@kernel
def measure_copies(task: Task, measurer: Measurer, query: Query, start: int, end: int, rows_end: int) -> None:
    """Copies of one row, in order of id: one distance, and then only as many ids as are kept."""
    start, end = greater(start, query.window.start), lesser(end, query.window.end)
    if start >= end:
        return
    gap = _distance_to(task, measurer, query, start, rows_end)
    if not gap <= query.limit or gap < task.after_distance:
        return
    if task.goal == COUNT:
        query.tally.counters[HITS] += allowed_between(task.filter, start, end)
        return
    if task.goal == ANY:  # one hit for each stretch of a component
        while start < lesser(end, query.window.end):
            stop = lesser(task.stretches[2 * start + 1], end)
            if overlaps(query.window, start, stop) and allowed_between(task.filter, start, stop):
                _offer(task, measurer, query, start, gap)
            start = stop
        return
    for first in range(start, end, 64):
        note_work(measurer.watch, task.segment.file, _WORK_PER_DISTANCE)
        admitted = allowed_bits(task.filter, first, end)
        while admitted:
            position = first + lowest_one(admitted)
            if unpeeked(query, position, 1) and not _offer(task, measurer, query, position, gap):
                return
            admitted &= admitted - 1


@inline
def _rows_ahead(task: Task) -> int:
    return lesser(quotient(_BYTES_AHEAD, task.segment.model.shape.row_bytes) + 1, _MOST_ROWS_AHEAD)


@kernel
def _measure_in_order(task: Task, measurer: Measurer, query: Query, count: int) -> None:
    """Least bound first, since each hit may rule out the rest."""
    candidates, ahead = query.candidates, _rows_ahead(task)
    for hole in range((count >> 1) - 1, -1, -1):
        sink(candidates, count, hole, candidates[hole])
    # The heap shrinks from the back, and leaves there the next few candidates, already on their way.
    heap_size = count
    for index in range(count - 1, -1, -1):
        while heap_size > greater(index - ahead, 0) and rank_of(candidates[0]) <= query.reach.length:
            heap_size, least = heap_size - 1, candidates[0]
            sink(candidates, heap_size, 0, candidates[heap_size])
            candidates[heap_size] = least
            expect_row(task.segment, payload_of(least))
        if index < heap_size or rank_of(candidates[index]) > query.reach.length:
            break
        measure(task, measurer, query, payload_of(candidates[index]), task.segment.positions)


@kernel
def measure_all(task: Task, measurer: Measurer, query: Query, positions: Longs, fetch_ahead: bool) -> None:
    """The rows at the payloads of `positions`, as they come."""
    segment = task.segment
    _note_distances(task, measurer, len(positions))
    # Rows this short arrive several to a cache line, and the CPU overlaps their loads by itself.
    is_quick = segment.model.shape.row_bytes <= CACHE_LINE and not segment.file.fetched
    ahead = _rows_ahead(task) if fetch_ahead and not is_quick else 0
    for index in range(-ahead, len(positions)):
        if ahead and index + ahead < len(positions):
            expect_row(segment, payload_of(positions[index + ahead]))
        if index >= 0 and query.window.start <= payload_of(positions[index]) < query.window.end:
            _measure(task, measurer, query, payload_of(positions[index]), segment.positions)


@kernel
def measure_candidates(task: Task, measurer: Measurer, query: Query) -> None:
    """Those that wait, and are still within reach."""
    count, counters = (
        keep_within_reach(query.reach, query.candidates, query.candidate_count),
        query.tally.counters,
    )
    counters[CANDIDATES] += count
    query.candidate_count = 0
    if task.goal == NEAREST and count + counters[HITS] > task.k + (task.k >> 2) + _FEWEST_WORTH_ORDERING:
        _measure_in_order(task, measurer, query, count)
    else:
        measure_all(task, measurer, query, subspan(query.candidates, 0, count), True)
