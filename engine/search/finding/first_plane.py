"""Scanning a run's first plane, which starts the visits that `cascade.py` takes further."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    ALL_LANES,
    LANES,
    load,
    store,
)
from engine.kernels.nibbles import products_of_one
from engine.kernels.scalars import lesser, low_ones
from engine.kernels.spans import Ints, as_longs, prefetch, subspan
from engine.search.admission import allowed_bits
from engine.search.finding.cascade import (
    MEMBERS_AT_ONCE,
    PACKED,
    Cascade,
    bound_rows,
    can_afford_plane,
    drop_dead,
    finish_visits,
    first_codes,
    go_on,
    move_to_origin,
    next_bit,
    packed_plane,
    rows_in_plane,
    survives,
)
from engine.search.finding.sharing import count_shared_pages
from engine.search.task import NO_PAGE_LIMIT, RUN_ROWS, Task
from engine.search.watch import note_work
from engine.segment.pages import read_plane
from engine.sketch.plane_bounds import (
    FIRST_SUM,
    ORIGIN,
    ROWS_SCANNED,
    RUNS_READ,
    codes_at,
    record_of,
)
from engine.sketch.planes import FIRST_GROUP_WORDS, ORIGIN_WORD, lengths_of

# Visits wait until their sums fill the CPU's first cache; or longer, if each round waits for a device.
_VISITS_AT_ONCE, MOST_VISITS = 256, 2048
RUNS_AHEAD = 2
"""On their way from memory while one is scanned."""
_EVEN_BITS = 0x5555555555555555  # A lone query's groups are two sums apart: their lengths, and its own.


@kernel
def _choose(task: Task, cascade: Cascade, members: Ints, number: int, rows: int) -> Ints:
    """The members' probes, made ready for the run of this number."""
    probes, chosen, each, origin = cascade.probes, cascade.chosen, cascade.probe_words, cascade.origin
    count = 0
    for index in range(len(members)):
        probe = chosen[count] = members[index] * each
        probes[probe + ROWS_SCANNED] += rows
        as_longs(probes)[(probe + record_of(0) + RUNS_READ) >> 1] |= 1 << (number & 63)
        count += probes[probe + ORIGIN] == origin or move_to_origin(
            task, cascade, cascade.queries[members[index]], origin, number
        )
    return subspan(chosen, 0, count)


@inline
def _allowed_in(task: Task, number: int, first: int, end: int) -> int:
    last = lesser(first + LANES, end)
    return low_ones(last - first) if number == PACKED else allowed_bits(task.filter, first, last)


@inline
def _expect_first(run: Ints, ahead: int, index: int) -> None:
    for line in range(FIRST_GROUP_WORDS >> 4):
        prefetch(run, ahead + index * FIRST_GROUP_WORDS + line * LANES)


@kernel
def _sift_alone(task: Task, cascade: Cascade, run: Ints, ahead: int, start: int, end: int, probe: int) -> int:
    """For one query, in a loop with nothing else to do: bit 2 g for each group g that survives."""
    plane, probes, alive = task.segment.planes[0], cascade.probes, 0
    sums, codes_start = (
        subspan(cascade.sums, cascade.sum_count + LANES, 2 * (end - start) + LANES),
        codes_at(task.segment.planes, 0),
    )
    for index in range((end - start + LANES - 1) >> 4):
        _expect_first(run, ahead, index)
        rows = rows_in_plane(True, plane, run, 0, index, ALL_LANES, record_of(0))
        products = products_of_one(
            first_codes(plane, run, index), probes, codes_start, record_of(0) + FIRST_SUM, probe
        )
        alive |= survives(True, probes, probe, rows, sums, 2 * index, products)
    return alive


@kernel
def _scan_first_plane(
    task: Task, cascade: Cascade, run: Ints, number: int, start: int, end: int, chosen: Ints
) -> None:
    segment, plane, codes_start = task.segment, task.segment.planes[0], codes_at(task.segment.planes, 0)
    note_work(cascade.measurer.watch, segment.file, segment.model.shape.run_bytes * len(chosen))
    # How long visits wait changes what boldness drops, and no answer may depend on what is cached.
    may_wait = not cascade.sharers and not task.expected_loss
    most = MOST_VISITS if segment.file.fetched and may_wait else _VISITS_AT_ONCE
    ahead = (cascade.expected_run - number) * plane.run_words + LANES
    is_sifted = (len(chosen) == 1) & (len(task.filter.allowed) == 0)
    for low in range(0, len(chosen), MEMBERS_AT_ONCE):
        members, groups, count = (
            lesser(MEMBERS_AT_ONCE, len(chosen) - low),
            cascade.groups,
            cascade.group_count,
        )
        for index in range(members):
            cascade.visitors[cascade.visitor_count + index] = chosen[low + index]
        left = _EVEN_BITS & low_ones((end - start + LANES - 1) >> 4 << 1)
        if is_sifted:
            left = _sift_alone(task, cascade, run, ahead, start, end, chosen[0])
        while left:
            bit, left = next_bit(left)
            group, index = groups[count], bit >> 1
            group.run, group.index, group.first, group.alive = (
                number,
                index,
                start + index * LANES,
                low_ones(members),
            )
            group.visitors, group.sums = (
                cascade.visitor_count,
                cascade.sum_count + index * (1 + members) * LANES,
            )
            group.allowed = _allowed_in(task, number, group.first, end)
            if group.allowed:
                store(cascade.sums, group.sums, load(lengths_of(plane, run, index), 0))
                if not is_sifted:
                    _expect_first(run, ahead, index)
                    go_on(True, cascade, plane, run, group, record_of(0), codes_start)
                if len(segment.planes) == 1:
                    bound_rows(cascade, plane, run, group, record_of(0))
                count += 1
        before, cascade.group_count = cascade.group_count, count
        if not is_sifted:
            drop_dead(cascade, before, count)
        if cascade.group_count > before:
            cascade.visitor_count += members
            cascade.sum_count = groups[cascade.group_count - 1].sums + (1 + members) * LANES
            if cascade.sum_count >= 2 * most * LANES:
                finish_visits(task, cascade)


@kernel
def scan_planes(task: Task, cascade: Cascade, number: int, start: int, end: int, members: Ints) -> None:
    """Scan the first plane of the run of this number. `finish_visits` must follow, sooner or later."""
    segment, reader = task.segment, cascade.queries[members[0]]
    if cascade.sharers and number >= cascade.first_uncounted + 64:
        finish_visits(task, cascade)
        count_shared_pages(task, cascade)
        cascade.first_uncounted = number & -64
    if task.page_limit < NO_PAGE_LIMIT and not can_afford_plane(task, reader, segment.planes[0], number):
        return
    run = read_plane(segment, reader.tally, cascade.first_cursor, segment.planes[0], number)
    if run[ORIGIN_WORD] != cascade.origin:
        finish_visits(task, cascade)
        cascade.origin = run[ORIGIN_WORD]
    if not cascade.sharers:
        reader.tally.counters[RUN_ROWS] += end - start
    chosen = _choose(task, cascade, members, number, (end - start) * (cascade.sharers > 0))
    _scan_first_plane(task, cascade, run, number, start, end, chosen)


@kernel
def scan_packed(task: Task, cascade: Cascade, origin: int, source: int, rows: int, members: Ints) -> None:
    """Take the packed run through all its planes. The run `source` has named its origin."""
    if rows:
        cascade.origin, run = origin, packed_plane(cascade, task.segment.planes[0])
        _scan_first_plane(task, cascade, run, PACKED, 0, rows, _choose(task, cascade, members, source, 0))
        finish_visits(task, cascade)
