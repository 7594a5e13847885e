"""The middle of the cascade: scanning a run's sketches for the rows that are worth reading."""

import os

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, at_most, lane, load, maximum, minimum, shifted_up, splat, store
from engine.kernels.scalars import count_ones, greater, lesser, lowest_one, payload_of, quotient, ranked
from engine.kernels.spans import Bytes, Floats, Ints, Longs, as_ints, part, prefetch
from engine.kernels.tiles import TILE_ROWS, survivors_of_four, survivors_of_one
from engine.pager.nodes import END, FIRST_RUN, IDENTICAL, LINK, START
from engine.pager.reading import announce, read_page, read_pages
from engine.search.admission import allowed_bits, window_bits
from engine.search.settle import (
    can_afford,
    expect_row,
    leaf_page,
    settle,
    settle_candidates,
    settle_identical,
    settle_range,
)
from engine.search.state import (
    CANDIDATES,
    HITS,
    RUN_ROWS,
    SCAN_SURVIVORS,
    SKETCH_PAGES,
    SURVIVOR_BATCH,
    Query,
    Search,
)
from engine.segment.reader import SegmentView
from engine.sketch.grid import frame_of, grid_distances
from engine.sketch.model import BITS, GRID, NO_SKETCH
from engine.sketch.principal import fine_lower_bound
from engine.sketch.space import UNBOUNDED, widened

# Waiting longer orders more candidates at once, but scans with a staler reach meanwhile.
_CANDIDATES_WAITING = int(os.environ.get("WAIT", 64))


@inline
def run_offset(segment: SegmentView, run: int) -> int:
    return segment.regions.runs * segment.file.block_size + run * segment.model.shape.run_bytes


@inline
def _keep_least(least: Floats, value: float) -> None:
    """Insert into an ascending list of fixed length, with no branch on where."""
    for at in range(0, len(least), LANES):
        before = load(least, at)
        store(least, at, minimum(maximum(shifted_up(before), splat(value)), before))
        value = greater(value, lane(before, LANES - 1))


@inline
def _scan_grid(search: Search, query: Query, run: Bytes, start: int, end: int) -> None:
    task, shape = search.task, search.task.segment.model.shape
    error = frame_of(shape, run)[0] * shape.grid_error
    for first in range(start, end, LANES):
        near = allowed_bits(task, first, lesser(first + LANES, end)) & window_bits(query, first)
        if not near:
            continue
        estimates = grid_distances(shape, run, first - start, query.point, query.reach + error)
        near &= at_most(estimates, splat(query.reach + error))
        if not near:
            continue
        query.counters[SCAN_SURVIVORS] += count_ones(near)
        if query.certain_reach > error:
            certain = near & at_most(estimates, splat(query.certain_reach - error))
            query.counters[HITS] += count_ones(certain)
            near &= ~certain
        candidates, count, upper_bounds = query.candidates, query.candidate_count, query.upper_bounds
        while near:
            row = lowest_one(near)
            near &= near - 1
            candidates[count] = ranked(greater(lane(estimates, row) - error, 0.0), first + row)
            count += 1
            _keep_least(upper_bounds, lane(estimates, row) + error)
        query.candidate_count = count
        if len(upper_bounds):
            # Once to cover those k rows' ideal distances, and again for whatever ties with them.
            ideal = widened(shape, upper_bounds[task.k - 1], query.slack)
            query.reach = lesser(query.reach, widened(shape, ideal, query.slack))
        if count > len(candidates) - LANES:
            settle_candidates(search, query)


@inline
def _fine_page(segment: SegmentView, position: int) -> int:
    return segment.regions.fine + quotient(position, segment.regions.fine_per_page)


@inline
def _fine_sketch(segment: SegmentView, position: int, page: int) -> Bytes:
    size, place = (
        segment.model.shape.fine_bytes,
        position - (page - segment.regions.fine) * segment.regions.fine_per_page,
    )
    return part(segment.file.data, page * segment.file.block_size + place * size, size)


