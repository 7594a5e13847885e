"""Working memory for searches, lent to one thread at a time."""

from collections.abc import Sequence

import numpy as np

from engine.kernels.bits import FIRST_WORD, TILE_ROWS
from engine.kernels.heaps import SORTING_ROOM
from engine.kernels.lanes import LANES, padded
from engine.kernels.norms import float32_slack
from engine.kernels.spans import aligned_zeros
from engine.pager.cache import WORTH_OF_NODES, WORTH_OF_ROWS, WORTH_OF_SKETCHES
from engine.pager.counter import LEAF_PAGES, NODE_PAGES, OTHER_PAGES, SKETCH_PAGES, bitmap_words, new_tally
from engine.pager.state import Cursor, new_cursor
from engine.search.driver import Search
from engine.search.finding.cascade import MEMBERS_AT_ONCE, Cascade, Group
from engine.search.finding.descent import ENTRIES_WORDS, OPEN_NODE_WORDS, Descent
from engine.search.finding.first_plane import MOST_VISITS
from engine.search.finding.nearby import MOST_PEEKED_RUNS, Nearby
from engine.search.finding.runs import Scanner
from engine.search.finding.screening import MOST_SHEET_ROWS, Screen, sheet_room
from engine.search.finding.seeds import MOST_SEEDS, Seeds
from engine.search.finding.sweep import Sweep
from engine.search.finding.tiles import SURVIVORS_AT_ONCE, TileScan
from engine.search.finding.visits import Wishes
from engine.search.measuring import Measurer, OpenPage
from engine.search.placing import Placer
from engine.search.query import Query
from engine.search.reach import MOST_UPPER_BOUNDS
from engine.search.watch import new_watch
from engine.segment import Segment
from engine.sketch.model import model_bytes, plane_stride
from engine.sketch.plane_bounds import probe_words
from engine.sketch.space import new_placed
from engine.trees.nodes import MAX_HEIGHT

# More queries than this in a sweep gain nothing, and their probes leave the CPU's cache.
MOST_MEMBERS = 512
# What the members of one sweep may take together, or their share of a larger file.
_MEMBERS_BYTES, _FILE_BYTES_PER_MEMBERS_BYTE = 32 << 20, 80
# Room for candidates, so that a query seldom measures any before it has seen better ones.
_SMALL_K, _CANDIDATES_FOR_SMALL_K, _CANDIDATES = 64, 320, 4096
# Room to count a few more pages, so that the pending rows can grow.
_SPARE_PAGES = 511
_QUERY = np.dtype(Query)


def candidate_room(k: int) -> int:
    return _CANDIDATES_FOR_SMALL_K if k <= _SMALL_K else _CANDIDATES


def needs_of(segments: Sequence[Segment]) -> tuple[object, ...]:
    """Equal for any segments that the same workspaces suit, as they do after most small changes."""
    headers = (segment.header for segment in segments)
    return (
        max(segment.regions.end for segment in segments) | _SPARE_PAGES,
        any(segment.pages.is_cached for segment in segments),
        *(
            (bytes(each.shape), each.block_size, each.tree, each.nodes, each.nodes and each.runs)
            for each in headers
        ),
    )


