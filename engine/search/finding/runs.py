"""The middle of the cascade: scanning a run's sketches for the rows that are worth reading."""

from engine.kernels.bits import TILE_ROWS
from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import ALL_LANES, LANES, Lanes, at_most, maximum, splat, store_ranked
from engine.kernels.norms import length_of, reduced_length
from engine.kernels.scalars import count_ones, lesser
from engine.kernels.spans import Bytes, Floats, Ints, as_ints, prefetch, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import CACHE_LINE
from engine.pager.counter import SKETCH_PAGES, bits_in_word, count_word_in_order
from engine.pager.state import Cursor
from engine.search.admission import allowed_bits, window_bits
from engine.search.finding.cascade import Cascade, finish_visits
from engine.search.finding.first_plane import scan_planes
from engine.search.finding.nearby import Nearby
from engine.search.finding.tiles import TileScan, measure_survivors, scan_tiles
from engine.search.measuring import Measurer, measure_candidates, measure_copies, measure_run
from engine.search.query import Queries, Query
from engine.search.reach import keep_upper_bounds
from engine.search.task import HITS, RUN_ROWS, SCAN_SURVIVORS, Task
from engine.search.watch import note_work
from engine.segment.pages import read_run, run_pages
from engine.sketch.grid import grid_distances, grid_step, offsets_from
from engine.sketch.model import BITS, GRID, NO_SKETCH
from engine.trees.nodes import END, FIRST_RUN, IDENTICAL, LINK, START

# The CPU's own prefetcher takes over from here.
_GRID_BYTES_AHEAD = 1024


class Scanner(Struct):
    """The state of each kind of sketch."""

    cascade: Cascade
    nearby: Nearby
    tiles: TileScan
    queries: Queries
    offsets: Floats
    """From a query to a grid's lows."""
    cursor: Cursor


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
                    _take_near(task, scanner.cascade.measurer, query, first, near, estimates, error)
                    limit = reduced_length(shape.norm, query.reach.length + error)


@kernel
def _share_scan(queries: Queries, members: Ints, first_page: int, last_page: int, rows: int) -> None:
    """Count, for each of these members, sketches that were read once for all."""
    for word in range(first_page >> 6, (last_page >> 6) + 1):
        bits = bits_in_word(word, first_page, last_page)
        for index in range(len(members)):
            tally = queries[members[index]].tally
            count_word_in_order(tally, SKETCH_PAGES, word, bits)
            tally.counters[RUN_ROWS] += rows
        rows = 0


@inline
def finish_scans(task: Task, scanner: Scanner) -> None:
    """Take the rows that wait in a scan on to their leaves, or to their queries' candidates."""
    if scanner.cascade.group_count:
        finish_visits(task, scanner.cascade)
    if scanner.tiles.mask_words:
        measure_survivors(task, scanner.tiles, scanner.cascade.measurer)


@kernel
def scan_run(task: Task, scanner: Scanner, entry: Ints, members: Ints) -> None:
    """Look through an entry that has no child, for these members."""
    segment, measurer, start, end = task.segment, scanner.cascade.measurer, entry[START], entry[END]
    shape, first = segment.model.shape, scanner.queries[members[0]]
    if shape.planes and entry[LINK] != IDENTICAL:
        scan_planes(task, scanner.cascade, entry[FIRST_RUN], start, end, members)
        return
    note_work(measurer.watch, segment.file, shape.run_bytes * len(members))
    if shape.sketch == BITS and entry[LINK] != IDENTICAL:
        run = read_run(segment, first.tally, scanner.cursor, entry[FIRST_RUN])
        first_page, last_page = run_pages(segment, entry[FIRST_RUN], 1)
        _share_scan(scanner.queries, members, first_page, last_page, end - start)
        scan_tiles(task, scanner.tiles, measurer, as_ints(run), start, end, members)
        return
    if scanner.cascade.group_count:
        finish_visits(task, scanner.cascade)
    rows_end = end if shape.sketch == NO_SKETCH else segment.positions
    for index in range(len(members)):
        query = scanner.queries[members[index]]
        query.tally.counters[RUN_ROWS] += end - start
        if entry[LINK] == IDENTICAL:
            measure_copies(task, measurer, query, start, end, rows_end)
        elif shape.sketch == GRID:
            run = read_run(segment, query.tally, scanner.cursor, entry[FIRST_RUN])
            _scan_grid(task, scanner, query, run, start, end)
        else:
            measure_run(task, measurer, query, start, end, rows_end)
