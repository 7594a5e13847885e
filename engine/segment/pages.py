"""Where a segment keeps each thing, for compiled code: every read is one request to the pager."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES
from engine.kernels.scalars import lesser, quotient
from engine.kernels.spans import Bytes, Doubles, Floats, Ints, as_doubles, as_floats, as_ints, subspan
from engine.kernels.structs import Struct
from engine.pager.ahead import announce, prefetch_bytes, prefetch_lines, read_in_bulk
from engine.pager.counter import Tally
from engine.pager.reading import read
from engine.pager.state import Cursor, PageFile, pages_under, refuse
from engine.segment.layout import Regions
from engine.sketch.model import PRINCIPAL, Model
from engine.sketch.planes import Plane, Planes
from engine.trees.nodes import END, ENTRY_LINES, FIRST_RUN, LINK, RUN, START, NodeShape, is_sound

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
    planes: Planes
    centre_planes: Planes
    origins: int


@inline
def model_size(model: Model, is_whole: bool) -> int:
    """In bytes. Without the rotation, a model is its constants and its centre."""
    doubles = len(model.constants) + len(model.centre)
    if not is_whole:
        return 8 * doubles
    return 8 * (doubles + len(model.retired)) + 4 * (len(model.rotation) + len(model.mixing))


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
        model.retired, rest = _doubles(rest, len(model.retired))
        model.mixing, rest = _floats(rest, len(model.mixing))
        model.rotation, rest = _floats(rest, len(model.rotation))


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


@inline
def expect_node(segment: SegmentView, number: int) -> None:
    """Start bringing its entries and bounds from memory, or the first of them."""
    size = lesser(4 * LANES * (ENTRY_LINES + segment.nodes.bound_lines), _PREFETCHED_ROW_BYTES)
    prefetch_lines(segment.file, _node_offset(segment, number), size)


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


@inline
def plane_pages(segment: SegmentView, plane: Plane, first_run: int, runs: int) -> tuple[int, int]:
    return pages_under(
        segment.file, plane.offset + 4 * first_run * plane.run_words, 4 * runs * plane.run_words
    )


@inline
def read_plane(segment: SegmentView, tally: Tally, cursor: Cursor, plane: Plane, run: int) -> Ints:
    return as_ints(
        read(segment.file, tally, cursor, plane.offset + 4 * run * plane.run_words, 4 * plane.run_words)
    )


@inline
def expect_group(segment: SegmentView, plane: Plane, run: int, group: int) -> None:
    """Start bringing a group of a later plane from memory."""
    prefetch_lines(
        segment.file,
        plane.offset + 4 * (run * plane.run_words + group * plane.group_words),
        4 * plane.group_words,
    )


@inline
def origin_pages(segment: SegmentView, number: int) -> tuple[int, int]:
    size = 4 * (segment.model.shape.plane_axes + LANES)
    return pages_under(
        segment.file, segment.regions.origins * segment.file.block_size + (number - 1) * size, size
    )


@inline
def read_origin(segment: SegmentView, tally: Tally, cursor: Cursor, number: int) -> Floats:
    """Origin 0 is empty."""
    size, start = (
        4 * (segment.model.shape.plane_axes + LANES),
        segment.regions.origins * segment.file.block_size,
    )
    if not number:
        return as_floats(subspan(cursor.room, 0, 0))
    return as_floats(read(segment.file, tally, cursor, start + (number - 1) * size, size))


@inline
def run_range_pages(segment: SegmentView, run: int) -> tuple[int, int]:
    return pages_under(segment.file, segment.regions.centres * segment.file.block_size + 4 * run, 8)


@inline
def read_run_range(segment: SegmentView, tally: Tally, cursor: Cursor, run: int) -> tuple[int, int]:
    """With planes: a run's first position, and its end."""
    offset = segment.regions.centres * segment.file.block_size + 4 * run
    starts = as_ints(read(segment.file, tally, cursor, offset, 8))
    start, end = starts[0], starts[1]
    if not (0 <= start < end <= segment.positions and end - start <= segment.model.shape.run_rows):
        refuse(segment.file, run_range_pages(segment, run)[0])
    return start, end


@inline
def first_pages_of(segment: SegmentView, first_run: int, runs: int) -> tuple[int, int]:
    """What scanning these runs reads first."""
    if len(segment.planes):
        return plane_pages(segment, segment.planes[0], first_run, runs)
    return run_pages(segment, first_run, runs)


@inline
def _announce_runs(file: PageFile, pages: tuple[int, int], region: tuple[int, int], in_bulk: bool) -> None:
    if in_bulk:
        read_in_bulk(file, pages[0], pages[1], region[0], region[1] + 1)
    announce(file, pages[0], pages[1])


@kernel
def announce_entry(segment: SegmentView, entry: Ints, in_bulk: bool) -> None:
    """Ask the device for what visiting this entry will read first."""
    file, shape, first_run = segment.file, segment.model.shape, entry[FIRST_RUN]
    if entry[LINK] >= 0:
        first, last = node_pages(segment, entry[LINK])
        announce(file, first, last)
    runs = lesser(
        quotient(entry[END] - entry[START] + shape.run_rows - 1, shape.run_rows), segment.runs - first_run
    )
    first, last = first_pages_of(segment, first_run, runs)
    is_small = entry[LINK] >= 0 and (last - first) * file.block_size <= _WHOLE_SUBTREE_BYTES
    if (entry[LINK] == RUN or (in_bulk and is_small)) and (shape.planes or shape.sketch != PRINCIPAL):
        _announce_runs(file, (first, last), first_pages_of(segment, 0, segment.runs), in_bulk)
        for number in range(1, shape.scanned_planes * file.reads_widely):
            plane = segment.planes[number]
            whole = plane_pages(segment, plane, 0, segment.runs)
            _announce_runs(file, plane_pages(segment, plane, first_run, runs), whole, in_bulk)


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
