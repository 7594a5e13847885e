"""Which numbers can be stored, and conversion between types without silent loss."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.settings import MAX_MAGNITUDE, STORED_TYPES

Place = Callable[[int], str]
"""Names a row of a chunk in a message: "row 7", or "row 7 (a.csv, line 9)"."""

STORED = frozenset(np.dtype(name) for name in STORED_TYPES)
FLOAT64 = np.dtype(np.float64)
QUERY_TYPES = frozenset({np.dtype(np.float32), FLOAT64})

# Every integer up to this is a float64.
EXACT_INTEGERS = 2**53
# BLAS wakes its threads for longer dot products.
_SHORT = 8192
_SAFE_SQUARES = MAX_MAGNITUDE**2 / 2
# NumPy's `isbuiltin` for a type that another library has registered.
_ADDED_TYPE = 2


def among(place: Place, kept: Array | None) -> Place:
    """Name the rows that are left when only those in `kept` are (None for all)."""
    return place if kept is None else lambda row: place(int(kept[row]))


def stored_type(requested: Any) -> np.dtype[Any]:
    """Check a `dtype=` argument."""
    try:
        dtype: np.dtype[Any] = np.dtype(requested)
    except TypeError, ValueError:
        dtype = np.dtype(object)
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if dtype not in STORED:
        raise InvalidInputError(f"dtype={requested!r} cannot be stored. Use {', '.join(STORED_TYPES)}.")
    return dtype


def widened(given: np.dtype[Any]) -> np.dtype[Any]:
    """float32 for the narrow types that libraries add to NumPy, such as bfloat16. Others stay."""
    return np.dtype(np.float32) if given.isbuiltin == _ADDED_TYPE and np.can_cast(given, "f4") else given


def from_tensor(data: Any) -> Any:
    """A PyTorch tensor as an array, wherever it lives and whatever it tracks. Anything else stays."""
    if not hasattr(data, "detach"):
        return data
    tensor = data.detach().cpu()
    return (tensor.float() if re.search("bfloat16|float8", str(tensor.dtype)) else tensor).numpy()


def surely_usable(values: Array) -> bool:
    """Whether a C-ordered array of a stored type is finite and in range. False calls for a closer look."""
    code = values.dtype.char
    if code in "bB":
        return True
    if code == "e":
        # NumPy's float16 arithmetic is slow. The exponent of NaN and infinity is all ones, with either sign.
        return bool(
            values.view(np.int16).max(initial=0) < 0x7C00 and values.view(np.uint16).max(initial=0) < 0xFC00
        )
    # A sum of squares takes one pass where min and max take two; NaN and infinity carry through it.
    if values.size <= _SHORT:
        return float(np.vdot(values, values)) < _SAFE_SQUARES
    flat = values.reshape(-1)
    rest = flat.size % _SHORT
    stretches = flat[rest:].reshape(-1, _SHORT)
    with np.errstate(all="ignore"):
        return surely_usable(flat[:rest]) and float(np.vecdot(stretches, stretches).max()) < _SAFE_SQUARES


def refuse_unusable(values: Array, place: Place, column: Callable[[int], str], advice: str) -> None:
    """Raise for the first value that is NaN, infinite or too large, if there is one."""
    bad = ~(np.abs(values) <= np.float64(MAX_MAGNITUDE))
    if not bad.any():
        return
    row, position = _first(bad)
    value, where = values[row, position], f"{place(row)}, {column(position)}"
    if np.isnan(value):
        raise InvalidInputError(f"A value is missing (NaN) in {where}. {advice}")
    if np.isinf(value):
        raise InvalidInputError(f"A value is infinite ({value}) in {where}. Correct or remove the row.")
    raise InvalidInputError(
        f"{value} in {where} is beyond the limit of ±{MAX_MAGNITUDE:g}. Rescale the data."
    )


def convert(values: Array, dtype: np.dtype[Any], exact: bool, place: Place) -> Array:
    """Return rows as a plain array of `dtype`. Only floats may round, and only unless `exact`.

    NaN and infinity are left for `refuse_unusable`.
    """
    with np.errstate(all="ignore"):
        result: Array = np.require(values, dtype, ["C", "A", "E"])
        if _always_fits(values, dtype):
            return result
        if dtype.kind == "f" and not exact:
            if surely_usable(result):
                return result
            changed = np.isinf(result)
        else:
            # The first test compares wide integers as floats, so it can miss what the second finds.
            changed = (result != values) | (result.astype(values.dtype) != values)
            if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
                changed |= result.astype(np.float64) >= float(np.iinfo(values.dtype).max)
        if not changed.any():
            return result
        changed &= np.isfinite(values)
    if changed.any():
        row, position = _first(changed)
        raise loss_error(values[row, position], dtype, place(row), np.isfinite(result[row, position]))
    return result


def loss_error(value: Any, dtype: np.dtype[Any], where: str, in_range: Any = True) -> InvalidInputError:
    """The error for a value that `dtype` cannot hold."""
    if dtype.kind != "f":
        limits = np.iinfo(dtype)
        advice = (
            f"It holds whole numbers from {limits.min} to {limits.max}: "
            f"round, clip and cast the rows with .astype('{dtype}'), or use a float type."
        )
    elif in_range:
        advice = f"To accept rounding, cast the rows first with .astype('{dtype}')."
    else:
        advice = "It is out of range: rescale the rows before you cast them, or use a wider type."
    return InvalidInputError(f"{dtype} cannot hold {value} in {where} exactly. {advice}")


def _always_fits(values: Array, dtype: np.dtype[Any]) -> bool:
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        # NumPy calls this cast safe, though it rounds.
        return dtype == FLOAT64 and (
            int(values.max(initial=0)) <= EXACT_INTEGERS and int(values.min(initial=0)) >= -EXACT_INTEGERS
        )
    return np.can_cast(values.dtype, dtype)


def _first(mask: Array) -> tuple[int, int]:
    return divmod(int(mask.argmax()), int(mask.shape[1]))
