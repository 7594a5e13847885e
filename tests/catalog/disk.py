"""Stands between the engine and the disk: fails a chosen step, and shows what a power cut would leave."""

import errno
import os
import shutil

from engine.catalog import commits, database
from engine.catalog.folder import CATALOG, CATALOG_LOCK
from engine.system import files


class Disk:
    """Calls `before_step` ahead of every write, sync, rename and removal, and on both sides of a commit."""

    def __init__(self, monkeypatch):
        self.before_step = lambda name: None
        self.after_step = lambda name, *arguments: None
        for owner, names in [
            (files.OutputFile, ["__init__", "write_at", "sync"]),
            (files, ["overwrite", "rename", "sync_directory", "make_directory", "remove"]),
            (database.Database, ["write"]),
            (commits, ["create_database"]),
        ]:
            for name in names:
                monkeypatch.setattr(owner, name, self._watched(name, getattr(owner, name)))

    def _watched(self, name, real):
        def step(*arguments, **options):
            self.before_step(name)
            real(*arguments, **options)
            self.after_step(name, *arguments)
            if name == "write":
                self.before_step("return from commit")

        return step

    def fail(self, number, error=None, for_good=False):
        """Fail step `number`, and with `for_good` all later ones. Returns a list that names those failed."""
        steps, failed = [], []

        def before_step(name):
            steps.append(name)
            if len(steps) == number + 1 or (for_good and failed):
                failed.append(name)
                raise error or OSError(errno.ENOSPC, "No space left on device")

        self.before_step = before_step
        return failed

    def mend(self):
        self.before_step = lambda name: None


class PowerCuts:
    """Tracks which contents and names under `root` have been synced. All that is there at first has been."""

    def __init__(self, disk, root):
        self._root = root
        self._contents, self._names, self._pins = {}, {}, []
        for path in [root, *root.rglob("*")]:
            self._remember(path)
        disk.after_step = self._after_step

    def close(self):
        for descriptor in self._pins:
            os.close(descriptor)

    def image(self, target, synced_names):
        """Copy what would survive: synced contents only, under synced names only or under all names."""
        self._copy(self._root.stat().st_ino, self._root, target, synced_names)

    def _after_step(self, name, *arguments):
        if name == "sync":
            self._remember(arguments[0].path)
        elif name == "sync_directory":
            self._remember(arguments[0])
        elif name in ("write", "create_database"):
            # LMDB syncs its file in every commit.
            self._remember(arguments[name == "write"] / CATALOG)

    def _remember(self, path):
        if path.is_dir():
            self._names[self._pin(path)] = self._listing(path)
        elif path.name != CATALOG_LOCK:
            self._contents[self._pin(path)] = path.read_bytes()

    def _listing(self, folder):
        return {p.name: (self._pin(p), p.is_dir()) for p in folder.iterdir() if p.name != CATALOG_LOCK}

    def _pin(self, path):
        """The inode, held open so that no later file gets its number."""
        inode = path.stat().st_ino
        if all(os.fstat(descriptor).st_ino != inode for descriptor in self._pins):
            self._pins.append(os.open(path, os.O_RDONLY))
        return inode

    def _copy(self, inode, source, target, synced_names):
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        names = self._names.get(inode, {}) if synced_names else self._listing(source)
        for name, (child, is_folder) in names.items():
            if is_folder:
                self._copy(child, source / name, target / name, synced_names)
            else:
                (target / name).write_bytes(self._contents.get(child, b""))
