"""Whole jobs: DBSCAN, and groups of duplicates."""

import signal
import time
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

import engine
from tools.benchmark import machine
from tools.benchmark.race import timed
from tools.benchmark.results import Row, Target, duration
from tools.benchmark.run import Run, in_new_process
from tools.benchmark.workload import require

MIN_SAMPLES = 5
DUPLICATES_RADIUS = 0.3
# Shares of the 77 s that release 0.1.0 took to join a million phrases, on two cores of a Zen 5.
DUPLICATES_SECONDS = Target(23, 7.7, at_most=True)
COPIES = 60_000
ROWS_CHECKED = 200
PEER_SECONDS = 40
"""The peer takes minutes where there are many pairs, so it is stopped after this long."""


def _peer_dbscan(rows: np.ndarray, eps: float) -> tuple[float, tuple[np.ndarray, np.ndarray]]:
    from dbscan import DBSCAN

    signal.alarm(PEER_SECONDS)
    return timed(partial(DBSCAN, rows.astype(np.float64), eps, MIN_SAMPLES))


def _dbscan(run: Run, rows: np.ndarray, eps: float) -> Row:
    with run.temporary() as folder:
        started = time.perf_counter()
        with engine.build(folder / "index", rows, threads=run.most_threads) as index:
            _, labels = index.dbscan(eps, MIN_SAMPLES, threads=run.most_threads)
        seconds = time.perf_counter() - started
    _check_labels(rows, eps, labels)
    case, target, started = f"elnino, DBSCAN at eps {eps}: times faster", Target(3, 10), time.perf_counter()
    try:
        # The peer's threads are fixed when it loads, and spin when idle.
        theirs, (expected, _) = in_new_process(
            partial(_peer_dbscan, rows, eps), PARLAY_NUM_THREADS=str(run.most_threads)
        )
    except BrokenProcessPool:
        if time.perf_counter() - started < PEER_SECONDS:
            raise
        return Row(case, duration(seconds), f"dbscan over {PEER_SECONDS} s", PEER_SECONDS / seconds, target)
    # In ten dimensions it misses a few per cent of the core rows, so it cannot be the judge.
    differing = np.count_nonzero((labels < 0) != (expected < 0))
    beside = f"dbscan {duration(theirs)}" + f", whose noise differs in {differing:,} rows" * bool(differing)
    return Row(case, duration(seconds), beside, theirs / seconds, target)


def _check_labels(rows: np.ndarray, eps: float, labels: np.ndarray) -> None:
    """Some rows at random, and some of the smallest clusters, by SciPy's neighbours."""
    tree, random, sizes = cKDTree(rows), np.random.default_rng(0), np.bincount(labels + 1)[labels + 1]
    chosen = [*random.choice(len(rows), ROWS_CHECKED // 2), *sizes.argsort()[: ROWS_CHECKED // 2]]
    for row, near in zip(chosen, tree.query_ball_point(rows[chosen], eps), strict=True):
        some = random.permutation(near)[: 4 * MIN_SAMPLES]
        cores = set(labels[some[tree.query(rows[some], MIN_SAMPLES)[0][:, -1] <= eps]].tolist())
        if len(near) >= MIN_SAMPLES:
            require(labels[row] >= 0 and cores <= {labels[row]}, "core neighbours are in different clusters")
        else:
            require(labels[row] == min(cores, default=-1), "a border or noise row has the wrong label")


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


def _check_groups(rows: np.ndarray, groups: np.ndarray) -> None:
    """By brute force, for some rows that are alone and as many that are not."""
    is_alone, random = np.bincount(groups)[groups] == 1, np.random.default_rng(0)
    kinds = (random.permutation(np.flatnonzero(each))[: ROWS_CHECKED // 2] for each in (is_alone, ~is_alone))
    chosen, norms = np.concatenate([*kinds]), np.einsum("ij,ij->i", rows, rows)
    for some in np.array_split(chosen, 4):
        for row, products in zip(some, rows[some] @ rows.T, strict=True):
            likely = np.flatnonzero(norms + norms[row] - 2 * products < DUPLICATES_RADIUS**2 + 1e-3)
            near = likely[np.linalg.norm(rows[likely].astype(float) - rows[row], axis=1) <= DUPLICATES_RADIUS]
            require((groups[near] == groups[row]).all(), "a neighbour is in another group")
            require(is_alone[row] or len(near) > 1, "a row without neighbours is in a group")


def _duplicates(run: Run, rows: np.ndarray) -> Row:
    with run.temporary() as folder, engine.build(folder / "index", rows) as index:
        seconds, found = timed(partial(index.duplicates, DUPLICATES_RADIUS, threads=run.most_threads))
    _check_groups(rows, found.groups)
    case, ours = f"phrases, duplicates at radius {DUPLICATES_RADIUS}", len(rows) - len(found.keep)
    return Row(case, f"{ours:,} duplicates", "", seconds, DUPLICATES_SECONDS, " s")


def _near_copies(run: Run, rows: np.ndarray) -> Row:
    count, times = min(COPIES, len(rows) // 2), []
    copied = rows.copy()
    copied[:count] = rows[0] + np.random.default_rng(0).normal(0, 0.003, (count, rows.shape[1]))
    for each in (rows, copied):
        with run.temporary() as folder, engine.build(folder / "index", each) as index:
            seconds, found = timed(partial(index.duplicates, DUPLICATES_RADIUS, threads=run.most_threads))
            times.append(seconds)
    require(not found.groups[:count].any(), "the near-copies are not one group")
    _check_groups(copied, found.groups)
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
