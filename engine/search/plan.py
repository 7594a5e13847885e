"""A request made ready for particular segments and filters, and run over batches of queries."""

import math
import os
import resource
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from engine.errors import ResultTooLargeError
from engine.pager.mapping import empty_page_set
from engine.pager.reading import DamagedPageError
from engine.search.driver import group_found, search_segment
from engine.search.request import Request
from engine.search.routes import NEVER, may_share
from engine.search.state import (
    COUNT,
    COUNTERS,
    HITS,
    OTHER_PAGES,
    Search,
    Task,
)
from engine.search.tasks import Searched, tasks_for
from engine.search.workspace import Workspaces, candidate_room
from engine.settings import STORED_TYPES
from engine.threads import share_out, thread_count

QUERY_TYPES = {np.dtype(name): code for code, name in enumerate(STORED_TYPES)}

HIT_BYTES = 16
MOST_HITS = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4 // HIT_BYTES
"""A result may take a quarter of the machine's memory."""

_DESCENTS_AT_ONCE = 4096
_COSTLY_DESCENTS_AT_ONCE = 64
_LEAST_DESCENTS_SHARED_OUT = 200
# Room per query for hits within a radius. Too little means searching again; much has a cost of its own.
_HITS_FIRST_TRY, _COSTLY_HITS_FIRST_TRY = 32, 2048
_LEAST_ROOM = 8192
_STRAY_FAULTS = 32
_NOTHING = np.empty(0)


def too_large(hits: int) -> ResultTooLargeError:
    return ResultTooLargeError(
        f"the result would hold {hits:,} hits, or {hits * HIT_BYTES / 1e9:,.1f} GB, which is too much "
        "for this machine's memory. Ask for fewer at a time, "
        "or use count_radius, join or nearest, which stream."
    )


