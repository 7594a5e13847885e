import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context, get_config, neighbors
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.exceptions import EfficiencyWarning
from sklearn.manifold import TSNE, Isomap
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from threadpoolctl import threadpool_limits

import engine
from engine import sklearn as ours

NAMES = [name for name in ours.__all__ if hasattr(neighbors, name)]
RANDOM = np.random.default_rng(0)
X, QUERIES = RANDOM.normal(size=(200, 4)), RANDOM.normal(size=(30, 4))


def both(name="NearestNeighbors", rows=X, **parameters):
    return [getattr(module, name)(**parameters).fit(rows) for module in (ours, neighbors)]


def assert_same_graph(got, expected):
    assert (type(got), got.shape, got.dtype) == (type(expected), expected.shape, expected.dtype)
    np.testing.assert_array_equal(got.indptr, expected.indptr)
    got, expected = got.sorted_indices(), expected.sorted_indices()
    np.testing.assert_array_equal(got.indices, expected.indices)
    np.testing.assert_allclose(got.data, expected.data, atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_estimator_checks(name):
    estimator = getattr(ours, name)()
    estimator_checks.check_estimator(estimator, on_skip=None)
    estimator_checks.check_dataframe_column_names_consistency(name, estimator)
    if hasattr(estimator, "transform"):
        estimator_checks.check_transformer_get_feature_names_out(name, estimator)
        estimator_checks.check_set_output_transform(name, estimator)
    own = {"path": None} | ({} if name.startswith("Radius") else {"recall": None})
    assert estimator.get_params() == getattr(neighbors, name)().get_params() | own


@pytest.mark.parametrize(
    "parameters",
    [
        *({"metric": name} for name in ("l1", "cityblock", "l2", "infinity", "sqeuclidean", "cosine")),
        {"metric": "correlation"},
        *({"metric": "mahalanobis", "metric_params": {name: np.eye(4) + 0.3}} for name in ("V", "VI")),
        {"metric": numba.njit(lambda a, b: np.abs(a - b).sum())},
        *({"p": p} for p in (1, 2.0, 2.7, np.inf)),
        {"p": None, "metric_params": {"p": 1}},
        {"metric": "seuclidean", "metric_params": {"V": np.array([1, 4, 0.5, 9])}},
        {"metric": "haversine"},
        {"n_jobs": -1, "algorithm": "kd_tree", "leaf_size": 3},
    ],
    ids=lambda parameters: " ".join(parameters),
)
def test_same_neighbours(parameters):
    is_sphere = parameters.get("metric") == "haversine"
    rows, queries = (np.tanh(each[:, :2]) if is_sphere else each for each in (X, QUERIES))
    model, peer = both(rows=rows, radius=0.7, **parameters)
    assert model.index_ is not None and model.effective_metric_ == peer.effective_metric_
    assert model.effective_metric_params_.keys() == peer.effective_metric_params_.keys()
    for asked in (queries, None):
        for got, expected in zip(model.kneighbors(asked), peer.kneighbors(asked), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-12, strict=True)
        answers = (each.radius_neighbors(asked, sort_results=True) for each in (model, peer))
        for got, expected in zip(*answers, strict=True):
            assert (got.dtype, got.shape) == (object, expected.shape)
            assert list(map(len, got)) == list(map(len, expected))
            np.testing.assert_allclose(np.hstack(got), np.hstack(expected), atol=1e-12, strict=True)


def test_jaccard_takes_whatever_is_not_zero_for_true():
    model, peer = both(
        rows=np.tile(X, 5).clip(0) * (RANDOM.random((200, 20)) < 0.7), metric="jaccard", algorithm="ball_tree"
    )
    assert model.index_.info.dimensions == 3
    np.testing.assert_allclose(model.kneighbors()[0], peer.kneighbors()[0])


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("name", ["KNeighborsClassifier", "KNeighborsRegressor"])
def test_predictions_come_from_the_index(name, weights):
    targets = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)
    model, peer = (getattr(each, name)(3, weights=weights).fit(X, targets) for each in (ours, neighbors))
    for method in {"predict", "predict_proba"} & set(dir(peer)):
        before = model.index_.io.queries
        np.testing.assert_allclose(getattr(model, method)(QUERIES), getattr(peer, method)(QUERIES))
        assert model.index_.io.queries == before + len(QUERIES)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict(None), peer.predict(None))


def test_outlier_factors():
    model, peer = both("LocalOutlierFactor", novelty=True)
    assert model.index_.io.queries == len(X)
    np.testing.assert_allclose(model.negative_outlier_factor_, peer.negative_outlier_factor_)
    np.testing.assert_allclose(model.score_samples(QUERIES), peer.score_samples(QUERIES))


