"""Sorts (value, record) pairs by value, through scratch files, in bounded memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from engine.arrays import IntArray
from engine.system import files

PAIR_BYTES = 16
# The pairs, their order, the sorted copy, and the previous result that a consumer still holds.
COPIES = 5


def sorted_pairs(path: Path, memory: int) -> Iterator[IntArray]:
    """Yield the pairs of a file as (n, 2) arrays in ascending order. The file's folder is scratch space."""
    total = path.stat().st_size // PAIR_BYTES
    run = max(1024, memory // (COPIES * PAIR_BYTES))
    if total <= run:
        yield _sort(_read(path, 0, total))
        return
    runs_path = path.with_suffix(".runs")
    with files.OutputFile(runs_path) as output:
        for start in range(0, total, run):
            output.write(_sort(_read(path, start, run)))
    yield from _merge(runs_path, total, run)


def _merge(path: Path, total: int, run: int) -> Iterator[IntArray]:
    cursors = list(range(0, total, run))
    stops = [*cursors[1:], total]
    share = max(256, run // (2 * len(cursors)))
    heads = [np.empty((0, 2), np.int64)] * len(cursors)
    while True:
        for number, head in enumerate(heads):
            count = min(share - len(head), stops[number] - cursors[number])
            if count:
                heads[number] = np.concatenate([head, _read(path, cursors[number], count)])
                cursors[number] += count
        if not any(len(head) for head in heads):
            return
        # No pair still on disk lies below the smallest of the heads' last values.
        limit = min(head[-1, 0] for head in heads if len(head))
        cuts = [np.searchsorted(head[:, 0], limit, side="right") for head in heads]
        yield _sort(np.concatenate([head[:cut] for head, cut in zip(heads, cuts, strict=True)]))
        heads = [head[cut:] for head, cut in zip(heads, cuts, strict=True)]


def _read(path: Path, start: int, count: int) -> IntArray:
    return np.fromfile(path, np.int64, 2 * count, offset=start * PAIR_BYTES).reshape(-1, 2)


def _sort(pairs: IntArray) -> IntArray:
    return pairs.take(np.argsort(pairs[:, 0]), axis=0)
