"""Queries on one snapshot: where the catalog's parts and filters meet the search."""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from engine.catalog import Snapshot
from engine.catalog.groups import Grouper, count_groups
from engine.errors import InvalidInputError
from engine.formats import read_queries
from engine.metrics import check_rows, metric_of, packs_bits
from engine.pager.report import TotalIO
from engine.planning.plan import NOTHING, PLAIN_CALL, QUERY_TYPES, Plan
from engine.planning.request import Effort, Request, checked_recall, nearest_request
from engine.planning.tasks import Searched, least_pages
from engine.planning.workspace import Workspaces
from engine.recall.lessons import Aim, Lessons
from engine.recall.plans import FillingPlan, Plans, may_gain
from engine.recall.searches import StatedPlan
from engine.results import Origin, RadiusResult, SearchResult
from engine.search.task import (
    COUNTERS,
    HITS,
    NEAREST,
    UNPROVEN,
    UnusableQueryError,
)
from engine.sketch.model import FEW_DIMENSIONS

Options = tuple[Any, ...]
"""A search's arguments, unchecked: the type of k; whether each query leaves an id out; where, `frozen`
params, group_by and recall; and then those of `nearest_request`, from k on."""

_PLANS_KEPT = 16
_INT64 = np.dtype(np.int64)
# In a larger batch, a bad last row would be found only after much work.
_MOST_UNCHECKED = 2048
# `nearest` asks for this many hits at first, and for no more than this at once.
_FIRST_NEAREST, _MOST_NEAREST = 32, 1 << 15
# Widening a float16 assumes that it is finite.
_SELF_CHECKING_TYPES = QUERY_TYPES.keys() - {np.dtype("float16")}


def frozen(params: Any) -> Any:
    """A user's `params` as they are now, in a form that can be hashed."""
    if params is None:
        return None
    from engine.conditions.literals import parameters

    return parameters(params)


class Lasting(NamedTuple):
    """What a handle keeps from one snapshot to the next."""

    grouper: Grouper
    workspaces: dict[Any, Workspaces]
    lessons: Lessons


