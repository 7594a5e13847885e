"""Writing a segment within a memory budget.

1. Spool the rows, in memory if they fit and in a file if not.
2. Fit the model and the top-level clusters to a sample.
3. Partition until each part fits in memory.
4. Grow each part's tree, several at once, and append the parts to the file in order.
"""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.kernels.lanes import LANES, padded
from engine.progress import OnProgress
from engine.segment.assembly import Assembly
from engine.segment.clusters import fit_clusterer, kmeans, resolve_clustering
from engine.segment.grow import grow_tree
from engine.segment.layout import MAX_POSITIONS, Header, regions_of
from engine.segment.lookup import PAIR_BYTES, SORTING_BYTES, positions_by_id
from engine.segment.partition import Branch, Partitioner, parts_under
from engine.segment.spool import ID_BYTES, Spool, ids_of, records_of
from engine.settings import TREES, Settings
from engine.sketch.encode import encode_rows, points_of, run_sketches
from engine.sketch.extent import Extent
from engine.sketch.fit import fit_model
from engine.sketch.model import NO_SKETCH, Model, plain_shape
from engine.system import files
from engine.threads import map_ahead, thread_count
from engine.trees.dispatch import BY_CLUSTERING, BY_NAME, node_shape
from engine.trees.nodes import END, FIRST_RUN, LINK, START, UNUSED, NodeShape, entries_of

# Shares of the memory budget.
_SPOOLED = 0.45
_WORKING = 0.4
_WORKING_IF_SPILLED = 0.75
_PAIRS = 0.05
_SAMPLE = 0.1

_PARTS_AT_ONCE = 3
_SAMPLE_ROWS = 8192
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class BuildOptions:
    """How a segment is built. `progress` gets a stage's name, the rows done, and the total if known."""

    memory: int = 1 << 30
    threads: int | None = None
    progress: OnProgress | None = None
    clusterer: Any = None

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
    scales: tuple[float, ...] | None


