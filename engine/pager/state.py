"""An open file as compiled code holds it, and how a read fails."""

import numpy as np

from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Ints, Longs, aligned_zeros
from engine.kernels.structs import Struct
from engine.pager.cache import Frames

CHECKSUM_BYTES = 4


class PageError(Exception):
    """Raised by compiled code, with the page's number left in `PageFile.failed_page`."""


class DamagedPageError(PageError):
    """The page is not as it was written."""


class UnreadablePageError(PageError):
    """The system failed to read the page, which may well be sound."""


class SystemCalls(Struct):
    """As `engine.system.maps.Calls`."""

    read_at: int
    advise: int
    will_need: int
    populate: int
    memory_page: int


class PageFile(Struct):
    """Blocks, and then a table of their checksums. Each thread works on its own copy of this.

    Threads share the two bitmaps without locks. A lost bit costs a repeated check, nothing more.
    """

    mapped: Bytes
    block_size: int
    pages: int
    """How many precede the table."""
    checked: Longs
    """Pages that can be handed out from the map as they are. With a bounded cache, none."""
    announced: Longs
    checksums: Ints
    mapped_in_bulk: Bytes
    """The same file in huge pages, only ever used to fill the system's cache. It may be empty."""
    system: SystemCalls
    frames: Frames
    first_tag: int
    descriptor: int
    # The rest is the copy's own.
    fetched: int
    """Pages that were not at hand."""
    reads_widely: int
    """Whether the reader expects to need most of the region that it scans."""
    waiting_start: int
    waiting_end: int
    """Pages that have been announced, and not yet asked for."""
    salvages: int
    """Whether a reader that is refused a page carries on, and looks at `failed_page` itself."""
    failed_page: int


class Cursor(Struct):
    """One kind of reading. What it was handed last stays valid until it reads again."""

    column: int
    """The counter that its pages add to."""
    worth: int
    """Of those pages to a bounded cache."""
    room: Bytes
    """For its copy of pages from a bounded cache, and for their checksums."""
    start: int
    end: int
    """The tags of the pages in `room`."""


def new_cursor(column: int, worth: int, longest_read: int, block_size: int, is_cached: bool) -> Cursor:
    pages = longest_read // block_size + 2 if is_cached else 0
    return Cursor(
        column=column, worth=worth, room=aligned_zeros(pages * (block_size + CHECKSUM_BYTES), np.uint8)
    )


@inline
def pages_under(file: PageFile, offset: int, size: int) -> tuple[int, int]:
    """The first and the last page of one or more bytes."""
    return quotient(offset, file.block_size), quotient(offset + size - 1, file.block_size)


@kernel
def refuse(file: PageFile, page: int) -> None:
    """This page cannot be right. That ends the call, unless it salvages."""
    file.failed_page = page
    if not file.salvages:
        raise DamagedPageError
