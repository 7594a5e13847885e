"""One writer and many readers, across handles, threads and processes."""

import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import engine
from engine.catalog import Store
from engine.formats import open_source
from tests.systems import posix_only


@contextmanager
def in_child(work):
    """Where there is no fork, a thread stands in."""
    if not hasattr(os, "fork"):
        with ThreadPoolExecutor(1) as pool:
            done = pool.submit(work)
            yield
            done.result()
        return
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    try:
        yield
        child.join(60)
        assert child.exitcode == 0
    finally:
        child.kill()


def test_a_reader_keeps_its_snapshot_through_compaction_and_overwrite(line, path):
    reader = engine.open(path)
    line.delete(where="year < 2050")
    line.compact()
    engine.build(path, np.eye(2), overwrite=True)
    assert reader.search([3.0], k=1).keys[0][0] == "k3"
    assert len(reader) == 100
    reader.refresh()
    assert reader.get([1]).tolist() == [[0, 1]]
    with pytest.raises(engine.InvalidInputError):
        line.add([[1.0]], keys=["a"])


@posix_only
def test_handles_follow_an_index_that_was_removed_and_built_again(line, path):
    line.delete([0])
    reader = engine.open(path)
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError):
        line.delete([1])
    engine.build(path, np.ones((5, 1), np.float32))
    assert line.delete([0]) == 1
    reader.refresh()
    assert len(reader) == 4


def test_a_refresh_with_nothing_new_keeps_the_snapshot(line, path):
    store = Store(path)
    snapshot = store.snapshot
    store.refresh()
    assert store.snapshot is snapshot
    line.delete([0])
    store.refresh()
    assert store.snapshot.parts[0].segment is snapshot.parts[0].segment


def test_a_transaction_belongs_to_its_thread(line, path):
    with ThreadPoolExecutor(1) as pool, line.transaction():
        line.delete([0])
        assert len(line) == 99
        assert pool.submit(len, line).result() == len(engine.open(path)) == 100
    assert len(engine.open(path)) == 99


def test_a_second_writer_waits_and_then_gives_up(line, path):
    impatient = Store(path, writable=True, timeout=0.05)

    def refused():
        with pytest.raises(engine.IndexBusyError, match="Another writer"):
            impatient.delete([1])

    with ThreadPoolExecutor(1) as pool:
        with line.transaction():
            line.delete([0])
            refused()
            with in_child(refused):
                patient = pool.submit(line.delete, [0, 1])
        assert patient.result() == 1


def test_ctrl_c_ends_a_wait_for_the_lock(line, path):
    patient = engine.open(path, writable=True, timeout=60)
    # A shell starts a background job with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with line.transaction(), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            patient.delete([0])
    finally:
        signal.signal(signal.SIGINT, before)
    assert patient.delete([0]) == 1


def test_closed_and_read_only_handles(line, path):
    with pytest.raises(engine.ReadOnlyIndexError):
        engine.open(path).delete([0])
    with pytest.raises(engine.ClosedIndexError), line.transaction():
        line.delete([0])
        line.close()
    with pytest.raises(engine.ClosedIndexError):
        line.refresh()
    assert len(engine.open(path)) == 100


@posix_only
def test_a_handle_works_on_both_sides_of_a_fork(line):
    line.delete(where="year = 2000")

    def work():
        assert line.delete(where="year < 2003") == 2

    with in_child(work):
        line.delete([50])
    line.refresh()
    assert len(line) == 96


@posix_only
def test_a_child_forked_inside_a_transaction_cannot_commit_it(line, path):
    child = -1
    try:
        with line.transaction():
            line.delete([0])
            if child := os.fork():
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
                assert len(engine.open(path)) == 100
    except engine.EngineError:
        if not child:
            os._exit(7)
        raise
    finally:
        if not child:
            os._exit(0)
    assert len(engine.open(path)) == 99


def test_readers_see_whole_commits_while_writers_race(path, tiny_limits):
    """Each commit adds a row and its negative, so every snapshot sums to zero."""
    engine.build(path, np.array([[1.0], [-1.0]]))
    shared, done = Store(path, writable=True, timeout=60), threading.Event()

    def write():
        for value in range(1, 41):
            with shared.transaction():
                shared.add(open_source([[float(value)]]))
                shared.add(open_source([[-float(value)]]))

    def read():
        rounds = 0
        while not done.is_set() or not rounds:
            shared.refresh()
            for snapshot in (shared.snapshot, Store(path).snapshot):
                assert snapshot.get(range(snapshot.rows)).sum() == 0
            assert engine.verify(path).problems == []
            rounds += 1

    write()
    with in_child(write), in_child(write), ThreadPoolExecutor(3) as pool:
        reader = pool.submit(read)
        try:
            for writer in [pool.submit(write), pool.submit(write)]:
                writer.result()
        finally:
            done.set()
        reader.result()
    assert len(engine.open(path)) == 2 + 5 * 80


@posix_only
def test_a_read_only_folder(line, path, monkeypatch):
    line.delete([0])
    copy = path.with_name("copy")
    shutil.copytree(path, copy, ignore=shutil.ignore_patterns("*-lock"))
    names = sorted(os.listdir(copy))
    copy.chmod(0o555)
    if os.access(copy, os.W_OK):
        # Permissions do not bind root.
        monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    assert engine.open(copy).search([0.0], k=1, where="year > 0").ids.tolist() == [[1]]
    assert engine.verify(copy).ok
    with pytest.raises(PermissionError):
        engine.open(copy, writable=True)
    assert sorted(os.listdir(copy)) == names
    copy.chmod(0o755)


@posix_only
def test_a_writer_notices_files_that_were_replaced_by_hand(line, path):
    for victim, name in enumerate(["catalog.mdb", "catalog.mdb-lock"]):
        line.delete([50 + victim])
        line.delete([60 + victim])
        os.replace(shutil.copy(path / name, path.with_name("copy")), path / name)
        line.delete([victim])
        with in_child(lambda victim=victim: engine.open(path, writable=True).delete([70 + victim])):
            pass
        assert len(engine.open(path)) == 96 - 4 * victim


@pytest.mark.parametrize("rows_afterwards", [0, 3000])
@posix_only
def test_a_transaction_leaves_alone_an_index_that_took_its_path(tmp_path, path, rows_afterwards):
    engine.build(path, np.eye(3)).close()
    engine.build(tmp_path / "other", np.ones((7, 3))).close()
    with engine.open(path, writable=True) as index:
        index.add(np.eye(3))
        with pytest.raises(engine.IndexBusyError, match="replaced"), index.transaction():
            index.add(np.eye(3))
            path.rename(tmp_path / "old")
            (tmp_path / "other").rename(path)
            if rows_afterwards:
                index.add(np.zeros((rows_afterwards, 3)))
    for folder, rows in ((path, 7), (tmp_path / "old", 6)):
        assert engine.verify(folder).problems == []
        assert len(engine.open(folder)) == rows


def test_waits_and_merges_are_logged(line, path, caplog):
    with caplog.at_level("INFO", "engine"):
        with line.transaction(), pytest.raises(engine.IndexBusyError):
            line.delete([0])
            Store(path, writable=True, timeout=0.01).delete([1])
        line.compact()
    waited, merging, merged = (text for text in caplog.messages if not text.startswith("Compiling"))
    assert waited == f"Waiting for another writer of {path}"
    assert f"99 rows of {path}" in merging and next(path.glob("*.segment")).name in merged
