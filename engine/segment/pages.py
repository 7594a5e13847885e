"""Where a segment keeps each thing, for compiled code: every read is one request to the pager."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.scalars import lesser, quotient
from engine.kernels.spans import Bytes, Doubles, Floats, Ints, as_doubles, as_floats, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import announce, prefetch_bytes, read_in_bulk
from engine.pager.counter import Tally
from engine.pager.reading import read, read_page
from engine.pager.state import Cursor, PageFile, pages_under, refuse
from engine.segment.layout import Regions
from engine.sketch.model import NO_SKETCH, Model
from engine.trees.nodes import END, FIRST_RUN, LINK, RUN, START, NodeShape, is_sound

# Below this a subtree's sketches are read whole: one sequential read beats several rounds of pruning.
_WHOLE_SUBTREE_BYTES = 1 << 20
# Beyond this, the CPU's own prefetcher has caught up with a row.
_PREFETCHED_ROW_BYTES = 4096
ID_BYTES = 8


class SegmentView(Struct):
    """A segment as compiled code reads it. Each thread works on its own copy."""

    file: PageFile
    regions: Regions
    model: Model
    """Its arrays have their lengths, but no content before `read_model`."""
    nodes: NodeShape
    positions: int
    runs: int
    node_count: int
    root: int


@inline
def model_size(model: Model, is_whole: bool) -> int:
    """In bytes. Without the rotation and the sketches' codes, a model is its constants and its centre."""
    doubles = len(model.constants) + len(model.centre)
    if not is_whole:
        return 8 * doubles
    doubles += len(model.coarse_centre) + len(model.fine_lows)
    return 8 * doubles + 4 * (len(model.fine_steps) + len(model.rotation) + len(model.mixing))


@inline
def model_pages(segment: SegmentView, size: int) -> tuple[int, int]:
    """The first and the last, here and below."""
    return pages_under(segment.file, segment.regions.model * segment.file.block_size, size)


@inline
def _doubles(content: Bytes, count: int) -> tuple[Doubles, Bytes]:
    return as_doubles(subspan(content, 0, 8 * count)), subspan(content, 8 * count, len(content) - 8 * count)


@inline
def _floats(content: Bytes, count: int) -> tuple[Floats, Bytes]:
    return as_floats(subspan(content, 0, 4 * count)), subspan(content, 4 * count, len(content) - 4 * count)


@inline
def read_model(segment: SegmentView, tally: Tally, cursor: Cursor, size: int) -> None:
    """Lay the model's arrays over the first `model_size` bytes of its pages."""
    model = segment.model
    rest = read(segment.file, tally, cursor, segment.regions.model * segment.file.block_size, size)
    model.constants, rest = _doubles(rest, len(model.constants))
    model.centre, rest = _doubles(rest, len(model.centre))
    if len(rest):
        model.coarse_centre, rest = _doubles(rest, len(model.coarse_centre))
        model.fine_lows, rest = _doubles(rest, len(model.fine_lows))
        model.fine_steps, rest = _floats(rest, len(model.fine_steps))
        model.rotation, rest = _floats(rest, len(model.rotation))
        model.mixing, rest = _floats(rest, len(model.mixing))


@inline
def _node_offset(segment: SegmentView, number: int) -> int:
    return segment.regions.nodes * segment.file.block_size + number * 4 * segment.nodes.words


@inline
def node_pages(segment: SegmentView, number: int) -> tuple[int, int]:
    return pages_under(segment.file, _node_offset(segment, number), 4 * segment.nodes.words)


@inline
def read_node(segment: SegmentView, tally: Tally, cursor: Cursor, number: int) -> Floats:
    return as_floats(
        read(segment.file, tally, cursor, _node_offset(segment, number), 4 * segment.nodes.words)
    )


@kernel
def refuse_node(segment: SegmentView, number: int) -> None:
    refuse(segment.file, node_pages(segment, number)[0])


@inline
def check_entry(segment: SegmentView, number: int, entry: Ints) -> None:
    """Nothing checks an address later, so an entry that points outside the file is refused here."""
    if not is_sound(entry, segment.node_count, segment.positions, segment.runs, segment.model.shape.run_rows):
        refuse_node(segment, number)


@inline
def run_offset(segment: SegmentView, run: int) -> int:
    return segment.regions.runs * segment.file.block_size + run * segment.model.shape.run_bytes


@inline
def run_pages(segment: SegmentView, first_run: int, runs: int) -> tuple[int, int]:
    return pages_under(segment.file, run_offset(segment, first_run), runs * segment.model.shape.run_bytes)


@inline
def read_run(segment: SegmentView, tally: Tally, cursor: Cursor, run: int) -> Bytes:
    """Its sketches."""
    return read(segment.file, tally, cursor, run_offset(segment, run), segment.model.shape.run_bytes)


@kernel
def announce_entry(segment: SegmentView, entry: Ints, in_bulk: bool) -> None:
    """Ask the device for what visiting this entry will read first."""
    if entry[LINK] >= 0:
        first, last = node_pages(segment, entry[LINK])
        announce(segment.file, first, last)
    shape = segment.model.shape
    runs = quotient(entry[END] - entry[START] + shape.run_rows - 1, shape.run_rows)
    is_small = entry[LINK] >= 0 and runs * shape.run_bytes <= _WHOLE_SUBTREE_BYTES
    if entry[LINK] == RUN or (in_bulk and is_small):
        first, last = run_pages(segment, entry[FIRST_RUN], runs)
        if in_bulk:
            runs_end = segment.regions.ids if shape.sketch == NO_SKETCH else segment.regions.fine
            read_in_bulk(segment.file, first, last, segment.regions.runs, runs_end)
        announce(segment.file, first, last)


@inline
def fine_page(segment: SegmentView, position: int) -> int:
    return segment.regions.fine + quotient(position, segment.regions.fine_per_page)


@inline
def _place_in_fine_page(segment: SegmentView, position: int, page: int) -> int:
    before = (page - segment.regions.fine) * segment.regions.fine_per_page
    return (position - before) * segment.model.shape.fine_bytes


@inline
def read_fine_sketch(segment: SegmentView, tally: Tally, cursor: Cursor, position: int, page: int) -> Bytes:
    content = read_page(segment.file, tally, cursor, page)
    return subspan(content, _place_in_fine_page(segment, position, page), segment.model.shape.fine_bytes)


@inline
def expect_fine_sketch(segment: SegmentView, position: int) -> None:
    """Start bringing it from the device, or from memory."""
    page = fine_page(segment, position)
    offset = page * segment.file.block_size + _place_in_fine_page(segment, position, page)
    prefetch_bytes(segment.file, offset, segment.model.shape.fine_bytes)
    announce(segment.file, page, page)


@inline
def leaf_page(segment: SegmentView, position: int) -> int:
    return segment.regions.leaves + quotient(position, segment.regions.page_size)


@kernel
def expect_row(segment: SegmentView, position: int) -> None:
    """Start bringing a row from the device, or it and its id from memory."""
    file, regions, row_bytes = segment.file, segment.regions, segment.model.shape.row_bytes
    page = leaf_page(segment, position)
    announce(file, page, page)
    offset = page * file.block_size + (position - (page - regions.leaves) * regions.page_size) * row_bytes
    prefetch_bytes(file, offset, lesser(row_bytes, _PREFETCHED_ROW_BYTES))
    prefetch_bytes(file, regions.ids * file.block_size + ID_BYTES * position, 1)
