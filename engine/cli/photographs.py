"""The demo: nearest neighbours among patches of the photographs that scikit-learn ships."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import engine
from engine.cli.terminal import byte_size, duration, print_table, say

_SIDE = 8
_K = 10
_QUERIES, _SINGLE_QUERIES = 500, 50
_SCANNED_TOGETHER = 100


def patches(count: int) -> np.ndarray:
    """Squares of 8 × 8 RGB pixels from distinct random places, each as a row of 192 bytes."""
    from sklearn.datasets import load_sample_images

    photographs = np.stack(load_sample_images().images)
    windows = np.lib.stride_tricks.sliding_window_view(photographs, (_SIDE, _SIDE), axis=(1, 2))
    places = windows.shape[:3]
    chosen = np.random.default_rng(0).choice(np.prod(places), count, replace=False)
    rows: np.ndarray = windows[np.unravel_index(chosen, places)].reshape(count, -1)
    return rows


class FullScan:
    """Brute force by matrix product. Sums of 192 products of bytes stay below 2²⁴, so float32 is exact."""

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows.astype(np.float32)
        self._norms = np.einsum("ij,ij->i", self._rows, self._rows)

    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        ids, squares = np.empty((len(queries), k), np.int64), np.empty((len(queries), k))
        points = queries.astype(np.float32)
        for start in range(0, len(points), _SCANNED_TOGETHER):
            products = (-2 * points[start : start + _SCANNED_TOGETHER]) @ self._rows.T
            products += self._norms
            for number, scores in enumerate(products, start):
                near = np.flatnonzero(scores <= np.partition(scores, k - 1)[k - 1])
                ids[number] = near[np.argsort(scores[near], kind="stable")[:k]]
                squares[number] = scores[ids[number]] + points[number] @ points[number]
        return np.sqrt(squares), ids


def _timed(search: Callable[[np.ndarray, int], Any], queries: np.ndarray) -> tuple[Any, float, float]:
    """The batch's answer, and the seconds for a query in a batch and alone."""
    search(queries, _K)  # loads the code, and the rows
    started = time.perf_counter()
    answer = search(queries, _K)
    between = time.perf_counter()
    for number in range(_SINGLE_QUERIES):
        search(queries[number : number + 1], _K)
    return answer, (between - started) / len(queries), (time.perf_counter() - between) / _SINGLE_QUERIES


def run_demo(count: int) -> None:
    """Raises `EngineError` if an answer differs from the full scan's."""
    say(f"Indexing {count:,} patches of {_SIDE} × {_SIDE} pixels from scikit-learn's two photographs")
    queries, rows = np.split(patches(_QUERIES + count), [_QUERIES])
    with (
        tempfile.TemporaryDirectory(prefix="nearpage-demo-") as folder,
        engine.build(Path(folder) / "patches.idx", rows, progress=True) as index,
    ):
        info = index.info
        say(f"The index takes {byte_size(info.bytes)} for {byte_size(rows.nbytes)} of rows")
        say(f"Finding the {_K} nearest for each of {_QUERIES} other patches")
        result, *ours = _timed(index.search, queries)
    (distances, ids), *theirs = _timed(FullScan(rows).search, queries)
    if wrong := int(((result.ids != ids) | (result.distances != distances)).any(axis=1).sum()):
        raise engine.EngineError(f"{wrong} of {_QUERIES} answers differ from brute force. This is a bug.")
    measures: list[tuple[str, float, float, Callable[[float], str]]] = [
        ("time, in a batch", ours[0], theirs[0], duration),
        ("time, one at a time", ours[1], theirs[1], duration),
        ("pages read", result.io.pages.mean(), -(-count // info.page_size), "{:,.0f}".format),
        ("rows retrieved", result.io.retrieval_percentage.mean(), 100, "{:.3g}%".format),
    ]
    print()
    print_table(
        ["per query", "nearpage", "full scan (NumPy)", "ratio"],
        [[name, shown(own), shown(scan), f"{scan / own:,.1f}×"] for name, own, scan, shown in measures],
        right=(1, 2, 3),
    )
    print(
        f"\nAll {_QUERIES} answers match brute force: the same ids, and the same distances to the last bit."
    )
