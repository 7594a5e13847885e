"""Scanning only the runs nearest to a query, with no tree: for a stated recall, or within `max_pages`."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.heaps import sink
from engine.kernels.scalars import lesser, lowest_one, payload_of
from engine.kernels.spans import Ints, Longs, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import announce
from engine.pager.counter import NODE_PAGES, Tally, count_pages
from engine.search.allowance import can_afford
from engine.search.finding.cascade import Cascade, finish_visits
from engine.search.finding.first_plane import RUNS_AHEAD, scan_planes
from engine.search.finding.sharing import start_sharing, stop_sharing
from engine.search.measuring import measure_candidates
from engine.search.task import Task
from engine.segment.pages import plane_pages, read_run_range, run_range_pages

_RUNS_BETWEEN_MEASURING = 4  # Under a budget, so that the pages left go to the nearest rows.


class Wishes(Struct):
    """Which members want each run."""

    bits: Longs
    """`words` for each run, with a bit for each member. All zero between calls."""
    words: int
    members: Ints


@inline
def wish_for(task: Task, wishes: Wishes, tally: Tally, member: int, runs: Longs) -> None:
    for index in range(len(runs)):
        first, last = run_range_pages(task.segment, payload_of(runs[index]))
        count_pages(tally, NODE_PAGES, first, last)
        wishes.bits[payload_of(runs[index]) * wishes.words + (member >> 6)] |= 1 << (member & 63)


@kernel
def visit_listed(task: Task, cascade: Cascade, runs: Longs, member: Ints) -> None:
    """One query's runs, in file order."""
    segment, tally = task.segment, cascade.queries[member[0]].tally
    for index in range(len(runs) * (segment.file.fetched > 0)):
        first, last = plane_pages(segment, segment.planes[0], payload_of(runs[index]), 1)
        announce(segment.file, first, last)
    for index in range(len(runs)):
        cascade.expected_run = payload_of(runs[lesser(index + RUNS_AHEAD, len(runs) - 1)])
        start, end = read_run_range(segment, tally, cascade.origin_cursor, payload_of(runs[index]))
        scan_planes(task, cascade, payload_of(runs[index]), start, end, member)
    finish_visits(task, cascade)


@kernel
def visit_wished(task: Task, cascade: Cascade, wishes: Wishes, members: int) -> None:
    """The runs that several queries want, in file order, so that they share each read."""
    segment, chosen = task.segment, wishes.members
    start_sharing(task, cascade, members)
    for run in range(segment.runs):
        count = 0
        for word in range(wishes.words):
            bits, wishes.bits[run * wishes.words + word] = wishes.bits[run * wishes.words + word], 0
            while bits:
                chosen[count], count, bits = (word << 6) + lowest_one(bits), count + 1, bits & bits - 1
        if count:
            cascade.expected_run = run + 1
            start, end = read_run_range(segment, cascade.queries[chosen[0]].tally, cascade.origin_cursor, run)
            scan_planes(task, cascade, run, start, end, subspan(chosen, 0, count))
    stop_sharing(task, cascade)


@kernel
def visit_nearest_first(task: Task, cascade: Cascade, runs: Longs, member: Ints) -> None:
    """One query's runs, for as long as its budget lasts."""
    segment, query = task.segment, cascade.queries[member[0]]
    for hole in range((len(runs) >> 1) - 1, -1, -1):
        sink(runs, len(runs), hole, runs[hole])
    for left in range(len(runs) - 1, -1, -1):
        run = payload_of(runs[0])
        sink(runs, left, 0, runs[left])
        cascade.expected_run = payload_of(runs[0])
        first, last = run_range_pages(segment, run)
        if not can_afford(query.allowance, query.tally, first, last, query.allowance.reserve):
            break
        start, end = read_run_range(segment, query.tally, cascade.origin_cursor, run)
        first, last = plane_pages(segment, segment.planes[0], run, 1)
        if not can_afford(query.allowance, query.tally, first, last, query.allowance.reserve):
            break
        scan_planes(task, cascade, run, start, end, member)
        finish_visits(task, cascade)
        if left % _RUNS_BETWEEN_MEASURING == 0:
            measure_candidates(task, cascade.measurer, query)
