"""Building each distinct index once, and measuring every combination on it."""

import importlib
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from engine.arguments import switch, whole_number
from engine.building import build
from engine.catalog.clusters import are_labels, checked_labels, require_label_each
from engine.comparing.rows import READING, Workload, read_workload
from engine.comparing.scans import absolute_error, scan_for
from engine.comparing.settings import (
    BUILDING,
    SEARCHING,
    Combination,
    combinations,
    identity_of,
    is_varied,
)
from engine.comparing.table import OF_SCANS, SCAN, Row, table_of
from engine.errors import EngineError
from engine.formats import read_queries
from engine.opening import open as open_index
from engine.pager.geometry import blocks_for
from engine.progress import OnProgress, reporting
from engine.results import SearchResult
from engine.settings import Settings
from engine.threads import one_blas_thread, thread_count
from engine.warming import warmup

WRONG = "An exact answer missed a row that the scan found. This is a bug."

# The time is that of the quickest of this many passes, or of as many as start within so many seconds.
_PASSES, _SECONDS = 7, 0.3
# Every query costs a scan the same, so a few tell the time of one alone.
_SCANNED_ALONE = 20
# A handle answers exactly until it has learnt from this many queries how far a recall needs them to go.
_QUERIES_TO_LEARN = 1000
# How far the scan's float64 distances may differ from the engine's, which sums in another order.
_RELATIVE_ERROR = 1e-7


def compare(
    vectors: Any,
    queries: Any = None,
    k: Any = 10,
    *,
    sample: int | str | None = None,
    progress: OnProgress | bool | None = None,
    **settings: Any,
) -> pa.Table:
    """Build temporary indexes of some rows, and measure their k-nearest searches beside a plain scan.

    Parameters
    ----------
    vectors, queries
        As for `engine.build` and `Index.search`. Without `queries`, 200 rows are held out.
    sample
        Index at most this many rows, or as many as take a size such as "1GB". By default, as many as fit.
    settings
        Those of `engine.build`; `strategy`, `recall`, `max_pages` and `eps` of `Index.search`; `cache` of
        `engine.open`; and `batch`, which if False sends the queries one at a time. One that is given
        as a list is varied, and so can `k` be.

    Returns
    -------
    pyarrow.Table
        A row for each combination, and then the scan's, whose `tree` is "scan". The columns are `tree`,
        the varied settings, `build_seconds`, `index_bytes`, and the means for one query: `seconds`, `pages`,
        `bytes`, `retrieval_percentage` and `measured_recall`. If a combination cannot work, `error` says why.
    """
    reading = {name: settings.pop(name) for name in READING if name in settings}
    settings = {"tree": Settings.tree} | settings | {"k": k}
    varied = [name for name, value in settings.items() if name == "tree" or is_varied(name, value)]
    wanted = combinations(settings)
    reading |= {
        name: settings[name] for name in ("dtype", "metric") if name in settings and name not in varied
    }
    with reporting(progress) as report:
        work = read_workload(vectors, queries, sample, reading, report)
        if report:
            report("comparing", 0, len(wanted))
        # So that no time includes compiling, or the first build's imports.
        warmup()
        importlib.import_module("sklearn.cluster")
        with tempfile.TemporaryDirectory(prefix="nearpage-compare-") as folder:
            rows, scans = _Trials(work, wanted, Path(folder), report).rows()
    return table_of(rows, scans, varied, work)


