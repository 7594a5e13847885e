"""A sound index in hard surroundings: few resources, few rights, containers, and files that stay."""

import errno
import gc
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import lmdb.verify
import numpy as np
import pytest

import engine
from engine.catalog import database, lmdb_file
from engine.system import files
from tests.systems import linux_only, posix_only
from tools.index_model import litter

ROOT = Path(engine.__path__[0]).parent


def python(code, *arguments, inside=()):
    command = [*inside, sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes)


def held_under(folder):
    """The files there that this process has open or mapped."""
    names = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    names += [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return sorted({os.path.basename(name) for name in names if name.startswith(f"{folder}/")})


def salvaged(path):
    losses = []
    with engine.open(path, on_damage=losses.append) as index:
        return sum(len(chunk.ids) for chunk in index.chunks()), losses


def ways_to_read(path, handle):
    """Each gives whether it found all 101 rows, and no damage."""
    return [
        lambda: len(engine.open(path)) == 101,
        lambda: engine.verify(path).ok,
        lambda: handle.refresh() in (True, False) and len(handle) == 101,
        lambda: salvaged(path) == (101, []),
    ]


@pytest.fixture
def reads(line, path):
    handle = engine.open(path)
    line.add([[0.5]], keys=["new"])
    line.close()
    assert all(read() for read in ways_to_read(path, engine.open(path)))
    return ways_to_read(path, handle)


@linux_only
def test_a_lack_of_descriptors_is_no_damage(reads):
    import resource

    limits, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE), set()
    for spare in range(8):
        for read in reads:
            gc.collect(1)
            taken = []
            resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
            try:
                with suppress(OSError):
                    while True:
                        taken.append(os.open(os.devnull, os.O_RDONLY))
                for _ in range(spare):
                    os.close(taken.pop())
                outcomes.add(read())
            except OSError as error:
                outcomes.add(errno.errorcode[error.errno])
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
                list(map(os.close, taken))
    assert outcomes == {True, "EMFILE"}


@linux_only
def test_reading_and_changing_need_little_address_space(reads, path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), limits[1]))
    try:
        assert all(read() for read in reads)
        assert engine.open(path, writable=True).delete([0]) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize("error", [MemoryError(), PermissionError(errno.EACCES, "Permission denied")])
