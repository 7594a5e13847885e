import numpy as np
import pytest
from sklearn.cluster import KMeans

import engine
from engine import plots


class ByFirstColumn:
    def fit_predict(self, rows):
        return self.predict(rows)

    def predict(self, rows):
        return np.rint(rows[:, 0] / 10).astype(int)


def bars(index):
    return [bar.get_height() for bar in plots.draw_index(index).axes[1].patches]


@pytest.mark.parametrize(
    ("count", "sketches", "memory"),
    [
        (1, True, "1GB"),
        (1, False, "1MB"),
        (9, True, "1MB"),
        (16, False, "1GB"),
        (33, False, "1MB"),
        (260, True, "1GB"),
    ],
)
def test_each_cluster_is_drawn_with_its_rows(build, rng, tree, count, sketches, memory):
    labels = rng.integers(count, size=40_000)
    labels[:30_000:2] = 0  # too many for the least memory, so this cluster is divided again
    rows = rng.random((len(labels), 24))
    rows[:, 0] += 10 * labels
    index = build(rows, tree=tree, clustering=ByFirstColumn(), sketches=sketches, memory=memory)
    assert bars(index) == np.bincount(labels).tolist()
    assert index.search(rows[::400], k=1).ids.ravel().tolist() == list(range(0, len(rows), 400))


def test_neither_padding_nor_deleted_rows_are_counted(build, rng):
    index = build(rng.random((30_000, 3)), clustering=KMeans(17, n_init=1, random_state=0), sketches=False)
    assert len(bars(index)) == 17 and sum(bars(index)) == 30_000
    with engine.open(index.path, writable=True) as changed:
        changed.delete(range(100))
        assert len(bars(changed)) == 17 and sum(bars(changed)) == 29_900
