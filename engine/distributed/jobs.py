"""Whole jobs on shards, as tasks.

A task searches one shard, on its home worker, and reads the rows that ask straight from their own shard's
file. So no row passes through the client, or even between workers.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from engine.catalog import masks
from engine.distributed import merging
from engine.distributed.cluster import Cluster, Future, Job, homes
from engine.distributed.folder import Shard
from engine.distributed.merging import Answer
from engine.distributed.shards import querier_of
from engine.jobs import clustering
from engine.jobs.members import Members
from engine.pager.report import TotalIO
from engine.pairs import PAIRS_AT_ONCE, Pairs, joinable_order, pairs_of
from engine.planning.plan import NOTHING
from engine.planning.request import Effort, Request
from engine.progress import OnProgress
from engine.results import SearchResult
from engine.search.task import NEAREST, WITHIN

# A task's rows are many enough to outweigh its scheduling, and few enough to share out and to hold.
_LEAST_BLOCK, _MOST_BLOCK, _BLOCK_BYTES = 1024, 1 << 17, 32 << 20
_TASKS_PER_THREAD = 2


@dataclass(frozen=True)
class Side:
    """The rows of a sharded index that pass a condition."""

    shards: list[Shard]
    row_bytes: int
    where: str | None = None
    params: Any = None

    def blocks(self, threads: int, most: int = _MOST_BLOCK) -> Iterator[tuple[int, range]]:
        """Each shard's number with ranges of its positions, of which the last takes in any padding."""
        share = -(-sum(shard.rows for shard in self.shards) // (_TASKS_PER_THREAD * threads))
        step = max(min(max(share, _LEAST_BLOCK), most, _BLOCK_BYTES // self.row_bytes), 1)
        for number, shard in enumerate(self.shards):
            for start in range(0, shard.rows, step):
                yield number, range(start, start + step if start + step < shard.rows else 1 << 62)


def _members(shard: Shard, where: str | None, params: Any) -> Members:
    return Members(querier_of(shard), where, params)


class _ClusterTasks(clustering.Tasks):
    def __init__(self, job: Job, homes: list[str], report: OnProgress | None) -> None:
        self._job, self._homes, self._report = job, homes, report

    def share(self, value: Any) -> Any:
        return self._job.share(value)

    def run(self, stage: str, task: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        futures = [self._job.submit(partial(task), *each, near=self._homes[each[0]]) for each in arguments]
        results = {}
        for number, result in self._job.as_completed(futures):
            results[number] = result
            if self._report:
                self._report(stage, len(results), len(futures))
        return [results[number] for number in range(len(futures))]


def clustered(
    cluster: Cluster,
    side: Side,
    radius: float,
    min_samples: int,
    recall: float,
    threads: int | None,
    report: OnProgress | None,
) -> clustering.Clustering:
    workers, count = cluster.workers(), len(side.shards)
    if threads is None:
        threads = max(1, min(workers.values()) // -(-count // len(workers)))
    openers = [partial(_members, shard, side.where, side.params) for shard in side.shards]
    with cluster.job() as job:
        tasks = _ClusterTasks(job, homes(list(workers), count, 0), report)
        return clustering.Job(openers, radius, min_samples, threads, recall=recall).run(tasks)


class _Join(NamedTuple):
    """Some of one shard's rows against another shard. Each comes with its where and params."""

    asking: tuple[Shard, str | None, Any]
    positions: range
    asked: tuple[Shard, str | None, Any]
    is_later_only: bool
    home: str

    def submit(self, radius: float, threads: int, recall: float, job: Job) -> Future:
        return job.submit(partial(_some_pairs, self, radius, threads, recall), near=self.home)


def _some_pairs(
    task: _Join, radius: float, threads: int, recall: float
) -> tuple[Pairs | None, _Join | None, np.ndarray]:
    """As many as make a message; what is left of the task; and the totals of what was read."""
    asking, asked = querier_of(task.asking[0]), querier_of(task.asked[0], TotalIO())
    (part,), (allowed,) = (
        asking.snapshot.parts,
        asking.snapshot.select(task.asking[1], None, task.asking[2]).masks,
    )
    mask = masks.empty(part.segment.positions)
    masks.insert(mask, np.arange(task.positions.start, min(task.positions.stop, part.segment.positions)))
    plan = asked.plan(Request(WITHIN), task.asked[1], params=task.asked[2])
    mask, order = mask if allowed is None else mask & allowed, joinable_order(asking, asked)
    found: list[Pairs] = []
    is_cut_short = False
    for pairs in pairs_of(plan, part, mask, radius, threads, task.is_later_only, order, recall):
        found.append(pairs)
        if (
            is_cut_short := sum(len(each[0]) for each in found) >= PAIRS_AT_ONCE
            and pairs[0][-1] != found[0][0][0]
        ):
            break
    if not found:
        return None, None, asked.io.totals
    left, right, distances = map(np.concatenate, zip(*found, strict=True))
    if not is_cut_short:
        return (left, right, distances), None, asked.io.totals
    # The last row may have more pairs to come, so it begins the rest.
    end, (position,) = int((left == left[-1]).argmax()), part.segment.positions_of(left[-1:])
    rest = task._replace(positions=range(position, task.positions.stop))
    return (left[:end], right[:end], distances[:end]), rest, asked.io.totals


def require_joinable(left: Shard, right: Shard) -> None:
    joinable_order(querier_of(left), querier_of(right))


def join(
    cluster: Cluster, left: Side, right: Side | None, radius: float, threads: int, io: TotalIO, recall: float
) -> Iterator[Pairs]:
    """Without `right`, a row asks only later rows and later shards. With it, the smaller index asks."""
    sizes = [sum(shard.rows for shard in side.shards) for side in (left, right or left)]
    asking, asked = (right, left) if right and sizes[0] > sizes[1] else (left, right or left)
    workers = cluster.workers()
    tasks = (
        _Join(
            (asking.shards[own], asking.where, asking.params),
            positions,
            (asked.shards[other], asked.where, asked.params),
            right is None and own == other,
            home,
        )
        for block, (own, positions) in enumerate(asking.blocks(sum(workers.values())))
        for other, home in enumerate(homes(list(workers), len(asked.shards), block))
        if asked.shards[other].rows and (right is not None or other >= own)
    )
    unfinished: deque[_Join] = deque()

    def submit_next(job: Job) -> Future | None:
        task = unfinished.popleft() if unfinished else next(tasks, None)
        return task and task.submit(radius, threads, recall, job)

    with cluster.job() as job:
        for pairs, rest, totals in job.in_turn(submit_next, _TASKS_PER_THREAD * sum(workers.values())):
            io.totals += totals
            unfinished.extend([rest] if rest else [])
            if pairs is not None and right is None:
                yield np.minimum(*pairs[:2]), np.maximum(*pairs[:2]), pairs[2]
            elif pairs is not None:
                yield pairs if asking is left else (pairs[1], pairs[0], pairs[2])


def _block_of(shard: Shard, positions: range) -> tuple[np.ndarray, np.ndarray]:
    """The positions and ids of its rows."""
    segment = querier_of(shard).snapshot.parts[0].segment
    inside = np.arange(positions.start, min(positions.stop, segment.positions))
    ids = segment.ids_at(inside)
    return inside[ids >= 0], ids[ids >= 0]


def _nearest_others(
    asking: Shard, positions: range, asked: Shard, k: int, threads: int, effort: Effort | None
) -> Answer:
    (inside, ids), querier = _block_of(asking, positions), querier_of(asked)
    rows = querier_of(asking).snapshot.parts[0].segment.rows_at(inside)
    exact = querier.plan(Request(NEAREST, max(min(k, asked.rows), 1), leaves_out=asking == asked))
    found = querier.stated(exact, effort or 1.0, None).nearest(
        rows, threads, ids if asking == asked else NOTHING
    )
    return Answer.of(querier.with_columns(SearchResult(*found, querier.origin)))


def _graph_piece(shard: Shard, positions: range, k: int, *answers: Answer) -> tuple[np.ndarray, Answer]:
    return _block_of(shard, positions)[1], merging.merge(k, None, *answers)


def graph(
    cluster: Cluster, side: Side, k: int, threads: int, effort: Effort | None
) -> Iterator[tuple[np.ndarray, Answer]]:
    """Some rows' ids at a time, with their nearest other rows."""
    workers, count = cluster.workers(), len(side.shards)
    blocks = enumerate(side.blocks(sum(workers.values()), min(PAIRS_AT_ONCE // (k * count), _MOST_BLOCK)))

    def submit_next(job: Job) -> Future | None:
        for block, (own, positions) in blocks:
            near, asking = homes(list(workers), count, block), side.shards[own]
            answers = [
                job.submit(partial(_nearest_others, asking, positions, asked, k, threads, effort), near=home)
                for asked, home in zip(side.shards, near, strict=True)
            ]
            return job.submit(partial(_graph_piece, asking, positions, k), *answers)
        return None

    with cluster.job() as job:
        yield from job.in_turn(submit_next, 1 + -(-_TASKS_PER_THREAD * sum(workers.values()) // count))
