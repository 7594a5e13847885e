"""Each mistake gets a typed error that names its cause, and leaves nothing behind."""

import numpy as np
import pytest

import engine
from engine.planning import plan, radius

ROWS = np.arange(1.0, 13).reshape(4, 3)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([[1, 2], [3, np.nan]], {}, "row 1"),
        ([[1, 2], [3, 1e200]], {}, "row 1"),
        ([[1, 2], [3]], {}, "row|length|shape"),
        (np.ones((2, 0)), {}, "column|dimension"),
        (np.ones((1, 65_537)), {}, "65,?536"),
        (np.ones((2, 2), complex), {}, "complex"),
        (np.array([[2**53 + 1]]), {}, "row 0"),
        ([np.ones((2, 2)), np.ones((2, 3))], {}, "column|dimension"),
        (None, {}, "None"),
        (ROWS, {"tree": "kd"}, "tree must be one of ctree, vptree"),
        (ROWS, {"metric": "l2"}, "metric must be one of"),
        (ROWS, {"clustering": 5}, "clustering"),
        (ROWS, {"dtype": "int32"}, "int32"),
        (ROWS * 100, {"dtype": "int8"}, "row 0"),
        (ROWS, {"block_size": 1000}, "multiple of 512"),
        (ROWS, {"block_size": 0}, "block_size"),
        (ROWS, {"block_size": 2**40}, "block_size"),
        (ROWS, {"block_size": "large"}, "block_size"),
        (np.ones((2, 100)), {"block_size": 512}, "smaller than one row.*1024"),
        (ROWS, {"memory": 10}, "memory"),
        (ROWS, {"memory": "lots"}, "memory"),
        (ROWS, {"threads": 0}, "threads"),
        (ROWS, {"seed": -1}, "seed"),
        (ROWS, {"progress": "yes"}, "progress"),
        (ROWS, {"ids": [1, 2, 3]}, "ids"),
        (ROWS, {"ids": [1, 2, 3, -4]}, "-4"),
        (ROWS, {"ids": [1, 2, 3, 4.5]}, "id"),
        (ROWS, {"ids": [1, 77, 3, 77]}, "77"),
        (ROWS, {"keys": ["a", "twice", "c", "twice"]}, "twice"),
        (ROWS, {"attributes": {"year": [1]}}, "attributes|year"),
        ([[1, 1], [0, 0]], {"metric": "cosine"}, "row 1 is a zero vector"),
        (ROWS, {"metric": "haversine"}, "two columns"),
        ([[0, 0], [10, 400]], {"metric": "haversine"}, "row 1 has longitude"),
        (ROWS, {"metric": "hamming"}, "packbits"),
        (ROWS, {"scales": [1, 1, 1]}, "seuclidean"),
        (ROWS, {"metric": "seuclidean", "scales": [1, 0, 1]}, "scales"),
        (ROWS, {"metric": "seuclidean", "scales": [1, 1]}, "scales"),
        (ROWS, {"metric": "seuclidean", "scales": [1, [1, 2], 1]}, "scales"),
    ],
)
def test_building(tmp_path, rows, options, cause):
    with pytest.raises(engine.InvalidInputError, match=cause):
        engine.build(tmp_path / "rows.idx", rows, **options)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return engine.build(tmp_path_factory.mktemp("bad") / "rows.idx", ROWS, attributes={"year": [1, 2, 3, 4]})


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("search", {"queries": np.ones(4)}, "3"),
        ("search", {"queries": np.ones((3, 1))}, "3"),
        ("search", {"queries": np.ones((2, 2, 2))}, "shape|dimensions"),
        ("search", {"queries": np.array([1, 2, 1e200])}, "row 0"),
        ("search", {"queries": np.ma.masked_equal([1.0, 2, 3], 2)}, "row 0|mask"),
        ("search", {"queries": None}, "None"),
        *(("search", {"k": k}, "k must") for k in (0, -1, 2.0, True, "3", None, [3])),
        *(("search", {"max_pages": pages}, "max_pages") for pages in (0, 2.5, "9")),
        *(("search", {"eps": eps}, "eps") for eps in (-0.1, np.nan, np.inf, "0", None)),
        *(("search", {"max_distance": each}, "max_distance") for each in (-1, np.nan, "1", [1, 2])),
        *(("search", {"threads": threads}, "threads") for threads in (0, -1, 1.5, "2")),
        ("search", {"strategy": "fast"}, "best-first"),
        ("search", {"where": "colour = 1"}, "colour"),
        ("search", {"where": 5}, "where"),
        ("search", {"where": ["year = 1"]}, "where"),
        ("search", {"allow": ["a"]}, "allow|id"),
        ("search", {"allow": [True, False, True, False]}, "allow|id"),
        *(
            (method, {"radius": radius}, "radius")
            for method in ("search_radius", "count_radius", "join")
            for radius in (-1, np.nan, None, "1", [1, 2], [1, [2, 3]])
        ),
        ("search_radius", {"queries": ROWS, "radius": [1, 1, -1, 1]}, "query row 2"),
        ("nearest", {"query": ROWS}, "one query"),
        ("nearest", {"where": "colour = 1"}, "colour"),
        ("join", {"radius": 1, "other": "other.idx"}, "engine.open"),
        ("knn_graph", {"k": 0}, "k must"),
        ("get", {"ids": [1, 99]}, "99"),
    ],
)
def test_querying(index, method, arguments, cause):
    usual = {"search": "queries", "search_radius": "queries", "count_radius": "queries", "nearest": "query"}
    index.search(ROWS[0], 2)  # a plan that is kept must not let a look-alike through
    with pytest.raises(engine.InvalidInputError, match=cause):
        getattr(index, method)(**({usual[method]: ROWS[0]} if method in usual else {}) | arguments)
    assert index.search(ROWS[1], 1).ids.tolist() == [[1]]


