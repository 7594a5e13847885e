"""What each metric asks of its rows. The distances themselves are in `engine.kernels.distances`."""

import warnings
from collections.abc import Iterable

import numpy as np

from engine.errors import InvalidInputError
from engine.formats import GuessWarning
from engine.settings import MAX_LATITUDE, MAX_LONGITUDE, METRICS

_CHECKED_METRICS = ("cosine", "haversine", "hamming")
"""Those that cannot measure every finite row."""
_OTHER_NAMES = {"angular": "cosine", "l2": "euclidean", "l1": "manhattan"}
_OTHER_NAMES |= dict.fromkeys(("dot", "ip"), "inner_product")
# A column that is constant over this many rows is so by nature, like an image's corner, not by chance.
_ROWS_FOR_A_CONSTANT = 32


def stated_metric(word: str | None) -> str:
    """The metric for an input that names its distance with this word, or with none."""
    metric = "euclidean" if word is None else _OTHER_NAMES.get(word.lower(), word.lower())
    if metric not in METRICS:
        raise InvalidInputError(
            f"The file says that its distance is {word!r}, which is none of {', '.join(METRICS)}. "
            "Choose one with metric= (--metric)."
        )
    return metric


def check_spread(chunks: Iterable[np.ndarray]) -> None:
    """Refuse to fix seuclidean's scales for ever from rows that are too few to show them."""
    rows, origin, varies = 0, None, np.zeros(1, bool)
    for vectors in filter(len, chunks):
        origin = vectors[0].copy() if origin is None else origin
        rows, varies = rows + len(vectors), varies | (vectors != origin).any(axis=0)
        if varies.all():
            return
    if not rows:
        return
    found = f"dimension {varies.argmin()} has one value in all {rows:,} row(s)"
    if rows < _ROWS_FOR_A_CONSTANT or not varies.any():
        raise InvalidInputError(
            f"seuclidean keeps the deviations of its first rows as scales, but {found}. "
            "Begin with more rows, or pass scales= (--scales) to build."
        )
    warnings.warn(f"For seuclidean, {found}, so its scale is 1. Set it with scales=.", GuessWarning, 2)


def check_layout(metric: str, dimensions: int, dtype: np.dtype) -> None:
    """Refuse a shape or type of row that the metric has no meaning for."""
    if metric == "haversine" and dimensions != 2:
        raise InvalidInputError(
            f"haversine needs two columns, latitude then longitude in degrees; the rows have {dimensions}"
        )
    if metric == "hamming" and dtype != np.uint8:
        raise InvalidInputError(
            f"hamming needs bits packed into unsigned integers, not {dtype}: use "
            'numpy.packbits(rows, axis=1), or dtype="uint8" if they are packed already'
        )


def check_rows(vectors: np.ndarray, metric: str, row_numbers: np.ndarray | None = None) -> None:
    """Refuse the first row that the metric cannot measure. Queries, having no `row_numbers`, count from 0."""

    if metric not in _CHECKED_METRICS:
        return

    def refuse(bad: np.ndarray, complaint: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            name = f"query row {row}" if row_numbers is None else f"row {row_numbers[row]}"
            raise InvalidInputError(f"{name} {complaint.format(*vectors[row, :2])}")

    if metric == "cosine":
        refuse(np.asarray(~vectors.any(axis=1)), "is a zero vector, which has no cosine distance: drop it")
    elif metric == "haversine":
        latitude, longitude = np.abs(vectors.astype(np.float64)).T
        refuse(
            latitude > MAX_LATITUDE,
            "has latitude {0}, outside -90 to 90: are the columns swapped? Give latitude, then longitude",
        )
        refuse(longitude > MAX_LONGITUDE, "has longitude {1}, outside -360 to 360: give degrees")
    elif metric == "hamming" and vectors.dtype != np.uint8:
        not_bytes = (vectors < 0) | (vectors > 255) | (vectors % 1 != 0)
        refuse(not_bytes.sum(axis=1) > 0, "is not bits packed into bytes: use numpy.packbits(rows, axis=1)")
