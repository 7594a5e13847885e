"""Each metric, each kind of query, and filters, in batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from tools.benchmark import peers
from tools.benchmark.race import Contender, race
from tools.benchmark.results import NO_SLOWER, NO_TARGET, Row, Target
from tools.benchmark.run import Run, searcher
from tools.benchmark.workload import Workload

METRICS = {
    "elnino": ("sqeuclidean", "seuclidean", "manhattan", "chebyshev", "cosine", "inner_product"),
    "cities": ("haversine",),
    "sift": ("sqeuclidean", "seuclidean", "manhattan", "chebyshev"),
    "glosses": ("cosine", "inner_product", "hamming"),
}
METRIC_ROWS = 250_000
# Joins and graphs compare every row with every other, and so does the brute force that checks them.
PAIR_ROWS = {"elnino": 50_000, "cities": 50_000, "sift": 30_000, "glosses": 20_000}
SHARES = {0.001: Target(1, 2), 0.1: Target(2, 4), 0.9: Target(2)}
HITS = 100


def _target(work: Workload) -> Target:
    return NO_SLOWER if work.rows.shape[1] <= 3 or work.metric == "hamming" else Target(2)


def metric_workload(run: Run, name: str, metric: str) -> Workload:
    data = run.load(name)
    if metric == "hamming":
        data = np.packbits(data > 0, axis=1)
    work = run.workload(data if metric in ("hamming", "haversine") else data.astype(np.float32), metric)
    return work.sample(METRIC_ROWS) if len(work.rows) > METRIC_ROWS else work


def metrics(run: Run) -> None:
    threads = run.most_threads
    for name in run.chosen(*METRICS):
        for metric in METRICS[name]:
            with run.case(case := f"{name}, {metric}"), run.temporary():
                work = metric_workload(run, name, metric)
                ours = searcher(run.index(work), work, threads)
                outcome = race([ours], peers.nearest(run, work, threads), work.queries, threads)
                run.add(outcome.row(case, _target(work)))


def _radius(run: Run, name: str, case: str, counting: bool = False) -> Row:
    work, threads = run.data(name), run.most_threads
    index, radius = run.index(work), work.typical_radius(10)
    ours = Contender(
        "nearpage",
        partial(index.count_radius if counting else index.search_radius, radius=radius, threads=threads),
        partial(work.check_counts if counting else work.check_within, radius=radius),
    )
    theirs = peers.within(run, work, threads, radius, counting)
    return race([ours], theirs, work.queries, threads).row(case, _target(work))


def own_rows(run: Run, name: str) -> Workload:
    """A sample whose queries are its rows."""

    def make() -> Workload:
        work = run.data(name).sample(run.size(PAIR_ROWS[name], quick=1500))
        return replace(work, queries=work.rows)

    return run.once((name, "own rows"), make)


def _join(run: Run, name: str, case: str) -> Row:
    work, threads = own_rows(run, name), run.most_threads
    index, radius = run.index(work), float(np.quantile(work.nearest(11)[:, -1], 0.1)) * (1 + 1e-6)
    check = partial(work.check_join, radius=radius)
    ours = Contender("nearpage", lambda _: list(index.join(radius, threads=threads)), check, divisible=False)
    theirs = peers.within(run, work, threads, radius)
    if work.rows.shape[1] <= peers.MOST_TREE_DIMENSIONS:
        pairs = partial(peers.scipy_tree(run, work).query_pairs, radius, output_type="ndarray")
        theirs.append(Contender("cKDTree.query_pairs", lambda _: pairs(), divisible=False))
    return race([ours], theirs, work.queries, threads).row(case, _target(work))


def _graph(run: Run, name: str, case: str) -> Row:
    work, threads = own_rows(run, name), run.most_threads
    index, check = run.index(work), partial(work.check_graph, k=10)
    ours = Contender("nearpage", lambda _: index.knn_graph(10, threads=threads), check, divisible=False)
    return race([ours], peers.nearest(run, work, threads, 11), work.queries, threads).row(case, _target(work))


def _iterator(run: Run, name: str, case: str) -> Row:
    """No peer has one, so they are told in advance how many rows will be wanted."""
    work = run.data(name)
    index, first = run.index(work), replace(work, queries=work.queries[:200])

    def check(answers: Sequence[Any]) -> None:
        hits = np.array(answers)
        first.check_nearest([(hits[..., 0], hits[..., 1].astype(np.int64))], HITS)

    ours = Contender("nearpage", lambda query: list(islice(index.nearest(query), HITS)), check)
    return race([ours], peers.nearest(run, work, 1, HITS), first.queries, 1, batch=1).row(case, NO_TARGET)


KINDS: dict[str, Callable[[Run, str, str], Row]] = {
    "radius": _radius,
    "count": partial(_radius, counting=True),
    "join": _join,
    "graph": _graph,
    f"first {HITS} of `nearest`": _iterator,
}


def kinds(run: Run) -> None:
    for name in run.chosen(*PAIR_ROWS):
        for kind, measure in KINDS.items():
            with run.case(case := f"{name}, {kind}"):
                run.add(measure(run, name, case))


def filtered_peers(run: Run, work: Workload, mask: np.ndarray, threads: int) -> Iterator[Contender]:
    """They get the mask for nothing. Some skip rows by it; others index the matching rows in each call."""
    wanted, is_narrow = np.flatnonzero(mask), work.rows.shape[1] <= peers.MOST_TREE_DIMENSIONS

    def gathering(name: str, search: Callable[[np.ndarray, np.ndarray], Any]) -> Contender:
        def call(_: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            distances, places = search(work.rows[wanted], work.queries)
            return distances, wanted[places]

        return Contender(f"{name} on the matching rows", call, divisible=False)

    if faiss := peers.optional("faiss"):
        selector = faiss.IDSelectorBitmap(np.packbits(mask, bitorder="little"))
        for peer in peers.faiss_peers(run, work, params=faiss.SearchParameters(sel=selector)):
            if peer.fair_batch == peers.THREAD_BATCH:  # with a selector, Faiss multiplies no matrices
                yield peers.contender(peer, work, peer.nearest, 10)
        yield gathering(
            "Faiss Flat (BLAS)",
            lambda rows, queries: peers.with_products(True, faiss.knn, queries, rows, 10),
        )
    if is_narrow:
        yield gathering("cKDTree", lambda rows, queries: cKDTree(rows).query(queries, 10, workers=threads))
    if is_narrow and (pykdtree := peers.optional("pykdtree.kdtree")):
        yield gathering("pykdtree", lambda rows, queries: pykdtree.KDTree(rows).query(queries, 10))


def filter_column(work: Workload) -> np.ndarray:
    """Uniform on 0 to 1, and unrelated to the rows."""
    return np.random.default_rng(2).permutation(len(work.rows)) / len(work.rows)


def filters(run: Run) -> None:
    threads = run.most_threads
    for name in run.chosen("elnino", "sift", "glosses"):
        for share in SHARES:
            with run.case(case := f"{name}, {share * 100:g}% pass"):
                work = run.data(name)
                column, limit = filter_column(work), max(share, 10 / len(work.rows))
                index, mask = run.index(work, attributes={"draw": column}), column < limit
                ours = searcher(index, work.where(mask), threads, where=f"draw < {limit!r}::double")
                outcome = race([ours], list(filtered_peers(run, work, mask, threads)), work.queries, threads)
                run.add(outcome.row(case, SHARES[share]))
