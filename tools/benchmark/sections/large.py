"""Many rows, drawn from the mixture fitted to sift: scale, block size, a budget, and more than memory."""

import math
import shutil
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import engine
from engine.index import Index
from tools import datasets
from tools.benchmark import machine, peers
from tools.benchmark.race import race, timed
from tools.benchmark.results import NO_SLOWER, Row, Target, amount, duration, figure
from tools.benchmark.run import BATCHES, Run, discard, in_new_process, searcher
from tools.benchmark.sections import recall
from tools.benchmark.sections.cold import our_cold_cost
from tools.benchmark.truth import BruteForce, Space
from tools.benchmark.workload import Workload, require, require_close, stacked

ROW_BYTES = 128 * 4
ROW_SEED, QUERY_SEED = 1, 2
BLOCK_SIZES = (512, 4096, 16 << 10, 64 << 10, 256 << 10)
BUDGET, LIBRARIES = 256e6, 400e6
SAMPLED_QUERIES = 10
# A build holds its temporary files and the index at once.
DISK_FACTOR, DISK_RESERVE = 2.4, 8e9


def _pages(index: Index, queries: np.ndarray) -> str:
    pages = float(np.mean([index.search(query).io.pages[0] for query in queries[:20]]))
    return f"{figure(pages)} pages, {amount(pages * index.info.block_size)}"


def drawn(run: Run, rows: int) -> Workload:
    mixture = datasets.sift_mixture()
    return Workload(
        mixture.draw(rows, ROW_SEED), mixture.draw(run.size(256, quick=40), QUERY_SEED), run.cache
    )


def scale(run: Run) -> None:
    if not run.chosen("mixture"):
        return
    threads, before, at_recall = run.most_threads, None, list[float]()
    for rows in (1000, 2000, 4000) if run.quick else (100_000, 1_000_000, 10_000_000):
        with run.case(f"{rows:,} rows"), run.temporary():
            work = drawn(run, rows)
            seconds, index = run.built(work)
            cost = seconds / (rows * math.log(rows))
            ours = f"{duration(seconds)}, {amount(index.info.bytes)}"
            if before is None:
                run.add(Row(f"{rows:,} rows: build", ours, "", seconds, unit=" s"))
            else:
                case = f"{rows:,} rows: build, over n log n from the size before"
                run.add(
                    Row(case, ours, duration(seconds * before / cost), cost / before, Target(1, at_most=True))
                )
            before, pages = cost, _pages(index, work.queries)
            theirs = peers.nearest(run, work, threads)
            for call, batch in BATCHES.items():
                outcome = race([searcher(index, work, threads)], theirs, work.queries, threads, batch)
                row = outcome.row(f"{rows:,} rows: {call}, times faster", NO_SLOWER)
                row.ours += f"; {pages}" if call == "single" else ""
                run.add(row)
            more = datasets.sift_mixture().draw(run.size(recall.BATCH, quick=1000), QUERY_SEED + 1)
            at_recall = recall.growth(run, index, work, more, at_recall)
            discard(index)
            del work, theirs


def _block_size_row(run: Run, work: Workload, block_size: int) -> Row:
    threads = run.most_threads
    seconds, index = run.built(work, block_size=block_size)
    ours = searcher(index, work, threads)
    batch, single = (
        race([ours], [], work.queries, threads, size).ours[ours.name] for size in BATCHES.values()
    )
    result = index.search(work.queries)
    warm = f"build {duration(seconds)}, batch {duration(batch)}, single {duration(single)}"
    pages = _pages(index, work.queries)
    index.close()
    trials = [our_cold_cost(index.path, query) for query in work.queries[:5]]
    work.check_nearest([answer for _, answer in trials])
    shutil.rmtree(index.path)
    cold = duration(float(np.median([cost[0] for cost, _ in trials])))
    percentage = float(result.io.retrieval_percentage.mean())
    return Row(f"{block_size:,} bytes", f"{warm}, cold {cold}", pages, percentage, unit="%")


def block_sizes(run: Run) -> None:
    if not run.chosen("mixture"):
        return
    work = drawn(run, run.size(300_000, quick=3000))
    for block_size in BLOCK_SIZES:
        with run.case(f"{block_size:,} bytes"), run.temporary():
            run.add(_block_size_row(run, work, block_size))


