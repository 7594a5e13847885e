"""Taking groups of rows through a segment's planes, for as long as a query may want one of them.

A *visit* is one query's interest in one group. A run's first plane is scanned as soon as the run is reached.
The visits that survive wait, so that their next planes are on their way before they are needed; they then
go through each later plane together, and fewer remain.

While visits wait, their queries keep their origin, and nothing else finds rows for them.
"""

import ctypes

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    ALL_LANES,
    LANES,
    Lanes,
    at_most,
    lane,
    load,
    only,
    splat,
    store,
    store_ranked,
)
from engine.kernels.nibbles import BLOCK_LINES, products_of_four, products_of_one
from engine.kernels.scalars import count_ones, lesser, lowest_one
from engine.kernels.spans import Floats, Ints, Span, SpanType, as_floats, as_longs, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import announce
from engine.pager.state import Cursor, refuse
from engine.search.admission import window_bits
from engine.search.allowance import can_afford
from engine.search.measuring import Measurer, measure_candidates
from engine.search.query import Queries, Query, add_candidate, unpeeked
from engine.search.task import ANY, NEAREST, NO_PAGE_LIMIT, SCAN_SURVIVORS, Task
from engine.segment.pages import expect_group, origin_pages, plane_pages, read_origin, read_plane
from engine.sketch.plane_bounds import (
    FIRST_SUM,
    MEMBER,
    ORIGIN,
    RUNS_READ,
    codes_at,
    errors_in,
    first_sums,
    least_sums,
    length_terms,
    lower_bounds,
    record_of,
    set_reach,
    steps_in,
    tails_in,
    with_products,
    write_probe_from,
)
from engine.sketch.planes import Plane, codes_of, lengths_of, terms_of
from engine.sketch.space import UNBOUNDED

MEMBERS_AT_ONCE = 64
"""A word has a bit for each, and their probes stay in the CPU's first cache."""
# Waiting longer orders more candidates at once, but scans with a staler reach meanwhile.
_CANDIDATES_WAITING = 32
# On their way from memory. The CPU's own prefetcher stops at the end of each page.
_LATER_GROUPS_AHEAD = 8
PACKED = -1  # In place of a run's number.

_Rows = tuple[int, int, Lanes, Lanes, Lanes, Lanes, Lanes]
"""A group in one plane: the plane's record, its run's bit, and its rows' terms and length terms."""


class Group(Struct):
    """Sixteen rows for which visits wait."""

    run: int
    index: int
    """Within the run."""
    first: int
    """Its first position."""
    allowed: int
    visitors: int
    """Where its probes start among the visitors."""
    alive: int
    """A bit for each of those that goes on."""
    sums: int
    """Where its rows' lengths are, and after them sixteen sums for each visitor."""


class Groups(Span[Group]):
    numba_type = SpanType(Group.numba_type, ctypes.sizeof(Group))


class Cascade(Struct):
    measurer: Measurer
    queries: Queries
    probes: Ints
    """The codes of every member's probe, `probe_words` apart."""
    probe_words: int
    chosen: Ints
    """Where the probes start that the run is scanned for."""
    groups: Groups
    group_count: int
    visitors: Ints
    """Those of the groups that wait."""
    visitor_count: int
    sums: Floats
    """After the last plane they become lower bounds."""
    sum_count: int
    products: Floats
    """Of one group's visits, in one plane."""
    origin: int
    expected_run: int
    """One that is likely to be scanned soon."""
    sharers: int
    """How many members share their reads, or 0."""
    first_uncounted: int
    packed: Ints
    """The planes of a run that is made of allowed rows. Its groups' "positions" are places in it."""
    packed_positions: Ints
    first_cursor: Cursor
    later_cursor: Cursor
    origin_cursor: Cursor
    """For origins, centres and the starts of runs, which count as nodes."""


@kernel
def move_to_origin(task: Task, cascade: Cascade, query: Query, origin: int, run: int) -> bool:
    """Code the query from the origin that a run names. False if its budget does not allow that."""
    segment, probe = task.segment, query.probe
    if not 0 <= origin <= segment.origins:
        refuse(segment.file, plane_pages(segment, segment.planes[0], run, 1)[0])
    if origin:
        first, last = origin_pages(segment, origin)
        if not can_afford(query.allowance, query.tally, first, last, 0):
            return False
    coordinates = read_origin(segment, query.tally, cascade.origin_cursor, origin)
    write_probe_from(segment.planes, probe.plane_point, coordinates, probe.codes)
    probe.codes[ORIGIN] = origin
    set_reach(segment.planes, probe.codes, query.reach.length, task.boldness)
    return True


