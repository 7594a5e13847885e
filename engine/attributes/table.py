"""A part's keys and attributes: in a table file for a segment, in memory for pending rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from itertools import count, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.arrays import ByteArray, IntArray
from engine.attributes.buffers import arrow_integers, string_bytes
from engine.attributes.excerpts import TAKEN, Excerpts
from engine.attributes.lookup import Lookup, LookupShape, places_in
from engine.attributes.records import RecordFormat, Records
from engine.attributes.schema import decode
from engine.pager.blocks import BlockFile
from engine.pager.counter import IO_COUNTERS
from engine.pager.file import Reader, Reads

SCAN_BYTES = 8 << 20


class Excerpt(NamedTuple):
    """The wanted rows that a table holds."""

    places: IntArray
    """Among the wanted ids, ascending."""
    decode: Callable[[], pa.RecordBatch]
    """Gives their columns, without reading any file."""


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

    def take(self, wanted: IntArray, offsets: IntArray, counters: IntArray) -> Excerpt:
        """Copy the rows held here, and mark their ids TAKEN. Negative ids are passed over.

        Query i wants `wanted[offsets[i]:offsets[i + 1]]`, and its reads are added to `counters[i]`.
        """

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        """Each key's id, or -1."""

    def scan(
        self, names: Sequence[str], reads: Reads | None = None
    ) -> Iterator[tuple[IntArray, list[pa.Array]]]:
        """All rows, in pieces: their ids and the named columns. At the end, `reads` has the count."""


def _take_rows(batch: pa.RecordBatch, rows: IntArray) -> pa.RecordBatch:
    return batch.take(arrow_integers(rows))


class MemoryTable:
    """A `Table` that needs no blocks."""

    blocks = lookup_blocks = row_blocks = 0

    def __init__(self, ids: IntArray, batch: pa.RecordBatch) -> None:
        self.schema = batch.schema
        self.batch = batch
        self._ids = ids

    def take(self, wanted: IntArray, offsets: IntArray, counters: IntArray) -> Excerpt:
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

    def scan(
        self, names: Sequence[str], reads: Reads | None = None
    ) -> Iterator[tuple[IntArray, list[pa.Array]]]:
        yield self._ids, [self.batch.column(name) for name in names]


class FileTable:
    """A `Table` in a block file."""

    def __init__(self, file: BlockFile) -> None:
        about = file.description
        self.schema = decode(about["schema"])
        self.rows: int = about["rows"]
        self.path = file.path
        self.blocks = file.blocks
        self._pages = file.pages
        self._format = RecordFormat(self.schema)
        self._size = self._format.dtype.itemsize
        self._heap_start: int = about["heap_block"] * file.block_size
        self._by_key = Lookup(file.pages, LookupShape(*about["by_key"])) if about["by_key"] else None
        spans = [self._format.span_offset(column) for column in self._format.heap_columns]
        self._excerpts = Excerpts(file, self._size, spans, by_id=True)
        self._bare_excerpts = Excerpts(file, self._size, [], by_id=True)
        self._key_excerpts = Excerpts(file, self._size, spans[:1], by_id=False)
        self.lookup_blocks = LookupShape(*about["by_id"]).height if about["by_id"] else 0
        lengths = (self._size, *about["longest"])
        self.row_blocks = sum(1 - (1 - length) // file.block_size for length in lengths if length)

    def take(self, wanted: IntArray, offsets: IntArray, counters: IntArray) -> Excerpt:
        places, records, heap = self._excerpts.take(wanted, offsets, counters)
        return Excerpt(places, partial(self._format.batch_of, records, heap))

    def ids_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        ids, places = np.full(len(keys), -1), np.arange(len(keys))
        # A key whose hash leads to another key's record tries the next with that hash.
        for skipped in count() if self._by_key else ():
            assert self._by_key is not None
            rows = self._by_key.records_of(hashes[places], skipped)
            if not len(places := places[rows >= 0]):
                break
            records, held = self._keys_at(rows[rows >= 0])
            equal = np.array(pc.equal(held, keys.take(arrow_integers(places))).to_pylist())
            ids[places[equal]] = records["id"][equal]
            if not len(places := places[~equal]):
                break
        return ids

    def scan(
        self, names: Sequence[str], reads: Reads | None = None
    ) -> Iterator[tuple[IntArray, list[pa.Array]]]:
        columns = [self.schema.get_field_index(name) for name in names]
        in_heap, step = (
            [each for each in columns if each in self._format.heap_columns],
            SCAN_BYTES // self._size + 1,
        )
        with self._pages.counting(reads or Reads()) as reader:
            for start in range(0, self.rows, step):
                content = self._pages.read(
                    start * self._size, min(step, self.rows - start) * self._size, reader
                )
                records = content.view(self._format.dtype)
                # Long values may lie together, so the pieces are cut by their real sizes.
                sizes = np.cumsum(
                    sum((records[f"length{each}"] for each in in_heap), np.zeros(len(records), np.int64))
                )
                for first, last in pairwise(
                    [0, *(np.flatnonzero(np.diff(sizes // SCAN_BYTES)) + 1), len(records)]
                ):
                    piece = records[first:last]
                    yield piece["id"].copy(), [self._column(piece, each, reader) for each in columns]

    def _column(self, records: Records, column: int, reader: Reader) -> pa.Array:
        heap = np.empty(0, np.uint8)
        if column in self._format.heap_columns:
            heap = self._pages.gather(
                records[f"start{column}"] + self._heap_start, records[f"length{column}"], reader
            )
        return self._format.unpack(records, column, heap)

    def weights(self, ids: IntArray) -> IntArray:
        return self._excerpts.weights(ids)

    def finds(self, ids: IntArray) -> bool:
        """Whether the look-up leads each of these ids to its own record."""
        return np.array_equal(self._records(self._bare_excerpts, ids)[0]["id"], ids)

    def repeated_key(self) -> str | None:
        """A key that two rows share, if there is one."""
        for suspects in self._by_key.repeated() if self._by_key else ():
            records, keys = self._keys_at(suspects)
            if (is_second := self.ids_of(keys, hash_keys(keys)) != records["id"]).any():
                return str(keys[int(is_second.argmax())].as_py())
        return None

    def _records(self, excerpts: Excerpts, wanted: IntArray) -> tuple[Records, ByteArray]:
        offsets, counters = np.array([0, len(wanted)]), np.zeros(IO_COUNTERS, np.int64)
        _, content, heap = excerpts.take(wanted.copy(), offsets, counters)
        return content.view(self._format.dtype), heap

    def _keys_at(self, rows: IntArray) -> tuple[Records, pa.Array]:
        records, heap = self._records(self._key_excerpts, rows)
        return records, self._format.unpack(records, 0, heap)