class _Stream:
    """Rows drawn once, and shown to a brute force on their way into a build."""

    def __init__(self, rows: int) -> None:
        self._rows, self._mixture = rows, datasets.sift_mixture()
        self.queries = self._mixture.draw(SAMPLED_QUERIES, QUERY_SEED)
        self._space = Space("euclidean")
        self._truth = BruteForce(self._space, self.queries, k=10)
        self._own_seconds = 0.0

    def chunks(self) -> Iterator[np.ndarray]:
        resumed = time.perf_counter()
        for chunk in self._mixture.chunks(self._rows, ROW_SEED):
            self._truth.add(chunk)
            self._own_seconds += time.perf_counter() - resumed
            yield chunk
            resumed = time.perf_counter()

    def describe(self, seconds: float) -> str:
        return (
            f"{duration(seconds)}, of which {duration(self._own_seconds)} to draw the rows and find the truth"
        )

    def check(self, index: Index, answers: list[engine.SearchResult]) -> None:
        distances, ids = stacked(answers)
        require(len(index) == self._rows, "rows are missing")
        require_close(distances, self._truth.distances, "the distances are not the least")
        require(np.diff(np.sort(ids)).all(), "a row was returned twice")
        true = self._space.between(index.get(ids.ravel()), self.queries.repeat(ids.shape[1], axis=0))
        require_close(distances.ravel(), true, "a distance is not that of its row")


def _build_within_budget(path: Path, rows: int, threads: int) -> tuple[str, int]:
    """In a process of its own. Gives the time, and the peak of private memory."""
    stream, peak, finished = _Stream(rows), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.005):
            peak = max(peak, 1024 * machine.process_figure("status", "RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    seconds, index = timed(lambda: engine.build(path, stream.chunks(), memory="256MB", threads=threads))
    finished.set()
    stream.check(index, [index.search(stream.queries)])
    return stream.describe(seconds), peak


def _rows_that_fit(folder: Path) -> int:
    return max(int((shutil.disk_usage(folder).free - DISK_RESERVE) / DISK_FACTOR / ROW_BYTES), 0)


def memory_budget(run: Run) -> None:
    if not run.chosen("mixture"):
        return
    rows = run.size((4 << 30) // ROW_BYTES, quick=50_000)
    with run.temporary() as folder:
        if rows > _rows_that_fit(folder):
            raise OSError(f"there is too little free space in {folder}")
        took, peak = in_new_process(partial(_build_within_budget, folder / "index", rows, run.most_threads))
    case = f'{amount(rows * ROW_BYTES)} with `memory="256MB"`: peak RssAnon'
    run.add(Row(case, took, "", peak / 1e6, Target((BUDGET + LIBRARIES) / 1e6, at_most=True), " MB"))


def beyond_memory(run: Run) -> None:
    if not run.chosen("mixture"):
        return
    memory = machine.memory_bytes()
    with run.temporary() as folder:
        # With its sketches and ids, the index of this many rows is larger than memory.
        rows = run.size(min(int(0.95 * memory / ROW_BYTES), _rows_that_fit(folder)), quick=50_000)
        if not rows:
            raise OSError(f"there is too little free space in {folder}")
        stream, path = _Stream(rows), folder / "index"
        seconds, index = timed(lambda: engine.build(path, stream.chunks(), threads=run.most_threads))
        size = index.info.bytes
        index.close()
        beside = f"index {amount(size)}, memory {amount(memory)}"
        run.add(
            Row(f"{rows:,} rows: build; size over memory", stream.describe(seconds), beside, size / memory)
        )
        trials = [our_cold_cost(path, query) for query in stream.queries]
        with engine.open(path) as index:
            stream.check(index, [answer for _, answer in trials])
            seconds, read = map(float, np.median([cost for cost, _ in trials], axis=0))
            raw = f"rows {amount(rows * ROW_BYTES)}"
            ours = f"{duration(seconds)}, {amount(read)}"
            run.add(Row("one cold query: device bytes", ours, raw, 100 * read / (rows * ROW_BYTES), unit="%"))
            stream.check(index, [index.search(query) for query in stream.queries])
            seconds, answers = timed(lambda: [index.search(query) for query in stream.queries])
            stream.check(index, answers)
            ours, each = _pages(index, stream.queries), 1e3 * seconds / len(answers)
            run.add(Row("the same queries again: time of each", ours, "", each, unit=" ms"))
