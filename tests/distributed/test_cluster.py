"""One cluster of two worker processes serves every test, so they are in one file."""

import importlib
import os
import shutil
import signal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import engine
from engine import distributed
from engine.catalog.folder import beside
from engine.cli import main
from engine.distributed import jobs, repeats, shards
from engine.distributed.folder import MANIFEST, read_manifest
from engine.formats import GuessWarning, UnusedColumnsWarning
from engine.system import files

dask_distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")

COUNT = 3000
RANDOM = np.random.default_rng(0)
# Small integers, so that many rows tie, within shards and across them.
ROWS = RANDOM.integers(0, 5, (COUNT, 4)).astype(np.float32)
QUERIES = RANDOM.integers(0, 5, (150, 4)).astype(np.float64)
IDS = RANDOM.permutation(COUNT) * 7
KEYS = [f"{number:05d}" for number in range(COUNT)]
TABLE = pa.table(
    {"id": IDS, "name": KEYS, "year": np.arange(COUNT) // 100, "vector": pa.array(list(ROWS))},
)
LABELS = {"ids": "id", "keys": "name", "attributes": ["year"]}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cluster = dask_distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        local_directory=str(tmp_path_factory.mktemp("dask")),
    )
    with cluster, dask_distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def pair(client, tmp_path_factory):
    """The same Parquet file, whose row groups straddle the shards, as a sharded and as a single index."""
    folder = tmp_path_factory.mktemp("pair")
    pq.write_table(TABLE, folder / "rows.parquet", row_group_size=700)
    with (
        distributed.build(
            folder / "many", folder / "rows.parquet", client=client, shards=3, **LABELS
        ) as many,
        engine.build(folder / "one", folder / "rows.parquet", **LABELS) as one,
    ):
        yield many, one


