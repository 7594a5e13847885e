"""Rows by what is known of them, without their vectors: `select` and `in`."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.arguments import whole_number
from engine.arrays import IntArray
from engine.catalog import Selection, Snapshot, masks
from engine.catalog.clusters import cluster_ranges, labels_at
from engine.catalog.part import StoredPart
from engine.errors import InvalidInputError, ResultTooLargeError
from engine.formats.labels import as_ids, as_keys
from engine.results import joined_table
from engine.segment import Segment
from engine.segment.clusters import GIVEN
from engine.system.process import memory_limit

if TYPE_CHECKING:
    import pyarrow as pa

_POSITIONS_AT_ONCE = 1 << 20
# Columns are fetched for few rows first, to learn how many rows make a piece of this size.
_FIRST_ROWS, _PIECE_BYTES = 256, 8 << 20
_MOST_BYTES = memory_limit() // 4


def masked_ids(segment: Segment, mask: masks.Mask | None) -> Iterator[tuple[IntArray, IntArray]]:
    """The (positions, ids) of the rows in a mask, in tree order, so few at a time that their vectors fit."""
    step = _PIECE_BYTES // (segment.header.shape.row_bytes + 32) + 1
    for start in range(0, segment.positions, _POSITIONS_AT_ONCE):
        stop = min(start + _POSITIONS_AT_ONCE, segment.positions)
        if mask is None:
            positions = np.arange(start, stop)
        else:
            positions = start + masks.members(mask[start >> 3 : (stop + 7) >> 3])
            positions = positions[: positions.searchsorted(stop)]
        if not (is_row := (ids := segment.ids_at(positions)) >= 0).all():
            positions, ids = positions[is_row], ids[is_row]
        for first in range(0, len(ids), step):
            yield positions[first : first + step], ids[first : first + step]


def _least_ids(snapshot: Snapshot, selection: Selection, count: int) -> IntArray:
    """Ascending."""
    pieces, held = [np.empty(0, np.int64)], 0
    for part, mask, rows in zip(snapshot.parts, selection.masks, selection.counts, strict=True):
        for _, ids in masked_ids(part.segment, mask) if count and rows else ():
            pieces.append(ids)
            if (held := held + len(ids)) > 2 * count:
                pieces, held = [np.partition(np.concatenate(pieces), count)[:count]], count
    return np.sort(np.concatenate(pieces))[:count]


def require_room(rows: int, size: float) -> None:
    """Refuse a table of so many bytes, if it is too large."""
    if size > _MOST_BYTES:
        raise ResultTooLargeError(
            f"the {rows:,} rows would take about {size / 1e9:,.1f} GB, which is too much for this machine's "
            "memory. Give a limit, or use chunks(where=), which streams."
        )


def selected_pieces(snapshot: Snapshot, selection: Selection, limit: Any) -> Iterator[pa.Table]:
    """The selected rows' ids, keys and attributes in order of id, as at least one table of bounded size."""
    import pyarrow as pa

    count = sum(selection.counts)
    if limit is not None:
        count = min(count, whole_number(limit, "limit", least=0))
    require_room(count, 8 * count)
    ids, start, step = _least_ids(snapshot, selection, count), 0, _FIRST_ROWS
    while not start or start < count:
        some = ids[start : start + step]
        columns = pa.Table.from_batches([snapshot.columns(some)]) if snapshot.definition.schema else None
        yield (piece := joined_table({"id": some}, columns))
        if (start := start + step) < count:
            step = min(16 * step, step * _PIECE_BYTES // piece.nbytes + 1)


def select(snapshot: Snapshot, selection: Selection, limit: Any) -> pa.Table:
    """The same as one table."""
    import pyarrow as pa

    pieces: list[pa.Table] = []
    size = 0
    for piece in selected_pieces(snapshot, selection, limit):
        pieces.append(piece)
        require_room(sum(map(len, pieces)), size := size + piece.get_total_buffer_size())
    return pa.concat_tables(pieces)


def holds(snapshot: Snapshot, item: Any) -> bool:
    """Whether a live row has this key or id."""
    if isinstance(item, Sized) and not isinstance(item, str | bytes):
        raise InvalidInputError(
            f"`in` takes one key or id, not {type(item).__name__}. "
            "For several, use count or select with where='key in $keys'."
        )
    try:
        labels = as_keys(item) if isinstance(item, str) else as_ids(item) if isinstance(item, Real) else None
    except InvalidInputError:  # No row could have it.
        return False
    if isinstance(item, str):
        return snapshot.has_keys and bool(snapshot.places_of_keys(labels)[0] >= 0)
    return labels is not None and bool(snapshot.holds(labels)[0])


def named_ids(call: str, ids: Any, keys: Any, ids_of: Any) -> IntArray:
    """The ids of the rows that a call names by one of `ids` and `keys`."""
    if (ids is None) == (keys is None):
        raise InvalidInputError(f"{call} takes exactly one of ids and keys=.")
    return as_ids(ids if keys is None else ids_of(keys))


def clusters_of(snapshot: Snapshot) -> pa.Table:
    """Each segment found its own clusters, so their numbers run on. A user's labels stay as they are."""
    import pyarrow as pa

    from engine.attributes.buffers import arrow_integers

    none = np.empty(0, np.int64)
    pieces, numbered = [(none, none, np.empty(0, np.bool_))], 0
    for part in snapshot.parts:
        ranges = cluster_ranges(part) if isinstance(part, StoredPart) else none.reshape(0, 3)
        if snapshot.settings.clustering != GIVEN:
            ranges = np.column_stack([numbered + np.arange(len(ranges)), ranges[:, 1:]])
            numbered += len(ranges)
        pieces += [(ids, *labels_at(ranges, at)) for at, ids in masked_ids(part.segment, part.live)]
    ids, labels, has_one = map(np.concatenate, zip(*pieces, strict=True))
    order = ids.argsort()
    return pa.table(
        {"id": arrow_integers(ids[order]), "cluster": arrow_integers(labels[order], has_one[order])}
    )
