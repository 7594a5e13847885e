"""The bounded cache: copies of checked pages in a fixed number of frames, for all files of a handle.

A map cannot be bounded, since a system maps many neighbours of each page that is touched.

1. A page's *tag* is its number plus its file's first tag. It can lie only in the frames of *set*
   tag % sets. So consecutive pages never compete, and a file that fits the cache is held whole.
2. Readers copy pages out, so nothing is pinned. A frame's *version* is odd while it is written, and a
   copy counts only if the version was even and has not changed. No thread waits, not even after a fork.
3. A page's *age* is the queries since its last use, where a shared sweep counts as one, over its *worth*.
4. A new page replaces the oldest of its set, unless that was used by this query or the last, or is younger
   than the new one will be at the next. It then passes through the set's last frames. So a sweep flushes
   neither the nodes nor, if it is too long to fit, its own beginning.
"""

import itertools

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.compiler import inline, kernel
from engine.kernels.outside import load_in_order, replace_atomically
from engine.kernels.scalars import quotient
from engine.kernels.spans import Bytes, Longs, aligned_zeros, copy, subspan
from engine.kernels.structs import Struct
from engine.system.process import memory_limit

# As powers of two. A node serves most queries, a sketch many, and a row few.
WORTH_OF_NODES, WORTH_OF_SKETCHES, WORTH_OF_ROWS = 3, 2, 0

# With this many frames in a set, few pages collide, and the tags still fill only two cache lines.
_WAYS = 16
_WAYS_PER_PASSING_WAY = 8
# More than a file has pages; and odd, so that files start in different sets.
_TAGS_PER_FILE = 0x19_E377_9B97
# An unused frame is all zeros, and so takes no memory: no page has that tag, and none was used so long ago.
_FIRST_TICK = 1 << 48


class Frames(Struct):
    """Frame w of set s is number s × ways + w, and its content is block w × sets + s."""

    sets: int
    """0 if there is no bounded cache."""
    ways: int
    content: Bytes
    tags: Longs
    versions: Longs
    stamps: Longs
    """The clock at a page's last use << 2 | its worth."""
    clock: Longs


class Cache:
    """One handle's budget of bytes. Safe to share between threads."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._frames, self._block_size, self._files = Frames(), 0, itertools.count(1)

    def require_room(self, block_size: int) -> None:
        if self.size < block_size:
            raise InvalidInputError(
                f"cache is {self.size} bytes, less than one block of this index: give at least {block_size}"
            )

    def join(self, block_size: int) -> tuple[Frames, int]:
        """The frames that a new file is to use, and its first tag."""
        self.require_room(block_size)
        if block_size != self._block_size:  # the first file, or the index has been replaced
            count = min(self.size, memory_limit() // 2) // block_size
            self._frames, self._block_size = _new_frames(count, block_size), block_size
        return self._frames, next(self._files) * _TAGS_PER_FILE


def _new_frames(count: int, block_size: int) -> Frames:
    sets = max(count // _WAYS, 1)
    count -= count % sets
    return Frames(
        sets=sets,
        ways=count // sets,
        content=aligned_zeros(count * block_size, np.uint8),
        tags=np.zeros(count, np.int64),
        versions=np.zeros(count, np.int64),
        stamps=np.zeros(count, np.int64),
        clock=np.full(1, _FIRST_TICK, np.int64),
    )


def drop_pages(frames: Frames, first_tag: int, pages: int) -> None:
    tags = frames.array("tags")
    dropped = (tags >= first_tag) & (tags < first_tag + pages)
    tags[dropped] = frames.array("stamps")[dropped] = 0


@inline
def advance_clock(frames: Frames) -> None:
    """A query begins. Threads may lose each other's ticks."""
    frames.clock[0] += 1


@inline
def _set_of(frames: Frames, tag: int) -> int:
    return tag - quotient(tag, frames.sets) * frames.sets


@inline
def _content(frames: Frames, number: int, way: int, block_size: int) -> Bytes:
    return subspan(frames.content, (way * frames.sets + number) * block_size, block_size)


@inline
def _keeping_ways(frames: Frames) -> int:
    return frames.ways - quotient(frames.ways + _WAYS_PER_PASSING_WAY - 1, _WAYS_PER_PASSING_WAY)


@kernel
def copy_cached(frames: Frames, tag: int, worth: int, out: Bytes) -> bool:
    """Copy a page into a block's room. False if it is not cached."""
    number = _set_of(frames, tag)
    for way in range(frames.ways):
        frame = number * frames.ways + way
        if frames.tags[frame] == tag:
            version = load_in_order(frames.versions, frame)
            if version & 1 == 0 and frames.tags[frame] == tag:
                copy(_content(frames, number, way, len(out)), out)
                frames.stamps[frame] = frames.clock[0] << 2 | worth * (way < _keeping_ways(frames))
                return load_in_order(frames.versions, frame) == version
    return False


@inline
def _age(queries: int, worth: int) -> int:
    return queries << WORTH_OF_NODES - worth


@inline
def _oldest(stamps: Longs, now: int, first: int, end: int) -> tuple[int, int]:
    """Of some ways, and its age."""
    oldest, greatest = first, -1
    for way in range(first, end):
        age = _age(now - (stamps[way] >> 2), stamps[way] & 3)
        oldest, greatest = (way, age) if age > greatest else (oldest, greatest)
    return oldest, greatest


@kernel
def keep(frames: Frames, tag: int, worth: int, page: Bytes) -> None:
    """Cache a page that has been checked."""
    number, keeping, now = _set_of(frames, tag), _keeping_ways(frames), frames.clock[0]
    stamps = subspan(frames.stamps, number * frames.ways, frames.ways)
    way, age = _oldest(stamps, now, 0, keeping)
    if age <= _age(1, worth) or stamps[way] >> 2 >= now - 1:
        way, worth = _oldest(stamps, now, keeping, frames.ways)[0], 0
    frame = number * frames.ways + way
    version = frames.versions[frame] & ~1
    if replace_atomically(frames.versions, frame, version, version + 1):
        frames.tags[frame], stamps[way] = tag, now << 2 | worth
        copy(page, _content(frames, number, way, len(page)))
        replace_atomically(frames.versions, frame, version + 1, version + 2)
