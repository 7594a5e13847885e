"""When pending rows become a segment, and which segments are merged."""

from collections.abc import Sequence

from engine.catalog.part import Part, StoredPart
from engine.catalog.pending import Pending

# Every query scans the pending rows, and every open reads them.
MAX_PENDING_ROWS = 2048
MAX_PENDING_BYTES = 1 << 20
# Beyond this, a segment's recent deletions move from the catalog to a file.
MAX_RECENT_DELETIONS = 4096
# Each segment has this many times the rows of all smaller ones together, so a billion rows make about
# ten segments at worst, and a row is rewritten about three times for each fivefold growth.
SIZE_RATIO = 4
# A segment is rewritten once more than this share of it is deleted.
MAX_DELETED_SHARE = 0.25


def fits_in_catalog(rows: int, size: int) -> bool:
    """Whether so many rows and bytes may be pending."""
    return rows <= MAX_PENDING_ROWS and size <= MAX_PENDING_BYTES


def plan_merge(stored: Sequence[StoredPart], pending: Pending) -> list[Part]:
    """The parts to rewrite as one segment next. Empty when the index is in shape."""
    parts: list[Part] = list(stored)
    overflowing = pending.rows > 0 and not fits_in_catalog(len(pending.held_ids), pending.bytes)
    if overflowing:
        parts.append(pending)
    parts.sort(key=lambda part: part.rows)
    smaller = merged = 0
    for place, part in enumerate(parts):
        if part.rows < SIZE_RATIO * smaller:
            merged = place + 1
        smaller += part.rows
    if merged:
        return parts[:merged]
    if overflowing:
        return [pending]
    wasteful: list[Part] = [part for part in stored if part.rows < (1 - MAX_DELETED_SHARE) * part.entry.rows]
    return wasteful[:1]
