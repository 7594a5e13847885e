"""Which rows of a part pass a condition, or have one of some ids.

A segment's verdicts are kept under the files that they were read from, so a new patch makes new ones. The few
rows that the catalog has edited are judged again whenever those edits differ, in either direction of time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from engine.arrays import IntArray
from engine.catalog import masks
from engine.catalog.masks import Mask
from engine.catalog.part import Part, StoredPart, Verdicts
from engine.errors import InvalidInputError
from engine.pager.file import Reads

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.conditions.condition import Condition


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
    for positions, ids, batch in part.scan(schema, mask, reads, condition.uses_id):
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
