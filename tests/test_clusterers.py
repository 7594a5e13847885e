"""What both clusterers owe to scikit-learn, and to an index that gives them any rows."""

from functools import partial

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

from engine.ctree.harp import HARP
from engine.vptree.spectral import LandmarkSpectralClustering

CLUSTERERS = {
    "harp": partial(HARP, 2),
    "harp-automatic": HARP,
    "spectral-dense": partial(LandmarkSpectralClustering, 2),
    "spectral-landmarks": partial(LandmarkSpectralClustering, 2, n_landmarks=20),
}
GROUPS = np.arange(200) % 2
TWO_GROUPS = np.random.default_rng(0).normal(20 * GROUPS[:, None], size=(200, 3))

pytestmark = [
    pytest.mark.parametrize("make", CLUSTERERS.values(), ids=CLUSTERERS),
    pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.SkipTestWarning"),
]


@pytest.mark.filterwarnings("ignore")
def test_follows_scikit_learn(make):
    check_estimator(make())


@pytest.mark.parametrize("rows", [np.ones((1, 4)), np.ones((1, 1)), np.full((3000, 5), 0.1)])
def test_one_distinct_row_is_one_cluster(make, rows):
    clusterer = make(random_state=0).fit(rows)
    assert not clusterer.labels_.any()
    assert not clusterer.predict(rows + 5).any()


@pytest.mark.parametrize(
    "rows",
    [
        TWO_GROUPS[:, :1],
        np.column_stack([np.full(200, 7.0), TWO_GROUPS, np.zeros(200)]),
        np.column_stack([GROUPS, GROUPS]).astype(np.uint8),
        (10 * TWO_GROUPS - 100).clip(-128, 127).astype(np.int8),
        TWO_GROUPS.astype(np.float16),
        TWO_GROUPS * 1e148,
        TWO_GROUPS * 1e-200,
        TWO_GROUPS + 1e12,
    ],
    ids=["one dimension", "constant columns", "copies", "int8", "float16", "huge", "tiny", "offset"],
)
def test_finds_two_groups_in_awkward_rows(make, rows):
    clusterer = make(random_state=0).fit(rows)
    assert adjusted_rand_score(GROUPS, clusterer.labels_) == 1
    assert np.array_equal(clusterer.predict(rows), clusterer.labels_)
    assert clusterer.predict(np.full((1, rows.shape[1]), 1e150))[0] in (0, 1)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_fewer_rows_than_clusters(make, count):
    clusterer = make(random_state=0).set_params(n_clusters=10).fit(TWO_GROUPS[:count])
    assert set(clusterer.labels_) == set(range(clusterer.n_clusters_))
