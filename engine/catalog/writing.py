"""New immutable files. Each is written and synced in scratch space, and then renamed into the index."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks, merging
from engine.catalog.edits import NO_EDITS
from engine.catalog.export import Rows
from engine.catalog.folder import SCRATCH, keep_private, numbered
from engine.catalog.manifest import NO_IDS, Definition, FileEntry, PatchEntry, SegmentEntry
from engine.catalog.masks import Mask
from engine.catalog.opening import open_part
from engine.catalog.part import StoredPart
from engine.pager.blocks import BlockFile, BlockFileWriter
from engine.pager.cache import Cache
from engine.segment import BuildOptions, Segment, write_segment
from engine.segment.clusters import Labels
from engine.settings import FORMAT_VERSION, Settings
from engine.system import files

if TYPE_CHECKING:
    from engine.attributes.ordering import BatchSpool

DELETIONS_BLOCK_SIZE = 512


class FileMaker:
    """Numbers and writes the files of one transaction, which holds the writer's lock."""

    def __init__(
        self, folder: Path, next_file: int, options: BuildOptions, cache: Cache | None = None
    ) -> None:
        self.folder = folder
        self.next_file = next_file
        self.options = options
        self.model = folder
        """The index whose permissions new files get."""
        self._cache = cache

    def scratch(self, name: str) -> Path:
        """A new, empty directory. What is left there is litter."""
        scratch = self.folder / SCRATCH
        if not scratch.exists():
            files.make_directory(scratch)
            keep_private(self.model, scratch)
        files.make_directory(scratch / name)
        return scratch / name

    def _workspace(self) -> tuple[int, Path]:
        """A number that no file has, and a directory for it."""
        number, self.next_file = self.next_file, self.next_file + 1
        return number, self.scratch(str(number))

    def write_part(
        self, definition: Definition, rows: Iterable[Rows], labels: Labels | None = None
    ) -> tuple[StoredPart | None, Definition]:
        """A part for these rows, if there are any, and the definition with any settings that they fixed."""
        number, space = self._workspace()
        settings, path = definition.settings, space / numbered(number, "segment")
        files.make_directory(space / "segment-scratch")
        options = self.options if labels is None else replace(self.options, labels=labels)
        with ExitStack() as resources:
            columns = None
            if definition.schema:
                from engine.attributes.ordering import BatchSpool
                from engine.attributes.schema import decode

                columns = resources.enter_context(closing(BatchSpool(space, decode(definition.schema))))
            summary = write_segment(
                path, _divert(rows, columns), settings, space / "segment-scratch", options
            )
        if summary is None:
            return None, definition
        files.remove(space / "segment-scratch")
        if summary.settings is not settings:
            definition = replace(definition, settings=summary.settings)
        segment_file = self._publish(path, summary.checksum)
        entry = SegmentEntry(number, summary.rows, summary.clustering, segment_file, format=FORMAT_VERSION)
        if columns is not None:
            entry = entry._replace(table=self._write_table(space, entry, definition, columns))
        files.remove(space)
        return open_part(self.folder, entry, definition.settings, self._cache), definition

    def _write_table(
        self, space: Path, entry: SegmentEntry, definition: Definition, columns: BatchSpool
    ) -> FileEntry:
        """In the order that the finished segment has given its rows."""
        from engine.attributes.schema import decode
        from engine.attributes.writer import write_table

        path, settings, memory = (
            space / numbered(entry.number, "table"),
            definition.settings,
            self.options.memory,
        )
        segment = Segment.open(self.folder / entry.segment.name, settings, entry.segment.checksum)
        batches = columns.in_order(range(segment.positions), memory, segment.positions_of)
        schema, has_keys = decode(definition.schema), definition.has_keys
        return self._publish(
            path, write_table(path, schema, batches, settings.block_size, memory, has_keys=has_keys)
        )

    def write_patch(self, part: StoredPart, definition: Definition, edited: Collection[str]) -> StoredPart:
        """The part with the edits to these columns in a file."""
        from engine.attributes.schema import narrowed
        from engine.attributes.writer import write_table

        number, space = self._workspace()
        path, settings = space / numbered(number, "patch"), definition.settings
        chosen, positions, kept = merging.plan_patch(part, edited)
        names = tuple(name for name in definition.attribute_names if name in chosen)
        schema = narrowed(definition.schema, *names)
        step = part.columns.rows_at_once(names)
        pieces = masks.in_pieces(None, part.positions, step) if positions is None else [positions]
        batches = (batch for piece in pieces for _, batch in part.columns.read(schema, piece))
        checksum = write_table(
            path, schema, batches, settings.block_size, self.options.memory, positions=positions
        )
        patch = PatchEntry(
            self._publish(path, checksum), part.positions if positions is None else len(positions), names
        )
        files.remove(space)
        entry = part.entry._replace(patches=(*(part.entry.patches[each] for each in kept), patch))
        edits = NO_EDITS.extended(part.edits.packed(entry.number, without=edited))
        return replace(
            open_part(self.folder, entry, settings, self._cache, part), recent=part.recent, edits=edits
        )

    def write_deletions(self, part: StoredPart, deleted: Mask) -> StoredPart:
        """The part with exactly these positions deleted, all of them in a file."""
        number, space = self._workspace()
        path = space / numbered(number, "deleted")
        with files.OutputFile(path) as output:
            blocks = BlockFileWriter(output, DELETIONS_BLOCK_SIZE)
            blocks.write(deleted)
            checksum = blocks.finish({"segment": part.entry.number})
        file = self._publish(path, checksum)
        entry = part.entry._replace(deletions=file, deleted=masks.count(deleted))
        return replace(
            part, entry=entry, deletions=BlockFile(self.folder / file.name, checksum), recent=NO_IDS
        )

    def copy_part(self, part: StoredPart, settings: Settings) -> StoredPart:
        """Another index's part under new numbers. It is read from its maps, since its files may be gone."""
        contents = {file.path.name: file.pages.contents(0) for file in part.block_files}
        contents[part.entry.segment.name] = part.segment.pages.contents(1)

        def copy(file: FileEntry) -> FileEntry:
            number, space = self._workspace()
            with files.OutputFile(space / numbered(number, file.name.partition(".")[2])) as output:
                for piece in contents[file.name]:
                    output.write(piece)
                output.sync()
            return self._publish(output.path, file.checksum)

        old = part.entry
        entry = old._replace(
            number=self.next_file,
            segment=copy(old.segment),
            table=old.table and copy(old.table),
            deletions=old.deletions and copy(old.deletions),
            patches=tuple(patch._replace(file=copy(patch.file)) for patch in old.patches),
        )
        return replace(open_part(self.folder, entry, settings, None), recent=part.recent, edits=part.edits)

    def _publish(self, path: Path, checksum: int) -> FileEntry:
        entry = FileEntry(path.name, path.stat().st_size, checksum)
        keep_private(self.model, path)
        files.rename(path, self.folder / path.name)
        return entry


def _divert(rows: Iterable[Rows], columns: BatchSpool | None) -> Iterator[tuple[NDArray[Any], IntArray]]:
    """The vectors, for the segment. The columns wait for the order that it gives them."""
    for ids, vectors, batch in rows:
        if columns is not None:
            columns.append(ids, batch)
        yield vectors, ids
