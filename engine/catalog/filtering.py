"""Which rows of a part pass a condition, or have one of some ids.

A segment's verdicts are kept under the files that they were read from, so a new patch makes new ones. The few
rows that the catalog has edited are judged again whenever those edits differ, in either direction of time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.edits import NO_EDITS
from engine.catalog.masks import Mask
from engine.catalog.part import KeptScan, Part, Piece, StoredPart, Verdicts
from engine.errors import InvalidInputError
from engine.pager.file import Reads

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.conditions.condition import Condition

# A segment keeps the columns of a recurring condition in memory, if they take no more than this.
_MOST_KEPT_BYTES = 32 << 20


class Match(NamedTuple):
    """The rows of a part that pass a filter, and what was read to find them."""

    mask: Mask | None
    rows: int
    reads: tuple[Reads, ...] = ()


def among(part: Part, ids: IntArray) -> Match:
    """The live rows with these ids."""
    mask, reads = masks.empty(part.positions), Reads()
    positions = part.positions_of(ids, reads)
    masks.insert(mask, positions[positions >= 0])
    return Match(mask, masks.count(mask), (reads,))


def passing(part: Part, condition: Condition, schema: pa.Schema) -> Match:
    """The live rows that pass. `schema` has the columns that the condition names."""
    if not condition.uses_id and not part.columns.sources(condition.names):
        all_pass = condition.passes(np.zeros(1, np.int64), {})[0]
        return Match(part.live, part.rows) if all_pass else Match(masks.empty(part.positions), 0)
    verdicts = (
        _kept(part, condition, schema) if isinstance(part, StoredPart) else _judged(part, condition, schema)
    )
    mask = verdicts.passed if part.live is None else verdicts.passed & part.live
    return Match(mask, masks.count(mask), (verdicts.reads,))


def _kept(part: StoredPart, condition: Condition, schema: pa.Schema) -> Verdicts:
    edited = tuple(filter(None, map(part.edits.tables.get, condition.names)))
    key = (
        condition,
        tuple(table.tag for table in part.columns.sources(condition.names) if table not in edited),
    )
    known = part.files.verdicts.get(key, lambda: _judged(part, condition, schema)._replace(edited=edited))
    # Rows that another snapshot skipped may be live in an older one, or after a rollback.
    is_covered = known.skipped is None or (part.live is not None and not (known.skipped & part.live).any())
    if is_covered and known.edited == edited:
        return known
    doubtful = masks.empty(part.positions) if known.skipped is None else known.skipped.copy()
    for table in {*known.edited} ^ {*edited}:
        assert table.positions is not None
        masks.insert(doubtful, table.positions)
    again = _judged(part, condition, schema, doubtful)
    known.reads.misses += again.reads.misses
    verdicts = Verdicts(known.passed & ~doubtful | again.passed, known.reads, again.skipped, edited)
    part.files.verdicts.put(key, verdicts)
    return verdicts


def _judged(part: Part, condition: Condition, schema: pa.Schema, mask: Mask | None = None) -> Verdicts:
    passed, skipped, reads = masks.empty(part.positions), None, Reads()
    if mask is None and isinstance(part, StoredPart) and not part.segment.pages.is_cached:
        pieces = _recurring_scan(part, schema, reads, condition.uses_id)
    else:
        pieces = part.scan(schema, mask, reads, condition.uses_id)
    for positions, ids, batch in pieces:
        columns = dict(zip(condition.names, batch.columns, strict=True))
        try:
            masks.insert(passed, positions[condition.passes(ids, columns)])
        except InvalidInputError:
            if part.live is None or (live := masks.contains(part.live, positions)).all():
                raise
            masks.insert(passed, positions[live][condition.passes(ids, columns, only=live)])
            skipped = np.zeros_like(passed) if skipped is None else skipped
            masks.insert(skipped, positions[~live])
    return Verdicts(passed, reads, skipped)


def _recurring_scan(part: StoredPart, schema: pa.Schema, reads: Reads, with_ids: bool) -> Iterator[Piece]:
    """As `Part.scan` of every row. From the second time, what the files gave is kept."""
    from engine.attributes.columns import overlaid

    key = (schema, with_ids, *(file.table.tag for file in part.tables))
    kept = part.files.scans.get(key, KeptScan)
    if kept.pieces is not None:
        reads.pages += kept.pages
    elif kept.bytes <= _MOST_KEPT_BYTES:
        pieces = list(replace(part, edits=NO_EDITS).scan(schema, None, reads, with_ids))
        kept.pages, kept.pieces = reads.pages, pieces
    else:
        size = 0
        for piece in part.scan(schema, None, reads, with_ids):
            size += piece.columns.get_total_buffer_size() + 2 * piece.positions.nbytes
            yield piece
        kept.bytes = size
        return
    edits = [table for name in schema.names if (table := part.edits.tables.get(name))]
    for positions, ids, batch in kept.pieces:
        layers = [(np.arange(len(batch)), batch)]
        for table in edits if len(batch) else ():
            assert table.positions is not None
            start, stop = table.positions.searchsorted([positions[0], positions[-1] + 1])
            layers.append((positions.searchsorted(table.positions[start:stop]), table.batch[start:stop]))
        yield Piece(positions, ids, overlaid(schema, len(batch), layers))
