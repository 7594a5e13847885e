"""Random tables, as libraries write them, come back the same or are refused."""

import csv
import io
import os

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.errors import InvalidInputError
from engine.formats.text import Delimited

CASES = settings(
    derandomize=True,
    max_examples=int(os.environ.get("TEXT_CASES", "300")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
PIECES = ["a", "é", "1", "2.5", "NA", " ", ",", ";", "|", "\t", '"', "\n", "\r\n", "# ", "\\", "\0", "\xa0"]
AWKWARD = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
ORDINARY = st.sampled_from(
    ["Ash", "New York", "Oak, red", 'the "Elm"', '5" nail', "O'Hare", "Zoë", "a;b", "two\nlines", "A7", ""]
)
NUMBERS = st.integers(-9999, 9999).map(float) | st.floats(-1e9, 1e9) | st.none()


def with_csv(table, separator, ending, quote_all, header):
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([list(table)] * header + list(zip(*table.values(), strict=True)))
    return text.getvalue()


def with_pandas(table, separator, ending, quote_all, header):
    quoting = csv.QUOTE_NONNUMERIC if quote_all else csv.QUOTE_MINIMAL
    options = {"sep": separator, "lineterminator": ending, "quoting": quoting, "header": header}
    return pd.DataFrame(table).to_csv(index=False, **options)


def with_polars(table, separator, ending, quote_all, header):
    style = "always" if quote_all else "necessary"
    return pl.DataFrame(table).write_csv(
        separator=separator, line_terminator=ending, quote_style=style, include_header=header
    )


def with_arrow(table, separator, ending, quote_all, header):
    file, style = io.BytesIO(), "all_valid" if quote_all else "needed"
    options = pa.csv.WriteOptions(include_header=header, delimiter=separator, quoting_style=style)
    pa.csv.write_csv(pa.table(table), file, options)
    return file.getvalue().decode()


@st.composite
def tables(draw, texts):
    """The columns x and y are numbers, and the last row has both."""
    names = draw(st.permutations(["x", "y", *draw(st.sampled_from([[], ["name"], ["name", "note"]]))]))
    rows = draw(st.integers(1, 6))
    table = {
        name: draw(st.lists(NUMBERS if name in "xy" else texts, min_size=rows, max_size=rows))
        for name in names
    }
    table["x"][-1], table["y"][-1] = draw(st.sampled_from([(0.25, -3.5), (7.0, 1.5e-7)]))
    return table


WRITERS = st.sampled_from([with_csv, with_pandas, with_polars, with_arrow])
DIALECTS = st.tuples(st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.booleans())


def check(path, table, header, /, **options):
    found = Delimited(str(path), None, **options)
    assert found.named == header and len(found.names) == len(table)
    assert not header or found.names == list(table)
    wanted = [
        (position, pa.float64() if name in "xy" else pa.string()) for position, name in enumerate(table)
    ]
    columns = [pa.chunked_array(each).to_pylist() for each in zip(*found.read(wanted, 4, 0), strict=True)]
    assert columns == [[None if cell == "" else cell for cell in column] for column in table.values()]


@CASES
@given(tables(AWKWARD), WRITERS, DIALECTS, st.booleans())
def test_no_table_is_misread(save, table, writer, dialect, header):
    text = writer(table, *dialect, header)
    try:
        check(save(text), table, header)
    except InvalidInputError as error:
        assert "line" in str(error)


@CASES
@given(tables(ORDINARY), WRITERS, DIALECTS, st.booleans())
def test_no_ordinary_table_is_refused(save, table, writer, dialect, header):
    check(save(writer(table, *dialect, header)), table, header)


@CASES
@given(tables(AWKWARD), WRITERS, DIALECTS)
def test_options_settle_every_doubt(save, table, writer, dialect):
    options = {"header": True, "separator": dialect[0], "decimal": ".", "quote": '"', "skip": 0}
    check(save(writer(table, *dialect, True)), table, True, **options)
