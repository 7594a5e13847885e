"""The directory of a sharded index, without a cluster."""

import os
import stat

import numpy as np
import pytest

import engine
from engine.distributed import folder
from engine.system import locks
from tests.systems import posix_only


def finish(build, rows):
    engine.build(build.scratch / "shard", np.eye(rows)).close()
    build.commit([folder.Shard(build.scratch / "shard", rows, 1)])


def make(path, rows, overwrite=False):
    with folder.new_build(path, overwrite) as build:
        finish(build, rows)


@pytest.mark.parametrize("before", ["nothing", "empty folder", "index"])
def test_one_of_two_machines_wins(tmp_path, monkeypatch, before):
    """As on NFS, the lock on a directory keeps nobody out."""
    path, try_lock = tmp_path / "rows.idx", locks._try_lock
    monkeypatch.setattr(locks, "_try_lock", lambda d: stat.S_ISDIR(os.fstat(d).st_mode) or try_lock(d))
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.01)
    if before == "index":
        make(path, 2)
    elif before == "empty folder":
        path.mkdir()
    with folder.new_build(path, True) as first:
        with pytest.raises(engine.IndexBusyError):
            make(path, 4, overwrite=True)
        finish(first, 3)
    assert engine.distributed.verify(path).ok and engine.distributed.info(path).rows == 3
    assert os.listdir(tmp_path) == [path.name] and len(os.listdir(path)) == 2


def test_shards_that_lost_their_manifest_stay_until_they_are_replaced(tmp_path):
    make(tmp_path, 2)
    (shard,) = folder.shard_paths(tmp_path)
    (tmp_path / folder.MANIFEST).unlink()
    with pytest.raises(FileExistsError):
        make(tmp_path, 3)
    with pytest.raises(KeyError), folder.new_build(tmp_path, True):
        raise KeyError
    assert len(engine.open(shard)) == 2
    make(tmp_path, 3, overwrite=True)
    assert not shard.exists()


@posix_only
def test_new_shards_are_as_private_as_the_old(tmp_path):
    make(tmp_path, 2)
    (tmp_path / folder.MANIFEST).chmod(0o600)
    make(tmp_path, 3, overwrite=True)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}
