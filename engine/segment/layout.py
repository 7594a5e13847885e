"""A segment's header, and where its regions lie. docs/format.md has the offsets.

    header | model | run sketches | fine sketches | leaves | ids | look-up | clusters | nodes | checksums

Each region starts on a block. A row's *position* is its place in tree order: it lies in leaf
position // page_size. With sketches, positions are dense. Without, each cluster starts a new leaf,
and the positions in between are padding, with id -1.
"""

import ctypes
from pathlib import Path

import numpy as np

from engine.errors import CorruptIndexError, FormatVersionError
from engine.kernels.structs import Struct
from engine.pager.checksum import block_checksums
from engine.pager.geometry import SECTOR, blocks_for, page_size
from engine.settings import FORMAT_VERSION
from engine.sketch.model import NO_SKETCH, Shape, model_bytes
from engine.trees.dispatch import node_shape

MAGIC = int.from_bytes(b"nearpage", "little")
MAX_POSITIONS = 2**31 - 1
NO_ROOT = -1
PADDING_ID = -1
CLUSTER_BYTES = 24
"""A top-level cluster is three int64: its label, and the start and end of its positions."""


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
    shape: Shape
    clusters: int


class Regions(Struct):
    """The first page of each region."""

    model: int
    sketches: int
    fine: int
    leaves: int
    ids: int
    lookup: int
    clusters: int
    nodes: int
    checksums: int
    end: int
    runs: int
    """Of whatever a run is scanned in: the sketches, or without them the leaves."""
    page_size: int
    fine_per_page: int


def regions_of(header: Header) -> Regions:
    shape, block_size = header.shape, header.block_size
    regions = Regions(
        page_size=page_size(block_size, shape.row_bytes),
        fine_per_page=block_size // shape.fine_bytes if shape.fine_bytes else 0,
    )
    is_plain = shape.sketch == NO_SKETCH
    lengths = {
        "model": blocks_for(model_bytes(shape), block_size),
        "sketches": 0 if is_plain else blocks_for(header.runs * shape.run_bytes, block_size),
        "fine": blocks_for(header.positions, regions.fine_per_page) if shape.fine_bytes else 0,
        "leaves": blocks_for(header.positions, regions.page_size),
        "ids": blocks_for(8 * header.positions, block_size),
        "lookup": blocks_for(4 * header.rows, block_size),
        "clusters": blocks_for(CLUSTER_BYTES * header.clusters, block_size),
        "nodes": blocks_for(4 * header.nodes * node_shape(header.tree, shape).words, block_size),
        "checksums": 0,
    }
    page = 1
    for name, length in lengths.items():
        setattr(regions, name, page)
        page += length
    regions.end = page + blocks_for(4 * page, block_size)
    regions.runs = regions.leaves if is_plain else regions.sketches
    return regions


def _checksum(sector: np.ndarray) -> int:
    return int(block_checksums(sector[: SECTOR - 8], SECTOR - 8)[0])


def pack_header(header: Header) -> tuple[np.ndarray, int]:
    """Page 0, and the checksum that identifies the segment."""
    header.magic, header.version = MAGIC, FORMAT_VERSION
    block = np.zeros(header.block_size, np.uint8)
    block[: ctypes.sizeof(Header)] = np.frombuffer(bytes(header), np.uint8)
    checksum = block[SECTOR - 8 : SECTOR].view("<i8")[0] = _checksum(block)
    return block, checksum


def unpack_header(path: Path, sector: bytes, size: int, checksum: int) -> Header:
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
    expected = regions_of(header).end * header.block_size
    if size != expected:
        page = min(size, expected) // header.block_size
        raise CorruptIndexError(f"{path} has {size} bytes, not {expected}: it goes wrong at page {page}")
    return header
