"""`explain`, the command line, the estimators and shards."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import engine
from engine.cli import main
from tests.recall.embeddings import ROWS, Stream, recalls, true_ids


def test_explain_shows_where_a_query_stopped(data, index):
    query = data.queries[-1]
    before = index.explain(query, recall=0.8)
    assert "still learning" in str(before)
    Stream(index.search, data.queries[:400], recall=0.8)
    after = index.explain(query, recall=0.8)
    assert "stopped at the nearest runs" in str(after) and after.stop in after._repr_html_()
    assert after.levels[0].rows_left < before.levels[0].rows_left / 2
    assert "as quick" in index.explain(query, recall=0.8, where="topic = 1").stop
    assert not index.explain(query).stop
    with pytest.raises(engine.InvalidInputError, match="radius"):
        index.explain(query, radius=1, recall=0.8)


def test_the_command_line(data, tmp_path, capsys):
    queries, hits, path = str(tmp_path / "queries.npy"), str(tmp_path / "hits.npz"), str(data.path)
    np.save(queries, data.queries)
    assert main(["query", path, queries, "--recall", "0.9", "--output", hits]) == 0
    assert "at an estimated recall of 0.9" in capsys.readouterr().err
    assert 0.9 <= recalls(np.load(hits)["ids"], data.true[:, :10]).mean() < 1
    assert main(["explain", path, queries, "--recall", "0.9"]) == 0
    assert "stopped at the nearest runs" in capsys.readouterr().out
    for words, cause in (
        (["query", path, queries, "--recall", "0.9", "--radius", "1"], "--recall"),
        (["query", path, queries, "--recall", "95"], "at most 1"),
        (["explain", path, "--id", "3", "--recall", "0.9"], "file of queries"),
        (["graph", path, "--recall", "0"], "above 0"),
        (["join", path, "--radius", "1", "--recall", "0"], "above 0"),
    ):
        assert main(words) != 0
        assert cause in capsys.readouterr().err


def test_the_estimators(data):
    from sklearn.base import clone

    from engine.sklearn import NearestNeighbors

    model = clone(NearestNeighbors(n_neighbors=10, recall=0.8)).fit(data.rows)
    assert 0.8 <= recalls(model.kneighbors(data.queries)[1], data.true[:, :10]).mean() < 1
    with pytest.raises(ValueError, match="recall"):
        NearestNeighbors(recall=2).fit(data.rows[:20])


def test_shards_keep_one_recall_together(data, tmp_path):
    from engine import distributed

    dask = pytest.importorskip("distributed")
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": 0,
        "local_directory": str(tmp_path),
    }
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = dask.LocalCluster(n_workers=1, threads_per_worker=1, scheduler_kwargs=no_dashboard, **local)
    with cluster, dask.Client(cluster, set_as_default=False) as client:
        pq.write_table(pa.table({"vector": list(data.rows), "topic": data.topics}), tmp_path / "rows.parquet")
        options = {"attributes": ["topic"], "client": client, "shards": 2}
        with distributed.build(tmp_path / "shards", tmp_path / "rows.parquet", **options) as index:
            result = index.search(data.queries, recall=0.8)
            assert 0.8 <= recalls(result.ids, data.true[:, :10]).mean() < 1 and 0.8 <= result.recall < 1
            np.testing.assert_array_equal(result.ids[result.exact], data.true[result.exact, :10])
            assert result.to_arrow()["topic"].to_pylist() == data.topics[result.ids.ravel()].tolist()
            assert (index.io.queries, index.io.pages) == (len(data.queries), result.io.pages.sum())
            stream = Stream(index.search, data.queries[:1200], 200, recall=0.8)
            assert (
                recalls(stream.ids[400:], data.true[400:1200, :10]).mean() >= 0.8
                and stream.exact[400:].mean() < 0.1
            )
            graph, some = index.knn_graph(5, recall=0.8), np.arange(0, ROWS, 24)
            assert 0.8 <= recalls(graph.ids[some], true_ids(data.rows[some], data.rows, 6)[:, 1:]).mean() < 1
            left, right, _ = map(np.concatenate, zip(*index.join(3.05), strict=True))
            assert 0.8 <= sum(len(each[0]) for each in index.join(3.05, recall=0.8)) / len(left) < 1
            groups = index.duplicates(3.05, recall=0.8).groups
            assert 0.8 <= np.mean(groups[left] == groups[right]) < 1


def test_compare_measures_a_handle_that_has_learnt(data):
    exact, stated, _ = engine.compare(data.rows, data.queries[:200], recall=[None, 0.9]).to_pylist()
    assert 0.9 <= stated["measured_recall"] < exact["measured_recall"] == 1
    assert stated["pages"] < exact["pages"]
