"""A write that fails, or loses power, at any step leaves the old state or the new."""

import shutil
import sys
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import engine
from engine.catalog import Store
from engine.settings import FORMAT_VERSION
from tests.catalog.disk import Disk, PowerCuts
from tests.systems import posix_only
from tools.freeze_format import RELEASED
from tools.index_model import Model, committed, litter, rows_in
from tools.kill_writer import contents, run_upgrades
from tools.kill_writer import run as kill_writers

OPERATIONS = {
    "small add": lambda model, random: model.add(random, 2),
    "add that merges": lambda model, random: model.add(random, 20),
    "upsert that flushes": lambda model, random: model.upsert(random, 7),
    "delete to a file": lambda model, random: model.delete(random, 9),
    "small update": lambda model, random: model.update(random, 1),
    "update to a patch": lambda model, random: model.update(random, 60),
    "compact": lambda model, random: lambda index: index.compact(),
}


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


@pytest.fixture
def old(tmp_path, tiny_limits):
    """The model of an index at tmp_path/"original", with pending rows, recent deletions and edits."""
    random, model = np.random.default_rng(1), Model(3)
    model.build(random, 60)(tmp_path / "original")
    committed(model.add(random, 4), model.delete(random, 2), model.update(random, 2))(tmp_path / "original")
    return model


def restore(path):
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(path.with_name("original"), path)


def holds(path):
    """Everything in an index, cheaply enough to ask after each of hundreds of steps."""
    return rows_in(Store(path).snapshot.chunks())


@pytest.mark.parametrize(
    ("operation", "error", "for_good"),
    [
        *((name, None, False) for name in OPERATIONS),
        ("small add", KeyboardInterrupt, False),
        ("compact", KeyboardInterrupt, False),
        ("compact", None, True),
    ],
)
def test_a_change_fails_at_every_step(path, old, disk, operation, error, for_good):
    new = old.copy()
    change = OPERATIONS[operation](new, np.random.default_rng(2))
    for step in count():
        restore(path)
        with engine.open(path, writable=True) as index:
            failed = disk.fail(step, error, for_good)
            try:
                change(index)
                allowed = [new]
            except OSError, KeyboardInterrupt:
                allowed = [old, new]
            disk.mend()
            on_disk = holds(path)
            state = next(model for model in allowed if model.rows == on_disk)
            assert len(index) == len(state.rows)
            # On Windows the error held the new files mapped, so they stay until the next change.
            if not for_good and len(allowed) == 2 and error is None and sys.platform != "win32":
                assert litter(path) == []
            if operation == "compact" and allowed == [new]:
                assert new.remains(path) == set()
            state = state.copy()
            state.add(np.random.default_rng(3), 1)(index)
            assert holds(path) == state.rows
        assert litter(path) == []
        if not failed:
            break
    assert step >= 3
    assert state.describes(path)


@pytest.mark.parametrize("before", ["nothing", "empty folder", "index"])
def test_a_build_fails_at_every_step(tmp_path, path, old, disk, before):
    new = Model(2)
    build = new.build(np.random.default_rng(2), 30)
    for step in count():
        shutil.rmtree(path, ignore_errors=True)
        if before == "index":
            restore(path)
        elif before == "empty folder":
            path.mkdir()
        failed = disk.fail(step)
        try:
            build(path)
            raised = False
        except OSError:
            raised = True
        disk.mend()
        assert {entry.name for entry in tmp_path.iterdir()} <= {"original", path.name}
        if (path / "catalog.mdb").exists():
            assert holds(path) in ([old.rows, new.rows] if raised else [new.rows])
            assert not raised or litter(path) == []
        else:
            assert raised
            assert (
                not path.exists() if before == "nothing" else before != "index" and not list(path.iterdir())
            )
        if not failed:
            break
    assert step > 10


