"""What a caller asks of a search, checked."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from engine.arguments import one_of, whole_number
from engine.errors import InvalidInputError
from engine.metrics import BY_NAME
from engine.search.finding.strategies import AUTO, STRATEGIES
from engine.search.task import NEAREST, NO_PAGE_LIMIT


class Effort(NamedTuple):
    """How far an approximate search goes, in segments that have planes."""

    rows: float
    """Allowed rows of the nearest runs."""
    boldness: float
    """See `engine/sketch/plane_bounds.py`."""
    loss: float = 0.0
    """The share of the hits that it is expected to miss."""


@dataclass(frozen=True)
class Request:
    goal: int
    k: int = 0
    limit: float = math.inf
    strategy: int = 0
    eps: float = 0.0
    max_pages: int = NO_PAGE_LIMIT
    most_hits: int = 0
    """If not 0, fewer than k: all that the budget leaves room to describe."""
    after: tuple[float, int] = (-math.inf, -1)
    effort: Effort | None = None
    groups: int = 0
    """Under `group_by`: how many groups the allowed rows are in, up to k."""
    leaves_out: bool = False
    """Whether each query comes with an id that is no hit for it."""

    @property
    def takes_any_row(self) -> bool:
        """Whether any k allowed rows within a distance show that the k-th hit is too."""
        return self.after[0] == -math.inf and not self.groups and not self.leaves_out

    @property
    def has_budget(self) -> bool:
        return self.max_pages < NO_PAGE_LIMIT


def checked_limits(value: Any, name: str, metric: str, queries: int) -> np.ndarray:
    """One distance, or one per query, as a float64 for each query."""
    try:
        limits = np.asarray(value)
    except ValueError:
        limits = np.array(None)
    if limits.dtype.kind not in "fiu" or limits.shape not in ((), (queries,)):
        shown = f"an array of shape {limits.shape}" if limits.ndim else repr(value)
        raise InvalidInputError(
            f"{name} must be a number, or one for each of the {queries} queries; not {shown}"
        )
    usable = limits >= BY_NAME[metric].LEAST_DISTANCE
    if not usable.all():
        where = f" for query row {usable.argmin()}" if limits.ndim else ""
        raise InvalidInputError(f"{name}{where} is {limits.flat[usable.argmin()]}: give a distance from 0 up")
    return np.full(queries, limits, np.float64)


def checked_limit(value: Any, name: str, metric: str) -> float:
    """One distance."""
    if isinstance(value, list | tuple) or np.ndim(value):
        raise InvalidInputError(f"{name} must be one number here. search_radius takes one for each query")
    return float(checked_limits(value, name, metric, 1)[0])


def checked_recall(recall: Any, request: Request | None = None) -> float:
    """1 for none. Nothing else in the request may say how a search is to go."""
    if recall is None:
        return 1.0
    if isinstance(recall, bool) or not isinstance(recall, Real) or not 0 < float(recall) <= 1:
        raise InvalidInputError(
            f"recall must be a number above 0 and at most 1, such as 0.95; not {recall!r}"
        )
    if request is not None and (request.has_budget or request.eps):
        other = "max_pages" if request.has_budget else "eps"
        raise InvalidInputError(
            f"{other} may stop a search before it reaches its recall: give only one of them"
        )
    if request is not None and request.strategy != AUTO and float(recall) < 1:
        raise InvalidInputError(
            "a search at a stated recall chooses its own order: leave out strategy, or recall"
        )
    return float(recall)


def nearest_request(
    metric: str, k: Any, max_distance: Any, strategy: Any, max_pages: Any, eps: Any
) -> Request:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise InvalidInputError(f"eps must be a number from 0 up, not {eps!r}")
    return Request(
        NEAREST,
        k=whole_number(k, "k"),
        limit=math.inf if max_distance is None else checked_limit(max_distance, "max_distance", metric),
        strategy=one_of(strategy, "strategy", STRATEGIES),
        eps=float(eps),
        max_pages=NO_PAGE_LIMIT
        if max_pages is None
        else min(whole_number(max_pages, "max_pages"), NO_PAGE_LIMIT),
    )
