"""Points in memory while a tree is grown over them."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, load, multiply_add, splat, total
from engine.kernels.scalars import payload_of, scramble
from engine.kernels.spans import Floats, Longs, subspan
from engine.kernels.structs import Struct


class Points(Struct):
    """Points never move. A tree sorts `order`, whose payloads are their numbers, by `ranked` keys."""

    coordinates: Floats
    stride: int
    """A multiple of LANES. The spare coordinates are zero."""
    order: Longs
    scratch: Floats
    """Room for SCRATCH_POINTS points."""
    sample: Floats
    """Room for SAMPLE_SIZE numbers."""
    seed: int


SCRATCH_POINTS = 2
SAMPLE_SIZE = 128


@inline
def point_at(points: Points, index: int) -> Floats:
    return subspan(points.coordinates, payload_of(points.order[index]) * points.stride, points.stride)


@inline
def scratch_point(points: Points, number: int) -> Floats:
    return subspan(points.scratch, number * points.stride, points.stride)


@inline
def sampled_point(points: Points, start: int, end: int, draw: int) -> Floats:
    """A pseudo-random point of the range, the same for the same draw. A short range gives each in turn."""
    if draw < end - start <= SAMPLE_SIZE:
        return point_at(points, start + draw)
    chance = scramble(points.seed + (start << 32) + (draw << 24) + end)
    return point_at(points, start + (chance * (end - start) >> 31))


@inline
def squared_gap(a: Floats, b: Floats) -> float:
    squares = splat(0.0)
    for axis in range(0, len(a), LANES):
        gap = load(a, axis) - load(b, axis)
        squares = multiply_add(gap, gap, squares)
    return total(squares)


@kernel
def select(keys: Longs, start: int, end: int, cut: int) -> None:
    """Rearrange distinct keys so that those before `cut` are the least."""
    while end - start > 1 and start < cut < end:
        pick = start + (scramble((start << 32) + end) * (end - start) >> 31)
        pivot = keys[pick]
        keys[pick] = keys[end - 1]
        below = start
        # Always swapping is quicker than a branch that is wrong half of the time.
        for index in range(start, end - 1):
            key = keys[index]
            keys[index] = keys[below]
            keys[below] = key
            below += key < pivot
        keys[end - 1] = keys[below]
        keys[below] = pivot
        if cut <= below:
            end = below
        else:
            start = below + 1
