"""The middle of the cascade: scanning a run's sketches for the rows that are worth reading."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    ALL_LANES,
    LANES,
    Lanes,
    at_most,
    maximum,
    splat,
    store_ranked,
)
from engine.kernels.norms import length_of, reduced_length
from engine.kernels.scalars import count_ones, lesser
from engine.kernels.spans import Bytes, Ints, Longs, as_ints, part, prefetch
from engine.kernels.tiles import TILE_ROWS, WORDS_AHEAD, survivors_of_four, survivors_of_one
from engine.pager.counter import add_pages, bits_in_word
from engine.pager.reading import pages_under, read_pages
from engine.search.admission import allowed_bits, window_bits
from engine.search.reach import keep_upper_bounds
from engine.search.settle import settle_candidates, settle_identical, settle_range
from engine.search.state import (
    HITS,
    RUN_ROWS,
    SCAN_SURVIVORS,
    SKETCH_PAGES,
    SURVIVOR_BATCH,
    Query,
    Search,
)
from engine.search.survivors import refine_survivors
from engine.segment.reader import SegmentView
from engine.sketch.grid import grid_distances, grid_step, offsets_from
from engine.sketch.model import BITS, GRID, NO_SKETCH
from engine.sketch.space import UNBOUNDED
from engine.trees.nodes import END, FIRST_RUN, IDENTICAL, LINK, START

_GRID_BYTES_AHEAD = 1024


@inline
def run_offset(segment: SegmentView, run: int) -> int:
    return segment.regions.runs * segment.file.block_size + run * segment.model.shape.run_bytes


@inline
def _take_near(search: Search, query: Query, first: int, near: int, estimates: Lanes, error: float) -> None:
    """Make candidates of a group's near rows, and bring the reach down to what they promise."""
    query.counters[SCAN_SURVIVORS] += count_ones(near)
    if query.certain_reach > error:
        certain = near & at_most(estimates, splat(query.certain_reach - error))
        query.counters[HITS] += count_ones(certain)
        near &= ~certain
    lower_bounds = maximum(estimates - splat(error), splat(0.0))
    query.candidate_count += store_ranked(query.candidates, query.candidate_count, lower_bounds, first, near)
    if len(query.upper_bounds):
        keep_upper_bounds(search, query, estimates + splat(error), near)
    if query.candidate_count > len(query.candidates) - LANES:
        settle_candidates(search, query)


@inline
def _scan_grid(search: Search, query: Query, run: Bytes, start: int, end: int) -> None:
    shape = search.task.segment.model.shape
    for line in range(64, lesser(len(run), _GRID_BYTES_AHEAD), 64):
        prefetch(run, line)
    offsets, error = part(search.offsets, 0, shape.tree_axes), grid_step(shape, run) * shape.grid_error
    offsets_from(shape, run, query.point, search.offsets)
    limit = reduced_length(shape.norm, query.reach + error)
    for block in range(start, end, 64):
        admitted = allowed_bits(search.task, block, end) & window_bits(query, block)
        for first in range(block, lesser(block + 64, end), LANES):
            near = admitted >> (first - block) & ALL_LANES
            if near:
                reduced = grid_distances(shape, run, first - start, offsets, limit)
                near &= at_most(reduced, limit)
                if near:
                    _take_near(search, query, first, near, length_of(shape.norm, reduced), error)
                    limit = reduced_length(shape.norm, query.reach + error)


@inline
def note_survivors(masks: Longs, count: int, mask: int, slot: int, first: int) -> int:
    """Append a tile's survivors, with no branch on whether there are any."""
    masks[count], masks[count + 1] = mask, slot << 32 | first
    return count + 2 * (mask != 0)


@kernel
def scan_tile(
    search: Search, tile: Ints, first: int, allowed: int, slots: Ints, masks: Longs, count: int
) -> int:
    """Note each query's survivors in `masks`, from `count` on. Returns the new count."""
    probes, each, hamming = search.probes, search.probe_each, search.task.segment.model.shape.sketch == BITS
    for at in range(0, len(slots) & -4, 4):
        a, b, c, d = slots[at], slots[at + 1], slots[at + 2], slots[at + 3]
        four = survivors_of_four(hamming, tile, probes, a * each, b * each, c * each, d * each)
        count = note_survivors(masks, count, four[0] & allowed, a, first)
        count = note_survivors(masks, count, four[1] & allowed, b, first)
        count = note_survivors(masks, count, four[2] & allowed, c, first)
        count = note_survivors(masks, count, four[3] & allowed, d, first)
    for at in range(len(slots) & -4, len(slots)):
        one = survivors_of_one(hamming, tile, probes, slots[at] * each)
        count = note_survivors(masks, count, one & allowed, slots[at], first)
    return count


@inline
def tile_words(search: Search) -> int:
    return TILE_ROWS + search.task.segment.model.shape.coarse_bytes * (TILE_ROWS >> 2)


@inline
def _scan_tiles(search: Search, run: Ints, start: int, end: int, slots: Ints) -> None:
    words = tile_words(search)
    for first in range(start, end, TILE_ROWS):
        allowed = allowed_bits(search.task, first, end)
        if allowed:
            tile = part(run, ((first - start) >> 6) * words, words)
            # For a lone query, the scan itself asks for all but the biases.
            for line in range(0, TILE_ROWS if len(slots) < 4 else words, 16):
                prefetch(tile, line + WORDS_AHEAD)
            count = scan_tile(
                search, tile, first, allowed, slots, search.survivor_masks, search.survivor_mask_count
            )
            search.survivor_mask_count = count
            if count >= SURVIVOR_BATCH or (search.queries[slots[0]].reach == UNBOUNDED and not search.defers):
                refine_survivors(search)


@kernel
def count_scan(search: Search, first_page: int, last_page: int, rows: int, slots: Ints) -> None:
    """`read_pages` for a whole batch, which needs them checked only once."""
    queries = search.queries
    first = queries[slots[0]]
    first.counters[SKETCH_PAGES] += read_pages(search.task.segment.file, first.pages, first_page, last_page)
    for word in range(first_page >> 6, (last_page >> 6) + 1):
        bits = bits_in_word(word, first_page, last_page)
        for index in range(len(slots)):
            query = queries[slots[index]]
            counters = query.counters
            counters[SKETCH_PAGES] += add_pages(query.pages, word, bits)
            counters[RUN_ROWS] += rows
        rows = 0


@kernel
def scan_run(search: Search, entry: Ints, slots: Ints) -> None:
    """Look through an entry that has no child, for the queries in these slots."""
    segment, start, end = search.task.segment, entry[START], entry[END]
    shape, offset = segment.model.shape, run_offset(search.task.segment, entry[FIRST_RUN])
    first_page, last_page = pages_under(segment.file, offset, shape.run_bytes)
    run = part(segment.file.data, offset, shape.run_bytes)
    if shape.sketch > GRID and entry[LINK] != IDENTICAL:
        count_scan(search, first_page, last_page, end - start, slots)
        _scan_tiles(search, as_ints(run), start, end, slots)
        return
    is_sketched = shape.sketch != NO_SKETCH
    for index in range(len(slots)):
        query = search.queries[slots[index]]
        query.counters[RUN_ROWS] += end - start
        if entry[LINK] == IDENTICAL:
            settle_identical(search, query, start, end, segment.positions if is_sketched else end)
        elif not is_sketched:
            settle_range(search, query, start, end)
        else:
            query.counters[SKETCH_PAGES] += read_pages(segment.file, query.pages, first_page, last_page)
            _scan_grid(search, query, run, start, end)
