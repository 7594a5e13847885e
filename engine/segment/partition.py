"""Dividing the rows by cluster, and again by k-means, until each part can be finished in memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from engine.kernels.lanes import LANES
from engine.segment.clusters import Clusters, by_turns, kmeans, means_by_label
from engine.segment.grow import cover_clusters
from engine.segment.spool import Spool, deal
from engine.sketch.encode import encode_rows, points_of
from engine.sketch.model import Model
from engine.threads import map_ahead
from engine.trees.nodes import NodeShape

_SAMPLE_ROWS, _SAMPLE_ROWS_ON_DISK = 2048, 8192
_LEAST_SAMPLE = 64
_MOST_OPEN_FILES = 128


@dataclass
class Branch:
    """A node above the parts. Each slot leads to a further branch, a part, or nothing."""

    node: np.ndarray
    children: list["Branch | Spool | None"] = field(default_factory=list)


def parts_under(top: Branch | Spool | None) -> list[Spool]:
    """In tree order."""
    if isinstance(top, Branch):
        return [part for child in top.children for part in parts_under(child)]
    return [] if top is None else [top]


@dataclass
class _Split:
    """How rows are dealt to a branch's slots, and from some of those straight on to a further split's."""

    branch: Branch
    clusters: Clusters
    labels: list[range]
    """Of each slot. More labels than slots share slots, and are told apart one level down."""
    centres: np.ndarray
    further: dict[int, "_Split"] = field(default_factory=dict)

    @property
    def outlets(self) -> int:
        return len(self.labels) + sum(split.outlets - 1 for split in self.further.values())

    def slots_of(self, records: np.ndarray, points: np.ndarray) -> np.ndarray:
        ranks = self.clusters.label(records, points) - self.labels[0].start
        return np.asarray(np.clip(ranks // len(self.labels[0]), 0, len(self.labels) - 1), np.uint8)

    def sort(self, records: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """An order that groups the rows by outlet, and for each slot the counts of its outlets."""
        slots = self.slots_of(records, points)
        order, counts = np.argsort(slots, kind="stable"), np.bincount(slots, minlength=len(self.labels))
        by_slot = list(counts[:, None])
        for slot, split in self.further.items():
            share = order[counts[:slot].sum() :][: counts[slot]]
            by_slot[slot] = np.zeros(split.outlets, np.int64)
            if len(share):
                its_points = points.take(share, axis=0)  # all that a further split's k-means looks at
                its_order, its_counts = split.sort(its_points, its_points)
                share[:], by_slot[slot] = share[its_order], np.concatenate(its_counts)
        return order, by_slot


@dataclass(frozen=True)
class Partitioner:
    model: Model
    nodes: NodeShape
    part_rows: int
    chunk_rows: int
    threads: int
    random: np.random.Generator
    advance: Callable[[int], None]

    def tree_points(self, records: np.ndarray) -> np.ndarray:
        return encode_rows(self.model, records, sketches=False).array("tree_points")

    def divide(self, spool: Spool, clusters: Clusters | None, labels: range = range(0)) -> Branch | Spool:
        """Divide a spool whose rows have these labels, or any part of it that is too large."""
        if len(labels) <= 1 and spool.rows <= self.part_rows:
            return spool
        split = self._plan(spool, clusters, labels)
        return self._divide_below(split, iter(self._deal(spool, split)))

    def _divide_below(self, split: _Split, spools: Iterator[Spool]) -> Branch:
        for slot, labels in enumerate(split.labels):
            child: Branch | Spool | None = None
            if slot in split.further:
                child = self._divide_below(split.further[slot], spools)
            elif (spool := next(spools)).rows:
                child = self.divide(spool, split.clusters, labels)
            split.branch.children.append(child if parts_under(child) else None)
        return split.branch

    def _plan(self, spool: Spool, clusters: Clusters | None, labels: range) -> _Split:
        """On disk, each level would be a pass over the rows. So two levels are dealt at once."""
        size = _SAMPLE_ROWS_ON_DISK if spool.is_on_disk else _SAMPLE_ROWS
        sample = spool.sample(min(size, self.chunk_rows), self.random)
        points = self.tree_points(sample)
        if clusters is None or len(labels) <= 1:
            clusters = self._subclusters(spool.rows, points, LANES)
            labels = range(clusters.count)
        split, slots = self._split(clusters, labels, sample, points)
        for slot, its_labels in enumerate(split.labels if spool.is_on_disk else ()):
            its_points = points[slots == slot]
            rows = spool.rows * len(its_points) // len(points)
            # The sample may undercount, and a part that turns out too large costs a pass of its own.
            if len(its_labels) == 1 and 1.1 * rows > self.part_rows and len(its_points) >= _LEAST_SAMPLE:
                most = 1 + (_MOST_OPEN_FILES - LANES) * len(its_points) // len(points)
                if most > 1:
                    inner = self._subclusters(rows, its_points, min(most, LANES))
                    split.further[slot] = self._split(inner, range(inner.count), its_points, its_points)[0]
        return split

    def _split(
        self, clusters: Clusters, labels: range, sample: np.ndarray, points: np.ndarray
    ) -> tuple[_Split, np.ndarray]:
        """And the sample's slots."""
        per_slot = -(-len(labels) // LANES)
        shares = [labels[at : at + per_slot] for at in range(0, len(labels), per_slot)]
        split = _Split(Branch(np.zeros(self.nodes.words, np.float32)), clusters, shares, points[:0])
        slots = split.slots_of(sample, points)
        split.centres = means_by_label(points, slots, len(shares))
        return split, slots

    def _subclusters(self, rows: int, points: np.ndarray, most: int) -> Clusters:
        count = min(most, 3 * -(-rows // self.part_rows))
        clusters = kmeans(points, self.nodes.axes, count)
        largest = np.bincount(clusters.label(points, points)).max() / len(points)
        # Each level is a pass over the disk, so one that barely divides is not worth making.
        return clusters if largest < 0.7 else by_turns(count)

    def _cover(self, split: _Split, points: np.ndarray, order: np.ndarray, counts: np.ndarray) -> None:
        centres = points_of(split.centres, np.arange(len(split.centres)))
        cover_clusters(self.nodes, split.branch.node, centres, points_of(points, order), counts)

    def _deal(self, spool: Spool, split: _Split) -> list[Spool]:
        """A spool for each outlet."""

        def sort(records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
            points = self.tree_points(records)
            return records, points, *split.sort(records, points)

        with ExitStack() as stack:
            children = [stack.enter_context(closing(spool.sibling())) for _ in range(split.outlets)]
            chunks = map_ahead(sort, spool.drain(self.chunk_rows), self.threads)
            for records, points, order, by_slot in stack.enter_context(closing(chunks)):
                counts = np.array([each.sum() for each in by_slot])
                self._cover(split, points, order, counts)
                for slot, further in split.further.items():
                    self._cover(further, points, order[counts[:slot].sum() :], by_slot[slot])
                deal(records, order, np.concatenate(by_slot), children)
                self.advance(len(records))
        return children
