"""The handle and its results."""

import multiprocessing
import pickle
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import engine
from engine import pairs
from engine.settings import STORED_TYPES
from tests.checks import assert_same, joined
from tests.systems import posix_only


@pytest.fixture
def named(build):
    return build([[0.0], [1], [5]], ids=[10, 20, 30], keys=["a", "<b>", "c"], attributes={"year": [7, 8, 9]})


@pytest.mark.parametrize("dtype", STORED_TYPES)
def test_rows_come_back_bit_for_bit(build, rng, dtype):
    rows = rng.integers(256, size=(400, 56), dtype=np.uint8).view(dtype)
    if rows.dtype.kind == "f":
        rows[~(np.abs(rows) < min(float(np.finfo(dtype).max), 1e150))] = -0.0
    index, ids = build(rows), rng.integers(400, size=900)
    assert index.get(ids).dtype == index.info.dtype == dtype
    assert index.get(ids).tobytes() == rows[ids].tobytes()


def test_info(build, rng):
    index = build(rng.normal(size=(500, 6)), dtype="float32", tree="vptree", metric="cosine", block_size=1024)
    expected = {"rows": 500, "dimensions": 6, "dtype": "float32", "metric": "cosine", "tree": "vptree"}
    assert index.info.to_dict().items() >= (expected | {"block_size": 1024, "page_size": 42}).items()
    on_disk = sum(path.stat().st_size for path in index.path.rglob("*") if path.is_file())
    assert 500 * 24 < index.info.bytes <= on_disk
    assert "500 × 6 float32" in repr(index)


def test_a_search_result(named):
    result = named.search([[1], [9]], 2, max_distance=4)
    assert_same(result, ([[0, 1], [4, np.inf]], [[20, 10], [30, -1]]))
    assert (result.distances.dtype, result.ids.dtype) == (np.float64, np.int64)
    assert result.counts.tolist() == [2, 1] and result.exact.tolist() == [True, True]
    assert result.keys.tolist() == [["<b>", "a"], ["c", None]]
    assert result.to_arrow().to_pydict() == {
        "query": [0, 0, 1],
        "rank": [0, 1, 0],
        "id": [20, 10, 30],
        "distance": [0, 1, 4],
        "key": ["<b>", "a", "c"],
        "year": [8, 7, 9],
    }
    assert "&lt;b&gt;" in result._repr_html_() and "<b>" not in result._repr_html_()


def test_a_radius_result(named):
    hits = named.search_radius([[1], [3], [5]], [1, 1, 4])
    assert hits.offsets.tolist() == [0, 2, 2, 4] and len(hits) == 3
    assert [ids.tolist() for _, ids in hits.per_query()] == [[20, 10], [], [30, 20]]
    assert_same(hits[-1], ([0, 4], [30, 20]))
    assert hits.keys.tolist() == ["<b>", "a", "c", "<b>"]
    assert hits.to_arrow()["query"].to_pylist() == [0, 0, 2, 2]
    with pytest.raises(IndexError):
        hits[3]
    with pytest.raises(TypeError, match="per_query"):
        list(hits)


def test_a_graph_result(named):
    graph = named.knn_graph(3)
    assert graph.query_ids.tolist() == [10, 20, 30] and graph.counts.tolist() == [2, 2, 2]
    assert graph.ids.tolist() == [[20, 30, -1], [10, 30, -1], [20, 10, -1]]
    assert graph.keys[2].tolist() == ["<b>", "a", None]
    assert graph.to_arrow()["query"].to_pylist() == [10, 10, 20, 20, 30, 30]


def test_looking_rows_up(named):
    assert named.ids_of(["c", "a"]).tolist() == [30, 10]
    assert named.attributes([30, 10])["year"].to_pylist() == [9, 7]


def test_the_smaller_index_of_a_join_asks_and_its_pairs_come_in_bounded_chunks(build, monkeypatch):
    monkeypatch.setattr(pairs, "PAIRS_AT_ONCE", 100)
    small = build([[0.0], [-5.0]], ids=[7, 8])
    with engine.open(build(np.arange(700.0)[:, None]).path, writable=True) as big:
        big.add(np.arange(700.0, 750.0)[:, None])
        chunks = list(big.join(np.inf, small))
        assert not small.io.pages and max(len(left) for left, _, _ in chunks) <= 200
        left, right, distances = joined(chunks)
        assert_array_equal((left, right), (np.arange(750).repeat(2), [7, 8] * 750))
        assert_array_equal(distances, left + 5 * (right - 7))
        assert_array_equal(joined(big.join(np.inf))[:2], np.triu_indices(750, 1))


def test_joins_and_graphs_come_in_bounded_chunks(build, monkeypatch):
    monkeypatch.setattr(pairs, "PAIRS_AT_ONCE", 1000)
    index = build(np.arange(500.0)[:, None])
    chunks = list(index.join(np.inf))
    assert max(len(left) for left, _, _ in chunks) <= 2000
    left, right, distances = joined(chunks)
    assert_array_equal((left, right), np.triu_indices(500, 1))
    assert_array_equal(distances, right - left)
    pieces, whole = list(index.knn_graph_chunks(9)), index.knn_graph(9)
    assert sorted(np.concatenate([piece.query_ids for piece in pieces])) == list(range(500))
    for piece in pieces:
        assert piece.ids.size <= 1000
        assert_array_equal(piece.ids, whole.ids[piece.query_ids])


