"""Reading the latest commit, and making the next.

Invariants:

1. A commit is one LMDB transaction, or the rename of a new catalog. Every file that it names was synced,
   under its name, before it.
2. A file is removed only after a commit has ceased to name it. A reader that finds one gone starts again.
3. The note is written after the commit, so a catalog that is older than the note is damaged.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.catalog import entries, lmdb_file
from engine.catalog.database import Database, create_database
from engine.catalog.edits import NO_EDITS
from engine.catalog.entries import Contents, Entries
from engine.catalog.folder import CATALOG, CATALOG_LOCK, NOTE, SPARE, keep_private, require_index
from engine.catalog.manifest import PENDING, Change, Manifest, Summary
from engine.catalog.opening import open_part
from engine.catalog.part import OnDamage
from engine.catalog.pending import Pending
from engine.catalog.snapshot import Snapshot
from engine.catalog.writing import FileMaker
from engine.errors import CorruptIndexError, IndexBusyError, InvalidInputError, reading_index
from engine.metrics.compiling import Function
from engine.pager.cache import Cache
from engine.system import files

# Opening replays the changes one by one, so beyond this many they are folded into one.
MAX_CHANGES = 256
# An attempt is lost only if a writer removes a file in the moment before it is mapped.
MAX_ATTEMPTS = 100


class Commit(NamedTuple):
    """A snapshot, and what the catalog holds for it."""

    snapshot: Snapshot
    manifest: Manifest
    summary: Summary


def read_commit(
    folder: Path,
    previous: Commit | None = None,
    on_damage: OnDamage | None = None,
    cache: Cache | None = None,
    function: Function | None = None,
) -> Commit:
    """The latest commit, which shares mapped files with `previous`, or is `previous`.

    With `on_damage`, whatever cannot be opened is described to it and left out.
    """
    last_faults: list[str] = []
    with reading_index(folder):
        for _ in range(MAX_ATTEMPTS):
            # A fault is a writer's doing unless the next attempt, from the catalog on, meets it too.
            faults: list[str] = []
            try:
                if on_damage is None:
                    return _assemble(folder, _with(function, _read_catalog(folder)), previous, None, cache)
                commit = _assemble(
                    folder,
                    _with(function, _salvage_catalog(folder, faults.append)),
                    None,
                    faults.append,
                    cache,
                )
            except (CorruptIndexError, PermissionError) as error:
                faults.append(str(error))
                if faults == last_faults:
                    raise
            else:
                if faults in ([], last_faults):
                    for fault in faults:
                        on_damage(fault)
                    return commit
            last_faults = faults
    raise IndexBusyError(f"{folder} changes faster than it can be opened. Try again.")


def is_latest(database: Database, commit: Commit) -> bool:
    """A quick test for a writer. False may also mean that it takes `read_commit` to tell."""
    return database.holds(commit.snapshot.folder, entries.SUMMARY_KEY, commit.summary.encode())


def is_still_latest(commit: Commit) -> bool:
    """The same for a reader, who has no right to LMDB's lock file."""
    folder, summary = commit.snapshot.folder, commit.summary
    is_named = lmdb_file.ends_with(folder / CATALOG, entries.SUMMARY_KEY, summary.encode())
    return is_named and (entries.read_note(folder) or 0) <= summary.generation


def append_changes(database: Database, base: Commit, snapshot: Snapshot, changes: Sequence[Change]) -> Commit:
    """Commit a snapshot that differs from `base` only by these changes."""
    start = Summary(snapshot.generation, snapshot.next_id, base.summary.changes, base.summary.digest)
    steps, summary = entries.encode_steps(changes, start)
    database.write(snapshot.folder, steps, clear=False)
    entries.write_note(snapshot.folder, snapshot.generation)
    return Commit(snapshot, base.manifest, summary)


def rewrite_catalog(database: Database, snapshot: Snapshot, next_file: int) -> Commit:
    """Commit any snapshot."""
    whole, commit = _encode_catalog(snapshot, next_file)
    database.write(snapshot.folder, whole, clear=True)
    entries.write_note(snapshot.folder, snapshot.generation)
    entries.write_spare(snapshot.folder, whole)
    return commit


def replace_catalog(snapshot: Snapshot, maker: FileMaker, is_backup: bool = False) -> Commit:
    """Commit any snapshot with a new file, which has no free pages in which old values could linger."""
    folder, space = snapshot.folder, maker.scratch("catalog")
    whole, commit = _encode_catalog(snapshot, maker.next_file, is_backup)
    create_database(space, whole)
    with files.OutputFile(space / NOTE) as note, files.OutputFile(space / SPARE) as spare:
        note.write(entries.encode_note(snapshot.generation))
        note.sync()
        spare.write(entries.encode_spare(whole))
    for name in (CATALOG, NOTE, SPARE):
        keep_private(maker.model, space / name)
    # The lock file describes the catalog that it was made for.
    Database.of(folder).close()
    files.patiently(files.remove, folder / CATALOG_LOCK)
    # A backup may go back in time, and the note must never be ahead of its catalog.
    if not (folder / CATALOG).exists() or (entries.read_note(folder) or 0) > snapshot.generation:
        files.rename(space / NOTE, folder / NOTE)
    files.sync_directory(folder)
    files.rename(space / CATALOG, folder / CATALOG)
    files.sync_directory(folder)
    for name in (NOTE, SPARE):
        if (space / name).exists():
            files.rename(space / name, folder / name)
    return commit


