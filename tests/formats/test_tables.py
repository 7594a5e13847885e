import datetime as dt
import json
from collections import deque
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from engine.errors import InvalidInputError
from engine.formats import UnusedColumnsWarning, open_queries, open_source, read_queries

DATA = {
    "id": [7, 2**53 + 1, 9],
    "name": ["007", "b", "c"],
    "x": [1.5, 2.5, 3.5],
    "y": [4, 5, 6],
    "s": list("aba"),
}
ROWS = [[1.5, 4], [2.5, 5], [3.5, 6]]


@pytest.fixture(
    params=["dict", "pandas", "polars", "arrow", "stream", "list", "parquet", "feather", "arrows"]
)
def table(request, tmp_path):
    def make(data):
        table, path = pa.table(data), tmp_path / f"a.{request.param}"
        if request.param == "parquet":
            pq.write_table(table, path, row_group_size=2)
        elif request.param in ("feather", "arrows"):
            with (pa.ipc.new_file if request.param == "feather" else pa.ipc.new_stream)(
                path, table.schema
            ) as file:
                file.write_table(table, 2)
        return {
            "dict": lambda: data,
            "pandas": table.to_pandas,
            "polars": lambda: pl.from_arrow(table),
            "arrow": lambda: table,
            "stream": lambda: table.to_reader(2),
            "list": lambda: [table.slice(0, 1), table.slice(1)],
        }.get(request.param, lambda: path)()

    return make


def test_labels_name_columns(read, table):
    got = read(table(DATA), ids="id", keys="name", attributes=["s"], chunk_bytes=250)
    assert (got.rows, got.ids, got.keys, got.attributes) == (ROWS, DATA["id"], DATA["name"], {"s": DATA["s"]})
    assert got.source.describe() == ["Coordinates: x, y", "Ids: id", "Keys: name", "Attributes: s (text)"]


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.float32()), pa.list_(pa.float32(), 2)]
)
def test_a_list_column_is_the_vector(read, table, kind):
    got = read(table({"name": DATA["name"], "v": pa.array(ROWS, kind)}), keys="name")
    assert (got.rows, got.vectors.dtype) == (ROWS, "float32")


def test_a_series_of_vectors_is_rows(read):
    rows = list(np.array(ROWS, "f4"))
    for series in (pd.Series(rows, index=list("abc")), pl.Series(rows), pa.array(rows)):
        got = read(series, dimensions=2)
        assert (got.rows, got.vectors.dtype) == (ROWS, "float32")


def test_gaps_in_lists(read, table):
    data = {"v": pa.array([[1, 2], None, [3, None], [5, 6]], pa.list_(pa.float64()))}
    assert read(table(data), missing="drop").numbers == [0, 3]
    with pytest.raises(InvalidInputError, match=r"missing.*row 1"):
        read(table(data))
    with pytest.raises(InvalidInputError, match=r"row 2.* has 1 values"):
        read(table({"v": [[1.0, 2], [3.0, 4], [5.0]]}))


def test_no_rows(read, table):
    none = pa.array([], pa.int8())
    got = read(table({"x": none, "y": none, "k": pa.array([], pa.string())}), keys="k")
    assert (got.vectors.shape, got.vectors.dtype, got.keys) == ((0, 2), "int8", [])


@pytest.mark.parametrize("kind", [pa.null(), pa.float64(), pa.string(), pa.list_(pa.float32())])
def test_an_empty_column_does_not_tell_the_dimensions(read, table, kind):
    with pytest.raises(InvalidInputError, match=r"'embedding' is empty.*\(0, d\)"):
        read(table({"embedding": pa.array([], kind)}), columns="embedding")
    got = read(table({"embedding": pa.array([], kind)}), columns="embedding", dimensions=3)
    assert got.vectors.shape == (0, 3)


