"""Building an index, in a new directory or in place of another index."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from engine.catalog import commits, entries
from engine.catalog.commits import Commit
from engine.catalog.database import Database, create_database
from engine.catalog.folder import (
    CATALOG,
    CATALOG_LOCK,
    NOTE,
    PERMANENT,
    SCRATCH,
    is_ours,
    sweep,
    unused_number,
)
from engine.catalog.intake import Intake, Mode
from engine.catalog.manifest import Definition
from engine.catalog.pending import Pending
from engine.catalog.publishing import FolderKind, publishing
from engine.catalog.snapshot import Snapshot
from engine.catalog.writing import FileMaker
from engine.errors import CorruptIndexError, EngineError, FormatVersionError
from engine.segment import BuildOptions
from engine.settings import Settings
from engine.system import files

if TYPE_CHECKING:
    from engine.formats import Source


def _is_unfinished(names: Collection[str]) -> bool:
    return SCRATCH in names and CATALOG not in names


_ORDINARY = FolderKind(
    "an index",
    is_ours,
    holds_index=lambda names: bool(names) and not _is_unfinished(names),
    remove=lambda path: files.remove(path),
)


def create_index(
    path: str | os.PathLike[str],
    source: Source,
    settings: Settings,
    options: BuildOptions,
    *,
    overwrite: bool = False,
    timeout: float = 10.0,
) -> None:
    """Build an index from one pass over `source`, and publish it atomically.

    Parameters
    ----------
    path
        A new name in an existing directory, an empty directory, or with `overwrite` an index.
    source
        The rows. Their ids default to their row numbers.
    settings, options
        What is kept with the index, and what only this build uses.
    overwrite
        Replace an index, even a damaged one. Its readers keep their snapshots.
    timeout
        Seconds to wait for another writer.
    """
    with publishing(Path(os.path.realpath(path)), _ORDINARY, overwrite, timeout) as folder:
        _build_inside(folder, source, Definition(settings, source.layout), options)


def _build_inside(folder: Path, source: Source, definition: Definition, options: BuildOptions) -> None:
    old = _readable_commit(folder)
    names_before = set(os.listdir(folder))
    if old is not None:
        sweep(folder, old.snapshot.file_names)
    elif SCRATCH in names_before:
        files.remove(folder / SCRATCH)
    generation = 1 + max(old.summary.generation if old else 0, entries.read_note(folder) or 0)
    maker = FileMaker(folder, max(unused_number(folder), old.manifest.next_file if old else 0), options)
    try:
        intake = Intake(Snapshot(folder, definition, (), Pending(definition), 0, 0), source, Mode.BUILD)
        part, definition = maker.write_part(intake.definition, intake.rows())
        snapshot = Snapshot(
            folder, definition, (part,) if part else (), Pending(definition), generation, intake.next_id
        )
        if old is None:
            _install_catalog(snapshot, maker)
        else:
            files.sync_directory(folder)
            commits.rewrite_catalog(Database.of(folder), snapshot, maker.next_file)
    except BaseException:
        with suppress(OSError, EngineError):
            _clear_up(folder, names_before)
        raise
    with suppress(OSError):
        sweep(folder, snapshot.file_names)


def _readable_commit(folder: Path) -> Commit | None:
    try:
        return commits.read_commit(folder)
    except (CorruptIndexError, FormatVersionError):
        return None


def _install_catalog(snapshot: Snapshot, maker: FileMaker) -> None:
    """Commit by renaming a new catalog into a directory that has none that can be used."""
    folder = snapshot.folder
    _, space = maker.workspace()
    whole, _ = commits.encode_catalog(snapshot, maker.next_file)
    create_database(space, whole)
    with files.OutputFile(space / NOTE) as note:
        note.write(entries.encode_note(snapshot.generation))
        note.sync()
    # The lock file describes the catalog that it was made for.
    files.remove(folder / CATALOG_LOCK)
    if not (folder / CATALOG).exists():
        files.rename(space / NOTE, folder / NOTE)
    files.sync_directory(folder)
    files.rename(space / CATALOG, folder / CATALOG)
    files.sync_directory(folder)
    if (space / NOTE).exists():
        files.rename(space / NOTE, folder / NOTE)
    entries.write_spare(folder, whole)


def _clear_up(folder: Path, names_before: set[str]) -> None:
    """After a failure, remove what the index that is now there does not need."""
    commit = _readable_commit(folder)
    if commit is None:
        for name in PERMANENT.difference(names_before):
            files.remove(folder / name)
    unfinished = _is_unfinished(names_before)
    if commit is None and unfinished:
        files.remove(folder / NOTE)
    sweep(folder, commit.snapshot.file_names if commit else () if unfinished else names_before - {SCRATCH})
