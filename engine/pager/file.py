"""An open file of checksummed pages, and how Python reads it."""

import errno
import io
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine.errors import CorruptIndexError
from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Bytes, Longs, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import HUGE_PAGE, announce_now
from engine.pager.cache import WORTH_OF_ROWS, Cache, Frames, drop_pages
from engine.pager.checksum import block_checksums
from engine.pager.counter import CACHE_MISSES, OTHER_PAGES, Tally, bitmap_words, close_tally, new_tally
from engine.pager.geometry import blocks_for
from engine.pager.reading import copy_out, read, read_page
from engine.pager.state import (
    CHECKSUM_BYTES,
    Cursor,
    DamagedPageError,
    PageError,
    PageFile,
    SystemCalls,
    new_cursor,
    pages_under,
    refuse,
)
from engine.system import maps

_SYSTEM = SystemCalls(**maps.CALLS._asdict(), memory_page=maps.MEMORY_PAGE)
# A smaller file is read quickly enough without a second map.
_LEAST_READ_IN_BULK = 4 * HUGE_PAGE
# Long enough that a system call costs little beside its bytes.
_COPIED_AT_ONCE = 64 << 10
# Enough requests to keep a device busy, and few enough to return to Python within a second.
_CHECKED_AT_ONCE = 8 << 20
# The system takes longer than this to drop many pages, and so many are enough to see that it has.
_SECONDS_BETWEEN_PROBES, _PAGES_PROBED = 0.1, 8


class Reads:
    """The distinct pages that some work needed, and those fetched that no query has been charged yet."""

    __slots__ = ("misses", "pages")

    def __init__(self, pages: int = 0, misses: int = 0) -> None:
        self.pages, self.misses = pages, misses

    def take_misses(self) -> int:
        misses, self.misses = self.misses, 0
        return misses


class Reader(Struct):
    """All that one thread needs to read one file. Entry points that take it first go through `call`."""

    file: PageFile
    tally: Tally
    cursor: Cursor
    counters: Longs
    """The tally's, unless it has been given a query's."""


@inline
def begin_reading(reader: Reader, salvages: bool) -> PageFile:
    """Every entry point starts with this, so that nothing is held over from an earlier call."""
    reader.file.fetched = reader.cursor.end = 0
    reader.file.salvages, reader.tally.counters = salvages, reader.counters
    return reader.file


@EntryPoint
def _start_count(reader: Reader) -> None:
    begin_reading(reader, False)
    close_tally(reader.tally, subspan(reader.counters, 0, 0))
    reader.counters[OTHER_PAGES] = reader.counters[CACHE_MISSES] = 0


@inline
def _length_at(lengths: Longs, index: int) -> int:
    return lengths[lesser(index, len(lengths) - 1)]


@EntryPoint
def _copy_spans(reader: Reader, starts: Longs, lengths: Longs, out: Bytes) -> None:
    file, joined, announced = begin_reading(reader, False), 0, 0
    for index in range(len(starts)):
        start, length = starts[index], _length_at(lengths, index)
        if not (0 <= length <= len(out) - joined and 0 <= start <= file.pages * file.block_size - length):
            refuse(file, file.pages)
        # Spans that follow each other are copied as one.
        joined += length
        if index + 1 == len(starts) or starts[index + 1] != start + length:
            copy_out(file, reader.tally, reader.cursor, start + length - joined, subspan(out, 0, joined))
            out, joined = subspan(out, joined, len(out) - joined), 0
        while file.fetched and announced < len(starts):
            first, last = pages_under(file, starts[announced], greater(_length_at(lengths, announced), 1))
            announce_now(file, first, last)
            announced += 1


@EntryPoint
def _find_damage(reader: Reader, first: int, is_damaged: Bytes) -> None:
    file, end = begin_reading(reader, True), first + len(is_damaged)
    together = greater(quotient(_COPIED_AT_ONCE, file.block_size), 1)
    announce_now(file, first, end - 1)
    for page in range(first, end):
        file.checked[page >> 6] &= ~(1 << (page & 63))
    for start in range(first, end, together):
        # Several at once are quicker to check. The sound ones are then at hand.
        count = lesser(together, end - start)
        read(file, reader.tally, reader.cursor, start * file.block_size, count * file.block_size)
        for page in range(start, start + count):
            file.failed_page = -1
            read_page(file, reader.tally, reader.cursor, page)
            is_damaged[page - first] = file.failed_page >= 0