def test_queries_are_matched_by_name(table):
    layout = json.loads(json.dumps(open_source(DATA, columns="x,y").layout))
    queries = table({"Y": DATA["y"], "note": DATA["s"], "x": DATA["x"]})
    assert read_queries(queries, dimensions=2, layout=layout).tolist() == ROWS
    with pytest.raises(InvalidInputError, match="lacks y"):
        read_queries(table({"x": [1, 2], "z": [3, 4]}), dimensions=2, layout=layout)


def test_queries_without_names_are_the_coordinates():
    layout = open_source(DATA, columns="y,x").layout
    for queries in (ROWS, pd.DataFrame(ROWS), {"v": ROWS}):
        assert read_queries(queries, dimensions=2, layout=layout).tolist() == ROWS
    row = pd.Series({"x": 1.5, "y": 4})
    assert read_queries(row, dimensions=2, layout=layout).tolist() == [[4, 1.5]]
    with pytest.raises(InvalidInputError, match="5 dimensions"):
        read_queries(np.zeros((1, 5)), dimensions=2, layout=layout)


def test_streamed_queries_keep_their_numbers():
    source = open_queries({"x": [1, None, 3]}, dimensions=1, missing="drop")
    assert next(source.chunks()).row_numbers.tolist() == [0, 2]


def test_later_rows_take_their_labels_from_the_layout(read):
    layout = open_source(DATA, ids="id", keys="name", attributes="s").layout
    got = read(dict(reversed(DATA.items())), layout=layout, dimensions=2, ids=[1, 2, 3])
    assert (got.rows, got.ids, got.keys, got.attributes) == (ROWS, [1, 2, 3], DATA["name"], {"s": DATA["s"]})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [("2-3", [1, 2]), ("4,1", [3, 0]), ("3-", [2, 3]), ("-2", [0, 1]), ("d, a", [3, 0]), (["b", 4], [1, 3])],
)
def test_choosing_columns(read, columns, expected):
    got = read({"a": [0], "b": [1], "c": [2], "d": [3]}, columns=columns)
    assert got.rows == [expected]
    assert got.source.columns["unused"] == [name for i, name in enumerate("abcd") if i not in expected]


def test_choosing_columns_of_an_array(read):
    got = read(np.array([[9, 1, 2], [8, 3, 4]], "u1"), columns="3,2", ids="1")
    assert (got.rows, got.ids, got.vectors.dtype) == ([[2, 1], [4, 3]], [9, 8], "uint8")
    records = np.array([("a", (1, 2))], [("k", "U1"), ("v", ">f4", 2)])
    assert read(records, keys="k").rows == [[1, 2]]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {}, "'id'.*identifier"),
        (DATA, {"ids": "id"}, "'name'.*does not hold numbers"),
        (DATA, {"columns": "x,z"}, "no column 'z'"),
        (DATA, {"columns": "0-2"}, "1 to 5"),
        (DATA, {"columns": "3-999999999"}, "1 to 5"),
        (DATA, {"columns": "x,3"}, "twice"),
        (DATA, {"columns": "name"}, "not numbers"),
        (DATA, {"columns": "id,x"}, "cannot hold 9007199254740993 in row 1"),
        (DATA, {"columns": "x", "ids": "1-2"}, "one column"),
        (DATA, {"columns": "x", "ids": "x"}, "row 0"),
        ({"a": [2**53 + 1, None]}, {"missing": "drop"}, "cannot hold"),
        ({"u": ROWS, "v": ROWS}, {}, "several vector columns"),
        ({"x": [None, None]}, {"columns": "x", "missing": "mean"}, "no value in column 'x'"),
        (pd.DataFrame(ROWS), {"columns": [1]}, "both a column's name"),
        ([{"x": [1]}, {"x": [1], "y": [2]}], {}, "first one lacks: y"),
        ([{"x": [1], "a": [1]}, {"x": [1]}], {"attributes": "a"}, "same id, key and attribute"),
        ([{"x": [1], "a": [1]}, {"x": [1], "a": ["007"]}], {"attributes": "a"}, "one type"),
        ([{"x": [1], "a": [2**53 + 1]}, {"x": [1], "a": [1.5]}], {"attributes": "a"}, "one type"),
        (pl.LazyFrame(DATA), {}, "collect"),
    ],
)
def test_nothing_is_guessed_silently(read, data, options, message):
    with pytest.raises(InvalidInputError, match=message):
        read(data, **options)


