"""Columns from each source, and columns whose type or order changes, as conditions see them."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import engine
from engine.cli import main

LEVELS = ["low", "mid", "high"]


def ordered(values, order=LEVELS):
    codes = pa.array([None if value is None else order.index(value) for value in values], pa.int8())
    return pa.DictionaryArray.from_arrays(codes, pa.array(order), ordered=True)


def passing(index, where):
    return sorted(id_ for id_ in index.search([0.0], k=9, where=where).ids[0].tolist() if id_ >= 0)


@pytest.fixture
def writable(build):
    def writable(values):
        path = build(np.zeros((len(values), 1)), attributes={"a": values}).path
        return engine.open(path, writable=True)

    return writable


def test_the_command_line_deletes_the_right_rows(tmp_path):
    table = pa.table(
        {"x": [0.0, 1, 2, 3], "score": [1, np.nan, 5, 1], "a": ordered(["low", "low", "low", "high"])}
    )
    source, path = str(tmp_path / "rows.parquet"), str(tmp_path / "index")
    pq.write_table(table, source)
    assert main(["build", source, path, "--columns", "x", "--attributes", "score,a"]) == 0
    assert main(["delete", path, "--where", "score > 3 or a >= 'mid'"]) == 0
    assert passing(engine.open(path), "true") == [0, 1]


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars"])
def test_categories_keep_their_order(writable, library):
    module, values = pytest.importorskip(library), ["high", "low", None, "mid"]
    if library == "pandas":
        values = module.Series(module.Categorical(values, LEVELS, ordered=True))
    else:
        values = module.Series(values, dtype=module.Enum(LEVELS)) if library == "polars" else ordered(values)
    with writable(values) as index:
        index.add([[0.0]], attributes={"a": ["high"], "b": [1]})
        for _ in range(2):
            assert passing(index, "a >= 'mid'") == [0, 3, 4]
            assert passing(index, "coalesce(a, 'low') between 'low' and 'mid'") == [1, 2, 3]
            index.compact()
        assert passing(index, "(a, id) = ('mid', 3)") == [3]
        by_text = ("greatest(a, 'mid') = 'high'", "(a, id) >= ('mid', 0)", "list_max([a, 'mid']) = 'high'")
        for where in ("a > 'top'", *by_text):
            with pytest.raises(engine.InvalidInputError, match="categories"):
                passing(index, where)


def test_an_order_can_grow_but_not_conflict(writable, build):
    with writable(ordered(LEVELS)) as index:
        index.add([[0.0]], attributes={"a": ["fair"]})
        with pytest.raises(engine.InvalidInputError, match="fair is none of the ordered categories"):
            passing(index, "a > 'low'")
        index.add([[0.0]], attributes={"a": ordered(["low"], ["low", "fair", "mid", "high"])})
        assert passing(index, "a < 'mid'") == [0, 3, 4]
        assert passing(build(np.zeros((3, 1)), attributes=index.attributes([0, 1, 2])), "a > 'mid'") == [2]
        index.add([[0.0]], attributes={"a": ordered(["low"], LEVELS[::-1])})
        with pytest.raises(engine.InvalidInputError, match="no single order"):
            passing(index, "a < 'mid'")
        assert passing(index, "a in ('mid', 'high')") == [1, 2]


@pytest.mark.parametrize(("order", "where"), [([3, 1, 2], "a < 2"), ([1.0, 2.0, 3.0], "a <= 2.5")])
def test_numbers_can_be_ordered_categories(writable, order, where):
    with writable(ordered(order, order)) as index:
        assert passing(index, where) == [0, 1]


@pytest.mark.parametrize(
    ("first", "later", "where"),
    [
        ([None], [2**53 + 1], "a = 9007199254740993"),
        (np.array([np.nan]), [2**53 + 1], "a = 9007199254740993"),
        ([Decimal("1.5")], [Decimal("-12345.678")], "a = -12345.678"),
        (np.array([np.nan], np.float32), ["east"], "a = 'east'"),
        ([Decimal("1.5")], [2**63 - 1], "a > 2"),
        ([[Decimal("1.5")]], [[Decimal("0.25")]], "0.25 in a"),
        ([{"b": Decimal("1.5")}], [{"b": Decimal("100")}], "a.b = 100"),
    ],
)
def test_a_column_takes_later_values_and_loses_nothing(writable, first, later, where):
    with writable(first) as index:
        before = index.attributes([0])["a"].to_pylist()
        index.add([[0.0]], attributes={"a": later})
        for _ in range(2):
            assert index.attributes([0, 1])["a"].to_pylist() == before + later
            assert passing(index, where) == [1]
            index.compact()
        assert engine.verify(index.path).problems == []


def test_floats_keep_their_type_once_any_part_holds_a_value(writable):
    with writable(np.array([np.nan])) as index:
        for value in (0.5, 2, 1.5):
            index.add([[0.0]], attributes={"a": [value]})
        assert index.attributes([0, 1, 2, 3])["a"].to_pylist() == [None, 0.5, 2.0, 1.5]
