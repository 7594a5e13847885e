"""The three norms that bounds are taken in, sixteen points at a time."""

from engine.kernels.compiler import inline
from engine.kernels.lanes import LANES, Lanes, absolute, load, maximum, multiply_add, splat, square_root
from engine.kernels.spans import Floats

L2, L1, L_INFINITY = range(3)


@inline
def accumulate(norm: int, reduced: Lanes, gap: Lanes) -> Lanes:
    """Add one axis to a reduced length: under L2 the length's square, otherwise the length itself."""
    if norm == L2:
        return multiply_add(gap, gap, reduced)
    if norm == L1:
        return reduced + absolute(gap)
    return maximum(reduced, absolute(gap))


@inline
def length_of(norm: int, reduced: Lanes) -> Lanes:
    return square_root(reduced) if norm == L2 else reduced


@inline
def reduced_length(norm: int, length: float) -> Lanes:
    """A length to compare reduced ones with. Its square may round to infinity, which prunes nothing."""
    return splat(length * length if norm == L2 else length)


@inline
def combine(norm: int, reduced: Lanes, other: Lanes) -> Lanes:
    """Two reduced lengths, over different axes, as one."""
    return maximum(reduced, other) if norm == L_INFINITY else reduced + other


@inline
def distances_to(norm: int, point: Floats, others: Floats) -> Lanes:
    """From one point to sixteen others, which are stored axis by axis."""
    reduced = splat(0.0)
    for axis in range(len(others) >> 4):
        reduced = accumulate(norm, reduced, load(others, axis * LANES) - splat(point[axis]))
    return length_of(norm, reduced)


def float32_slack(axes: int) -> float:
    """A relative error that no float32 length over this many axes exceeds.

    Each axis rounds its gap, its square and the sum, by 2⁻²⁴ each; this allows twice that, and
    sixteen more roundings for roots, comparisons and the conversions between types.
    """
    return (axes + 16) * 2.0**-23
