import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import engine
from engine.catalog import entries
from engine.system import files
from tests.systems import posix_only
from tools.index_model import litter


def failing(error):
    yield np.ones((50, 3))
    raise error


def test_an_occupied_path_is_left_alone(tmp_path, path):
    engine.build(path, np.eye(3))
    with pytest.raises(FileExistsError, match="overwrite"):
        engine.build(path, np.eye(2))
    (path / "notes.txt").write_text("mine")
    for occupied in (path, path / "notes.txt", tmp_path):
        with pytest.raises(FileExistsError, match="never overwritten"):
            engine.build(occupied, np.eye(2), overwrite=True)
    with engine.open(path, writable=True) as index:
        index.delete([0])
        index.compact()
        assert len(index) == 2
    assert (path / "notes.txt").read_text() == "mine"


def test_paths_that_hold_no_index(tmp_path, path):
    for use in (engine.open, engine.verify, lambda path: engine.build(path / "below", np.eye(2))):
        with pytest.raises(FileNotFoundError):
            use(path)
    path.write_text("text")
    for other in (tmp_path, path):
        with pytest.raises(engine.NotAnIndexError):
            engine.open(other)
        assert not engine.verify(other).ok
    assert os.listdir(tmp_path) == [path.name]


def test_a_newer_format_is_refused(path, monkeypatch):
    engine.build(path, np.eye(3))
    monkeypatch.setattr(entries, "FORMAT_VERSION", 0)
    with pytest.raises(engine.FormatVersionError, match="Upgrade"):
        engine.open(path)


def test_info_gives_the_format_on_disk(path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(entries, "FORMAT_VERSION", 0)
        engine.build(path, np.eye(3))
    with engine.open(path, writable=True) as index:
        assert index.info.format_version == 0
        index.delete([])
        index.add(np.ones(3))
        assert index.info.format_version == engine.open(path).info.format_version == 0
        index.compact()
        assert index.info.format_version == engine.open(path).info.format_version == entries.FORMAT_VERSION


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, FileNotFoundError])
def test_an_input_that_raises_leaves_nothing(tmp_path, path, error):
    with pytest.raises(error):
        engine.build(path, failing(error))
    assert os.listdir(tmp_path) == []
    engine.build(path, np.eye(3))
    with pytest.raises(error):
        engine.build(path, failing(error), overwrite=True)
    assert len(engine.open(path)) == 3
    assert litter(path) == []


@pytest.mark.parametrize("labels", [{"ids": [4, 5, 4]}, {"keys": ["a", "b", "a"]}])
def test_repeated_names_are_refused(tmp_path, path, labels):
    with pytest.raises(engine.InvalidInputError, match=r"4|'a'"):
        engine.build(path, np.eye(3), **labels)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("exists", [False, True])
@posix_only
def test_the_next_build_clears_up_after_a_killed_one(tmp_path, path, exists):
    if exists:
        path.mkdir()
    if not (child := os.fork()):
        files.sync_directory = lambda path: os.kill(os.getpid(), signal.SIGKILL)
        try:
            engine.build(path, np.eye(3))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert path.exists() == exists
    assert list(tmp_path.rglob("*.segment"))
    assert len(engine.build(path, np.eye(2))) == 2
    assert os.listdir(tmp_path) == [path.name]
    assert litter(path) == []


@posix_only
def test_a_link_to_an_index_stays_a_link(tmp_path, path):
    engine.build(path, np.eye(3))
    (tmp_path / "link").symlink_to(path)
    engine.build(tmp_path / "link", np.eye(2), overwrite=True)
    assert (tmp_path / "link").is_symlink()
    assert len(engine.open(path)) == 2


def test_opening_and_changing_plain_rows_imports_no_table_library(tmp_path, path):
    engine.build(path, np.eye(3))
    engine.build(tmp_path / "keyed", np.eye(3), keys=["a", "b", "c"])
    with engine.open(tmp_path / "keyed", writable=True) as index:
        index.add(np.ones(3), keys=["d"])
    script = (
        "import sys, engine; assert len(engine.open(sys.argv[2])) == 4;"
        "index = engine.open(sys.argv[1], writable=True); index.add([[1.0, 2, 3]]); index.delete([0]);"
        "print(*{'pyarrow', 'duckdb', 'pandas'} & set(sys.modules))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, path, tmp_path / "keyed"], capture_output=True, check=True
    )
    assert done.stdout.split() == []
