"""A dict of conditions on metadata, as a `where` over its JSON. Names and values are all bound.

Values of different JSON types are never equal and have no order, so mixed types cause no error.
"""

import json
from collections.abc import Mapping, Set
from numbers import Real
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.values import EXACT_INTEGERS

_ORDERS = {"$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_JOINTS = {"$and": ("AND", "true"), "$or": ("OR", "false")}
_OPERATORS = ("$eq", "$ne", *_ORDERS, "$in", "$nin", "$exists", *_JOINTS, "$not")


def as_json(value: Any, name: str) -> str:
    """NumPy's numbers and arrays count as JSON's."""

    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray) and item.dtype.kind in "biufU":
            return item.tolist()
        raise TypeError(f"it holds a value of type {type(item).__name__}")

    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name} is not JSON: {error}. Convert that to text or a number.") from None


def condition(given: Any, params: Any = None) -> dict[str, Any]:
    """The `where` and `params` of a filter: None, a dict, or a SQL condition with its own params."""
    if given is None or isinstance(given, str):
        return {"where": given, "params": params}
    if params is not None:
        raise InvalidInputError("params goes with a filter in SQL. A dict holds its own values.")
    translation = _Translation()
    return {"where": translation.all_of("", given), "params": translation.params}


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class _Translation:
    """A `path` is a JSON pointer into the metadata. No condition that this gives is ever null."""

    def __init__(self) -> None:
        self.params: dict[str, Any] = {}

    def all_of(self, path: str, given: Any) -> str:
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise InvalidInputError(
                f'A filter is a dict, such as {{"year": {{"$gte": 1990}}}}, or SQL; not {given!r:.60}.'
            )
        return f"({' AND '.join(self._entry(path, *entry) for entry in given.items()) or 'true'})"

    def _entry(self, path: str, name: str, value: Any) -> str:
        if not name.startswith("$"):
            path += "/" + name.replace("~", "~0").replace("/", "~1")
            return (
                self.all_of(path, value) if value and isinstance(value, Mapping) else self._in(path, [value])
            )
        if name == "$not":
            return f"NOT {self.all_of(path, value)}"
        if name in (*_JOINTS, "$in", "$nin") and not isinstance(value, list | tuple | Set | np.ndarray):
            raise InvalidInputError(f"In a filter, {name} takes a list, not {value!r:.60}.")
        if name in _JOINTS:
            word, if_empty = _JOINTS[name]
            return f"({f' {word} '.join(self.all_of(path, each) for each in value) or if_empty})"
        if name not in _OPERATORS:
            raise InvalidInputError(f"A filter cannot hold {name}. It can hold {', '.join(_OPERATORS)}.")
        if not path:
            raise InvalidInputError(f'In a filter, {name} belongs to a name: {{"year": {{"{name}": ...}}}}.')
        if name in _ORDERS:
            return f"coalesce({self._ordered(path, _ORDERS[name], value)}, false)"
        if name == "$exists":
            return f"{'' if value else 'NOT '}json_exists(metadata, {self._bound(path)})"
        found = self._in(path, list(value) if name in ("$in", "$nin") else [value])
        return f"NOT {found}" if name in ("$ne", "$nin") else found

    def _in(self, path: str, values: list[Any]) -> str:
        texts: list[str] = []
        numbers: list[Any] = []
        tests: list[str] = []
        for value in values:
            if isinstance(value, str):
                texts.append(value)
            elif _is_number(value) and abs(value) < EXACT_INTEGERS:
                numbers.append(value)
            elif _is_number(value):
                tests.append(self._ordered(path, "=", value))
            else:  # As `dict.get` does, None also stands for a name that is absent.
                wanted = self._bound(as_json(value, "A filter's value"))
                tests.append(f"coalesce({self._json(path)}, 'null') = json({wanted})::VARCHAR")
        if texts:
            tests.append(f"{self._text(path)} IN {self._bound(texts)}")
        if numbers:
            tests.append(f"try_cast({self._json(path)} AS DOUBLE) IN {self._bound(numbers)}")
        return f"coalesce({' OR '.join(tests) or 'false'}, false)"

    def _ordered(self, path: str, operator: str, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._text(path)} {operator} {self._bound(value)}"
        if not _is_number(value):
            raise InvalidInputError(f"A filter can order numbers and text, not {value!r:.60}.")
        # Floats cannot tell large whole numbers apart, such as times in nanoseconds.
        kinds = ("DOUBLE",) if abs(value) < EXACT_INTEGERS else ("HUGEINT", "DOUBLE")
        tests = (f"try_cast({self._json(path)} AS {kind}) {operator} {self._bound(value)}" for kind in kinds)
        return f"coalesce({', '.join(tests)})"

    def _json(self, path: str) -> str:
        """Text keeps its quotes in this, so it is never read as a number."""
        return f"json_extract(metadata, {self._bound(path)})::VARCHAR"

    def _text(self, path: str) -> str:
        at = self._bound(path)
        return (
            f"(CASE WHEN json_type(metadata, {at}) = 'VARCHAR' THEN json_extract_string(metadata, {at}) END)"
        )

    def _bound(self, value: Any) -> str:
        self.params[name := f"v{len(self.params)}"] = value
        return f"${name}"
