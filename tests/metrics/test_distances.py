import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import engine
from engine.settings import STORED_TYPES
from tests import oracle
from tests.checks import Audit, assert_same
from tests.samples import layout_for


def by_scipy(metric, queries, rows):
    match metric:
        case "seuclidean":
            return cdist(queries, rows, metric, V=rows.var(axis=0))
        case "inner_product":
            return -queries @ rows.T
        case "haversine":
            return 6371.0088 * haversine_distances(np.radians(queries), np.radians(rows))
        case "hamming":
            return cdist(np.unpackbits(queries, axis=1), np.unpackbits(rows, axis=1), "cityblock")
        case "jaccard":
            return cdist(np.unpackbits(queries, axis=1), np.unpackbits(rows, axis=1), metric)
        case "mahalanobis":
            return cdist(queries, rows, metric, VI=np.linalg.inv(np.atleast_2d(np.cov(rows.T))))
    return cdist(queries, rows, {"manhattan": "cityblock"}.get(metric, metric))


@pytest.mark.parametrize("columns", [1, 15, 16, 17, 100])
@pytest.mark.parametrize("metric", engine.METRICS)
def test_the_engine_and_the_oracle_agree_with_scipy(build, rng, metric, columns):
    columns, dtype = layout_for(metric, columns, "float64")
    values = rng.uniform(-90, 90, size=(45 + 2 * columns, columns))
    queries, rows = np.split((values + 128).astype(dtype) if dtype == "uint8" else values, [5])
    index = build(rows, metric=metric)
    distances, ids = index.search(queries, len(rows))
    found = np.take_along_axis(distances, ids.argsort(), axis=1)
    assert_allclose(found, by_scipy(metric, queries, rows), rtol=1e-11, atol=1e-11)
    assert_array_equal(
        found, oracle.distances(metric, queries, rows, index.info.scales, index.info.metric_params)
    )


def all_distances(index, queries, rows):
    """Held to the oracle's bits, in the order of the rows."""
    distances, ids = index.search(queries, len(rows))
    found, info = np.take_along_axis(distances, ids.argsort(), axis=1), index.info
    assert_array_equal(found, oracle.distances(info.metric, queries, rows, None, info.metric_params))
    return found


@pytest.mark.parametrize("columns", [3, 40])
@pytest.mark.parametrize("p", [1, 1.01, 1.5, 2, 2.7, 3, 7.875, 64, 100, np.inf])
def test_minkowski_agrees_with_scipy_for_any_p(build, rng, p, columns):
    queries, rows = np.split(rng.normal(size=(305, columns)), [5])
    index = build(rows, metric="minkowski", metric_params={"p": p})
    assert_allclose(all_distances(index, queries, rows), cdist(queries, rows, "minkowski", p=p), rtol=1e-13)
    audit = Audit(index, rows, queries=queries)
    audit.nearest()
    audit.radius()


@pytest.mark.parametrize("p", [3, 2.7, 1e6])
@pytest.mark.parametrize("unit", [2.0**-1000, 2.0**490])
def test_no_power_vanishes_or_overflows(build, p, unit):
    index = build(np.array([[3, 4], [0, 1]]) * unit, metric="minkowski", metric_params={"p": p})
    assert_allclose(index.search([0, 0], 2).distances / unit, [[1, 4 * (1 + 0.75**p) ** (1 / p)]], rtol=1e-13)


def test_a_periodic_box_agrees_with_scipy_wherever_the_rows_lie(build, rng, tree):
    box, (queries, rows) = np.array([10, 7, 3]), np.split(rng.uniform(-40, 40, (3050, 4)), [50])
    index = build(rows, metric_params={"period": [*box, np.inf]}, tree=tree)
    inside = [np.column_stack([each[:, :3] % box, each[:, 3]]) for each in (rows, queries)]
    distances, ids = cKDTree(inside[0], boxsize=[*box, 0]).query(inside[1], 10)
    result = index.search(queries, 10)
    assert_array_equal(result.ids, ids)
    assert_allclose(result.distances, distances, rtol=1e-12)
    assert np.median(result.io.retrieval_percentage) < 20
    far = build([[0.25 + 2.0**50], [2.0]], metric_params={"period": 3})
    assert_same(far.search([-1.5], 2), ([[0.25, 0.5]], [[0, 1]]))


