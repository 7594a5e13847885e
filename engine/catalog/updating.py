"""Turns the arguments of `update` into places and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from engine.arrays import IntArray
from engine.attributes.buffers import arrow_integers
from engine.catalog import masks
from engine.catalog.draft import Draft
from engine.catalog.snapshot import Selection, Snapshot
from engine.errors import InvalidInputError
from engine.formats.labels import ROW
from engine.formats.tables import GivenAttributes
from engine.settings import PLACES_PER_PART

# A chunk is held as it was read, in order, as an edit and in a patch's records.
_COPIES, _MOST_CHUNK_BYTES, _BYTES_PER_ROW = 8, 256 << 20, 32


def update(draft: Draft, ids: Any, keys: Any, where: str | None, params: Any, attributes: Any) -> int:
    """Change the attributes of the rows named by one of ids, keys and a condition. Returns their number."""
    snapshot, (for_each, common) = draft.snapshot, _given(attributes)
    if for_each.columns and any(isinstance(named, set | frozenset) for named in (ids, keys)):
        raise InvalidInputError(
            "Cannot give each row its own value: a set has no order. Name the rows in a list."
        )
    _refuse_hiding_ids(snapshot, [*for_each.schema.names, *(common.column_names if common else ())])
    if where is not None:
        places = _selected(snapshot, snapshot.select(where, None, params))
    elif len(places := snapshot.locate(ids, keys)) > 1:
        _require_distinct(snapshot, places, by_key=keys is not None)
    if for_each.columns and len(for_each) != len(places):
        raise InvalidInputError(
            f"There are {len(places):,} rows to update, but attributes for {len(for_each):,}. "
            "Give a value for each row, or for all of them one that is not in a list."
        )
    if for_each.columns and where is not None:
        places = places[np.argsort(snapshot.ids_at(places))]
    row_bytes = _BYTES_PER_ROW + for_each.row_bytes() + (common.nbytes if common else 0)
    step = min(draft.maker.options.memory // _COPIES, _MOST_CHUNK_BYTES) // row_bytes + 1
    for start in range(0, len(places), step):
        rows = slice(start, min(start + step, len(places)))
        values = for_each.take(rows, None, ROW)
        if common:
            repeated = common.take(arrow_integers(np.zeros(rows.stop - start, np.int64)))
            schema = pa.schema([*values.schema, *repeated.schema])
            values = pa.Table.from_arrays([*values.columns, *repeated.columns], schema=schema)
        # A dict that lacks a name leaves that attribute of its row as it is.
        if whole := [name for name in values.column_names if name not in for_each.gaps]:
            draft.update(places[rows], values.select(whole) if for_each.gaps else values)
        for name, is_gap in for_each.gaps.items():
            if len(given := np.flatnonzero(~is_gap[rows])):
                draft.update(places[rows][given], values.select([name]).take(arrow_integers(given)))
    draft.settle()
    return len(places)


def _given(attributes: Any) -> tuple[GivenAttributes, pa.Table | None]:
    """The columns that have a value for each row, and one row of any that have one for all."""
    singles = {}
    if isinstance(attributes, Mapping):
        singles = {name: value for name, value in attributes.items() if _is_single(value)}
        attributes = {name: value for name, value in attributes.items() if name not in singles}
        singles |= {name: bytes(value) for name, value in singles.items() if isinstance(value, bytearray)}
        singles |= {
            name: pa.repeat(value, 1) for name, value in singles.items() if isinstance(value, pa.Scalar)
        }
    for_each = GivenAttributes(attributes)
    if not for_each.columns and not singles:
        raise InvalidInputError(
            'This update names no attribute. Give them as in attributes={"stars": [4, 5]}.'
        )
    return for_each, GivenAttributes(singles).take(slice(0, 1), None, ROW) if singles else None


def _refuse_hiding_ids(snapshot: Snapshot, names: list[str]) -> None:
    """A table from `select` has a column of ids. As an attribute, it would hide them from conditions."""
    if "id" in map(str.lower, names) and "id" not in map(str.lower, snapshot.attribute_names):
        raise InvalidInputError(
            "An update cannot change a row's id, or add an attribute of that name. "
            "Leave that column out, and name the rows with ids=."
        )


def _is_single(value: Any) -> bool:
    is_column = hasattr(value, "__iter__") and getattr(value, "shape", None) != ()
    return isinstance(value, str | bytes | bytearray | Mapping | pa.Scalar) or not is_column


def _selected(snapshot: Snapshot, selection: Selection) -> IntArray:
    pieces = [np.empty(0, np.int64)]
    for number, (part, mask) in enumerate(zip(snapshot.parts, selection.masks, strict=True)):
        for positions in masks.in_pieces(mask, part.positions, 1 << 20):
            is_row = part.ids_at(positions) >= 0 if part.has_padding else slice(None)
            pieces.append(positions[is_row] + number * PLACES_PER_PART)
    return np.concatenate(pieces)


def _require_distinct(snapshot: Snapshot, places: IntArray, by_key: bool) -> None:
    ordered = np.sort(places)
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        ids = snapshot.ids_at(repeats[:1])
        name = f"key {snapshot.keys_of(ids)[0].as_py()[:200]!r}" if by_key else f"id {ids[0]}"
        raise InvalidInputError(f"The {name} is given more than once. Name each row once.")
