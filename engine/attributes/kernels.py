"""Gathering spans of bytes that are in memory, which NumPy cannot do quickly."""

import numpy as np
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.errors import ResultTooLargeError
from engine.kernels.compiler import EntryPoint
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Bytes, Ints, Longs, copy, subspan

# Arrow's string arrays have 32-bit offsets.
MAX_GATHERED = (1 << 31) - 1


def require_gatherable(size: int, columns: int) -> None:
    """Refuse more bytes than so many columns can hold."""
    if size > MAX_GATHERED * columns:
        raise ResultTooLargeError("These rows hold over 2 GB in one column. Ask for fewer at a time.")


def gather_spans(heap: ByteArray, starts: IntArray, lengths: IntArray) -> tuple[NDArray[np.int32], ByteArray]:
    """Some spans of the heap, end to end, and their n + 1 offsets."""
    total = int(lengths.sum())
    require_gatherable(total, columns=1)
    offsets, data = np.empty(len(starts) + 1, np.int32), np.empty(total, np.uint8)
    _gather_spans(heap, starts, lengths, offsets, data)
    return offsets, data


@EntryPoint
def _gather_spans(heap: Bytes, starts: Longs, lengths: Longs, offsets: Ints, data: Bytes) -> None:
    filled = 0
    for number in range(len(starts)):
        offsets[number] = filled
        start = greater(starts[number], 0)
        length = lesser(lengths[number], lesser(len(heap) - start, len(data) - filled))
        if length > 0:
            copy(subspan(heap, start, length), subspan(data, filled, length))
            filled += length
    offsets[len(starts)] = filled
