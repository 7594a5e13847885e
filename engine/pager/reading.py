"""Reading pages from compiled code.

1. No byte of a page is used before `read_pages` has been called for it. That counts the page and,
   the first time an open file meets it, checks its checksum.
2. Maps are advised as random, so the OS reads nothing unasked. `announce` asks for pages ahead.
3. Announcing starts only once a call has met an unchecked page, so warm queries make no system call.
4. Threads share the two bitmaps without locks. A lost bit costs a repeated check, nothing more.
"""

import mmap

from engine.kernels.compiler import I32, Emitter, effect, inline, kernel
from engine.kernels.scalars import greater, lesser, lowest_one, quotient
from engine.kernels.spans import Bytes, Ints, Longs, address_of, part
from engine.kernels.structs import Struct
from engine.pager.checksum import crc32c
from engine.pager.counter import PageSet, add_pages, bits_in_word

# Linux cuts a longer request down to the device's readahead window, of which this is the default.
REQUEST_BYTES = 128 << 10
_OS_PAGE = mmap.PAGESIZE


class DamagedPageError(Exception):
    """Raised by compiled code, with the page's number left in `PageFile.damaged_page`."""


class PageFile(Struct):
    """A mapped file. Each call works on its own copy, whose last four fields are its own."""

    data: Bytes
    block_size: int
    checksums: Ints
    checksums_page: int
    checked: Longs
    announced: Longs
    newly_checked: int
    waiting_start: int
    waiting_end: int
    damaged_page: int


@effect
def _will_need(emit: Emitter, data: Bytes, offset: int, size: int) -> None:
    address = address_of(emit, Bytes.numba_type, data, offset, size)
    emit.call_named("madvise", I32, address, size, I32(mmap.MADV_WILLNEED))


@kernel
def _request(file: PageFile, first: int, end: int) -> None:
    stop = end * file.block_size
    for offset in range(first * file.block_size & -_OS_PAGE, stop, REQUEST_BYTES):
        _will_need(file.data, offset, lesser(stop - offset, REQUEST_BYTES))


@kernel
def request_announced(file: PageFile) -> None:
    """Hand the waiting range, and the page that holds its checksums, to the OS."""
    if file.waiting_end > file.waiting_start:
        _request(file, file.waiting_start, file.waiting_end)
        first = file.checksums_page + quotient(4 * file.waiting_start, file.block_size)
        last = file.checksums_page + quotient(4 * file.waiting_end - 1, file.block_size)
        for page in range(first, last + 1):
            if not file.announced[page >> 6] >> (page & 63) & 1:
                file.announced[page >> 6] |= 1 << (page & 63)
                _request(file, page, page + 1)
        file.waiting_start = file.waiting_end = 0


@kernel
def _announce(file: PageFile, first: int, last: int) -> None:
    for word in range(first >> 6, (last >> 6) + 1):
        wanted = bits_in_word(word, first, last) & ~file.announced[word]
        file.announced[word] |= wanted
        while wanted:
            page = (word << 6) + lowest_one(wanted)
            wanted &= wanted - 1
            # Neighbours join one request, so dense candidates become a sequential scan.
            if page != file.waiting_end:
                request_announced(file)
                file.waiting_start = page
            file.waiting_end = page + 1


@inline
def announce(file: PageFile, first: int, last: int) -> None:
    """Say that pages `first` to `last` will be read soon."""
    if file.newly_checked:
        _announce(file, greater(first, 0), lesser(last, file.checksums_page - 1))


@kernel
def refuse(file: PageFile, page: int) -> None:
    """Stop the call: this page cannot be right."""
    file.damaged_page = page
    raise DamagedPageError


@kernel
def _check(file: PageFile, first: int, last: int) -> None:
    _announce(file, first, last)
    request_announced(file)
    for page in range(first, last + 1):
        if not file.checked[page >> 6] >> (page & 63) & 1:
            content = part(file.data, page * file.block_size, file.block_size)
            if crc32c(content) != file.checksums[page] & 0xFFFFFFFF:
                refuse(file, page)
            file.checked[page >> 6] |= 1 << (page & 63)
            file.newly_checked += 1


@inline
def check_page(file: PageFile, page: int) -> None:
    """Make a page safe to use, without counting it."""
    if not file.checked[page >> 6] >> (page & 63) & 1:
        _check(file, page, page)


@inline
def read_page(file: PageFile, pages: PageSet, page: int) -> int:
    """`read_pages` for one page."""
    check_page(file, page)
    return add_pages(pages, page >> 6, 1 << (page & 63))


@inline
def read_pages(file: PageFile, pages: PageSet, first: int, last: int) -> int:
    """Make pages `first` to `last` safe to use and add them to the set. Returns how many were new."""
    added = 0
    for word in range(first >> 6, (last >> 6) + 1):
        bits = bits_in_word(word, first, last)
        if bits & ~file.checked[word]:
            _check(file, first, last)
        added += add_pages(pages, word, bits)
    return added
