"""A batch under a thin filter: the allowed rows of a node's runs are packed into full tiles to scan."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import low_ones, lowest_one, payload_of, quotient
from engine.kernels.spans import Floats, Ints, Longs, as_ints, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import TILE_ROWS
from engine.pager.reading import read
from engine.pager.state import pages_under
from engine.search.admission import allowed_between, allowed_bits
from engine.search.finding.runs import Scanner, scan_tile, share_scan, tile_words
from engine.search.finding.survivors import add_survivor
from engine.search.task import Task
from engine.search.watch import note_work
from engine.segment.pages import run_offset
from engine.sketch.model import BITS
from engine.trees.nodes import END, FIRST_RUN, LINK, RUN, START, entry_of

# Copying a row takes about as long as scanning it for this many queries.
_SCANS_PER_COPY = 12


class Packer(Struct):
    tile: Ints
    sources: Longs
    """For each row of the tile: its entry's slot << 32 | its position."""
    wanted: Ints
    """For each member, a bit per entry."""
    members: Ints
    masks: Longs


@inline
def runs_worth_packing(task: Task, entries: Floats, wanted: int, queries: int) -> int:
    """Of the wanted entries, all that are runs, or none."""
    runs = rows = allowed = 0
    while wanted:
        entry = entry_of(entries, lowest_one(wanted))
        if entry[LINK] == RUN:
            runs |= wanted & -wanted
            rows += entry[END] - entry[START]
            allowed += allowed_between(task.filter, entry[START], entry[END])
        wanted &= wanted - 1
    return runs if 2 * allowed <= rows and queries * (rows - allowed) >= _SCANS_PER_COPY * allowed else 0


@kernel
def _scan_packed(
    task: Task, packer: Packer, scanner: Scanner, rows: int, start: int, end: int, members: Ints
) -> None:
    """Scan the packed tile, whose rows came from these bytes of the file, for the members that want any."""
    shape, sources, wanted, count = task.segment.model.shape, packer.sources, packer.wanted, 0
    slots = low_ones((sources[rows - 1] >> 32) + 1) & ~low_ones(sources[0] >> 32)
    for index in range(len(members)):
        packer.members[count] = members[index]
        count += wanted[members[index]] & slots != 0
    chosen, tile, masks = (
        subspan(packer.members, 0, count),
        subspan(packer.tile, 0, tile_words(shape)),
        packer.masks,
    )
    first_page, last_page = pages_under(task.segment.file, start, end - start)
    covered = payload_of(sources[rows - 1]) - payload_of(sources[0]) + 1
    share_scan(scanner.queries, chosen, first_page, last_page, covered)
    note_work(scanner.refiner.measurer.watch, task.segment.file, 4 * len(tile) * count)
    words = scan_tile(scanner, shape.sketch == BITS, tile, 0, low_ones(rows), chosen, masks, 0)
    for index in range(0, words, 2):
        mask, member = masks[index], masks[index + 1] >> 32
        while mask:
            source = sources[lowest_one(mask)]
            mask &= mask - 1
            # A query may have ruled this run out, or scanned it already as a seed.
            add_survivor(
                task, scanner.refiner, wanted[member] >> (source >> 32) & 1, member, payload_of(source)
            )


@kernel
def scan_packed_runs(
    task: Task, packer: Packer, scanner: Scanner, entries: Floats, runs: int, members: Ints, masks: Ints
) -> None:
    """`runs` has a bit per entry to scan, and `masks` a bit per entry that each member wants."""
    segment, words, rows, start, end = task.segment, tile_words(task.segment.model.shape), 0, 0, 0
    for index in range(len(members)):
        packer.wanted[members[index]] = masks[index]
    while runs:
        slot, reader = lowest_one(runs), 0
        runs &= runs - 1
        while not masks[reader] >> slot & 1:
            reader += 1
        entry, tally = entry_of(entries, slot), scanner.queries[members[reader]].tally
        for first in range(entry[START], entry[END], TILE_ROWS):
            allowed = allowed_bits(task.filter, first, entry[END])
            if not allowed:
                continue
            offset = (
                run_offset(segment, entry[FIRST_RUN]) + quotient(first - entry[START], TILE_ROWS) * 4 * words
            )
            tile = as_ints(read(segment.file, tally, scanner.cursor, offset, 4 * words))
            while allowed:
                row = lowest_one(allowed)
                allowed &= allowed - 1
                for line in range(0, words, TILE_ROWS):
                    packer.tile[line + rows] = tile[line + row]
                packer.sources[rows] = slot << 32 | first + row
                start, end, rows = start if rows else offset, offset + 4 * words, rows + 1
                if rows == TILE_ROWS:
                    _scan_packed(task, packer, scanner, rows, start, end, members)
                    rows = 0
        # A tile's pages are counted as one range, so it takes rows from neighbouring runs only.
        if rows and not runs >> (slot + 1) & 1:
            _scan_packed(task, packer, scanner, rows, start, end, members)
            rows = 0
