"""The experiments by name, and the cache of their measurements."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tools.papers import ctree_experiments as ctree
from tools.papers import vpti_experiments as vpti
from tools.papers.results import Record

Case = ctree.Case | vpti.Case
SIDES = ("baselines", "engine")


class Sweep(NamedTuple):
    """One row of plots and one table: the cases' figures against `axis`, at one p if that is given."""

    title: str
    cases: Sequence[Case]
    axis: str
    p: int | None = None


EXPERIMENTS = {
    "ctree-rows": [
        Sweep("Generated, 10 dimensions, p = 5", ctree.BY_ROWS, "rows", 5),
        Sweep("Generated, 10 dimensions, p = 100", ctree.BY_ROWS, "rows", 100),
    ],
    "ctree-dimensions": [Sweep("Generated, 100,000 rows, p = 5", ctree.BY_DIMENSIONS, "dimensions", 5)],
    "ctree-p": [
        Sweep("Generated, 100,000 rows, 10 dimensions", [ctree.BLOBS_10], "p"),
        Sweep("Generated, 100,000 rows, 40 dimensions", [ctree.BLOBS_40], "p"),
    ],
    "ctree-elnino": [
        Sweep("El Niño, whole table", [ctree.ELNINO], "p"),
        Sweep("El Niño, p = 5", ctree.ELNINO_BY_ROWS, "rows", 5),
    ],
    "vpti-small": [Sweep("El Niño, the paper's sizes", vpti.SMALL, "rows")],
    "vpti-large": [Sweep("El Niño, up to the whole table", vpti.LARGE, "rows")],
}


class Cache(NamedTuple):
    """A JSON file for each side of each case, so that a run resumes where it stopped."""

    folder: Path

    def path(self, side: str, case: Case) -> Path:
        return self.folder / side / f"{case.name}.json"

    def measure(self, side: str, case: Case) -> None:
        path = self.path(side, case)
        if side == "engine":
            records = list(case.measure_engine())
        elif isinstance(case, vpti.Case) and path.exists():
            records = list(case.measure_baselines(json.loads(path.read_text())))
        else:
            records = list(case.measure_baselines())
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(records, indent=1))
        unfinished.replace(path)

    def records(self, sweep: Sweep) -> list[Record]:
        """What has been measured of the sweep, in the order of its axis."""
        paths = [self.path(side, case) for side in SIDES for case in sweep.cases]
        records = [record for path in paths if path.exists() for record in json.loads(path.read_text())]
        wanted = [record for record in records if sweep.p in (None, record.get("p"))]
        return sorted(wanted, key=lambda record: record[sweep.axis])
