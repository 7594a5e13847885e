"""One state of an index, and all that a query asks of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.catalog import filtering, masks
from engine.catalog.caching import RecentValues
from engine.catalog.export import live_chunks, selected_chunks
from engine.catalog.filtering import Match
from engine.catalog.folder import CATALOG
from engine.catalog.manifest import NO_IDS, Definition
from engine.catalog.masks import Mask
from engine.catalog.part import KEPT_CONDITIONS, OnDamage, Part, Piece, StoredPart
from engine.catalog.pending import Pending
from engine.errors import InvalidInputError
from engine.formats.labels import as_ids, as_keys
from engine.pager.counter import CACHE_MISSES, DISK_ACCESSES, OTHER_PAGES
from engine.pager.file import PagedFile, Reads
from engine.settings import FORMAT_VERSION, PLACES_PER_PART

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.columns import Gathered
    from engine.attributes.table import Table
    from engine.conditions.literals import Parameters
    from engine.formats import Chunk

# Looking one key up takes as long as scanning so many. But each piece of a scan goes through all the keys.
_ROWS_PER_KEY, _FEW_KEYS, _MOST_SCANNED_ROWS = 6, 256, 2_000_000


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

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        """Largest first, and the pending rows last. None is empty."""
        return (*sorted(self.stored, key=lambda part: -part.rows), *[self.pending] * bool(self.pending.rows))

    @cached_property
    def file_names(self) -> frozenset[str]:
        """Of the immutable files."""
        return frozenset(file.name for part in self.stored for file in part.entry.files)

    @cached_property
    def files(self) -> tuple[Path, ...]:
        """The immutable files."""
        return tuple(self.folder / name for name in sorted(self.file_names))

    @property
    def column_pages(self) -> list[PagedFile]:
        """The tables, patches and files of deletions, for evicting them from the system's cache."""
        return [file.pages for part in self.stored for file in part.block_files]

    @cached_property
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
            raise InvalidInputError(
                "where must be a SQL condition in a string. To name ids, use ids or allow."
            )
        elif params:
            raise InvalidInputError("params gives values to a condition. Pass where too.")
        else:
            selection = self._everything
        if allow is None:
            return selection
        ids = as_ids(allow, "allow")
        matches = [filtering.among(part, ids) for part in self.parts]
        if where is not None:
            for place, (match, passing) in enumerate(zip(matches, selection.matches, strict=True)):
                if match.mask is not None and passing.mask is not None:
                    both = match.mask & passing.mask
                    matches[place] = Match(both, masks.count(both), match.reads + passing.reads)
        return Selection(matches)

    def holds(self, ids: IntArray) -> NDArray[np.bool_]:
        """Whether each id is a live row."""
        return self.places_of(ids) >= 0

    def places_of(self, ids: IntArray, reads: Reads | None = None) -> IntArray:
        """Each id's place, or -1."""
        return self._places(len(ids), lambda part: part.positions_of(ids, reads))

    def places_of_keys(self, keys: pa.Array) -> IntArray:
        """Each key's place, or -1."""
        from engine.attributes.table import hash_keys

        if self.rows:  # Keys may come with its first rows.
            self._require_keys()
        if len(keys) > _FEW_KEYS and self.rows < min(_ROWS_PER_KEY * len(keys), _MOST_SCANNED_ROWS):
            return self._places(len(keys), lambda part: part.scan_for_keys(keys))
        hashes = hash_keys(keys) if self.stored else NO_IDS
        return self._places(len(keys), lambda part: part.positions_of_keys(keys, hashes))

    def _places(self, count: int, find: Callable[[Part], IntArray]) -> IntArray:
        places = np.full(count, -1)
        for number, part in enumerate(self.parts):
            positions = find(part)
            np.add(positions, number * PLACES_PER_PART, out=places, where=positions >= 0)
        return places

    def by_part(self, places: IntArray) -> Iterator[tuple[Part, IntArray, IntArray]]:
        """Each part that has some of these places, which of them it has, and their positions."""
        numbers = places // PLACES_PER_PART
        for number, part in enumerate(self.parts):
            if len(held := (numbers == number).nonzero()[0]):
                yield part, held, places[held] - number * PLACES_PER_PART

    def ids_at(self, places: IntArray) -> IntArray:
        """Each place's id, or -1 for -1."""
        ids = np.full(len(places), -1)
        for part, held, positions in self.by_part(places):
            ids[held] = part.ids_at(positions)
        return ids

    def locate(self, ids: Any = None, keys: Any = None) -> IntArray:
        """The places of some ids or keys, all of which must exist."""
        if keys is None:
            places = self.places_of(ids := as_ids(ids))
            if (places < 0).any():
                raise InvalidInputError(f"No row has the id {ids[places.argmin()]}.")
        elif ((places := self.places_of_keys(keys := as_keys(keys))) < 0).any():
            raise InvalidInputError(f"No row has the key {keys[int(places.argmin())].as_py()!r}.")
        return places

    def get(self, ids: Any) -> NDArray[Any]:
        """The stored rows with these ids, all of which must exist."""
        places = self.locate(ids)
        rows = np.empty((len(places), self.settings.dimensions), self.settings.dtype)
        for part, held, positions in self.by_part(places):
            rows[held] = part.segment.rows_at(positions)
        return rows

    def find_keys(self, keys: pa.Array) -> IntArray:
        """Each key's id, or -1."""
        places = self.places_of_keys(keys)
        return self.ids_at(places) if places.max(initial=-1) >= 0 else places

    def ids_of(self, keys: Any) -> IntArray:
        """The ids of these keys, all of which must exist."""
        return self.ids_at(self.locate(keys=as_keys(keys)))

    def keys_of(self, ids: Any) -> pa.Array:
        """The keys of these ids, all of which must exist."""
        self._require_keys()
        return self.columns(ids := as_ids(ids), self.locate(ids)).column(0)

    def _require_keys(self) -> None:
        if not self.has_keys:
            raise InvalidInputError("This index has no keys. Use ids, or build it with keys=.")

    def attributes(self, ids: Any) -> pa.Table:
        """The attributes of these ids, all of which must exist."""
        import pyarrow as pa

        from engine.attributes.buffers import arrow_integers

        places = self.locate(ids := as_ids(ids))
        if not self.definition.schema:
            return pa.table({"id": arrow_integers(ids)}).select([])
        return pa.Table.from_batches([self.columns(ids, places)]).select(self.attribute_names)

    def columns(self, ids: IntArray, places: IntArray | None = None) -> pa.RecordBatch:
        """The key and attributes of live ids, and nulls for -1."""
        return self.details(
            ids, np.array([0, len(ids)]), self.places_of(ids) if places is None else places
        ).batch()

    def details(self, ids: IntArray, offsets: IntArray, places: IntArray | None = None) -> Gathered:
        """The key and attributes of hits, of which query i has those from `offsets[i]` to the next."""
        if places is not None:
            return self._gather(places.ravel(), ids.ravel(), offsets)
        reads = Reads()
        details = self._gather(self.places_of(ids.ravel(), reads), ids.ravel(), offsets)
        # The queries share the look-up, so the first is charged for it.
        details.counters[:1, [OTHER_PAGES, DISK_ACCESSES, CACHE_MISSES]] += (
            reads.pages,
            reads.pages,
            reads.misses,
        )
        return details

    def details_pages(self, k: int) -> int:
        """The most blocks that `details` can need for k hits."""
        if not self.definition.schema:
            return 0
        by_part = Counter[int]()
        for table, first_place in self._tables:
            by_part[first_place] += table.row_blocks
        return min(k * max(by_part.values(), default=0), sum(table.blocks for table, _ in self._tables))

    def scan(
        self, names: Sequence[str], selection: Selection | None = None, reads: Reads | None = None
    ) -> Iterator[Piece]:
        """The ids and some columns of the selected rows, or of all, in bounded pieces. No vector is read."""
        from engine.attributes.schema import narrowed

        schema = narrowed(self.definition.schema, *names)
        for part, mask in zip(self.parts, (selection or self._everything).masks, strict=True):
            yield from part.scan(schema, mask, reads)

    def chunks(
        self, on_damage: OnDamage | None = None, selection: Selection | None = None
    ) -> Iterator[Chunk]:
        """The live or selected rows, with all their columns, in bounded memory and no particular order.

        With `on_damage`, whatever cannot be read is described to it instead of raised: unreadable rows
        are left out, and unreadable keys and attributes are null.
        """
        if selection is not None:
            return selected_chunks(self.definition, zip(self.parts, selection.masks, strict=True))
        return live_chunks(
            self.definition, [*self.stored, *[self.pending] * bool(self.pending.rows)], on_damage
        )

    @cached_property
    def _everything(self) -> Selection:
        return Selection([Match(part.live, part.rows) for part in self.parts])

    @cached_property
    def _selections(self) -> RecentValues[Selection]:
        return RecentValues(KEPT_CONDITIONS)

    @cached_property
    def _schema(self) -> pa.Schema:
        from engine.attributes.schema import decode

        return decode(self.definition.schema)

    @cached_property
    def _gather(self) -> Callable[[IntArray, IntArray, IntArray], Gathered]:
        from engine.attributes.columns import Gathered

        return partial(Gathered, self._tables, self._schema)

    @cached_property
    def _tables(self) -> list[tuple[Table, int]]:
        """Each with the first place of its part."""
        sources = (part.columns.sources(self._schema.names) for part in self.parts)
        return [
            (table, number * PLACES_PER_PART) for number, tables in enumerate(sources) for table in tables
        ]

    def _passing(self, where: str, values: Parameters) -> Selection:
        if not self.rows and not self.attribute_names:  # The names may come with its first rows.
            return self._everything
        from engine.attributes.schema import narrowed
        from engine.conditions.condition import compile_condition

        condition = compile_condition(where, self.definition.schema, values)
        if not self.rows:
            condition.passes(NO_IDS, {})  # for its errors
        schema = narrowed(self.definition.schema, *condition.names)
        return Selection([filtering.passing(part, condition, schema) for part in self.parts])
