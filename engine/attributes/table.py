"""Some columns of some of a part's positions: in a block file, or in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from hashlib import blake2b
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.buffers import arrow_integers, fixed_bytes, string_bytes, validity
from engine.attributes.excerpts import Excerpts
from engine.attributes.lookup import Lookup, LookupShape
from engine.attributes.records import RecordFormat, Records
from engine.attributes.schema import KEY, decode
from engine.pager.blocks import BlockFile
from engine.pager.file import PagedFile, Reader, Reads
from engine.segment import Segment

SCAN_BYTES = 2 << 20  # A merge holds about ten times this, and must fit the least `memory` of 32 MB.

Layer = tuple[IntArray, pa.RecordBatch]
"""Which of some wanted rows a table holds, ascending, and their columns."""


class Hits(NamedTuple):
    """Query i has those from `offsets[i]` to the next, and its reads are added to `counters[i]`."""

    places: IntArray
    """Negative for padding."""
    ids: IntArray
    offsets: IntArray
    counters: IntArray


class Fetched(NamedTuple):
    """Rows whose values in the heap are not read yet."""

    heap_bytes: IntArray | None
    batch: Callable[[slice], pa.RecordBatch]


class Readers(ExitStack):
    """A reader for each file that some work needs. Their distinct pages are added to `reads` at the end."""

    def __init__(self, reads: Reads | None = None) -> None:
        super().__init__()
        self._reads = reads
        self._readers: dict[PagedFile, Reader] = {}

    def of(self, pages: PagedFile) -> Reader | None:
        if self._reads is not None and pages not in self._readers:
            self._readers[pages] = self.enter_context(pages.counting(self._reads))
        return self._readers.get(pages)


UNCOUNTED = Readers()


def hash_keys(keys: pa.Array) -> IntArray:
    """The first 8 bytes of BLAKE2b, which no choice of keys can make collide in bulk."""
    offsets, data = string_bytes(keys)
    text = data.data
    digests = [blake2b(text[a:b], digest_size=8).digest() for a, b in pairwise(offsets.tolist())]
    return np.frombuffer(b"".join(digests), "<i8")


def rows_among(held: pa.Array, keys: pa.Array) -> IntArray:
    """Where each key is in an array, or -1."""
    if len(keys) < len(held) and not pc.is_in(held, keys).true_count:
        return np.full(len(keys), -1)
    rows = pc.index_in(keys, held)
    return np.where(validity(rows), fixed_bytes(rows).view(np.int32), np.int64(-1))


class Table(ABC):
    """Immutable, and safe to share among threads. Without `positions`, row i is that of position i."""

    record_bytes = blocks = 0
    row_blocks = 0
    """The most blocks that it takes to find one row and copy it."""

    def __init__(self, schema: pa.Schema, rows: int, positions: IntArray | None) -> None:
        self.schema, self.rows, self.positions = schema, rows, positions
        self.numbers = {name: number for number, name in enumerate(schema.names)}
        self.tag = object()
        """Stands for the table in a cache, which must not keep its file mapped."""

    def rows_at(self, positions: IntArray, readers: Readers = UNCOUNTED) -> IntArray:
        """Each position's row, or -1."""
        if self.positions is None:
            return positions
        rows = self.positions.searchsorted(positions)
        rows[self.positions.take(rows, mode="clip") != positions] = -1
        return rows

    def covers(self, segment: Segment) -> bool:
        """Whether its rows fit this segment's positions."""
        if self.positions is None:
            return self.rows == segment.positions
        return bool((np.diff(self.positions, prepend=-1, append=segment.positions) > 0).all())

    def unreadable(self, positions: IntArray) -> NDArray[np.bool_]:
        """Whether each position's values lie in a damaged block."""
        return np.zeros(len(positions), np.bool_)

    @abstractmethod
    def fetch(self, rows: IntArray, names: Sequence[str], readers: Readers = UNCOUNTED) -> Fetched: ...

    @abstractmethod
    def take(self, hits: Hits, first_place: int) -> Callable[[], Layer | None]:
        """Copy the hits that are held here. The function that decodes any reads no file."""


class MemoryTable(Table):
    def __init__(self, batch: pa.RecordBatch, positions: IntArray | None = None) -> None:
        super().__init__(batch.schema, batch.num_rows, positions)
        self.batch = batch

    @property
    def whole(self) -> Layer:
        return np.arange(self.rows) if self.positions is None else self.positions, self.batch

    def fetch(self, rows: IntArray, names: Sequence[str], readers: Readers = UNCOUNTED) -> Fetched:
        return Fetched(None, lambda at: self.batch.select(names).take(arrow_integers(rows[at])))

    def take(self, hits: Hits, first_place: int) -> Callable[[], Layer | None]:
        return partial(self._layer, hits.places, first_place)

    def _layer(self, places: IntArray, first_place: int) -> Layer | None:
        rows = self.rows_at(places - first_place)
        held = (rows.view(np.uint64) < self.rows).nonzero()[0]
        return (held, self.batch.take(arrow_integers(rows[held]))) if len(held) else None


