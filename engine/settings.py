"""What is fixed when an index is built, and shared by all of its segments."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.metrics.compiling import Function

FORMAT_VERSION = 2

STORED_TYPES = ("float64", "float32", "float16", "int8", "uint8")
TREES = ("ctree", "vptree")
CLUSTERINGS = ("auto", "harp", "spectral", "kmeans", "none")
METRIC_CODES = (
    "euclidean",
    "sqeuclidean",
    "manhattan",
    "chebyshev",
    "seuclidean",
    "cosine",
    "inner_product",
    "haversine",
    "hamming",
    "jaccard",
    "minkowski",
    "correlation",
    "mahalanobis",
    "periodic",
    "function",
)
"""In the order of their codes in a segment's header. `engine/metrics/` has a class for each."""
METRICS = tuple(name for name in METRIC_CODES if name not in ("periodic", "function"))

PLACES_PER_PART = 1 << 32
"""A row's *place* is its position, plus this many for each part before its own in the snapshot."""

MAX_DIMENSIONS = 65_536
# Sums of squares of such values stay finite in float64, in any number of dimensions allowed.
MAX_MAGNITUDE = 1e150


@dataclass(frozen=True)
class Settings:
    """Plain values only, so that the catalog can keep them as JSON."""

    dimensions: int
    dtype: str
    block_size: int
    metric: str = "euclidean"
    tree: str = "ctree"
    clustering: str = "auto"
    sketches: bool = True
    seed: int = 0
    scales: tuple[float, ...] | None = None
    """Each column's deviation, for `seuclidean`. None until the first rows give them."""
    rounds: bool = False
    """Whether floats that are added are rounded to `dtype`, where they would otherwise be refused."""
    metric_params: dict[str, bytes] | None = None
    """Each as little-endian float64."""
    function: Function | None = field(default=None, compare=False)
    """The handle's own, if the metric is a function. It is never stored."""
