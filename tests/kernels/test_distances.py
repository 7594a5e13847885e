import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import engine
from engine.settings import STORED_TYPES
from tests import oracle
from tests.checks import assert_same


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
    return cdist(queries, rows, {"manhattan": "cityblock"}.get(metric, metric))


@pytest.mark.parametrize("columns", [1, 15, 16, 17, 100])
@pytest.mark.parametrize("metric", engine.METRICS)
def test_the_engine_and_the_oracle_agree_with_scipy(build, rng, metric, columns):
    values = rng.uniform(-90, 90, size=(45, 2 if metric == "haversine" else columns))
    queries, rows = np.split((values + 128).astype(np.uint8) if metric == "hamming" else values, [5])
    index = build(rows, metric=metric)
    distances, ids = index.search(queries, len(rows))
    found = np.take_along_axis(distances, ids.argsort(), axis=1)
    assert_allclose(found, by_scipy(metric, queries, rows), rtol=1e-11, atol=1e-11)
    assert_array_equal(found, oracle.distances(metric, queries, rows, index.info.scales))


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
