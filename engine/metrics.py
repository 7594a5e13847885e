"""What each metric asks of its rows. The distances themselves are in `engine.kernels.distances`."""

import numpy as np

from engine.errors import InvalidInputError
from engine.settings import MAX_LATITUDE, MAX_LONGITUDE

_CHECKED_METRICS = ("cosine", "haversine", "hamming")
"""Those that cannot measure every finite row."""


def check_layout(metric: str, dimensions: int, dtype: np.dtype) -> None:
    """Refuse a shape or type of row that the metric has no meaning for."""
    if metric == "haversine" and dimensions != 2:
        raise InvalidInputError(
            f"haversine needs two columns, latitude then longitude in degrees; the rows have {dimensions}"
        )
    if metric == "hamming" and dtype != np.uint8:
        raise InvalidInputError(
            f"hamming needs bits packed into uint8, not {dtype}: use numpy.packbits(rows, axis=1), "
            'or dtype="uint8" if they are packed already'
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
