"""Puts rows' columns in order of position, within a budget of memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pyarrow as pa

from engine.arrays import IntArray
from engine.attributes.buffers import arrow_integers
from engine.attributes.schema import concatenate
from engine.attributes.table import SCAN_BYTES
from engine.system import files

# A share is held as it was read, joined and in order. Arrow's offsets have 32 bits.
_COPIES, _MOST_SHARE_BYTES = 5, 256 << 20
_BYTES_PER_ROW = 32  # Its position, twice, and its place in the order.
_MOST_PILES = 64  # Each is an open file.

_names = itertools.count()


class BatchSpool:
    """Append batches with a number for each row, then read them once. They wait in a file."""

    def __init__(self, scratch: Path, schema: pa.Schema) -> None:
        self._scratch, self._schema = scratch, schema
        self._file = files.OutputFile(scratch / f"batches-{next(_names)}")
        self._lengths: list[tuple[int, int]] = []

    def append(self, numbers: IntArray, batch: pa.RecordBatch) -> None:
        content = batch.serialize()
        self._file.write(numbers.astype(np.int64, copy=False))
        self._file.write(content)
        self._lengths.append((len(numbers), content.size))

    def close(self) -> None:
        self._file.close()

    def _drain(self) -> Iterator[tuple[IntArray, pa.RecordBatch]]:
        self.close()
        with open(self._file.path, "rb") as file:
            for rows, size in self._lengths:
                numbers = np.frombuffer(file.read(8 * rows), np.int64)
                yield numbers, pa.ipc.read_record_batch(pa.py_buffer(file.read(size)), self._schema)
        files.remove(self._file.path)

    def in_order(
        self, wanted: range, memory: int, positions_of: Callable[[IntArray], IntArray] = np.asarray
    ) -> Iterator[pa.RecordBatch]:
        """A row for each wanted position, null where there was none."""
        size = self._file.position + _BYTES_PER_ROW * len(wanted)
        shares = -(-size // min(max(memory // _COPIES, 1 << 16), _MOST_SHARE_BYTES))
        placed = ((positions_of(numbers), batch) for numbers, batch in self._drain())
        if shares == 1 or len(wanted) == 1:
            yield from _ordered(placed, self._schema, wanted, len(wanted) * SCAN_BYTES // size + 1)
            return
        width = -(-len(wanted) // min(2 * shares, _MOST_PILES))
        ranges = [wanted[start : start + width] for start in range(0, len(wanted), width)]
        with ExitStack() as stack:
            piles = [stack.enter_context(closing(BatchSpool(self._scratch, self._schema))) for _ in ranges]
            _deal(placed, wanted.start, width, piles)
        for pile, positions in zip(piles, ranges, strict=True):
            yield from pile.in_order(positions, memory)


def _deal(
    placed: Iterable[tuple[IntArray, pa.RecordBatch]], start: int, width: int, piles: list[BatchSpool]
) -> None:
    for positions, batch in placed:
        which = ((positions - start) // width).astype(np.uint8)
        ends = np.bincount(which, minlength=len(piles)).cumsum()
        for pile, picks in zip(piles, np.split(np.argsort(which, kind="stable"), ends[:-1]), strict=True):
            if len(picks):
                pile.append(positions[picks], batch.take(arrow_integers(picks)))


def _ordered(
    placed: Iterable[tuple[IntArray, pa.RecordBatch]], schema: pa.Schema, wanted: range, step: int
) -> Iterator[pa.RecordBatch]:
    sources, batches, rows = np.full(len(wanted), -1), [], 0
    for positions, batch in placed:
        sources[positions - wanted.start] = np.arange(rows, rows + len(positions))
        batches.append(batch)
        rows += len(positions)
    whole = concatenate(batches) if batches else pa.RecordBatch.from_pylist([], schema)
    del batches
    for start in range(0, len(wanted), step):
        picks = sources[start : start + step]
        yield whole.take(arrow_integers(picks, picks >= 0))
