"""When pending rows become a segment, and which segments and patches are merged."""

from collections.abc import Collection, Sequence

import numpy as np

from engine.arrays import IntArray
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
# Beyond this, a segment's edits move from the catalog to a patch.
MAX_EDIT_BYTES = 1 << 18
# A hit looks into each patch of its segment.
MAX_PATCHES = 8
# A patch of more than this share of the positions covers them all, so that no long list of them is held.
MAX_SPARSE_SHARE = 1 / 8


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


def plan_patch(part: StoredPart, edited: Collection[str]) -> tuple[set[str], IntArray | None, list[int]]:
    """The columns and positions (None for all) of a patch that takes these columns' edits and some patches.

    Also the numbers of the patches that stay. Any choice is right, since the new one gets the latest values.
    """
    names, patches = set(edited), part.entry.patches
    positions = _union(part, [part.edits.tables[name].positions for name in edited])
    kept = sorted(range(len(patches)), key=lambda number: patches[number].file.bytes)
    while True:
        rows = part.positions if positions is None else len(positions)
        taken = [
            n for n in kept if patches[n].rows < SIZE_RATIO * rows and not names.isdisjoint(patches[n].names)
        ]
        if not (taken := taken or kept[: len(kept) >= MAX_PATCHES]):
            return names, positions, sorted(kept)
        kept = [number for number in kept if number not in taken]
        names.update(*(patches[number].names for number in taken))
        positions = _union(part, [positions, *(part.patches[number].table.positions for number in taken)])


def _union(part: StoredPart, lists: list[IntArray | None]) -> IntArray | None:
    most = MAX_SPARSE_SHARE * part.positions
    sparse = [positions for positions in lists if positions is not None and len(positions) <= most]
    if len(sparse) < len(lists):
        return None
    ordered = np.sort(np.concatenate(sparse))
    union = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return union if len(union) <= most else None
