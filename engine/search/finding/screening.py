"""Screening: a batch skips the tree and the sketches, and shares one copy of the allowed rows.

That suits a filter that allows few rows, and rows that sketches cannot tell apart.
The copy is of their points in float32, a *sheet* at a time. Like a grid sketch it leaves nothing out, so
it bounds each distance from both sides, and few more than k rows have to be measured.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, at_most, has_many_registers, load, minimum, splat, store
from engine.kernels.norms import L2, accumulate, length_of, reduced_length
from engine.kernels.scalars import count_ones, greater, lesser, low_ones, lowest_one, quotient
from engine.kernels.spans import Floats, Longs, subspan
from engine.kernels.structs import Struct
from engine.pager.counter import LEAF_PAGES, LEAF_ROWS, count_again, empty_tally
from engine.search.admission import allowed_bits, is_open, window_bits
from engine.search.measuring import Measurer, load_row, measure_candidates
from engine.search.query import Queries, Query, add_candidate
from engine.search.reach import keep_upper_bounds
from engine.search.task import HITS, RUN_ROWS, SCAN_SURVIVORS, Task
from engine.search.watch import note_work
from engine.segment.pages import expect_row
from engine.sketch.space import Point, place

# A sheet, and four queries' lengths to its rows, stay in the CPU's caches.
MOST_SHEET_ROWS, _SHEET_FLOATS = 1024, 48 << 10
# Placing a row takes about an eighth of the time that fetching one does.
_ROWS_AHEAD = 8
# Of sixteen lanes' least lengths, about this many are among the sixteen least of all.
_HITS_PER_STRIPE = 10
_ROWS_TOGETHER = 2 * LANES  # If there are registers. With four queries, no sum then waits for its last step.


class Screen(Struct):
    sheet: Floats
    """Points in groups of sixteen, axis by axis. Spare lanes are infinitely far."""
    lengths: Floats
    positions: Longs
    """Of the sheet's rows."""
    slack: float
    """The relative error of a float32 length over all dimensions."""


def sheet_room(dimensions: int) -> int:
    """In floats: what stays in the CPU's cache, or else the fewest rows."""
    return max(_SHEET_FLOATS, _ROWS_TOGETHER * dimensions)


@kernel
def _copy_sheet(
    task: Task, measurer: Measurer, query: Query, point: Point, sheet: Floats, listed: Longs
) -> None:
    segment, dimensions = task.segment, task.segment.model.shape.dimensions
    for at in range(len(sheet) - _ROWS_TOGETHER * dimensions, len(sheet), LANES):
        store(sheet, at, splat(math.inf))
    for row in range(len(listed)):
        expect_row(segment, listed[lesser(row + _ROWS_AHEAD, len(listed) - 1)])
        load_row(task, measurer, query, listed[row], segment.positions)
        place(segment.model, measurer.row, False, point)
        start, centred = (row & -LANES) * dimensions + (row & 15), point.centred
        for axis in range(dimensions):
            sheet[start + axis * LANES] = centred[axis]


@inline
def _step(norm: int, sums: tuple[Lanes, Lanes], low: Lanes, high: Lanes, at: float) -> tuple[Lanes, Lanes]:
    return accumulate(norm, sums[0], low - splat(at)), accumulate(norm, sums[1], high - splat(at))


@inline
def _put(out: Floats, sums: tuple[Lanes, Lanes], at: int) -> None:
    store(out, at, sums[0])
    if has_many_registers():
        store(out, at + LANES, sums[1])


@inline
def _compare_four(
    norm: int, sheet: Floats, dimensions: int, a: Floats, b: Floats, c: Floats, d: Floats, out: Floats
) -> None:
    """The reduced length from each of four points to every row, in a quarter of `out` each."""
    together = _ROWS_TOGETHER if has_many_registers() else LANES
    for first in range(0, quotient(len(sheet), dimensions), together):
        groups = subspan(sheet, first * dimensions, together * dimensions)
        to_a = to_b = to_c = to_d = splat(0.0), splat(0.0)
        for axis in range(dimensions):
            low, high = (
                load(groups, axis * LANES),
                load(groups, (together - LANES) * dimensions + axis * LANES),
            )
            to_a, to_b = _step(norm, to_a, low, high, a[axis]), _step(norm, to_b, low, high, b[axis])
            to_c, to_d = _step(norm, to_c, low, high, c[axis]), _step(norm, to_d, low, high, d[axis])
        _put(out, to_a, first)
        _put(out, to_b, MOST_SHEET_ROWS + first)
        _put(out, to_c, 2 * MOST_SHEET_ROWS + first)
        _put(out, to_d, 3 * MOST_SHEET_ROWS + first)


