"""The pages that `max_pages` still allows a query."""

from engine.kernels.compiler import inline
from engine.kernels.scalars import greater, lesser
from engine.kernels.structs import Struct
from engine.pager.counter import OTHER_PAGES, Tally, pages_missing
from engine.search.task import NO_PAGE_LIMIT, UNPROVEN, Task

PAGES_PER_HIT = 2
"""A leaf, and a page of ids."""


class Allowance(Struct):
    pages: int
    """For this segment."""
    reserve: int
    """Of those, what only leaves and ids may use."""


@inline
def grant(allowance: Allowance, task: Task, tally: Tally) -> None:
    """Give a query what earlier segments have left it. Up to a quarter is reserved."""
    allowance.pages, allowance.reserve = NO_PAGE_LIMIT, 0
    if task.page_limit < NO_PAGE_LIMIT:
        allowance.pages = task.page_limit
        for column in range(OTHER_PAGES + 1):
            allowance.pages -= tally.counters[column]
        for_hits = greater(allowance.pages >> 2, PAGES_PER_HIT)
        allowance.reserve = lesser(PAGES_PER_HIT * (task.k + 1), for_hits)


@inline
def spare_pages(allowance: Allowance, tally: Tally) -> int:
    return allowance.pages - tally.pages - allowance.reserve


@inline
def can_afford(allowance: Allowance, tally: Tally, first: int, last: int, kept_back: int) -> bool:
    """Whether these pages fit. If not, the answer is no longer proven."""
    spare = allowance.pages - tally.pages - kept_back
    if last - first < spare or pages_missing(tally.words, first, last) <= greater(spare, 0):
        return True
    tally.counters[UNPROVEN] = 1
    return False
