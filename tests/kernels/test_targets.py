"""Other CPUs' code paths give the oracle's bits too, and no kernel steps outside a buffer.

Each target costs a compile, so the bounds checks ride along with the portable path.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding

import engine
from engine.settings import STORED_TYPES, TREES
from tests.samples import HOSTILE, LEVELS, hostile_rows, layout_for, level_rows, metric_options, rows_of

HASWELL = ("avx", "avx2", "bmi", "bmi2", "crc32", "f16c", "fma", "lzcnt", "popcnt", "sse4.2")
TARGETS = {
    "portable_and_bounds_checked": {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_BOUNDSCHECK": "1",
    },
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in HASWELL)},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Indexes from this CPU, which between them have every level, metric, stored type and tree."""
    folder, trees, random = tmp_path_factory.mktemp("built"), itertools.cycle(TREES), np.random.default_rng(0)
    for level in LEVELS:
        rows, options = level_rows(level)
        engine.build(folder / level, rows, tree=next(trees), **options).close()
    kinds = itertools.cycle(["outliers", "duplicates", "ties", "offset"])
    for metric, dtype in zip([*engine.METRICS, "periodic"], itertools.cycle(STORED_TYPES)):
        columns, dtype = layout_for(metric, 35, "float64" if metric == "haversine" else dtype)
        rows = rows_of(next(kinds), random, 901, columns, dtype, metric)
        engine.build(folder / metric, rows, tree=next(trees), **metric_options(metric, rows, random)).close()
    for columns in (1, 2):  # the shortest runs of sketches
        engine.build(
            folder / f"narrow{columns}", rows_of("clusters", random, 901, columns, "float32")
        ).close()
    # Every code is near its limit, so that the byte products' sums are as large as they get.
    engine.build(folder / "corners", random.choice([-1.0, 1.0], size=(901, 200)).astype(np.float32)).close()
    for kind in HOSTILE:
        engine.build(folder / kind, hostile_rows(kind, random, 400, 70)).close()
    return folder


@pytest.mark.parametrize("target", TARGETS)
def test_another_target(built, tmp_path, target):
    if target == "avx2" and not all(map(binding.get_host_cpu_features().get, HASWELL)):
        pytest.skip("this CPU cannot run AVX2 code")
    cache = Path(__file__).parent / "__pycache__" / target
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.probe", built, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | TARGETS[target] | {"NUMBA_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == sorted(os.listdir(built))
