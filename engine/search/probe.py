"""A query as a segment's nodes and sketches see it."""

from engine.kernels.compiler import inline
from engine.kernels.lanes import LANES
from engine.kernels.spans import Doubles, Floats, Ints, subspan
from engine.kernels.structs import Struct
from engine.segment.pages import SegmentView
from engine.sketch.bits import set_bit_limit, write_bit_probe
from engine.sketch.model import BITS, Model
from engine.sketch.plane_bounds import MEMBER, NO_ORIGIN, ORIGIN, ROWS_SCANNED, set_reach
from engine.sketch.space import Point, write_plane_point, write_tree_point


class Probe(Struct):
    point: Floats
    codes: Ints
    """For planes or for tiles of bits."""
    plane_point: Floats
    room: Floats
    """For that."""
    ones: float
    """Of a query of bits."""


@inline
def write_probe(probe: Probe, model: Model, point: Point, values: Doubles, member: int) -> None:
    """Planes code it later, from the origin of the run that they scan."""
    shape = model.shape
    write_tree_point(shape, point, probe.point)
    if shape.planes:
        probe.plane_point = subspan(probe.room, 0, shape.plane_axes + LANES)
        write_plane_point(model, point, probe.plane_point)
        probe.codes[ORIGIN], probe.codes[MEMBER], probe.codes[ROWS_SCANNED] = NO_ORIGIN, member, 0
    elif shape.sketch == BITS:
        probe.ones = write_bit_probe(shape, values, probe.codes)


@inline
def set_threshold(probe: Probe, segment: SegmentView, reach: float, limit: float, boldness: float) -> None:
    """Let rows survive their sketches only if they may be within the reach, or for bits the limit."""
    if segment.model.shape.sketch == BITS:
        set_bit_limit(segment.model.shape, probe.codes, probe.ones, limit)
    elif len(segment.planes) and probe.codes[ORIGIN] != NO_ORIGIN:
        set_reach(segment.planes, probe.codes, reach, boldness)