def test_hamming_is_a_share_of_the_features():
    model, peer = both(rows=np.random.default_rng(1).random((60, 49)) < 0.5, metric="hamming")
    np.testing.assert_allclose(model.kneighbors()[0], peer.kneighbors()[0])
    # Times 49, some of these radii round to less than the whole number of bits.
    for radius in np.arange(15, 33) / 49:
        assert_same_graph(*(each.radius_neighbors_graph(None, radius, "distance") for each in (model, peer)))


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_same_graphs(mode):
    model, peer = both()
    for queries in (QUERIES, None, X):
        assert_same_graph(*(each.kneighbors_graph(queries, 3, mode) for each in (model, peer)))
        assert_same_graph(*(each.radius_neighbors_graph(queries, 0.8, mode) for each in (model, peer)))
    for name in ("KNeighborsTransformer", "RadiusNeighborsTransformer"):
        model, peer = both(name, mode=mode)
        assert_same_graph(model.fit_transform(X), peer.fit_transform(X))
        assert model.get_feature_names_out().tolist() == peer.get_feature_names_out().tolist()
        if "sparse_interface" in get_config():
            with config_context(sparse_interface="sparray"):
                assert_same_graph(model.transform(QUERIES), peer.transform(QUERIES))


def test_copies_are_neighbours_at_an_explicit_zero():
    model = ours.NearestNeighbors(n_neighbors=1, radius=0).fit([[1], [1], [1], [5]])
    assert model.kneighbors(return_distance=False).tolist() == [[1], [0], [0], [0]]
    assert model.kneighbors_graph(mode="distance").data.tolist() == [0, 0, 0, 4]
    assert model.radius_neighbors_graph(mode="distance").data.tolist() == [0] * 6
    found = model.radius_neighbors(return_distance=False)
    assert [each.tolist() for each in found] == [[1, 2], [0, 2], [0, 1], []]
    assert model.radius_neighbors([[5], [4]], [0, 1], return_distance=False).shape == (2,)


@pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")
@pytest.mark.parametrize(
    ("name", "parameters", "consumer"),
    [
        ("RadiusNeighborsTransformer", {"radius": 0.9}, DBSCAN(0.8, metric="precomputed")),
        ("KNeighborsTransformer", {"n_neighbors": 8}, Isomap(n_neighbors=8, metric="precomputed")),
        (
            "KNeighborsTransformer",
            {"n_neighbors": 16},
            TSNE(metric="precomputed", init="random", perplexity=5, max_iter=250, random_state=0),
        ),
    ],
    ids=["DBSCAN", "Isomap", "TSNE"],
)
def test_pipelines(name, parameters, consumer):
    method = "fit_predict" if isinstance(consumer, DBSCAN) else "fit_transform"
    # Squares and sums of these are exact, so both libraries give the same bits, which t-SNE needs.
    rows = np.round(X * 2**16) / 2**16
    with threadpool_limits(1):
        got, expected = (
            getattr(make_pipeline(getattr(module, name)(**parameters), clone(consumer)), method)(rows)
            for module in (ours, neighbors)
        )
    assert len(np.unique(expected)) > 2
    np.testing.assert_allclose(got, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("rows", "parameters"),
    [
        (sparse.csr_array(X), {}),
        (np.abs(X @ X.T), {"metric": "precomputed"}),
        (X, {"metric": "canberra"}),
        (X[:30], {"metric": lambda a, b: abs(a[0] - b[0])}),
        (X, {"metric_params": {"w": np.arange(4)}}),
        (X.round(), {"metric": "hamming"}),
        (X * (np.arange(200) > 0)[:, None], {"metric": "cosine"}),
    ],
    ids=["sparse", "precomputed", "canberra", "plain function", "weights", "not binary", "a zero vector"],
)
def test_what_an_index_cannot_help_with_goes_to_scikit_learn(tmp_path, rows, parameters):
    with pytest.warns(EfficiencyWarning, match="No index is made"):
        model = ours.NearestNeighbors(path=tmp_path / "rows.idx", **parameters).fit(rows)
    assert model.index_ is None and not os.listdir(tmp_path)
    peer = neighbors.NearestNeighbors(**parameters).fit(rows)
    np.testing.assert_array_equal(model.kneighbors(), peer.kneighbors())


def test_so_do_queries_that_an_index_cannot_take():
    model, peer = both(metric="cosine")
    for queries in (np.eye(2, 4, 3), sparse.csr_array(QUERIES)):
        np.testing.assert_array_equal(model.kneighbors(queries), peer.kneighbors(queries))
        assert_same_graph(*(each.radius_neighbors_graph(queries, 0.2, "distance") for each in (model, peer)))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"metric": "inner_product"}, "'metric' parameter"),
        ({"metric": "cosine", "algorithm": "kd_tree"}, "not valid"),
        ({"metric": "haversine"}, "2 dimensions"),
        ({"n_neighbors": 0}, "n_neighbors"),
        ({"radius": -1}, "radius"),
        ({"path": 3}, "path"),
    ],
    ids=str,
)
def test_unusable_parameters_are_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        ours.NearestNeighbors(**parameters).fit(X)


