"""What the sections of one run share: options, data, and indexes that are built once."""

import multiprocessing
import os
import shutil
import tempfile
import traceback
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast
from unittest import mock

import numpy as np

import engine
from engine.index import Index
from tools import datasets
from tools.benchmark.race import Contender, timed
from tools.benchmark.results import Results, Row
from tools.benchmark.workload import Workload

REAL_DATA = ("elnino", "cities", "fmnist", "sift", "glosses")
BATCHES = {"batch": None, "single": 1}


@dataclass
class Run:
    """`cache` outlives the run, and `scratch` does not."""

    cache: Path
    scratch: Path
    results: Results
    quick: bool
    only: tuple[str, ...]
    threads: tuple[int, ...]
    without: tuple[str, ...] = ()
    _made: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def most_threads(self) -> int:
        return self.threads[-1]

    @property
    def query_count(self) -> int:
        return self.size(1000, quick=40)

    def size(self, full: int, quick: int) -> int:
        return min(full, quick) if self.quick else full

    def chosen(self, *names: str) -> list[str]:
        return [name for name in names if (not self.only or name in self.only) and name not in self.without]

    def add(self, row: Row) -> None:
        self.results.add(row)

    @contextmanager
    def case(self, name: str) -> Iterator[None]:
        """A failure inside becomes a row of the table, and the run goes on."""
        self.results.clear_failure(name)
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.add(Row(name, traceback.format_exception_only(error)[0].splitlines()[0][:160], "", None))

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def forget(self) -> None:
        """Give back the memory of everything made so far."""
        self._made.clear()

    @contextmanager
    def temporary(self) -> Iterator[Path]:
        """A folder for one case. It goes at the end, and so does whatever `once` made meanwhile."""
        before = dict(self._made)
        try:
            with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
                yield Path(folder)
        finally:
            self._made = before

    def workload(self, data: np.ndarray, metric: str = "euclidean", queries: int | None = None) -> Workload:
        return Workload(*datasets.hold_out(data, queries or self.query_count), self.cache, metric)

    def load(self, name: str) -> np.ndarray:
        data = datasets.load(name)
        return data[:: len(data) // 4000].copy() if self.quick else data

    def data(self, name: str, dtype: str = "float32") -> Workload:
        """A data set under the Euclidean metric. Cities are 3-d unit vectors."""

        def make() -> Workload:
            data = self.load(name)
            return self.workload((datasets.on_sphere(data) if name == "cities" else data).astype(dtype))

        return self.once((name, dtype), make)

    def built(self, work: Workload, **options: Any) -> tuple[float, Index]:
        """The seconds that building took, and the index."""

        def make() -> tuple[float, Index]:
            path = Path(tempfile.mkdtemp(dir=self.scratch)) / "index"
            build = partial(engine.build, metric=work.metric, ids=work.ids, threads=self.most_threads)
            return timed(lambda: build(path, work.rows, **options))

        return self.once((work.key, repr(options)), make)

    def index(self, work: Workload, **options: Any) -> Index:
        return self.built(work, **options)[1]

    def for_child(self) -> Run:
        """A copy to send to another process, without what this one has made."""
        return replace(self)


def discard(index: Index) -> None:
    index.close()
    shutil.rmtree(index.path)


def searcher(
    index: Index, work: Workload, threads: int, k: int = 10, name: str = "nearpage", where: str | None = None
) -> Contender:
    """Our k-NN, checked."""
    return Contender(
        name,
        lambda queries: index.search(queries, k, where=where, threads=threads),
        partial(work.check_nearest, k=k),
    )


def on_threads(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def in_new_process[T](job: Callable[[], T], **environment: str) -> T:
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(job).result()
