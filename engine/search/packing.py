"""A batch under a thin filter: the allowed rows of a node's runs are packed into full tiles to scan."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import low_ones, lowest_one, payload_of, quotient
from engine.kernels.spans import Floats, Ints, as_ints, part
from engine.kernels.tiles import TILE_ROWS
from engine.pager.reading import check_pages, pages_under
from engine.search.admission import allowed_between, allowed_bits
from engine.search.runs import count_scan, note_survivors, run_offset, scan_tile, tile_words
from engine.search.state import SURVIVOR_BATCH, Search
from engine.search.survivors import refine_survivors
from engine.trees.nodes import END, FIRST_RUN, LINK, RUN, START, entry_of

# Copying a row takes about as long as scanning it for this many queries.
_SCANS_PER_COPY = 12


@inline
def runs_worth_packing(search: Search, node: Floats, wanted: int, queries: int) -> int:
    """Of the wanted entries, all that are runs, or none."""
    runs = rows = allowed = 0
    while wanted:
        entry = entry_of(node, lowest_one(wanted))
        if entry[LINK] == RUN:
            runs |= wanted & -wanted
            rows += entry[END] - entry[START]
            allowed += allowed_between(search.task, entry[START], entry[END])
        wanted &= wanted - 1
    return runs if 2 * allowed <= rows and queries * (rows - allowed) >= _SCANS_PER_COPY * allowed else 0


@kernel
def _scan_packed(search: Search, rows: int, start: int, end: int, slots: Ints) -> None:
    """Scan the packed tile, whose rows came from these bytes of the file, for the queries that want any."""
    sources, wanted, chosen, count = search.packed_sources, search.entries_wanted, search.packed_slots, 0
    entries = low_ones((sources[rows - 1] >> 32) + 1) & ~low_ones(sources[0] >> 32)
    for index in range(len(slots)):
        chosen[count] = slots[index]
        count += wanted[slots[index]] & entries != 0
    first_page, last_page = pages_under(search.task.segment.file, start, end - start)
    chosen, covered = part(chosen, 0, count), payload_of(sources[rows - 1]) - payload_of(sources[0]) + 1
    count_scan(search, first_page, last_page, covered, chosen)
    tile, masks = part(search.packed_tile, 0, tile_words(search)), search.packed_masks
    for index in range(0, scan_tile(search, tile, 0, low_ones(rows), chosen, masks, 0), 2):
        mask, slot = masks[index], masks[index + 1] >> 32
        while mask:
            source = sources[lowest_one(mask)]
            mask &= mask - 1
            # A query may have ruled this run out, or scanned it already as a seed.
            is_wanted = wanted[slot] >> (source >> 32) & 1
            search.survivor_mask_count = note_survivors(
                search.survivor_masks, search.survivor_mask_count, is_wanted, slot, payload_of(source)
            )
            if search.survivor_mask_count >= SURVIVOR_BATCH:
                refine_survivors(search)


@kernel
def scan_packed_runs(search: Search, node: Floats, runs: int, slots: Ints, masks: Ints) -> None:
    """`runs` has a bit per entry to scan, and `masks` a bit per entry that each query wants."""
    segment, words, rows, start, end = search.task.segment, tile_words(search), 0, 0, 0
    for index in range(len(slots)):
        search.entries_wanted[slots[index]] = masks[index]
    while runs:
        number = lowest_one(runs)
        runs &= runs - 1
        entry = entry_of(node, number)
        for first in range(entry[START], entry[END], TILE_ROWS):
            offset = (
                run_offset(segment, entry[FIRST_RUN]) + quotient(first - entry[START], TILE_ROWS) * 4 * words
            )
            tile = as_ints(part(segment.file.data, offset, 4 * words))
            allowed = allowed_bits(search.task, first, entry[END])
            if allowed:
                first_page, last_page = pages_under(segment.file, offset, 4 * words)
                check_pages(segment.file, first_page, last_page)
            while allowed:
                row = lowest_one(allowed)
                allowed &= allowed - 1
                for line in range(0, words, TILE_ROWS):
                    search.packed_tile[line + rows] = tile[line + row]
                search.packed_sources[rows] = number << 32 | first + row
                start, end, rows = start if rows else offset, offset + 4 * words, rows + 1
                if rows == TILE_ROWS:
                    _scan_packed(search, rows, start, end, slots)
                    rows = 0
        # A tile's pages are counted as one range, so it takes rows from neighbouring runs only.
        if rows and not runs >> (number + 1) & 1:
            _scan_packed(search, rows, start, end, slots)
            rows = 0
