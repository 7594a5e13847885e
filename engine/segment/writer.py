"""Writing a segment within a memory budget.

1. Spool the rows, in memory if they fit and in a file if not.
2. Fit the model and the top-level clusters to a sample.
3. Partition until each share fits in memory.
4. Grow each share's tree, several at once, and append the shares to the file in order.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.lanes import LANES
from engine.metrics import Metric, metric_of
from engine.progress import OnProgress
from engine.segment.assembly import Assembly
from engine.segment.budget import LEAST_SAMPLE_ROWS, Budget
from engine.segment.clusters import Labels, fit_clusterer, kmeans, resolve_clustering
from engine.segment.layout import MAX_POSITIONS, Header, regions_of
from engine.segment.partition import Branch, Partitioner, clusters_under, shares_under
from engine.segment.shares import GrownShare, SketchWriter, grow_share
from engine.segment.sorting import refuse_repeated_ids, sorted_records
from engine.segment.spool import ID_BYTES, Spool, ids_of, records_of
from engine.settings import TREES, Settings
from engine.sketch.encode import tree_points
from engine.sketch.fit import fit_model
from engine.sketch.model import NO_SKETCH, Model, plain_shape
from engine.system import files
from engine.threads import map_ahead, thread_count
from engine.trees.dispatch import BY_CLUSTERING, BY_NAME, node_shape
from engine.trees.nodes import END, FIRST_RUN, LINK, START, UNUSED, NodeShape, entries_of

_Placed = tuple[list[int], int]
"""The entry that leads to a subtree, and its height."""


@dataclass(frozen=True)
class BuildOptions:
    """How a segment is built. `progress` gets a stage's name, the rows done, and the total if known."""

    memory: int = 1 << 30
    threads: int | None = None
    progress: OnProgress | None = None
    clusterer: Any = None
    labels: Labels | None = None

    def stage(self, name: str, total: int | None) -> Callable[[int], None]:
        """A function to call with each number of rows that the stage gets through."""
        done = 0

        def advance(rows: int) -> None:
            nonlocal done
            done += rows
            if self.progress is not None:
                self.progress(name, done, total)

        return advance


@dataclass(frozen=True)
class SegmentSummary:
    rows: int
    bytes: int
    checksum: int
    clustering: str
    settings: Settings
    """With whatever these rows have fixed."""


def write_segment(
    path: Path,
    chunks: Iterable[tuple[np.ndarray, np.ndarray]],
    settings: Settings,
    scratch: Path,
    options: BuildOptions,
) -> SegmentSummary | None:
    """Write and sync `path` from one pass over (vectors, ids). No rows give None, and no file.

    The caller renames the file into place, and clears `scratch` whatever happens.
    """
    budget, tree = Budget(options.memory, plain_shape(settings)), BY_NAME[settings.tree]
    spool, metric = _spool(chunks, settings, scratch, options, budget)
    if not spool.rows:
        return None
    rows, has_spilled, random = spool.rows, spool.is_on_disk, np.random.default_rng(settings.seed)
    # A user's clusterer may want a row for each of its clusters, however wide they are.
    sample = spool.sample(
        max(budget.sample_rows(), LEAST_SAMPLE_ROWS if options.clusterer is not None else 0), random
    )
    model = fit_model(metric, sample[: budget.sample_rows()], rows, tree.MOST_ROTATED_AXES, budget.ample)
    nodes = node_shape(TREES.index(settings.tree), model.shape)
    clustering, clusters = resolve_clustering(settings, model.shape), None
    if options.labels is not None:
        clusters = options.labels.clusters()
    elif clustering == "kmeans":
        if (count := min(LANES, rows // (LANES * model.shape.run_rows))) > 1:
            clusters = kmeans(tree_points(model, sample), nodes.axes, count)
    elif rows > model.shape.run_rows and (options.clusterer is not None or clustering in BY_CLUSTERING):
        clusters = fit_clusterer(clustering, options.clusterer, model, sample, settings.seed, budget.ample)
    del sample

    share_rows = budget.share_rows(model.shape, nodes, has_spilled)
    # A fitted clusterer labels slowly, and Ctrl-C would have to wait for a long chunk.
    may_be_long = rows > LANES * share_rows and (clusters is None or clustering == "kmeans")
    chunk_rows, most_threads = budget.chunks(has_spilled, may_be_long)
    threads, advance = min(thread_count(options.threads), most_threads), options.stage("partitioning", None)
    top = Partitioner(model, nodes, share_rows, chunk_rows, threads, random, advance).divide(spool, clusters)
    del clusters

    largest = max(share.rows for share in shares_under(top))
    with files.OutputFile(path) as file:
        builder = _FileBuilder(file, settings, model, nodes, top, scratch, options, budget, clustering)
        checksum = builder.write(
            min(threads, budget.shares_at_once(model.shape, nodes, has_spilled, largest))
        )
        file.sync()
    size = regions_of(builder.header).end * settings.block_size
    return SegmentSummary(rows, size, checksum, clustering, metric.settled())


def _spool(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]],
    settings: Settings,
    scratch: Path,
    options: BuildOptions,
    budget: Budget,
) -> tuple[Spool, Metric]:
    metric, advance, step = metric_of(settings), options.stage("reading", None), budget.reading_rows()
    with closing(Spool(scratch, ID_BYTES + budget.shape.row_bytes, budget.spooled)) as spool:
        for vectors, ids in chunks:
            if spool.rows + len(vectors) > MAX_POSITIONS * 0.99:
                raise InvalidInputError(
                    "an index holds at most 2.1 billion rows: shard it with engine.distributed"
                )
            for start in range(0, len(vectors), step):
                metric.observe(vectors[start : start + step])
                spool.append(records_of(vectors[start : start + step], ids[start : start + step]))
            advance(len(vectors))
    return spool, metric


