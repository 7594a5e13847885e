"""From a caller's row to a query's probe in one segment."""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import ALL_LANES, LANES, absolute, at_most, load_wide, splat_wide, store
from engine.kernels.rows import widen
from engine.kernels.scalars import lesser
from engine.kernels.spans import Bytes, Doubles, subspan
from engine.kernels.structs import Struct
from engine.metrics.dispatch import prepare_query
from engine.pager.state import Cursor
from engine.search.allowance import can_afford
from engine.search.probe import write_probe
from engine.search.query import Query, tighten
from engine.search.reach import set_certain
from engine.search.task import BY_TREE, COUNT, MEASURED, SCREENED, VANTAGE_DISTANCES, Task, UnusableQueryError
from engine.search.watch import Watch, note_work
from engine.segment.pages import model_pages, model_size, read_model
from engine.settings import MAX_MAGNITUDE
from engine.sketch.model import BITS
from engine.sketch.space import Placed, place, rotate_placed

# For the watch: even the quickest query takes as long as comparing this many bytes.
_WORK_PER_QUERY = 4096


class Placer(Struct):
    """Where a rotation is large, the next few queries are placed together, ahead of their turn."""

    rows: Bytes
    row_type: int
    row_bytes: int
    count: int
    placed: Placed
    first: int
    end: int
    """The queries whose points those are."""
    values: Doubles
    cursor: Cursor


@kernel
def load_values(task: Task, placer: Placer, number: int, out: Doubles) -> None:
    shape = task.segment.model.shape
    widen(
        subspan(placer.rows, number * placer.row_bytes, placer.row_bytes), placer.row_type, shape.columns, out
    )
    for j in range(0, len(out), LANES):
        if at_most(absolute(load_wide(out, j)), splat_wide(MAX_MAGNITUDE)) != ALL_LANES:
            raise UnusableQueryError()
    if not prepare_query(shape.metric, task.segment.model, out):
        raise UnusableQueryError()


@inline
def _place_from(task: Task, placer: Placer, query: Query) -> None:
    model, points = task.segment.model, placer.placed.points
    place(model, query.values, True, points[0])
    placer.first, placer.end = query.number, query.number + 1
    if model.shape.rotated_axes and task.route == BY_TREE:
        placer.end = lesser(query.number + len(points), placer.count)
        for number in range(query.number + 1, placer.end):
            load_values(task, placer, number, placer.values)
            place(model, placer.values, True, points[number - query.number])
        rotate_placed(model, placer.placed, placer.end - query.number, model.shape.rotated_axes)


@kernel
def place_query(task: Task, placer: Placer, watch: Watch, query: Query, member: int) -> bool:
    """False if its budget does not go that far."""
    segment, reach = task.segment, query.reach
    model, shape = segment.model, segment.model.shape
    if task.route != MEASURED or len(model.constants):
        size = model_size(model, task.route == BY_TREE)
        first, last = model_pages(segment, size)
        if not can_afford(query.allowance, query.tally, first, last, 0):
            return False
        read_model(segment, query.tally, placer.cursor, size)
        note_work(watch, segment.file, _WORK_PER_QUERY + size + model.call_work * shape.tree_axes)
    if task.route == MEASURED:
        return True
    if not placer.first <= query.number < placer.end:
        _place_from(task, placer, query)
    point = placer.placed.points[query.number - placer.first]
    reach.slack, reach.product_unit, reach.headroom = point.slack, point.product_unit, point.headroom
    query.tally.counters[VANTAGE_DISTANCES] += shape.tree_axes if model.function else 0
    if task.route == SCREENED:
        for axis in range(0, len(point.centred), LANES):
            store(query.probe.point, axis, load_wide(point.centred, axis))
    else:
        write_probe(query.probe, model, point, query.values, member)
        reach.rest_slack, reach.slack = (
            shape.rest_slack,
            reach.slack + shape.rest_slack * math.sqrt(point.squares),
        )
    if task.goal == COUNT:
        set_certain(reach, shape, query.limit)
    if query.limit < math.inf or shape.sketch == BITS:
        tighten(task, query)
    return True
