"""Binary heaps in spans: a min-heap of integers, and a max-heap of hits ordered by (distance, id).

The hits' `places` move with them, unless that span is empty.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, at_most, load_wide, splat_wide, store
from engine.kernels.scalars import count_ones, greater, lesser
from engine.kernels.spans import Doubles, Longs, as_longs, subspan

_FEW_HITS = 160
SORTING_ROOM = 3 * _FEW_HITS


@kernel
def push(heap: Longs, size: int, value: int) -> None:
    """Add to a min-heap of `size` values."""
    while size > 0 and value < heap[(size - 1) >> 1]:
        heap[size] = heap[(size - 1) >> 1]
        size = (size - 1) >> 1
    heap[size] = value


@kernel
def sink(heap: Longs, size: int, hole: int, value: int) -> None:
    """Put `value` at `hole` of a min-heap, or as far below as it belongs."""
    child = 2 * hole + 1
    while child < size:
        if child + 1 < size:
            child += heap[child + 1] < heap[child]
        if value <= heap[child]:
            break
        heap[hole] = heap[child]
        hole, child = child, 2 * child + 1
    heap[hole] = value


@inline
def precedes(distance: float, row_id: int, other_distance: float, other_id: int) -> bool:
    """The order of every answer."""
    return (distance < other_distance) | ((distance == other_distance) & (row_id < other_id))


@inline
def set_hit(
    distances: Doubles, ids: Longs, places: Longs, at: int, distance: float, row_id: int, place: int
) -> None:
    distances[at], ids[at] = distance, row_id
    if len(places):
        places[at] = place


@inline
def place_at(places: Longs, at: int) -> int:
    return places[at] if len(places) else 0


@kernel
def sink_hit(
    distances: Doubles,
    ids: Longs,
    places: Longs,
    size: int,
    hole: int,
    distance: float,
    row_id: int,
    place: int,
) -> None:
    """Put a hit at `hole` of a max-heap, or as far below as it belongs."""
    child = 2 * hole + 1
    while child < size:
        if child + 1 < size:
            child += precedes(distances[child], ids[child], distances[child + 1], ids[child + 1])
        if not precedes(distance, row_id, distances[child], ids[child]):
            break
        set_hit(distances, ids, places, hole, distances[child], ids[child], place_at(places, child))
        hole, child = child, 2 * child + 1
    set_hit(distances, ids, places, hole, distance, row_id, place)


@kernel
def heapify_hits(distances: Doubles, ids: Longs, places: Longs, size: int) -> None:
    for hole in range((size >> 1) - 1, -1, -1):
        sink_hit(distances, ids, places, size, hole, distances[hole], ids[hole], place_at(places, hole))


@inline
def _sort_few(distances: Doubles, ids: Longs, places: Longs, size: int, scratch: Doubles) -> None:
    """Count the hits before each one. That takes no branch that depends on them, ties aside."""
    unsorted_ids = as_longs(subspan(scratch, _FEW_HITS, _FEW_HITS))
    unsorted_places = as_longs(subspan(scratch, 2 * _FEW_HITS, _FEW_HITS))
    store(scratch, (size - 1) & -LANES, splat_wide(math.nan))
    for hit in range(size):
        scratch[hit], unsorted_ids[hit], ids[hit] = distances[hit], ids[hit], -1
    for hit in range(size if len(places) else 0):
        unsorted_places[hit] = places[hit]
    for hit in range(size):
        distance, rank = splat_wide(scratch[hit]), size
        row_id, place = unsorted_ids[hit], unsorted_places[hit]
        for first in range(0, size, LANES):
            rank -= count_ones(at_most(distance, load_wide(scratch, first)))
        while ids[rank] >= 0:  # ties share a rank, and line up behind it by id
            if len(places) and row_id < ids[rank]:
                places[rank], place = place, places[rank]
            ids[rank], row_id = lesser(ids[rank], row_id), greater(ids[rank], row_id)
            rank += 1
        set_hit(distances, ids, places, rank, scratch[hit], row_id, place)


@kernel
def sort_hits(distances: Doubles, ids: Longs, places: Longs, size: int, scratch: Doubles) -> None:
    """Put the first `size` hits in order. No id is negative, and `scratch` has SORTING_ROOM elements."""
    if 0 < size <= _FEW_HITS:
        _sort_few(distances, ids, places, size, scratch)
        return
    heapify_hits(distances, ids, places, size)
    for last in range(size - 1, 0, -1):
        distance, row_id, place = distances[last], ids[last], place_at(places, last)
        set_hit(distances, ids, places, last, distances[0], ids[0], place_at(places, 0))
        sink_hit(distances, ids, places, last, 0, distance, row_id, place)
