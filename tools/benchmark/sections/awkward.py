"""Rows and queries that defeat a sketch of one scale, beside a plain scan of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tools.benchmark import peers
from tools.benchmark.race import Contender, race
from tools.benchmark.results import Target
from tools.benchmark.run import Run, searcher
from tools.benchmark.workload import Workload

ROWS, QUERIES = 60_000, 512
WITHIN_A_QUARTER = Target(0.8, 2)

type Spoiler = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _with_one(value: Callable[[np.ndarray], np.ndarray | float], columns: slice) -> Spoiler:
    def spoil(rows: np.ndarray, _: np.random.Generator) -> np.ndarray:
        rows[len(rows) // 2, columns] = value(rows[len(rows) // 2, columns])
        return rows

    return spoil


def _far_clusters(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return np.asarray(random.normal(size=(len(rows), 64)) + 1000 * np.eye(64)[np.arange(len(rows)) % 5])


def _cauchy(rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return random.standard_cauchy((len(rows), 64))


class Case(NamedTuple):
    data: str
    spoil: Spoiler = lambda rows, _: rows
    metric: str = "euclidean"
    k: int = 10
    query_scale: float = 1.0


CASES = {
    "sift, clean": Case("sift"),
    "sift, one cell of 9.96921e36": Case("sift", _with_one(lambda _: 9.96921e36, slice(1))),
    "sift, −9999 in one cell of a thousand": Case(
        "sift", lambda rows, random: np.where(random.random(rows.shape) < 0.001, -9999, rows)
    ),
    "sift, 10,000 added to every other row": Case(
        "sift", lambda rows, _: rows + 1e4 * (np.arange(len(rows)) % 2)[:, None]
    ),
    "sift, queries divided by 255": Case("sift", query_scale=1 / 255),
    "five unit clusters 1,000 apart": Case("sift", _far_clusters),
    "Cauchy rows": Case("sift", _cauchy),
    "Cauchy rows, Manhattan": Case("sift", _cauchy, "manhattan"),
    "glosses, inner product, one row 100 times as long": Case(
        "glosses", _with_one(lambda row: 100 * row, slice(None)), "inner_product"
    ),
    "glosses, lognormal lengths": Case(
        "glosses", lambda rows, random: rows * random.lognormal(size=(len(rows), 1))
    ),
    "glosses, k = 1,000": Case("glosses", k=1000),
}


def _workload(run: Run, case: Case) -> Workload:
    random, data = np.random.default_rng(0), run.load(case.data)
    rows = data[random.permutation(len(data))[: ROWS + QUERIES]].astype(np.float32)
    work = run.workload(case.spoil(rows, random).astype(np.float32), case.metric, run.size(QUERIES, quick=40))
    return replace(work, queries=work.queries * np.float32(case.query_scale))


def _scans(run: Run, work: Workload, k: int) -> list[Contender]:
    return [each for each in peers.nearest(run, work, 1, k) if each.name.startswith("Faiss Flat")]


def _counting(run: Run, share: float) -> None:
    work = _workload(run, Case("glosses"))
    lengths = np.einsum("ij,ij->i", work.rows, work.rows)

    def squares(queries: np.ndarray) -> np.ndarray:
        return np.asarray(
            queries @ (-2 * work.rows.T) + lengths + np.square(queries).sum(axis=1, keepdims=True)
        )

    radius = float(np.sqrt(np.quantile(squares(work.queries[:20]), share))) * (1.5 if share == 1 else 1)
    count = partial(run.index(work).count_radius, radius=radius, threads=1)
    ours = Contender("nearpage", count, partial(work.check_counts, radius=radius))
    scan = Contender("NumPy", lambda queries: (squares(queries) <= radius**2).sum(axis=1), fair_batch=QUERIES)
    run.add(
        race([ours], [scan], work.queries, 1).row(
            f"glosses, counting {share:.0%} of the rows", WITHIN_A_QUARTER
        )
    )


def awkward_rows(run: Run) -> None:
    for label, case in CASES.items():
        for _ in run.chosen(case.data):
            with run.case(label), run.temporary():
                work = _workload(run, case)
                ours = searcher(run.index(work), work, 1, case.k)
                run.add(race([ours], _scans(run, work, case.k), work.queries, 1).row(label, WITHIN_A_QUARTER))
    for share in (0.5, 1.0) if run.chosen("glosses") else ():
        with run.case(f"glosses, counting {share:.0%} of the rows"), run.temporary():
            _counting(run, share)
