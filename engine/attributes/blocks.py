"""An immutable file of checksummed blocks that describes itself.

    blocks | the pager's table of their checksums | footer: zeros, a JSON description, a trailer

The file's own checksum covers the footer. The catalog keeps it, so a file cannot pass for another.
"""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.errors import CorruptIndexError
from engine.pager.checksum import block_checksums
from engine.pager.geometry import blocks_for
from engine.pager.mapping import MappedPages, map_file
from engine.pager.writing import BlockWriter, Region
from engine.settings import FORMAT_VERSION
from engine.system.files import OutputFile

MAGIC = b"NPBLOCKS"
# Magic, format version, block size, blocks, length of the description, checksum of the table.
TRAILER = struct.Struct("<8sIQQQI")
CHECKED_AT_ONCE = 8 << 20


def _footer_start(blocks: int, block_size: int) -> int:
    return (blocks + blocks_for(4 * blocks, block_size)) * block_size


class BlockFileWriter:
    """Streams bytes into a new block file."""

    def __init__(self, output: OutputFile, block_size: int) -> None:
        self.block_size = block_size
        self._output = output
        self._writer = BlockWriter(output, block_size)
        self._region = Region(self._writer, 0)
        self._position = 0

    @property
    def blocks(self) -> int:
        """How many blocks are complete."""
        return self._position // self.block_size

    def write(self, data: NDArray[Any]) -> None:
        """Append an array's bytes."""
        self._region.append(data)
        self._position += data.nbytes

    def end_block(self) -> None:
        """Fill the current block with zeros, if it is begun."""
        self.write(np.zeros(-self._position % self.block_size, np.uint8))

    def finish(self, description: dict[str, Any]) -> int:
        """Complete and sync the file, and return its checksum."""
        self.end_block()
        self._region.flush()
        table_checksum = self._writer.write_table(self.blocks)
        text = json.dumps(description).encode()
        footer = text + TRAILER.pack(
            MAGIC, FORMAT_VERSION, self.block_size, self.blocks, len(text), table_checksum
        )
        footer = bytes(-len(footer) % self.block_size) + footer
        self._output.write_at(_footer_start(self.blocks, self.block_size), footer)
        self._output.sync()
        return zlib.crc32(footer)


class BlockFile:
    """A mapped block file. Safe to share among threads; unmapped when the last reference goes.

    Nothing taken from `data` may be trusted until `require` has passed its block.
    """

    def __init__(self, path: Path, checksum: int) -> None:
        content = map_file(path)
        magic, _, block_size, blocks, length, table_checksum = TRAILER.unpack(
            content[-TRAILER.size :].rjust(TRAILER.size)
        )
        start = _footer_start(blocks, max(block_size, 1))
        plausible = magic == MAGIC and 0 <= len(content) - start - length - TRAILER.size < block_size
        if not plausible or zlib.crc32(content[start:]) != checksum:
            raise CorruptIndexError(f"{path}: its footer is damaged, or it is not the file that was written.")
        self.path = path
        self.block_size: int = block_size
        self.blocks: int = blocks
        self.description: dict[str, Any] = json.loads(content[-TRAILER.size - length : -TRAILER.size])
        self.pages = MappedPages(path, content, block_size, blocks)
        self.data = self.pages.data[: blocks * block_size]
        self._table = self.pages.data[blocks * block_size : start]
        self._table_checksum = table_checksum

    def require(self, blocks: IntArray) -> None:
        """Raise unless these blocks match their checksums. Each is checked once."""
        self.pages.check(blocks)

    def sound(self, blocks: IntArray) -> NDArray[np.bool_]:
        """Whether each of these blocks matches its checksum."""
        try:
            self.require(blocks)
        except CorruptIndexError:
            distinct, step = np.unique(blocks), max(1, CHECKED_AT_ONCE // self.block_size)
            pieces = (
                self.pages.blocks[distinct[first : first + step]] for first in range(0, len(distinct), step)
            )
            found = np.concatenate([block_checksums(piece, self.block_size) for piece in pieces])
            return np.isin(blocks, distinct[found == self.pages.checksums[distinct]])
        return np.ones(blocks.shape, np.bool_)

    def problems(self) -> list[str]:
        """A line for any damage."""
        if block_checksums(self._table, len(self._table))[0] != self._table_checksum:
            return [f"{self.path}: its table of checksums is damaged."]
        runs = np.array_split(np.arange(self.blocks), blocks_for(len(self.data), CHECKED_AT_ONCE))
        damaged = np.concatenate([run[~self.sound(run)] for run in runs])
        return [f"{self.path}: page {damaged[0]} is damaged ({len(damaged)} in all)."] if len(damaged) else []
