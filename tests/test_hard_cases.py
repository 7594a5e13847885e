"""Kinds of fault that users have met in other engines. Killed writers are in catalog/test_failures.py."""

import functools
import multiprocessing
import os
import shutil
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import engine
from engine.segment import assembly, layout, reader, writer
from tests.checks import STRATEGIES, Audit, assert_same, joined
from tests.oracle import Ranking
from tests.samples import clusters

INF = np.inf


@pytest.fixture
def build(build, tree):
    return functools.partial(build, tree=tree)


@pytest.fixture(params=[(0, 0), (3000, 3), (3000, 40)], ids=["as given", "grid", "principal"])
def crowded(request, build, rng):
    """Build the rows as given, or with zero columns added and among many others that lie farther off.

    Returns the index, and a function that gives queries the same columns.
    """
    others, columns = request.param

    def widen(rows):
        rows = np.asarray(rows)
        return np.pad(rows, [(0, 0), (0, max(columns - rows.shape[1], 0))])

    def crowded(rows, **options):
        rows = widen(rows)
        crowd = rows.max() + 10 + np.abs(clusters(rng, others, rows.shape[1]))
        return build(np.vstack([rows, crowd.astype(rows.dtype)]), **options), widen

    return crowded


@pytest.mark.parametrize("copies", [1, 1000])
def test_float32_rows_with_a_large_offset(crowded, copies):
    index, widen = crowded(np.array([[10001], [10000.5], [10000.25]], np.float32))
    queries = widen(np.full((copies, 1), 10000, np.float32))
    assert_same(index.search(queries, 3), ([[0.25, 0.5, 1]] * copies, [[2, 1, 0]] * copies))


def test_float64_rows_that_float32_cannot_tell_apart(crowded):
    index, widen = crowded([[5000000.1], [5000000.2]])
    assert index.search(widen([[5000000.19]]), 2).ids.tolist() == [[1, 0]]


