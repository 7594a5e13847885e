"""Reading a node for a query."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes
from engine.kernels.scalars import quotient
from engine.kernels.spans import Floats, Ints, as_floats, part, prefetch
from engine.pager.reading import announce, pages_under, read_in_bulk, read_pages, refuse
from engine.search.runs import run_offset
from engine.search.state import NODE_PAGES, Query
from engine.segment.reader import SegmentView
from engine.sketch.model import NO_SKETCH
from engine.trees import dispatch, nodes
from engine.trees.nodes import END, ENTRY_LINES, FIRST_RUN, LINK, RUN, START

# Below this a subtree's sketches are read whole: one sequential read beats several rounds of pruning.
_WHOLE_SUBTREE_BYTES = 1 << 20


@inline
def _node_offset(segment: SegmentView, number: int) -> int:
    return segment.regions.nodes * segment.file.block_size + number * 4 * segment.nodes.words


@inline
def node_pages(segment: SegmentView, number: int) -> tuple[int, int]:
    """The first and the last."""
    return pages_under(segment.file, _node_offset(segment, number), 4 * segment.nodes.words)


@inline
def run_pages(segment: SegmentView, first_run: int, runs: int) -> tuple[int, int]:
    return pages_under(segment.file, run_offset(segment, first_run), runs * segment.model.shape.run_bytes)


@inline
def node_at(segment: SegmentView, number: int) -> Floats:
    return as_floats(part(segment.file.data, _node_offset(segment, number), 4 * segment.nodes.words))


@inline
def read_node(segment: SegmentView, query: Query, number: int) -> Floats:
    for line in range(ENTRY_LINES):  # needed just after the bounds, so fetched beside them
        prefetch(node_at(segment, number), line * LANES)
    first, last = node_pages(segment, number)
    query.counters[NODE_PAGES] += read_pages(segment.file, query.pages, first, last)
    return node_at(segment, number)


@kernel
def refuse_node(segment: SegmentView, number: int) -> None:
    refuse(segment.file, node_pages(segment, number)[0])


@inline
def check_entry(segment: SegmentView, number: int, entry: Ints) -> None:
    """Nothing checks an address later, so an entry that points outside the file is refused here."""
    run_rows = segment.model.shape.run_rows
    if not nodes.is_sound(entry, segment.node_count, segment.positions, segment.runs, run_rows):
        refuse_node(segment, number)


@inline
def centre_distances(segment: SegmentView, node: Floats, query: Query) -> Lanes:
    return nodes.centre_distances(segment.nodes, node, query.point)


@inline
def lower_bounds(segment: SegmentView, node: Floats, query: Query) -> Lanes:
    """For each entry: none of its rows is nearer than this."""
    return dispatch.lower_bounds(segment.nodes, node, query.point, segment.model.shape.sketch == NO_SKETCH)


@kernel
def announce_entry(segment: SegmentView, entry: Ints, in_bulk: bool) -> None:
    """Ask the device for what visiting this entry will read first."""
    if entry[LINK] >= 0:
        first, last = node_pages(segment, entry[LINK])
        announce(segment.file, first, last)
    shape = segment.model.shape
    runs = quotient(entry[END] - entry[START] + shape.run_rows - 1, shape.run_rows)
    if entry[LINK] == RUN or (
        in_bulk and entry[LINK] >= 0 and runs * shape.run_bytes <= _WHOLE_SUBTREE_BYTES
    ):
        first, last = run_pages(segment, entry[FIRST_RUN], runs)
        if in_bulk:
            runs_end = segment.regions.ids if shape.sketch == NO_SKETCH else segment.regions.fine
            read_in_bulk(segment.file, first, last, segment.regions.runs, runs_end)
        announce(segment.file, first, last)
