"""The three loops that NumPy cannot do quickly."""

import numpy as np
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.errors import ResultTooLargeError
from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Bytes, Ints, Longs, copy, part

# Arrow's string arrays have 32-bit offsets.
MAX_GATHERED = (1 << 31) - 1


def descend(
    entries: IntArray, fanout: int, root: int, height: int, values: IntArray
) -> tuple[IntArray, IntArray]:
    """For each value, the first leaf entry not below it, and the blocks on the way there."""
    found, trail = np.empty(len(values), np.int64), np.empty((len(values), height), np.int64)
    _descend(entries, fanout, root, height, np.ascontiguousarray(values, np.int64), found, trail)
    return found, trail


@inline
def entry_not_below(entries: Longs, fanout: int, block: int, value: int) -> int:
    """The first such entry of a look-up's block, or else its last."""
    low, high = block * fanout, (block + 1) * fanout - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if entries[2 * middle] < value else (low, middle)
    return low


@EntryPoint
def _descend(
    entries: Longs, fanout: int, root: int, height: int, values: Longs, found: Longs, trail: Longs
) -> None:
    for number in range(len(values)):
        block = root
        for level in range(height):
            trail[number * height + level] = block
            low = found[number] = entry_not_below(entries, fanout, block, values[number])
            # The block is not verified yet, and a child lies before its parent.
            block = lesser(greater(entries[2 * low + 1], 0), block)


def blocks_under(starts: IntArray, lengths: IntArray, block_size: int) -> tuple[IntArray, IntArray]:
    """Every block under some spans of a file: the number of the span, and the block."""
    owners, blocks = np.empty((2, 2 * len(starts) + int(lengths.sum()) // block_size), np.int64)
    count = _blocks_under(starts, lengths, block_size, owners, blocks)
    return owners[:count], blocks[:count]


@EntryPoint
def _blocks_under(starts: Longs, lengths: Longs, block_size: int, owners: Longs, blocks: Longs) -> int:
    count = 0
    for number in range(len(starts)):
        if lengths[number] > 0:
            last = quotient(starts[number] + lengths[number] - 1, block_size)
            for block in range(quotient(starts[number], block_size), last + 1):
                owners[count] = number
                blocks[count] = block
                count += 1
    return count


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
            copy(part(heap, start, length), part(data, filled, length))
            filled += length
    offsets[len(starts)] = filled
