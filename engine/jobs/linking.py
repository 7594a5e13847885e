"""Growing components without listing pairs.

A vertex is *open* until it is known to share a component with all its neighbours. In each pass, every open
vertex asks for a few neighbours in other components, and joins those.

1. One that gets fewer than it asked for has got them all. It closes, and no search looks at it again.
2. Any other has joined another component, so each pass at least halves the components with open vertices.
3. A search stops at its last hit, and skips unread any entry that lies wholly in its own component. So a
   vertex of a dense group costs no more than a lone one.
4. The largest component never asks: whatever is near it will find it.

At a stated recall, a vertex closes once it has seen the nearest runs. Their rows are counted among the open
ones, so it sees all that it would in a join, and more.

Components are a forest in which no parent is greater than its child.
"""

import numpy as np

from engine.jobs.members import Members
from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Ints, Longs
from engine.progress import OnProgress

# With fewer, rows with a handful of copies would have to ask twice. Each later pass asks for twice as many.
_FIRST_HITS, _MOST_HITS = 4, 1 << 16
# A pass goes in rounds, each of which profits from those before it but costs a sweep over all vertices.
_MOST_ROUNDS, _LEAST_ROUND = 16, 4096


@inline
def _root(parents: Ints, vertex: int) -> int:
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex


@EntryPoint
def unite(parents: Ints, vertices: Longs, others: Longs, counts: Longs) -> None:
    """Join each vertex with the first so many of its line of others."""
    for line in range(len(vertices)):
        first = line * quotient(len(others), len(vertices))
        for at in range(first, first + counts[line]):
            one, other = _root(parents, vertices[line]), _root(parents, others[at])
            parents[greater(one, other)] = lesser(one, other)


@EntryPoint
def flatten(parents: Ints) -> None:
    """Make each vertex's parent its root, which names its component."""
    for vertex in range(len(parents)):
        parents[vertex] = parents[parents[vertex]]


def link(
    asking: Members,
    asked: Members,
    is_open: np.ndarray,
    parents: np.ndarray,
    radius: float,
    recall: float,
    threads: int | None,
    report: OnProgress | None,
) -> None:
    """Join the open vertices that lie within the radius: all among themselves, or one shard's with another's.

    `is_open` and `parents` change in place. For two shards they cover both, the asking one first.
    """
    theirs, most = slice(0 if asked is asking else asking.vertices, None), _FIRST_HITS
    effort = asking.effort_toward(asked, radius, recall, threads)
    while len(
        waiting := _asking_now(np.flatnonzero(is_open[: asking.vertices]), is_open, parents, asked is asking)
    ):
        done = 0
        for turn in np.array_split(waiting, min(len(waiting) // _LEAST_ROUND + 1, _MOST_ROUNDS)):
            learnt = effort if turn[0] >= asking.first_of_largest else None
            neighbours = asked.neighbours(is_open[theirs], parents[theirs], radius, most, threads, learnt)
            components, later = parents.copy(), done + len(turn)
            for vertices, rows in asking.rows(_asking_now(turn, is_open, parents, asked is asking), most):
                found, counts = neighbours(rows, components[vertices])
                unite(parents, vertices, found, counts)
                is_open[vertices] = counts == most
                done += len(vertices)
                if report:
                    report("linking", done, len(waiting))
            flatten(parents)
            done = later
        most = min(2 * most, _MOST_HITS)


def _asking_now(
    vertices: np.ndarray, is_open: np.ndarray, parents: np.ndarray, do_all_ask: bool
) -> np.ndarray:
    if not do_all_ask or not len(vertices):
        return vertices
    return np.asarray(vertices[parents[vertices] != np.bincount(parents[is_open]).argmax()])
