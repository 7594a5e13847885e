"""Inputs at the edges of what the bounds' arithmetic can hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import engine
from tests.checks import Audit, assert_same
from tests.oracle import Ranking
from tests.samples import clusters


@pytest.mark.parametrize("columns", [3, 40])
@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "manhattan", "chebyshev", "inner_product"])
def test_queries_of_every_magnitude(build, rng, tree, metric, columns):
    rows = clusters(rng, 700, columns)
    sizes = 10.0 ** np.array([-320, -300, -160, -40, -9, 2, 4, 6, 8, 9, 10, 12, 15, 17, 20, 31, 33, 40, 149])
    queries = sizes[:, None] * rng.normal(size=(len(sizes), columns))
    audit = Audit(build(rows, metric=metric, tree=tree), rows, queries=queries)
    audit.nearest()
    audit.radius()


def test_a_far_query_counts_no_row_outside_its_radius(build, rng, tree):
    index = build(rng.normal(size=(1000, 3)), tree=tree)
    assert index.count_radius([[1e40, 0, 0]] * 2, [1e39, 2e40]).tolist() == [0, 1000]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "inner_product", "seuclidean"])
def test_rows_that_the_sample_missed(build, rng, tree, metric):
    """With little memory the model is fitted to a few rows, so many others overflow its codes."""
    rows = clusters(rng, 4000, 90)
    strays = rng.permutation(len(rows))[:12]
    rows[strays] = rng.normal(size=(12, 90)) * np.geomspace(0.3, 1e4, 12)[:, None]
    queries = rows[strays] * (1 + 1e-3 * rng.normal(size=(12, 90)))
    audit = Audit(build(rows, metric=metric, tree=tree, memory="1MB"), rows, queries=queries)
    audit.nearest()
    audit.radius()


def test_sums_of_very_many_codes(build, rng):
    """Equal coordinates push a sum of byte products as far as it can go."""
    rows = rng.integers(-100, 100, size=(900, 40_000), dtype=np.int8)
    index = build(rows, memory="200MB")
    levels = np.array([-400, -120, -80, -60, 80, 100])
    queries = np.repeat(levels[:, None], rows.shape[1], axis=1)
    squares = np.einsum("ij,ij->i", rows, rows, dtype=np.int64) - 2 * levels[:, None] * rows.sum(axis=1)
    assert_array_equal(index.search(queries, 3).ids, np.argsort(squares, kind="stable")[:, :3])
    assert_array_equal(index.count_radius(queries, np.inf), 900)


def test_more_columns_than_sampled_rows(build, rng, tree):
    rows = clusters(rng, 200, 1100).astype(np.float16)
    Audit(build(rows, tree=tree), rows).nearest()


def test_a_standardized_distance_whose_square_overflows(build, rng):
    """It is either measured or refused, never reported as infinite."""
    index = build(rng.normal(size=(300, 3)) * 1e-200, metric="seuclidean")
    try:
        distances = index.search([1.0, 0, 0], 2).distances
    except engine.InvalidInputError as error:
        assert "row 0" in str(error)
    else:
        assert_allclose(distances, 1 / index.info.scales[0])


def test_poles_antipodes_and_the_date_line(build, rng, tree):
    places = np.array([[90, 0], [-90, 17], [0, 180], [0, -180], [0, 360], [0, 0], [45, 179.9999], [-45, 0]])
    rows = np.clip(np.repeat(places, 100, axis=0) + rng.normal(size=(800, 2)) * 1e-7, (-90, -360), (90, 360))
    index, truth = build(rows, metric="haversine", tree=tree), Ranking.of(places, rows, metric="haversine")
    for k in (5, 750):
        assert_same(index.search(places, k), truth.nearest(k))
        radii = truth.distances[:, k]
        assert_array_equal(index.count_radius(places, radii), truth.within(radii)[2])


@pytest.mark.parametrize("columns", [3, 40])
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_rows_that_differ_only_by_rounding(build, rng, tree, metric, columns):
    rows = rng.normal(size=columns) * (
        1 + rng.normal(size=(900, columns)) * np.geomspace(1e-16, 1e-6, 900)[:, None]
    )
    audit = Audit(build(rows, metric=metric, tree=tree), rows, queries=np.vstack([rows[::100], -rows[:2]]))
    audit.nearest()
    audit.radius()


def test_each_level_rules_out_most_rows(audit, level):
    """A bound that is always zero would pass every other test."""
    most = {"plain": 80, "principal": 50, "bits": 50}.get(level, 15)
    assert audit.index.search(audit.rows[:50], 3).io.retrieval_percentage.mean() < most


def test_a_standardized_distance_under_the_least_scales(build):
    index = build([[0.0], [1e-300]], metric="seuclidean", scales=[1e-300])
    assert_allclose(index.search([1e-144], 1).distances, 1e156)
