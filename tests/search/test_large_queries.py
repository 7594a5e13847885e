"""The ways that only much work calls for: stripes, packed planes, and a sweep that gives way to screening."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import engine
from engine.planning import stripes, tasks
from engine.planning.request import Request
from engine.planning.routes import NEVER
from engine.search.task import BY_TREE, DISTANCES, NEAREST, RUN_ROWS
from tests.checks import Audit, assert_same
from tests.oracle import Ranking


@pytest.fixture
def striped(build, rng, monkeypatch):
    """Two segments and pending rows, with ties, keys and deletions."""
    monkeypatch.setattr(stripes, "_STRIPE_BYTES", 20_000)
    rows = rng.integers(3, size=(9000, 40)).astype(np.float32)
    keys = [f"row {number}" for number in range(len(rows))]
    with engine.open(build(rows[:8900], keys=keys[:8900]).path, writable=True) as index:
        yield index, rows, keys


@pytest.mark.parametrize("is_changed", [False, True])
def test_stripes_give_one_answer_and_one_count_on_any_threads(striped, is_changed):
    index, rows, keys = striped
    ids = np.arange(8900)
    if is_changed:
        index.add(rows[8900:], keys=keys[8900:])
        index.delete(ids[::7])
        ids = np.setdiff1d(np.arange(9000), ids[::7])
    assert index._querier().plan(Request(NEAREST, 10)).stripes is not None
    for query in rows[[0, 1, 8950]]:
        truth = Ranking.of(query[None], rows[ids], ids)
        for k in (1, 10, 400):
            one, three = (index.search(query, k, threads=threads) for threads in (1, 3))
            assert_same(one, truth.nearest(k))
            assert_same(three, truth.nearest(k))
            assert one.exact.all() and one.keys.tolist() == [[keys[each] for each in one.ids[0]]]
            assert_array_equal(one.io.counters[:, :6], three.io.counters[:, :6])
            assert one.io.disk_accesses == one.io.pages[0]
        explained = index.explain(query)
        assert explained.io.pages == sum(len(each.touched) for each in explained.segments)
        assert explained.io.sketch_pages == index.search(query).io.sketch_pages
    like = index.search_like(ids=[1], k=3)
    assert_same(like, (each[:, 1:] for each in Ranking.of(rows[1:2], rows[ids], ids).nearest(4)))


@pytest.mark.parametrize("level", ["principal", "fine"])
def test_a_batch_scans_only_the_packed_rows_of_a_thin_filter(audits, rng, monkeypatch, level):
    monkeypatch.setattr(tasks, "routes_for", lambda *_: (BY_TREE, NEVER))
    audit = audits(level, "ctree")
    kept, picks = audit.ids[rng.random(len(audit.ids)) < 0.07], np.arange(150) % len(audit.queries)
    truth = audit.truth.among(kept)
    radii = truth.distances[picks, 5]
    assert_array_equal(
        audit.index.count_radius(audit.queries[picks], radii, allow=kept),
        truth.within(truth.distances[:, 5])[2][picks],
    )
    found = audit.index.search(audit.queries[picks], 7, allow=kept, threads=1)
    assert_same(found, (each[picks] for each in truth.nearest(7)))
    assert np.median(found.io.counters[:, RUN_ROWS]) == len(kept)


def test_a_sweep_that_rules_out_nothing_gives_way_to_screening(build, rng):
    """Rows on a sphere are all about as far from queries near its centre."""
    rows = rng.normal(size=(6000, 48))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    queries = 1e-3 * rng.normal(size=(200, 48))
    rows[:, 0] = np.abs(rows[:, 0])  # so that its centre is not the rows' mean
    audit = Audit(build(rows), rows, queries=queries)
    found = audit.index.search(queries, 5, threads=1)
    assert_same(found, audit.truth.nearest(5))
    alone = audit.index.search(queries[0], 5).io.counters[0, DISTANCES]
    assert found.io.counters[:, DISTANCES].mean() < alone / 3
    audit.radius()
    radii = audit.truth.distances[:, 3000]
    assert_array_equal(audit.index.count_radius(queries, radii, threads=1), audit.truth.within(radii)[2])
