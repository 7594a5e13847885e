"""Building each distinct index once, and measuring every combination on it."""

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
from engine.comparing.scans import scan_for
from engine.comparing.settings import (
    BUILDING,
    SEARCHING,
    Combination,
    cell,
    combinations,
    identity_of,
    is_varied,
)
from engine.errors import EngineError
from engine.formats import read_queries
from engine.index import Index
from engine.pager.geometry import blocks_for
from engine.progress import OnProgress, reporting
from engine.results import SearchResult
from engine.settings import Settings
from engine.threads import one_blas_thread, thread_count
from engine.warming import warmup

SCAN = "scan"
"""The `tree` of a plain scan's row."""
FIGURES = (
    "build_seconds",
    "index_bytes",
    "seconds",
    "pages",
    "bytes",
    "retrieval_percentage",
    "measured_recall",
)
WRONG = "An exact answer missed a row that the scan found. This is a bug."

# The time is that of the quickest of this many passes, or of as many as start within so many seconds.
_PASSES, _SECONDS = 7, 0.3
# Every query costs a scan the same, so a few tell the time of one alone.
_SCANNED_ALONE = 20
# A handle answers exactly until it has learnt from this many queries how far a recall needs them to go.
_QUERIES_TO_LEARN = 1000
# How far the scan's float64 distances may differ from the engine's, which sums in another order.
_RELATIVE_ERROR, _ANGULAR_ERROR, _UNDERFLOW = 1e-7, 1e-9, 1e-300
_OF_DISTANCES = ("metric", "metric_params", "scales", "dtype")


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
    settings = {"tree": "ctree"} | settings | {"k": k}
    varied = [name for name, value in settings.items() if name == "tree" or is_varied(name, value)]
    wanted = combinations(settings)
    reading |= {
        name: settings[name] for name in ("dtype", "metric") if name in settings and name not in varied
    }
    with reporting(progress) as report:
        work = read_workload(vectors, queries, sample, reading, report)
        if report:
            report("comparing", 0, len(wanted))
        warmup()  # so that no time includes compiling
        with tempfile.TemporaryDirectory(prefix="nearpage-compare-") as folder:
            rows = _Trials(work, wanted, Path(folder), report).rows()
    return _table(rows, varied, work)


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
    metric: str

    def found(self, distances: np.ndarray) -> np.ndarray:
        """Whether each hit is one of the true k. Any row that ties with the k-th is."""
        farthest = self.least[:, -1:]
        error = _RELATIVE_ERROR * np.abs(self.least).max(axis=1, keepdims=True)
        is_angular = self.metric in ("cosine", "haversine")
        return np.asarray(distances <= farthest + error + (_ANGULAR_ERROR if is_angular else _UNDERFLOW))


class _Trials:
    def __init__(
        self, work: Workload, wanted: list[Combination], folder: Path, report: OnProgress | None
    ) -> None:
        self._work, self._wanted, self._path, self._report = work, wanted, folder / "trial.idx", report
        self._truths: dict[Any, _Truth] = {}
        self._scans: dict[Any, tuple[dict[str, Any], _Truth]] = {}

    def rows(self) -> list[dict[str, Any]]:
        """Raises the first failure if nothing worked."""
        by_index: dict[Any, list[int]] = {}
        for number, combination in enumerate(self._wanted):
            by_index.setdefault(identity_of(combination, BUILDING), []).append(number)
        rows: dict[int, dict[str, Any]] = {}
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
        return [rows[number] for number in range(len(rows))] + scans

    def _build(self, combination: Combination) -> dict[str, Any]:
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

    def _measure(self, combination: Combination) -> dict[str, Any]:
        """On a new handle, so that no combination depends on those before it."""
        options = {name: combination[name] for name in SEARCHING if combination.get(name) is not None}
        whole_number(combination["k"], "k")
        queries = self._work.queries
        with Index(self._path, cache=combination.get("cache")) as index:
            ask = partial(_asked, partial(index.search, **options), queries, combination)
            if "recall" in options and len(queries) < _QUERIES_TO_LEARN:
                for _ in range(0, _QUERIES_TO_LEARN, len(queries)):
                    ask()
            results: list[SearchResult] = ask()
            figures: dict[str, Any] = {"seconds": _least_seconds(ask) / len(queries)}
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
        """Scan the rows as this index stores them. The first scan for each k and `batch` gets a row."""
        answer, row = (
            identity_of(combination, (*_OF_DISTANCES, "k")),
            identity_of(combination, ("k", "batch")),
        )
        if answer in self._truths and row in self._scans:
            return self._truths[answer]
        rows = self._work.rows.vectors.astype(settings.dtype, copy=False)
        queries = read_queries(self._work.queries, dimensions=settings.dimensions, metric=settings.metric)
        with one_blas_thread:
            scan, seconds = _timed(partial(scan_for, rows, settings))
            threads = thread_count(combination.get("threads"))
            distances, took = _timed(partial(scan, queries, k, threads))
            truth = self._truths.setdefault(answer, _Truth(distances, distances, settings.metric))
            if row not in self._scans:
                some = queries if combination.get("batch", True) else queries[:_SCANNED_ALONE]
                if some is not queries or took < _SECONDS:
                    took = _least_seconds(
                        partial(_asked, lambda each: scan(each, k, threads), some, combination)
                    )
                named = (*_OF_DISTANCES, "k", "batch", "threads")
                figures = {name: combination.get(name) for name in named} | {
                    "tree": SCAN,
                    "block_size": settings.block_size,
                    "build_seconds": seconds,
                    "index_bytes": rows.nbytes,
                    "seconds": took / len(some),
                    "pages": blocks_for(rows.nbytes, settings.block_size),
                    "bytes": rows.nbytes,
                    "retrieval_percentage": 100,
                }
                self._scans[row] = figures, truth
        return truth


def _or_error(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return work()
    except EngineError as error:
        # Its frames would keep the index's files open.
        return {"error": error.with_traceback(None)}


def _table(rows: list[dict[str, Any]], varied: list[str], work: Workload) -> pa.Table:
    columns = {}
    for name in varied:
        cells = [cell(name, row[name]) if name in row else None for row in rows]
        if {type(each) for each in cells if each is not None} not in ({bool}, {int}, {float}, {int, float}):
            cells = [None if each is None else str(each) for each in cells]
        columns[name] = pa.array(cells)
    for name in FIGURES:
        columns[name] = pa.array(
            [row.get(name) for row in rows], "int64" if name == "index_bytes" else "float64"
        )
    if any("error" in row for row in rows):
        columns["error"] = pa.array([str(row["error"]) if "error" in row else None for row in rows])
    (count, dimensions), scan = work.rows.vectors.shape, rows[-1]
    facts = [f"{count:,} rows of {dimensions:,} {work.rows.vectors.dtype}", f"{len(work.queries):,} queries"]
    facts += [] if "metric" in varied else [cell("metric", scan["metric"] or work.default_metric)]
    facts += [] if "k" in varied else [f"k = {scan['k']:,}"]
    return pa.table(columns, metadata={"workload": ", ".join(facts), "notes": "\n".join(work.notes)})
