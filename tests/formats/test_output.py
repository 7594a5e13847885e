import csv
import datetime
import io
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine.errors import InvalidInputError
from engine.formats import Chunk, open_source
from engine.formats.output import RESULT_FORMATS, ROW_FORMATS, Exported, open_results, write_rows
from engine.formats.text import Delimited
from tests.systems import posix_only

HITS = pa.table(
    {
        "query": [0, 0, 2],
        "rank": [1, 2, 1],
        "id": [5, 7, 9],
        "distance": [0.1 + 0.2, 1 / 3, 5e-324],
        "key": ["007", 'a,"b"\né', "=1+1"],
        "year": [1990, None, 2001],
    }
)


def write(path, table=HITS, **options):
    with open_results(path, **options) as writer:
        writer.write(table.slice(0, 0))
        for row in range(len(table)):
            writer.write(table.slice(row, 1))
    return path


def test_csv_goes_to_standard_output(capsysbinary):
    write(None)
    text = capsysbinary.readouterr().out.decode()
    assert text.startswith('query,rank,id,distance,key,year\n0,1,5,0.30000000000000004,"007",1990\n')
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [float(row["distance"]) for row in rows] == HITS["distance"].to_pylist()
    assert [row["key"] for row in rows] == ["007", 'a,"b"\né', "'=1+1"]


def test_no_cell_or_name_is_a_formula(tmp_path):
    table = pa.table({"=a": ["+a", "-1+2", "@b", "\t=c", " =d", "-5", "a=b"]})
    cells = [row[0] for row in csv.reader(io.StringIO(write(tmp_path / "a.csv", table).read_text()))]
    assert cells == ["'=a", "'+a", "'-1+2", "'@b", "'\t=c", "' =d", "-5", "a=b"]


@pytest.mark.parametrize(
    "start", ["\0", "\n", "\r\n ", "\x1f", "\u00a0", "\u200b", "\ufeff", "\u3000", "'\n"]
)
def test_a_formula_behind_invisible_text_stays_text_and_comes_back(tmp_path, start):
    texts = [f"{start}=1+1", f"{start}@a", f"{start}b"]
    path = write(tmp_path / "a.csv", pa.table({"x": [1, 2, 3], "k": texts}))
    with path.open(newline="", encoding="utf-8") as file:
        written = [row[1] for row in csv.reader(file)]
    assert written[1:3] == [f"'{text}" for text in texts[:2]]
    assert next(Delimited(str(path), None).read([(1, pa.string())], 9, 0))[0].to_pylist() == texts


def test_times_that_arrow_cannot_write(tmp_path):
    table = pa.table({"t": pa.array([10**12], pa.timestamp("s")), "d": pa.array([10**8], pa.date32())})
    assert write(tmp_path / "a.csv", table).read_text() == 't,d\n"33658-09-27T01:46:40","275760-09-13"\n'


def test_times_beyond_the_year_9999(tmp_path):
    seconds = [0, 253402300800]
    table = pa.table(
        {
            "t": pa.array(seconds, pa.timestamp("s")),
            "d": pa.array([0, 2932897], pa.date32()),
            "l": pa.array(
                [[{"t": each}] for each in seconds], pa.list_(pa.struct({"t": pa.timestamp("s", "UTC")}))
            ),
        }
    )
    assert list(map(json.loads, write(tmp_path / "a.jsonl", table).read_text().splitlines())) == [
        {"t": "1970-01-01T00:00:00", "d": "1970-01-01", "l": [{"t": "1970-01-01T00:00:00+00:00"}]},
        {"t": "10000-01-01T00:00:00", "d": "10000-01-01", "l": [{"t": "10000-01-01T00:00:00+00:00"}]},
    ]


def test_typed_formats_keep_every_value(tmp_path):
    assert pq.read_table(write(tmp_path / "a.parquet")).equals(HITS)
    assert pa.ipc.open_file(write(tmp_path / "a.arrow")).read_all().equals(HITS)
    lines = write(tmp_path / "a.jsonl").read_bytes().splitlines()
    assert list(map(json.loads, lines)) == HITS.to_pylist()


