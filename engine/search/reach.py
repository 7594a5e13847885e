"""Bringing a query's reach down: to its limit, or to what upper bounds promise."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, lane, load, maximum, minimum, shifted_up, splat, store
from engine.kernels.scalars import greater, lesser, lowest_one, ranked
from engine.kernels.spans import Floats, Longs
from engine.kernels.tiles import THRESHOLD
from engine.search.state import BY_TREE, HITS, UNPROVEN, Query, Search
from engine.sketch.model import BITS, PRINCIPAL
from engine.sketch.principal import coarse_threshold
from engine.sketch.space import length_of_distance, widened


@kernel
def tighten(search: Search, query: Query) -> None:
    """Bring the reach, and what follows from it, down to the query's limit."""
    task, shape, limit = search.task, search.task.segment.model.shape, query.limit
    if task.eps > 0.0 and query.counters[HITS] == task.k:
        # Any row left out is then within a factor of 1 + eps, on either side of zero.
        limit /= 1.0 + task.eps if limit > 0.0 else 1.0 - lesser(task.eps, 0.5)
        query.counters[UNPROVEN] |= limit < query.limit
    length = length_of_distance(shape, limit, query.product_unit)
    query.reach = lesser(query.reach, widened(shape, length, query.slack))
    if search.route != BY_TREE:
        return
    if shape.sketch == PRINCIPAL:
        query.probe[THRESHOLD] = coarse_threshold(shape, query.terms, lesser(query.reach, query.cutoff))
    elif shape.sketch == BITS:
        query.probe[THRESHOLD] = -int(lesser(limit, 1e9))


@inline
def _inserted(ascending: Lanes, value: float) -> Lanes:
    """The sixteen least of these and one more, with no branch on where it goes."""
    return minimum(maximum(shifted_up(ascending), splat(value)), ascending)


@inline
def _keep_least(ascending: Floats, values: Lanes, chosen: int) -> None:
    """Insert the chosen lanes into a list of fixed length. What one block pushes out enters the next."""
    least = load(ascending, 0)
    while chosen:
        value = lane(values, lowest_one(chosen))
        chosen &= chosen - 1
        pushed_out = greater(value, lane(least, LANES - 1))
        least = _inserted(least, value)
        for at in range(LANES, len(ascending), LANES):
            block = load(ascending, at)
            store(ascending, at, _inserted(block, pushed_out))
            pushed_out = greater(pushed_out, lane(block, LANES - 1))
    store(ascending, 0, least)


@inline
def keep_upper_bounds(search: Search, query: Query, bounds: Lanes, chosen: int) -> None:
    """Bring the reach down to what these rows, none of which was given before, promise."""
    shape = search.task.segment.model.shape
    _keep_least(query.upper_bounds, bounds, chosen)
    # Once to cover those k rows' ideal distances, and again for whatever ties with them.
    ideal = widened(shape, query.upper_bounds[search.task.k - 1], query.slack)
    query.reach = lesser(query.reach, widened(shape, ideal, query.slack))


@inline
def keep_within_reach(query: Query, rows: Longs, count: int) -> int:
    """Of `count` rows `ranked` by lower bound, move those within reach to the front. Returns how many."""
    farthest, kept = ranked(query.reach, 0xFFFFFFFF), 0
    for index in range(count):
        row = rows[index]
        rows[kept] = row
        kept += row <= farthest
    return kept
