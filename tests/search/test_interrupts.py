"""Ctrl-C ends a call while it is still in compiled code."""

import _thread
import threading

import numpy as np
import pytest

from tests.checks import Audit


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("options", [{}, {"sketches": False, "clustering": None}, {"metric": "manhattan"}])
def test_a_long_count(build, rng, threads, options):
    rows = rng.normal(size=(20_000, 300)).astype(np.float32)
    index = build(rows, **options)
    radius = float(np.median(index.search(rows[0], len(rows)).distances))
    index.count_radius(rows[:2], radius)
    index.io.reset()
    timer = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        index.count_radius(rows[: 512 * threads], radius, threads=threads)
    # Each thread had one chunk, and a chunk that ends is added to the totals.
    assert index.io.queries == 0
    Audit(index, rows).radius()