def test_columns_beside_a_vector_are_reported():
    with pytest.warns(UnusedColumnsWarning, match="name"):
        assert open_source({"name": DATA["name"], "v": ROWS}).columns["unused"] == ["name"]


def test_a_pandas_index_is_no_coordinate(read, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index([5, 3], name="n"))
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, tmp_path / "a.parquet"):
        assert read(data).rows == [[1], [2]]
        assert read(data, ids="n").ids == [5, 3]


def test_library_types_become_plain_ones(read):
    frames = (
        pd.DataFrame({"x": pd.array([1, None], "Int8"), "s": pd.Categorical(["a", None])}),
        pl.DataFrame({"x": [Decimal("1.0"), None], "s": pl.Series(["a", None], dtype=pl.Categorical)}),
    )
    for frame in frames:
        got = read(frame, attributes="s", missing="mean")
        assert (got.rows, got.attributes) == ([[1], [1]], {"s": ["a", None]})
        whole = read(np.zeros((2, 1)), attributes=frame, keys=frame["s"][[0, 0]])
        assert whole.chunks[0].attributes["s"].type == whole.chunks[0].keys.type == pa.string()


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int8"])
def test_nulls_stay_in_their_rows_across_chunks(read, dtype):
    rows, gaps = np.arange(100).reshape(50, 2).astype(dtype), np.arange(50) % 7 == 3
    table = pa.table({"x": rows[:, 0], "y": pa.array(rows[:, 1], mask=gaps)})
    got = read(table, missing="drop", chunk_bytes=80)
    assert (got.rows, got.vectors.dtype) == (rows[~gaps].tolist(), dtype)


