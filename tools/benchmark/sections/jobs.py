"""The scikit-learn estimators, and Dask workers."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from sklearn import neighbors

from tools.benchmark.race import Contender, race
from tools.benchmark.results import NO_SLOWER, Target
from tools.benchmark.run import Run, searcher
from tools.benchmark.workload import Workload

# The estimators keep scikit-learn's conventions, so their distances may be rounded to float32.
FLOAT32_TOLERANCE = 1e-6
GRAPH_ROWS = 20_000


def _compare_estimators(run: Run, name: str, work: Workload) -> None:
    threads, modules = run.most_threads, (import_module("engine.sklearn"), neighbors)
    models = [module.NearestNeighbors(n_neighbors=10, n_jobs=threads).fit(work.rows) for module in modules]
    check = partial(work.check_nearest, tolerance=FLOAT32_TOLERANCE)
    ours, theirs = (
        Contender("nearpage", models[0].kneighbors, check),
        Contender("scikit-learn", models[1].kneighbors),
    )
    run.add(race([ours], [theirs], work.queries, threads).row(f"{name}, `kneighbors`", Target(2)))

    sample = work.sample(run.size(GRAPH_ROWS, quick=1000)).rows
    own = Workload(sample, sample, run.cache)

    def check_graph(answers: Sequence[Any]) -> None:
        (graph,) = answers
        table = graph.data.reshape(-1, 11), graph.indices.astype(np.int64).reshape(-1, 11)
        own.check_nearest([table], 11, FLOAT32_TOLERANCE)

    mine, usual = (module.KNeighborsTransformer(n_neighbors=10, n_jobs=threads) for module in modules)
    ours = Contender("nearpage", mine.fit_transform, check_graph, divisible=False)
    theirs = Contender("scikit-learn", usual.fit_transform, divisible=False)
    case = f"{name}, `KNeighborsTransformer.fit_transform` of {len(sample):,} rows"
    run.add(race([ours], [theirs], sample, threads).row(case, NO_SLOWER))


def estimators(run: Run) -> None:
    for name in run.chosen("elnino", "fmnist"):
        with run.case(name):
            _compare_estimators(run, name, run.data(name))


@contextmanager
def _cluster(workers: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Dask would count mapped pages against a memory limit.
    options = {"host": "127.0.0.1", "memory_limit": 0, "scheduler_kwargs": no_dashboard}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, dashboard_address=None, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def large_batch(run: Run) -> Workload:
    return run.workload(run.load("sift").astype(np.float32), queries=run.size(4000, quick=100))


def dask_workers(run: Run) -> None:
    if not run.chosen("sift"):
        return
    distributed, work = import_module("engine.distributed"), large_batch(run)
    with run.temporary() as folder, ExitStack() as stack:
        np.save(folder / "rows.npy", work.rows)
        two, one = (stack.enter_context(_cluster(workers)) for workers in (2, 1))
        distributed.build(folder / "shards", folder / "rows.npy", client=two, shards=2)
        contenders = [
            Contender(name, distributed.open(folder / "shards", client=client).search, work.check_nearest)
            for name, client in (("two workers", two), ("one worker", one))
        ]
        alone = searcher(run.index(work), work, 1, name="one index on one thread")
        outcome = race(contenders[:1], contenders[1:], work.queries, 1)
        run.add(outcome.row("two workers against one", Target(1.5)))
        run.add(race(contenders[:1], [alone], work.queries, 1).row("two workers against no Dask"))
