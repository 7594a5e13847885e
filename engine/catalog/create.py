"""Building an index or copying one, in a new directory or in place of another index."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from engine.catalog import commits, entries, lmdb_file
from engine.catalog.commits import Commit
from engine.catalog.folder import (
    CATALOG,
    NOTE,
    PERMANENT,
    SCRATCH,
    SPARE,
    clear_litter,
    erase,
    is_ours,
    unused_number,
)
from engine.catalog.intake import Intake, Mode, check_first_scales
from engine.catalog.manifest import Definition
from engine.catalog.pending import Pending
from engine.catalog.publishing import FolderKind, publishing
from engine.catalog.snapshot import Snapshot
from engine.catalog.writing import FileMaker
from engine.errors import CorruptIndexError, EngineError, FormatVersionError, InvalidInputError, reading_index
from engine.metrics import metric_of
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

    def is_as_fitted(old: Commit) -> bool:
        return bool((old.snapshot.layout or {}).get(_FITTED) == old.summary.generation)

    def build(maker: FileMaker, generation: int) -> frozenset[str]:
        folder, definition = (
            maker.folder,
            Definition(settings, {_FITTED: generation} if fitted else source.layout),
        )
        intake = Intake(Snapshot(folder, definition, (), Pending(definition), 0, 0), source, Mode.BUILD)
        part, definition = maker.write_part(intake.definition, intake.rows())
        metric_of(definition.settings).settled()  # some cannot begin with no rows
        stored = (part,) if part else ()
        snapshot = Snapshot(folder, definition, stored, Pending(definition), generation, intake.next_id)
        if intake.definition.settings.scales is None:
            check_first_scales(snapshot)
        return commits.replace_catalog(snapshot, maker).snapshot.file_names

    only = _Only(is_as_fitted, "is not as an estimator's fit left it, so fit does not replace it")
    _install(
        Path(os.path.realpath(path)), build, options, timeout, overwrite or fitted, only if fitted else None
    )


def back_up(snapshot: Snapshot, path: str | os.PathLike[str], timeout: float) -> None:
    """Copy a commit to a new path, or in place of a backup that nobody has changed."""
    target, settings = Path(os.path.realpath(path)), snapshot.settings
    if target.is_relative_to(os.path.realpath(snapshot.folder)):
        raise InvalidInputError(f"A backup cannot go into the index itself, {target}. Choose another path.")

    def copy(maker: FileMaker, _: int) -> frozenset[str]:
        maker.model = snapshot.folder
        if maker.folder != target and snapshot.folder.exists():
            files.copy_access(snapshot.folder, maker.folder)
        stored = tuple(maker.copy_part(part, settings) for part in snapshot.stored)
        copied = Snapshot(
            maker.folder, snapshot.definition, stored, snapshot.pending, snapshot.generation, snapshot.next_id
        )
        return commits.replace_catalog(copied, maker, is_backup=True).snapshot.file_names

    only = _Only(
        lambda old: old.manifest.is_backup and old.summary.changes == 1,
        "is not a backup, or has been changed or damaged since, so a backup does not replace it",
    )
    _install(target, copy, BuildOptions(), timeout, True, only)


class _Only(NamedTuple):
    """Which indexes may be replaced, and what to say of the others."""

    may_replace: Callable[[Commit], bool]
    otherwise: str


def _install(
    path: Path,
    write: Callable[[FileMaker, int], frozenset[str]],
    options: BuildOptions,
    timeout: float,
    overwrite: bool,
    only: _Only | None,
) -> None:
    """`write` gets the next commit's number, commits, and returns the names of its files.

    It leaves none of them mapped, so that the directory can be renamed.
    """
    with publishing(path, _ORDINARY, overwrite, timeout) as folder:
        names_before, replaces = set(os.listdir(folder)), _holds_index(folder)
        generation, first_file = _clear_the_way(folder, only if replaces else None)
        try:
            kept = write(FileMaker(folder, first_file, options), generation)
            (erase if replaces else clear_litter)(folder, kept)
        except BaseException as error:
            files.let_go(error)
            with suppress(OSError, EngineError):
                _clear_up(folder, names_before)
            raise


def _clear_the_way(folder: Path, only: _Only | None) -> tuple[int, int]:
    """The new commit's number, and its first file's."""
    old = _changeable_commit(folder)
    if only is not None and not (old is not None and only.may_replace(old)):
        raise FileExistsError(
            f"The index at {folder} {only.otherwise}. Choose another path, or remove that index."
        )
    if old is not None:
        clear_litter(folder, old.snapshot.file_names)
    else:
        files.remove(folder / SCRATCH)
    generation = 1 + max(old.summary.generation if old else 0, entries.read_note(folder) or 0)
    return generation, max(unused_number(folder), old.manifest.next_file if old else 0)


def _changeable_commit(folder: Path) -> Commit | None:
    try:
        commit = commits.read_commit(folder)
        with reading_index(folder):
            lmdb_file.check(folder / CATALOG)
    except CorruptIndexError, FormatVersionError:
        return None
    return commit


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
