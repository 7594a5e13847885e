"""`update` changes attributes and nothing else, wherever the new values are kept."""

import datetime
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import engine
from engine.catalog import merging
from tests.attributes.test_tables import COLUMNS


@pytest.fixture(params=["in the catalog", "in patches"])
def index(request, line, monkeypatch):
    """The line, and the pending rows 100 and 101."""
    if request.param == "in patches":
        monkeypatch.setattr(merging, "MAX_EDIT_BYTES", 0)
    line.add([[100.0], [101.0]], keys=["k100", "k101"], attributes={"year": [2100, 2101]})
    return line


def passing(index, where):
    return sorted(index.search_radius([0.0], 1000, where=where).ids.tolist())


def states(index):
    """The same rows as this handle sees them, as a new one does, and after a merge."""
    yield index
    with engine.open(index.path) as reopened:
        yield reopened
    assert engine.verify(index.path).problems == []
    index.compact()
    assert not list(index.path.glob("*.patch"))
    yield index


def test_rows_are_named_by_id_key_or_condition(index, path):
    segments = {file: file.read_bytes() for file in path.glob("*.segment")}
    assert passing(index, "year < 2002") == [0, 1]
    assert index.update([101, 0], attributes={"year": [1, 3000], "stars": [5, 4]}) == 2
    assert index.update(keys="k7", attributes={"year": 2}) == 1
    assert index.update(where="id in $ids", params={"ids": [100, 9, 3]}, attributes={"stars": [1, 2, 3]}) == 3
    assert index.update(where="stars = 2 or year = 2", attributes={"tag": "ab"}) == 2
    assert (
        index.update(where="year < 0", attributes={"never": 1})
        == index.update([], attributes={"year": []})
        == 0
    )
    assert {file: file.read_bytes() for file in path.glob("*.segment")} == segments
    for state in states(index):
        assert passing(state, "year < 2002") == [1, 7, 101]
        assert state.attributes([0, 3, 7, 9, 50, 100, 101]).to_pydict() == {
            "year": [3000, 2003, 2, 2009, 2050, 2100, 1],
            "stars": [4, 1, None, 2, None, 3, 5],
            "tag": [None, None, "ab", "ab", None, None, None],
        }
        hits = state.search([[7.9], [101.0]], k=3, max_distance=1.5).to_arrow()
        assert hits["key"].to_pylist() == ["k8", "k7", "k9", "k101", "k100"]
        assert hits["year"].to_pylist() == [2008, 2, 2009, 1, 2100]


def test_every_type_can_be_set_and_cleared(index):
    values = pa.table(COLUMNS)
    index.update([5, 100, 60], attributes=values)
    index.update([60, 100, 5], attributes=values)
    index.update([61], attributes=values.slice(0, 1))
    index.update([61], attributes=dict.fromkeys(COLUMNS))
    for state in states(index):
        assert state.attributes([60, 100, 5, 61]).drop_columns("year").equals(values.take([0, 1, 2, None]))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"a": pa.scalar([1, 2])}, [[1, 2], [1, 2]]),
        ({"a": bytearray(b"xy")}, [b"xy", b"xy"]),
        ({"a": {"x": 1}}, [{"x": 1}, {"x": 1}]),
        ({"a": np.float32(0.5), "year": [1, 2]}, [0.5, 0.5]),
        ({"a": datetime.date(2020, 1, 2)}, [datetime.date(2020, 1, 2)] * 2),
        (pd.DataFrame({"a": [np.nan, 2.5]}), [None, 2.5]),
        ([{"a": "x"}, {"a": None}], ["x", None]),
    ],
)
def test_forms_of_values(line, attributes, expected):
    line.update([8, 2], attributes=attributes)
    assert line.attributes([8, 2])["a"].to_pylist() == expected


def test_a_set_of_rows_takes_one_value_for_all(line):
    assert line.update(keys={"k1", "k2"}, attributes={"year": 7}) == 2
    assert passing(line, "year = 7") == [1, 2]


def test_a_dict_that_lacks_a_name_keeps_that_value(index):
    index.update([1, 2, 100], attributes=[{"year": None}, {"stars": 3}, {}])
    assert index.attributes([1, 2, 100]).to_pydict() == {"year": [None, 2002, 2100], "stars": [None, 3, None]}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"ids": [1, 500]}, "No row has the id 500"),
        ({"ids": [1, 4]}, "No row has the id 4"),
        ({"keys": ["k1", "k4"]}, "No row has the key 'k4'"),
        ({"ids": [1, 1]}, "id 1 is given more than once"),
        ({"keys": ["k100", "k100"]}, "key 'k100' is given more than once"),
        ({"ids": [1, 2], "attributes": {"id": [1, 2], "year": [3, 4]}}, "cannot change a row's id"),
        ({"ids": [1], "attributes": {"ID": 2}}, "cannot change a row's id"),
        ({"ids": {8, 1}}, "a set has no order"),
        ({"keys": {"k1", "k2"}}, "a set has no order"),
        ({"ids": [1, 2, 3]}, "3 rows to update, but attributes for 2"),
        ({"where": "id < 3", "attributes": {"year": [1]}}, "3 rows to update, but attributes for 1"),
        ({"ids": [1, 2], "attributes": [{}]}, "names no attribute"),
        ({"ids": [1, 2], "attributes": {}}, "names no attribute"),
        ({"ids": [1, 2], "attributes": "year"}, "must be a dict"),
        ({"ids": [1, 2], "attributes": {"new": [1, 2], "year": [1, 2.5]}}, "is stored as int64"),
        ({"ids": [1, 2], "attributes": {"key": ["a", "b"]}}, "named 'key'"),
        ({"ids": [1, 2], "attributes": {"Year": [1, 2]}}, "differ only in case"),
        ({"where": "yeer > 1"}, "no attribute is named"),
        ({"ids": [1, 2], "params": {"a": 1}}, "Pass where too"),
        ({"ids": [1, 2], "where": "true"}, "exactly one"),
        ({}, "exactly one"),
    ],
)
def test_an_error_changes_nothing(line, arguments, complaint):
    line.add([[100.0]], keys=["k100"])
    line.delete([4])
    before = line.info, line.attributes([1, 2, 100])
    with line.transaction(), pytest.raises(engine.InvalidInputError, match=complaint):
        line.update(**{"attributes": {"year": [1, 2]}} | arguments)
    assert (line.info, line.attributes([1, 2, 100])) == before


