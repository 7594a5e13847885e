import numpy as np
import pytest

import engine
from engine.catalog import Store, merging
from engine.formats import UnusedColumnsWarning


def years(index, ids):
    return index.attributes(ids)["year"].to_pylist()


def test_automatic_ids_are_never_reused(line, path):
    assert line.add([[7.5]], keys=["new"]).tolist() == [100]
    assert line.delete(where="true") == 101
    line.compact()
    assert not list(path.glob("0*"))
    with engine.open(path, writable=True) as index:
        assert index.add([[1.0]], keys=["k1"]).tolist() == [101]
        index.add([[1.0]], ids=[2**63 - 1], keys=["last"])
        with pytest.raises(engine.InvalidInputError, match="none is left"):
            index.add([[1.0]], keys=["beyond"])
        index.upsert([[2.0]], keys=["last"])
        index.compact()
        assert index.get(index.ids_of(["last"])).tolist() == [[2.0]]


def test_upsert_keeps_what_is_not_given(line):
    line.upsert([[-1.0], [-2.0]], keys=["k5", "new"], attributes={"site": ["east", "west"]})
    line.upsert([[-3.0]], ids=[5], attributes={"year": [1999]})
    line.upsert([[-4.0]], ids=[6], keys=["renamed"])
    for _ in range(2):
        assert line.ids_of(["k5", "new", "renamed"]).tolist() == [5, 100, 6]
        assert line.get([5, 100, 6]).ravel().tolist() == [-3, -2, -4]
        assert line.attributes([5, 100, 6, 7]).to_pydict() == {
            "year": [1999, None, 2006, 2007],
            "site": ["east", "west", None, None],
        }
        assert line.delete(keys=["k6"]) == 0
        line.compact()


@pytest.mark.parametrize("filler", [0, 20])
@pytest.mark.parametrize(
    ("method", "ids", "keys", "message"),
    [
        ("add", [200, 3], ["a", "b"], "id 3 exists"),
        ("add", [200, 200], ["a", "b"], "200"),
        ("add", [200, 201], ["a", "a"], "'a'"),
        ("add", [200, 201], ["a", "k3"], "'k3'"),
        ("add", [200, 201], None, "need keys"),
        ("upsert", [3, 200], None, "need keys"),
        ("upsert", [3, 3], ["k3", "b"], "3"),
        ("upsert", [3, 4], ["k3", "k5"], "'k5'"),
        ("upsert", None, None, "needs ids= or keys="),
    ],
)
def test_a_refused_change_has_no_effect(line, tiny_limits, filler, method, ids, keys, message):
    ids = ids and [*range(1000, 1000 + filler), *ids]
    keys = keys and [*map(str, range(filler)), *keys]
    with line.transaction():
        line.delete([99])
        with pytest.raises(engine.InvalidInputError, match=message):
            getattr(line, method)(np.zeros((filler + 2, 1)), ids=ids, keys=keys)
    assert len(line) == 99
    assert line.get([3]).tolist() == [[3.0]]


@pytest.mark.parametrize("ids", [[1.5], [True, False], ["k1"], [[1, 2]], [2**70], [100], [-1]])
def test_unusable_and_unknown_ids(line, ids):
    line.delete(line.add([[0.0], [1.0]], keys=["a", "b"])[:1])
    for ask in (line.get, line.attributes):
        with pytest.raises(engine.InvalidInputError):
            ask(ids)


def test_delete_counts_each_row_once(line):
    assert line.delete([1, 1, 2, 500, -1]) == 2
    assert line.delete({2, 3}) == 1
    assert line.delete(keys="k4") == 1
    assert line.delete([]) == 0
    with pytest.raises(engine.InvalidInputError, match="exactly one"):
        line.delete()
    assert len(line) == 96


def test_the_callers_arrays_can_be_reused(path):
    engine.build(path, np.empty((0, 2)))
    buffer = np.zeros((1, 2))

    def refilled():
        for value in range(3):
            buffer[:] = value
            yield buffer

    with engine.open(path, writable=True) as index:
        ids = index.add(refilled())
        buffer[:], ids[:] = 9, 9
        assert index.get([0, 1, 2])[:, 0].tolist() == [0, 1, 2]


def test_an_iterable_cannot_change_the_index_that_reads_it(line):
    def meddling():
        for _ in range(3):
            yield np.zeros((1, 1))
        line.delete([0])

    with pytest.raises(engine.InvalidInputError, match="iterable"), line.transaction():
        line.add(meddling(), keys=["a", "b", "c"])
    assert len(line) == 100


def test_an_empty_index_takes_keys_and_attributes_from_its_first_rows(path):
    engine.build(path, np.empty((0, 2), np.float32))
    with engine.open(path, writable=True) as index:
        assert index.search([0, 0], k=1, where="year > 0").ids.tolist() == [[-1]]
        index.add([[1, 2]], keys=["a"], attributes={"year": [None]})
        index.compact()
        index.add([[3, 4]], keys=["b"], attributes={"year": [1990]})
        assert years(index, [0, 1]) == [None, 1990]
        assert index.search([0, 0], k=2, where="year > 0").ids.tolist() == [[1, -1]]


def test_attributes_can_come_after_the_first_rows(path):
    engine.build(path, np.arange(50.0)[:, None])
    with engine.open(path, writable=True) as index:
        index.add([[50.0]])
        with pytest.raises(engine.InvalidInputError, match="no keys"):
            index.add([[0.0]], keys=["a"])
        index.add([[51.0]], attributes={"year": [1990]})
        for _ in range(2):
            assert years(index, [0, 50, 51]) == [None, None, 1990]
            assert index.search([60.0], k=2, where="year is null").ids.tolist() == [[50, 49]]
            assert index.search([0.0], k=2, where="year > 0").ids.tolist() == [[51, -1]]
            index.compact()


