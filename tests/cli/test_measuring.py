"""The commands for measuring: compare, query --stats and export --clusters."""

import csv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import engine


def test_compare_answers_the_first_question_on_one_screen(run, table):
    done = run("compare table.csv --key-column name --attributes year")
    assert "Held out 200 rows" in done.err and "Coordinates: x, y, z" in done.err
    assert "1,800 rows of 3 float64" in done.out and "scan" in done.out
    assert [line.split()[1] for line in done.out.splitlines() if line.startswith("ctree")] == [
        "exact",
        "0.95",
    ]
    assert max(map(len, done.out.splitlines())) <= 80 and len(done.out.splitlines()) < 12


def test_compare_writes_and_draws_every_combination(run, points):
    options = "--tree ctree,vptree --block-size 512,1000 --no-sketches --clustering none --sample 900 -k 3"
    done = run(f"compare points.npy {options} --output table.parquet --plot table.svg")
    assert "sample of 1,100 of the 2,000 rows" in done.err and "1 kB and 1 more: block_size" in done.out
    settings = {"tree": ["ctree", "vptree"], "block_size": [512, 1000], "sketches": False, "clustering": None}
    assert (
        pq.read_table("table.parquet")["pages"]
        == engine.compare(points, k=3, sample=900, **settings)["pages"]
    )
    assert "<svg" in Path("table.svg").read_text()
    assert run("compare points.npy --queries points.npy --batch yes,no --format csv").column("tree", str) == [
        "ctree",
        "ctree",
        "scan",
    ]


@pytest.mark.parametrize(
    ("options", "status", "complaint"),
    [
        ("--plot x.bmp", 1, "Cannot draw"),
        ("--output x.doc", 1, "format is unknown"),
        ("--output points.npy", 2, "would replace"),
        ("-k 1,many", 2, "'many'"),
        ("--sketches maybe", 2, "yes or no"),
    ],
)
def test_compare_refuses_before_it_works(run, points, monkeypatch, options, status, complaint):
    monkeypatch.setattr(engine, "compare", pytest.fail)
    assert complaint in run(f"compare points.npy {options}", status).err


@pytest.mark.parametrize("asked", ["-k 3", "--radius 2"])
def test_each_querys_counts_are_saved(run, plain, points, asked):
    done = run(f"query plain.idx points.npy {asked} --stats stats.csv")
    index = engine.open("plain.idx")
    io = (index.search(points, 3) if "k" in asked else index.search_radius(points, 2)).io
    saved, expected = list(csv.DictReader(Path("stats.csv").read_text().splitlines())), io.to_arrow()
    for name in set(expected.column_names) - {"cache_misses"}:
        assert [float(row[name]) for row in saved] == expected[name].to_pylist()
    assert expected["pages"].to_pylist() == io.pages.tolist()
    assert f"{100 * io.bytes.mean() / points.nbytes:.3g}% of a full scan's bytes" in done.err
    assert "would replace" in run("query plain.idx points.npy --stats a.csv --output a.csv", 2).err


def test_clusters_are_exported_with_keys(run, points):
    labels = np.arange(len(points)) % 3 * 10
    engine.build("x.idx", points, clustering=labels, keys=[f"k{row}" for row in range(len(points))])
    done = run("export x.idx --clusters")
    assert done.column("cluster") == labels.tolist() and done.rows[4] == {
        "id": "4",
        "cluster": "10",
        "key": "k4",
    }
