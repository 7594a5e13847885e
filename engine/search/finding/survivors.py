"""Rows that survive the coarse sketch: through the fine sketch, and on to their leaves.

They wait until there are a few hundred, so that their reads overlap, from memory or from the device.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, load, store
from engine.kernels.scalars import count_ones, lesser, lowest_one, payload_of
from engine.kernels.spans import Floats, Longs
from engine.kernels.structs import Struct
from engine.pager.ahead import announce
from engine.pager.reading import is_in_memory
from engine.pager.state import Cursor
from engine.search.admission import window_bits
from engine.search.allowance import can_afford
from engine.search.measuring import Measurer, measure, measure_candidates
from engine.search.query import Queries, Query, add_candidate
from engine.search.task import CANDIDATES, DISTANCES, SCAN_SURVIVORS, Task
from engine.segment.pages import expect_fine_sketch, expect_row, fine_page, leaf_page, read_fine_sketch
from engine.sketch.principal import fine_error, fine_lower_bounds, fine_squares
from engine.sketch.space import UNBOUNDED

# Enough reads to keep a device or the memory busy. More would only let the reach go stale.
SURVIVORS_AT_ONCE = 256
# Waiting longer orders more candidates at once, but scans with a staler reach meanwhile.
_CANDIDATES_WAITING = 64
# A query prunes poorly once it has measured this many rows for each hit, and for a few more.
_USUAL_DISTANCES, _SPARE_HITS = 16, 8
# Rows that are measured in file order are near each other, so few need be on their way.
_ROWS_AHEAD = 4


class Refiner(Struct):
    measurer: Measurer
    queries: Queries
    masks: Longs
    """Pairs of words: a bit for each of a tile's survivors, and member << 32 | the tile's first position."""
    mask_words: int
    survivors: Longs
    """As member << 32 | position."""
    bounds: Floats
    errors: Floats
    cursor: Cursor
    shares_reads: int
    """Whether several queries are sweeping together."""


@inline
def note_survivors(masks: Longs, words: int, mask: int, member: int, first: int) -> int:
    """Append a tile's survivors, with no branch on whether there are any. Returns the new length."""
    masks[words], masks[words + 1] = mask, member << 32 | first
    return words + 2 * (mask != 0)


@inline
def _pass_fine_sketches(task: Task, refiner: Refiner, count: int) -> int:
    """Keep the survivors whose fine bound is within reach. With no branch on that, their work overlaps."""
    segment, survivors, bounds, errors = task.segment, refiner.survivors, refiner.bounds, refiner.errors
    for index in range(count):
        query, position = refiner.queries[survivors[index] >> 32], payload_of(survivors[index])
        page = fine_page(segment, position)
        if can_afford(query.allowance, query.tally, page, page, query.allowance.reserve):
            sketch = read_fine_sketch(segment, query.tally, refiner.cursor, position, page)
            bounds[index] = fine_squares(segment.model, sketch, query.probe.fine)
            errors[index] = fine_error(segment.model.shape, sketch)
        else:
            bounds[index], errors[index] = math.inf, 0.0
    for at in range(0, count, LANES):
        store(bounds, at, fine_lower_bounds(segment.model.shape, load(bounds, at), load(errors, at)))
    kept = 0
    for index in range(count):
        survivor, bound = survivors[index], bounds[index]
        survivors[kept], bounds[kept] = survivor, bound
        kept += bound <= refiner.queries[survivor >> 32].reach.length
    return kept


@inline
def _prunes_poorly(task: Task, query: Query) -> bool:
    return query.tally.counters[DISTANCES] > _USUAL_DISTANCES * (task.k + _SPARE_HITS)


@kernel
def _refine(task: Task, refiner: Refiner, count: int) -> None:
    """Make candidates of the survivors. Those without a fine sketch are measured at once."""
    segment, survivors, urgent = task.segment, refiner.survivors, 0
    if not segment.model.shape.fine_bytes:
        urgent, count = count, 0
    for index in range(_pass_fine_sketches(task, refiner, count)):
        query, position = refiner.queries[survivors[index] >> 32], payload_of(survivors[index])
        if refiner.shares_reads and _prunes_poorly(task, query):
            leaf = leaf_page(segment, position)
            if not is_in_memory(segment.file, leaf):
                # Many leaves, perhaps on disk: read them in file order, once for the whole batch.
                announce(segment.file, leaf, leaf)
                survivors[urgent] = survivors[index]
                urgent += 1
                continue
        add_candidate(query, refiner.bounds[index], position)
        room = len(query.candidates)
        waiting = lesser(_CANDIDATES_WAITING + task.k, room) if query.reach.length < UNBOUNDED else room
        if query.candidate_count >= waiting:
            measure_candidates(task, refiner.measurer, query)
    for index in range(-_ROWS_AHEAD, urgent):
        if index + _ROWS_AHEAD < urgent:
            expect_row(segment, payload_of(survivors[index + _ROWS_AHEAD]))
        if index >= 0:
            query = refiner.queries[survivors[index] >> 32]
            query.tally.counters[CANDIDATES] += 1
            measure(task, refiner.measurer, query, payload_of(survivors[index]), segment.positions)


@kernel
def refine_survivors(task: Task, refiner: Refiner) -> None:
    """Unpack the waiting masks. All the sketches are on their way before the first is needed."""
    segment, masks, survivors, count = task.segment, refiner.masks, refiner.survivors, 0
    for index in range(0, refiner.mask_words, 2):
        query, first = refiner.queries[masks[index + 1] >> 32], masks[index + 1]
        mask = masks[index] & window_bits(query.window, payload_of(first))
        query.tally.counters[SCAN_SURVIVORS] += count_ones(mask)
        while mask:
            survivors[count] = first + lowest_one(mask)
            position = payload_of(survivors[count])
            mask &= mask - 1
            count += 1
            if segment.model.shape.fine_bytes:
                expect_fine_sketch(segment, position)
            elif segment.file.fetched:
                announce(segment.file, leaf_page(segment, position), leaf_page(segment, position))
        if count >= SURVIVORS_AT_ONCE or index + 2 == refiner.mask_words:
            _refine(task, refiner, count)
            count = 0
    refiner.mask_words = 0


@inline
def add_survivor(task: Task, refiner: Refiner, is_wanted: int, member: int, position: int) -> None:
    refiner.mask_words = note_survivors(refiner.masks, refiner.mask_words, is_wanted, member, position)
    if refiner.mask_words >= SURVIVORS_AT_ONCE:
        refine_survivors(task, refiner)
