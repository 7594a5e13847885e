"""The entry point: some queries, one segment. A query's hits and counters carry over to the next segment."""

import math

from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.lanes import ALL_LANES, LANES, absolute, at_most, load_wide, splat_wide, store
from engine.kernels.rows import widen
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Doubles, Ints, Longs, subspan
from engine.kernels.structs import Struct
from engine.metrics.dispatch import prepare_query
from engine.pager.cache import advance_clock
from engine.pager.counter import DISK_ACCESSES, OTHER_PAGES, close_tally
from engine.pager.report import add_to_totals
from engine.pager.state import Cursor
from engine.search.allowance import can_afford, grant
from engine.search.finding.descent import Descent, descend
from engine.search.finding.runs import Scanner, has_tiles
from engine.search.finding.screening import Screen, screen_listed
from engine.search.finding.seeds import Seeds
from engine.search.finding.sweep import Sweep, run_sweep
from engine.search.grouping import ROOM_PER_GROUP
from engine.search.hits import Found, farthest, put_in_order
from engine.search.measuring import measure_all, measure_candidates
from engine.search.probe import write_probe
from engine.search.query import Query, tighten
from engine.search.reach import reset_reach, set_certain
from engine.search.task import (
    ANY,
    BY_TREE,
    COUNT,
    COUNTERS,
    HITS,
    MEASURED,
    NEAREST,
    RUN_ROWS,
    SCREENED,
    VANTAGE_DISTANCES,
    WITHIN,
    Task,
    UnusableQueryError,
)
from engine.search.watch import note_work
from engine.segment.pages import model_pages, model_size, read_model
from engine.settings import MAX_MAGNITUDE
from engine.sketch.space import UNBOUNDED, Point, place

# A tree leaves a few times the model's share, and huge pages pay from a quarter of the rows up.
_WIDE_SHARE = 0.15
# For the watch: even the quickest query takes as long as comparing this many bytes.
_WORK_PER_QUERY = 4096


class Call(Struct):
    """What a call has beside its queries. Any of it may be empty."""

    limits: Doubles
    """One for each query."""
    windows: Longs
    """A start and an end for each query."""
    left_out: Longs
    """An id for each query."""
    groups: Ints
    """Each query's `Nearest.groups`."""
    found: Found
    shared_pages: Longs
    """A bitmap for all its segments, if its queries share their reads."""
    stop: Longs


class Search(Struct):
    """One thread's working memory: that of each stage."""

    task: Task
    point: Point
    model_cursor: Cursor
    descent: Descent
    seeds: Seeds
    sweep: Sweep
    screen: Screen
    scanner: Scanner
    sorting: Doubles


@inline
def _load_values(task: Task, query: Query, row: Bytes, row_type: int) -> None:
    shape = task.segment.model.shape
    widen(row, row_type, shape.columns, query.values)
    for j in range(0, len(query.values), LANES):
        if at_most(absolute(load_wide(query.values, j)), splat_wide(MAX_MAGNITUDE)) != ALL_LANES:
            raise UnusableQueryError()
    if not prepare_query(shape.metric, task.segment.model, query.values):
        raise UnusableQueryError()


@inline
def _begin(task: Task, call: Call, query: Query) -> None:
    counters = query.tally.counters
    if task.is_first:
        for column in range(COUNTERS):
            counters[column] = 0
        counters[OTHER_PAGES] = task.filter_pages
        counters[DISK_ACCESSES] = 0 if len(call.shared_pages) else task.filter_pages
    grant(query.allowance, task, query.tally)
    query.window.start, query.window.end = 0, task.segment.positions
    if len(call.windows):
        query.window.start, query.window.end = (
            call.windows[2 * query.number],
            call.windows[2 * query.number + 1],
        )
    query.limit = call.limits[query.number] if len(call.limits) else task.limit
    if task.goal == NEAREST and counters[HITS] == task.k:
        query.limit = farthest(query.nearest, task.k)
    query.candidate_count = query.nearest.is_heap = 0
    query.nearest.left_out = call.left_out[query.number] if len(call.left_out) else -1
    query.window.component, query.window.stretches = query.nearest.left_out, task.stretches
    if task.goal == ANY and counters[HITS] == task.k:
        query.window.end = 0
    if len(task.groups):
        room = ROOM_PER_GROUP * task.k
        query.nearest.groups = subspan(call.groups, query.number * room, room)
    reset_reach(query.reach, task.k * task.keeps_upper_bounds)


