"""An open segment."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from engine.errors import CorruptIndexError
from engine.metrics import metric_of
from engine.pager.cache import Cache
from engine.pager.file import Opening, PagedFile, Reader
from engine.pager.geometry import SECTOR
from engine.segment.finding import find_positions
from engine.segment.layout import (
    CLUSTER_BYTES,
    NO_ROOT,
    PADDING_ID,
    Header,
    Regions,
    centre_planes_of,
    planes_of,
    regions_of,
    unpack_header,
)
from engine.segment.pages import ID_BYTES, SegmentView
from engine.segment.spool import records_of
from engine.settings import Settings
from engine.sketch.fit import model_without_tree
from engine.sketch.model import Shape, model_arrays, model_bytes, model_over
from engine.trees.dispatch import node_shape

_CHUNK_BYTES = 8 << 20
# More ids with gaps are looked up in order, so that each search begins where the last one ended.
_FEW_IDS = 256


type PackedModel = tuple[Shape, np.ndarray]


def packed_model(settings: Settings, vectors: np.ndarray) -> PackedModel:
    """For `Segment.of_rows`. That of one row suits any rows, but does not let a batch screen them."""
    model = model_without_tree(settings, vectors, records_of(vectors[:1], np.zeros(1, np.int64)))
    return model.shape, np.concatenate([array.view(np.uint8) for array in model_arrays(model)])


class Segment:
    """Immutable, and safe to share between threads. Its file is unmapped when the last reference goes."""

    def __init__(self, header: Header, regions: Regions, pages: PagedFile, settings: Settings) -> None:
        self.header, self.pages, self.regions = header, pages, regions
        self.path, self.bytes = pages.path, pages.bytes
        self.rows, self.positions, self.height = header.rows, header.positions, header.height
        self._dtype, self.metric = np.dtype(settings.dtype), metric_of(settings)

    @classmethod
    def open(cls, path: Path, settings: Settings, checksum: int, cache: Cache | None = None) -> Self:
        """Open the file that `checksum` identifies. Only its header is read, and a function's witnesses."""
        with Opening(path) as file:
            header, regions = unpack_header(path, file.peek(0, SECTOR), file.size, checksum)
            segment = cls(header, regions, file.paged(header.block_size, regions.checksums, cache), settings)
        if settings.function is not None:
            size = 8 * segment.metric.count_constants(header.shape)
            constants = segment.pages.read(segment.regions.model * header.block_size, size)
            segment.metric.check_constants(constants.view("<f8"))
        return segment

    @classmethod
    def of_rows(
        cls, vectors: np.ndarray, ids: np.ndarray, settings: Settings, packed: PackedModel | None = None
    ) -> Self:
        """A segment in memory with no tree or checksums, whose rows every query scans."""
        shape, model = packed or packed_model(settings, vectors)
        header = Header(
            block_size=settings.block_size,
            rows=len(ids),
            positions=len(ids),
            root=NO_ROOT,
            height=1,
            least_id=int(ids.min()),
            greatest_id=int(ids.max()),
            shape=shape,
        )
        regions = regions_of(header)
        pages = np.zeros((regions.end, header.block_size), np.uint8)
        for first_page, values in (
            (regions.model, model),
            (regions.ids, ids.astype("<i8", copy=False)),
            (regions.lookup, ids.argsort(kind="stable").astype("<u4")),
        ):
            pages[first_page:].reshape(-1)[: values.nbytes] = np.ascontiguousarray(values).view(np.uint8)
        content = np.ascontiguousarray(vectors).reshape(-1).view(np.uint8)
        used = regions.page_size * shape.row_bytes
        whole, rest = divmod(len(content), used)
        pages[regions.leaves : regions.leaves + whole, :used] = content[: whole * used].reshape(whole, used)
        pages[regions.leaves + whole, :rest] = content[whole * used :]
        file = PagedFile(None, pages.reshape(-1), header.block_size, regions.checksums)
        return cls(header, regions, file, settings)

    @functools.cached_property
    def view(self) -> SegmentView:
        header = self.header
        model = model_over(header.shape, np.empty(model_bytes(header.shape), np.uint8))
        self.metric.link(model)
        return SegmentView(
            file=self.pages.view,
            regions=self.regions,
            model=model,
            nodes=node_shape(header.tree, header.shape),
            positions=header.positions,
            runs=header.runs,
            node_count=header.nodes,
            root=header.root,
            planes=planes_of(header, self.regions.sketches)[0],
            centre_planes=centre_planes_of(header, self.regions.centres)[0],
            origins=header.origins,
        )

    def _items(
        self, first_page: int, size: int, numbers: np.ndarray, reader: Reader | None = None
    ) -> np.ndarray:
        """The bytes of some items of a region, in which none straddles a page."""
        numbers, block_size = np.asarray(numbers, np.int64), self.header.block_size
        starts = numbers * size + first_page * block_size
        if spare := block_size % size:
            starts += numbers // (block_size // size) * spare
        return self.pages.gather(starts, size, reader)

    def nodes(self) -> np.ndarray:
        """Every node, as a row of float32 words."""
        words = self.view.nodes.words
        content = self.pages.read(self.regions.nodes * self.header.block_size, 4 * words * self.header.nodes)
        return content.view("<f4").reshape(-1, words)

    def clusters(self) -> np.ndarray:
        """A row of (label, start, end) for each top-level cluster that the file lists, in tree order."""
        if not self.header.clusters:
            return np.empty((0, 3), np.int64)
        offset = self.regions.clusters * self.header.block_size
        return self.pages.read(offset, CLUSTER_BYTES * self.header.clusters).view("<i8").reshape(-1, 3)

    @functools.cached_property
    def run_starts(self) -> np.ndarray:
        """With planes: each run's first position, and then the last one's end."""
        return self.pages.read(self.regions.centres * self.header.block_size, 4 * self.header.runs + 4).view(
            "<i4"
        )

    def ids_at(self, positions: np.ndarray, reader: Reader | None = None) -> np.ndarray:
        return self._items(self.regions.ids, ID_BYTES, positions, reader).view("<i8")

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        content = self._items(self.regions.leaves, self.header.shape.row_bytes, positions)
        return content.view(self._dtype).reshape(-1, self.header.shape.columns)

    def positions_of(self, ids: np.ndarray, reader: Reader | None = None) -> np.ndarray:
        """Where each id lies, or -1. `reader` is one of `pages`, to count with."""
        ids = np.ascontiguousarray(ids, np.int64)
        positions, order = np.empty(len(ids), np.int64), None
        if len(ids) > _FEW_IDS and self.header.greatest_id - self.header.least_id >= self.rows:
            ids = ids[order := ids.argsort()]
        self.pages.call(find_positions, self.header, self.regions, ids, positions, reader=reader)
        if order is not None:
            positions[order] = positions.copy()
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
            (regions.ids, self.header.block_size // ID_BYTES),
        ):
            pages = first_page + positions // per_page
            damaged = list(self.pages.damaged_pages(int(pages[0]), int(pages[-1]) + 1)) if len(pages) else []
            for page in damaged:
                on_damage(f"{self.pages.damage(page)}: {np.count_nonzero(pages == page)} rows are lost")
            positions = positions[~np.isin(pages, damaged)]
        return positions

    def problems(self) -> list[str]:
        """Check every byte of the file, and that the look-up lists each row once, in order of id."""
        damaged = [] if self.pages.is_blank(SECTOR, self.header.block_size) else [0]
        if self.pages.table_checksum() != self.header.table_checksum:
            damaged.append(self.regions.checksums)
        damaged += self.pages.damaged_pages(1, self.regions.checksums)
        if damaged:
            return [str(self.pages.damage(page)) for page in damaged]
        try:
            return self._lookup_problems()
        except CorruptIndexError as error:
            return [str(error)]

    def _lookup_problems(self) -> list[str]:
        step, previous, real = _CHUNK_BYTES // 8, self.header.least_id - 1, 0
        for start in range(0, self.rows, step):
            positions = self._items(self.regions.lookup, 4, np.arange(start, min(start + step, self.rows)))
            if (is_outside := positions.view("<u4") >= self.positions).any():
                rank = start + int(is_outside.argmax())
                raise self.pages.damage(self.regions.lookup + 4 * rank // self.header.block_size)
            ids = self.ids_at(positions.view("<u4"))
            if ids[0] <= previous or (ids[1:] <= ids[:-1]).any():
                return [
                    f"{self.path}: the look-up from page {self.regions.lookup} is out of order, or repeats"
                ]
            previous = int(ids[-1])
        for start in range(0, self.positions, step):
            real += int(
                np.count_nonzero(self.ids_at(np.arange(start, min(start + step, self.positions))) >= 0)
            )
        if real != self.rows or previous != self.header.greatest_id:
            return [f"{self.path}: the ids from page {self.regions.ids} disagree with the header"]
        return []
