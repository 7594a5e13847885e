"""Bit sketches: packed rows in tiles, as `engine/kernels/bits.py` reads them.

Sparse rows are *folded*: byte j goes by exclusive or into byte j mod `tile_bytes`. No more bits differ
between two folded rows than did before.
"""

import numpy as np

from engine.kernels.bits import FIRST_WORD, OFFSET, SLOPE, ones_in
from engine.kernels.compiler import inline
from engine.kernels.scalars import lesser
from engine.kernels.spans import Doubles, Ints, as_bytes, as_floats, subspan
from engine.settings import METRIC_CODES
from engine.sketch.model import Shape

_JACCARD = METRIC_CODES.index("jaccard")
# With this many bits for each one of a usual row, few enough cancel that folding saves more than it costs.
_BITS_PER_ONE, _LEAST_FOLDED_BYTES = 12, 32
_ROUNDED_UP = 1 + 2.0**-20  # Beyond what float32 loses in a tile's test.


def folded_bytes(sample: np.ndarray) -> int:
    ones = np.bitwise_count(sample[:1024]).sum(axis=1).mean()
    return 4 * -(-min(max(int(ones * _BITS_PER_ONE / 8), _LEAST_FOLDED_BYTES), sample.shape[1]) // 4)


def write_bit_words(rows: np.ndarray, words: np.ndarray) -> None:
    """Into zeros: each row's count of ones, and then the row, folded."""
    words[:, 0], folded = np.bitwise_count(rows).sum(axis=1), words.view(np.uint8)[:, 4:]
    for start in range(0, rows.shape[1], folded.shape[1]):
        piece = rows[:, start : start + folded.shape[1]]
        folded[:, : piece.shape[1]] ^= piece


@inline
def write_bit_probe(shape: Shape, values: Doubles, probe: Ints) -> float:
    """Returns the query's count of ones."""
    width = shape.tile_bytes
    folded = as_bytes(subspan(probe, FIRST_WORD, width >> 2))
    for start in range(0, shape.columns, width):
        for j in range(width if start == 0 else lesser(width, shape.columns - start)):
            folded[j] = int(values[start + j]) ^ (folded[j] if start else 0)
    return ones_in(values)


@inline
def set_bit_limit(shape: Shape, probe: Ints, ones: float, limit: float) -> None:
    """Between rows of a and b ones, a Jaccard distance t means that (a + b) t / (2 − t) bits differ."""
    terms = as_floats(probe)
    terms[OFFSET], terms[SLOPE] = limit, 0.0
    if shape.metric == _JACCARD:
        slope = _ROUNDED_UP * lesser(limit, 1.0) / (2.0 - lesser(limit, 1.0))
        terms[OFFSET], terms[SLOPE] = slope * ones, slope