def test_misuse_raises_what_scikit_learn_does():
    for model in both(rows=pd.DataFrame(X[:5], columns=list("abcd"))):
        for call, message in [
            (model.kneighbors, "n_neighbors < n_samples_fit"),
            (lambda m=model: m.kneighbors(pd.DataFrame(X, columns=list("dcba"))), "same order"),
            (lambda m=model: m.kneighbors_graph(None, 2, "weights"), "mode"),
            (lambda m=model: m.radius_neighbors(None, 1, False, True), "return_distance must be True"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


def test_a_failed_fit_leaves_the_last_one():
    model = ours.NearestNeighbors(metric="cosine").fit(X)
    expected = model.kneighbors(QUERIES)
    with pytest.raises(engine.InvalidInputError, match="1e"):
        model.fit(np.full((9, 2), 1e200))
    np.testing.assert_array_equal(model.kneighbors(QUERIES), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="Microsoft's OpenMP does not report a limit that was set")
def test_threads_follow_n_jobs_and_the_limit_on_openmp():
    wide, narrow = (ours.NearestNeighbors().fit(rows) for rows in (np.tile(X, 4), X))
    for limit in (1, 3):
        with threadpool_limits(limit, "openmp"):
            assert (wide._threads(), narrow._threads()) == (limit, 1)
    assert wide.set_params(n_jobs=5)._threads() == 5


def test_a_temporary_index_leaves_nothing_and_travels_in_its_pickle(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = ours.NearestNeighbors(p=1).fit(X)
    expected, pickled = model.kneighbors(QUERIES), pickle.dumps((model, QUERIES))
    del model
    code = (
        "import pickle, sys; model, queries = pickle.load(sys.stdin.buffer); "
        "pickle.dump(model.kneighbors(queries), sys.stdout.buffer)"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.path.dirname(engine.__path__[0])}
    child = subprocess.run(
        [sys.executable, "-c", code], input=pickled, stdout=subprocess.PIPE, check=True, env=environment
    )
    np.testing.assert_array_equal(pickle.loads(child.stdout), expected)
    assert not os.listdir(tmp_path)


def test_a_pickle_refers_to_its_path_and_never_to_other_rows(tmp_path):
    model = ours.NearestNeighbors(path=tmp_path / "rows.idx").fit(X)
    expected, pickled = model.kneighbors(QUERIES), pickle.dumps(model)
    np.testing.assert_array_equal(engine.open(model.path).search(QUERIES, 5).ids, expected[1])
    assert len(pickled) < X.nbytes / 4
    np.testing.assert_array_equal(pickle.loads(pickled).kneighbors(QUERIES), expected)
    clone(model).fit(X[::-1])
    with pytest.raises(engine.InvalidInputError, match="has changed"):
        pickle.loads(pickled)
    for survivor in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(survivor.kneighbors(QUERIES), expected)


def test_clones_that_share_a_path_each_keep_their_rows(tmp_path):
    model = ours.NearestNeighbors(path=tmp_path / "rows.idx")
    with ThreadPoolExecutor(4) as pool:
        fitted = list(pool.map(lambda shift: clone(model).fit(X + shift), range(8)))
    for shift, each in enumerate(fitted):
        np.testing.assert_array_equal(each.index_.get(np.arange(len(X))), X + shift)


FOREIGN = {
    "keys": lambda path: engine.build(path, X, keys=list(map(str, range(len(X)))), overwrite=True),
    "a plain build": lambda path: engine.build(path, X, overwrite=True),
    "an added row": lambda path: engine.open(path, writable=True).add(X[:1]),
    "a compacted change": lambda path: (
        (index := engine.open(path, writable=True)).upsert(X[:1] + 1, ids=[0]),
        index.compact(),
    ),
    "damage": lambda path: (path / "catalog.mdb").write_bytes(b""),
}


@pytest.mark.parametrize("change", FOREIGN)
def test_fit_replaces_only_what_a_fit_left(tmp_path, change):
    model = ours.NearestNeighbors(path=tmp_path / "rows.idx").fit(X[:20]).fit(X)
    FOREIGN[change](model.path)
    before = {file: file.read_bytes() for file in model.path.iterdir()}
    with pytest.raises(FileExistsError, match="does not replace"):
        model.fit(X[:30])
    assert {file: file.read_bytes() for file in model.path.iterdir()} == before
    assert model.n_samples_fit_ == len(X)


@pytest.mark.parametrize("metric", ["manhattan", "haversine", "hamming"])
def test_fit_takes_a_fitted_estimator_or_tree(metric):
    samples = np.random.default_rng(0).random((40, 2 if metric == "haversine" else 11))
    samples = samples.round() if metric == "hamming" else samples
    expected = neighbors.NearestNeighbors(metric=metric).fit(samples).kneighbors(samples)[0]
    for fitted in (
        ours.KNeighborsTransformer(metric=metric).fit(samples),
        neighbors.NearestNeighbors(metric=metric).fit(samples),
        neighbors.BallTree(samples),
    ):
        distances, _ = ours.NearestNeighbors(metric=metric).fit(fitted).kneighbors(samples)
        np.testing.assert_allclose(distances, expected, atol=1e-12)
    theirs = neighbors.NearestNeighbors(metric=metric).fit(ours.NearestNeighbors(metric=metric).fit(samples))
    np.testing.assert_allclose(theirs.kneighbors(samples)[0], expected, atol=1e-12)
    with pytest.raises(ValueError, match="not fitted"):
        ours.NearestNeighbors().fit(ours.NearestNeighbors())
