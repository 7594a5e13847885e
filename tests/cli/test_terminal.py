"""Mistakes, pipes, signals, and text on a screen."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.cli.output import ROWS_SHOWN
from tests.systems import posix_only

MISTAKES = {
    "frob": "No such command",
    "build table.csv": "Missing argument",
    "build absent.csv x.idx": "absent.csv",
    "build table.csv x.idx --columns w": "no column 'w'",
    "build table.csv x.idx --columns x --key-column year": "unique",
    "build points.npy table.idx": "--overwrite",
    "build points.npy x.idx --metric near": "euclidean",
    "build points.npy x.idx --memory lots": "256MB",
    "build points.npy x.idx --shards 2": "--scheduler",
    "query absent.idx --vector 1": "absent.idx",
    "query . --vector 1": "not an index",
    "query table.idx": "exactly one",
    "query table.idx --vector 1,2": "x, y, z",
    "query table.idx --vector 1,,3": "not a number",
    "query table.idx --vector '1,5 2,5'": "not a number",
    "query table.idx --vector 1,nan,3": "NaN",
    "query table.idx --vector 1,2,3 -k 0": "-k",
    "query table.idx --vector 1,2,3 -k 2 --radius 1": "does not go with -k",
    "query table.idx --vector 1,2,3 --where 'yr\n< 3'": "year",
    "query table.idx --vector 1,2,3 -o hits.xlsx": ".parquet",
    "query table.idx --vector 1,2,3 -o absent/hits.csv": str(Path("absent/hits.csv")),
    "query table.idx table.csv -o table.csv": "would replace the queries",
    "explain table.idx points.npy --row 2000": "no row 2000",
    "explain table.idx --id 99999999999999999999": "int64",
    "delete table.idx": "exactly one",
    "delete table.idx --ids 1,-2": "not an id",
    "delete table.idx --keys-file points.npy": "UTF-8",
    "info table.idx --plot index.doc": ".png",
    "join table.idx --radius -1": "radius",
}


def test_a_mistake_gives_one_line_and_changes_nothing(run, table):
    def contents():
        return {
            path: path.read_bytes()
            for path in Path().rglob("*")
            if path.is_file() and "lock" not in path.name
        }

    before = contents()
    for line, cause in MISTAKES.items():
        done = run(line, status=None)
        assert done.status in (1, 2), line
        assert done.err.startswith("nearpage: ") and done.err.count("\n") == 1, line
        assert cause in done.err and not done.out, line
    assert contents() == before


def test_a_missing_extra_says_how_to_install_it(run, plain, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert 'pip install ".[plot]"' in run("info plain.idx --plot index.png", 1).err


def test_help_imports_neither_numba_nor_numpy(start):
    out, imports = start("--help", "-X", "importtime").communicate()
    assert b"query" in out and b"typer" in imports
    assert b"numba" not in imports and b"numpy" not in imports


@pytest.mark.parametrize(
    "stop", ["pipe", *(pytest.param(each, marks=posix_only) for each in (signal.SIGINT, signal.SIGTERM))]
)
def test_being_stopped_is_quiet(start, plain, stop):
    process = start("query plain.idx points.npy -k 20")
    assert process.stdout.readline() == b"query,rank,id,distance\n"
    if stop == "pipe":
        process.stdout.close()
    else:
        process.send_signal(stop)
        process.stdout.read()
    assert process.stderr.read() == b""
    assert process.wait() == (1 if stop == "pipe" else 128 + stop)


@pytest.fixture
def hostile():
    keys = ["[bold]a[/bold] :smile:", "\x1b]0;title\x07\x9b2J\u202e"]
    engine.build("keys.idx", np.eye(2), keys=keys, attributes={"[/x]\x1b[2J": [1, 2]}).close()


@pytest.mark.parametrize(
    "line", ["query keys.idx --vector 1,0", "query keys.idx --vector 1,0 --format csv", "export keys.idx"]
)
def test_keys_stay_text_on_a_screen(run, hostile, monkeypatch, line):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("TERM", "xterm")
    shown = run(line).out
    assert "[bold]a[/bold] :smile:" in shown and r"\x1b]0;title\x07\x9b2J\u202e" in shown
    assert r"[/x]\x1b[2J" in shown


def test_names_stay_text_in_descriptions_and_errors(run, hostile):
    assert r"[/x]\x1b[2J" in run("info keys.idx").out
    assert r"[/x]\x1b[2J" in run("query keys.idx --vector 1,0 --where 'y = 1'", 1).err


@posix_only
def test_a_terminal_gets_a_progress_bar_and_a_short_table(start, plain):
    ours, theirs = os.openpty()
    process = start("query plain.idx points.npy -k 1", stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while piece := terminal.read(1 << 16):
            screen += piece
    assert process.wait() == 0
    assert b"searching" in screen and b"distance" in screen and b"query,rank" not in screen
    assert f"{2000 - ROWS_SHOWN:,} more rows not shown".encode() in screen
