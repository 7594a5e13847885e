import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.errors import InvalidInputError
from engine.formats import read_queries

CLEAN = "name,x,y,year\n007,1.5,-2.25,1990\nZoë,0.125,3.5,1991\nNA,4,5.5,2001\n"
ROWS = [[1.5, -2.25], [0.125, 3.5], [4, 5.5]]
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "  " + CLEAN.replace(",", "  \t").replace("\n", " \n  "),
    "padded": CLEAN.replace(",", " , "),
    "semicolons": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and spaces": CLEAN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": '"'
    + CLEAN[:-1].replace(",", '","').replace(".", ",").replace("\n", '"\n"')
    + '"',
    "title": "Buoys of 1998, east\n\n" + CLEAN,
    "padded title": "Buoys,,,\nExported,2024,,\n,,,\n" + CLEAN,
    "comments": "# one\n" * 300 + CLEAN + "# the end\n",
    "commented header": "# " + CLEAN.replace(",", " "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "capitals": CLEAN.replace("name,x,y", "NAME,X,Y"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, save, text):
    for path in (save(text), save(gzip.compress(text.encode()), "TABLE.CSV.GZ")):
        got = read(path, keys="name", attributes="year")
        assert (got.rows, got.numbers, got.keys) == (ROWS, [0, 1, 2], ["007", "Zoë", "NA"])
        assert got.attributes == {"year": [1990, 1991, 2001]}


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1,2", [[1, 2]]),
        ("\ufeff1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("0,1\n0.5,1.5\n", [[0, 1], [0.5, 1.5]]),
        ("1.5\n-2e3\n", [[1.5], [-2000]]),
        ("depth in m\n1.5\n2\n", [[1.5], [2]]),
        ("1,5;2,5\n", [[1.5, 2.5]]),
        ("A title\n1 2 3\n4 5 6\n", [[1, 2, 3], [4, 5, 6]]),
        ("x,y\n", []),
        ("x,y\n+1,−.5\n", [[1, -0.5]]),
    ],
)
def test_small_files(read, save, text, rows):
    assert read(save(text)).rows == rows


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n\n1,2\n3,abc\n5,6\n", {}, r"'abc' in row 1 .*line 4\), column 'y'"),
        ("x,y\n1,2\n3,\n", {}, r"missing.*row 1 .*line 3\), column 'y'"),
        ("x,y\n1,2\n3,inf\n", {"missing": "drop"}, "infinite.*line 3"),
        ("x,y\nm,km\n1,2\n3,4\n", {}, "'m'.*line 2"),
        ("x,y\n1,2\n3\n4,5\n", {}, "line 3 has 1 value"),
        ("x,y\n1,2\n3,4,5\n6,7\n", {}, "line 3 has 3 value"),
        ("1,2\n3,4,5\n6,7,8\n", {}, "line 1 has 2 value"),
        ("#DIV/0!,2\n3,4\n5,6\n", {}, "line 1"),
        ("NA,NA\n3,4\n5,6\n", {}, "missing.*line 1"),
        ("id,x,y,note\n1,2,3\n4,5,6\n", {}, "line 1 has 4 names"),
        ("x\ty\n1,234\t5\n2\t6\n", {}, "'1,234'.*decimal="),
        ("x;y\n1.234;5\n2;6\n", {}, "'1.234'.*decimal="),
        ("x;y\n1.234,5;5,5\n2,5;6\n", {}, "line 2.*thousands"),
        ("0,1,2\n0.5,1.5,2.5\n", {}, "line 1.*header="),
        ("k,1990,2000,2010\n" + "a,0.5,1.5,2.5\n" * 9, {"columns": "2-4"}, "line 1.*header="),
        ('x,k\n1,a\n2,"b\n3,c\n', {"keys": "k"}, "line 3.*quote"),
        ('x,k\n1,a\n2,"b\n3,c\n', {"columns": "x"}, "line 3.*quote"),
        ("k,x\na,1\nb,2\nc,4\nTotal,7\n", {"columns": "x"}, "line 5 is a row of totals"),
        ("k,x\na,1\n,2\n", {"keys": "k"}, "key.*line 3"),
        ("n,x\n1,1\n007,2\n", {"ids": "n"}, "line 3.*'007'.*keys="),
        ("n,x\n9223372036854775808,2\n", {"ids": "n"}, "line 2"),
        ('"x" "y"\n"1" 1.5 2\n"2" 3 4\n', {}, "identifier"),
        ("1,2\n", {"columns": "x"}, "no header"),
        pytest.param("1,2,\n" * 300 + "3,4,5\n", {}, "line 301 has a value in column 3", id="late value"),
        ("", {}, "no rows"),
        ("x,é\n1,2\n".encode("latin-1"), {}, "UTF-8"),
        ("x,y\n1,2\n".encode("utf-16"), {}, "UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, save, text, options, message):
    with pytest.raises(InvalidInputError, match=message):
        read(save(text), **options)


def test_options_settle_doubts(read, save):
    assert read(save("0,1,2\n0.5,1.5,2.5\n"), header=True).rows == [[0.5, 1.5, 2.5]]
    assert read(save("0,1,2\n0.5,1.5,2.5\n"), header=False).rows == [[0, 1, 2], [0.5, 1.5, 2.5]]
    assert read(save("x\ty\n1,234\t5\n"), decimal=",").rows == [[1.234, 5]]
    assert read(save("x:y\n1:2\n"), separator=":").rows == [[1, 2]]


def test_what_was_assumed_is_reported(read, save):
    path = save("Buoys\n\nx;y;z\n1,5;2;3\n.;4;5\n")
    assert read(path, columns="x,y", missing="drop").source.describe() == [
        f"{path}: skipped line 1 above the table",
        f"{path}: read commas in numbers as decimal marks",
        "Coordinates: x, y",
        "Unused: z",
        "Rows dropped for missing values: 1",
    ]


def test_files_from_pandas_and_numpy(read, tmp_path):
    rows, path = np.random.default_rng(0).normal(size=(10, 3)), tmp_path / "a.csv"
    pd.DataFrame(rows).to_csv(path, index=False)
    assert read(path).rows == rows.tolist()
    pd.DataFrame(rows).to_csv(path)
    assert read(path, ids="1-1").rows == rows.tolist()
    with pytest.raises(InvalidInputError, match="identifier"):
        read(path)
    np.savetxt(path, rows, header="a b c")
    assert read(path, columns="a,b,c").rows == rows.tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1", "NA", "2.5"], [1.0, None, 2.5]),
        (["1", "2", "007"], ["1", "2", "007"]),
        (["NA", "", "x"], ["NA", None, "x"]),
        (["+49", "12E3", "1"], ["+49", "12E3", "1"]),
        (["1", "2", "9" * 20], ["1", "2", "9" * 20]),
        ([str(2**53 + 1), "2", "0.5"], [str(2**53 + 1), "2", "0.5"]),
    ],
)
def test_an_attribute_is_a_number_only_if_nothing_is_lost(read, save, cells, values):
    paths = [save(f"x,a\n1,{cell}\n", f"{i}.csv") for i, cell in enumerate(cells)]
    got = read(paths, attributes="a").attributes["a"]
    assert got == values and list(map(type, got)) == list(map(type, values))


