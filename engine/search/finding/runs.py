"""The middle of the cascade: scanning a run's sketches for the rows that are worth reading."""

from engine.kernels.bits import bit_survivors_of_four, bit_survivors_of_one
from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import ALL_LANES, LANES, Lanes, at_most, maximum, splat, store_ranked
from engine.kernels.norms import length_of, reduced_length
from engine.kernels.scalars import count_ones, lesser
from engine.kernels.spans import Bytes, Floats, Ints, Longs, as_ints, prefetch, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import TILE_ROWS, WORDS_AHEAD, survivors_of_four, survivors_of_one
from engine.pager.ahead import CACHE_LINE
from engine.pager.counter import SKETCH_PAGES, bits_in_word, count_word_in_order
from engine.pager.state import Cursor
from engine.search.admission import allowed_bits, window_bits
from engine.search.finding.survivors import SURVIVORS_AT_ONCE, Refiner, note_survivors, refine_survivors
from engine.search.measuring import Measurer, measure_candidates, measure_copies, measure_leaf
from engine.search.query import Queries, Query
from engine.search.reach import keep_upper_bounds
from engine.search.task import HITS, RUN_ROWS, SCAN_SURVIVORS, Task
from engine.search.watch import note_work
from engine.segment.pages import read_run, run_pages
from engine.sketch.grid import grid_distances, grid_step, offsets_from
from engine.sketch.model import BITS, GRID, NO_SKETCH, PRINCIPAL, Shape
from engine.sketch.space import UNBOUNDED
from engine.trees.nodes import END, FIRST_RUN, IDENTICAL, LINK, START

# The CPU's own prefetcher takes over from here.
_GRID_BYTES_AHEAD = 1024


class Scanner(Struct):
    refiner: Refiner
    queries: Queries
    probes: Ints
    """The codes of every member's probe, `probe_words` apart."""
    probe_words: int
    offsets: Floats
    """From a query to a grid's lows."""
    cursor: Cursor
    run: Bytes
    """The tiles that were scanned last."""


@inline
def has_tiles(shape: Shape) -> bool:
    return (shape.sketch == PRINCIPAL) | (shape.sketch == BITS)


@inline
def tile_words(shape: Shape) -> int:
    return TILE_ROWS + shape.coarse_bytes * (TILE_ROWS >> 2)


@inline
def _take_near(
    task: Task, measurer: Measurer, query: Query, first: int, near: int, estimates: Lanes, error: float
) -> None:
    """Make candidates of a group's near rows, and bring the reach down to what they promise."""
    counters, reach = query.tally.counters, query.reach
    counters[SCAN_SURVIVORS] += count_ones(near)
    if reach.certain > error:
        certain = near & at_most(estimates, splat(reach.certain - error))
        counters[HITS] += count_ones(certain)
        near &= ~certain
    lower_bounds = maximum(estimates - splat(error), splat(0.0))
    query.candidate_count += store_ranked(query.candidates, query.candidate_count, lower_bounds, first, near)
    if len(reach.upper_bounds):
        keep_upper_bounds(reach, task.segment.model.shape, task.k, estimates + splat(error), near)
    if query.candidate_count > len(query.candidates) - LANES:
        measure_candidates(task, measurer, query)


@inline
def _scan_grid(task: Task, scanner: Scanner, query: Query, run: Bytes, start: int, end: int) -> None:
    shape = task.segment.model.shape
    for line in range(CACHE_LINE, lesser(len(run), _GRID_BYTES_AHEAD), CACHE_LINE):
        prefetch(run, line)
    offsets, error = subspan(scanner.offsets, 0, shape.tree_axes), grid_step(shape, run) * shape.grid_error
    offsets_from(shape, run, query.probe.point, scanner.offsets)
    limit = reduced_length(shape.norm, query.reach.length + error)
    for tile in range(start, end, TILE_ROWS):
        admitted = allowed_bits(task.filter, tile, end) & window_bits(query.window, tile)
        for first in range(tile, lesser(tile + TILE_ROWS, end), LANES):
            near = admitted >> (first - tile) & ALL_LANES
            if near:
                reduced = grid_distances(shape, run, first - start, offsets, limit)
                near &= at_most(reduced, limit)
                if near:
                    estimates = length_of(shape.norm, reduced)
                    _take_near(task, scanner.refiner.measurer, query, first, near, estimates, error)
                    limit = reduced_length(shape.norm, query.reach.length + error)


