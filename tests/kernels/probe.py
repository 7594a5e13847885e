"""Run under other compiler settings by test_targets.py: `python -m tests.kernels.probe BUILT SCRATCH`.

Each index in BUILT is queried as it is, and then built again here and queried again.
"""

import sys
from pathlib import Path

import numpy as np

import engine
from tests.checks import Audit


def main(built, scratch):
    for path in sorted(built.iterdir()):
        with engine.open(path) as index:
            rows, info = index.get(np.arange(len(index))), index.info
            Audit(index, rows).everything()
        options = {
            name: getattr(info, name)
            for name in ("metric", "metric_params", "tree", "block_size", "sketches")
        }
        with engine.build(scratch / path.name, rows, clustering="kmeans", memory="2MB", **options) as index:
            audit = Audit(index, rows)
            audit.nearest()
            audit.radius()
            audit.bounds()
        print(path.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
