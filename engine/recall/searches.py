"""The k nearest rows at a stated recall, on one index."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from engine.planning.plan import MOST_HITS, NOTHING, Plan, too_large
from engine.planning.request import Effort, Request
from engine.recall import lessons
from engine.recall.evidence import MOST_ASSESSED, Evidence, chosen_hits
from engine.recall.lessons import LARGE_BATCH, Aim, Asking, Lessons
from engine.recall.plans import Plans
from engine.recall.work import LEAST_SHARING
from engine.search.task import COUNTERS

_BYTES_AT_ONCE = 32 << 20  # Of the queries that are copied, to leave the sample out.

type Found = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Distances, ids and counters, as `Plan.nearest` gives them."""


def hits_to_assess(
    request: Request, distances: np.ndarray, labels: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which of these exact answers have hits; their limits; and some of their labels, ids or places."""
    counts = np.count_nonzero(labels >= 0, axis=1)
    kept = np.flatnonzero(counts)
    ranks = chosen_hits(counts[kept], min(request.k, MOST_ASSESSED), random)
    limits = np.minimum(distances[kept, -1], request.limit)
    return kept, limits, np.where(ranks < 0, -1, labels[kept[:, None], ranks])


class NearestAsking(Asking):
    def __init__(
        self, plans: Plans, queries: np.ndarray, threads: int | None, left_out: np.ndarray, with_places: bool
    ) -> None:
        self._plans, self._queries, self._threads, self._left_out = plans, queries, threads, left_out
        self._with_places, self._k, self.count = with_places, plans.exact.request.k, len(queries)
        self.least_rows = self._k + 1
        if self.count * self._k > MOST_HITS:
            raise too_large(self.count * self._k)
        shape = self.count, self._k
        self._distances, self._places = np.empty(shape), np.empty(shape, np.int64)
        self._ids = np.empty((self.count, self._k << with_places), np.int64)
        self._counters = np.empty((self.count, COUNTERS), np.int64)

    @property
    def found(self) -> Found:
        return self._distances, self._ids, self._counters

    def _search(self, plan: Plan, picks: np.ndarray, with_places: bool) -> Found:
        own = self._left_out if self._left_out is NOTHING else self._left_out[picks]
        return plan.nearest(self._queries[picks], self._threads, own, with_places)

    def answer(self, picks: np.ndarray, effort: Effort | None) -> None:
        pieces = -(-len(picks) * self._queries[0].nbytes // _BYTES_AT_ONCE)
        for some in np.array_split(picks, pieces) if pieces else ():
            found = self._search(self._plans.making(effort), some, self._with_places)
            self._distances[some], self._ids[some], self._counters[some] = found

    def answer_to_learn(self, picks: np.ndarray) -> None:
        self._distances[picks], ids, self._counters[picks] = self._search(self._plans.repeatable, picks, True)
        self._ids[picks], self._places[picks] = ids[:, : self._ids.shape[1]], ids[:, self._k :]

    def assess(self, picks: np.ndarray, random: np.random.Generator) -> Evidence:
        request = self._plans.exact.request
        kept, limits, places = hits_to_assess(request, self._distances[picks], self._places[picks], random)
        needs = self._plans.needs(self._queries[picks[kept]], limits, places)
        return Evidence(*needs, np.count_nonzero(places >= 0, axis=1), np.ones(len(kept)))

    def work(self, picks: np.ndarray, effort: Effort | None) -> float:
        counters = (
            self._search(self._plans.trying(effort), picks, False)[2] if effort else self._counters[picks]
        )
        return self._plans.work(counters, self.count >= LEAST_SHARING)


class StatedPlan:
    """Takes the place of an exact plan, and keeps a recall. Safe to share between threads.

    `choice` is whatever else tells one kind of search from another, such as the text of its condition.
    """

    def __init__(self, exact: Plan, recall: float, known: Lessons, choice: Hashable, rows: int) -> None:
        self.request, self.segments, self.plans = exact.request, exact.segments, Plans(exact)
        self._recall, self._lessons, self._rows = recall, known, rows
        # Filters that pass within a factor of two of the same share need about as many of their rows.
        thinness = round(math.log2(rows / sum(part.rows for part in exact.parts)))
        self._kind = replace(exact.request, groups=0), choice, thinness
        self._files = tuple(part.segment.header.table_checksum for part in exact.parts if part.segment.path)
        self.aims: list[Aim | None] = [None, None]  # For single queries, and for small batches.

    def _lesson(self) -> lessons.Lesson:
        return self._lessons.about(self._kind, self._rows, self._files)

    def single_aim(self) -> Aim:
        return self._lesson().aim(self._recall, 1)

    def nearest(
        self,
        queries: np.ndarray,
        threads: int | None,
        left_out: np.ndarray = NOTHING,
        with_places: bool = False,
    ) -> Found:
        count = len(queries) if queries.ndim == 2 else 1
        if not count:
            return self.plans.exact.nearest(queries, threads, left_out, with_places)
        if count < LARGE_BATCH:
            aim = self.aims[count >= LEAST_SHARING]
            if aim is None or aim.lesson.is_dropped or count > aim.unchecked:
                aim = self.aims[count >= LEAST_SHARING] = self._lesson().aim(self._recall, count)
            if count <= aim.unchecked:
                aim.unchecked -= count
                return self.plans.making(aim.effort).nearest(queries, threads, left_out, with_places)
        asking = NearestAsking(self.plans, queries.reshape(count, -1), threads, left_out, with_places)
        lessons.answer(asking, self._lesson(), self._recall)
        return asking.found


def as_learnt(plan: Plan | StatedPlan) -> tuple[Plan, str]:
    """What a single query would run by now, and where that stops, in words."""
    as_quick = "It went all the way, since exact search is as quick."
    if isinstance(plan, Plan):
        return plan, as_quick
    aim = plan.single_aim()
    if (effort := aim.effort) is None:
        learning = "It went all the way, since this handle is still learning from its queries."
        return plan.plans.exact, learning if aim.is_learning else as_quick
    return plan.plans.making(effort), (
        f"It stopped at the nearest runs that hold {effort.rows:,.0f} allowed rows, "
        f"where the queries that were checked have a recall of {1 - effort.loss:.3f}."
    )
