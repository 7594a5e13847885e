"""The metrics that take parameters, fingerprints, periodic boxes, and a metric given as a function."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numba
import numpy as np

from tools.benchmark import peers
from tools.benchmark.race import Contender, race
from tools.benchmark.results import Row, Target
from tools.benchmark.run import Run, searcher
from tools.benchmark.sections.queries import metric_workload
from tools.benchmark.truth import MINKOWSKI_P, PERIOD
from tools.benchmark.workload import Workload

ATOMS, PAIRED_ATOMS, ATOMS_WITHIN = 250_000, 30_000, 50
POWERS = 1_280_000  # Values in the rows. The peers take a slow power of each for every query.
_OPTIONS: dict[str, dict[str, Any]] = {
    "minkowski": {"metric_params": {"p": MINKOWSKI_P}},
    "periodic": {"metric": "euclidean", "metric_params": {"period": PERIOD}},
}


def _nearest(run: Run, work: Workload, case: str, target: Target) -> Row:
    threads = run.most_threads
    ours = searcher(run.index(work, **_OPTIONS.get(work.metric, {})), work, threads)
    return race([ours], peers.nearest(run, work, threads), work.queries, threads).row(case, target)


def _liquid(run: Run, atoms: int) -> Workload:
    return run.workload(
        np.random.default_rng(0).uniform(0, PERIOD * (1 - 1e-7), (run.size(atoms, 3000), 3)), "periodic"
    )


def _periodic_pairs(run: Run, case: str) -> Row:
    work, threads = _liquid(run, PAIRED_ATOMS), run.most_threads
    work = replace(work, queries=work.rows)
    radius = PERIOD * (ATOMS_WITHIN / len(work.rows) / (4 / 3 * np.pi)) ** (1 / 3)
    index, check = run.index(work, **_OPTIONS["periodic"]), partial(work.check_join, radius=radius)
    ours = Contender("nearpage", lambda _: list(index.join(radius, threads=threads)), check, divisible=False)
    pairs = partial(peers.scipy_tree(run, work).query_pairs, radius, output_type="ndarray")
    theirs = [Contender("cKDTree.query_pairs", lambda _: pairs(), divisible=False)]
    if vesin := peers.optional("vesin"):
        cells = partial(
            vesin.NeighborList(cutoff=radius, full_list=False, n_threads=threads).compute,
            work.rows,
            PERIOD * np.eye(3),
            True,
        )
        theirs.append(Contender("vesin", lambda _: cells("ijd", copy=False), divisible=False))
    return race([ours], theirs, work.queries, threads).row(case, Target(1, 2))


def manhattan(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += abs(a[j] - b[j])
    return total


def euclidean(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += (a[j] - b[j]) ** 2
    return math.sqrt(total)


def canberra(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        if a[j] != b[j]:
            total += abs(a[j] - b[j]) / (abs(a[j]) + abs(b[j]))
    return total


def _compiled_scan(function: Any, rows: np.ndarray, threads: int) -> Callable[[np.ndarray], Any]:
    """With the function inlined, as a user would write it."""

    def scan(rows: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least, ids = np.full((len(queries), 10), np.inf), np.zeros((len(queries), 10), np.int64)
        for at in range(len(queries)):
            query, worst = queries[at], np.intp(0)
            for row in range(len(rows)):
                distance = function(query, rows[row])
                if distance < least[at, worst]:
                    least[at, worst], ids[at, worst] = distance, row
                    worst = least[at].argmax()
        return least, ids

    compiled = numba.njit(scan, nogil=True)

    def search(queries: np.ndarray) -> Any:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(partial(compiled, rows), np.array_split(queries, threads)))

    return search


def _function(run: Run, function: Any, case: str) -> Row:
    work, threads = run.workload(run.load("elnino").astype(np.float64), function.__name__), run.most_threads
    compiled = numba.njit(function)
    ours = searcher(run.index(work, metric=compiled, tree="vptree"), work, threads)
    scan = Contender(
        "a compiled scan", _compiled_scan(compiled, work.rows, threads), fair_batch=peers.THREAD_BATCH
    )
    return race([ours], [scan], work.queries, threads).row(case, Target(10, 30))


def spaces(run: Run) -> None:
    cases: dict[str, Callable[[str], Row]] = {}

    def add(name: str, what: str, measure: Callable[[str], Row]) -> None:
        if run.chosen(name):
            cases[f"{name}, {what}"] = measure

    def named(name: str, metric: str, case: str) -> Row:
        work = metric_workload(run, name, metric)
        if metric == "minkowski":
            work = work.sample(POWERS // work.rows.shape[1])
        return _nearest(run, work, case, Target(2))

    def fingerprints(case: str) -> Row:
        return _nearest(run, run.workload(run.load("molecules"), "jaccard"), case, Target(2, 5))

    add("molecules", "jaccard", fingerprints)
    add("generated", "periodic", lambda case: _nearest(run, _liquid(run, ATOMS), case, Target(1, 2)))
    add("generated", "periodic pairs", partial(_periodic_pairs, run))
    for function in (manhattan, euclidean, canberra):
        add("elnino", f"{function.__name__} as a function", partial(_function, run, function))
    for name in ("elnino", "sift"):
        for metric in ("minkowski", "correlation", "mahalanobis"):
            add(name, metric, partial(named, name, metric))
    for case, measure in cases.items():
        with run.case(case), run.temporary():
            run.add(measure(case))
