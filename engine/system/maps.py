"""Mapping files, reading parts of them, and advising the system's cache.

Advice only ever saves time, so where a system takes none, none is given. Compiled code makes two of
these calls itself. It is handed their addresses, so that nothing of the system is compiled in.
"""

import ctypes
import mmap
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

Map = mmap.mmap

MEMORY_PAGE = mmap.PAGESIZE


def open_for_reading(path: Path) -> BinaryIO:
    """Unbuffered, and with no reading ahead by the system."""
    file = open(path, "rb", buffering=0)  # noqa: SIM115
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    return file


def map_whole(file: BinaryIO) -> Map:
    """Read-only, with no reading ahead. It is unmapped when the last array over it goes, never under one."""
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform != "win32":
        mapped.madvise(mmap.MADV_RANDOM)
    return mapped


def map_in_huge_pages(file: BinaryIO) -> Map | None:
    """A map through which the system's cache is filled 2 MiB at a time. None if there can be none."""
    if sys.platform == "linux":
        with suppress(OSError):
            mapped = map_whole(file)
            mapped.madvise(mmap.MADV_HUGEPAGE)
            return mapped
    return None


def drop_from_cache(path: Path, maps: list[Map]) -> None:
    """The system only lets go of pages that nobody has mapped, so these maps let go first."""
    if sys.platform != "win32":
        for mapped in maps:
            mapped.madvise(mmap.MADV_DONTNEED)
    if sys.platform == "linux":
        with suppress(FileNotFoundError), open_for_reading(path) as file:  # a later commit may remove it
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def count_uncached(path: Path, offsets: list[int]) -> int:
    """How many of these bytes of a file would have to come from the device. 0 if the system does not tell."""
    uncached = 0
    if sys.platform == "linux" and hasattr(os, "RWF_NOWAIT"):  # a Python built on an old C library lacks it
        with suppress(OSError), open_for_reading(path) as file:
            for offset in offsets:
                try:
                    os.preadv(file.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT)
                except BlockingIOError:
                    uncached += 1
    return uncached


class Calls(NamedTuple):
    """C functions, by address, and the numbers that they take. What a system lacks is 0."""

    read_at: int
    """As `pread`."""
    advise: int
    """As `madvise`."""
    will_need: int
    populate: int


def _address(function: object) -> int:
    return ctypes.cast(cast(ctypes.c_void_p, function), ctypes.c_void_p).value or 0


if sys.platform == "win32":
    _seeking = threading.Lock()

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    def _read_at(descriptor: int, address: int, size: int, offset: int) -> int:
        try:
            with _seeking:
                os.lseek(descriptor, offset, os.SEEK_SET)
                content = os.read(descriptor, size)
        except OSError:
            return -1
        ctypes.memmove(address, content, len(content))
        return len(content)

    CALLS = Calls(_address(_read_at), 0, 0, 0)
else:
    _library = ctypes.CDLL(None)
    _MADV_POPULATE_READ = 22 if sys.platform == "linux" else 0
    CALLS = Calls(
        _address(_library.pread), _address(_library.madvise), mmap.MADV_WILLNEED, _MADV_POPULATE_READ
    )