@kernel
def _refine(search: Search, count: int) -> None:
    """Take survivors, as slot << 32 | position, through the fine sketch if there is one."""
    segment, survivors, urgent = search.task.segment, search.survivors, 0
    if not segment.model.shape.fine_bytes:
        urgent, count = count, 0
    for index in range(count):
        query, position = search.queries[survivors[index] >> 32], payload_of(survivors[index])
        page = _fine_page(segment, position)
        if not can_afford(query, page, page, query.reserve):
            continue
        query.counters[SKETCH_PAGES] += read_page(segment.file, query.pages, page)
        bound = fine_lower_bound(segment.model, _fine_sketch(segment, position, page), query.fine)
        if bound > query.reach:
            continue
        leaf = leaf_page(segment, position)
        if search.is_shared_sweep and not segment.file.checked[leaf >> 6] >> (leaf & 63) & 1:
            # Perhaps on disk: read it now, in file order, once for the whole batch.
            announce(segment.file, leaf, leaf)
            survivors[urgent] = survivors[index]
            urgent += 1
            continue
        query.candidates[query.candidate_count] = ranked(bound, position)
        query.candidate_count += 1
        waiting = _CANDIDATES_WAITING + search.task.k if query.reach < UNBOUNDED else len(query.candidates)
        if query.candidate_count >= lesser(waiting, len(query.candidates)):
            settle_candidates(search, query)
    for index in range(-4, urgent):
        if index + 4 < urgent:
            expect_row(search, payload_of(survivors[index + 4]))
        if index >= 0:
            query = search.queries[survivors[index] >> 32]
            query.counters[CANDIDATES] += 1
            settle(search, query, payload_of(survivors[index]), segment.positions)


@kernel
def refine_survivors(search: Search) -> None:
    """Unpack the waiting masks. All of a batch's sketches are on their way before the first is needed."""
    segment, masks, survivors, count = search.task.segment, search.survivor_masks, search.survivors, 0
    for index in range(0, search.survivor_mask_count, 2):
        query, first = search.queries[masks[index + 1] >> 32], masks[index + 1]
        mask = masks[index] & window_bits(query, payload_of(first))
        query.counters[SCAN_SURVIVORS] += count_ones(mask)
        while mask:
            survivors[count] = first + lowest_one(mask)
            position = payload_of(survivors[count])
            mask &= mask - 1
            count += 1
            if segment.model.shape.fine_bytes:
                page = _fine_page(segment, position)
                sketch = _fine_sketch(segment, position, page)
                for line in range(0, len(sketch), 64):
                    prefetch(sketch, line)
            else:
                page = leaf_page(segment, position)
            announce(segment.file, page, page)
        if count >= SURVIVOR_BATCH or index + 2 == search.survivor_mask_count:
            _refine(search, count)
            count = 0
    search.survivor_mask_count = 0


@inline
def _note(masks: Longs, count: int, mask: int, slot: int, first: int) -> int:
    """Append a tile's survivors, with no branch on whether there are any."""
    masks[count], masks[count + 1] = mask, slot << 32 | first
    return count + 2 * (mask != 0)


@kernel
def _scan_tiles(search: Search, run: Ints, start: int, end: int, slots: Ints) -> None:
    shape, probes, each, masks = (
        search.task.segment.model.shape,
        search.probes,
        search.probe_each,
        search.survivor_masks,
    )
    words, hamming = TILE_ROWS + shape.coarse_bytes * (TILE_ROWS >> 2), shape.sketch == BITS
    for first in range(start, end, TILE_ROWS):
        allowed = allowed_bits(search.task, first, end)
        if not allowed:
            continue
        tile, count = part(run, ((first - start) >> 6) * words, words), search.survivor_mask_count
        for at in range(0, len(slots) & -4, 4):
            a, b, c, d = slots[at], slots[at + 1], slots[at + 2], slots[at + 3]
            four = survivors_of_four(hamming, tile, probes, a * each, b * each, c * each, d * each)
            count = _note(masks, count, four[0] & allowed, a, first)
            count = _note(masks, count, four[1] & allowed, b, first)
            count = _note(masks, count, four[2] & allowed, c, first)
            count = _note(masks, count, four[3] & allowed, d, first)
        for at in range(len(slots) & -4, len(slots)):
            count = _note(
                masks,
                count,
                survivors_of_one(hamming, tile, probes, slots[at] * each) & allowed,
                slots[at],
                first,
            )
        search.survivor_mask_count = count
        if count >= SURVIVOR_BATCH or search.queries[slots[0]].reach == UNBOUNDED:
            refine_survivors(search)


@kernel
def scan_run(search: Search, entry: Ints, slots: Ints) -> None:
    """Look through an entry that has no child, for the queries in these slots."""
    segment, start, end = search.task.segment, entry[START], entry[END]
    shape, offset = segment.model.shape, run_offset(search.task.segment, entry[FIRST_RUN])
    first_page = quotient(offset, segment.file.block_size)
    last_page = quotient(offset + shape.run_bytes - 1, segment.file.block_size)
    run = part(segment.file.data, offset, shape.run_bytes)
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
            if shape.sketch == GRID:
                _scan_grid(search, query, run, start, end)
    if shape.sketch > GRID and entry[LINK] != IDENTICAL:
        _scan_tiles(search, as_ints(run), start, end, slots)
