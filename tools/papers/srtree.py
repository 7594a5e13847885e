"""The SR-tree (Katayama and Satoh, 1997): built by insertion, bounded by spheres and boxes together.

Insertion looks only at centroids, so the spheres and boxes are computed once, at the end. The tree
is the same as if they had been kept up to date.

An *item* is a row (numbers below the row count) or a page (the rest). Rows are at level 0, leaves at 1.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tools.papers.compiled import compiled, squared_distance
from tools.papers.data import Floats, Integers, Rows
from tools.papers.results import Neighbours

LEAST_FILL = 0.4
REINSERTED = 0.3
# Bounds are rounded; shrinking them by this share keeps ties from being pruned.
SLACK = 1e-12


class Tree(NamedTuple):
    """`centres`, `weights` (rows beneath) and `levels` are by item; the other arrays by page."""

    rows: int
    leaf_capacity: int
    node_capacity: int
    centres: Floats
    weights: Integers
    levels: Integers
    parents: Integers
    sizes: Integers
    children: NDArray[np.int32]
    root_and_count: Integers


class Bounds(NamedTuple):
    """By page. Each sphere lies around the page's centroid."""

    radii: Floats
    lows: Floats
    highs: Floats


class SRTree:
    """An SR-tree whose leaves hold M // S rows, as the engine's do, and whose nodes take one block."""

    def __init__(self, rows: Rows, block_size: int) -> None:
        count, dimensions = rows.shape
        leaf_capacity = block_size // (dimensions * rows.itemsize)
        # A centroid and two corners; a radius, a row count and a pointer.
        node_capacity = block_size // (3 * dimensions * rows.itemsize + 12)
        if node_capacity < 4:
            raise ValueError(f"A block of {block_size} bytes holds under four entries: use a larger one.")
        # Reinsertion leaves a page 70% full, so none but the root falls below the least fill.
        pages = 2 * (count // int(np.ceil(LEAST_FILL * leaf_capacity))) + 2
        centres, weights = np.zeros((count + pages, dimensions)), np.zeros(count + pages, np.int64)
        centres[:count], weights[:count] = rows, 1
        self.tree = Tree(
            count,
            leaf_capacity,
            node_capacity,
            centres,
            weights,
            levels=np.zeros(count + pages, np.int64),
            parents=np.full(pages, -1),
            sizes=np.zeros(pages, np.int64),
            children=np.zeros((pages, leaf_capacity + 1), np.int32),
            root_and_count=np.zeros(2, np.int64),
        )
        _insert_all(self.tree)
        self.bounds = self._bound_pages()

    def search(self, queries: Rows, count: int) -> Neighbours:
        """Best-first search, which reads the fewest pages that these bounds allow."""
        ids = np.full((len(queries), count), -1)
        reads = [
            _search(self.tree, self.bounds, query, found)
            for query, found in zip(queries.astype(np.float64), ids, strict=True)
        ]
        rows_read, pages = np.array(reads).T
        return Neighbours(ids, 100 * rows_read / self.tree.rows, pages)

    def _bound_pages(self) -> Bounds:
        tree = self.tree
        pages = int(tree.root_and_count[1])
        bounds = Bounds(np.zeros(pages), *np.zeros((2, pages, tree.centres.shape[1])))
        for page in np.argsort(tree.levels[tree.rows :][:pages]):
            items, centre = tree.children[page, : tree.sizes[page]], tree.centres[tree.rows + page]
            reach = np.linalg.norm(tree.centres[items] - centre, axis=1)
            if tree.levels[tree.rows + page] == 1:
                lows = highs = tree.centres[items]
            else:
                lows, highs = bounds.lows[items - tree.rows], bounds.highs[items - tree.rows]
                reach += bounds.radii[items - tree.rows]
            corners = np.linalg.norm(np.maximum(centre - lows, highs - centre), axis=1)
            bounds.radii[page] = min(reach.max(), corners.max())
            bounds.lows[page], bounds.highs[page] = lows.min(axis=0), highs.max(axis=0)
        return bounds


@compiled
def _new_page(tree: Tree, level: int) -> int:
    page: int = tree.root_and_count[1]
    tree.root_and_count[1] += 1
    tree.levels[tree.rows + page] = level
    return page


@compiled
def _weigh(tree: Tree, page: int, item: int, sign: int) -> None:
    """Add the item to the centroids from `page` up to the root, or with sign −1 take it away."""
    centres, weight = tree.centres, sign * tree.weights[item]
    while page >= 0:
        holder = tree.rows + page
        tree.weights[holder] += weight
        share = weight / tree.weights[holder]
        for axis in range(centres.shape[1]):
            centres[holder, axis] += share * (centres[item, axis] - centres[holder, axis])
        page = tree.parents[page]


@compiled
def _attach(tree: Tree, page: int, item: int) -> None:
    tree.children[page, tree.sizes[page]] = item
    tree.sizes[page] += 1
    if item >= tree.rows:
        tree.parents[item - tree.rows] = page
    _weigh(tree, page, item, 1)


@compiled
def _keep_first(tree: Tree, page: int, ordered: NDArray[np.int32], count: int) -> None:
    """Leave only the first `count` of the page's items in it."""
    tree.children[page, :count] = ordered[:count]
    tree.sizes[page] = count
    for item in ordered[count:]:
        _weigh(tree, page, item, -1)


@compiled
def _choose_page(tree: Tree, item: int) -> int:
    """Descend toward the nearest centroid, to the level above the item's."""
    page: int = tree.root_and_count[0]
    while tree.levels[tree.rows + page] > tree.levels[item] + 1:
        least = np.inf
        for child in tree.children[page, : tree.sizes[page]]:
            distance = squared_distance(tree.centres[child], tree.centres[item])
            if distance < least:
                least, page = distance, child - tree.rows
    return page


@compiled
def _split(tree: Tree, page: int) -> int:
    """Cut the coordinate of most variance where the sides' variance is least. Return the parent."""
    items = tree.children[page, : tree.sizes[page]]
    centres = tree.centres[items]
    values = centres[:, np.argmax(np.array([centres[:, axis].var() for axis in range(centres.shape[1])]))]
    order = np.argsort(values)
    ordered, values = items[order], values[order]
    least = int(np.ceil(LEAST_FILL * (len(items) - 1)))
    cuts = range(least, len(items) - least + 1)
    cut = least + np.argmin(np.array([values[:cut].var() + values[cut:].var() for cut in cuts]))

    level = tree.levels[tree.rows + page]
    if page == tree.root_and_count[0]:
        tree.root_and_count[0] = _new_page(tree, level + 1)
        _attach(tree, tree.root_and_count[0], tree.rows + page)
    _keep_first(tree, page, ordered, int(cut))
    sibling = _new_page(tree, level)
    for item in ordered[cut:]:
        _attach(tree, sibling, item)
    parent: int = tree.parents[page]
    _attach(tree, parent, tree.rows + sibling)
    return parent


@compiled
def _evict_farthest(tree: Tree, page: int) -> NDArray[np.int32]:
    """Take out the items farthest from the centroid, and return them farthest first."""
    items, centre = tree.children[page, : tree.sizes[page]], tree.centres[tree.rows + page]
    ordered = items[np.argsort(np.array([squared_distance(tree.centres[item], centre) for item in items]))]
    kept = len(items) - int(REINSERTED * len(items))
    _keep_first(tree, page, ordered, kept)
    return ordered[kept:][::-1]


@compiled
def _insert_all(tree: Tree) -> None:
    """A full page reinserts, unless it already has for this row; then it splits."""
    _new_page(tree, 1)
    reinserted_for = np.full(len(tree.sizes), -1)
    for row in range(tree.rows):
        waiting = [row]
        while waiting:
            item = waiting.pop()
            page = _choose_page(tree, item)
            _attach(tree, page, item)
            capacity = tree.leaf_capacity if item < tree.rows else tree.node_capacity
            while tree.sizes[page] > capacity:
                if page != tree.root_and_count[0] and reinserted_for[page] != row:
                    reinserted_for[page] = row
                    waiting.extend([int(evicted) for evicted in _evict_farthest(tree, page).astype(np.int64)])
                else:
                    page, capacity = _split(tree, page), tree.node_capacity


@compiled
def _lower_bound(tree: Tree, bounds: Bounds, page: int, query: Floats) -> float:
    """The larger of the distances to the sphere and to the box."""
    to_box = 0.0
    for axis in range(len(query)):
        to_box += max(bounds.lows[page, axis] - query[axis], query[axis] - bounds.highs[page, axis], 0.0) ** 2
    to_centre = np.sqrt(squared_distance(tree.centres[tree.rows + page], query))
    return float(max(to_centre * (1 - SLACK) - bounds.radii[page], np.sqrt(to_box) * (1 - SLACK)))


@compiled
def _search(tree: Tree, bounds: Bounds, query: Floats, ids: Integers) -> tuple[int, int]:
    """Fill `ids`, nearest first. Return the rows and the pages read."""
    frontier = [(0.0, np.int64(tree.root_and_count[0]))]
    # Negated, so that the worst answer is on top.
    answers = [(-np.inf, np.int64(1))] * len(ids)
    rows_read = pages_read = 0
    while frontier and frontier[0][0] <= -answers[0][0]:
        page = heapq.heappop(frontier)[1]
        pages_read += 1
        for item in tree.children[page, : tree.sizes[page]]:
            if item < tree.rows:
                rows_read += 1
                answer = (-np.sqrt(squared_distance(tree.centres[item], query)), -np.int64(item))
                if answer > answers[0]:
                    heapq.heapreplace(answers, answer)
            else:
                child = item - tree.rows
                heapq.heappush(frontier, (_lower_bound(tree, bounds, child, query), child))
    for rank in range(len(ids) - 1, -1, -1):
        ids[rank] = -heapq.heappop(answers)[1]
    return rows_read, pages_read
