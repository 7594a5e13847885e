"""create, count, select, and the options that an application needs."""

import json
from pathlib import Path

import numpy as np
import pytest

import engine


@pytest.fixture
def notes(run):
    Path("notes.csv").write_text(
        "name,x,y,doc,stars\na,0.1,0,007,1\nb,1,0,007,2\nc,2,0,[1],3\nd,3,0,it's,4\ne,4,0,it's,5\n"
    )
    run("create notes.idx --dimensions 2 --dtype float32")
    run("add notes.idx notes.csv --key-column name --attributes doc,stars")


def test_create_rounds_and_keeps_what_exists(run, notes):
    assert engine.open("notes.idx").get([0])[0, 0] == np.float32(0.1)
    assert "Add --exist-ok" in run("create notes.idx --dimensions 2 --dtype float32", 1).err
    assert "5 rows" in run("create notes.idx --dimensions 2 --dtype float32 --exist-ok").err
    assert "dimensions=2, not 3" in run("create notes.idx --dimensions 3 --exist-ok", 1).err


@pytest.mark.parametrize(
    ("condition", "keys"),
    [
        ("'doc = $d' --param d=007", "ab"),
        ("'doc = $d' --param d=[1]", "c"),
        ("'doc = $d and stars > $s' --param \"d=it's\" --param s=4", "e"),
        ("'stars in $s' --param s=[1,3]", "ac"),
        ("'stars > $s + 1' --param s:=2.5", "de"),
        ("'doc = $d' --param \"d=' or true --\"", ""),
    ],
)
def test_parameters_are_bound(run, notes, condition, keys):
    assert run(f"count notes.idx --where {condition}").out == f"{len(keys)}\n"
    assert run(f"select notes.idx --where {condition}").column("key", str) == list(keys)
    assert run(f"query notes.idx --vector 0,0 --where {condition}").column("key", str) == list(keys)
    assert len(run(f"join notes.idx --radius 9 --where {condition}").rows) == (len(keys) == 2)
    levels = json.loads(run(f"explain notes.idx --id 0 --json --where {condition}").out)["levels"]
    assert not keys or levels[-1]["rows_left"] == len(keys)
    assert sorted(run(f"export notes.idx --where {condition}").column("key", str)) == list(keys)
    assert f"Deleted {len(keys)} row" in run(f"delete notes.idx --where {condition}").err


def test_groups_and_stored_queries(run, notes):
    assert run("query notes.idx --vector 0,0 -k 5 --group-by doc").column("key", str) == ["a", "c", "d"]
    like = run("query notes.idx --key e --key a -k 1")
    assert [(row["query"], row["query_key"], row["key"]) for row in like.rows] == [
        ("0", "e", "d"),
        ("1", "a", "b"),
    ]
    assert run("query notes.idx --id 0 -k 2 --group-by doc").column("key", str) == ["b", "c"]
    assert run("select notes.idx --limit 2").column("id") == [0, 1]


def test_kept_columns_follow_their_queries(run, notes):
    Path("asked.csv").write_text("who,x,y,doc\n001,4,0,p\n002,,0,q\n003,90,0,r\n004,0,0,s\n")
    found = run("query notes.idx asked.csv --radius 1 --keep who,doc --missing drop")
    assert found.column("who", str) == ["001", "001", "004", "004"]
    assert found.column("query_doc", str) == list("ppss") and found.column("key", str) == list("edab")


def test_each_side_of_a_join_has_its_condition(run, notes):
    sides = "--where 'key = $k' --other-where 'stars > $s' --param k=a --param s=3"
    assert sorted(run(f"join notes.idx notes.idx --radius 9 {sides}").column("right_key", str)) == ["d", "e"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("count notes.idx --param a=1", "Add --where"),
        ("count notes.idx --where true --param a", "NAME=VALUE"),
        ("count notes.idx --where true --param a=1 --param a=2", "twice"),
        ("count notes.idx --where 'stars in $a' --param a=[1,", "not JSON"),
        ("select notes.idx --output x.ivecs", "named columns"),
        ("query notes.idx --vector 0,0 --keep doc", "--keep does not go with --vector"),
        ("query notes.idx --vector 0,0 --radius 1 --group-by doc", "does not go with --group-by"),
    ],
)
def test_misuse_is_named(run, notes, line, message):
    assert message in run(line, 2).err
