import threading

import numpy as np
import pytest

import engine
from engine.planning.request import Effort, Request
from engine.recall.evidence import Evidence, step_of
from engine.recall.plans import Plans
from engine.search.task import NEAREST
from tests import oracle
from tests.recall.embeddings import DIMENSIONS, ROWS, Stream, embeddings, recalls, true_ids


def assert_kept(result, true, recall, least_approximate=0.45):
    each = recalls(result.ids, true)
    assert each.mean() >= recall
    assert (~result.exact).mean() >= least_approximate
    np.testing.assert_array_equal(result.ids[result.exact], true[result.exact])


@pytest.mark.parametrize("effort", [Effort(300, 0.0), Effort(2000, 0.8), Effort(1e9, 1.2)])
def test_an_effort_finds_the_hits_that_their_assessment_says(data, index, effort):
    plans, queries = Plans(index._querier().plan(Request(NEAREST, 10))), data.queries[:300]
    distances, ids, _ = plans.exact.nearest(queries, 1, with_places=True)
    needs = Evidence(
        *plans.needs(queries, distances[:, -1].copy(), ids[:, 10:]), np.full(300, 10), np.ones(300)
    )
    is_promised = (needs.rows <= effort.rows) & (needs.steps >= step_of(effort))
    is_found = (ids[:, :10, None] == plans.making(effort).nearest(queries, 1)[1][:, None]).any(axis=2)
    assert 0.1 < is_promised.mean() < 1
    assert is_found[is_promised].mean() > 0.999
    assert effort.boldness or is_found.mean() < is_promised.mean() + 0.1


@pytest.mark.parametrize(("k", "recall"), [(1, 0.9), (10, 0.8), (10, 0.95), (10, 0.97), (50, 0.9)])
def test_a_large_batch_keeps_its_recall_with_true_distances(data, index, k, recall):
    result = index.search(data.queries, k, recall=recall)
    assert_kept(result, data.true[:, :k], recall)
    assert recall <= result.recall < 1
    assert result.recall == pytest.approx(recalls(result.ids, data.true[:, :k]).mean(), abs=0.07)
    for query in np.flatnonzero(~result.exact)[:5]:
        true = oracle.distances("euclidean", data.queries[query : query + 1], data.rows[result.ids[query]])
        np.testing.assert_array_equal(result.distances[query], true[0])
    assert result.to_arrow()["topic"].to_pylist() == data.topics[result.ids.ravel()].tolist()


def test_only_the_users_queries_are_counted(data, index):
    result = index.search(data.queries, recall=0.9)
    assert (index.io.queries, index.io.pages) == (len(data.queries), result.io.pages.sum())
    assert result.io.pages[~result.exact].mean() < 0.7 * result.io.pages[result.exact].mean()


@pytest.mark.parametrize("size", [1, 50])
def test_a_stream_is_exact_until_it_has_learnt_and_then_seldom(data, index, size):
    stream = Stream(index.search, data.queries, size, recall=0.9)
    assert stream.exact[:300].all()
    assert 0.002 < stream.exact[400:].mean() < 0.04
    assert recalls(stream.ids[400:], data.true[400:, :10]).mean() >= 0.9


def test_one_lesson_serves_other_recalls_and_a_batch_teaches_single_queries(data, index):
    index.search(data.queries, recall=0.975)
    for recall in (0.8, 0.95):
        assert_kept(
            Stream(index.search, data.queries[:400], recall=recall), data.true[:400, :10], recall, 0.85
        )
    assert Stream(index.search, data.queries[:100], k=5, recall=0.8).exact.all()


def test_a_large_batch_is_judged_by_itself_whatever_came_before(data, index):
    unlike = embeddings(1000, 3, spread=4)[0]
    with engine.open(data.path) as fresh:
        expected = fresh.search(unlike, recall=0.8)
    index.search(data.queries, recall=0.8)
    result = index.search(unlike, recall=0.8)
    np.testing.assert_array_equal(result.ids, expected.ids)
    assert_kept(result, true_ids(unlike, data.rows, 10), 0.8)


def test_the_recall_comes_back_after_the_queries_change(data, index):
    unlike = embeddings(3600, 3, spread=4)[0]
    Stream(index.search, data.queries[:600], recall=0.8)
    stream = Stream(index.search, unlike, recall=0.8)
    assert recalls(stream.ids[:20], true_ids(unlike[:20], data.rows, 10)).mean() < 0.75
    assert recalls(stream.ids[3000:], true_ids(unlike[3000:], data.rows, 10)).mean() >= 0.8
    assert not stream.exact[3000:].all()


def test_answers_do_not_depend_on_threads_or_the_cache(data):
    def answers(threads, cache):
        with engine.open(data.path, cache=cache) as index:
            streams = [
                Stream(index.search, data.queries[:end], size, recall=0.8, threads=threads)
                for size, end in calls
            ]
        return [np.concatenate([getattr(each, name) for each in streams]) for name in ("ids", "exact")]

    calls = (1500, 1500), (700, 1400), (1, 200)
    for other in (answers(3, None), answers(2, "2MB")):
        np.testing.assert_equal(other, answers(1, None))


def test_conditions_that_differ_in_their_params_share_a_lesson(data, index):
    halves = [np.flatnonzero(data.topics % 2 == side) for side in (0, 1)]
    true = [true_ids(data.queries[:1000], data.rows[ids], 10, ids) for ids in halves]
    options = {"where": "topic % 2 = $side", "recall": 0.8}
    found = [
        index.search(query, params={"side": at % 2}, **options)
        for at, query in enumerate(data.queries[:1000])
    ]
    assert np.mean([each.exact for each in found[340:500]]) < 0.2
    wanted = np.array([true[at % 2][at] for at in range(1000)])
    assert recalls(np.vstack([each.ids for each in found])[340:], wanted[340:]).mean() >= 0.8
    assert_kept(index.search(data.queries[:1000], allow=halves[0], recall=0.8), true[0], 0.8)


