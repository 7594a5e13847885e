"""Dividing the rows by cluster, and again by k-means, until each part can be finished in memory."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np

from engine.kernels.lanes import LANES
from engine.pager.nodes import NodeShape
from engine.segment.clusters import Clusters, by_turns, kmeans, means_by_label
from engine.segment.grow import cover_clusters
from engine.segment.spool import Spool, deal
from engine.sketch.encode import encode_rows, points_of
from engine.sketch.model import Model
from engine.threads import map_ahead

_SAMPLE_ROWS = 2048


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
        sample = spool.sample(min(_SAMPLE_ROWS, self.chunk_rows), self.random)
        points = self.tree_points(sample)
        if clusters is None or len(labels) <= 1:
            clusters = self._subclusters(spool.rows, sample, points)
            labels = range(clusters.count)
        # More labels than slots share slots, and are told apart one level down.
        per_slot = -(-len(labels) // LANES)
        slots = [labels[at : at + per_slot] for at in range(0, len(labels), per_slot)]

        def slots_of(records: np.ndarray, points: np.ndarray) -> np.ndarray:
            ranks = clusters.label(records, points) - labels.start
            return np.asarray(np.clip(ranks // per_slot, 0, len(slots) - 1))

        centres = means_by_label(points, slots_of(sample, points), len(slots))
        del sample, points
        branch = Branch(np.zeros(self.nodes.words, np.float32))
        for child, its_labels in zip(self._deal(spool, branch.node, centres, slots_of), slots, strict=True):
            branch.children.append(self.divide(child, clusters, its_labels) if child.rows else None)
        return branch

    def _subclusters(self, rows: int, sample: np.ndarray, points: np.ndarray) -> Clusters:
        count = min(LANES, 3 * -(-rows // self.part_rows))
        clusters = kmeans(points, self.nodes.axes, count)
        largest = np.bincount(clusters.label(sample, points)).max() / len(sample)
        # Each level is a pass over the disk, so one that barely divides is not worth making.
        return clusters if largest < 0.7 else by_turns(count)

    def _deal(
        self,
        spool: Spool,
        node: np.ndarray,
        centres: np.ndarray,
        slots_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
    ) -> list[Spool]:
        def sort(records: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
            points = self.tree_points(records)
            slots = slots_of(records, points).astype(np.uint8)
            return (
                records,
                points,
                np.argsort(slots, kind="stable"),
                np.bincount(slots, minlength=len(centres)),
            )

        centre_points = points_of(centres, np.arange(len(centres)))
        with ExitStack() as stack:
            children = [stack.enter_context(closing(spool.sibling())) for _ in centres]
            chunks = map_ahead(sort, spool.drain(self.chunk_rows), self.threads)
            for records, points, order, counts in stack.enter_context(closing(chunks)):
                cover_clusters(self.nodes, node, centre_points, points_of(points, order), counts)
                deal(records, order, counts, children)
                self.advance(len(records))
        return children