@kernel
def scan_tile(
    scanner: Scanner,
    is_bits: bool,
    tile: Ints,
    first: int,
    allowed: int,
    members: Ints,
    masks: Longs,
    words: int,
) -> int:
    """Note each member's survivors in `masks`, from `words` on. Returns the new length."""
    probes, each = scanner.probes, scanner.probe_words
    for at in range(0, len(members) & -4, 4):
        a, b, c, d = members[at], members[at + 1], members[at + 2], members[at + 3]
        if is_bits:
            four = bit_survivors_of_four(tile, probes, a * each, b * each, c * each, d * each)
        else:
            four = survivors_of_four(tile, probes, a * each, b * each, c * each, d * each)
        words = note_survivors(masks, words, four[0] & allowed, a, first)
        words = note_survivors(masks, words, four[1] & allowed, b, first)
        words = note_survivors(masks, words, four[2] & allowed, c, first)
        words = note_survivors(masks, words, four[3] & allowed, d, first)
    for at in range(len(members) & -4, len(members)):
        start = members[at] * each
        one = bit_survivors_of_one(tile, probes, start) if is_bits else survivors_of_one(tile, probes, start)
        words = note_survivors(masks, words, one & allowed, members[at], first)
    return words


@inline
def _scan_tiles(task: Task, scanner: Scanner, run: Ints, start: int, end: int, members: Ints) -> None:
    shape, refiner = task.segment.model.shape, scanner.refiner
    words = tile_words(shape)
    for first in range(start, end, TILE_ROWS):
        allowed = allowed_bits(task.filter, first, end)
        if allowed:
            tile = subspan(run, ((first - start) >> 6) * words, words)
            # For a lone query, the scan itself asks for all but the biases.
            for line in range(0, TILE_ROWS if len(members) < 4 else words, CACHE_LINE >> 2):
                prefetch(tile, line + WORDS_AHEAD)
            refiner.mask_words = scan_tile(
                scanner,
                shape.sketch == BITS,
                tile,
                first,
                allowed,
                members,
                refiner.masks,
                refiner.mask_words,
            )
            needs_reach = scanner.queries[members[0]].reach.length == UNBOUNDED and not task.defers
            if refiner.mask_words >= SURVIVORS_AT_ONCE or needs_reach:
                refine_survivors(task, refiner)


@kernel
def share_scan(queries: Queries, members: Ints, first_page: int, last_page: int, rows: int) -> None:
    """Count, for each of these members, sketches that were read once for all."""
    for word in range(first_page >> 6, (last_page >> 6) + 1):
        bits = bits_in_word(word, first_page, last_page)
        for index in range(len(members)):
            tally = queries[members[index]].tally
            count_word_in_order(tally, SKETCH_PAGES, word, bits)
            tally.counters[RUN_ROWS] += rows
        rows = 0


@kernel
def scan_run(task: Task, scanner: Scanner, entry: Ints, members: Ints) -> None:
    """Look through an entry that has no child, for these members."""
    segment, measurer, start, end = task.segment, scanner.refiner.measurer, entry[START], entry[END]
    shape = segment.model.shape
    note_work(measurer.watch, segment.file, shape.run_bytes * len(members))
    if has_tiles(shape) and entry[LINK] != IDENTICAL:
        scanner.run = read_run(segment, scanner.queries[members[0]].tally, scanner.cursor, entry[FIRST_RUN])
        first_page, last_page = run_pages(segment, entry[FIRST_RUN], 1)
        share_scan(scanner.queries, members, first_page, last_page, end - start)
        _scan_tiles(task, scanner, as_ints(scanner.run), start, end, members)
        return
    for index in range(len(members)):
        query = scanner.queries[members[index]]
        query.tally.counters[RUN_ROWS] += end - start
        if entry[LINK] == IDENTICAL:
            measure_copies(
                task, measurer, query, start, end, end if shape.sketch == NO_SKETCH else segment.positions
            )
        elif shape.sketch == GRID:
            run = read_run(segment, query.tally, scanner.cursor, entry[FIRST_RUN])
            _scan_grid(task, scanner, query, run, start, end)
        else:
            measure_leaf(task, measurer, query, start, end)