@pytest.mark.parametrize("operation", [*OPERATIONS, "overwrite", "first build", "build in an empty folder"])
@posix_only
def test_the_power_fails_at_every_step(tmp_path, old, disk, operation):
    root, image = tmp_path / "disk", tmp_path / "image"
    root.mkdir()
    path, new, random = root / "index", old.copy(), np.random.default_rng(2)
    change = (
        committed(OPERATIONS[operation](new, random)) if operation in OPERATIONS else new.build(random, 30)
    )
    if operation == "build in an empty folder":
        path.mkdir()
    elif operation != "first build":
        shutil.copytree(tmp_path / "original", path)
    before = old.rows if (path / "catalog.mdb").exists() else None
    cuts, seen = PowerCuts(disk, root), []

    def survivors():
        for synced_names in (True, False):
            cuts.image(image, synced_names)
            yield holds(image / "index") if (image / "index" / "catalog.mdb").exists() else None

    # A plain write makes nothing durable, so a cut there equals a cut at the next step.
    disk.before_step = lambda name: name in ("write_at", "__init__") or seen.extend(survivors())
    change(path)
    disk.mend()
    assert before in seen
    assert all(rows in (before, new.rows) for rows in seen)
    for rows in survivors():
        assert rows == new.rows
        assert engine.verify(image / "index").problems == []
        if operation in ("compact", "overwrite"):
            assert new.remains(image / "index") == set()
    cuts.close()


@posix_only
def test_the_power_fails_at_every_step_of_the_upgrade_from_format_1(tmp_path, disk):
    root, image = tmp_path / "disk", tmp_path / "image"
    path = shutil.copytree(RELEASED / "format1" / "grid-changed", root / "index")
    (rows, _), cuts, seen = contents(path), PowerCuts(disk, root), []

    def cut(name):
        for synced_names in (True, False) if name not in ("write_at", "__init__") else ():
            cuts.image(image, synced_names)
            found, formats = contents(image / "index")
            assert found == rows
            seen.append(formats)

    disk.before_step = cut
    committed(lambda index: index.compact())(path)
    cut("end")
    cuts.close()
    assert all(formats in ({1}, {FORMAT_VERSION}) for formats in seen)
    assert [seen[0], *seen[-2:]] == [{1}, {FORMAT_VERSION}, {FORMAT_VERSION}]


@pytest.mark.parametrize("goes_back", [False, True])
@posix_only
def test_a_backup_fails_or_loses_power_at_every_step(tmp_path, old, disk, goes_back):
    source, root, image, new = tmp_path / "original", tmp_path / "disk", tmp_path / "image", old.copy()
    handles = [engine.open(source)]
    committed(new.update(np.random.default_rng(2), 60))(source)
    handles.append(engine.open(source))
    (first, before), (second, after) = list(zip(handles, (old, new), strict=True))[:: -1 if goes_back else 1]
    root.mkdir()
    for step in count():
        first.backup(root / "copy")
        assert litter(root / "copy") == []
        failed = disk.fail(step)
        with suppress(OSError):
            second.backup(root / "copy")
        disk.mend()
        assert holds(root / "copy") in ([before.rows, after.rows] if failed else [after.rows])
        if not failed:
            break
    first.backup(root / "copy")
    cuts, seen = PowerCuts(disk, root), []

    def cut(name):
        for synced_names in (True, False) if name not in ("write_at", "__init__") else ():
            cuts.image(image, synced_names)
            seen.append(holds(image / "copy"))

    disk.before_step = cut
    second.backup(root / "copy")
    cut("end")
    cuts.close()
    assert all(rows in (before.rows, after.rows) for rows in seen)
    assert [seen[0], *seen[-2:]] == [before.rows, after.rows, after.rows]


@posix_only
def test_a_catalog_that_cannot_grow_fails_inside_lmdb(path):
    import resource

    engine.build(path, np.empty((0, 500)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with engine.open(path, writable=True) as index:
        index.add(np.zeros(500))
        resource.setrlimit(resource.RLIMIT_FSIZE, ((path / "catalog.mdb").stat().st_size, limits[1]))
        try:
            with pytest.raises(OSError, match="Cannot write the catalog"):
                index.add(np.ones((100, 500)))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert index.add(np.ones(500)).tolist() == [1]
    assert engine.verify(path).problems == []


@posix_only
def test_killed_writers_lose_nothing(tmp_path):
    outcomes, failures = kill_writers(tmp_path, 0, 8)
    assert failures == []
    assert outcomes["old state"] + outcomes["new state"] + outcomes["finished first"] == 8


@posix_only
def test_a_writer_killed_during_the_upgrade_from_format_1_loses_nothing(tmp_path):
    outcomes, failures = run_upgrades(tmp_path, 0, 8)
    assert failures == [] and outcomes.total() == 8
