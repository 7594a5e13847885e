"""The rows that a job works on, and the one question that it asks about them."""

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from engine.arrays import IntArray
from engine.errors import InvalidInputError
from engine.kernels.compiler import EntryPoint
from engine.kernels.spans import Bytes, Ints
from engine.listing import masked_ids
from engine.planning.request import Effort, Request
from engine.planning.tasks import Searched
from engine.querying import Querier
from engine.recall.own_rows import join_plan
from engine.search.task import ANY, HITS, WITHIN

type Neighbours = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Takes rows and their own components. For each, it finds any few rows of other components within the
radius. It returns a line of those components, and how much is filled. One that is not full lacks none."""

NO_COMPONENT = -1
MOST_VERTICES = 2**31 - 1

_BYTES_AT_ONCE = 8 << 20  # Of the rows that ask together, and of their hits.
_ROW_BYTES, _HIT_BYTES = 128, 16


def require_room(vertices: int) -> None:
    if vertices > MOST_VERTICES:
        raise InvalidInputError(
            f"A job takes at most 2.1 billion rows, deleted ones included, not {vertices:,}."
        )


class Members:
    """The rows of a snapshot that pass a condition.

    A *vertex* numbers a position among those of all parts. The smallest part comes first: its rows then ask
    first, and the many rows that follow need not search it.
    """

    def __init__(self, querier: Querier, where: str | None = None, params: Any = None) -> None:
        self._querier, self._masks = querier, querier.snapshot.select(where, None, params).masks[::-1]
        self._where, self._params = where, params
        self._segments = [part.segment for part in querier.snapshot.parts[::-1]]
        edges = [0, *accumulate(segment.positions for segment in self._segments)]
        self._ranges, self.vertices = [slice(*ends) for ends in pairwise(edges)], edges[-1]
        require_room(self.vertices)
        self.first_of_largest = edges[-2] if self._segments else 0

    def ids(self) -> IntArray:
        """Each vertex's, or -1 unless it is a member."""
        ids = np.full(self.vertices, -1)
        for segment, mask, own in zip(self._segments, self._masks, self._ranges, strict=True):
            for positions, found in masked_ids(segment, mask):
                ids[own][positions] = found
        return ids

    def rows(self, vertices: IntArray, hits: int) -> Iterator[tuple[IntArray, np.ndarray]]:
        """Ascending vertices with their rows, so few at a time that each can have this many hits."""
        for segment, own in zip(self._segments, self._ranges, strict=True):
            step = _BYTES_AT_ONCE // (segment.header.shape.row_bytes + _ROW_BYTES + hits * _HIT_BYTES) + 1
            inside = vertices[slice(*vertices.searchsorted([own.start, own.stop]))]
            for some in np.array_split(inside, -(-len(inside) // step)) if len(inside) else ():
                yield some, segment.rows_at(some - own.start)

    def effort_toward(
        self, asked: Members, radius: float, recall: float, threads: int | None
    ) -> Effort | None:
        """With which the largest part's rows find that share of their pairs in the other's, as in a join."""
        if recall == 1 or not self._segments or not asked._segments:
            return None
        exact = asked._querier.plan(Request(WITHIN), asked._where, None, slice(1), asked._params)
        plan = join_plan(exact, self._segments[-1], self._masks[-1], radius, recall, threads, asked is self)
        return plan.request.effort

    def neighbours(
        self,
        is_allowed: np.ndarray,
        components: np.ndarray,
        radius: float,
        most: int,
        threads: int | None,
        effort: Effort | None = None,
    ) -> Neighbours:
        """A search among some of these vertices, which it takes to be in these components."""
        parts = []
        for segment, own in zip(self._segments, self._ranges, strict=True):
            stretches, rows = (
                np.empty(2 * segment.positions, np.int32),
                int(np.count_nonzero(is_allowed[own])),
            )
            _find_stretches(is_allowed[own].view(np.uint8), components[own], stretches)
            mask = None if rows == segment.rows else np.packbits(is_allowed[own], bitorder="little")
            parts.append(Searched(segment, mask, rows, stretches=stretches))
        plan = self._querier.plan_over(Request(ANY, most, radius, effort=effort), parts[::-1])

        def neighbours(rows: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _, found, counters = plan.nearest(rows, threads, own.astype(np.int64))
            return found, counters[:, HITS].copy()

        return neighbours


@EntryPoint
def _find_stretches(is_allowed: Bytes, components: Ints, stretches: Ints) -> None:
    """As `Window.stretches` describes them."""
    component, end, next_allowed = NO_COMPONENT, len(components), len(components)
    for position in range(len(components) - 1, -1, -1):
        if is_allowed[position]:
            if components[position] != component:
                component, end = components[position], next_allowed
            next_allowed = position
        stretches[2 * position], stretches[2 * position + 1] = component, end
