"""Growing either tree over points in memory.

A tree says how to rank a range of points and how to bound it; everything else is here.

1. Every cut falls on a multiple of `run_rows`, so only the last run is short.
2. A cut leaves each side about a quarter at least, or else finishes most of the rows, so
   the height is O(log n).
3. Nodes near the bottom are kept full, since those are the ones that a search opens most.
"""

import math
from collections.abc import Callable

import numpy as np

from engine.kernels.compiler import EntryPoint, kernel
from engine.kernels.lanes import LANES, load, splat, store
from engine.kernels.points import Points, point_at, sampled_point, scratch_point, select, squared_gap
from engine.kernels.scalars import greater, lesser, payload_of, quotient
from engine.kernels.spans import Bytes, Floats, Ints, Longs, subspan
from engine.kernels.structs import Struct
from engine.segment.spool import ID_BYTES, ids_of
from engine.trees import dispatch
from engine.trees.nodes import (
    END,
    ENTRY_LINES,
    ENTRY_WORDS,
    FIRST_RUN,
    IDENTICAL,
    LINK,
    MEAN_FOURTH,
    MEAN_SQUARE,
    RADIUS,
    RUN,
    START,
    UNUSED,
    NodeShape,
    centres_of,
    entries_of,
    entry_of,
    spreads_of,
    write_point,
)

# Uneven cuts leave a child about two thirds full, so sixteen of them hold ten times as much.
_GROWTH_PER_LEVEL = 10
# Coordinates under the nodes of one compiled call: a few hundredths of a second, then Ctrl-C is heeded.
_WORK_AT_ONCE = 1 << 23
_CENTROID_POINTS = 256  # A centre only orders a search, so a sample's will do.


class Sapling(Struct):
    shape: NodeShape
    points: Points
    records: Bytes
    record_bytes: int
    run_rows: int
    nodes: Floats
    ranges: Longs
    """For each node: its start, its end and its depth."""
    node_count: int


@kernel
def _clear(shape: NodeShape, node: Floats, centres: Points, count: int) -> None:
    """Give a node no entries, and `count` centres."""
    for word in range(0, len(node), LANES):
        store(node, word, splat(0.0))
    for slot in range(LANES):
        entry_of(node, slot)[LINK] = UNUSED
    for slot in range(count):
        write_point(centres_of(shape, node), slot, point_at(centres, slot))
    dispatch.clear(shape, node)


@kernel
def _cover(
    shape: NodeShape, node: Floats, slot: int, points: Points, start: int, end: int, earlier: int
) -> None:
    """Stretch an entry, which has its centre and `earlier` points, over a range of points."""
    centre, spreads = scratch_point(points, 0), spreads_of(shape, node)
    for axis in range(shape.axes):
        centre[axis] = centres_of(shape, node)[axis * LANES + slot]
    farthest = 0.0
    squares, fourths = spreads[MEAN_SQUARE + slot] * earlier, spreads[MEAN_FOURTH + slot] * earlier
    for index in range(start, end):
        square = squared_gap(point_at(points, index), centre)
        farthest, squares, fourths = greater(farthest, square), squares + square, fourths + square * square
    spreads[RADIUS + slot] = greater(spreads[RADIUS + slot], math.sqrt(farthest))
    spreads[MEAN_SQUARE + slot] = squares / (earlier + end - start)
    spreads[MEAN_FOURTH + slot] = fourths / (earlier + end - start)
    dispatch.stretch(shape, node, slot, points, start, end)


@kernel
def _centroid(points: Points, start: int, end: int) -> Floats:
    """Of all the points, or of a sample where there are many."""
    centre, count = scratch_point(points, 1), lesser(end - start, _CENTROID_POINTS)
    for axis in range(0, points.stride, LANES):
        sums = splat(0.0)
        for draw in range(count):
            is_whole = count == end - start
            sums = sums + load(
                point_at(points, start + draw) if is_whole else sampled_point(points, start, end, draw), axis
            )
        store(centre, axis, sums / splat(count))
    return centre


