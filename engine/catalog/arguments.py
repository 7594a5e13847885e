"""Ids and keys that a user names, as arrays."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.arrays import IntArray
from engine.errors import InvalidInputError

if TYPE_CHECKING:
    import pyarrow as pa


def as_ids(values: Any, argument: str = "ids") -> IntArray:
    """One id or any flat collection of them. Booleans and floats are refused, not guessed at."""
    if isinstance(values, Set | Iterator):
        values = list(values)
    if hasattr(values, "compressed") and np.ma.is_masked(values):
        raise InvalidInputError(f"{argument} has masked entries. Pass {argument}.compressed().")
    try:
        array = np.atleast_1d(np.asarray(values))
    except ValueError as error:
        raise InvalidInputError(f"{argument} must be a flat list of integer ids.") from error
    if not array.size:
        return np.empty(0, np.int64)
    if array.dtype.kind == "b":
        raise InvalidInputError(f"{argument} takes ids, not a mask of booleans. Pass np.flatnonzero(mask).")
    if array.dtype.kind in "US":
        raise InvalidInputError(f"{argument} takes integer ids, not text. Look keys up with ids_of(keys).")
    if array.dtype.kind not in "iu" or (array.dtype.kind == "u" and array.max() > np.iinfo(np.int64).max):
        raise InvalidInputError(f"{argument} must be integers that fit in int64, not {array.dtype} values.")
    if array.ndim != 1:
        raise InvalidInputError(f"{argument} must be flat, but has shape {array.shape}. Pass ids.ravel().")
    return np.array(array, np.int64)


def as_keys(values: Any) -> pa.Array:
    """One key or any flat collection of them."""
    import pyarrow as pa

    from engine.attributes.types import stored_type

    try:
        keys = (
            values
            if isinstance(values, pa.Array)
            else pa.array([values] if isinstance(values, str) else values)
        )
    except (pa.ArrowException, TypeError, UnicodeError) as error:
        raise InvalidInputError(f"keys must be a flat list of strings ({error}).") from error
    if isinstance(keys, pa.ChunkedArray):
        keys = keys.combine_chunks()
    if not len(keys):
        return pa.nulls(0, pa.string())
    if keys.null_count or stored_type(keys.type) != pa.string():
        raise InvalidInputError("keys must be strings, with none missing.")
    return keys.cast(pa.string())