@pytest.mark.parametrize("rows", [3, 30])
def test_the_first_commit_fixes_the_scales(path, tiny_limits, rows):
    engine.build(path, np.empty((0, 2)), metric="seuclidean")
    vectors = np.column_stack([np.arange(rows) ** 2, np.arange(rows) % 2])
    with engine.open(path, writable=True) as index:
        with index.transaction():
            for some in np.split(vectors, 3):
                index.add(some if rows == 3 else vectors)
        index.add([[1e6, 1e6]])
        index.compact()
    assert Store(path).snapshot.settings.scales == pytest.approx(vectors.std(axis=0))


def test_segments_stay_few_and_deleted_rows_give_their_space_back(path, tiny_limits):
    random = np.random.default_rng(0)
    engine.build(path, np.empty((0, 64)))
    with engine.open(path, writable=True) as index:
        for _ in range(100):
            index.add(random.random((5, 64)))
            snapshot = Store(path).snapshot
            assert snapshot.pending_rows <= merging.MAX_PENDING_ROWS
            assert len(snapshot.stored) <= 3
            del snapshot
        full = sum(file.stat().st_size for file in path.glob("0*"))
        for ids in random.permutation(500)[:450].reshape(-1, 30):
            index.delete(ids)
        assert len(index) == 50
        assert sum(file.stat().st_size for file in path.glob("0*")) < full / 2


def test_replacing_one_row_for_ever_neither_grows_the_catalog_nor_makes_segments(line, path, tiny_limits):
    for value in range(400):
        line.upsert([[float(value)]], keys=["k0"])
    assert engine.open(path).get([0]).tolist() == [[399.0]]
    assert len(list(path.glob("*.segment"))) == 1
    assert (path / "catalog.mdb").stat().st_size < 200_000


def test_a_small_commit_writes_only_the_catalog(line, path):
    files = sorted({*path.iterdir(), path / "catalog.mdb-lock"})
    line.add([[0.5]], keys=["a"])
    line.upsert([[0.5]], keys=["k1"])
    line.delete([2])
    assert sorted(path.iterdir()) == files


def test_masked_ids_are_not_taken_for_ids(path):
    ids = np.ma.array([0, 1], mask=[False, True])
    with pytest.raises(engine.InvalidInputError, match="row 1 is masked"):
        engine.build(path, np.eye(2), ids=ids)
    engine.build(path, np.eye(2))
    with engine.open(path, writable=True) as index, pytest.raises(engine.InvalidInputError, match="masked"):
        index.delete(ids)


def test_mistaken_options_neither_allow_changes_nor_overwrite(path):
    engine.build(path, np.eye(2))
    for name, value in {"writable": "r", "timeout": None, "on_damage": True}.items():
        with pytest.raises(engine.InvalidInputError, match=name):
            engine.open(path, **{name: value})
    with pytest.raises(engine.InvalidInputError, match="overwrite"):
        engine.build(path, np.eye(3), overwrite="no")
    assert len(engine.open(path)) == 2


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        ("x,y,n\n1,2,7\n", "N,Y,X\n8,4,3\n", {"n": [7, 8]}),
        ("x,y,n\n1,2,7\n", "3,4,8\n", {"n": [7, 8]}),
        ("1,2,7\n", "x,y,n\n3,4,8\n", {"column3": [7, 8]}),
        ("x,y,n\n1,2,7\n", "x,y,n\n3,4,NA\n", {"n": [7, None]}),
        ("x,y,n\n1,2,DE\n", "x,y,n\n3,4,NA\n", {"n": ["DE", "NA"]}),
    ],
)
def test_a_later_file_fills_the_attributes_of_the_first(tmp_path, path, first, later, expected):
    (tmp_path / "first.csv").write_text(first)
    (tmp_path / "later.csv").write_text(later)
    engine.build(path, tmp_path / "first.csv", attributes=[3])
    with engine.open(path, writable=True) as index:
        index.add(tmp_path / "later.csv")
        assert index.attributes([0, 1]).to_pydict() == expected
        assert index.get([1]).tolist() == [[3, 4]]


def test_an_attribute_that_came_after_the_build_stays_text(tmp_path, path):
    engine.build(path, np.empty((0, 1)))
    with engine.open(path, writable=True) as index:
        for code in ("007", "123"):
            (tmp_path / "rows.csv").write_text(f"x,code\n1,{code}\n")
            index.add(tmp_path / "rows.csv", attributes=["code"])
        assert index.attributes([0, 1])["code"].to_pylist() == ["007", "123"]


def test_a_misspelled_column_is_not_dropped_in_silence(path):
    engine.build(path, {"x": [1.0], "year": [1990]}, attributes=["year"])
    with engine.open(path, writable=True) as index, pytest.warns(UnusedColumnsWarning, match="yaer"):
        index.add({"x": [2.0], "yaer": [1991]})


def test_chunks_are_the_callers_to_change(path):
    engine.build(path, np.eye(2))
    with engine.open(path, writable=True) as index:
        index.add(np.ones(2))
        for chunk in index.chunks():
            chunk.ids[:], chunk.vectors[:] = 9, 9
        index.compact()
        assert index.get([0, 1, 2]).tolist() == [[1, 0], [0, 1], [1, 1]]
