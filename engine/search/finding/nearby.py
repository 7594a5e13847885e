"""Which runs are near a query, by their centres; and a first reach from the likeliest rows in them.

Both go by estimates, which planes give with no bound. A *peek* estimates the rows of a few runs and
measures the best. Those rows are remembered, so the scan that follows need leave out no run.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    LANES,
    at_most,
    greatest,
    load,
    maximum,
    minimum,
    multiply_add,
    only,
    splat,
    store,
    store_ranked,
    total,
)
from engine.kernels.nibbles import products_of_one
from engine.kernels.points import select
from engine.kernels.scalars import lesser, payload_of, quotient, rank_of, ranked
from engine.kernels.spans import Floats, Longs, as_floats, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import announce, prefetch_lines
from engine.search.admission import allowed_bits, window_bits
from engine.search.allowance import can_afford
from engine.search.finding.cascade import Cascade, move_to_origin
from engine.search.measuring import measure_all
from engine.search.query import Query
from engine.search.task import CANDIDATES, SCAN_SURVIVORS, Task
from engine.search.watch import note_work
from engine.segment.pages import plane_pages, read_plane, read_run_range, run_range_pages
from engine.sketch.plane_bounds import (
    FIRST_SUM,
    ORIGIN,
    SQUARED_OFFSET,
    TAIL,
    codes_at,
    record_of,
    steps_in,
    tails_in,
    with_products,
)
from engine.sketch.planes import ORIGIN_WORD, TAIL_UNIT, Planes, codes_of, lengths_of, terms_of

MOST_PEEKED_RUNS = 256
"""More hardly tighten the reach."""
# The cosine between a query's and a neighbour's axes that are not coded, in the data sets tried.
_USUAL_TAIL_COSINE = 0.3
_PEEKED_PLANES = 2  # One ranks rows too poorly, and a third costs more than it saves.
# A selection may take this share more rows than it is asked for. It must end after so many halvings.
_EXCESS, _MOST_HALVINGS = 1 / 16, 64


class Nearby(Struct):
    """For one query at a time."""

    gaps: Floats
    """For each run: about the squared length to its centre. Infinite if it has no allowed row."""
    runs: Longs
    """Some of them, `ranked` by that."""
    estimates: Floats
    """Those of a peek, a run after another."""
    starts: Longs
    """The first position of each run in it."""
    lengths: Floats
    rows: Longs


@kernel
def _estimate(
    task: Task,
    cascade: Cascade,
    nearby: Nearby,
    query: Query,
    planes: Planes,
    run: int,
    out: Floats,
    is_rows: bool,
) -> bool:
    """The squared lengths to a run of rows, or of centres. False if the budget does not allow that."""
    segment, probe, terms = task.segment, query.probe.codes, as_floats(query.probe.codes)
    for number in range(len(planes)):
        plane, record = planes[number], record_of(number)
        first, last = plane_pages(segment, plane, run, 1)
        if not can_afford(query.allowance, query.tally, first, last, query.allowance.reserve):
            return False
        words = read_plane(
            segment, query.tally, cascade.later_cursor if is_rows else cascade.origin_cursor, plane, run
        )
        origin = words[ORIGIN_WORD] if number == 0 else probe[ORIGIN]
        if origin != probe[ORIGIN] and not move_to_origin(task, cascade, query, origin, run):
            return False
        codes_start = codes_at(segment.planes, plane.first_axis)
        tail_weight = splat(terms[record + TAIL] * (_USUAL_TAIL_COSINE * TAIL_UNIT * is_rows))
        for group in range(len(out) >> 4):
            if number == 0:
                store(nearby.lengths, group * LANES, load(lengths_of(plane, words, group), 0))
            products = products_of_one(
                codes_of(plane, words, group), probe, codes_start, record + FIRST_SUM, 0
            )
            sums, own = load(out, group * LANES) if number else splat(0.0), terms_of(plane, words, group)
            sums = with_products(terms, record, sums, products, steps_in(own))
            if number + 1 == len(planes):
                sums, lengths = (
                    multiply_add(tails_in(own), tail_weight, sums),
                    load(nearby.lengths, group * LANES),
                )
                sums = multiply_add(
                    multiply_add(sums, splat(-2.0), lengths), lengths, splat(terms[SQUARED_OFFSET])
                )
                sums = maximum(sums, splat(0.0))
            store(out, group * LANES, sums)
    return True


@inline
def _count_starts(task: Task, cascade: Cascade, query: Query, run: int) -> None:
    first, last = run_range_pages(task.segment, run)
    if can_afford(query.allowance, query.tally, first, last, 0):
        read_run_range(task.segment, query.tally, cascade.origin_cursor, run)


@kernel
def rank_runs(task: Task, cascade: Cascade, nearby: Nearby, query: Query) -> None:
    segment, size, planes = task.segment, task.segment.model.shape.run_rows, task.segment.centre_planes
    note_work(cascade.measurer.watch, segment.file, segment.runs * segment.model.shape.plane_axes)
    for number in range(len(planes) * (segment.file.fetched > 0)):
        first, last = plane_pages(segment, planes[number], 0, quotient(segment.runs + size - 1, size))
        announce(segment.file, first, last)
    for first in range(0, len(task.run_rows), size):
        gaps = subspan(nearby.gaps, first, lesser(size, len(task.run_rows) - first))
        if len(task.filter.allowed):  # planning has read where the runs start
            _count_starts(task, cascade, query, first)
            _count_starts(task, cascade, query, lesser(first + size, segment.runs) - 1)
        is_known = _estimate(task, cascade, nearby, query, planes, quotient(first, size), gaps, False)
        for at in range(0, len(gaps), LANES):
            has_rows = at_most(splat(1.0), load(task.run_rows, first + at)) * is_known
            store(gaps, at, only(load(gaps, at), has_rows, splat(math.inf)))


@kernel
def rows_within(gaps: Floats, run_rows: Floats, gap: float) -> float:
    """The allowed rows in the runs whose gap is at most this."""
    rows = splat(0.0)
    for at in range(0, len(run_rows), LANES):
        rows = rows + only(load(run_rows, at), at_most(load(gaps, at), splat(gap)), splat(0.0))
    return total(rows)


@kernel
def gap_for(gaps: Floats, run_rows: Floats, rows: float) -> float:
    """A gap within which the runs have at least so many allowed rows, or all; and not many more."""
    least, most = splat(math.inf), splat(0.0)
    for at in range(0, len(run_rows), LANES):
        least = minimum(least, load(gaps, at))
        most = maximum(most, only(load(gaps, at), at_most(load(gaps, at), splat(3e38)), most))
    # Floats that are not negative sort as their bits do, so this halves exponents as quickly as digits.
    low, high = (ranked(-greatest(splat(0.0) - least), 0) >> 32) - 1, ranked(greatest(most), 0) >> 32
    for _ in range(_MOST_HALVINGS):
        if high - low <= 1:
            break
        middle = (low + high) >> 1
        found = rows_within(gaps, run_rows, rank_of(middle << 32))
        low, high = (low, middle) if found >= rows else (middle, high)
        if rows <= found <= rows * (1 + _EXCESS) + LANES * LANES / 2:
            break
    return rank_of(high << 32)


@kernel
def list_runs(task: Task, nearby: Nearby, rows: float) -> Longs:
    """The nearest runs that hold so many allowed rows, in file order."""
    gap, count, listed = splat(gap_for(nearby.gaps, task.run_rows, rows)), 0, 0.0
    for at in range(0, len(task.run_rows), LANES):
        gaps = load(nearby.gaps, at)
        tied = at_most(gaps, gap) & at_most(gap, gaps)
        count += store_ranked(nearby.runs, count, gaps, at, at_most(gaps, gap) & ~(tied * (listed >= rows)))
        if tied:  # thousands of runs may be copies of one row
            listed += total(only(load(task.run_rows, at), tied, splat(0.0)))
    return subspan(nearby.runs, 0, count)


@inline
def _keep_best(nearby: Nearby, runs: int, run_rows: int, wanted: int, room: int) -> int:
    """List the rows with the least estimates, in order of position. Returns how many."""
    estimates, rows, count = subspan(nearby.estimates, 0, runs * run_rows), nearby.rows, 0
    # The least in each lane of a stripe are distinct rows, so the wanted rows are no farther than those.
    stripe = lesser((2 * wanted + LANES - 1) & -LANES, len(estimates))
    for first in range(0, stripe, LANES):
        least = load(estimates, first)
        for at in range(first + stripe, len(estimates), stripe):
            least = minimum(least, load(estimates, at))
        count += store_ranked(rows, count, least, first, at_most(least, splat(3e38)))
    limit = 3e38
    for _ in range(2):
        if count > wanted:
            select(rows, 0, count, wanted - 1)
            farthest = rows[wanted - 1]
            for index in range(wanted, count):
                farthest = lesser(farthest, rows[index])
            limit = rank_of(farthest)
        count = 0
        for at in range(0, len(estimates), LANES):
            near, run = at_most(load(estimates, at), splat(limit)), quotient(at, run_rows)
            if near:
                count += store_ranked(
                    rows, count, load(estimates, at), nearby.starts[run] + at - run * run_rows, near
                )
    return lesser(count, room)


@kernel
def peek(task: Task, cascade: Cascade, nearby: Nearby, query: Query, runs: Longs) -> None:
    """Measure the likeliest rows of these runs, which are in file order. Once, before any other row."""
    segment, size, count = task.segment, task.segment.model.shape.run_rows, 0
    planes = subspan(segment.planes, 0, lesser(len(segment.centre_planes), _PEEKED_PLANES))
    runs = subspan(runs, 0, lesser(len(runs), MOST_PEEKED_RUNS))
    note_work(cascade.measurer.watch, segment.file, len(runs) * segment.model.shape.run_bytes)
    for index in range(len(runs) + 1):
        for number in range(len(planes)):
            if index < len(runs):
                plane, run = planes[number], payload_of(runs[index])
                prefetch_lines(segment.file, plane.offset + 4 * run * plane.run_words, 4 * plane.run_words)
            for later in range(len(runs) * (index == 0) * (segment.file.fetched > 0)):
                first, last = plane_pages(segment, planes[number], payload_of(runs[later]), 1)
                announce(segment.file, first, last)
        if index == 0:
            continue
        run, estimates = payload_of(runs[index - 1]), subspan(nearby.estimates, count * size, size)
        first, last = run_range_pages(segment, run)
        if not can_afford(query.allowance, query.tally, first, last, query.allowance.reserve):
            break
        start, end = read_run_range(segment, query.tally, cascade.origin_cursor, run)
        if _estimate(task, cascade, nearby, query, planes, run, estimates, True):
            for at in range(0, size, LANES):
                first = lesser(start + at, end)
                admitted = allowed_bits(task.filter, first, lesser(first + LANES, end)) & window_bits(
                    query.window, first
                )
                store(estimates, at, only(load(estimates, at), admitted, splat(math.inf)))
            nearby.starts[count], count = start, count + 1
    room = len(query.peeked)
    query.peeked_count = count = _keep_best(nearby, count, size, lesser(task.peeked_rows, room), room)
    for index in range(count):
        query.peeked[index] = payload_of(nearby.rows[index])
    query.tally.counters[SCAN_SURVIVORS] += count
    query.tally.counters[CANDIDATES] += count
    measure_all(task, cascade.measurer, query, subspan(nearby.rows, 0, count), True)