def test_results_outlive_the_index_and_later_queries(named):
    result, hits, rows = named.search([0], 2), named.search_radius([0], 1), named.get([20])
    named.search([5], 2), named.search_radius([5], 4)
    named.close()
    shutil.rmtree(named.path)
    for each in (result, pickle.loads(pickle.dumps(result))):
        assert each.ids.tolist() == [[10, 20]] and each.to_arrow()["key"].to_pylist() == ["a", "<b>"]
    assert hits.ids.tolist() == [10, 20] and rows.tolist() == [[1]]
    with pytest.raises(engine.ClosedIndexError):
        named.search([0])


def test_iterators_keep_their_snapshot(build):
    with engine.open(build(np.arange(300.0)[:, None]).path, writable=True) as index:
        query = np.zeros(1)
        nearest, chunks = index.nearest(query), index.join(1)
        query[0] = 299
        index.delete(range(100, 200))
        index.compact()
        assert [row for _, row in nearest] == list(range(300))
        assert len(joined(chunks)[0]) == 299


def test_an_allow_list_may_change_between_calls(named):
    allow = np.array([10])
    assert named.search([0], 1, allow=allow).ids.tolist() == [[10]]
    allow[0] = 30
    assert named.search([0], 1, allow=allow).ids.tolist() == [[30]]


@pytest.mark.parametrize("form", [np.array, iter])
def test_the_lazy_iterator_reads_its_allow_list_once(build, form):
    allow = form(range(0, 300, 2))
    try:
        nearest = build(np.arange(300.0)[:, None]).nearest([0], allow=allow)
    except engine.InvalidInputError:
        assert form is iter
        return
    if form is np.array:
        allow += 1
    assert [row for _, row in nearest] == list(range(0, 300, 2))


def test_a_folder_can_be_moved(named, tmp_path):
    named.close()
    with engine.open(str(named.path.rename(tmp_path / "another name"))) as index:
        assert index.search([4], 1).keys.tolist() == [["c"]]


def test_threads_share_one_handle(audit):
    def work(number):
        k = (1, 7, 70)[number % 3]
        distances, ids = audit.truth.nearest(k)
        assert_same(index.search(audit.queries[:7], k), (distances[:7], ids[:7]))
        assert_same(index.search(audit.queries[4], k), (distances[4:5], ids[4:5]))
        radii = distances[:7, -1]
        assert_array_equal(index.search_radius(audit.queries[:7], radii).ids[:k], ids[0])
        if number % 10 == 0:
            index.evict()

    with engine.open(audit.index.path) as index, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(30)))
        assert index.io.queries == 30 * 15


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(audits):
    audit = audits("fine", "ctree")

    def search():
        assert_same(audit.index.search(audit.queries, 5, threads=2), audit.truth.nearest(5))

    search()
    child = multiprocessing.get_context("fork").Process(target=search, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_querying_a_plain_index_imports_no_heavy_library(audits):
    script = """
import sys, numpy, engine
index = engine.open(sys.argv[1])
index.search(numpy.zeros((2, 3))), index.search_radius([0, 0, 0], 1), index.get([0]), index.info
print(sorted({"sklearn", "scipy.linalg", "scipy.sparse", "pyarrow", "duckdb"} & set(sys.modules)))
"""
    command = [sys.executable, "-c", script, audits("grid", "ctree").index.path]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True) == "[]\n"


def test_a_repeated_single_query_is_answered_and_checked_as_the_first(build):
    rows = np.asfortranarray(np.arange(600.0).reshape(-1, 2))
    index = build(rows)
    results = [index.search(query, 2) for query in (rows[5].copy(), rows[0].copy(), rows[299], rows[7:9])]
    assert [each.ids.tolist() for each in results] == [[[5, 4]], [[0, 1]], [[299, 298]], [[7, 6], [8, 7]]]
    again = pickle.loads(pickle.dumps(results[1]))
    assert (again.counts, again.exact, again.io.leaf_pages, index.io.queries) == ([2], [True], [1], 5)
    assert index.search(np.zeros(2), 2, allow=[9]).ids.tolist() == [[9, -1]]
    for query, threads, message in (
        ([np.nan, 0], None, "NaN|nan"),
        ([0.0], 1, "2"),
        ([0.0, 0], 0, "threads"),
    ):
        with pytest.raises(engine.InvalidInputError, match=message):
            index.search(np.array(query), 2, threads=threads)


def test_workspaces_outlive_small_changes_and_hold_no_file(build, rng):
    rows = rng.normal(size=(900, 3))
    with engine.open(build(rows[:500], block_size=512).path, writable=True) as index:
        replaced = weakref.ref(index.snapshot.stored[0].segment)
        for end in range(550, 901, 50):
            index.add(rows[end - 50 : end])
            expected = np.linalg.norm(rows[:end] - rows[-60:, None], axis=2).argsort()[:, :3]
            assert index.search(rows[-1], 3).ids.tolist() == expected[-1:].tolist()
            assert index.search(rows[-60:], 3).ids.tolist() == expected.tolist()
        index.compact()
        assert replaced() is None
