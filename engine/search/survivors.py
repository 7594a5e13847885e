"""Rows that survive the coarse sketch: through the fine sketch, and on to their leaves.

They wait until there are a few hundred, so that their reads overlap, from memory or from the device.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, load, store
from engine.kernels.scalars import count_ones, lesser, lowest_one, payload_of, quotient, ranked
from engine.kernels.spans import Bytes, part, prefetch
from engine.pager.reading import announce, read_page
from engine.search.admission import window_bits
from engine.search.settle import can_afford, expect_row, leaf_page, settle, settle_candidates
from engine.search.state import CANDIDATES, DISTANCES, SCAN_SURVIVORS, SKETCH_PAGES, SURVIVOR_BATCH, Search
from engine.segment.reader import SegmentView
from engine.sketch.principal import fine_error, fine_lower_bounds, fine_squares
from engine.sketch.space import UNBOUNDED

# Waiting longer orders more candidates at once, but scans with a staler reach meanwhile.
_CANDIDATES_WAITING = 64
_USUAL_DISTANCES = 16


@inline
def _fine_page(segment: SegmentView, position: int) -> int:
    return segment.regions.fine + quotient(position, segment.regions.fine_per_page)


@inline
def _fine_sketch(segment: SegmentView, position: int, page: int) -> Bytes:
    size = segment.model.shape.fine_bytes
    place = position - (page - segment.regions.fine) * segment.regions.fine_per_page
    return part(segment.file.data, page * segment.file.block_size + place * size, size)


@inline
def _pass_fine_sketches(search: Search, count: int) -> int:
    """Keep the survivors whose fine bound is within reach. With no branch on that, their work overlaps."""
    segment, survivors, bounds, errors = (
        search.task.segment,
        search.survivors,
        search.fine_bounds,
        search.fine_errors,
    )
    for index in range(count):
        survivor = survivors[index]
        query, position = search.queries[survivor >> 32], payload_of(survivor)
        page = _fine_page(segment, position)
        if can_afford(query, page, page, query.reserve):
            query.counters[SKETCH_PAGES] += read_page(segment.file, query.pages, page)
            sketch = _fine_sketch(segment, position, page)
            bounds[index] = fine_squares(segment.model, sketch, query.fine)
            errors[index] = fine_error(segment.model.shape, sketch)
        else:
            bounds[index], errors[index] = math.inf, 0.0
    for at in range(0, count, LANES):
        store(bounds, at, fine_lower_bounds(segment.model.shape, load(bounds, at), load(errors, at)))
    kept = 0
    for index in range(count):
        survivor, bound = survivors[index], bounds[index]
        survivors[kept], bounds[kept] = survivor, bound
        kept += bound <= search.queries[survivor >> 32].reach
    return kept


@kernel
def _refine(search: Search, count: int) -> None:
    """Take survivors, as slot << 32 | position, through the fine sketch if there is one."""
    segment, survivors, urgent = search.task.segment, search.survivors, 0
    if not segment.model.shape.fine_bytes:
        urgent, count = count, 0
    for index in range(_pass_fine_sketches(search, count)):
        query, position = search.queries[survivors[index] >> 32], payload_of(survivors[index])
        leaf = leaf_page(segment, position)
        prunes_poorly = query.counters[DISTANCES] > _USUAL_DISTANCES * (search.task.k + 8)
        if (
            prunes_poorly
            and search.is_shared_sweep
            and not segment.file.checked[leaf >> 6] >> (leaf & 63) & 1
        ):
            # Many leaves, perhaps on disk: read them in file order, once for the whole batch.
            announce(segment.file, leaf, leaf)
            survivors[urgent] = survivors[index]
            urgent += 1
            continue
        query.candidates[query.candidate_count] = ranked(search.fine_bounds[index], position)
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
                prefetch(sketch, len(sketch) - 1)
            else:
                page = leaf_page(segment, position)
            announce(segment.file, page, page)
        if count >= SURVIVOR_BATCH or index + 2 == search.survivor_mask_count:
            _refine(search, count)
            count = 0
    search.survivor_mask_count = 0