@inline
def _place(task: Task, search: Search, query: Query) -> bool:
    """Place the query in this segment's bounding space. False if its budget does not go that far."""
    segment, point, reach = task.segment, search.point, query.reach
    model, shape = segment.model, segment.model.shape
    if task.route != MEASURED or len(model.constants):
        size = model_size(model, task.route == BY_TREE)
        first, last = model_pages(segment, size)
        if not can_afford(query.allowance, query.tally, first, last, 0):
            return False
        read_model(segment, query.tally, search.model_cursor, size)
        note_work(
            search.scanner.refiner.measurer.watch,
            segment.file,
            _WORK_PER_QUERY + size + model.call_work * shape.tree_axes,
        )
    if task.route == MEASURED:
        return True
    place(model, query.values, True, shape.rotated_axes * (task.route == BY_TREE), point)
    reach.slack, reach.product_unit = point.slack, point.product_unit
    query.tally.counters[VANTAGE_DISTANCES] += shape.tree_axes if model.function else 0
    if task.route == SCREENED:
        for axis in range(0, len(point.centred), LANES):
            store(query.probe.point, axis, load_wide(point.centred, axis))
    else:
        write_probe(query.probe, model, point, query.values)
        if task.goal == COUNT:
            set_certain(reach, shape, query.limit)
    if query.limit < math.inf or has_tiles(shape):
        tighten(task, query)
    return True


@inline
def _go_alone(task: Task, search: Search, member: int) -> bool:
    """Take a query as far as it goes by itself. True if it is done, False if it waits for the others."""
    query, seeds = search.scanner.queries[member], search.seeds
    if not _place(task, search, query):
        return True
    if task.route == SCREENED:
        return False
    if task.route == MEASURED:
        query.tally.counters[RUN_ROWS] += len(task.filter.listed)
        # The first query leaves them in the CPU's cache for the rest.
        measure_all(task, search.scanner.refiner.measurer, query, task.filter.listed, query.number == 0)
        return True
    search.sweep.members[member] = member
    if task.sweeps:
        seeds.counts[member] = seeds.nodes[member] = 0
        is_wide = task.segment.model.shape.unpruned_share > _WIDE_SHARE
        task.segment.file.reads_widely = is_wide and task.seed_rows > 0 and query.reach.length == UNBOUNDED
        if not task.seed_rows:
            return False
    return descend(task, search.descent, search.scanner, seeds, subspan(search.sweep.members, member, 1))


@kernel
def _finish(task: Task, search: Search, query: Query, shared_pages: Longs) -> None:
    if query.candidate_count:
        measure_candidates(task, search.scanner.refiner.measurer, query)
    close_tally(query.tally, shared_pages)
    if task.is_last and task.goal == NEAREST:
        put_in_order(query.nearest, query.tally.counters[HITS], search.sorting)


@inline
def _start_call(search: Search, call: Call) -> None:
    """No page is held over from an earlier call, which may have been on another file."""
    refiner, measurer = search.scanner.refiner, search.scanner.refiner.measurer
    measurer.leaf.end = measurer.ids.end = measurer.leaf.cursor.end = measurer.ids.cursor.end = 0
    search.model_cursor.end = search.descent.cursor.end = search.sweep.cursor.end = 0
    search.scanner.cursor.end = refiner.cursor.end = 0
    measurer.found, measurer.watch.stop, measurer.watch.work = call.found, call.stop, 0


@EntryPoint
def search_segment(
    given: Task,
    search: Search,
    call: Call,
    rows: Bytes,
    row_type: int,
    distances: Doubles,
    ids: Longs,
    counters: Longs,
) -> None:
    """Each array has a row per query."""
    search.task = given
    task, scanner, queries, shared_pages = (
        search.task,
        search.scanner,
        search.scanner.queries,
        call.shared_pages,
    )
    if len(shared_pages):
        shared_pages = subspan(
            shared_pages, task.first_shared_word, len(shared_pages) - task.first_shared_word
        )
    _start_call(search, call)
    count = quotient(len(counters), COUNTERS)
    row_bytes, width = quotient(len(rows), count), quotient(len(distances), count)
    # A query's row of `ids` may go on with room for its hits' places.
    stride = quotient(len(ids), count)
    number = 0
    while number < count:
        # A query that is done leaves its place to the next; the others wait to go on together.
        waiting = scanner.refiner.shares_reads = 0
        while number < count and waiting < len(queries):
            query = queries[waiting]
            query.number, query.tally.counters = number, subspan(counters, number * COUNTERS, COUNTERS)
            query.nearest.distances = subspan(distances, number * width, width)
            query.nearest.ids = subspan(ids, number * stride, width)
            query.nearest.places = subspan(ids, number * stride + width, stride - width)
            _load_values(task, query, subspan(rows, number * row_bytes, row_bytes), row_type)
            _begin(task, call, query)
            if task.ticks and not waiting:
                advance_clock(task.segment.file.frames)
            if _go_alone(task, search, waiting):
                _finish(task, search, query, shared_pages)
            else:
                waiting += 1
            number += 1
        scanner.refiner.shares_reads = waiting > 1
        if waiting and task.route == SCREENED:
            together = subspan(queries, 0, waiting)
            screen_listed(task, search.screen, scanner.refiner.measurer, together, search.point, shared_pages)
        elif waiting:
            run_sweep(task, search.sweep, scanner, search.seeds, waiting)
        for member in range(waiting):
            _finish(task, search, queries[member], shared_pages)
    if task.goal == WITHIN:
        call.found.count = scanner.refiner.measurer.found.count
    if task.is_last and len(task.totals):
        add_to_totals(task.totals, counters, COUNTERS, count)
