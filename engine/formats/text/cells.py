"""What the cells of a text table mean: numbers, lists of them, gaps, or text that must stay as it is."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from engine.errors import InvalidInputError

GAPS = frozenset(
    ("", ".", "?", "-", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>", "\\N")
)
# The others are also a country, a category or a symbol.
_SURE_GAPS = GAPS - {"NA", "None", ".", "?", "-"}
VECTOR = pa.list_(pa.float64())

_DIGITS = r"[+\-−]?(?:[0-9]+(?:{0}[0-9]*)?|{0}[0-9]+)(?:[eE][+-]?[0-9]+)?|[+-]?(?i:inf|infinity|nan)"
NUMBER = re.compile(_DIGITS.format("[.,]"))
"""A number with either decimal mark."""
# Meant as a number, though perhaps not one that can be read: 1,234.5 or 12%.
_NUMERAL = re.compile(
    rf"(?:{NUMBER.pattern})%?|[+-]?[$€£]?[1-9][0-9]{{0,2}}([.,' \u00a0\u202f])(?:[0-9]{{2,3}}\1)*[0-9]{{3}}"
    r"(?:[.,][0-9]+)?|[$€£][0-9.,]+"
)
_LIST = re.compile(r"\[\s*(?:[+-]?\.?[0-9]|nan|null)[-+.,\s0-9eEnaulif]*\]|[-+.0-9eE]+(?:, ?[-+.0-9eE]+)+")

# An attribute is a number only if nothing is lost: 007, +49, 12E3 and twenty digits are codes.
_FRACTION = (
    r"^-?(0|[1-9][0-9]{{0,14}}|(0|[1-9][0-9]*)?{0}[0-9]+([eE][+-]?[0-9]+)?|[0-9][eE][+-][0-9]+|[iI]nf)$"
)

# What a spreadsheet would run, after blanks and control characters that it may drop.
# Apostrophes in front count too, so that adding one can be undone.
_FORMULA = r"'*[\pZ\p{Cc}\p{Cf}]*[=+\-@\t\r]"
_SIGNED_NUMBER = r"^[+\-][0-9]*\.?[0-9]+$"

Place = Callable[[int], str]


def is_vector(cell: str) -> bool:
    """Whether a cell is [0.1, 0.2], [0.1 0.2] or 0.1,0.2."""
    return _LIST.fullmatch(cell) is not None and _NUMERAL.fullmatch(cell) is None


def is_numeric(cell: str) -> bool:
    """Whether a cell is meant as a number or as a list of them."""
    return cell not in GAPS and cell[-1] != "," and bool(_NUMERAL.fullmatch(cell) or _LIST.fullmatch(cell))


def parse(column: pa.Array, kind: pa.DataType, decimal: str, place: Place) -> pa.Array:
    """Strings as one of null, int64, float64 and `VECTOR`, with nulls for gaps."""
    if kind == pa.float64():
        return _numbers(column, decimal, place)
    if kind == pa.int64() and (integers := _plain_integers(column)) is not None:
        return integers
    values = _without_gaps(column)
    if kind == pa.null():
        complaint = "is in a column that is empty in the first rows. Choose with columns= (--columns)."
        _require(values, values.is_null(), place, complaint)
        return pa.nulls(len(values))
    if kind == pa.int64():
        whole = pc.replace_substring_regex(values, rf"\{decimal}0+$", "")
        if (integers := _plain_integers(whole)) is None:
            good = pa.array([cell is None or _is_int64(cell) for cell in whole.to_pylist()])
            _require(values, good, place, "is not a 64-bit integer. For names, use keys=.")
        return integers
    closed = pc.equal(pc.starts_with(values, "["), pc.ends_with(values, "]"))
    _require(values, closed, place, "is not a whole list. Correct it.")
    inner = pc.utf8_trim(values, "[] \t\r\n")
    lists = pc.split_pattern(inner, ",")
    if pc.all(pc.invert(pc.match_substring(inner, ","))).as_py():
        lists = pc.ascii_split_whitespace(inner)
    items = pc.ascii_trim_whitespace(lists.flatten())
    numbers = _numbers(items, ".", lambda item: place(pc.list_parent_indices(lists)[item].as_py()))
    return pa.ListArray.from_arrays(lists.offsets, numbers, mask=pc.equal(inner.fill_null(""), ""))


def _numbers(column: pa.Array, decimal: str, place: Place) -> pa.Array:
    if decimal == ".":
        try:
            return column.cast(pa.float64())
        except pa.ArrowInvalid:
            pass  # Gaps, padding or a mistake: the steps below tell which.
    values = _without_gaps(column)
    valid = pc.match_substring_regex(values, f"^(?:{_DIGITS.format(re.escape(decimal))})$")
    advice = "Correct it, or leave out its column with columns= (--columns), or a title with skip= (--skip)."
    row = pc.index(valid, False).as_py()
    if row >= 0 and re.fullmatch(r"[+-]?[0-9][0-9.,' \u00a0\u202f]*", values[row].as_py()):
        advice = f"The decimal mark is {decimal!r}: remove thousands separators, or set decimal= (--decimal)."
    _require(values, valid, place, f"is not a number. {advice}")
    return pc.replace_substring(pc.replace_substring(values, decimal, "."), "−", "-").cast(pa.float64())


def _require(values: pa.Array, good: pa.Array, place: Place, complaint: str) -> None:
    if (row := pc.index(good, False).as_py()) >= 0:
        raise InvalidInputError(f"{values[row].as_py()[:40]!r} in {place(row)} {complaint}")


def _without_gaps(column: pa.Array) -> pa.Array:
    values = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(values, pa.array(GAPS)), None, values)


def _is_int64(cell: str) -> bool:
    return re.fullmatch("0|-?[1-9][0-9]{0,18}", cell) is not None and -(2**63) <= int(cell) < 2**63


def _plain_integers(column: pa.Array) -> pa.Array | None:
    """The cells as int64, if they would be written the same again: not 007 or +49."""
    try:
        integers = column.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return integers if integers.cast(pa.string()).equals(column) else None


def contents(column: pa.Array, decimal: str) -> set[str]:
    """Which of "gap", "integer", "long integer", "fraction" and "text" are needed to describe these cells."""
    cells = column.drop_null().unique()
    values = _without_gaps(cells).drop_null()
    if not len(values):
        return set() if _SURE_GAPS.issuperset(cells.to_pylist()) else {"gap"}
    if _plain_integers(values) is not None:
        # A float holds any integer of up to 15 digits.
        return {"integer" if pc.max(pc.utf8_length(values)).as_py() <= 15 else "long integer"}
    fractions = pc.match_substring_regex(values, _FRACTION.format(re.escape(decimal)))
    return {"fraction" if pc.all(fractions).as_py() else "text"}


def type_holding(found: set[str]) -> pa.DataType:
    """The type for these `contents`. NA is a gap among numbers, and otherwise it may be Namibia."""
    if "text" in found or found >= {"long integer", "fraction"} or found == {"gap"}:
        return pa.string()
    return pa.float64() if "fraction" in found else pa.int64() if found else pa.null()


def guard_formulas(column: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would otherwise run."""
    risky = pc.match_substring_regex(column, f"^{_FORMULA}")
    if not pc.any(risky).as_py():
        return column
    risky = pc.and_not(risky, pc.match_substring_regex(column, _SIGNED_NUMBER))
    return pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def unguard_formulas(column: pa.Array) -> pa.Array:
    if not pc.any(pc.starts_with(column, "'")).as_py():
        return column
    return pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1", max_replacements=1)
