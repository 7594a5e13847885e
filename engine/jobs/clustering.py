"""DBSCAN, step by step, on one index or on shards. Groups of duplicates are its case of `min_samples=1`.

1. Find the core rows: those with enough neighbours.
2. Link each shard's core rows among themselves, and then every two shards'.
3. Number the clusters in order of their least core id, as scikit-learn comes upon them.
4. Give each other row the least label among its core neighbours, as that cluster reaches it first.

A step is a task for each shard or pair of shards. Only a few numbers for each row pass between tasks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from engine.arrays import IntArray
from engine.jobs.linking import flatten, link, unite
from engine.jobs.members import NO_COMPONENT, Members, require_room
from engine.progress import OnProgress

NOISE = -1
_GROWTH = 4  # A row that needs more neighbours than it asked for asks for this many times more.

type Opener = Callable[[], Members]
"""Gives a shard's members, wherever a task runs."""


@dataclass(frozen=True)
class Duplicates:
    """Groups of rows that chains of short steps connect.

    Attributes
    ----------
    ids
        Every row, ascending.
    groups
        For each, the least id of its group.
    keep
        The least id of each group, ascending.
    """

    ids: IntArray
    groups: IntArray
    keep: IntArray


class Clustering(NamedTuple):
    """In order of id."""

    ids: IntArray
    labels: IntArray
    is_core: np.ndarray

    def as_duplicates(self) -> Duplicates:
        # Labels first appear in ascending order.
        keep = self.ids[np.diff(np.maximum.accumulate(self.labels), prepend=NOISE) > 0]
        return Duplicates(self.ids, keep[self.labels], keep)


