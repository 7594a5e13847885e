"""Indexes that released code wrote still open, whole. Never regenerate one to make a test pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import engine
from engine.catalog import merging
from engine.settings import FORMAT_VERSION, METRICS, STORED_TYPES, TREES
from engine.sketch.model import SKETCHES
from engine.trees.nodes import IDENTICAL, LINK, entries_of
from tests.checks import Audit, assert_same
from tools.freeze_format import freeze

HERE = Path(__file__).parent
FROZEN = sorted(path.with_suffix("") for path in HERE.glob("format*/*.arrow"))


def expected_of(path):
    """The live rows' ids, their vectors, their key and attributes, and the options of the build."""
    table = pa.ipc.open_file(path.with_suffix(".arrow")).read_all()
    lists = table["vector"].combine_chunks()
    vectors = lists.flatten().to_numpy().reshape(-1, lists.type.list_size)
    columns = table.drop_columns(["id", "vector"])
    return table["id"].to_numpy(), vectors, columns, json.loads(table.schema.metadata[b"info"])


def assert_holds(index, ids, vectors, columns):
    assert len(index) == len(ids)
    assert sorted(each for chunk in index.chunks() for each in chunk.ids) == sorted(ids)
    found = index.get(ids)
    assert (found.dtype, found.shape, found.tobytes()) == (vectors.dtype, vectors.shape, vectors.tobytes())
    assert index.info.has_keys == ("key" in columns.column_names)
    if index.info.has_keys:
        assert_array_equal(index.ids_of(columns["key"]), ids)
        assert index.keys_of(ids).tolist() == columns["key"].to_pylist()
        columns = columns.drop_columns("key")
    assert list(index.info.attributes) == columns.column_names
    if columns.num_columns:
        assert index.attributes(ids).equals(columns)


def assert_answers(index, ids, vectors, columns):
    audit = Audit(index, vectors, ids)
    audit.nearest()
    audit.radius()
    assert_array_equal(index.search(vectors, 1).distances[:, 0], audit.ranking(vectors).distances[:, 0])
    if "key" in columns.column_names:
        key_of = dict(zip(ids, columns["key"].to_pylist(), strict=True))
        every_row = index.search(vectors[0], len(ids))
        assert every_row.keys[0].tolist() == [key_of[each] for each in every_row.ids[0]]
    if "year" in columns.column_names:
        matching = audit.truth.among(ids[columns["year"].to_numpy() >= 2010])
        assert_same(index.search(audit.queries, 5, where="year >= 2010"), matching.nearest(5))


def assert_whole(path, ids, vectors, columns):
    assert engine.verify(path).problems == []
    with engine.open(path) as index:
        assert_holds(index, ids, vectors, columns)
        if len(ids):
            assert_answers(index, ids, vectors, columns)


@pytest.fixture(params=FROZEN, ids=lambda path: f"{path.parent.name}/{path.name}")
def frozen(request, tmp_path):
    """A copy, since even a reader leaves a lock file."""
    return shutil.copytree(request.param, tmp_path / "copy"), *expected_of(request.param)


def test_a_frozen_index_is_whole(frozen):
    path, ids, vectors, columns, options = frozen
    assert_whole(path, ids, vectors, columns)
    with engine.open(path) as index:
        info = json.loads(json.dumps(index.info.to_dict()))
    assert {name: info[name] for name in options} == options


def test_a_frozen_index_can_be_changed(frozen):
    path, ids, vectors, columns, _ = frozen
    row = (1 + np.eye(1, vectors.shape[1])).astype(vectors.dtype)
    keys = ["new"] if "key" in columns.column_names else None
    with engine.open(path, writable=True) as index:
        (new_id,) = index.add(row, keys=keys)
        assert new_id > ids.max(initial=-1)
        assert index.delete(ids[:3]) == len(ids[:3])
    ids, vectors = np.append(ids[3:], new_id), np.concatenate([vectors[3:], row])
    columns = pa.concat_tables([columns[3:], pa.Table.from_pylist([{"key": "new"}], columns.schema)])
    for _ in ("as changed", "compacted"):
        assert engine.verify(path).problems == []
        with engine.open(path, writable=True) as index:
            assert_holds(index, ids, vectors, columns)
            audit = Audit(index, vectors, ids)
            assert_same(index.search(audit.queries, 7), audit.truth.nearest(7))
            index.compact()
    with engine.open(path) as index:
        formats = {
            index.info.format_version,
            *(part.segment.header.version for part in index.snapshot.stored),
        }
    assert formats == {FORMAT_VERSION}


