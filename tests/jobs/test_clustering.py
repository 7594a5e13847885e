"""Duplicates against SciPy's components, and DBSCAN against scikit-learn's, on the oracle's distances."""

import itertools

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree
from sklearn.cluster import DBSCAN

import engine
from engine.jobs import linking
from engine.planning.plan import Plan
from engine.search.task import DISTANCES, RUN_ROWS
from engine.settings import METRIC_CODES
from tests import oracle
from tests.samples import KINDS, function_in, layout_for, metric_options, rows_of

NUMBERS = itertools.count()
STRUCTURES = [{}, {"tree": "vptree"}, {"sketches": False, "clustering": "kmeans"}]


def assert_jobs(index, ids, is_near, radius, min_samples, **options):
    """`is_near` is a dense or sparse matrix for the rows in order of id."""
    _, components = connected_components(is_near, directed=False)
    groups = ids[np.unique(components, return_index=True)[1]][components]
    found = index.duplicates(radius, **options)
    for ours, expected in ((found.ids, ids), (found.groups, groups), (found.keep, np.unique(groups))):
        assert_array_equal(ours, expected, strict=True)
    # Near rows are 1 apart, and the others 2 or absent.
    gaps = np.where(is_near, 1.0, 2.0) if isinstance(is_near, np.ndarray) else is_near
    if isinstance(gaps, np.ndarray):
        np.fill_diagonal(gaps, 0)
    found_ids, labels = index.dbscan(radius, min_samples, **options)
    assert_array_equal(found_ids, ids, strict=True)
    assert_array_equal(labels, DBSCAN(1, min_samples=min_samples, metric="precomputed").fit_predict(gaps))


