"""Generated data, with one thing at a time changed from an ordinary case."""

from dataclasses import dataclass, replace

import numpy as np

from tools import datasets
from tools.benchmark import peers
from tools.benchmark.race import race
from tools.benchmark.results import NO_TARGET
from tools.benchmark.run import Run, searcher
from tools.benchmark.sections.warm import least_speed
from tools.benchmark.workload import Workload

# A peer may be faster on fewer rows than this.
FEWEST_ROWS_TO_WIN = 10_001


@dataclass(frozen=True)
class Case:
    dimensions: int
    rows: int = 50_000
    k: int = 10
    batches: tuple[int, ...] = (1000,)
    dtype: str = "float32"
    tree: str = "ctree"
    twist: str = ""

    def label(self, batch: int) -> str:
        usual = Case(self.dimensions)
        changed = [
            getattr(self, name)
            for name in ("dtype", "tree", "twist")
            if getattr(self, name) != getattr(usual, name)
        ]
        k = [f"k = {self.k:,}"] if self.k != usual.k else []
        return ", ".join([f"{self.rows:,} × {self.dimensions:,}", *changed, *k, f"batch of {batch:,}"])


def _variations(dimensions: int) -> list[Case]:
    usual, both = Case(dimensions), Case(dimensions, batches=(1000, 1))
    return [
        replace(usual, batches=(1000, 100, 8, 1)),
        *(replace(both, k=k) for k in (1, 100, 1000)),
        *(replace(both, rows=rows) for rows in (100, 1000, 12_000)),
        replace(usual, rows=20_000, batches=(100_000,)),
        *(replace(usual, dtype=dtype) for dtype in ("float64", "float16", "int8", "uint8")),
        replace(both, tree="vptree"),
        replace(both, twist="far queries"),
        replace(both, twist="duplicates"),
    ]


CASES = [
    *(Case(dimensions, batches=(1000, 1)) for dimensions in (2, 3, 5, 16, 32, 256)),
    *(Case(dimensions, rows=20_000, batches=(1000, 1)) for dimensions in (1024, 3072)),
    *_variations(8),
    *_variations(64),
]


def generated(run: Run, case: Case) -> Workload:
    rows = run.size(case.rows, quick=1100)
    queries = run.size(max(1000, *case.batches), quick=40)
    data = datasets.clustered(rows + queries, run.size(case.dimensions, quick=100))
    if case.dtype in ("int8", "uint8"):
        data = np.rint(data * (127 / np.abs(data).max())) + (128 if case.dtype == "uint8" else 0)
    work = run.workload(data.astype(case.dtype), queries=queries)
    if case.twist == "far queries":
        away = datasets.unit_length(np.random.default_rng(4).standard_normal(work.queries.shape, np.float32))
        return replace(work, queries=work.queries + 10 * np.linalg.norm(data, axis=1).mean() * away)
    if case.twist == "duplicates":
        return replace(work, rows=work.rows[np.random.default_rng(4).zipf(1.3, rows) % (rows // 100)])
    return work


def wide(run: Run) -> None:
    if not run.chosen("generated"):
        return
    threads = run.most_threads
    for case in CASES:
        with run.case(case.label(case.batches[0])):
            work = generated(run, case)
            options = {} if case.tree == "ctree" else {"tree": case.tree}
            ours = [searcher(run.index(work, **options), work, threads, case.k)]
            theirs = peers.nearest(run, work, threads, case.k)
            for batch in case.batches:
                target = least_speed(case.dimensions, "single" if batch == 1 else "batch")
                outcome = race(ours, theirs, work.queries, threads, batch)
                run.add(
                    outcome.row(case.label(batch), target if case.rows >= FEWEST_ROWS_TO_WIN else NO_TARGET)
                )