@kernel
def _bound(shape: NodeShape, node: Floats, slot: int, points: Points) -> None:
    """Give an entry that covers nothing its centre and bounds."""
    start, end = entry_of(node, slot)[START], entry_of(node, slot)[END]
    write_point(centres_of(shape, node), slot, _centroid(points, start, end))
    _cover(shape, node, slot, points, start, end, 0)


@kernel
def _are_identical(sapling: Sapling, start: int, end: int) -> bool:
    size, order = sapling.record_bytes, sapling.points.order
    first = subspan(sapling.records, payload_of(order[start]) * size, size)
    for index in range(start + 1, end):
        other = subspan(sapling.records, payload_of(order[index]) * size, size)
        for byte in range(ID_BYTES, size):
            if other[byte] != first[byte]:
                return False
    return True


@kernel
def _describe(sapling: Sapling, entry: Ints, start: int, end: int) -> None:
    """Make the entry a run, identical rows, or (link 0, for now) a range still to be divided."""
    entry[FIRST_RUN], entry[START], entry[END] = quotient(start, sapling.run_rows), start, end
    if end - start <= sapling.run_rows:
        entry[LINK] = RUN
    else:
        entry[LINK] = IDENTICAL if _are_identical(sapling, start, end) else 0


@kernel
def _cut_off_copies(sapling: Sapling, start: int, end: int) -> int:
    """If most of a ranked range is copies of one row, at either end, cut there. Otherwise 0."""
    order, run_rows = sapling.points.order, sapling.run_rows
    usual, below, same = order[(start + end) >> 1] >> 32, 0, 0
    for index in range(start, end):
        below += order[index] >> 32 < usual
        same += order[index] >> 32 == usual
    cut = start + quotient(below + run_rows - 1 if below else same, run_rows) * run_rows
    if 2 * same <= end - start or not start < cut < end:
        return 0
    select(order, start, end, cut)
    return cut if _are_identical(sapling, cut if below else start, end if below else cut) else 0


@kernel
def _cut(sapling: Sapling, node: Floats, number: int, start: int, end: int) -> int:
    """Divide a range in two, as the node's `number`-th cut."""
    points = sapling.points
    wanted = dispatch.rank(sapling.shape, node, number, points, start, end)
    cut = _cut_off_copies(sapling, start, end)
    if cut > 0:
        return cut
    runs = quotient(end - start + sapling.run_rows - 1, sapling.run_rows)
    least = greater(runs >> 2, 1)
    first_runs = lesser(
        greater(quotient(wanted + (sapling.run_rows >> 1), sapling.run_rows), least), runs - least
    )
    cut = start + first_runs * sapling.run_rows
    select(points.order, start, end, cut)
    return cut


@kernel
def _divide(sapling: Sapling, node: Floats, start: int, end: int) -> int:
    """Cut the node's largest entry until each is small enough or there are sixteen. Returns how many."""
    small_enough, capacity = sapling.run_rows, LANES * sapling.run_rows
    while capacity < end - start:
        small_enough, capacity = capacity, capacity * _GROWTH_PER_LEVEL
    _describe(sapling, entry_of(node, 0), start, end)
    for used in range(1, LANES):
        largest, most = -1, small_enough
        for slot in range(used):
            entry = entry_of(node, slot)
            if entry[LINK] == 0 and entry[END] - entry[START] > most:
                largest, most = slot, entry[END] - entry[START]
        if largest < 0:
            return used
        start, end = entry_of(node, largest)[START], entry_of(node, largest)[END]
        cut = _cut(sapling, node, used, start, end)
        for slot in range(used, largest + 1, -1):
            for word in range(ENTRY_WORDS):
                entry_of(node, slot)[word] = entry_of(node, slot - 1)[word]
        _describe(sapling, entry_of(node, largest), start, cut)
        _describe(sapling, entry_of(node, largest + 1), cut, end)
    return LANES


