"""Building an index, in a new directory or in place of another index."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from engine.catalog import commits, entries, lmdb_file
from engine.catalog.commits import Commit
from engine.catalog.database import Database, create_database
from engine.catalog.folder import (
    CATALOG,
    CATALOG_LOCK,
    NOTE,
    PERMANENT,
    SCRATCH,
    SPARE,
    clear_litter,
    is_ours,
    keep_private,
    unused_number,
)
from engine.catalog.intake import Intake, Mode, check_first_scales
from engine.catalog.manifest import Definition
from engine.catalog.pending import Pending
from engine.catalog.publishing import FolderKind, publishing
from engine.catalog.snapshot import Snapshot
from engine.catalog.writing import FileMaker
from engine.errors import CorruptIndexError, EngineError, FormatVersionError, reading_index
from engine.segment import BuildOptions
from engine.settings import Settings
from engine.system import files
from engine.system.locks import LOCK_FILE

if TYPE_CHECKING:
    from engine.formats import Source


_FITTED = "fitted"
"""In the layout of an index that an estimator built: the number of the commit that built it."""


def _is_unfinished(names: Collection[str]) -> bool:
    """A spare shows that there was a catalog once, and that rows can be salvaged."""
    return SCRATCH in names and CATALOG not in names and SPARE not in names


def _holds_index(folder: Path) -> bool:
    names = set(os.listdir(folder)) - {LOCK_FILE}
    return bool(names) and not _is_unfinished(names)


_ORDINARY = FolderKind("an index", is_ours, _holds_index, remove=lambda path: files.remove(path))


def create_index(
    path: str | os.PathLike[str],
    source: Source,
    settings: Settings,
    options: BuildOptions,
    *,
    overwrite: bool = False,
    timeout: float = 10.0,
    fitted: bool = False,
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
    fitted
        For an estimator: replace an index only if an estimator built it and nobody has changed it.
    """
    with publishing(Path(os.path.realpath(path)), _ORDINARY, overwrite or fitted, timeout) as folder:
        names_before = set(os.listdir(folder))
        generation, first_file, can_commit = _clear_the_way(folder, fitted)
        definition = Definition(settings, {_FITTED: generation} if fitted else source.layout)
        try:
            kept = _build(FileMaker(folder, first_file, options), source, definition, generation, can_commit)
        except BaseException as error:
            files.let_go(error)
            with suppress(OSError, EngineError):
                _clear_up(folder, names_before)
            raise
        with suppress(OSError):
            clear_litter(folder, kept)


def _clear_the_way(folder: Path, fitted: bool) -> tuple[int, int, bool]:
    """The new commit's number, its first file's, and whether there is a sound catalog to commit to."""
    old = _changeable_commit(folder)
    is_as_fitted = old is not None and (old.snapshot.layout or {}).get(_FITTED) == old.summary.generation
    if fitted and not is_as_fitted and _holds_index(folder):
        raise FileExistsError(
            f"The index at {folder} is not as an estimator's fit left it, so fit does not replace it. "
            "Choose another path, or remove that index."
        )
    if old is not None:
        clear_litter(folder, old.snapshot.file_names)
    else:
        files.remove(folder / SCRATCH)
    generation = 1 + max(old.summary.generation if old else 0, entries.read_note(folder) or 0)
    return generation, max(unused_number(folder), old.manifest.next_file if old else 0), old is not None


def _build(
    maker: FileMaker, source: Source, definition: Definition, generation: int, can_commit: bool
) -> frozenset[str]:
    """Write the files, commit, and return their names. None stays mapped, so the directory can be renamed."""
    folder = maker.folder
    intake = Intake(Snapshot(folder, definition, (), Pending(definition), 0, 0), source, Mode.BUILD)
    part, definition = maker.write_part(intake.definition, intake.rows())
    stored = (part,) if part else ()
    snapshot = Snapshot(folder, definition, stored, Pending(definition), generation, intake.next_id)
    if intake.definition.settings.scales is None:
        check_first_scales(snapshot)
    if can_commit:
        files.sync_directory(folder)
        with closing(Database.of(folder)) as database:
            commits.rewrite_catalog(database, snapshot, maker.next_file)
    else:
        _install_catalog(snapshot, maker)
    return snapshot.file_names


def _changeable_commit(folder: Path) -> Commit | None:
    try:
        commit = commits.read_commit(folder)
        with reading_index(folder):
            lmdb_file.check(folder / CATALOG)
    except (CorruptIndexError, FormatVersionError):
        return None
    return commit


def _install_catalog(snapshot: Snapshot, maker: FileMaker) -> None:
    """Commit by renaming a new catalog into a directory that has none that can be used."""
    folder = snapshot.folder
    _, space = maker.workspace()
    whole, _ = commits.encode_catalog(snapshot, maker.next_file)
    create_database(space, whole)
    with files.OutputFile(space / NOTE) as note:
        note.write(entries.encode_note(snapshot.generation))
        note.sync()
    for name in (CATALOG, NOTE):
        keep_private(folder, space / name)
    # The lock file describes the catalog that it was made for.
    Database.of(folder).close()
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
    commit = _changeable_commit(folder)
    if commit is None:
        for name in PERMANENT.difference(names_before):
            files.remove(folder / name)
    unfinished = _is_unfinished(names_before)
    if commit is None and unfinished:
        files.remove(folder / NOTE)
    clear_litter(
        folder, commit.snapshot.file_names if commit else () if unfinished else names_before - {SCRATCH}
    )
