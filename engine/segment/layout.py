"""A segment's header, and where its regions lie. docs/format.md has the offsets.

    header | model | sketches | leaves | ids | look-up | clusters | centres | nodes | origins | checksums

Each region starts on a block. A row's *position* is its place in tree order: it lies in leaf
position // page_size. With sketches, positions are dense. Without, each cluster starts a new leaf,
and the positions in between are padding, with id -1.
"""

import ctypes
import itertools
from pathlib import Path

import numpy as np

from engine.errors import CorruptIndexError, FormatVersionError
from engine.kernels.structs import Struct
from engine.pager.checksum import block_checksums
from engine.pager.geometry import SECTOR, blocks_for, page_size
from engine.segment.format1 import read_format_1
from engine.settings import FORMAT_VERSION
from engine.sketch.model import NO_SKETCH, Shape, model_bytes, plane_stride
from engine.sketch.planes import lay_out_planes
from engine.trees.dispatch import node_shape

MAGIC = int.from_bytes(b"nearpage", "little")
MAX_POSITIONS = 2**31 - 1
NO_ROOT = -1
PADDING_ID = -1
CLUSTER_BYTES = 24
"""A top-level cluster is three int64: its label, and the start and end of its positions."""


REGIONS = (
    "model",
    "sketches",
    "leaves",
    "ids",
    "lookup",
    "clusters",
    "centres",
    "nodes",
    "origins",
    "checksums",
)
"""In the order of the file. A region's code is its place here, from 1."""

# The directory of regions fills the first sector, up to its checksum. An entry is code << 48 | first page.
_DIRECTORY, _CODE_SHIFT = slice(SECTOR - 8 - 16 * 8, SECTOR - 8), 48


class Header(Struct):
    """The start of page 0. The last eight bytes of its first sector hold the sector's checksum."""

    magic: int
    version: int
    block_size: int
    rows: int
    positions: int
    runs: int
    tree: int
    nodes: int
    root: int
    height: int
    least_id: int
    greatest_id: int
    table_checksum: int
    clusters: int
    origins: int
    """Beside zero, which is not stored."""
    shape: Shape


class Regions(Struct):
    """The first page of each region."""

    model: int
    sketches: int
    leaves: int
    ids: int
    lookup: int
    clusters: int
    centres: int
    nodes: int
    origins: int
    checksums: int
    end: int
    runs: int
    """Of whatever a run is scanned in: the sketches, or without them the leaves."""
    page_size: int

    def pages(self, name: str) -> range:
        return range(getattr(self, name), getattr(self, REGIONS[REGIONS.index(name) + 1]))


def planes_of(header: Header, first_page: int) -> tuple[np.ndarray, int]:
    """Those of the rows, each from the start of a page; and the byte at which they end."""
    size = header.block_size
    return lay_out_planes(header.shape, header.shape.planes, header.runs, first_page * size, size)


def centre_planes_of(header: Header, first_page: int) -> tuple[np.ndarray, int]:
    """Those of the runs' centres. They follow an int32 for each run's first position, and one for the end."""
    shape, start = (
        header.shape,
        (first_page + blocks_for(4 * header.runs + 4, header.block_size)) * header.block_size,
    )
    return lay_out_planes(
        shape, shape.centre_planes, blocks_for(header.runs, shape.run_rows), start, header.block_size
    )


def _region_bytes(header: Header) -> dict[str, int]:
    shape, block_size = header.shape, header.block_size
    sketches = planes_of(header, 0)[1] if shape.planes else header.runs * shape.run_bytes
    return {
        "model": model_bytes(shape),
        "sketches": 0 if shape.sketch == NO_SKETCH else sketches,
        "leaves": blocks_for(header.positions, page_size(block_size, shape.row_bytes)) * block_size,
        "ids": 8 * header.positions,
        "lookup": 4 * header.rows,
        "clusters": CLUSTER_BYTES * header.clusters,
        "centres": centre_planes_of(header, 0)[1] if shape.planes else 0,
        "nodes": 4 * header.nodes * node_shape(header.tree, shape).words,
        "origins": 4 * header.origins * plane_stride(shape),
        "checksums": 0,
    }