@dataclass(frozen=True)
class _GrownPart:
    records: np.ndarray
    order: np.ndarray
    nodes: np.ndarray
    height: int
    sketches: np.ndarray
    fine: np.ndarray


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
    spool, extent = _spool(chunks, settings, scratch, options)
    if not spool.rows:
        return None
    rows, random = spool.rows, np.random.default_rng(settings.seed)
    point_bytes = 8 * plain_shape(settings).dimensions
    sample = spool.sample(min(_SAMPLE_ROWS, max(int(_SAMPLE * options.memory) // point_bytes, 64)), random)
    model = fit_model(settings, extent, sample, rows, BY_NAME[settings.tree].MOST_ROTATED_AXES)
    nodes = node_shape(TREES.index(settings.tree), model.shape)

    working = options.memory * (_WORKING_IF_SPILLED if spool.is_on_disk else _WORKING)
    row_cost = _bytes_per_row_grown(model, nodes)
    part_rows = max(int(working / _PARTS_AT_ONCE / row_cost), 4 * model.shape.run_rows)
    # A chunk may be dealt to a hundred files, and short writes are slow.
    chunk_bytes = _CHUNK_BYTES * (min(max(options.memory >> 28, 1), 4) if rows > LANES * part_rows else 1)
    chunk_rows = max(LANES, chunk_bytes // max(spool.record_bytes, point_bytes // 2, 64))
    threads = min(thread_count(options.threads), max(2, int(working / chunk_bytes / 8)))
    advance = options.stage("partitioning", None)
    partitioner = Partitioner(model, nodes, part_rows, chunk_rows, threads, random, advance)
    clustering = resolve_clustering(settings, model.shape)
    top = _top_level(partitioner, spool, sample, clustering, options.clusterer, settings.seed)
    del sample

    largest = max(part.rows for part in parts_under(top))
    threads = min(threads, max(1, int(working / row_cost / largest) - 1))
    with files.OutputFile(path) as file:
        builder = _FileBuilder(file, settings, model, nodes, top, scratch, options)
        checksum = builder.write(threads, random)
        file.sync()
    size = regions_of(builder.header).end * settings.block_size
    return SegmentSummary(rows, size, checksum, clustering, extent.scales())


def _spool(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], settings: Settings, scratch: Path, options: BuildOptions
) -> tuple[Spool, Extent]:
    record_bytes = ID_BYTES + plain_shape(settings).row_bytes
    extent, advance = Extent(settings), options.stage("reading", None)
    step = max(1, _CHUNK_BYTES // record_bytes)
    with closing(Spool(scratch, record_bytes, int(_SPOOLED * options.memory))) as spool:
        for vectors, ids in chunks:
            if spool.rows + len(vectors) > MAX_POSITIONS * 0.99:
                raise InvalidInputError(
                    "an index holds at most 2.1 billion rows: shard it with engine.distributed"
                )
            for start in range(0, len(vectors), step):
                extent.add(vectors[start : start + step])
                spool.append(records_of(vectors[start : start + step], ids[start : start + step]))
            advance(len(vectors))
    return spool, extent


def _bytes_per_row_grown(model: Model, nodes: NodeShape) -> float:
    shape = model.shape
    sketches = 0 if shape.sketch == NO_SKETCH else 3 * shape.run_bytes / shape.run_rows + 2 * shape.fine_bytes
    node_bytes = 4 * nodes.words / shape.run_rows / 4
    return ID_BYTES + shape.row_bytes + 4 * padded(shape.tree_axes) + sketches + node_bytes + 40


def _top_level(
    partitioner: Partitioner, spool: Spool, sample: np.ndarray, clustering: str, clusterer: Any, seed: int
) -> Branch | Spool:
    model = partitioner.model
    if clustering == "kmeans":
        count = min(LANES, spool.rows // (LANES * model.shape.run_rows))
        if count < 2:
            return partitioner.divide(spool, None)
        clusters = kmeans(partitioner.tree_points(sample), model.shape.tree_axes, count)
    elif spool.rows > model.shape.run_rows and (clusterer is not None or clustering in BY_CLUSTERING):
        clusters = fit_clusterer(clustering, clusterer, model, sample, seed)
    else:
        return partitioner.divide(spool, None)
    return partitioner.divide(spool, clusters, range(clusters.count))


class _FileBuilder:
    """Appends the parts, and then the branches above them."""

    def __init__(
        self,
        file: files.OutputFile,
        settings: Settings,
        model: Model,
        nodes: NodeShape,
        top: Branch | Spool,
        scratch: Path,
        options: BuildOptions,
    ) -> None:
        self._model, self._nodes, self._top, self._seed = model, nodes, top, settings.seed
        self._parts = parts_under(top)
        self._sorted_at_once = max(1024, int(_WORKING * options.memory) // SORTING_BYTES)
        self._pairs = Spool(scratch, PAIR_BYTES, int(_PAIRS * options.memory))
        shape, rows = model.shape, [part.rows for part in self._parts]
        runs = [-(-count // shape.run_rows) for count in rows]
        positions = [count * shape.run_rows for count in runs] if shape.sketch == NO_SKETCH else rows
        self._first_runs = [0, *itertools.accumulate(runs)]
        self._starts = [0, *itertools.accumulate(positions)]
        self._advance = options.stage("writing", sum(rows))
        self.header = Header(
            block_size=settings.block_size,
            rows=sum(rows),
            positions=self._starts[-1],
            runs=self._first_runs[-1],
            tree=nodes.tree,
            least_id=2**63 - 1,
            shape=shape,
        )
        self._assembly = Assembly(file, self.header, model)

    def write(self, threads: int, random: np.random.Generator) -> int:
        with closing(self._pairs), closing(map_ahead(self._grow, self._parts, threads)) as grown:
            placed = {id(part): self._append(at, next(grown)) for at, part in enumerate(self._parts)}
        root, height = self._link(self._top, placed)
        self.header.root, self.header.height = root[LINK], height + 1
        return self._assembly.finish(positions_by_id(self._pairs, self._sorted_at_once, random))

    def _grow(self, part: Spool) -> _GrownPart:
        records, shape = part.take_all(), self._model.shape
        encoded = encode_rows(self._model, records, sketches=True)
        order = np.arange(len(records))
        points = points_of(encoded.array("tree_points"), order, self._seed)
        nodes, height = grow_tree(self._nodes, shape.run_rows, points, records)
        nothing = np.empty(0, np.uint8)
        sketches = (
            nothing if shape.sketch == NO_SKETCH else run_sketches(self._model, records, encoded, order)
        )
        fine = encoded.array("fine").take(order, axis=0) if shape.fine_bytes else nothing
        return _GrownPart(records, order, nodes, height, sketches, fine)

    def _append(self, number: int, part: _GrownPart) -> tuple[list[int], int]:
        """Returns the entry that leads to the part, and its height."""
        header, start, rows = self.header, self._starts[number], len(part.order)
        entry = [header.nodes, self._first_runs[number], start, start + rows]
        entries = entries_of(part.nodes)
        entries[..., LINK] += np.where(entries[..., LINK] >= 0, header.nodes, 0).astype(np.int32)
        entries[entries[..., LINK] != UNUSED] += np.array([0, entry[FIRST_RUN], start, start], np.int32)
        self._assembly.nodes.append(part.nodes)
        header.nodes += len(part.nodes)
        self._assembly.sketches.append(part.sketches)
        self._assembly.fine.append(part.fine)
        self._assembly.add_rows(part.records, part.order, self._starts[number + 1] - start - rows)
        ids = ids_of(part.records)[part.order]
        self._pairs.append(records_of(np.arange(start, start + rows, dtype="<u4")[:, None], ids))
        header.least_id = min(header.least_id, ids.min())
        header.greatest_id = max(header.greatest_id, ids.max())
        self._parts[number].remove()
        self._advance(rows)
        return entry, part.height

    def _link(self, top: Branch | Spool, placed: dict[int, tuple[list[int], int]]) -> tuple[list[int], int]:
        if isinstance(top, Spool):
            return placed[id(top)]
        below = {
            slot: self._link(child, placed) for slot, child in enumerate(top.children) if child is not None
        }
        for slot, (entry, _) in below.items():
            entries_of(top.node[None])[0, slot] = entry
        first, last = below[min(below)][0], below[max(below)][0]
        self._assembly.nodes.append(top.node)
        self.header.nodes += 1
        entry = [self.header.nodes - 1, first[FIRST_RUN], first[START], last[END]]
        return entry, 1 + max(height for _, height in below.values())
