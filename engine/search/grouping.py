"""Keeping the best hit of each of a query's k nearest groups.

A hit keeps its place while better rows of its group replace it. Hash chains find a group's place, and
a tournament among the places finds the farthest, so a row costs O(log k). A group that loses its place is
forgotten: any later row of it that is admitted is nearer than all that were seen.
"""

from engine.kernels.compiler import inline
from engine.kernels.heaps import precedes
from engine.kernels.scalars import quotient
from engine.kernels.spans import Ints
from engine.search.hits import Nearest

# The parts of `Nearest.groups`, in units of k. They start as NO_PLACE.
_GROUPS, _LINKS, _CHAINS, _TOURNAMENT, ROOM_PER_GROUP = 0, 1, 2, 3, 5
NO_PLACE = -1


@inline
def _link_to(room: Ints, k: int, group: int) -> int:
    """Where in `room` the group's place is named; or, if it has none, where its chain ends."""
    link = _CHAINS * k + group - quotient(group, k) * k
    while room[link] != NO_PLACE and room[_GROUPS * k + room[link]] != group:
        link = _LINKS * k + room[link]
    return link


@inline
def _replay(nearest: Nearest, k: int, place: int) -> None:
    """Node n of the tournament names the farther of nodes 2n and 2n + 1, and the places are those from k."""
    room, distances, ids, node = nearest.groups, nearest.distances, nearest.ids, k + place
    room[_TOURNAMENT * k + node] = place
    while node > 1:
        rival = room[_TOURNAMENT * k + (node ^ 1)]
        if rival != NO_PLACE and precedes(distances[place], ids[place], distances[rival], ids[rival]):
            place = rival
        node >>= 1
        room[_TOURNAMENT * k + node] = place


@inline
def farthest_place(nearest: Nearest, k: int) -> int:
    return nearest.groups[_TOURNAMENT * k + 1]


@inline
def keep_if_best(nearest: Nearest, k: int, hits: int, group: int, distance: float, row_id: int) -> int:
    """Returns the new number of hits. If there are k already, the row must precede the farthest."""
    room = nearest.groups
    place = room[_link_to(room, k, group)]
    if place == NO_PLACE:
        if hits == k:
            place = farthest_place(nearest, k)
            room[_link_to(room, k, room[_GROUPS * k + place])] = room[_LINKS * k + place]
        else:
            place, hits = hits, hits + 1
        room[_link_to(room, k, group)] = place
        room[_GROUPS * k + place], room[_LINKS * k + place] = group, NO_PLACE
    elif not precedes(distance, row_id, nearest.distances[place], nearest.ids[place]):
        return hits
    nearest.distances[place], nearest.ids[place] = distance, row_id
    _replay(nearest, k, place)
    return hits
