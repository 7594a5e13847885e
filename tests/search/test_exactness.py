"""Every kind of query gives the brute force's answer, whatever the data and however it is indexed."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import engine
from engine.settings import METRIC_CODES, STORED_TYPES, TREES
from tests.checks import Audit, assert_same, joined
from tests.samples import KINDS, function_in, layout_for, level_of, metric_options, rows_of

# One example builds an index and runs about eighty batches on it, too many to shrink.
examples = settings(max_examples=settings().max_examples // 20, phases=[Phase.generate])
seeds = st.integers(0, 2**32 - 1)
each_metric_and_tree = pytest.mark.parametrize(
    ("metric", "tree"),
    [pair for pair in itertools.product(METRIC_CODES, TREES) if pair != ("function", "ctree")],
)


def test_each_level_is_reached_and_exact(audit, level):
    expected = {"plain": "none", "plain_deep": "none", "grid_swept": "grid"}.get(level, level)
    assert level_of(audit.index) == expected
    assert audit.index.info.height >= (2 if level == "plain" else 3)
    audit.everything()
    assert engine.verify(audit.index.path).problems == []


@each_metric_and_tree
@examples
@given(seed=seeds)
def test_any_data_and_any_options(metric, tree, seed):
    # Choices come from the seed: with so few examples, Hypothesis's own would mostly be the simplest.
    random = np.random.default_rng([seed, METRIC_CODES.index(metric), tree == "ctree"])
    count = random.choice([1, 2, 17, 127, 128, 129, 700, 700, 2500, 2500, 2500, 8500])
    columns = random.choice([1, 2, 3, 7, 15, 16, 17, 33, 70, 130][: 8 if count > 2500 else None])
    columns, dtype = layout_for(metric, columns, str(random.choice(STORED_TYPES)))
    rows = rows_of(random.choice(KINDS), random, count, columns, dtype, metric)
    ids = random.permutation(count) * random.choice([1, 3, 2**40])
    options = {
        "block_size": random.choice([None, 1536, 4096, 65536]),
        "sketches": random.random() < 0.85,
        "clustering": random.choice(["kmeans", None]),
        "memory": random.choice(["1MB", "1GB"]).item(),
    }
    if metric == "seuclidean" and (rows == rows[0]).all(axis=0).any():  # a column shows no scale
        options["scales"] = random.uniform(0.1, 10, columns)
    options |= metric_options(metric, rows, random) | {"tree": tree}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.idx"
        with engine.build(path, rows, ids=ids, seed=seed, **options) as index:
            assert index.get(ids).tobytes() == rows.tobytes()
            Audit(index, rows, ids, seed=seed).everything()
        assert engine.verify(path, metric=function_in(options)).problems == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("columns", "dtype"), [(4, "float32"), (4, "float64"), (48, "float64")])
def test_each_hard_kind_of_data(build, rng, tree, kind, columns, dtype):
    rows = rows_of(kind, rng, 1500, columns, dtype)
    audit = Audit(build(rows, tree=tree), rows)
    audit.nearest()
    audit.radius()


@each_metric_and_tree
def test_several_segments_with_deletions_and_pending_rows(build, rng, tree, metric):
    columns, dtype = layout_for(metric, 5 if tree == "ctree" else 20, "float32")
    rows = rows_of("clusters", rng, 12_300, columns, dtype, metric)
    # Ties across segments; and later rows of another size, so that the segments' spaces differ.
    rows[10_000:12_100:3] = rows[:700]
    if metric not in ("hamming", "jaccard", "haversine"):
        rows[10_001::3] *= 4
    ids, groups = rng.permutation(len(rows)), rng.integers(1000, size=len(rows))
    first, *later = (slice(0, 10_000), slice(10_000, 12_100), slice(12_100, None))
    options = metric_options(metric, rows, rng) | {"tree": tree}
    path = build(rows[first], ids=ids[first], attributes={"g": groups[first]}, **options).path
    with engine.open(path, writable=True, metric=function_in(options)) as index:
        for at in later:
            index.add(rows[at], ids=ids[at], attributes={"g": groups[at]})
        live = rng.random(len(rows)) > 0.1
        index.delete(ids[~live])
        assert index.info.segments == 2 and index.info.pending_rows and index.info.deleted_rows
        audit = Audit(index, rows[live], ids[live])
        audit.everything()
        for most in (0, 1, 100, 900):
            audit.filtered(ids[live & (groups < most)], where=f"g < {most}")
        audit.filtered(ids[::2][(live & (groups < 500))[::2]], where="g < 500", allow=ids[::2])


@each_metric_and_tree
def test_a_join_with_another_index(build, rng, tree, metric):
    columns, dtype = layout_for(metric, 20, "float32")
    rows = rows_of("clusters", rng, 800, columns, dtype, metric)
    options = metric_options(metric, rows, rng)
    right = build(rows[200:], **options | {"tree": tree})
    left = build(rows[:250], **options, scales=right.info.scales)
    truth = Audit(right, rows[200:], queries=rows[:250]).truth
    radius = np.sort(truth.distances[:, 3])[100]
    *expected, counts = truth.within(radius)
    ours, theirs, distances = joined(left.join(radius, right))
    assert_array_equal(ours, np.repeat(np.arange(250), counts))
    assert_same((distances, theirs), expected)
    turned = joined((b, a, apart) for a, b, apart in right.join(radius, left))
    assert_array_equal(turned, (ours, theirs, distances))


def test_a_batch_of_many_chunks_on_any_threads(audit, rng):
    picks = rng.integers(7, size=5000 if audit.rows.shape[1] < 10 else 1100)
    distances, ids = audit.truth.nearest(5)
    for threads in (1, 3):
        result = audit.index.search(audit.queries[picks], 5, threads=threads)
        assert_same(result, (distances[picks], ids[picks]))
        hits = audit.index.search_radius(audit.queries[picks], distances[picks, -1], threads=threads)
        assert_array_equal(hits.counts, audit.truth.within(distances[:, -1])[2][picks])
        assert_array_equal(hits.ids[hits.offsets[:-1]], ids[picks, 0])


def test_a_radius_result_that_outgrows_its_first_buffer(audit):
    audit.index.io.reset()
    hits = audit.index.search_radius(audit.queries, np.inf)
    assert_same((hits.distances, hits.ids), audit.truth.within(np.inf)[:2])
    assert (audit.index.io.queries, audit.index.io.pages) == (len(hits), hits.io.pages.sum())


def test_the_lazy_iterator_ends_with_the_last_row(audit):
    distances, ids = zip(*audit.index.nearest(audit.queries[4]), strict=True)
    assert_same((distances, ids), (audit.truth.distances[4], audit.truth.ids[4]))


def test_budgets_and_eps_save_pages(audits, tree):
    audit = audits("fine", tree)
    index, queries = audit.index, audit.queries[4:6]
    pages = index.search(queries, 10).io.pages
    loose = index.search(queries, 10, eps=1.0)
    assert (loose.io.pages < pages).all() and not loose.exact.any()
    short = index.search(queries, 10, max_pages=int(pages.min()) * 2 // 3)
    assert (short.counts == 10).all() and not short.exact.any()
