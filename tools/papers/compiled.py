"""What the baselines' compiled loops share."""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import NDArray


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with Numba, keeping the function's type for mypy."""
    # Sums may be reordered, so that they vectorize; infinities keep their meaning.
    options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "forceinline": True}
    return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))


@compiled
def squared_distance(left: NDArray[np.floating], right: NDArray[np.floating]) -> float:
    total = 0.0
    for axis in range(len(left)):
        total += (np.float64(left[axis]) - right[axis]) ** 2
    return total
