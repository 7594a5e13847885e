"""Which positions a query may return: those that the filter allows, inside its window."""

from engine.kernels.compiler import inline
from engine.kernels.scalars import count_ones, low_ones
from engine.search.state import Query, Task


@inline
def allowed_bits(task: Task, start: int, end: int) -> int:
    """A bit for each of up to 64 positions from `start`."""
    bits = low_ones(end - start)
    if len(task.allowed):
        word, shift = start >> 6, start & 63
        low = task.allowed[word] >> shift & low_ones(64 - shift)
        bits &= low | task.allowed[word + 1] << (63 - shift) << 1
    return bits


@inline
def window_bits(query: Query, start: int) -> int:
    return low_ones(query.window_end - start) & ~low_ones(query.window_start - start)


@inline
def _allowed_below(task: Task, position: int) -> int:
    return task.allowed_before[position >> 6] + count_ones(
        task.allowed[position >> 6] & low_ones(position & 63)
    )


@inline
def allowed_between(task: Task, start: int, end: int) -> int:
    if len(task.allowed):
        return _allowed_below(task, end) - _allowed_below(task, start)
    return end - start


@inline
def overlaps_window(query: Query, start: int, end: int) -> bool:
    return (start < query.window_end) & (end > query.window_start)
