"""A static B-tree from int64 values to record numbers.

Every block is an array of (value, target) entries in ascending order. In a leaf the target is a
record. Above, the value is the greatest in a child block and the target is that block. A level's
last block is filled with (greatest int64, -1). Leaves are consecutive and the root comes last.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from engine.arrays import IntArray
from engine.attributes.blocks import BlockFile, BlockFileWriter
from engine.attributes.kernels import descend
from engine.attributes.sorting import PAIR_BYTES

FILLER = (np.iinfo(np.int64).max, -1)
SCAN_ENTRIES = 1 << 18


class LookupShape(NamedTuple):
    """Where a tree lies in its file."""

    first_leaf: int
    root: int
    height: int
    entries: int


def places_in(held: IntArray, wanted: IntArray) -> IntArray:
    """The place of each wanted value in a short unsorted array, or -1: the look-up for rows in memory."""
    if not len(held):
        return np.full(len(wanted), -1)
    if len(wanted) <= 16:
        places = (wanted[:, None] == held).argmax(axis=1)
    else:
        order = np.argsort(held)
        places = order[np.searchsorted(held[order], wanted).clip(max=len(held) - 1)]
    return np.where(held[places] == wanted, places, -1)


def write_lookup(writer: BlockFileWriter, pairs: Iterable[IntArray]) -> LookupShape:
    """Write a tree over one or more (value, record) pairs, which come in ascending order."""
    writer.end_block()
    first_leaf = writer.blocks
    parents, entries = _write_level(writer, pairs)
    height = 1
    while len(parents) > 1:
        parents, _ = _write_level(writer, [parents])
        height += 1
    return LookupShape(first_leaf, writer.blocks - 1, height, entries)


def _write_level(writer: BlockFileWriter, chunks: Iterable[IntArray]) -> tuple[IntArray, int]:
    fanout = writer.block_size // PAIR_BYTES
    first_block, count, greatest = writer.blocks, 0, []
    for pairs in chunks:
        greatest.append(pairs[(fanout - 1 - count) % fanout :: fanout, 0].copy())
        writer.write(pairs)
        count += len(pairs)
    if count % fanout:
        writer.write(np.tile(FILLER, (-count % fanout, 1)))
        greatest.append(np.array(FILLER[:1]))
    return np.column_stack([np.concatenate(greatest), np.arange(first_block, writer.blocks)]), count


class Lookup:
    """Reads a tree. Safe to share among threads."""

    def __init__(self, file: BlockFile, shape: LookupShape) -> None:
        self.shape = shape
        self._file = file
        self._fanout = file.block_size // PAIR_BYTES
        self._entries = file.data[: (shape.root + 1) * file.block_size].view(np.int64).reshape(-1, 2)
        self._first = shape.first_leaf * self._fanout
        self._stop = self._first + shape.entries

    def probe(self, values: IntArray) -> tuple[IntArray, IntArray]:
        """Each value's first record, or -1, and the (n, height) blocks read. The caller verifies them."""
        entries, trail = self._descend(values)
        pairs = self._entries.take(entries, axis=0)
        return np.where(pairs[:, 0] == values, pairs[:, 1], -1), trail

    def matches(self, values: IntArray) -> Iterator[tuple[IntArray, IntArray]]:
        """Every match, as places in `values` and their records. A value that repeats takes more rounds."""
        entries, trail = self._descend(values)
        self._file.require(trail)
        places = (self._entries[entries, 0] == values).nonzero()[0]
        while len(places):
            places = places[entries[places] < self._stop]
            self._file.require(entries[places] // self._fanout)
            places = places[self._entries[entries[places], 0] == values[places]]
            if len(places):
                yield places, self._entries[entries[places], 1]
            entries += 1

    def repeated(self) -> Iterator[IntArray]:
        """The records whose value equals the one before it in the tree."""
        for start in range(self._first, self._stop, SCAN_ENTRIES):
            stop = min(start + SCAN_ENTRIES + 1, self._stop)
            self._file.require(np.arange(start // self._fanout, (stop - 1) // self._fanout + 1))
            pairs = self._entries[start:stop]
            records = pairs[1:, 1][pairs[1:, 0] == pairs[:-1, 0]]
            if len(records):
                yield records

    def _descend(self, values: IntArray) -> tuple[IntArray, IntArray]:
        return descend(self._entries, self._fanout, self.shape.root, self.shape.height, values)