@inline
def packed_plane(cascade: Cascade, plane: Plane) -> Ints:
    return subspan(cascade.packed, plane.words_before, plane.run_words)


@inline
def survives(
    is_first: bool, probes: Ints, probe: int, rows: _Rows, sums: Floats, bit: int, products: Lanes
) -> int:
    """Add a plane to a visit's sums. Returns its bit if a row may still be within reach."""
    (record, run_bit, steps, errors, tails, inverses, halves), terms = rows, as_floats(probes)
    before = first_sums(terms, probe, inverses, halves) if is_first else load(sums, bit * LANES)
    after = with_products(terms, probe + record, before, products, steps)
    store(sums, bit * LANES, after)
    if not is_first:
        as_longs(subspan(probes, probe + record + RUNS_READ, 2))[0] |= run_bit
    return int(at_most(least_sums(terms, probe, record, errors, tails), after) != 0) << bit


@inline
def next_bit(bits: int) -> tuple[int, int]:
    return lowest_one(bits), bits & bits - 1


@inline
def rows_in_plane(
    is_first: bool, plane: Plane, run: Ints, number: int, index: int, allowed: int, record: int
) -> _Rows:
    terms = terms_of(plane, run, index)
    inverses, halves = length_terms(load(lengths_of(plane, run, index), 0) if is_first else splat(1.0))
    if allowed != ALL_LANES:
        halves = only(halves, allowed, splat(-UNBOUNDED))
    return record, 1 << (number & 63), steps_in(terms), errors_in(terms), tails_in(terms), inverses, halves


@inline
def first_codes(plane: Plane, run: Ints, index: int) -> Ints:
    """As a constant, their width leaves no loop."""
    return subspan(codes_of(plane, run, index), 0, BLOCK_LINES * LANES)


@inline
def go_on(
    is_first: bool, cascade: Cascade, plane: Plane, run: Ints, group: Group, record: int, codes_start: int
) -> None:
    """Take a group's visits through one plane. Nothing here waits for a test, so that groups overlap."""
    codes = first_codes(plane, run, group.index) if is_first else codes_of(plane, run, group.index)
    probes, products, first = cascade.probes, cascade.products, record + FIRST_SUM
    visitors = subspan(cascade.visitors, group.visitors, MEMBERS_AT_ONCE)
    sums = subspan(cascade.sums, group.sums + LANES, MEMBERS_AT_ONCE * LANES)
    left, alive, in_fours = group.alive, 0, count_ones(group.alive) & -4
    # Products and tests are loops of their own, because either needs all the registers.
    for at in range(0, in_fours, 4):
        i, j, k, m = at, at + 1, at + 2, at + 3
        if not is_first:
            i, left = next_bit(left)
            j, left = next_bit(left)
            k, left = next_bit(left)
            m, left = next_bit(left)
        four = products_of_four(
            codes, probes, codes_start, first, visitors[i], visitors[j], visitors[k], visitors[m]
        )
        store(products, at * LANES, four[0])
        store(products, (at + 1) * LANES, four[1])
        store(products, (at + 2) * LANES, four[2])
        store(products, (at + 3) * LANES, four[3])
    rows, left = (
        rows_in_plane(is_first, plane, run, group.run, group.index, group.allowed, record),
        group.alive,
    )
    for at in range(in_fours):
        i, left = (at, left & left - 1) if is_first else next_bit(left)
        alive |= survives(is_first, probes, visitors[i], rows, sums, i, load(products, at * LANES))
    while left:
        i, left = next_bit(left)
        one = products_of_one(codes, probes, codes_start, first, visitors[i])
        alive |= survives(is_first, probes, visitors[i], rows, sums, i, one)
    group.alive = alive


@kernel
def bound_rows(cascade: Cascade, plane: Plane, run: Ints, group: Group, record: int) -> None:
    """After the last plane, turn the sums of a group's visits into lower bounds."""
    terms, probes, left = terms_of(plane, run, group.index), as_floats(cascade.probes), group.alive
    errors, tails, lengths = errors_in(terms), tails_in(terms), load(cascade.sums, group.sums)
    while left:
        bit, left = next_bit(left)
        probe, at = cascade.visitors[group.visitors + bit], group.sums + (1 + bit) * LANES
        margins = load(cascade.sums, at) - least_sums(probes, probe, record, errors, tails)
        store(cascade.sums, at, lower_bounds(probes, probe, margins, lengths))