def test_npz_has_columns_and_matrices(tmp_path):
    with np.load(write(tmp_path / "a.npz", k=2, queries=4)) as file:
        assert all(file[name].tolist() == HITS[name].to_pylist() for name in HITS.column_names[:5])
        assert (file["year"].tolist(), file["year_missing"].tolist()) == (
            [1990, 0, 2001],
            [False, True, False],
        )
        assert file["ids"].tolist() == [[5, 7], [-1, -1], [9, -1], [-1, -1]]
        assert file["distances"][2].tolist() == [5e-324, np.inf]


def test_unusual_attributes(tmp_path):
    day, moment = datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)
    columns = {
        "d": day,
        "t": moment,
        "l": [1.0, np.nan],
        "b": b"\xff",
        "f": np.inf,
        "yes": True,
        "none": None,
    }
    table = pa.table({name: [value, None] for name, value in columns.items()})
    first = json.loads(write(tmp_path / "a.jsonl", table).read_text().splitlines()[0])
    assert list(first.values()) == ["2020-01-02", "2020-01-02T03:00:00", [1, None], "/w==", None, True, None]
    assert ',"[1.0,null]","/w==",inf,true,\n' in write(tmp_path / "a.csv", table).read_text()
    with np.load(write(tmp_path / "a.npz", table)) as file:
        assert (file["d"].tolist(), file["t"][0], file["yes"].tolist()) == (
            [day, None],
            moment,
            [True, False],
        )


def test_ground_truth_layouts(tmp_path):
    ivecs, truth = tmp_path / "a.ivecs", tmp_path / "a.gt"
    assert write(ivecs, k=2, queries=3).read_bytes() == struct.pack("<9i", 2, 5, 7, 2, -1, -1, 2, 9, -1)
    assert write(ivecs, queries=4).read_bytes() == struct.pack("<7i", 2, 5, 7, 0, 1, 9, 0)
    padded = (5, 7, -1, -1, 9, -1, 0.3, 1 / 3, np.inf, np.inf, 0, np.inf)
    assert write(truth, k=2, queries=3).read_bytes() == struct.pack("<8i6f", 3, 2, *padded)
    assert write(truth, queries=3).read_bytes() == struct.pack("<8i3f", 3, 3, 2, 0, 1, 5, 7, 9, 0.3, 1 / 3, 0)


def test_many_queries_keep_their_own_hits(tmp_path, monkeypatch):
    monkeypatch.setattr("engine.formats.output.truth._HITS_AT_ONCE", 2)
    assert write(tmp_path / "a.ivecs", queries=4).read_bytes() == struct.pack("<7i", 2, 5, 7, 0, 1, 9, 0)
    ids = np.fromfile(write(tmp_path / "a.ibin", k=2, queries=4), "<i4", 10)
    assert ids.tolist() == [4, 2, 5, 7, -1, -1, 9, -1, -1, -1]


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("a.ibin", {"query": [0], "id": [2**31], "distance": [1.0]}, "limit"),
        ("a.ivecs", {"query": [0], "id": [2**31], "distance": [1.0]}, "limit"),
        ("a.gt", {"query": [0], "id": [2**32 - 1], "distance": [1.0]}, "limit"),
        ("a.gt", {"query": [0], "id": [1], "distance": [1e100]}, "float32"),
        ("a.gt", {"query": [2**53], "id": [1], "distance": [1.0]}, "numbered"),
        ("a.gt", {"left": [0], "right": [1], "distance": [1.0]}, "queries only"),
        ("a.npz", {"key": ["a\0"]}, "NUL"),
        ("a.xlsx", {}, "unknown"),
        ("a.parquet.gz", {}, "unknown"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, table, message):
    with pytest.raises(InvalidInputError, match=message):
        write(tmp_path / name, pa.table(table))
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [*RESULT_FORMATS, "csv.gz"])
def test_a_failed_write_leaves_the_old_file(save, tmp_path, suffix, monkeypatch):
    path = save("old", f"a.{suffix}")
    with pytest.raises(KeyboardInterrupt), open_results(path, queries=3) as writer:
        writer.write(HITS)
        raise KeyboardInterrupt

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write(path, queries=3)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@posix_only
def test_replacing_keeps_links_and_permissions(save, tmp_path):
    path, link = save("old"), tmp_path / "link.csv"
    path.chmod(0o600)
    link.symlink_to(path)
    with open_results(link):
        pass
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert path.read_text() == "query,rank,id,distance\n"


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "uint8"])
@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "arrow"])
def test_exported_tables_read_back(read, tmp_path, suffix, dtype):
    rows = (np.random.default_rng(0).random((4, 3)) * 100).astype(dtype)
    labels = {"ids": [9, 2**53 + 1, 0, 4], "keys": ["007", "=a", "'=b", "'c"]}
    attributes = {"zip": ["01", "2", None, "-3"], "n": [1, None, 3, 4]}
    chunks = open_source(rows, attributes=attributes, chunk_bytes=64, **labels).chunks()
    assert write_rows(tmp_path / f"a.{suffix}", chunks, dimensions=3, dtype=dtype) == Exported(4)
    got = read(tmp_path / f"a.{suffix}", ids="id", keys="key", attributes="zip,n")
    assert (got.rows, got.ids, got.keys, got.attributes) == (rows.tolist(), *labels.values(), attributes)


