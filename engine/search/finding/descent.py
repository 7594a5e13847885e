"""Taking one query through a tree's entries, in a strategy's order.

An entry is skipped only if its lower bound is beyond the query's reach.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.heaps import push, sink
from engine.kernels.lanes import ALL_LANES, LANES, Lanes, at_most, lane, least_lane, load, only, splat, store
from engine.kernels.scalars import count_ones, lowest_one, payload_of, rank_of, ranked
from engine.kernels.spans import Floats, Ints, Longs, prefetch, subspan
from engine.kernels.structs import Struct
from engine.pager.state import Cursor
from engine.search.admission import allowed_between, overlaps
from engine.search.allowance import PAGES_PER_HIT, spare_pages
from engine.search.finding.budgets import Budget, defer_survivors, finish_deferred, fits_budget, start_budget
from engine.search.finding.runs import Scanner, scan_run
from engine.search.finding.seeds import Seeds, add_seed
from engine.search.finding.strategies import (
    ADS,
    BEST_FIRST,
    LIKELIEST_FIRST,
    MDS,
    ODS,
    expected_distances,
    likely_distances,
)
from engine.search.finding.survivors import refine_survivors
from engine.search.measuring import measure_candidates
from engine.search.query import Query
from engine.search.task import ANY, NEAREST, NO_PAGE_LIMIT, Task
from engine.segment.pages import announce_entry, check_entry, read_node, refuse_node
from engine.sketch.model import NO_SKETCH
from engine.sketch.space import UNBOUNDED
from engine.trees.dispatch import lower_bounds
from engine.trees.nodes import END, ENTRY_LINES, FIRST_RUN, LINK, START, centre_distances, entry_of

# What is kept of an open node: its entries, their lower bounds, and the keys that order them.
ENTRIES_WORDS = ENTRY_LINES * LANES
_BOUNDS, _KEYS, OPEN_NODE_WORDS = ENTRIES_WORDS, ENTRIES_WORDS + LANES, ENTRIES_WORDS + 2 * LANES
# Scales a distance from a centre to below any bound that is not zero.
_TIE_BREAKING = 2.0**-30


class Descent(Struct):
    open_nodes: Floats
    unvisited: Longs
    """For each open node: its number << 16 | a bit for each entry not yet taken."""
    heap: Longs
    cursor: Cursor
    budget: Budget


@inline
def bounds_for(task: Task, node: Floats, query: Query) -> Lanes:
    """For each entry: none of its rows is nearer than this."""
    segment = task.segment
    return lower_bounds(segment.nodes, node, query.probe.point, segment.model.shape.sketch == NO_SKETCH)


@inline
def copy_entries(node: Floats, out: Floats) -> None:
    """A node's span lasts only until the next is read."""
    for line in range(0, ENTRIES_WORDS, LANES):
        store(out, line, load(node, line))


@inline
def _keys_for(task: Task, node: Floats, query: Query, bounds: Lanes) -> Lanes:
    shape, strategy = task.segment.nodes, task.strategy
    is_by_bounds = (strategy == MDS) | (strategy == BEST_FIRST)
    inside = at_most(bounds, splat(0.0))
    if is_by_bounds and count_ones(inside) <= 1:
        return bounds
    centres = centre_distances(shape, node, query.probe.point)
    if is_by_bounds:
        # Inside several entries, the bounds say nothing; a poor first choice would loosen the reach for long.
        return only(centres * splat(_TIE_BREAKING), inside, bounds)
    if strategy == ODS:
        return expected_distances(shape, node, centres, task.k)
    return centres if strategy == ADS else likely_distances(shape, node, centres, bounds)


@inline
def _open(task: Task, descent: Descent, query: Query, number: int, at: int) -> None:
    segment = task.segment
    if at >= len(descent.unvisited):  # only a cycle of links gets here
        refuse_node(segment, number)
    node = read_node(segment, query.tally, descent.cursor, number)
    for line in range(0, ENTRIES_WORDS, LANES):
        prefetch(node, line)
    bounds, kept = (
        bounds_for(task, node, query),
        subspan(descent.open_nodes, at * OPEN_NODE_WORDS, OPEN_NODE_WORDS),
    )
    store(kept, _BOUNDS, bounds)
    store(kept, _KEYS, _keys_for(task, node, query, bounds))
    copy_entries(node, kept)
    descent.unvisited[at] = number << LANES | ALL_LANES
    if segment.file.fetched and query.reach.length < UNBOUNDED and task.strategy != LIKELIEST_FIRST:
        near = at_most(bounds, splat(query.reach.length))
        while near:
            announce_entry(segment, entry_of(node, lowest_one(near)), False)
            near &= near - 1