class FileTable(Table):
    def __init__(self, file: BlockFile, has_ids: bool = False) -> None:
        about, positions = file.description, None
        if (block := about.get("positions_block")) is not None:
            positions = (
                file.pages.read(block * file.block_size, 4 * about["rows"]).view("<u4").astype(np.int64)
            )
        super().__init__(decode(about["schema"]), about["rows"], positions)
        self.path, self.blocks, self._pages = file.path, file.blocks, file.pages
        self._format = RecordFormat(self.schema, has_ids)
        self.record_bytes = self._format.dtype.itemsize
        self._heap_start: int = about["heap_block"] * file.block_size
        self._by_key = Lookup(file.pages, LookupShape(*about["by_key"])) if about["by_key"] else None
        spans = [self._format.span_offset(column) for column in self._format.heap_columns]
        self._excerpts = Excerpts(file, self.record_bytes, spans)
        lengths = (self.record_bytes, *about["longest"])
        self.row_blocks = sum(1 - (1 - length) // file.block_size for length in lengths if length)

    def fetch(self, rows: IntArray, names: Sequence[str], readers: Readers = UNCOUNTED) -> Fetched:
        reader, columns = readers.of(self._pages), [self.numbers[name] for name in names]
        records = self._records(rows, reader)
        lengths = [records[f"length{each}"] for each in columns if each in self._format.heap_columns]

        def batch(at: slice) -> pa.RecordBatch:
            arrays = [self._column(records[at], each, reader) for each in columns]
            return pa.RecordBatch.from_arrays(arrays, names)

        return Fetched(sum(lengths, np.zeros(len(rows), np.int64)) if lengths else None, batch)

    def _records(self, rows: IntArray, reader: Reader | None = None) -> Records:
        return self._pages.gather(rows * self.record_bytes, self.record_bytes, reader).view(
            self._format.dtype
        )

    def _column(self, records: Records, column: int, reader: Reader | None) -> pa.Array:
        heap = np.empty(0, np.uint8)
        if column in self._format.heap_columns:
            heap = self._pages.gather(
                records[f"start{column}"] + self._heap_start, records[f"length{column}"], reader
            )
        return self._format.unpack(records, column, heap)

    def take(self, hits: Hits, first_place: int) -> Callable[[], Layer | None]:
        if self.positions is None:
            return self._take(hits, hits.places, first_place)
        return self._take(hits, self.rows_at(hits.places - first_place), 0)

    def _take(self, hits: Hits, wanted: IntArray, first: int) -> Callable[[], Layer | None]:
        return partial(
            _decoded, self._format, *self._excerpts.take(wanted, first, hits.offsets, hits.counters)
        )

    def unreadable(self, positions: IntArray) -> NDArray[np.bool_]:
        return self._excerpts.unreadable(self.rows_at(positions), 0)

    def positions_of(self, keys: pa.Array, hashes: IntArray) -> IntArray:
        """Each key's position, or -1."""
        found, open_keys = np.full(len(keys), -1), np.arange(len(keys))
        # A key whose hash leads to another key's record tries the next with that hash.
        for skipped in count() if self._by_key else ():
            assert self._by_key is not None
            rows = self._by_key.records_of(hashes[open_keys], skipped)
            if not len(open_keys := open_keys[rows >= 0]):
                break
            rows = rows[rows >= 0]
            wanted = keys if len(open_keys) == len(keys) else keys.take(arrow_integers(open_keys))
            equal = fixed_bytes(pc.equal(self._keys_at(rows), wanted)).view(bool)
            found[open_keys[equal]] = rows[equal]
            if not len(open_keys := open_keys[~equal]):
                break
        return found

    def repeated_key(self) -> str | None:
        """A key that two rows share, if there is one."""
        for suspects in self._by_key.repeated() if self._by_key else ():
            keys = self._keys_at(suspects)
            if (is_second := self.positions_of(keys, hash_keys(keys)) != suspects).any():
                return str(keys[int(is_second.argmax())].as_py())
        return None

    def _keys_at(self, rows: IntArray) -> pa.Array:
        return self._column(self._records(rows), self.numbers[KEY], None)


def _decoded(
    form: RecordFormat, held: IntArray, records: NDArray[np.uint8], heap: NDArray[np.uint8]
) -> Layer | None:
    return (held, form.batch_of(records, heap)) if len(held) else None
