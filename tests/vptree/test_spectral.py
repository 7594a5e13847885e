import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from engine.errors import InvalidInputError
from engine.vptree.spectral import LandmarkSpectralClustering
from tools.papers.data import rings


@pytest.mark.parametrize("rows", [900, 5000, 100_000])
@pytest.mark.parametrize("seed", range(2))
def test_separates_concentric_rings(rows, seed):
    points, labels = rings(rows, seed)
    spectral = LandmarkSpectralClustering(3, random_state=seed).fit(points[200:])
    assert adjusted_rand_score(labels[200:], spectral.labels_) >= 0.95
    assert adjusted_rand_score(labels, spectral.predict(points)) >= 0.95


def test_sigma_is_in_the_units_of_the_data():
    points, labels = rings(600, 0)
    narrow, wide = (
        LandmarkSpectralClustering(3, sigma=sigma, random_state=0).fit_predict(1000 * points)
        for sigma in (120, 3000)
    )
    assert adjusted_rand_score(labels, narrow) >= 0.95
    assert adjusted_rand_score(labels, wide) < 0.5


@pytest.mark.parametrize("rows", [600, 6000])
def test_more_components_than_clusters_are_kept_whole(rows):
    points, labels = make_blobs(rows, 30, centers=12, random_state=0)
    found = LandmarkSpectralClustering(4, random_state=0).fit_predict(points)
    assert len(set(found)) == 4
    assert all(len(set(found[labels == label])) == 1 for label in range(12))


def test_memory_grows_only_by_the_labels():
    def peak(rows):
        points = rings(rows, 0)[0]
        tracemalloc.start()
        try:
            LandmarkSpectralClustering(3, n_landmarks=200, random_state=0).fit(points)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(400_000) - peak(100_000) < 300_000 * 40


@pytest.mark.parametrize("options", [{"n_clusters": 0}, {"n_landmarks": 10**6}, {"sigma": -1.0}])
def test_bad_parameters_are_named(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        LandmarkSpectralClustering(**options).fit(np.eye(3))