def _encode_catalog(snapshot: Snapshot, next_file: int, is_backup: bool = False) -> tuple[Entries, Commit]:
    """All the entries of a catalog for this snapshot, with its changes folded into one."""
    definition, generation, next_id = snapshot.definition, snapshot.generation, snapshot.next_id
    manifest = Manifest(definition, tuple(part.entry for part in snapshot.stored), next_file, is_backup)
    deletions = [Change.deleting(part.entry.number, part.recent) for part in snapshot.stored]
    deleted = np.concatenate([change.deleted for change in (Change(), *deletions)])
    edits = {part: part.edits.packed(part.entry.number) for part in snapshot.stored}
    change = Change(deleted, snapshot.pending.packed(definition), sum(edits.values(), ()))
    whole, summary = entries.encode_whole(manifest, change, generation, next_id)
    stored = tuple(
        replace(part, edits=NO_EDITS.extended(own)) if own else part for part, own in edits.items()
    )
    pending = Pending(definition).extended(change.added)
    return whole, Commit(
        Snapshot(snapshot.folder, definition, stored, pending, generation, next_id), manifest, summary
    )


def _salvage_catalog(folder: Path, on_damage: OnDamage) -> Contents:
    try:
        return _read_catalog(folder)
    except CorruptIndexError as error:
        if not (spare := entries.read_spare(folder) if folder.is_dir() else None):
            raise
        contents = entries.decode(folder, spare)
        on_damage(
            f"{error} Using its spare copy, of commit {contents.summary.generation}. Any later additions "
            "are lost, and later deletions and upserts are undone."
        )
        return contents


def _read_catalog(folder: Path) -> Contents:
    require_index(folder)
    noted = entries.read_note(folder)
    contents = lmdb_file.read(folder / CATALOG, partial(entries.decode, folder))
    if noted is not None and contents.summary.generation < noted:
        raise CorruptIndexError(
            f"{folder / CATALOG} shows commit {contents.summary.generation}, but commit {noted} was made. "
            "It is damaged, or was copied while the index was changing."
        )
    return contents


def _with(function: Function | None, contents: Contents) -> Contents:
    """Put a handle's metric function into the settings, for all that is made from them."""
    if function is None:
        return contents
    definition = contents.manifest.definition
    if definition.settings.metric != "function":
        raise InvalidInputError(f"This index's metric is {definition.settings.metric}: leave metric= out.")
    definition = replace(definition, settings=replace(definition.settings, function=function))
    return contents._replace(manifest=contents.manifest._replace(definition=definition))


def _assemble(
    folder: Path, contents: Contents, previous: Commit | None, on_damage: OnDamage | None, cache: Cache | None
) -> Commit:
    summary, manifest, changes, format_version = contents
    settings = manifest.definition.settings
    if cache is not None:
        cache.require_room(settings.block_size)
    comparable = previous.snapshot.stored if previous and previous.snapshot.settings == settings else ()
    known = {part.entry.number: part for part in comparable}
    parts = []
    for entry in manifest.segments:
        try:
            parts.append(open_part(folder, entry, settings, cache, known.get(entry.number), on_damage))
        except CorruptIndexError as error:
            if on_damage is None:
                raise
            on_damage(f"The {entry.rows - entry.deleted} rows of {entry.segment.name} are lost: {error}")
    if previous and previous.summary == summary and [p.files for p in parts] == [p.files for p in comparable]:
        return previous

    pending = Pending(manifest.definition)
    for deleted, added, edits in changes:
        pending = pending.edited([edit for edit in edits if edit.number == PENDING])
        if len(deleted):
            pending = pending.without(deleted[deleted[:, 0] == PENDING, 1])
        pending = pending.extended(added)
    numbers, positions = np.concatenate([change.deleted for change in changes]).T
    edited = [edit for change in changes for edit in change.edits]
    stored = tuple(
        replace(
            part,
            recent=np.sort(positions[numbers == part.entry.number]),
            edits=NO_EDITS.extended(edit for edit in edited if edit.number == part.entry.number),
        )
        for part in parts
    )
    snapshot = Snapshot(
        folder, manifest.definition, stored, pending, summary.generation, summary.next_id, format_version
    )
    return Commit(snapshot, manifest, summary)
