import csv
import io
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import engine
from engine.cli import main


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out)))

    def column(self, name, kind=int):
        return [kind(row[name]) for row in self.rows]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    """Runs a command line in this process, and checks its status unless that is None."""

    def run(line, status=0):
        capsys.readouterr()
        done = Run(main(shlex.split(line)), *capsys.readouterr())
        assert status in (None, done.status), done.err
        return done

    return run


@pytest.fixture
def start():
    """Starts a command line as a process of its own."""
    started = []

    def start(line, *flags, **streams):
        environment = os.environ | {"PYTHONPATH": str(Path(engine.__file__).parent.parent), "TERM": "xterm"}
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        command = [sys.executable, *flags, "-m", "engine.cli", *shlex.split(line)]
        started.append(subprocess.Popen(command, env=environment, **streams))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def points():
    """Small whole numbers, so that any brute force is exact. Also saved as points.npy."""
    points = np.random.default_rng(0).integers(0, 40, (2000, 3)).astype(np.float32)
    np.save("points.npy", points)
    return points


@pytest.fixture
def plain(points):
    engine.build("plain.idx", points).close()


@pytest.fixture
def table(points):
    """table.csv and table.idx: the points, with keys and an attribute."""
    lines = [f"{row:04},{x:g},{y:g},{z:g},{1980 + row % 20}\n" for row, (x, y, z) in enumerate(points)]
    Path("table.csv").write_text("name,x,y,z,year\n" + "".join(lines))
    engine.build("table.idx", "table.csv", keys="name", attributes="year").close()
