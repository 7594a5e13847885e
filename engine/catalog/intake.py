"""Checks incoming rows against an index, and gives them their ids and columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.arrays import IntArray
from engine.catalog.export import Rows
from engine.catalog.manifest import NO_IDS, Definition
from engine.catalog.snapshot import Snapshot
from engine.errors import InvalidInputError
from engine.formats import Chunk, Source, open_source
from engine.formats.chunk import chunk_bytes_for
from engine.metrics import check_rows, metric_of
from engine.metrics.standardized import check_spread
from engine.segment.layout import MAX_POSITIONS

if TYPE_CHECKING:
    import pyarrow as pa


ID_LIMIT = 1 << 63

AWAITED_LAYOUT = {"is_awaited": True}
"""That of an index from `create`, until a table with a header is added."""
_OF_COLUMNS = ("columns", "positions", "width", "labels", "dimensions")


def open_rows(vectors: Any, memory: int, **options: Any) -> Source:
    """An input that is to become one segment within `memory`. `options` are those of `open_source`."""
    return open_source(vectors, most_rows=MAX_POSITIONS, chunk_bytes=chunk_bytes_for(memory), **options)


def open_additions(
    snapshot: Snapshot,
    vectors: Any,
    memory: int,
    ids: Any,
    keys: Any,
    attributes: Any,
    columns: Any,
    missing: str,
    exact: bool = True,
    **text: Any,
) -> Source:
    """An input that is read as the build's was. Passing all by `**` would slow a small add by a twentieth."""
    settings = snapshot.settings
    return open_source(
        vectors,
        dtype=settings.dtype,
        exact=exact and not settings.rounds,
        columns=columns,
        ids=ids,
        keys=keys,
        attributes=attributes,
        missing=missing,
        layout=snapshot.layout_for_adding,
        dimensions=settings.dimensions,
        metric=settings.metric,
        most_rows=MAX_POSITIONS,
        chunk_bytes=chunk_bytes_for(memory),
        **text,
    )


class Mode(Enum):
    """What becomes of a row."""

    BUILD = auto()
    """Its id defaults to its row number."""
    ADD = auto()
    """Its id and key must be new."""
    UPSERT = auto()
    """It replaces the row with its id or, without ids, its key."""


