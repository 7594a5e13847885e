"""Growing one share into a subtree with its sketches, and appending those sketches to a segment."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from engine.kernels.nibbles import BLOCK_AXES
from engine.segment.assembly import Assembly
from engine.segment.grow import cover_again, grow_tree
from engine.segment.layout import Header
from engine.segment.spool import Spool
from engine.settings import TREES
from engine.sketch.encode import encode_rows, points_of, run_sketches
from engine.sketch.model import NO_SKETCH, Model, plane_stride
from engine.sketch.origins import choose_origins, describe_runs
from engine.sketch.planes import ORIGIN_WORD, encode_planes, plane_widths
from engine.trees.dispatch import BY_NAME
from engine.trees.nodes import END, IDENTICAL, LINK, START, NodeShape, entries_of

# The rows of a wide run are farther than its centre, though the nearest of them by much less than their mean.
_SPREAD_WEIGHT = 0.3
_MOST_ROUNDED_AXES = 160  # Further ones hardly change which centre is nearest.


@dataclass
class GrownShare:
    """Its runs, origins and positions are numbered from 0."""

    records: np.ndarray
    order: np.ndarray
    nodes: np.ndarray
    height: int
    sketches: list[np.ndarray] = field(default_factory=list)
    """One array, or one for each plane."""
    origins: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    centres: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))


def _runs_of_copies(nodes: np.ndarray, rows: int, run_rows: int) -> np.ndarray:
    entries, are_copies = entries_of(nodes), np.zeros(-(-rows // run_rows), np.bool_)
    for entry in entries[entries[..., LINK] == IDENTICAL].tolist():
        are_copies[entry[START] // run_rows : -(-entry[END] // run_rows)] = True
    return are_copies


def grow_share(
    model: Model, nodes: NodeShape, seed: int, heed: Callable[[], None], spool: Spool
) -> GrownShare:
    """`heed` may raise to stop the work."""
    records, shape = spool.take_all(), model.shape
    order = np.arange(len(records))
    for_tree, for_planes = (points_of(each, order, seed) for each in encode_rows(model, records, heed))
    share = GrownShare(records, order, *grow_tree(nodes, shape.run_rows, for_tree, records, heed))
    if not shape.planes:
        share.sketches = [] if shape.sketch == NO_SKETCH else [run_sketches(shape, records, for_tree)]
        return share
    centre_axes = sum(plane_widths(shape)[: shape.centre_planes])
    if shape.is_round:
        copies = _runs_of_copies(share.nodes, len(order), shape.run_rows)
        if BY_NAME[TREES[nodes.tree]].round_runs(
            for_planes,
            min(centre_axes + BLOCK_AXES, shape.plane_axes, _MOST_ROUNDED_AXES),
            shape.run_rows,
            copies,
            heed,
        ):
            cover_again(nodes, share.nodes, for_tree, heed)
    share.centres, spreads = describe_runs(for_planes, shape.run_rows)
    origins, numbers = choose_origins(share.centres, spreads)
    share.sketches = encode_planes(shape, shape.planes, for_planes, origins, numbers, heed)
    share.origins = origins[1:]
    share.centres[:, centre_axes:] = 0
    share.centres[:, -1] = np.sqrt(_SPREAD_WEIGHT * spreads)
    return share


class SketchWriter:
    """Takes the shares in order. One thread."""

    def __init__(self, assembly: Assembly, header: Header, scratch: Path, memory: int) -> None:
        self._assembly, self._header, self._shape = assembly, header, header.shape
        self._origins = Spool(scratch, 4 * plane_stride(self._shape), memory)
        self._centres = np.empty((0, plane_stride(self._shape)), np.float32)

    def append(self, share: GrownShare, start: int) -> None:
        """`start` is its first position."""
        if self._shape.planes:
            numbers = share.sketches[0][:, ORIGIN_WORD]
            numbers[numbers > 0] += self._origins.rows
            self._origins.append(share.origins.view(np.uint8))
            starts = np.arange(start, start + len(share.order), self._shape.run_rows, dtype="<i4")
            self._assembly.run_starts.append(starts)
            self._centres = np.concatenate([self._centres, share.centres])
            self._write_centres(len(self._centres) // self._shape.run_rows * self._shape.run_rows)
        for region, sketches in zip(self._assembly.sketches, share.sketches, strict=False):
            region.append(sketches)

    def _write_centres(self, count: int) -> None:
        """Centres are coded as rows are, a run of them at a time, from the origin zero."""
        if count:
            points, self._centres = points_of(self._centres, np.arange(count)), self._centres[count:]
            zero, numbers = (
                np.zeros(points.stride, np.float32),
                np.zeros(-(-count // self._shape.run_rows), np.int32),
            )
            planes = encode_planes(
                self._shape, self._shape.centre_planes, points, zero, numbers, lambda: None
            )
            for region, plane in zip(self._assembly.centres, planes, strict=True):
                region.append(plane)

    def close(self) -> None:
        self._origins.close()

    def finish(self) -> None:
        """Once the header counts the nodes."""
        if self._shape.planes:
            self._write_centres(len(self._centres))
            self._assembly.run_starts.append(np.array([self._header.positions], "<i4"))
            self._header.origins = self._origins.rows
            self._assembly.add_origins(
                self._origins.drain(self._shape.run_rows) if self._origins.rows else ()
            )
