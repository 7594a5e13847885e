"""`group_by` and `search_like`, held to the oracle."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from tests.checks import STRATEGIES, assert_same
from tests.oracle import Ranking
from tests.samples import level_rows, queries_for


def best_of_groups(truth, group_of, k, max_distance=np.inf, without=None):
    """The first row of each group in every query's ranking. `without` has an id for each query."""
    answers = []
    for at, (distances, ids) in enumerate(zip(truth.distances, truth.ids, strict=True)):
        if without is not None:
            distances, ids = distances[ids != without[at]], ids[ids != without[at]]
        firsts = np.sort(np.unique(group_of[ids], return_index=True)[1])
        answers.append(Ranking(distances[None, firsts], ids[None, firsts]).nearest(k, max_distance))
    return map(np.concatenate, zip(*answers, strict=True))


def test_groups_at_every_level(build, level, tree, rng):
    rows, options = level_rows(level)
    rows = rows[:3000]
    # Near rows share a group, as the chunks of a document do.
    near = Ranking.of(rows[:: len(rows) // 30], rows, metric=options.get("metric", "euclidean"))
    columns = {
        "near": near.ids.argsort(axis=1).argmin(axis=0),
        "many": rng.integers(len(rows), size=len(rows)),
    }
    index = build(rows, tree=tree, attributes=columns, **options)
    metric, thin = index.info.metric, np.arange(0, len(rows), 9)
    queries = queries_for(rows, rng, metric)
    truth = Ranking.of(queries, rows, metric=metric)
    for name, groups in columns.items():
        for k, strategy in zip((7, 1, 300, 3, 25), STRATEGIES, strict=True):
            result = index.search(queries, k, group_by=name, strategy=strategy)
            assert_same(result, best_of_groups(truth, groups, k), f"{name}, {k}")
            assert result.exact.all()
        assert_same(
            index.search(queries, 7, group_by=name, allow=thin), best_of_groups(truth.among(thin), groups, 7)
        )
        limit = truth.distances[4, 40]
        alone = [index.search(query, 7, group_by=name, max_distance=limit) for query in queries]
        assert_same(map(np.concatenate, zip(*alone, strict=True)), best_of_groups(truth, groups, 7, limit))
        expected, usual = list(best_of_groups(truth, groups, 7)), index.search(queries, 7, group_by=name)
        for budget in ({"max_pages": int(np.median(usual.io.pages))}, {"eps": 0.5}):
            quick = index.search(queries, 7, group_by=name, **budget)
            assert all(len(set(groups[ids[ids >= 0]])) == (ids >= 0).sum() for ids in quick.ids)
            assert_same((each[quick.exact] for each in quick), (each[quick.exact] for each in expected))
    own = rng.permutation(len(rows))[:20]
    truth = Ranking.of(rows[own], rows, metric=metric)
    for name, groups in ((None, np.arange(len(rows))), ("near", columns["near"])):
        assert_same(index.search_like(own, 7, group_by=name), best_of_groups(truth, groups, 7, without=own))


@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), groups=st.sampled_from([1, 3, 40, 2000]), k=st.sampled_from([1, 2, 5, 33]))
def test_groups_span_segments_and_pending_rows(tmp_path_factory, seed, groups, k):
    random = np.random.default_rng(seed)
    # Few distinct values, so that rows tie and have copies.
    rows, queries = random.integers(0, 6, (2700, 2)).astype(np.float32), random.integers(0, 6, (9, 2))
    numbers = random.integers(groups, size=len(rows))
    names = pa.array([f"doc {number}" if number else None for number in numbers], pa.string())
    path = tmp_path_factory.mktemp("groups") / "rows.idx"
    engine.build(path, rows[:500], attributes={"doc": names[:500]}).close()
    with engine.open(path, writable=True) as index:
        for start, stop in ((500, 2600), (2600, 2690), (2690, 2700)):
            index.add(rows[start:stop], attributes={"doc": names[start:stop]})
            index.delete(random.integers(stop, size=30))
            live = np.array(index.select()["id"])
            truth = Ranking.of(queries, rows[live], live)
            assert_same(index.search(queries, k, group_by="doc"), best_of_groups(truth, numbers, k))
        odd = truth.among(live[live % 2 == 1])
        found = index.search(queries, k, group_by="DOC", where="id % 2 = $rest", params={"rest": 1})
        assert_same(found, best_of_groups(odd, numbers, k))
        truth = Ranking.of(rows[live[-3:]], rows[live], live)
        like = index.search_like(live[-3:], k, group_by="doc")
        assert_same(like, best_of_groups(truth, numbers, k, without=live[-3:]))


@pytest.mark.parametrize(
    "values",
    [
        [0.0, -0.0, None, float("nan"), 1.5],
        [True, True, None, None, False],
        [2**62, 2**62, None, None, 2**62 + 1],
        [date(2020, 1, 1)] * 2 + [None, None, date(2020, 1, 2)],
        pa.array([1, 1, None, None, 2], pa.timestamp("ns")),
        [Decimal("1.5"), Decimal("1.5"), None, None, Decimal("100.25")],
        [b"", b"", None, None, b"\0"],
        ["", "", None, None, "a"],
    ],
    ids=lambda values: str(values[-1]),
)
def test_equal_values_are_one_group_and_so_are_nulls(tmp_path, values):
    engine.build(tmp_path / "x.idx", [[0.0]], attributes={"g": values[:1]}).close()
    with engine.open(tmp_path / "x.idx", writable=True) as index:
        assert index.search([0.0], 5, group_by="g").counts == [1]
        index.add([[1.0], [2.0], [3.0], [4.0]], attributes={"g": values[1:]})
        assert index.search([0.0], 5, group_by="g").ids.tolist() == [[0, 2, 4, -1, -1]]


def test_rows_from_before_the_attribute_are_null(tmp_path):
    engine.build(tmp_path / "x.idx", [[0.0], [1.0]]).close()
    with engine.open(tmp_path / "x.idx", writable=True) as index:
        index.add([[2.0], [3.0]], attributes=[{}, {"g": "a"}])
        assert index.search([0.0], 3, group_by="g").ids.tolist() == [[0, 3, -1]]


def test_fewer_groups_than_k_still_prune_and_their_pages_count(build, rng):
    index = build(rng.random((20_000, 2)), attributes={"side": np.arange(20_000) % 3})
    plain, grouped = index.search([0.5, 0.5], 10), index.search([0.5, 0.5], 10, group_by="side")
    assert grouped.counts == [3] and grouped.io.leaf_pages < 10
    assert grouped.io.other_pages > plain.io.other_pages + 20_000 // index.info.block_size
    with pytest.raises(engine.InvalidInputError, match="alone reads"):
        index.search([0.5, 0.5], group_by="side", max_pages=3)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", r"one attribute \(tags\)"), (["tags"], "one attribute"), ("tags", "list")],
)
def test_what_cannot_group_is_named(build, name, message):
    with pytest.raises(engine.InvalidInputError, match=message):
        build([[0.0]], attributes={"tags": [["a"]]}).search([0.0], group_by=name)
