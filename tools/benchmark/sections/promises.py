"""Measured recall against the stated one, each on a new handle.

A case's figure is the greatest share, over the stated recalls, of the allowed misses that were made. The true
answers are those of exact search, which is checked by brute force on the first queries.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import engine
from tools.benchmark.results import Row, Target
from tools.benchmark.run import REAL_DATA, Run, discard
from tools.benchmark.sections.recall import RECALLS, one_by_one, questions
from tools.benchmark.workload import Workload, stacked
from tools.datasets import on_sphere

QUERIES, CHECKED, LEARNT_FROM = 4000, 100, 600
RECOVERY = 3000
"""The queries within which the recall must be back, once they have changed their nature."""

type Calls = Callable[[Callable[[np.ndarray], Any]], list[Any]]
"""Makes some calls of a search, and gives the answers that are judged."""


def _measure(run: Run, case: str, path: Path, true: np.ndarray, calls: Calls, **options: Any) -> None:
    measured, inexact = [], []
    for recall in RECALLS:
        with engine.open(path) as index:
            answers = calls(partial(index.search, recall=recall, **options))
        measured.append(float((stacked(answers)[0] <= true[:, -1:]).mean()))
        inexact.append(1 - np.concatenate([each.exact for each in answers]).mean())
    used = max((1 - found) / (1 - recall) for found, recall in zip(measured, RECALLS, strict=True))
    ours, beside = ", ".join(f"{each:.3f}" for each in measured), ", ".join(f"{each:.0%}" for each in inexact)
    run.add(Row(case, ours, f"approximate: {beside}", 100 * used, Target(100, at_most=True), "%"))


def _truth(path: Path, work: Workload, k: int, where: str | None = None) -> np.ndarray:
    with engine.open(path) as index:
        distances, ids = index.search(work.queries, k, where=where)
    replace(work, queries=work.queries[:CHECKED]).check_nearest([(distances[:CHECKED], ids[:CHECKED])], k)
    return distances


def _both_calls(
    run: Run, case: str, path: Path, work: Workload, k: int = 10, where: str | None = None
) -> None:
    true, queries = _truth(path, work, k, where), work.queries
    _measure(run, f"{case}, batch", path, true, lambda search: [search(queries)], k=k, where=where)
    # Without the first, which are exact.
    end = len(queries) * 2 // 3
    singles: Calls = lambda search: one_by_one(search, queries[:end])[LEARNT_FROM:]  # noqa: E731
    _measure(run, f"{case}, single", path, true[LEARNT_FROM:end], singles, k=k, where=where)


def _harder_cases(run: Run, path: Path, work: Workload, sides: np.ndarray) -> None:
    for k in (1, 100):
        _both_calls(run, f"glosses, k = {k}", path, work, k)
    for share in (0.5, 0.2):
        case = f"glosses, the {share:.0%} of rows that lie most to one side"
        _both_calls(run, case, path, work.where(sides < share), where=f"side < {share}")
    asked = replace(work, queries=questions(run)[: QUERIES + 1000])
    _both_calls(run, "glosses, questions", path, asked)
    start = min(RECOVERY, len(asked.queries) // 2)

    def changing(search: Callable[[np.ndarray], Any]) -> list[Any]:
        one_by_one(search, work.queries[: 2 * LEARNT_FROM])
        return one_by_one(search, asked.queries)[start:]

    _measure(
        run, f"glosses, from {start:,} questions after rows", path, _truth(path, asked, 10)[start:], changing
    )


def kept_recall(run: Run) -> None:
    for name in run.chosen(*REAL_DATA, "phrases", "noise"):
        with run.case(name), run.temporary() as folder:
            data = on_sphere(run.load(name)) if name == "cities" else run.load(name)
            work = run.workload(data.astype(np.float32), queries=run.size(QUERIES, quick=1000))
            sides = (work.rows @ work.queries[0]).argsort().argsort() / len(work.rows)
            index = engine.build(folder / "index", work.rows, attributes={"side": sides})
            _both_calls(run, name, index.path, work)
            if name == "glosses":
                _harder_cases(run, index.path, work, sides)
            discard(index)
