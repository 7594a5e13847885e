"""What the trees' clusterers share: each is fitted to a sample, and labels the rest in chunks."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import InvalidInputError

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]

FARTHEST = 1e6  # In ranges of the fitted sample. Keeps the squares of far-off rows finite.
CHUNK_VALUES = 1 << 20  # Labelled at once: 8 MB for each temporary.


def check_count(name: str, value: object, most: int) -> None:
    if not (isinstance(value, Integral) and 1 <= int(value) <= most):
        raise InvalidInputError(f"{name} is {value!r}: give a whole number from 1 to {most:,}.")


def sample_of(rows: NDArray[Any], most: int, random: np.random.RandomState) -> Floats:
    if len(rows) > most:
        rows = rows[np.sort(random.choice(len(rows), most, replace=False))]
    return rows.astype(np.float64)


def rescaled(rows: NDArray[Any], origin: Floats, unit: Floats | float) -> Floats:
    with np.errstate(over="ignore"):
        points: Floats = (rows - origin) / unit
    return np.clip(points, -FARTHEST, FARTHEST, out=points)
