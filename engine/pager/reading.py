"""Reading pages from compiled code.

1. No byte of a page is used before `read_pages` has been called for it. That counts the page and,
   the first time an open file meets it, checks its checksum.
2. Maps are advised as random, so the OS reads nothing unasked. `announce` asks for pages ahead.
3. Announcing starts only once a call has met an unchecked page, so warm queries make no system call.
4. Threads share the two bitmaps without locks. A lost bit costs a repeated check, nothing more.
"""

import mmap

from engine.kernels.compiler import I32, I64, Emitter, Value, inline, instruction, kernel
from engine.kernels.scalars import greater, lesser, lowest_one, quotient
from engine.kernels.spans import Bytes, Ints, Longs, address_of
from engine.kernels.structs import Struct
from engine.pager.checksum import three_checksums
from engine.pager.counter import PageSet, add_pages, bits_in_word, pages_missing

# Linux cuts a longer request down to the device's readahead window, of which this is the default.
REQUEST_BYTES = 128 << 10
_OS_PAGE = mmap.PAGESIZE
_WILL_NEED, _POPULATE_READ = mmap.MADV_WILLNEED, 22
BULK_BYTES = 2 << 20


class DamagedPageError(Exception):
    """Raised by compiled code, with the page's number left in `PageFile.damaged_page`."""


class PageFile(Struct):
    """A mapped file. Each call works on its own copy, whose last five fields are its own."""

    data: Bytes
    bulk_data: Bytes
    """The same file, mapped so that a fault reads BULK_BYTES as one huge page. Empty if it is not."""
    block_size: int
    checksums: Ints
    checksums_page: int
    checked: Longs
    announced: Longs
    newly_checked: int
    reads_widely: int
    """Whether the call expects to need most of the region that it scans."""
    waiting_start: int
    waiting_end: int
    damaged_page: int


@inline
def pages_under(file: PageFile, offset: int, size: int) -> tuple[int, int]:
    """The first and the last page of one or more bytes."""
    return quotient(offset, file.block_size), quotient(offset + size - 1, file.block_size)


@instruction(int)
def _advise(emit: Emitter, data: Bytes, offset: int, size: int, advice: int) -> Value:
    """0 if the OS took the advice."""
    address = address_of(emit, Bytes.numba_type, data, offset, size)
    return emit.sext(emit.call_named("madvise", I32, address, size, emit.trunc(advice, I32)), I64)


@kernel
def _request(file: PageFile, first: int, end: int) -> None:
    stop = end * file.block_size
    for offset in range(first * file.block_size & -_OS_PAGE, stop, REQUEST_BYTES):
        _advise(file.data, offset, lesser(stop - offset, REQUEST_BYTES), _WILL_NEED)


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
def read_in_bulk(file: PageFile, first: int, last: int, region_start: int, region_end: int) -> None:
    """Read the untouched huge pages that hold these pages of a region, if the call reads much of it.

    They cost the OS a quarter of the time per byte. That condition keeps the waste in proportion.
    """
    size = file.block_size
    if not len(file.bulk_data) or not (file.reads_widely or file.newly_checked * size >= BULK_BYTES):
        return
    for offset in range(first * size & -BULK_BYTES, (last + 1) * size, BULK_BYTES):
        low, high = quotient(offset + size - 1, size), quotient(offset + BULK_BYTES, size) - 1
        is_inside = low <= high and region_start <= low and (3 * low + high) >> 2 < region_end
        is_untouched = (
            is_inside and high < file.checksums_page and pages_missing(file.announced, low, high) > high - low
        )
        if is_untouched and _advise(file.bulk_data, offset, BULK_BYTES, _POPULATE_READ) == 0:
            for word in range(low >> 6, (high >> 6) + 1):
                file.announced[word] |= bits_in_word(word, low, high)


@kernel
def refuse(file: PageFile, page: int) -> None:
    """Stop the call: this page cannot be right."""
    file.damaged_page = page
    raise DamagedPageError


@kernel
def _check(file: PageFile, first: int, last: int) -> None:
    _announce(file, first, last)
    request_announced(file)
    page = first
    while page <= last:
        if file.checked[page >> 6] >> (page & 63) & 1:
            page += 1
            continue
        checksums = three_checksums(file.data, file.block_size, page, last)
        for number in range(lesser(3, last + 1 - page)):
            if checksums[number] != file.checksums[page] & 0xFFFFFFFF:
                refuse(file, page)
            file.checked[page >> 6] |= 1 << (page & 63)
            file.newly_checked, page = file.newly_checked + 1, page + 1


@inline
def check_page(file: PageFile, page: int) -> None:
    """Make a page safe to use, without counting it."""
    if not file.checked[page >> 6] >> (page & 63) & 1:
        _check(file, page, page)


@inline
def check_pages(file: PageFile, first: int, last: int) -> None:
    for page in range(first, last + 1):
        check_page(file, page)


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
