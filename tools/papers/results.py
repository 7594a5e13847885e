"""What a method answers, and what the experiments keep of it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tools.papers.data import Floats, Integers

# One measured point, as plain values for JSON: a method, its setting and its figures.
Record = dict[str, str | float]


class Neighbours(NamedTuple):
    """Per query: the ids found, padded with −1, and what was read to find them."""

    ids: Integers
    retrieval_percentage: Floats
    pages: Integers


def true_positive_rate(found: Iterable[Integers], truth: list[Integers]) -> float:
    """True answers found / true answers, over all the queries."""
    right = sum(len(np.intersect1d(ids, true)) for ids, true in zip(found, truth, strict=True))
    total = sum(map(len, truth))
    return right / total if total else 1.0
