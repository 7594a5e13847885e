"""Writes a table file in one pass: records, heap, the look-up by id, the look-up by key."""

from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine.arrays import ByteArray, IntArray
from engine.attributes.lookup import LookupShape, write_lookup
from engine.attributes.records import RecordFormat
from engine.attributes.schema import encode
from engine.attributes.table import SCAN_BYTES, FileTable, hash_keys
from engine.errors import InvalidInputError
from engine.pager.blocks import BlockFile, BlockFileWriter
from engine.segment.sorting import PAIR_BYTES, sorted_records
from engine.segment.spool import Spool, records_of
from engine.system import files

_PAIRS_HELD = 1 << 18  # In bytes. A small table then needs no scratch files for its look-ups.


class TableWriter:
    """Takes rows' columns in any order of id. Its files are closed when `resources` is."""

    def __init__(self, path: Path, schema: pa.Schema, has_keys: bool, block_size: int, resources: ExitStack):
        self._path = path
        self._format = RecordFormat(schema)
        self._has_keys = has_keys
        self._blocks = BlockFileWriter(resources.enter_context(files.OutputFile(path)), block_size)
        self._heap = resources.enter_context(files.OutputFile(path.with_name("heap")))
        self._ids, self._hashes = (
            resources.enter_context(closing(Spool(path.parent, PAIR_BYTES, _PAIRS_HELD))) for _ in range(2)
        )
        self._rows = 0
        self._first_id: int | None = None
        """While ids count up by one, the first of them: a record is then found by subtraction."""
        self._longest = [0] * len(self._format.heap_columns)

    def append(self, ids: IntArray, batch: pa.RecordBatch) -> None:
        """Add some rows."""
        row_bytes = max(self._format.dtype.itemsize, batch.nbytes // max(1, len(ids)))
        step = max(1, min(1 << 16, SCAN_BYTES // row_bytes))
        for start in range(0, len(ids), step):
            self._append(ids[start : start + step], batch.slice(start, step))

    def finish(self, memory: int) -> int:
        """Complete and sync the file, which has at least one row, and return its checksum."""
        self._blocks.end_block()
        heap_block = self._blocks.blocks
        for start in range(0, self._heap.position, SCAN_BYTES):
            self._blocks.write(np.fromfile(self._heap.path, np.uint8, SCAN_BYTES, offset=start))
        checksum = self._blocks.finish(
            {
                "schema": encode(self._format.schema),
                "rows": self._rows,
                "heap_block": heap_block,
                "heap_bytes": self._heap.position,
                "longest": self._longest,
                "first_id": self._first_id,
                "by_id": self._lookup(self._ids, memory) if self._first_id is None else None,
                "by_key": self._lookup(self._hashes, memory) if self._has_keys else None,
            }
        )
        repeated = FileTable(BlockFile(self._path, checksum)).repeated_key()
        if repeated is not None:
            raise repeated_key_error(repeated)
        return checksum

    def _append(self, ids: IntArray, batch: pa.RecordBatch) -> None:
        numbers = np.arange(self._rows, self._rows + len(ids))
        if not self._rows:
            self._first_id = int(ids[0])
        if self._first_id is not None and (ids - numbers != self._first_id).any():
            self._first_id = None
        records = self._format.pack(ids, batch, self._to_heap)
        for place, column in enumerate(self._format.heap_columns):
            self._longest[place] = max(self._longest[place], int(records[f"length{column}"].max()))
        self._blocks.write(records)
        self._ids.append(records_of(numbers[:, None], ids))
        if self._has_keys:
            self._hashes.append(records_of(numbers[:, None], hash_keys(batch.column(0))))
        self._rows += len(ids)

    def _to_heap(self, data: ByteArray) -> int:
        start = self._heap.position
        self._heap.write(data)
        return start

    def _lookup(self, pairs: Spool, memory: int) -> LookupShape:
        chunks = sorted_records(pairs, memory // 2)
        return write_lookup(self._blocks, (chunk.view(np.int64) for chunk in chunks))


def repeated_key_error(key: str) -> InvalidInputError:
    """The error for a key that one input holds twice."""
    return InvalidInputError(f"The key {key[:200]!r} is given to more than one row. Keys must be unique.")
