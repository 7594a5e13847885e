"""Room for a build, ordinary or sharded. A new path appears whole or not at all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from engine.catalog.folder import beside
from engine.errors import IndexBusyError
from engine.system import files
from engine.system.locks import LOCK_FILE, WriterLock


class FolderKind(NamedTuple):
    """What tells one kind of index's directory from another's."""

    noun: str
    is_ours: Callable[[str], bool]
    """Whether a build could have put this name there."""
    holds_index: Callable[[Path], bool]
    """Whether a directory holds more than an unfinished build leaves."""
    remove: Callable[[Path], None]
    """Removes something that a killed build left."""
    across_machines: bool = False
    """Whether builds on other machines must be held off too."""


@contextmanager
def publishing(path: Path, kind: FolderKind, overwrite: bool, timeout: float) -> Iterator[Path]:
    """The directory to build in, with the writer's lock held.

    If `path` exists it is that directory, and the block must commit atomically itself. Otherwise it is an
    empty one beside it, which becomes `path` unless the block raises.
    """
    if not path.exists():
        with _staged(path, kind, timeout) as folder:
            yield folder
        return
    _require_room(path, kind, overwrite)
    with WriterLock(path, timeout, across_machines=kind.across_machines):
        _require_room(path, kind, overwrite)
        with suppress(OSError, IndexBusyError), _staging_lock(path, kind, 0):
            files.remove(beside(path, "new"))
        yield path


def _require_room(path: Path, kind: FolderKind, overwrite: bool) -> None:
    if not path.is_dir():
        raise FileExistsError(
            f"{path} is a file, and is never overwritten. Choose another path for the index."
        )
    if foreign := sorted(name for name in os.listdir(path) if name != LOCK_FILE and not kind.is_ours(name)):
        raise FileExistsError(
            f"{path} holds {foreign[0]!r}, which is no part of {kind.noun}, so it is never overwritten. "
            "Choose another path, or move that away."
        )
    if not overwrite and kind.holds_index(path):
        raise FileExistsError(
            f"There is {kind.noun} at {path} already. Ask to overwrite it, or choose another path."
        )


def _staging_lock(path: Path, kind: FolderKind, timeout: float) -> WriterLock:
    # Its file lies outside, since Windows cannot rename a directory that holds an open file.
    folder, file = beside(path, "new"), beside(path, "lock")
    return WriterLock(folder, timeout, across_machines=kind.across_machines, file=file)


@contextmanager
def _staged(path: Path, kind: FolderKind, timeout: float) -> Iterator[Path]:
    if not path.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot make {path}: the directory {path.parent} does not exist. Create it first."
        )
    folder = beside(path, "new")
    with suppress(FileExistsError):
        files.make_directory(folder)
    try:
        with _staging_lock(path, kind, timeout) as lock:
            lock.require_in_place()
            published = False
            try:
                for name in os.listdir(folder):
                    kind.remove(folder / name)
                yield folder
                if path.exists():
                    raise FileExistsError(f"{path} was created by someone else during the build.")
                files.rename(folder, path)
                published = True
                files.sync_directory(path.parent)
            finally:
                if not published:
                    with suppress(OSError):
                        files.remove(folder)
    except (FileNotFoundError, IndexBusyError) as error:
        # The writer that we waited for has renamed the folder. A third may have made one of that name since.
        is_gone = isinstance(error, OSError) and str(error.filename) == str(folder) and path.parent.is_dir()
        if not is_gone and not (isinstance(error, IndexBusyError) and path.exists()):
            raise
        raise FileExistsError(f"Another writer was building {path} at the same time.") from error
