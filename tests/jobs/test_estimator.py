"""engine.sklearn.DBSCAN against scikit-learn's own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import cluster
from sklearn.utils import estimator_checks

from engine.sklearn import DBSCAN

RANDOM = np.random.default_rng(0)
X, LATTICE = RANDOM.normal(size=(600, 3)), RANDOM.integers(25, size=(600, 2))
BITS = RANDOM.random((300, 10)) < 0.3


def assert_same(rows, weights=None, **parameters):
    ours, theirs = (kind(**parameters).fit(rows, sample_weight=weights) for kind in (DBSCAN, cluster.DBSCAN))
    assert theirs.labels_.min() == -1 < theirs.labels_.max()
    assert_array_equal(ours.labels_, theirs.labels_, strict=True)
    assert_array_equal(ours.core_sample_indices_, theirs.core_sample_indices_, strict=True)
    assert abs(1.0 * ours.components_ - theirs.components_).max() == 0


def test_estimator_checks():
    estimator_checks.check_estimator(DBSCAN(), on_skip=None)
    estimator_checks.check_dataframe_column_names_consistency("DBSCAN", DBSCAN())


@pytest.mark.parametrize(
    ("rows", "parameters"),
    [
        (X, {"eps": 0.4}),
        (X, {"eps": 0.4, "metric": "minkowski", "p": 3, "n_jobs": -1}),
        (X, {"eps": 0.4, "metric": "mahalanobis", "metric_params": {"VI": np.diag([1.0, 2, 3])}}),
        (X, {"eps": 0.006, "metric": "cosine"}),
        (np.tanh(X[:, :2]), {"eps": 0.08, "metric": "haversine"}),
        (LATTICE, {"eps": 1}),
        (LATTICE, {"eps": 2, "metric": "cityblock", "min_samples": 14}),
        (BITS, {"eps": 0.1, "metric": "hamming", "algorithm": "brute"}),  # its ball tree loses ties
        (BITS, {"eps": 0.25, "metric": "jaccard"}),
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_the_labels_come_from_an_index(monkeypatch, rows, parameters):
    fit = cluster.DBSCAN.fit

    def only_its_own(model, *arguments, **named):
        assert not isinstance(model, DBSCAN)
        return fit(model, *arguments, **named)

    monkeypatch.setattr(cluster.DBSCAN, "fit", only_its_own)
    assert_same(rows, **parameters)


@pytest.mark.parametrize("weights", [2, *(RANDOM.integers(least, 7, 600) / 2 for least in (0, -3))])
def test_weights(weights):
    assert_same(LATTICE, weights, eps=1, min_samples=7)


def test_what_an_index_cannot_do_is_inherited():
    assert_same(sparse.csr_matrix(X), eps=0.4)
    assert_same(X, eps=0.4, metric="canberra")
