"""Several tables as one: folders, and lists of files whose schemas differ."""

import datetime as dt
import errno

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine.errors import InvalidInputError
from engine.formats import UnusedColumnsWarning, open_source
from engine.formats.files import FileOptions
from engine.formats.inputs import open_input

FLOATS = pa.list_(pa.float32())


@pytest.fixture
def files(tmp_path):
    def files(*tables):
        for number, table in enumerate(tables):
            pq.write_table(pa.table(table), tmp_path / f"{number}.parquet")
        return sorted(tmp_path.glob("*.parquet"))

    return files


def test_partitions_are_columns_and_codes_stay_text(read, tmp_path):
    table = {"x": [1.0, 2.0, 3.0], "year": [2020, 2021, None], "zip": ["007", "12", "a/b c"]}
    folder = tmp_path / "run=9"
    pq.write_to_dataset(pa.table(table), folder, partition_cols=["year", "zip"])
    (folder / "_SUCCESS").touch()
    (folder / ".part.crc").write_text("1")
    got = read(folder, attributes="year,zip")
    assert (got.rows, got.attributes) == ([[1], [2], [3]], {"year": table["year"], "zip": table["zip"]})
    assert read(folder / "year=2020", columns="x").source.columns["unused"] == ["zip"]
    assert read(folder, columns="year", missing="drop").rows == [[2020], [2021]]


def test_folders_that_are_no_plain_table_are_refused(read, tmp_path, files):
    with pytest.raises(InvalidInputError, match="no Parquet files"):
        read(tmp_path)
    files({"x": [1.0]})
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InvalidInputError, match="Delta Lake"):
        read(tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_types_are_promoted_in_either_order(read, tmp_path, files, order):
    noon = dt.datetime(2020, 1, 1, 12, 0, 0, 5)
    first = {
        "v": pa.array([[1, 2]], FLOATS),
        "s": pa.nulls(1),
        "t": pa.array([0], pa.timestamp("ms")),
        "n": [1],
    }
    second = {"n": [0.5], "t": [noon], "s": pa.array(["a"]).dictionary_encode()}
    second["v"] = pa.array([[3, 4]], pa.large_list(pa.float32()))
    tables = [first, second][::order]
    for data in (files(*tables), tmp_path, tables):
        got = read(data, attributes="s,t,n")
        assert (got.rows[::order], got.vectors.dtype) == ([[1, 2], [3, 4]], "float32")
        expected = {"s": [None, "a"], "t": [dt.datetime(1970, 1, 1), noon], "n": [1, 0.5]}
        assert {name: values[::order] for name, values in got.attributes.items()} == expected


@pytest.mark.parametrize("order", [1, -1])
def test_a_coordinate_that_one_file_leaves_null_is_missing(read, files, order):
    paths = files({"x": [1.0], "y": pa.nulls(1)}, {"x": [2.0], "y": [3.0], "z": pa.nulls(1)})
    assert read(paths[::order], missing="drop").rows == [[2, 3]]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("value", ["a", 2**53 + 1])
def test_a_column_that_pandas_saved_without_values_takes_the_others_type(read, files, order, value):
    paths = files(pd.DataFrame({"x": [1.0], "s": [np.nan]}), {"x": [2.0], "s": [value]})
    assert read(paths[::order], attributes="s").attributes == {"s": [None, value][::order]}


def test_the_name_of_a_partition_may_be_encoded(read, tmp_path):
    (tmp_path / "the%20year=1990").mkdir()
    pq.write_table(pa.table({"x": [1.0]}), tmp_path / "the%20year=1990" / "a.parquet")
    assert read(tmp_path, attributes=["the year"]).attributes == {"the year": [1990]}


@pytest.mark.parametrize("order", [1, -1])
def test_only_one_file_stores_its_index(read, tmp_path, order):
    frame = pd.DataFrame({"x": [1.0, 2, 3, 4], "y": [5.0, 6, 7, 8]})
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    frame[:1].to_parquet(paths[0])
    frame.iloc[[1, 3, 2]].to_parquet(paths[1])
    assert sorted(read(paths[::order]).rows) == frame.to_numpy().tolist()


@pytest.mark.parametrize("empty", [{}, {"v": []}, {"v": pa.array([], FLOATS), "k": pa.array([], pa.int8())}])
def test_an_empty_first_table_decides_nothing(read, files, empty):
    tables = [empty, {"v": pa.array([[1, 2]], FLOATS), "k": ["a"]}]
    for data in (files(*tables), tables, iter(tables)):
        got = read(data, keys="k")
        assert (got.rows, got.keys, got.vectors.dtype) == ([[1, 2]], ["a"], "float32")


def test_a_further_column_is_never_dropped_in_silence(files):
    with pytest.raises(InvalidInputError, match="first one lacks: y"):
        open_source(files({"x": [1.0], "__index_level_0__": [5]}, {"x": [1.0], "y": [2.0]}))
    with pytest.warns(UnusedColumnsWarning) as caught:
        open_source(files({"v": [[1.0]], "a": [1]}, {"v": [[1.0]], "a": [1], "b": [2]}))
    assert "1.parquet: b." in str(caught[-1].message)


def test_windows_of_an_input_make_up_the_whole(read, tmp_path):
    rows = np.arange(60.0).reshape(30, 2)
    for number in range(3):
        some = rows[10 * number :][:10]
        pq.write_table(pa.table({"x": some[:, 0], "y": some[:, 1]}), tmp_path / f"{number}.pq", 3)
        np.save(tmp_path / f"{number}.npy", some)
    for suffix, columns in (("pq", None), ("npy", None), ("npy", "1,2")):
        whole = open_input(sorted(tmp_path.glob(f"*.{suffix}")), FileOptions())
        for start, stop in ((0, 0), (0, 4), (4, 23), (20, 30)):
            got = read(whole.window(start, stop), columns=columns, chunk_bytes=100)
            assert (got.rows, got.numbers) == (rows[start:stop].tolist(), list(range(start, stop)))


@pytest.mark.parametrize("form", ["distinct", "repeated", "nested", "arrow", "pandas", "keys", "attributes"])
def test_long_text_keeps_chunks_small(tmp_path, form):
    count, budget = 1000, 1 << 18
    texts = ["short"] * 500 + [f"{0 if form in ('repeated', 'nested') else i:4000}" for i in range(500)]
    table = pa.table({"x": np.zeros(count), "s": [[text] for text in texts] if form == "nested" else texts})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=500)
    data, labels = {
        "arrow": (table, {"keys": "s"}),
        "pandas": (table.to_pandas(), {"attributes": "s"}),
        "keys": (np.zeros((count, 1)), {"keys": texts}),
        "attributes": (np.zeros((count, 1)), {"attributes": {"s": pa.array(texts).dictionary_encode()}}),
    }.get(form, (tmp_path / "a.parquet", {"attributes": "s"}))
    chunks = list(open_source(data, chunk_bytes=budget, **labels).chunks())
    assert sum(len(chunk.vectors) for chunk in chunks) == count
    assert budget / 4 < max((chunk.keys or chunk.attributes).nbytes for chunk in chunks) < 2 * budget


