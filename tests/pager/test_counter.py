"""The I/O counter, against what a query can be shown to depend on."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import engine
from tests.checks import STRATEGIES, assert_same


def blocks_of(index):
    """The only segment's file, to change in place."""
    segment = index.snapshot.parts[0].segment
    return np.memmap(segment.path, np.uint8, "r+").reshape(-1, index.info.block_size), segment.regions


@pytest.fixture
def copy(audit, tmp_path):
    with engine.open(shutil.copytree(audit.index.path, tmp_path / "copy.idx")) as index:
        yield index


@pytest.mark.parametrize("options", [{}, {"strategy": "ads"}, {"max_pages": 30}, {"radius": None}])
def test_a_query_needs_the_pages_counted_and_no_others(audit, copy, rng, options):
    query, (blocks, regions) = audit.queries[4], blocks_of(copy)
    if "radius" in options:
        options = {"radius": audit.truth.distances[4, 5]}

    def ask():
        copy.snapshot.parts[0].segment.pages.forget()  # as if it had just been opened
        if "radius" in options:
            hits = copy.search_radius(query, **options)
            return hits[0], hits.io
        result = copy.search(query, 10, **options)
        return tuple(result), result.io

    answer, io = ask()
    (reported,) = copy.explain(query, 10, **options).segments
    touched = reported.touched
    assert io.pages.tolist() == [len(touched)] == [io.disk_accesses]
    edges = [regions.model, regions.leaves, regions.ids, regions.centres, regions.checksums]
    by_kind = np.concatenate([io.sketch_pages, io.leaf_pages, io.other_pages, io.node_pages])
    assert_array_equal(by_kind, np.histogram(touched, edges)[0])

    # Any other page may hold anything, whether or not the query would check it.
    others = np.setdiff1d(np.arange(1, regions.checksums), touched)
    blocks[others] = rng.integers(256, size=(len(others), blocks.shape[1]), dtype=np.uint8)
    again, io_again = ask()
    assert_same(again, answer)
    assert_array_equal(io_again.counters, io.counters)

    for page in touched:
        byte = rng.integers(blocks.shape[1])
        blocks[page, byte] ^= 1
        with pytest.raises(engine.CorruptIndexError, match=f"page {page} "):
            ask()
        blocks[page, byte] ^= 1


