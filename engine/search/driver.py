"""The entry point: some queries, one segment. A query's hits and counters carry over to the next segment."""

import math

from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.distances import prepare_query
from engine.kernels.heaps import sort_hits
from engine.kernels.lanes import ALL_LANES, LANES, absolute, at_most, load_wide, splat, splat_wide, store
from engine.kernels.rows import widen
from engine.kernels.scalars import lesser, quotient
from engine.kernels.spans import Bytes, Doubles, Ints, Longs, add_atomically, as_bytes, part
from engine.kernels.tiles import PROBE_HEADER, SHIFT
from engine.pager.counter import empty, empty_into
from engine.pager.reading import read_pages
from engine.search.reach import tighten
from engine.search.screening import screen_listed
from engine.search.settle import can_afford, farthest_hit, settle_all, settle_candidates
from engine.search.state import (
    BY_TREE,
    COUNT,
    COUNTERS,
    DISK_ACCESSES,
    HITS,
    LEAF_PAGES,
    MEASURED,
    MOST_SEEDS,
    MOST_UPPER_BOUNDS,
    NEAREST,
    NO_PAGE_LIMIT,
    NODE_PAGES,
    OTHER_PAGES,
    RUN_ROWS,
    SCREENED,
    SKETCH_PAGES,
    Query,
    Search,
    Task,
    UnusableQueryError,
)
from engine.search.strategies import AUTO, BEST_FIRST, LIKELIEST_FIRST, MDS
from engine.search.traversal import descend, sweep
from engine.settings import MAX_MAGNITUDE
from engine.sketch.model import BITS, GRID, PRINCIPAL
from engine.sketch.principal import prepare_probe, write_coarse_query
from engine.sketch.space import UNBOUNDED, length_of_distance, place, write_tree_point

# A tree leaves a few times the model's share, and huge pages pay from a quarter of the rows up.
_WIDE_SHARE = 0.15


@inline
def _take_slot(search: Search, slot: int) -> Query:
    """Give a query its share of each arena."""
    query, shape, words = search.queries[slot], search.task.segment.model.shape, search.words_each
    query.pages.words = part(search.page_words, slot * words, words)
    query.pages.used_words = part(search.used_page_words, slot * (words + 1), words + 1)
    query.values = part(search.values, slot * search.values_each, search.values_each)
    query.probe = part(search.probes, slot * search.probe_each, search.probe_each)
    query.candidates = part(search.candidates, slot * search.candidates_each, search.candidates_each)
    query.seeds = part(search.seeds, slot * MOST_SEEDS, MOST_SEEDS)
    floats = part(search.floats, slot * search.floats_each, search.floats_each)
    is_screened = search.route == SCREENED
    point = ((shape.dimensions if is_screened else shape.tree_axes) + 15) & -LANES
    query.point = part(floats, 0, point)
    query.fine = part(floats, point, shape.fine_bytes)
    query.upper_bounds = part(floats, point, 0)
    task = search.task
    is_plain_knn = (task.goal == NEAREST) & (task.eps == 0.0) & (task.after_distance == -math.inf)
    is_plain_knn &= task.page_limit == NO_PAGE_LIMIT
    if is_plain_knn & (is_screened | (shape.sketch == GRID)) & (task.k <= MOST_UPPER_BOUNDS):
        query.upper_bounds = part(floats, point, (task.k + 15) & -LANES)
        for at in range(0, task.k, LANES):
            store(query.upper_bounds, at, splat(math.inf))
    query.candidate_count = query.seed_count = query.seeded_nodes = 0
    query.shares_leaves = is_screened
    query.is_heap = query.leaf.end = query.id_page.end = 0
    return query


@inline
def _load_values(search: Search, query: Query, row: Bytes, row_type: int) -> None:
    shape = search.task.segment.model.shape
    widen(row, row_type, shape.columns, query.values)
    for j in range(0, len(query.values), LANES):
        if at_most(absolute(load_wide(query.values, j)), splat_wide(MAX_MAGNITUDE)) != ALL_LANES:
            raise UnusableQueryError()
    if not prepare_query(shape.metric, query.values):
        raise UnusableQueryError()