class Tasks:
    """Runs a job's tasks here, one after another. A cluster runs them on its workers."""

    def share(self, value: Any) -> Any:
        """What to pass in place of a value that several tasks need."""
        return value

    def run(self, stage: str, task: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Each task's first argument is the number of the shard that it searches most."""
        return [task(*each) for each in arguments]


@dataclass(frozen=True)
class Job:
    """`weights`, by id, count in place of rows toward `min_samples`. `recall` is for linking alone."""

    shards: Sequence[Opener]
    radius: float
    min_samples: int
    threads: int | None
    report: OnProgress | None = None
    weights: np.ndarray | None = None
    recall: float = 1.0

    def run(self, tasks: Tasks) -> Clustering:
        numbers = range(len(self.shards))
        ids = tasks.run("listing", self._ids, [(shard,) for shard in numbers])
        starts = np.cumsum([0, *map(len, ids)])
        require_room(int(starts[-1]))
        members = cores = [tasks.share(each >= 0) for each in ids]
        is_core = np.concatenate(ids) >= 0
        if has_borders := self.min_samples > 1 or self.weights is not None:
            counted = tasks.run("counting", self._cores, [(shard, members) for shard in numbers])
            found, has_neighbours = zip(*counted, strict=True)
            is_core, cores = np.concatenate(found), list(map(tasks.share, found))
        all_ids = np.concatenate(ids)
        del ids
        labels = _numbered(self._components(tasks, cores, starts), all_ids, is_core)
        if has_borders and is_core.any():
            by_shard = [tasks.share(each) for each in np.split(labels, starts[1:-1])]
            arguments = [(shard, has_neighbours[shard], by_shard) for shard in numbers]
            labels = np.concatenate(tasks.run("finding borders", self._with_borders, arguments))
        order = all_ids.argsort()[np.count_nonzero(all_ids < 0) :]
        return Clustering(all_ids[order], labels[order].astype(np.int64), is_core[order])

    def _components(self, tasks: Tasks, cores: list[Any], starts: IntArray) -> np.ndarray:
        own = tasks.run("linking", self._link_within, list(enumerate(cores)))
        parents = np.concatenate([each + np.int32(start) for each, start in zip(own, starts, strict=False)])
        own, pairs = list(map(tasks.share, own)), list(combinations(range(len(cores)), 2))
        arguments = [(b, a, [cores[a], cores[b]], [own[a], own[b]]) for a, b in pairs]
        for (a, b), joined in zip(
            pairs, tasks.run("linking shards", self._link_across, arguments), strict=True
        ):
            size = starts[a + 1] - starts[a]
            ones, others = np.where(joined < size, joined + starts[a], joined - size + starts[b])
            unite(parents, ones, others, np.ones(len(ones), np.int64))
        flatten(parents)
        return parents

    def _ids(self, shard: int) -> IntArray:
        return self.shards[shard]().ids()

    def _cores(self, shard: int, members: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """And the rows that were seen to have neighbours. A row counts itself, at whatever distance."""
        own = self.shards[shard]()
        has_neighbours = np.zeros(own.vertices, np.bool_)
        totals = np.ones(own.vertices) if self.weights is None else self.weights[own.ids()]
        enough = self.min_samples if self.weights is None or (self.weights >= 0).all() else np.inf

        def settle(
            weights: np.ndarray | None, vertices: IntArray, found: np.ndarray, is_hit: np.ndarray
        ) -> np.ndarray:
            shares = is_hit if weights is None else np.where(is_hit, weights.take(found, mode="clip"), 0)
            sums = totals[vertices] + shares.sum(axis=1)
            is_settled = ~is_hit[:, -1] | (sums >= enough)
            totals[vertices[is_settled]] = sums[is_settled]
            has_neighbours[vertices] |= is_hit[:, 0]
            return np.asarray(is_settled)

        for number in np.roll(range(len(members)), -shard):
            other, waiting = self.shards[number](), np.flatnonzero(members[shard] & (totals < enough))
            vertices = np.arange(other.vertices, dtype=np.int32)
            summing = partial(settle, None if self.weights is None else self.weights[other.ids()])
            self._ask("counting", own, waiting, other, members[number], vertices, number == shard, summing)
        return np.asarray(members[shard] & (totals >= self.min_samples)), has_neighbours

    def _link_within(self, shard: int, is_core: np.ndarray) -> np.ndarray:
        own, parents = self.shards[shard](), np.arange(len(is_core), dtype=np.int32)
        link(own, own, is_core.copy(), parents, self.radius, self.recall, self.threads, self.report)
        return parents

    def _link_across(
        self, asked: int, asking: int, cores: list[np.ndarray], components: list[np.ndarray]
    ) -> IntArray:
        """Two lines of components that belong together, in the numbers of both shards' vertices in turn."""
        before = np.concatenate([components[0], components[1] + np.int32(len(cores[0]))])
        both, parents = (self.shards[asking](), self.shards[asked]()), before.copy()
        link(*both, np.concatenate(cores), parents, self.radius, self.recall, self.threads, None)
        moved = np.flatnonzero((before == np.arange(len(before))) & (parents != before))
        return np.stack([moved, parents[moved]])

    def _with_borders(self, shard: int, has_neighbours: np.ndarray, labels: list[np.ndarray]) -> np.ndarray:
        # As an unsigned number, noise comes after every label.
        own, least = self.shards[shard](), labels[shard].astype(np.uint32)

        def settle(vertices: IntArray, found: np.ndarray, is_hit: np.ndarray) -> np.ndarray:
            nearby = np.where(is_hit, found, NOISE).astype(np.uint32).min(axis=1)
            least[vertices] = np.minimum(least[vertices], nearby)
            return ~is_hit[:, -1]

        waiting = np.flatnonzero(has_neighbours & (labels[shard] == NOISE))
        for opener, theirs in zip(self.shards, labels, strict=True):
            self._ask("finding borders", own, waiting, opener(), theirs != NOISE, theirs, False, settle)
        return least.view(np.int32)

    def _ask(
        self,
        stage: str,
        asking: Members,
        waiting: IntArray,
        asked: Members,
        is_allowed: np.ndarray,
        components: np.ndarray,
        are_components_vertices: bool,
        settle: Callable[[IntArray, np.ndarray, np.ndarray], np.ndarray],
    ) -> None:
        """Show `settle` ever more of each vertex's neighbours, until it says that it has seen enough."""
        most, done, total = min(max(self.min_samples - 1, 1), asked.vertices + 1), 0, len(waiting)
        while len(waiting):
            neighbours, again = asked.neighbours(is_allowed, components, self.radius, most, self.threads), []
            for vertices, rows in asking.rows(waiting, most):
                own = vertices if are_components_vertices else np.full(len(vertices), NO_COMPONENT)
                found, counts = neighbours(rows, own)
                again.append(vertices[~settle(vertices, found, np.arange(most) < counts[:, None])])
                done += len(vertices) - len(again[-1])
                if self.report:
                    self.report(stage, done, total)
            waiting, most = np.concatenate(again), _GROWTH * most


def _numbered(components: np.ndarray, ids: IntArray, is_core: np.ndarray) -> np.ndarray:
    """Each core vertex's label, and noise for the rest."""
    least = ids.copy()
    np.minimum.at(least, components, ids)
    roots = np.flatnonzero(is_core & (components == np.arange(len(components))))
    labels = np.full(len(components), NOISE, np.int32)
    labels[roots[least[roots].argsort()]] = np.arange(len(roots))
    return np.asarray(labels[components])