def test_the_retrieval_percentage_is_the_rows_in_the_leaves_read(audit):
    index, segment = audit.index, audit.index.snapshot.parts[0].segment
    positions = segment.positions_of(audit.ids)
    leaf_of_row = segment.regions.leaves + positions // index.info.page_size
    for query in audit.queries:
        (reported,) = index.explain(query, 10).segments
        expected = 100 * np.isin(leaf_of_row, reported.touched).mean()
        assert_allclose(index.search(query, 10).io.retrieval_percentage, expected)
    assert index.search(audit.queries[0], len(index)).io.retrieval_percentage.tolist() == [100]


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_named_strategy_counts_the_same_in_any_batch(audit, strategy):
    index, queries = audit.index, audit.queries
    batch = index.search(queries, 10, strategy=strategy, threads=1).io
    touched = [index.explain(query, 10, strategy=strategy).segments[0].touched for query in queries]
    assert batch.pages.tolist() == [len(each) for each in touched]
    assert batch.disk_accesses == batch.pages.sum()
    assert_array_equal(
        index.search(queries[::-1], 10, strategy=strategy, threads=2).io.pages, batch.pages[::-1]
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_disk_accesses_are_the_pages_read_alone_or_together(audit, copy, level, threads):
    """A page is checked when it is first read, so those that have been checked are those that were read."""
    io = copy.search(audit.queries[:7], 10, threads=threads).io
    checked = np.bitwise_count(
        copy.snapshot.parts[0].segment.pages.view.array("checked").view(np.uint64)
    ).sum()
    if level in ("plain", "plain_deep", "grid"):
        assert io.disk_accesses == io.pages.sum() > checked
    elif threads == 1:
        assert io.pages.max() <= io.disk_accesses == checked == io.cache_misses.sum() < io.pages.sum()
    else:  # threads that race to check pages may lose each other's bits
        assert checked <= io.disk_accesses <= io.cache_misses.sum()


@pytest.mark.parametrize("strategy", ["auto", "mds"])
def test_queries_that_run_alone_count_the_same_on_any_threads(build, rng, tree, strategy):
    rows = rng.normal(size=(20_000, 5))
    index = build(rows, tree=tree, attributes={"year": np.arange(len(rows)) % 50})
    for ask in (
        lambda threads: index.search(rows[:2000], strategy=strategy, threads=threads),
        lambda threads: index.search(rows[:2000], strategy=strategy, threads=threads, where="year < 40"),
        lambda threads: index.search_radius(rows[:2000], 0.6, strategy=strategy, threads=threads),
    ):
        one, *others = (ask(threads).io for threads in (1, 2, 7))
        assert [each.disk_accesses for each in (one, *others)] == [one.pages.sum()] * 3


@pytest.mark.parametrize("stride", [1, 1000])
def test_the_look_ups_of_allowed_ids_are_counted(build, rng, stride):
    rows, ids = rng.normal(size=(60_000, 4)), rng.permutation(60_000) * stride
    path, allowed = build(rows, ids=ids).path, ids[:5000]
    with engine.open(path) as index:
        io = index.search(rows[0], allow=allowed).io
        read = np.bitwise_count(index.snapshot.parts[0].segment.pages.view.array("checked").view(np.uint64))
        assert read.sum() == io.cache_misses[0] == index.io.cache_misses
        assert read.sum() <= io.pages[0] <= read.sum() + 10  # a hit's id may lie on a page of the look-up
        with pytest.raises(engine.InvalidInputError, match=r"the filter alone reads \d+ pages"):
            index.search(rows[0], allow=allowed, max_pages=30)


def test_totals_are_the_sum_of_the_calls(build, rng):
    rows = rng.normal(size=(3000, 4))
    index = build(rows, keys=[f"row {at}" for at in range(3000)], attributes={"year": np.arange(3000) % 50})
    calls = [
        index.search(rows[0]).io,
        index.search(rows[:300], threads=2, where="year < 10").io,
        index.search_radius(rows[:9], 0.5).io,
        index.search(rows[:2], where="year < 0").io,
    ]
    assert index.io.queries == 312
    for name in (
        "pages",
        "node_pages",
        "sketch_pages",
        "leaf_pages",
        "other_pages",
        "disk_accesses",
        "cache_misses",
    ):
        assert getattr(index.io, name) == sum(np.sum(getattr(call, name)) for call in calls) > 0
    percentages = np.concatenate([call.retrieval_percentage for call in calls])
    assert index.io.retrieval_percentage == pytest.approx(percentages.mean())
    index.io.reset()
    assert (index.io.queries, index.io.pages, index.io.disk_accesses) == (0, 0, 0)


@pytest.mark.parametrize("where", [None, "year < 25"])
def test_a_budget_covers_keys_and_attributes(build, rng, where):
    rows = rng.normal(size=(5000, 20))
    keys = [f"row {at}" * (1 + at % 40) for at in range(5000)]
    index = build(rows, keys=keys, attributes={"year": np.arange(5000) % 50})
    for budget in (50, 80, 160, 320, 640):
        result = index.search(rows[:50], 5, max_pages=budget, where=where)
        assert result.io.pages.max() <= budget
    assert result.exact.all()


def test_pending_rows_count_as_read(build, rng):
    rows = rng.normal(size=(1000, 3))
    with engine.open(build(rows).path, writable=True) as index:
        before = index.search(rows[0], 1).io.retrieval_percentage * 10
        index.add(rows[:250] + 100)
        assert_allclose(index.search(rows[0], 1).io.retrieval_percentage * 12.5, before + 250)


def test_a_selective_filter_reads_only_its_own_rows(audit):
    assert audit.index.search(audit.queries, 5, allow=[3, 50, 77]).io.leaf_pages.max() <= 3


def test_explain_accounts_for_every_row_and_page(audit):
    explanation = audit.index.explain(audit.queries[4], 10)
    levels = explanation.levels
    assert sum(level.rows_removed for level in levels) + 10 == len(audit.index)
    assert all(0 <= level.pages_read <= level.pages_stored for level in levels)
    assert [sum(level.pages_read for level in levels)] == explanation.io.pages.tolist()
    assert all(level.name in str(explanation) for level in levels)