def _equal_chunks(count: int, most: int, threads: int) -> list[slice]:
    """As few as keep every thread busy, since a chunk's queries share their work."""
    chunks = min(count, -(-count // (most * threads)) * threads)
    return [slice(number * count // chunks, (number + 1) * count // chunks) for number in range(chunks)]


def _shrinking_chunks(count: int, threads: int) -> list[slice]:
    """Smaller toward the end, so that threads finish together even if one is slow to wake."""
    chunks, start = [], 0
    while start < count:
        # Each round shares out most of what is left, because every chunk waits once for the GIL.
        left = count - start
        is_last = threads == 1 or left < max(count // 8, threads * _LEAST_DESCENTS_SHARED_OUT // 2)
        share = min(-(-(left if is_last else left * 5 // 6) // threads), _DESCENTS_AT_ONCE)
        for first in range(start, min(start + threads * share, count), share):
            chunks.append(slice(first, min(first + share, count)))
        start = chunks[-1].stop
    return chunks


class Plan:
    """Immutable, and safe to share between threads.

    Parameters
    ----------
    parts
        Every segment, largest first.
    totals
        Where to add the counters of every query.
    workspaces
        A cache of working memory, shared by all plans for these segments.
    """

    def __init__(
        self,
        request: Request,
        parts: Sequence[Searched],
        totals: np.ndarray,
        workspaces: dict[Any, Workspaces],
        filter_pages: int = 0,
    ) -> None:
        self.request = request
        self._parts, self._workspaces, self._filter_pages = parts, workspaces, filter_pages
        self._totals = totals
        k = min(request.most_hits or request.k, sum(part.rows for part in parts))
        tasks = tasks_for(request, parts, k, totals, filter_pages)
        self.segments, self._tasks = [segment for segment, _ in tasks], [task for _, task in tasks]
        self._is_costly = any(task.seed_rows >= 0 and task.segment.root >= 0 for task in self._tasks)
        self._least_screened = min((task.least_screened for task in self._tasks), default=NEVER)
        if self._tasks:
            self._search_segment = search_segment.compiled
            segments, room = [segment for segment, _, _ in parts], candidate_room(k)
            sweeps = (self._is_costly and may_share(request)) or self._least_screened < NEVER
            for shares_sweeps in {False, sweeps} - {key[0] for key in list(workspaces) if key[1] == room}:
                workspaces[shares_sweeps, room] = Workspaces(segments, shares_sweeps, room)
            self._alone, self._together = workspaces[False, room], workspaces[sweeps, room]

    def _run(
        self,
        search: Search,
        queries: np.ndarray,
        distances: np.ndarray,
        ids: np.ndarray,
        counters: np.ndarray,
        tasks: list[Task] | None = None,
    ) -> None:
        """One chunk through every segment. After a failure the workspace must not be used again."""
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt if self._is_costly else 0
        query_type, checked = QUERY_TYPES[queries.dtype], 0
        try:
            for task in tasks or self._tasks:
                checked += self._search_segment(task, search, queries, query_type, distances, ids, counters)
        except DamagedPageError:
            raise self.segments[self._tasks.index(task)].pages.damage(
                search.task.segment.file.damaged_page
            ) from None
        if (
            self._is_costly
            and resource.getrusage(resource.RUSAGE_SELF).ru_majflt - faults > 2 * checked + _STRAY_FAULTS
        ):
            # Pages that had been read are on disk again, and without announcing they come one by one.
            for segment in self.segments:
                segment.pages.forget()

    def _in_chunks(self, count: int, threads: int | None, work: Callable[[Search, slice], None]) -> None:
        threads = thread_count(threads)
        is_screened = count >= self._least_screened
        pool = self._together if is_screened or (self._is_costly and count > 1) else self._alone
        if self._is_costly or is_screened:
            chunks = _equal_chunks(count, pool.slots if pool.slots > 1 else _COSTLY_DESCENTS_AT_ONCE, threads)
        else:
            chunks = _shrinking_chunks(count, min(threads, 1 + count // _LEAST_DESCENTS_SHARED_OUT))

        def run_chunk(chunk: slice) -> None:
            try:
                search = pool.idle.pop()
            except IndexError:
                search = pool.new()
            work(search, chunk)
            pool.idle.append(search)

        share_out(run_chunk, chunks, threads)

    def _unsearched(self, count: int) -> np.ndarray:
        counters = np.zeros((count, COUNTERS), np.int64)
        counters[:, OTHER_PAGES] = self._filter_pages
        self._totals[HITS] += count
        self._totals[OTHER_PAGES] += count * self._filter_pages
        return counters

    def nearest(self, queries: np.ndarray, threads: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Distances, ids and counters, a row per query."""
        count, k = len(queries) if queries.ndim == 2 else 1, self.request.k
        if count * k > MOST_HITS:
            raise too_large(count * k)
        distances, ids = np.empty((count, k)), np.empty((count, k), np.int64)
        counters = np.empty((count, COUNTERS), np.int64)
        if not self._tasks:
            distances[:], ids[:] = math.inf, -1
            return distances, ids, self._unsearched(count)
        if count == 1 and (threads is None or thread_count(threads)):
            idle = self._alone.idle
            try:
                search = idle.pop()
            except IndexError:
                search = self._alone.new()
            self._run(search, queries, distances, ids, counters)
            idle.append(search)
            return distances, ids, counters
        rows = queries.reshape(count, queries.shape[-1])
        self._in_chunks(
            count,
            threads,
            lambda search, at: self._run(search, rows[at], distances[at], ids[at], counters[at]),
        )
        return distances, ids, counters

    def _run_limited(
        self,
        search: Search,
        queries: np.ndarray,
        limits: np.ndarray,
        windows: np.ndarray,
        counters: np.ndarray,
    ) -> None:
        search.assign(limits=limits, windows=windows)
        self._run(search, queries, _NOTHING, _NOTHING, counters)
        search.assign(limits=_NOTHING, windows=_NOTHING)

    def count(
        self, queries: np.ndarray, limits: np.ndarray, threads: int | None, windows: np.ndarray = _NOTHING
    ) -> np.ndarray:
        """The counters of a COUNT request. `windows` has a (start, end) of positions for each query."""
        if not self._tasks:
            return self._unsearched(len(queries))
        counters = np.empty((len(queries), COUNTERS), np.int64)
        self._in_chunks(
            len(queries),
            threads,
            lambda search, at: self._run_limited(search, queries[at], limits[at], windows[at], counters[at]),
        )
        return counters

    def within(
        self,
        queries: np.ndarray,
        limits: np.ndarray,
        threads: int | None,
        windows: np.ndarray = _NOTHING,
        most_hits: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every query's distances and ids, one after another, and the counters."""
        if not self._tasks or not len(queries):
            return np.empty(0), np.empty(0, np.int64), self._unsearched(len(queries))
        counters = np.empty((len(queries), COUNTERS), np.int64)
        first_room = _COSTLY_HITS_FIRST_TRY if self._is_costly else _HITS_FIRST_TRY
        tally = _Tally(
            len(queries),
            most_hits or MOST_HITS,
            first_room,
            lambda: self._count_all(queries, limits, windows),
        )
        pieces: dict[int, tuple[np.ndarray, np.ndarray]] = {}

        def work(search: Search, at: slice) -> None:
            count = at.stop - at.start
            room = max(count * tally.room_per_query, _LEAST_ROOM)
            for is_retry in (False, True):
                search.assign(
                    found_distances=np.empty(room),
                    found_ids=np.empty(room, np.int64),
                    found_queries=np.empty(room, np.int32),
                )
                self._run_limited(search, queries[at], limits[at], windows[at], counters[at])
                if not is_retry:
                    tally.add(count, search.found)
                if search.found <= room:
                    break
                room = search.found
            pieces[at.start] = np.empty(search.found), np.empty(search.found, np.int64)
            group_found(search, counters[at, HITS].cumsum() - counters[at, HITS], *pieces[at.start])
            search.assign(found_distances=_NOTHING, found_ids=_NOTHING, found_queries=_NOTHING)

        self._in_chunks(len(queries), threads, work)
        if len(pieces) == 1:
            return *pieces[0], counters
        distances, ids = zip(*(pieces[start] for start in sorted(pieces)), strict=True)
        return np.concatenate(distances), np.concatenate(ids), counters

    def _count_all(self, queries: np.ndarray, limits: np.ndarray, windows: np.ndarray) -> int:
        uncounted = np.zeros(COUNTERS, np.int64)
        counting = Plan(replace(self.request, goal=COUNT), self._parts, uncounted, self._workspaces)
        return int(counting.count(queries, limits, 1, windows)[:, HITS].sum())

    def pages_touched(self, query: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """One query's counters, and for each segment the pages that it needed."""
        if not self._tasks:
            return self._unsearched(1), []
        search, counters, pages = self._alone.new(), np.empty((1, COUNTERS), np.int64), []
        distances, ids = np.empty(self._tasks[0].k), np.empty(self._tasks[0].k, np.int64)
        accessed = empty_page_set(max(segment.regions.end for segment in self.segments))
        search.assign(accessed=accessed)
        for task in self._tasks:
            self._run(search, query, distances, ids, counters, [task])
            words = accessed.array("words")
            pages.append(np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")))
        return counters, pages


class _Tally:
    """Watches a radius search's hits, to size its buffers and to refuse it before memory runs out."""

    def __init__(
        self, queries: int, most_hits: int, room_per_query: int, count_all: Callable[[], int]
    ) -> None:
        self.room_per_query = self._least_room = room_per_query
        self._queries, self._most_hits, self._count_all = queries, most_hits, count_all
        self._answered = self._hits = 0
        self._total: int | None = None
        self._lock = threading.Lock()

    def add(self, queries: int, hits: int) -> None:
        with self._lock:
            self._answered += queries
            self._hits += hits
            self.room_per_query = max(self._least_room, 2 * self._hits // self._answered)
            if self._total is None and self._hits * self._queries > self._most_hits * self._answered:
                self._total = self._hits if self._answered == self._queries else self._count_all()
            if self._total is not None and self._total > self._most_hits:
                raise too_large(self._total)
