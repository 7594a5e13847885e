"""Writes a table file in one pass: records, heap, and then a look-up by key or a patch's positions."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine.arrays import ByteArray, IntArray
from engine.attributes.buffers import validity
from engine.attributes.lookup import write_lookup
from engine.attributes.records import RecordFormat
from engine.attributes.schema import encode
from engine.attributes.table import SCAN_BYTES, FileTable, hash_keys
from engine.errors import InvalidInputError
from engine.pager.blocks import BlockFile, BlockFileWriter
from engine.segment.sorting import PAIR_BYTES, sorted_records
from engine.segment.spool import Spool, records_of
from engine.system import files

_PAIRS_HELD = 1 << 21  # In bytes. A small table then needs no scratch files for its look-up.
_MOST_ROWS_AT_ONCE = 1 << 16


def write_table(
    path: Path,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    block_size: int,
    memory: int,
    *,
    has_keys: bool = False,
    positions: IntArray | None = None,
) -> int:
    """Write and sync one or more rows, and return the file's checksum. Scratch files go beside it."""
    form, rows = RecordFormat(schema), 0
    longest = [0] * len(form.heap_columns)
    with (
        files.OutputFile(path) as output,
        files.OutputFile(path.with_name("heap")) as heap,
        closing(Spool(path.parent, PAIR_BYTES, _PAIRS_HELD)) as hashes,
    ):

        def to_heap(data: ByteArray) -> int:
            heap.write(data)
            return heap.position - len(data)

        blocks = BlockFileWriter(output, block_size)
        step = max(1, min(_MOST_ROWS_AT_ONCE, SCAN_BYTES // form.dtype.itemsize))
        for batch in (each.slice(start, step) for each in batches for start in range(0, len(each), step)):
            records = form.pack(batch, to_heap)
            blocks.write(records)
            for place, column in enumerate(form.heap_columns):
                longest[place] = max(longest[place], int(records[f"length{column}"].max()))
            if has_keys:  # Padding has none.
                keyed = rows + np.flatnonzero(validity(batch.column(0)))
                hashes.append(records_of(keyed[:, None], hash_keys(batch.column(0).drop_null())))
            rows += len(batch)
        blocks.end_block()
        about = {"schema": encode(schema), "rows": rows, "longest": longest, "by_key": None}
        about |= {"heap_block": blocks.blocks, "heap_bytes": heap.position}
        for start in range(0, heap.position, SCAN_BYTES):
            blocks.write(np.fromfile(heap.path, np.uint8, SCAN_BYTES, offset=start))
        blocks.end_block()
        if has_keys:
            pairs = (chunk.view(np.int64) for chunk in sorted_records(hashes, memory // 2))
            about["by_key"] = write_lookup(blocks, pairs)
        if positions is not None:
            about["positions_block"] = blocks.blocks
            blocks.write(positions.astype("<u4"))
        checksum = blocks.finish(about)
    if has_keys and (repeated := FileTable(BlockFile(path, checksum)).repeated_key()) is not None:
        raise repeated_key_error(repeated)
    return checksum


def repeated_key_error(key: str) -> InvalidInputError:
    """The error for a key that one input holds twice."""
    return InvalidInputError(f"The key {key[:200]!r} is given to more than one row. Keys must be unique.")
