"""An immutable file of checksummed blocks, with a JSON description at its end.

    blocks | a CRC-32 for each | description | trailer

The file's own checksum covers the description and the trailer. The catalog keeps it, so a file
cannot be mistaken for another. A damaged entry among the blocks' checksums only condemns its block.
"""

import json
import mmap
import struct
import zlib
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import CorruptIndexError
from engine.pager.files import OutputFile
from engine.settings import FORMAT_VERSION

Ints = NDArray[np.int64]

MAGIC = b"NPBLOCKS"
# Magic, format version, block size, blocks, length of the description, CRC-32 of the blocks' checksums.
TRAILER = struct.Struct("<8sIQQQI")
# Linux honours one request to read ahead only up to the device's window, which is at least this.
READ_AHEAD = 128 << 10


class BlockWriter:
    """Streams bytes into a new block file."""

    def __init__(self, output: OutputFile, block_size: int) -> None:
        self.block_size = block_size
        self._output = output
        self._checksums = array("I")
        self._running = 0

    @property
    def blocks(self) -> int:
        """How many blocks are complete."""
        return len(self._checksums)

    def write(self, data: NDArray[Any]) -> None:
        """Append an array's bytes."""
        view = np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        room = self.block_size - self._output.position % self.block_size
        self._output.write(view)
        while len(view) >= room:
            self._checksums.append(zlib.crc32(view[:room], self._running))
            view, room, self._running = view[room:], self.block_size, 0
        self._running = zlib.crc32(view, self._running)

    def end_block(self) -> None:
        """Fill the current block with zeros, if it is begun."""
        self.write(np.zeros(-self._output.position % self.block_size, np.uint8))

    def finish(self, description: dict[str, Any]) -> int:
        """Complete and sync the file, and return its checksum."""
        self.end_block()
        checksums = np.asarray(self._checksums, "<u4").tobytes()
        text = json.dumps(description).encode()
        footer = text + TRAILER.pack(
            MAGIC, FORMAT_VERSION, self.block_size, self.blocks, len(text), zlib.crc32(checksums)
        )
        self._output.write(checksums + footer)
        self._output.sync()
        return zlib.crc32(footer)


class BlockFile:
    """A mapped block file. Safe to share among threads; unmapped when the last reference goes.

    Nothing taken from `data` may be trusted until `require` has passed its block.
    """

    def __init__(self, path: Path, checksum: int) -> None:
        self.path = path
        with path.open("rb") as file:
            size = file.seek(0, 2)
            if size < TRAILER.size:
                raise CorruptIndexError(f"{path} is cut short.")
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._map.madvise(mmap.MADV_RANDOM)
        magic, _, block_size, blocks, length, _ = TRAILER.unpack(self._map[-TRAILER.size :])
        footer = blocks * (block_size + 4)
        whole = magic == MAGIC and footer + length + TRAILER.size == size
        if not whole or zlib.crc32(self._map[footer:]) != checksum:
            raise CorruptIndexError(f"{path}: its footer is damaged, or it is not the file that was written.")
        self.block_size: int = block_size
        self.blocks: int = blocks
        self.description: dict[str, Any] = json.loads(self._map[footer : footer + length])
        self.data = np.frombuffer(self._map, np.uint8, blocks * block_size)
        self._checksums = np.frombuffer(self._map, "<u4", blocks, blocks * block_size)
        self._sound = np.zeros(blocks, np.bool_)

    def require(self, blocks: Ints) -> None:
        """Raise unless these blocks match their checksums. Each is checked once."""
        sound = self.sound(blocks)
        if not sound.all():
            raise CorruptIndexError(f"{self.path}: block {blocks[~sound][0]} does not match its checksum.")

    def sound(self, blocks: Ints) -> NDArray[np.bool_]:
        """Whether each of these blocks matches its checksum."""
        known = self._sound[blocks]
        if known.all():
            return known
        fresh = np.unique(blocks[~known])
        size, view = self.block_size, self.data.data
        step = max(1, (8 << 20) // size)
        for first in range(0, len(fresh), step):
            some = fresh[first : first + step]
            self._announce(some)
            found = [zlib.crc32(view[start : start + size]) for start in (some * size).tolist()]
            self._sound[some] = self._checksums[some] == found
        return self._sound[blocks]

    def problems(self) -> list[str]:
        """A line for the damaged blocks, if there are any."""
        damaged = np.flatnonzero(~self.sound(np.arange(self.blocks)))
        if not len(damaged):
            return []
        return [f"{self.path}: block {damaged[0]} does not match its checksum ({len(damaged)} in all)."]

    def _announce(self, blocks: Ints) -> None:
        """Let the device fetch these ascending blocks together, not a fault at a time."""
        breaks = np.flatnonzero(np.diff(blocks) > 1)
        starts = blocks[np.append(0, breaks + 1)] * self.block_size // mmap.PAGESIZE * mmap.PAGESIZE
        stops = (blocks[np.append(breaks, -1)] + 1) * self.block_size
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            for offset in range(start, stop, READ_AHEAD):
                self._map.madvise(mmap.MADV_WILLNEED, offset, min(READ_AHEAD, stop - offset))
