"""The shards' answers as one. No id is in two shards, so (distance, id) orders hits as in one index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from engine.catalog.groups import Numbering
from engine.kernels.compiler import EntryPoint
from engine.kernels.heaps import precedes
from engine.kernels.spans import Doubles, Longs
from engine.planning.plan import MOST_HITS, too_large
from engine.results import RadiusResult, SearchResult
from engine.search.task import EXPECTED_LOSS, HITS

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Answer:
    """Hits without padding, one query after another, and each query's counters. A count has no hits."""

    distances: np.ndarray
    ids: np.ndarray
    counters: np.ndarray
    columns: pa.Table | None = None
    least_pages: int = 0
    """Under a budget: the most that any shard needs to reach a row."""
    is_refused: bool = False
    """Whether a shard has not searched at all, for lack of pages."""

    @classmethod
    def of(cls, result: SearchResult | RadiusResult) -> Answer:
        is_hit = result.ids >= 0
        return cls(result.distances[is_hit], result.ids[is_hit], result.io.counters, result.columns)


def concatenate(answers: Sequence[Answer]) -> Answer:
    """The answers to several blocks of queries, one after another."""
    if (hits := sum(len(answer.ids) for answer in answers)) > MOST_HITS:
        raise too_large(hits)
    least_pages, columns = max(answer.least_pages for answer in answers), None
    if refused := [answer for answer in answers if answer.is_refused]:
        return replace(refused[0], least_pages=least_pages)
    if answers[0].columns is not None:
        import pyarrow as pa

        columns = pa.concat_tables([answer.columns for answer in answers])
    return Answer(
        np.concatenate([answer.distances for answer in answers]),
        np.concatenate([answer.ids for answer in answers]),
        np.concatenate([answer.counters for answer in answers]),
        columns,
        least_pages,
    )


@EntryPoint
def interleave(
    distances: Doubles, ids: Longs, heads: Longs, ends: Longs, counts: Longs, order: Longs
) -> None:
    """Fill `order` with the places of each query's first `counts` hits, from lists that are sorted already.

    `heads` and `ends` bound the lists: for each query, one from every shard.
    """
    shards, done = len(heads) // len(counts), 0
    for query in range(len(counts)):
        for _ in range(counts[query]):
            best, distance, row_id = -1, 0.0, 0
            for each in range(query * shards, (query + 1) * shards):
                at = heads[each]
                if at < ends[each] and (best < 0 or precedes(distances[at], ids[at], distance, row_id)):
                    best, distance, row_id = each, distances[at], ids[at]
            order[done] = heads[best]
            heads[best] += 1
            done += 1


def _best_of_groups(order: np.ndarray, counts: np.ndarray, values: pa.ChunkedArray, k: int) -> np.ndarray:
    """Of all hits in order, the first of each query's first k groups. Sets `counts` to how many those are."""
    queries = np.repeat(np.arange(len(counts)), counts)
    groups = Numbering().of(values.combine_chunks())[order]
    firsts = np.sort(np.unique(queries << 32 | groups, return_index=True)[1])
    queries = queries[firsts]
    is_kept = np.arange(len(firsts)) - queries.searchsorted(queries) < k
    counts[:] = np.bincount(queries[is_kept], minlength=len(counts))
    return np.asarray(order[firsts[is_kept]])


def merge(k: int | None, group_by: str | None, *answers: Answer) -> Answer:
    """Every shard's answer to the same queries as one, with each query's nearest k if there is a k.

    The best hit of one of the k nearest groups is also among the k groups of its own shard.
    """
    whole, count = concatenate(answers), len(answers[0].counters)
    if whole.is_refused:
        return whole
    counters = np.sum([answer.counters for answer in answers], axis=0)
    counters[:, EXPECTED_LOSS] = np.max([answer.counters[:, EXPECTED_LOSS] for answer in answers], axis=0)
    if not len(whole.ids):
        return replace(whole, counters=counters)
    if k is not None and group_by is None:
        counters[:, HITS] = np.minimum(counters[:, HITS], k)
    sizes, order = whole.counters[:, HITS], np.empty(counters[:, HITS].sum(), np.int64)
    heads, ends = (each.reshape(-1, count).T.copy() for each in (sizes.cumsum() - sizes, sizes.cumsum()))
    interleave(whole.distances, whole.ids, heads.ravel(), ends.ravel(), counters[:, HITS].copy(), order)
    if k is not None and group_by is not None:
        assert whole.columns is not None
        named = [name.lower() for name in whole.columns.column_names].index(group_by.lower())
        order = _best_of_groups(order, counters[:, HITS], whole.columns.column(named), k)
    columns = None if whole.columns is None else whole.columns.take(order)
    return Answer(whole.distances[order], whole.ids[order], counters, columns, whole.least_pages)


def padded(answer: Answer, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The distances and ids as (m, k) arrays."""
    is_hit = np.arange(k) < answer.counters[:, HITS, None]
    distances, ids = np.full(is_hit.shape, np.inf), np.full(is_hit.shape, -1, np.int64)
    distances[is_hit], ids[is_hit] = answer.distances, answer.ids
    return distances, ids