@pytest.mark.parametrize("most_bytes", [1 << 18, 0])
@pytest.mark.parametrize("name", ["grid", "grid-changed", "plain-shells"])
def test_format_1_takes_updates_and_then_says_that_it_is_newer(tmp_path, monkeypatch, name, most_bytes):
    path = shutil.copytree(HERE / "format1" / name, tmp_path / "copy")
    ids, vectors, columns, _ = expected_of(HERE / "format1" / name)
    monkeypatch.setattr(merging, "MAX_EDIT_BYTES", most_bytes)
    years = columns["year"].to_numpy().copy() if "year" in columns.column_names else np.zeros(len(ids), int)
    years[::9] = 2050
    changed = slice(None, None, 9 if "year" in columns.column_names else 1)
    with engine.open(path, writable=True) as index:
        assert index.info.format_version == 1
        index.update(ids[changed], attributes={"year": years[changed]})
        assert {part.entry.format for part in index.snapshot.stored} == {1}
        index.backup(tmp_path / "backup")
    columns = pa.table(dict(zip(columns.column_names, columns.columns, strict=True)) | {"year": years})
    for folder in (path, tmp_path / "backup"):
        assert engine.open(folder).info.format_version == FORMAT_VERSION
        assert_whole(folder, ids, vectors, columns)


def features_of(index):
    info = index.info
    features = {info.metric, info.dtype.name, info.tree, info.sketch}
    flags = {"keys": info.has_keys, "attributes": info.attributes, "pending rows": info.pending_rows}
    features |= {name for name, flag in (flags | {"several segments": info.segments > 1}).items() if flag}
    for part in index.snapshot.stored:
        header = part.segment.header
        flags = {
            "origins": header.origins,
            "residual planes": part.segment.view.array("planes")["is_residual"].any(),
            "no rotation": header.shape.planes and not header.shape.rotated_axes,
            "clamping": header.shape.is_clamped,
            "padding": header.positions > header.rows,
            "child nodes": header.nodes > 1,
            "identical rows": (entries_of(part.segment.nodes())[..., LINK] == IDENTICAL).any(),
            "recent deletions": len(part.recent),
            "deletions on file": part.deletions is not None,
            "edits": part.edits.bytes,
            "sparse patch": any(patch.rows < part.positions for patch in part.entry.patches),
            "whole patch": any(patch.rows == part.positions for patch in part.entry.patches),
        }
        features |= {name for name, flag in flags.items() if flag}
    return features


def test_the_current_format_is_frozen_with_every_feature(tmp_path):
    released = HERE / f"format{FORMAT_VERSION}"
    folder = shutil.copytree(released, tmp_path / "copy") if released.exists() else freeze(tmp_path)
    features = set()
    for expected in folder.glob("*.arrow"):
        with engine.open(expected.with_suffix("")) as index:
            features |= features_of(index)
    assert features == {
        *(*METRICS, *STORED_TYPES, *TREES, *SKETCHES),
        *(
            "origins",
            "residual planes",
            "clamping",
            "padding",
            "child nodes",
            "identical rows",
            "keys",
            "attributes",
        ),
        *("pending rows", "several segments", "recent deletions", "deletions on file", "no rotation"),
        *("edits", "sparse patch", "whole patch"),
    }


def test_freezing_writes_true_indexes_once(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    folder = freeze(tmp_path)
    written = contents()
    assert not [path for path in written if path.name.endswith("-lock")]
    with pytest.raises(FileExistsError, match="frozen already"):
        freeze(tmp_path)
    assert contents() == written
    assert_whole(folder / "grid-changed", *expected_of(folder / "grid-changed")[:3])
