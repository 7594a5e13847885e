"""A page budget is spent where the near rows are, whatever else the index holds."""

import numpy as np
import pytest

import engine
from tests.samples import rows_of


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    return (random.normal(size=(20_000, 8)) @ random.normal(size=(8, 64))).astype(np.float32)


def recall(found, truth):
    return np.mean([np.isin(true, ids).mean() for ids, true in zip(found.ids, truth.ids, strict=True)])


@pytest.mark.parametrize(("k", "max_pages"), [(10, 40), (100, 300)])
def test_keys_and_attributes_leave_pages_for_the_search(tmp_path, rows, k, max_pages):
    keys = [f"row {number}" for number in range(len(rows))]
    index = engine.build(tmp_path / "index", rows, keys=keys, attributes={"n": np.arange(len(rows))})
    found, truth = index.search(rows[:20], k, max_pages=max_pages), index.search(rows[:20], k)
    assert (found.io.pages <= max_pages).all()
    assert (found.counts > 0).all()
    assert (found.ids == truth.ids)[found.exact].all()


def test_few_allowed_rows_are_still_taken_nearest_first(tmp_path, rows):
    index, queries, allow = engine.build(tmp_path / "index", rows), rows[:20] + 0.1, np.arange(300)
    found = index.search(queries, allow=allow, max_pages=120)
    assert (found.io.pages <= 120).all()
    assert recall(found, index.search(queries, allow=allow)) > 0.9


def test_pending_rows_get_their_share(tmp_path, rows):
    engine.build(tmp_path / "index", rows)
    with engine.open(tmp_path / "index", writable=True) as index:
        index.add(rows[:500] + 50)
        assert index.info.pending_rows == 500
        found = index.search(rows[480:500] + 50, max_pages=80)
        assert (found.io.pages <= 80).all()
        assert recall(found, index.search(rows[480:500] + 50)) == 1


def test_eps_leaves_an_answer_exact_if_every_row_was_measured(tmp_path, rows):
    index = engine.build(tmp_path / "index", rows)
    assert index.search(rows[:5], allow=np.arange(30), eps=0.1).exact.all()


def test_a_batch_under_a_thin_filter_matches_brute_force(tmp_path, rows):
    index, queries, allow = (
        engine.build(tmp_path / "index", rows),
        rows[:64] + 0.1,
        np.arange(0, len(rows), 9),
    )
    gaps = np.linalg.norm(rows[allow].astype(float) - queries[:, None], axis=2)
    assert (index.search(queries, allow=allow, threads=1).ids == allow[gaps.argsort(axis=1)[:, :10]]).all()


def test_a_tight_budget_goes_to_the_nearest_survivors(tmp_path):
    rows = rows_of("clusters", np.random.default_rng(0), 60_050, 128)
    index, queries = engine.build(tmp_path / "index", rows[50:]), rows[:50]
    truth = index.search(queries)
    found = index.search(queries, max_pages=int(np.median(truth.io.pages)) * 6 // 10)
    assert recall(found, truth) > 0.9 and not found.exact.all()
    for budget in (30, 100, 300, 1000, 3000):
        found = index.search(queries, max_pages=budget)
        assert found.io.pages.max() <= budget
        assert (found.ids == truth.ids)[found.exact].all()
    assert found.exact.all()


@pytest.mark.parametrize("k", [10, 5000])
def test_far_clusters_are_proven_only_if_the_budget_allows(tmp_path, k):
    random = np.random.default_rng(0)
    rows = random.normal(size=(12_000, 64)) + 1e4 * random.normal(size=(2, 64))[np.arange(12_000) % 2]
    index, queries = engine.build(tmp_path / "index", rows), rows[:5] + 0.1
    truth = index.search(queries, k)
    ample, tight = (index.search(queries, k, max_pages=budget) for budget in (10**6, 100))
    assert (ample.ids == truth.ids).all() and ample.exact.all()
    assert tight.io.pages.max() <= 100 and not tight.exact.any()


@pytest.mark.parametrize("added", [0, 2500])
@pytest.mark.parametrize(("gap", "k"), [(1e4, 10), (0, 5000)])
def test_a_budget_as_large_as_the_index_gives_the_exact_answer(tmp_path, gap, k, added):
    random = np.random.default_rng(0)
    rows = random.normal(size=(12_000, 64)) + gap * random.normal(size=(2, 64))[np.arange(12_000) % 2]
    rows = rows.astype(np.float32)
    engine.build(tmp_path / "index", rows, block_size=65536)
    with engine.open(tmp_path / "index", writable=True) as index:
        index.add(rows[:added] + 1)
        queries, budget = rows[:10] + 0.1, index.info.bytes // 65536
        found = index.search(queries, k, max_pages=budget)
        assert found.exact.all() and found.io.pages.max() <= budget
        assert (found.ids == index.search(queries, k).ids).all()


@pytest.mark.parametrize(("balls", "count"), [(2, 12_000), (60, 60_000)])
def test_a_budget_is_not_left_unspent_on_far_clusters(tmp_path, balls, count):
    random = np.random.default_rng(0)
    rows = random.normal(size=(count, 64)) + 1e4 * random.normal(size=(balls, 64))[np.arange(count) % balls]
    index, queries = engine.build(tmp_path / "index", rows.astype(np.float32)), rows[:10] + 0.1
    truth = index.search(queries)
    found = index.search(queries, max_pages=int(truth.io.pages.max()) * 3 // 2)
    assert (found.ids == truth.ids).all() and found.exact.all()


@pytest.mark.parametrize("stride", [1, 37])
def test_the_least_budget_reaches_a_row(audit, stride):
    allowed = audit.ids[::stride]
    _, least = audit.index._querier().least_pages(5, allowed, None, None, None)
    result = audit.index.search(audit.rows[::41], 5, allow=allowed, max_pages=least)
    assert result.counts.min() > 0 and result.io.pages.max() <= least