@inline
def _begin(search: Search, query: Query) -> bool:
    """Place the query in this segment's bounding space. False if its budget does not go that far."""
    task, segment, counters = search.task, search.task.segment, query.counters
    model, shape = segment.model, segment.model.shape
    if task.is_first:
        for column in range(COUNTERS):
            counters[column] = 0
        counters[OTHER_PAGES] = task.filter_pages
    spent = counters[NODE_PAGES] + counters[SKETCH_PAGES] + counters[LEAF_PAGES] + counters[OTHER_PAGES]
    query.pages_left = task.page_limit - spent
    query.reserve = lesser(2 * task.k + 2, query.pages_left >> 2) if task.page_limit < NO_PAGE_LIMIT else 0
    query.window_start, query.window_end = 0, segment.positions
    if len(search.windows):
        query.window_start = search.windows[2 * query.number]
        query.window_end = search.windows[2 * query.number + 1]
    query.limit = search.limits[query.number] if len(search.limits) else task.limit
    if task.goal == NEAREST and counters[HITS] == task.k:
        query.limit = farthest_hit(query, task.k)
    query.reach, query.certain_reach, query.slack, query.product_unit = UNBOUNDED, 0.0, UNBOUNDED, 1.0
    query.cutoff = math.inf
    uses_tree = search.route == BY_TREE
    is_placed = uses_tree or search.route == SCREENED
    if is_placed or len(model.scales):
        first, last = segment.regions.model, segment.regions.sketches - 1
        if not uses_tree:  # the scales and the centre come first
            last = first + quotient(8 * (len(model.scales) + len(model.centre)) - 1, segment.file.block_size)
        if not can_afford(query, first, last, 0):
            return False
        counters[SKETCH_PAGES] += read_pages(segment.file, query.pages, first, last)
    if not is_placed:
        return True
    place(model, query.values, True, shape.rotated_axes * uses_tree, search.point)
    query.slack, query.product_unit = search.point.slack, search.point.product_unit
    if not uses_tree:
        for axis in range(0, len(query.point), LANES):
            store(query.point, axis, load_wide(search.point.centred, axis))
        tighten(search, query)
        return True
    write_tree_point(shape, search.point, query.point)
    if shape.sketch == PRINCIPAL:
        prepare_probe(model, search.point, query.probe, query.terms, query.fine)
        if search.defers:  # one query at a time, and no grid to need these
            query.coarse = part(search.offsets, 0, (shape.coarse_bytes + 15) & -LANES)
            write_coarse_query(shape, query.probe, query.terms, query.coarse)
    elif shape.sketch == BITS:
        query.probe[SHIFT], packed = 0, as_bytes(part(query.probe, PROBE_HEADER, shape.coarse_bytes >> 2))
        for j in range(shape.coarse_bytes):
            packed[j] = int(query.values[j])
    if task.goal == COUNT and query.slack < UNBOUNDED:
        length = length_of_distance(shape, query.limit, query.product_unit)
        query.certain_reach = lesser((length - query.slack) / (1.0 + shape.relative_slack), UNBOUNDED)
    if query.limit < math.inf or shape.sketch > GRID:
        tighten(search, query)
    return True