@pytest.fixture
def npy(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    return tmp_path / "rows.npy"


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    for name in ("distances", "ids", "counts", "exact", "keys"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(expected, name), strict=True)
    assert ours.to_arrow().equals(expected.to_arrow())


def assert_builds_alike(client, folder, source, plain_source=None, **options):
    with (
        distributed.build(folder / "many", source, client=client, shards=3, **options) as many,
        engine.build(folder / "one", source if plain_source is None else plain_source, **options) as one,
    ):
        assert (len(many), many.info.dtype, many.layout) == (len(one), one.info.dtype, one.snapshot.layout)
        queries = QUERIES[:20, : one.info.dimensions]
        assert_same(many.search(queries, len(one) + 1), one.search(queries, len(one) + 1))
        return many


@pytest.mark.parametrize(
    "options", [{}, {"where": "year >= 25"}, {"allow": IDS[::400]}, {"where": "year < 0"}], ids=str
)
def test_answers_are_those_of_one_index(pair, options):
    many, one = pair
    assert_same(many.search(QUERIES, 12, **options), one.search(QUERIES, 12, **options))
    radii = np.arange(len(QUERIES)) % 3
    hits = one.search_radius(QUERIES, radii, **options)
    assert_same(many.search_radius(QUERIES, radii, **options), hits)
    np.testing.assert_array_equal(many.count_radius(QUERIES, radii, **options), hits.counts)


@pytest.mark.parametrize("options", [{}, {"where": "year >= $y and id < 9000", "params": {"y": 7}}], ids=str)
def test_an_applications_calls_are_those_of_one_index(pair, options):
    many, one = pair
    for grouping in ({}, {"group_by": "Year"}):
        assert_same(*(each.search(QUERIES, 12, **grouping, **options) for each in pair))
        assert_same(*(each.search_like(keys=KEYS[::25], k=40, **grouping, **options) for each in pair))
    assert_same(*(each.search_radius(QUERIES, 1, **options) for each in pair))
    np.testing.assert_array_equal(*(each.count_radius(QUERIES, 1, **options) for each in pair))
    assert many.count(**options) == one.count(**options)
    for limit in (None, 5):
        assert many.select(limit=limit, **options).equals(one.select(limit=limit, **options))
    assert KEYS[-1] in many and 7 in many and 8 not in many


def test_conditions_mean_the_same_on_every_shard(client, tmp_path):
    levels = pd.Categorical(["low", "low", "mid", "mid", "high", None], ["low", "mid", "high"], ordered=True)
    columns = {
        "x": np.arange(6.0),
        "name": list("abcdef"),
        "score": np.array([np.nan, np.nan, 1, 4.7, np.nan, 5], np.float32),
        "day": pd.date_range("2020-01-01", periods=6).date,
        "level": levels,
        "late": pd.array([None, None, None, None, 1, 2], "Int64"),
    }
    source = tmp_path / "rows.parquet"
    pq.write_table(pa.table(columns), source, row_group_size=2)
    options = {"keys": "name", "attributes": list(columns)[2:], "client": client, "shards": 3}
    expected = {
        "score >= 4.7": [3, 5],
        "score is null": [0, 1, 4],
        "day >= '2020-01-05 12:00'": [5],
        "level >= 'mid'": [2, 3, 4],
        "late >= '1.4' or id = 2 or key = 'a'": [0, 2, 5],
    }
    with distributed.build(tmp_path / "many", source, **options) as many:
        assert {
            where: many.search_radius([0.0], 9, where=where).ids.tolist() for where in expected
        } == expected
        with pytest.raises(engine.InvalidInputError, match="current_setting"):
            many.search([0.0], 1, where="current_setting('threads') = 1")


@pytest.mark.parametrize("queries", [QUERIES[0], QUERIES[:0]], ids=["one", "none"])
def test_small_batches(pair, queries):
    many, one = pair
    assert_same(many.search(queries, 30, max_distance=1), one.search(queries, 30, max_distance=1))
    assert_same(many.search_radius(queries, 1), one.search_radius(queries, 1))


def test_blocks_of_queries_keep_their_order(pair, monkeypatch):
    many, one = pair
    monkeypatch.setattr("engine.distributed.index._BLOCK_BYTES", 1000)
    radii = np.linspace(0, 2, len(QUERIES))
    assert_same(many.search(QUERIES, 3), one.search(QUERIES, 3))
    assert_same(many.search_radius(QUERIES, radii), one.search_radius(QUERIES, radii))


def test_io_is_the_sum_over_shards_which_are_ordinary_indexes(pair):
    many, _ = pair
    many.io.reset()
    io = many.search(QUERIES, 5, strategy="best-first").io
    parts = [engine.open(path) for path in distributed.shard_paths(many.path)]
    assert [len(part) for part in parts] == [1000] * 3
    each = [part.search(QUERIES, 5, strategy="best-first").io for part in parts]
    np.testing.assert_array_equal(io.pages, sum(part.pages for part in each))
    np.testing.assert_allclose(io.retrieval_percentage, sum(part.retrieval_percentage for part in each) / 3)
    assert (many.io.queries, many.io.pages) == (len(QUERIES), io.pages.sum())
    assert many.search(QUERIES, 1, max_pages=40).io.pages.max() <= 40


def test_look_ups_and_info(pair):
    many, one = pair
    ids = IDS[[2999, 0, 1500, 0]]
    np.testing.assert_array_equal(many.get(ids), one.get(ids), strict=True)
    assert many.attributes(ids).equals(one.attributes(ids))
    assert many.ids_of(["02999", "00000"]).tolist() == ids[:2].tolist()
    assert distributed.is_sharded(many.path) and not distributed.is_sharded(one.path)
    assert distributed.info(many.path) == many.info
    assert (many.info.rows, many.info.to_dict()["shards"]) == (COUNT, 3)
    assert distributed.verify(many.path).ok


def test_bad_queries_are_named(pair, client):
    many, one = pair
    for call, message in [
        (lambda: many.search([[0, 0, 0, 0], [0, np.nan, 0, 0]]), "row 1"),
        (lambda: many.search(QUERIES, where="decade = 1"), "decade"),
        (lambda: many.search(QUERIES, max_pages=2), "give at least"),
        (lambda: many.get([IDS[0], 1]), "id 1"),
        (lambda: many.ids_of(["nobody"]), "nobody"),
        (lambda: distributed.open(one.path, client=client), "not a sharded index"),
        (lambda: distributed.open(many.path, client=5), "needs a cluster"),
    ]:
        with pytest.raises(engine.InvalidInputError, match=message):
            call()


def test_workers_keep_shards_open_until_closed(client, tmp_path, npy):
    def held_shards(path):
        return {shard.path.name: id(held.index) for shard, held in shards._held.items() if shard.root == path}

    with distributed.build(tmp_path / "many", npy, client=client.scheduler.address) as many:
        before = client.run(held_shards, many.path)
        many.search(QUERIES)
        after = client.run(held_shards, many.path)
        assert {name for held in before.values() for name in held} == {"shard-00000", "shard-00001"}
        assert all(before[worker].items() <= after[worker].items() for worker in before)
    assert not any(client.run(held_shards, many.path).values())
    with pytest.raises(engine.ClosedIndexError):
        many.search(QUERIES)


def test_matrix_files_with_values_for_labels(client, tmp_path):
    np.save(tmp_path / "a.npy", ROWS[:1300])
    np.save(tmp_path / "none.npy", ROWS[:0])
    np.hstack([np.full((1700, 1), 4, "<i4").view("<f4"), ROWS[1300:]]).tofile(tmp_path / "b.fvecs")
    paths = [tmp_path / name for name in ("a.npy", "none.npy", "b.fvecs")]
    assert_builds_alike(client, tmp_path, paths, ids=IDS, keys=KEYS, attributes={"odd": IDS % 2})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_tables_with_gaps(client, tmp_path, suffix, missing):
    frame = pd.DataFrame(ROWS.astype(np.float64), columns=list("wxyz"))
    frame.loc[::17, "x"] = frame.loc[1000:2000, "x"] = np.nan
    # Only the last row shows that this column is text.
    frame["code"] = [*map(str, range(COUNT - 1)), "007"]
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    getattr(frame[:1200], f"to_{suffix}")(paths[0], index=False)
    getattr(frame[1200:][["code", *"zyxw"]], f"to_{suffix}")(paths[1], index=False)
    many = assert_builds_alike(client, tmp_path, paths, columns="x,y,w", missing=missing, attributes=["code"])
    dropped = f"Rows dropped for missing values: {frame.x.isna().sum():,}"
    assert "Coordinates: x, y, w" in many.notes and (dropped in many.notes) == (missing == "drop")


def test_dask_array_stays_on_the_workers(client, tmp_path):
    def only_on_a_worker(block):
        dask_distributed.get_worker()
        return block

    array = da.from_array(ROWS, (450, 2)).map_blocks(only_on_a_worker, meta=ROWS[:0])
    assert_builds_alike(client, tmp_path, array, ROWS, tree="vptree")
    (build,) = (path for path in (tmp_path / "many").iterdir() if path.name != MANIFEST)
    assert sorted(os.listdir(build)) == ["shard-00000", "shard-00001", "shard-00002"]


@pytest.mark.parametrize("count", [0, 2])
def test_fewer_rows_than_shards(client, tmp_path, count):
    np.save(tmp_path / "rows.npy", ROWS[:count])
    assert_builds_alike(client, tmp_path, tmp_path / "rows.npy")


@pytest.mark.parametrize(
    "options",
    [{"metric": "mahalanobis"}, {"metric_params": {"period": [1, 2, np.inf]}}, {"metric": "tanimoto"}],
)
def test_shards_share_a_metrics_parameters(client, tmp_path, options):
    rows = np.random.default_rng(0).normal(size=(900, 3)) * np.linspace(1, 5, 900)[:, None]
    np.save(tmp_path / "rows.npy", rows := rows.view(np.uint8) if "tanimoto" in options.values() else rows)
    with distributed.build(
        tmp_path / "many", tmp_path / "rows.npy", client=client, shards=3, **options
    ) as many:
        one = engine.build(tmp_path / "one", rows, **options)
        for ours, expected in zip(many.search(rows[:40], 5), one.search(rows[:40], 5), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-12)


def test_shards_share_scales(client, tmp_path):
    rows = ROWS * np.linspace(1, 50, COUNT)[:, None]
    np.save(tmp_path / "rows.npy", rows)
    assert_builds_alike(client, tmp_path, tmp_path / "rows.npy", metric="seuclidean")
    for path in distributed.shard_paths(tmp_path / "many"):
        np.testing.assert_allclose(engine.open(path).info.scales, rows.std(axis=0), rtol=1e-12)


def test_files_that_differ_are_read_as_one_build_reads_them(client, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    first, second = ({"x": ROWS[some, 0], "y": ROWS[some, 1]} for some in (slice(9), slice(9, 20)))
    pq.write_table(pa.table(first | {"s": pa.nulls(9)}), folder / "a.parquet")
    pq.write_table(pa.table(second | {"s": ["t"] * 11, "z": ROWS[:11, 2]}), folder / "b.parquet")
    with pytest.raises(engine.InvalidInputError, match="first one lacks: z"):
        distributed.build(tmp_path / "many", folder, client=client, attributes="s")
    assert_builds_alike(client, tmp_path, folder, columns="x,y", attributes="s")
    with distributed.open(tmp_path / "many", client=client) as many:
        assert many.attributes([0, 19]).to_pydict() == {"s": [None, "t"]}


def test_shards_that_start_after_the_first_file_know_its_width(client, tmp_path):
    paths = [tmp_path / f"{name}.parquet" for name in "ab"]
    for path, rows in zip(paths, np.split(ROWS[:20], [2]), strict=True):
        pq.write_table(pa.table({"v": list(rows)}), path)
    assert_builds_alike(client, tmp_path, paths)


def test_the_survey_checks_scales_and_tells_its_guesses(client, tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n1,5;2,5\n")
    with pytest.raises(engine.InvalidInputError, match="scales="):
        distributed.build(tmp_path / "many", tmp_path / "a.csv", client=client, metric="seuclidean")
    with pytest.warns(GuessWarning, match="decimal"):
        distributed.build(tmp_path / "many", tmp_path / "a.csv", client=client).close()


def test_unused_columns_are_told_to_the_client(client, tmp_path):
    pq.write_table(TABLE[:10], tmp_path / "rows.parquet")
    with pytest.warns(UnusedColumnsWarning, match="year"):
        distributed.build(tmp_path / "many", tmp_path / "rows.parquet", client=client).close()


def test_failed_builds_name_the_cause_and_publish_nothing(client, tmp_path, npy):
    bad = ROWS.copy()
    bad[2500, 1] = np.nan
    np.save(tmp_path / "bad.npy", bad)
    before = set(os.listdir(tmp_path))
    for source, options, message in [
        (tmp_path / "bad.npy", {"memory": "1MB"}, r"row 2500 of .*bad\.npy"),
        (npy, {"ids": [*IDS[:-1], IDS[0]]}, f"id {IDS[0]} is given more than once"),
        (npy, {"keys": [*KEYS[:-1], KEYS[5]]}, "'00005' is given to more than one row"),
        (npy, {"ids": IDS[1:]}, "2,999 entries"),
        (npy, {"ids": [*IDS, 1], "missing": "drop"}, "3,001 entries"),
        (npy, {"metric": "taxi"}, "metric must be"),
        (ROWS, {}, "Dask array"),
    ]:
        with pytest.raises(engine.InvalidInputError, match=message):
            distributed.build(tmp_path / "many", source, client=client, shards=3, **options)
        assert set(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("last_key", ["c", "a"])
def test_keys_are_compared_when_hashes_collide(tmp_path, last_key):
    runs = []
    for number, key in enumerate(["a", "b", last_key]):
        engine.build(tmp_path / f"{number}", ROWS[:1], ids=[number], keys=[key]).close()
        np.array([2**63 - 1, number]).tofile(tmp_path / f"{number}.list")
        runs.append(repeats.HashList("keys", tmp_path / f"{number}.list", tmp_path / f"{number}"))
    assert repeats.refuse_repeats(runs, 0, 2) is None
    if last_key == "a":
        with pytest.raises(engine.InvalidInputError, match="'a'"):
            repeats.refuse_repeats(runs, 1, 2)
    else:
        assert repeats.refuse_repeats(runs, 1, 2) is None


def test_overwrite_is_atomic(client, tmp_path, npy, monkeypatch):
    path, small = tmp_path / "many", tmp_path / "small.npy"
    np.save(small, ROWS[:10])
    old = distributed.build(path, npy, client=client)
    expected, names = old.search(QUERIES), set(os.listdir(path))
    for occupied, overwrite in ((path, False), (tmp_path, True), (npy, True)):
        with pytest.raises(FileExistsError):
            distributed.build(occupied, small, client=client, overwrite=overwrite)

    def fail_to_publish(source, target):
        if target.name == MANIFEST:
            raise OSError("the disk is full")
        os.replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(files, "rename", fail_to_publish)
        distributed.build(path, small, client=client, overwrite=True)
    assert set(os.listdir(path)) == names
    assert_same(old.search(QUERIES), expected)

    # This process stands in for a worker that holds an old shard.
    shard = read_manifest(path)[0]
    shards.look_up(shard, "get", np.array([700]))
    distributed.build(path, small, client=client, overwrite=True).close()
    np.testing.assert_array_equal(shards.look_up(shard, "get", np.array([700]))[1], ROWS[[700]])
    shards.release(shard.build)
    assert set(os.listdir(path)) & names == {MANIFEST} and len(os.listdir(path)) == 2
    client.run(shards.release, path / min(names))
    with pytest.raises(distributed.MissingShardError, match="refresh"):
        old.search(QUERIES)
    old.refresh()
    assert old.search(QUERIES, 20).counts.tolist() == [10] * len(QUERIES)


def test_the_next_build_removes_what_a_killed_one_left(client, tmp_path, npy):
    path = tmp_path / "many"
    for folder in (beside(path, "new"), path):
        litter = folder / f"build-{'0' * 16}"
        (litter / "scratch").mkdir(parents=True)
        distributed.build(path, npy, client=client, overwrite=True).close()
        assert sorted(os.listdir(tmp_path)) == ["many", npy.name]
        assert len(os.listdir(path)) == 2 and not litter.exists()


def test_a_low_memory_limit_is_warned_of(pair, client):
    def set_limit(limit, dask_worker):
        dask_worker.memory_manager.memory_limit = limit

    # Workers that started without a limit run no monitor, so this kills none.
    client.run(set_limit, 1000)
    try:
        with pytest.warns(RuntimeWarning, match="--memory-limit 0"):
            distributed.open(pair[0].path, client=client).close()
    finally:
        client.run(set_limit, 0)


def test_damage_is_an_error(client, tmp_path, npy):
    many = distributed.build(tmp_path / "many", npy, client=client)
    first, second = distributed.shard_paths(many.path)
    shutil.rmtree(second)
    for call in (
        lambda: many.search(QUERIES),
        lambda: many.count_radius(QUERIES, 1),
        lambda: distributed.open(many.path, client=client),
    ):
        with pytest.raises(distributed.MissingShardError, match="shard-00001"):
            call()
    with engine.open(first, writable=True) as shard:
        shard.delete([0])
    changed, missing = distributed.verify(many.path).problems
    assert "has been changed" in changed and "is missing" in missing
    manifest = many.path / MANIFEST
    manifest.write_text(manifest.read_text().replace(", [1500, 1]", ""))
    with pytest.raises(engine.CorruptIndexError, match="checksum"):
        distributed.open(many.path, client=client)


def kill_the_first_worker_to_call(client, module, name, marker):
    def arm():
        target = importlib.import_module(module)
        original = getattr(target, name)

        def die_once(*arguments, **options):
            setattr(target, name, original)
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return original(*arguments, **options)
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(target, name, die_once)

    client.wait_for_workers(2, timeout=60)
    client.run(arm)


def test_a_killed_workers_query_runs_again(pair, client, tmp_path):
    many, one = pair
    kill_the_first_worker_to_call(client, "engine.distributed.shards", "_hold", tmp_path / "killed")
    assert_same(many.search(QUERIES, 12), one.search(QUERIES, 12))
    assert (tmp_path / "killed").exists()


def test_a_killed_workers_half_built_shard_is_built_again(client, tmp_path, npy):
    kill_the_first_worker_to_call(client, "engine.catalog.writing", "open_part", tmp_path / "killed")
    assert_builds_alike(client, tmp_path, npy, ids=IDS)
    assert (tmp_path / "killed").exists()
    assert distributed.verify(tmp_path / "many").ok
    assert len(list((tmp_path / "many").glob("*/*"))) == 3
    client.wait_for_workers(2, timeout=60)


@pytest.mark.parametrize("options", [{}, {"where": "year < 20"}, {"allow": IDS[::3]}])
def test_a_budget_too_small_for_the_shards_names_one_that_finds_hits(client, tmp_path, options):
    rows, attributes = RANDOM.normal(size=(COUNT, 48)), {"year": np.arange(COUNT) % 30}
    labels = {"ids": IDS, "attributes": attributes, "block_size": 512}
    np.save(tmp_path / "rows.npy", rows)
    with distributed.build(
        tmp_path / "many", tmp_path / "rows.npy", client=client, shards=4, **labels
    ) as many:
        with pytest.raises(engine.InvalidInputError, match="give at least") as refusal:
            many.search(rows[:50], 3, max_pages=50, **options)
        least = int(str(refusal.value).split()[-1])
        with pytest.raises(engine.InvalidInputError, match=f"give at least {least}"):
            many.search(rows[:50], 3, max_pages=3, **options)
        result = many.search(rows[:50], 3, max_pages=least, **options)
        assert result.counts.min() > 0 and result.io.pages.max() <= least


def test_workers_keep_to_a_cache(client, pair):
    many, one = pair
    with distributed.open(many.path, client=client, cache="4KiB") as bounded:
        for _ in range(2):
            result = bounded.search(QUERIES, 5)
            assert_same(result, one.search(QUERIES, 5))
            assert result.io.cache_misses.min() > 0
        assert bounded.io.cache_misses > result.io.cache_misses.sum()
    with pytest.raises(engine.InvalidInputError, match="less than one block"):
        distributed.open(many.path, client=client, cache=0)


def pairs_in(chunks):
    return sorted(pair for chunk in chunks for pair in zip(*(each.tolist() for each in chunk), strict=True))


def test_joins_give_one_indexs_pairs(pair, client, tmp_path):
    many, one = pair
    condition = {"where": "year % $every = 0", "params": {"every": 4}}
    assert pairs_in(many.join(1, **condition)) == pairs_in(one.join(1, **condition)) != []
    np.save(tmp_path / "few.npy", QUERIES[:40])
    options = {"sketches": False, "clustering": "kmeans"}
    with distributed.build(tmp_path / "few", tmp_path / "few.npy", client=client, **options) as few:
        alone = engine.build(tmp_path / "alone", QUERIES[:40])
        assert pairs_in(many.join(1, few)) == pairs_in(one.join(1, alone))
        assert pairs_in(few.join(1, many, other_where="year < 9")) == pairs_in(
            alone.join(1, one, other_where="year < 9")
        )
    with pytest.raises(engine.InvalidInputError, match="sharded"):
        many.join(1, one)


def test_a_join_task_with_too_many_pairs_leaves_the_rest_to_another(pair, monkeypatch):
    monkeypatch.setattr(jobs, "PAIRS_AT_ONCE", 500)
    shard, found = read_manifest(pair[0].path)[0], []
    task = jobs._Join((shard, None, None), range(1 << 62), (shard, None, None), True, "")
    while task:
        (left, right, distances), task, _ = jobs._some_pairs(task, 1.0, threads=1, recall=1.0)
        found.append((np.minimum(left, right), np.maximum(left, right), distances))
    shards.release(shard.build)
    assert len(found) > 1 and pairs_in(found) == pairs_in(engine.open(shard.path).join(1))


def test_the_graph_is_one_indexs(pair):
    many, one = pair
    ours, expected = many.knn_graph(7), one.knn_graph(7)
    assert_same(ours, expected)
    np.testing.assert_array_equal(ours.query_ids, expected.query_ids)


@pytest.mark.parametrize(("radius", "min_samples"), [(0, 6), (1, 9)])
def test_duplicates_and_dbscan_are_one_indexs(pair, radius, min_samples):
    where = "id % 6 = 0" if radius else None
    ours, expected = (vars(each.duplicates(radius, where)) for each in pair)
    np.testing.assert_equal(ours, expected)
    ours, expected = (each.dbscan(radius, min_samples, where=where) for each in pair)
    np.testing.assert_equal(ours, expected)
    assert expected[1].min() == -1 and expected[1].max() > 1


@pytest.mark.parametrize("job", ["duplicates --radius 0", "dbscan --eps 0", "graph -k 2", "join --radius 0"])
def test_jobs_on_the_command_line(pair, client, capsys, job):
    def lines(index, *more):
        assert main([*job.split(), str(index.path), *more]) == 0
        return sorted(capsys.readouterr().out.splitlines())

    assert lines(pair[0], "--scheduler", client.scheduler.address) == lines(pair[1])


def test_jobs_on_shards_without_rows(client, tmp_path):
    np.save(tmp_path / "rows.npy", [[np.nan], [np.nan], [1.0], [2.0]])
    with distributed.build(
        tmp_path / "many", tmp_path / "rows.npy", client=client, shards=2, missing="drop"
    ) as many:
        assert pairs_in(many.join(1)) == [(2, 3, 1.0)]
        assert many.knn_graph(2).ids.tolist() == [[3, -1], [2, -1]]
        assert many.duplicates(1).keep.tolist() == [2] and many.dbscan(1, 2)[1].tolist() == [0, 0]
