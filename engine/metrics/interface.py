"""What a metric fills in. Everything else is written once, against this.

A metric is a distance, and an *embedding* of rows in a normed space such that rows within a distance t of
each other are within `length(t)` there. Trees and sketches see only the embedding.

To add one, subclass `Metric` in this package and append its name to `settings.METRIC_CODES`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from engine.kernels.compiler import inline
from engine.kernels.norms import L2
from engine.kernels.spans import Doubles
from engine.settings import Settings

if TYPE_CHECKING:
    from engine.sketch.model import Model, Shape
    from engine.sketch.space import Point

BY_NAME: dict[str, type["Metric"]] = {}

Refuse = Callable[[Any, str], None]
"""Takes a flag for each row, and a complaint, in which {0} and {1} stand for a row's first values."""


class Metric:
    """An instance has an index's settings, and watches the rows of one segment go by.

    The static methods that take a `Model` are kernels. Rows reach them as float64, padded with zeros.
    """

    NAME: ClassVar[str]
    PARAMETER: ClassVar[str | None] = None
    """Its key in `metric_params`."""
    PARAMETER_AXES: ClassVar[int] = 0
    """0 for a number, 1 for one for each column, 2 for a matrix."""
    NORM: ClassVar[int] = L2
    IS_ONE_SIDED: ClassVar[bool] = False
    """Whether rows that are near in the embedding may be far apart, so that no bound holds from above."""
    PACKS_BITS: ClassVar[bool] = False
    EMBEDS_QUERIES_APART: ClassVar[bool] = False
    LEAST_DISTANCE: ClassVar[float] = 0.0

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls):
            BY_NAME[cls.NAME] = cls

    def __init__(self, settings: Settings) -> None:
        self.settings, self.columns = settings, settings.dimensions
        self.rows, self.magnitude = 0, 0.0

    # What it accepts.

    @classmethod
    def variant(cls, settings: Settings) -> type["Metric"]:
        """The class that does the work, where that depends on the parameter."""
        return cls

    def check_layout(self) -> None:
        """Refuse settings that it has no meaning for."""

    def checked_parameter(self, value: Any) -> np.ndarray | None:
        """What a user gave, or None, as it is to be kept."""
        return None

    @staticmethod
    def check_rows(vectors: np.ndarray, refuse: Refuse) -> None:
        """Refuse the finite rows or queries that it cannot measure."""

    def check_added(self, vectors: np.ndarray, row_numbers: np.ndarray) -> None:
        """Refuse what else must not be stored."""

    # What it needs from every row.

    @property
    def is_settled(self) -> bool:
        """False if the first rows are still to fix a part of the settings."""
        return True

    def observe(self, vectors: np.ndarray) -> None:
        self.rows += len(vectors)
        self.magnitude = max(self.magnitude, float(vectors.max()), -float(vectors.min()))

    def settled(self) -> Settings:
        """The settings, with whatever the rows so far have fixed."""
        return self.settings

    # Its embedding.

    def dimensions(self) -> int:
        return self.columns

    @staticmethod
    def count_constants(shape: "Shape") -> int:
        return 0

    def constants(self) -> np.ndarray:
        """What its kernels find in `model.constants`, or the start of that."""
        return np.empty(0)

    def fit(self, shape: "Shape", sample: np.ndarray, ids: np.ndarray) -> None:
        """Suit the embedding to a sample of the observed rows."""

    def embedded_magnitude(self) -> float:
        """No coordinate of an observed row's embedding is larger."""
        return self.magnitude

    def curvature(self, scale: float) -> float:
        """For `Shape.curvature`."""
        return 0.0

    @staticmethod
    def rounding(shape: "Shape", centre: np.ndarray) -> float:
        """The length that its own rounding, and its embedding's, can amount to."""
        return 1e-320

    def self_distances(self, vectors: np.ndarray) -> np.ndarray:
        """No row is farther than this from itself."""
        return np.zeros(len(vectors))

    # What only a function needs.

    @property
    def has_distances(self) -> bool:
        return True

    def require_distances(self) -> None:
        """Raise if this handle cannot compute any."""

    def check_constants(self, constants: np.ndarray) -> None:
        """Refuse a segment that was written under another metric."""

    def link(self, model: "Model") -> None:
        """Give a model what is never stored."""

    # Its kernels.

    @staticmethod
    @inline
    def prepare(model: "Model", query: Doubles) -> bool:
        """Do once, in place and without the constants, what each distance needs. False if there is none."""
        return True

    @staticmethod
    def distance(model: "Model", query: Doubles, row: Doubles, limit: float) -> float:
        """It may overwrite the row. If the distance is beyond the limit, any number beyond it will do."""
        raise NotImplementedError

    @staticmethod
    @inline
    def embed(model: "Model", values: Doubles, is_query: bool, point: "Point") -> None:
        """Write `point.centred`, which starts as the values. Add any rounding of its own to `point.slack`."""

    @staticmethod
    @inline
    def length(distance: float, product_unit: float) -> float:
        return distance


def numbers_in(value: Any) -> np.ndarray:
    """As float64. What is not numbers becomes a lone NaN, which fails every check."""
    try:
        values = np.asarray(value)
    except ValueError:  # ragged
        return np.array(np.nan)
    return values.astype(np.float64) if values.dtype.kind in "fiu" else np.array(np.nan)


def parameter_in(settings: Settings) -> np.ndarray:
    """The values of the metric's parameter, flat."""
    (values,) = (settings.metric_params or {}).values()
    return np.frombuffer(values, "<f8")
