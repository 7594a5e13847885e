import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from engine.errors import InvalidInputError
from engine.formats import read_queries
from engine.formats.text import Delimited
from engine.formats.text.lines import BLOCK_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::engine.formats.GuessWarning")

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
    "a long preamble": f"## {'p' * 300}\n" * 1000 + CLEAN,
    "commented header": "# " + CLEAN.replace(",", " "),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows at the end": CLEAN + ',,,\n\n"","","",""\n,,,\n',
    "padded quotes": CLEAN.replace(",", ", ").replace("Zoë", ' "Zoë" '),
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
        ("Buoys,,\n,,\n1,2,3\n", [[1, 2, 3]]),
        ("Survey 2024\nx y\n1 2\n", [[1, 2]]),
        ("# rows: 100\nx y z\n1 2 3\n", [[1, 2, 3]]),
        ("Source: NOAA; public\n1, 2, 3\n", [[1, 2, 3]]),
        ("x,y\n", []),
        ("A title\n\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("# some points\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("A title\n1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("x,y\n+1,−.5\n", [[1, -0.5]]),
    ],
)
def test_small_files(read, save, text, rows):
    assert read(save(text)).rows == rows


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n\n1,2\n3,abc\n5,6\n", {}, "'abc' in .*line 4, column 'y'"),
        ("x,y\n1,2\n3,\n", {}, r"missing.*row 1 .*line 3\), column 'y'"),
        ("x,y\n1,2\n3,inf\n", {"missing": "drop"}, "infinite.*line 3"),
        ("x,y\nm,km\n1,2\n3,4\n", {}, "'m'.*line 2"),
        ("x,y\n1,2\n3\n4,5\n", {}, "line 3 has 1 value"),
        ("x,y\n1,2\n3,4,5\n6,7\n", {}, "line 3 has 3 value"),
        ("1,2\n3,4,5\n6,7,8\n", {}, "line 1 .*3 values.*skip=1"),
        ("new york 40.7 -74.0\nparis 48.8 2.3\nrome 41.9 12.5\n", {"keys": "1"}, "line 1 .*skip=1"),
        ("Paris, TX,33.6,-95.5\nRome,41.9,12.5\nOslo,59.9,10.7\n", {"keys": "1"}, "line 1 .*skip=1"),
        ("Lima,-12.0\nRome,41.9,12.5\nOslo,59.9,10.7\n", {"keys": "1"}, "line 1 .*skip=1"),
        ("Ash,,\n7,1,2\n", {"keys": "1"}, "line 1 may be a title or a row"),
        ("0,,,\n,a,,a\n0.25,1,-3.5,1\n", {"columns": "1,3"}, "missing.*line 1"),
        ("1.5;2.5\n3,4\n5,6\n", {}, "line 1"),
        ("a\t0.1,0.2,0.3\nb\t0.4,0.5,0.6\n", {"keys": "1"}, "line 1 .*separator="),
        ("a 0.1,0.2,0.3\nb 0.4,0.5,0.6\n", {"keys": "1"}, "line 1 .*separator="),
        ('k\tx\n"a\t1\nb\t2\nc"\t3\n', {"keys": "k"}, "line 2 .*line 4.*quote="),
        ('k,x\n"a,1\nb,2\nc"d,3\n', {"keys": "k"}, "line 2 .*quote="),
        ('"k"\t"x"\n"a"\t1\n"b\t2\n', {"keys": "k"}, "line 3 .*quote="),
        ("3 2\na 1 2\nb 3 4\n", {}, "line 1 promises 3 rows, but there are 2"),
        ('v\n"[1, 2]"\n"[3, x]"\n', {}, "'x' in .*line 3"),
        ('v\n"[1, 2]"\n"[3, 4"\n', {}, "line 3.*whole list"),
        ("x,y\n1,1\n,\n2,2\n", {}, "missing.*line 3"),
        ("x\n1\n", {"quote": "'"}, "quote="),
        ("x\n75,9\n12,5\n", {}, "line 2 .*decimal="),
        ("x\n75,9\n12,5\n", {"header": True}, "line 2 .*decimal="),
        ("# x\n\n-75,9\n\n12,5\n", {}, "line 3 .*decimal="),
        ('Title\n"mass, kg"\n1.075,9\n12,5\n', {}, "line 3 .*decimal="),
        ("people\n1,234,567\n12,500,100\n", {}, "line 2 .*thousands"),
        ("x\n1 234\n12 500\n", {}, "line 2 .*thousands"),
        ("x,\n75,9\n12,5\n", {}, "line 2 .*decimal="),
        ("x\n80\n75,9\n81\n", {}, "line 3 .*decimal="),
        ("a:0.1,0.2\nb:0.3,0.4\n", {"keys": "1"}, "line 1 .*separator="),
        ("No.,x\n1,0.5\n", {}, "identifier"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", {}, "line 1 has 2 names"),
        ("a;0.1 0.2 0.3\nb;0.4 0.5 0.6\n", {"keys": "1"}, "line 1 .*separator="),
        ("k,v\na,1 2 3\nb,4 5 6\n", {"keys": "1"}, "line 2 .*separator="),
        ("7,0.1;0.2;0.3\n8,0.4;0.5;0.6\n", {"keys": "1"}, "line 1 .*separator="),
        ("a b 0.1;0.2\nc 0.4;0.5\n", {"keys": "1"}, "line 1 .*separator="),
        ("75,09\n12,50\n", {}, "line 1 .*decimal="),
        ("Survey, spring\n# k;x\na;2,5\nb;4,5\n", {"keys": "1"}, "line 3 .*separator="),
        ("Survey, spring\n# k x\na 2,5\nb 4,5\n", {"keys": "1"}, "line 3 .*separator="),
        ("# a,,,1\nb,1,2,3\n", {"keys": "1"}, "line 1 may be a comment or a row"),
        ("#\tNA\tNA\nb\t1\t2\n", {"keys": "1"}, "line 1 may be a comment or a row"),
        ("# Survey, 2020\nb,1\n", {"keys": "1"}, "line 1 may be a comment or a row"),
        ("# k,x,y,z\n# a,,,1\nb,1,2,3\n", {"keys": "k"}, "missing.*line 2"),
        ("x\n1\n", {"skip": -1}, "skip="),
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
        ("k,x\na,1\nb,nan\nc,4\nSum,5\n", {"columns": "x", "missing": "drop"}, "line 5 is a row of totals"),
        ("k,x\na,1\n,2\n", {"keys": "k"}, "key.*line 3"),
        ("n,x\n1,1\n007,2\n", {"ids": "n"}, "'007'.*line 3.*keys="),
        ("n,x\n9223372036854775808,2\n", {"ids": "n"}, "line 2"),
        ('"x" "y"\n"1" 1.5 2\n"2" 3 4\n', {}, "identifier"),
        ("1,2\n", {"columns": "x"}, "no header"),
        pytest.param("1,2,\n" * 300 + "3,4,5\n", {}, "line 301, column .3., .*empty", id="late value"),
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
    assert read(save("a\t0.1,0.2,0.3\n"), keys="1", separator="\t").rows == [[0.1, 0.2, 0.3]]
    assert read(save("Run 7 2024\n1 2\n3 4\n"), skip=1).rows == [[1, 2], [3, 4]]
    assert read(save("Buoys, east\nx,y\n1,2\n"), skip=1, columns="x,y").rows == [[1, 2]]
    assert read(save("1,5\n2,5\n"), decimal=",").rows == [[1.5], [2.5]]
    assert read(save("x\n75,9\n12,5\n"), decimal=",").rows == [[75.9], [12.5]]
    assert read(save("x\n75,9\n12,5\n"), separator=",").rows == [[75, 9], [12, 5]]
    for skip, numbers in ((0, [1]), (1, [0])):
        assert read(save("# a,,,1\nb,1,2,3\n"), keys="1", skip=skip, missing="drop").numbers == numbers
    doubtful = save('k,x\n"a,1\nb",2\n')
    assert read(doubtful, keys="k", quote="none").keys == ['"a', 'b"']
    assert read(doubtful, keys="k", quote='"').keys == ["a,1\nb"]
    assert read(save("x:y\n1:2\n"), separator=":").rows == [[1, 2]]


@pytest.mark.parametrize("separator", ";\t| ")
@pytest.mark.parametrize("title", ["Survey, spring", "Survey, spring, north"])
def test_a_title_with_commas_over_a_commented_header(read, save, title, separator):
    text = "x;y\n1,5;2,5\n3,5;4,5\n".replace(";", separator)
    assert read(save(f"{title}\n# {text}"), columns="x,y").rows == [[1.5, 2.5], [3.5, 4.5]]


def test_what_was_assumed_is_reported(read, save):
    path = save("Buoys\n\nx;y;z\n1,5;2;3\n.;4;5\n")
    assert read(path, columns="x,y", missing="drop").source.describe() == [
        f"{path}: skipped line 1 above the table",
        f"{path}: read commas in numbers as decimal marks",
        "Coordinates: x, y",
        "Unused: z",
        "Rows dropped for missing values: 1",
    ]


@pytest.mark.parametrize("first", ["a,<0.1,<0.2", "a,1.5x,2.5x", "a,n/a,unknown", "Lima,NA"])
def test_a_header_that_may_be_a_row_is_reported(read, save, first):
    path = save(f"{first}\nb,1,2\nc,3,4\n")
    for header in (None, True):
        notes = read(path, keys="1", header=header).source.describe()
        assert ("not for a row" in notes[0]) == (header is None)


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
        (["NaN", "", "NULL"], [None] * 3),
        (["NA", "", "nan"], ["NA", None, "nan"]),
        (["1", "inf", "-Inf"], [1.0, np.inf, -np.inf]),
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


@pytest.mark.parametrize(("separator", "ending"), [(",", "\r\n"), ("  ", "\n")])
def test_rows_and_lines_are_counted_across_blocks(read, save, separator, ending):
    count = BLOCK_BYTES // 900
    lines = [f'{i},"{"p" * 990}{ending}q",{i}' for i in range(count)]
    lines[-9:-9] = ["", "# a longer remark"]
    text = ending.join(["x,pad,a", *lines, f"{count},p,007", ""]).replace(",", separator)
    got = read(save(text), columns="x", attributes="a")
    assert got.vectors[:, 0].tolist() == got.numbers == list(range(count + 1))
    assert got.attributes["a"] == [*map(str, range(count)), "007"]
    with pytest.raises(InvalidInputError, match=f"line {2 * count + 5} has 1 value"):
        read(save(text + "5"), columns="x")


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_a_block_may_end_anywhere(save, size):
    table = Delimited(str(save('k,x\r\n"a\r\n""é",1\r5" b,2\n\r\n"c",3')), None)
    blocks = list(table.blocks(2, table._join, size))
    assert [line for block in blocks for line in block.lines] == [2, 4, 5, 6]
    assert [text for block in blocks for text in block.texts()] == ['"a\r\n""é",1', '5" b,2', "", '"c",3']


@pytest.mark.parametrize("inside", ["\r\n" * 40, "a" * 40 + "\0"], ids=["line ends", "nul"])
@pytest.mark.parametrize("shift", ["", "b"])
def test_line_ends_and_nuls_survive_in_a_large_file(read, save, inside, shift):
    cells = [shift + inside, *[inside] * (BLOCK_BYTES // len(inside))]
    got = read(save("x,a\n" + "".join(f'10,"{cell}"\n' for cell in cells)), attributes="a")
    assert got.attributes["a"] == cells


@pytest.mark.parametrize("odd", ["\n", " \t\n", "\r", "", "5," + "p" * BLOCK_BYTES + "\n"], ids=len)
def test_an_odd_line_far_down_plain_ones_is_counted(read, save, odd):
    count = BLOCK_BYTES // 70
    half = f"1,{'p' * 97}\r\n" * count
    text = f"x,a\n{half}{odd}{half}"
    assert read(save(text), columns="x").rows == [[1]] * count + [[5]] * ("5" in odd) + [[1]] * count
    with pytest.raises(InvalidInputError, match=f"line {2 * count + 2 + bool(odd)},"):
        read(save(text + "q,p\n"), columns="x")


def test_arrow_must_find_every_row(read, save, monkeypatch):
    read_csv = pa.csv.read_csv
    monkeypatch.setattr(pa.csv, "read_csv", lambda *arguments: read_csv(*arguments).slice(1))
    with pytest.raises(InvalidInputError, match="line 2 starts 2 lines that read as 1 rows"):
        read(save("x,y\n1,2\n3,4\n"))


@pytest.mark.parametrize("separator", "\t| ")
@pytest.mark.parametrize("above", [0, 1000])
def test_stray_quotes_are_text_where_there_is_no_quoting(read, save, separator, above):
    names = ['"Big"', *(f"n{i}" for i in range(above)), '"sh', "ok", 'el"m']
    text = "".join(f"{name}{separator}{row}{separator}0.5\n" for row, name in enumerate(["first", *names]))
    got = read(save(text), keys="1")
    assert (got.keys[1:], got.vectors[:, 0].tolist()) == (names, list(range(len(names) + 1)))


@pytest.mark.parametrize("text", ["x,y\n1,1\n,\n2,2\n", "1\t1\n\t\n2\t2\n\t\n", 'x\n1\n""\n\n2\n'])
def test_a_row_of_empty_cells_keeps_its_number(read, save, text):
    assert read(save(text), missing="drop").numbers == [0, 2]


def test_a_row_of_empty_cells_under_a_comment_keeps_its_number(read, save):
    assert read(save("# first run\n,,\n1,2,3\n"), missing="drop").numbers == [1]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('"a","x"\n"b",1\nNA,2\n"NA",3\n', ["b", None, "NA"]),
        ('"a","x"\nNA,1\nNA,2\n', [None, None]),
        ('a,x\n"b",1\nNULL,2\n', ["b", None]),
        ('a,x\n"b,c",1\nNA,2\n', ["b,c", "NA"]),
        ('"a","x"\nb,1\nNA,2\n', ["b", "NA"]),
    ],
)
def test_a_bare_na_is_null_only_among_quoted_text(read, save, text, values):
    assert read(save(text), attributes="a").attributes == {"a": values}


def test_an_empty_column_has_no_type_yet(read, save):
    assert read(save("x,a\n1,\n2,\n"), attributes="a").chunks[0].attributes["a"].type == pa.null()


@pytest.mark.parametrize(("first", "end"), [("", ""), ("8 2\n", ""), ("8 2\n", " ")])
def test_word_vectors(read, save, first, end):
    tokens = ["the", ",", '"', "#", "'-", "2010", "nan", "no\xa0break"]
    got = read(save(first + "".join(f"{token} {i}.5 -1{end}\n" for i, token in enumerate(tokens)), "a.vec"))
    assert (got.keys, got.rows) == (tokens, [[i + 0.5, -1] for i in range(8)])


def test_word_vectors_of_one_dimension(read, save):
    got = read(save("2 1\nup 0.5\ndown -0.5\n", "a.vec"))
    assert (got.keys, got.rows) == (["up", "down"], [[0.5], [-0.5]])
    assert read(save("2 1\n3 0.5\n4 -0.5\n")).rows == [[2, 1], [3, 0.5], [4, -0.5]]


@pytest.mark.parametrize("cell", ['"[0.1, -2]"', '"[0.1,-2e0]"', '"[ 0.1\n -2. ]"', '"0.1,-2"'])
def test_a_cell_can_hold_the_vector(read, save, cell):
    got = read(save(f"k,v\na,{cell}\nb,\nc,{cell}\n"), keys="k", missing="drop")
    assert (got.keys, got.rows) == (["a", "c"], [[0.1, -2]] * 2)


def test_queries_with_the_header_of_the_index(read, save):
    layout = read(save("0,1\n" + "0.5,1.5\n" * 9)).source.layout
    for text, rows in (("0,1\n0.5,0.25\n", [[0.5, 0.25]]), ("1,2\n0.5,0.25\n", [[1, 2], [0.5, 0.25]])):
        assert read_queries(save(text), dimensions=2, layout=layout).tolist() == rows


def test_json_lines(read, save):
    count = BLOCK_BYTES // 900
    rows = [{"k": "2020-01-02", "v": [i, 1], "pad": "p" * 990} for i in range(count)]
    text = "\n".join(map(json.dumps, rows)) + '\n\n{"late": 7, "v": [0.5, 1], "k": "b"}'
    got = read(save(gzip.compress(text.encode(), 1), "a.jsonl.gz"), columns="v", attributes="k,late")
    assert got.rows == [*([i, 1] for i in range(count)), [0.5, 1]]
    assert got.attributes == {"k": ["2020-01-02"] * count + ["b"], "late": [None] * count + [7]}


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ('{"v": [1, "a"]}', "line 3 cannot be read"),
        ('{"v": [1, 2],}\n{"v": [1, 2]}', "line 3 cannot be read"),
        ('{"v": [1, 2]}\n{"v": [1,\n{"v": [1, 2]}', "line 4 cannot be read"),
        ('{"v": [1, null]}', "missing.*line 3"),
        ('{"v": [1, 2]} {"v": [1, 2]}', "one (row|object) on"),
        ('{"v": [1, 2], "a": 9007199254740993}', "line 3 has 9007199254740993"),
        ('{"v": [1, 2], "b": [0.5, -9007199254740993]}', "line 3 has -9007199254740993"),
        ('{"v": [1, 2], "b": {"c": 18446744073709551615}}', "line 3 has 18446744073709551615"),
    ],
)
def test_a_mistake_in_json_lines(read, save, last, message):
    with pytest.raises(InvalidInputError, match=message):
        read(save(f'{{"v": [1, 2], "a": 1e30, "b": null}}\n\n{last}\n', "a.jsonl"), attributes="a,b")


@pytest.mark.parametrize("values", [[[None, None], [None], [], None], [{"b": [[None, None], [None]]}] * 2])
def test_json_lists_of_nulls_keep_their_length(read, save, values):
    text = "".join(json.dumps({"v": [1, 2], "a": value}) + "\n" for value in values)
    assert read(save(text, "a.jsonl"), columns="v", attributes="a").attributes == {"a": values}


def test_nan_as_python_writes_it_in_json(read, save):
    rows = [{"v": [1, np.nan], "a": 1, "k": "b"}, {"v": [1, 2], "a": np.nan, "k": 'a\\" NaN \\'}]
    got = read(save("\n".join(map(json.dumps, rows)), "a.jsonl"), keys="k", attributes="a", missing="drop")
    assert (got.rows, got.keys, got.attributes) == ([[1, 2]], [rows[1]["k"]], {"a": [None]})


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
