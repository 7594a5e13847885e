"""What an index makes of its inputs, on every way in."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import engine
from engine import InvalidInputError
from engine.formats import GuessWarning
from engine.formats.output import ROW_FORMATS, write_rows

ROWS = np.array([[1.0, 0.0], [10.0, 1.0], [0.0, 2.0]])


@pytest.fixture
def writable(build):
    return lambda *arguments, **options: engine.open(build(*arguments, **options).path, writable=True)


@pytest.mark.parametrize(
    "ids", [[7.0], np.float32([7]), 7.0, pd.Series([7.0]), np.uint64([7]), pa.array([7])]
)
def test_ids_that_can_be_added_can_be_looked_up(writable, ids):
    with writable(ROWS) as index:
        assert index.add([5.0, 5.0], ids=ids).tolist() == [7]
        assert index.get(ids).tolist() == [[5, 5]]
        assert index.search([0, 0], 1, allow=ids).ids.tolist() == [[7]]
        assert index.delete(ids) == 1


@pytest.mark.parametrize(
    "ids", [[1.5], [np.nan], [2.0**53], np.float32([2**24]), [True], [True, 2], ["1"], [2**63], [None]]
)
def test_ids_that_cannot_be_added_cannot_be_looked_up(writable, ids):
    with writable(ROWS) as index:
        for call in (lambda: index.add([5.0, 5.0], ids=ids), lambda: index.delete(ids)):
            with pytest.raises(InvalidInputError):
                call()
        assert len(index) == 3


def test_add_and_upsert_choose_columns_and_drop_rows(writable):
    table = {"b": [2.0, None], "a": [1.0, 3.0], "n": [8, 9]}
    with writable(ROWS) as index:
        assert index.add(table, ids="n", columns="a,b", missing="drop").tolist() == [8]
        index.upsert(table, ids="n", columns="b,a", missing="mean")
        assert index.get([8, 9]).tolist() == [[2, 1], [2, 3]]


def test_a_guess_is_a_warning_on_every_way_in(tmp_path, build):
    path = tmp_path / "a.csv"
    path.write_text("x;y\n1,5;2,5\n")
    with pytest.warns(GuessWarning, match="decimal"):
        index = engine.open(build(path).path, writable=True)
    for call in (index.add, index.search):
        with pytest.warns(GuessWarning, match="decimal"):
            call(path)


def test_named_tuples_are_matched_to_the_index_by_name(build):
    frame = pd.DataFrame(ROWS, columns=["x", "y"])
    index = build(frame)
    for with_index in (False, True):
        rows = list(frame[["y", "x"]].itertuples(index=with_index))
        assert index.search(rows, 1).distances.tolist() == [[0]] * 3
        assert index.search(rows[1], 1).distances.tolist() == [[0]]
    others = list(pd.DataFrame(ROWS, columns=["a", "b"]).itertuples(index=False))
    assert index.search(others, 1).distances.tolist() == [[0]] * 3
    with pytest.raises(InvalidInputError, match="identifier"):
        build(frame.itertuples())


def test_a_join_matches_coordinates_by_name(build):
    x, y = ROWS.T
    left = build({"x": x, "y": y}, metric="seuclidean", scales=[1, 2])
    right = build({"Y": y, "X": x + 0.5}, metric="seuclidean", scales=[2, 1])
    for one, other in ((left, right), (right, left)):
        ((ours, theirs, distances),) = one.join(0.5, other)
        assert sorted(ours) == [0, 1, 2] and (ours == theirs).all() and (distances == 0.5).all()
    with pytest.raises(InvalidInputError, match="same names"):
        build({"x": x, "y": y}).join(1, build({"y": x, "z": y}))
    with pytest.warns(GuessWarning, match="in that order"):
        assert len(next(build({"x": x, "y": y}).join(0, build({"a": x, "b": y})))[0]) == 3


def test_hdf5_states_its_metric(tmp_path, build):
    h5py = pytest.importorskip("h5py")
    path = tmp_path / "a.hdf5"
    for word, metric in (("angular", "cosine"), (np.bytes_("euclidean"), "euclidean"), ("edit", None)):
        with h5py.File(path, "w") as file:
            file["train"], file.attrs["distance"] = ROWS, word
        if metric:
            assert build(path).info.metric == metric
    with pytest.raises(InvalidInputError, match=r"'edit'.*metric="):
        build(path)
    assert build(path, metric="manhattan").info.metric == "manhattan"


@pytest.mark.parametrize("rows", [ROWS[:1], [[1.0, 2.0], [1.0, 3.0]], np.ones((50, 2))])
def test_scales_need_rows_that_show_them(build, writable, rows):
    with pytest.raises(InvalidInputError, match="scales="):
        build(rows, metric="seuclidean")
    assert build(rows, metric="seuclidean", scales=[1, 2]).info.scales == (1, 2)
    with writable(np.empty((0, 2)), metric="seuclidean") as index:
        with pytest.raises(InvalidInputError, match="scales="):
            index.add(rows)
        assert len(index) == 0
        with index.transaction():
            for row in ROWS:
                index.add(row)
        assert index.info.scales == pytest.approx(ROWS.std(axis=0))


def test_a_column_that_is_constant_in_many_rows_is_reported(build):
    with pytest.warns(GuessWarning, match="dimension 1"):
        index = build(np.column_stack([[0, 4] * 20, np.ones(40)]), metric="seuclidean")
    assert index.info.scales == (2, 1)


@pytest.mark.parametrize("dtype", ["<u8", ">u8", "u4"])
def test_hamming_reads_wide_integers_as_their_bits(writable, dtype):
    top = np.iinfo(dtype).max
    words = np.array([[0, 0], [top, 1], [top - 1, 0]], dtype)
    bits = 8 * words.itemsize
    with writable(words[:2], metric="hamming") as index:
        index.add(words[2])
        assert index.search(words[0], 3).distances.tolist() == [[0, bits - 1, bits + 1]]
        assert index.search(index.get([1]).astype(dtype), 1).ids.tolist() == [[1]]


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_every_export_reads_back(tmp_path, build, writable, format):
    ids, keys, attributes = [3, 5, 2**40], ["007", "=a", "b,c"], {"n": [1, None, 3], "s": ["x", "y", None]}
    index, path = build(ROWS, ids=ids, keys=keys, attributes=attributes), tmp_path / f"rows.{format}"
    if write_rows(path, index.chunks(), dimensions=2, dtype="float64").omitted:
        assert build(path).get([0, 1, 2]).tolist() == ROWS.tolist()
        return
    labels = {"ids": "id", "keys": "key", "attributes": "n,s"}
    with writable(ROWS[:0]) as added:
        added.add(path, **labels)
        for copy in (added, build(path, **labels)):
            assert copy.get(ids).tolist() == ROWS.tolist() and copy.keys_of(ids).tolist() == keys
            assert copy.attributes(ids).to_pydict() == attributes


def test_an_export_is_not_read_by_the_positions_of_a_table_without_a_header(tmp_path, writable):
    (tmp_path / "first.csv").write_text("1.5,2.5,7\n")
    (tmp_path / "export.csv").write_text("id,x1,x2\n4,3.5,4.5\n")
    with writable(tmp_path / "first.csv", attributes="3") as index:
        index.add(tmp_path / "export.csv", ids="id")
        assert index.get([4]).tolist() == [[3.5, 4.5]]
        assert index.attributes([4]).to_pydict() == {"column3": [None]}


def test_categories_keep_their_order(tmp_path, build):
    values, order = ["high", "low", "mid"], ["low", "mid", "high"]
    frame = pd.DataFrame({"x": [0.0, 1.0, 2.0], "a": pd.Categorical(values, order, ordered=True)})
    frame.to_parquet(tmp_path / "a.parquet")
    enum = pl.DataFrame({"x": [0.0, 1.0, 2.0], "a": pl.Series(values, dtype=pl.Enum(order))})
    write_rows(tmp_path / "b.parquet", build(frame, attributes="a").chunks(), dimensions=1, dtype="f8")
    for index in (
        *(build(data, attributes="a") for data in (frame, enum, tmp_path / "a.parquet")),
        build(frame[["x"]], attributes=frame[["a"]]),
        build(tmp_path / "b.parquet", ids="id", attributes="a"),
    ):
        assert index.search([0], 3, where="a >= 'mid'").ids.tolist() == [[0, 2, -1]]
    other = frame.assign(a=frame.a.cat.reorder_categories(order[::-1]))
    with pytest.raises(InvalidInputError, match="one order"):
        build([frame, other], attributes="a")


def test_inputs_that_are_far_too_long_are_refused_at_once(build, writable):
    with pytest.raises(InvalidInputError, match="3,000,000,000 rows"):
        build(np.broadcast_to(ROWS[0], (3 * 10**9, 2)), missing="mean", ids=range(3 * 10**9))
    with writable(ROWS) as index:
        with pytest.raises(InvalidInputError, match="3,000,000,000 rows"):
            index.add([np.broadcast_to(ROWS[0], (10**9, 2))] * 3)
        for call in (index.search, index.search_radius, index.count_radius):
            with pytest.raises(engine.ResultTooLargeError, match="in batches"):
                call(np.broadcast_to(ROWS[0], (10**11, 2)), 1)


def test_queries_may_have_the_header_that_the_rows_had(tmp_path, build):
    pd.DataFrame(np.random.default_rng(0).random((50, 2))).to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "query.csv").write_text("0,1\n0.5,0.25\n")
    with pytest.warns(GuessWarning):
        assert len(build(tmp_path / "rows.csv").search(tmp_path / "query.csv").ids) == 1
