"""A node's layout, which is the same in every tree but for the bound lines.

A node is lines of sixteen 4-byte words. Lane s of a line belongs to the entry in slot s.

    4 lines        the entries, four words each: link, first run, start, end
    bound lines    the tree's own: boxes for the CTree, vantage points and shells for the VP-tree
    3 lines        of each entry's rows, about its centre: radius, mean distance², mean distance⁴
    `axes` lines   the centres

An entry covers positions `start` up to `end`. Its link is a child node's number, or else says that
it is one RUN (rows that are scanned together; without sketches, one leaf), or IDENTICAL: copies of
one row, in order of id, which one distance settles. An UNUSED slot has infinite lower bounds.
"""

import math

import numpy as np

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, lane, splat, store
from engine.kernels.norms import L2, distances_to
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Floats, Ints, as_ints, subspan
from engine.kernels.structs import Struct

LINK, FIRST_RUN, START, END = range(4)
RUN, IDENTICAL, UNUSED = -1, -2, -3

ENTRY_WORDS = 4
ENTRY_LINES = 4
SPREAD_LINES = 3
RADIUS, MEAN_SQUARE, MEAN_FOURTH = 0, LANES, 2 * LANES

MAX_HEIGHT = 64  # Far above what a build makes. It ends a descent along damaged links.


class NodeShape(Struct):
    tree: int
    norm: int
    axes: int
    bound_lines: int
    words: int
    slack: float
    """The relative error of a float32 length over `axes`."""


def entries_of(nodes: np.ndarray) -> np.ndarray:
    """A view of an array of nodes as (node, slot, word)."""
    return nodes[:, : ENTRY_LINES * LANES].view(np.int32).reshape(len(nodes), LANES, ENTRY_WORDS)


@inline
def entry_of(node: Floats, slot: int) -> Ints:
    return as_ints(subspan(node, slot * ENTRY_WORDS, ENTRY_WORDS))


@inline
def bounds_of(shape: NodeShape, node: Floats) -> Floats:
    return subspan(node, ENTRY_LINES * LANES, shape.bound_lines * LANES)


@inline
def spreads_of(shape: NodeShape, node: Floats) -> Floats:
    return subspan(node, (ENTRY_LINES + shape.bound_lines) * LANES, SPREAD_LINES * LANES)


@inline
def centres_of(shape: NodeShape, node: Floats) -> Floats:
    return subspan(node, shape.words - shape.axes * LANES, shape.axes * LANES)


@inline
def is_sound(entry: Ints, nodes: int, positions: int, runs: int, run_rows: int) -> bool:
    """Whether an entry points inside a segment that has so many of each."""
    link, start, end = entry[LINK], entry[START], entry[END]
    is_inside = (link >= IDENTICAL) & (link < nodes) & (start >= 0) & (start < end)
    is_inside &= (end <= positions) & (entry[FIRST_RUN] >= 0) & (entry[FIRST_RUN] < runs)
    return is_inside & ((link != RUN) | (end - start <= run_rows))


@inline
def centre_distances(shape: NodeShape, node: Floats, point: Floats) -> Lanes:
    return distances_to(L2, point, centres_of(shape, node))


@kernel
def write_point(lines: Floats, number: int, point: Floats) -> None:
    """As one of sixteen that are stored axis by axis."""
    for axis in range(len(lines) >> 4):
        lines[axis * LANES + number] = point[axis]


@kernel
def empty_intervals(intervals: Floats) -> None:
    """Set pairs of lines, lows then highs, to hold nothing."""
    for at in range(0, len(intervals), 2 * LANES):
        store(intervals, at, splat(math.inf))
        store(intervals, at + LANES, splat(-math.inf))


@kernel
def stretch_intervals(intervals: Floats, first: int, slot: int, lows: Lanes, highs: Lanes) -> None:
    """Stretch an entry's intervals, from number `first` on, over a lane each."""
    for number in range(first, lesser(first + LANES, len(intervals) >> 5)):
        at = 2 * number * LANES + slot
        intervals[at] = lesser(intervals[at], lane(lows, number - first))
        intervals[at + LANES] = greater(intervals[at + LANES], lane(highs, number - first))
