"""The catalog as LMDB entries, and the two small files that stand guard over it.

    format                  the format version
    manifest                the files
    step, number, piece     the changes since, in order
    summary                 generation, next id, and a checksum of the manifest and the steps

The summary sorts just after the last step, so a small commit rewrites one leaf of the catalog.
"""

import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from engine.catalog.folder import CATALOG, NOTE, SPARE, keep_private
from engine.catalog.manifest import Change, Manifest, Summary, seal, unseal
from engine.errors import CorruptIndexError, FormatVersionError
from engine.settings import FORMAT_VERSION
from engine.system import files

Entries = dict[bytes, bytes]

FORMAT_KEY, MANIFEST_KEY, STEP_PREFIX, SUMMARY_KEY = b"format", b"manifest", b"step", b"summary"
# LMDB puts a longer value on consecutive pages, and grows its file whenever no such run is free.
PIECE_BYTES = 4080

_STEP_KEY = struct.Struct(">4sII")
_NUMBER = struct.Struct("<Q")
_LENGTHS = struct.Struct("<II")


class Contents(NamedTuple):
    """All that a catalog says."""

    summary: Summary
    manifest: Manifest
    changes: list[Change]
    format_version: int


def encode_whole(
    manifest: Manifest, change: Change, generation: int, next_id: int
) -> tuple[Entries, Summary]:
    """All the entries of a catalog."""
    payload = manifest.encode()
    steps, summary = encode_steps(
        [change], Summary(generation, next_id, 0, zlib.crc32(MANIFEST_KEY + payload))
    )
    return {FORMAT_KEY: seal(_NUMBER.pack(FORMAT_VERSION)), MANIFEST_KEY: payload} | steps, summary


def encode_steps(changes: Sequence[Change], start: Summary) -> tuple[Entries, Summary]:
    """The entries that add these changes to those counted and digested in `start`."""
    entries, digest = {}, start.digest
    for number, change in enumerate(changes, start.changes):
        payload = change.encode()
        for offset in range(0, len(payload), PIECE_BYTES):
            key = _STEP_KEY.pack(STEP_PREFIX, number, offset)
            entries[key] = payload[offset : offset + PIECE_BYTES]
            digest = zlib.crc32(key + entries[key], digest)
    summary = Summary(start.generation, start.next_id, start.changes + len(changes), digest)
    entries[SUMMARY_KEY] = summary.encode()
    return entries, summary


def decode(folder: Path, entries: Entries) -> Contents:
    """Check and decode entries that are in order of key."""
    path = folder / CATALOG
    version = unseal(entries.get(FORMAT_KEY))
    if version is None:
        raise CorruptIndexError(f"{path} is damaged, or is not the catalog of an index.")
    if (number := int.from_bytes(version, "little")) > FORMAT_VERSION:
        raise FormatVersionError(
            f"{folder} has format {number}, and this release reads up to {FORMAT_VERSION}. Upgrade nearpage."
        )
    summary = Summary.decode(entries.get(SUMMARY_KEY))
    keys = [key for key in entries if key not in (FORMAT_KEY, SUMMARY_KEY)]
    if summary is None or zlib.crc32(b"".join(key + entries[key] for key in keys)) != summary.digest:
        raise CorruptIndexError(f"{path} is damaged: its entries do not match their checksum.")
    manifest = Manifest.decode(entries[MANIFEST_KEY])
    steps = groupby(keys[1:], lambda key: _STEP_KEY.unpack(key)[1])
    payloads = (b"".join(entries[key] for key in pieces) for _, pieces in steps)
    changes = [Change.decode(payload, manifest.definition.settings) for payload in payloads]
    return Contents(summary, manifest, changes, number)


def encode_note(generation: int) -> bytes:
    """The contents of the note, which says what generation the catalog has reached at least."""
    return seal(_NUMBER.pack(generation))


def write_note(folder: Path, generation: int) -> None:
    """Follows a commit, which is durable already and must not be reported as failed."""
    with suppress(OSError):
        try:
            files.overwrite(f"{folder}/{NOTE}", encode_note(generation))
        except FileNotFoundError:
            _write_anew(folder, NOTE, encode_note(generation))


def read_note(folder: Path) -> int | None:
    """The noted generation, or None if the note is unreadable."""
    payload = _read_sealed(folder / NOTE, len(encode_note(0)))
    return _NUMBER.unpack(payload)[0] if payload and len(payload) == _NUMBER.size else None


def encode_spare(entries: Entries) -> bytes:
    return seal(b"".join(_LENGTHS.pack(len(key), len(value)) + key + value for key, value in entries.items()))


def write_spare(folder: Path, entries: Entries) -> None:
    """Copy a whole catalog, unsynced, for salvage. Follows a commit, which stands even if this fails."""
    with suppress(OSError):
        _write_anew(folder, SPARE, encode_spare(entries))


def _write_anew(folder: Path, name: str, data: bytes) -> None:
    files.remove(folder / name)
    with files.OutputFile(folder / name) as output:
        keep_private(folder, output.path)
        output.write(data)


def read_spare(folder: Path) -> Entries:
    """The entries of the spare copy, or none if it is unreadable."""
    payload, entries, offset = _read_sealed(folder / SPARE) or b"", {}, 0
    while offset < len(payload):
        key_length, value_length = _LENGTHS.unpack_from(payload, offset)
        middle = offset + _LENGTHS.size + key_length
        offset = middle + value_length
        entries[payload[middle - key_length : middle]] = payload[middle:offset]
    return entries


def _read_sealed(path: Path, length: int = -1) -> bytes | None:
    try:
        with path.open("rb") as file:
            return unseal(file.read(length))
    except FileNotFoundError:
        return None