class Querier:
    """Keeps the plans of one snapshot. Safe to share between threads."""

    def __init__(self, snapshot: Snapshot, io: TotalIO, lasting: Lasting | None = None) -> None:
        self.snapshot, self.io = snapshot, io
        self._grouper, self._workspaces, self._lessons = lasting or Lasting(Grouper(), {}, Lessons())
        self._settings = settings = snapshot.settings
        metric_of(settings).require_distances()
        io.stored_rows = snapshot.rows + snapshot.deleted_rows
        self.origin = Origin(settings.block_size, io.stored_rows, settings.metric)
        self.has_columns = snapshot.has_keys or bool(snapshot.attribute_names)
        self._unchecked_types = {np.dtype("uint8")} if packs_bits(settings.metric) else _SELF_CHECKING_TYPES
        self._row_shapes = ((settings.dimensions,), (1, settings.dimensions))
        self._plans: dict[Any, Plan | StatedPlan] = {}
        self._direct: dict[Options, tuple[Plan, tuple[int, ...], Aim | None]] = {}
        """Plans that have answered one query; the shape of its answer; and a stated recall's aim."""

    def checked(self, queries: Any) -> np.ndarray:
        """Any form of queries as a usable (m, d) array."""
        rows = read_queries(
            queries,
            dimensions=self._settings.dimensions,
            layout=self.snapshot.layout,
            metric=self._settings.metric,
        )
        check_rows(rows, self._settings.metric)
        return rows

    def plan(
        self,
        request: Request,
        where: str | None = None,
        allow: Any = None,
        parts: slice | None = None,
        params: Any = None,
        group_by: Any = None,
        is_alone: bool = False,
    ) -> Plan:
        """One that `is_alone` is quicker to make, and slower on a batch."""
        selection = self.snapshot.select(where, allow, params)
        key = (request, selection, is_alone) if allow is None and parts is None and group_by is None else None
        if key is not None and isinstance(known := self._plans.get(key), Plan):
            return known
        counts = [0] * len(selection.counts)
        counts[parts or slice(None)] = selection.counts[parts or slice(None)]
        segments = (part.segment if is_alone else part.segment_for_batches for part in self.snapshot.parts)
        searched, reads = (
            list(map(Searched, segments, selection.masks, counts, strict=True)),
            selection.take_reads(),
        )
        if group_by is not None:
            groups = self._grouper.groups(self.snapshot, group_by)
            # With fewer than k groups, no k-th hit would ever bring the reach down.
            request = replace(request, groups=count_groups(groups, selection, request.k))
            for place, (numbers, read) in enumerate(groups):
                searched[place] = searched[place]._replace(groups=numbers)
                reads.pages, reads.misses = reads.pages + read.pages, reads.misses + read.take_misses()
        if request.has_budget:
            request = self._less_other_pages(request, reads.pages)
        return self._remember(key, Plan(request, searched, self.io, self._workspaces, reads))

    def plan_over(self, request: Request, searched: list[Searched]) -> Plan:
        """For masks of the caller's own, one for each part."""
        return Plan(request, searched, self.io, self._workspaces)

    def stated(
        self, plan: Plan, recall: float | Effort, where: str | None, allow: Any = None, group_by: Any = None
    ) -> Plan | StatedPlan:
        """What keeps a recall in place of this exact plan: the plan itself, if nothing can be quicker."""
        if recall == 1 or not may_gain(plan):
            return plan
        if isinstance(recall, Effort):  # A shard makes the effort that its client has learnt.
            return Plans(plan).making(recall)
        return StatedPlan(plan, recall, self._lessons, (where, allow is None, group_by), self.snapshot.rows)

    def _remember[P: Plan | StatedPlan](self, key: Any, plan: P) -> P:
        if key is not None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
                self._direct.clear()
            self._plans[key] = plan
        return plan

    def _less_other_pages(self, request: Request, filter_pages: int) -> Request:
        """Set aside the pages that the hits' keys and attributes may need."""
        if filter_pages > request.max_pages:
            raise InvalidInputError(
                f"max_pages is {request.max_pages}, but the {'grouping' if request.groups else 'filter'} "
                f"alone reads {filter_pages} pages"
            )
        # At most half of what is left, or the search would have nothing to find the hits with.
        half = (request.max_pages - filter_pages) // 2
        most = min(request.k, self.snapshot.rows)
        hits = max(bisect.bisect_right(range(1, most + 1), half, key=self.snapshot.details_pages), 1)
        pages = max(request.max_pages - self.snapshot.details_pages(hits), filter_pages)
        return replace(request, max_pages=pages, most_hits=hits if hits < most else 0)

    def least_pages(
        self, k: int, allow: Any, where: str | None, params: Any, group_by: Any
    ) -> tuple[int, int]:
        """The filter's pages; and a budget with which a query reaches a row, if there is one segment."""
        search = least_pages(self.snapshot.parts[0].segment, k) if self.snapshot.rows else 0
        # The hits' keys and attributes may take as much again.
        details = min(self.snapshot.details_pages(k), max(search, self.snapshot.details_pages(1)))
        filter_pages = self.snapshot.select(where, allow, params).pages
        if group_by is not None:
            filter_pages += sum(each.reads.pages for each in self._grouper.groups(self.snapshot, group_by))
        return filter_pages, filter_pages + search + details

    def search(
        self, queries: Any, options: Options, allow: Any, threads: int | None, left_out: np.ndarray = NOTHING
    ) -> SearchResult:
        """`left_out` has an id for each query, if the options say so."""
        # In few dimensions, one query takes less time than the Python of the general way would.
        try:
            plan, shape, aim = self._direct[options]
        except KeyError, TypeError:
            return self._search(queries, options, allow, threads, left_out)
        if (
            allow is None
            and type(queries) is np.ndarray
            and queries.shape in self._row_shapes
            and queries.dtype in self._unchecked_types
            and queries.flags.c_contiguous
            and (threads is None or (type(threads) is int and threads > 0))
            and (aim is None or aim.allows_one(plan.request.effort))
        ):
            distances, ids, counters = np.empty(shape), np.empty(shape, _INT64), bytearray(8 * COUNTERS)
            try:
                plan.run(plan.alone, plan.tasks, PLAIN_CALL, queries, distances, ids, counters)
                result = SearchResult(distances, ids, counters, self.origin)
                if aim is not None and ids[0, -1] < 0 and isinstance(plan, FillingPlan):
                    plan.fill(queries, NOTHING, distances, ids, result.counters)
                return result
            except UnusableQueryError:
                pass  # The general way names the value.
        return self._search(queries, options, allow, threads, left_out)

    def _search(
        self, queries: Any, options: Options, allow: Any, threads: int | None, left_out: np.ndarray
    ) -> SearchResult:
        # The kernel finds unusable values by itself, but only if there is something to search.
        is_ready = (
            type(queries) is np.ndarray
            and (queries.shape in self._row_shapes or self._is_small_batch(queries))
            and queries.dtype in self._unchecked_types
            and queries.flags.c_contiguous
        )
        rows = queries if is_ready else self.checked(queries)
        is_alone = rows.shape in self._row_shapes
        key = (options, is_alone) if allow is None else None
        try:
            plan = self._plans.get(key)
        except TypeError:  # an unhashable option, such as a 0-d array
            plan, key = None, None
        if plan is None:
            _, leaves_out, where, params, group_by, recall, *asked = options
            request = nearest_request(self._settings.metric, *asked)
            recall = recall if isinstance(recall, Effort) else checked_recall(recall, request)
            if leaves_out:
                request = replace(request, leaves_out=True)
            plan = self.plan(request, where, allow, None, params, group_by, is_alone)
            plan = self._remember(key, self.stated(plan, recall, where, allow, group_by))
        if is_ready and not plan.segments:
            self.checked(queries)
        try:
            distances, ids, counters = plan.nearest(rows, threads, left_out, self.has_columns)
        except UnusableQueryError:
            self.checked(queries)  # names the value
            raise
        if not self.has_columns:
            if key and is_alone and plan.segments and left_out is NOTHING:
                aim = plan.aims[False] if isinstance(plan, StatedPlan) else None
                direct = (
                    plan.plans.making(aim.effort if aim else None) if isinstance(plan, StatedPlan) else plan
                )
                if (aim or direct.request.effort is None) and direct.stripes is None:
                    self._direct[options] = direct, ids.shape, aim
            return SearchResult(distances, ids, counters, self.origin)
        k = plan.request.k
        result = SearchResult(distances, ids[:, :k].copy(), counters, self.origin)
        if plan.request.most_hits:
            counters[:, UNPROVEN] |= counters[:, HITS] == plan.request.most_hits
        return self.with_columns(result, ids[:, k:])

    def _is_small_batch(self, queries: np.ndarray) -> bool:
        """A large one is checked first, so that a bad last row is refused at once."""
        return queries.shape[1:] == self._row_shapes[0] and 0 < len(queries) <= _MOST_UNCHECKED

    def nearest(
        self, row: np.ndarray, where: str | None, allow: Any, params: Any
    ) -> Iterator[tuple[float, int]]:
        """Ever longer searches, which repeat the hits so far; then equal ones, each after the last."""
        # Where a search sweeps, a long answer costs little more than a short one.
        first = _FIRST_NEAREST if self._settings.dimensions <= FEW_DIMENSIONS else 4 * _FIRST_NEAREST
        request, given = Request(NEAREST, first), 0
        while True:
            distances, ids, counters = self.plan(request, where, allow, params=params, is_alone=True).nearest(
                row, 1
            )
            count = int(counters[0, HITS])
            yield from zip(distances[0, given:count].tolist(), ids[0, given:count].tolist(), strict=True)
            if count < request.k:
                return
            if request.k < _MOST_NEAREST:
                request, given = Request(NEAREST, 4 * request.k), count
            else:
                request, given = replace(request, after=(float(distances[0, -1]), int(ids[0, -1]))), 0

    def with_columns[Result: SearchResult | RadiusResult](
        self, result: Result, places: np.ndarray | None = None
    ) -> Result:
        """Fetch the hits' keys and attributes, and count their pages. Places save a look-up."""
        if self.has_columns:
            ids = result.ids
            offsets = result.offsets if ids.ndim == 1 else np.arange(0, ids.size + 1, ids.shape[1])
            details = self.snapshot.details(ids, offsets, places)
            result.attach_columns(details, self.snapshot.has_keys)
            self.io.add_reads(result.counters, details.counters)
        return result
