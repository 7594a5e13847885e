"""nearpage: exact nearest-neighbour and radius search on data larger than memory.

index = engine.build("rows.idx", vectors)
distances, ids = index.search(queries, k=10)
"""

import importlib
from typing import TYPE_CHECKING, Any

from engine.errors import (
    ClosedIndexError,
    CorruptIndexError,
    EngineError,
    FormatVersionError,
    IndexBusyError,
    InvalidInputError,
    MissingExtraError,
    NotAnIndexError,
    ReadOnlyIndexError,
    ResultTooLargeError,
)
from engine.settings import METRICS

if TYPE_CHECKING:
    from engine.building import build, create
    from engine.comparing.trials import compare
    from engine.ctree.harp import HARP
    from engine.index import Index
    from engine.jobs.clustering import Duplicates
    from engine.opening import open, verify
    from engine.results import GraphResult, RadiusResult, SearchResult
    from engine.vptree.spectral import LandmarkSpectralClustering
    from engine.warming import warmup

__version__ = "0.1.0"

# Imported on first use: `nearpage --help` needs no Numba, and a query no scikit-learn.
_HOMES = {
    "build": "building",
    "create": "building",
    "compare": "comparing.trials",
    "open": "opening",
    "verify": "opening",
    "warmup": "warming",
    "Index": "index",
    "SearchResult": "results",
    "RadiusResult": "results",
    "GraphResult": "results",
    "Duplicates": "jobs.clustering",
    "HARP": "ctree.harp",
    "LandmarkSpectralClustering": "vptree.spectral",
}

__all__ = [
    "HARP",
    "METRICS",
    "ClosedIndexError",
    "CorruptIndexError",
    "Duplicates",
    "EngineError",
    "FormatVersionError",
    "GraphResult",
    "Index",
    "IndexBusyError",
    "InvalidInputError",
    "LandmarkSpectralClustering",
    "MissingExtraError",
    "NotAnIndexError",
    "RadiusResult",
    "ReadOnlyIndexError",
    "ResultTooLargeError",
    "SearchResult",
    "build",
    "compare",
    "create",
    "open",
    "verify",
    "warmup",
]


def __getattr__(name: str) -> Any:
    if name in ("sklearn", "distributed", "langchain"):
        return importlib.import_module(f"engine.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"engine.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