def test_mahalanobis_takes_any_matrix_that_scipy_has_roots_for(build, rng):
    queries, rows = np.split(rng.normal(size=(205, 6)), [5])
    root, skew = rng.normal(size=(6, 4)) * np.logspace(-9, 9, 6)[:, None], np.triu(np.ones((6, 6)), 1)
    for matrix in (root @ root.T, np.eye(6) + skew - skew.T, np.diag([1, 0, 2, 0, 0, 3])):
        index = build(rows, metric="mahalanobis", metric_params={"VI": matrix})
        assert_allclose(all_distances(index, queries, rows), cdist(queries, rows, "mahalanobis", VI=matrix))


def test_mahalanobis_learns_from_every_chunk_and_keeps_what_it_learnt(build, rng):
    rows = rng.normal(size=(900, 3)).cumsum(axis=0) + 1e8
    with engine.open(build(iter(np.split(rows, 9)), metric="mahalanobis").path, writable=True) as index:
        learnt = index.info.metric_params
        assert_allclose(learnt["VI"], np.linalg.inv(np.cov(rows.T)), rtol=1e-7)
        index.add(3 * rows[:50])
        index.compact()
        assert index.info.metric_params == learnt
        Audit(index, np.vstack([rows, 3 * rows[:50]])).nearest()


def test_jaccard_of_empty_rows_and_of_wide_words(build):
    index = build(np.array([[0], [0b0111], [0b1110], [0]], np.uint64), metric="tanimoto")
    assert index.info.metric == "jaccard"
    assert_same(
        index.search(np.array([[0], [0b0111]], np.uint64), 4),
        ([[0, 0, 1, 1], [0, 0.5, 1, 1]], [[0, 3, 1, 2], [1, 2, 0, 3]]),
    )


@pytest.mark.parametrize("metric", ["jaccard", "hamming"])
def test_sparse_rows_are_folded_and_still_exact(build, rng, tree, metric):
    families = rng.random((40, 2040)) < np.geomspace(0.002, 0.05, 40)[:, None]
    rows = np.packbits(families[rng.integers(40, size=3000)] & (rng.random((3000, 2040)) < 0.8), axis=1)
    index = build(rows, metric=metric, tree=tree)
    assert index.info.sketch == "bits" and index.info.sketch_bytes < 64
    audit = Audit(index, rows)
    audit.nearest()
    audit.radius()
    if metric == "jaccard":
        assert index.explain(rows[0], radius=0.1).levels[0].rows_left < len(rows) / 4


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8"])
def test_every_value_of_a_small_type_widens_exactly(build, dtype):
    values = np.arange(256 ** np.dtype(dtype).itemsize).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    rows = values[np.isfinite(values), None]
    distances, ids = build(rows, metric="inner_product").search([-1.0], len(rows))
    assert_array_equal(distances[0], rows[ids[0], 0].astype(np.float64))
    assert_array_equal(np.sort(ids[0]), np.arange(len(rows)))


@pytest.mark.parametrize("stored", STORED_TYPES)
def test_a_query_is_never_rounded_to_the_stored_type(build, stored):
    index = build(np.array([[1], [2]], stored))
    assert_same(index.search([1.5 + 2.0**-40], 2), ([[0.5 - 2.0**-40, 0.5 + 2.0**-40]], [[1, 0]]))
    for asked in STORED_TYPES:
        assert_same(index.search(np.array([5], asked), 2), ([[3, 4]], [[1, 0]]))


@pytest.mark.parametrize("unit", [2.0**-1070, 2.0**-600, 2.0**490])
def test_no_square_vanishes_or_overflows(build, unit):
    rows = np.array([[3, 4], [0, 1]]) * unit
    assert_same(build(rows).search([0, 0], 2), ([[unit, 5 * unit]], [[1, 0]]))
    assert_allclose(build(rows, metric="cosine").search([unit, 0], 2).distances, [[0.4, 1]])


def test_standardizing_by_deviation_or_by_given_scales(build):
    rows = np.array([[0.1, 1e9], [0.1, 1e9 + 4], [0.1, 1e9], [0.1, 1e9 + 4]])
    assert build(np.tile(rows, (8, 1)), metric="seuclidean").info.scales == (1, 2)
    index = build(rows, metric="seuclidean", scales=[1, 8])
    assert_same(index.search(rows[0], 4), ([[0, 0, 0.5, 0.5]], [[0, 2, 1, 3]]))