@kernel
def _take_nearest(
    task: Task, measurer: Measurer, query: Query, slack: float, reduced: Floats, positions: Longs
) -> None:
    """Make candidates of the sheet's rows that are within reach, after they have tightened it."""
    shape, norm, reach = task.segment.model.shape, task.segment.model.shape.norm, query.reach
    if len(reach.upper_bounds):
        # The least in each lane are distinct rows, and nearly as good as the least of all.
        stripe = LANES * quotient(task.k + _HITS_PER_STRIPE - 1, _HITS_PER_STRIPE)
        for first in range(0, lesser(stripe, len(positions)), LANES):
            least = load(reduced, first)
            for at in range(first + stripe, len(positions), stripe):
                least = minimum(least, load(reduced, at))
            lengths = length_of(norm, least) * splat(1.0 + slack)
            keep_upper_bounds(reach, shape, task.k, lengths, at_most(lengths, splat(reach.length)))
    limit = reduced_length(norm, reach.length * (1.0 + slack))
    # Rows that are certainly within a radius are counted unread, unless each has to be held to a window.
    is_certain = reach.certain > 0.0 and is_open(
        query.window, positions[0], positions[len(positions) - 1] + 1
    )
    certain = reduced_length(norm, reach.certain * (1.0 - slack)) if is_certain else splat(-1.0)
    for first in range(0, len(positions), 64):
        near = inside = 0
        for at in range(0, 64, LANES):
            near |= at_most(load(reduced, first + at), limit) << at
            inside |= at_most(load(reduced, first + at), certain) << at
        near &= low_ones(len(positions) - first)
        query.tally.counters[HITS] += count_ones(near & inside)
        near &= ~inside
        while near:
            row = first + lowest_one(near)
            near &= near - 1
            if not window_bits(query.window, positions[row]) & 1:
                continue
            length = math.sqrt(reduced[row]) if norm == L2 else reduced[row]
            add_candidate(query, length * (1.0 - slack), positions[row])
            query.tally.counters[SCAN_SURVIVORS] += 1
            if query.candidate_count == len(query.candidates):
                measure_candidates(task, measurer, query)


@inline
def _finish(task: Task, measurer: Measurer, queries: Queries) -> None:
    """Measure what is left, and count for every query the leaves that were read for all."""
    leaves = measurer.shared_tally
    for member in range(len(queries)):
        measure_candidates(task, measurer, queries[member])
        tally = queries[member].tally
        pages = tally.counters[LEAF_PAGES] + leaves.counters[LEAF_PAGES]
        count_again(tally, leaves, LEAF_PAGES, member == 0)
        rows_twice = (pages - tally.counters[LEAF_PAGES]) * task.segment.regions.page_size
        tally.counters[LEAF_ROWS] += greater(leaves.counters[LEAF_ROWS] - rows_twice, 0)
    empty_tally(leaves)


@inline
def _list_allowed(task: Task, start: int, out: Longs, most: int) -> Longs:
    """Up to so many positions, from `start` on."""
    count = 0
    while count < most and start < task.segment.positions:
        allowed = allowed_bits(task.filter, start, task.segment.positions)
        while allowed:
            out[count], count, allowed = start + lowest_one(allowed), count + 1, allowed & allowed - 1
        start += 64
    return subspan(out, 0, lesser(count, most))


@kernel
def screen_rows(
    task: Task, screen: Screen, measurer: Measurer, queries: Queries, point: Point, start: int
) -> None:
    """Finish the search for these queries, among the allowed rows from a position on."""
    shape, last = task.segment.model.shape, len(queries) - 1
    dimensions, out = shape.dimensions, screen.lengths
    most = lesser(
        greater(quotient(_SHEET_FLOATS, dimensions) & -_ROWS_TOGETHER, _ROWS_TOGETHER), MOST_SHEET_ROWS
    )
    while True:
        listed = _list_allowed(task, start, screen.positions, most)
        if not len(listed):
            break
        start = listed[len(listed) - 1] + 1
        sheet = subspan(screen.sheet, 0, ((len(listed) + _ROWS_TOGETHER - 1) & -_ROWS_TOGETHER) * dimensions)
        _copy_sheet(task, measurer, queries[0], point, sheet, listed)
        note_work(measurer.watch, task.segment.file, 4 * len(sheet) * len(queries))
        for member in range(0, len(queries), 4):
            a, b = queries[member].probe.point, queries[lesser(member + 1, last)].probe.point
            c, d = (
                queries[lesser(member + 2, last)].probe.point,
                queries[lesser(member + 3, last)].probe.point,
            )
            if shape.norm == L2:  # as a constant, it gets a loop with no choice inside
                _compare_four(L2, sheet, dimensions, a, b, c, d, out)
            else:
                _compare_four(shape.norm, sheet, dimensions, a, b, c, d, out)
            for number in range(lesser(4, len(queries) - member)):
                query, reduced = (
                    queries[member + number],
                    subspan(out, number * MOST_SHEET_ROWS, MOST_SHEET_ROWS),
                )
                _take_nearest(task, measurer, query, screen.slack, reduced, listed)
                query.tally.counters[RUN_ROWS] += len(listed)
    _finish(task, measurer, queries)
