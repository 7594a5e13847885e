"""Planes on hostile values: no bound is too great, and awkward rows cost little more than clean ones."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.search.task import DISTANCES
from tests.checks import Audit
from tests.samples import HOSTILE, KINDS, clusters, hostile_rows, rows_of


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kind=st.sampled_from([*HOSTILE, *HOSTILE, *KINDS]),
    metric=st.sampled_from(["euclidean", "euclidean", "inner_product", "cosine"]),
    columns=st.sampled_from([17, 32, 33, 70, 200, 700]),
    seed=st.integers(0, 2**32),
)
def test_no_bound_exceeds_a_distance(build, kind, metric, columns, seed):
    random = np.random.default_rng(seed)
    if kind in HOSTILE:
        rows = hostile_rows(kind, random, 600, columns)
    else:
        rows = rows_of(kind, random, 600, columns, "float64", metric)
    with build(rows, metric=metric) as index:
        assert index.info.sketch == "principal"
        Audit(index, rows, seed=seed).bounds()


@pytest.mark.parametrize("columns", [3, 12])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_clamped_rows_promise_no_upper_bound(build, rng, columns, metric):
    rows = clusters(rng, 2000, columns)
    rows[:300, 0] = np.geomspace(1e30, 1e36, 300)
    index = build(rows, metric=metric)
    assert index.snapshot.parts[0].segment.header.shape.is_clamped
    audit = Audit(index, rows, queries=np.vstack([rows[:300:50] * 1.001, rows[-5:]]))
    audit.nearest()
    audit.radius()
    assert (index.count_radius(rows[-5:], 1e20) == 1700).all()


def spoiled(kind, random, rows):
    match kind:
        case "fill_value":
            rows[-1, 3] = 9.96921e36
        case "sentinels":
            rows[100:][random.random(rows[100:].shape) < 0.001] = -9999
        case "offset":
            rows[::2] += 1e4
        case "far_clusters":
            rows += 1e3 * np.eye(rows.shape[1])[np.arange(len(rows)) % 5]
        case "long_row":
            rows[-1] *= 100
    return rows


@pytest.mark.parametrize("kind", ["fill_value", "sentinels", "offset", "far_clusters", "long_row"])
def test_awkward_rows_are_still_ruled_out_unread(build, rng, kind):
    rows = spoiled(kind, rng, clusters(rng, 12_000, 64).astype(np.float32))
    index = build(rows[50:], metric="inner_product" if kind == "long_row" else "euclidean")
    distances = [index.search(query).io.counters[0, DISTANCES] for query in rows[:50]]
    assert np.median(distances) < 400
