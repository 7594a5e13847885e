"""Working memory for searches, lent to one thread at a time."""

from collections.abc import Sequence

import numpy as np

from engine.kernels.heaps import SORTING_ROOM
from engine.kernels.lanes import LANES, padded
from engine.kernels.norms import float32_slack
from engine.kernels.spans import aligned_zeros
from engine.kernels.tiles import TILE_ROWS, probe_words
from engine.pager.cache import WORTH_OF_NODES, WORTH_OF_ROWS, WORTH_OF_SKETCHES
from engine.pager.counter import LEAF_PAGES, NODE_PAGES, OTHER_PAGES, SKETCH_PAGES, bitmap_words, new_tally
from engine.pager.state import Cursor, new_cursor
from engine.search.driver import Search
from engine.search.finding.budgets import MOST_DEFERRED, Budget
from engine.search.finding.descent import ENTRIES_WORDS, OPEN_NODE_WORDS, Descent
from engine.search.finding.packing import Packer
from engine.search.finding.runs import Scanner
from engine.search.finding.screening import MOST_SHEET_ROWS, Screen, sheet_room
from engine.search.finding.seeds import MOST_SEEDS, Seeds
from engine.search.finding.survivors import SURVIVORS_AT_ONCE, Refiner
from engine.search.finding.sweep import Sweep
from engine.search.measuring import Measurer, OpenPage
from engine.search.query import Query
from engine.search.reach import MOST_UPPER_BOUNDS
from engine.search.watch import new_watch
from engine.segment import Segment
from engine.sketch.model import model_bytes
from engine.sketch.space import new_point
from engine.trees.nodes import MAX_HEIGHT

# More queries than this in a sweep gain nothing, and their probes leave the CPU's cache.
MOST_MEMBERS = 512
# What the members of one sweep may take together.
_MEMBERS_BYTES = 32 << 20
# Room for candidates, so that a query seldom measures any before it has seen better ones.
_SMALL_K, _CANDIDATES_FOR_SMALL_K, _CANDIDATES = 64, 320, 4096
_QUERY = np.dtype(Query)


def candidate_room(k: int) -> int:
    return _CANDIDATES_FOR_SMALL_K if k <= _SMALL_K else _CANDIDATES


class Workspaces:
    """For one set of segments and one size. `idle` is a list because its pop and append are atomic."""

    def __init__(self, segments: Sequence[Segment], is_for_sweeps: bool, candidates: int) -> None:
        self.idle: list[Search] = []
        self._segments, self._shapes = segments, [segment.header.shape for segment in segments]
        self._is_cached = any(segment.pages.is_cached for segment in segments)
        self.are_kept = not (self._is_cached and is_for_sweeps)
        """A sweep's may take megabytes, which a handle with a bounded cache gives back."""
        self._pages = max(segment.regions.end for segment in segments)
        self._probe_words = max(probe_words(shape.coarse_bytes) for shape in self._shapes)
        # An odd number of cache lines, so that members do not collide.
        words = (bitmap_words(self._pages) + 7) & -8 | 8
        self._spans: dict[tuple[str, ...], tuple[type, int]] = {
            ("tally", "words"): (np.int64, words),
            ("tally", "used_words"): (np.int32, words + 1),
            ("reach", "room"): (np.float32, MOST_UPPER_BOUNDS),
            ("probe", "point"): (np.float32, padded(self._shapes[0].dimensions)),
            ("probe", "fine"): (np.float32, max(shape.fine_bytes for shape in self._shapes)),
            ("probe", "codes"): (np.int32, self._probe_words),
            ("candidates",): (np.int64, candidates),
            ("values",): (np.float64, padded(self._shapes[0].columns)),
        }
        # Larger indexes need more bits per query to count pages, so fewer queries share a sweep.
        each = sum(np.dtype(dtype).itemsize * length for dtype, length in self._spans.values())
        self.members = max(1, min(MOST_MEMBERS, _MEMBERS_BYTES // each)) if is_for_sweeps else 1

    def _cursor(self, column: int, worth: int, longest_read: int = 0) -> Cursor:
        return new_cursor(column, worth, longest_read, self._segments[0].header.block_size, self._is_cached)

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
            shared_leaves=new_tally(self._pages),
        )

    def _scanner(self) -> Scanner:
        queries, arrays = self._queries()
        refiner = Refiner(
            measurer=self._measurer(),
            queries=queries,
            masks=np.empty(SURVIVORS_AT_ONCE + 2 * self.members + 2, np.int64),
            survivors=np.empty(SURVIVORS_AT_ONCE + TILE_ROWS, np.int64),
            bounds=np.zeros(SURVIVORS_AT_ONCE + TILE_ROWS, np.float32),
            errors=np.zeros(SURVIVORS_AT_ONCE + TILE_ROWS, np.float32),
            cursor=self._cursor(SKETCH_PAGES, WORTH_OF_ROWS),
        )
        scanner = Scanner(
            refiner=refiner,
            queries=queries,
            probes=arrays["probe", "codes"],
            probe_words=self._probe_words,
            offsets=aligned_zeros(padded(self._shapes[0].dimensions), np.float32),
            cursor=self._cursor(
                SKETCH_PAGES, WORTH_OF_SKETCHES, max(shape.run_bytes for shape in self._shapes)
            ),
        )
        scanner.__dict__["arrays"] = arrays  # keeps them alive
        return scanner

    def new(self) -> Search:
        """Most of this is never touched, and so takes no memory."""
        members, dimensions = self.members, self._shapes[0].dimensions
        nodes = max(segment.header.nodes for segment in self._segments) + MAX_HEIGHT
        node_bytes = max(4 * segment.view.nodes.words for segment in self._segments)
        # A budget never packs tiles, and a sweep has no budget, so they share this room.
        tile = aligned_zeros(TILE_ROWS * self._probe_words, np.int32)
        budget = Budget(
            deferred=np.empty(MOST_DEFERRED, np.int64),
            coarse_query=aligned_zeros(4 * self._probe_words + LANES, np.float32),
            codes=tile,
        )
        packer = Packer(
            tile=tile,
            sources=np.empty(TILE_ROWS, np.int64),
            wanted=np.empty(members, np.int32),
            members=np.empty(members, np.int32),
            masks=np.empty(2 * members + 2, np.int64),
        )
        return Search(
            point=new_point(self._shapes),
            model_cursor=self._cursor(SKETCH_PAGES, WORTH_OF_NODES, max(map(model_bytes, self._shapes))),
            descent=Descent(
                open_nodes=aligned_zeros(nodes * OPEN_NODE_WORDS, np.float32),
                unvisited=np.empty(nodes, np.int64),
                heap=np.empty(nodes, np.int64),
                cursor=self._cursor(NODE_PAGES, WORTH_OF_NODES, node_bytes),
                budget=budget,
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
                packer=packer,
            ),
            screen=Screen(
                sheet=aligned_zeros(sheet_room(dimensions), np.float32),
                lengths=aligned_zeros(4 * MOST_SHEET_ROWS, np.float32),
                slack=float32_slack(dimensions),
            ),
            scanner=self._scanner(),
            sorting=aligned_zeros(SORTING_ROOM, np.float64),
        )
