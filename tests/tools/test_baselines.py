import gzip

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import ncx2, norm
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from tools import datasets
from tools.papers import data
from tools.papers.ctree_experiments import tune_dbin
from tools.papers.dbin import DBIN, ball_probabilities
from tools.papers.issce import ISSCE, cluster_ensemble, derive_constraints
from tools.papers.lsh import EuclideanLSH
from tools.papers.results import true_positive_rate
from tools.papers.srtree import SRTree
from tools.papers.vpti_experiments import tune_issce, tune_lsh

WORK = data.blobs(4000, 4)
RADIUS = 0.8


def hits_of(index, queries, radius=RADIUS):
    ids, offsets, checked = index.search_radius(queries, radius)
    return np.split(ids, offsets[1:-1]), checked / len(queries)


@pytest.fixture(scope="module")
def srtree():
    return SRTree(WORK.rows, 512)


def test_srtree_is_balanced_filled_and_bounds_its_rows(srtree):
    tree, bounds = srtree.tree, srtree.bounds
    root = tree.root_and_count[0]

    def rows_under(page):
        items, level = tree.children[page, : tree.sizes[page]], tree.levels[tree.rows + page]
        capacity = 512 // 16 if level == 1 else 512 // 60
        assert (2 if page == root else 0.4 * capacity) <= len(items) <= capacity
        assert (tree.levels[items] == level - 1).all()
        ids = items if level == 1 else np.concatenate([rows_under(item - tree.rows) for item in items])
        rows, centre = WORK.rows[ids].astype(np.float64), tree.centres[tree.rows + page]
        assert np.allclose(centre, rows.mean(axis=0))
        assert np.linalg.norm(rows - centre, axis=1).max() <= bounds.radii[page] + 1e-12
        assert np.array_equal([bounds.lows[page], bounds.highs[page]], [rows.min(axis=0), rows.max(axis=0)])
        return ids

    assert sorted(rows_under(root)) == list(range(4000))
    assert tree.levels[tree.rows + root] >= 3


def test_srtree_is_exact_and_reads_no_leaf_beyond_the_answer(srtree):
    found, distances = srtree.search(WORK.queries, 10), cdist(WORK.queries, WORK.rows)
    assert np.array_equal(found.ids, np.argsort(distances, axis=1)[:, :10])

    tree, (radii, lows, highs) = srtree.tree, srtree.bounds
    pages, queries = tree.rows + np.arange(len(radii)), WORK.queries[:, None]
    to_box = np.linalg.norm(queries - np.clip(queries, lows, highs), axis=2)
    bound = np.maximum(cdist(WORK.queries, tree.centres[pages]) - radii, to_box)
    within = (bound <= np.sort(distances)[:, 9:10] + 1e-9) & (tree.levels[pages] == 1)
    assert (found.retrieval_percentage <= 100 * (within @ tree.weights[pages]) / 4000).all()
    assert 0.25 < found.retrieval_percentage.mean() < 8


def test_srtree_takes_equal_rows():
    rows = np.ones((500, 4), np.float32)
    assert SRTree(rows, 512).search(rows[:1], 3).ids.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("square", [1e-4, 0.1, 2, 10])
@pytest.mark.parametrize("gap", [0.0, 1.0, 9.0])
def test_dbin_probabilities_match_the_noncentral_chi_square(square, gap):
    chance = ball_probabilities(np.full((1, 8), gap), np.full((1, 8), 2.0), square)[0]
    assert chance == pytest.approx(ncx2.cdf(square / 2, 8, 4 * gap), rel=0.05, abs=0)


def test_dbin_keeps_its_promise_where_its_model_is_true():
    index, truth = DBIN(WORK.rows, 5, 512), data.true_distances(WORK.rows, WORK.queries, 5)
    found = index.search(WORK.queries, 5, 0.01)
    assert data.accuracy(WORK.rows, WORK.queries, found.ids, truth) >= 0.99
    assert 19 < found.retrieval_percentage.mean() < 40
    assert sorted(index.search(WORK.queries[:1], 4000, 0.01).ids[0]) == list(range(4000))


