"""Maps the files that the manifest names."""

from pathlib import Path

from engine.catalog.manifest import FileEntry, SegmentEntry
from engine.catalog.part import OnDamage, SegmentFiles, StoredPart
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
    """A part with no recent deletions. It shares the files of `known` where they are the same.

    With `on_damage`, a table that cannot be opened is described to it and left out.
    """
    try:
        inode = _checked(folder, entry.segment).stat().st_ino
        if known is None or (known.entry.segment, known.files.inode) != (entry.segment, inode):
            segment = Segment.open(folder / entry.segment.name, settings, entry.segment.checksum, cache)
            mapped = SegmentFiles(inode, segment, _open_table(folder, entry, cache, on_damage))
        elif known.entry == entry:
            return StoredPart(entry, known.files, known.deletions)
        else:
            mapped = known.files
        # Deletions are read once, into a mask, and so would gain nothing from a cache.
        return StoredPart(entry, mapped, _open_blocks(folder, entry.deletions, None))
    except FileNotFoundError as error:
        raise CorruptIndexError(f"{error.filename} is missing.") from error


def _open_table(
    folder: Path, entry: SegmentEntry, cache: Cache | None, on_damage: OnDamage | None
) -> BlockFile | None:
    try:
        return _open_blocks(folder, entry.table, cache)
    except (CorruptIndexError, FileNotFoundError) as error:
        if on_damage is None:
            raise
        on_damage(f"The keys and attributes of {entry.rows - entry.deleted} rows are lost: {error}")
        return None


def _open_blocks(folder: Path, file: FileEntry | None, cache: Cache | None) -> BlockFile | None:
    return BlockFile(_checked(folder, file), file.checksum, cache) if file else None


def _checked(folder: Path, file: FileEntry) -> Path:
    path = folder / file.name
    if (size := path.stat().st_size) != file.bytes:
        raise CorruptIndexError(f"{path} has {size} bytes, but {file.bytes} were written.")
    return path
