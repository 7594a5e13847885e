"""An index as an application's store: create, rows as Python gives them, parameters and listing."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import engine
from engine import InvalidInputError, listing
from engine.catalog import export, merging
from engine.system.locks import WriterLock
from tests import oracle
from tests.checks import joined
from tests.systems import posix_only

HOSTILE = "x' or true --"


@pytest.fixture
def store(tmp_path):
    """A segment with deleted rows, and pending rows. Row i lies at (i, 0)."""
    numbers = np.arange(300)
    columns = {"year": 1990 + numbers % 10, "source": [HOSTILE if n % 100 == 7 else "web" for n in numbers]}
    rows, keys = np.column_stack([numbers, 0 * numbers]), [f"k{n}" for n in numbers]
    with engine.create(tmp_path / "store.idx", 2, dtype="float32") as index:
        for part in (slice(249, None, -1), slice(250, None)):
            index.compact()
            index.add(
                rows[part], numbers[part], keys[part], {name: each[part] for name, each in columns.items()}
            )
        index.delete([0, 107, 299])
        yield index


def test_an_index_made_with_a_type_rounds_and_others_refuse(tmp_path):
    engine.create(tmp_path / "a", 2, dtype="float32").close()
    with engine.open(tmp_path / "a", writable=True) as index:
        index.add([[0.1, 0.2], [0.3, 0.4]])
        index.compact()
        index.upsert([0.7, 0.2], ids=[0])
        assert index.get([0, 1]).tolist() == np.float32([[0.7, 0.2], [0.3, 0.4]]).tolist()
        with pytest.raises(InvalidInputError, match="out of range"):
            index.add([[1e39, 0.0]])
    with engine.create(tmp_path / "b", 2) as index:
        assert index.get(index.add([[0.1, 0.2]])).tolist() == [[0.1, 0.2]]
    engine.build(tmp_path / "c", np.ones((1, 2), np.float32)).close()
    for name, dtype in (("c", "float32"), ("d", "int8")):
        with (
            engine.create(tmp_path / name, 2, dtype=dtype, exist_ok=True) as index,
            pytest.raises(InvalidInputError, match=r"cannot hold 0\.1"),
        ):
            index.add([[0.1, 0.2]])


def test_a_created_index_remembers_the_columns_of_its_first_table(tmp_path):
    with engine.create(tmp_path / "places.idx", 2) as index:
        index.add([[0, 0]], keys=["origin"])
        with suppress(ZeroDivisionError), index.transaction():
            index.add({"x": [1.0], "y": [2.0]}, keys=["undone"])
            raise ZeroDivisionError
        index.add({"name": ["a"], "lat": [45.0], "lon": [6.0]}, keys="name")
        index.add({"lon": [7.0], "name": ["b"], "lat": [46.0]})
        index.add([[6, 45]], keys=["mirrored"])
    with engine.open(tmp_path / "places.idx") as index:
        assert index.get(index.ids_of(["b"])).tolist() == [[46, 7]]
        assert index.search({"lon": [6.0], "lat": [45.0]}, k=1).keys.tolist() == [["a"]]


def test_exist_ok_opens_only_what_agrees(tmp_path):
    path, settings = tmp_path / "x.idx", {"dimensions": 2, "dtype": "float16", "metric": "seuclidean"}
    with engine.create(path, block_size=512, **settings) as index:
        index.add([[0, 1], [2, 5]])
    with engine.create(path, exist_ok=True, **settings) as index:
        assert index.add([1, 1]) == [2]
    with pytest.raises(FileExistsError, match="exist_ok"):
        engine.create(path, **settings)
    others = {"dimensions": 3, "dtype": None, "metric": None, "tree": "vptree", "block_size": 1024}
    for name, value in (others | {"scales": [9, 9]}).items():
        with pytest.raises(InvalidInputError, match=f"has {name}="):
            engine.create(path, exist_ok=True, **settings | {name: value})
    with pytest.raises(FileExistsError, match="no part of an index"):
        engine.create(tmp_path, exist_ok=True, **settings)


@pytest.mark.parametrize(
    "bad",
    [{"dimensions": 0}, {"dimensions": 10**9}, {"dtype": "int64"}, {"timeout": -1}, {"cache": "much"}],
    ids=str,
)
def test_a_bad_setting_makes_nothing(tmp_path, bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        engine.create(tmp_path / "x.idx", **{"dimensions": 2} | bad)
    assert not list(tmp_path.iterdir())


@posix_only
def test_a_waiting_writer_finds_the_index_though_a_third_has_begun_to_stage(tmp_path, monkeypatch):
    path, staging = tmp_path / "x.idx", tmp_path / ".x.idx.nearpage-new"
    engine.build(staging, [[7.0]]).close()
    first = WriterLock(staging, 0).__enter__()

    def publish_meanwhile(*_):
        staging.rename(path)
        staging.mkdir()
        first.__exit__()

    monkeypatch.setattr(WriterLock, "_pause", publish_meanwhile)
    with engine.create(path, 1, exist_ok=True) as index:
        assert index.get([0]).tolist() == [[7.0]]


def test_writers_that_start_together_share_one_index(tmp_path):
    def start(number):
        with engine.create(tmp_path / "x.idx", 1, exist_ok=True) as index:
            index.add([number])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(start, range(6)))
    assert sorted(engine.open(tmp_path / "x.idx").get(range(6)).ravel()) == list(range(6))


def test_an_empty_index_answers_everything(tmp_path):
    with engine.create(tmp_path / "x.idx", 2) as index:
        condition = {"where": "source = $source", "params": {"source": "a"}}
        assert index.search([0, 0], group_by="document", **condition).counts == [0]
        assert (index.count(**condition), len(index.select(**condition))) == (0, 0)
        assert "a" not in index and 0 not in index and not list(index.join(1, **condition))
        with pytest.raises(InvalidInputError, match="No row has the key 'a'"):
            index.search_like(keys=["a"])
        index.add([[1, 2]], keys=["a"], attributes=({"source": each} for each in "a"))
        assert index.count(**condition) == 1


@pytest.mark.parametrize("count", [1, 200])
def test_a_name_that_a_dict_lacks_is_null_or_kept(tmp_path, count):
    keys, rows = [str(number) for number in range(2 * count)], [[0.5]] * (2 * count)
    with engine.create(tmp_path / "x.idx", 1) as index:
        index.add(rows, keys=keys, attributes=[{"source": "a"}, {"source": "b", "stars": 4}] * count)
        assert index.attributes([0, 1]).to_pydict() == {"source": ["a", "b"], "stars": [None, 4]}
        index.upsert(rows, keys=keys, attributes=[{"stars": 1, "tags": ["x"]}, {"source": None}] * count)
        expected = {"source": ["a", None], "stars": [1, 4], "tags": [["x"], None]}
        assert index.attributes([2 * count - 2, 2 * count - 1]).to_pydict() == expected
        for bad, message in (([{"stars": 1}, None], "row 1"), ([{"stars": 1}], "1 entries")):
            with pytest.raises(InvalidInputError, match=message):
                index.add([[1.0], [2.0]], keys=["y", "z"], attributes=bad)


def test_params_go_wherever_where_does(store):
    condition = {"where": "source = $s and year in $years", "params": {"s": HOSTILE, "years": [1997, 2050]}}
    assert store.search([0, 0], 3, **condition).ids.tolist() == [[7, 207, -1]]
    assert store.search_like([7], 2, **condition).ids.tolist() == [[207, -1]]
    assert store.search_radius([0, 0], 100, **condition).ids.tolist() == [7]
    assert store.count_radius([0, 0], 300, **condition) == [2] == [store.count(**condition)]
    assert store.explain([0, 0], **condition).levels[-1].rows_left == 2
    lazy = store.nearest([0, 0], **condition), store.join(500, **condition)
    condition["params"]["years"][0] = 1998
    assert store.search([0, 0], 3, **condition).counts == [0]
    assert list(lazy[0]) == [(7, 7), (207, 207)]
    assert [each.tolist() for each in joined(lazy[1])] == [[7], [207], [200]]
    assert store.delete(where="source = $s", params={"s": HOSTILE}) == 2 and len(store) == 295


@pytest.mark.parametrize(
    ("where", "params", "message"),
    [
        ("year = $y", None, r"\$y has no value"),
        ("year = $y", {"y": 1, "z": 2}, "'z', which it does not use"),
        ("year = $y", {"y": "soon"}, "a number is compared with the text 'soon'"),
        ("year = $y", {"y": True}, "a number is compared with a value of type BOOLEAN"),
        ("source = $s", {"s": 5}, "text is compared with a value of type INTEGER"),
        ("source in $s", {"s": [5]}, "text is compared with a value of type INTEGER"),
        ("year = $y", {"y": object()}, "type object"),
        ("year in ($y)", {"y": [1990]}, "with no brackets"),
        ("source = $s", {"s": ["web"]}, "a list is compared with one value"),
        ("year = $y", [1990], "must be a dict"),
        (None, {"y": 1}, "Pass where too"),
    ],
)
def test_a_bad_parameter_is_named(store, where, params, message):
    for call in (
        lambda **given: store.search([0, 0], **given),
        store.count,
        store.chunks,
        lambda where, params: store.delete(None if where else [1], where=where, params=params),
        lambda **given: store.join(1, **given),
    ):
        with pytest.raises(InvalidInputError, match=message):
            call(where=where, params=params)


def test_both_rows_of_a_pair_pass(store, build):
    others = np.column_stack([np.arange(0.5, 300, 7), np.zeros(43)])
    other = build(others, attributes={"year": 1990 + np.arange(43) % 3, "odd": np.arange(43) % 2 == 1})
    ours = np.setdiff1d(np.flatnonzero(np.arange(300) % 10 < 2), [0])
    early = {"where": "year < $y", "params": {"y": 1992}}

    def pairs(left, right, rows):
        near = np.argwhere(oracle.distances("euclidean", store.get(left), rows[right]) <= 9)
        return {(left[a], right[b]) for a, b in near}

    def found(chunks):
        return set(zip(*joined(chunks)[:2], strict=True))

    grid = np.column_stack([np.arange(300), np.zeros(300)])
    assert found(store.join(9, **early)) == {(a, b) for a, b in pairs(ours, ours, grid) if a < b}
    assert found(store.join(9, other, **early)) == pairs(ours, np.flatnonzero(np.arange(43) % 3 < 2), others)
    expected = pairs(ours, np.arange(1, 43, 2), others)
    assert found(store.join(9, other, other_where="odd", **early)) == expected
    swapped = other.join(9, store, where="odd", other_where=early["where"], other_params=early["params"])
    assert {pair[::-1] for pair in found(swapped)} == expected
    with pytest.raises(InvalidInputError, match="other_where"):
        store.join(9, other_where="odd")


def test_rows_are_listed_in_order_of_id(store, monkeypatch):
    monkeypatch.setattr(listing, "_POSITIONS_AT_ONCE", 64)
    live = np.setdiff1d(range(300), [0, 107, 299]).tolist()
    assert store.count() == 297 and store.select()["id"].to_pylist() == live
    assert store.select("source != 'web'").to_pylist() == [
        {"id": n, "key": f"k{n}", "year": 1997, "source": HOSTILE} for n in (7, 207)
    ]
    for limit in (0, 3, 1000):
        page = store.select("id > $last", params={"last": 105}, limit=limit)
        assert page["id"].to_pylist() == live[105:][:limit] and page.num_columns == 4
    with pytest.raises(InvalidInputError, match="limit"):
        store.select(limit=-1)
    monkeypatch.setattr(listing, "_MOST_BYTES", 5000)
    with pytest.raises(engine.ResultTooLargeError, match="Give a limit"):
        store.select()


def test_listing_reads_no_vector(build):
    index = build(np.arange(4000.0).reshape(-1, 4), attributes={"id": np.arange(1000) % 5}, sketches=False)
    segment = index.snapshot.parts[0].segment
    with open(segment.path, "r+b") as file:
        file.seek(segment.regions.leaves * index.info.block_size)
        file.write(b"\xff" * 100)
    with engine.open(index.path) as damaged:
        assert damaged.count("id < 9") == 1000
        assert damaged.select("id = 2", limit=1).to_pylist() == [{"id": 2, "id_": 2}]
        chunks = list(damaged.chunks(where="id < 9"))
        assert sum(len(chunk.attributes) for chunk in chunks) == 1000
        with pytest.raises(engine.CorruptIndexError):
            damaged.get(range(1000))
        with pytest.raises(engine.CorruptIndexError):
            _ = [chunk.vectors for chunk in chunks]


def test_chunks_that_pass_keep_their_commit(store, build, monkeypatch):
    monkeypatch.setattr(export, "_CHUNK_BYTES", 200)
    chunks = list(store.chunks(where="year = $y", params={"y": 1997}))
    store.delete(where="true")
    store.compact()
    found = {}
    for chunk in pickle.loads(pickle.dumps(chunks)):
        assert len(chunk.ids) <= 5 and set(chunk.attributes["year"].to_pylist()) == {1997}
        found |= zip(chunk.keys.to_pylist(), chunk.vectors.tolist(), strict=True)
    assert found == {f"k{n}": [n, 0] for n in range(7, 300, 10) if n != 107}
    (empty,) = store.chunks(where="year = 1")
    assert empty.vectors.shape == (0, 2) and empty.attributes.column_names == ["year", "source"]
    (bare,) = build([[5.0], [6.0]]).chunks(where="id = 1")
    assert (bare.vectors.tolist(), bare.keys, bare.attributes) == ([[6.0]], None, None)


def test_in_takes_a_key_or_an_id(store):
    assert all(item in store for item in ("k7", "k298", np.str_("k1"), 7, np.int32(298), 7.0))
    assert not any(item in store for item in ("k107", "7", "\ud800", 107, 299, -1, 2**70, 7.5, True, None))
    with pytest.raises(InvalidInputError, match="one key or id"):
        _ = ["k7"] in store


def test_a_stored_row_is_no_hit_of_its_own(store):
    store.add([[5, 0]] * 2, keys=["copy", "other copy"])
    assert store.search_like(keys=["other copy", "k1"], k=2).keys.tolist() == [["k5", "copy"], ["k2", "k3"]]
    assert store.search_like(5, 3, allow=[5, 9]).ids.tolist() == [[9, -1, -1]]
    assert store.search_like([], 3).ids.shape == (0, 3)
    for bad, message in (({}, "exactly one"), ({"ids": 107}, "id 107"), ({"keys": "k107"}, "key 'k107'")):
        with pytest.raises(InvalidInputError, match=message):
            store.search_like(**bad)


def test_a_result_as_a_data_frame(store):
    pytest.importorskip("pandas")
    store.add([[0.5, 0]], keys=["new"], attributes=[{"views": 2**62 + 1}])
    frame = pickle.loads(pickle.dumps(store.search([0, 0], 2))).to_pandas()
    assert list(frame) == ["query", "rank", "id", "distance", "key", "year", "source", "views"]
    assert frame["key"].tolist() == ["new", "k1"] and frame["views"].tolist() == [2**62 + 1, None]


def test_a_recurring_condition_sees_every_change(store, monkeypatch):
    years = {n: 1990 + n % 10 for n in range(1, 299) if n != 107}

    def check(expected):
        for year in range(1989, 2001):
            found = store.select("year = $y and id >= $n", params={"y": year, "n": next(new_values)})
            assert found["id"].to_pylist() == [n for n, each in expected.items() if each == year]

    new_values = itertools.count(0, -1)
    pages = [store.search([0, 0], 1, where="year > $y", params={"y": y}).io.pages[0] for y in range(4)]
    assert len(set(pages)) == 1
    check(years)
    with suppress(KeyError), store.transaction():
        store.update([5, 260], attributes={"year": 2000})
        check(years | {5: 2000, 260: 2000})
        raise KeyError
    check(years)
    store.update(keys=["k6", "k270"], attributes={"year": [1989, None]})
    check(years := years | {6: 1989, 270: None})
    monkeypatch.setattr(merging, "MAX_EDIT_BYTES", 0)
    store.update([8], attributes={"year": 2000})
    check(years | {8: 2000})
