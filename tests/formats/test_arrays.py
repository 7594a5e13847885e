import subprocess
import sys
import tracemalloc
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from engine.errors import InvalidInputError
from engine.formats import open_source, read_queries
from engine.settings import STORED_TYPES

ROWS = np.arange(60.0).reshape(20, 3)


def unaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


@pytest.mark.parametrize("dtype", STORED_TYPES)
@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        unaligned,
        np.ma.array,
        list,
        iter,
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: rows.astype(rows.dtype.newbyteorder(">")),
        lambda rows: [rows[:7], rows[7:7], rows[7:]],
        lambda rows: iter([rows[:0], rows]),
    ],
)
def test_every_layout_keeps_its_type_and_values(read, form, dtype):
    for chunk_bytes in (100, 1 << 20):
        got = read(form(ROWS.astype(dtype)), chunk_bytes=chunk_bytes)
        assert (got.vectors.dtype, got.rows, got.numbers) == (dtype, ROWS.tolist(), list(range(20)))
    queries = read_queries(form(ROWS.astype(dtype)), dimensions=3)
    assert queries.dtype == ("float32" if dtype == "float32" else "float64")
    assert queries.tolist() == ROWS.tolist() and queries.flags.c_contiguous and queries.flags.aligned


@pytest.mark.parametrize(
    "data", [[[1, 2]], ((1, 2),), [[[1, 2]]], np.array([[1, 2]]), np.array([[1, 2]], object)]
)
def test_lists_and_other_integers_give_float64(read, data):
    got = read(data)
    assert (got.vectors.dtype, got.rows) == ("float64", [[1, 2]])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(("count", "row"), [(3, 1), (9000, 1), (9000, 8999)])
def test_a_bad_value_names_its_row(read, dtype, bad, count, row):
    rows = np.zeros((count, 3), dtype)
    rows[row, 2] = bad
    for options in ({}, {"chunk_bytes": 4000}, {"dtype": "int8"}, {"dtype": "float32"}):
        with pytest.raises(InvalidInputError, match=f"row {row}, dimension 2"):
            read(rows, **options)
    with pytest.raises(InvalidInputError, match=f"row {row},"):
        read_queries(rows, dimensions=3)


