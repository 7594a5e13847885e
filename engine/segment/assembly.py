"""Laying a segment's content into its regions, in order of position."""

from collections.abc import Iterable

import numpy as np

from engine.pager.writing import BlockWriter, Region, Sink
from engine.segment.layout import PADDING_ID, Header, centre_planes_of, pack_header, planes_of, regions_of
from engine.segment.spool import ID_BYTES, ids_of
from engine.sketch.model import Model, model_arrays

_GATHERED_BYTES = 1 << 20  # Rows are put in order and laid out while they are in the CPU's cache.


class Assembly:
    """Takes a header that lacks only what is known last: its nodes, root and height. One thread."""

    def __init__(self, sink: Sink, header: Header, model: Model, buffer_bytes: int = _GATHERED_BYTES) -> None:
        self._sink, self._header = sink, header
        self._writer = BlockWriter(sink, header.block_size, buffer_bytes // (1 + header.shape.planes // 2))
        regions, shape = regions_of(header), header.shape
        self._open: list[Region] = []
        model_region = Region(self._writer, regions.model)
        for array in model_arrays(model):
            model_region.append(array)
        model_region.flush()
        self.sketches = [
            self._region(page) for page in self._pages_of(planes_of(header, regions.sketches)[0])
        ]
        self.sketches = self.sketches or [self._region(regions.sketches)]
        self.run_starts = self._region(regions.centres)
        self.centres = [
            self._region(page) for page in self._pages_of(centre_planes_of(header, regions.centres)[0])
        ]
        self.clusters = self._region(regions.clusters)
        self.nodes = self._region(regions.nodes)
        self._leaves = self._region(regions.leaves, shape.row_bytes)
        self._ids = self._region(regions.ids)
        self._lookup = self._region(regions.lookup)

    def _pages_of(self, planes: np.ndarray) -> list[int]:
        return [offset // self._header.block_size for offset in planes["offset"].tolist()]

    def _region(self, first_page: int, item_bytes: int = 1) -> Region:
        self._open.append(Region(self._writer, first_page, item_bytes))
        return self._open[-1]

    def add_rows(self, records: np.ndarray, order: np.ndarray, padding: int) -> None:
        step = max(1, _GATHERED_BYTES // records.shape[1])
        for start in range(0, len(order), step):
            gathered = records.take(order[start : start + step], axis=0)
            self._leaves.append(gathered[:, ID_BYTES:])
            self._ids.append(ids_of(gathered))
        self._leaves.append(np.zeros(padding * self._header.shape.row_bytes, np.uint8))
        self._ids.append(np.full(padding, PADDING_ID, "<i8"))

    def add_origins(self, origins: Iterable[np.ndarray]) -> None:
        """Once the header counts the nodes, which they follow."""
        region = self._region(regions_of(self._header).origins)
        for some in origins:
            region.append(some)

    def finish(self, positions_by_id: Iterable[np.ndarray]) -> int:
        """Write the look-up, the checksums and the header. Returns the checksum that identifies the file."""
        for positions in positions_by_id:
            self._lookup.append(positions)
        for region in self._open:
            region.flush()
        self._header.table_checksum = self._writer.write_table(regions_of(self._header).checksums)
        block, checksum = pack_header(self._header)
        self._sink.write_at(0, block)
        return checksum
