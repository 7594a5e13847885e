"""The top level changes how much is read, never the answer."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.cluster import DBSCAN, AgglomerativeClustering, KMeans

import engine
from tests.checks import Audit
from tests.samples import rows_of


class Fickle(ClusterMixin, BaseEstimator):
    """Labels at random, and with labels that it never gave while fitting."""

    def fit(self, points, y=None):
        self.random_ = np.random.default_rng(0)
        self.labels_ = self.random_.integers(0, 900, len(points)) // 3 * 3
        return self

    def predict(self, points):
        return self.random_.integers(-5, 1000, len(points))


CLUSTERINGS = {
    "harp": "harp",
    "spectral": "spectral",
    "kmeans": "kmeans",
    "none": None,
    "KMeans": KMeans(40, n_init=1, max_iter=5, random_state=0),
    "AgglomerativeClustering": AgglomerativeClustering(20),
    "DBSCAN": DBSCAN(eps=0.6),
    "Fickle": Fickle(),
}


@pytest.mark.parametrize(("columns", "sketches"), [(6, False), (20, True)])
@pytest.mark.parametrize("name", CLUSTERINGS)
def test_any_clustering_with_either_tree(build, rng, tree, name, columns, sketches):
    rows = rows_of("clusters", rng, 1200, columns)
    index = build(rows, tree=tree, clustering=CLUSTERINGS[name], sketches=sketches, block_size=512)
    assert (index.info.tree, index.info.clustering) == (tree, None if name == "none" else name)
    Audit(index, rows).everything()
    assert engine.verify(index.path).problems == []


@pytest.mark.parametrize("clustering", ["harp", "spectral", "kmeans"])
@pytest.mark.parametrize(
    ("kind", "count", "columns"),
    [
        ("constant_columns", 600, 4),
        ("clusters", 600, 1),
        ("clusters", 1, 3),
        ("equal", 600, 3),
        ("ties", 600, 1),
    ],
)
def test_degenerate_rows(build, rng, tree, clustering, kind, count, columns):
    rows = rows_of(kind, rng, count, columns)
    audit = Audit(
        build(rows, tree=tree, clustering=clustering, block_size=512, sketches=tree == "ctree"), rows
    )
    audit.nearest()
    audit.radius()


@pytest.mark.parametrize(("tree", "expected"), [("ctree", "harp"), ("vptree", "spectral")])
def test_a_plain_tree_gets_its_own_papers_clustering(build, rng, tree, expected):
    assert build(rows_of("clusters", rng, 500, 4), tree=tree, sketches=False).info.clustering == expected


def test_the_callers_clusterer_is_left_unfitted(build, rng):
    clusterer = KMeans(3, n_init=1)
    build(rows_of("clusters", rng, 500, 4), clustering=clusterer)
    assert not hasattr(clusterer, "labels_")


def test_a_clusterer_that_cannot_fit_leaves_nothing(tmp_path, rng):
    with pytest.raises(engine.InvalidInputError, match="clustering failed"):
        engine.build(tmp_path / "rows.idx", rows_of("clusters", rng, 500, 4), clustering=KMeans(501))
    assert not list(tmp_path.iterdir())
