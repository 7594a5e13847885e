import gzip
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import engine


def test_build_reads_a_published_table_and_says_how(run):
    Path("tao.dat.gz").write_bytes(gzip.compress(b"1 80 3 . 26.1\n2 80 4 7.5 25.0\n3 81 5 8.5 24.5\n"))
    done = run("build tao.dat.gz tao.idx --columns 2,4-5 --missing drop --metric seuclidean")
    assert "Coordinates: 2, 4, 5\nUnused: 1, 3\nRows dropped for missing values: 1\n" in done.err
    assert done.out == ""
    assert run("query tao.idx tao.dat.gz -k 1 --missing drop").column("id") == [1, 2]


def test_build_passes_on_its_settings(run, points):
    run(
        "build points.npy points.npy x.idx --tree vptree --clustering none --metric seuclidean "
        "--scales 1,2,3 --dtype uint8 --block-size 1KiB --no-sketches --memory 8MB"
    )
    expected = {"rows": 4000, "tree": "vptree", "clustering": None, "scales": [1, 2, 3], "dtype": "uint8"}
    expected |= {"block_size": 1024, "sketches": False}
    assert json.loads(run("info x.idx --json").out).items() >= expected.items()
    run("build points.npy x.idx --overwrite")
    assert re.search(r"rows +2,000", run("info x.idx").out)


def test_text_options_settle_a_doubt(run):
    Path("rows.txt").write_text("10\t20\n1,500\t2\n")
    run(r"build rows.txt rows.idx --header --separator '\t' --decimal ,")
    assert run("export rows.idx").out == "id,10,20\n0,1.5,2\n"


def test_unused_columns_are_named_once(run):
    pq.write_table(pa.table({"vector": [[1.0, 2.0]], "note": ["a"]}), "rows.parquet")
    assert run("build rows.parquet rows.idx").err.count("note") == 1


def test_add_upsert_delete_and_compact(run, table):
    Path("more.csv").write_text("year,z,y,x,name\n1,3,2,1,0007\n2,0.5,0,0,new\n")
    assert "--upsert" in run("add table.idx more.csv", 1).err
    assert "Added 1 row and replaced 1" in run("add table.idx more.csv --upsert").err
    assert run("query table.idx --vector 1,2,3 --where 'year < 3'").column("id") == [7, 2000]

    Path("keys.txt").write_bytes(b"\xef\xbb\xbf0003\r\n\r\n0004\r\nabsent\r\n")
    assert "Deleted 2 rows (1 not found)" in run("delete table.idx --keys-file keys.txt").err
    run("delete table.idx --ids 0,1 --ids 2")
    run("delete table.idx --key new")
    run("delete table.idx --where 'year > 1998'")
    compacted = json.loads(run("compact table.idx --json").out)
    assert compacted["deleted_rows"] == 0 < compacted["before"]["deleted_rows"]
    assert sorted(run("export table.idx").column("id")) == [row for row in range(5, 2000) if row % 20 <= 18]


def test_add_rounds_only_on_request(run, plain):
    Path("more.csv").write_text("0.1,0.2,0.3\n")
    assert "--dtype float32" in run("add plain.idx more.csv", 1).err
    assert "Added 1 row (id 2000)" in run("add plain.idx more.csv --dtype float32").err


def test_export_says_what_the_format_left_out(run, table, points):
    assert "keys, attributes" in run("export table.idx rows.npy").err
    assert (np.load("rows.npy") == points).all()


