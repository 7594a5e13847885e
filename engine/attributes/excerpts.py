"""Copying some rows out of a table file, and counting the blocks that each query's share needs.

Every search on an index with keys or attributes does this, so it is compiled and makes no Arrow
arrays: those wait until somebody asks for the columns.
"""

import numpy as np
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.attributes.kernels import require_gatherable
from engine.attributes.lookup import find_record
from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Longs, as_ints, as_longs, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import announce, prefetch_bytes
from engine.pager.blocks import BlockFile
from engine.pager.counter import IO_COUNTERS, close_tally
from engine.pager.file import Reader, begin_reading
from engine.pager.reading import copy_out, read_page
from engine.pager.state import PageFile, pages_under, refuse

# Room for this much is made without first counting how much is needed.
_MOST_SPARE_BYTES = 1 << 20


class Layout(Struct):
    """Where a table's parts lie in its file."""

    rows: int
    record_bytes: int
    by_id: Longs
    """The shape of the look-up that a table of format 1 may have. Its rows are then wanted by id."""
    heap_start: int
    heap_bytes: int
    spans: Longs
    """For each heap column to copy, where in a record its start lies. Its length follows."""


@inline
def _row_of(reader: Reader, layout: Layout, wanted: int, first: int) -> int:
    """Or a negative number, if the table lacks it. Row 0 is wanted as `first`."""
    if len(layout.by_id):
        return find_record(reader, layout.by_id, wanted, 0) if wanted >= 0 else -1
    return wanted - first if wanted - first < layout.rows else -1


@inline
def _expect(file: PageFile, start: int, size: int) -> None:
    prefetch_bytes(file, start, 1)
    if file.fetched and size:
        first, last = pages_under(file, start, size)
        announce(file, first, last)


@inline
def _span(layout: Layout, records: Bytes, record: int, column: int) -> tuple[int, int]:
    """A heap value's start and length."""
    at = record * layout.record_bytes + layout.spans[column]
    return as_longs(subspan(records, at, 8))[0], as_ints(subspan(records, at + 8, 4))[0]


@inline
def _copy_record(reader: Reader, layout: Layout, row: int, out: Bytes) -> int:
    """Returns the bytes that it has in the heap, which are then on their way."""
    file, heap_bytes = reader.file, 0
    copy_out(file, reader.tally, reader.cursor, row * layout.record_bytes, out)
    for column in range(len(layout.spans)):
        start, length = _span(layout, out, 0, column)
        if not (length >= 0 and 0 <= start <= layout.heap_bytes - length):
            refuse(file, quotient(row * layout.record_bytes, file.block_size))
            return 0
        _expect(file, layout.heap_start + start, length)
        heap_bytes += length
    return heap_bytes


@inline
def _count_for(reader: Reader, counters: Longs, query: int) -> None:
    """End the last query's count, and begin this one's. -1 begins none."""
    close_tally(reader.tally, subspan(counters, 0, 0))
    reader.tally.counters = (
        subspan(counters, query * IO_COUNTERS, IO_COUNTERS) if query >= 0 else reader.counters
    )


@kernel
def _copy_heap(
    reader: Reader,
    layout: Layout,
    offsets: Longs,
    counters: Longs,
    held: Longs,
    records: Bytes,
    heap: Bytes,
) -> None:
    """One column after another. Each takes the spare end of `held` to remember how far it has come."""
    columns, copied, filled = len(layout.spans), held[len(held) - 1], 0
    ends = subspan(held, len(held) - 1 - columns, columns)
    for column in range(columns):
        ends[column] = filled
        for record in range(copied):
            filled += _span(layout, records, record, column)[1]
    record = 0
    for query in range(len(offsets) - 1):
        _count_for(reader, counters, query)
        while record < copied and held[record] < offsets[query + 1]:
            for column in range(columns):
                start, length = _span(layout, records, record, column)
                out = subspan(heap, ends[column], length)
                copy_out(reader.file, reader.tally, reader.cursor, layout.heap_start + start, out)
                ends[column] += length
            record += 1
    _count_for(reader, counters, -1)


