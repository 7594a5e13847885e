"""A query's reach: in the bounding space, nothing with a greater lower bound is wanted. It only falls."""

import math

from engine.kernels.compiler import inline
from engine.kernels.lanes import LANES, Lanes, lane, load, maximum, minimum, shifted_up, splat, store
from engine.kernels.scalars import greater, lesser, lowest_one, ranked
from engine.kernels.spans import Floats, Longs, subspan
from engine.kernels.structs import Struct
from engine.sketch.model import Shape
from engine.sketch.space import UNBOUNDED, bend, length_of_distance, widened

# Inserting into a longer list costs more than the leaves that it saves.
MOST_UPPER_BOUNDS = 256


class Reach(Struct):
    length: float
    slack: float
    """What rounding can add to a length from this query."""
    rest_slack: float
    """And what it can add to the reach as a share of it, beyond the shape's `relative_slack`."""
    product_unit: float
    headroom: float
    """An upper bound beyond this may be that of a clamped point, which says nothing of its row."""
    certain: float
    """A row whose upper bound is within this can be counted unread."""
    upper_bounds: Floats
    """The k least so far, ascending. Empty if they are not kept."""
    room: Floats


@inline
def reset_reach(reach: Reach, upper_bounds: int) -> None:
    reach.length, reach.slack, reach.product_unit = UNBOUNDED, UNBOUNDED, 1.0
    reach.certain = reach.rest_slack = 0.0
    reach.upper_bounds = subspan(reach.room, 0, (upper_bounds + LANES - 1) & -LANES)
    for at in range(0, upper_bounds, LANES):
        store(reach.upper_bounds, at, splat(math.inf))


@inline
def reach_to(reach: Reach, shape: Shape, limit: float) -> None:
    """Bring it down to a distance in the metric's own units."""
    length = length_of_distance(shape, limit, reach.product_unit)
    reach.length = lesser(reach.length, widened(shape, length * (1.0 + reach.rest_slack), reach.slack))


@inline
def set_certain(reach: Reach, shape: Shape, radius: float) -> None:
    if reach.slack < UNBOUNDED and not shape.is_one_sided:
        length = length_of_distance(shape, radius, reach.product_unit)
        length = lesser(length, lesser(reach.headroom, UNBOUNDED))
        reach.certain = (length / bend(shape, length) - reach.slack) / (1.0 + shape.relative_slack)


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
def keep_upper_bounds(reach: Reach, shape: Shape, k: int, bounds: Lanes, chosen: int) -> None:
    """Bring it down to what these rows, none of which was given before, promise."""
    _keep_least(reach.upper_bounds, bounds, chosen)
    # Once to cover those k rows' ideal distances, and again for whatever ties with them.
    ideal = widened(shape, reach.upper_bounds[k - 1], reach.slack)
    if ideal < reach.headroom:
        reach.length = lesser(reach.length, widened(shape, ideal * bend(shape, ideal), reach.slack))


@inline
def keep_within_reach(reach: Reach, rows: Longs, count: int) -> int:
    """Of `count` rows `ranked` by lower bound, move those within reach to the front. Returns how many."""
    farthest, kept = ranked(reach.length, 0xFFFFFFFF), 0
    for index in range(count):
        row = rows[index]
        rows[kept] = row
        kept += row <= farthest
    return kept