class Intake:
    """One pass over a source. Ids and keys that repeat within it are left to whoever stores the rows."""

    def __init__(self, snapshot: Snapshot, source: Source, mode: Mode) -> None:
        settings = snapshot.settings
        if source.dimensions != settings.dimensions or source.dtype != settings.dtype:
            raise InvalidInputError(
                f"The index holds rows of {settings.dimensions} {settings.dtype} values, "
                f"and these have {source.dimensions} {source.dtype} values."
            )
        self._snapshot = snapshot
        self._mode = mode
        self.next_id = snapshot.next_id
        self.ids: list[IntArray] = []
        """Of the rows so far, unless building."""
        chunks = source.chunks()
        first = next(chunks)
        self.definition = _with_columns_of(source, self._definition_for(first))
        self._chunks = chain([first], chunks)
        self._first_schema = None if first.attributes is None else first.attributes.schema

    def rows(self) -> Iterator[Rows]:
        """The rows, in chunks that are not empty and may be views of the caller's arrays."""
        for chunk in self._chunks:
            if not len(chunk.vectors):
                continue
            settings = self.definition.settings
            check_rows(chunk.vectors, settings.metric, chunk.row_numbers)
            metric_of(settings).check_added(chunk.vectors, chunk.row_numbers)
            if chunk.attributes is not None:
                self._require_same_order(chunk.attributes.schema)
            ids, existing = self._identify(chunk, chunk.keys)
            if chunk.ids is not None or self._mode is Mode.BUILD:
                self.next_id = max(self.next_id, int(ids.max()) + 1)
            if self._mode is not Mode.BUILD:
                self.ids.append(ids)
            yield Rows(
                ids,
                chunk.vectors,
                self._columns(chunk, chunk.keys, existing) if self.definition.schema else None,
            )

    def _definition_for(self, chunk: Chunk) -> Definition:
        """The index's definition, with any columns that these rows bring."""
        old = self._snapshot.definition
        if self._mode is Mode.UPSERT and chunk.ids is None and chunk.keys is None:
            raise InvalidInputError("upsert needs ids= or keys= to tell which rows to replace.")
        if chunk.keys is not None and not old.has_keys and self._snapshot.rows:
            raise InvalidInputError(
                "This index's rows have no keys. Leave keys out, or rebuild it with keys=."
            )
        if chunk.keys is None and chunk.attributes is None:
            return old
        given = None if chunk.attributes is None else chunk.attributes.schema
        return widened(self._snapshot, given, chunk.keys is not None)

    def _require_same_order(self, given: pa.Schema) -> None:
        """The first chunk's ordered categories are the ones that are kept, so later ones must agree."""
        if given.equals(self._first_schema, check_metadata=True):
            return
        from engine.attributes.schema import decode, widen

        known, has_keys = decode(self.definition.schema), self.definition.has_keys
        for old, new in zip(known, widen(known, has_keys, has_keys, given), strict=True):
            if old.metadata and old.metadata != new.metadata:
                raise InvalidInputError(
                    f"The ordered categories of {old.name!r} differ within the input. Give them one order."
                )

    def _identify(self, chunk: Chunk, keys: pa.Array | None) -> tuple[IntArray, IntArray | None]:
        """The rows' ids and, in an upsert, the same with -1 for the new ones."""
        snapshot, count = self._snapshot, len(chunk.vectors)
        if self._mode is Mode.BUILD:
            return chunk.row_numbers if chunk.ids is None else chunk.ids, None
        if chunk.ids is None and keys is None and not snapshot.has_keys:
            return self._new_ids(count), None
        owners = snapshot.find_keys(keys) if keys is not None and snapshot.has_keys else np.full(count, -1)
        if chunk.ids is None:
            held = owners >= 0
            ids = owners.copy()
            ids[~held] = self._new_ids(count - int(held.sum()))
        else:
            ids = np.array(chunk.ids)
            held = snapshot.holds(ids)
        if keys is None and snapshot.has_keys and (self._mode is Mode.ADD or not held.all()):
            raise InvalidInputError("Every row of this index has a key, so new rows need keys= too.")
        if keys is not None:
            taken = (owners >= 0) & ((owners != ids) | (self._mode is Mode.ADD))
            if taken.any():
                place = int(taken.argmax())
                raise InvalidInputError(
                    f"Row {chunk.row_numbers[place]}: the key {keys[place].as_py()!r} belongs to id "
                    f"{owners[place]}. Use upsert with keys= alone to replace that row."
                )
        if self._mode is Mode.UPSERT:
            return ids, np.where(held, ids, -1)
        if held.any():
            place = int(held.argmax())
            raise InvalidInputError(
                f"Row {chunk.row_numbers[place]}: the id {ids[place]} exists. Use upsert to replace it."
            )
        return ids, None

    def _new_ids(self, count: int) -> IntArray:
        if count and self.next_id + count > ID_LIMIT:
            raise InvalidInputError(
                "Automatic ids follow the greatest id ever used, and none is left. Pass ids=."
            )
        first, self.next_id = self.next_id, self.next_id + count
        return np.arange(first, self.next_id, dtype=np.int64) if count else NO_IDS

    def _columns(self, chunk: Chunk, keys: pa.Array | None, existing: IntArray | None) -> pa.RecordBatch:
        from engine.attributes.schema import assemble, conform, decode

        schema, count, old = decode(self.definition.schema), len(chunk.vectors), None
        given = (keys is not None) + (0 if chunk.attributes is None else chunk.attributes.num_columns)
        if existing is not None and (chunk.gaps or given < len(schema)) and self._snapshot.definition.schema:
            old = conform(self._snapshot.columns(existing), schema, count)
        return assemble(schema, count, keys, chunk.attributes, old, chunk.gaps)


def _with_columns_of(source: Source, definition: Definition) -> Definition:
    """An index that had no build's table remembers the columns of the first that names its own."""
    if definition.layout != AWAITED_LAYOUT or not (layout := source.layout) or not layout.get("columns"):
        return definition
    return replace(definition, layout={name: layout[name] for name in _OF_COLUMNS})


def widened(snapshot: Snapshot, given: pa.Schema | None, wants_keys: bool = False) -> Definition:
    """The snapshot's definition, with any columns and types that these attributes bring."""
    from engine.attributes.schema import decode, encode, narrowed, widen
    from engine.attributes.vacancy import reopened

    old = snapshot.definition
    has_keys, known = old.has_keys or wants_keys, decode(old.schema)
    names = given.names if given else []
    is_known = has_keys == old.has_keys and set(names).issubset(old.attribute_names)
    if is_known and (not given or given.equals(narrowed(old.schema, *names), check_metadata=True)):
        return old
    tables = (table for part in snapshot.parts for table in part.columns.tables)
    schema = widen(reopened(known, given, tables) if given else known, old.has_keys, has_keys, given)
    if schema.equals(known, check_metadata=True):
        return old
    return replace(
        old, has_keys=has_keys, attribute_names=tuple(schema.names[has_keys:]), schema=encode(schema)
    )


def require_distinct(rows: Rows, has_keys: bool) -> None:
    """Refuse an id or key that repeats among rows bound for the catalog."""
    if len(rows.ids) < 2:
        return
    if has_keys and rows.columns is not None:
        from engine.attributes.writer import repeated_key_error

        seen: set[str] = set()
        for key in rows.columns.column(0).to_pylist():
            if key in seen:
                raise repeated_key_error(key)
            seen.add(key)
    ordered = np.sort(rows.ids)
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InvalidInputError(f"The id {repeats[0]} is given to more than one row. Ids must be unique.")


def check_first_scales(snapshot: Snapshot) -> None:
    """For a snapshot whose scales were taken from its rows. A column without any spread was given 1."""
    if 1.0 in (snapshot.settings.scales or ()):
        check_spread(chunk.vectors for chunk in snapshot.chunks())
