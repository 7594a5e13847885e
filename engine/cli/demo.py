"""Commands for a first run: demo and warmup."""

import math
import time
from typing import TYPE_CHECKING, Annotated

from typer import Option

import engine
from engine.cli.comparing import print_comparison, require_right
from engine.cli.terminal import duration, say
from engine.progress import reporting

if TYPE_CHECKING:
    import numpy as np

_SIDE = 8
_QUERIES = 500


def _patches(count: int) -> np.ndarray:
    """Squares of RGB pixels from distinct random places in the photographs that scikit-learn ships."""
    import numpy as np
    from sklearn.datasets import load_sample_images

    photographs = np.stack(load_sample_images().images)
    windows = np.lib.stride_tricks.sliding_window_view(photographs, (_SIDE, _SIDE), axis=(1, 2))
    places = windows.shape[:3]
    chosen = np.random.default_rng(0).choice(math.prod(places), count, replace=False)
    rows: np.ndarray = windows[np.unravel_index(chosen, places)].reshape(count, -1)
    return rows


def demo(
    rows: Annotated[
        int, Option(min=100, max=500_000, metavar="N", help="How many patches to index.")
    ] = 200_000,
) -> None:
    """Index patches of two photographs, query them, and compare with a full scan."""
    say(f"Indexing {rows:,} patches of {_SIDE} × {_SIDE} pixels from scikit-learn's two photographs")
    patches = _patches(_QUERIES + rows)
    table = engine.compare(
        patches[_QUERIES:], patches[:_QUERIES], batch=[True, False], sample=rows, progress=True
    )
    require_right(table)
    print_comparison(table)
    print(f"All {_QUERIES} answers match brute force. For your own rows, run: nearpage compare FILE")


def warmup() -> None:
    """Compile every kernel now, so that no later command has to."""
    started = time.perf_counter()
    with reporting(True) as report:
        if report:
            report("compiling", 0, None)
        engine.warmup()
    say(f"The kernels are ready, after {duration(time.perf_counter() - started)}")
