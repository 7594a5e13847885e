"""New immutable files. Each is written and synced in scratch space, and then renamed into the index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.export import Rows
from engine.catalog.folder import SCRATCH, keep_private, numbered
from engine.catalog.manifest import Definition, FileEntry, SegmentEntry
from engine.catalog.masks import Mask
from engine.catalog.opening import open_part
from engine.catalog.part import StoredPart
from engine.pager.blocks import BlockFile, BlockFileWriter
from engine.pager.cache import Cache
from engine.segment import BuildOptions, write_segment
from engine.segment.clusters import Labels
from engine.settings import FORMAT_VERSION
from engine.system import files

if TYPE_CHECKING:
    from engine.attributes.writer import TableWriter

DELETIONS_BLOCK_SIZE = 512


class FileMaker:
    """Numbers and writes the files of one transaction, which holds the writer's lock."""

    def __init__(
        self, folder: Path, next_file: int, options: BuildOptions, cache: Cache | None = None
    ) -> None:
        self.folder = folder
        self.next_file = next_file
        self.options = options
        self._cache = cache

    def workspace(self) -> tuple[int, Path]:
        """A number that no file has, and an empty directory for it. What is left there is litter."""
        number, self.next_file = self.next_file, self.next_file + 1
        scratch = self.folder / SCRATCH
        if not scratch.exists():
            files.make_directory(scratch)
            keep_private(self.folder, scratch)
        files.make_directory(scratch / str(number))
        return number, scratch / str(number)

    def write_part(
        self, definition: Definition, rows: Iterable[Rows], labels: Labels | None = None
    ) -> tuple[StoredPart | None, Definition]:
        """A part for these rows, if there are any, and the definition with any scales that they fixed."""
        number, space = self.workspace()
        settings = definition.settings
        segment_path, table_path = space / numbered(number, "segment"), space / numbered(number, "table")
        files.make_directory(space / "segment-scratch")
        with ExitStack() as resources:
            table = _table_writer(table_path, definition, resources)
            options = self.options if labels is None else replace(self.options, labels=labels)
            summary = write_segment(
                segment_path, _divert(rows, table), settings, space / "segment-scratch", options
            )
            if summary is None:
                return None, definition
            files.remove(space / "segment-scratch")
            table_checksum = table.finish(self.options.memory) if table else None
        table_file = None if table_checksum is None else self._publish(table_path, table_checksum)
        segment_file = self._publish(segment_path, summary.checksum)
        files.remove(space)
        if settings.scales is None and summary.scales is not None:
            definition = replace(definition, settings=replace(settings, scales=summary.scales))
        entry = SegmentEntry(
            number, summary.rows, summary.clustering, segment_file, table_file, format=FORMAT_VERSION
        )
        return open_part(self.folder, entry, definition.settings, self._cache), definition

    def write_deletions(self, part: StoredPart, deleted: Mask) -> StoredPart:
        """The part with exactly these positions deleted, all of them in a file."""
        number, space = self.workspace()
        path = space / numbered(number, "deleted")
        with files.OutputFile(path) as output:
            blocks = BlockFileWriter(output, DELETIONS_BLOCK_SIZE)
            blocks.write(deleted)
            checksum = blocks.finish({"segment": part.entry.number})
        file = self._publish(path, checksum)
        entry = part.entry._replace(deletions=file, deleted=masks.count(deleted))
        return StoredPart(entry, part.files, BlockFile(self.folder / file.name, checksum))

    def _publish(self, path: Path, checksum: int) -> FileEntry:
        entry = FileEntry(path.name, path.stat().st_size, checksum)
        keep_private(self.folder, path)
        files.rename(path, self.folder / path.name)
        return entry


def _table_writer(path: Path, definition: Definition, resources: ExitStack) -> TableWriter | None:
    if not definition.schema:
        return None
    from engine.attributes.schema import decode
    from engine.attributes.writer import TableWriter

    return TableWriter(
        path, decode(definition.schema), definition.has_keys, definition.settings.block_size, resources
    )


def _divert(rows: Iterable[Rows], table: TableWriter | None) -> Iterator[tuple[NDArray[Any], IntArray]]:
    """The vectors, for the segment. The columns go to the table on the way."""
    for ids, vectors, columns in rows:
        if table is not None and columns is not None:
            table.append(ids, columns)
        if vectors is not None and len(ids):
            yield vectors, ids
