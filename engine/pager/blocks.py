"""An immutable file of checksummed blocks that describes itself.

    blocks | the table of their checksums | footer: zeros, a JSON description, a trailer

The file's own checksum covers the footer. The catalog keeps it, so a file cannot pass for another.
"""

import json
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import CorruptIndexError
from engine.pager.cache import Cache
from engine.pager.file import Opening
from engine.pager.geometry import blocks_for
from engine.pager.writing import BlockWriter, Region
from engine.settings import FORMAT_VERSION
from engine.system.files import OutputFile

MAGIC = b"NPBLOCKS"
# Magic, format version, block size, blocks, length of the description, checksum of the table.
TRAILER = struct.Struct("<8sIQQQI")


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
    """An open block file. Safe to share among threads."""

    def __init__(self, path: Path, checksum: int, cache: Cache | None = None) -> None:
        with Opening(path) as file:
            trailer = file.peek(file.size - TRAILER.size, TRAILER.size).rjust(TRAILER.size)
            magic, _, block_size, blocks, length, self._table_checksum = TRAILER.unpack(trailer)
            start = _footer_start(blocks, max(block_size, 1))
            plausible = magic == MAGIC and 0 <= file.size - start - length - TRAILER.size < block_size
            if not plausible or zlib.crc32(footer := file.peek(start, file.size)) != checksum:
                raise CorruptIndexError(
                    f"{path}: its footer is damaged, or it is not the file that was written."
                )
            self.pages = file.paged(block_size, blocks, cache)
        self.path = path
        self.block_size: int = block_size
        self.blocks: int = blocks
        self.description: dict[str, Any] = json.loads(footer[-TRAILER.size - length : -TRAILER.size])

    def problems(self) -> list[str]:
        """A line for any damage."""
        if self.pages.table_checksum() != self._table_checksum:
            return [f"{self.path}: its table of checksums is damaged."]
        damaged = list(self.pages.damaged_pages(0, self.blocks))
        return [f"{self.path}: page {damaged[0]} is damaged ({len(damaged)} in all)."] if damaged else []
