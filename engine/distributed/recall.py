"""A stated recall on shards. The client learns, from merged answers, one effort for all of them.

A shard could only keep the recall of its own nearest rows, which are mostly no hits.
"""

from collections.abc import Callable

import numpy as np

from engine.distributed import merging
from engine.distributed.merging import Answer
from engine.info import Info
from engine.planning.request import Effort, Request
from engine.recall.evidence import Evidence
from engine.recall.lessons import Asking
from engine.recall.searches import hits_to_assess
from engine.recall.work import LEAST_SHARING, work_of
from engine.search.task import COUNTERS, HITS

type Search = Callable[[np.ndarray, Effort | None], Answer]
"""Takes picks. What it reads is not yet counted."""
type Needs = Callable[[np.ndarray, np.ndarray, np.ndarray], list[tuple[np.ndarray, np.ndarray]]]
"""Takes picks, their limits and a line of ids for each. Gives every shard's `Plans.needs`."""


class ShardedAsking(Asking):
    def __init__(self, request: Request, info: Info, count: int, search: Search, needs: Needs) -> None:
        self._request, self._info, self._search, self._needs = request, info, search, needs
        self.count, self.least_rows = count, request.k + 1
        self._pieces: list[tuple[np.ndarray, Answer]] = []
        self._distances, self._ids = np.empty((count, request.k)), np.empty((count, request.k), np.int64)
        self._counters = np.empty((count, COUNTERS), np.int64)

    def answer(self, picks: np.ndarray, effort: Effort | None) -> None:
        if len(picks):
            self._pieces.append((picks, self._search(picks, effort)))

    def answer_to_learn(self, picks: np.ndarray) -> None:
        self._pieces.append((picks, answer := self._search(picks, None)))
        self._distances[picks], self._ids[picks] = merging.padded(answer, self._request.k)
        self._counters[picks] = answer.counters

    def assess(self, picks: np.ndarray, random: np.random.Generator) -> Evidence:
        kept, limits, ids = hits_to_assess(self._request, self._distances[picks], self._ids[picks], random)
        rows, steps = zip(*self._needs(picks[kept], limits, ids), strict=True)
        assessed = np.count_nonzero(ids >= 0, axis=1)
        return Evidence(np.max(rows, axis=0), np.min(steps, axis=0), assessed, np.ones(len(kept)))

    def work(self, picks: np.ndarray, effort: Effort | None) -> float:
        counters = self._search(picks, effort).counters if effort else self._counters[picks]
        return work_of(counters, self._info.dimensions, self._info.block_size, self.count >= LEAST_SHARING)

    def whole(self) -> Answer:
        """In the order of the queries."""
        picks, answers = zip(*self._pieces, strict=True)
        if len(answers) == 1 and (np.diff(picks[0]) > 0).all():
            return self._pieces[0][1]
        whole, queries = merging.concatenate(answers), np.concatenate(picks)
        order = queries.repeat(whole.counters[:, HITS]).argsort(kind="stable")
        columns = None if whole.columns is None else whole.columns.take(order)
        return Answer(whole.distances[order], whole.ids[order], whole.counters[queries.argsort()], columns)