@pytest.mark.parametrize("count", [2, 9000])
def test_the_largest_values_pass_without_warnings(read, count, recwarn):
    for rows in (np.full((count, 2), 3e38, np.float32), np.full((count, 2), -1e150)):
        assert np.array_equal(read(rows).vectors, rows)
    with pytest.raises(InvalidInputError, match="beyond the limit"):
        read(np.full((count, 2), 1e300))
    assert not recwarn


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.zeros(3), {}, "reshape"),
        (np.zeros((2, 2, 2)), {}, "shape"),
        (np.zeros((2, 0)), {}, "0 dimensions"),
        (np.zeros((1, 65_537)), {}, "65,536"),
        (np.array(1.0), {"dimensions": 1}, "shape"),
        (ROWS, {"dimensions": 2}, "3 dimensions, but 2"),
        ([ROWS, ROWS[:, :2]], {}, "chunk at row 20"),
        ([ROWS.astype("f4"), ROWS + 0.1], {}, "row 20"),
        ([[1, 2], [3]], {}, "row 1"),
        ([[1, 2], ["3", "4"]], {}, "row 1"),
        ([[1, 2], [3, None]], {}, "missing.*row 1"),
        ([[1, 2], [3, {}]], {}, "row 1"),
        ([[0.5, 2**53 + 1]], {}, "cannot hold 9007199254740993"),
        ([[1, 10**400]], {}, "row 0"),
        (np.array([[0], [2**53 + 1]]), {}, "row 1"),
        (np.array([[2**63 - 1]]), {}, "cannot hold"),
        (np.ma.masked_equal(ROWS, 4), {}, "missing.*row 1"),
        (ROWS.astype(complex), {}, "real numbers"),
        ([], {}, "empty"),
        (None, {}, "not rows"),
        (iter([1, 2]), {}, "shape"),
        (ROWS, {"dtype": "int32"}, "cannot be stored"),
        (ROWS, {"missing": "skip"}, "unknown"),
        ([[0.5]], {"dtype": "int8"}, "whole numbers"),
        ([[-1]], {"dtype": "uint8"}, "0 to 255"),
        (np.array([[200]], "u1"), {"dtype": "int8"}, "cannot hold 200"),
        ([[1e6]], {"dtype": "float16"}, "out of range"),
        ([[0.1]], {"dtype": "float32", "exact": True}, r"astype\('float32'\)"),
        (ROWS, {"ids": [1, 2]}, "2 entries"),
        (iter([ROWS]), {"ids": range(21)}, "21 entries"),
        (iter([ROWS]), {"keys": ["a"]}, "at least 20"),
        (ROWS[:2], {"ids": [0, -1]}, "row 1"),
        (ROWS[:2], {"ids": [0, 2**63]}, "row 1"),
        (ROWS[:2], {"ids": [0, 1.5]}, "row 1"),
        (ROWS[:2], {"ids": ["a", "b"]}, "keys="),
        (ROWS[:2], {"keys": ["a", None]}, "row 1"),
        (ROWS[:2], {"keys": [1, 2]}, "strings"),
        (ROWS[:2], {"attributes": {"a": [1, "x"]}}, "'a'"),
        (ROWS[:2], {"attributes": {"a": [1, 2], "b": [1]}}, "differ in length"),
        (iter([ROWS]), {"missing": "mean"}, "twice"),
    ],
)
def test_bad_input_is_refused_with_its_cause(read, data, options, message):
    with pytest.raises(InvalidInputError, match=message):
        read(data, **options)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes(), (1, 1)
    ),
    st.sampled_from(STORED_TYPES),
)
def test_exact_accepts_just_what_the_type_holds(rows, dtype):
    value = rows.item()
    with np.errstate(all="ignore"):
        holds = abs(value) <= 1e150 and rows.astype(dtype).item() == value
    if holds:
        assert next(open_source(rows, dtype=dtype, exact=True).chunks()).vectors.item() == value
    else:
        with pytest.raises(InvalidInputError):
            open_source(rows, dtype=dtype, exact=True)


@pytest.mark.parametrize(
    "query", [[0.5, 2**53 + 1], [[1, 2**53 + 1]], [1, "2"], [1, None], [[1, 2], [3]], [1]]
)
def test_a_listed_query_is_never_altered(query):
    with pytest.raises(InvalidInputError):
        read_queries(query, dimensions=2)


def test_one_row_takes_single_labels(read):
    got = read([1, 2], dimensions=2, ids=2**53 + 1, keys="a,b", attributes={"site": "east", "year": 1990})
    assert (got.rows, got.ids, got.keys) == ([[1, 2]], [2**53 + 1], ["a,b"])
    assert got.attributes == {"site": ["east"], "year": [1990]}
    assert read_queries([], dimensions=2).shape == (0, 2)


def test_labels_follow_their_rows_through_chunks_and_drops(read):
    rows = ROWS.copy()
    rows[::3, 1] = np.nan
    labels = {"ids": np.arange(20) * 10, "keys": [f"k{i}" for i in range(20)], "attributes": {"n": range(20)}}
    got = read(iter([rows[:5], rows[5:]]), missing="drop", chunk_bytes=128, **labels)
    kept = [i for i in range(20) if i % 3]
    assert (got.numbers, got.rows, got.source.dropped) == (kept, ROWS[kept].tolist(), 7)
    assert (got.ids, got.keys, got.attributes) == (
        [10 * i for i in kept],
        [f"k{i}" for i in kept],
        {"n": kept},
    )


def test_means_come_from_the_whole_input_and_are_reused(read):
    got = read([[np.nan, 1], [2, 2], [6, np.nan]], missing="mean", chunk_bytes=1)
    assert (got.rows, got.source.filled) == ([[4, 1], [2, 2], [6, 1.5]], 2)
    assert read([[np.nan, 9]], missing="mean", layout=got.source.layout).rows == [[4, 9]]


def test_a_generator_may_reuse_its_buffer(read):
    def refill(shape):
        buffer = np.empty(shape)
        for piece in ROWS.reshape(-1, *shape):
            buffer[:] = piece
            yield buffer

    assert read(refill((3,))).rows == ROWS.tolist()
    assert read_queries(refill((5, 3)), dimensions=3).tolist() == ROWS.tolist()


