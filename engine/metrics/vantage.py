"""What a sample tells of a function: whether it is a metric, and which rows make good vantage points."""

import math
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.metrics.compiling import Compiled

MOST_VANTAGE_POINTS = 64
TOLERANCE = 2.0**-20
"""By how much of their greatest distance a few rows may break an axiom: float32 sums stay within it."""

# Half of the candidates are drawn at random, and stand for queries. The others lie far from all before them.
_MOST_CANDIDATES, _LEAST_CANDIDATES, _MOST_SAMPLED = 192, 8, 2048
_USUAL_HITS = 10
_LEAST_VANTAGE_POINTS = 4  # The distances between them are what tells one function from another.


def _refuse(fault: str) -> InvalidInputError:
    return InvalidInputError(f"The function is no metric, so a search would miss rows: {fault}.")


def _check_distances(names: Any, rows: np.ndarray, table: np.ndarray) -> None:
    """`table` has the distances from some rows to the whole sample."""
    among, allowed = table[:, rows], TOLERANCE * table.max(axis=1)
    # Copies of one row give no size to judge its rounding by.
    if (is_apart := among.diagonal() > allowed).any() and table.max() > table.min():
        a = is_apart.argmax()
        raise _refuse(f"row {names[rows[a]]} is {among[a, a]} from itself")
    for a, b in np.argwhere(np.abs(among - among.T) > allowed)[:1]:
        raise _refuse(
            f"it is not symmetric, with {among[a, b]} from row {names[rows[a]]} to row {names[rows[b]]}, "
            f"and {among[b, a]} back"
        )
    for a, from_a in enumerate(table):
        through = among[a, :, None] + table
        for b, c in np.argwhere(from_a - allowed[a] > through)[:1]:
            first, middle, last = names[rows[a]], names[rows[b]], names[c]
            raise _refuse(
                f"it breaks the triangle inequality, with {from_a[c]} from row {first} to row {last}, "
                f"but only {through[b, c]} by way of row {middle}"
            )


def check_axioms(function: Compiled, rows: np.ndarray, names: Any) -> None:
    """On every pair and triple of a few rows."""
    numbers = np.arange(len(rows))
    _check_distances(names, numbers, function.between(rows, numbers[:, None], numbers))


def _candidates(function: Compiled, sample: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Their numbers in a shuffled sample, and their distances to all of it."""
    everyone, rows = np.arange(len(sample)), np.arange(count)
    table, nearest = np.empty((count, len(sample))), np.full(len(sample), np.inf)
    for at in range(count):
        if 2 * at >= count:
            rows[at] = nearest.argmax()
        table[at] = function.between(sample, rows[at], everyone)
        nearest = np.minimum(nearest, table[at])
    return rows, table


def choose_vantage_points(
    function: Compiled, sample: np.ndarray, ids: np.ndarray, rows: int
) -> tuple[np.ndarray, float]:
    """Their numbers in the sample, and the greatest distance seen.

    One after another, the candidate that rules out most of the rows that the queries would still have to
    measure, for as long as that saves a query more than the one call that it costs.
    """
    sample = sample[:_MOST_SAMPLED].astype(np.float64)
    count = min(max(math.isqrt(rows), _LEAST_CANDIDATES), _MOST_CANDIDATES, len(sample))
    candidates, table = _candidates(function, sample, count)
    _check_distances([f"with id {each}" for each in ids[: len(sample)]], candidates, table)
    queries = -(-count // 2)
    rank = min(math.ceil(_USUAL_HITS * len(sample) / rows), len(sample) - 1)
    radii = np.partition(table[:queries], rank, axis=1)[:, rank, None]
    spared = np.array([np.packbits(np.abs(each - each[:queries, None]) <= radii, axis=1) for each in table])
    spared[np.arange(queries), np.arange(queries)] = 255  # no real query is a vantage point
    left = np.packbits(table[:queries] > radii, axis=1)
    chosen: list[int] = []
    while len(chosen) < min(MOST_VANTAGE_POINTS, count):
        saved = np.bitwise_count(left & ~spared).sum(axis=(1, 2), dtype=np.int64)
        saved[chosen] = -1
        if len(chosen) >= _LEAST_VANTAGE_POINTS and saved.max() * rows <= queries * len(sample):
            break
        chosen.append(int(saved.argmax()))
        left &= spared[chosen[-1]]
    return candidates[chosen], float(table.max())
