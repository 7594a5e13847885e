"""The papers' two systems beside the default, and the VP-tree beside other trees."""

from dataclasses import replace
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

import engine
from tools.benchmark import peers
from tools.benchmark.race import race, timed
from tools.benchmark.results import NO_SLOWER, NO_TARGET, Row, Target, duration, figure
from tools.benchmark.run import BATCHES, Run, discard, searcher
from tools.benchmark.workload import Workload
from tools.papers.data import projected_clusters, rings

VP_TREE = "VP-tree"
SYSTEMS: dict[str, dict[str, Any]] = {
    VP_TREE: {"tree": "vptree"},
    "CTree + HARP": {"tree": "ctree", "clustering": "harp"},
    "VP-tree + spectral": {"tree": "vptree", "clustering": "spectral"},
}
PLAIN = {
    f"{name}, no sketches": options | {"sketches": False}
    for name, options in SYSTEMS.items()
    if name != VP_TREE
}
# Without sketches, a query on the other data sets reads most of the rows.
PLAIN_DATA = ("elnino", "fmnist")
PLAIN_BATCH = 100


def _against_default(run: Run, name: str, work: Workload, system: str, options: dict[str, Any]) -> None:
    threads = run.most_threads
    (default_seconds, default), (seconds, index) = run.built(work), run.built(work, **options)
    ours, usual = (
        searcher(index, work, threads, name=system),
        searcher(default, work, threads, name="default"),
    )
    if system in PLAIN:
        ours = replace(ours, fair_batch=PLAIN_BATCH)
    mine, theirs = (
        f"{duration(time)}; {figure(each.search(work.queries[:40]).io.pages.mean())} pages a query"
        for time, each in ((seconds, index), (default_seconds, default))
    )
    beside = f"{default.info.tree} + {default.info.clustering or 'no clusters'} {theirs}"
    run.add(Row(f"{name}, {system}: build", mine, beside, seconds / default_seconds))
    target = Target(1.5, at_most=True) if system == VP_TREE and name != "elnino" else NO_TARGET
    for call, batch in BATCHES.items():
        times = race([ours, usual], [], work.queries, threads, batch).ours
        time, usual_time = times[system], times["default"]
        run.add(
            Row(f"{name}, {system}: {call}", duration(time), duration(usual_time), time / usual_time, target)
        )
    if system == VP_TREE and name == "elnino":
        for peer in (
            peers.sklearn_peer(run, work, threads, "ball_tree"),
            peers.scipy_peer(run, work, threads),
        ):
            for call, batch in BATCHES.items():
                outcome = race(
                    [ours], [peers.contender(peer, work, peer.nearest, 10)], work.queries, threads, batch
                )
                run.add(outcome.row(f"{name}, {system}: {call}, times faster than {peer.name}", NO_SLOWER))
    discard(index)


def trees(run: Run) -> None:
    for name in run.chosen("elnino", "fmnist", "sift", "glosses"):
        for system, options in (SYSTEMS | (PLAIN if name in PLAIN_DATA else {})).items():
            with run.case(f"{name}, {system}"):
                work = run.data(name)
                run.index(work)  # the default stays, for other sections to share
                with run.temporary():
                    _against_default(run, name, work, system, options)


def clusterers(run: Run) -> None:
    harp, spectral = engine.HARP, engine.LandmarkSpectralClustering
    fits: list[tuple[str, str, Any, Any]] = []
    if run.chosen("generated"):
        fits.append(
            ("HARP", "`projected_clusters`", harp(5), projected_clusters(run.size(2000, 300), 8, 0)[0])
        )
        fits.append(("spectral", "`rings`", spectral(3), rings(run.size(100_000, 3000), 0)[0]))
    if run.chosen("fmnist"):
        pictures = run.data("fmnist").rows[: run.size(10_000, quick=300)]
        fits += [("HARP", "fmnist", harp(10), pictures), ("spectral", "fmnist", spectral(10), pictures)]
    for method, name, clusterer, rows in fits:
        with run.case(case := f"{method}, {name}"), threadpool_limits(1):
            clusterer.set_params(random_state=0).fit(rows[:100])  # loads its kernels
            seconds, shape = timed(partial(clusterer.fit, rows))[0], f"{len(rows):,} × {rows.shape[1]}"
            run.add(Row(case, f"{shape}, {clusterer.n_clusters} clusters", "", seconds, unit=" s"))
