"""What a search of one segment is asked to do. `engine/planning/tasks.py` decides it."""

from engine.kernels.spans import Floats, Ints, Longs
from engine.kernels.structs import Struct
from engine.pager.counter import IO_COUNTERS
from engine.search.admission import Filter
from engine.segment.pages import SegmentView

NEAREST, WITHIN, COUNT, ANY, ASSESS = range(5)
"""ANY wants any k rows within the limit that are not of the query's component, and names their components.
ASSESS is in `assessing.py`."""

# The routes to a segment's rows: down its tree, or straight to the listed rows, alone or together.
BY_TREE, MEASURED, SCREENED = range(3)

# The columns of a query's counters that follow the pager's.
COUNTERS = IO_COUNTERS + 8
HITS, UNPROVEN, RUN_ROWS, SCAN_SURVIVORS, CANDIDATES, DISTANCES, VANTAGE_DISTANCES, EXPECTED_LOSS = range(
    IO_COUNTERS, COUNTERS
)
WHOLE_LOSS = 1 << 30
"""EXPECTED_LOSS is the share of its hits that a query at a stated recall is expected to miss, times this."""

NO_PAGE_LIMIT = 1 << 62


class UnusableQueryError(Exception):
    """Raised by compiled code. Python then finds the row and the cause."""


class Task(Struct):
    """Shared by threads, each of which works on a copy."""

    segment: SegmentView
    # What is wanted.
    goal: int
    k: int
    limit: float
    """The greatest distance, unless the call has one for each query."""
    eps: float
    after_distance: float
    after_id: int
    """Hits up to and including (after_distance, after_id) are left out."""
    filter: Filter
    groups: Ints
    """If not empty, each position's group. Only a group's best row is a hit, so k rows promise nothing."""
    stretches: Ints
    """For ANY: `Window.stretches`."""
    # How it is found.
    route: int
    strategy: int
    sweeps: int
    """Whether queries finish in a sweep, after a peek at `seed_rows` rows or a descent to them."""
    seed_rows: int
    packs: int
    """How many queries it takes to sweep only the allowed rows, packed."""
    screening_cost: float
    """Of a row, in distances, if a sweep that measures too many may give way to screening. Otherwise 0."""
    keeps_upper_bounds: int
    """Whether any k rows' will do, and are worth a list."""
    page_limit: int
    """For this segment and those before it, together."""
    pages_to_a_run: int
    """The most that it takes to go from the root to a run, and scan it."""
    run_rows: Floats
    """If runs are ranked by their centres: how many allowed rows each has, then zeros to fill the lanes."""
    peeked_rows: int
    """How many a peek measures, if there is one."""
    visited_rows: float
    """If not 0, only the nearest runs are scanned: enough to hold so many allowed rows."""
    boldness: float
    """If not 0, planes drop the rows that are unlikely to be within reach."""
    expected_loss: int
    # Where it stands among a plan's tasks.
    number: int
    is_first: int
    is_last: int
    ticks: int
    """Whether it is the first whose pages go through a bounded cache, and so advances its clock."""
    filter_pages: int
    first_place: int
    """That of the segment's position 0."""
    first_shared_word: int
    """Where this segment's pages start in the bitmap of a call whose queries share their reads."""
    totals: Longs
    """Empty if Python adds to them."""
