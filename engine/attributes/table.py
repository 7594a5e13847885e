"""A part's keys and attributes: in a table file for a segment, in memory for pending rows."""

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.blocks import BlockFile
from engine.attributes.buffers import arrow_integers, string_bytes
from engine.attributes.kernels import blocks_under
from engine.attributes.lookup import Lookup, LookupShape, places_in
from engine.attributes.records import RecordFormat, Records
from engine.attributes.schema import decode

SCAN_BYTES = 8 << 20

Reads = list[tuple[IntArray, IntArray]]
"""Blocks that a fetch needed: pairs of arrays, the place of an id in the request and a block."""


def hash_keys(keys: pa.Array) -> IntArray:
    """The first 8 bytes of BLAKE2b, which no choice of keys can make collide in bulk."""
    offsets, data = string_bytes(keys)
    text = data.data
    digests = [blake2b(text[a:b], digest_size=8).digest() for a, b in pairwise(offsets.tolist())]
    return np.frombuffer(b"".join(digests), "<i8")


class Table(Protocol):
    """The columns of rows with distinct ids and keys. Immutable, and safe to share among threads."""

    schema: pa.Schema
    blocks: int
    lookup_blocks: int
    """How many blocks it takes to find an id, or learn that it is absent."""
    row_blocks: int
    """The most blocks that one row's columns cover."""

    def fetch(self, ids: IntArray) -> tuple[IntArray, pa.RecordBatch, Reads]:
        """The places in `ids` of those held here, their columns, and the blocks needed."""

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        """Each key's id, or -1."""

    def scan(self, names: Sequence[str]) -> Iterator[tuple[IntArray, list[pa.Array], IntArray]]:
        """All rows, in pieces: their ids, the named columns, and the blocks needed."""


class MemoryTable:
    """A `Table` that needs no blocks."""

    blocks = lookup_blocks = row_blocks = 0

    def __init__(self, ids: IntArray, batch: pa.RecordBatch) -> None:
        self.schema = batch.schema
        self.batch = batch
        self._ids = ids

    def fetch(self, ids: IntArray) -> tuple[IntArray, pa.RecordBatch, Reads]:
        rows = places_in(self._ids, ids)
        places = np.flatnonzero(rows >= 0)
        return places, self.batch.take(arrow_integers(rows[places])), []

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        held = self.batch.column(0)
        if len(keys) < len(held) and not pc.is_in(held, keys).true_count:
            return np.full(len(keys), -1)
        rows = [-1 if row is None else row for row in pc.index_in(keys, held).to_pylist()]
        return np.append(self._ids, -1)[rows]

    def scan(self, names: Sequence[str]) -> Iterator[tuple[IntArray, list[pa.Array], IntArray]]:
        yield self._ids, [self.batch.column(name) for name in names], np.empty(0, np.int64)


