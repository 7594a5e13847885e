"""Reading the latest commit, and making the next.

Invariants:

1. A commit is one LMDB transaction. Every file that it names was synced, under its name, before it.
2. A file is removed only after a commit has ceased to name it. A reader that finds one gone starts again.
3. The note is written after the commit, so a catalog that is older than the note is damaged.
"""

import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.attributes.blocks import BlockFile
from engine.catalog.database import Database
from engine.catalog.folder import CATALOG, NOTE, SPARE, require_index
from engine.catalog.manifest import (
    NO_IDS,
    PENDING,
    Change,
    FileEntry,
    Manifest,
    SegmentEntry,
    Summary,
    seal,
    unseal,
)
from engine.catalog.part import OnDamage, SegmentFiles, StoredPart
from engine.catalog.pending import Pending
from engine.catalog.snapshot import Snapshot
from engine.errors import CorruptIndexError, FormatVersionError
from engine.pager import files
from engine.segment import Segment
from engine.settings import FORMAT_VERSION, Settings

# The summary sorts after the last change, so that a small commit rewrites one leaf of the catalog.
FORMAT_KEY, MANIFEST_KEY, CHANGE_PREFIX, SUMMARY_KEY = b"format", b"manifest", b"step", b"summary"
# Opening replays the changes one by one, so beyond this many they are folded into one.
MAX_CHANGES = 256
MAX_ATTEMPTS = 100

_NUMBER = struct.Struct("<Q")


class Commit(NamedTuple):
    """A snapshot, and what the catalog holds for it."""

    snapshot: Snapshot
    manifest: Manifest
    summary: Summary


def read_commit(folder: Path, previous: Commit | None = None, on_damage: OnDamage | None = None) -> Commit:
    """The latest commit, which shares mapped files with `previous`, or is `previous`.

    With `on_damage`, whatever cannot be opened is described to it and left out.
    """
    # A failure counts as damage once it repeats with no writer having moved in between.
    failed_at = None
    for _ in range(MAX_ATTEMPTS):
        require_index(folder)
        before = _pulse(folder)
        try:
            return _assemble(folder, *_read_catalog(folder), previous, None)
        except CorruptIndexError as error:
            failure = error
            if failed_at == _pulse(folder):
                break
            failed_at = before
    if on_damage is None:
        raise failure
    try:
        contents = _read_catalog(folder)
    except CorruptIndexError as error:
        contents = _read_spare(folder, error, on_damage)
    return _assemble(folder, *contents, None, on_damage)


def is_latest(database: Database, commit: Commit) -> bool:
    """A quick test for a writer. False may also mean that it takes `read_commit` to tell."""
    return database.holds(SUMMARY_KEY, commit.summary.encode())


def append_changes(database: Database, base: Commit, snapshot: Snapshot, changes: Sequence[Change]) -> Commit:
    """Commit a snapshot that differs from `base` only by these changes."""
    entries, summary = _encode_changes(changes, snapshot, base.summary.changes, base.summary.digest)
    database.write(snapshot.folder, entries, clear=False)
    _note_generation(snapshot)
    return Commit(snapshot, base.manifest, summary)


def rewrite_catalog(database: Database, snapshot: Snapshot, next_file: int) -> Commit:
    """Commit any snapshot."""
    entries, commit = encode_catalog(snapshot, next_file)
    database.write(snapshot.folder, entries, clear=True)
    _note_generation(snapshot)
    keep_spare(snapshot.folder, entries)
    return commit


