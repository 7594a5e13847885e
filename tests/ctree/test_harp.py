import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from engine.ctree.harp import HARP
from engine.ctree.harp_merging import BARRED, Agglomeration, Profiles, Thresholds, loosening, score_all
from engine.ctree.harp_space import fit_histograms, fit_space, validate
from engine.errors import InvalidInputError
from tools.papers.data import projected_clusters


@pytest.mark.parametrize("n_clusters", [5, None])
@pytest.mark.parametrize("relevant", [8, 12, 18])
@pytest.mark.parametrize("seed", range(3))
def test_finds_projected_clusters_and_their_dimensions(seed, relevant, n_clusters):
    rows, labels, subspaces = projected_clusters(1000, relevant, seed)
    harp = HARP(n_clusters, random_state=0).fit(rows)
    assert adjusted_rand_score(labels, harp.labels_) >= 0.9
    assert harp.n_clusters_ == 5
    for label, subspace in enumerate(subspaces):
        found = np.bincount(harp.labels_[labels == label]).argmax()
        assert list(harp.relevant_dimensions_[found]) == list(subspace)


def test_a_sample_labels_all_rows_and_chunks_agree():
    rows, labels, _ = projected_clusters(60_000, 8, 0)
    harp = HARP(max_samples=800, random_state=0).fit(rows)
    assert adjusted_rand_score(labels, harp.labels_) >= 0.9
    assert np.array_equal(np.concatenate([harp.predict(part) for part in np.split(rows, 6)]), harp.labels_)


@pytest.mark.parametrize("n_clusters", [5, None])
def test_outliers_are_reported_and_still_get_a_cluster(n_clusters):
    rows, labels, _ = projected_clusters(1000, 10, 1)
    rows = np.vstack([rows, np.random.default_rng(0).random((50, 20))])
    harp = HARP(n_clusters).fit(rows)
    assert adjusted_rand_score(labels, harp.labels_[:1000]) >= 0.9
    assert harp.outliers_[1000:].mean() > 0.9
    assert harp.outliers_[:1000].mean() < 0.01
    assert set(harp.labels_) == set(range(harp.n_clusters_))


@pytest.mark.parametrize("centers", [1, 3, 12])
def test_chooses_the_number_of_round_clusters(centers):
    rows, _ = make_blobs(800, 10, centers=centers, random_state=0)
    assert HARP().fit(rows).n_clusters_ == centers


def test_merge_score_follows_the_formula():
    means = np.array([[0, 0.1], [0, 0.5], [0, 2]], np.float32)
    variances = np.array([[0.1, 0.3], [0, 0.2], [0, 0]], np.float32)

    def score(*thresholds):
        profiles, scores = Profiles(2, 3, Thresholds(*thresholds)), np.zeros((2, 2), np.float32)
        profiles.describe(slice(2), means.T, variances.T / 2)
        score_all(profiles, 2, scores)
        return scores[1, 0]

    # The relevances are 0.79, 0.65 and −3.
    assert score(2, 0.5) == pytest.approx(1.44)
    assert score(1, 0.7) == pytest.approx(0.79)
    assert score(2, 0.7) == BARRED


def test_merges_match_a_search_of_every_pair():
    points = np.random.default_rng(0).normal(size=(40, 6))
    histograms = fit_histograms(points)
    clusters, expected = Agglomeration(points, histograms), [[row] for row in range(len(points))]
    for dimensions, least in loosening(6)[:-1]:
        while len(expected) > 1:
            means = np.array([points[rows].mean(axis=0) for rows in expected])
            variances = np.array([points[rows].var(axis=0) for rows in expected])
            valid = validate(histograms, means, variances)
            relevance = 1 - (variances + variances[:, None] + 2 * (means - means[:, None]) ** 2) / 2
            selected = (relevance >= least) & valid & valid[:, None]
            allowed = np.triu(selected.sum(axis=2) >= dimensions, 1)
            if not allowed.any():
                break
            scores = np.where(allowed, (relevance * selected).sum(axis=2), -np.inf)
            kept, gone = np.unravel_index(scores.argmax(), scores.shape)
            expected[kept] += expected.pop(gone)
            clusters.merge_down_to(len(expected))
            assert [list(rows) for rows in clusters.members(np.flatnonzero(clusters.sizes))] == expected
    assert len(expected) < 10


def test_validation_drops_uniform_columns_and_sparse_places():
    random = np.random.default_rng(0)
    rows = np.column_stack([random.random(900), random.normal(size=900), np.ones(900)])
    space = fit_space(rows)
    assert list(space.columns) == [1]
    valid = validate(fit_histograms(space.project(rows)), np.array([[0.0], [2.5]]), np.full((2, 1), 0.01))
    assert valid.ravel().tolist() == [True, False]


@pytest.mark.parametrize("options", [{"n_clusters": 0}, {"n_clusters": 2.5}, {"max_samples": 10**6}])
def test_bad_parameters_are_named(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        HARP(**options).fit(np.eye(3))