@pytest.mark.parametrize("suffix", ["npy", "fvecs", "bvecs", "ivecs", "fbin", "u8bin", "i8bin"])
def test_exported_matrices_are_in_order_of_id(read, tmp_path, suffix):
    path, rows = tmp_path / f"a.{suffix}", np.arange(9.0).reshape(3, 3)
    for ids, omitted in (([2, 0, 1], ()), ([9, 0, 5], ("ids",))):
        chunks = open_source(rows, ids=ids, chunk_bytes=1).chunks()
        assert write_rows(path, chunks, dimensions=3, dtype="float64") == Exported(3, omitted)
        assert read(path).rows == rows[[1, 2, 0]].tolist()
    if suffix != "npy":
        with pytest.raises(InvalidInputError, match=r"cannot hold 0\.1 in id 0"):
            write_rows(path, open_source(rows + 0.1).chunks(), dimensions=3, dtype="float64")


def test_exported_names(tmp_path):
    chunk = Chunk(np.array([[1.5, 2]]), np.array([7]), np.array([0]), None, pa.table({"lat": ["n"]}))
    options = {"dimensions": 2, "dtype": "float64", "layout": {"columns": ["lat", "lon"]}}
    for suffix in ("csv", "jsonl", "npz"):
        write_rows(tmp_path / f"a.{suffix}", [chunk], **options)
    assert (tmp_path / "a.csv").read_text() == 'id,lat_,lon,lat\n7,1.5,2,"n"\n'
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"id": 7, "vector": [1.5, 2], "lat": "n"}
    with np.load(tmp_path / "a.npz") as file:
        assert file["vector"].tolist() == [[1.5, 2]]


def test_an_attribute_keeps_the_metadata_of_its_field(tmp_path):
    schema = pa.schema([pa.field("size", pa.string(), metadata={"order": "low, high"})])
    chunk = Chunk(np.ones((1, 2)), None, np.array([0]), None, pa.table([["low"]], schema=schema))
    write_rows(tmp_path / "a.parquet", [chunk], dimensions=2, dtype="float64")
    assert pq.read_schema(tmp_path / "a.parquet").field("size").metadata == {b"order": b"low, high"}


@pytest.mark.parametrize("suffix", ROW_FORMATS)
def test_exporting_no_rows(read, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    assert write_rows(path, [], dimensions=3, dtype="float32") == Exported(0)
    if suffix in ("npy", "fbin", "parquet", "csv"):
        assert read(path, ids="id" if suffix in ("parquet", "csv") else None).vectors.shape == (0, 3)
