"""The one rule for ids and the one for keys, whether rows are being stored or looked up."""

from collections.abc import Iterator, Set
from decimal import Decimal
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.values import EXACT_INTEGERS, Place, from_tensor

if TYPE_CHECKING:
    import pyarrow as pa

ROLES = ("ids", "keys", "attributes")
_LARGEST_ID = 2**63 - 1
ROW: Place = "row {}".format


def names_columns(role: str, given: Any, table: bool) -> bool:
    """Whether an argument chooses columns or gives values. Beside an array, a lone key is a value."""
    if role == "attributes":
        listed = isinstance(given, list | tuple | range) and all(isinstance(x, str | Integral) for x in given)
        return listed or isinstance(given, str)
    if table:
        return isinstance(given, str | Integral)
    return role == "ids" and isinstance(given, str)


def as_ids(given: Any, argument: str = "ids", place: Place = ROW) -> Array:
    """One id or a flat collection of them, as a new int64 array. Any whole number will do, such as 1.0."""
    given = list(given) if isinstance(given, Set | Iterator) else from_tensor(given)
    if hasattr(given, "compressed") and np.ma.is_masked(given):
        where = place(int(np.ma.getmaskarray(given).argmax()))
        raise InvalidInputError(f"The id in {where} is masked. Leave it out, with {argument}.compressed().")
    try:
        ids = np.array(given, ndmin=1)
    except ValueError:
        raise InvalidInputError(f"{argument} must be a flat list of whole numbers.") from None
    kind = ids.dtype.kind
    if not ids.size:
        return np.empty(0, np.int64)
    if ids.ndim != 1:
        raise InvalidInputError(f"{argument} must be flat, but has shape {ids.shape}. Pass ids.ravel().")
    if kind == "i" and isinstance(given, list | tuple) and {bool, np.bool_} & set(map(type, given)):
        kind = "b"
    if kind == "i":
        return ids.astype(np.int64, copy=False)
    if kind == "b":
        raise InvalidInputError(f"{argument} takes ids, not a mask of booleans. Pass np.flatnonzero(mask).")
    if kind not in "ufO":
        raise InvalidInputError(
            f"{argument} takes integers, not {'text' if kind in 'US' else ids.dtype}. "
            "For names, use keys= (--key-column), or look them up with ids_of(keys)."
        )
    if kind == "f" and isinstance(given, list | tuple) and (np.abs(ids) >= EXACT_INTEGERS).any():
        ids, kind = np.array(given, object), "O"  # NumPy rounds large integers that stand beside floats.
    if kind == "O":
        good = np.array([_is_whole(value) for value in ids])
    elif kind == "f":
        # Beyond this, a float may be the rounded form of another id.
        exact = min(EXACT_INTEGERS, 2 ** (np.finfo(ids.dtype).nmant + 1))
        good = (np.abs(ids) < exact) & (ids == np.floor(ids))
    else:
        good = ids <= _LARGEST_ID
    _refuse_first(~good, ids, place)
    return ids.astype(np.int64)


def new_ids(given: Any, place: Place = ROW) -> Array:
    """Ids for rows that are being stored. A negative one may be looked up, as padding is, but not given."""
    if isinstance(given, set | frozenset):
        raise InvalidInputError("Cannot read ids: a set has no order. Give a list, in the order of the rows.")
    ids = as_ids(given, "ids", place)
    _refuse_first(ids < 0, ids, place)
    return ids


def _is_whole(value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal) or value != value:
        return False
    number: Any = value
    largest = _LARGEST_ID if isinstance(value, Integral | Decimal) else EXACT_INTEGERS - 1
    return bool(abs(number) <= largest and number == int(number))


def _refuse_first(bad: Array, ids: Array, place: Place) -> None:
    if bad.any():
        raise bad_id(repr(ids[bad].tolist()[0]), place(int(bad.argmax())))


def bad_id(value: str, where: str) -> InvalidInputError:
    return InvalidInputError(
        f"The id in {where} is {value}, but ids are int64, from 0 to 2**63 - 1. "
        "For other names, use keys= (--key-column)."
    )


def as_keys(given: Any, place: Place = ROW) -> pa.Array:
    """One key or a flat collection of them, as Arrow strings."""
    import pyarrow as pa

    from engine.formats.arrow import arrow_column, plain

    keys = plain(arrow_column(list(given) if isinstance(given, Set) else given, "keys"))
    if keys.null_count:
        row = keys.is_null().index(True).as_py()
        raise InvalidInputError(f"The key in {place(row)} is missing. Give every row a key.")
    if len(keys) and keys.type != pa.string():
        raise InvalidInputError(
            f"keys must be strings, not {keys.type}. Convert them, or use ids= for numbers."
        )
    return keys if len(keys) else pa.nulls(0, pa.string())