class FileTable:
    """A `Table` in a block file."""

    def __init__(self, file: BlockFile) -> None:
        about = file.description
        self.schema = decode(about["schema"])
        self.rows: int = about["rows"]
        self.path = file.path
        self.blocks = file.blocks
        self._file = file
        self._format = RecordFormat(self.schema)
        self._columns = range(len(self.schema))
        self._size = self._format.dtype.itemsize
        self._records = file.data[: self.rows * self._size].reshape(self.rows, self._size)
        self._heap_start: int = about["heap_block"] * file.block_size
        self._heap = file.data[self._heap_start : self._heap_start + about["heap_bytes"]]
        self._first_id: int | None = about["first_id"]
        self._by_id = Lookup(file, LookupShape(*about["by_id"])) if about["by_id"] else None
        self._by_key = Lookup(file, LookupShape(*about["by_key"])) if about["by_key"] else None
        self.lookup_blocks = self._by_id.shape.height if self._by_id else 0
        lengths = (self._size, *about["longest"])
        self.row_blocks = sum(1 - (1 - length) // file.block_size for length in lengths if length)

    def fetch(self, ids: IntArray) -> tuple[IntArray, pa.RecordBatch, Reads]:
        rows, trail = self._probe(ids)
        reads: Reads = []
        if self._by_id:
            # Padding, and rows that salvage has given up on, are -1 and need no block.
            asked = (ids >= 0).nonzero()[0]
            rows[ids < 0] = -1
            reads.append((asked.repeat(self.lookup_blocks), trail[asked].reshape(-1)))
            self._file.require(reads[0][1])
        places = (rows >= 0).nonzero()[0]
        _, arrays, row_reads = self._read(rows[places], self._columns)
        reads += [(places[owners], blocks) for owners, blocks in row_reads]
        return places, pa.RecordBatch.from_arrays(arrays, schema=self.schema), reads

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        ids = np.full(len(keys), -1)
        for places, rows in self._by_key.matches(hashes) if self._by_key else ():
            records, (held,), _ = self._read(rows, [0])
            equal = np.array(pc.equal(held, keys.take(arrow_integers(places))).to_pylist())
            ids[places[equal]] = records["id"][equal]
        return ids

    def scan(self, names: Sequence[str]) -> Iterator[tuple[IntArray, list[pa.Array], IntArray]]:
        columns = [self.schema.get_field_index(name) for name in names]
        step = max(1, SCAN_BYTES // self._size)
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            record_blocks = self._require_run(start * self._size, stop * self._size)
            records = self._records[start:stop].view(self._format.dtype).reshape(-1)
            spans = [self._format.span(records, c) for c in columns if c in self._format.heap_columns]
            # Long values may lie together, so the pieces are cut by their real sizes.
            sizes = np.cumsum(sum((lengths for _, lengths in spans), np.zeros(len(records), np.int64)))
            cuts = np.flatnonzero(np.diff(sizes // SCAN_BYTES)) + 1
            for first, last in pairwise([0, *cuts.tolist(), len(records)]):
                blocks = [record_blocks]
                for starts, lengths in spans:
                    _, covered = self._cover(starts[first:last] + self._heap_start, lengths[first:last])
                    blocks.append(covered[np.diff(covered, prepend=-1) != 0])
                    self._file.require(blocks[-1])
                piece = records[first:last]
                yield (
                    piece["id"].copy(),
                    self._format.unpack(piece, self._heap, columns),
                    np.concatenate(blocks),
                )

    def weights(self, ids: IntArray) -> IntArray:
        """The bytes that each id's columns take, or -1 where they are absent or lie in a damaged block."""
        rows, trail = self._probe(ids)
        weights = np.full(len(ids), -1)
        places = np.flatnonzero((rows >= 0) & self._file.sound(trail).all(axis=1))
        places = places[self._intact(rows[places] * self._size, np.full(len(places), self._size))]
        records = self._take(rows[places])
        weights[places] = self._size
        intact = np.ones(len(places), np.bool_)
        for column in self._format.heap_columns:
            starts, lengths = self._format.span(records, column)
            weights[places] += lengths
            intact &= self._intact(starts + self._heap_start, lengths)
        weights[places[~intact]] = -1
        return weights

    def finds(self, ids: IntArray) -> bool:
        """Whether the look-up leads each of these ids to its own record. Blocks must have been verified."""
        rows, _ = self._probe(ids)
        return bool(((rows >= 0) & (rows < self.rows)).all() and (self._take(rows)["id"] == ids).all())

    def repeated_key(self) -> str | None:
        """A key that two rows share, if there is one."""
        if self._by_key is None:
            return None
        for suspects in self._by_key.repeated():
            for row in suspects.tolist():
                _, (key,), _ = self._read(np.array([row]), [0])
                for _, rows in self._by_key.matches(hash_keys(key)):
                    if rows[0] != row and self._read(rows, [0])[1][0].equals(key):
                        return str(key[0].as_py())
        return None

    def _probe(self, ids: IntArray) -> tuple[IntArray, IntArray]:
        if self._by_id:
            return self._by_id.probe(ids)
        assert self._first_id is not None
        rows = ids - self._first_id
        rows[rows.view(np.uint64) >= self.rows] = -1
        return rows, np.empty((len(ids), 0), np.int64)

    def _take(self, rows: IntArray) -> Records:
        return self._records.take(rows, axis=0).view(self._format.dtype).reshape(-1)

    def _read(self, rows: IntArray, columns: Sequence[int]) -> tuple[Records, list[pa.Array], Reads]:
        reads = [self._cover(rows * self._size, np.full(len(rows), self._size))]
        self._file.require(reads[0][1])
        records = self._take(rows)
        for column in self._format.heap_columns:
            if column in columns:
                starts, lengths = self._format.span(records, column)
                reads.append(self._cover(starts + self._heap_start, lengths))
        if len(reads) > 1:
            self._file.require(np.concatenate([blocks for _, blocks in reads[1:]]))
        return records, self._format.unpack(records, self._heap, columns), reads

    def _cover(self, starts: IntArray, lengths: IntArray) -> tuple[IntArray, IntArray]:
        """Every block under these spans of the file, beside the number of its span."""
        return blocks_under(starts, lengths, self._file.block_size)

    def _intact(self, starts: IntArray, lengths: IntArray) -> NDArray[np.bool_]:
        owners, blocks = self._cover(starts, lengths)
        intact = np.ones(len(starts), np.bool_)
        intact[owners[~self._file.sound(blocks)]] = False
        return intact

    def _require_run(self, start: int, stop: int) -> IntArray:
        blocks = np.arange(start // self._file.block_size, (stop - 1) // self._file.block_size + 1)
        self._file.require(blocks)
        return blocks
