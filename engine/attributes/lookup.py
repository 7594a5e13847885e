"""A static B-tree from int64 values to record numbers.

Every block is an array of (value, target) entries in ascending order. In a leaf the target is a
record. Above, the value is the greatest in a child block and the target is that block. A level's
last block is filled with (greatest int64, -1). Leaves are consecutive and the root comes last.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from engine.arrays import IntArray
from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import quotient
from engine.kernels.spans import Longs, as_longs
from engine.pager.blocks import BlockFileWriter
from engine.pager.file import PagedFile, Reader, begin_reading
from engine.pager.reading import read_page
from engine.pager.state import refuse
from engine.segment.sorting import PAIR_BYTES

FILLER = (np.iinfo(np.int64).max, -1)
_ENTRIES_AT_ONCE = 1 << 18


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


@inline
def _block(reader: Reader, block: int) -> Longs:
    return as_longs(read_page(reader.file, reader.tally, reader.cursor, block))


@inline
def find_record(reader: Reader, tree: Longs, value: int, skipped: int) -> int:
    """The record of a value, after `skipped` others with the same value. Negative if there is none.

    `tree` is a LookupShape.
    """
    first_leaf, root, height, rows = tree[0], tree[1], tree[2], tree[3]
    fanout, block = quotient(reader.file.block_size, PAIR_BYTES), root
    for level in range(height - 1, -1, -1):
        entries, low, high = _block(reader, block), 0, fanout - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if entries[2 * middle] < value else (low, middle)
        if not level and skipped:
            block, low = block + quotient(low + skipped, fanout), (low + skipped) % fanout
            if (block - first_leaf) * fanout + low >= rows:
                return -1
            entries = _block(reader, block)
        found, target = entries[2 * low], entries[2 * low + 1]
        if target < 0 or (not level and (found != value)):
            return -1
        if target >= (block if level else rows):  # a child lies before its parent
            refuse(reader.file, block)
            return -1
        block = target
    return block


@EntryPoint
def _find_records(reader: Reader, tree: Longs, values: Longs, skipped: int, out: Longs) -> None:
    begin_reading(reader, False)
    for index in range(len(values)):
        out[index] = find_record(reader, tree, values[index], skipped)


class Lookup:
    """Reads a tree. Safe to share among threads."""

    def __init__(self, pages: PagedFile, shape: LookupShape) -> None:
        self._pages, self._shape, self._tree = pages, shape, np.array(shape)

    def records_of(self, values: IntArray, skipped: int = 0, reader: Reader | None = None) -> IntArray:
        """As `find_record`, for each value."""
        records = np.empty(len(values), np.int64)
        self._pages.call(
            _find_records, self._tree, np.ascontiguousarray(values), skipped, records, reader=reader
        )
        return records

    def repeated(self) -> Iterator[IntArray]:
        """The records whose value equals the one before it in the tree."""
        origin, entries = self._shape.first_leaf * self._pages.block_size, self._shape.entries
        for start in range(0, entries, _ENTRIES_AT_ONCE):
            count = min(_ENTRIES_AT_ONCE + 1, entries - start)
            pairs = (
                self._pages.read(origin + start * PAIR_BYTES, count * PAIR_BYTES)
                .view(np.int64)
                .reshape(-1, 2)
            )
            if len(records := pairs[1:, 1][pairs[1:, 0] == pairs[:-1, 0]]):
                yield records
