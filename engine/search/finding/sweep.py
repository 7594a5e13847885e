"""Taking many queries through a tree's entries in file order, so that they share each read and each load.

A sweep is only as quick as its reaches are tight, so a short descent seeds each query first.
"""

from engine.kernels.compiler import kernel
from engine.kernels.lanes import ALL_LANES, LANES, at_most, splat
from engine.kernels.scalars import lowest_one
from engine.kernels.spans import Floats, Ints, Longs, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import TILE_ROWS
from engine.pager.counter import NODE_PAGES, count_pages
from engine.pager.state import Cursor
from engine.search.admission import allowed_between, overlaps
from engine.search.finding.descent import ENTRIES_WORDS, bounds_for, copy_entries
from engine.search.finding.packing import Packer, runs_worth_packing, scan_packed_runs
from engine.search.finding.runs import Scanner, has_tiles, scan_run
from engine.search.finding.seeds import Seeds, seeded_slots
from engine.search.finding.survivors import refine_survivors
from engine.search.query import Queries
from engine.search.task import ANY, Task
from engine.segment.pages import announce_entry, check_entry, node_pages, read_node, refuse_node
from engine.trees.nodes import END, LINK, MAX_HEIGHT, START, entry_of


class Sweep(Struct):
    """Its spans have an equal share for each level of the tree."""

    entries: Floats
    members: Ints
    """Those that visit the level's node."""
    masks: Ints
    """For each of them, a bit per entry that it must visit."""
    counts: Longs
    unvisited: Longs
    cursor: Cursor
    packer: Packer


@kernel
def _open(
    task: Task,
    sweep: Sweep,
    queries: Queries,
    seeds: Seeds,
    number: int,
    depth: int,
    members: Ints,
    masks: Ints,
) -> int:
    """Fill in a level's entries and masks. Returns the entries that any member must visit."""
    segment, wanted = task.segment, 0
    node = read_node(segment, queries[members[0]].tally, sweep.cursor, number)
    first_page, last_page = node_pages(segment, number)
    copy_entries(node, subspan(sweep.entries, depth * ENTRIES_WORDS, ENTRIES_WORDS))
    for index in range(len(members)):
        query = queries[members[index]]
        count_pages(query.tally, NODE_PAGES, first_page, last_page)
        mask = at_most(bounds_for(task, node, query), splat(query.reach.length))
        mask &= ~seeded_slots(seeds, members[index], number)
        if query.window.end - query.window.start < segment.positions or task.goal == ANY:
            for slot in range(LANES):
                entry = entry_of(node, slot)
                mask &= ~((not overlaps(query.window, entry[START], entry[END])) << slot)
        masks[index] = mask
        wanted |= mask
    for slot in range(LANES):
        entry = entry_of(node, slot)
        if wanted >> slot & 1:
            check_entry(segment, number, entry)
            allowed = allowed_between(task.filter, entry[START], entry[END])
            if not allowed:
                wanted ^= 1 << slot
            elif segment.file.fetched:
                # With less than a row allowed per tile, most of a subtree's sketches will be skipped.
                announce_entry(segment, entry, allowed * TILE_ROWS > entry[END] - entry[START])
    return wanted


@kernel
def run_sweep(task: Task, sweep: Sweep, scanner: Scanner, seeds: Seeds, count: int) -> None:
    """Finish the search for the first `count` members."""
    segment, room = task.segment, len(scanner.queries)
    depth, link = -1, segment.root
    while link >= 0 or depth >= 0:
        if link >= 0:
            depth += 1
            if depth + 1 >= MAX_HEIGHT:
                refuse_node(segment, link)
            members, masks = (
                subspan(sweep.members, depth * room, count),
                subspan(sweep.masks, depth * room, count),
            )
            wanted = _open(task, sweep, scanner.queries, seeds, link, depth, members, masks)
            if len(task.filter.allowed) and has_tiles(segment.model.shape):
                entries = subspan(sweep.entries, depth * ENTRIES_WORDS, ENTRIES_WORDS)
                packed = runs_worth_packing(task, entries, wanted, count)
                if packed:
                    scan_packed_runs(task, sweep.packer, scanner, entries, packed, members, masks)
                    wanted ^= packed
            sweep.unvisited[depth], sweep.counts[depth], link = wanted, count, -1
        if not sweep.unvisited[depth] & ALL_LANES:
            depth -= 1
            continue
        slot = lowest_one(sweep.unvisited[depth])
        sweep.unvisited[depth] ^= 1 << slot
        members, masks = subspan(sweep.members, depth * room, room), subspan(sweep.masks, depth * room, room)
        chosen, count = subspan(sweep.members, (depth + 1) * room, room), 0
        for index in range(sweep.counts[depth]):
            chosen[count] = members[index]
            count += masks[index] >> slot & 1
        entry = entry_of(subspan(sweep.entries, depth * ENTRIES_WORDS, ENTRIES_WORDS), slot)
        link = entry[LINK]
        if link < 0:
            scan_run(task, scanner, entry, subspan(chosen, 0, count))
    refine_survivors(task, scanner.refiner)
