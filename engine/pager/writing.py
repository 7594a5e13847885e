"""Writing a file of checksummed blocks, several regions at a time, each in sequence."""

from typing import Any, Protocol

import numpy as np

from engine.pager.checksum import block_checksums
from engine.pager.geometry import blocks_for

# Blocks are assembled, summed and written while they are still in the CPU's cache.
_BATCH_BYTES = 2 << 20


class Sink(Protocol):
    def write_at(self, offset: int, data: Any) -> None: ...


class BlockWriter:
    """Writes whole blocks anywhere, and remembers their checksums for the table. One thread."""

    def __init__(self, sink: Sink, block_size: int, batch_bytes: int = _BATCH_BYTES) -> None:
        self.block_size, self.batch_bytes = block_size, min(batch_bytes, _BATCH_BYTES)
        self._sink = sink
        self._checksums: list[tuple[int, np.ndarray]] = []

    def write(self, first_page: int, blocks: np.ndarray) -> None:
        self._checksums.append((first_page, block_checksums(blocks, self.block_size)))
        self._sink.write_at(first_page * self.block_size, blocks)

    def write_table(self, pages: int) -> int:
        """Write the table after `pages` blocks, and return the table's own checksum."""
        table = np.zeros(blocks_for(4 * pages, self.block_size) * self.block_size // 4, "<u4")
        for first_page, checksums in self._checksums:
            table[first_page : first_page + len(checksums)] = checksums
        self._sink.write_at(pages * self.block_size, table)
        return int(block_checksums(table, table.nbytes)[0])


class Region:
    """Consecutive pages, filled in order with items that never straddle a block.

    With the default `item_bytes` of 1 it is a plain stream of bytes.
    """

    def __init__(self, writer: BlockWriter, first_page: int, item_bytes: int = 1) -> None:
        self._writer, self._page, self._item_bytes = writer, first_page, item_bytes
        self._used = writer.block_size // item_bytes * item_bytes
        self._batch = np.zeros((max(1, writer.batch_bytes // writer.block_size), writer.block_size), np.uint8)
        self._filled = 0

    def append(self, items: np.ndarray) -> None:
        data = np.ascontiguousarray(items).reshape(-1).view(np.uint8)
        while len(data):
            block, offset = divmod(self._filled, self._used)
            whole = 0 if offset else min(len(data) // self._used, len(self._batch) - block)
            if whole:
                taken = whole * self._used
                self._batch[block : block + whole, : self._used] = data[:taken].reshape(whole, -1)
            else:
                taken = min(len(data), self._used - offset)
                self._batch[block, offset : offset + taken] = data[:taken]
            data = data[taken:]
            self._filled += taken
            if self._filled == len(self._batch) * self._used:
                self.flush()

    def flush(self) -> None:
        """Write what is held. A block that is not full is padded with zeros, and ends there."""
        blocks = blocks_for(self._filled, self._used)
        if blocks:
            self._batch[blocks - 1, self._filled - (blocks - 1) * self._used :] = 0
            self._writer.write(self._page, self._batch[:blocks])
        self._page += blocks
        self._filled = 0
