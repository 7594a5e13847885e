"""The look-up region: the rows' positions, in order of id."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import numpy as np

from engine.errors import InvalidInputError
from engine.segment.spool import ID_BYTES, Spool, deal, ids_of

PAIR_BYTES = ID_BYTES + 4
SORTING_BYTES = 48
"""Per pair, while it is being sorted."""

_MOST_RANGES = 64


def positions_by_id(pairs: Spool, most_rows: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Sort (id, position) records, at most `most_rows` in memory at once. A repeated id is refused."""
    if pairs.rows <= most_rows:
        if pairs.rows:
            (records,) = pairs.drain(pairs.rows)
            order = np.argsort(ids_of(records))
            _refuse_repeats(ids_of(records)[order])
            yield records[:, ID_BYTES:].view("<u4")[order, 0]
        return
    ranges = min(2 * -(-pairs.rows // most_rows), _MOST_RANGES)
    sample = np.sort(ids_of(pairs.sample(64 * ranges, random)))
    _refuse_repeats(sample)
    cuts = sample[np.arange(1, ranges) * len(sample) // ranges]
    with ExitStack() as stack:
        children = [stack.enter_context(closing(pairs.sibling())) for _ in range(ranges)]
        for records in pairs.drain(most_rows):
            which = np.searchsorted(cuts, ids_of(records), side="right").astype(np.uint8)
            deal(records, np.argsort(which, kind="stable"), np.bincount(which, minlength=ranges), children)
    for child in children:
        yield from positions_by_id(child, most_rows, random)


def _refuse_repeats(ascending: np.ndarray) -> None:
    repeated = ascending[1:] == ascending[:-1]
    if repeated.any():
        raise InvalidInputError(
            f"id {ascending[repeated.argmax()]} is given more than once: ids must be unique"
        )