def test_damage_is_reported_and_the_rest_is_saved(run, plain, points):
    assert json.loads(run("verify plain.idx --json").out) == {"ok": True, "problems": []}
    with engine.open("plain.idx") as index:
        segment, info = index.snapshot.stored[0].segment, index.info
        path, page = segment.path, segment.regions.leaves
        del segment
    content = bytearray(path.read_bytes())
    content[page * info.block_size] ^= 1
    path.unlink()
    path.write_bytes(content)

    assert f"page {page}" in run("verify plain.idx", 1).out
    assert "--salvage" in run("export plain.idx rows.npz", 1).err
    assert not Path("rows.npz").exists()
    assert f"{info.page_size} rows are lost" in run("export plain.idx rows.npz --salvage").err
    with np.load("rows.npz") as saved:
        assert len(saved["id"]) == 2000 - info.page_size
        assert (saved["vector"] == points[saved["id"]]).all()


def test_a_folder_an_export_and_a_join_by_name(run):
    table = pa.table({"x": [0.0, 5.0], "y": [1.0, 9.0], "name": ["a", "b"], "year": [2020, 2021]})
    pq.write_to_dataset(table, "folder", partition_cols=["year"])
    run("build folder a.idx --key-column name --attributes year")
    run("build folder b.idx --columns y,x")
    pairs = run("join a.idx b.idx --radius 0")
    assert sorted(zip(pairs.column("left_key", str), pairs.column("right"), strict=True)) == [
        ("a", 0),
        ("b", 1),
    ]
    run("export a.idx rows.npz")
    run("build rows.npz c.idx --id-column id --key-column key --attributes year")
    assert "Deleted 1 row" in run("delete c.idx --ids 0.0").err
    assert run("query c.idx folder --columns x,y -k 1 --where 'year = 2021'").column("key", str) == ["b", "b"]


def test_a_guess_is_told_once(run):
    Path("a.csv").write_text("x;y\n1,5;2,5\n")
    for line in ("build a.csv a.idx", "add a.idx a.csv", "query a.idx a.csv"):
        assert run(line).err.count("decimal marks") == 1


def test_quotes_and_titles_can_be_settled(run):
    Path("a.csv").write_text('1,2,3\n"a,1,1\nb",2,2\n')
    run("build a.csv a.idx --key-column 1 --skip 1 --quote none --no-header")
    assert run("query a.idx --vector 1,1").column("key", str) == ['"a', 'b"']


def test_the_metric_and_the_bits_come_from_the_file(run):
    h5py = pytest.importorskip("h5py")
    words = np.array([[0], [2**64 - 1]], np.uint64)
    with h5py.File("a.hdf5", "w") as file:
        file["train"], file["test"], file.attrs["distance"] = np.eye(2), [[3.0, 0.0]], "angular"
    run("build a.hdf5 a.idx")
    assert run("query a.idx a.hdf5").column("distance", float) == [0, 1]
    np.save("words.npy", words)
    run("build words.npy b.idx --metric hamming")
    assert run("query b.idx words.npy").column("distance", float) == [0, 64, 0, 64]


def test_update_and_backup(run, table):
    Path("stars.csv").write_text("stars,name,code\n4,0007,01\n,0002,02\n")
    assert "2 rows" in run("update table.idx stars.csv --key-column name").err
    run(
        "update table.idx --where 'id = $n' --param n:=9 "
        "--set year=7 --set code=03 --set zip=007 --set ok=true"
    )
    run("update table.idx --key 0002 --set year:=null --set 'tags:=[1, 2]'")
    for line, status in [
        ("--ids 7 --set year=soon", 2),
        ("--ids 7,5000 --set year=1", 1),
        ("--set year=1", 2),
        ("stars.csv", 2),
        ("stars.csv --id-column stars", 1),
        ("points.npy --id-column 1", 1),
    ]:
        run(f"update table.idx {line}", status)
    assert "commit 4" in run("backup table.idx copy.idx").err
    assert "not a backup" in run("backup copy.idx table.idx", 1).err
    assert engine.open("copy.idx").attributes([2, 7, 9]).to_pydict() == {
        "year": [None, 1987, 7],
        "stars": [None, 4, None],
        "code": ["02", "01", "03"],
        "zip": [None, None, "007"],
        "ok": [None, None, True],
        "tags": [[1, 2], None, None],
    }
