"""Two ways through a tree. Both skip an entry only if its lower bound is beyond the query's reach.

`descend` takes one query through the entries in a strategy's order. `sweep` takes many through
them in file order, so that they share each read and each load. A sweep is only as quick as its
reaches are tight, so a short descent seeds each query first.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.heaps import push, sink
from engine.kernels.lanes import (
    ALL_LANES,
    LANES,
    at_most,
    lane,
    least_lane,
    load,
    only,
    splat,
    store,
)
from engine.kernels.scalars import count_ones, lowest_one, payload_of, rank_of, ranked
from engine.kernels.spans import Ints, part
from engine.kernels.tiles import TILE_ROWS
from engine.search.admission import allowed_between, overlaps_window
from engine.search.budgets import defer_survivors, finish_deferred, fits_budget
from engine.search.nodes import (
    announce_entry,
    centre_distances,
    check_entry,
    lower_bounds,
    node_at,
    read_node,
    refuse_node,
)
from engine.search.packing import runs_worth_packing, scan_packed_runs
from engine.search.runs import scan_run
from engine.search.settle import settle_candidates
from engine.search.state import MOST_SEEDS, NEAREST, NO_PAGE_LIMIT, Query, Search
from engine.search.strategies import (
    ADS,
    BEST_FIRST,
    LIKELIEST_FIRST,
    MDS,
    ODS,
    expected_distances,
    likely_distances,
)
from engine.search.survivors import refine_survivors
from engine.sketch.model import GRID
from engine.sketch.space import UNBOUNDED
from engine.trees.nodes import END, FIRST_RUN, LINK, MAX_HEIGHT, START, entry_of

_BOUNDS, _KEYS, FRONTIER_WORDS = 0, LANES, 2 * LANES


@inline
def _open(search: Search, query: Query, strategy: int, number: int, at: int) -> None:
    """Put a node's bounds, and the keys that order its entries, at this place of the frontier."""
    segment = search.task.segment
    if at >= len(search.opened):  # only a cycle of links gets here
        refuse_node(segment, number)
    node = read_node(segment, query, number)
    keys = bounds = lower_bounds(segment, node, query)
    if strategy > MDS:
        keys = centre_distances(segment, node, query)
        if strategy == ODS:
            keys = expected_distances(segment.nodes, node, keys, search.task.k)
        elif strategy != ADS:
            keys = likely_distances(segment.nodes, node, keys, bounds)
    elif count_ones(at_most(bounds, splat(0.0))) > 1:
        # Inside several entries, the bounds say nothing; a poor first choice would loosen the reach for long.
        keys = only(
            centre_distances(segment, node, query) * splat(2.0**-30), at_most(bounds, splat(0.0)), bounds
        )
    store(search.frontier, at * FRONTIER_WORDS + _BOUNDS, bounds)
    store(search.frontier, at * FRONTIER_WORDS + _KEYS, keys)
    search.opened[at] = number << LANES | ALL_LANES
    if segment.file.newly_checked and query.reach < UNBOUNDED and strategy != LIKELIEST_FIRST:
        near = at_most(bounds, splat(query.reach))
        while near:
            announce_entry(segment, entry_of(node, lowest_one(near)), False)
            near &= near - 1