@pytest.mark.parametrize("metric", METRIC_CODES)
@settings(max_examples=max(settings().max_examples // 25, 1), phases=[Phase.generate])
@given(seed=st.integers(0, 1 << 30))
def test_jobs_agree_with_scipy_and_scikit_learn(tmp_path_factory, metric, seed):
    # Choices come from the seed: with so few examples, Hypothesis's own would mostly be the simplest.
    random, count = np.random.default_rng([seed, METRIC_CODES.index(metric)]), 700
    kind, columns, structure = random.choice(KINDS), random.choice([2, 5, 40]), random.choice(STRUCTURES)
    neighbour, min_samples = random.choice([0, 1, 3, 12, 200]), random.choice([2, 3, 5, 14])
    changed, filtered = random.random(2) < 0.6
    rows = rows_of(kind, random, count, *layout_for(metric, columns, "float32"), metric)
    ids, is_member = np.sort(random.choice(10**6, count, replace=False)), np.ones(count, bool)
    options = structure | metric_options(metric, rows, random)
    options["scales"] = np.arange(1, columns + 1) if metric == "seuclidean" else None
    first, second, third = np.split(random.permutation(count), [565, 670] if changed else [count, count])
    path = tmp_path_factory.getbasetemp() / f"job-{next(NUMBERS)}"
    engine.build(path, rows[first], ids=ids[first], block_size=512, **options).close()
    index = engine.open(path, writable=True, metric=function_in(options))
    with index, pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.catalog.merging.MAX_PENDING_ROWS", 100)
        patch.setattr(linking, "_LEAST_ROUND", 100)
        if changed:
            for added in (second, third):
                index.add(rows[added], ids=ids[added])
            is_member[random.choice(count, 60)] = False
            index.delete(ids[~is_member])
            assert index.info.segments == 2 and index.info.pending_rows
        is_member &= (ids % 3 > 0) | (not filtered)
        info, members = index.info, rows[is_member]
        gaps = oracle.distances(info.metric, members, members, info.scales, info.metric_params)
        # A distance that occurs, so that pairs tie with it.
        radius = np.sort(gaps[random.integers(len(gaps))])[neighbour]
        where = "id % 3 > 0" if filtered else None
        assert_jobs(index, ids[is_member], gaps <= radius, radius, min_samples, where=where)


def test_every_level_of_the_cascade(audits, level, tree):
    index = audits(level, tree).index
    ids = np.arange(len(index))
    radius = np.quantile(index.search(index.get(ids[:100]), 5).distances[:, -1], 0.5)
    left, right, _ = map(np.concatenate, zip(*index.join(radius), strict=True))
    assert_jobs(index, ids, symmetric(left, right, len(ids)), radius, 5)


def symmetric(left, right, count):
    own = np.arange(count)
    ends = np.concatenate([left, right, own]), np.concatenate([right, left, own])
    return csr_matrix((np.ones(len(ends[0])), ends), (count, count))


@pytest.mark.filterwarnings("ignore:Precomputed sparse")
@pytest.mark.parametrize(("radius", "min_samples"), [(1, 3), (2, 6), (5, 30)])
def test_a_lattice_whose_steps_all_tie(build, rng, radius, min_samples):
    rows = rng.integers(0, 300, (30_000, 2)).astype(np.float32)
    left, right = cKDTree(rows).query_pairs(radius, output_type="ndarray").T
    assert_jobs(build(rows), np.arange(len(rows)), symmetric(left, right, len(rows)), radius, min_samples)


@pytest.mark.parametrize("columns", [3, 64])
@pytest.mark.parametrize(("noise", "share"), [(0, 1), (1e-3, 1), (1e-3, 4)])
def test_work_does_not_grow_with_the_square_of_a_group(build, rng, monkeypatch, columns, noise, share):
    """Two groups, since the largest never asks; and a filter that passes one row in `share`."""
    scanned, nearest = [], Plan.nearest

    def counting(*arguments):
        found = nearest(*arguments)
        scanned.append(found[2][:, [DISTANCES, RUN_ROWS] if noise else [DISTANCES]].sum())
        return found

    def work_for_a_row(size):
        rows = 10 * rng.normal(size=(2 * size + 320, columns))
        rows[: 2 * size] = rows[:2].repeat(size, axis=0) + noise * rng.normal(size=(2 * size, columns))
        index, where, kept = build(rows.astype(np.float32)), f"id % {share} = 0", size // share
        scanned.clear()
        assert_array_equal(index.duplicates(0.03, where).groups[: 2 * kept], np.repeat([0, size], kept))
        labels = np.repeat([0, 1, -1], [kept, kept, 320 // share])
        assert_array_equal(index.dbscan(0.03, where=where)[1], labels)
        return sum(scanned) / len(rows)

    monkeypatch.setattr(Plan, "nearest", counting)
    assert work_for_a_row(16_000) < 2 * work_for_a_row(4000)


@pytest.mark.parametrize("count", [0, 1])
def test_next_to_no_rows(build, count):
    index = build(np.ones((count, 2)))
    assert index.duplicates(1).keep.tolist() == [0] * count
    assert index.dbscan(1)[1].tolist() == [-1] * count
    assert index.dbscan(1, 1)[1].tolist() == [0] * count
    assert len(index.dbscan(1, 10**12, where="id > 5")[0]) == 0


def test_progress_is_reported_and_can_stop_a_job(build, rng):
    index, stages = build(rng.random((500, 2))), {}
    index.dbscan(0.04, progress=lambda stage, done, total: stages.update({stage: done <= total}))
    assert stages == {"counting": True, "linking": True, "finding borders": True}
    with pytest.raises(ZeroDivisionError):
        index.duplicates(0.1, progress=lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("job", "complaint"),
    [
        (lambda index: index.duplicates(-1), "radius"),
        (lambda index: index.duplicates([1, 2]), "radius"),
        (lambda index: index.duplicates(1, recall=2), "recall"),
        (lambda index: index.duplicates(1, where="nothing > 1"), "nothing"),
        (lambda index: index.dbscan(np.nan), "eps"),
        (lambda index: index.dbscan(1, 0), "min_samples"),
        (lambda index: index.dbscan(1, 2.5), "min_samples"),
        (lambda index: index.dbscan(1, threads=0), "threads"),
    ],
)
def test_bad_arguments(build, job, complaint):
    with pytest.raises(engine.InvalidInputError, match=complaint):
        job(build(np.ones((3, 2))))
