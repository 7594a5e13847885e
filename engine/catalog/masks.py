"""Sets of positions as packed bits, least significant first. None stands for every position."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray

Mask = NDArray[np.uint8]

_BYTES_AT_ONCE = 1 << 17


def empty(positions: int) -> Mask:
    """No position of so many."""
    return np.zeros((positions + 7) // 8, np.uint8)


def insert(mask: Mask, positions: IntArray) -> None:
    """Set bits in place."""
    start, stop = (positions.min() >> 3, (positions.max() >> 3) + 1) if len(positions) else (0, 1)
    if len(positions) < stop - start:
        np.bitwise_or.at(mask, positions >> 3, (1 << (positions & 7)).astype(np.uint8))
    else:  # A byte for every position then takes no more room than `positions`, and is much quicker.
        flags = np.zeros(8 * (stop - start), np.bool_)
        flags[positions - 8 * start] = True
        mask[start:stop] |= np.packbits(flags, bitorder="little")


def contains(mask: Mask, positions: IntArray) -> NDArray[np.bool_]:
    """Whether each position's bit is set."""
    return np.asarray(mask[positions >> 3] >> (positions & 7) & 1, np.bool_)


def count(mask: Mask) -> int:
    """How many bits are set."""
    return int(np.bitwise_count(mask).sum())


def members(mask: Mask) -> IntArray:
    """The positions whose bits are set, ascending."""
    places = np.flatnonzero(mask)
    bits = np.flatnonzero(np.unpackbits(mask[places], bitorder="little"))
    return np.asarray(places[bits >> 3] * 8 + (bits & 7))


def in_pieces(mask: Mask | None, positions: int, step: int) -> Iterator[IntArray]:
    """The members below `positions`, ascending, up to `step` at a time."""
    if mask is None:
        for start in range(0, positions, step):
            yield np.arange(start, min(start + step, positions))
        return
    for start in range(0, len(mask), _BYTES_AT_ONCE):
        found = 8 * start + members(mask[start : start + _BYTES_AT_ONCE])
        found = found[: found.searchsorted(positions)]
        yield from (found[first : first + step] for first in range(0, len(found), step))
