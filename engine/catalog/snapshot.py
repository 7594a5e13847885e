"""One state of an index, and all that a query asks of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.caching import RecentValues, lazy
from engine.catalog.export import live_chunks
from engine.catalog.folder import CATALOG
from engine.catalog.manifest import NO_IDS, Definition
from engine.catalog.masks import Mask
from engine.catalog.part import KEPT_CONDITIONS, Match, OnDamage, Part, StoredPart
from engine.catalog.pending import Pending
from engine.errors import InvalidInputError
from engine.formats.labels import as_ids, as_keys
from engine.pager.file import PagedFile, Reads
from engine.settings import FORMAT_VERSION

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.gather import Gathered
    from engine.attributes.table import Table
    from engine.conditions.literals import Parameters
    from engine.formats import Chunk


class Selection:
    """The live rows that a query may return: a mask and a count for each part.

    `pages` is how many it took to find them, even if an earlier query did the reading.
    """

    def __init__(self, matches: list[Match]) -> None:
        self.matches = matches
        self.masks: tuple[Mask | None, ...] = tuple(match.mask for match in matches)
        self.counts = tuple(match.rows for match in matches)
        self.pages = sum(reads.pages for match in matches for reads in match.reads)

    def take_reads(self) -> Reads:
        return Reads(self.pages, sum(reads.take_misses() for match in self.matches for reads in match.reads))


class Snapshot:
    """Immutable, and safe to share among threads. Its files stay mapped, even once they are removed."""

    def __init__(
        self,
        folder: Path,
        definition: Definition,
        stored: tuple[StoredPart, ...],
        pending: Pending,
        generation: int,
        next_id: int,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        self.folder = folder
        self.definition = definition
        self.stored = stored
        """Oldest first."""
        self.pending = pending
        self.generation = generation
        self.next_id = next_id
        self.format_version = format_version
        """The catalog's, which becomes this release's when the catalog is next rewritten."""
        self.settings = definition.settings
        self.layout = definition.layout
        self.has_keys = definition.has_keys
        self.attribute_names = definition.attribute_names
        self.pending_rows = pending.rows
        self.rows = pending.rows + sum(part.rows for part in stored)

    @lazy
    def parts(self) -> tuple[Part, ...]:
        """Largest first, and the pending rows last. None is empty."""
        return (*sorted(self.stored, key=lambda part: -part.rows), *[self.pending] * bool(self.pending.rows))

    @lazy
    def file_names(self) -> frozenset[str]:
        """Of the immutable files."""
        return frozenset(file.name for part in self.stored for file in part.entry.files)

    @lazy
    def files(self) -> tuple[Path, ...]:
        """The immutable files."""
        return tuple(self.folder / name for name in sorted(self.file_names))

    @property
    def column_pages(self) -> list[PagedFile]:
        """The tables and files of deletions, for evicting them from the system's cache."""
        return [
            file.pages for part in self.stored for file in (part.files.table_file, part.deletions) if file
        ]

    @lazy
    def bytes(self) -> int:
        """On disk, the catalog included."""
        size = sum(file.bytes for part in self.stored for file in part.entry.files)
        with suppress(OSError):
            size += (self.folder / CATALOG).stat().st_size
        return size

    @property
    def deleted_rows(self) -> int:
        """Those that still take up space in a segment."""
        return sum(part.entry.rows - part.rows for part in self.stored)

    @property
    def clustering(self) -> str:
        """What the largest segment used."""
        if not self.stored:
            return self.settings.clustering
        return max(self.stored, key=lambda part: part.rows).entry.clustering

    @property
    def layout_for_adding(self) -> dict[str, Any] | None:
        """The build's layout, with which attributes are text by now: a text file's cells cannot tell."""
        if not self.attribute_names:
            return self.layout
        from engine.attributes.schema import names_by_kind

        text, not_text = names_by_kind(self.definition.schema)
        return (self.layout or {}) | {"text": text, "not_text": not_text}

    def select(self, where: str | None = None, allow: Any = None, params: Any = None) -> Selection:
        """The live rows that pass `where`, with `params` for its $names, and are among the ids in `allow`."""
        if isinstance(where, str):
            from engine.conditions.literals import parameters

            values = parameters(params)
            selection = self._selections.get((where, values), lambda: self._passing(where, values))
        elif where is not None:
            raise InvalidInputError("where must be a SQL condition in a string. To name ids, use allow.")
        elif params:
            raise InvalidInputError("params gives values to a condition. Pass where too.")
        else:
            selection = self._everything
        if allow is None:
            return selection
        ids = as_ids(allow, "allow")
        matches = [part.among(ids) for part in self.parts]
        if where is not None:
            for place, (match, passing) in enumerate(zip(matches, selection.matches, strict=True)):
                if match.mask is not None and passing.mask is not None:
                    both = match.mask & passing.mask
                    matches[place] = Match(both, masks.count(both), match.reads + passing.reads)
        return Selection(matches)

    def holds(self, ids: IntArray) -> NDArray[np.bool_]:
        """Whether each id is a live row."""
        held = np.zeros(len(ids), np.bool_)
        for part in self.parts:
            held |= part.holds(ids)
        return held

    def get(self, ids: Any) -> NDArray[Any]:
        """The stored rows with these ids, all of which must exist."""
        ids = as_ids(ids)
        rows = np.empty((len(ids), self.settings.dimensions), self.settings.dtype)
        found = np.zeros(len(ids), np.bool_)
        for part in self.parts:
            if (held := part.holds(ids)).any():
                rows[held] = part.segment.rows_at(part.segment.positions_of(ids[held]))
                found |= held
        _require_found(ids, found)
        return rows

    def find_keys(self, keys: pa.Array) -> IntArray:
        """Each key's id, or -1."""
        from engine.attributes.table import hash_keys

        self._require_keys()
        ids = np.full(len(keys), -1)
        hashes = hash_keys(keys)
        for part in self.parts:
            if part.table is not None:
                candidates = part.table.ids_of(keys, hashes)
                if len(places := (candidates >= 0).nonzero()[0]):
                    places = places[part.holds(candidates[places])]
                    ids[places] = candidates[places]
        return ids

    def ids_of(self, keys: Any) -> IntArray:
        """The ids of these keys, all of which must exist."""
        keys = as_keys(keys)
        ids = self.find_keys(keys)
        if (ids < 0).any():
            raise InvalidInputError(f"No row has the key {keys[int(ids.argmin())].as_py()!r}.")
        return ids

    def keys_of(self, ids: Any) -> pa.Array:
        """The keys of these ids, all of which must exist."""
        self._require_keys()
        ids = as_ids(ids)
        _require_found(ids, self.holds(ids))
        return self.columns(ids).column(0)

    def _require_keys(self) -> None:
        if not self.has_keys:
            raise InvalidInputError("This index has no keys. Use ids, or build it with keys=.")

    def attributes(self, ids: Any) -> pa.Table:
        """The attributes of these ids, all of which must exist."""
        import pyarrow as pa

        from engine.attributes.buffers import arrow_integers

        ids = as_ids(ids)
        _require_found(ids, self.holds(ids))
        if not self.definition.schema:
            return pa.table({"id": arrow_integers(ids)}).select([])
        return pa.Table.from_batches([self.columns(ids)]).select(self.attribute_names)

    def columns(self, ids: IntArray) -> pa.RecordBatch:
        """The key and attributes of live ids, and nulls for -1."""
        return self.details(ids).batch()

    def details(self, ids: IntArray, offsets: IntArray | None = None) -> Gathered:
        """The key and attributes of hits, of which query i has those from `offsets[i]` to the next."""
        return self._gather(ids, offsets)

    def details_pages(self, k: int) -> int:
        """The most blocks that `details` can need for k ids."""
        if not self.definition.schema:
            return 0
        tables = self._tables
        # Every look-up in a table starts at the same root.
        lookups = sum(1 + k * (table.lookup_blocks - 1) for table in tables if table.lookup_blocks)
        rows = k * max((table.row_blocks for table in tables), default=0)
        return min(lookups + rows, sum(table.blocks for table in tables)) if k else 0

    def chunks(self, on_damage: OnDamage | None = None) -> Iterator[Chunk]:
        """All live rows with their ids, keys and attributes, in bounded memory and no particular order.

        With `on_damage`, whatever cannot be read is described to it instead of raised: unreadable rows
        are left out, and unreadable keys and attributes are null.
        """
        return live_chunks(self.definition, self.stored, self.pending, on_damage)

    @lazy
    def _everything(self) -> Selection:
        return Selection([Match(part.live, part.rows) for part in self.parts])

    @lazy
    def _selections(self) -> RecentValues[Selection]:
        return RecentValues(KEPT_CONDITIONS)

    @lazy
    def _schema(self) -> pa.Schema:
        from engine.attributes.schema import decode

        return decode(self.definition.schema)

    @lazy
    def _gather(self) -> Callable[[IntArray, IntArray | None], Gathered]:
        from engine.attributes.gather import Gathered

        return partial(Gathered, self._tables, self._schema)

    @lazy
    def _tables(self) -> list[Table]:
        newest_first: list[Part] = [self.pending, *reversed(self.stored)]
        return [part.table for part in newest_first if part.rows and part.table is not None]

    def _passing(self, where: str, values: Parameters) -> Selection:
        if not self.rows and not self.attribute_names:  # The names may come with its first rows.
            return self._everything
        from engine.conditions.condition import compile_condition

        condition = compile_condition(where, self.definition.schema, values)
        if not self.rows:
            condition.passes(NO_IDS, {})  # for its errors
        return Selection([part.passing(condition) for part in self.parts])


def _require_found(ids: IntArray, found: NDArray[np.bool_]) -> None:
    if not found.all():
        raise InvalidInputError(f"No row has the id {ids[~found][0]}.")
