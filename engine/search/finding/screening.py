"""A batch whose filter lists few rows: the tree is skipped, and the queries share one copy of those rows.

The copy is of their points in float32, a *sheet* at a time. Like a grid sketch it leaves nothing out, so
it bounds each distance from both sides, and few more than k rows have to be measured.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, at_most, load, minimum, splat, store
from engine.kernels.norms import L2, accumulate, length_of, reduced_length
from engine.kernels.scalars import greater, lesser, low_ones, lowest_one, quotient
from engine.kernels.spans import Floats, Longs, subspan
from engine.kernels.structs import Struct
from engine.pager.counter import CACHE_MISSES, LEAF_PAGES, LEAF_ROWS, close_tally
from engine.search.measuring import Measurer, load_row, measure_candidates
from engine.search.query import Queries, Query, add_candidate
from engine.search.reach import keep_upper_bounds
from engine.search.task import RUN_ROWS, SCAN_SURVIVORS, Task
from engine.search.watch import note_work
from engine.segment.pages import expect_row
from engine.sketch.space import Point, place

# A sheet, and four queries' lengths to its rows, stay in the CPU's caches.
MOST_SHEET_ROWS, _SHEET_FLOATS = 1024, 48 << 10
# Placing a row takes about an eighth of the time that fetching one does.
_ROWS_AHEAD = 8
# Of sixteen lanes' least lengths, about this many are among the sixteen least of all.
_HITS_PER_STRIPE = 10


class Screen(Struct):
    sheet: Floats
    """Points in groups of sixteen, axis by axis. Spare lanes are infinitely far."""
    lengths: Floats
    slack: float
    """The relative error of a float32 length over all dimensions."""


def sheet_room(dimensions: int) -> int:
    """In floats: what stays in the CPU's cache, or else one group of rows."""
    return max(_SHEET_FLOATS, LANES * dimensions)


@kernel
def _copy_sheet(
    task: Task, measurer: Measurer, query: Query, point: Point, sheet: Floats, first: int, rows: int
) -> None:
    segment, listed = task.segment, task.filter.listed
    dimensions = segment.model.shape.dimensions
    for axis in range(dimensions):
        store(sheet, ((rows - 1) & -LANES) * dimensions + axis * LANES, splat(math.inf))
    for row in range(rows):
        expect_row(segment, listed[lesser(first + row + _ROWS_AHEAD, len(listed) - 1)])
        load_row(task, measurer, query, listed[first + row], segment.positions)
        place(segment.model, measurer.row, False, 0, point)
        start, centred = (row & -LANES) * dimensions + (row & 15), point.centred
        for axis in range(dimensions):
            sheet[start + axis * LANES] = centred[axis]


@inline
def _compare_four(
    norm: int, sheet: Floats, dimensions: int, a: Floats, b: Floats, c: Floats, d: Floats, out: Floats
) -> None:
    """The reduced length from each of four points to every row, in a quarter of `out` each."""
    for first in range(0, quotient(len(sheet), dimensions), LANES):
        group = subspan(sheet, first * dimensions, LANES * dimensions)
        to_a = to_b = to_c = to_d = splat(0.0)
        for axis in range(dimensions):
            rows = load(group, axis * LANES)
            to_a = accumulate(norm, to_a, rows - splat(a[axis]))
            to_b = accumulate(norm, to_b, rows - splat(b[axis]))
            to_c = accumulate(norm, to_c, rows - splat(c[axis]))
            to_d = accumulate(norm, to_d, rows - splat(d[axis]))
        store(out, first, to_a)
        store(out, MOST_SHEET_ROWS + first, to_b)
        store(out, 2 * MOST_SHEET_ROWS + first, to_c)
        store(out, 3 * MOST_SHEET_ROWS + first, to_d)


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
    for first in range(0, len(positions), 64):
        near = 0
        for at in range(0, 64, LANES):
            near |= at_most(load(reduced, first + at), limit) << at
        near &= low_ones(len(positions) - first)
        while near:
            row = first + lowest_one(near)
            near &= near - 1
            length = math.sqrt(reduced[row]) if norm == L2 else reduced[row]
            add_candidate(query, length * (1.0 - slack), positions[row])
            query.tally.counters[SCAN_SURVIVORS] += 1
            if query.candidate_count == len(query.candidates):
                measure_candidates(task, measurer, query)


@inline
def _finish(task: Task, measurer: Measurer, queries: Queries, shared_pages: Longs) -> None:
    """Measure what is left, and count for every query the leaves that were read for all."""
    leaves = measurer.shared_leaves
    for member in range(len(queries)):
        measure_candidates(task, measurer, queries[member])
        counters = queries[member].tally.counters
        counters[RUN_ROWS] += len(task.filter.listed)
        counters[LEAF_PAGES] += leaves.counters[LEAF_PAGES]
        counters[LEAF_ROWS] += leaves.counters[LEAF_ROWS]
    queries[0].tally.counters[CACHE_MISSES] += leaves.counters[CACHE_MISSES]
    leaves.counters[LEAF_PAGES] = leaves.counters[LEAF_ROWS] = leaves.counters[CACHE_MISSES] = 0
    close_tally(leaves, shared_pages)


@kernel
def screen_listed(
    task: Task, screen: Screen, measurer: Measurer, queries: Queries, point: Point, shared_pages: Longs
) -> None:
    """Finish the search for these queries, among the listed rows."""
    listed, shape, last = task.filter.listed, task.segment.model.shape, len(queries) - 1
    dimensions, out = shape.dimensions, screen.lengths
    most = lesser(greater(quotient(_SHEET_FLOATS, dimensions) & -LANES, LANES), MOST_SHEET_ROWS)
    for first in range(0, len(listed), most):
        rows = lesser(most, len(listed) - first)
        sheet = subspan(screen.sheet, 0, ((rows + 15) & -LANES) * dimensions)
        _copy_sheet(task, measurer, queries[0], point, sheet, first, rows)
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
                _take_nearest(task, measurer, query, screen.slack, reduced, subspan(listed, first, rows))
    _finish(task, measurer, queries, shared_pages)
