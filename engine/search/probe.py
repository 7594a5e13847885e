"""A query as a segment's nodes and sketches see it."""

from engine.kernels.compiler import inline
from engine.kernels.spans import Doubles, Floats, Ints
from engine.kernels.structs import Struct
from engine.kernels.tiles import THRESHOLD
from engine.sketch.bits import set_bit_limit, write_bit_probe
from engine.sketch.model import BITS, PRINCIPAL, Model, Shape
from engine.sketch.principal import ProbeTerms, coarse_threshold, prepare_probe
from engine.sketch.space import Point, write_tree_point


class Probe(Struct):
    fine: Floats
    """What to add to a fine sketch's decoded head to get its gaps from the query's."""
    point: Floats
    codes: Ints
    """As `engine/kernels/tiles.py` reads them."""
    terms: ProbeTerms
    ones: float
    """Of a query of bits."""


@inline
def write_probe(probe: Probe, model: Model, point: Point, values: Doubles) -> None:
    shape = model.shape
    write_tree_point(shape, point, probe.point)
    if shape.sketch == PRINCIPAL:
        prepare_probe(model, point, probe.codes, probe.terms, probe.fine)
    elif shape.sketch == BITS:
        probe.ones = write_bit_probe(shape, values, probe.codes)


@inline
def set_threshold(probe: Probe, shape: Shape, reach: float, limit: float) -> None:
    """Let a tile's rows survive only if they may be within the reach, or for bits the limit."""
    if shape.sketch == PRINCIPAL:
        probe.codes[THRESHOLD] = coarse_threshold(shape, probe.terms, reach)
    elif shape.sketch == BITS:
        set_bit_limit(shape, probe.codes, probe.ones, limit)
