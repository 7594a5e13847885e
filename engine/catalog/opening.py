"""Maps the files that the manifest names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.catalog.manifest import FileEntry, PatchEntry, SegmentEntry
from engine.catalog.part import OnDamage, SegmentFiles, StoredPart, TableFile
from engine.errors import CorruptIndexError
from engine.pager.blocks import BlockFile
from engine.pager.cache import Cache
from engine.segment import Segment
from engine.settings import Settings


def open_part(
    folder: Path,
    entry: SegmentEntry,
    settings: Settings,
    cache: Cache | None,
    known: StoredPart | None = None,
    on_damage: OnDamage | None = None,
) -> StoredPart:
    """A part with no recent deletions or edits. It shares the files of `known` where they are the same.

    With `on_damage`, a table or patch that cannot be opened is described to it, and its columns are null.
    """
    try:
        inode = _checked(folder, entry.segment).stat().st_ino
        if known is None or (known.entry.segment, known.files.inode) != (entry.segment, inode):
            segment = Segment.open(folder / entry.segment.name, settings, entry.segment.checksum, cache)
            table = None
            with _salvaging(on_damage, f"The keys and attributes of {entry.rows - entry.deleted} rows"):
                table = entry.table and TableFile(_open_blocks(folder, entry.table, cache), segment)
            known = StoredPart(
                entry._replace(deletions=None, patches=()), SegmentFiles(inode, segment, table)
            )
        deletions = known.deletions
        if entry.deletions != known.entry.deletions:
            # They are read once, into a mask, and so would gain nothing from a cache.
            deletions = entry.deletions and _open_blocks(folder, entry.deletions, None)
        opened = dict(zip(known.entry.patches, known.patches, strict=False))
        patches = (
            opened.get(patch) or _open_patch(folder, patch, known.segment, cache, on_damage)
            for patch in entry.patches
        )
        return StoredPart(entry, known.files, deletions, patches=tuple(patches))
    except FileNotFoundError as error:
        raise CorruptIndexError(f"{error.filename} is missing.") from error


def _open_patch(
    folder: Path, patch: PatchEntry, segment: Segment, cache: Cache | None, on_damage: OnDamage | None
) -> TableFile:
    with _salvaging(on_damage, f"The values of {', '.join(patch.names)} in {segment.rows} rows"):
        file = TableFile(_open_blocks(folder, patch.file, cache), segment)
        # Decoding reads its positions, without which nothing in it is of use.
        if on_damage is None or file.table.rows:
            return file
    return TableFile(None, segment, patch.names)


@contextmanager
def _salvaging(on_damage: OnDamage | None, what: str) -> Iterator[None]:
    try:
        yield
    except (CorruptIndexError, FileNotFoundError) as error:
        if on_damage is None:
            raise
        on_damage(f"{what} are lost: {error}")


def _open_blocks(folder: Path, file: FileEntry, cache: Cache | None) -> BlockFile:
    return BlockFile(_checked(folder, file), file.checksum, cache)


def _checked(folder: Path, file: FileEntry) -> Path:
    path = folder / file.name
    if (size := path.stat().st_size) != file.bytes:
        raise CorruptIndexError(f"{path} has {size} bytes, but {file.bytes} were written.")
    return path