@inline
def _is_time_to_measure(task: Task, query: Query, runs: int) -> bool:
    """The first run gives a reach. Fine bounds then keep candidates few enough to wait and be ruled
    out unread; without them, measuring after 2, 4, 8... runs keeps the reach up."""
    is_due = runs == 1 if task.segment.model.shape.fine_bytes else runs & (runs - 1) == 0
    is_due &= len(query.reach.upper_bounds) == 0
    is_due |= (query.reach.length == UNBOUNDED) & (query.candidate_count >= task.k)
    is_last_chance = (task.page_limit < NO_PAGE_LIMIT) & (query.allowance.reserve <= PAGES_PER_HIT)
    return (query.candidate_count > 0) & (
        is_due & (task.goal == NEAREST) | (task.goal == ANY) | is_last_chance
    )


@kernel
def descend(task: Task, descent: Descent, scanner: Scanner, seeds: Seeds, members: Ints) -> bool:
    """Search for one member, or only until it has scanned enough to sweep. True if it is done."""
    segment, member, refiner = task.segment, members[0], scanner.refiner
    query, unvisited, heap = scanner.queries[member], descent.unvisited, descent.heap
    uses_heap = (task.strategy == BEST_FIRST) | (task.strategy == LIKELIEST_FIRST)
    has_budget = task.page_limit < NO_PAGE_LIMIT
    size = ever_opened = runs = rows = 0
    link = segment.root
    if has_budget:
        start_budget(task, descent.budget, query)
        if not fits_budget(task, descent.budget, scanner, member, link, 0):
            return True
    while link >= 0 or size:
        if link >= 0:
            at = ever_opened if uses_heap else size
            _open(task, descent, query, link, at)
            if uses_heap:
                # With just pages enough to reach a first run, the node opened last goes before any other.
                is_diving = runs == 0 and spare_pages(query.allowance, query.tally) <= task.pages_to_a_run
                push(heap, size, ranked(-1.0 - at if is_diving else 0.0, at))
            size, ever_opened, link = size + 1, ever_opened + 1, -1
        at = payload_of(heap[0]) if uses_heap else size - 1
        node = subspan(descent.open_nodes, at * OPEN_NODE_WORDS, OPEN_NODE_WORDS)
        left = unvisited[at] & at_most(load(node, _BOUNDS), splat(query.reach.length))
        if not left:
            size -= 1
            if uses_heap:
                sink(heap, size, 0, heap[size])
            continue
        keys = load(node, _KEYS)
        slot = least_lane(only(keys, left, splat(math.inf)))
        is_diving = uses_heap and rank_of(heap[0]) < 0
        if uses_heap and not is_diving and lane(keys, slot) > rank_of(heap[0]):
            # A node waits in the heap under the key of the last entry taken from it.
            sink(heap, size, 0, ranked(lane(keys, slot), at))
            continue
        unvisited[at] ^= 1 << slot
        number, entry = unvisited[at] >> LANES, entry_of(node, slot)
        check_entry(segment, number, entry)
        start, end = entry[START], entry[END]
        if not overlaps(query.window, start, end) or not allowed_between(task.filter, start, end):
            continue
        if is_diving:  # only now, or an entry with no allowed row would end the dive
            sink(heap, size, 0, ranked(lane(keys, slot), at))
        if has_budget and not fits_budget(
            task, descent.budget, scanner, member, entry[LINK], entry[FIRST_RUN]
        ):
            break
        link = entry[LINK]
        if link >= 0:
            continue
        if segment.file.reads_widely and segment.file.fetched:
            announce_entry(segment, entry, True)
        scan_run(task, scanner, entry, members)
        runs, rows = runs + 1, rows + end - start
        if task.defers:
            defer_survivors(task, descent.budget, scanner, member, start, runs)
            continue
        if refiner.mask_words:
            refine_survivors(task, refiner)
        if _is_time_to_measure(task, query, runs):
            measure_candidates(task, refiner.measurer, query)
        if task.sweeps:
            has_room = add_seed(seeds, member, number, slot)
            if not has_room or (rows >= task.seed_rows and query.reach.length < UNBOUNDED):
                measure_candidates(task, refiner.measurer, query)
                return False
    if task.defers:
        finish_deferred(task, descent.budget, refiner, member)
    return True
