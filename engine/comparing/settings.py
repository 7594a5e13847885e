"""Which settings a comparison varies, their combinations, and their values as a table shows them."""

import inspect
from contextlib import suppress
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from engine.arguments import parse_size
from engine.building import build
from engine.catalog.clusters import are_labels
from engine.comparing.rows import READING
from engine.errors import InvalidInputError
from engine.segment.clusters import GIVEN

SEARCHING = ("k", "strategy", "recall", "max_pages", "eps", "threads")
"""Those that `Index.search` takes."""
BUILDING = tuple(
    name
    for name in inspect.signature(build).parameters
    if name not in ("path", "vectors", "overwrite", "progress", *READING, *SEARCHING)
)
SIZES = ("block_size", "cache", "memory")

type Combination = dict[str, Any]


def is_varied(name: str, value: Any) -> bool:
    """One value of `clustering` or `scales` can itself be a list of numbers."""
    if name in ("clustering", "scales"):
        return isinstance(value, list | tuple) and not any(isinstance(each, Real) for each in value[:1])
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def combinations(settings: dict[str, Any]) -> list[Combination]:
    """The last setting changes fastest."""
    known = (*BUILDING, *SEARCHING, "cache", "batch")
    choices = []
    for name, value in settings.items():
        if name not in known:
            raise InvalidInputError(
                f"compare has no setting {name!r}. It takes {', '.join(known + READING)}."
            )
        values = list(value) if is_varied(name, value) else [value]
        if not values:
            raise InvalidInputError(f"{name} is an empty list. Give it a value, or leave it out.")
        choices.append([_plain(name, each) for each in values])
    return [dict(zip(settings, chosen, strict=True)) for chosen in product(*choices)]


def _plain(name: str, value: Any) -> Any:
    if name in SIZES and value is not None:
        with suppress(InvalidInputError):  # its own row will say why
            return parse_size(value, name)
    return value.item() if isinstance(value, np.generic) else value


def identity_of(combination: Combination, names: tuple[str, ...]) -> tuple[Any, ...]:
    """Equal for combinations that agree on these settings."""
    values = map(combination.get, names)
    return tuple(value if isinstance(value, str | Real | None) else id(value) for value in values)


def cell(name: str, value: Any) -> Any:
    """A setting's value as a number, a truth value, text or None."""
    if name == "clustering" and (value is None or are_labels(value)):
        return "none" if value is None else GIVEN
    if isinstance(value, str | Real | None):
        return value
    return getattr(value, "__name__", None) or " ".join(str(value).split())


def in_words(name: str, value: Any) -> str:
    """A cell, for people."""
    if value is None:
        return {"recall": "exact", "cache": "unbounded", "max_pages": "unbounded"}.get(name, "default")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name in SIZES and isinstance(value, int) and value > 0:
        units = {"GB": 10**9, "GiB": 1 << 30, "MB": 10**6, "MiB": 1 << 20, "KiB": 1 << 10, "kB": 1000, "B": 1}
        return next(f"{value // size:,} {unit}" for unit, size in units.items() if value % size == 0)
    return str(value)
