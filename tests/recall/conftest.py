from types import SimpleNamespace

import numpy as np
import pytest

import engine
from tests.recall.embeddings import ROWS, embeddings, true_ids


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """An index that tests must not change, with held-out queries and their fifty true neighbours."""
    (rows, topics), queries = embeddings(ROWS, 1), embeddings(2000, 2)[0]
    path, attributes = (
        tmp_path_factory.mktemp("recall") / "index",
        {"topic": topics, "document": np.arange(ROWS) // 3},
    )
    engine.build(path, rows, attributes=attributes).close()
    return SimpleNamespace(
        path=path, rows=rows, topics=topics, queries=queries, true=true_ids(queries, rows, 50)
    )


@pytest.fixture
def index(data):
    """A handle that has learnt nothing."""
    with engine.open(data.path) as opened:
        yield opened
