"""A checksummed file, mapped read-only."""

import functools
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from engine.errors import CorruptIndexError
from engine.kernels.compiler import EntryPoint
from engine.kernels.spans import Longs
from engine.pager.counter import PageSet
from engine.pager.reading import BULK_BYTES, REQUEST_BYTES, DamagedPageError, PageFile, announce, check_page


@EntryPoint
def _check_listed(file: PageFile, pages: Longs) -> None:
    file.newly_checked = 1  # all of them are about to be read, so announce from the start
    for index in range(len(pages)):
        announce(file, pages[index], pages[index])
    for index in range(len(pages)):
        if 0 <= pages[index] < file.checksums_page:
            check_page(file, pages[index])


def empty_page_set(pages: int) -> PageSet:
    words = pages // 64 + 1
    return PageSet(words=np.zeros(words, np.int64), used_words=np.empty(words + 1, np.int32))


def map_file(path: Path) -> mmap.mmap:
    """Map a whole file. It is unmapped when the last array over it goes, never under one."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise CorruptIndexError(f"{path} is empty: page 0 is missing")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped.madvise(mmap.MADV_RANDOM)
    return mapped


def _map_for_bulk(path: Path, size: int) -> mmap.mmap | None:
    """A second map, only ever used to fill the OS's cache. None where there are no huge pages."""
    with suppress(OSError, AttributeError):
        if size >= 4 * BULK_BYTES and len(mapped := map_file(path)) == size:
            mapped.madvise(mmap.MADV_HUGEPAGE)
            return mapped
    return None


class MappedPages:
    """Blocks followed by a table of their checksums. Safe to share between threads.

    Parameters
    ----------
    content
        A mapped file; or an array made in this process, which is taken on trust.
    pages
        How many blocks precede the table.
    """

    def __init__(
        self, path: Path | None, content: mmap.mmap | np.ndarray, block_size: int, pages: int
    ) -> None:
        self.path, self.block_size, self.pages = path, block_size, pages
        self._content = content
        self.data = np.frombuffer(content, np.uint8)
        self._bulk = None if path is None else _map_for_bulk(path, len(self.data))
        self.blocks = self.data.reshape(-1, block_size)
        self.checksums = self.blocks[pages:].reshape(-1).view("<u4")[:pages]
        self._checked, self._announced = np.zeros((2, len(self.blocks) // 64 + 1), np.int64)
        if path is None:
            self._checked[:] = self._announced[:] = -1

    @functools.cached_property
    def view(self) -> PageFile:
        """The file as compiled code reads it."""
        return PageFile(
            data=self.data,
            bulk_data=np.frombuffer(self._bulk or b"", np.uint8),
            block_size=self.block_size,
            checksums=self.checksums,
            checksums_page=self.pages,
            checked=self._checked,
            announced=self._announced,
        )

    def damage(self, page: int) -> CorruptIndexError:
        return CorruptIndexError(f"{self.path}: page {page} is damaged")

    def read_with(self, entry_point: EntryPoint, *arguments: object) -> None:
        """Call compiled code that takes this file first."""
        file = PageFile.from_buffer_copy(self.view)
        try:
            entry_point(file, *arguments)
        except DamagedPageError:
            raise self.damage(file.damaged_page) from None

    def check(self, pages: np.ndarray) -> None:
        """Make these pages safe for Python to use."""
        self.read_with(_check_listed, np.ascontiguousarray(pages, np.int64))

    def expect(self, first: int, end: int) -> None:
        """Start reading a range of pages from the device."""
        if isinstance(self._content, mmap.mmap):
            stop = end * self.block_size
            for offset in range(first * self.block_size & -mmap.PAGESIZE, stop, REQUEST_BYTES):
                self._content.madvise(mmap.MADV_WILLNEED, offset, min(stop - offset, REQUEST_BYTES))

    def forget(self) -> None:
        """Treat every page as new, because the OS may have dropped it: announce and check it again."""
        if self.path is not None:
            self._checked[:] = self._announced[:] = 0

    def evict(self) -> None:
        """Drop the file from the OS's cache, which only lets go of pages that nobody has mapped."""
        if isinstance(self._content, mmap.mmap) and self.path is not None:
            for mapped in filter(None, (self._content, self._bulk)):
                mapped.madvise(mmap.MADV_DONTNEED)
            self.forget()
            # A later commit may have removed the file; and not every system can be asked.
            with suppress(FileNotFoundError, AttributeError), open(self.path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