@inline
def _start_alone(search: Search, slots: Ints) -> bool:
    """Take a query as far as it goes by itself. True if it is done, False if it is ready for a sweep."""
    task, query = search.task, search.queries[slots[0]]
    if not _begin(search, query):
        return True
    if search.route == SCREENED:
        return False
    if search.route == MEASURED:
        query.counters[RUN_ROWS] += len(task.listed)
        # The first query leaves them in the CPU's cache for the rest.
        settle_all(search, query, task.listed, query.number == 0)
        return True
    strategy, enough_rows = task.strategy, -1
    if strategy == AUTO:
        strategy = MDS if task.seed_rows < 0 else LIKELIEST_FIRST
        if task.page_limit == NO_PAGE_LIMIT:
            enough_rows = task.seed_rows
        elif strategy == MDS:
            strategy = BEST_FIRST
    needs_seeds = enough_rows > 0 and query.reach == UNBOUNDED and task.goal == NEAREST
    task.segment.file.reads_widely = needs_seeds and task.segment.model.shape.unpruned_share > _WIDE_SHARE
    if enough_rows == 0 or (enough_rows > 0 and task.goal != NEAREST):
        return False
    return descend(search, slots, strategy, enough_rows)


@kernel
def _finish(search: Search, query: Query) -> None:
    task, counters = search.task, query.counters
    if query.candidate_count:
        settle_candidates(search, query)
    counters[DISK_ACCESSES] += empty_into(query.pages, search.accessed)
    if task.is_first and query.number == 0:
        counters[DISK_ACCESSES] += task.filter_pages
    if task.is_last and task.goal == NEAREST:
        sort_hits(query.distances, query.ids, counters[HITS], search.sorting)
        for rank in range(counters[HITS], len(query.ids)):
            query.distances[rank], query.ids[rank] = math.inf, -1


@EntryPoint
def search_segment(
    task: Task,
    search: Search,
    queries: Bytes,
    query_type: int,
    distances: Doubles,
    ids: Longs,
    counters: Longs,
) -> int:
    """Each array has a row per query. Returns how many pages were checked for the first time."""
    search.task = task
    count = quotient(len(counters), COUNTERS)
    row_bytes, width = quotient(len(queries), count), quotient(len(ids), count)
    empty(search.accessed)
    if task.is_first:
        search.found = 0
    search.route = SCREENED if lesser(count, len(search.queries)) >= task.least_screened else task.lone_route
    search.defers = task.page_limit < NO_PAGE_LIMIT and task.segment.model.shape.sketch == PRINCIPAL
    number = 0
    while number < count:
        # A query that is done leaves its slot to the next; the others wait for one shared sweep.
        waiting = search.is_shared_sweep = 0
        while number < count and waiting < len(search.queries):
            query = _take_slot(search, waiting)
            query.number, query.counters = number, part(counters, number * COUNTERS, COUNTERS)
            query.distances = part(distances, number * width, width)
            query.ids = part(ids, number * width, width)
            _load_values(search, query, part(queries, number * row_bytes, row_bytes), query_type)
            search.slot_lists[waiting] = waiting
            if _start_alone(search, part(search.slot_lists, waiting, 1)):
                _finish(search, query)
            else:
                waiting += 1
            number += 1
        if waiting:
            search.is_shared_sweep = waiting > 1
            if search.route == SCREENED:
                screen_listed(search, waiting)
            else:
                sweep(search, waiting)
            for slot in range(waiting):
                _finish(search, search.queries[slot])
    if task.is_last and search.found <= len(search.found_ids):
        add_atomically(task.totals, HITS, count)
        for column in range(NODE_PAGES, COUNTERS):
            column_total = 0
            for number in range(count):
                column_total += counters[number * COUNTERS + column]
            add_atomically(task.totals, column, column_total)
    return search.task.segment.file.newly_checked


@EntryPoint
def group_found(search: Search, ends: Longs, distances: Doubles, ids: Longs) -> None:
    """Sort the hits within a radius by query, then by (distance, id). `ends` arrives holding starts."""
    for index in range(search.found):
        at = ends[search.found_queries[index]]
        distances[at], ids[at] = search.found_distances[index], search.found_ids[index]
        ends[search.found_queries[index]] = at + 1
    start = 0
    for number in range(len(ends)):
        count = ends[number] - start
        sort_hits(part(distances, start, count), part(ids, start, count), count, search.sorting)
        start = ends[number]
