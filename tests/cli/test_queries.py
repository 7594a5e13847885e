import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from engine.cli import batches, pairs
from engine.planning import plan


def nearest(distances, k):
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


@pytest.fixture
def distances(points):
    """From the queries in queries.npy to the points."""
    np.save("queries.npy", points[:70] + 0.5)
    return cdist(points[:70] + 0.5, points)


def test_queries_keep_their_numbers_across_batches(run, plain, distances, monkeypatch):
    monkeypatch.setattr(batches, "HITS_AT_ONCE", 50)
    done = run("query plain.idx queries.npy -k 3")
    assert done.out.startswith("query,rank,id,distance\n")
    assert done.column("query") == np.repeat(range(70), 3).tolist()
    assert done.column("id") == nearest(distances, 3).ravel().tolist()
    assert done.column("distance", float) == np.sort(distances)[:, :3].ravel().tolist()
    assert "70 queries, 210 hits, exact" in done.err


def test_radius_batches_shrink_to_what_memory_allows(run, plain, distances, monkeypatch):
    monkeypatch.setattr(plan, "MOST_HITS", int((distances <= 6).sum(axis=1).max()) * 3)
    done = run("query plain.idx queries.npy --radius 6")
    found = sorted(zip(done.column("query"), done.column("id"), strict=True))
    assert found == list(zip(*np.nonzero(distances <= 6), strict=True))


def test_a_table_of_queries_is_matched_by_name_and_filtered(run, table, points):
    Path("queries.csv").write_text("z;y;x\n3;2;1,5\n;1;1\n9;9;9\n")
    done = run("query table.idx queries.csv -k 2 --where 'year = 1983' --missing drop")
    expected = 3 + 20 * nearest(cdist([[1.5, 2, 3], [9, 9, 9]], points[3::20]), 2).ravel()
    assert done.column("query") == [0, 0, 2, 2]
    assert done.column("key", str) == [f"{row:04}" for row in expected]
    assert done.column("year") == [1983] * 4


def test_search_options_reach_the_search(run, plain, points):
    vector = f"--vector '{points[5]}'"
    assert run(f"query plain.idx {vector} --allow 9,5 --strategy mds --threads 1").column("id") == [5, 9]
    assert run(f"query plain.idx {vector} --max-distance 0").column("id") == [5]
    assert "1 not proven exact" in run(f"query plain.idx {vector} -k 500 --max-pages 5").err
    assert len(run(f"query plain.idx {vector} -k 99999999").rows) == len(points)


def test_cold_evicts_before_the_counted_search(run, plain, monkeypatch):
    from engine import Index

    calls, search, evict = [], Index.search, Index.evict
    monkeypatch.setattr(Index, "evict", lambda index: calls.append("evict") or evict(index))
    monkeypatch.setattr(Index, "search", lambda *a, **k: calls.append("search") or search(*a, **k))
    assert "1 query, 10 hits" in run("query plain.idx --vector -1,2,3 --cold").err
    assert calls[-2:] == ["evict", "search"]


def test_ground_truth_has_a_row_for_every_line_of_text(run, plain, points):
    Path("queries.csv").write_text("900,900,900\n" + ",".join(map(str, points[8])) + "\n900,900,900\n")
    run("query plain.idx queries.csv -k 2 --max-distance 0 -o truth.ivecs")
    assert np.fromfile("truth.ivecs", np.int32).tolist() == [2, -1, -1, 2, 8, -1, 2, -1, -1]


def test_a_refused_query_is_named_by_its_row_in_the_file(run, monkeypatch):
    monkeypatch.setattr(batches, "HITS_AT_ONCE", 2)
    np.save("rows.npy", np.eye(2))
    np.save("queries.npy", [[1.0, 1.0]] * 5 + [[0.0, 0.0]])
    run("build rows.npy rows.idx --metric cosine")
    assert "row 5 is a zero vector" in run("query rows.idx queries.npy -k 1 -o hits.csv", 1).err
    assert not list(Path().glob("*hits*"))


def test_an_attribute_cannot_shadow_a_result_column(run):
    Path("rows.csv").write_text("x,distance\n1,70\n")
    run("build rows.csv rows.idx --attributes distance")
    assert run("query rows.idx --vector 3").out == "query,rank,id,distance,distance_\n0,0,0,2,70\n"


def test_join_gives_each_pair_once_with_its_keys(run, table, plain, points):
    close = cdist(points, points) <= 1
    done = run("join table.idx --radius 1")
    assert sorted(zip(done.column("left"), done.column("right"), strict=True)) == list(
        zip(*np.nonzero(np.triu(close, 1)), strict=True)
    )
    assert done.column("left_key") == done.column("left")
    across = run("join plain.idx table.idx --radius 1")
    assert across.out.startswith("left,right,distance,right_key\n")
    assert len(across.rows) == close.sum()
    assert across.column("right_key") == across.column("right")


def test_graph_is_the_same_sorted_or_streamed(run, table, points, monkeypatch):
    distances = cdist(points, points)
    np.fill_diagonal(distances, np.inf)
    whole = run("graph table.idx -k 2")
    assert whole.column("id") == nearest(distances, 2).ravel().tolist()
    assert whole.column("query_key") == whole.column("query")
    monkeypatch.setattr(pairs, "EDGES_SORTED", 0)
    assert sorted(run("graph table.idx -k 2").out.splitlines()) == sorted(whole.out.splitlines())
    assert run("graph table.idx -k 2 --sorted").out == whole.out
    run("graph table.idx -k 2 -o graph.ivecs")
    assert (np.fromfile("graph.ivecs", np.int32).reshape(-1, 3)[:, 1:] == nearest(distances, 2)).all()


def test_explain_accounts_for_every_row_and_page(run, plain):
    found = json.loads(run("explain plain.idx points.npy --row 7 -k 4 --json").out)
    assert sum(level["rows_removed"] for level in found["levels"]) == 2000 - 4
    assert sum(level["pages_read"] for level in found["levels"]) == found["pages"]
    assert json.loads(run("explain plain.idx --id 7 -k 4 --json").out) == found


def test_a_cluster_gives_the_answers_of_one_index(run, table):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://", "memory_limit": 0}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        scheduler = f"--scheduler {cluster.scheduler_address}"
        built = run(f"build table.csv shards.idx --key-column name --attributes year {scheduler} --shards 3")
        assert "Coordinates: x, y, z" in built.err
        for search in ("-k 3 --where 'year < 1990'", "--radius 1"):
            sharded = run(f"query shards.idx table.csv {search} {scheduler}")
            assert sharded.out == run(f"query table.idx table.csv {search}").out
    assert json.loads(run("info shards.idx --json").out)["shards"] == 3
    assert run("verify shards.idx").out == "shards.idx: ok\n"
    assert "--scheduler" in run("query shards.idx --vector 1,2,3", 1).err
