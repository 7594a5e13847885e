"""Dividing the rows by cluster, and again by k-means, until each pile is a share: one that fits in memory."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from engine.kernels.lanes import LANES
from engine.segment.clusters import Clusters, by_turns, kmeans, means_by_label
from engine.segment.grow import cover_clusters
from engine.segment.spool import Spool, deal
from engine.sketch.encode import points_of, tree_points
from engine.sketch.model import Model
from engine.threads import map_ahead
from engine.trees.nodes import NodeShape

_SAMPLE_ROWS, _SAMPLE_ROWS_ON_DISK = 2048, 8192  # On disk, one sample plans two levels.
_LEAST_SAMPLE = 64  # Fewer points say little of sixteen clusters.
_MOST_OPEN_FILES = 128  # Half of the least usual limit, which is macOS's.
_PILES_PER_SHARE = 3  # Clusters are uneven: with this many, the largest usually fits.
# Each level is a pass over the rows, so k-means is given up where its largest cluster takes this much
# of the sample, or, as a small sample can mislead, where it took this much of the rows one level up.
_LOPSIDED_SAMPLE, _LOPSIDED_ROWS = 0.7, 0.85
_MOST_NODE_BYTES_HELD = 1 << 14  # Branches wait until the end, so large ones do it on disk.


@dataclass
class Branch:
    """A node above the shares. Each slot leads to a further branch, a share, or nothing."""

    node: Spool
    children: list[Branch | Spool | None]
    has_clusters: bool
    """Whether it tells top-level clusters apart, rather than dividing one."""
    labels: list[range]
    """Of each slot."""


def shares_under(top: Branch | Spool | None) -> list[Spool]:
    """In tree order."""
    if isinstance(top, Branch):
        return [share for child in top.children for share in shares_under(child)]
    return [] if top is None else [top]


def clusters_under(top: Branch | Spool | None, label: int = 0) -> Iterator[tuple[int, int]]:
    """In tree order: each top-level cluster that has rows, as its label and its number of shares."""
    if isinstance(top, Branch) and top.has_clusters:
        for labels, child in zip(top.labels, top.children, strict=True):
            yield from clusters_under(child, labels.start)
    elif top is not None:
        yield label, len(shares_under(top))


@dataclass
class _Split:
    """How rows are dealt to a branch's slots, and from some of those straight on to a further split's."""

    node: np.ndarray
    clusters: Clusters
    labels: list[range]
    """Of each slot. More labels than slots share slots, and are told apart one level down."""
    centres: np.ndarray
    has_clusters: bool = False
    further: dict[int, _Split] = field(default_factory=dict)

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
            picks = order[counts[:slot].sum() :][: counts[slot]]
            by_slot[slot] = np.zeros(split.outlets, np.int64)
            if len(picks):
                its_points = points.take(picks, axis=0)  # all that a further split's k-means looks at
                its_order, its_counts = split.sort(its_points, its_points)
                picks[:], by_slot[slot] = picks[its_order], np.concatenate(its_counts)
        return order, by_slot


@dataclass(frozen=True)
class Partitioner:
    model: Model
    nodes: NodeShape
    share_rows: int
    chunk_rows: int
    threads: int
    random: np.random.Generator
    advance: Callable[[int], None]

    def divide(self, spool: Spool, clusters: Clusters | None) -> Branch | Spool:
        """By the top-level clusters, if there are any, and further wherever a pile is too large."""
        return self._divide(spool, clusters, range(0 if clusters is None else clusters.count), False)

    def _divide(
        self, spool: Spool, clusters: Clusters | None, labels: range, is_lopsided: bool
    ) -> Branch | Spool:
        if len(labels) <= 1 and spool.rows <= self.share_rows:
            return spool
        split = self._plan(spool, clusters, labels, is_lopsided)
        return self._divide_below(split, iter(self._deal(spool, split)), spool)

    def _divide_below(self, split: _Split, piles: Iterator[Spool], whole: Spool) -> Branch:
        with closing(Spool(whole.scratch, split.node.nbytes, _MOST_NODE_BYTES_HELD)) as node:
            node.append(split.node.view(np.uint8)[None])
        split.node = split.centres = np.empty(0, np.float32)
        branch = Branch(node, [], split.has_clusters, split.labels)
        for slot, labels in enumerate(split.labels):
            child: Branch | Spool | None = None
            if slot in split.further:
                child = self._divide_below(split.further[slot], piles, whole)
            elif (pile := next(piles)).rows:
                is_lopsided = not split.has_clusters and pile.rows > _LOPSIDED_ROWS * whole.rows
                child = self._divide(pile, split.clusters if len(labels) > 1 else None, labels, is_lopsided)
            branch.children.append(child if shares_under(child) else None)
        return branch

    def _plan(self, spool: Spool, clusters: Clusters | None, labels: range, is_lopsided: bool) -> _Split:
        """On disk, each level would be a pass over the rows. So two levels are dealt at once."""
        size = _SAMPLE_ROWS_ON_DISK if spool.is_on_disk else _SAMPLE_ROWS
        sample = spool.sample(min(size, self.chunk_rows), self.random)
        points, has_clusters = tree_points(self.model, sample), clusters is not None
        if clusters is None:
            clusters = self._subclusters(spool.rows, points, LANES, is_lopsided)
            labels = range(clusters.count)
        split, slots = self._split(clusters, labels, sample, points)
        split.has_clusters = has_clusters
        for slot, its_labels in enumerate(split.labels if spool.is_on_disk else ()):
            its_points = points[slots == slot]
            rows = spool.rows * len(its_points) // len(points)
            # The sample may undercount, and a pile that turns out too large costs a pass of its own.
            if len(its_labels) == 1 and 1.1 * rows > self.share_rows and len(its_points) >= _LEAST_SAMPLE:
                most = 1 + (_MOST_OPEN_FILES - LANES) * len(its_points) // len(points)
                if most > 1:
                    inner = self._subclusters(rows, its_points, min(most, LANES), False)
                    split.further[slot] = self._split(inner, range(inner.count), its_points, its_points)[0]
        return split

    def _split(
        self, clusters: Clusters, labels: range, sample: np.ndarray, points: np.ndarray
    ) -> tuple[_Split, np.ndarray]:
        """And the sample's slots."""
        per_slot = -(-len(labels) // LANES)
        by_slot = [labels[at : at + per_slot] for at in range(0, len(labels), per_slot)]
        split = _Split(np.zeros(self.nodes.words, np.float32), clusters, by_slot, points[:0])
        slots = split.slots_of(sample, points)
        split.centres = means_by_label(points, slots, len(by_slot))
        return split, slots

    def _subclusters(self, rows: int, points: np.ndarray, most: int, is_lopsided: bool) -> Clusters:
        count = min(most, _PILES_PER_SHARE * -(-rows // self.share_rows))
        clusters = kmeans(points, self.nodes.axes, count)
        largest = np.bincount(clusters.label(points, points)).max() / len(points)
        return by_turns(count) if is_lopsided or largest >= _LOPSIDED_SAMPLE else clusters

    def _cover(self, split: _Split, points: np.ndarray, order: np.ndarray, counts: np.ndarray) -> None:
        centres = points_of(split.centres, np.arange(len(split.centres)))
        cover_clusters(self.nodes, split.node, centres, points_of(points, order), counts)

    def _deal(self, spool: Spool, split: _Split) -> list[Spool]:
        """A pile for each outlet."""

        def sort(records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
            points = tree_points(self.model, records)
            return records, points, *split.sort(records, points)

        chunks = map_ahead(sort, spool.drain(self.chunk_rows), self.threads)
        with spool.siblings(split.outlets) as piles, closing(chunks):
            for records, points, order, by_slot in chunks:
                counts = np.array([each.sum() for each in by_slot])
                self._cover(split, points, order, counts)
                for slot, further in split.further.items():
                    self._cover(further, points, order[counts[:slot].sum() :], by_slot[slot])
                deal(records, order, np.concatenate(by_slot), piles)
                self.advance(len(records))
        return piles
