"""What a task needs beyond the usual if its segment has planes: a peek, ranked runs, and how far to go."""

import math

import numpy as np

from engine.kernels.lanes import LANES, padded
from engine.kernels.spans import aligned_zeros
from engine.planning.request import Request
from engine.planning.routes import least_packed
from engine.search.admission import Filter
from engine.search.finding.strategies import AUTO
from engine.search.task import ANY, NEAREST, WHOLE_LOSS, Task
from engine.segment import Segment
from engine.sketch.planes import FIRST_GROUP_WORDS, plane_widths

# Estimates misplace a few rows, so a peek measures more than k.
_PEEKED_PER_HIT, _SPARE_PEEKED = 1.3, 2
_LEAST_SEEDS_PER_PEEKED = 4
# Of the rows that an approximate search visits, the share that it peeks at first.
_SHARE_PEEKED = 0.1
# Ranking the runs may take this share of a budget. Under a smaller one, the tree leads the way.
_MOST_SPENT_RANKING = 0.5
# Under the tightest budget. It falls to 0 at one that could pay for a proof.
_BUDGET_BOLDNESS = 1.1
# With fewer allowed rows to a run, their leaves take no more of a budget than their later planes would.
_FEWEST_WORTH_A_PLANE = 4


def segment_share(rows: int, most_rows: int) -> float:
    """Of an effort's rows, for a segment with so many allowed: fewer, but not in proportion."""
    return math.sqrt(rows / most_rows)


def allowed_in_runs(segment: Segment, rows: Filter) -> np.ndarray:
    """Without a filter, a short run passes for a full one, so that nothing need be read."""
    before = np.arange(segment.header.runs + 1) * segment.header.shape.run_rows
    if rows.allowed.length:
        starts = segment.run_starts
        words, below = starts >> 6, (np.uint64(1) << (starts & 63).astype(np.uint64)) - np.uint64(1)
        before = rows.array("allowed_before")[words] + np.bitwise_count(rows.array("allowed")[words] & below)
    allowed = aligned_zeros(padded(segment.header.runs), np.float32)
    allowed[: segment.header.runs] = np.diff(before)
    return allowed


def scanned_bytes(segment: Segment, limit: float) -> float:
    """About what an exact query reads of the planes. One with a limit may need only the first."""
    shape, words = segment.header.shape, segment.view.array("planes")["run_words"]
    scanned = 1 if limit < math.inf else shape.scanned_planes
    # A tree leaves more of the rows than lie within reach on the axes that it is cut along.
    return math.cbrt(shape.unpruned_share) * segment.header.runs * 4 * int(words[:scanned].sum())


def _plan_budget(task: Task, segment: Segment, pages: int) -> None:
    """A budget too small for a proof goes to the likeliest rows of the nearest runs."""
    regions, size = segment.regions, segment.header.block_size
    for_proof = scanned_bytes(segment, task.limit) / size
    if pages < for_proof:
        task.boldness = _BUDGET_BOLDNESS * (1 - (max(pages, 0) / for_proof) ** 2)
        if len(regions.pages("centres")) <= _MOST_SPENT_RANKING * (pages - len(regions.pages("model"))):
            task.visited_rows = pages * size / (4 * FIRST_GROUP_WORDS) * LANES


def _use_planes(task: Task, segment: Segment, count: int) -> None:
    """Leave out the later planes, in the task's own view of the segment."""
    view = task.segment
    view.planes.length = count = min(count, view.planes.length)
    view.centre_planes.length = min(count, view.centre_planes.length)
    if task.boldness and view.model.shape.rotated_axes:  # nothing is proven, so their axes need not be found
        axes = view.model.shape.rotated_axes = sum(plane_widths(segment.header.shape)[:count])
        view.model.rotation.length = axes * view.model.centre.length


def plan_planes(
    task: Task, request: Request, segment: Segment, allowed: Filter, rows: int, most_rows: int, pages: int
) -> None:
    """`rows` are allowed here, and `most_rows` in the segment that has most. `pages` is this one's budget."""
    is_round = segment.header.shape.is_round
    if request.effort is not None:
        task.visited_rows = request.effort.rows * segment_share(rows, most_rows)
        task.boldness, task.expected_loss = request.effort.boldness, int(request.effort.loss * WHOLE_LOSS) + 1
    elif request.has_budget and request.strategy == AUTO and is_round:
        _plan_budget(task, segment, pages)
    if task.boldness:
        _use_planes(task, segment, segment.header.shape.centre_planes + 1)
    if request.has_budget and rows <= _FEWEST_WORTH_A_PLANE * segment.header.runs:
        _use_planes(task, segment, 1)
    if task.goal == NEAREST and task.is_first:
        task.peeked_rows = int(_PEEKED_PER_HIT * task.k) + _SPARE_PEEKED
        seeds = task.seed_rows * rows / segment.rows
        seeds = min(seeds, _SHARE_PEEKED * (task.visited_rows or math.inf))
        task.seed_rows = int(max(seeds, _LEAST_SEEDS_PER_PEEKED * task.peeked_rows))
    if task.visited_rows or (task.sweeps and task.peeked_rows and is_round):
        task.assign(run_rows=allowed_in_runs(segment, allowed))
    if task.sweeps and task.goal == NEAREST and task.limit == math.inf and not task.visited_rows:
        task.segment.file.reads_widely = is_round
    # A descent's seeds would be scanned again; and every packed row, however soon a query has enough.
    if (task.run_rows.length or not task.seed_rows) and task.goal != ANY:
        task.packs = least_packed(segment, rows)
