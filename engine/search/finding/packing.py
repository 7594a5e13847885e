"""A batch under a thin filter: the allowed rows' planes are copied into full runs, which every query scans.

The tree is skipped, and each query counts all the pages that were copied from.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES
from engine.kernels.scalars import lowest_one
from engine.kernels.spans import Ints
from engine.pager.counter import SKETCH_PAGES, count_again, empty_tally
from engine.search.admission import allowed_between, allowed_bits
from engine.search.finding.cascade import Cascade, packed_plane
from engine.search.finding.first_plane import scan_packed
from engine.search.task import RUN_ROWS, Task
from engine.segment.pages import read_plane, read_run_range
from engine.sketch.planes import ORIGIN_WORD, Plane


@inline
def _copy_row(plane: Plane, source: Ints, row: int, target: Ints, place: int) -> None:
    start = plane.terms >> 1
    row, place = (
        start + (row >> 4) * plane.group_words + (row & 15),
        start + (place >> 4) * plane.group_words + (place & 15),
    )
    for line in range(0, plane.group_words, LANES):
        target[place + line] = source[row + line]


@kernel
def _pack(task: Task, cascade: Cascade, run: int, start: int, count: int, end: int) -> None:
    """Copy the rows of a run that are listed from `count` up to `end`."""
    segment, tally = task.segment, cascade.measurer.shared_tally
    for number in range(len(segment.planes)):
        plane = segment.planes[number]
        source, target = (
            read_plane(segment, tally, cascade.later_cursor, plane, run),
            packed_plane(cascade, plane),
        )
        for place in range(count, end):
            _copy_row(plane, source, cascade.packed_positions[place] - start, target, place)


@kernel
def sweep_packed(task: Task, cascade: Cascade, members: Ints) -> None:
    segment, tally, listed = task.segment, cascade.measurer.shared_tally, cascade.packed_positions
    count = origin = last_run = 0
    for run in range(segment.runs):
        start, end = read_run_range(segment, tally, cascade.origin_cursor, run)
        if not allowed_between(task.filter, start, end):
            continue
        own = read_plane(segment, tally, cascade.later_cursor, segment.planes[0], run)[ORIGIN_WORD]
        if own != origin:
            scan_packed(task, cascade, origin, last_run, count, members)
            count, origin = 0, own
        copied, last_run = count, run
        for first in range(start, end, 64):
            allowed = allowed_bits(task.filter, first, end)
            while allowed:
                listed[count], count, allowed = first + lowest_one(allowed), count + 1, allowed & allowed - 1
                if count == segment.model.shape.run_rows:
                    _pack(task, cascade, run, start, copied, count)
                    scan_packed(task, cascade, origin, run, count, members)
                    count = copied = 0
        _pack(task, cascade, run, start, copied, count)
    scan_packed(task, cascade, origin, last_run, count, members)
    for index in range(len(members)):
        own_tally = cascade.queries[members[index]].tally
        count_again(own_tally, tally, SKETCH_PAGES, index == 0)
        own_tally.counters[RUN_ROWS] += allowed_between(task.filter, 0, segment.positions)
    empty_tally(tally)