def test_a_text_attribute_stays_text_in_later_files(read, save):
    layout = read(save("x,a\n1,v1\n"), attributes="a").source.layout
    assert read(save("a,x\n1.50,2\n"), layout=layout).attributes == {"a": ["1.50"]}


@pytest.mark.parametrize("separator", [",", "  "])
def test_the_careful_reader_takes_over_without_losing_a_row(read, save, separator):
    lines = [f"{i},{'p' * 100},{i}" for i in range(30_000)]
    lines[25_000:25_000] = [",,", "# a longer remark"]
    got = read(
        save("\n".join(["x,pad,a", *lines, "30000,p,007"]).replace(",", separator)),
        columns="x",
        attributes="a",
    )
    assert got.vectors[:, 0].tolist() == got.numbers == list(range(30_001))
    assert got.attributes["a"] == [*map(str, range(30_000)), "007"]


def test_a_query_file_is_read_like_the_build_file(read, save):
    path = save("1 80 . 5\n2 81 3.5 6\n3 82 4.5 7\n", "buoys.dat")
    got = read(path, columns="3-4", missing="drop")
    assert (got.rows, got.numbers) == ([[3.5, 6], [4.5, 7]], [1, 2])
    for text in ("9 83 1.5 2\n", "1.5,2\n"):
        assert read_queries(save(text), dimensions=2, layout=got.source.layout).tolist() == [[1.5, 2]]


def test_several_files_are_matched_by_name(read, save):
    got = read([save("x,y\n1,2\n", "a.csv"), save("y;x\n4;3\n", "b.csv")])
    assert (got.rows, got.numbers) == ([[1, 2], [3, 4]], [0, 1])


def test_a_cut_gzip_file_is_an_error(read, save):
    whole = gzip.compress("".join(f"{i},{i}\n" for i in range(50_000)).encode())
    with pytest.raises(InvalidInputError, match="whole"):
        read(save(whole[:-1000], "a.csv.gz"))


@settings(
    derandomize=True, max_examples=200, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(
        st.tuples(
            st.text('ab0 ,;|"\n#é', max_size=6).map("k{}z".format), st.floats(-1e9, 1e9), st.integers(-99, 99)
        ),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from(",;\t|"),
    st.permutations(range(3)),
)
def test_whatever_the_csv_module_writes_comes_back(read, save, rows, separator, order):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [row[i] for i in order] for row in [("k", "x", "y"), *rows]
    )
    got = read(save(text.getvalue()), keys="k", columns="x,y")
    assert [(key, *row) for key, row in zip(got.keys, got.rows, strict=True)] == rows
