"""Whole jobs: DBSCAN, and groups of duplicates."""

import time
from functools import partial
from pathlib import Path

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

import engine
from tools.benchmark import machine
from tools.benchmark.race import timed
from tools.benchmark.results import Row, Target, duration
from tools.benchmark.run import Run, in_new_process
from tools.benchmark.workload import WrongAnswerError

MIN_SAMPLES = 5
DUPLICATES_RADIUS = 0.3
# Shares of the 77 s that release 0.1.0 took to join a million phrases.
DUPLICATES_SECONDS = Target(23, 7.7, at_most=True)
COPIES = 60_000


def _peer_dbscan(rows: np.ndarray, eps: float) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    from dbscan import DBSCAN

    return timed(partial(DBSCAN, rows.astype(np.float64), eps, MIN_SAMPLES))


def _dbscan(run: Run, rows: np.ndarray, eps: float) -> Row:
    with run.temporary() as folder:
        started = time.perf_counter()
        with engine.build(folder / "index", rows, threads=run.most_threads) as index:
            _, labels = index.dbscan(eps, MIN_SAMPLES, threads=run.most_threads)
        seconds = time.perf_counter() - started
    # The peer's threads are fixed when it loads, and spin when idle.
    theirs, (expected, is_core) = in_new_process(
        partial(_peer_dbscan, rows, eps), PARLAY_NUM_THREADS=str(run.most_threads)
    )
    # It numbers clusters in its own order, and may give a border row to another of those that reach it.
    matches = np.unique(np.stack([labels[is_core], expected[is_core]]), axis=1).shape[1]
    if not matches == labels.max() + 1 == expected.max() + 1 or ((labels < 0) != (expected < 0)).any():
        raise WrongAnswerError(f"DBSCAN at eps {eps} differs from the peer's")
    case = f"elnino, DBSCAN at eps {eps}: times faster"
    return Row(case, duration(seconds), f"dbscan {duration(theirs)}", theirs / seconds, Target(3, 10))


def _peak_of_dbscan(path: Path, eps: float, threads: int) -> tuple[float, int]:
    engine.open(path).dbscan(0.0, threads=threads)  # loads the kernels
    seconds, _ = timed(partial(engine.open(path).dbscan, eps, MIN_SAMPLES, threads=threads))
    return seconds, 1024 * machine.process_figure("status", "VmHWM")


def _memory(run: Run, rows: np.ndarray) -> Row:
    with run.temporary() as folder:
        engine.build(folder / "index", rows).close()
        seconds, peak = in_new_process(partial(_peak_of_dbscan, folder / "index", 2.0, run.most_threads))
    case = "elnino, DBSCAN at eps 2: the whole process's peak memory"
    return Row(case, duration(seconds), "", peak / 1e6, Target(500, 300, at_most=True), " MB")


def _duplicates(run: Run, rows: np.ndarray) -> Row:
    with run.temporary() as folder, engine.build(folder / "index", rows) as index:
        seconds, found = timed(partial(index.duplicates, DUPLICATES_RADIUS, threads=run.most_threads))
        listing, pairs = timed(lambda: list(index.join(DUPLICATES_RADIUS, threads=run.most_threads)))
    ends = [np.concatenate([np.zeros(1, np.int64), *(each[side] for each in pairs)]) for side in (0, 1)]
    components = connected_components(coo_matrix((np.ones(len(ends[0])), ends), (len(rows),) * 2), False)[1]
    if (np.unique(components, return_index=True)[1][components] != found.groups).any():
        raise WrongAnswerError("the groups are not the components of the pairs")
    ours, beside = f"{len(rows) - len(found.keep):,} duplicates", f"join {duration(listing)}"
    return Row(
        f"phrases, duplicates at radius {DUPLICATES_RADIUS}", ours, beside, seconds, DUPLICATES_SECONDS, " s"
    )


def _near_copies(run: Run, rows: np.ndarray) -> Row:
    count, times = min(COPIES, len(rows) // 2), []
    copied = rows.copy()
    copied[:count] = rows[0] + np.random.default_rng(0).normal(0, 0.003, (count, rows.shape[1]))
    for each in (rows, copied):
        with run.temporary() as folder, engine.build(folder / "index", each) as index:
            seconds, found = timed(partial(index.duplicates, DUPLICATES_RADIUS, threads=run.most_threads))
            times.append(seconds)
    if found.groups[:count].any():
        raise WrongAnswerError("the near-copies are not one group")
    case = f"glosses with {count:,} near-copies of one row: time over that without"
    return Row(
        case, duration(times[1]), duration(times[0]), times[1] / times[0], Target(1.5, 1, at_most=True)
    )


def whole_jobs(run: Run) -> None:
    for name in run.chosen("elnino", "glosses", "phrases"):
        with run.case(name):
            rows = run.load(name)
            if name == "elnino":
                for eps in (0.7, 1.5):
                    run.add(_dbscan(run, rows, eps))
            run.add({"elnino": _memory, "glosses": _near_copies, "phrases": _duplicates}[name](run, rows))