def test_a_memory_map_is_converted_a_chunk_at_a_time(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", ">f8", (200_000, 10), fortran_order=True)
    tracemalloc.start()
    count = sum(len(chunk.vectors) for chunk in open_source(rows, dtype="f4", chunk_bytes=1 << 18).chunks())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 200_000 and peak < rows.nbytes / 10


def test_a_source_is_read_once():
    source = open_source(ROWS)
    source.chunks()
    with pytest.raises(InvalidInputError, match="already"):
        source.chunks()


def test_arrays_need_only_numpy():
    code = (
        "import sys; from engine.formats import open_source, read_queries;"
        "list(open_source([[1, 2]], ids=[3]).chunks()); read_queries([1, 2], dimensions=2);"
        "read_queries([1, 2], dimensions=2, layout=dict(columns=None, positions=[1, 0], width=3, labels={}));"
        "assert not {'numba', 'pyarrow', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


class Tensor:
    """Refuses conversion as PyTorch's do: while it tracks a gradient, and in a type that NumPy lacks."""

    def __init__(self, values, dtype="torch.bfloat16", requires_grad=True):
        self.values, self.shape, self.dtype, self.requires_grad = values, values.shape, dtype, requires_grad

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        return Tensor(self.values[rows], self.dtype, self.requires_grad)

    def detach(self):
        return Tensor(self.values, self.dtype, False)

    def cpu(self):
        return self

    def float(self):
        return Tensor(self.values, "torch.float32", self.requires_grad)

    def numpy(self, *_, **__):
        if self.requires_grad or self.dtype == "torch.bfloat16":
            raise RuntimeError("cannot convert")
        return self.values

    __array__ = numpy


@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
def test_bfloat16_is_read_as_float32(read, library):
    if library == "torch":
        rows = Tensor(ROWS.astype("f4"))
    else:
        rows = ROWS.astype(pytest.importorskip("ml_dtypes").bfloat16)
    each = [rows[row] for row in range(20)]
    for data in (rows, [rows[:7], rows[7:]], each, iter(each), {"v": rows}, {"v": each}):
        got = read(data, chunk_bytes=200)
        assert (got.rows, got.vectors.dtype) == (ROWS.tolist(), "float32")
    assert read_queries(rows[3], dimensions=3).tolist() == ROWS[3:4].tolist()


def test_a_mask_counts_in_any_row_of_a_list(read):
    rows = [np.array([1.0, 2]), np.ma.array([3.0, 4], mask=[0, 1]), [5.0, 6]]
    for data in (rows, iter(rows)):
        assert read(data, missing="drop").rows == [[1, 2], [5, 6]]


def test_named_tuples_follow_the_first_ones_fields(read):
    rows = [namedtuple("A", "x y")(1, 2), namedtuple("B", "y x")(4, 3), (5, 6)]
    assert read(rows).rows == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize("count", [1, 300])
def test_few_rows_and_many_get_their_labels_alike(read, count):
    keys, ids = [f"k{row}" for row in range(count)], list(range(5, count + 5))
    got = read(np.ones((count, 2)), ids=ids, keys=keys, attributes={"s": keys, "f": [np.nan] * count})
    assert (got.ids, got.keys, got.attributes) == (ids, keys, {"s": keys, "f": [None] * count})
    assert got.source.layout == {"text": ["s"], "missing": "error"}
    with pytest.raises(InvalidInputError, match=f"keys has {count + 1} entries"):
        read(np.ones((count, 2)), keys=[*keys, "more"])


def test_small_rows_of_another_type_lose_nothing(read):
    assert read(np.array([0.5, 2]), dtype="float32", exact=True, dimensions=2).rows == [[0.5, 2]]
    assert read_queries(np.array([3, 2**53]), dimensions=2).tolist() == [[3, 2**53]]
    with pytest.raises(InvalidInputError, match=r"float32 cannot hold 0\.1 in row 0"):
        read(np.array([0.1, 2]), dtype="float32", exact=True, dimensions=2)
    with pytest.raises(InvalidInputError, match="cannot hold 9007199254740993"):
        read_queries(np.array([3, 2**53 + 1]), dimensions=2)
