"""Reading the latest commit, and making the next.

Invariants:

1. A commit is one LMDB transaction. Every file that it names was synced, under its name, before it.
2. A file is removed only after a commit has ceased to name it. A reader that finds one gone starts again.
3. The note is written after the commit, so a catalog that is older than the note is damaged.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.catalog import entries
from engine.catalog.database import Database
from engine.catalog.entries import Contents, Entries
from engine.catalog.folder import CATALOG, require_index
from engine.catalog.manifest import PENDING, Change, Manifest, Summary
from engine.catalog.opening import open_part
from engine.catalog.part import OnDamage
from engine.catalog.pending import Pending
from engine.catalog.snapshot import Snapshot
from engine.errors import CorruptIndexError

# Opening replays the changes one by one, so beyond this many they are folded into one.
MAX_CHANGES = 256
MAX_ATTEMPTS = 100


class Commit(NamedTuple):
    """A snapshot, and what the catalog holds for it."""

    snapshot: Snapshot
    manifest: Manifest
    summary: Summary


def read_commit(folder: Path, previous: Commit | None = None, on_damage: OnDamage | None = None) -> Commit:
    """The latest commit, which shares mapped files with `previous`, or is `previous`.

    With `on_damage`, whatever cannot be opened is described to it and left out.
    """
    try:
        return _read_sound(folder, previous)
    except CorruptIndexError:
        if on_damage is None:
            raise
    try:
        contents = _read_catalog(folder)
    except CorruptIndexError as error:
        if not (spare := entries.read_spare(folder) if folder.is_dir() else None):
            raise
        contents = entries.decode(folder, spare)
        on_damage(
            f"{error} Using its spare copy, of commit {contents.summary.generation}. Any later additions "
            "are lost, and later deletions and upserts are undone."
        )
    return _assemble(folder, contents, None, on_damage)


def is_latest(database: Database, commit: Commit) -> bool:
    """A quick test for a writer. False may also mean that it takes `read_commit` to tell."""
    return database.holds(entries.SUMMARY_KEY, commit.summary.encode())


def append_changes(database: Database, base: Commit, snapshot: Snapshot, changes: Sequence[Change]) -> Commit:
    """Commit a snapshot that differs from `base` only by these changes."""
    start = Summary(snapshot.generation, snapshot.next_id, base.summary.changes, base.summary.digest)
    steps, summary = entries.encode_steps(changes, start)
    database.write(snapshot.folder, steps, clear=False)
    entries.write_note(snapshot.folder, snapshot.generation)
    return Commit(snapshot, base.manifest, summary)


def rewrite_catalog(database: Database, snapshot: Snapshot, next_file: int) -> Commit:
    """Commit any snapshot."""
    whole, commit = encode_catalog(snapshot, next_file)
    database.write(snapshot.folder, whole, clear=True)
    entries.write_note(snapshot.folder, snapshot.generation)
    entries.write_spare(snapshot.folder, whole)
    return commit


def encode_catalog(snapshot: Snapshot, next_file: int) -> tuple[Entries, Commit]:
    """All the entries of a catalog for this snapshot, with its changes folded into one."""
    definition, generation, next_id = snapshot.definition, snapshot.generation, snapshot.next_id
    manifest = Manifest(definition, tuple(part.entry for part in snapshot.stored), next_file)
    deletions = [Change.deleting(part.entry.number, part.recent) for part in snapshot.stored]
    deleted = np.concatenate([change.deleted for change in (Change(), *deletions)])
    added = snapshot.pending.packed(definition)
    whole, summary = entries.encode_whole(manifest, Change(deleted, added), generation, next_id)
    pending = Pending(definition).extended(added)
    folded = Snapshot(snapshot.folder, definition, snapshot.stored, pending, generation, next_id)
    return whole, Commit(folded, manifest, summary)


def _read_sound(folder: Path, previous: Commit | None) -> Commit:
    """A failure counts as damage once it repeats with no writer having moved in between."""
    failed_at = None
    for _ in range(MAX_ATTEMPTS):
        before = _pulse(folder)
        try:
            return _assemble(folder, _read_catalog(folder), previous, None)
        except CorruptIndexError:
            if failed_at == _pulse(folder):
                raise
            failed_at = before
    return _assemble(folder, _read_catalog(folder), previous, None)


def _pulse(folder: Path) -> tuple[int | None, int, int]:
    """Something that changes with every commit."""
    require_index(folder)
    status = (folder / CATALOG).stat()
    return entries.read_note(folder), status.st_ino, status.st_mtime_ns


def _read_catalog(folder: Path) -> Contents:
    require_index(folder)
    noted = entries.read_note(folder)
    contents = entries.decode(folder, Database.of(folder).read(folder))
    if noted is not None and contents.summary.generation < noted:
        raise CorruptIndexError(
            f"{folder / CATALOG} shows commit {contents.summary.generation}, but commit {noted} was made. "
            "It is damaged, or was copied while the index was changing."
        )
    return contents


def _assemble(
    folder: Path, contents: Contents, previous: Commit | None, on_damage: OnDamage | None
) -> Commit:
    summary, manifest, changes, format_version = contents
    settings = manifest.definition.settings
    comparable = previous.snapshot.stored if previous and previous.snapshot.settings == settings else ()
    known = {part.entry.number: part for part in comparable}
    parts = []
    for entry in manifest.segments:
        try:
            parts.append(open_part(folder, entry, settings, known.get(entry.number), on_damage))
        except CorruptIndexError as error:
            if on_damage is None:
                raise
            on_damage(f"The {entry.rows - entry.deleted} rows of {entry.segment.name} are lost: {error}")
    if previous and previous.summary == summary and [p.files for p in parts] == [p.files for p in comparable]:
        return previous

    pending = Pending(manifest.definition)
    for deleted, added in changes:
        if len(deleted):
            pending = pending.without(deleted[deleted[:, 0] == PENDING, 1])
        pending = pending.extended(added)
    numbers, positions = np.concatenate([change.deleted for change in changes]).T
    stored = tuple(part.without(positions[numbers == part.entry.number]) for part in parts)
    snapshot = Snapshot(
        folder, manifest.definition, stored, pending, summary.generation, summary.next_id, format_version
    )
    return Commit(snapshot, manifest, summary)