def _timed[T](work: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def _least_seconds(work: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < _PASSES and sum(times) < _SECONDS:
        times.append(_timed(work)[1])
    return min(times)


def _asked[T](search: Callable[[np.ndarray], T], queries: np.ndarray, combination: Combination) -> list[T]:
    if switch(combination.get("batch", True), "batch"):
        return [search(queries)]
    return [search(queries[at : at + 1]) for at in range(len(queries))]


@dataclass
class _Truth:
    """The scan's distances, and the least that it or any exact search has found."""

    scanned: np.ndarray
    least: np.ndarray
    absolute_error: float

    def found(self, distances: np.ndarray) -> np.ndarray:
        """Whether each hit is one of the true k. Any row that ties with the k-th is."""
        farthest = self.least[:, -1:]
        error = _RELATIVE_ERROR * np.abs(self.least).max(axis=1, keepdims=True)
        return np.asarray(distances <= farthest + error + self.absolute_error)


class _Trials:
    def __init__(
        self, work: Workload, wanted: list[Combination], folder: Path, report: OnProgress | None
    ) -> None:
        self._work, self._wanted, self._path, self._report = work, wanted, folder / "trial.idx", report
        self._scans: dict[Any, tuple[Row, _Truth]] = {}

    def rows(self) -> tuple[list[Row], list[Row]]:
        """Those of the combinations, and of the scans. Raises the first failure if nothing worked."""
        by_index: dict[Any, list[int]] = {}
        for number, combination in enumerate(self._wanted):
            by_index.setdefault(identity_of(combination, BUILDING), []).append(number)
        rows: dict[int, Row] = {}
        for numbers in by_index.values():
            built = _or_error(partial(self._build, self._wanted[numbers[0]]))
            for number in numbers:
                combination = self._wanted[number]
                figures = {} if "error" in built else _or_error(partial(self._measure, combination))
                rows[number] = combination | built | figures
                if self._report:
                    self._report("comparing", len(rows), len(self._wanted))
        if not self._scans:
            raise rows[0]["error"]
        scans = [
            row | {"measured_recall": truth.found(truth.scanned).mean()}
            for row, truth in self._scans.values()
        ]
        return [rows[number] for number in range(len(rows))], scans

    def _build(self, combination: Combination) -> Row:
        rows = self._work.rows
        options = {name: combination[name] for name in (*BUILDING, "threads") if name in combination}
        options |= {"ids": rows.ids, "keys": rows.keys, "attributes": rows.attributes}
        options["metric"] = options.get("metric") or self._work.default_metric
        if are_labels(options.get("clustering")):
            require_label_each(labels := checked_labels(options["clustering"]), self._work.input_rows)
            options["clustering"] = labels[rows.row_numbers]
        shutil.rmtree(self._path, ignore_errors=True)
        index, seconds = _timed(partial(build, self._path, rows.vectors, progress=self._report, **options))
        with index:
            return {
                "build_seconds": seconds,
                "index_bytes": index.info.bytes,
                "block_size": index.info.block_size,
            }

    def _measure(self, combination: Combination) -> Row:
        """On a new handle, so that no combination depends on those before it."""
        options = {name: combination[name] for name in SEARCHING if combination.get(name) is not None}
        whole_number(combination["k"], "k")
        queries = self._work.queries
        function = metric if callable(metric := combination.get("metric")) else None
        with open_index(self._path, cache=combination.get("cache"), metric=function) as index:
            ask = partial(_asked, partial(index.search, **options), queries, combination)
            if "recall" in options and len(queries) < _QUERIES_TO_LEARN:
                for _ in range(0, _QUERIES_TO_LEARN, len(queries)):
                    ask()
            results: list[SearchResult] = ask()
            figures: Row = {"seconds": _least_seconds(ask) / len(queries)}
            for name in ("pages", "bytes", "retrieval_percentage"):
                figures[name] = np.concatenate([getattr(result.io, name) for result in results]).mean()
            k = min(combination["k"], len(index))
            distances = np.concatenate([result.distances[:, :k] for result in results])
            is_exact = np.concatenate([result.exact for result in results])
            truth = self._truth(combination, index.snapshot.settings, k)
            exact = distances if is_exact.all() else index.search(queries, k).distances
        truth.least = np.minimum(truth.least, exact)
        found = truth.found(distances)
        return (
            figures | {"measured_recall": found.mean()} | ({} if found[is_exact].all() else {"error": WRONG})
        )

    def _truth(self, combination: Combination, settings: Settings, k: int) -> _Truth:
        if (key := identity_of(combination, OF_SCANS)) not in self._scans:
            with one_blas_thread:
                self._scans[key] = self._scan(combination, settings, k)
        return self._scans[key][1]

    def _scan(self, combination: Combination, settings: Settings, k: int) -> tuple[Row, _Truth]:
        """Of the rows as this index stores them."""
        rows = self._work.rows.vectors.astype(settings.dtype, copy=False)
        queries = read_queries(self._work.queries, dimensions=settings.dimensions, metric=settings.metric)
        scan, seconds = _timed(partial(scan_for, rows, settings))
        threads = thread_count(combination.get("threads"))
        distances, took = _timed(partial(scan, queries, k, threads))
        some = queries if combination.get("batch", True) else queries[:_SCANNED_ALONE]
        if some is not queries or took < _SECONDS:
            took = _least_seconds(partial(_asked, lambda each: scan(each, k, threads), some, combination))
        figures = {name: combination.get(name) for name in OF_SCANS} | {
            "tree": SCAN,
            "block_size": settings.block_size,
            "build_seconds": seconds,
            "index_bytes": rows.nbytes,
            "seconds": took / len(some),
            "pages": blocks_for(rows.nbytes, settings.block_size),
            "bytes": rows.nbytes,
            "retrieval_percentage": 100,
        }
        return figures, _Truth(distances, distances, absolute_error(queries, settings.metric))


def _or_error(work: Callable[[], Row]) -> Row:
    try:
        return work()
    except EngineError as error:
        # Its frames would keep the index's files open.
        return {"error": error.with_traceback(None)}
