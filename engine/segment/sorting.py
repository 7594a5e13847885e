"""The one external sort: records are dealt to ranges of their ids, until each range fits in memory."""

from collections.abc import Iterator

import numpy as np

from engine.errors import InvalidInputError
from engine.segment.spool import Spool, deal, ids_of

PAIR_BYTES = 16
"""Of a record whose payload is one int64."""

# For each record: its place in the order and its id; and itself, sorted, and as the consumer holds it.
_OVERHEAD_BYTES, _COPIES = 16, 3
# Fewer would be all overhead. More would take longer to sort than Ctrl-C may wait.
_LEAST_AT_ONCE, _MOST_AT_ONCE = 1 << 10, 1 << 23
_CACHED = 1 << 18  # So many are dealt and sorted much faster, in the CPU's cache.
_MOST_RANGES = 64  # Each is an open file.
_SAMPLED_PER_RANGE = 64  # Ranges then differ in size by about an eighth.


def sorted_records(spool: Spool, memory: int) -> Iterator[np.ndarray]:
    """Drain a spool in ascending order of id. Equal ids are in one chunk, unless they fill several."""
    affordable = memory // (_OVERHEAD_BYTES + _COPIES * spool.record_bytes)
    at_once = min(max(affordable, _LEAST_AT_ONCE), _MOST_AT_ONCE)
    if spool.rows <= at_once:
        for records in spool.drain(at_once):
            yield records.take(np.argsort(ids_of(records)), axis=0)
        return
    chunk = min(at_once, _CACHED)
    ranges = min(-(-3 * spool.rows // (2 * chunk)) + 2, _MOST_RANGES)
    sample = np.sort(ids_of(spool.sample(_SAMPLED_PER_RANGE * ranges, np.random.default_rng(0))))
    cuts = sample[np.arange(1, ranges) * len(sample) // ranges]
    # The greatest id of each range. One that repeats this much gets a range to itself, which needs no sort.
    tops = np.unique(np.concatenate([cuts, cuts[1:][cuts[1:] == cuts[:-1]] - 1, [2**63 - 1]]))
    with spool.siblings(len(tops)) as piles:
        for records in spool.drain(chunk):
            ids, which = ids_of(records).copy(), np.zeros(len(records), np.uint8)
            for top in tops[:-1]:  # quicker than a binary search, whose branches cannot be predicted
                which += (ids > top).view(np.uint8)
            deal(records, np.argsort(which, kind="stable"), np.bincount(which, minlength=len(tops)), piles)
    del records, ids, which
    least = -(2**63)
    for pile, top in zip(piles, tops.tolist(), strict=True):
        yield from pile.drain(at_once) if top == least else sorted_records(pile, memory)
        least = top + 1


def refuse_repeated_ids(ascending: np.ndarray) -> None:
    repeated = ascending[1:][ascending[1:] == ascending[:-1]]
    if len(repeated):
        raise InvalidInputError(f"id {repeated[0]} is given more than once: ids must be unique")
