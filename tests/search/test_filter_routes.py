"""Each way of reaching a filter's rows gives the same answer, and counts what it reads."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import engine
from engine.pager.report import QueryIO
from engine.planning import tasks
from engine.planning.request import Request
from engine.planning.routes import NEVER
from engine.search.task import BY_TREE, DISTANCES, MEASURED, NEAREST, RUN_ROWS
from tests.checks import Audit, assert_same
from tests.samples import KINDS, layout_for, metric_options, rows_of

ROUTES = {"tree": (BY_TREE, NEVER), "measured": (MEASURED, NEVER), "screened": (MEASURED, 2)}


def force(monkeypatch, route):
    lone, least = ROUTES[route]
    monkeypatch.setattr(tasks, "routes_for", lambda *asked: (lone, least if asked[-1] else NEVER))


def pages_checked(index):
    return np.bitwise_count(index.snapshot.parts[0].segment.pages.view.array("checked").view(np.uint64)).sum()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("share", [0.02, 0.3])
def test_every_route_is_exact_and_counts_the_pages_that_it_reads(audit, monkeypatch, rng, route, share):
    force(monkeypatch, route)
    kept = audit.ids[rng.random(len(audit.ids)) < share]
    audit.filtered(kept, allow=kept)
    picks, truth = np.arange(43) % len(audit.queries), audit.truth.among(kept)
    for k in (1, 17, 256, 300):
        with engine.open(audit.index.path) as index:
            plan = index._querier().plan(Request(NEAREST, k), allow=kept)
            index.snapshot.parts[0].segment.pages.forget()  # those that looking the ids up has checked
            *found, counters = plan.nearest(audit.queries[picks], 1)
            assert_same(found, (each[picks] for each in truth.nearest(k)), f"k={k}")
            io, looked_up = QueryIO(counters, 0, 0), plan.filter_reads.pages
            assert io.cache_misses.sum() == pages_checked(index) + looked_up
            assert io.disk_accesses in (pages_checked(index) + looked_up, io.pages.sum())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("columns", "dtype"), [(3, "float32"), (70, "float64")])
def test_screening_hard_kinds_of_data(build, monkeypatch, rng, kind, columns, dtype):
    force(monkeypatch, "screened")
    rows = rows_of(kind, rng, 1500, columns, dtype)
    Audit(build(rows), rows).filtered(np.arange(1, 1500), allow=np.arange(1, 1500))


@pytest.mark.parametrize("metric", [*engine.METRICS, "periodic"])
@pytest.mark.parametrize("kind", ["clusters", "near_duplicates", "outliers"])
def test_pending_rows_are_screened_under_every_metric(build, rng, metric, kind):
    columns, dtype = layout_for(metric, 18, "float64")
    rows = rows_of(kind, rng, 1300, columns, dtype, metric)
    scales = np.linspace(1, 3, columns) if metric == "seuclidean" else None
    with engine.open(
        build(rows[:1], scales=scales, **metric_options(metric, rows, rng)).path, writable=True
    ) as index:
        index.add(rows[1:])
        assert index.info.pending_rows == 1299
        audit = Audit(index, rows)
        audit.nearest()
        audit.radius()
        if kind == "clusters" and metric not in ("jaccard", "minkowski"):
            assert np.median(index.search(rows[:40], 3, threads=1).io.counters[:, DISTANCES]) < 100


def test_a_batch_under_a_thin_filter_reads_its_rows_once_and_measures_few(audits, rng):
    audit = audits("fine", "ctree")
    index, kept, queries = audit.index, rng.permutation(len(audit.ids))[:200], audit.rows[:100] + 0.01
    leaves = np.unique(index.snapshot.parts[0].segment.positions_of(kept) // index.info.page_size)
    io = index.search(queries, 5, allow=kept, threads=1).io
    assert_array_equal(io.leaf_pages, len(leaves))
    assert_array_equal(io.counters[:, RUN_ROWS], 200)
    assert io.node_pages.max() == 0 and io.counters[:, DISTANCES].max() < 20
