"""Working memory for searches, lent to one thread at a time."""

from collections.abc import Sequence

import numpy as np

from engine.kernels.heaps import SORTING_ROOM
from engine.kernels.lanes import padded
from engine.kernels.spans import aligned_zeros
from engine.kernels.tiles import TILE_ROWS, probe_words
from engine.pager.mapping import empty_page_set
from engine.search.budgets import MOST_DEFERRED
from engine.search.screening import MOST_BLOCK_ROWS, block_room
from engine.search.state import MOST_SEEDS, MOST_SLOTS, MOST_UPPER_BOUNDS, SURVIVOR_BATCH, Queries, Search
from engine.search.traversal import FRONTIER_WORDS
from engine.segment import Segment
from engine.sketch.space import new_point
from engine.trees.nodes import MAX_HEIGHT

_SLOTS_BYTES = 48 << 20


def candidate_room(k: int) -> int:
    """Enough that a query seldom has to measure candidates before it has seen better ones."""
    return 320 if k <= 64 else 4096


class Workspaces:
    """For one set of segments and one size. `idle` is a list because its pop and append are atomic."""

    def __init__(self, segments: Sequence[Segment], shares_sweeps: bool, candidates: int) -> None:
        self.idle: list[Search] = []
        self._shapes = [segment.header.shape for segment in segments]
        self._pages = max(segment.regions.end for segment in segments)
        self._nodes = max(segment.header.nodes for segment in segments) + MAX_HEIGHT
        self._each = {
            "words_each": (self._pages // 64 + 8) & -8
            | 8,  # an odd number of cache lines, so that slots do not collide
            "values_each": padded(self._shapes[0].columns),
            "floats_each": padded(self._shapes[0].dimensions)
            + max(MOST_UPPER_BOUNDS, *(each.fine_bytes for each in self._shapes)),
            "probe_each": max(probe_words(each.coarse_bytes) for each in self._shapes),
            "candidates_each": candidates,
        }
        # Larger indexes need more bits per query to count pages, so fewer queries share a sweep.
        self.slots = (
            max(1, min(MOST_SLOTS, _SLOTS_BYTES // (12 * sum(self._each.values())))) if shares_sweeps else 1
        )

    def new(self) -> Search:
        """Most of this is never touched, and so takes no memory."""
        each, slots = self._each, self.slots
        return Search(
            **each,
            queries=np.zeros(slots * Queries.numba_type.itemsize, np.uint8),
            page_words=np.zeros(slots * each["words_each"], np.int64),
            used_page_words=np.empty(slots * (each["words_each"] + 1), np.int32),
            values=aligned_zeros(slots * each["values_each"], np.float64),
            floats=aligned_zeros(slots * each["floats_each"], np.float32),
            probes=np.zeros(slots * each["probe_each"], np.int32),
            candidates=np.empty(slots * each["candidates_each"], np.int64),
            seeds=np.empty(slots * MOST_SEEDS, np.int32),
            point=new_point(self._shapes),
            row=aligned_zeros(each["values_each"], np.float64),
            offsets=aligned_zeros(each["floats_each"], np.float32),
            sorting=aligned_zeros(SORTING_ROOM, np.float64),
            fine_bounds=np.zeros(SURVIVOR_BATCH + TILE_ROWS, np.float32),
            fine_errors=np.zeros(SURVIVOR_BATCH + TILE_ROWS, np.float32),
            accessed=empty_page_set(self._pages),
            frontier=aligned_zeros(self._nodes * FRONTIER_WORDS, np.float32),
            opened=np.empty(self._nodes, np.int64),
            frontier_heap=np.empty(self._nodes, np.int64),
            slot_lists=np.empty(MAX_HEIGHT * slots, np.int32),
            slot_masks=np.empty(MAX_HEIGHT * slots, np.int32),
            levels=np.empty(2 * MAX_HEIGHT, np.int64),
            survivor_masks=np.empty(SURVIVOR_BATCH + 2 * slots + 2, np.int64),
            packed_tile=aligned_zeros(TILE_ROWS * each["probe_each"], np.int32),
            packed_sources=np.empty(TILE_ROWS, np.int64),
            packed_slots=np.empty(slots, np.int32),
            entries_wanted=np.empty(slots, np.int32),
            packed_masks=np.empty(2 * slots + 2, np.int64),
            deferred=np.empty(MOST_DEFERRED, np.int64),
            block=aligned_zeros(block_room(self._shapes[0].dimensions), np.float32),
            block_lengths=aligned_zeros(4 * MOST_BLOCK_ROWS, np.float32),
            survivors=np.empty(SURVIVOR_BATCH + TILE_ROWS, np.int64),
        )
