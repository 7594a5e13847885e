"""Which positions a query may return: those that the filter allows, inside its window."""

from engine.kernels.compiler import inline
from engine.kernels.scalars import count_ones, greater, lesser, low_ones
from engine.kernels.spans import Ints, Longs
from engine.kernels.structs import Struct


class Filter(Struct):
    allowed: Longs
    """A bit per position, and a spare word. Empty if every row is allowed."""
    allowed_before: Ints
    """For each word of `allowed`, the bits set in earlier ones."""
    listed: Longs
    """If not empty, the only allowed positions: so few that the tree may not be worth reading."""


class Window(Struct):
    """The positions that one query wants. A self-join looks only at later rows."""

    start: int
    end: int
    component: int
    stretches: Ints
    """If not empty, it wants no row of its own component. For each position, two words: the component of the
    first allowed row from there on, and where the first allowed row of another component follows."""


@inline
def allowed_bits(rows: Filter, start: int, end: int) -> int:
    """A bit for each of up to 64 positions from `start`."""
    bits = low_ones(end - start)
    if len(rows.allowed):
        word, shift = start >> 6, start & 63
        low = rows.allowed[word] >> shift & low_ones(64 - shift)
        bits &= low | rows.allowed[word + 1] << (63 - shift) << 1
    return bits


@inline
def _allowed_below(rows: Filter, position: int) -> int:
    word = position >> 6
    return rows.allowed_before[word] + count_ones(rows.allowed[word] & low_ones(position & 63))


@inline
def allowed_between(rows: Filter, start: int, end: int) -> int:
    if len(rows.allowed):
        return _allowed_below(rows, end) - _allowed_below(rows, start)
    return end - start


@inline
def first_wanted(window: Window, start: int) -> int:
    """From `start` up to here, any allowed row is outside the window or of the query's own component."""
    if 0 <= 2 * start < len(window.stretches) and window.stretches[2 * start] == window.component:
        return window.stretches[2 * start + 1]
    return greater(start, window.start)


@inline
def window_bits(window: Window, start: int) -> int:
    return low_ones(window.end - start) & ~low_ones(first_wanted(window, start) - start)


@inline
def overlaps(window: Window, start: int, end: int) -> bool:
    return first_wanted(window, start) < lesser(end, window.end)


@inline
def is_open(window: Window, start: int, end: int) -> bool:
    """Whether all of these positions are wanted, by a query that has no component."""
    return (window.start <= start) & (end <= window.end)
