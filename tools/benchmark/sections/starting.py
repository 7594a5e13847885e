"""New processes: opening and answering, compiling, and the command line."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tools.benchmark import peers
from tools.benchmark.race import timed
from tools.benchmark.results import NO_SLOWER, Row, Target, duration
from tools.benchmark.run import Run
from tools.benchmark.workload import Workload

_ANSWER = """
import json, sys, numpy, engine
index = {}
print(json.dumps([part.tolist() for part in index.search(numpy.load(sys.argv[1])[0])]))
"""
OPEN_AND_ANSWER = _ANSWER.format("engine.open(sys.argv[2])")
BUILD_AND_ANSWER = _ANSWER.format("engine.build(sys.argv[2], numpy.load(sys.argv[3]))")
FAISS_SCRIPT = """
import sys, numpy, faiss
faiss.cvar.distance_compute_blas_threshold = 0
distances, ids = faiss.read_index(sys.argv[2], faiss.IO_FLAG_MMAP_IFC).search(numpy.load(sys.argv[1]), 10)
numpy.savetxt(sys.stdout, numpy.column_stack([ids.ravel(), distances.ravel()]))
"""


def _python(*arguments: Any, **environment: str) -> tuple[float, str]:
    """The seconds that a process takes, and its output."""
    command = [sys.executable, *map(str, arguments)]
    return timed(lambda: subprocess.check_output(command, text=True, env=os.environ | environment))


def _answering(work: Workload, script: str, *arguments: Any, **environment: str) -> float:
    seconds, output = _python("-c", script, *arguments, **environment)
    work.check_nearest([json.loads(output)])
    return seconds


def _over_import(case: str, seconds: float, importing: float, target: Target) -> Row:
    return Row(case, duration(seconds), f"`import numba` {duration(importing)}", seconds / importing, target)


def _compiling(run: Run, work: Workload, folder: Path) -> float:
    """A first build and query with no kernels cached, less the same with them."""
    small = work.sample(20_000)
    np.save(rows := folder / "rows.npy", small.rows)
    queries, kernels = folder / "queries.npy", str(folder / "kernels")
    first, second = (
        _answering(small, BUILD_AND_ANSWER, queries, folder / name, rows, NUMBA_CACHE_DIR=kernels)
        for name in ("first", "second")
    )
    return first - second


def _command_line(run: Run, work: Workload, index: Path, queries: Path) -> Row:
    flat = peers.faiss_file(work, "flat", lambda: peers.faiss_index(work.rows, "Flat"))
    times = []
    for _ in range(2):
        seconds, output = _python("-m", "engine.cli", "query", index, queries, "-k", 10)
        table = np.loadtxt(io.StringIO(output), delimiter=",", skiprows=1)
        work.check_nearest([(table[:, 3].reshape(-1, 10), table[:, 2].astype(np.int64).reshape(-1, 10))])
        times.append((seconds, _python("-c", FAISS_SCRIPT, queries, flat)[0]))
    ours, theirs = map(float, np.min(times, axis=0))
    beside = f"a Faiss script {duration(theirs)}"
    return Row("`nearpage query`, a batch: times faster", duration(ours), beside, theirs / ours, NO_SLOWER)


def startup(run: Run) -> None:
    if not run.chosen("sift"):
        return
    work = run.data("sift")
    index = run.index(work).path
    with run.temporary() as folder:
        np.save(queries := folder / "queries.npy", work.queries)
        times = [
            (_python("-c", "import numba")[0], _answering(work, OPEN_AND_ANSWER, queries, index))
            for _ in range(run.size(5, quick=1))
        ]
        importing, answering = map(float, np.min(times, axis=0))
        run.add(_over_import("open and answer one query", answering, importing, Target(3, 1.5, True)))
        with run.case("the command line"):
            run.add(_command_line(run, work, index, queries))
        with run.case(case := "compile for the first build and query"):
            run.add(_over_import(case, _compiling(run, work, folder), importing, Target(120, 30, True)))
