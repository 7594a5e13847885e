"""Queries whose queries are an index's own rows: radius joins and neighbour graphs."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from engine.catalog import Part, masks
from engine.errors import InvalidInputError, ResultTooLargeError
from engine.formats import GuessWarning
from engine.formats.columns import Layout, Names, listing
from engine.listing import masked_ids
from engine.metrics import parameters_of
from engine.planning.plan import MOST_HITS, Plan, too_large
from engine.planning.radius import within
from engine.planning.request import Request
from engine.querying import Querier
from engine.recall.own_rows import graph_plan, join_plan
from engine.results import GraphResult, Origin
from engine.search.task import COUNTERS, HITS, NEAREST, WITHIN

Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]

PAIRS_AT_ONCE = 1 << 21
_FIRST_BATCH = 256


def _rows(part: Part, mask: masks.Mask | None) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """(positions, vectors, ids) in tree order, so that one query's pages are still cached for the next."""
    for positions, ids in masked_ids(part.segment, mask):
        yield positions, part.segment.rows_at(positions), ids


def pairs_of(
    plan: Plan,
    part: Part,
    mask: masks.Mask | None,
    radius: float,
    threads: int | None,
    later_only: bool,
    order: np.ndarray | None = None,
    recall: float = 1.0,
) -> Iterator[Pairs]:
    """The part's rows in `mask` against a plan, in batches sized to keep the pairs in memory bounded.

    `order` rearranges their dimensions.
    """
    plan, batch = (
        join_plan(plan, part.segment, mask, radius, recall, threads, later_only, order),
        _FIRST_BATCH,
    )
    for positions, vectors, ids in _rows(part, mask):
        if order is not None:
            vectors = np.ascontiguousarray(vectors.take(order, axis=1))
        windows = np.column_stack([positions + 1, np.full_like(positions, part.segment.positions)])
        start = 0
        while start < len(ids):
            at = slice(start, start + batch)
            count = len(ids[at])
            try:
                distances, others, _, counters = within(
                    plan,
                    vectors[at],
                    np.full(count, radius),
                    threads,
                    windows[at] if later_only else windows[:0],
                    most_hits=2 * PAIRS_AT_ONCE,
                )
            except ResultTooLargeError:
                if count == 1:
                    first = windows[start, 0] if later_only else 0
                    yield from _many_pairs(plan, vectors[at], ids[at], radius, first)
                    start += 1
                batch = max(count // 4, 1)
                continue
            start += count
            batch = min(16 * batch, 1 << 16, max(count * PAIRS_AT_ONCE // (len(others) + 1), 1))
            if len(others):
                yield np.repeat(ids[at], counters[:, HITS]), others, distances


def _many_pairs(plan: Plan, row: np.ndarray, own: np.ndarray, radius: float, first: int) -> Iterator[Pairs]:
    """Those of one row that has too many for a batch, from the position `first` on, a window at a time."""
    step = max(PAIRS_AT_ONCE // len(plan.segments), 1)
    for start in range(first, max(segment.positions for segment in plan.segments), step):
        distances, others, _, _ = within(plan, row, np.full(1, radius), 1, np.array([[start, start + step]]))
        if len(others):
            yield own.repeat(len(others)), others, distances


def self_join(
    querier: Querier, radius: float, threads: int | None, where: str | None, params: Any, recall: float
) -> Iterator[Pairs]:
    """Each pair once, the lesser id first: a row looks only at later positions and later parts."""
    selection = querier.snapshot.select(where, None, params)
    for number, (part, mask) in enumerate(zip(querier.snapshot.parts, selection.masks, strict=True)):
        for searched, later_only in ((slice(number, number + 1), True), (slice(number + 1, None), False)):
            plan = querier.plan(Request(WITHIN), where, None, searched, params)
            if plan.segments:
                for left, right, distances in pairs_of(
                    plan, part, mask, radius, threads, later_only, None, recall
                ):
                    yield np.minimum(left, right), np.maximum(left, right), distances


def require_one_condition(other_where: str | None, other_params: Any) -> None:
    if other_where is not None or other_params is not None:
        raise InvalidInputError("other_where is for the rows of another index. Pass that as other.")


def joinable_order(left: Querier, right: Querier) -> np.ndarray | None:
    """Refuse indexes whose distances differ. Otherwise, their `_matching_order`."""
    ours, theirs = left.snapshot.settings, right.snapshot.settings
    for name in ("dimensions", "metric"):
        if getattr(ours, name) != getattr(theirs, name):
            raise InvalidInputError(
                f"a join needs the same {name} in both indexes, "
                f"not {getattr(ours, name)} and {getattr(theirs, name)}"
            )
    order = _matching_order(left.snapshot.layout, right.snapshot.layout, ours.dimensions)
    if (
        ours.scales
        and theirs.scales
        and np.take(ours.scales, range(ours.dimensions) if order is None else order).tolist()
        != list(theirs.scales)
    ):
        raise InvalidInputError(
            "a join needs the same scales in both indexes: build one with scales=other.info.scales"
        )
    if parameters_of(ours, order) != parameters_of(theirs):
        raise InvalidInputError(
            "a join needs the same metric_params in both indexes: "
            "build one with metric_params=other.info.metric_params"
        )
    if ours.function and theirs.function and ours.function.source is not theirs.function.source:
        raise InvalidInputError("a join needs the same function in both indexes: open them with one")
    return order


def cross_join(
    left: Querier,
    right: Querier,
    radius: float,
    threads: int | None,
    conditions: Sequence[tuple[Any, Any]],
    recall: float,
) -> Iterator[Pairs]:
    """`conditions` has the where and params of the left rows, and those of the right."""
    order = joinable_order(left, right)
    # Every metric is symmetric, and the cost goes by the queries, so the smaller index supplies them.
    asked, searched = (
        side.snapshot.select(where, None, params)
        for side, (where, params) in zip((left, right), conditions, strict=True)
    )
    if is_swapped := sum(asked.counts) > sum(searched.counts):
        left, right, asked, order = right, left, searched, None if order is None else np.argsort(order)
    where, params = conditions[not is_swapped]
    plan = right.plan(Request(WITHIN), where, params=params)
    return (
        (found, asking, distances) if is_swapped else (asking, found, distances)
        for part, mask in zip(left.snapshot.parts, asked.masks, strict=True)
        for asking, found, distances in pairs_of(plan, part, mask, radius, threads, False, order, recall)
    )


def _matching_order(left: Layout | None, right: Layout | None, dimensions: int) -> np.ndarray | None:
    """For each of the right index's dimensions, the left's of that name. None to match by position."""
    ours, theirs = ((layout or {}).get("columns") or () for layout in (left, right))
    if ours == theirs or len(ours) != len(theirs) or len(ours) < 2:
        return None
    found = [place for place in map(Names(ours).find, theirs) if place is not None]
    both = f"The coordinates of one index are {listing(ours)}, and those of the other {listing(theirs)}"
    if not found:
        warnings.warn(f"{both}. They are matched in that order.", GuessWarning, stacklevel=5)
        return None
    if len(set(found)) < len(ours):
        raise InvalidInputError(f"{both}. A join needs the same names: rename them, and build one again.")
    # A column of 64 bits is eight dimensions.
    return np.arange(dimensions).reshape(len(ours), -1)[found].reshape(-1)


def graph_pieces(querier: Querier, k: int, threads: int | None, recall: float) -> Iterator[GraphResult]:
    """The neighbour graph, some rows at a time, without keys or attributes."""
    exact, step = querier.plan(Request(NEAREST, k + 1)), max(1, PAIRS_AT_ONCE // (k + 1))
    for part in querier.snapshot.parts:
        plan = graph_plan(exact, part.segment, part.live, recall, threads)
        for _, vectors, ids in _rows(part, part.live):
            for start in range(0, len(ids), step):
                own = ids[start : start + step]
                distances, found, counters = plan.nearest(vectors[start : start + step], threads)
                # By id, not by distance 0. Where copies crowd a row out of its own list, the last goes.
                is_dropped = found == own[:, None]
                is_dropped[:, -1] |= ~is_dropped.any(axis=1)
                counters[:, HITS] -= 1
                kept = (each[~is_dropped].reshape(-1, k) for each in (distances, found))
                piece = GraphResult(next(kept), next(kept), counters, querier.origin)
                piece.query_ids = own
                yield piece


def whole_graph(querier: Querier, k: int, threads: int | None, recall: float) -> GraphResult:
    pieces = graph_pieces(querier, k, threads, recall)
    return querier.with_columns(in_order_of_id(pieces, querier.snapshot.rows, k, querier.origin))


def in_order_of_id(pieces: Iterator[GraphResult], rows: int, k: int, origin: Origin) -> GraphResult:
    """A graph's pieces as one, without keys or attributes."""
    if rows * k > MOST_HITS:
        raise too_large(rows * k)
    distances, ids = np.empty((rows, k)), np.empty((rows, k), np.int64)
    counters, query_ids, done = np.empty((rows, COUNTERS), np.int64), np.empty(rows, np.int64), 0
    for piece in pieces:
        at = slice(done, done + len(piece.ids))
        distances[at], ids[at], counters[at], query_ids[at] = *piece, piece.io.counters, piece.query_ids
        done = at.stop
    order = np.argsort(query_ids)
    distances = distances.take(order, axis=0)
    ids = ids.take(order, axis=0)
    graph = GraphResult(distances, ids, counters.take(order, axis=0), origin)
    graph.query_ids = query_ids[order]
    return graph
