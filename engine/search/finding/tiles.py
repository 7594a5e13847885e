"""Scanning a run's tiles of bits, and measuring the rows that survive.

They wait until there are a few hundred, so that their reads overlap, from memory or from the device.
"""

from engine.kernels.bits import TILE_ROWS, WORDS_AHEAD, bit_survivors_of_four, bit_survivors_of_one
from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import count_ones, lowest_one, payload_of
from engine.kernels.spans import Ints, Longs, prefetch, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import CACHE_LINE, announce
from engine.search.admission import allowed_bits, window_bits
from engine.search.measuring import Measurer, measure
from engine.search.query import Queries
from engine.search.task import CANDIDATES, SCAN_SURVIVORS, Task
from engine.segment.pages import expect_row, leaf_page
from engine.sketch.space import UNBOUNDED

# Enough reads to keep a device or the memory busy. More would only let the reach go stale.
SURVIVORS_AT_ONCE = 256
# Rows that are measured in file order are near each other, so few need be on their way.
_ROWS_AHEAD = 4


class TileScan(Struct):
    queries: Queries
    probes: Ints
    """The codes of every member's probe, `probe_words` apart."""
    probe_words: int
    masks: Longs
    """Pairs of words: a bit for each of a tile's survivors, and member << 32 | the tile's first position."""
    mask_words: int
    survivors: Longs
    """As member << 32 | position."""


@inline
def _note_survivors(masks: Longs, words: int, mask: int, member: int, first: int) -> int:
    """Append a tile's survivors, with no branch on whether there are any. Returns the new length."""
    masks[words], masks[words + 1] = mask, member << 32 | first
    return words + 2 * (mask != 0)


@inline
def _measure_listed(task: Task, scan: TileScan, measurer: Measurer, count: int) -> None:
    for index in range(-_ROWS_AHEAD, count):
        if index + _ROWS_AHEAD < count:
            expect_row(task.segment, payload_of(scan.survivors[index + _ROWS_AHEAD]))
        if index >= 0:
            query = scan.queries[scan.survivors[index] >> 32]
            query.tally.counters[CANDIDATES] += 1
            measure(task, measurer, query, payload_of(scan.survivors[index]), task.segment.positions)


@kernel
def measure_survivors(task: Task, scan: TileScan, measurer: Measurer) -> None:
    segment, masks, survivors, count = task.segment, scan.masks, scan.survivors, 0
    for index in range(0, scan.mask_words, 2):
        query, first = scan.queries[masks[index + 1] >> 32], masks[index + 1]
        mask = masks[index] & window_bits(query.window, payload_of(first))
        query.tally.counters[SCAN_SURVIVORS] += count_ones(mask)
        while mask:
            survivors[count], mask = first + lowest_one(mask), mask & mask - 1
            if segment.file.fetched:
                leaf = leaf_page(segment, payload_of(survivors[count]))
                announce(segment.file, leaf, leaf)
            count += 1
        if count >= SURVIVORS_AT_ONCE or index + 2 == scan.mask_words:
            _measure_listed(task, scan, measurer, count)
            count = 0
    scan.mask_words = 0


@inline
def _scan_tile(scan: TileScan, tile: Ints, first: int, allowed: int, members: Ints) -> None:
    probes, each, masks, words = scan.probes, scan.probe_words, scan.masks, scan.mask_words
    for at in range(0, len(members) & -4, 4):
        a, b, c, d = members[at], members[at + 1], members[at + 2], members[at + 3]
        four = bit_survivors_of_four(tile, probes, a * each, b * each, c * each, d * each)
        words = _note_survivors(masks, words, four[0] & allowed, a, first)
        words = _note_survivors(masks, words, four[1] & allowed, b, first)
        words = _note_survivors(masks, words, four[2] & allowed, c, first)
        words = _note_survivors(masks, words, four[3] & allowed, d, first)
    for at in range(len(members) & -4, len(members)):
        one = bit_survivors_of_one(tile, probes, members[at] * each)
        words = _note_survivors(masks, words, one & allowed, members[at], first)
    scan.mask_words = words


@kernel
def scan_tiles(
    task: Task, scan: TileScan, measurer: Measurer, run: Ints, start: int, end: int, members: Ints
) -> None:
    """`measure_survivors` must follow, sooner or later."""
    words = TILE_ROWS + task.segment.model.shape.tile_bytes * (TILE_ROWS >> 2)
    for first in range(start, end, TILE_ROWS):
        allowed = allowed_bits(task.filter, first, end)
        if allowed:
            tile = subspan(run, ((first - start) >> 6) * words, words)
            # For a lone query, the scan itself asks for all but the counts.
            for line in range(0, TILE_ROWS if len(members) < 4 else words, CACHE_LINE >> 2):
                prefetch(tile, line + WORDS_AHEAD)
            _scan_tile(scan, tile, first, allowed, members)
            if scan.mask_words >= SURVIVORS_AT_ONCE or scan.queries[members[0]].reach.length == UNBOUNDED:
                measure_survivors(task, scan, measurer)
