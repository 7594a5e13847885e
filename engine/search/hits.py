"""Keeping hits: the k nearest of each query, or all within a radius of a chunk's queries."""

import math

from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.heaps import heapify_hits, place_at, precedes, set_hit, sink_hit, sort_hits
from engine.kernels.scalars import greater
from engine.kernels.spans import Doubles, Ints, Longs, subspan
from engine.kernels.structs import Struct


class Nearest(Struct):
    """One query's hits so far, in the caller's arrays. Their count is among its counters."""

    distances: Doubles
    ids: Longs
    places: Longs
    """Empty unless they are wanted."""
    is_heap: int
    """They are made a max-heap when one first has to be replaced."""
    groups: Ints
    """Under `group_by`, what `grouping.py` knows of them. They are then never a heap."""
    left_out: int
    """An id that is no hit, or -1."""


@inline
def farthest(nearest: Nearest, k: int) -> float:
    distance = nearest.distances[0]
    for hit in range(1, k):
        distance = greater(distance, nearest.distances[hit])
    return distance


@inline
def keep(nearest: Nearest, at: int, distance: float, row_id: int, place: int) -> None:
    set_hit(nearest.distances, nearest.ids, nearest.places, at, distance, row_id, place)


@inline
def replace_farthest(nearest: Nearest, k: int, distance: float, row_id: int, place: int) -> bool:
    """False if this row comes after all k. Otherwise the farthest hit is now the first."""
    if not nearest.is_heap:
        heapify_hits(nearest.distances, nearest.ids, nearest.places, k)
        nearest.is_heap = 1
    if not precedes(distance, row_id, nearest.distances[0], nearest.ids[0]):
        return False
    sink_hit(nearest.distances, nearest.ids, nearest.places, k, 0, distance, row_id, place)
    return True


@inline
def put_in_order(nearest: Nearest, count: int, scratch: Doubles) -> None:
    sort_hits(nearest.distances, nearest.ids, nearest.places, count, scratch)
    for rank in range(count, len(nearest.ids)):
        keep(nearest, rank, math.inf, -1, -1)


class TooManyHitsError(Exception):
    """Raised by compiled code at `Found.most`."""


class Found(Struct):
    """Hits within a radius, as they come."""

    distances: Doubles
    ids: Longs
    places: Longs
    queries: Ints
    count: int
    """It goes on past the room, so that the caller can make enough."""
    most: int


@inline
def add_found(found: Found, query: int, distance: float, row_id: int, place: int) -> None:
    at = found.count
    if at < len(found.ids):
        set_hit(found.distances, found.ids, found.places, at, distance, row_id, place)
        found.queries[at] = query
    elif at >= found.most:
        raise TooManyHitsError
    found.count = at + 1


@EntryPoint
def group_found(
    found: Found, ends: Longs, distances: Doubles, ids: Longs, places: Longs, scratch: Doubles
) -> None:
    """Sort them by query, then by (distance, id). `ends` arrives holding starts."""
    for index in range(found.count):
        at = ends[found.queries[index]]
        place = place_at(found.places, index)
        set_hit(distances, ids, places, at, found.distances[index], found.ids[index], place)
        ends[found.queries[index]] = at + 1
    start = 0
    for number in range(len(ends)):
        count = ends[number] - start
        own_places = subspan(places, start, count) if len(places) else places
        sort_hits(subspan(distances, start, count), subspan(ids, start, count), own_places, count, scratch)
        start = ends[number]