@inline
def drop_dead(cascade: Cascade, start: int, end: int) -> None:
    """Of the groups from `start`, keep those that still have a visit."""
    groups, count = cascade.groups, start
    for index in range(start, end):
        group, kept = groups[index], groups[count]
        count += group.alive != 0
        kept.run, kept.index, kept.first, kept.allowed = group.run, group.index, group.first, group.allowed
        kept.visitors, kept.alive, kept.sums = group.visitors, group.alive, group.sums
    cascade.group_count = count


@inline
def _query_of(cascade: Cascade, group: Group, bit: int) -> Query:
    return cascade.queries[cascade.probes[cascade.visitors[group.visitors + bit] + MEMBER]]


@inline
def can_afford_plane(task: Task, query: Query, plane: Plane, run: int) -> bool:
    first, last = plane_pages(task.segment, plane, run, 1)
    return can_afford(query.allowance, query.tally, first, last, query.allowance.reserve >> 1)


@kernel
def _scan_later_plane(task: Task, cascade: Cascade, number: int) -> None:
    segment, groups, plane, count = (
        task.segment,
        cascade.groups,
        task.segment.planes[number],
        cascade.group_count,
    )
    record, codes_start = record_of(number), codes_at(segment.planes, plane.first_axis)
    run, open_run = packed_plane(cascade, plane), PACKED
    for index in range(count * (segment.file.fetched > 0) * (groups[0].run != PACKED)):
        first, last = plane_pages(segment, plane, groups[index].run, 1)
        announce(segment.file, first, last)
    for index in range(lesser(_LATER_GROUPS_AHEAD, count)):
        expect_group(segment, plane, groups[index].run, groups[index].index)
    for index in range(count):
        group, ahead = groups[index], groups[lesser(index + _LATER_GROUPS_AHEAD, count - 1)]
        expect_group(segment, plane, ahead.run, ahead.index)
        if group.run != open_run:
            reader, open_run, run = (
                _query_of(cascade, group, lowest_one(group.alive)),
                group.run,
                subspan(run, 0, 0),
            )
            if task.page_limit == NO_PAGE_LIMIT or can_afford_plane(task, reader, plane, open_run):
                run = read_plane(segment, reader.tally, cascade.later_cursor, plane, open_run)
        if not len(run):
            group.alive = 0
            continue
        go_on(False, cascade, plane, run, group, record, codes_start)
        if number + 1 == len(segment.planes):
            bound_rows(cascade, plane, run, group, record)
    drop_dead(cascade, 0, count)


@inline
def _add_packed(cascade: Cascade, query: Query, first: int, near: int, bounds: Lanes) -> None:
    while near:
        row, near = lowest_one(near), near & near - 1
        position = cascade.packed_positions[first + row]
        if unpeeked(query, position, window_bits(query.window, position) & 1):
            add_candidate(query, lane(bounds, row), position)


@kernel
def _take(task: Task, cascade: Cascade, query: Query, group: Group, bounds: Lanes) -> None:
    """Make candidates of a group's rows that are still within reach."""
    near = at_most(bounds, splat(query.reach.length)) & group.allowed
    if group.run == PACKED:
        _add_packed(cascade, query, group.first, near, bounds)
    else:
        near = unpeeked(query, group.first, near & window_bits(query.window, group.first))
        query.candidate_count += store_ranked(
            query.candidates, query.candidate_count, bounds, group.first, near
        )
    room, may_end_sooner = len(query.candidates) - LANES, (task.goal == NEAREST) | (task.goal == ANY)
    if query.candidate_count > (lesser(_CANDIDATES_WAITING + task.k, room) if may_end_sooner else room):
        measure_candidates(task, cascade.measurer, query)


@kernel
def finish_visits(task: Task, cascade: Cascade) -> None:
    """Take those that wait through the other planes, and make candidates of the rows that remain."""
    if len(cascade.queries) == 1:  # For `explain`: the first plane keeps or drops a group whole.
        rows = 0
        for index in range(cascade.group_count):
            rows += count_ones(cascade.groups[index].allowed)
        cascade.queries[0].tally.counters[SCAN_SURVIVORS] += rows
    for number in range(1, len(task.segment.planes)):
        if cascade.group_count:
            _scan_later_plane(task, cascade, number)
    for index in range(cascade.group_count):
        group, left = cascade.groups[index], cascade.groups[index].alive
        while left:
            bit, left = next_bit(left)
            bounds = load(cascade.sums, group.sums + (1 + bit) * LANES)
            _take(task, cascade, _query_of(cascade, group, bit), group, bounds)
    cascade.group_count = cascade.visitor_count = cascade.sum_count = 0
