"""A query as a segment's nodes and sketches see it."""

from engine.kernels.compiler import inline
from engine.kernels.scalars import lesser
from engine.kernels.spans import Doubles, Floats, Ints, as_bytes, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import PROBE_HEADER, SHIFT, THRESHOLD
from engine.sketch.model import BITS, PRINCIPAL, Model, Shape
from engine.sketch.principal import ProbeTerms, coarse_threshold, prepare_probe
from engine.sketch.space import Point, write_tree_point

# More bits than any row has, and within a threshold's 32.
_ANY_BITS = 1e9


class Probe(Struct):
    fine: Floats
    """What to add to a fine sketch's decoded head to get its gaps from the query's."""
    point: Floats
    codes: Ints
    """As `engine/kernels/tiles.py` reads them."""
    terms: ProbeTerms


@inline
def write_probe(probe: Probe, model: Model, point: Point, values: Doubles) -> None:
    shape = model.shape
    write_tree_point(shape, point, probe.point)
    if shape.sketch == PRINCIPAL:
        prepare_probe(model, point, probe.codes, probe.terms, probe.fine)
    elif shape.sketch == BITS:
        probe.codes[SHIFT], packed = 0, as_bytes(subspan(probe.codes, PROBE_HEADER, shape.coarse_bytes >> 2))
        for j in range(shape.coarse_bytes):
            packed[j] = int(values[j])


@inline
def set_threshold(probe: Probe, shape: Shape, reach: float, limit: float) -> None:
    """Let a tile's rows survive only if they may be within the reach, or for Hamming the limit."""
    if shape.sketch == PRINCIPAL:
        probe.codes[THRESHOLD] = coarse_threshold(shape, probe.terms, reach)
    elif shape.sketch == BITS:
        probe.codes[THRESHOLD] = -int(lesser(limit, _ANY_BITS))
