"""A batch whose filter lists few rows: the tree is skipped, and the queries share one copy of those rows.

The copy is of their points in float32, a block at a time. Like a grid sketch it leaves nothing out, so
it bounds each distance from both sides, and few more than k rows have to be measured.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, at_most, load, minimum, splat, store
from engine.kernels.norms import L2, accumulate, length_of, reduced_length
from engine.kernels.scalars import greater, lesser, low_ones, lowest_one, quotient, ranked
from engine.kernels.spans import Floats, Longs, part
from engine.search.reach import keep_upper_bounds
from engine.search.settle import expect_row, load_row, settle_candidates
from engine.search.state import LEAF_PAGES, LEAF_ROWS, RUN_ROWS, SCAN_SURVIVORS, Query, Search
from engine.sketch.space import place

MOST_BLOCK_ROWS = 1024
_BLOCK_FLOATS = 48 << 10
_ROWS_AHEAD = 8
_HITS_PER_STRIPE = 10


def block_room(dimensions: int) -> int:
    """In floats: what stays in the CPU's cache, or else one group of rows."""
    return max(_BLOCK_FLOATS, LANES * dimensions)


@kernel
def _copy_block(search: Search, reader: Query, first: int, rows: int) -> None:
    """Lay out listed rows in groups of sixteen, axis by axis. Spare lanes are infinitely far."""
    segment, listed, block = search.task.segment, search.task.listed, search.block
    dimensions = segment.model.shape.dimensions
    for axis in range(dimensions):
        store(block, ((rows - 1) & -LANES) * dimensions + axis * LANES, splat(math.inf))
    for row in range(rows):
        expect_row(search, listed[lesser(first + row + _ROWS_AHEAD, len(listed) - 1)])
        load_row(search, reader, listed[first + row], segment.positions)
        place(segment.model, search.row, False, 0, search.point)
        start, point = (row & -LANES) * dimensions + (row & 15), search.point.centred
        for axis in range(dimensions):
            block[start + axis * LANES] = point[axis]


@inline
def _compare_four(
    norm: int, block: Floats, dimensions: int, a: Floats, b: Floats, c: Floats, d: Floats, out: Floats
) -> None:
    """The reduced length from each of four points to every row, in a quarter of `out` each."""
    for first in range(0, quotient(len(block), dimensions), LANES):
        group = part(block, first * dimensions, LANES * dimensions)
        to_a = to_b = to_c = to_d = splat(0.0)
        for axis in range(dimensions):
            rows = load(group, axis * LANES)
            to_a = accumulate(norm, to_a, rows - splat(a[axis]))
            to_b = accumulate(norm, to_b, rows - splat(b[axis]))
            to_c = accumulate(norm, to_c, rows - splat(c[axis]))
            to_d = accumulate(norm, to_d, rows - splat(d[axis]))
        store(out, first, to_a)
        store(out, MOST_BLOCK_ROWS + first, to_b)
        store(out, 2 * MOST_BLOCK_ROWS + first, to_c)
        store(out, 3 * MOST_BLOCK_ROWS + first, to_d)


@kernel
def _take_nearest(search: Search, query: Query, reduced: Floats, positions: Longs) -> None:
    """Make candidates of the block's rows that are within reach, after they have tightened it."""
    norm, slack = search.task.segment.model.shape.norm, search.task.screening_slack
    if len(query.upper_bounds):
        # The least in each lane are distinct rows, and nearly as good as the least of all.
        stripe = LANES * quotient(search.task.k + _HITS_PER_STRIPE - 1, _HITS_PER_STRIPE)
        for first in range(0, lesser(stripe, len(positions)), LANES):
            least = load(reduced, first)
            for at in range(first + stripe, len(positions), stripe):
                least = minimum(least, load(reduced, at))
            lengths = length_of(norm, least) * splat(1.0 + slack)
            keep_upper_bounds(search, query, lengths, at_most(lengths, splat(query.reach)))
    limit = reduced_length(norm, query.reach * (1.0 + slack))
    for first in range(0, len(positions), 64):
        near = 0
        for at in range(0, 64, LANES):
            near |= at_most(load(reduced, first + at), limit) << at
        near &= low_ones(len(positions) - first)
        while near:
            row = first + lowest_one(near)
            near &= near - 1
            length = math.sqrt(reduced[row]) if norm == L2 else reduced[row]
            query.candidates[query.candidate_count] = ranked(length * (1.0 - slack), positions[row])
            query.candidate_count += 1
            query.counters[SCAN_SURVIVORS] += 1
            if query.candidate_count == len(query.candidates):
                settle_candidates(search, query)


@inline
def _share_leaves(search: Search, count: int, pages: int, leaf_rows: int, rows: int) -> None:
    """Count for every query the leaves that the first has just read."""
    for slot in range(count):
        counters = search.queries[slot].counters
        counters[RUN_ROWS] += rows
        counters[LEAF_PAGES] += pages * (slot > 0)
        counters[LEAF_ROWS] += leaf_rows * (slot > 0)


@kernel
def screen_listed(search: Search, count: int) -> None:
    """Find the candidates of the first `count` slots among the listed rows."""
    listed, shape, queries = search.task.listed, search.task.segment.model.shape, search.queries
    reader, dimensions, out = queries[0], shape.dimensions, search.block_lengths
    most = lesser(greater(quotient(_BLOCK_FLOATS, dimensions) & -LANES, LANES), MOST_BLOCK_ROWS)
    for first in range(0, len(listed), most):
        rows = lesser(most, len(listed) - first)
        pages, leaf_rows = reader.counters[LEAF_PAGES], reader.counters[LEAF_ROWS]
        reader.shares_leaves = 0
        _copy_block(search, reader, first, rows)
        reader.shares_leaves = 1
        _share_leaves(
            search, count, reader.counters[LEAF_PAGES] - pages, reader.counters[LEAF_ROWS] - leaf_rows, rows
        )
        block = part(search.block, 0, ((rows + 15) & -LANES) * dimensions)
        for slot in range(0, count, 4):
            a, b = queries[slot].point, queries[lesser(slot + 1, count - 1)].point
            c, d = queries[lesser(slot + 2, count - 1)].point, queries[lesser(slot + 3, count - 1)].point
            if shape.norm == L2:  # as a constant, it gets a loop with no choice inside
                _compare_four(L2, block, dimensions, a, b, c, d, out)
            else:
                _compare_four(shape.norm, block, dimensions, a, b, c, d, out)
            for number in range(lesser(4, count - slot)):
                reduced = part(out, number * MOST_BLOCK_ROWS, MOST_BLOCK_ROWS)
                _take_nearest(search, queries[slot + number], reduced, part(listed, first, rows))
