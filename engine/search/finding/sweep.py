"""Taking many queries through a tree's entries in file order, so that they share each read and each load.

A sweep is only as quick as its reaches are tight, so a short descent seeds each query first.
"""

from engine.kernels.bits import TILE_ROWS
from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import ALL_LANES, LANES, at_most, splat
from engine.kernels.scalars import lowest_one
from engine.kernels.spans import Floats, Ints, Longs, subspan
from engine.kernels.structs import Struct
from engine.pager.counter import NODE_PAGES, count_pages
from engine.pager.state import Cursor
from engine.search.admission import allowed_between, overlaps
from engine.search.finding.descent import ENTRIES_WORDS, bounds_for, copy_entries
from engine.search.finding.first_plane import RUNS_AHEAD
from engine.search.finding.runs import Scanner, finish_scans, scan_run
from engine.search.finding.seeds import Seeds, seeded_slots
from engine.search.finding.sharing import start_sharing, stop_sharing
from engine.search.measuring import Measurer
from engine.search.query import Queries
from engine.search.task import ANY, Task
from engine.segment.pages import announce_entry, check_entry, expect_node, node_pages, read_node, refuse_node
from engine.trees.nodes import END, FIRST_RUN, LINK, MAX_HEIGHT, START, entry_of

# Copying a row to screen it takes as long as screening it for this many queries.
_QUERIES_PER_COPY = 60
# A sweep gives way only after distances that are worth this share of screening every row.
_SHARE_TRIED = 0.08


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


@inline
def _needless_distances(measurer: Measurer) -> int:
    return measurer.distances - measurer.found.count


@inline
def _is_losing(task: Task, members: int, distances: int, position: int) -> bool:
    """Whether the distances up to this position show that screening the other rows would be quicker."""
    each, beyond_hits = task.screening_cost * (members + _QUERIES_PER_COPY), distances - members * task.k
    is_sure = beyond_hits > _SHARE_TRIED * each * allowed_between(task.filter, 0, task.segment.positions)
    return is_sure and beyond_hits > each * allowed_between(task.filter, 0, position)


@kernel
def run_sweep(task: Task, sweep: Sweep, scanner: Scanner, seeds: Seeds, count: int) -> int:
    """Search for the first `count` members. Returns the position from which rows are left to be screened."""
    segment, room, measurer = task.segment, len(scanner.queries), scanner.cascade.measurer
    everyone, distances_before, end = count, _needless_distances(measurer), segment.positions
    depth, link = -1, segment.root
    start_sharing(task, scanner.cascade, count * (len(segment.planes) > 0))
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
        distances = _needless_distances(measurer) - distances_before
        if task.screening_cost and _is_losing(task, everyone, distances, entry[START]):
            end = entry[START]
            break
        link = entry[LINK]
        entries, later = subspan(sweep.entries, depth * ENTRIES_WORDS, ENTRIES_WORDS), sweep.unvisited[depth]
        if link >= 0 and later:
            expect_node(segment, entry_of(entries, lowest_one(later))[LINK])
        if link < 0:
            later &= later - 1
            ahead = (
                entry_of(entries, lowest_one(later))[FIRST_RUN] if later else entry[FIRST_RUN] + RUNS_AHEAD
            )
            scanner.cascade.expected_run = ahead
            scan_run(task, scanner, entry, subspan(chosen, 0, count))
    finish_scans(task, scanner)
    stop_sharing(task, scanner.cascade)
    return end
