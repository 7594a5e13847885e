"""Reads the catalog's LMDB file as plain bytes.

LMDB's own readers must write to its lock file, and can crash on a damaged page. This one needs no right
to write, no free disk and no map, and never holds up a writer. In exchange a writer may reuse a page under
it, so a fault counts as damage only if there was no commit meanwhile.

    meta page   pages 0 and 1, written in turn: the page size, the root, the transaction's number
    other page  16 bytes of header, then a 2-byte offset for each node
    node        8 bytes of header and the key; in a leaf, then the value or the page where it starts
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lmdb.verify

from engine.errors import CorruptIndexError, IndexBusyError

_META = struct.Struct("<16xII16xI84xQ8xQ")
_MAGIC_AND_VERSION = (0xBEEFC0DE, 1)
_PAGE_SIZES = tuple(1 << bits for bits in range(9, 16))
_PAGE = struct.Struct("<10xHH2x")
_NODE = struct.Struct("<IHH")
_BRANCH, _VALUE_ELSEWHERE = 1, 1
"""A flag of a page, and one of a node."""

# Even the busiest writer spoils well under half of the reads.
_MOST_READS = 200
# It spoils nearly every check, which takes longer and covers the list of free pages.
_MOST_CHECKS = 10


class _Meta(NamedTuple):
    transaction: int
    root: int
    page_size: int


class _Overtaken(Exception):
    """A writer has committed, so what was read proves nothing."""


def read[T](path: Path, decode: Callable[[dict[bytes, bytes]], T]) -> T:
    """Decode the latest commit's entries, which come in order of key. `decode` must check their checksum."""
    for _ in range(_MOST_READS):
        with suppress(_Overtaken):
            return _look(path, lambda file, meta: decode(dict(sorted(_entries(file, meta)))))
    raise IndexBusyError(f"{path} changes faster than it can be read. Try again.")


def ends_with(path: Path, key: bytes, value: bytes) -> bool:
    """Whether the latest commit has this entry last. False may also mean that it cannot be told."""
    with suppress(OSError, CorruptIndexError, _Overtaken):
        return _look(path, lambda file, meta: next(_entries(file, meta), None) == (key, value))
    return False


def check(path: Path) -> None:
    """Raise unless LMDB itself can be trusted with the file. A writer that keeps committing has done so."""
    for _ in range(_MOST_CHECKS):
        with suppress(_Overtaken):
            return _look(path, lambda *_: _check(path))


def _look[T](path: Path, look: Callable[[BinaryIO, _Meta], T]) -> T:
    with path.open("rb", buffering=0) as file:
        meta = _latest(file)
        try:
            return look(file, meta)
        except CorruptIndexError:
            if _latest(file) == meta:
                raise
    raise _Overtaken


def _check(path: Path) -> None:
    try:
        problems = lmdb.verify.verify(str(path), subdir=False)
    except OSError, MemoryError:
        raise
    except Exception as error:
        # The walker is plain Python: whatever else it raises, bytes that make no sense caused it.
        problems = [str(error)]
    if problems:
        raise CorruptIndexError(f"{path} is damaged: {problems[0]}.")


def _latest(file: BinaryIO) -> _Meta:
    first = _meta_at(file, 0)
    return max(first, _meta_at(file, first.page_size))


def _meta_at(file: BinaryIO, offset: int) -> _Meta:
    magic, version, page_size, root, transaction = _META.unpack(_bytes_at(file, offset, _META.size))
    if (magic, version) != _MAGIC_AND_VERSION or page_size not in _PAGE_SIZES:
        raise CorruptIndexError(f"{file.name} is damaged: it does not begin as a catalog does.")
    return _Meta(transaction, root, page_size)


def _entries(file: BinaryIO, meta: _Meta) -> Iterator[tuple[bytes, bytes]]:
    """From the last to the first, since a small commit replaces only the path to the last leaf."""
    # No byte is needed twice, so this ends any walk in circles.
    unread = file_bytes = file.seek(0, 2)

    def fetch(page: int, skip: int, size: int) -> bytes:
        nonlocal unread
        unread -= size
        if unread < 0 or page * meta.page_size >= file_bytes:
            raise CorruptIndexError(f"{file.name} is damaged: it refers to more than it holds.")
        return _bytes_at(file, page * meta.page_size + skip, size)

    waiting, is_first_leaf = [meta.root], True
    while waiting:
        page = fetch(waiting.pop(), 0, meta.page_size)
        flags, offsets_end = _PAGE.unpack_from(page)
        if is_first_leaf and not flags & _BRANCH:
            is_first_leaf = False
            # From the third transaction on, this page may hold a summary that is not committed yet.
            if _latest(file).transaction > meta.transaction + 1:
                raise _Overtaken
        try:
            offsets = list(struct.iter_unpack("<H", page[_PAGE.size : offsets_end]))
            for (offset,) in offsets if flags & _BRANCH else reversed(offsets):
                size, node_flags, key_size = _NODE.unpack_from(page, offset)
                key_end = offset + _NODE.size + key_size
                key = page[offset + _NODE.size : key_end]
                if flags & _BRANCH:
                    waiting.append(size | node_flags << 32)  # There these two fields are the child's page.
                elif node_flags & _VALUE_ELSEWHERE:
                    yield key, fetch(struct.unpack_from("<Q", page, key_end)[0], _PAGE.size, size)
                else:
                    yield key, page[key_end : key_end + size]
        except struct.error:
            raise CorruptIndexError(f"{file.name} is damaged: an entry lies outside its page.") from None


def _bytes_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    if len(data := file.read(size)) < size:
        raise CorruptIndexError(f"{file.name} is damaged: it is cut short.")
    return data
