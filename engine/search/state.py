"""What a search is asked, and what it keeps while it runs."""

import ctypes

from engine.kernels.spans import Doubles, Floats, Ints, Longs, Span, SpanType
from engine.kernels.structs import Struct
from engine.pager.counter import PageSet
from engine.segment.reader import SegmentView
from engine.sketch.principal import ProbeTerms
from engine.sketch.space import Point

NEAREST, WITHIN, COUNT = range(3)

# The routes to a segment's rows: down its tree, or straight to the listed rows, alone or together.
BY_TREE, MEASURED, SCREENED = range(3)

# The columns of a query's counters.
(
    HITS,
    UNPROVEN,
    NODE_PAGES,
    SKETCH_PAGES,
    LEAF_PAGES,
    OTHER_PAGES,
    LEAF_ROWS,
    RUN_ROWS,
    SCAN_SURVIVORS,
    CANDIDATES,
    DISTANCES,
    DISK_ACCESSES,
) = range(12)
COUNTERS = 12

NO_PAGE_LIMIT = 1 << 62
MOST_SLOTS = 512
MOST_SEEDS = 128
MOST_UPPER_BOUNDS = 256
SURVIVOR_BATCH = 256


class UnusableQueryError(Exception):
    """Raised by compiled code. Python then finds the row and the cause."""


class Task(Struct):
    """One kind of query on one segment. Shared by threads, and never changed."""

    segment: SegmentView
    goal: int
    k: int
    strategy: int
    limit: float
    """The greatest distance wanted, unless the search has one per query."""
    eps: float
    page_limit: int
    """For this segment and those before it, together."""
    after_distance: float
    after_id: int
    """Hits up to and including (after_distance, after_id) are left out."""
    allowed: Longs
    """A bit per position, and a spare word. Empty if every row is allowed."""
    allowed_before: Ints
    """For each word of `allowed`, the bits set in earlier ones."""
    listed: Longs
    """If not empty, the only allowed positions: so few that the tree may not be worth reading."""
    lone_route: int
    """How queries go if they are fewer than `least_screened`."""
    least_screened: int
    screening_slack: float
    """The relative error of a float32 length over all dimensions."""
    seed_rows: int
    """Rows to scan, nearest first, before a sweep. Negative if queries descend alone."""
    filter_pages: int
    is_first: int
    is_last: int
    totals: Longs


class Recent(Struct):
    """The page of one region that a query read last, which its next row often shares."""

    start: int
    end: int
    """The positions that it holds."""
    origin: int
    """Where position 0 would lie in the file, if the region went on as this page does."""


class Query(Struct):
    """One query's progress through one segment. The fields that a sweep touches come first."""

    reach: float
    """In the bounding space: nothing with a greater lower bound is wanted."""
    counters: Longs
    pages: PageSet
    fine: Floats
    candidates: Longs
    """Positions, `ranked` by lower bound, whose leaves have not been read."""
    candidate_count: int
    point: Floats
    seeds: Ints
    """The runs scanned before the sweep, as node × 16 + slot."""
    seed_count: int
    seeded_nodes: int
    """Bit `node % 64` for each seed, to spare most nodes the look through them."""
    window_start: int
    window_end: int
    """Positions outside the window are not wanted."""
    limit: float
    """In the metric's units: the radius, or the k-th distance so far."""
    distances: Doubles
    ids: Longs
    """The hits so far. They are made a max-heap when one first has to be replaced."""
    is_heap: int
    shares_leaves: int
    """Whether its leaves are checked and counted already, with its batch's."""
    leaf: Recent
    id_page: Recent
    values: Doubles
    slack: float
    product_unit: float
    certain_reach: float
    """A row whose upper bound is within this can be counted unread."""
    upper_bounds: Floats
    """The k least so far, ascending. Empty if they are not kept."""
    pages_left: int
    reserve: int
    """Of `pages_left`, what only leaves and ids may use."""
    terms: ProbeTerms
    probe: Ints
    coarse: Floats
    cutoff: float
    """Deferred rows with a bound from here up have been given up, so the scan need not find more."""
    number: int


class Queries(Span[Query]):
    numba_type = SpanType(Query.numba_type, ctypes.sizeof(Query))


class Search(Struct):
    """One thread's working memory. Each query in flight has a *slot*: an equal share of the arenas."""

    task: Task
    queries: Queries
    route: int
    defers: int
    """Whether rows that survive the coarse sketch wait in `deferred`, as they do under a budget."""
    is_shared_sweep: int
    # Arenas, and the share of each that a slot gets.
    page_words: Longs
    used_page_words: Ints
    words_each: int
    values: Doubles
    values_each: int
    floats: Floats
    floats_each: int
    probes: Ints
    probe_each: int
    candidates: Longs
    candidates_each: int
    seeds: Ints
    # Shared by the slots.
    point: Point
    row: Doubles
    sorting: Doubles
    offsets: Floats
    fine_bounds: Floats
    fine_errors: Floats
    accessed: PageSet
    frontier: Floats
    opened: Longs
    frontier_heap: Longs
    slot_lists: Ints
    slot_masks: Ints
    levels: Longs
    survivor_masks: Longs
    survivor_mask_count: int
    survivors: Longs
    packed_tile: Ints
    packed_sources: Longs
    """For each row of the packed tile: its entry << 32 | its position."""
    packed_slots: Ints
    entries_wanted: Ints
    packed_masks: Longs
    deferred: Longs
    deferred_count: int
    block: Floats
    block_lengths: Floats
    # Per query, if not empty.
    limits: Doubles
    windows: Longs
    # Hits within a radius. The count goes on past the room, so that the caller can make enough.
    found_distances: Doubles
    found_ids: Longs
    found_queries: Ints
    found: int