def test_dbin_trades_reads_for_accuracy_and_tunes_to_the_cheaper_mixture():
    mixtures = {count: DBIN(WORK.rows, count, 512) for count in (2, 64)}
    truth = data.true_distances(WORK.rows, WORK.queries, 5)
    components, delta = tune_dbin(mixtures, WORK, 5)
    assert components == 64
    careless, tuned = (mixtures[64].search(WORK.queries, 5, value) for value in (0.999, delta))
    assert careless.retrieval_percentage.mean() < tuned.retrieval_percentage.mean()
    scores = [data.accuracy(WORK.rows, WORK.queries, found.ids, truth) for found in (careless, tuned)]
    assert scores[0] < 0.97 < scores[1]


def test_lsh_collides_as_often_as_theory_says():
    steps = np.random.default_rng(0).normal(size=(3000, 200))
    rows = np.random.default_rng(1).normal(scale=50, size=steps.shape).astype(np.float32)
    queries = (rows + steps / np.linalg.norm(steps, axis=1, keepdims=True)).astype(np.float32)
    one_hash = 1 - 2 * norm.cdf(-2) - (1 - np.exp(-2)) / np.sqrt(2 * np.pi)  # at w = 2 × the distance
    hits, _ = hits_of(EuclideanLSH(rows, 2.0, hashes=3, tables=4), queries, 1.01)
    assert np.mean([len(ids) for ids in hits]) == pytest.approx(1 - (1 - one_hash**3) ** 4, abs=0.05)


@pytest.mark.parametrize("tune", [tune_lsh, tune_issce])
def test_tuned_radius_searches_find_most_answers_in_few_rows(tune):
    work = data.blobs(300, 4)
    hits, checked = hits_of(tune(work, 1.2)[0], work.queries, 1.2)
    truth = [np.flatnonzero(line <= 1.2) for line in cdist(work.queries, work.rows)]
    assert true_positive_rate(hits, truth) > 0.88
    assert checked < 90
    assert all(len(set(ids) & set(true)) == len(ids) for ids, true in zip(hits, truth, strict=True))


def test_issce_is_exact_when_it_scans_every_cluster():
    index = ISSCE(WORK.rows[:200], 6)
    index.probes = 6
    truth = data.true_hits(WORK.rows[:200], WORK.queries, RADIUS)
    assert true_positive_rate(hits_of(index, WORK.queries)[0], truth) == 1


def test_issce_finds_clusters():
    points, labels = make_blobs(200, 10, centers=4, random_state=0)
    random = np.random.default_rng(0)
    found = cluster_ensemble(points, derive_constraints(points, random), 4, random)
    assert adjusted_rand_score(labels, found) > 0.95


@pytest.mark.parametrize("axis", [0, 1])
def test_issce_lets_constraints_settle_an_ambiguous_cut(axis):
    random = np.random.default_rng(0)
    points = random.uniform(-1, 1, (200, 2))
    side = points[:, axis] > 0
    known = np.triu(random.random((200, 200)) < 0.02, 1)
    constraints = np.where(side == side[:, None], 1.0, -1.0) * (known | known.T)
    assert adjusted_rand_score(side, cluster_ensemble(points, constraints, 2, random)) > 0.8


def test_scores_count_misses_and_padding():
    rows, queries = np.arange(5, dtype=np.float32)[:, None], np.zeros((1, 1), np.float32)
    truth = data.true_distances(rows, queries, 5)
    assert data.accuracy(rows, queries, np.array([[0, 3]]), truth) == 0.5
    assert data.accuracy(rows, queries, np.array([[0, 1, 2, 3, -1]]), truth) == 0.8
    assert true_positive_rate([np.array([1, 9]), np.array([4])], [np.array([1, 2, 3]), np.array([4])]) == 0.5


def test_elnino_is_standardized_with_gaps_at_the_mean(tmp_path, monkeypatch):
    path = tmp_path / "table.dat.gz"
    monkeypatch.setenv("NEARPAGE_ELNINO", str(path))
    path.write_bytes(gzip.compress(b"1 80 1 1 800101 2\n2 81 2 2 810202 .\n3 82 3 3 820303 6\n"))
    table = datasets.elnino()
    assert table.shape == (3, 4)
    assert table[:, 3].tolist() == [-1, 0, 1]
