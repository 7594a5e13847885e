"""Beside Faiss's inverted file: the time to build, and recall for a budget of pages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial import cKDTree
from threadpoolctl import threadpool_limits

import engine
from tools.benchmark import peers
from tools.benchmark.race import Contender, race, timed
from tools.benchmark.results import Row, Target, duration, figure
from tools.benchmark.run import BATCHES, Run, discard, on_threads
from tools.benchmark.workload import Workload, require, stacked

RECALL = 0.95
Point = tuple[float, float]
"""Pages per query, and recall."""


def _recipe(run: Run) -> str:
    return f"IVF{run.size(2048, quick=12)},Flat"


def _inverted_file(run: Run, work: Workload) -> Any:
    return peers.faiss_index(work.rows, _recipe(run), train_on_every=8)


def _build_times(
    run: Run, work: Workload, rival: Callable[[], Any], threads: int, rounds: int
) -> list[float]:
    """Ours, then the rival's."""
    times = []
    with threadpool_limits(threads):
        for _ in range(rounds):
            seconds, index = timed(lambda: engine.build(run.scratch / "built", work.rows, threads=threads))
            try:
                work.check_nearest([index.search(work.queries)])
            finally:
                discard(index)
            times.append((seconds, timed(rival)[0]))
    return list(map(float, np.min(times, axis=0)))


def builds(run: Run) -> None:
    for threads in run.threads:
        if run.chosen("elnino"):
            with run.case(case := f"elnino, {on_threads(threads)}: time over the peer's"):
                work = run.data("elnino")
                ours, theirs = _build_times(run, work, partial(cKDTree, work.rows), threads, rounds=3)
                run.add(
                    Row(
                        case,
                        duration(ours),
                        f"cKDTree {duration(theirs)}",
                        ours / theirs,
                        Target(15, 3, True),
                    )
                )
        if run.chosen("sift"):
            with run.case(case := f"sift, {on_threads(threads)}: times faster"):
                work = run.data("sift")
                ours, theirs = _build_times(run, work, partial(_inverted_file, run, work), threads, rounds=1)
                run.add(
                    Row(
                        case,
                        duration(ours),
                        f"{_recipe(run)} {duration(theirs)}",
                        theirs / ours,
                        Target(1, 3),
                    )
                )


def _least_setting(measure: Callable[[int], Point], start: int) -> tuple[int, dict[int, Point]]:
    """The least setting that reaches the recall, within 3%, and every point measured on the way."""
    points, low, high = {start: measure(start)}, start, start
    while points[high][1] < RECALL:
        require(high < 1 << 24, "no budget reaches the recall")
        low, high = high, 2 * high
        points[high] = measure(high)
    points[2 * high] = measure(2 * high)  # so that the plot goes on past the target
    while high - low > max(1, 0.03 * high):
        middle = (low + high) // 2
        points[middle] = measure(middle)
        low, high = (low, middle) if points[middle][1] >= RECALL else (middle, high)
    return high, points


def _compare_budgets(run: Run, work: Workload) -> None:
    index, recipe = run.index(work), _recipe(run)
    file = peers.faiss_file(work, recipe, partial(_inverted_file, run, work))
    inverted, block = peers.optional("faiss").read_index(file), index.info.block_size
    row_bytes = work.rows[0].nbytes
    list_rows = np.array([inverted.invlists.list_size(number) for number in range(inverted.nlist)])
    list_pages = np.ceil(list_rows * (row_bytes + 8) / block)
    centroid_pages = np.ceil(inverted.nlist * row_bytes / block)

    def our_point(budget: int) -> Point:
        result = index.search(work.queries, max_pages=budget)
        return float(result.io.pages.mean()), work.recall(result.ids)

    def their_point(probes: int) -> Point:
        inverted.nprobe = probes
        probed = inverted.quantizer.search(work.queries, min(probes, inverted.nlist))[1]
        pages = centroid_pages + list_pages[probed].sum(axis=1).mean()
        return float(pages), work.recall(inverted.search(work.queries, 10)[1])

    (budget, mine), (probes, theirs) = _least_setting(our_point, 16), _least_setting(their_point, 1)
    inverted.nprobe = probes
    ours, beside = (
        f"{setting}: {figure(pages)} pages, recall {recall:.3f}"
        for setting, (pages, recall) in (
            (f"max_pages={budget}", mine[budget]),
            (f"{recipe}, nprobe={probes}", theirs[probes]),
        )
    )
    curves = {"nearpage, max_pages": list(mine.values()), f"Faiss {recipe}": list(theirs.values())}
    share = mine[budget][0] / theirs[probes][0]
    run.add(
        Row("pages over the peer's", ours, beside, share, Target(0.25, 0.1, True), details={"curves": curves})
    )

    def check(answers: Sequence[Any]) -> None:
        work.check_approximate(answers)
        require(all(each.io.pages.max() <= budget for each in answers), "a query went over its budget")
        ids = stacked(answers)[1]
        require(len(ids) < len(work.queries) or work.recall(ids) >= RECALL, "the recall was not reached")

    rival = Contender(recipe, partial(inverted.search, k=10))
    for threads in run.threads:
        budgeted = Contender("nearpage", partial(index.search, max_pages=budget, threads=threads), check)
        for call, batch in BATCHES.items():
            outcome = race([budgeted], [rival], work.queries, threads, batch)
            run.add(outcome.row(f"speed, {call}, {on_threads(threads)}", Target(3, 10)))


def page_budgets(run: Run) -> None:
    if run.chosen("sift"):
        _compare_budgets(run, run.data("sift"))