@pytest.mark.parametrize("options", [{"group_by": "document"}, {"max_distance": 2.95}])
def test_groups_and_a_greatest_distance(data, index, options):
    exact, result = index.search(data.queries, **options), index.search(data.queries, recall=0.8, **options)
    assert_kept(result, exact.ids, 0.8)
    assert (exact.counts < 10).any() if "max_distance" in options else (result.counts == 10).all()


def test_a_query_whose_nearest_runs_lack_groups_is_answered_exactly(data, index):
    plan = index._querier().plan(Request(NEAREST, 60), group_by="topic")
    exact = plan.nearest(data.queries[:50], 1)
    index.io.reset()
    _, ids, counters = Plans(plan).making(Effort(61, 0.0)).nearest(data.queries[:50], 1)
    assert (ids >= 0).all() and (ids == exact[1]).all(axis=1).any()
    assert (index.io.queries, index.io.pages) == (50, counters[:, :4].sum())


def test_single_queries_on_an_index_without_attributes(data, build):
    index = build(data.rows)
    stream = Stream(index.search, data.queries, recall=0.8)
    assert 0.002 < stream.exact[400:].mean() < 0.04 and stream.last.recall >= 0.8
    assert recalls(stream.ids[400:], data.true[400:, :10]).mean() >= 0.8
    assert index.io.queries == len(data.queries)


def test_search_like(data, index):
    own = np.arange(0, ROWS, 20)
    assert_kept(index.search_like(own, recall=0.9), true_ids(data.rows[own], data.rows, 11)[:, 1:], 0.9)


@pytest.mark.parametrize("settings", [{"metric": "cosine"}, {"metric": "inner_product"}, {"tree": "vptree"}])
def test_other_metrics_and_trees(data, build, settings):
    index = build(data.rows, **settings)
    assert_kept(index.search(data.queries, recall=0.8), index.search(data.queries).ids, 0.8)


def test_copies_small_integers_and_a_far_query(data, build):
    rows, queries = ((40 * each).round().astype(np.int8) for each in (data.rows, data.queries))
    rows[:3000], queries = rows[:30].repeat(100, axis=0), queries.astype(float)
    queries[:200], queries[200:220] = rows[:3000:15] + 1.0, 1e25 * queries[200:220]
    index = build(rows)
    exact, result = index.search(queries), index.search(queries, recall=0.9)
    assert_kept(result, exact.ids, 0.9)
    assert (result.counts == 10).all() and (np.diff(np.sort(result.ids)) > 0).all()


def test_segments_pending_rows_and_changes(data, tmp_path):
    engine.build(tmp_path / "index", data.rows[:19_000]).close()
    with engine.open(tmp_path / "index", writable=True) as index:
        Stream(index.search, data.queries[:400], recall=0.8)
        index.add(data.rows[19_000:22_500])
        index.add(data.rows[22_500:22_550])
        index.delete(np.arange(0, 2000))
        assert index.info.segments == 2 and index.info.pending_rows
        true = true_ids(data.queries, data.rows[2000:22_550], 10, np.arange(2000, 22_550))
        assert_kept(Stream(index.search, data.queries[:800], recall=0.8), true[:800], 0.8)
        assert_kept(index.search(data.queries, recall=0.9), true, 0.9)
        index.compact()
        assert Stream(index.search, data.queries[:200], recall=0.8).exact.all()


def test_threads_share_a_handle(data, index):
    streams = {}

    def ask(number):
        streams[number] = Stream(index.search, data.queries[number::4], recall=0.9)

    threads = [threading.Thread(target=ask, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.mean([recalls(streams[at].ids, data.true[at::4, :10]).mean() for at in range(4)]) >= 0.9
    assert np.mean([each.exact for each in streams.values()]) < 0.5


def test_exact_search_is_used_where_it_is_as_quick(data, index, build, rng):
    noise = rng.standard_normal((12_000, DIMENSIONS), np.float32)
    for result in (
        index.search(data.queries, recall=1),
        index.search(data.queries, recall=0.9, where="topic < 3"),
        index.search(data.queries, recall=0.9999),
        index.search(data.queries[:0], recall=0.9),
        build(noise[:, :3]).search(noise[:1000, :3], recall=0.5),
        build(noise[2000:]).search(noise[:2000], recall=0.99),
    ):
        assert result.exact.all() and result.recall == 1.0


def test_a_budget_estimates_no_recall(data, index):
    assert index.search(data.queries[0], max_pages=30).recall is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"recall": bad}, "above 0 and at most 1")
            for bad in (0, -0.5, 1.01, 95, np.nan, "0.9", True, [0.9])
        ),
        ({"recall": 0.9, "max_pages": 50}, "max_pages"),
        ({"recall": 0.9, "eps": 0.1}, "eps"),
        ({"recall": 0.9, "strategy": "mds"}, "strategy"),
        ({"recall": 0.9, "threads": 0}, "threads"),
    ],
)
def test_bad_arguments_are_named(data, index, options, message):
    with pytest.raises(engine.InvalidInputError, match=message):
        index.search(data.queries[0], **options)


def test_a_bad_query_is_named_by_its_place_in_the_batch(data, index):
    queries = data.queries.copy()
    queries[1234, 5] = np.nan
    with pytest.raises(engine.InvalidInputError, match=r"1,?234"):
        index.search(queries, recall=0.9)
