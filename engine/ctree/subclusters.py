"""Round sub-clusters: rows move to the run whose centre is nearer, as measured on all the leading axes.

This is k-means with clusters of fixed sizes. Two neighbouring runs pool their rows, rank them along the line
between their centres, and cut where they did before. So pages stay full, and no row is left to take whatever
room remains.
"""

from collections.abc import Callable

import numpy as np

from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.lanes import LANES, load, multiply_add, splat, store, total
from engine.kernels.points import Points, point_at, select, squared_gap
from engine.kernels.scalars import greater, lesser, payload_of, ranked
from engine.kernels.spans import Bytes, Floats, Longs, subspan
from engine.kernels.structs import Struct

# How many of its nearest runs each run meets, round by round.
_NEIGHBOURS = 8, 16, 24, 24
_RUNS_AROUND = 512  # Those that are farther apart in the tree are seldom neighbours.
_RUNS_AT_ONCE = 256  # A few hundredths of a second, after which Ctrl-C is heeded.


class Exchange(Struct):
    points: Points
    axes: int
    run_rows: int
    is_fixed: Bytes
    centres: Floats
    line: Floats
    pool: Longs
    neighbours: Longs
    reaches: Longs
    """For each run: the gap, as it is `ranked`, within which it has met all others in this round."""


@inline
def _centre_of(exchange: Exchange, run: int) -> Floats:
    return subspan(exchange.centres, run * exchange.axes, exchange.axes)


@inline
def _rows_in(exchange: Exchange, run: int) -> int:
    return lesser(exchange.run_rows, len(exchange.points.order) - run * exchange.run_rows)


@inline
def _add_to_centre(exchange: Exchange, run: int, index: int, sign: float) -> None:
    centre, point = _centre_of(exchange, run), point_at(exchange.points, index)
    share = splat(sign / _rows_in(exchange, run))
    for axis in range(0, exchange.axes, LANES):
        store(centre, axis, multiply_add(load(point, axis), share, load(centre, axis)))


@inline
def _rank_along_line(exchange: Exchange, run: int, at: int) -> tuple[int, int]:
    """Into the pool from `at`, with their indexes as payloads. Returns the least and the greatest."""
    least, most, line, start = 1 << 62, -(1 << 62), exchange.line, run * exchange.run_rows
    for row in range(_rows_in(exchange, run)):
        point, products = point_at(exchange.points, start + row), splat(0.0)
        for axis in range(0, exchange.axes, LANES):
            products = multiply_add(load(point, axis), load(line, axis), products)
        key = exchange.pool[at + row] = ranked(total(products), start + row)
        least, most = lesser(least, key), greater(most, key)
    return least, most


@kernel
def _meet(exchange: Exchange, run: int, other: int) -> None:
    for axis in range(0, exchange.axes, LANES):
        store(
            exchange.line,
            axis,
            load(_centre_of(exchange, other), axis) - load(_centre_of(exchange, run), axis),
        )
    pool, order, own = exchange.pool, exchange.points.order, _rows_in(exchange, run)
    farthest = _rank_along_line(exchange, run, 0)[1]
    nearest = _rank_along_line(exchange, other, own)[0]
    # Only the rows where the two ranges overlap can change sides.
    count = staying = 0
    for index in range(own + _rows_in(exchange, other)):
        pool[count] = pool[index]
        is_open = nearest <= pool[index] <= farthest
        count, staying = count + is_open, staying + (is_open & (index < own))
    select(pool, 0, count, staying)
    start, leaving = run * exchange.run_rows, staying
    for index in range(staying):
        if not start <= payload_of(pool[index]) < start + own:
            while not start <= payload_of(pool[leaving]) < start + own:
                leaving += 1
            comes, goes, leaving = payload_of(pool[index]), payload_of(pool[leaving]), leaving + 1
            order[comes], order[goes] = order[goes], order[comes]
            _add_to_centre(exchange, run, goes, 1.0)
            _add_to_centre(exchange, run, comes, -1.0)
            _add_to_centre(exchange, other, comes, 1.0)
            _add_to_centre(exchange, other, goes, -1.0)


@EntryPoint
def _exchange(exchange: Exchange, first: int, end: int, meetings: int) -> None:
    """With no meetings, find the centres."""
    neighbours = exchange.neighbours
    for run in range(first, end):
        for index in range(
            run * exchange.run_rows, run * exchange.run_rows + _rows_in(exchange, run) * (not meetings)
        ):
            _add_to_centre(exchange, run, index, 1.0)
        if not meetings or exchange.is_fixed[run]:
            continue
        count = 0
        for other in range(
            greater(run - _RUNS_AROUND, 0), lesser(run + _RUNS_AROUND, len(exchange.is_fixed))
        ):
            neighbours[count] = ranked(
                squared_gap(_centre_of(exchange, run), _centre_of(exchange, other)), other
            )
            count += (other != run) & (exchange.is_fixed[other] == 0)
        select(neighbours, 0, count, meetings)
        exchange.reaches[run] = 0
        for index in range(lesser(count, meetings)):
            other = payload_of(neighbours[index])
            exchange.reaches[run] = greater(exchange.reaches[run], neighbours[index])
            if other > run or neighbours[index] > exchange.reaches[other]:
                _meet(exchange, run, other)


def round_runs(
    points: Points, axes: int, run_rows: int, is_fixed: np.ndarray, heed: Callable[[], None]
) -> bool:
    """Rearrange `points.order` among the runs that are not fixed, by so many axes."""
    runs = len(is_fixed)
    exchange = Exchange(
        points=points,
        axes=axes,
        run_rows=run_rows,
        is_fixed=is_fixed,
        centres=np.zeros(runs * axes, np.float32),
        line=np.zeros(axes, np.float32),
        pool=np.empty(2 * run_rows, np.int64),
        reaches=np.zeros(runs, np.int64),
        neighbours=np.empty(2 * _RUNS_AROUND + 1, np.int64),
    )
    for meetings in (0, *_NEIGHBOURS):
        for first in range(0, runs, _RUNS_AT_ONCE):
            heed()
            _exchange(exchange, first, min(first + _RUNS_AT_ONCE, runs), meetings)
    return True