def test_long_vectors_keep_chunks_small(files):
    table = pa.table({"v": pa.array(list(np.ones((12, 65_536), np.float32)), FLOATS)})
    for data in (table, files(table), table.to_pandas(), table.to_reader()):
        assert {len(chunk.vectors) for chunk in open_source(data, chunk_bytes=1 << 20).chunks()} <= {1, 2}


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (pa.ArrowMemoryError("malloc of size 64 failed"), errno.ENOMEM),
        (OSError("Couldn't deserialize thrift: std::bad_alloc"), errno.ENOMEM),
        (OSError(errno.EMFILE, "Too many open files"), errno.EMFILE),
    ],
)
def test_a_shortage_is_not_blamed_on_the_file(read, files, monkeypatch, failure, code):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", fail)
    with pytest.raises(OSError) as caught:
        read(files({"x": [1.0]}))
    assert caught.value.errno == code


@pytest.mark.parametrize("stored", [{}, {"year": [2020]}])
def test_a_partition_is_no_coordinate_unless_it_is_chosen(read, tmp_path, stored):
    (tmp_path / "year=2020").mkdir()
    pq.write_table(pa.table({"x": [1.0]} | stored), tmp_path / "year=2020" / "a.parquet")
    with pytest.raises(InvalidInputError, match=r"'year' .* is a partition"):
        read(tmp_path)
    assert read(tmp_path, attributes="year").rows == [[1]]
    assert read(tmp_path, columns="x,year").rows == [[1, 2020]]


@pytest.mark.parametrize("kind", [FLOATS, pa.null()])
def test_a_first_table_without_any_vector_takes_the_next_ones_length(read, files, kind):
    tables = [{"v": pa.nulls(2, kind), "k": ["a", "b"]}, {"v": pa.array([[1, 2]], FLOATS), "k": ["c"]}]
    for data in (tables, files(*tables)):
        got = read(data, keys="k", missing="drop")
        assert (got.rows, got.keys, got.numbers, got.vectors.dtype) == ([[1, 2]], ["c"], [2], "float32")
        with pytest.raises(InvalidInputError, match=r"missing .* row 0"):
            read(data, keys="k")


@pytest.mark.parametrize("order", [1, -1])
def test_json_lines_without_a_byte_are_an_empty_table(read, save, order):
    paths = [save("", "a.jsonl"), save('{"v": [1, 2]}\n', "b.jsonl")]
    assert read(paths[::order]).rows == [[1, 2]]
    with pytest.raises(InvalidInputError, match=r"a\.jsonl"):
        read(paths[0])
