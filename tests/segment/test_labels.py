"""Top-level clusters, given to a build as labels and read back out."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import engine
from tests.checks import Audit
from tests.test_plots import ByFirstColumn

RELEASED = Path(__file__).parents[1] / "released" / "format1"


def as_dict(index):
    table = index.clusters()
    assert table.column_names == ["id", "cluster"]
    ids = table["id"].to_pylist()
    assert ids == sorted(ids) and len(ids) == len(index)
    return dict(zip(ids, table["cluster"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    ("count", "columns", "options"),
    [(1, 3, {}), (5, 24, {}), (16, 3, {"sketches": False}), (300, 24, {"memory": "1MB"})],
)
def test_labels_come_back_as_given(build, rng, tree, count, columns, options):
    values = np.append(rng.integers(-(2**63), 2**63, count - 1), -1)
    labels, rows = rng.choice(values, 6000), rng.random((6000, columns))
    labels[::2] = -1
    index = build(rows, tree=tree, clustering=labels, **options)
    assert as_dict(index) == dict(enumerate(labels.tolist()))
    assert index.info.clustering == "labels"
    Audit(index, rows).nearest()
    assert engine.verify(index.path).problems == []


def test_labels_follow_the_inputs_rows_whatever_their_ids(build, rng):
    rows, ids, labels = rng.random((500, 3)), rng.permutation(10**6)[:500], rng.integers(4, size=500)
    rows[::7, 0] = np.nan
    index = build(iter(np.split(rows, 5)), ids=ids, missing="drop", clustering=labels.tolist())
    kept = ~np.isnan(rows[:, 0])
    assert as_dict(index) == dict(zip(ids[kept].tolist(), labels[kept].tolist(), strict=True))


def test_labels_outlast_changes_and_merges(build, rng):
    rows, labels = rng.random((20_000, 3)), rng.choice([7, -3, 90], 20_000)
    expected = dict(enumerate(labels.tolist()))
    with engine.open(build(rows, clustering=labels).path, writable=True) as index:
        expected |= dict.fromkeys(index.add(rng.random((3000, 3))).tolist())
        expected |= dict.fromkeys(index.upsert(rng.random((2, 3)), ids=[5, 30_000]).tolist())
        index.delete(range(100, 200))
        expected = {row: label for row, label in expected.items() if not 100 <= row < 200}
        assert (index.info.segments, index.info.pending_rows) == (2, 2)
        assert as_dict(index) == expected
        index.compact()
        assert as_dict(index) == expected
        index.delete([row for row, label in expected.items() if label is not None])
        index.compact()
        assert set(as_dict(index).values()) == {None}


def test_each_segment_numbers_its_own_clusters(build, rng):
    index = build(rng.random((12_000, 4)), clustering="kmeans", sketches=False, block_size=512)
    with engine.open(index.path, writable=True) as index:
        index.add(rng.random((2500, 4)))
        index.add(rng.random((1, 4)))
        found = list(as_dict(index).values())
    first, second = set(found[:12_000]), set(found[12_000:-1])
    assert first == set(range(16)) and second == set(range(16, 16 + len(second))) and found[-1] is None


def test_a_clusterers_clusters_come_back(build, rng):
    labels, rows = rng.integers(20, size=5000), rng.random((5000, 3))
    rows[:, 0] += 10 * labels
    assert_array_equal(build(rows, clustering=ByFirstColumn()).clusters()["cluster"], labels)


@pytest.mark.parametrize("rows", [0, 30_000])
def test_without_a_top_level_no_row_is_in_a_cluster(build, rng, rows):
    table = build(rng.random((rows, 8)), memory="1MB").clusters()
    assert table["cluster"].null_count == len(table) == rows


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.arrow")))
def test_format_1_has_clusters_too(name, tmp_path):
    with engine.open(shutil.copytree(RELEASED / name, tmp_path / "copy")) as index:
        found, info = list(as_dict(index).values()), index.info
    assert found.count(None) == (info.pending_rows if info.clustering else info.rows)
    if name == "plain":
        assert len(set(found)) > 1


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ([0] * 9, "9 labels, but the input has.* 10 rows"),
        ([0] * 11, "11 labels, but the input has 10 rows"),
        ([0.5] * 10, "whole number"),
        ([np.nan] * 10, "whole number"),
        (["a"] * 10, "whole number"),
        (np.full(10, 2**63, np.uint64), "whole number"),
        ([[0]] * 10, "flat"),
        (np.arange(70_000), "the most is 65,536"),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_bad_labels_are_refused(tmp_path, labels, complaint, streamed):
    rows = np.ones((10, 2))
    with pytest.raises(engine.InvalidInputError, match=complaint):
        engine.build(tmp_path / "rows.idx", iter([rows]) if streamed else rows, clustering=labels)
    assert not list(tmp_path.iterdir())
