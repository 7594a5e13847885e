import datetime
import os
import subprocess
import sys

import numpy as np
import pytest

import engine
from engine.attributes.condition import Condition
from engine.catalog import Store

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
        "key = 'a'",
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
        "(" * 5000 + "true" + ")" * 5000,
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
    evaluated, matches = [], Condition.matches
    monkeypatch.setattr(
        Condition, "matches", lambda self, table: evaluated.append(table) or matches(self, table)
    )
    store = Store(tmp_path / "index", writable=True)
    assert store.snapshot.select("year > 1989") is store.snapshot.select("year > 1989")
    store.delete([1])
    assert store.snapshot.select("year > 1989").counts == (2,)
    assert len(evaluated) == 1
