"""Asking for pages before they are needed.

The system reads nothing ahead by itself. A call starts to announce pages only once it has had to
fetch one, so warm queries make no system call.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.outside import address_in, call_at
from engine.kernels.scalars import greater, lesser, lowest_one, quotient
from engine.kernels.spans import Bytes, prefetch, subspan
from engine.pager.counter import bits_in_word, has_page, pages_missing
from engine.pager.state import CHECKSUM_BYTES, PageFile

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
# Linux cuts a longer request down to the device's readahead window, of which this is the default.
_REQUEST_BYTES = 128 << 10


@inline
def _advise(file: PageFile, span: Bytes, advice: int) -> bool:
    """Whether the system took the advice."""
    if not advice:
        return False
    return call_at(file.system.advise, address_in(span), len(span), advice, 0) & 0xFFFFFFFF == 0


@kernel
def _request(file: PageFile, first: int, end: int) -> None:
    stop = end * file.block_size
    for offset in range(first * file.block_size & -file.system.memory_page, stop, _REQUEST_BYTES):
        _advise(
            file, subspan(file.mapped, offset, lesser(stop - offset, _REQUEST_BYTES)), file.system.will_need
        )


@kernel
def request_announced(file: PageFile) -> None:
    """Hand the waiting range, and the pages that hold its checksums, to the system."""
    if file.waiting_end > file.waiting_start:
        _request(file, file.waiting_start, file.waiting_end)
        first = file.pages + quotient(CHECKSUM_BYTES * file.waiting_start, file.block_size)
        last = file.pages + quotient(CHECKSUM_BYTES * file.waiting_end - 1, file.block_size)
        for page in range(first, last + 1):
            if not has_page(file.announced, page):
                file.announced[page >> 6] |= 1 << (page & 63)
                _request(file, page, page + 1)
        file.waiting_start = file.waiting_end = 0


@kernel
def announce_now(file: PageFile, first: int, last: int) -> None:
    """`announce`, even if the call has fetched nothing yet."""
    first, last = greater(first, 0), lesser(last, file.pages - 1)
    for word in range(first >> 6, (last >> 6) + 1):
        wanted = bits_in_word(word, first, last) & ~file.announced[word]
        if wanted:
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
    if file.fetched:
        announce_now(file, first, last)


@inline
def prefetch_bytes(file: PageFile, offset: int, size: int) -> None:
    """Start moving bytes that are in memory into the CPU's cache."""
    # As many steps wherever the bytes start, so that the CPU can foresee the loop's end.
    for line in range(offset, offset + size - 1, CACHE_LINE):
        prefetch(file.mapped, line)
    prefetch(file.mapped, offset + size - 1)


@inline
def prefetch_lines(file: PageFile, offset: int, size: int) -> None:
    """The same for whole lines of the CPU's cache."""
    for line in range(offset, offset + size, CACHE_LINE):
        prefetch(file.mapped, line)


@kernel
def read_in_bulk(file: PageFile, first: int, last: int, region_start: int, region_end: int) -> None:
    """Read the untouched huge pages that hold these pages of a region, if the call reads much of it.

    They cost the system a quarter of the time per byte. That condition keeps the waste in proportion.
    """
    size = file.block_size
    if not len(file.mapped_in_bulk) or not (file.reads_widely or file.fetched * size >= HUGE_PAGE):
        return
    for offset in range(first * size & -HUGE_PAGE, (last + 1) * size, HUGE_PAGE):
        low, high = quotient(offset + size - 1, size), quotient(offset + HUGE_PAGE, size) - 1
        is_inside = low <= high and region_start <= low and (3 * low + high) >> 2 < region_end
        is_untouched = (
            is_inside and high < file.pages and pages_missing(file.announced, low, high) > high - low
        )
        if is_untouched and _advise(
            file, subspan(file.mapped_in_bulk, offset, HUGE_PAGE), file.system.populate
        ):
            for word in range(low >> 6, (high >> 6) + 1):
                file.announced[word] |= bits_in_word(word, low, high)
