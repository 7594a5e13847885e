"""The SC-VPTI paper's measurements: space, true positive rate and time of a radius search on El Niño."""

import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import engine
from tools.papers import data
from tools.papers.data import Integers, Rows, Workload
from tools.papers.issce import ISSCE, SAMPLE
from tools.papers.lsh import EuclideanLSH
from tools.papers.results import Record, true_positive_rate

# The radius is the median distance to this neighbour.
RADIUS_NEIGHBOUR = 10
WANTED_RATE = 0.95
TIMINGS = 7
LSH_WIDTHS = (2, 3, 4, 6)
LSH_HASHES = (16, 12, 10, 8, 6, 4, 2, 1)
LSH_TABLES = (48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
TREES: dict[str, dict[str, Any]] = {
    "SC-VPTI": {"clustering": "spectral", "sketches": False},
    "default VP-tree": {},
}


class Case(NamedTuple):
    """This many rows of El Niño."""

    rows: int

    @property
    def name(self) -> str:
        return f"vpti-elnino-{self.rows}"

    def load(self) -> tuple[Workload, float]:
        work = data.elnino(self.rows)
        return work, float(np.median(data.true_distances(work.rows, work.tuning, RADIUS_NEIGHBOUR)[:, -1]))

    def measure_baselines(self, earlier: Sequence[Record] = ()) -> Iterator[Record]:
        """Tune and measure them, or measure them at the settings of `earlier` records."""
        work, radius = self.load()
        tuned = {record["method"]: record for record in earlier}
        for method, tune, build in (("LSH", tune_lsh, _lsh), ("ISSCE", tune_issce, _issce)):
            if setting := tuned.get(method):
                index = build(work.rows, radius, setting)
            else:
                index, setting = tune(work, radius)
            search = partial(index.search_radius, work.queries, radius)
            yield setting | self._record(method, work, radius, index.bytes, search)

    def measure_engine(self) -> Iterator[Record]:
        work, radius = self.load()
        for method, options in TREES.items():
            with (
                tempfile.TemporaryDirectory() as folder,
                engine.build(Path(folder, "index"), work.rows, tree="vptree", threads=1, **options) as index,
            ):
                search = partial(_search_engine, index, work.queries, radius)
                record = self._record(method, work, radius, index.info.bytes, search)
                yield record | {"clustering": str(index.info.clustering)}

    def _record(
        self, method: str, work: Workload, radius: float, size: int, search: Callable[[], Any]
    ) -> Record:
        ids, offsets = search()[:2]
        rate = true_positive_rate(
            np.split(ids, offsets[1:-1]), data.true_hits(work.rows, work.queries, radius)
        )
        # Processor time, so that other work on the machine disturbs it little.
        seconds = min(timeit.repeat(search, timer=time.process_time, repeat=TIMINGS, number=1))
        return {
            "method": method,
            "rows": self.rows,
            "radius": radius,
            "kilobytes": size / 1000,
            "rate": 100 * rate,
            "microseconds": 1e6 * seconds / len(work.queries),
        }


def _search_engine(index: Any, queries: Rows, radius: float) -> tuple[Integers, Integers]:
    hits = index.search_radius(queries, radius, threads=1)
    return hits.ids, hits.offsets


def _lsh(rows: Rows, radius: float, setting: Record) -> EuclideanLSH:
    return EuclideanLSH(
        rows, float(setting["width"]) * radius, int(setting["hashes"]), int(setting["tables"])
    )


def _issce(rows: Rows, _: float, setting: Record) -> ISSCE:
    index = ISSCE(rows, int(setting["clusters"]))
    index.probes = int(setting["probes"])
    return index


def _try(
    index: EuclideanLSH | ISSCE, queries: Rows, radius: float, truth: list[Integers]
) -> tuple[float, float]:
    """How far the rate falls short of the wanted one, and the rows checked per query."""
    ids, offsets, checked = index.search_radius(queries, radius)
    return max(0.0, WANTED_RATE - true_positive_rate(np.split(ids, offsets[1:-1]), truth)), checked / len(
        queries
    )


def _fewest_tables(
    work: Workload, radius: float, truth: list[Integers], width: float, hashes: int
) -> tuple[float, float, int]:
    """The shortfall, cost and number of tables of the cheapest index that reaches the wanted rate."""
    index, trials = EuclideanLSH(work.rows, width * radius, hashes, LSH_TABLES[0]), []
    for tables in LSH_TABLES:
        index.keep_tables(tables)
        shortfall, checked = _try(index, work.tuning, radius, truth)
        trials.append((shortfall, checked + tables * (hashes + np.log2(len(work.rows))), tables))
        if shortfall:
            break
    return min(trials)


def tune_lsh(work: Workload, radius: float) -> tuple[EuclideanLSH, Record]:
    """The setting that reaches the wanted rate with the fewest hashes, look-ups and distances."""
    truth, trials = data.true_hits(work.rows, work.tuning, radius), []
    for width in LSH_WIDTHS:
        previous = (np.inf, np.inf)
        for hashes in LSH_HASHES:
            shortfall, cost, tables = _fewest_tables(work, radius, truth, width, hashes)
            trials.append((shortfall, cost, width, hashes, tables))
            # From here on the buckets only grow.
            if (shortfall, cost) > previous:
                break
            previous = (shortfall, cost)
    width, hashes, tables = min(trials)[2:]
    setting: Record = {"width": width, "hashes": hashes, "tables": tables}
    return _lsh(work.rows, radius, setting), setting


def tune_issce(work: Workload, radius: float) -> tuple[ISSCE, Record]:
    """The numbers of clusters and of probes that reach the wanted rate with the fewest distances."""
    truth, trials = data.true_hits(work.rows, work.tuning, radius), []
    most = min(len(work.rows), SAMPLE) // 3
    # Large tables do best with many clusters, and each fit of a full sample takes seconds.
    factors = (0.5, 1, 2) if len(work.rows) < SAMPLE else (1, 2)
    for clusters in sorted({min(int(factor * np.sqrt(len(work.rows))), most) for factor in factors}):
        index = ISSCE(work.rows, clusters)
        while (trial := _try(index, work.tuning, radius, truth))[0] and index.probes < clusters:
            index.probes += 1
        trials.append((trial[1] + clusters, clusters, index))
    _, clusters, index = min(trials)
    return index, {"clusters": clusters, "probes": index.probes}


SMALL = [Case(rows) for rows in range(50, 501, 50)]
LARGE = [Case(rows) for rows in (2_000, 10_000, 50_000, data.ELNINO_ROWS)]
