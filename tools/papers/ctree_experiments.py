"""The CTree paper's measurements: what a p-nearest search reads, and how accurate it is."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import engine
from tools.papers import data
from tools.papers.data import Floats, Rows, Workload
from tools.papers.dbin import DBIN
from tools.papers.results import Neighbours, Record
from tools.papers.srtree import SRTree

BLOCK_SIZE = 8192
NEIGHBOUR_COUNTS = (2, 5, 10, 20, 50, 100)
STRATEGIES = {"mds": "MDS", "ads": "ADS", "ods": "ODS", "best-first": "best-first"}
TREES = {False: "plain", True: "default"}
"""By `sketches`. Without them, the top level is HARP's."""
DBIN_COMPONENTS = (16, 64, 256)
DBIN_DELTAS = (0.7, 0.5, 0.35, 0.2, 0.1, 0.05, 0.02, 1e-2, 1e-3, 1e-4, 1e-6, 1e-9)
DBIN_ACCURACY = 0.99


class Case(NamedTuple):
    """One data set, and the values of p to search it with."""

    source: str
    rows: int
    dimensions: int
    counts: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"ctree-{self.source}-{self.rows}x{self.dimensions}"

    def load(self) -> Workload:
        return data.elnino(self.rows) if self.source == "elnino" else data.blobs(self.rows, self.dimensions)

    def measure_baselines(self) -> Iterator[Record]:
        work = self.load()
        truth = data.true_distances(work.rows, work.queries, max(self.counts))
        tree = SRTree(work.rows, BLOCK_SIZE)
        mixtures = {count: DBIN(work.rows, count, BLOCK_SIZE) for count in DBIN_COMPONENTS}
        for count in self.counts:
            yield self._record("SR-tree", work, truth, tree.search(work.queries, count))
            components, delta = tune_dbin(mixtures, work, count)
            found = mixtures[components].search(work.queries, count, delta)
            yield self._record("DBIN", work, truth, found) | {"components": components, "delta": delta}

    def measure_engine(self) -> Iterator[Record]:
        work = self.load()
        shared: dict[str, Any] = {"block_size": BLOCK_SIZE, "threads": 1}
        table = engine.compare(
            work.rows, work.queries, self.counts, sketches=[*TREES], strategy=[*STRATEGIES], **shared
        )
        for row in table.to_pylist():
            if row["tree"] != "scan":
                method = f"{TREES[row['sketches']]} {STRATEGIES[row['strategy']]}"
                figures = row["retrieval_percentage"], row["pages"], row["measured_recall"]
                yield self._figures(method, row["k"], *figures)
        truth = data.true_distances(work.rows, work.queries, max(self.counts))
        with (
            tempfile.TemporaryDirectory() as folder,
            engine.build(Path(folder, "index"), work.rows, sketches=False, **shared) as index,
        ):
            for count in self.counts:
                yield self._record("optimal", work, truth, _optimal_search(index, work.queries, count))

    def _record(self, method: str, work: Workload, truth: Floats, found: Neighbours) -> Record:
        read = float(np.mean(found.retrieval_percentage)), float(np.mean(found.pages))
        accuracy = data.accuracy(work.rows, work.queries, found.ids, truth)
        return self._figures(method, found.ids.shape[1], *read, accuracy)

    def _figures(self, method: str, count: int, retrieval: float, pages: float, accuracy: float) -> Record:
        setting: Record = {"method": method, "rows": self.rows, "dimensions": self.dimensions, "p": count}
        return setting | {"retrieval": retrieval, "pages": pages, "accuracy": 100 * accuracy}


def _optimal_search(index: Any, queries: Rows, count: int) -> Neighbours:
    """Read just the leaves whose bounds lie within the p-th distance. One by one, so that none shares."""
    # The engine's own p-th distance, since a radius is compared bit for bit.
    radii = index.search(queries, count).distances[:, -1]
    hits = [index.search_radius(query, float(radius)) for query, radius in zip(queries, radii, strict=True)]
    return Neighbours(
        np.array([hit.ids[:count] for hit in hits]),
        np.concatenate([hit.io.retrieval_percentage for hit in hits]),
        np.concatenate([hit.io.pages for hit in hits]),
    )


def tune_dbin(mixtures: dict[int, DBIN], work: Workload, count: int) -> tuple[int, float]:
    """The mixture and δ that read least at the wanted accuracy, or else the most accurate."""
    truth = data.true_distances(work.rows, work.tuning, count)
    trials = []
    for components, mixture in mixtures.items():
        for delta in DBIN_DELTAS:
            found = mixture.search(work.tuning, count, delta)
            shortfall = max(0.0, DBIN_ACCURACY - data.accuracy(work.rows, work.tuning, found.ids, truth))
            trials.append((shortfall, found.retrieval_percentage.mean(), components, delta))
            if not shortfall:
                break
    return min(trials)[2:]


# These three are searched at every p, and serve the other sweeps too.
BLOBS_10 = Case("blobs", 100_000, 10, NEIGHBOUR_COUNTS)
BLOBS_40 = Case("blobs", 100_000, 40, NEIGHBOUR_COUNTS)
ELNINO = Case("elnino", data.ELNINO_ROWS, 10, NEIGHBOUR_COUNTS)

BY_ROWS = [BLOBS_10, *(Case("blobs", rows, 10, (5, 100)) for rows in (200_000, 400_000, 700_000, 1_000_000))]
ELNINO_BY_ROWS = [*(Case("elnino", rows, 10, (5,)) for rows in (25_000, 50_000, 100_000)), ELNINO]
BY_DIMENSIONS = [BLOBS_10, BLOBS_40, *(Case("blobs", 100_000, width, (5,)) for width in (5, 20, 30, 50))]
