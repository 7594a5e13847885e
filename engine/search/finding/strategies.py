"""The order in which a search takes a node's entries. Order changes the cost, never the answer.

MDS, ADS and ODS are the CTree paper's, and go depth first.
"""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, Lanes, lane, load, maximum, multiply_add, only, splat, square_root
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Floats
from engine.trees.nodes import (
    END,
    LINK,
    MEAN_FOURTH,
    MEAN_SQUARE,
    RADIUS,
    START,
    NodeShape,
    entry_of,
    spreads_of,
)

STRATEGIES = ("auto", "best-first", "mds", "ads", "ods")
AUTO, BEST_FIRST, MDS, ADS, ODS = range(len(STRATEGIES))
LIKELIEST_FIRST = len(STRATEGIES)
"""Best first by the distance to each centre, which finds near rows sooner than a lower bound does."""

# What its rows' mean square and its squared lower bound add to an entry's squared distance from the centre.
# A wide subtree is likely to hold a near run, but a wide run's rows lie farther than its centre.
_SUBTREE_SPREAD, _RUN_SPREAD, _BOUND_WEIGHT = -0.45, 0.2, 1.5


@inline
def _normal_quantile(chance: float) -> float:
    """Tukey's lambda approximation, which is good enough for an order."""
    quantile: float = 4.91 * (chance**0.14 - (1.0 - chance) ** 0.14)
    return quantile


@kernel
def expected_distances(shape: NodeShape, node: Floats, centre_distances: Lanes, wanted: int) -> Lanes:
    """ODS: the distance to each entry's `wanted`-th nearest row, from the moments of their distances."""
    spreads = spreads_of(shape, node)
    expected = load(spreads, RADIUS)
    for slot in range(LANES):
        rows = entry_of(node, slot)[END] - entry_of(node, slot)[START]
        if rows > 0:
            centre, radius = lane(centre_distances, slot), spreads[RADIUS + slot]
            mean = spreads[MEAN_SQUARE + slot]
            variance = greater(spreads[MEAN_FOURTH + slot] - mean * mean, 0.0)
            deviation = (4.0 * centre * centre * mean / shape.axes + variance) ** 0.5
            # The cube root is nearly normal (Wilson and Hilferty); the square itself would go negative.
            square = centre * centre + mean
            spread = deviation / greater(3.0 * square, 1e-30)
            root = 1.0 - spread * spread + _normal_quantile(lesser(wanted, rows) / (rows + 1)) * spread
            square *= root * root * root
            clipped = lesser(greater(greater(square, 0.0) ** 0.5, centre - radius), centre + radius)
            expected = only(splat(clipped), 1 << slot, expected)
    return expected


@kernel
def likely_distances(shape: NodeShape, node: Floats, centre_distances: Lanes, bounds: Lanes) -> Lanes:
    """A guess at how near each entry's nearest rows are."""
    subtrees = 0
    for slot in range(LANES):
        subtrees |= (entry_of(node, slot)[LINK] >= 0) << slot
    shift = load(spreads_of(shape, node), MEAN_SQUARE) * only(
        splat(_SUBTREE_SPREAD), subtrees, splat(_RUN_SPREAD)
    )
    shift = multiply_add(bounds * splat(_BOUND_WEIGHT), bounds, shift)
    return square_root(maximum(centre_distances * centre_distances + shift, splat(0.0)))