def encode_catalog(snapshot: Snapshot, next_file: int) -> tuple[dict[bytes, bytes], Commit]:
    """All the entries of a catalog for this snapshot, with its changes folded into one."""
    definition = snapshot.definition
    manifest = Manifest(definition, tuple(part.entry for part in snapshot.stored), next_file)
    deleted = [deletion_pairs(part.entry.number, part.recent) for part in snapshot.stored]
    change = Change(np.concatenate([Change().deleted, *deleted]), snapshot.pending.packed(definition))
    payload = manifest.encode()
    entries, summary = _encode_changes([change], snapshot, 0, zlib.crc32(payload))
    pending = Pending(definition).extended(change.added)
    folded = Snapshot(
        snapshot.folder, definition, snapshot.stored, pending, snapshot.generation, snapshot.next_id
    )
    head = {FORMAT_KEY: seal(_NUMBER.pack(FORMAT_VERSION)), MANIFEST_KEY: payload}
    return head | entries, Commit(folded, manifest, summary)


def deletion_pairs(number: int, values: np.typing.NDArray[np.int64]) -> np.typing.NDArray[np.int64]:
    """Rows for `Change.deleted`."""
    pairs = np.full((len(values), 2), number)
    pairs[:, 1] = values
    return pairs


def encode_note(generation: int) -> bytes:
    """The contents of the note."""
    return seal(_NUMBER.pack(generation))


def read_note(folder: Path) -> int | None:
    """The generation that the catalog has reached at least, or None if the note is unreadable."""
    try:
        with (folder / NOTE).open("rb", buffering=0) as file:
            payload = unseal(file.read(len(encode_note(0))))
    except FileNotFoundError:
        return None
    return _NUMBER.unpack(payload)[0] if payload and len(payload) == _NUMBER.size else None


def keep_spare(folder: Path, entries: dict[bytes, bytes]) -> None:
    """Copy a freshly written catalog, unsynced, for salvage. The commit stands even if this fails."""
    pieces = [entries[key] for key in (SUMMARY_KEY, MANIFEST_KEY, _change_key(0))]
    with suppress(OSError):
        files.remove(folder / SPARE)
        with files.OutputFile(folder / SPARE) as output:
            output.write(seal(struct.pack("<QQ", len(pieces[0]), len(pieces[1])) + b"".join(pieces)))


def open_part(
    folder: Path,
    entry: SegmentEntry,
    settings: Settings,
    known: StoredPart | None = None,
    on_damage: OnDamage | None = None,
) -> StoredPart:
    """Map a segment's files, or share those of `known` if it has the same. No deletion is recent."""
    try:
        same = known is not None and (known.entry.segment, known.entry.table) == (entry.segment, entry.table)
        if known is not None and same and known.files.inode == _checked(folder, entry.segment).stat().st_ino:
            if known.entry == entry:
                return StoredPart(entry, known.files, known.deletions)
            mapped = known.files
        else:
            segment = Segment.open(_checked(folder, entry.segment), settings, entry.segment.checksum)
            try:
                table = _open_blocks(folder, entry.table)
            except CorruptIndexError as error:
                if on_damage is None:
                    raise
                on_damage(f"{error} The keys and attributes of {entry.rows - entry.deleted} rows are lost.")
                table = None
            mapped = SegmentFiles(folder, entry, segment, table)
        return StoredPart(entry, mapped, _open_blocks(folder, entry.deletions))
    except FileNotFoundError as error:
        raise CorruptIndexError(f"{error.filename} is missing.") from error


def _checked(folder: Path, file: FileEntry) -> Path:
    path = folder / file.name
    try:
        size = path.stat().st_size
    except FileNotFoundError as error:
        raise CorruptIndexError(f"{path} is missing.") from error
    if size != file.bytes:
        raise CorruptIndexError(f"{path} has {size} bytes, but {file.bytes} were written.")
    return path


def _open_blocks(folder: Path, file: FileEntry | None) -> BlockFile | None:
    return BlockFile(_checked(folder, file), file.checksum) if file else None


def _change_key(number: int) -> bytes:
    return CHANGE_PREFIX + number.to_bytes(4, "big")


