import numpy as np
import pytest

import engine
from engine.pager.checksum import block_checksums
from engine.pager.writing import BlockWriter, Region


@pytest.mark.parametrize(
    ("content", "checksum"),
    [
        (bytes(32), 0x8A9136AA),
        (b"\xff" * 32, 0x62A8AB43),
        (bytes(range(32)), 0x46DD794E),
        (bytes(range(31, -1, -1)), 0x113FDB5C),
    ],
)
def test_crc32c_of_the_iscsi_vectors(content, checksum):
    assert block_checksums(np.frombuffer(content * 2, np.uint8), 32).tolist() == [checksum] * 2


@pytest.mark.parametrize("size", [8, 504, 512, 1536, 4096, 8704])
def test_crc32c_of_whole_blocks_bit_by_bit(rng, size):
    content, state = rng.integers(256, size=size, dtype=np.uint8), 0xFFFFFFFF
    for byte in content.tolist():
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ 0x82F63B78 * (state & 1)
    assert block_checksums(content, size).tolist() == [state ^ 0xFFFFFFFF]


@pytest.mark.parametrize(
    ("columns", "dtype", "asked", "block_size", "page_size"),
    [
        (10, "float32", None, 4096, 102),
        (784, "uint8", None, 4096, 5),
        (784, "float32", None, 16384, 5),
        (64, "float64", 512, 512, 1),
        (3, "float16", 1536, 1536, 256),
        (3, "int8", "64KiB", 65536, 21845),
    ],
)
def test_a_leaf_holds_m_over_s_rows(build, rng, columns, dtype, asked, block_size, page_size):
    index = build(rng.integers(100, size=(120, columns)).astype(dtype), block_size=asked, clustering=None)
    assert (index.info.block_size, index.info.page_size) == (block_size, page_size)
    assert index.search(np.zeros(columns), 120).io.leaf_pages.tolist() == [-(-120 // page_size)]
    assert index.snapshot.parts[0].segment.path.stat().st_size % block_size == 0


class MemorySink:
    def __init__(self, size):
        self.content = np.zeros(size, np.uint8)

    def write_at(self, offset, data):
        self.content[offset : offset + data.nbytes] = data.ravel()


def test_items_never_straddle_a_block(rng):
    items = rng.integers(1, 256, size=(30_001, 100), dtype=np.uint8)
    sink = MemorySink(6002 * 512)
    region = Region(BlockWriter(sink, 512), first_page=1, item_bytes=100)
    for piece in np.split(items, np.sort(rng.integers(len(items), size=50))):
        region.append(piece)
    region.flush()
    blocks = sink.content.reshape(-1, 512)
    assert blocks[1:, :500].tobytes() == items.tobytes() + bytes(400)
    assert not blocks[0].any() and not blocks[:, 500:].any()


def test_answers_and_counts_are_the_same_from_a_cold_file(audit):
    warm = audit.index.search(audit.queries, 5, strategy="best-first")
    with engine.open(audit.index.path) as index:
        index.evict()
        assert (
            index.search(audit.queries, 5, strategy="best-first").io.pages.tolist() == warm.io.pages.tolist()
        )
        index.evict()
        assert index.search(audit.queries, 5).ids.tolist() == warm.ids.tolist()
