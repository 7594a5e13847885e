import numpy as np
import pytest

import engine
from engine.catalog import merging


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.idx"


@pytest.fixture
def tiny_limits(monkeypatch):
    """A few rows then reach every path: segments, merges, patches and files of deletions."""
    monkeypatch.setattr(merging, "MAX_PENDING_ROWS", 8)
    monkeypatch.setattr(merging, "MAX_RECENT_DELETIONS", 4)
    monkeypatch.setattr(merging, "MAX_EDIT_BYTES", 800)


@pytest.fixture
def line(path):
    """A writable index of the rows [0] to [99], with keys "k0" to "k99" and years from 2000."""
    keys = [f"k{number}" for number in range(100)]
    vectors = np.arange(100, dtype=np.float32)[:, None]
    engine.build(path, vectors, keys=keys, attributes={"year": 2000 + np.arange(100)}).close()
    with engine.open(path, writable=True) as index:
        yield index
    assert engine.verify(path).problems == []