def test_ties_go_by_id(crowded):
    index, widen = crowded([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    for strategy in STRATEGIES:
        for k in range(1, 5):
            assert index.search(widen([[0, 0]]), k, strategy=strategy).ids.tolist() == [list(range(k))]


@pytest.mark.parametrize("columns", [1, 20])
def test_a_hundred_thousand_copies(build, columns):
    index = build(np.repeat(np.array([[1] * columns, [2] * columns], np.float32), 100_000, axis=0))
    result = index.search([2] * columns, 2)
    assert_same(result, ([[0, 0]], [[100_000, 100_001]]))
    assert result.io.retrieval_percentage < 2 and result.io.pages < 40


def test_near_duplicates_of_low_rank(build, rng):
    rows = rng.normal(size=(5000, 32)) @ rng.normal(size=(32, 128))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    moves = rng.normal(size=rows.shape)
    rows = np.vstack([rows, rows + 1e-4 * moves / np.linalg.norm(moves, axis=1, keepdims=True)])
    left, right, _ = joined(build(rows.astype(np.float32)).join(1.001e-4))
    assert_array_equal((left, right), (np.arange(5000), np.arange(5000, 10_000)))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("value", [np.nan, INF, -INF])
def test_values_that_are_not_finite(build, tmp_path, value, dtype):
    rows = np.array([[0, 1], [2, value], [4, 5]], dtype)
    with pytest.raises(engine.InvalidInputError, match=r"row 1\b"):
        build(rows)
    assert not list(tmp_path.iterdir())
    index = build(rows[::2])
    for ask in (index.search, index.search_radius, index.count_radius):
        with pytest.raises(engine.InvalidInputError, match=r"row 1\b"):
            ask(rows, 1)
        with pytest.raises(engine.InvalidInputError, match=r"row 0\b"):
            ask(rows[1], 1)
    assert index.search(rows[2], 1).ids.tolist() == [[1]]


def read_only(rows):
    return np.frombuffer(rows.tobytes(), rows.dtype).reshape(rows.shape)


def unaligned(rows):
    return np.frombuffer(b" " + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "strided": lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
    "backwards": lambda rows: rows[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda rows: rows.astype(rows.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_of_array(build, rng, name):
    rows = clusters(rng, 500, 20).astype(np.float32)
    given, (gaps, ids) = LAYOUTS[name](rows), Ranking.of(rows[:9], rows).nearest(3)
    index = build(given)
    assert_same(index.search(given[:9], 3), (gaps, ids))
    assert_same(index.search(given[0], 3), (gaps[:1], ids[:1]))
    assert_array_equal(index.count_radius(given[:9], gaps[:, -1]), 3)


def test_too_few_rows_none_and_no_queries(build):
    two, empty = build([[0.0], [3.0]]), build(np.empty((0, 1)))
    result = two.search([1], 4)
    assert_same(result, ([[1, 2, INF, INF]], [[0, 1, -1, -1]]))
    assert result.counts.tolist() == [2]
    assert_same(empty.search([1], 2), ([[INF, INF]], [[-1, -1]]))
    assert empty.search_radius([1], INF).counts.tolist() == empty.count_radius([1], INF).tolist() == [0]
    assert list(empty.nearest([1])) == list(empty.join(1)) == list(two.join(9, empty)) == []
    assert empty.knn_graph(2).ids.shape == (0, 2)
    for index in (two, empty):
        assert [each.shape for each in index.search(np.empty((0, 1)), 4)] == [(0, 4)] * 2
        assert (
            len(index.search_radius(np.empty((0, 1)), 1)) == len(index.count_radius(np.empty((0, 1)), 1)) == 0
        )


@pytest.mark.parametrize("columns", [3, 40])
def test_k_is_every_row(build, rng, columns):
    rows = clusters(rng, 5000, columns)
    assert_same(build(rows).search(rows[:3], 5000), Ranking.of(rows[:3], rows).nearest(5000))


def test_large_ids(build):
    ids = [7, 2**53 + 1, 2**63 - 2]
    index = build([[0.0], [1.0], [2.0]], ids=ids)
    assert index.search([0], 3).ids.tolist() == [ids] == [index.knn_graph(1).query_ids.tolist()]
    assert index.get(ids).tolist() == [[0], [1], [2]]
    assert index.search([0], 1, allow=[2**53, 2**53 + 1]).ids.tolist() == [[2**53 + 1]]
    assert index.info.bytes < 1 << 20


def test_cosine_of_a_right_angle(build):
    index = build([[1.0, 0], [0, 1]], metric="cosine")
    assert index.search([1, 0], 2).distances.tolist() == [[0, 1]]
    assert index.search_radius([1, 0], 1).distances.tolist() == [0, 1]
    assert index.count_radius([[1, 0]] * 2, [1, np.nextafter(1, 0)]).tolist() == [2, 1]
    assert list(index.nearest([1, 0])) == [(0, 0), (1, 1)]
    assert [each.tolist() for each in joined(index.join(1))] == [[0], [1], [1]]
    assert index.knn_graph(1).distances.tolist() == [[1], [1]]


def test_a_filter_that_allows_only_far_rows(crowded):
    index, widen = crowded(np.arange(1000.0)[:, None])
    assert index.search(widen([[0]]), 5, allow=range(990, len(index))).ids.tolist() == [list(range(990, 995))]


def test_a_filter_that_allows_fewer_than_k(crowded):
    index, widen = crowded([[5.0], [6], [9]])
    assert_same(index.search(widen([[5]]), 2, allow=[2, 2]), ([[4, INF]], [[2, -1]]))


@pytest.mark.parametrize("others", [0, 3000])
def test_haversine_is_not_flat(build, rng, others):
    south = rng.uniform((-80, -180), (-20, 180), size=(others, 2))
    index = build(np.vstack([[[60, 1.5], [61, 0], [0, 179.9]], south]), metric="haversine")
    result = index.search([[60, 0], [0, -179.9]], 1)
    assert result.ids.tolist() == [[0], [2]]
    assert_allclose(result.distances, [[83.39], [22.24]], atol=0.005)
    for swapped in (lambda: index.search([105, 20]), lambda: build([[105, 20]], metric="haversine")):
        with pytest.raises(engine.InvalidInputError, match="swapped"):
            swapped()


@pytest.mark.parametrize("columns", [2, 20])
def test_counting_fifty_thousand_copies(build, columns):
    rows = np.ones((50_000, columns), np.float32)
    index = build(rows)
    tracemalloc.start()
    try:
        counts = index.count_radius(rows, 0, threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(counts, 50_000)
    assert peak < 100e6  # the hits would take 40 GB


@pytest.mark.parametrize("columns", [2, 20])
def test_a_graph_over_duplicates(build, columns):
    graph = build(np.repeat(np.eye(2, columns), 700, axis=0)).knn_graph(3)
    assert not graph.distances.any()
    expected = [
        [other for other in range(row // 700 * 700, row // 700 * 700 + 4) if other != row][:3]
        for row in range(1400)
    ]
    assert graph.ids.tolist() == expected


@pytest.mark.parametrize("columns", [3, 40])
def test_a_damaged_file_never_gives_a_wrong_answer(build, rng, tmp_path, columns):
    rows = clusters(rng, 600, columns)
    original, truth, refused = build(rows).path, Ranking.of(rows[:2], rows).nearest(600), 0
    for name in sorted(os.listdir(original)):
        if not (original / name).is_file():
            continue
        content = (original / name).read_bytes()
        spoiled = [b"", content[: len(content) // 2]]
        for at in rng.integers(len(content), size=16) if content else ():
            spoiled.append(content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :])
        for number, each in enumerate(spoiled):
            copy = shutil.copytree(original, tmp_path / f"{name}-{number}")
            (copy / name).write_bytes(each)
            try:
                with engine.open(copy) as index:
                    assert_same(index.search(rows[:2], 600), truth)
            except engine.CorruptIndexError:
                refused += 1
                assert not engine.verify(copy).ok
    assert refused >= 8


def test_a_reader_outlives_a_rebuild(build, rng):
    rows = clusters(rng, 10_000, 20)
    index = build(rows)
    engine.build(index.path, rows[:10], overwrite=True).close()
    Audit(index, rows).nearest()
    index.refresh()
    assert len(index) == 10


@pytest.mark.parametrize("columns", [3, 160])
def test_rows_beyond_byte_two_to_the_32(build, monkeypatch, rng, columns):
    """A hole of 4 GiB after the header pushes every other region that far out, in a sparse file."""
    regions_of = layout.regions_of

    def with_hole(header):
        regions, hole = regions_of(header), 2**32 // header.block_size
        for name in (*layout.REGIONS, "runs"):
            setattr(regions, name, getattr(regions, name) + hole)
        regions.end = regions.checksums + -(-4 * regions.checksums // header.block_size)
        return regions

    for module in (layout, assembly, reader, writer):
        monkeypatch.setattr(module, "regions_of", with_hole)
    rows = clusters(rng, 3000, columns)
    index = build(rows)
    segment = index.snapshot.parts[0].segment
    with open(segment.path, "rb") as file:
        file.seek(2**32)
        assert rows[1234].tobytes() in file.read()
    assert_same(index.search(rows[1234], 1), ([[0]], [[1234]]))
    Audit(index, rows).everything()
    assert index.get([1234]).tobytes() == rows[1234].tobytes()


def test_an_index_pickled_to_a_spawned_worker(audits, tree):
    audit = audits("fine", tree)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(audit.index.search, audit.queries, 5).result()
    assert_same(result, audit.truth.nearest(5))
