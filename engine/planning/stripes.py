"""One large exact query on several threads: a peek gives it a limit, and each then searches some stripes.

How many stripes there are depends on the segment alone, so the counts are the same on any number of threads.
"""

import itertools
from collections.abc import Callable

import numpy as np

from engine.pager.counter import (
    LEAF_PAGES,
    LEAF_ROWS,
    NODE_PAGES,
    OTHER_PAGES,
    SKETCH_PAGES,
    pages_in,
)
from engine.planning.planes import scanned_bytes
from engine.planning.stopping import share_out_or_stop
from engine.search.driver import Call
from engine.search.task import COUNTERS, HITS, NEAREST, UNPROVEN, Task
from engine.segment import Segment

# A stripe places the query again, which takes about a hundredth of the time that scanning this much does.
_STRIPE_BYTES, _LEAST_STRIPES, _MOST_STRIPES = 12 << 20, 4, 64

Run = Callable[[Task, Call, np.ndarray, np.ndarray, np.ndarray], None]
"""Searches with a task and a call, into distances, ids and counters."""


def stripe_count(task: Task, segment: Segment, rows: int) -> int:
    """0 unless the task has a peek at ranked runs, and then much to scan."""
    if (
        task.goal != NEAREST
        or not task.run_rows.length
        or task.visited_rows
        or task.groups.length
        or task.eps
    ):
        return 0
    count = int(scanned_bytes(segment, task.limit) * min(16 * rows / segment.rows, 1) / _STRIPE_BYTES) & -2
    return min(count, _MOST_STRIPES) if count >= _LEAST_STRIPES else 0


class Stripes:
    """For a plan's first task. Safe to share between threads."""

    def __init__(self, task: Task, segment: Segment, count: int) -> None:
        self._segment, self._k, self._filter_pages = segment, task.k, task.filter_pages
        edges = [segment.positions * number // count for number in range(count + 1)]
        self._windows = np.array(list(itertools.pairwise(edges)))
        self._peeking, self._scanning = Task.from_buffer_copy(task), Task.from_buffer_copy(task)
        self._peeking.visited_rows = 1
        self._scanning.run_rows.length = self._scanning.peeked_rows = self._scanning.seed_rows = 0
        for each in (self._peeking, self._scanning):
            each.is_last = 0
        self._scanning.ticks = 0

    def search(
        self,
        run: Run,
        left_out: np.ndarray,
        threads: int,
        distances: np.ndarray,
        ids: np.ndarray,
        pages: np.ndarray,
    ) -> np.ndarray:
        """Leave one query's hits and pages in these arrays, as its task would. Returns its counters."""
        count, width = len(self._windows), distances.shape[1]
        own_distances, own_ids = np.empty((count + 1, width)), np.empty((count + 1, ids.size), np.int64)
        counters, stop = np.empty((count + 1, COUNTERS), np.int64), np.zeros(1, np.int64)

        def run_as(number: int, task: Task, **spans: np.ndarray) -> None:
            call = Call(shared_pages=pages, left_out=left_out, **spans)
            run(task, call, own_distances[number], own_ids[number], counters[number : number + 1])

        run_as(count, self._peeking)
        has_enough = counters[count, HITS] == self._k
        limits = np.array([own_distances[count, : self._k].max() if has_enough else self._peeking.limit])
        share_out_or_stop(
            lambda at: run_as(at, self._scanning, limits=limits, windows=self._windows[at], stop=stop),
            range(count),
            threads,
            stop,
        )
        is_hit = np.arange(width) < counters[:count, HITS, None]
        found = own_distances[:count][is_hit]
        # A row of ids may go on with the hits' places.
        labels = own_ids[:count].reshape(count, -1, width).swapaxes(1, 2)[is_hit]
        best = np.lexsort((labels[:, 0], found))[: self._k]
        distances[:], ids[:] = np.inf, -1
        distances[0, : len(best)], ids.reshape(-1, width)[:, : len(best)] = found[best], labels[best].T
        return self._as_one(counters.sum(axis=0, keepdims=True), len(best), pages_in(pages))

    def _as_one(self, counters: np.ndarray, hits: int, pages: np.ndarray) -> np.ndarray:
        """A page that several stripes needed counts once."""
        regions, row = self._segment.regions, counters[0]
        kinds = np.diff(
            pages.searchsorted([regions.model, regions.leaves, regions.ids, regions.centres, regions.end])
        )
        row[[SKETCH_PAGES, LEAF_PAGES, OTHER_PAGES, NODE_PAGES]] = kinds
        firsts = (pages[kinds[0] : kinds[0] + kinds[1]] - regions.leaves) * regions.page_size
        row[LEAF_ROWS] = np.minimum(self._segment.positions - firsts, regions.page_size).sum()
        row[OTHER_PAGES] += self._filter_pages
        row[HITS], row[UNPROVEN] = hits, 0
        return counters