@EntryPoint
def _grow(sapling: Sapling, number: int) -> int:
    """Fill some nodes from `number` on, while there is room for their children. Returns the next to fill."""
    shape, points, ranges = sapling.shape, sapling.points, sapling.ranges
    work = 0
    while (
        number < sapling.node_count
        and 3 * (sapling.node_count + LANES) <= len(ranges)
        and work < _WORK_AT_ONCE
    ):
        work += (ranges[3 * number + 1] - ranges[3 * number]) * points.stride
        node = subspan(sapling.nodes, number * shape.words, shape.words)
        _clear(shape, node, points, 0)
        for slot in range(_divide(sapling, node, ranges[3 * number], ranges[3 * number + 1])):
            entry = entry_of(node, slot)
            _bound(shape, node, slot, points)
            if entry[LINK] == 0:
                child = entry[LINK] = sapling.node_count
                ranges[3 * child], ranges[3 * child + 1] = entry[START], entry[END]
                ranges[3 * child + 2] = ranges[3 * number + 2] + 1
                sapling.node_count += 1
        number += 1
    return number


def grow_tree(
    shape: NodeShape, run_rows: int, points: Points, records: np.ndarray, heed: Callable[[], None]
) -> tuple[np.ndarray, int]:
    """Sort `points.order` into tree order. Returns the nodes, root first, and how many levels they make."""
    sapling = Sapling(
        shape=shape,
        points=points,
        records=records,
        record_bytes=records.shape[1],
        run_rows=run_rows,
        node_count=1,
    )
    nodes, ranges = np.empty((0, shape.words), np.float32), np.array([[0, len(records), 1]])
    filled = 0
    while filled < sapling.node_count:
        heed()
        if sapling.node_count + LANES > len(nodes):
            room = sapling.node_count + len(records) // run_rows // 8 + LANES
            grown = np.empty((room, shape.words), np.float32)
            grown[:filled] = nodes[:filled]
            nodes, ranges = grown, np.resize(ranges, (room, 3))
            sapling.assign(nodes=nodes, ranges=ranges)
        filled = _grow(sapling, filled)
    order, entries = points.array("order"), entries_of(nodes[:filled])
    order &= 0xFFFFFFFF
    for _, _, start, end in entries[entries[..., LINK] == IDENTICAL].tolist():
        order[start:end] = order[start:end][np.argsort(ids_of(records)[order[start:end]])]
    return nodes[:filled], int(ranges[:filled, 2].max())


@EntryPoint
def _cover_nodes(shape: NodeShape, nodes: Floats, points: Points) -> None:
    for first in range(0, len(nodes), shape.words):
        node = subspan(nodes, first, shape.words)
        for word in range(ENTRY_LINES * LANES, len(node), LANES):
            store(node, word, splat(0.0))
        dispatch.clear(shape, node)
        for slot in range(LANES):
            if entry_of(node, slot)[LINK] != UNUSED:
                _bound(shape, node, slot, points)


def cover_again(shape: NodeShape, nodes: np.ndarray, points: Points, heed: Callable[[], None]) -> None:
    """Bound every entry anew, after points have changed places."""
    for first in range(0, len(nodes), LANES):
        heed()
        _cover_nodes(shape, nodes[first : first + LANES], points)


@EntryPoint
def cover_clusters(shape: NodeShape, node: Floats, centres: Points, points: Points, counts: Longs) -> None:
    """Stretch a node above the shares over more points, of which `counts[s]` in turn belong to slot s.

    A node of all zeros is first set up around `centres`. Until the shares are placed, every link is
    UNUSED and an entry's end is the number of points that it covers.
    """
    if entry_of(node, 0)[LINK] != UNUSED:
        _clear(shape, node, centres, len(counts))
    start = 0
    for slot in range(len(counts)):
        if counts[slot]:
            entry = entry_of(node, slot)
            _cover(shape, node, slot, points, start, start + counts[slot], entry[END])
            entry[END] += counts[slot]
            start += counts[slot]
