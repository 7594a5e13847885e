import datetime
import os
import subprocess
import sys

import numpy as np
import pytest

import engine
from engine.catalog import Store
from engine.conditions.condition import Condition

ATTRIBUTES = {
    "year": [1989, 1990, None, 1992, 1993],
    "site": ["east", "it's", "east", None, "west"],
    "Sea Level": [0.5, 1.5, 2.5, 3.5, 4.5],
}


@pytest.fixture
def index(tmp_path):
    engine.build(tmp_path / "index", np.arange(5.0)[:, None], keys=list("abcde"), attributes=ATTRIBUTES)
    with engine.open(tmp_path / "index", writable=True) as index:
        yield index


def passing(index, where=None, allow=None):
    return [id_ for id_ in index.search([0.0], k=9, where=where, allow=allow).ids[0].tolist() if id_ >= 0]


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("year >= 1990 and site = 'west'", [4]),
        ("YEAR in (1989, 1992)", [0, 3]),
        ("not year > 1989", [0]),
        ("year is null or site is null", [2, 3]),
        ("site = 'it''s' -- ; drop", [1]),
        ('"Sea Level" between 1 and 3', [1, 2]),
        ("upper(site) like 'E%' or site = '; select 1'", [0, 2]),
        ("key in ('a', 'e') or id = 2", [0, 2, 4]),
        ("true", [0, 1, 2, 3, 4]),
        ("null", []),
    ],
)
def test_conditions_mean_what_they_do_in_sql(index, where, ids):
    assert passing(index, where) == ids


@pytest.mark.parametrize(
    "where",
    [
        "",
        "yaer > 1",
        "year >",
        "site",
        "year",
        "year - 1990",
        "year > 1990 site",
        "age(make_date(year, 1, 1)) > interval 1 day",
        "year > 1; select 1",
        "year > 1) or (true",
        "true union select true",
        "true, false",
        "year in (select 1990)",
        "year > avg(year)",
        "row_number() over () = 1",
        "columns(*) is null",
        "#1 = 1",
        "year = ?",
        "random() < 0.5",
        "year < year(current_date)",
        "current_setting('threads') = 1",
        "unnest([true, true])",
        "site = '\ud800'",
        "(not " * 5000 + "true" + ")" * 5000,
        7,
    ],
    ids=lambda where: ascii(where)[:30],
)
def test_anything_but_one_condition_on_a_row_is_refused(index, where):
    for use in (lambda: passing(index, where), lambda: index.delete(where=where)):
        with pytest.raises(engine.InvalidInputError, match="where"):
            use()
    assert len(index) == 5


def test_times_are_in_utc_on_any_machine(tmp_path):
    seen = [datetime.datetime(2020, 1, 1, hour, tzinfo=datetime.UTC) for hour in (1, 23)]
    engine.build(tmp_path, np.eye(2), attributes={"seen": seen})
    script = "import sys, engine; print(*engine.open(sys.argv[1]).snapshot.select(sys.argv[2]).counts)"
    command = [sys.executable, "-c", script, tmp_path, "seen < '2020-01-02' and day(seen) = 1"]
    assert subprocess.check_output(command, env=os.environ | {"TZ": "Asia/Tokyo"}).split() == [b"2"]


def test_a_condition_can_neither_read_nor_write_a_file(index, tmp_path):
    (tmp_path / "years.csv").write_text("year\n1990\n")
    for where in (
        f"year in (select year from '{tmp_path}/years.csv')",
        f"true; copy (select 1) to '{tmp_path}/written.csv'",
    ):
        with pytest.raises(engine.InvalidInputError):
            passing(index, where)
    assert not (tmp_path / "written.csv").exists()


def test_allow_combines_with_where_and_deletions(index):
    index.add([[5.0]], keys=["f"], attributes={"year": [2000]})
    index.delete([3])
    assert passing(index, allow=[5, 3, 1, 1, 77]) == [1, 5]
    assert passing(index, "year > 1990", allow={0, 3, 4, 5}) == [4, 5]
    assert passing(index, allow=[]) == []
    with pytest.raises(engine.InvalidInputError, match="flatnonzero"):
        passing(index, allow=np.ones(6, bool))


def test_a_repeated_condition_is_not_evaluated_again(index, tmp_path, monkeypatch):
    evaluated, passes = [], Condition.passes
    monkeypatch.setattr(Condition, "passes", lambda *given: evaluated.append(given) or passes(*given))
    store = Store(tmp_path / "index", writable=True)
    assert store.snapshot.select("year > 1989") is store.snapshot.select("year > 1989")
    store.delete([1])
    assert store.snapshot.select("year > 1989").counts == (2,)
    assert len(evaluated) == 1


def test_each_value_of_a_parameter_has_its_own_selection(index):
    select, where = index.snapshot.select, "site = $site and year in $years"
    assert select(where, params={"site": "east", "years": [1989, 1993]}).counts == (1,)
    assert select(where, params={"site": "east", "years": [1993]}).counts == (0,)
    assert select(where, [0, 3], {"site": "west", "years": [1993]}).counts == (0,)
    assert select("year > $y", params={"y": 1}) is select("year > $y", params={"y": 1})
    for where, params in (("year > $y", {"y": True}), ("year > $y", [1]), (None, {"y": 1})):
        with pytest.raises(engine.InvalidInputError):
            select(where, params=params)


def test_ids_can_be_named_without_attributes(tmp_path):
    engine.build(tmp_path, np.arange(3.0)[:, None], ids=[7, 2**53 + 1, 0]).close()
    with engine.open(tmp_path, writable=True) as index:
        index.add([[3.0]], ids=[8])
        assert passing(index, "id > 0 and id <> 9007199254740992") == [7, 2**53 + 1, 8]
        with pytest.raises(engine.InvalidInputError, match="no attribute is named 'key'"):
            passing(index, "key = 'a'")
        index.add([[4.0]], ids=[9], attributes={"year": [1990]})
        assert index.delete(where="id >= 7 and year is null") == 3
        assert passing(index) == [0, 9]


def test_an_attribute_hides_the_id_and_the_key(build):
    index = build([[0.0], [1.0]], keys=["a", "b"], attributes={"Id": [1, 0], "KEY": ["b", "a"]})
    assert passing(index, "id = 0 and key = 'a'") == [1]


@pytest.mark.parametrize(
    "remove", [lambda i: i.delete([1]), lambda i: i.upsert([[1.0]], ids=[1], attributes={"s": ["0"]})]
)
def test_only_live_rows_cause_errors(tmp_path, remove):
    def fails(index):
        with pytest.raises(engine.InvalidInputError, match="oops"):
            passing(index, "s::int > 5")

    engine.build(tmp_path, np.arange(8.0)[:, None], attributes={"s": ["9", "oops", *"123456"]}).close()
    with engine.open(tmp_path, writable=True) as index:
        older = index.snapshot
        with pytest.raises(ZeroDivisionError), index.transaction():
            remove(index)
            index.delete([0])
            assert passing(index, "s::int > 5") == [7]
            raise ZeroDivisionError
        fails(index)
        remove(index)
        assert passing(index, "s::int > 5") == [0, 7]
        with pytest.raises(engine.InvalidInputError, match="oops"):
            older.select("s::int > 5")
        assert index.delete(where="s::int > 5") == 2
