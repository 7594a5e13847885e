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
from engine.search.allowance import PAGES_PER_HIT, can_afford, spare_pages
from engine.search.finding.nearby import peek
from engine.search.finding.runs import Scanner, finish_scans, scan_run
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
from engine.search.measuring import measure_candidates
from engine.search.query import Query
from engine.search.task import ANY, NEAREST, NO_PAGE_LIMIT, UNPROVEN, Task
from engine.segment.pages import (
    announce_entry,
    check_entry,
    first_pages_of,
    node_pages,
    read_node,
    refuse_node,
)
from engine.sketch.model import NO_SKETCH
from engine.sketch.space import UNBOUNDED
from engine.trees.dispatch import lower_bounds
from engine.trees.nodes import (
    END,
    ENTRY_LINES,
    FIRST_RUN,
    IDENTICAL,
    LINK,
    RUN,
    START,
    centre_distances,
    entry_of,
)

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
    """Measuring after 1, 2, 4... runs keeps the reach up, and lets most candidates be ruled out unread."""
    is_due = runs & (runs - 1) == 0
    is_due &= len(query.reach.upper_bounds) == 0
    is_due |= (query.reach.length == UNBOUNDED) & (query.candidate_count >= task.k)
    is_last_chance = (task.page_limit < NO_PAGE_LIMIT) & (query.allowance.reserve <= PAGES_PER_HIT)
    return (query.candidate_count > 0) & (
        is_due & (task.goal == NEAREST) | (task.goal == ANY) | is_last_chance
    )


@kernel
def _fits_budget(task: Task, scanner: Scanner, query: Query, link: int, run: int) -> bool:
    """Whether an entry can be visited. What is reserved goes to the waiting candidates, then to entries."""
    allowance, tally = query.allowance, query.tally
    if link == IDENTICAL:
        return True
    first, last = node_pages(task.segment, link) if link >= 0 else first_pages_of(task.segment, run, 1)
    unproven = tally.counters[UNPROVEN]
    if can_afford(allowance, tally, first, last, allowance.reserve):
        return True
    tally.counters[UNPROVEN] = unproven
    measure_candidates(task, scanner.cascade.measurer, query)
    if spare_pages(allowance, tally) <= last - first:
        allowance.reserve = PAGES_PER_HIT if allowance.reserve > PAGES_PER_HIT else 0
    return can_afford(allowance, tally, first, last, allowance.reserve)


@kernel
def descend(task: Task, descent: Descent, scanner: Scanner, seeds: Seeds, members: Ints) -> bool:
    """Search for one member, or only until it has scanned enough to sweep. True if it is done."""
    segment, member, measurer = task.segment, members[0], scanner.cascade.measurer
    query, unvisited, heap = scanner.queries[member], descent.unvisited, descent.heap
    uses_heap = (task.strategy == BEST_FIRST) | (task.strategy == LIKELIEST_FIRST)
    has_budget = task.page_limit < NO_PAGE_LIMIT
    size = ever_opened = runs = rows = 0
    link = segment.root
    if has_budget and not _fits_budget(task, scanner, query, link, 0):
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
        if has_budget and not _fits_budget(task, scanner, query, entry[LINK], entry[FIRST_RUN]):
            break
        link = entry[LINK]
        if link >= 0:
            continue
        if segment.file.reads_widely and segment.file.fetched:
            announce_entry(segment, entry, True)
        if task.peeked_rows and not runs and link == RUN:
            scanner.nearby.runs[0] = entry[FIRST_RUN]
            peek(task, scanner.cascade, scanner.nearby, query, subspan(scanner.nearby.runs, 0, 1))
        scanner.cascade.expected_run = entry[FIRST_RUN]
        scan_run(task, scanner, entry, members)
        runs, rows = runs + 1, rows + end - start
        finish_scans(task, scanner)
        if _is_time_to_measure(task, query, runs):
            measure_candidates(task, measurer, query)
        if task.sweeps:
            has_room = add_seed(seeds, member, number, slot)
            if not has_room or (rows >= task.seed_rows and query.reach.length < UNBOUNDED):
                measure_candidates(task, measurer, query)
                return False
    return True