def test_no_mask_outlives_an_update_or_its_rollback(index):
    def check(ids):
        assert passing(index, "year < 2001") == ids

    check([0])
    for ids in ([5], [6, 100]):  # The second patch has the name that the first had.
        with suppress(KeyError), index.transaction():
            index.update([0, *ids], attributes={"year": [2050] + [1] * len(ids)})
            check(ids)
            with engine.open(index.path) as other:
                assert passing(other, "year < 2001") == [0]
            raise KeyError
        check([0])
    with engine.open(index.path, writable=True) as other:
        other.update([9], attributes={"year": 1})
    check([0])
    assert index.refresh() and not index.refresh()
    check([0, 9])


def test_a_replaced_value_causes_no_error_in_a_condition(index):
    index.update(where="true", attributes={"code": "1"})
    index.update([3, 100], attributes={"code": "x"})
    with pytest.raises(engine.InvalidInputError):
        passing(index, "code::int = 2")
    index.update([3, 100], attributes={"code": "2"})
    assert passing(index, "code::int = 2") == [3, 100]


def test_a_column_takes_a_wider_type_over_its_old_values(index):
    index.update([1, 100], attributes={"late": None, "tags": [[], None]})
    index.update([2, 101], attributes={"late": ["a", "b"], "tags": [["c"], []]})
    for state in states(index):
        assert state.attributes([1, 2, 100, 101]).drop_columns("year").to_pydict() == {
            "late": [None, "a", None, "b"],
            "tags": [[], ["c"], None, []],
        }


def test_upsert_keeps_updated_values(index):
    index.update([1, 100], attributes={"year": [5, 6]})
    index.upsert([[0.5], [0.25]], ids=[1, 100])
    assert index.attributes([1, 100])["year"].to_pylist() == [5, 6]


@pytest.mark.parametrize("sketches", [True, False])
def test_patches_stay_few_and_leave_other_columns_alone(path, monkeypatch, sketches):
    monkeypatch.setattr(merging, "MAX_EDIT_BYTES", 0)
    random, names = np.random.default_rng(0), [f"c{number}" for number in range(12)]
    engine.build(path, random.normal(size=(2000, 1)), sketches=sketches).close()
    expected = {name: np.full(2000, None) for name in names}
    with engine.open(path, writable=True, memory="32MB") as index:
        assert index.update(where="true", attributes={"text": "long " * 1000}) == 2000
        texts = set(path.glob("*.patch"))
        for step in range(40):
            ids = random.choice(2000, random.choice([1, 20, 400]), replace=False)
            name = names[step % 12] if step < 24 else "c0"
            expected[name][ids] = step
            index.update(ids, attributes={name: step})
            assert texts <= (patches := set(path.glob("*.patch"))) and len(patches) <= merging.MAX_PATCHES
        found = index.attributes(range(2000))
        assert found.select(names).to_pydict() == {name: each.tolist() for name, each in expected.items()}
        assert passing(index, "c0 = 39 and text is not null") == sorted(ids)
    assert engine.verify(path).problems == []


@pytest.mark.parametrize("sketches", [True, False])
def test_many_keys_find_the_same_rows_as_few(path, monkeypatch, sketches):
    monkeypatch.setattr("engine.attributes.table.SCAN_BYTES", 4000)
    keys = np.array([f"k{number}" for number in range(1000)])
    vectors = np.random.default_rng(0).normal(size=(1000, 2))
    engine.build(path, vectors[:900], keys=keys[:900], sketches=sketches).close()
    with engine.open(path, writable=True) as index:
        index.add(vectors[900:], keys=keys[900:])
        index.upsert(vectors[:5], keys=keys[:5])
        assert index.delete(keys=keys[[7, 950]]) == 2
        ids = np.random.default_rng(0).permutation(np.delete(np.arange(1000), [7, 950]))
        assert index.update(keys=keys[ids], attributes={"twice": 2 * ids}) == 998
        assert index.count("twice = 2 * id") == 998
        assert index.ids_of(keys[ids].repeat(2)).tolist() == ids.repeat(2).tolist()
        with pytest.raises(engine.InvalidInputError, match="No row has the key 'k7'"):
            index.update(keys=keys, attributes={"twice": 0})
