"""The entry point: some queries, one segment. A query's hits and counters carry over to the next segment."""

from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Doubles, Ints, Longs, subspan
from engine.kernels.structs import Struct
from engine.pager.cache import advance_clock
from engine.pager.counter import DISK_ACCESSES, OTHER_PAGES, close_tally
from engine.pager.report import add_to_totals
from engine.search.allowance import grant
from engine.search.assessing import assess
from engine.search.finding.descent import Descent, descend
from engine.search.finding.nearby import list_runs, peek, rank_runs
from engine.search.finding.packing import sweep_packed
from engine.search.finding.runs import Scanner
from engine.search.finding.screening import Screen, screen_rows
from engine.search.finding.seeds import Seeds
from engine.search.finding.sweep import Sweep, run_sweep
from engine.search.finding.visits import Wishes, visit_listed, visit_nearest_first, visit_wished, wish_for
from engine.search.grouping import ROOM_PER_GROUP
from engine.search.hits import Found, farthest, put_in_order
from engine.search.measuring import measure_all, measure_candidates
from engine.search.placing import Placer, load_values, place_query
from engine.search.query import Query
from engine.search.reach import reset_reach
from engine.search.task import (
    ANY,
    ASSESS,
    BY_TREE,
    COUNTERS,
    EXPECTED_LOSS,
    HITS,
    MEASURED,
    NEAREST,
    NO_PAGE_LIMIT,
    RUN_ROWS,
    SCREENED,
    UNPROVEN,
    WITHIN,
    Task,
)
from engine.sketch.model import GRID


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
    placer: Placer
    descent: Descent
    seeds: Seeds
    sweep: Sweep
    wishes: Wishes
    screen: Screen
    scanner: Scanner
    sorting: Doubles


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
    query.candidate_count = query.peeked_count = query.nearest.is_heap = 0
    query.nearest.left_out = call.left_out[query.number] if len(call.left_out) else -1
    query.window.component, query.window.stretches = query.nearest.left_out, task.stretches
    if task.goal == ANY and counters[HITS] == task.k:
        query.window.end = 0
    if len(task.groups):
        room = ROOM_PER_GROUP * task.k
        query.nearest.groups = subspan(call.groups, query.number * room, room)
    has_upper_bounds = (task.route == SCREENED) | (task.segment.model.shape.sketch == GRID)
    reset_reach(query.reach, task.k * task.keeps_upper_bounds * has_upper_bounds)


@kernel
def _start_nearby(task: Task, search: Search, member: int, is_alone: bool) -> bool:
    """Rank the runs and peek at the nearest. True if the query has also scanned all that it will."""
    cascade, nearby, query = search.scanner.cascade, search.scanner.nearby, search.scanner.queries[member]
    rank_runs(task, cascade, nearby, query)
    if task.peeked_rows:
        peek(task, cascade, nearby, query, list_runs(task, nearby, task.seed_rows))
    if not task.visited_rows:
        return False
    runs, members = list_runs(task, nearby, task.visited_rows), subspan(search.sweep.members, member, 1)
    if task.page_limit < NO_PAGE_LIMIT:
        visit_nearest_first(task, cascade, runs, members)
    elif is_alone:
        visit_listed(task, cascade, runs, members)
    else:
        wish_for(task, search.wishes, query.tally, member, runs)
    return is_alone or task.page_limit < NO_PAGE_LIMIT


@inline
def _go_alone(task: Task, search: Search, member: int, is_alone: bool) -> bool:
    """Take a query as far as it goes by itself. True if it is done, False if it waits for the others."""
    query, seeds = search.scanner.queries[member], search.seeds
    if not place_query(task, search.placer, search.scanner.cascade.measurer.watch, query, member):
        return True
    if task.route == SCREENED:
        return False
    if task.route == MEASURED:
        query.tally.counters[RUN_ROWS] += len(task.filter.listed)
        # The first query leaves them in the CPU's cache for the rest.
        measure_all(task, search.scanner.cascade.measurer, query, task.filter.listed, query.number == 0)
        return True
    search.sweep.members[member] = member
    if task.goal == ASSESS:
        assess(
            task,
            search.scanner.cascade,
            search.scanner.nearby,
            query,
            subspan(search.sweep.members, member, 1),
        )
        return True
    query.tally.counters[EXPECTED_LOSS] |= task.expected_loss
    if task.sweeps:
        seeds.counts[member] = seeds.nodes[member] = 0
    query.tally.counters[UNPROVEN] |= (task.boldness > 0.0) | (task.visited_rows > 0.0)
    if len(task.run_rows):
        return _start_nearby(task, search, member, is_alone)
    if task.sweeps and not task.seed_rows:
        return False
    return descend(task, search.descent, search.scanner, seeds, subspan(search.sweep.members, member, 1))


