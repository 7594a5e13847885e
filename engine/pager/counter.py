"""The I/O counter: which distinct pages a query has needed."""

import numpy as np

from engine.kernels.compiler import inline, kernel
from engine.kernels.outside import set_atomically
from engine.kernels.scalars import count_ones, low_ones
from engine.kernels.spans import Ints, Longs, subspan
from engine.kernels.structs import Struct

# The first columns of a query's counters. The search adds its own after them.
NODE_PAGES, SKETCH_PAGES, LEAF_PAGES, OTHER_PAGES, LEAF_ROWS, DISK_ACCESSES, CACHE_MISSES = range(7)
IO_COUNTERS = 7


class Tally(Struct):
    """A bit for each page of one file. It lists its non-zero words, so emptying costs what filling did."""

    counters: Longs
    words: Longs
    used_words: Ints
    """One longer than `words`, so that adding needs no branch."""
    used: int
    pages: int


def bitmap_words(pages: int) -> int:
    return pages // 64 + 1


def new_tally(pages: int) -> Tally:
    """With counters of its own."""
    words = bitmap_words(pages)
    return Tally(
        counters=np.zeros(IO_COUNTERS, np.int64),
        words=np.zeros(words, np.int64),
        used_words=np.empty(words + 1, np.int32),
    )


def pages_in(bitmap: np.ndarray) -> np.ndarray:
    """The numbers of the bits that are set, ascending."""
    used = (bitmap != 0).nonzero()[0]
    bits = np.unpackbits(bitmap[used].view(np.uint8), bitorder="little").view(np.bool_).nonzero()[0]
    return np.asarray(used[bits >> 6] * 64 + (bits & 63))


@inline
def has_page(bitmap: Longs, page: int) -> int:
    return bitmap[page >> 6] >> (page & 63) & 1


@inline
def bits_in_word(word: int, first: int, last: int) -> int:
    """The bits of pages `first` to `last`, inclusive, that fall in one word of a bitmap."""
    return low_ones(last + 1 - (word << 6)) & ~low_ones(first - (word << 6))


@inline
def count_word(tally: Tally, column: int, word: int, bits: int) -> None:
    """Add the pages of one word, and count those that are new."""
    before = tally.words[word]
    tally.words[word] = before | bits
    tally.used_words[tally.used] = word
    tally.used += before == 0
    added = count_ones(bits & ~before)
    tally.pages += added
    tally.counters[column] += added


@inline
def count_word_in_order(tally: Tally, column: int, word: int, bits: int) -> None:
    """The same for a scan in file order, which seldom meets a new word, so that a branch is cheaper."""
    before = tally.words[word]
    if not before:
        count_word(tally, column, word, bits)
        return
    added, counters = count_ones(bits & ~before), tally.counters
    tally.words[word] = before | bits
    tally.pages += added
    counters[column] += added


@inline
def count_pages(tally: Tally, column: int, first: int, last: int) -> None:
    for word in range(first >> 6, (last >> 6) + 1):
        count_word(tally, column, word, bits_in_word(word, first, last))


@kernel
def pages_missing(bitmap: Longs, first: int, last: int) -> int:
    """How many of the pages `first` to `last` a bitmap lacks."""
    missing = 0
    for word in range(first >> 6, (last >> 6) + 1):
        missing += count_ones(bits_in_word(word, first, last) & ~bitmap[word])
    return missing


@kernel
def count_again(tally: Tally, shared: Tally, column: int, is_first: bool) -> None:
    """Count for one of several queries the pages that were read for them all. The first gets the misses."""
    for index in range(shared.used):
        count_word(tally, column, shared.used_words[index], shared.words[shared.used_words[index]])
    tally.counters[CACHE_MISSES] += shared.counters[CACHE_MISSES] * is_first


@kernel
def empty_tally(tally: Tally) -> None:
    """One that has counters of its own."""
    close_tally(tally, subspan(tally.words, 0, 0))
    for column in range(IO_COUNTERS):
        tally.counters[column] = 0


@kernel
def close_tally(tally: Tally, shared: Longs) -> None:
    """Count the pages as disk accesses, and empty the tally.

    Queries that share their reads, on any threads, instead set them in one bitmap, which the caller counts.
    """
    for index in range(tally.used):
        word = tally.used_words[index]
        if len(shared) and tally.words[word] & ~shared[word]:
            set_atomically(shared, word, tally.words[word])
        tally.words[word] = 0
    tally.counters[DISK_ACCESSES] += 0 if len(shared) else tally.pages
    tally.used = tally.pages = 0