class Workspaces:
    """For some `needs` and one size. It keeps no file open. The pop and append of `idle` are atomic."""

    def __init__(self, segments: Sequence[Segment], is_for_sweeps: bool, candidates: int) -> None:
        self.idle: list[Search] = []
        self.needs, self._block_size = needs_of(segments), segments[0].header.block_size
        self._shapes = [segment.header.shape for segment in segments]
        self._nodes = max(segment.header.nodes for segment in segments) + MAX_HEIGHT
        self._node_bytes = max(4 * segment.view.nodes.words for segment in segments)
        self._is_cached = any(segment.pages.is_cached for segment in segments)
        self.are_kept = not (self._is_cached and is_for_sweeps)
        """A sweep's may take megabytes, which a handle with a bounded cache gives back."""
        self._ranked_runs = padded(
            max(each.header.runs * (each.header.shape.planes > 0) for each in segments)
        )
        self._pages = max(segment.regions.end for segment in segments) | _SPARE_PAGES
        codes = (
            max(probe_words(shape.planes, shape.plane_axes), FIRST_WORD + shape.tile_bytes // 4)
            for shape in self._shapes
        )
        # Odd numbers of cache lines, so that members do not collide.
        self._probe_words = padded(max(codes)) | LANES
        words = (bitmap_words(self._pages) + 7) & -8 | 8
        self._spans: dict[tuple[str, ...], tuple[type, int]] = {
            ("tally", "words"): (np.int64, words),
            ("tally", "used_words"): (np.int32, words + 1),
            ("reach", "room"): (np.float32, MOST_UPPER_BOUNDS),
            ("probe", "point"): (np.float32, padded(self._shapes[0].dimensions)),
            ("probe", "room"): (np.float32, max(map(plane_stride, self._shapes))),
            ("probe", "codes"): (np.int32, self._probe_words),
            ("candidates",): (np.int64, candidates),
            ("peeked",): (np.int32, candidates // 2),
            ("values",): (np.float64, padded(self._shapes[0].columns)),
        }
        # A member counts pages in a bitmap, which grows with the file. So may the room for them.
        largest = 0 if self._is_cached else max(segment.bytes for segment in segments)
        room = max(_MEMBERS_BYTES, largest // _FILE_BYTES_PER_MEMBERS_BYTE)
        each = sum(np.dtype(dtype).itemsize * length for dtype, length in self._spans.values())
        self.members = max(1, min(MOST_MEMBERS, room // each)) if is_for_sweeps else 1

    def _cursor(self, column: int, worth: int, longest_read: int = 0) -> Cursor:
        return new_cursor(column, worth, longest_read, self._block_size, self._is_cached)

    def _queries(self) -> tuple[np.ndarray, dict[tuple[str, ...], np.ndarray]]:
        """The members, each with its share of an array for every span; and those arrays."""
        queries, arrays = aligned_zeros(self.members * _QUERY.itemsize, np.uint8), {}
        for path, (dtype, length) in self._spans.items():
            array = arrays[path] = aligned_zeros(self.members * length, dtype)
            spans = queries.view(_QUERY)
            for name in path:
                spans = spans[name]
            spans["address"] = array.ctypes.data + np.arange(self.members) * length * array.itemsize
            spans["length"] = length
        return queries, arrays

    def _measurer(self) -> Measurer:
        return Measurer(
            leaf=OpenPage(cursor=self._cursor(LEAF_PAGES, WORTH_OF_ROWS)),
            ids=OpenPage(cursor=self._cursor(OTHER_PAGES, WORTH_OF_ROWS)),
            row=aligned_zeros(padded(self._shapes[0].columns), np.float64),
            watch=new_watch(),
            shared_tally=new_tally(self._pages),
        )

    def _scanner(self) -> Scanner:
        queries, arrays = self._queries()
        probes = {"queries": queries, "probes": arrays["probe", "codes"], "probe_words": self._probe_words}
        run_bytes, run_rows = (
            max(shape.run_bytes for shape in self._shapes),
            max(shape.run_rows * (shape.planes > 0) for shape in self._shapes),
        )
        visits, runs = 2 * MOST_VISITS + (run_rows // LANES + 1) * (MEMBERS_AT_ONCE + 1), self._ranked_runs
        cascade = Cascade(
            measurer=self._measurer(),
            **probes,
            chosen=np.empty(self.members + 1, np.int32),
            groups=np.empty(visits, np.dtype(Group)),
            visitors=np.empty(visits, np.int32),
            sums=aligned_zeros(visits * LANES, np.float32),
            packed=aligned_zeros(run_bytes // 4, np.int32),
            packed_positions=np.empty(run_rows, np.int32),
            products=aligned_zeros(MEMBERS_AT_ONCE * LANES, np.float32),
            first_cursor=self._cursor(SKETCH_PAGES, WORTH_OF_SKETCHES, run_bytes),
            later_cursor=self._cursor(SKETCH_PAGES, WORTH_OF_SKETCHES, run_bytes),
            origin_cursor=self._cursor(
                NODE_PAGES, WORTH_OF_NODES, max(run_bytes, 4 * max(map(plane_stride, self._shapes)))
            ),
        )
        nearby = Nearby(
            gaps=aligned_zeros(runs, np.float32),
            runs=np.empty(runs + LANES, np.int64),
            estimates=aligned_zeros(MOST_PEEKED_RUNS * run_rows, np.float32),
            starts=np.empty(MOST_PEEKED_RUNS, np.int64),
            lengths=aligned_zeros(run_rows, np.float32),
            rows=np.empty(MOST_PEEKED_RUNS * run_rows + LANES, np.int64),
        )
        tiles = TileScan(
            **probes,
            masks=np.empty(SURVIVORS_AT_ONCE + 2 * self.members + 2, np.int64),
            survivors=np.empty(SURVIVORS_AT_ONCE + TILE_ROWS, np.int64),
        )
        scanner = Scanner(
            cascade=cascade,
            nearby=nearby,
            tiles=tiles,
            queries=queries,
            offsets=aligned_zeros(padded(self._shapes[0].dimensions), np.float32),
            cursor=self._cursor(SKETCH_PAGES, WORTH_OF_SKETCHES, run_bytes),
        )
        scanner.__dict__["arrays"] = arrays  # keeps them alive
        return scanner

    def new(self) -> Search:
        """Most of this is never touched, and so takes no memory."""
        members, dimensions = self.members, self._shapes[0].dimensions
        nodes, node_bytes = self._nodes, self._node_bytes
        words = -(-members // 64)
        return Search(
            placer=Placer(
                placed=new_placed(self._shapes),
                values=aligned_zeros(padded(self._shapes[0].columns), np.float64),
                cursor=self._cursor(SKETCH_PAGES, WORTH_OF_NODES, max(map(model_bytes, self._shapes))),
            ),
            descent=Descent(
                open_nodes=aligned_zeros(nodes * OPEN_NODE_WORDS, np.float32),
                unvisited=np.empty(nodes, np.int64),
                heap=np.empty(nodes, np.int64),
                cursor=self._cursor(NODE_PAGES, WORTH_OF_NODES, node_bytes),
            ),
            seeds=Seeds(
                runs=np.empty(members * MOST_SEEDS, np.int32),
                counts=np.zeros(members, np.int32),
                nodes=np.zeros(members, np.int64),
            ),
            sweep=Sweep(
                entries=aligned_zeros(MAX_HEIGHT * ENTRIES_WORDS, np.float32),
                members=np.empty(MAX_HEIGHT * members, np.int32),
                masks=np.empty(MAX_HEIGHT * members, np.int32),
                counts=np.empty(MAX_HEIGHT, np.int64),
                unvisited=np.empty(MAX_HEIGHT, np.int64),
                cursor=self._cursor(NODE_PAGES, WORTH_OF_NODES, node_bytes),
            ),
            wishes=Wishes(
                bits=np.zeros(self._ranked_runs * words, np.int64),
                words=words,
                members=np.empty(members, np.int32),
            ),
            screen=Screen(
                sheet=aligned_zeros(sheet_room(dimensions), np.float32),
                lengths=aligned_zeros(4 * MOST_SHEET_ROWS, np.float32),
                positions=np.empty(MOST_SHEET_ROWS + TILE_ROWS, np.int64),
                slack=float32_slack(dimensions),
            ),
            scanner=self._scanner(),
            sorting=aligned_zeros(SORTING_ROOM, np.float64),
        )
