"""The metrics, a class each. `interface.py` says what one fills in, and `dispatch.py` calls its kernels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.metrics import angles, bits, euclidean, function, mahalanobis, minkowski, standardized  # noqa: F401
from engine.metrics.interface import BY_NAME as BY_NAME
from engine.metrics.interface import Metric as Metric
from engine.metrics.interface import numbers_in
from engine.settings import METRIC_CODES, METRICS, Settings

BY_CODE = tuple(BY_NAME[name] for name in METRIC_CODES)

_NAMES_IN_FILES = {"angular": "cosine", "l2": "euclidean", "l1": "manhattan"}
_NAMES_IN_FILES |= dict.fromkeys(("dot", "ip"), "inner_product")


def metric_of(settings: Settings) -> Metric:
    return BY_NAME[settings.metric].variant(settings)(settings)


def usual_name(name: Any) -> Any:
    return "jaccard" if isinstance(name, str) and name == "tanimoto" else name


def packs_bits(name: Any) -> bool:
    """False for anything that is not a metric's name."""
    return isinstance(name, str) and BY_NAME.get(usual_name(name), Metric).PACKS_BITS


def stated_metric(word: str | None) -> str:
    """The metric for an input that names its distance with this word, or with none."""
    metric: str = "euclidean" if word is None else _NAMES_IN_FILES.get(word.lower(), usual_name(word.lower()))
    if metric not in METRICS:
        raise InvalidInputError(
            f"The file says that its distance is {word!r}, which is none of {', '.join(METRICS)}. "
            "Choose one with metric= (--metric)."
        )
    return metric


def with_parameters(settings: Settings, scales: Any, parameters: Any) -> Settings:
    """The settings with a user's `scales` and `metric_params`, if their metric has a meaning for it all."""
    metric = BY_NAME[settings.metric](settings)
    metric.check_layout()
    if not isinstance(parameters, Mapping | None):
        raise InvalidInputError(f"metric_params must be a dict, not {parameters!r}")
    for name in (parameters or {}).keys() - {metric.PARAMETER}:
        takes = f"only {metric.PARAMETER!r}" if metric.PARAMETER else "none"
        raise InvalidInputError(f"metric_params has {name!r}, but {settings.metric} takes {takes}")
    values = metric.checked_parameter((parameters or {}).get(metric.PARAMETER))
    kept = None if values is None else {str(metric.PARAMETER): values.astype("<f8").tobytes()}
    return replace(settings, metric_params=kept, scales=_checked_scales(scales, settings))


def _checked_scales(scales: Any, settings: Settings) -> tuple[float, ...] | None:
    if scales is None:
        return None
    if settings.metric != "seuclidean":
        raise InvalidInputError(f'scales go with metric="seuclidean", not {settings.metric!r}')
    values, count = numbers_in(scales), settings.dimensions
    if values.shape != (count,) or not (np.isfinite(values) & (values > 0)).all():
        raise InvalidInputError(f"scales must be {count} finite numbers above 0, one for each column")
    return tuple(values.tolist())


def parameters_of(settings: Settings, order: Any = None) -> dict[str, Any]:
    """`metric_params` as plain values that `build` takes. `order` rearranges the columns."""
    axes, found = BY_NAME[settings.metric].PARAMETER_AXES, {}
    for name, content in (settings.metric_params or {}).items():
        values = np.frombuffer(content, "<f8").reshape([settings.dimensions] * axes)
        found[name] = (values if order is None or not axes else values[np.ix_(*[order] * axes)]).tolist()
    return found


def check_rows(vectors: np.ndarray, metric: str, row_numbers: np.ndarray | None = None) -> None:
    """Refuse the first row that the metric cannot measure. Queries, having no `row_numbers`, count from 0."""

    def refuse(bad: Any, complaint: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            name = f"query row {row}" if row_numbers is None else f"row {row_numbers[row]}"
            raise InvalidInputError(f"{name} {complaint.format(*vectors[row, :2])}")

    BY_NAME[metric].check_rows(vectors, refuse)
