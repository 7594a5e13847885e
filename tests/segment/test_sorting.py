from contextlib import closing

import numpy as np
import pytest

from engine.segment.sorting import sorted_records
from engine.segment.spool import Spool, records_of

LEAST, GREATEST = -(2**63), 2**63 - 1


@pytest.mark.parametrize("spooled", [0, 1 << 30])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(LEAST, GREATEST, 90_000),
        lambda rng: np.arange(10_000),
        lambda rng: rng.integers(7, size=10_000),
        lambda rng: np.full(10_000, LEAST),
        lambda rng: rng.choice([LEAST, 0, GREATEST - 1, GREATEST], 10_000),
        lambda rng: np.where(rng.random(10_000) < 0.999, 5, rng.integers(10, size=10_000)),
    ],
)
def test_records_come_in_order_in_small_chunks_and_leave_no_file(tmp_path, rng, spooled, draw):
    ids = draw(rng)
    with closing(Spool(tmp_path, 16, spooled)) as spool:
        spool.append(records_of(np.arange(len(ids))[:, None], ids))
    chunks = list(sorted_records(spool, memory=1))
    found, places = np.concatenate(chunks).view(np.int64).T
    assert max(map(len, chunks)) <= 1024
    assert np.array_equal(found, np.sort(ids)) and np.array_equal(found, ids[places])
    assert np.array_equal(np.sort(places), np.arange(len(ids)))
    assert not list(tmp_path.iterdir())
