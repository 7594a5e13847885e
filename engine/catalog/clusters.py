"""Top-level clusters as users see them: labels on their way into an index, through a merge, and out."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from engine.arrays import IntArray
from engine.catalog.part import Part, StoredPart
from engine.errors import InvalidInputError
from engine.formats import Chunk, Source
from engine.segment.clusters import GIVEN, Labels
from engine.trees.nodes import END, LINK, START, UNUSED, entries_of

MOST_LABELS = 65_536
"""Each cluster takes a node and a run, however few its rows."""


def are_labels(clustering: Any) -> bool:
    return hasattr(clustering, "__len__") and not (
        isinstance(clustering, str | bytes) or hasattr(clustering, "fit_predict")
    )


def checked_labels(given: Any) -> IntArray:
    try:
        labels = np.asarray(given)
    except ValueError:  # ragged
        labels = np.array(None)
    with np.errstate(invalid="ignore"):
        is_whole = labels.dtype.kind in "iuf" and bool((labels == labels.astype(np.int64)).all())
    if labels.ndim != 1 or not is_whole or np.ma.is_masked(given):
        raise InvalidInputError(
            "As labels, clustering must be a flat list with a whole number for each row. "
            "For names, pass numpy.unique(names, return_inverse=True)[1]."
        )
    return labels.astype(np.int64)


def require_label_each(labels: IntArray, rows: int, is_final: bool = True) -> None:
    if len(labels) < rows or (is_final and len(labels) > rows):
        raise InvalidInputError(
            f"clustering has {len(labels):,} labels, but the input has {'' if is_final else 'at least '}"
            f"{rows:,} rows. Give one for each row."
        )


def labelled(source: Source, given: Any) -> tuple[Source, Labels]:
    """The same rows, and their labels by id, which are known once the rows have been read."""
    values, ranks = np.unique(checked_labels(given), return_inverse=True)
    if len(values) > MOST_LABELS:
        raise InvalidInputError(
            f"clustering has {len(values):,} different labels, and the most is {MOST_LABELS:,}. "
            "Keep finer labels as an attribute."
        )
    if source.rows is not None:
        require_label_each(ranks, source.rows)
    ids = np.full(len(ranks), -1)

    def noting_ids() -> Iterator[Chunk]:
        rows = 0
        for chunk in source.chunks():
            rows += len(chunk.vectors)
            require_label_each(ranks, rows + source.dropped, is_final=False)
            ids[chunk.row_numbers] = chunk.row_numbers if chunk.ids is None else chunk.ids
            yield chunk
        require_label_each(ranks, rows + source.dropped)

    @cache
    def by_id() -> tuple[IntArray, IntArray]:
        order = ids.argsort()
        return ids[order], ranks[order]

    chunks = noting_ids()
    watched = Source(next(chunks), source.rows, chunks)
    watched.layout = source.layout
    return watched, Labels(values, lambda wanted: by_id()[1][by_id()[0].searchsorted(wanted)])


def kept_labels(parts: Sequence[Part]) -> Labels | None:
    """Those that users gave the live rows of these parts, for a merge to keep."""
    sources = [
        (part, ranges)
        for part in parts
        if isinstance(part, StoredPart) and part.entry.clustering == GIVEN
        if len(ranges := cluster_ranges(part))
    ]
    if not sources:
        return None
    values = np.unique(np.concatenate([ranges[:, 0] for _, ranges in sources]))

    def ranks_of(ids: IntArray) -> IntArray:
        ranks = np.full(len(ids), len(values))
        for part, ranges in sources:
            labels, has_one = labels_at(ranges, part.positions_of(ids))
            ranks[has_one] = values.searchsorted(labels[has_one])
        return ranks

    return Labels(values, ranks_of)


def cluster_ranges(part: StoredPart) -> IntArray:
    """A row of (label, start, end) for each top-level cluster, in tree order."""
    segment = part.segment
    if segment.header.clusters or segment.header.version > 1 or part.entry.clustering in ("none", GIVEN):
        return segment.clusters()
    # Format 1 tells them by the order of its nodes. One cluster needs no node above it, and more than
    # sixteen are grouped under the nodes that follow the root.
    root = segment.header.root
    if root == 0:
        return np.array([[0, 0, segment.positions]])
    top = np.concatenate(entries_of(segment.nodes())[root:])
    top = top[(top[:, LINK] != UNUSED) & (top[:, LINK] < root)]
    top = top[np.argsort(top[:, START])]
    return np.column_stack([np.arange(len(top)), top[:, START], top[:, END]])


def labels_at(ranges: IntArray, positions: IntArray) -> tuple[IntArray, np.ndarray]:
    """Each position's label, and whether it has one."""
    if not len(ranges):
        return np.zeros(len(positions), np.int64), np.zeros(len(positions), np.bool_)
    found = ranges[:, 1].searchsorted(positions, "right") - 1
    return ranges[found, 0], (found >= 0) & (positions < ranges[found, 2])