@pytest.mark.parametrize(
    ("column", "message"), [({0: "a", 1: "b"}, "from a dict"), ({"a", "b"}, "a set has no order")]
)
def test_collections_that_are_no_columns_are_refused(column, message):
    for data, labels in [
        ({"x": column}, {}),
        (np.eye(2), {"keys": column}),
        (np.eye(2), {"attributes": {"name": column}}),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            open_source(data, **labels)


@pytest.mark.parametrize("value", [b"abc", {"x": 1}])
def test_bytes_or_a_struct_is_the_value_of_one_row(value):
    (chunk,) = open_source([[1.0]], attributes={"value": value}).chunks()
    assert chunk.attributes["value"].to_pylist() == [value]


@pytest.mark.parametrize("kind", [pa.list_view(pa.float32()), pa.large_list_view(pa.float32())])
def test_views_of_lists_are_vectors(read, kind):
    backwards = pa.array(ROWS, kind).take([2, 1, 0])
    for data in (backwards, pa.table({"v": backwards})):
        got = read(data)
        assert (got.rows, got.vectors.dtype) == (ROWS[::-1], "float32")


@pytest.mark.parametrize(
    "name",
    ["CustomerID", "customerId", "USERID", "ID_shop", "IdShop", "shop.id", "uuid", "level_0", "row_number"],
)
def test_identifiers_are_not_coordinates(read, name):
    with pytest.raises(InvalidInputError, match="identifier"):
        read({name: [1], "x": [2]})
    assert read({name: [1], "x": [2]}, columns=[name]).rows == [[1]]


def test_measurements_may_end_like_identifiers(read):
    names = ["humid", "LIPID", "heat_index", "Centroid", "width", "idle", "Ideal"]
    assert read(dict.fromkeys(names, (1,))).source.columns["coordinates"] == names


def test_a_saved_index_is_known_without_its_metadata(read, table):
    assert read(table({"x": [1.5], "__index_level_0__": [7]})).rows == [[1.5]]


def test_series_are_matched_by_name(read):
    rows = [pd.Series({"x": 1.0, "y": 2.0}), pd.Series({"y": 4.0, "x": 3.0})]
    assert read(rows).rows == read(iter(rows)).rows == [[1, 2], [3, 4]]
    assert read([pd.Series([1, 2]), pd.Series([4, 3], [1, 0])]).rows == [[1, 2], [3, 4]]
    layout = open_source({"y": [0], "x": [0]}).layout
    assert read_queries(rows, dimensions=2, layout=layout).tolist() == [[2, 1], [4, 3]]
    for other in (pd.Series({"x": 1.0, "z": 2.0}), [1.0, 2.0]):
        with pytest.raises(InvalidInputError):
            read([rows[0], other])


def test_nan_in_an_attribute_is_null(read, table):
    scores = pa.array([1.0, float("nan"), 5.0])
    assert read(table({"x": [1, 2, 3], "s": scores}), attributes="s").attributes == {"s": [1, None, 5]}
    assert read(np.eye(3), attributes=pa.table({"s": scores})).attributes == {"s": [1, None, 5]}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("wrap", [lambda time: time, lambda time: [time], lambda time: {"at": time}])
def test_times_beside_dates_are_kept(read, order, wrap):
    noon = dt.datetime(2020, 1, 2, 12)
    values = [wrap(dt.date(2020, 1, 1)), None, wrap(noon)][::order]
    for column in (values, pd.Series(values, dtype=object)):
        found = read(np.eye(3), attributes={"t": column}).attributes["t"]
        assert found[::order] == [wrap(dt.datetime(2020, 1, 1)), None, wrap(noon)]
    with pytest.raises(InvalidInputError, match="time zone"):
        read(np.eye(2), attributes={"t": [wrap(noon), wrap(noon.replace(tzinfo=dt.UTC))][::order]})


@pytest.mark.parametrize("value", [pd.Timestamp("2020-01-01 00:00:00.000000001"), pd.Timedelta(1)])
def test_nanoseconds_in_a_list_are_kept(read, value):
    assert read(np.eye(2), attributes={"t": [value, pd.NaT]}).attributes == {"t": [value, None]}


@pytest.mark.parametrize(
    "values", [[dt.datetime(2020, 1, 1), 5], [dt.timedelta(1), 5], [dt.time(1), dt.time(2, tzinfo=dt.UTC)]]
)
def test_times_that_would_change_are_refused(read, values):
    with pytest.raises(InvalidInputError, match=r"integers among|zone"):
        read(np.eye(2), attributes={"t": values})


def test_the_first_vectors_may_be_missing(read, table):
    vectors = pa.array([[1.0, 2.0]] + [None] * 40 + [[1.0, 2.0]], pa.list_(pa.float64()))
    assert read(table({"v": vectors}), missing="drop", chunk_bytes=64).numbers == [0, 41]
    assert read(pa.table({"v": vectors[1:]}).to_reader(3), missing="drop").numbers == [40]


def test_a_column_that_cannot_be_read_may_stay_unused(read):
    frame = pd.DataFrame({"x": [1.0], "sparse": pd.arrays.SparseArray([1.0]), "any": [object()]})
    assert read(frame, columns="x").rows == [[1]]
    for name in ("sparse", "any"):
        with pytest.raises(InvalidInputError, match=f"Cannot read column '{name}'"):
            read(frame, columns="x", attributes=name)


@pytest.mark.parametrize(
    "form",
    [tuple, iter, deque, pd.array, pd.Categorical, pl.Series, lambda keys: dict.fromkeys(keys).keys()],
)
def test_labels_come_in_any_ordered_collection(read, form):
    got = read(np.eye(2), keys=form(["b", "a"]), ids=form([5, 3]), attributes={"n": form([2**53 + 1, None])})
    assert (got.keys, got.ids, got.attributes) == (["b", "a"], [5, 3], {"n": [2**53 + 1, None]})


def test_numpy_text_keeps_its_nuls(read):
    got = read(np.eye(2), keys=np.array(["\0=a", "b"]), attributes={"raw": np.array([b"a\0b", b"c"])})
    assert (got.keys, got.attributes) == (["\0=a", "b"], {"raw": [b"a\0b", b"c"]})
