"""A request made ready for particular segments and filters, and run over batches of queries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engine.errors import ResultTooLargeError
from engine.pager.counter import CACHE_MISSES, DISK_ACCESSES, IO_COUNTERS, OTHER_PAGES, bitmap_words, pages_in
from engine.pager.file import Reads
from engine.pager.report import TotalIO
from engine.pager.state import PageError
from engine.planning.request import Request
from engine.planning.routes import NEVER, is_descended
from engine.planning.stopping import share_out_or_stop
from engine.planning.stripes import Stripes, stripe_count
from engine.planning.tasks import Searched, steps_for
from engine.planning.workspace import MOST_MEMBERS, Workspaces, candidate_room, needs_of
from engine.search.driver import Call, search_segment
from engine.search.grouping import NO_SEAT, ROOM_PER_GROUP
from engine.search.task import COUNTERS, WITHIN, Task
from engine.search.watch import StoppedError, raise_signalled
from engine.segment.layout import NO_ROOT
from engine.settings import STORED_TYPES
from engine.system.process import memory_limit
from engine.threads import thread_count

QUERY_TYPES = {np.dtype(name): code for code, name in enumerate(STORED_TYPES)}

HIT_BYTES = 16
MOST_HITS = memory_limit() // 4 // HIT_BYTES
"""A result may take a quarter of the memory."""

NOTHING = np.empty(0)
PLAIN_CALL = Call()

# Chunks of queries that go alone: long enough that the call is cheap beside them, short enough to share out.
_DESCENTS_AT_ONCE, _COSTLY_DESCENTS_AT_ONCE = 4096, 64
# Fewer quick descents take less time than waking a thread does.
_LEAST_DESCENTS_SHARED_OUT = 200
# Chunks that do not depend on the threads: enough for several, unless their queries would share too little.
_FIXED_CHUNKS, _LEAST_FIXED_CHUNK = 8, 192


def too_large(hits: int) -> ResultTooLargeError:
    return ResultTooLargeError(
        f"the result would hold about {hits:,} hits, or {hits * HIT_BYTES / 1e9:,.1f} GB, which is too much "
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
    """Safe to share between threads.

    Parameters
    ----------
    parts
        Every segment, largest first.
    io
        Where to add the counters of every query.
    workspaces
        A cache of working memory, which plans share.
    filter_reads
        Its pages count for every query, and its misses for the first.
    """

    def __init__(
        self,
        request: Request,
        parts: Sequence[Searched],
        io: TotalIO,
        workspaces: dict[Any, Workspaces],
        filter_reads: Reads | None = None,
    ) -> None:
        self.request, self.parts, self.io, self.workspaces = request, parts, io, workspaces
        self.filter_reads = filter_reads or Reads()
        k = min(request.most_hits or request.k, request.groups or sum(part.rows for part in parts))
        self.steps = steps_for(request, parts, k, io.totals, self.filter_reads.pages)
        self.segments, self.tasks = [step.segment for step in self.steps], [step.task for step in self.steps]
        self.is_costly = any(each.header.root != NO_ROOT and not is_descended(each) for each in self.segments)
        self.sweeps = self.is_costly and any(task.sweeps for task in self.tasks)
        self.has_fixed_chunks = request.effort is not None
        """Whether a batch is cut alike for any threads. What an effort finds depends on the others."""
        self.least_screened = min((step.least_screened for step in self.steps), default=NEVER)
        self.stripes: Stripes | None = None
        if self.steps:
            rows = next(part.rows for part in parts if part.segment is self.segments[0])
            if stripes := stripe_count(self.tasks[0], self.segments[0], rows):
                self.stripes = Stripes(self.tasks[0], self.segments[0], stripes)
            self._search_segment = search_segment.compiled
            segments, room = [part.segment for part in parts], candidate_room(k)
            may_share = self.sweeps or self.least_screened <= MOST_MEMBERS
            needs, pools = needs_of(segments), {}
            for key in {(False, room), (may_share, room)}:
                pool = workspaces.get(key)
                pools[key] = workspaces[key] = (
                    pool if pool and pool.needs == needs else Workspaces(segments, *key)
                )
            self.alone, self.together = pools[False, room], pools[may_share, room]

    def run(
        self,
        pool: Workspaces,
        tasks: list[Task],
        call: Call,
        queries: np.ndarray,
        distances: np.ndarray,
        ids: np.ndarray,
        counters: np.ndarray | bytearray,
    ) -> None:
        """One chunk through every segment. A workspace that met a failure is not used again."""
        try:
            search = pool.idle.pop()
        except IndexError:
            search = pool.new()
        if self.is_costly:
            for segment in self.segments:
                segment.pages.notice_losses()
        query_type = QUERY_TYPES[queries.dtype]
        if self.request.groups:
            room = np.full(
                (queries.size // queries.shape[-1], ROOM_PER_GROUP * tasks[0].k), NO_SEAT, np.int32
            )
            call = Call.from_buffer_copy(call)
            call.assign(groups=room)
        try:
            for task in tasks:
                self._search_segment(task, search, call, queries, query_type, distances, ids, counters)
        except PageError as error:
            raise self.segments[task.number].pages.failure(error, search.task.segment.file) from None
        except StoppedError:
            pass
        else:
            if pool.are_kept:
                pool.idle.append(search)
            return
        raise_signalled(search.scanner.cascade.measurer.watch)
        raise StoppedError

    def _in_stripes(
        self,
        stripes: Stripes,
        query: np.ndarray,
        threads: int,
        left_out: np.ndarray,
        distances: np.ndarray,
        ids: np.ndarray,
        pages: np.ndarray,
    ) -> np.ndarray:
        """One query's counters. It sets the pages that it needs in a `shared_bitmap`."""

        def run(task: Task, call: Call, *outputs: np.ndarray) -> None:
            self.run(self.alone, [task], call, query, *outputs)

        counters = stripes.search(run, left_out, threads, distances, ids, pages)
        if len(self.tasks) > 1:
            call = Call(left_out=left_out, shared_pages=pages)
            self.run(self.alone, self.tasks[1:], call, query, distances, ids, counters)
        else:
            self.io.add_queries(counters)
        self.add_reads(counters, int(counters[0, : OTHER_PAGES + 1].sum()))
        return counters

    def add_reads(self, counters: np.ndarray, disk_accesses: int = 0) -> None:
        """Count for a call's first query what belongs to no query."""
        more = np.zeros(IO_COUNTERS, np.int64)
        more[DISK_ACCESSES], more[CACHE_MISSES] = disk_accesses, self.filter_reads.take_misses()
        self.io.add_reads(counters, more)

    def unsearched(self, count: int) -> np.ndarray:
        """The counters of queries for which there is no row to look at."""
        counters = np.zeros((count, COUNTERS), np.int64)
        counters[:, OTHER_PAGES] = counters[:, DISK_ACCESSES] = self.filter_reads.pages
        self.io.add_queries(counters)
        if count:
            self.add_reads(counters)
        return counters

    def nearest(
        self,
        queries: np.ndarray,
        threads: int | None,
        left_out: np.ndarray = NOTHING,
        with_places: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Distances, ids and counters, a row per query. `left_out` is for a request that `leaves_out`.

        `with_places`, each row of ids is twice as long, and goes on with the hits' places.
        """
        count, k = len(queries) if queries.ndim == 2 else 1, self.request.k
        if count * k > MOST_HITS:
            raise too_large(count * k)
        distances, ids = np.empty((count, k)), np.empty((count, k << with_places), np.int64)
        if not self.tasks or not count:
            distances[:], ids[:] = math.inf, -1
            return distances, ids, self.unsearched(count)
        if count == 1 and self.stripes is not None:
            outputs = distances, ids, self.shared_bitmap()
            return (
                distances,
                ids,
                self._in_stripes(self.stripes, queries, thread_count(threads), left_out, *outputs),
            )
        if count == 1 and (threads is None or thread_count(threads)):
            counters = np.empty((1, COUNTERS), np.int64)
            call = PLAIN_CALL if left_out is NOTHING else Call(left_out=left_out)
            self.run(self.alone, self.tasks, call, queries, distances, ids, counters)
            if self.filter_reads.misses:
                self.add_reads(counters)
            return distances, ids, counters
        batch = Batch(self, queries, threads)
        call = batch.call()

        def run(at: slice) -> None:
            own = call if left_out is NOTHING else batch.call(left_out=left_out[at])
            batch.run(at, own, distances[at], ids[at])

        return distances, ids, batch.each(run)

    def count(
        self, queries: np.ndarray, limits: np.ndarray, threads: int | None, windows: np.ndarray = NOTHING
    ) -> np.ndarray:
        """The counters of a COUNT request. `windows` has a (start, end) of positions for each query."""
        if not self.tasks or not len(queries):
            return self.unsearched(len(queries))
        batch = Batch(self, queries, threads)
        return batch.each(lambda at: batch.run(at, batch.call(limits=limits[at], windows=windows[at])))

    def shared_bitmap(self) -> np.ndarray:
        return np.zeros(sum(bitmap_words(segment.regions.end) for segment in self.segments), np.int64)

    def pages_touched(self, query: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """One query's counters, and for each segment the pages that it needed."""
        if not self.tasks:
            return self.unsearched(1), []
        batch, k = Batch(self, query, 1), self.tasks[0].k
        batch.shared_pages, hits = self.shared_bitmap(), (np.empty((1, k)), np.empty((1, k), np.int64))
        if self.stripes is not None:
            counters = self._in_stripes(self.stripes, query, 1, NOTHING, *hits, batch.shared_pages)
        else:
            call = batch.call()
            call.found.most = NEVER
            counters = batch.each(lambda at: batch.run(at, call, *hits))
        bitmaps = np.split(batch.shared_pages, [task.first_shared_word for task in self.tasks[1:]])
        return counters, [pages_in(bitmap) for bitmap in bitmaps]


class Batch:
    """One call's queries, as chunks for its threads. How they go does not depend on how many those are."""

    def __init__(self, plan: Plan, queries: np.ndarray, threads: int | None) -> None:
        self._plan, self._queries, count = plan, queries, len(queries)
        self._threads, self._pool, self._tasks = thread_count(threads), plan.alone, plan.tasks
        self.counters = np.empty((count, COUNTERS), np.int64)
        self.shared_pages = self._stop = NOTHING
        together = min(count, plan.together.members)
        if together >= plan.least_screened or (plan.sweeps and count > 1):
            self._pool, self.shared_pages = plan.together, plan.shared_bitmap()
            self._tasks = [
                each.screened if together >= each.least_screened else each.task for each in plan.steps
            ]
        if count == 1:
            self._chunks = [slice(0, 1)]
        elif plan.has_fixed_chunks:
            most = min(max(count // _FIXED_CHUNKS, _LEAST_FIXED_CHUNK), plan.together.members)
            self._chunks = _equal_chunks(count, max(most, _COSTLY_DESCENTS_AT_ONCE), 1 + (count > most))
        elif self._pool.members > 1:
            self._chunks = _equal_chunks(count, self._pool.members, self._threads)
        elif plan.is_costly:
            self._chunks = _equal_chunks(count, _COSTLY_DESCENTS_AT_ONCE, self._threads)
        else:
            self._chunks = _shrinking_chunks(
                count, min(self._threads, 1 + count // _LEAST_DESCENTS_SHARED_OUT)
            )
        if self._threads > 1 and len(self._chunks) > 1:
            self._stop = np.zeros(1, np.int64)

    def call(self, **spans: Any) -> Call:
        spans |= {"shared_pages": self.shared_pages, "stop": self._stop}
        return Call(**{name: span for name, span in spans.items() if len(span)})

    def run(self, at: slice, call: Call, distances: np.ndarray = NOTHING, ids: np.ndarray = NOTHING) -> None:
        self._plan.run(self._pool, self._tasks, call, self._queries[at], distances, ids, self.counters[at])

    def each(self, work: Callable[[slice], None]) -> np.ndarray:
        """Do the work for every chunk, and return the counters."""
        plan = self._plan
        if len(self._chunks) == 1:
            work(self._chunks[0])
        else:
            share_out_or_stop(work, self._chunks, self._threads, self._stop)
        if plan.request.goal == WITHIN:
            plan.io.add_queries(self.counters)
        if len(self.shared_pages):
            shared = int(np.bitwise_count(self.shared_pages.view(np.uint64)).sum())
            plan.add_reads(self.counters, shared + plan.filter_reads.pages)
        elif plan.filter_reads.misses:
            plan.add_reads(self.counters)
        return self.counters
