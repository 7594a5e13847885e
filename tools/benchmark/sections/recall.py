"""At a stated recall, beside approximate indexes that are tuned with the true answers to just reach it."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import engine
from tools import datasets
from tools.benchmark import machine
from tools.benchmark.approximate_peers import (
    GRAPH_OF_CODES,
    ApproximatePeer,
    approximate_peers,
    least_setting,
)
from tools.benchmark.disk_peers import evict
from tools.benchmark.peers import JOB_BATCH, optional
from tools.benchmark.race import Contender, race, timed
from tools.benchmark.results import Row, Target, amount, duration
from tools.benchmark.run import Run, discard
from tools.benchmark.workload import Workload, require, stacked

RECALLS, RACED = (0.8, 0.9, 0.95, 0.99), (0.95, 0.99)
BATCH, SINGLES, LEARNT_FROM, COLD_QUERIES = 10_000, 2000, 1000, 9
MEGABYTES = {"glosses": (1.5, 4), "sift": (1.25, 2.5), "phrases": (6, 25)}
"""That a single query may read, at each raced recall."""
GRAPH_ROWS, GRAPH_K = 250_000, 15
OURS = "nearpage"

type Search = Callable[[np.ndarray], Any]


def with_many_queries(run: Run, name: str) -> Workload:
    return run.workload(run.load(name).astype(np.float32), queries=run.size(BATCH, quick=1000))


def questions(run: Run) -> np.ndarray:
    return datasets.load("questions")[: run.size(BATCH, quick=1000)]


def one_by_one(search: Search, queries: np.ndarray) -> list[Any]:
    return [search(queries[at : at + 1]) for at in range(len(queries))]


def judged(run: Run, work: Workload) -> Workload:
    """With only the first queries, whose true answers are known."""
    return replace(work, queries=work.queries[: run.size(1000, quick=200)])


def stated(index: engine.Index, truth: Workload, recall: float, is_single: bool) -> Contender:
    """Ours. It does all its queries in each turn, so that its sample and its checks are in the time."""
    search = partial(index.search, recall=recall, threads=1)

    def check(turn: Sequence[Any]) -> None:
        distances, ids = (each[: len(truth.queries)] for each in stacked(turn[0] if is_single else turn))
        truth.check_approximate([(distances, ids)])
        require(truth.recall(ids) >= recall, f"the recall is {truth.recall(ids):.4f}")

    return Contender(OURS, partial(one_by_one, search) if is_single else search, check, divisible=False)


def _tuned(peer: ApproximatePeer, truth: Workload) -> dict[float, Contender]:
    """For each recall that it can reach."""
    search = peer.open()
    recall_at = cache(lambda setting: truth.recall(search(truth.queries, setting)))
    with threadpool_limits(1):
        settings = {recall: least_setting(recall_at, recall) for recall in RECALLS}
    return {
        recall: Contender(
            f"{peer.name} ({peer.kind.setting}={setting})",
            partial(search, setting=setting),
            fair_batch=JOB_BATCH,
        )
        for recall, setting in settings.items()
        if setting
    }


def _race(
    run: Run, case: str, ours: Contender, theirs: list[Contender], queries: np.ndarray, is_single: bool
) -> None:
    if is_single:
        theirs = [replace(each, call=partial(one_by_one, each.call), fair_batch=256) for each in theirs]
    outcome = race([ours], [each for each in theirs if not each.name.startswith(GRAPH_OF_CODES)], queries, 1)
    if outcome.fastest_peer:
        run.add(outcome.row(case, Target(1.2 if is_single else 2)))
    for each in theirs:
        if each.name.startswith(GRAPH_OF_CODES):
            seconds = race([each], [], queries, 1).ours
            beside = outcome._replace(peers=seconds, fastest_peer=each.name)
            run.add(beside.row(f"{case}, beside {GRAPH_OF_CODES}", Target(None, 1 if is_single else 2)))


def _compare(run: Run, name: str, path: Path, work: Workload, peers: list[ApproximatePeer]) -> None:
    truth, curves = judged(run, work), {}
    tuned = {peer.name: _tuned(peer, truth) for peer in peers}
    for number, recall in enumerate(RACED):
        theirs = [each[recall] for each in tuned.values() if recall in each]
        with engine.open(path) as index:
            _race(
                run,
                f"{name}, {recall}: batch",
                stated(index, truth, recall, False),
                theirs,
                work.queries,
                False,
            )
        with engine.open(path) as index:
            search, singles = partial(index.search, recall=recall), work.queries[:SINGLES]
            one_by_one(search, work.queries[-LEARNT_FROM:])
            _race(run, f"{name}, {recall}: single", stated(index, truth, recall, True), theirs, singles, True)
            read = float(np.median([each.io.bytes[0] for each in one_by_one(search, singles[:200])]))
        if name in MEGABYTES:
            most, rows = MEGABYTES[name][number], f"rows {amount(work.rows.nbytes)}"
            run.add(
                Row(
                    f"{name}, {recall}: bytes read",
                    amount(read),
                    rows,
                    read / 1e6,
                    Target(most, most / 3, True),
                    " MB",
                )
            )
    with engine.open(path) as index:
        tuned[OURS] = {recall: stated(index, truth, recall, False) for recall in RECALLS}
        for label, contenders in tuned.items():
            curves[label] = [_point(each, work, truth) for each in contenders.values()]
        exact = Contender(OURS, partial(index.search, threads=1), truth.check_nearest)
        theirs = [
            each[RACED[0]]
            for label, each in tuned.items()
            if RACED[0] in each and label not in (OURS, GRAPH_OF_CODES)
        ]
        outcome = race([exact], theirs, truth.queries, 1)
    if outcome.fastest_peer:
        row = outcome.row(f"{name}: an exact batch, beside a recall of {RACED[0]}")
        run.add(replace(row, details=row.details | {"data": name, "times": curves}))


def _point(contender: Contender, work: Workload, truth: Workload) -> tuple[float, float]:
    """Seconds for a query of a batch, and the measured recall."""
    queries = truth.queries if contender.divisible else work.queries
    with threadpool_limits(1):
        seconds, found = timed(partial(contender.call, queries))
    return seconds / len(queries), truth.recall(getattr(found, "ids", found)[: len(truth.queries)])


def _cold(path: Path, work: Workload) -> tuple[float, float]:
    """Seconds and device bytes, on a handle that has learnt."""
    costs = []
    with engine.open(path) as index:
        one_by_one(partial(index.search, recall=RACED[0]), work.queries[-LEARNT_FROM:])
        for query in work.queries[:COLD_QUERIES]:
            index.evict()
            index.io.reset()
            costs.append(
                (timed(partial(index.search, query, recall=RACED[0]))[0], index.io.device_bytes or 0)
            )
    seconds, read = np.median(costs, axis=0)
    return float(seconds), float(read)


def _costs(run: Run, name: str, work: Workload, peers: list[ApproximatePeer]) -> Path:
    """Build our index, and compare what each costs to build, to keep and to start on."""
    seconds, index = run.built(work)
    size = index.info.bytes
    index.close()
    cold, read = _cold(index.path, work)
    for peer in peers:
        evict(peer.path)
        before, start = machine.process_figure("io", "read_bytes"), time.perf_counter()
        peer.open()(work.queries[:1], 32)
        their_cold, their_read = (
            time.perf_counter() - start,
            machine.process_figure("io", "read_bytes") - before,
        )
        ours, theirs = (
            f"build {duration(built)}, {stored / work.rows.nbytes:.2f} × the rows; "
            f"cold {duration(first)}, {amount(fetched)}"
            for built, stored, first, fetched in (
                (seconds, size, cold, read),
                (peer.build_seconds, peer.path.stat().st_size, their_cold, their_read),
            )
        )
        run.add(Row(f"{name}: builds faster than {peer.name}", ours, theirs, peer.build_seconds / seconds))
    return index.path


def _graph(run: Run, name: str) -> None:
    data, threads = run.load(name), run.most_threads
    rows = data[np.random.default_rng(0).permutation(len(data))[:GRAPH_ROWS]].astype(np.float32)
    truth = judged(run, Workload(rows, rows, run.cache))

    def recall_of(ids: np.ndarray) -> float:
        """Without the row itself, which these have first."""
        return (truth.recall(ids[: len(truth.queries)].astype(np.int64)) * (GRAPH_K + 1) - 1) / GRAPH_K

    start = time.perf_counter()
    index = engine.build(run.scratch / "graph", rows, threads=threads)
    graph = index.knn_graph(GRAPH_K, recall=RACED[0], threads=threads)
    seconds, recall = time.perf_counter() - start, recall_of(np.column_stack([graph.query_ids, graph.ids]))
    discard(index)
    require(recall >= RACED[0], f"the recall is {recall:.4f}")
    descent = partial(
        optional("pynndescent").NNDescent, n_neighbors=GRAPH_K + 1, n_jobs=threads, random_state=0
    )
    descent(rows[:3000]).neighbor_graph  # noqa: B018  # compiles it
    theirs, ids = timed(lambda: descent(rows).neighbor_graph[0])
    case = f"{GRAPH_K}-NN graph of {len(rows):,} {name} at {RACED[0]}, with the build"
    ours, beside = (
        f"{duration(seconds)}, recall {recall:.3f}",
        f"PyNNDescent {duration(theirs)}, recall {recall_of(ids):.3f}",
    )
    run.add(Row(case, ours, beside, theirs / seconds, Target(1, 3)))


def stated_recall(run: Run) -> None:
    for name in run.chosen(*MEGABYTES):
        with run.case(name), run.temporary():
            work = with_many_queries(run, name)
            peers = approximate_peers(work, run.most_threads)
            _compare(run, name, path := _costs(run, name, work, peers), work, peers)
            if name == "glosses":
                _compare(run, "questions", path, replace(work, queries=questions(run)), peers)
            shutil.rmtree(path)
    for name in run.chosen("phrases") if optional("pynndescent") else ():
        with run.case(f"graph of {name}"):
            _graph(run, name)


def growth(
    run: Run, index: engine.Index, work: Workload, more: np.ndarray, before: list[float]
) -> list[float]:
    """A batch's and a single query's seconds at this size, shown beside those at the size before."""
    queries, times = np.concatenate([work.queries, more]), []
    one_by_one(partial(index.search, recall=RACED[0]), queries[-LEARNT_FROM:])
    for is_single, call in enumerate(("batch", "single")):
        ours = stated(index, work, RACED[0], bool(is_single))
        times.append(seconds := race([ours], [], queries[:SINGLES] if is_single else queries, 1).ours[OURS])
        case = f"{len(index):,} rows: {call} at a recall of {RACED[0]}, over the size before"
        earlier = before[is_single] if before else seconds
        run.add(Row(case, duration(seconds), duration(earlier) if before else "", seconds / earlier))
    return times
