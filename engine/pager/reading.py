"""Handing pages to compiled code.

1. Every byte of a file that is used has come from a function here.
2. Those count each page once for a tally, and check it against its checksum whenever it is fetched:
   from the map, the first time that the open file meets it; with a bounded cache, at every miss.
3. A span is valid until its cursor reads again.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.outside import address_in, call_at
from engine.kernels.scalars import lesser, quotient
from engine.kernels.spans import Bytes, Ints, as_ints, copy, subspan
from engine.pager.ahead import announce_now, request_announced
from engine.pager.cache import copy_cached, keep
from engine.pager.checksum import three_checksums
from engine.pager.counter import CACHE_MISSES, Tally, bits_in_word, count_pages, count_word, has_page
from engine.pager.state import (
    CHECKSUM_BYTES,
    Cursor,
    DamagedPageError,
    PageFile,
    UnreadablePageError,
    pages_under,
    refuse,
)


@kernel
def _read_from_file(file: PageFile, page: int, offset: int, out: Bytes) -> None:
    """Bytes that `page` needs."""
    while len(out):
        size = call_at(file.system.read_at, file.descriptor, address_in(out), len(out), offset)
        if size <= 0:
            file.failed_page = page
            if size < 0:
                raise UnreadablePageError
            raise DamagedPageError  # the file has been cut short
        offset, out = offset + size, subspan(out, size, len(out) - size)


@inline
def _checksums_of(file: PageFile, cursor: Cursor, first: int, count: int) -> Ints:
    if not file.frames.sets:
        return subspan(file.checksums, first, count)
    room = subspan(cursor.room, len(cursor.room) - CHECKSUM_BYTES * count, CHECKSUM_BYTES * count)
    _read_from_file(file, first, file.pages * file.block_size + CHECKSUM_BYTES * first, room)
    return as_ints(room)


@kernel
def _fetch(file: PageFile, tally: Tally, cursor: Cursor, first: int, content: Bytes) -> bool:
    """Bring in consecutive pages, none of which is at hand. False if one is refused."""
    size, is_sound = file.block_size, True
    count = quotient(len(content), size)
    announce_now(file, first, first + count - 1)
    request_announced(file)
    if file.frames.sets:
        _read_from_file(file, first, first * size, content)
    expected = _checksums_of(file, cursor, first, count)
    for group in range(0, count, 3):
        found = three_checksums(content, size, group, count - 1)
        for index in range(group, lesser(group + 3, count)):
            page = first + index
            if found[index - group] != expected[index] & 0xFFFFFFFF:
                refuse(file, page)
                is_sound = False
            elif file.frames.sets:
                keep(file.frames, file.first_tag + page, cursor.worth, subspan(content, index * size, size))
            else:
                file.checked[page >> 6] |= 1 << (page & 63)
            tally.counters[CACHE_MISSES] += 1 - has_page(tally.words, page)
    file.fetched += count
    return is_sound


@inline
def _take_if_at_hand(file: PageFile, cursor: Cursor, page: int, content: Bytes) -> bool:
    if file.frames.sets:
        return copy_cached(file.frames, file.first_tag + page, cursor.worth, content)
    return has_page(file.checked, page) == 1


@kernel
def _gather(file: PageFile, tally: Tally, cursor: Cursor, first: int, last: int) -> Bytes:
    """Pages `first` to `last`, of which some may have to be fetched."""
    size, count, tag = file.block_size, last + 1 - first, file.first_tag + first
    if file.frames.sets and cursor.start <= tag and tag + count <= cursor.end:
        count_pages(tally, cursor.column, first, last)
        return subspan(cursor.room, (tag - cursor.start) * size, count * size)
    content = (
        subspan(cursor.room, 0, count * size)
        if file.frames.sets
        else subspan(file.mapped, first * size, count * size)
    )
    cursor.end, missing, is_sound = 0, 0, True
    for index in range(count + 1):
        if index < count and not _take_if_at_hand(
            file, cursor, first + index, subspan(content, index * size, size)
        ):
            missing += 1
        elif missing:
            start = index - missing
            is_sound &= _fetch(
                file, tally, cursor, first + start, subspan(content, start * size, missing * size)
            )
            missing = 0
    cursor.start, cursor.end = tag, tag + count * is_sound
    count_pages(tally, cursor.column, first, last)
    return content


@inline
def read_page(file: PageFile, tally: Tally, cursor: Cursor, page: int) -> Bytes:
    if not has_page(file.checked, page):
        return _gather(file, tally, cursor, page, page)
    count_word(tally, cursor.column, page >> 6, 1 << (page & 63))
    return subspan(file.mapped, page * file.block_size, file.block_size)


@inline
def reread_page(file: PageFile, tally: Tally, cursor: Cursor, page: int) -> Bytes:
    """One that this tally has counted already."""
    if not has_page(file.checked, page):
        return _gather(file, tally, cursor, page, page)
    return subspan(file.mapped, page * file.block_size, file.block_size)


@inline
def read(file: PageFile, tally: Tally, cursor: Cursor, offset: int, size: int) -> Bytes:
    """One or more bytes of the file, and no more than the cursor was made for."""
    first, last = pages_under(file, offset, size)
    for word in range(first >> 6, (last >> 6) + 1):
        bits = bits_in_word(word, first, last)
        if bits & ~file.checked[word]:
            return subspan(_gather(file, tally, cursor, first, last), offset - first * file.block_size, size)
        count_word(tally, cursor.column, word, bits)
    return subspan(file.mapped, offset, size)


@kernel
def copy_out(file: PageFile, tally: Tally, cursor: Cursor, offset: int, out: Bytes) -> None:
    """Fill `out`, which may have any length, from this offset on."""
    step = len(out)
    if file.frames.sets:
        step = (quotient(len(cursor.room), file.block_size + CHECKSUM_BYTES) - 1) * file.block_size
    while len(out):
        size = lesser(step, len(out))
        copy(read(file, tally, cursor, offset, size), out)
        offset, out = offset + size, subspan(out, size, len(out) - size)


@inline
def is_in_memory(file: PageFile, page: int) -> bool:
    """Whether reading this page is known to need no device."""
    return has_page(file.announced if file.frames.sets else file.checked, page) == 1
