"""The exact peers that search in memory. One that is not installed is left out."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors

from tools.benchmark.race import Contender
from tools.benchmark.run import Run
from tools.benchmark.truth import MINKOWSKI_P, PERIOD
from tools.benchmark.workload import Workload
from tools.datasets import appearing

# Beyond this, a k-d tree takes long to build and loses to a scan under the Euclidean metric.
MOST_TREE_DIMENSIONS = 64
MOST_PANORAMA_ROWS = 2_000_000
PANORAMA_LEVELS, PANORAMA_BLOCK = 8, 512
# Matrix products gain from a batch up to their block of 4,096 queries. Other peers take each query alone.
PRODUCT_BATCH, JOB_BATCH, THREAD_BATCH = 4096, 512, 32
_MINKOWSKI = {"manhattan": 1.0, "chebyshev": np.inf, "minkowski": MINKOWSKI_P}
_OF_BITS = ("hamming", "jaccard")
_MAPPED = ("cosine", "correlation", "seuclidean", "mahalanobis", "haversine")

Query = Callable[[np.ndarray, Any], Any]


class Peer(NamedTuple):
    """Each function takes queries, and k or a radius. `nearest` gives (distances, ids)."""

    name: str
    fair_batch: int
    nearest: Query
    within: Query | None = None
    counts: Query | None = None
    greatest_k: float = np.inf


@cache
def optional(module: str) -> Any:
    return import_module(module) if find_spec(module.partition(".")[0]) else None


def faiss_file(work: Workload, kind: str, make: Callable[[], Any]) -> str:
    """A Faiss index of the workload's rows, kept on disk between runs."""
    faiss = optional("faiss")
    path = work.cache / "peers" / f"{work.key}-{kind}-{faiss.__version__}.faiss"
    if not path.exists():
        with appearing(path) as unfinished:
            faiss.write_index(make(), str(unfinished))
    return str(path)


def faiss_index(rows: np.ndarray, recipe: str, metric: str = "euclidean", train_on_every: int = 1) -> Any:
    faiss = optional("faiss")
    codes = {
        "manhattan": faiss.METRIC_L1,
        "chebyshev": faiss.METRIC_Linf,
        "inner_product": faiss.METRIC_INNER_PRODUCT,
        "cosine": faiss.METRIC_INNER_PRODUCT,
        "correlation": faiss.METRIC_INNER_PRODUCT,
        "minkowski": faiss.METRIC_Lp,
    }
    index = faiss.index_factory(rows.shape[1], recipe, codes.get(metric, faiss.METRIC_L2))
    index.metric_arg = MINKOWSKI_P
    index.train(rows[::train_on_every])
    index.add(rows)
    return index


def points_of(run: Run, work: Workload) -> np.ndarray:
    """The rows as the peers take them: float32, and mapped so that the metric is one that they have."""
    return run.once((work.key, "points"), lambda: work.space.mapped(work.rows).astype(np.float32, copy=False))


