"""An open segment."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from engine.errors import CorruptIndexError
from engine.kernels.structs import Struct
from engine.pager.checksum import block_checksums
from engine.pager.geometry import SECTOR
from engine.pager.mapping import MappedPages, map_file
from engine.pager.reading import PageFile
from engine.pager.writing import MemorySink
from engine.segment.assembly import Assembly
from engine.segment.finding import find_positions
from engine.segment.layout import NO_ROOT, PADDING_ID, Header, Regions, node_shape, regions_of, unpack_header
from engine.segment.spool import records_of
from engine.settings import Settings
from engine.sketch.fit import model_without_tree
from engine.sketch.model import Model, model_over
from engine.trees.nodes import NodeShape

_CHUNK_BYTES = 8 << 20


class SegmentView(Struct):
    """A segment as compiled code reads it."""

    file: PageFile
    regions: Regions
    model: Model
    nodes: NodeShape
    rows: int
    positions: int
    runs: int
    node_count: int
    root: int


class Segment:
    """Immutable, and safe to share between threads. Its file is unmapped when the last reference goes."""

    def __init__(self, header: Header, pages: MappedPages, dtype: str) -> None:
        self.header, self.pages, self.regions = header, pages, regions_of(header)
        self.path, self.bytes = pages.path, len(pages.data)
        self.rows, self.positions, self.height = header.rows, header.positions, header.height
        self._dtype = np.dtype(dtype)
        regions, shape = self.regions, header.shape
        leaves = pages.blocks[regions.leaves : regions.ids, : regions.page_size * shape.row_bytes]
        self._leaves = leaves.view(f"V{shape.row_bytes}")  # NumPy copies one item much faster than a row
        self._ids = self._region(regions.ids).view("<i8")[: self.positions]
        self._lookup = self._region(regions.lookup).view("<u4")[: self.rows]

    @classmethod
    def open(cls, path: Path, settings: Settings, checksum: int) -> Self:
        """Map the file that `checksum` identifies. Only its header is read."""
        content = map_file(path)
        header = unpack_header(path, np.frombuffer(content, np.uint8), checksum)
        return cls(
            header,
            MappedPages(path, content, header.block_size, regions_of(header).checksums),
            settings.dtype,
        )

    @classmethod
    def of_rows(cls, vectors: np.ndarray, ids: np.ndarray, settings: Settings) -> Self:
        """A segment in memory with no tree, whose rows every query scans."""
        records = records_of(vectors, ids)
        model = model_without_tree(settings, vectors, records)
        header = Header(
            block_size=settings.block_size,
            rows=len(ids),
            positions=len(ids),
            root=NO_ROOT,
            height=1,
            least_id=int(ids.min()),
            greatest_id=int(ids.max()),
            shape=model.shape,
        )
        regions = regions_of(header)
        sink = MemorySink(regions.end * header.block_size)
        assembly = Assembly(sink, header, model)
        assembly.add_rows(records, np.arange(len(ids)), padding=0)
        assembly.finish([np.argsort(ids).astype("<u4")])
        return cls(
            header, MappedPages(None, sink.content, header.block_size, regions.checksums), settings.dtype
        )

    def _region(self, first_page: int) -> np.ndarray:
        return self.pages.blocks[first_page:].reshape(-1)

    @functools.cached_property
    def view(self) -> SegmentView:
        header = self.header
        return SegmentView(
            file=self.pages.view,
            regions=self.regions,
            model=model_over(header.shape, self._region(self.regions.model)),
            nodes=node_shape(header.tree, header.shape),
            rows=header.rows,
            positions=header.positions,
            runs=header.runs,
            node_count=header.nodes,
            root=header.root,
        )

    def nodes(self) -> np.ndarray:
        """Every node, as a row of float32 words."""
        self.pages.check(np.arange(self.regions.nodes, self.regions.checksums))
        words = self.view.nodes.words
        return self._region(self.regions.nodes).view("<f4")[: self.header.nodes * words].reshape(-1, words)

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        positions = np.asarray(positions, np.int64)
        self.pages.check(self.regions.ids + positions // (self.header.block_size // 8))
        ids: np.ndarray = self._ids[positions]
        return ids

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        leaves, places = np.divmod(np.asarray(positions, np.int64), self.regions.page_size)
        self.pages.check(self.regions.leaves + leaves)
        rows: np.ndarray = self._leaves[leaves, places][..., None].view(self._dtype)
        return rows

    def _positions_ranked(self, ranks: np.ndarray) -> np.ndarray:
        pages = self.regions.lookup + ranks // (self.header.block_size // 4)
        self.pages.check(pages)
        positions: np.ndarray = self._lookup[ranks].astype(np.int64)
        if len(positions) and positions.max() >= self.positions:
            raise self.pages.damage(int(pages[positions.argmax()]))
        return positions

    def positions_of(self, ids: np.ndarray) -> np.ndarray:
        """Where each id lies, or -1."""
        ids = np.ascontiguousarray(ids, np.int64)
        positions = np.empty(len(ids), np.int64)
        self.pages.read_with(find_positions, self.header, self.regions, ids, positions)
        return positions

    def chunks(
        self, on_damage: Callable[[str], None] | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Every row, as (positions, vectors, ids). With `on_damage`, unreadable rows are told and skipped."""
        step = max(1, _CHUNK_BYTES // (self.header.shape.row_bytes + 32))
        for start in range(0, self.positions, step):
            positions = np.arange(start, min(start + step, self.positions))
            if on_damage is not None:
                positions = self._readable(positions, on_damage)
            ids = self.ids_at(positions)
            positions, ids = positions[ids != PADDING_ID], ids[ids != PADDING_ID]
            if len(positions):
                yield positions, self.rows_at(positions), ids

    def _readable(self, positions: np.ndarray, on_damage: Callable[[str], None]) -> np.ndarray:
        regions = self.regions
        for first_page, per_page in (
            (regions.leaves, regions.page_size),
            (regions.ids, self.header.block_size // 8),
        ):
            pages = first_page + positions // per_page
            damaged = self._damaged(int(pages[0]), int(pages[-1]) + 1) if len(pages) else []
            for page in damaged:
                on_damage(f"{self.pages.damage(page)}: {np.count_nonzero(pages == page)} rows are lost")
            positions = positions[~np.isin(pages, damaged)]
        return positions

    def _damaged(self, first: int, end: int) -> list[int]:
        self.pages.expect(first, end)
        found = block_checksums(self.pages.blocks[first:end], self.header.block_size)
        return [first + page for page in np.flatnonzero(found != self.pages.checksums[first:end]).tolist()]

    def problems(self) -> list[str]:
        """Check every byte of the file, and that the look-up lists each row once, in order of id."""
        block_size, table = self.header.block_size, self._region(self.regions.checksums)
        step = max(1, _CHUNK_BYTES // block_size)
        self.pages.expect(self.regions.checksums, self.regions.end)
        damaged = [0] if self.pages.blocks[0, SECTOR:].any() else []
        if block_checksums(table, len(table))[0] != self.header.table_checksum:
            damaged.append(self.regions.checksums)
        for first in range(1, self.regions.checksums, step):
            damaged += self._damaged(first, min(first + step, self.regions.checksums))
        if damaged:
            return [str(self.pages.damage(page)) for page in damaged]
        try:
            return self._lookup_problems()
        except CorruptIndexError as error:
            return [str(error)]

    def _lookup_problems(self) -> list[str]:
        step, previous, real = _CHUNK_BYTES // 8, self.header.least_id - 1, 0
        for start in range(0, self.rows, step):
            ids = self.ids_at(self._positions_ranked(np.arange(start, min(start + step, self.rows))))
            if ids[0] <= previous or (ids[1:] <= ids[:-1]).any():
                return [
                    f"{self.path}: the look-up from page {self.regions.lookup} is out of order, or repeats"
                ]
            previous = int(ids[-1])
        for start in range(0, self.positions, step):
            real += int(np.count_nonzero(self._ids[start : start + step] != PADDING_ID))
        if real != self.rows or previous != self.header.greatest_id:
            return [f"{self.path}: the ids from page {self.regions.ids} disagree with the header"]
        return []