class _Counting(NamedTuple):
    reader: Reader
    reads: Reads
    idle: list[Reader]

    def __enter__(self) -> Reader:
        _start_count(self.reader)
        return self.reader

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            counters = self.reader.array("counters")
            self.reads.pages += counters.item(OTHER_PAGES)
            self.reads.misses += counters.item(CACHE_MISSES)
            self.idle.append(self.reader)


class PagedFile:
    """Safe to share between threads. The file is closed and unmapped when the last reference goes.

    Attributes
    ----------
    view
        The file for compiled code, of which each thread takes a copy.
    """

    def __init__(self, path: Path | None, content: np.ndarray, block_size: int, pages: int) -> None:
        """Without a path, `content` was made in this process, and is taken on trust."""
        self.path, self.block_size, self.pages, self.bytes = path, block_size, pages, len(content)
        self._checked, self._announced = np.zeros((2, bitmap_words(len(content) // block_size)), np.int64)
        if path is None:
            self._checked[:] = self._announced[:] = -1
        self.maps: list[maps.Map] = []
        self._table = content[pages * block_size :][
            : blocks_for(CHECKSUM_BYTES * pages, block_size) * block_size
        ]
        self._idle: list[Reader] = []
        self.frames, self._next_probe = Frames(), 0.0
        self.view = PageFile(
            mapped=content,
            block_size=block_size,
            pages=pages,
            checked=self._checked,
            announced=self._announced,
            checksums=self._table,
            system=_SYSTEM,
        )

    @property
    def is_cached(self) -> bool:
        """Whether pages go through a bounded cache."""
        return self.frames.sets > 0

    def damage(self, page: int) -> CorruptIndexError:
        return CorruptIndexError(f"{self.path}: page {page} is damaged")

    def failure(self, error: PageError, file: PageFile) -> Exception:
        """What compiled code meant, given the copy of `view` that it worked on."""
        if isinstance(error, DamagedPageError):
            return self.damage(file.failed_page)
        return OSError(errno.EIO, f"The system failed to read page {file.failed_page}", str(self.path))

    def _borrow(self) -> Reader:
        try:
            return self._idle.pop()
        except IndexError:
            cursor = new_cursor(OTHER_PAGES, WORTH_OF_ROWS, _COPIED_AT_ONCE, self.block_size, self.is_cached)
            tally = new_tally(self.pages)
            return Reader(file=self.view, tally=tally, cursor=cursor, counters=tally.array("counters"))

    def counting(self, reads: Reads) -> _Counting:
        """Gives a `with` block a reader, whose distinct pages are added to `reads` when it ends."""
        return _Counting(self._borrow(), reads, self._idle)

    def call(self, entry_point: EntryPoint, *arguments: object, reader: Reader | None = None) -> Any:
        """Call compiled code with a reader as its first argument. Without one, nobody sees the count."""
        lent = self._borrow() if reader is None else reader
        try:
            result = entry_point.compiled(lent, *arguments)
        except PageError as error:
            raise self.failure(error, lent.file) from None
        if reader is None:
            self._idle.append(lent)
        return result

    def gather(
        self, starts: np.ndarray, lengths: np.ndarray | int, reader: Reader | None = None
    ) -> np.ndarray:
        """A copy of some spans of bytes, end to end. They may all have one length."""
        if isinstance(lengths, int):
            size, lengths = lengths * len(starts), np.array([lengths])
        elif not 0 <= (size := int((lengths := lengths.astype(np.int64)).sum())) <= len(starts) * self.bytes:
            raise self.damage(self.pages)
        out = np.empty(size, np.uint8)
        self.call(_copy_spans, np.ascontiguousarray(starts, np.int64), lengths, out, reader=reader)
        return out

    def read(self, start: int, size: int, reader: Reader | None = None) -> np.ndarray:
        """A copy of one span of bytes."""
        return self.gather(np.array([start]), int(size), reader)

    def damaged_pages(self, first: int, end: int) -> Iterator[int]:
        """Those of a range that fail their checksums now, whether or not they passed before."""
        step = blocks_for(_CHECKED_AT_ONCE, self.block_size)
        for start in range(first, end, step):
            is_damaged = np.zeros(min(step, end - start), np.bool_)
            self.call(_find_damage, start, is_damaged)
            yield from (start + np.flatnonzero(is_damaged)).tolist()

    def contents(self, first: int) -> Iterator[np.ndarray]:
        """The whole file in pieces, to be copied. Pages from `first` on are checked anew."""
        mapped, size = self.view.array("mapped"), self.block_size
        yield mapped[: first * size]
        for start in range(first, self.pages, step := blocks_for(_CHECKED_AT_ONCE, size)):
            end = min(start + step, self.pages)
            for page in self.damaged_pages(start, end):
                raise self.damage(page)
            yield (
                self.read(start * size, (end - start) * size)
                if self.is_cached
                else mapped[start * size : end * size]
            )
        yield mapped[self.pages * size :]

    def is_blank(self, start: int, end: int) -> bool:
        """Whether some bytes that no checksum covers are all zero."""
        return not self.view.array("mapped")[start:end].any()

    def table_checksum(self) -> int:
        """Of all the blocks of the table of checksums."""
        return int(block_checksums(self._table, len(self._table))[0])

    def forget(self) -> None:
        """Treat every page as new, because the system may have dropped it: announce and check it again."""
        if self.path is not None:
            self._checked[:] = self._announced[:] = 0

    def notice_losses(self) -> None:
        """Now and then, ask whether pages that were read are still in memory.

        Those that the system has dropped would otherwise come back unannounced, one at a time.
        """
        if (now := time.monotonic()) < self._next_probe or self.path is None:
            return
        self._next_probe = now + _SECONDS_BETWEEN_PROBES
        words = np.flatnonzero(self._announced)
        words = words[:: len(words) // _PAGES_PROBED + 1]
        pages = [
            64 * word + int(self._announced.view(np.uint64)[word] | 1).bit_length() - 1
            for word in words.tolist()
        ]
        if 4 * maps.count_uncached(self.path, [page * self.block_size for page in pages]) > len(pages):
            self.forget()

    def evict(self) -> None:
        """Drop the file from the bounded cache and from the system's."""
        if self.path is not None:
            if self.is_cached:
                drop_pages(self.frames, self.view.first_tag, self.pages)
            self.forget()
            maps.drop_from_cache(self.path, self.maps)


class Opening:
    """A file whose geometry is not known yet. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, maps.open_for_reading(path)
        self.size = self._file.seek(0, io.SEEK_END)
        self._is_taken = False

    def peek(self, start: int, size: int) -> bytes:
        """Up to `size` bytes of a header or a footer, which has to check itself."""
        self._file.seek(start := min(max(start, 0), self.size))
        return self._file.read(min(size, self.size - start))

    def paged(self, block_size: int, pages: int, cache: Cache | None) -> PagedFile:
        """The file as `pages` blocks and then the table of their checksums. None is read yet."""
        mapped = maps.map_whole(self._file)
        paged = PagedFile(self._path, np.frombuffer(mapped, np.uint8), block_size, pages)
        paged.maps.append(mapped)
        if cache is not None:
            paged.frames, first_tag = cache.join(block_size)
            paged.view.assign(frames=paged.frames, first_tag=first_tag, descriptor=self._file.fileno())
            weakref.finalize(paged, self._file.close)
            self._is_taken = True
        elif self.size >= _LEAST_READ_IN_BULK and (in_bulk := maps.map_in_huge_pages(self._file)):
            paged.maps.append(in_bulk)
            paged.view.assign(mapped_in_bulk=np.frombuffer(in_bulk, np.uint8))
        return paged

    def __enter__(self) -> Opening:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._is_taken:
            self._file.close()
