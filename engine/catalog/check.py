"""Verification: every checksum, and every invariant that ties the catalog and the files together."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.arrays import IntArray
from engine.catalog import lmdb_file, masks
from engine.catalog.commits import read_commit
from engine.catalog.entries import read_note
from engine.catalog.folder import CATALOG, NOTE
from engine.catalog.part import Part, StoredPart
from engine.catalog.snapshot import Snapshot
from engine.errors import CorruptIndexError, reading_index
from engine.metrics.compiling import Function
from engine.segment import Segment


@dataclass(frozen=True)
class Report:
    """What `verify` found. Each problem is a sentence that names a file."""

    problems: list[str]

    @property
    def ok(self) -> bool:
        """Whether nothing is wrong."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: str | os.PathLike[str],
    audit: Callable[[Segment], list[str]] | None = None,
    function: Function | None = None,
) -> Report:
    """Read all of an index's latest commit and report any damage. Writers may carry on meanwhile.

    `audit` checks a segment's tree and sketches, which takes a search.

    Raises
    ------
    FileNotFoundError
        If the path does not exist.
    OSError
        For lack of memory, descriptors or permission, which says nothing about the index.
    FormatVersionError
        If a later release wrote the index.
    """
    folder = Path(os.path.abspath(path))
    with reading_index(folder):
        return Report(_problems(folder, audit, function))


def _problems(
    folder: Path, audit: Callable[[Segment], list[str]] | None, function: Function | None
) -> list[str]:
    problems: list[str] = []
    try:
        snapshot = read_commit(folder, None, problems.append, None, function).snapshot
    except CorruptIndexError as error:
        return [*problems, str(error)]
    if not problems:
        try:
            lmdb_file.check(folder / CATALOG)
        except CorruptIndexError as error:
            problems.append(f"{error} Its rows can be read, but it cannot be changed.")
    # A read can catch the note half written, but not every time.
    if all(read_note(folder) is None for _ in range(3)):
        problems.append(
            f"{folder / NOTE} is missing or damaged. No row is lost, and the next change repairs it."
        )
    for part in snapshot.stored:
        problems += part.segment.problems() or (audit(part.segment) if audit else [])
        for file in part.block_files:
            problems += file.problems()
    # Files can only be compared once each is known to be as it was written.
    if not problems:
        try:
            problems += dict.fromkeys(_disagreements(snapshot))
        except CorruptIndexError as error:
            problems.append(str(error))
    return problems


def _disagreements(snapshot: Snapshot) -> Iterator[str]:
    for part in snapshot.stored:
        yield from _count_problems(snapshot, part)
        yield from _table_problems(snapshot, part)
    if snapshot.pending_rows:
        name, ids = snapshot.folder / CATALOG, snapshot.pending.ids
        if len(set(ids.tolist())) != snapshot.pending_rows:
            yield f"{name}: a pending id occurs twice."
        yield from _id_problems(snapshot, snapshot.pending, name, ids)
        yield from _key_problems(snapshot, snapshot.pending, name)


def _count_problems(snapshot: Snapshot, part: StoredPart) -> Iterator[str]:
    name, deleted, live = snapshot.folder / part.entry.segment.name, part.deleted(), 0
    for positions, _, ids in part.segment.chunks():
        ids = ids[~masks.contains(deleted, positions)]
        live += len(ids)
        yield from _id_problems(snapshot, part, name, ids)
    if (part.segment.rows, live, masks.count(deleted)) != (
        part.entry.rows,
        part.rows,
        part.entry.rows - part.rows,
    ):
        yield (
            f"{name} has {part.segment.rows} rows of which {live} are live, "
            f"but the catalog says {part.entry.rows} and {part.rows}."
        )


def _id_problems(snapshot: Snapshot, part: Part, name: Path, live_ids: IntArray) -> Iterator[str]:
    if len(live_ids) and int(live_ids.max()) >= snapshot.next_id:
        yield f"{name} holds an id that the catalog would give out again."
    for older in snapshot.stored:
        if older is part:
            break
        if older.holds(live_ids).any():
            yield f"{name} holds an id that is also live in {older.entry.segment.name}."


def _table_problems(snapshot: Snapshot, part: StoredPart) -> Iterator[str]:
    name = snapshot.folder / part.entry.segment.name
    if part.files.table is None or part.entry.table is None:
        if snapshot.has_keys:
            yield f"{name} has no keys, though the index does."
            return
    elif not part.files.table.table.covers(part.segment):
        yield f"{snapshot.folder / part.entry.table.name} does not hold the same rows as {name.name}."
        return
    patches = [file.table for file in part.patches]
    for table in (*patches, *part.edits.tables.values()):
        if not table.covers(part.segment) or not set(table.numbers) <= set(snapshot.attribute_names):
            yield f"{name} has changed attributes that do not fit its positions or the index's columns."
            return
    yield from _key_problems(snapshot, part, snapshot.folder / (part.entry.table or part.entry.segment).name)


def _key_problems(snapshot: Snapshot, part: Part, name: Path) -> Iterator[str]:
    if not snapshot.has_keys:
        return
    from engine.attributes.schema import KEY, narrowed

    for _, ids, columns in part.scan(narrowed(snapshot.definition.schema, KEY), part.live):
        if columns[KEY].null_count or (snapshot.find_keys(columns[KEY]) != ids).any():
            yield f"{name} holds a key that is missing, occurs twice or does not lead to its row."