@pytest.mark.parametrize(
    ("metric", "query", "cause"),
    [
        ("cosine", [0.0, 0], "zero vector"),
        ("haversine", [91.0, 0], "latitude"),
        ("hamming", [0.5, 0], "packbits"),
        ("hamming", [256.0, 0], "packbits"),
    ],
)
def test_a_query_that_the_metric_cannot_measure(build, metric, query, cause):
    with pytest.raises(engine.InvalidInputError, match=f"row 0 .*{cause}"):
        build(np.ones((3, 2), np.uint8), metric=metric).search(np.array(query))


def test_joining_indexes_that_do_not_match(build):
    standardized = build(ROWS, metric="seuclidean")
    for other, cause in (
        (build(ROWS[:, :2], metric="seuclidean"), "dimensions"),
        (build(ROWS), "metric"),
        (build(2 * ROWS, metric="seuclidean"), "scales"),
    ):
        with pytest.raises(engine.InvalidInputError, match=cause):
            standardized.join(1, other)


def test_a_result_too_large_for_memory(build, monkeypatch):
    rows = np.arange(3000.0)[:, None]
    index = build(rows)
    for ask in (lambda: index.search(rows, 10**12), lambda: index.knn_graph(10**12)):
        with pytest.raises(engine.ResultTooLargeError):
            ask()
    monkeypatch.setattr(plan, "MOST_HITS", 100_000)
    with pytest.raises(engine.ResultTooLargeError, match=r"9,000,000 hits.*count_radius"):
        index.search_radius(rows, np.inf)
    assert len(index.search_radius(rows, 1).ids) == 8998


@pytest.mark.parametrize("columns", [2, 40])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_radius_result_far_too_large_is_refused_from_a_sample(build, monkeypatch, rng, columns, threads):
    """Counting these four billion hits would take minutes."""
    rows = rng.normal(size=(20_000, columns))
    monkeypatch.setattr(plan, "MOST_HITS", 10**8)
    with pytest.raises(engine.ResultTooLargeError, match="about 4,000,000,000 hits"):
        build(rows).search_radius(np.tile(rows, (10, 1)), np.inf, threads=threads)


@pytest.mark.parametrize("heavy", [slice(0, 30), slice(1500, 1530), slice(2970, 3000)])
def test_a_radius_result_that_fits_is_not_refused_for_some_heavy_queries(build, monkeypatch, heavy):
    rows, radii = np.arange(3000.0)[:, None], np.zeros(3000)
    radii[heavy] = np.inf
    monkeypatch.setattr(plan, "MOST_HITS", 100_000)
    monkeypatch.setattr(radius, "_HITS_BEFORE_ESTIMATING", 10_000)
    index = build(rows)
    hits = index.search_radius(rows, radii, threads=2)
    assert hits.counts.tolist() == np.where(radii > 0, 3000, 1).tolist()
    assert (index.io.queries, index.io.pages) == (3000, hits.io.pages.sum())


def test_paths(tmp_path, index):
    for ask in (engine.open, engine.verify):
        with pytest.raises(FileNotFoundError):
            ask(tmp_path / "missing")
    with pytest.raises(engine.NotAnIndexError):
        engine.open(tmp_path)
    with pytest.raises(FileExistsError):
        engine.build(index.path, ROWS)