def _encode_changes(
    changes: Sequence[Change], snapshot: Snapshot, first: int, digest: int
) -> tuple[dict[bytes, bytes], Summary]:
    entries = {_change_key(number): change.encode() for number, change in enumerate(changes, first)}
    for payload in entries.values():
        digest = zlib.crc32(payload, digest)
    summary = Summary(snapshot.generation, snapshot.next_id, first + len(changes), digest)
    entries[SUMMARY_KEY] = summary.encode()
    return entries, summary


def _note_generation(snapshot: Snapshot) -> None:
    # The commit is durable already, and must not be reported as failed.
    with suppress(OSError):
        files.overwrite(snapshot.folder / NOTE, encode_note(snapshot.generation))


def _pulse(folder: Path) -> tuple[int | None, int, int]:
    """Something that changes with every commit."""
    status = (folder / CATALOG).stat()
    return read_note(folder), status.st_ino, status.st_mtime_ns


def _read_catalog(folder: Path) -> tuple[Summary, bytes, list[bytes]]:
    path = folder / CATALOG
    noted = read_note(folder)
    entries = Database.of(folder).read(folder)
    version = unseal(entries.get(FORMAT_KEY))
    if version is None:
        raise CorruptIndexError(f"{path} is damaged, or is not the catalog of an index.")
    if (number := int.from_bytes(version, "little")) > FORMAT_VERSION:
        raise FormatVersionError(
            f"{folder} has format {number}, and this release reads up to {FORMAT_VERSION}. Upgrade nearpage."
        )
    summary = Summary.decode(entries.get(SUMMARY_KEY))
    if summary is None or len(entries) != summary.changes + 3:
        raise CorruptIndexError(f"{path} is damaged: entries are missing or unreadable.")
    payloads = [entries.get(key, b"") for key in (MANIFEST_KEY, *map(_change_key, range(summary.changes)))]
    if zlib.crc32(b"".join(payloads)) != summary.digest:
        raise CorruptIndexError(f"{path} is damaged: its entries do not match their checksum.")
    if noted is not None and summary.generation < noted:
        raise CorruptIndexError(
            f"{path} shows commit {summary.generation}, but commit {noted} was made. It is damaged, "
            "or was copied while the index was changing."
        )
    return summary, payloads[0], payloads[1:]


def _read_spare(
    folder: Path, cause: CorruptIndexError, on_damage: OnDamage
) -> tuple[Summary, bytes, list[bytes]]:
    payload = unseal((folder / SPARE).read_bytes()) if (folder / SPARE).is_file() else None
    if payload is None:
        raise cause
    summary_end, manifest_end = (16 + np.cumsum(struct.unpack_from("<QQ", payload))).tolist()
    summary = Summary.decode(payload[16:summary_end])
    assert summary is not None
    on_damage(
        f"{cause} Using its spare copy, of commit {summary.generation}. Any "
        "later additions are lost, and later deletions and upserts are undone."
    )
    return summary, payload[summary_end:manifest_end], [payload[manifest_end:]]


def _assemble(
    folder: Path,
    summary: Summary,
    manifest_payload: bytes,
    change_payloads: list[bytes],
    previous: Commit | None,
    on_damage: OnDamage | None,
) -> Commit:
    manifest = Manifest.decode(manifest_payload)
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
            on_damage(f"{error} The {entry.rows - entry.deleted} rows of {entry.segment.name} are lost.")
    if previous and previous.summary == summary and [p.files for p in parts] == [p.files for p in comparable]:
        return previous

    pending = Pending(manifest.definition)
    deletions = [deletion_pairs(PENDING, NO_IDS)]
    for payload in change_payloads:
        deleted, added = Change.decode(payload, settings)
        if len(deleted):
            deletions.append(deleted)
            pending = pending.without(deleted[deleted[:, 0] == PENDING, 1])
        pending = pending.extended(added)
    numbers, positions = np.concatenate(deletions).T
    stored = tuple(part.without(positions[numbers == part.entry.number]) for part in parts)
    snapshot = Snapshot(folder, manifest.definition, stored, pending, summary.generation, summary.next_id)
    return Commit(snapshot, manifest, summary)
