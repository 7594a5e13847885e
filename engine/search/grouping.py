"""Keeping the best hit of each of a query's k nearest groups.

A hit keeps its seat while better rows of its group replace it. Hash chains find a group's seat, and
a tournament among the seats finds the farthest, so a row costs O(log k). A group that loses its seat is
forgotten: any later row of it that is admitted is nearer than all that were seen.
"""

from engine.kernels.compiler import inline
from engine.kernels.heaps import precedes
from engine.kernels.scalars import quotient
from engine.kernels.spans import Ints
from engine.search.hits import Nearest, keep

# The parts of `Nearest.groups`, in units of k. They start as NO_SEAT.
_GROUPS, _LINKS, _CHAINS, _TOURNAMENT, ROOM_PER_GROUP = 0, 1, 2, 3, 5
NO_SEAT = -1


@inline
def _link_to(room: Ints, k: int, group: int) -> int:
    """Where in `room` the group's seat is named; or, if it has none, where its chain ends."""
    link = _CHAINS * k + group - quotient(group, k) * k
    while room[link] != NO_SEAT and room[_GROUPS * k + room[link]] != group:
        link = _LINKS * k + room[link]
    return link


@inline
def _replay(nearest: Nearest, k: int, seat: int) -> None:
    """Node n of the tournament names the farther of nodes 2n and 2n + 1, and the seats are those from k."""
    room, distances, ids, node = nearest.groups, nearest.distances, nearest.ids, k + seat
    room[_TOURNAMENT * k + node] = seat
    while node > 1:
        rival = room[_TOURNAMENT * k + (node ^ 1)]
        if rival != NO_SEAT and precedes(distances[seat], ids[seat], distances[rival], ids[rival]):
            seat = rival
        node >>= 1
        room[_TOURNAMENT * k + node] = seat


@inline
def farthest_seat(nearest: Nearest, k: int) -> int:
    return nearest.groups[_TOURNAMENT * k + 1]


@inline
def keep_if_best(
    nearest: Nearest, k: int, hits: int, group: int, distance: float, row_id: int, place: int
) -> int:
    """Returns the new number of hits. If there are k already, the row must precede the farthest."""
    room = nearest.groups
    seat = room[_link_to(room, k, group)]
    if seat == NO_SEAT:
        if hits == k:
            seat = farthest_seat(nearest, k)
            room[_link_to(room, k, room[_GROUPS * k + seat])] = room[_LINKS * k + seat]
        else:
            seat, hits = hits, hits + 1
        room[_link_to(room, k, group)] = seat
        room[_GROUPS * k + seat], room[_LINKS * k + seat] = group, NO_SEAT
    elif not precedes(distance, row_id, nearest.distances[seat], nearest.ids[seat]):
        return hits
    keep(nearest, seat, distance, row_id, place)
    _replay(nearest, k, seat)
    return hits
