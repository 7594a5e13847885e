"""Picking a tree by its name or code, and calling it from compiled code.

A kernel here is one comparison and an inlined call, so one entry point serves every tree.
"""

from engine import ctree, vptree
from engine.errors import InvalidInputError
from engine.kernels.compiler import inline
from engine.kernels.lanes import LANES, Lanes
from engine.kernels.norms import float32_slack
from engine.kernels.points import Points
from engine.kernels.spans import Floats
from engine.settings import METRIC_CODES, TREES
from engine.sketch.model import Shape
from engine.trees.interface import Tree
from engine.trees.nodes import ENTRY_LINES, SPREAD_LINES, NodeShape, bounds_of, centres_of

BY_NAME: dict[str, Tree] = {"ctree": ctree, "vptree": vptree}
BY_CLUSTERING = {tree.CLUSTERING: tree for tree in BY_NAME.values()}

_CTREE, _FUNCTION = TREES.index("ctree"), METRIC_CODES.index("function")


def tree_for(metric: object) -> str:
    """For a caller who has no say in it."""
    return "vptree" if callable(metric) else "ctree"


def check_takes_function(tree: str) -> None:
    if BY_NAME[tree] is not vptree:
        raise InvalidInputError('A metric that is a function needs tree="vptree"')


def node_shape(tree: int, shape: Shape) -> NodeShape:
    """For the tree whose code is in a segment's header."""
    axes = shape.tree_axes
    if shape.metric == _FUNCTION:  # each axis is the distance to a vantage point, so boxes are its shells
        tree = _CTREE
    bound_lines = BY_NAME[TREES[tree]].bound_lines(axes)
    words = (ENTRY_LINES + bound_lines + SPREAD_LINES + axes) * LANES
    return NodeShape(
        tree=tree, norm=shape.norm, axes=axes, bound_lines=bound_lines, words=words, slack=float32_slack(axes)
    )


@inline
def rank(shape: NodeShape, node: Floats, cut: int, points: Points, start: int, end: int) -> int:
    if shape.tree == _CTREE:
        return ctree.rank(shape, bounds_of(shape, node), cut, points, start, end)
    return vptree.rank(shape, bounds_of(shape, node), cut, points, start, end)


@inline
def clear(shape: NodeShape, node: Floats) -> None:
    if shape.tree == _CTREE:
        ctree.clear(shape, bounds_of(shape, node), centres_of(shape, node))
    else:
        vptree.clear(shape, bounds_of(shape, node), centres_of(shape, node))


@inline
def stretch(shape: NodeShape, node: Floats, slot: int, points: Points, start: int, end: int) -> None:
    if shape.tree == _CTREE:
        ctree.stretch(shape, bounds_of(shape, node), slot, points, start, end)
    else:
        vptree.stretch(shape, bounds_of(shape, node), slot, points, start, end)


@inline
def lower_bounds(shape: NodeShape, node: Floats, point: Floats, runs_are_leaves: bool) -> Lanes:
    if shape.tree == _CTREE:
        return ctree.lower_bounds(shape, node, point, runs_are_leaves)
    return vptree.lower_bounds(shape, node, point, runs_are_leaves)
