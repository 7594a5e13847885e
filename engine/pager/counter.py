"""The I/O counter: which distinct pages a query has needed."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import count_ones, low_ones
from engine.kernels.spans import Ints, Longs
from engine.kernels.structs import Struct


class PageSet(Struct):
    """A bit per page. It lists its non-zero words, so emptying it costs no more than filling it did."""

    words: Longs
    used_words: Ints
    """One longer than `words`, so that adding needs no branch."""
    used: int
    size: int


@inline
def bits_in_word(word: int, first: int, last: int) -> int:
    """The bits of pages `first` to `last`, inclusive, that fall in one word of a bitmap."""
    return low_ones(last + 1 - (word << 6)) & ~low_ones(first - (word << 6))


@inline
def add_pages(pages: PageSet, word: int, bits: int) -> int:
    """Returns how many were new."""
    before = pages.words[word]
    pages.words[word] = before | bits
    pages.used_words[pages.used] = word
    pages.used += before == 0
    added = count_ones(bits & ~before)
    pages.size += added
    return added


@kernel
def pages_missing(words: Longs, first: int, last: int) -> int:
    """How many of the pages `first` to `last` a bitmap lacks."""
    missing = 0
    for word in range(first >> 6, (last >> 6) + 1):
        missing += count_ones(bits_in_word(word, first, last) & ~words[word])
    return missing


@kernel
def empty_into(pages: PageSet, union: PageSet) -> int:
    """Move every page into `union`. Returns how many were new there."""
    added = 0
    for index in range(pages.used):
        word = pages.used_words[index]
        added += add_pages(union, word, pages.words[word])
        pages.words[word] = 0
    pages.used = pages.size = 0
    return added


@inline
def empty(pages: PageSet) -> None:
    for index in range(pages.used):
        pages.words[pages.used_words[index]] = 0
    pages.used = pages.size = 0
