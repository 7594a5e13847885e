"""Copying some rows out of a table file, and counting the blocks that each query's share needs.

Every search on an index with keys or attributes does this, so it is compiled and makes no Arrow
arrays: those wait until somebody asks for the columns.
"""

import numpy as np

from engine.arrays import ByteArray, IntArray
from engine.attributes.blocks import BlockFile
from engine.attributes.kernels import entry_not_below, require_gatherable
from engine.attributes.lookup import LookupShape
from engine.attributes.sorting import PAIR_BYTES
from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Longs, as_ints, as_longs, copy, part, prefetch
from engine.kernels.structs import Struct
from engine.pager.counter import PageSet, empty, empty_into
from engine.pager.mapping import empty_page_set
from engine.pager.reading import (
    DamagedPageError,
    PageFile,
    announce,
    pages_under,
    read_page,
    read_pages,
    refuse,
)

TAKEN = -2
"""Replaces a wanted id once its row has been found."""

_MOST_SPARE_BYTES = 1 << 20


class Layout(Struct):
    """Where a table's parts lie in its file."""

    rows: int
    record_bytes: int
    first_id: int
    root: int
    height: int
    """Of the look-up by id. If 0, the ids count up from `first_id`."""
    heap_start: int
    heap_bytes: int
    spans: Longs
    """For each heap column to copy, where in a record its start lies. Its length follows."""


class _Copier(Struct):
    """One thread's working memory."""

    file: PageFile
    layout: Layout
    of_query: PageSet
    of_call: PageSet
    copied: int
    distinct_blocks: int


@inline
def _row_of(copier: _Copier, row_id: int) -> int:
    """Or a negative number, if the table lacks this id."""
    file, layout = copier.file, copier.layout
    if not layout.height:
        return row_id - layout.first_id if row_id - layout.first_id < layout.rows else -1
    entries, fanout = as_longs(file.data), quotient(file.block_size, PAIR_BYTES)
    target, found = layout.root, -1
    for level in range(layout.height):
        block = target
        read_page(file, copier.of_query, block)
        entry = entry_not_below(entries, fanout, block, row_id)
        found, target = entries[2 * entry], entries[2 * entry + 1]
        if target < 0:
            return -1
        if target >= (block if level + 1 < layout.height else layout.rows):
            refuse(file, block)
    return target if found == row_id else -1


@inline
def _expect(file: PageFile, start: int, size: int) -> None:
    prefetch(file.data, start)
    if file.newly_checked:
        first, last = pages_under(file, start, size)
        announce(file, first, last)


@inline
def _read(copier: _Copier, start: int, size: int) -> Bytes:
    file = copier.file
    if size:
        first, last = pages_under(file, start, size)
        read_pages(file, copier.of_query, first, last)
    return part(file.data, start, size)


@inline
def _span(layout: Layout, records: Bytes, record: int, column: int) -> tuple[Longs, int]:
    """A heap value's start, which can be changed, and its length."""
    at = record * layout.record_bytes + layout.spans[column]
    return as_longs(part(records, at, 8)), as_ints(part(records, at + 8, 4))[0]


@EntryPoint
def _copy_records(
    copier: _Copier, wanted: Longs, offsets: Longs, places: Longs, records: Bytes, blocks: Longs
) -> int:
    """Returns the bytes that the records have in the heap, whose blocks are then checked too."""
    file, layout, size, heap_bytes, copied = copier.file, copier.layout, copier.layout.record_bytes, 0, 0
    file.newly_checked = copier.distinct_blocks = 0
    empty(copier.of_call)
    for query in range(len(blocks)):
        first = copied
        for place in range(offsets[query], offsets[query + 1]):
            row = _row_of(copier, wanted[place]) if wanted[place] >= 0 else -1
            if row >= 0:
                _expect(file, row * size, size)
                places[copied], wanted[place] = place, row
                copied += 1
        for record in range(first, copied):
            row, wanted[places[record]] = wanted[places[record]], TAKEN
            copy(_read(copier, row * size, size), part(records, record * size, size))
            for column in range(len(layout.spans)):
                start, length = _span(layout, records, record, column)
                if not (length >= 0 and 0 <= start[0] <= layout.heap_bytes - length):
                    refuse(file, quotient(row * size, file.block_size))
                _expect(file, layout.heap_start + start[0], length)
        for record in range(first, copied):
            for column in range(len(layout.spans)):
                start, length = _span(layout, records, record, column)
                heap_bytes += len(_read(copier, layout.heap_start + start[0], length))
        blocks[query] += copier.of_query.size
        copier.distinct_blocks += empty_into(copier.of_query, copier.of_call)
    copier.copied = copied
    return heap_bytes


@EntryPoint
def _copy_heap(copier: _Copier, records: Bytes, heap: Bytes) -> None:
    """Give the copied records a heap of their own."""
    layout, filled = copier.layout, 0
    for record in range(copier.copied):
        for column in range(len(layout.spans)):
            start, length = _span(layout, records, record, column)
            copy(part(copier.file.data, layout.heap_start + start[0], length), part(heap, filled, length))
            start[0] = filled
            filled += length


class Excerpts:
    """Copies rows out of one file. Safe to share among threads."""

    def __init__(self, file: BlockFile, record_bytes: int, spans: list[int], by_id: bool) -> None:
        """Unless `by_id`, rows are asked for by their numbers."""
        about = file.description
        self._file, self._record_bytes, self._columns = file, record_bytes, len(spans)
        self._idle: list[_Copier] = []
        self._layout = Layout(
            rows=about["rows"],
            record_bytes=record_bytes,
            heap_start=about["heap_block"] * file.block_size,
            heap_bytes=about["heap_bytes"],
            spans=np.array(spans, np.int64),
        )
        if by_id and about["by_id"]:
            lookup = LookupShape(*about["by_id"])
            self._layout.assign(root=lookup.root, height=lookup.height)
        elif by_id:
            self._layout.first_id = about["first_id"]

    def take(
        self, wanted: IntArray, offsets: IntArray, blocks: IntArray
    ) -> tuple[IntArray, ByteArray, ByteArray, int]:
        """As `Table.take`. Returns the places found, their records, their heap, and the distinct blocks."""
        try:
            copier = self._idle.pop()
        except IndexError:
            sets = {name: empty_page_set(self._file.blocks) for name in ("of_query", "of_call")}
            copier = _Copier(file=self._file.pages.view, layout=self._layout, **sets)
        room = len(wanted)
        if room * self._record_bytes > _MOST_SPARE_BYTES:  # nearly all may be padding
            room = int(np.count_nonzero(wanted >= 0))
        places, records = np.empty(room, np.int64), np.empty(room * self._record_bytes, np.uint8)
        try:
            heap_bytes = _copy_records.compiled(copier, wanted, offsets, places, records, blocks)
        except DamagedPageError:
            raise self._file.pages.damage(copier.file.damaged_page) from None
        require_gatherable(heap_bytes, self._columns)
        heap, copied, distinct = np.empty(heap_bytes, np.uint8), copier.copied, copier.distinct_blocks
        if self._columns:
            _copy_heap.compiled(copier, records, heap)
        self._idle.append(copier)
        return places[:copied], records[: copied * self._record_bytes], heap, distinct