@inline
def _turn_to_screening(task: Task, search: Search, member: int) -> None:
    """A query that has seeds starts again, with its reach, since they may be anywhere."""
    query = search.scanner.queries[member]
    measure_candidates(task, search.scanner.cascade.measurer, query)
    task.route, search.placer.end = SCREENED, 0
    if task.seed_rows:
        query.tally.counters[HITS] = query.tally.counters[RUN_ROWS] = query.nearest.is_heap = 0
    reset_reach(query.reach, task.k * task.keeps_upper_bounds)
    place_query(task, search.placer, search.scanner.cascade.measurer.watch, query, member)
    task.route = BY_TREE


@kernel
def _go_together(task: Task, search: Search, count: int) -> None:
    scanner, route, start = search.scanner, task.route, 0
    if route == BY_TREE:
        if task.visited_rows:
            visit_wished(task, scanner.cascade, search.wishes, count)
            return
        if 0 < task.packs <= count:
            sweep_packed(task, scanner.cascade, subspan(search.sweep.members, 0, count))
            return
        start = run_sweep(task, search.sweep, scanner, search.seeds, count)
        if start == task.segment.positions:
            return
        for member in range(count):
            _turn_to_screening(task, search, member)
        start *= not task.seed_rows
    measurer, task.route = scanner.cascade.measurer, SCREENED
    measurer.leaf.end = 0
    screen_rows(
        task,
        search.screen,
        measurer,
        subspan(scanner.queries, 0, count),
        search.placer.placed.points[0],
        start,
    )
    task.route, search.placer.end = route, 0


@kernel
def _finish(task: Task, search: Search, query: Query, shared_pages: Longs) -> None:
    if query.candidate_count:
        measure_candidates(task, search.scanner.cascade.measurer, query)
    close_tally(query.tally, shared_pages)
    if task.is_last and task.goal == NEAREST:
        put_in_order(query.nearest, query.tally.counters[HITS], search.sorting)


@inline
def _start_call(search: Search, call: Call) -> None:
    """No page is held over from an earlier call, which may have been on another file."""
    cascade, measurer = search.scanner.cascade, search.scanner.cascade.measurer
    measurer.leaf.end = measurer.ids.end = measurer.leaf.cursor.end = measurer.ids.cursor.end = 0
    search.placer.end = search.placer.cursor.end = search.descent.cursor.end = search.sweep.cursor.end = 0
    search.scanner.cursor.end = cascade.first_cursor.end = cascade.later_cursor.end = (
        cascade.origin_cursor.end
    ) = 0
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
    placer, width = search.placer, quotient(len(distances), count)
    placer.rows, placer.row_type, placer.row_bytes, placer.count = (
        rows,
        row_type,
        quotient(len(rows), count),
        count,
    )
    # A query's row of `ids` may go on with room for its hits' places.
    stride = quotient(len(ids), count)
    number = 0
    while number < count:
        # A query that is done leaves its place to the next; the others wait to go on together.
        waiting = 0
        while number < count and waiting < len(queries):
            query = queries[waiting]
            query.number, query.tally.counters = number, subspan(counters, number * COUNTERS, COUNTERS)
            query.nearest.distances = subspan(distances, number * width, width)
            query.nearest.ids = subspan(ids, number * stride, width)
            query.nearest.places = subspan(ids, number * stride + width, stride - width)
            load_values(task, placer, number, query.values)
            _begin(task, call, query)
            if task.ticks and not waiting:
                advance_clock(task.segment.file.frames)
            if _go_alone(task, search, waiting, count == 1):
                _finish(task, search, query, shared_pages)
            else:
                waiting += 1
            number += 1
        if waiting:
            _go_together(task, search, waiting)
        for member in range(waiting):
            _finish(task, search, queries[member], shared_pages)
    if task.goal == WITHIN:
        call.found.count = scanner.cascade.measurer.found.count
    if task.is_last and len(task.totals):
        add_to_totals(task.totals, counters, COUNTERS, count)
