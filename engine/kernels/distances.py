"""The float64 sums that the metrics are defined by. `engine/metrics/` has the metrics themselves.

Column j is summed in lane j mod 16, in order, and the lanes are then added half to half. Nothing
is fused or reordered, so a pair has the same bits on every CPU, the C library's functions aside.
Both operands are padded with zeros to a multiple of LANES.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, absolute, greatest, load_wide, maximum, splat_wide, store, total
from engine.kernels.scalars import greater, lesser, power_of_two_below
from engine.kernels.spans import Doubles, subspan

TINY_SUM = 1e-270
"""Below this a sum of powers may have lost terms to underflow, so it is redone magnified."""

_MAGNIFIED = 2.0**600


@inline
def sum_of_squares(a: Doubles, b: Doubles, scales: Doubles, factor: float) -> float:
    """Of the gaps, times a power of two, and over the scales unless those are empty."""
    sums = splat_wide(0.0)
    for j in range(0, len(a), LANES):
        gap = (load_wide(a, j) - load_wide(b, j)) * splat_wide(greater(factor, 1.0))
        if len(scales):
            gap = gap / load_wide(scales, j) * splat_wide(lesser(factor, 1.0))
        sums = sums + gap * gap
    return total(sums)


@kernel
def _extreme_length(a: Doubles, b: Doubles, scales: Doubles, squares: float) -> float:
    """Only tiny scales can make a sum overflow, and then it is redone shrunk."""
    factor = _MAGNIFIED if squares < TINY_SUM else 1.0 / _MAGNIFIED
    return math.sqrt(sum_of_squares(a, b, scales, factor)) / factor


@inline
def scaled_length(a: Doubles, b: Doubles, scales: Doubles) -> float:
    squares = sum_of_squares(a, b, scales, 1.0)
    return math.sqrt(squares) if TINY_SUM <= squares < math.inf else _extreme_length(a, b, scales, squares)


@inline
def euclidean(a: Doubles, b: Doubles) -> float:
    return scaled_length(a, b, subspan(a, 0, 0))


@kernel
def dot(a: Doubles, b: Doubles) -> float:
    sums = splat_wide(0.0)
    for j in range(0, len(a), LANES):
        sums = sums + load_wide(a, j) * load_wide(b, j)
    return total(sums)


@kernel
def take_gaps(query: Doubles, row: Doubles) -> float:
    """Replace the row by the query less it. Returns the size of the greatest gap."""
    largest = splat_wide(0.0)
    for j in range(0, len(row), LANES):
        gap = load_wide(query, j) - load_wide(row, j)
        store(row, j, gap)
        largest = maximum(largest, absolute(gap))
    return greatest(largest)


@kernel
def divide(values: Doubles, divisor: float) -> None:
    for j in range(0, len(values), LANES):
        store(values, j, load_wide(values, j) / splat_wide(divisor))


@kernel
def normalise(values: Doubles) -> float:
    """Divide by a power of two, which is returned, so that squares neither overflow nor vanish."""
    largest = splat_wide(0.0)
    for j in range(0, len(values), LANES):
        largest = maximum(largest, absolute(load_wide(values, j)))
    unit = power_of_two_below(greatest(largest))
    for j in range(0, len(values), LANES):
        store(values, j, load_wide(values, j) * splat_wide(1.0 / unit))
    return unit