@EntryPoint
def _copy_rows(
    reader: Reader,
    layout: Layout,
    wanted: Longs,
    first: int,
    offsets: Longs,
    counters: Longs,
    held: Longs,
    records: Bytes,
    heap: Bytes,
) -> int:
    """Returns the bytes that they have in the heap, which are copied only if they fit.

    The last of `held` is set to their number. A second call, which wants none, copies the heap alone.
    """
    file, size, heap_bytes, copied = begin_reading(reader, False), layout.record_bytes, 0, 0
    for query in range(len(offsets) - 1 if len(wanted) else 0):
        _count_for(reader, counters, query)
        before = copied
        for hit in range(offsets[query], offsets[query + 1]):
            row = _row_of(reader, layout, wanted[hit], first)
            if row >= 0:
                _expect(file, row * size, size)
                held[copied] = hit
                copied += 1
        for record in range(before, copied):
            row = _row_of(reader, layout, wanted[held[record]], first)
            heap_bytes += _copy_record(reader, layout, row, subspan(records, record * size, size))
        held[len(held) - 1] = copied
    _count_for(reader, counters, -1)
    if len(layout.spans) and heap_bytes <= len(heap):
        _copy_heap(reader, layout, offsets, counters, held, records, heap)
    return heap_bytes


@EntryPoint
def _find_unreadable(
    reader: Reader, layout: Layout, wanted: Longs, first: int, record: Bytes, is_unreadable: Bytes
) -> None:
    file = begin_reading(reader, True)
    for index in range(len(wanted)):
        file.failed_page = -1
        row = _row_of(reader, layout, wanted[index], first)
        if row >= 0 and file.failed_page < 0:
            _copy_record(reader, layout, row, record)
            for column in range(len(layout.spans) if file.failed_page < 0 else 0):
                start, length = _span(layout, record, 0, column)
                low, high = pages_under(file, layout.heap_start + start, length)
                for page in range(low, high + 1 if length else low):
                    read_page(file, reader.tally, reader.cursor, page)
        is_unreadable[index] = file.failed_page >= 0


class Excerpts:
    """Copies rows out of one file. Safe to share among threads."""

    def __init__(self, file: BlockFile, record_bytes: int, spans: list[int]) -> None:
        about = file.description
        self._pages, self._record_bytes, self._columns = file.pages, record_bytes, len(spans)
        self._usual_heap_bytes = 2 * about["heap_bytes"] // max(about["rows"], 1) + 1 if spans else 0
        self._layout = Layout(
            rows=about["rows"],
            record_bytes=record_bytes,
            by_id=np.array(about.get("by_id") or [], np.int64),
            heap_start=about["heap_block"] * file.block_size,
            heap_bytes=about["heap_bytes"],
            spans=np.array(spans, np.int64),
        )

    def take(
        self, wanted: IntArray, first: int, offsets: IntArray, counters: IntArray
    ) -> tuple[IntArray, ByteArray, ByteArray]:
        """Which of the wanted rows are here, their records, and their heap."""
        room, call = len(wanted), self._pages.call
        if room * self._record_bytes > _MOST_SPARE_BYTES:  # nearly all may be padding
            room = int(np.count_nonzero(wanted >= first))
        held, records = (
            np.zeros(room + self._columns + 1, np.int64),
            np.empty(room * self._record_bytes, np.uint8),
        )
        heap = np.empty(min(room * self._usual_heap_bytes, _MOST_SPARE_BYTES), np.uint8)
        size = call(_copy_rows, self._layout, wanted, first, offsets, counters, held, records, heap)
        if size > len(heap):
            require_gatherable(size, self._columns)
            heap = np.empty(size, np.uint8)
            call(_copy_rows, self._layout, wanted[:0], first, offsets, counters, held, records, heap)
        copied = held.item(-1)
        return held[:copied], records[: copied * self._record_bytes], heap[:size]

    def unreadable(self, wanted: IntArray, first: int) -> NDArray[np.bool_]:
        """Whether each row is here, and needs a damaged block."""
        flags, record = np.empty(len(wanted), np.bool_), np.empty(self._record_bytes, np.uint8)
        self._pages.call(_find_unreadable, self._layout, np.ascontiguousarray(wanted), first, record, flags)
        return flags
