"""What an exact plan can become at a stated recall: one that makes an effort, or one that assesses."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from engine.pager.counter import IO_COUNTERS
from engine.pager.report import TotalIO
from engine.planning.plan import NOTHING, Plan
from engine.planning.request import Effort
from engine.recall.work import work_of
from engine.search.assessing import BOLDEST_STEP, BOLDNESS_STEP
from engine.search.driver import Call
from engine.search.task import ASSESS, BY_TREE, COUNTERS, HITS, NEAREST, Task

# Fewer are scanned in the time that it takes to choose among them.
LEAST_ROWS = 2000


def may_gain(plan: Plan) -> bool:
    """Whether an effort would spare enough rows to matter. Only planes that are scanned can spare any."""
    scanned = {
        step.segment for step in plan.steps if step.task.route == BY_TREE and step.segment.header.shape.planes
    }
    return sum(part.rows for part in plan.parts if part.segment in scanned) >= LEAST_ROWS


def _unseen(plan: Plan, effort: Effort | None) -> Plan:
    """Its reads count for nobody."""
    return Plan(replace(plan.request, effort=effort), plan.parts, TotalIO(), plan.workspaces)


class FillingPlan(Plan):
    """The nearest runs may hold fewer than k rows or groups. Such a query is then answered again, exactly."""

    @cached_property
    def _k(self) -> int:
        return self.tasks[0].k

    @cached_property
    def _exact(self) -> Plan:
        return _unseen(self, None)

    def nearest(
        self,
        queries: np.ndarray,
        threads: int | None,
        left_out: np.ndarray = NOTHING,
        with_places: bool = False,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = super().nearest(queries, threads, left_out, with_places)
        if (found[2][0, HITS] if len(found[2]) == 1 else found[2][:, HITS].min(initial=self._k)) < self._k:
            self.fill(queries, left_out, *found)
        return found

    def fill(
        self,
        queries: np.ndarray,
        left_out: np.ndarray,
        distances: np.ndarray,
        ids: np.ndarray,
        counters: np.ndarray,
    ) -> None:
        short, with_places = np.flatnonzero(counters[:, HITS] < self._k), ids.shape != distances.shape
        rows, own = np.atleast_2d(queries)[short], left_out if left_out is NOTHING else left_out[short]
        distances[short], ids[short], again = self._exact.nearest(rows, 1, own, with_places)
        reads, again[:, :IO_COUNTERS] = again[:, :IO_COUNTERS].copy(), counters[short, :IO_COUNTERS]
        self.io.add_reads(again, reads)
        counters[short] = again


class Plans:
    """Safe to share between threads."""

    def __init__(self, exact: Plan) -> None:
        self.exact = self._latest = exact

    @cached_property
    def repeatable(self) -> Plan:
        """Exact, with counters that do not depend on the threads."""
        plan = copy.copy(self.exact)
        plan.has_fixed_chunks = True
        return plan

    def making(self, effort: Effort | None) -> Plan:
        if effort is None:
            return self.exact
        plan, exact = self._latest, self.exact
        if plan.request.effort is not effort:
            request = replace(exact.request, effort=effort)
            kind = FillingPlan if request.goal == NEAREST and request.limit == np.inf else Plan
            plan = self._latest = kind(request, exact.parts, exact.io, exact.workspaces, exact.filter_reads)
        return plan

    def trying(self, effort: Effort) -> Plan:
        return _unseen(self.exact, effort)

    def work(self, counters: np.ndarray, is_shared: bool) -> float:
        header = self.exact.segments[0].header
        return work_of(counters, header.shape.dimensions, header.block_size, is_shared)

    @cached_property
    def _assessing(self) -> tuple[Plan, list[Task]]:
        plan = self.trying(Effort(1.0, BOLDNESS_STEP))  # A bold search leaves out some planes.
        tasks = [Task.from_buffer_copy(task) for task in plan.tasks if task.visited_rows]
        for task in tasks:
            task.goal, task.is_first, task.is_last, task.ticks = ASSESS, True, False, False
        return plan, tasks

    def needs(
        self, queries: np.ndarray, limits: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Evidence.rows` and `steps` for a line of places for each query. A place of -1 needs nothing."""
        plan, tasks = self._assessing
        rows, steps = np.zeros(places.shape), np.hstack([np.full_like(places, BOLDEST_STEP), places])
        if len(queries) and tasks:
            counters = np.empty((len(queries), COUNTERS), np.int64)
            plan.run(plan.alone, tasks, Call(limits=limits), queries, rows, steps, counters)
        return rows.astype(np.float32), steps[:, : places.shape[1]].astype(np.int8)
