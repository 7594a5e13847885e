"""A backup is one commit, whole, and takes the place of nothing but another backup."""

import os
import shutil

import numpy as np
import pytest

import engine
from tests.catalog.test_concurrency import in_child
from tests.catalog.test_damage import flip
from tests.systems import posix_only
from tools.index_model import litter, rows_in
from tools.mutate_index import make_sample


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


@pytest.mark.parametrize("cache", [None, "1MB"])
def test_a_backup_is_the_handles_commit_though_its_files_are_gone(path, copy, cache):
    model = make_sample(path, 3, "ctree").model
    with engine.open(path, cache=cache) as reader, engine.open(path, writable=True) as writer:
        writer.delete(where="year < 2010")
        writer.compact()
        with writer.transaction():  # It neither waits for a writer nor sees its draft.
            writer.delete(where="true")
            reader.backup(copy)
            with engine.open(copy) as restored:
                assert restored.info.commit == reader.info.commit
                model.check(restored)
                writer.backup(copy)
                model.check(restored)
                assert restored.refresh()
                assert rows_in(restored.chunks()) == {
                    i: row for i, row in model.rows.items() if row.year >= 2010
                }
        reader.backup(copy)
    assert engine.verify(copy).problems == litter(copy) == []
    with engine.open(copy, writable=True) as restored:
        assert model.add(np.random.default_rng(0), 1)(restored).tolist() == [model.next_id - 1]
        model.check(restored)


def test_a_backup_replaces_nothing_else(line, path, copy, tmp_path):
    engine.build(tmp_path / "index", np.eye(2)).close()
    line.backup(copy)
    with engine.open(copy, writable=True) as restored:
        restored.delete([0])
    (tmp_path / "file").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    for target in (tmp_path / "index", copy, tmp_path / "file", tmp_path):
        with pytest.raises(FileExistsError):
            line.backup(target)
    for target in (path, path / "inside"):
        with pytest.raises(engine.InvalidInputError, match="into the index itself"):
            line.backup(target)
    with pytest.raises(engine.InvalidInputError, match="salvage"):
        engine.open(path, on_damage=print).backup(tmp_path / "new")
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_damage_does_not_replace_a_sound_backup(path, copy):
    engine.build(path, np.eye(3), keys=["a", "b", "c"]).close()
    with engine.open(path) as index:
        index.backup(copy)
        assert index.ids_of(["a"]).tolist() == [0]
        flip(min(path.glob("*.table")), 3)
        with pytest.raises(engine.CorruptIndexError, match="table"):
            index.backup(copy)
    assert engine.verify(copy).problems == litter(copy) == []


@posix_only
def test_a_backup_is_as_private_as_its_index(line, path, copy):
    for file in (path, *path.iterdir()):
        file.chmod(0o700 if file.is_dir() else 0o600)
    line.backup(copy)
    assert {file.stat().st_mode & 0o077 for file in (copy, *copy.iterdir())} == {0}
    shutil.rmtree(copy)
    copy.mkdir()
    line.backup(copy)
    assert len(engine.open(copy)) == 100 and sorted(os.listdir(path.parent)) == [copy.name, path.name]


def test_backups_are_whole_while_processes_update_and_compact(path, copy, tiny_limits):
    """Each commit moves an amount between two rows, and counts itself in a third."""
    engine.build(path, np.arange(40.0)[:, None], attributes={"amount": [0] * 40}).close()

    def write():
        with engine.open(path, writable=True, timeout=60) as index:
            for step in range(1, 19):
                with index.transaction():
                    ids = [step, step + 20, 0]
                    amounts = index.attributes(ids)["amount"].to_numpy() + np.array([step, -step, 1])
                    index.update(ids, attributes={"amount": amounts})
                    index.add([[0.5]], attributes={"amount": [0]})
                if step % 4 == 0:
                    index.compact()

    write()
    with engine.open(path) as reader, in_child(write), in_child(write):
        for _ in range(20):
            reader.refresh()
            reader.backup(copy)
            with engine.open(copy) as restored:
                amounts = restored.attributes(range(len(restored)))["amount"].to_pylist()
            assert sum(amounts) == amounts[0] == len(amounts) - 40
    assert engine.open(path).attributes([0, 7])["amount"].to_pylist() == [54, 21]
