"""Each kind of query, held to the oracle bit for bit."""

import itertools

import numpy as np
from numpy.testing import assert_array_equal

from engine.planning.request import Request
from engine.search.finding.strategies import AUTO, MDS
from engine.search.task import COUNT, HITS
from tests.oracle import Ranking
from tests.samples import queries_for

STRATEGIES = ("auto", "best-first", "mds", "ads", "ods")

_MOST_PAIRS = 200_000


def assert_same(result, expected, note=""):
    """Both unpack as (distances, ids)."""
    (distances, ids), (expected_distances, expected_ids) = result, expected
    assert_array_equal(ids, expected_ids, err_msg=note)
    assert_array_equal(distances, expected_distances, err_msg=note)


class Audit:
    """An index, the rows that it should hold, and some queries with their true answers."""

    def __init__(self, index, rows, ids=None, queries=None, seed=0):
        self.index, self.rows = index, rows
        self.ids = np.arange(len(rows)) if ids is None else ids
        self.random = np.random.default_rng(seed)
        self.metric, self.scales, self.params = index.info.metric, index.info.scales, index.info.metric_params
        self.queries = (
            queries_for(rows, self.random, self.metric, self.scales) if queries is None else queries
        )
        self.truth = self.ranking(self.queries)

    def ranking(self, queries):
        return Ranking.of(queries, self.rows, self.ids, self.metric, self.scales, self.params)

    def everything(self):
        self.nearest()
        self.radius()
        self.allowed()
        self.approximate()
        self.lazy()
        self.pairs()

    def _radii(self, truth):
        """For each query, exactly the distance of one of its nearer rows."""
        ranks = self.random.integers(min(truth.ids.shape[1], 60), size=len(self.queries))
        return truth.distances[np.arange(len(ranks)), ranks]

    def bounds(self):
        """No bound exceeds a row's distance: alone or in a batch, a radius of just that finds the row."""
        segment = self.index.snapshot.parts[0].segment
        ranks = self.random.integers(len(self.ids), size=(len(self.queries), 60))
        ranks[:, :20] = np.arange(20) % len(self.ids)
        ids, radii = (
            np.take_along_axis(each, ranks, 1).ravel() for each in (self.truth.ids, self.truth.distances)
        )
        queries = np.repeat(self.index._querier().checked(self.queries), 60, axis=0)
        windows = segment.positions_of(ids)[:, None] + [0, 1]
        for strategy in (AUTO, MDS):
            found = (
                self.index._querier()
                .plan(Request(COUNT, strategy=strategy))
                .count(queries, radii, 1, windows)
            )
            assert_array_equal(found[:, HITS], 1)

    def nearest(self):
        index, queries, truth = self.index, self.queries, self.truth
        for strategy, k in [*itertools.product(STRATEGIES, [7]), ("auto", 1), ("auto", 70), ("auto", 300)]:
            result = index.search(queries, k, strategy=strategy, threads=1 + k % 2)
            assert_same(result, truth.nearest(k), f"k={k}, {strategy}")
            assert result.exact.all()
            assert_array_equal(result.counts, min(k, len(self.ids)))
        alone = [index.search(query, 7) for query in queries]
        assert_same(map(np.concatenate, zip(*alone, strict=True)), truth.nearest(7), "one at a time")
        limit = self._radii(truth)[4 % len(queries)]
        assert_same(index.search(queries, 20, max_distance=limit), truth.nearest(20, limit), "max_distance")

    def _within(self, radii, truth, **options):
        *expected, counts = truth.within(radii)
        strategy = self.random.choice(["auto", "auto", *STRATEGIES])
        hits = self.index.search_radius(self.queries, radii, strategy=str(strategy), **options)
        assert_array_equal(hits.counts, counts, err_msg=f"search_radius, {strategy}")
        assert_same((hits.distances, hits.ids), expected, f"search_radius, {strategy}")
        assert_array_equal(self.index.count_radius(self.queries, radii, **options), counts, "count_radius")

    def radius(self):
        radii = self._radii(self.truth)
        least = -np.inf if self.metric == "inner_product" else 0.0
        for each in (radii, np.nextafter(radii, least), radii / 2, float(np.median(radii))):
            self._within(each, self.truth)
        for radii in (self.truth.distances[:, len(self.ids) // 2], np.inf):
            assert_array_equal(self.index.count_radius(self.queries, radii), self.truth.within(radii)[2])

    def filtered(self, kept, **options):
        """`options` must let exactly the ids `kept` through."""
        truth = self.truth.among(kept)
        assert_same(self.index.search(self.queries, 7, **options), truth.nearest(7), "filtered")
        self._within(self._radii(truth) if len(kept) else np.inf, truth, **options)
        first = list(itertools.islice(self.index.nearest(self.queries[0], **options), 20))
        assert first == list(zip(truth.distances[0, :20], truth.ids[0, :20], strict=True))

    def allowed(self):
        for count in (3, len(self.ids) // 20, len(self.ids) * 9 // 10):
            kept = self.random.permutation(self.ids)[:count]
            self.filtered(kept, allow=kept)

    def _honest(self, result, k):
        """True distances of distinct rows in order, and the whole answer wherever it claims to be exact."""
        for at, count in enumerate(result.counts):
            is_found = np.isin(self.truth.ids[at], result.ids[at])
            assert_same(
                (result.distances[at, :count], result.ids[at, :count]),
                (self.truth.distances[at, is_found], self.truth.ids[at, is_found]),
            )
            assert (result.ids[at, count:] == -1).all() and np.isposinf(result.distances[at, count:]).all()
        exact = result.exact
        assert_same(
            (each[exact] for each in result), (each[exact] for each in self.truth.nearest(k)), "exact"
        )

    def approximate(self):
        k = min(7, len(self.ids))
        true = self.truth.distances[:, k - 1]
        for eps in (0.1, 2.0):
            result = self.index.search(self.queries, k, eps=eps)
            self._honest(result, k)
            assert (result.distances[:, -1] <= true + eps * np.abs(true)).all()
        usual = int(np.median(self.index.search(self.queries, k).io.pages))
        for budget in (1, usual // 3 + 1, usual + 1, 10**9):
            strategy = str(self.random.choice(["auto", "auto", *STRATEGIES]))
            result = self.index.search(self.queries, k, max_pages=budget, strategy=strategy)
            self._honest(result, k)
            assert result.io.pages.max() <= budget
        assert result.exact.all()

    def lazy(self):
        for at in (0, len(self.queries) // 2, -1):
            first = list(itertools.islice(self.index.nearest(self.queries[at]), 100))
            assert first == list(zip(self.truth.distances[at, :100], self.truth.ids[at, :100], strict=True))

    def pairs(self):
        """The graph and the self-join, checked in full for a sample of the rows."""
        sample = self.random.permutation(len(self.ids))[:8]
        truth, own = self.ranking(self.rows[sample]), self.ids[sample]
        others = [Ranking(truth.distances[[at]], truth.ids[[at]]) for at in range(len(own))]
        others = [each.among(self.ids[self.ids != row]) for each, row in zip(others, own, strict=True)]
        # Every row is a query here, which is too slow where the data defeats the bounds.
        distances_each = self.index.search(self.rows[sample], 4).io.retrieval_percentage.mean() / 100
        if distances_each * len(self.ids) ** 2 * self.rows.shape[1] > 3e8:
            return
        graph = self.index.knn_graph(3)
        assert_array_equal(graph.query_ids, np.sort(self.ids))
        for row, each in zip(own, others, strict=True):
            at = graph.query_ids == row
            assert_same((graph.distances[at], graph.ids[at]), each.nearest(3), "knn_graph")
        radius = np.sort(truth.distances[:, min(2, len(self.ids) - 1)])[len(own) // 2]
        if self.index.count_radius(self.rows, radius).sum() <= _MOST_PAIRS:
            left, right, distances = joined(self.index.join(radius))
            assert (left < right).all() and len(set(zip(left.tolist(), right.tolist(), strict=True))) == len(
                left
            )
            for row, each in zip(own, others, strict=True):
                mine = (left == row) | (right == row)
                partners, gaps = np.where(left == row, right, left)[mine], distances[mine]
                order = np.lexsort((partners, gaps))
                assert_same((gaps[order], partners[order]), each.within(radius)[:2], "join")


def joined(chunks):
    """A join's (left, right, distances), in order of (left, distance, right)."""
    nothing = (np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
    left, right, distances = map(np.concatenate, zip(nothing, *chunks, strict=True))
    order = np.lexsort((right, distances, left))
    return left[order], right[order], distances[order]
