"""A part's keys and attributes: in a table file for a segment, in memory for pending rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.blocks import BlockFile
from engine.attributes.buffers import arrow_integers, string_bytes
from engine.attributes.excerpts import TAKEN, Excerpts
from engine.attributes.kernels import blocks_under
from engine.attributes.lookup import Lookup, LookupShape, places_in
from engine.attributes.records import RecordFormat, Records
from engine.attributes.schema import decode

SCAN_BYTES = 8 << 20


class Excerpt(NamedTuple):
    """The wanted rows that a table holds."""

    places: IntArray
    """Among the wanted ids, ascending."""
    decode: Callable[[], pa.RecordBatch]
    """Gives their columns, without reading any file."""
    distinct_blocks: int = 0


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

    def take(self, wanted: IntArray, offsets: IntArray, blocks: IntArray) -> Excerpt:
        """Copy the rows held here, and mark their ids TAKEN. Negative ids are passed over.

        Query i wants `wanted[offsets[i]:offsets[i + 1]]`, and the blocks needed are added to `blocks[i]`.
        """

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        """Each key's id, or -1."""

    def scan(self, names: Sequence[str]) -> Iterator[tuple[IntArray, list[pa.Array], IntArray]]:
        """All rows, in pieces: their ids, the named columns, and the blocks needed."""


def _take_rows(batch: pa.RecordBatch, rows: IntArray) -> pa.RecordBatch:
    return batch.take(arrow_integers(rows))


class MemoryTable:
    """A `Table` that needs no blocks."""

    blocks = lookup_blocks = row_blocks = 0

    def __init__(self, ids: IntArray, batch: pa.RecordBatch) -> None:
        self.schema = batch.schema
        self.batch = batch
        self._ids = ids

    def take(self, wanted: IntArray, offsets: IntArray, blocks: IntArray) -> Excerpt:
        rows = places_in(self._ids, wanted)
        places = (rows >= 0).nonzero()[0]
        wanted[places] = TAKEN
        return Excerpt(places, partial(_take_rows, self.batch, rows[places]))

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
        self._size = self._format.dtype.itemsize
        self._records = file.data[: self.rows * self._size].reshape(self.rows, self._size)
        self._heap_start: int = about["heap_block"] * file.block_size
        self._heap = file.data[self._heap_start : self._heap_start + about["heap_bytes"]]
        self._first_id: int | None = about["first_id"]
        self._by_id = Lookup(file, LookupShape(*about["by_id"])) if about["by_id"] else None
        self._by_key = Lookup(file, LookupShape(*about["by_key"])) if about["by_key"] else None
        spans = [self._format.span_offset(column) for column in self._format.heap_columns]
        self._excerpts = Excerpts(file, self._size, spans, by_id=True)
        self._key_excerpts = Excerpts(file, self._size, spans[:1], by_id=False)
        self.lookup_blocks = self._by_id.shape.height if self._by_id else 0
        lengths = (self._size, *about["longest"])
        self.row_blocks = sum(1 - (1 - length) // file.block_size for length in lengths if length)

    def take(self, wanted: IntArray, offsets: IntArray, blocks: IntArray) -> Excerpt:
        places, records, heap, distinct = self._excerpts.take(wanted, offsets, blocks)
        return Excerpt(places, partial(self._format.batch_of, records, heap), distinct)

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        ids = np.full(len(keys), -1)
        for places, rows in self._by_key.matches(hashes) if self._by_key else ():
            records, held = self._keys_at(rows)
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
                _, key = self._keys_at(np.array([row]))
                for _, rows in self._by_key.matches(hash_keys(key)):
                    if rows[0] != row and self._keys_at(rows)[1].equals(key):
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

    def _keys_at(self, rows: IntArray) -> tuple[Records, pa.Array]:
        offsets, blocks = np.array([0, len(rows)]), np.zeros(1, np.int64)
        _, content, heap, _ = self._key_excerpts.take(rows.copy(), offsets, blocks)
        records = content.view(self._format.dtype)
        return records, self._format.unpack(records, heap, [0])[0]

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
