import numpy as np
import pytest

from engine.kernels.bits import bit_survivors_of_four, bit_survivors_of_one
from engine.kernels.compiler import EntryPoint
from engine.kernels.spans import Ints, Longs


@EntryPoint
def scan(tile: Ints, probes: Ints, each: int, masks: Longs) -> None:
    masks[0], masks[1], masks[2], masks[3] = bit_survivors_of_four(tile, probes, 0, each, 2 * each, 3 * each)
    for probe in range(4):
        masks[4 + probe] = bit_survivors_of_one(tile, probes, probe * each)


@pytest.mark.parametrize("words", [1, 3, 64])
def test_each_row_survives_up_to_its_own_count(rng, words):
    rows, queries = np.split(rng.integers(256, size=(68, 4 * words), dtype=np.uint8), [64])
    counts, slopes = rng.integers(1000, size=64, dtype=np.int32), np.arange(4)[:, None] / 4
    tile = np.vstack([counts, rows.view(np.int32).T]).ravel()
    needed = np.bitwise_count(queries[:, None] ^ rows).sum(axis=2) - slopes * counts
    masks = np.zeros(8, np.uint64)
    for offsets in np.hstack([needed, needed - 0.25]).T:
        terms = np.column_stack([offsets, slopes]).astype(np.float32)
        scan(tile, np.hstack([terms.view(np.int32), queries.view(np.int32)]), 2 + words, masks)
        expected = np.packbits(needed <= offsets[:, None], axis=1, bitorder="little").view("<u8").ravel()
        assert masks.tolist() == 2 * expected.tolist()