def _regions_at(header: Header, first_pages: dict[str, int]) -> Regions:
    regions = Regions(**first_pages, page_size=page_size(header.block_size, header.shape.row_bytes))
    regions.end = regions.checksums + blocks_for(4 * regions.checksums, header.block_size)
    regions.runs = regions.leaves if header.shape.sketch == NO_SKETCH else regions.sketches
    return regions


def regions_of(header: Header, **sizes: int) -> Regions:
    """With no gaps between them. `sizes` has the bytes of any that are not as the header implies."""
    pages = (blocks_for(size, header.block_size) for size in (_region_bytes(header) | sizes).values())
    return _regions_at(header, dict(zip(REGIONS, itertools.accumulate(pages, initial=1), strict=False)))


def _listed_regions(path: Path, header: Header, sector: np.ndarray) -> Regions:
    """Entries with other codes belong to later releases, and are not needed."""
    listed = {
        entry >> _CODE_SHIFT: entry % (1 << _CODE_SHIFT) for entry in sector[_DIRECTORY].view("<i8").tolist()
    }
    first_pages, end = {}, 1
    for code, (name, size) in enumerate(_region_bytes(header).items(), 1):
        first_pages[name] = listed.get(code, 0)
        if first_pages[name] < end:
            raise CorruptIndexError(f"{path}: page 0 leaves no room for what it describes")
        end = first_pages[name] + blocks_for(size, header.block_size)
    return _regions_at(header, first_pages)


def _checksum(sector: np.ndarray) -> int:
    return int(block_checksums(sector[: SECTOR - 8], SECTOR - 8)[0])


def pack_header(header: Header) -> tuple[np.ndarray, int]:
    """Page 0, and the checksum that identifies the segment."""
    header.magic, header.version = MAGIC, FORMAT_VERSION
    block = np.zeros(header.block_size, np.uint8)
    block[: ctypes.sizeof(Header)] = np.frombuffer(bytes(header), np.uint8)
    regions = regions_of(header)
    entries = [code << _CODE_SHIFT | getattr(regions, name) for code, name in enumerate(REGIONS, 1)]
    block[_DIRECTORY].view("<i8")[: len(entries)] = entries
    checksum = block[SECTOR - 8 : SECTOR].view("<i8")[0] = _checksum(block)
    return block, checksum


def unpack_header(path: Path, sector: bytes, size: int, checksum: int) -> tuple[Header, Regions]:
    """From the first sector of a file of `size` bytes, which must be the one that `checksum` identifies."""
    content = np.frombuffer(sector, np.uint8)
    if len(content) < SECTOR:
        raise CorruptIndexError(f"{path}: page 0 is cut short")
    header = Header.from_buffer_copy(sector)
    if header.magic != MAGIC:
        raise CorruptIndexError(f"{path}: page 0 does not start like a nearpage segment")
    if _checksum(content) != content[SECTOR - 8 : SECTOR].view("<i8")[0]:
        raise CorruptIndexError(f"{path}: page 0 is damaged")
    if header.version > FORMAT_VERSION:
        raise FormatVersionError(
            f"{path} has format {header.version}, newer than {FORMAT_VERSION}: upgrade nearpage"
        )
    if _checksum(content) != checksum:
        raise CorruptIndexError(f"{path}: page 0 is not that of the segment which the catalog names")
    if header.version == 1:
        fields, shape, sizes = read_format_1(sector)
        header = Header(**fields, shape=shape)
        regions = regions_of(header, **sizes)
    else:
        regions = _listed_regions(path, header, content)
    expected = regions.end * header.block_size
    if size != expected:
        page = min(size, expected) // header.block_size
        raise CorruptIndexError(f"{path} has {size} bytes, not {expected}: it goes wrong at page {page}")
    return header, regions
