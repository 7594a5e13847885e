"""A metric that the user gives. search/test_exactness.py holds one to the oracle in every kind of query."""

import ctypes
import math
import pickle

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import engine
from engine import InvalidInputError
from tests.samples import clusters

ROWS = clusters(np.random.default_rng(0), 3000, 4)
TRAP = 77.0


def taxi(a, b):
    total = 0.0
    for j in range(len(a)):
        if a[j] == TRAP:
            raise KeyError("a trap")
        total += abs(a[j] - b[j])
    return math.nan if a[0] == -TRAP else total


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return engine.build(tmp_path_factory.mktemp("function") / "rows.idx", ROWS, metric=taxi, tree="vptree")


def assert_nearest(index, queries, distances):
    result = index.search(queries, 5)
    assert_allclose(result.distances, np.sort(distances)[:, :5], rtol=1e-6)
    assert_allclose(np.take_along_axis(distances, result.ids, axis=1), result.distances, rtol=1e-6)


def test_a_plain_function_is_searched_with_few_calls(built):
    for index in (built, pickle.loads(pickle.dumps(built))):
        assert_nearest(index, ROWS[:50] + 0.1, cdist(ROWS[:50] + 0.1, ROWS, "cityblock"))
    assert (built.info.metric, built.info.tree) == ("function", "vptree")
    assert built.explain(ROWS[0] + 0.1).distances < len(ROWS) / 20


def test_explain_counts_every_call(build):
    calls = []
    count = ctypes.CFUNCTYPE(None)(lambda: calls.append(1))

    def counted(a, b):
        count()
        return max(abs(a[0] - b[0]), abs(a[1] - b[1]))

    index = build(ROWS, metric=counted, tree="vptree")
    calls.clear()
    found = index.explain(ROWS[0] + 0.1)
    assert found.distances == len(calls) > 10 and f"distances computed: {len(calls)}" in str(found)


def test_a_function_on_the_stored_type_gets_copies_that_it_may_change(build, rng):
    def differing_bits(a, b):
        bits = 0
        for j in range(len(a)):
            a[j] ^= b[j]
            while a[j]:
                a[j], bits = a[j] & a[j] - 1, bits + 1
        return bits

    rows = rng.integers(256, size=(500, 3), dtype=np.uint8)
    index = build(rows, metric=numba.njit("int64(uint8[:], uint8[:])")(differing_bits), tree="vptree")
    assert_nearest(index, rows[:9], np.bitwise_count(rows[:9, None] ^ rows).sum(axis=2))
    with pytest.raises(InvalidInputError, match="only values of the stored type"):
        index.search([0.5, 1, 2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: cdist(a, b), "Numba cannot compile"),
        (lambda a, b: a[0] - b[0], r"returned -[\d.]+, which is no distance"),
        (lambda a, b: abs(a[9] - b[9]), "raised IndexError"),
        (
            lambda a, b: (a[0] - b[0]) ** 2,
            r"triangle inequality, with \S+ from row \d+ to row \d+, .* row \d+",
        ),
        (lambda a, b: max(a[0] - b[0], 2 * (b[0] - a[0])), r"not symmetric, with \S+ from row 0 to row 1"),
        (lambda a, b: abs(a[0] - b[0]) + 1, "row 0 is 1.0 from itself"),
        # Only near rows show this, and the first few are far apart.
        (lambda a, b: abs(a[0] - b[0]) * (abs(a[0] - b[0]) > 1e-4), "triangle inequality, .* row with id"),
    ],
    ids=["Python", "negative", "raises", "squared", "lopsided", "never zero", "near rows"],
)
def test_a_function_that_is_no_metric_is_refused(tmp_path, function, message):
    with pytest.raises(InvalidInputError, match=message):
        engine.build(tmp_path / "rows.idx", ROWS, metric=function, tree="vptree")
    assert not list(tmp_path.iterdir())


def test_a_failure_on_a_later_row_or_query_loses_nothing(built):
    with engine.open(built.path, writable=True, metric=taxi) as index:
        for value, message in ((TRAP, "raised KeyError"), (-TRAP, "returned nan")):
            rows = np.vstack([ROWS[:500], [[value, 1, 2, 3]]])
            for call in (index.add, index.search, lambda rows: index.count_radius(rows, 1, threads=2)):
                with pytest.raises(InvalidInputError, match=rf"{message}.* the rows \[ ?{value:.0f}\."):
                    call(rows)
        assert len(index) == len(ROWS)
        assert_nearest(index, ROWS[:5], cdist(ROWS[:5], ROWS, "cityblock"))


def test_without_the_function_rows_are_read_but_never_measured(built):
    assert engine.verify(built.path).ok
    assert not any(b"taxi" in file.read_bytes() for file in built.path.iterdir())
    with engine.open(built.path, writable=True) as index:
        assert_array_equal(index.get(np.arange(len(ROWS))), ROWS)
        assert sum(len(chunk.ids) for chunk in index.chunks()) == len(ROWS)
        for call in (
            index.search,
            index.add,
            index.nearest,
            lambda _: index.join(1),
            lambda _: index.knn_graph(1),
        ):
            with pytest.raises(InvalidInputError, match="metric=function"):
                call(ROWS[:1])


def other(a, b):
    return abs(a[0] - b[0])


def test_another_function_is_refused(built, build, tmp_path):
    with engine.create(tmp_path / "few.idx", 4, metric=taxi, tree="vptree") as few:
        for row in ROWS[:3]:
            few.add([row])
    for path in (built.path, few.path):
        with pytest.raises(InvalidInputError, match="not the function that the index was built with"):
            engine.open(path, metric=other)
    with pytest.raises(InvalidInputError, match="euclidean"):
        engine.open(build(ROWS).path, metric=other)
    with pytest.raises(InvalidInputError, match='tree="vptree"'):
        build(ROWS, metric=other)
