"""Checks on the simple arguments that users give: counts, choices and sizes."""

import operator
import re
from numbers import Integral
from typing import Any

from engine.errors import InvalidInputError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if type(value) is int and value >= least:
        return value
    if (
        isinstance(value, bool)
        or not hasattr(value, "__index__")
        or getattr(value, "ndim", 0) != 0
        or value < least
    ):
        raise InvalidInputError(f"{name} must be a whole number from {least} up, not {value!r}")
    return operator.index(value)


def switch(value: Any, name: str) -> bool:
    """True or false. Text is refused, since "r" and "no" would both count as true."""
    if isinstance(value, str | bytes):
        raise InvalidInputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def seconds(value: Any, name: str) -> float:
    if not (hasattr(value, "__float__") and value >= 0):
        raise InvalidInputError(f"{name} must be a number of seconds from 0 up, not {value!r}.")
    return float(value)


def one_of(value: Any, name: str, choices: tuple[str, ...]) -> int:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{name} must be one of {', '.join(choices)}; not {value!r}")
    return choices.index(value)


def parse_size(size: int | str, name: str) -> int:
    """Bytes, from a number or from text such as "256MB" (10⁶ each) or "64KiB" (2¹⁰ each)."""
    if isinstance(size, Integral):
        return int(size)
    if not isinstance(size, str) or not (parts := _SIZE.fullmatch(size)):
        raise InvalidInputError(f'{name} must be a number of bytes or a size such as "256MB", not {size!r}')
    number, prefix, binary = parts.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)


def parse_memory(memory: int | str) -> int:
    size = parse_size(memory, "memory")
    if size < 1_000_000:
        raise InvalidInputError(f'memory must be at least "1MB", not {memory!r}')
    return size