def _cluster_ranges(
    top: Branch | Spool, starts: list[int], clustering: str, options: BuildOptions
) -> np.ndarray:
    """(label, start, end) of each top-level cluster. `starts` are the shares'."""
    labels, shares = np.array(list(clusters_under(top))).T
    edges = np.take(starts, [0, *shares.cumsum()])
    ranges = np.column_stack([labels, edges[:-1], edges[1:]]).astype("<i8")
    if options.labels is not None:
        ranges = ranges[labels < len(options.labels.values)]
        ranges[:, 0] = options.labels.values[ranges[:, 0]]
    elif options.clusterer is None and clustering not in ("kmeans", *BY_CLUSTERING):
        return ranges[:0]
    return ranges


class _FileBuilder:
    """Appends the shares, and then the branches above them."""

    def __init__(
        self,
        file: files.OutputFile,
        settings: Settings,
        model: Model,
        nodes: NodeShape,
        top: Branch | Spool,
        scratch: Path,
        options: BuildOptions,
        budget: Budget,
        clustering: str,
    ) -> None:
        self._top, self._grow = top, partial(grow_share, model, nodes, settings.seed, self._heed)
        self._shares = shares_under(top)
        self._budget, self._stopping = budget, threading.Event()
        self._pairs = Spool(scratch, ID_BYTES + 4, budget.pairs)
        shape, rows = model.shape, [share.rows for share in self._shares]
        runs = [-(-count // shape.run_rows) for count in rows]
        positions = [count * shape.run_rows for count in runs] if shape.sketch == NO_SKETCH else rows
        self._first_runs = [0, *itertools.accumulate(runs)]
        self._starts = [0, *itertools.accumulate(positions)]
        self._advance = options.stage("writing", sum(rows))
        clusters = _cluster_ranges(top, self._starts, clustering, options)
        self.header = Header(
            block_size=settings.block_size,
            rows=sum(rows),
            positions=self._starts[-1],
            runs=self._first_runs[-1],
            tree=nodes.tree,
            least_id=2**63 - 1,
            shape=shape,
            clusters=len(clusters),
        )
        self._assembly = Assembly(file, self.header, model, budget.buffer)
        self._assembly.clusters.append(clusters)
        self._sketcher = SketchWriter(self._assembly, self.header, scratch, budget.pairs)

    def write(self, threads: int) -> int:
        grown = map_ahead(self._grow, self._shares, threads, self._stopping)
        with closing(self._pairs), closing(self._sketcher), closing(grown):
            placed = {id(share): self._append(at, next(grown)) for at, share in enumerate(self._shares)}
        self._link(placed)
        self._sketcher.finish()
        return self._assembly.finish(self._positions_by_id())

    def _heed(self) -> None:
        """Ctrl-C or an error reaches only the calling thread, which then waits for the others."""
        if self._stopping.is_set():
            raise CancelledError

    def _append(self, number: int, share: GrownShare) -> _Placed:
        header, start, rows = self.header, self._starts[number], len(share.order)
        entry = [header.nodes, self._first_runs[number], start, start + rows]
        entries = entries_of(share.nodes)
        entries[..., LINK] += np.where(entries[..., LINK] >= 0, header.nodes, 0).astype(np.int32)
        entries[entries[..., LINK] != UNUSED] += np.array([0, entry[FIRST_RUN], start, start], np.int32)
        self._assembly.nodes.append(share.nodes)
        header.nodes += len(share.nodes)
        self._sketcher.append(share, start)
        self._assembly.add_rows(share.records, share.order, self._starts[number + 1] - start - rows)
        ids = ids_of(share.records)[share.order]
        self._pairs.append(records_of(np.arange(start, start + rows, dtype="<u4")[:, None], ids))
        header.least_id = min(header.least_id, ids.min())
        header.greatest_id = max(header.greatest_id, ids.max())
        self._shares[number].remove()
        self._advance(rows)
        return entry, share.height

    def _link(self, placed: dict[int, _Placed]) -> None:
        """Append the branches. Those that only group top-level clusters follow the root, which marks them."""
        branches = _bottom_up(self._top)
        stored = sorted(branches, key=lambda branch: branch.has_clusters and branch is not self._top)
        numbers = {id(branch): self.header.nodes + at for at, branch in enumerate(stored)}
        for branch in branches:
            below = [placed[id(child)] for child in branch.children if child is not None]
            entry = [numbers[id(branch)], below[0][0][FIRST_RUN], below[0][0][START], below[-1][0][END]]
            placed[id(branch)] = entry, 1 + max(height for _, height in below)
        for branch in stored:
            (node,) = branch.node.drain(1)
            for slot, child in enumerate(branch.children):
                if child is not None:
                    entries_of(node.view(np.float32))[0, slot] = placed[id(child)][0]
            self._assembly.nodes.append(node)
        root, height = placed[id(self._top)]
        self.header.assign(nodes=self.header.nodes + len(stored), root=root[LINK], height=height + 1)

    def _positions_by_id(self) -> Iterator[np.ndarray]:
        for pairs in sorted_records(self._pairs, self._budget.sorting):
            refuse_repeated_ids(ids_of(pairs))
            yield pairs[:, ID_BYTES:].view("<u4")[:, 0]


def _bottom_up(top: Branch | Spool | None) -> list[Branch]:
    if not isinstance(top, Branch):
        return []
    return [*(branch for child in top.children for branch in _bottom_up(child)), top]
