"""Assessing a query whose exact answer is known: what effort each of its hits needs to be found.

Its limit is the exact one. An approximate search has at least that reach, and so finds at least as much.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.spans import Ints
from engine.search.finding.cascade import Cascade, finish_visits
from engine.search.finding.first_plane import scan_planes
from engine.search.finding.nearby import Nearby, rank_runs, rows_within
from engine.search.query import Query, tighten
from engine.search.task import Task
from engine.segment.pages import read_run_range

BOLDNESS_STEP, BOLDEST_STEP = 0.1, 15
_BELOW, _TINY = 1.0 - 2.0**-23, 1e-30  # These make a gap the float32 before it, or less.


@inline
def _run_at(task: Task, cascade: Cascade, query: Query, position: int) -> int:
    low, high = 0, task.segment.runs
    while high - low > 1:
        middle = (low + high) >> 1
        start, _ = read_run_range(task.segment, query.tally, cascade.origin_cursor, middle)
        low, high = (middle, high) if start <= position else (low, middle)
    return low


@inline
def _boldest_step(task: Task, cascade: Cascade, query: Query, member: Ints, run: int, position: int) -> int:
    """At which the row still passes every plane."""
    start, _ = read_run_range(task.segment, query.tally, cascade.origin_cursor, run)
    query.window.start, query.window.end = position, position + 1
    passed, failed = 0, BOLDEST_STEP + 1
    while failed - passed > 1:
        step = (passed + failed) >> 1
        task.boldness = step * BOLDNESS_STEP
        tighten(task, query)
        scan_planes(task, cascade, run, start, position + 1, member)
        finish_visits(task, cascade)
        passed, failed = (step, failed) if query.candidate_count else (passed, step)
        query.candidate_count = 0
    return passed


@kernel
def assess(task: Task, cascade: Cascade, nearby: Nearby, query: Query, member: Ints) -> None:
    """For each of `nearest.places` that is in this segment, set the least rows and the boldest step.

    They take the room of the hit's distance and id. The rows are in units of `task.visited_rows`.
    """
    hits = query.nearest
    rank_runs(task, cascade, nearby, query)
    for hit in range(len(hits.places)):
        position = hits.places[hit] - task.first_place
        if 0 <= position < task.segment.positions:
            run = _run_at(task, cascade, query, position)
            nearer = rows_within(nearby.gaps, task.run_rows, nearby.gaps[run] * _BELOW - _TINY)
            hits.distances[hit] = (nearer + 1.0) / task.visited_rows
            hits.ids[hit] = _boldest_step(task, cascade, query, member, run, position)
