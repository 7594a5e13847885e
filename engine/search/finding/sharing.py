"""Counting the planes that a batch reads once, for each query that needed them.

Such queries reach runs in file order. Each notes the runs that it reads as bits, 64 runs at a time.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import count_ones, lowest_one
from engine.kernels.spans import as_longs
from engine.pager.counter import SKETCH_PAGES, count_pages
from engine.search.finding.cascade import Cascade, finish_visits
from engine.search.task import RUN_ROWS, Task
from engine.segment.pages import plane_pages
from engine.sketch.plane_bounds import (
    ROWS_SCANNED,
    RUNS_READ,
    record_of,
)


@kernel
def count_shared_pages(task: Task, cascade: Cascade) -> None:
    segment = task.segment
    for member in range(cascade.sharers):
        tally, probe = cascade.queries[member].tally, cascade.queries[member].probe.codes
        if not probe[ROWS_SCANNED]:
            continue
        tally.counters[RUN_ROWS] += probe[ROWS_SCANNED]
        probe[ROWS_SCANNED] = 0
        for number in range(len(segment.planes)):
            at = (record_of(number) + RUNS_READ) >> 1
            runs, as_longs(probe)[at] = as_longs(probe)[at], 0
            while runs:
                # Adding its lowest bit clears the lowest stretch of ones.
                rest = runs & (runs + (runs & -runs))
                start, count = cascade.first_uncounted + lowest_one(runs), count_ones(runs ^ rest)
                first, last = plane_pages(segment, segment.planes[number], start, count)
                count_pages(tally, SKETCH_PAGES, first, last)
                runs = rest


@kernel
def start_sharing(task: Task, cascade: Cascade, members: int) -> None:
    cascade.sharers, cascade.first_uncounted = members * (members > 1), 0
    for member in range(cascade.sharers):
        probe = cascade.queries[member].probe.codes
        for number in range(len(task.segment.planes)):
            as_longs(probe)[(record_of(number) + RUNS_READ) >> 1] = 0


@inline
def stop_sharing(task: Task, cascade: Cascade) -> None:
    finish_visits(task, cascade)
    count_shared_pages(task, cascade)
    cascade.sharers = 0
