"""What the catalog says, and its bytes.

The *manifest* lists the index's files. A *change* is a step taken since it was written: some
attributes edited, some rows deleted, then some added. The *summary* vouches for both.
"""

import base64
import json
import struct
import zlib
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.settings import Settings

PENDING = 0
"""In a change, stands for the pending rows where a segment's number is expected."""

NO_IDS: IntArray = np.empty(0, np.int64)

_CHECKSUM = struct.Struct("<I")
_SUMMARY = struct.Struct("<QQQI")
_CHANGE = struct.Struct("<QQ")
_EDIT = struct.Struct("<8sQQQ")
_EDIT_MARK = b"\xff" * 8
"""No count of deletions is as great."""
_BYTES = "base64"
"""In JSON, the one name of an object that stands for bytes."""


def seal(payload: bytes) -> bytes:
    """The payload behind its CRC-32."""
    return _CHECKSUM.pack(zlib.crc32(payload)) + payload


def unseal(sealed: bytes | None) -> bytes | None:
    """The payload, or None if it is missing or damaged."""
    if sealed is None or len(sealed) <= _CHECKSUM.size:
        return None
    payload = sealed[_CHECKSUM.size :]
    return payload if sealed.startswith(_CHECKSUM.pack(zlib.crc32(payload))) else None


class FileEntry(NamedTuple):
    """An immutable file."""

    name: str
    bytes: int
    checksum: int


class PatchEntry(NamedTuple):
    """A file of changed attributes."""

    file: FileEntry
    rows: int
    names: tuple[str, ...]


class SegmentEntry(NamedTuple):
    """A segment and the files that go with it. `rows` counts deleted rows too."""

    number: int
    rows: int
    clustering: str
    segment: FileEntry
    table: FileEntry | None = None
    deletions: FileEntry | None = None
    deleted: int = 0
    format: int = 1
    """Of the segment and its table."""
    patches: tuple[PatchEntry, ...] = ()
    """Lowest first."""

    @property
    def files(self) -> list[FileEntry]:
        """Those that it has."""
        own = (self.segment, self.table, self.deletions)
        return [*filter(None, own), *(patch.file for patch in self.patches)]


@dataclass(frozen=True)
class Definition:
    """What all of an index's rows have in common."""

    settings: Settings
    layout: dict[str, Any] | None = None
    has_keys: bool = False
    attribute_names: tuple[str, ...] = ()
    schema: str = ""
    """Of the key and attributes, encoded, so that opening needs no pyarrow. Empty if there are neither."""


class Manifest(NamedTuple):
    """The files of an index, and the number that the next will take."""

    definition: Definition
    segments: tuple[SegmentEntry, ...]
    next_file: int
    is_backup: bool = False

    def encode(self) -> bytes:
        """As JSON."""
        segments = [entry._asdict() for entry in self.segments]
        fields = {**asdict(self.definition), "segments": segments, "next_file": self.next_file}
        fields |= {"is_backup": True} if self.is_backup else {}
        del fields["settings"]["function"]
        return json.dumps(fields, default=lambda data: {_BYTES: base64.b64encode(data).decode()}).encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        """The reverse of `encode`."""
        fields = json.loads(payload)
        settings = Settings(**_setting(fields["settings"]))
        names = tuple(fields["attribute_names"])
        definition = Definition(settings, fields["layout"], fields["has_keys"], names, fields["schema"])
        for entry in fields["segments"]:
            entry.update(
                {kind: FileEntry(*entry[kind]) for kind in ("segment", "table", "deletions") if entry[kind]}
            )
            entry["patches"] = tuple(
                PatchEntry(FileEntry(*file), rows, tuple(names))
                for file, rows, names in entry.get("patches", ())
            )
        segments = tuple(SegmentEntry(**entry) for entry in fields["segments"])
        return cls(definition, segments, fields["next_file"], "is_backup" in fields)


def _setting(value: Any) -> Any:
    """A value from JSON, with its tuples and bytes back."""
    if isinstance(value, list):
        return tuple(map(_setting, value))
    if not isinstance(value, dict):
        return value
    return base64.b64decode(value[_BYTES]) if _BYTES in value else {k: _setting(v) for k, v in value.items()}


class Batch(NamedTuple):
    """Pending rows. `columns` is an Arrow record batch in the definition's schema, or empty."""

    ids: IntArray
    vectors: NDArray[Any]
    columns: bytes


class Edit(NamedTuple):
    """New values, as an Arrow stream, for ascending positions of a segment, or pending rows by arrival."""

    number: int
    positions: IntArray
    columns: bytes


class Change(NamedTuple):
    """`deleted` has rows of (segment number, position) or (`PENDING`, id)."""

    deleted: IntArray = NO_IDS.reshape(0, 2)
    added: Batch | None = None
    edits: tuple[Edit, ...] = ()

    @classmethod
    def deleting(cls, number: int, values: IntArray) -> Self:
        """A change that deletes these positions of a segment, or these pending ids."""
        pairs = np.full((len(values), 2), number)
        pairs[:, 1] = values
        return cls(pairs)

    def encode(self) -> bytes:
        """Any edits, two counts, and then the arrays."""
        pieces = []
        for number, positions, columns in self.edits:
            pieces += [
                _EDIT.pack(_EDIT_MARK, number, len(positions), len(columns)),
                positions.tobytes(),
                columns,
            ]
        pieces += [
            _CHANGE.pack(len(self.deleted), len(self.added.ids) if self.added else 0),
            self.deleted.tobytes(),
        ]
        if self.added:
            pieces += [self.added.ids.tobytes(), self.added.vectors.tobytes(), self.added.columns]
        return b"".join(pieces)

    @classmethod
    def decode(cls, payload: bytes, settings: Settings) -> Self:
        """The reverse of `encode`."""
        edits, start = [], 0
        while payload.startswith(_EDIT_MARK, start):
            _, number, rows, size = _EDIT.unpack_from(payload, start)
            positions = np.frombuffer(payload, "<i8", rows, start + _EDIT.size)
            start += _EDIT.size + positions.nbytes + size
            edits.append(Edit(number, positions, payload[start - size : start]))
        deletions, rows = _CHANGE.unpack_from(payload, start)
        integers = np.frombuffer(payload, "<i8", 2 * deletions + rows, start + _CHANGE.size)
        deleted = integers[: 2 * deletions].reshape(-1, 2)
        if not rows:
            return cls(deleted, None, tuple(edits))
        start += _CHANGE.size + integers.nbytes
        vectors = np.frombuffer(payload, settings.dtype, rows * settings.dimensions, start).reshape(rows, -1)
        added = Batch(integers[2 * deletions :], vectors, payload[start + vectors.nbytes :])
        return cls(deleted, added, tuple(edits))


class Summary(NamedTuple):
    """Written by every commit. `digest` is a running CRC-32 of the manifest and the changes."""

    generation: int
    next_id: int
    changes: int
    digest: int

    def encode(self) -> bytes:
        """Sealed, since nothing else vouches for it."""
        return seal(_SUMMARY.pack(*self))

    @classmethod
    def decode(cls, sealed: bytes | None) -> Self | None:
        """None if it is missing or damaged."""
        payload = unseal(sealed)
        return cls(*_SUMMARY.unpack(payload)) if payload and len(payload) == _SUMMARY.size else None
