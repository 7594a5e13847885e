"""Hits within a radius. Their number is not known beforehand, and may be more than memory holds."""

import threading
from dataclasses import replace

import numpy as np

from engine.kernels.heaps import SORTING_ROOM
from engine.pager.counter import CACHE_MISSES, OTHER_PAGES
from engine.pager.report import TotalIO
from engine.planning import plan as planning
from engine.planning.plan import NOTHING, Batch, Plan, too_large
from engine.search.hits import Found, TooManyHitsError, group_found
from engine.search.task import COUNT, HITS

# Room per query. Too little means searching again; much has a cost of its own.
_HITS_FIRST_TRY, _COSTLY_HITS_FIRST_TRY, _LEAST_ROOM = 32, 2048, 8192
# A chunk finds this many in a fraction of a second. Before it goes on, the whole result is estimated.
_HITS_BEFORE_ESTIMATING = 1 << 22
# The odds against refusing, on the strength of a sample, a result that would have fitted.
_ODDS = 1e9
_FIRST_SAMPLE = 8


class _Gathering:
    """One call. It sizes each chunk's room by the chunks before, and refuses before memory runs out."""

    def __init__(
        self,
        plan: Plan,
        queries: np.ndarray,
        limits: np.ndarray,
        windows: np.ndarray,
        most_hits: int,
        with_places: bool,
    ) -> None:
        self._plan, self._queries, self._limits, self._windows = plan, queries, limits, windows
        self._most_hits, self._answered, self._hits = most_hits, 0, 0
        self._least_room = self._room_per_query = (
            _COSTLY_HITS_FIRST_TRY if plan.is_costly else _HITS_FIRST_TRY
        )
        self._is_estimated, self._with_places = False, with_places
        self._lock = threading.Lock()
        self.pieces: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def search(self, batch: Batch, at: slice) -> None:
        counters, call = batch.counters[at], batch.call(limits=self._limits[at], windows=self._windows[at])
        room = 0
        misses: list[np.ndarray] = []
        while not misses or room:
            room = min(max(room, len(counters) * self._room_per_query, _LEAST_ROOM), self._most_hits)
            most = self._most_hits if self._is_estimated else min(self._most_hits, _HITS_BEFORE_ESTIMATING)
            call.assign(found=_found(room, most, self._with_places))
            counters[:, CACHE_MISSES] = 0  # a try that is given up leaves some as they were
            try:
                batch.run(at, call)
                room = call.found.count if call.found.count > room else 0
            except TooManyHitsError:
                self._estimate()
                if max(most, room) == self._most_hits:
                    raise too_large(self._most_hits * len(self._queries) // len(counters)) from None
            misses.append(counters[:, CACHE_MISSES].copy())
        if len(misses) > 1:  # an earlier try has fetched pages for this one
            counters[:, CACHE_MISSES] = np.minimum(sum(misses), counters[:, : OTHER_PAGES + 1].sum(axis=1))
        hits = call.found.count
        self._add(len(counters), hits)
        places = np.empty(hits * self._with_places, np.int64)
        piece = self.pieces[at.start] = np.empty(hits), np.empty(hits, np.int64), places
        starts = counters[:, HITS].cumsum() - counters[:, HITS]
        group_found(call.found, starts, *piece, np.empty(SORTING_ROOM))

    def _add(self, queries: int, hits: int) -> None:
        with self._lock:
            self._answered, self._hits = self._answered + queries, self._hits + hits
            self._room_per_query = max(self._least_room, 2 * self._hits // self._answered)
            expected = self._hits * len(self._queries) // self._answered
        if self._hits > self._most_hits:
            raise too_large(expected)
        if expected > self._most_hits:
            self._estimate()

    def _estimate(self) -> None:
        """Count the hits of ever more random queries, until the result is seen to fit or not to.

        If it fits, a query has at most `fair` hits on average. A product of factors (1 + hits / fair) / 2
        then has a mean of at most 1, and so only a chance of 1 / _ODDS of ever reaching _ODDS.
        """
        plan, count = self._plan, len(self._queries)
        with self._lock:
            if self._is_estimated:
                return
            counting = Plan(replace(plan.request, goal=COUNT), plan.parts, TotalIO(), plan.workspaces)
            random, fair, hits = np.random.default_rng(0), self._most_hits / count, np.empty(0)
            while not len(hits) or (hits.mean() > fair and len(hits) < count):
                picks = random.integers(count, size=max(len(hits), min(_FIRST_SAMPLE, count)))
                windows = self._windows[picks] if len(self._windows) else NOTHING
                hits = np.append(
                    hits, counting.count(self._queries[picks], self._limits[picks], 1, windows)[:, HITS]
                )
                if np.log((1 + hits / fair) / 2).sum() > np.log(_ODDS):
                    raise too_large(int(hits.mean() * count))
            self._room_per_query, self._is_estimated = max(self._room_per_query, int(2 * hits.mean())), True


def _found(room: int, most: int, with_places: bool) -> Found:
    return Found(
        distances=np.empty(room),
        ids=np.empty(room, np.int64),
        places=np.empty(room * with_places, np.int64),
        queries=np.empty(room, np.int32),
        most=most,
    )


def within(
    plan: Plan,
    queries: np.ndarray,
    limits: np.ndarray,
    threads: int | None,
    windows: np.ndarray = NOTHING,
    most_hits: int | None = None,
    with_places: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Every query's distances, ids and any places, one after another, and the counters."""
    if not plan.tasks or not len(queries):
        return np.empty(0), np.empty(0, np.int64), np.empty(0, np.int64), plan.unsearched(len(queries))
    batch = Batch(plan, queries, threads)
    gathering = _Gathering(plan, queries, limits, windows, most_hits or planning.MOST_HITS, with_places)
    counters = batch.each(lambda at: gathering.search(batch, at))
    if len(gathering.pieces) == 1:
        return *gathering.pieces[0], counters
    distances, ids, places = zip(
        *(gathering.pieces[start] for start in sorted(gathering.pieces)), strict=True
    )
    return np.concatenate(distances), np.concatenate(ids), np.concatenate(places), counters
