"""What the cells of a text table mean: numbers, gaps, or text that must stay as it is."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.labels import bad_id
from engine.formats.values import Place

MISSING = ("", ".", "?", "-", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "\\N")

ATTRIBUTE_TYPES = ("empty", "integer", "long integer", "number", "text")
"""Each holds what those before it hold, except that a number, being a float, cannot hold a long integer."""

_DIGITS = r"[+\-−]?(?:[0-9]+(?:{0}[0-9]*)?|{0}[0-9]+)(?:[eE][+-]?[0-9]+)?|[+-]?(?i:inf|infinity|nan)"
NUMBER = re.compile(_DIGITS.format("[.,]"))
"""A number with either decimal mark."""

# An attribute is a number only if nothing is lost: 007, +49, 12E3 and twenty digits are codes.
_INTEGER = r"^(0|-?[1-9][0-9]*)$"
_FRACTION = r"^-?((0|[1-9][0-9]{{0,14}})|(0|[1-9][0-9]*)?{0}[0-9]+([eE][+-]?[0-9]+)?|[0-9][eE][+-][0-9]+)$"

# What a spreadsheet would run. Apostrophes in front count too, so that adding one can be undone.
_FORMULA = r"'*[ ]*[=+\-@\t\r]"
_SIGNED_NUMBER = r"^[+\-][0-9]*\.?[0-9]+$"


def parse_numbers(column: pa.Array, decimal: str, place: Place) -> pa.Array:
    """Strings as float64, with nulls for gaps."""
    if decimal == ".":
        try:
            return column.cast(pa.float64())
        except pa.ArrowInvalid:
            pass  # Gaps, padding or a mistake: the steps below tell which.
    values = _without_gaps(column)
    valid = pc.match_substring_regex(values, f"^(?:{_DIGITS.format(re.escape(decimal))})$")
    row = pc.index(valid, False).as_py()
    if row >= 0:
        value = values[row].as_py()
        advice = "Correct it, or leave the column out with columns= (--columns)."
        if re.fullmatch(r"[+-]?[0-9][0-9.,' \u00a0\u202f]*", value):
            advice = (
                f"The decimal mark is {decimal!r}: remove thousands separators, or set decimal= (--decimal)."
            )
        raise InvalidInputError(f"{value[:40]!r} in {place(row)} is not a number. {advice}")
    return pc.replace_substring(pc.replace_substring(values, decimal, "."), "−", "-").cast(pa.float64())


def parse_ids(column: pa.Array, place: Place) -> Array:
    values = pc.utf8_trim_whitespace(column)
    digits = pc.utf8_length(values)
    fits = pc.or_(pc.less(digits, 19), pc.and_(pc.equal(digits, 19), pc.less_equal(values, str(2**63 - 1))))
    row = pc.index(pc.and_(pc.match_substring_regex(values, _INTEGER), fits), False).as_py()
    if row >= 0:
        raise bad_id(repr(values[row].as_py()), place(row))
    ids: Array = values.cast(pa.int64()).to_numpy()
    return ids


def parse_text(column: pa.Array) -> pa.Array:
    """Text as it was before `guard_formulas`, with nulls for empty cells."""
    if pc.any(pc.starts_with(column, "'")).as_py():
        column = pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1", max_replacements=1)
    return pc.if_else(pc.equal(column, ""), None, column)


def guard_formulas(column: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run."""
    risky = pc.match_substring_regex(column, f"^{_FORMULA}")
    if not pc.any(risky).as_py():
        return column
    risky = pc.and_not(risky, pc.match_substring_regex(column, _SIGNED_NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def attribute_type(column: pa.Array, decimal: str) -> str:
    """The first of `ATTRIBUTE_TYPES` that holds these cells."""
    values = _without_gaps(column).drop_null().unique()
    if not len(values):
        return "empty"
    if pc.all(pc.match_substring_regex(values, _INTEGER)).as_py():
        try:
            values.cast(pa.int64())
        except pa.ArrowInvalid:
            return "text"
        return "integer" if pc.max(pc.utf8_length(values)).as_py() <= 15 else "long integer"
    fractions = pc.match_substring_regex(values, _FRACTION.format(re.escape(decimal)))
    return "number" if pc.all(fractions).as_py() else "text"


def common_type(first: str, second: str) -> str:
    """The first of `ATTRIBUTE_TYPES` that holds both."""
    return (
        "text"
        if {first, second} == {"long integer", "number"}
        else max(first, second, key=ATTRIBUTE_TYPES.index)
    )


def parse(column: pa.Array, kind: str, decimal: str) -> pa.Array:
    """Cells as one of `ATTRIBUTE_TYPES` that is known to hold them."""
    if kind in ("integer", "long integer"):
        return _without_gaps(column).cast(pa.int64())
    return parse_numbers(column, decimal, str) if kind == "number" else parse_text(column)


def _without_gaps(column: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(values, pa.array(MISSING)), None, values)