def test_a_lack_of_memory_or_permission_is_no_damage(reads, path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    for owner, name, failing in [(lmdb_file, "_entries", reads), (lmdb.verify, "verify", reads[1:2])]:
        with monkeypatch.context() as patches:
            patches.setattr(owner, name, fail)
            for read in [*failing, lambda: engine.build(path, np.eye(2), overwrite=True)]:
                with pytest.raises(OSError) as caught:
                    read()
                assert not isinstance(caught.value, engine.CorruptIndexError)
    assert len(engine.open(path)) == 101


def test_reading_writes_nothing(reads, path):
    """So it works on a full disk, and without the right to write."""
    (path / "catalog.mdb-lock").unlink()
    before = {file: file.read_bytes() for file in path.iterdir()}
    assert all(read() for read in reads)
    assert {file: file.read_bytes() for file in path.iterdir()} == before


def test_a_full_disk_stops_a_change_before_lmdb_maps_its_lock_file(line, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patches:
        patches.setattr(os, "posix_fallocate", full, raising=False)
        with pytest.raises(OSError, match="No space"):
            line.delete([0])
    assert line.delete([0]) == 1


@linux_only
def test_an_idle_writer_lets_go_of_the_catalog(line, path, monkeypatch):
    monkeypatch.setattr(database, "IDLE_SECONDS", 0.01)
    for number in range(2):
        assert line.delete([number]) == 1
        for _ in range(3000):
            if not (held := [name for name in held_under(path) if name.startswith("catalog")]):
                break
            time.sleep(0.01)
        assert held == []


def test_the_catalog_grows_under_another_writer(path):
    engine.build(path, np.empty((0, 1000), np.float32)).close()
    code = "import sys, numpy, engine; engine.open(sys.argv[1], True).add(numpy.ones((200, 1000), 'f4'))"
    with engine.open(path, writable=True) as index, pytest.MonkeyPatch.context() as patches:
        patches.setattr(database, "IDLE_SECONDS", 60 if sys.platform != "win32" else 0.2)
        index.add(np.zeros(1000, np.float32))
        with python(code, path) as other:
            assert other.wait() == 0
        assert index.add(np.zeros(1000, np.float32)).tolist() == [201]
        assert index.info.pending_rows == 202
    assert engine.verify(path).ok


@linux_only
def test_processes_with_one_id_share_an_index(line, path):
    container = ["unshare", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a namespace")
    code = (
        "import os, sys, engine; index = engine.open(sys.argv[1], writable=True)\n"
        "for id_ in sys.stdin: index.delete([int(id_)]); print(os.getpid(), len(engine.open(sys.argv[1])), "
        "flush=True)"
    )
    with python(code, path, inside=container) as one, python(code, path, inside=container) as other:
        for number, process in enumerate([one, other, one, other]):
            print(number, file=process.stdin, flush=True)
            assert process.stdout.readline() == f"1 {99 - number}\n"


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_new_files_have_the_permissions_of_the_old(line, path, tiny_limits, mode):
    def modes():
        return {file.stat().st_mode & 0o777 for file in path.iterdir()}

    def while_writing(*_):
        seen.add((path / "nearpage-scratch").stat().st_mode & 0o666)

    seen = set()
    (path / "catalog.generation").unlink()
    for file in path.iterdir():
        file.chmod(mode)
    for change in (
        lambda: line.delete(range(10)),
        lambda: line.compact(while_writing),
        lambda: engine.build(path, np.eye(3), overwrite=True),
        lambda: (line.close(), (path / "catalog.mdb").write_bytes(b"")),
        lambda: engine.build(path, np.eye(3), overwrite=True),
    ):
        change()
        assert modes() == {mode}
    assert seen == {mode}


@pytest.fixture
def mapped_files_stay(monkeypatch):
    """Windows' rule, on Linux."""
    remove = files.remove

    def refuse_if_held(path):
        if path.name in held_under(path.parent):
            raise PermissionError(errno.EACCES, "in use", str(path))
        remove(path)

    if sys.platform == "linux":
        monkeypatch.setattr(files, "remove", refuse_if_held)
    elif sys.platform != "win32":
        pytest.skip("needs /proc")


@pytest.mark.parametrize("later", ["change", "close", "compact"])
def test_files_that_a_reader_holds_are_removed_later(line, path, mapped_files_stay, later):
    line.delete([0])
    line.compact()
    assert litter(path) == []
    with engine.open(path) as reader:
        line.delete([1])
        line.compact()
        line.delete([2])
        assert len(litter(path)) == 2
        assert reader.search([0.0], k=1).keys[0][0] == "k1"
    {"change": lambda: line.delete([3]), "close": line.close, "compact": line.compact}[later]()
    assert litter(path) == []


def test_the_number_of_a_file_that_stays_is_not_used_again(line, path, mapped_files_stay):
    with suppress(KeyError), line.transaction():
        line.delete([0])
        line.compact()
        undone = line.snapshot
        raise KeyError
    line.delete([1])
    line.compact()
    assert line.snapshot.file_names.isdisjoint(undone.file_names)
    assert line.get([0]).tolist() == [[0]]


@linux_only
def test_a_closed_handle_holds_nothing_without_waiting_for_the_collector(line, path):
    gc.disable()
    try:
        line.delete(where="year < 2010")
        line.upsert([[0.5]], keys=["k50"])
        assert line.search([0.0], k=1, where="year > 2020").keys[0][0] == "k50"
        assert len(list(line.join(0.1))) + len(line.knn_graph(1).ids) + len(list(line.chunks())) > 90
        assert next(line.nearest([0.0]))[1] == line.search_radius([0.0], 1, allow=[50]).ids[0] == 50
        assert engine.verify(path).ok and line.info.rows == 90
        line.close()
        assert held_under(path) == []
    finally:
        gc.enable()


@linux_only
def test_nothing_is_held_in_what_is_renamed(path, monkeypatch):
    """Windows would refuse, though Wine does not."""
    rename, held = files.rename, []

    def watched(source, target):
        held.append(held_under(source) if source.is_dir() else [])
        rename(source, target)

    monkeypatch.setattr(files, "rename", watched)
    engine.build(path, np.eye(3), keys=["a", "b", "c"])
    assert len(held) > 3 and not any(held)


@posix_only
@pytest.mark.parametrize("name", ["a" * 241, "a" * 245, "é" * 127, "a" * 255])
def test_a_long_name(tmp_path, name):
    for rows in (3, 2):
        assert len(engine.build(tmp_path / name, np.eye(rows), overwrite=True)) == rows
    assert os.listdir(tmp_path) == [name]


def test_an_index_that_lost_its_catalog_is_not_taken_for_an_unfinished_build(path):
    engine.build(path, np.eye(3)).close()
    (path / "catalog.mdb").unlink()
    (path / "nearpage-scratch").mkdir()
    with pytest.raises(FileExistsError):
        engine.build(path, np.eye(2))
    assert salvaged(path)[0] == 3


@pytest.mark.parametrize("language", ["python", "sh"])
def test_the_manuals_backup_can_be_repeated(tmp_path, monkeypatch, language):
    if language == "sh" and not shutil.which("flock"):
        pytest.skip("needs flock")
    section = (ROOT / "docs/changes.md").read_text("utf-8").split("## Back up")[1]
    recipe = re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    engine.build("sites.idx", np.eye(5)).close()
    with engine.open("sites.idx", writable=True) as index:
        for number in range(3):
            index.delete([number])
            index.compact()
            if language == "sh":
                subprocess.run(recipe, shell=True, check=True)
            else:
                exec(recipe, {"engine": engine, "reader": index})
            assert len(engine.open("backup.idx")) == 4 - number
            assert sorted(os.listdir()) == ["backup.idx", "sites.idx"] and litter(Path("backup.idx")) == []