@kernel
def descend(search: Search, slots: Ints, strategy: int, enough_rows: int) -> bool:
    """Search for the one query in `slots`, or only until it has scanned enough. True if it is done."""
    task, segment, query = search.task, search.task.segment, search.queries[slots[0]]
    opened, heap = search.opened, search.frontier_heap
    uses_heap = (strategy == BEST_FIRST) | (strategy == LIKELIEST_FIRST)
    has_budget = task.page_limit < NO_PAGE_LIMIT
    size = ever_opened = runs = rows = 0
    link = segment.root
    if has_budget and not fits_budget(search, slots[0], link, 0):
        return True
    while link >= 0 or size:
        if link >= 0:
            at = ever_opened if uses_heap else size
            _open(search, query, strategy, link, at)
            if uses_heap:
                push(heap, size, ranked(0.0, at))
            size, ever_opened, link = size + 1, ever_opened + 1, -1
        at = payload_of(heap[0]) if uses_heap else size - 1
        left = opened[at] & at_most(load(search.frontier, at * FRONTIER_WORDS + _BOUNDS), splat(query.reach))
        if not left:
            size -= 1
            if uses_heap:
                sink(heap, size, 0, heap[size])
            continue
        keys = load(search.frontier, at * FRONTIER_WORDS + _KEYS)
        slot = least_lane(only(keys, left, splat(math.inf)))
        if uses_heap and lane(keys, slot) > rank_of(heap[0]):
            # A node waits in the heap under the key of the last entry taken from it.
            sink(heap, size, 0, ranked(lane(keys, slot), at))
            continue
        opened[at] ^= 1 << slot
        number = opened[at] >> LANES
        entry = entry_of(node_at(segment, number), slot)
        check_entry(segment, number, entry)
        start, end = entry[START], entry[END]
        if not overlaps_window(query, start, end) or not allowed_between(task, start, end):
            continue
        if has_budget and not fits_budget(search, slots[0], entry[LINK], entry[FIRST_RUN]):
            break
        link = entry[LINK]
        if link >= 0:
            continue
        if segment.file.reads_widely and segment.file.newly_checked:
            announce_entry(segment, entry, True)
        scan_run(search, entry, slots)
        runs, rows = runs + 1, rows + end - start
        if search.defers:
            defer_survivors(search, slots[0], entry, runs)
            continue
        if search.survivor_mask_count:
            refine_survivors(search)
        # The first run gives a reach. Fine bounds then keep candidates few enough to wait and be
        # ruled out unread; without them, settling after 2, 4, 8... runs keeps the reach up.
        is_due = runs == 1 if segment.model.shape.fine_bytes else runs & (runs - 1) == 0
        is_due &= (task.goal == NEAREST) & (len(query.upper_bounds) == 0)
        is_due |= (query.reach == UNBOUNDED) & (query.candidate_count >= task.k) & (task.goal == NEAREST)
        if query.candidate_count and (is_due or (has_budget and query.reserve <= 2)):
            settle_candidates(search, query)
        if enough_rows >= 0:
            query.seeds[query.seed_count] = number * LANES + slot
            query.seed_count += 1
            query.seeded_nodes |= 1 << (number & 63)
            if query.seed_count == MOST_SEEDS or (rows >= enough_rows and query.reach < UNBOUNDED):
                settle_candidates(search, query)
                return False
    if search.defers:
        finish_deferred(search, slots[0])
    return True


@kernel
def _wanted_entries(search: Search, number: int, slots: Ints, masks: Ints) -> int:
    """For each query, a bit per entry that it must visit. Returns the entries that any must."""
    task, segment, wanted = search.task, search.task.segment, 0
    node = node_at(segment, number)
    for index in range(len(slots)):
        query = search.queries[slots[index]]
        read_node(segment, query, number)
        mask = at_most(lower_bounds(segment, node, query), splat(query.reach))
        for seed in range(query.seed_count * (query.seeded_nodes >> (number & 63) & 1)):
            mask &= ~((query.seeds[seed] >> 4 == number) << (query.seeds[seed] & 15))
        if len(search.windows):
            for slot in range(LANES):
                entry = entry_of(node, slot)
                mask &= ~((not overlaps_window(query, entry[START], entry[END])) << slot)
        masks[index] = mask
        wanted |= mask
    for slot in range(LANES):
        entry = entry_of(node, slot)
        if wanted >> slot & 1:
            check_entry(segment, number, entry)
            allowed = allowed_between(task, entry[START], entry[END])
            if not allowed:
                wanted ^= 1 << slot
            elif segment.file.newly_checked:
                # With less than a row allowed per tile, most of a subtree's sketches will be skipped.
                announce_entry(segment, entry, allowed * TILE_ROWS > entry[END] - entry[START])
    return wanted


@kernel
def sweep(search: Search, count: int) -> None:
    """Finish the search for the first `count` slots in `slot_lists`."""
    segment, levels, room = search.task.segment, search.levels, len(search.queries)
    depth, link = -1, segment.root
    while link >= 0 or depth >= 0:
        if link >= 0:
            depth += 1
            if depth + 1 >= MAX_HEIGHT:
                refuse_node(segment, link)
            slots = part(search.slot_lists, depth * room, count)
            masks = part(search.slot_masks, depth * room, count)
            wanted = _wanted_entries(search, link, slots, masks)
            if len(search.task.allowed) and segment.model.shape.sketch > GRID:
                packed = runs_worth_packing(search, node_at(segment, link), wanted, count)
                if packed:
                    scan_packed_runs(search, node_at(segment, link), packed, slots, masks)
                    wanted ^= packed
            levels[2 * depth] = link << LANES | wanted
            levels[2 * depth + 1], link = count, -1
        if not levels[2 * depth] & ALL_LANES:
            depth -= 1
            continue
        slot = lowest_one(levels[2 * depth])
        levels[2 * depth] ^= 1 << slot
        slots = part(search.slot_lists, depth * room, room)
        masks = part(search.slot_masks, depth * room, room)
        chosen, count = part(search.slot_lists, (depth + 1) * room, room), 0
        for index in range(levels[2 * depth + 1]):
            chosen[count] = slots[index]
            count += masks[index] >> slot & 1
        entry = entry_of(node_at(segment, levels[2 * depth] >> LANES), slot)
        link = entry[LINK]
        if link < 0:
            scan_run(search, entry, part(chosen, 0, count))
    refine_survivors(search)
