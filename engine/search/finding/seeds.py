"""The runs that a query has scanned in its descent, and that its sweep therefore skips."""

from engine.kernels.compiler import inline
from engine.kernels.lanes import LANES
from engine.kernels.spans import Ints, Longs
from engine.kernels.structs import Struct

# More runs than this hardly tighten the reach.
MOST_SEEDS = 128


class Seeds(Struct):
    runs: Ints
    """MOST_SEEDS for each member, as node × 16 + slot."""
    counts: Ints
    nodes: Longs
    """For each member, bit `node % 64` of each seed, to spare most nodes the look through them."""


@inline
def add_seed(seeds: Seeds, member: int, node: int, slot: int) -> bool:
    """False if there is no room for another."""
    seeds.runs[member * MOST_SEEDS + seeds.counts[member]] = node * LANES + slot
    seeds.counts[member] += 1
    seeds.nodes[member] |= 1 << (node & 63)
    return seeds.counts[member] < MOST_SEEDS


@inline
def seeded_slots(seeds: Seeds, member: int, node: int) -> int:
    """A bit for each entry of this node that is a seed."""
    slots = 0
    for index in range(seeds.counts[member] * (seeds.nodes[member] >> (node & 63) & 1)):
        seed = seeds.runs[member * MOST_SEEDS + index]
        slots |= (seed >> 4 == node) << (seed & 15)
    return slots