def with_products(products: bool, search: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Faiss scans or multiplies matrices, by the size of the batch. Here both ways race at every size."""
    settings = optional("faiss").cvar
    default = settings.distance_compute_blas_threshold
    settings.distance_compute_blas_threshold = 0 if products else 2**31 - 1
    try:
        return search(*arguments, **options)
    finally:
        settings.distance_compute_blas_threshold = default


def flat_peer(index: Any, products: bool, **options: Any) -> Peer:
    name, batch = ("Faiss Flat (BLAS)", PRODUCT_BATCH) if products else ("Faiss Flat", THREAD_BATCH)
    return Peer(
        name,
        batch,
        partial(with_products, products, index.search, **options),
        lambda queries, radius: with_products(products, index.range_search, queries, radius**2, **options),
    )


def faiss_peers(run: Run, work: Workload, **options: Any) -> Iterator[Peer]:
    if (faiss := optional("faiss")) is None:
        return
    points = points_of(run, work)
    rows, width = points.shape
    flat = run.once((work.key, "flat"), lambda: faiss_index(points, "Flat", work.metric))
    yield flat_peer(flat, False, **options)
    if work.metric in _MINKOWSKI:
        return
    yield flat_peer(flat, True, **options)
    # Its rotation centres the rows, which keeps differences and not inner products.
    if work.metric != "inner_product" and 2 * PANORAMA_LEVELS <= width < rows <= MOST_PANORAMA_ROWS:
        recipe = f"PCA{width},FlatL2Panorama{PANORAMA_LEVELS}_{PANORAMA_BLOCK}"
        file = faiss_file(work, "panorama", lambda: faiss_index(points, recipe))
        index = run.once(file, lambda: faiss.read_index(file))
        yield Peer(
            "Faiss Panorama",
            THREAD_BATCH,
            lambda queries, k: index.search(queries, k, **options),
            lambda queries, radius: index.range_search(queries, radius**2, **options),
            greatest_k=PANORAMA_BLOCK,
        )


def scipy_tree(run: Run, work: Workload) -> Any:
    box = PERIOD if work.metric == "periodic" else None
    return run.once((work.key, "cKDTree"), lambda: cKDTree(points_of(run, work), boxsize=box))


def scipy_peer(run: Run, work: Workload, threads: int) -> Peer:
    tree, p = scipy_tree(run, work), _MINKOWSKI.get(work.metric, 2.0)

    def workers(queries: np.ndarray) -> int:
        """It starts its threads anew in every call, which a few queries do not repay."""
        return threads if len(queries) >= THREAD_BATCH else 1

    return Peer(
        "cKDTree",
        THREAD_BATCH,
        lambda queries, k: tree.query(queries, k, p=p, workers=workers(queries)),
        lambda queries, radius: tree.query_ball_point(queries, radius, p, workers=workers(queries)),
        lambda queries, radius: tree.query_ball_point(
            queries, radius, p, workers=workers(queries), return_length=True
        ),
    )


def napf_peer(run: Run, work: Workload, threads: int) -> Peer:
    """nanoflann. Like SciPy's tree, it starts its threads anew in every call."""
    norm = int(_MINKOWSKI.get(work.metric, 2))
    search = run.once((work.key, "napf"), lambda: optional("napf").KDT(points_of(run, work), norm)).knn_search
    if threads == 1:
        return Peer("napf", THREAD_BATCH, search)
    return Peer(
        "napf",
        THREAD_BATCH,
        lambda queries, k: search(queries, k, threads if len(queries) >= THREAD_BATCH else 1),
    )


def sklearn_peer(run: Run, work: Workload, threads: int, algorithm: str = "auto") -> Peer:
    points = points_of(run, work)
    metric = work.metric if work.metric in _MINKOWSKI else "euclidean"
    model = NearestNeighbors(algorithm=algorithm, metric=metric, p=MINKOWSKI_P)
    model = run.once((work.key, "scikit-learn", algorithm), lambda: model.fit(points))
    threaded = copy(model).set_params(n_jobs=threads)

    def suited(queries: np.ndarray) -> Any:
        """Sharing a tree's queries among jobs costs about 10 ms a call."""
        return threaded if len(queries) >= JOB_BATCH else model

    is_tree = algorithm == "ball_tree"
    name, batch = ("BallTree", JOB_BATCH) if is_tree else ("scikit-learn", PRODUCT_BATCH)
    return Peer(
        name,
        batch,
        lambda queries, k: suited(queries).kneighbors(queries, k),
        lambda queries, radius: suited(queries).radius_neighbors(queries, radius),
    )


def _hamming_peers(run: Run, work: Workload) -> Iterator[Peer]:
    if faiss := optional("faiss"):
        index = faiss.IndexBinaryFlat(8 * work.rows.shape[1])
        index.add(work.rows)
        yield Peer("Faiss BinaryFlat", PRODUCT_BATCH, index.search)


def _jaccard_peers(work: Workload, threads: int) -> Iterator[Peer]:
    """FPSim2's compiled search, without the Python around it, and with the queries shared among threads."""
    if (library := optional("FPSim2.FPSim2lib")) is None:
        return

    def records(rows: np.ndarray) -> np.ndarray:
        words = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 8))).view(np.uint64)
        numbers = np.arange(len(rows), dtype=np.uint64)
        return np.column_stack([numbers, words, np.bitwise_count(words).sum(axis=1, dtype=np.uint64)])

    table, tanimoto = records(work.rows), optional("FPSim2.io.chem").METRICS["tanimoto"]
    table = table[np.argsort(table[:, -1])]

    def search(queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        def top(query: np.ndarray) -> Any:
            return library.GenericSearch(query, table, 0.0, k, tanimoto, 0, len(table))

        with ThreadPoolExecutor(threads) as pool:
            hits = np.stack(list(pool.map(top, records(queries))))
        return 1 - hits["coeff"], hits["mol_id"]

    yield Peer("FPSim2", THREAD_BATCH, search)


def all_peers(run: Run, work: Workload, threads: int) -> Iterator[Peer]:
    if work.metric == "periodic":
        yield scipy_peer(run, work, threads)
        return
    if work.metric == "jaccard":
        yield from _jaccard_peers(work, threads)
        return
    if work.metric == "hamming":
        yield from _hamming_peers(run, work)
        return
    yield from faiss_peers(run, work)
    if work.metric == "inner_product":
        return
    yield sklearn_peer(run, work, threads)
    points = points_of(run, work)
    is_narrow = points.shape[1] <= MOST_TREE_DIMENSIONS
    if is_narrow or work.metric in _MINKOWSKI:
        yield scipy_peer(run, work, threads)
    if is_narrow and work.metric not in _MINKOWSKI and (pykdtree := optional("pykdtree.kdtree")):
        tree = run.once((work.key, "pykdtree"), lambda: pykdtree.KDTree(points))
        yield Peer("pykdtree", THREAD_BATCH, tree.query)
    if is_narrow and work.metric not in ("chebyshev", "minkowski") and optional("napf"):
        yield napf_peer(run, work, threads)


def contender(peer: Peer, work: Workload, ask: Query, argument: Any) -> Contender:
    """Queries that the peer cannot take as they are are converted inside its time."""
    if work.metric in _MAPPED or (work.metric not in _OF_BITS and work.queries.dtype != np.float32):
        mapped = work.space.mapped
        return Contender(
            peer.name,
            lambda queries: ask(mapped(queries).astype(np.float32, copy=False), argument),
            fair_batch=peer.fair_batch,
        )
    return Contender(peer.name, lambda queries: ask(queries, argument), fair_batch=peer.fair_batch)


def nearest(run: Run, work: Workload, threads: int, k: int = 10) -> list[Contender]:
    return [
        contender(peer, work, peer.nearest, k)
        for peer in all_peers(run, work, threads)
        if k <= peer.greatest_k
    ]


def within(run: Run, work: Workload, threads: int, radius: float, counting: bool = False) -> list[Contender]:
    """For the Euclidean metric. A peer that cannot count lists the rows."""
    return [
        contender(peer, work, peer.counts if counting and peer.counts else peer.within, radius)
        for peer in all_peers(run, work, threads)
        if peer.within
    ]
