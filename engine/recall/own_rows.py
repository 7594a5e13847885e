"""The effort for a graph or a join. Their queries are stored rows, so they teach a handle nothing."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from engine.catalog import masks
from engine.errors import ResultTooLargeError
from engine.planning.plan import NOTHING, Plan
from engine.planning.radius import within
from engine.planning.request import Effort
from engine.recall.evidence import MOST_ASSESSED, Evidence, chosen_hits
from engine.recall.lessons import Sample, judge
from engine.recall.plans import Plans, may_gain
from engine.recall.searches import NearestAsking
from engine.search.task import HITS
from engine.segment import Segment

# The sample is searched again with the other rows, so it must be a small share of them.
ROWS_PER_SAMPLED = 8
_MOST_SAMPLED_PAIRS, _MOST_SAMPLED_BYTES = 1 << 22, 64 << 20


class _Pairs(Sample):
    """Some rows of a join, which are all answered at once."""

    def __init__(
        self, plans: Plans, rows: np.ndarray, radius: float, windows: np.ndarray, threads: int | None
    ) -> None:
        self._plans, self._rows, self._windows, self._threads = plans, rows, windows, threads
        self._limits, self.count = np.full(len(rows), radius), len(rows)

    def _search(self, plan: Plan, count: int) -> tuple[np.ndarray, np.ndarray]:
        at = slice(count)
        asked = self._rows[at], self._limits[at], self._threads, self._windows[at]
        return within(plan, *asked, _MOST_SAMPLED_PAIRS, with_places=True)[2:]

    def answer_to_learn(self, picks: np.ndarray) -> None:
        self._places, self._counters = self._search(self._plans.repeatable, len(picks))

    def assess(self, picks: np.ndarray, random: np.random.Generator) -> Evidence:
        counts = self._counters[:, HITS]
        kept, starts = np.flatnonzero(counts), counts.cumsum() - counts
        ranks = chosen_hits(counts[kept], MOST_ASSESSED, random)
        places = np.where(ranks < 0, -1, self._places[starts[kept, None] + ranks])
        needs = self._plans.needs(self._rows[kept], self._limits[kept], places)
        return Evidence(*needs, np.minimum(counts[kept], MOST_ASSESSED), counts[kept].astype(np.float64))

    def work(self, picks: np.ndarray, effort: Effort | None) -> float:
        counters = (
            self._search(self._plans.trying(effort), len(picks))[1] if effort else self._counters[picks]
        )
        return self._plans.work(counters, is_shared=True)


class _StoredRows(Sample):
    """Those of a segment's mask. It holds only the latest picks, of which a trial takes the first."""

    def __init__(
        self, segment: Segment, mask: masks.Mask | None, read: Callable[[np.ndarray], Sample]
    ) -> None:
        self._segment, self._read = segment, read
        self._members = None if mask is None else masks.members(mask)
        self.count = segment.positions
        if self._members is not None:
            self.count = int(self._members.searchsorted(segment.positions))

    def answer_to_learn(self, picks: np.ndarray) -> None:
        positions = picks if self._members is None else self._members[picks]
        self._latest = self._read(positions[self._segment.ids_at(positions) >= 0])
        self._latest.answer_to_learn(self._first(picks))

    def _first(self, picks: np.ndarray) -> np.ndarray:
        return np.arange(min(len(picks), self._latest.count))

    def assess(self, picks: np.ndarray, random: np.random.Generator) -> Evidence:
        return self._latest.assess(self._first(picks), random)

    def work(self, picks: np.ndarray, effort: Effort | None) -> float:
        return self._latest.work(self._first(picks), effort)

    def effort(self, recall: float) -> Effort | None:
        most = min(
            self.count // ROWS_PER_SAMPLED, _MOST_SAMPLED_BYTES // self._segment.header.shape.row_bytes
        )
        return judge(self, recall, most)[1]


def graph_plan(
    exact: Plan, segment: Segment, mask: masks.Mask | None, recall: float, threads: int | None
) -> Plan:
    """For these rows. Like the exact plan, it looks for one hit more: the row itself."""
    if recall == 1 or not may_gain(exact):
        return exact
    request = replace(exact.request, k=exact.request.k - 1, leaves_out=True)
    others = Plans(Plan(request, exact.parts, exact.io, exact.workspaces))

    def read(positions: np.ndarray) -> Sample:
        return NearestAsking(others, segment.rows_at(positions), threads, segment.ids_at(positions), False)

    rows = _StoredRows(segment, mask, read)
    rows.least_rows = exact.request.k
    return Plans(exact).making(rows.effort(recall))


def join_plan(
    exact: Plan,
    segment: Segment,
    mask: masks.Mask | None,
    radius: float,
    recall: float,
    threads: int | None,
    later_only: bool = False,
    order: np.ndarray | None = None,
) -> Plan:
    """One that finds the share `recall` of these rows' pairs. The last arguments are those of `pairs_of`."""
    if recall == 1 or not may_gain(exact):
        return exact
    plans = Plans(exact)

    def read(positions: np.ndarray) -> Sample:
        vectors = segment.rows_at(positions)
        vectors = vectors if order is None else np.ascontiguousarray(vectors.take(order, axis=1))
        windows = np.column_stack([positions + 1, np.full_like(positions, segment.positions)])
        return _Pairs(plans, vectors, radius, windows if later_only else NOTHING, threads)

    rows = _StoredRows(segment, mask, read)
    # A clump of rows has pairs out of all proportion. The sample shows any clump that is larger than this.
    rows.least_rows = math.sqrt(rows.count)
    try:
        return plans.making(rows.effort(recall))
    except ResultTooLargeError:  # With so many pairs, the time goes to measuring them.
        return exact
