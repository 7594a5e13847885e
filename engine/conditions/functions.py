"""The functions that a condition may call, and bounds on what they make.

Each depends on its arguments alone. DuckDB's memory limit does not cover the text and lists that
functions make, and it cannot be interrupted inside one, so the bounds are ours.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from engine.conditions.database import ConditionError
from engine.conditions.literals import Literal, is_number


@dataclass(frozen=True, slots=True)
class Size:
    """At most so many bytes for a row: a polynomial in the bytes of the columns that are named."""

    factors: tuple[float, ...]

    def __add__(self, other: Size) -> Size:
        return Size(tuple(map(sum, zip_longest(self.factors, other.factors, fillvalue=0))))

    def __mul__(self, other: Size | float) -> Size:
        if not isinstance(other, Size):
            return Size(tuple(factor * other for factor in self.factors))
        return sum((Size((0,) * n + (self * f).factors) for n, f in enumerate(other.factors)), NOTHING)

    def of(self, rows: int, size: int) -> float:
        """For so many rows, with `size` bytes in all."""
        return sum(factor * (size**power if power else rows) for power, factor in enumerate(self.factors))


NOTHING, SCALAR, COLUMN = Size((0,)), Size((8,)), Size((8, 1))

# Allowed for an argument that gives a length, and is not known before the rows are read.
MOST_COMPUTED_LENGTH = 1 << 12
# An encoding, an escape or the items of a split take up to so many times the bytes of their source.
EXPANSION = 16
# The regular expressions refuse more, in repeats within repeats.
_MOST_REPEATS = 1000


def _names(text: str, *prefixes: str) -> frozenset[str]:
    return frozenset(prefix + name for name in text.split() for prefix in prefixes or [""])


def _of_lists(text: str) -> frozenset[str]:
    return _names(text, "list_", "array_")


MEMBERSHIP = _names("contains") | _of_lists("contains has")
PATTERNS = _names("~~ !~~ ~~* !~~*")
TEXT_TESTS = PATTERNS | _names("""
    ~~~ ^@ like_escape not_like_escape ilike_escape not_ilike_escape starts_with ends_with prefix suffix
    regexp_matches regexp_full_match json_contains json_exists json_valid
""")
TESTS = (
    MEMBERSHIP
    | TEXT_TESTS
    | _of_lists("has_any has_all")
    | _names("&& @> <@ isnan isinf isfinite signbit map_contains map_contains_entry map_contains_value")
)
ARITHMETIC = _names("+ - * / abs @ add subtract multiply")
DIVISIONS = _names("/ // % divide mod fdiv fmod")
DOMAINS = (
    dict.fromkeys(_names("ln log log2 log10"), "{} > 0")
    | dict.fromkeys(_names("asin acos atanh"), "abs({}) <= 1")
    | dict.fromkeys(_names("sin cos tan cot"), "isfinite({}::DOUBLE)")
    | {"sqrt": "{} >= 0"}
)
"""Outside them, one release of DuckDB gives NaN and another an error."""
PASSING_NAN = ARITHMETIC.union(DOMAINS) | _names("radians degrees exp cbrt atan sinh cosh tanh floor ceil")
"""These give NaN or null for NaN, so only their last result has to be checked."""
NUMBERS = ARITHMETIC.union(DIVISIONS, DOMAINS) | _names("""
    ** ^ & | ~ << >> xor bit_count !__postfix factorial pow power exp cbrt sign ceil ceiling floor trunc round
    round_even roundbankers even gcd lcm greatest_common_divisor least_common_multiple gamma lgamma pi degrees
    radians atan atan2 sinh cosh tanh asinh acosh nextafter
""")
TIMES = _names("""
    year month day hour minute second millisecond microsecond nanosecond quarter week weekday weekofyear
    yearweek dayofweek dayofmonth dayofyear isodow isoyear decade century millennium era julian dayname
    monthname last_day days_in_month epoch epoch_ms epoch_us epoch_ns age date_add date_diff datediff date_sub
    datesub date_part datepart date_trunc datetrunc time_bucket timezone timezone_hour timezone_minute
    make_date make_time make_timestamp make_timestamp_ms make_timestamp_ns make_timestamptz to_timestamp
    to_millennia to_centuries to_decades to_years to_quarters to_months to_weeks to_days to_hours to_minutes
    to_seconds to_milliseconds to_microseconds uuid_extract_timestamp uuid_extract_version
""")
PAIRWISE = {"damerau_levenshtein": 8} | dict.fromkeys(
    _names("levenshtein editdist3 jaro_similarity jaro_winkler_similarity"), 1
)
"""The work for each pair of characters."""
TEXT_MEASURES = frozenset(PAIRWISE) | _names("""
    len length strlen char_length character_length length_grapheme octet_length bit_length ascii ord unicode
    instr strpos position hamming mismatches jaccard strptime try_strptime json_array_length hash md5_number
    md5_number_lower md5_number_upper get_bit bit_position
""")
SUMMARIES = _names(
    """sum avg product count median mad sem entropy skewness kurtosis kurtosis_pop stddev_pop stddev_samp
    var_pop var_samp bool_and bool_or bit_and bit_or bit_xor approx_count_distinct""",
    "list_",
)
LIST_MEASURES = (
    SUMMARIES
    | _names("cardinality array_length <-> <=>")
    | _of_lists("""
    position indexof unique distance cosine_distance cosine_similarity dot_product inner_product
    negative_dot_product negative_inner_product
""")
)
TEXT_PARTS = _names("""
    || concat lower upper lcase ucase trim ltrim rtrim left right left_grapheme right_grapheme substr
    substring substring_grapheme overlay reverse split_part strip_accents nfc_normalize translate chr md5 sha1
    sha256 encode decode unhex from_hex unbin from_binary from_base64 url_decode regexp_extract typeof
    parse_filename parse_dirname parse_dirpath ->> json json_extract json_extract_string json_extract_path
    json_extract_path_text json_value json_type json_merge_patch
""")
EXPANDING = _names("""
    split str_split string_split string_to_array str_split_regex string_split_regex regexp_split_to_array
    regexp_extract_all regexp_escape parse_path hex to_hex bin to_binary to_base base64 to_base64 url_encode
    strftime to_json json_keys json_array json_object json_quote json_structure list_string_agg
    array_to_json row_to_json
""")
CHOICES = _names("coalesce if nullif greatest least")
LIST_PARTS = _of_lists("""
    value extract slice cat concat append prepend distinct intersect reverse sort reverse_sort grade_up where
    zip
""") | _names("""
    list_min list_max list_first list_last list_any_value list_mode list_pack list_element array_pop_back
    array_pop_front array_push_back array_push_front
    flatten grade_up array_cross_product row struct_pack struct_extract struct_insert
    element_at map map_keys map_values map_entries map_extract map_extract_value map_from_entries map_concat
""")
MULTIPLYING = _names("replace regexp_replace concat_ws array_to_string list_select array_select")
REPEATING = _names("repeat lpad rpad")
RANGES, FORMATS = _names("range generate_series"), _names("printf format")
FILTERS = _names("filter") | _of_lists("filter")
TRANSFORMS = _names("apply") | _of_lists("transform apply")
AGGREGATING = _names("aggregate") | _of_lists("aggregate aggr")

TEXTUAL = TEXT_TESTS | TEXT_MEASURES | TEXT_PARTS | EXPANDING | MULTIPLYING | REPEATING | FORMATS
"""These take text as text, and never as a number or a time."""
SCALARS = TESTS | NUMBERS | TIMES | TEXT_MEASURES | LIST_MEASURES
ALLOWED = SCALARS | TEXTUAL | CHOICES | LIST_PARTS | RANGES | FILTERS | TRANSFORMS | AGGREGATING
GATHERING = _names("row struct_pack list_value list_pack array_value")
ORDERING = CHOICES | GATHERING | _names("list_min list_max") | _of_lists("sort reverse_sort grade_up")
"""To these, the order of categories matters."""
KEEPING = CHOICES | LIST_PARTS | _names("abs")
"""These give their arguments' floats, with no arithmetic on them."""
COPYING = _names("""
    fdiv fmod round_even roundbankers split_part days_in_month array_to_string array_pop_back array_pop_front
""") | _of_lists("intersect")
"""DuckDB's macros that copy an argument's expression, which thus multiplies where they are nested."""


def extra_work(name: str, sizes: Sequence[Size], literals: Sequence[Literal | None]) -> Size:
    """What a call can take, beyond reading its arguments once and making its result."""
    if name in PAIRWISE and len(sizes) > 1:
        return sizes[0] * sizes[1] * PAIRWISE[name]
    if "regex" in name and len(sizes) > 1:
        # At worst, every state of the pattern is tried on every byte. Few patterns come near it.
        pattern = literals[1].text if literals[1] else ""
        counts = [int(count) for count in re.findall(r"(\d{1,4})\}", pattern)]
        repeats = min(math.prod(counts), _MOST_REPEATS) if "){" in pattern else 0
        return sizes[0] * (len(pattern) / EXPANSION + repeats + sum(counts) if pattern else _MOST_REPEATS)
    return NOTHING if name in ARITHMETIC else SCALAR


def result_size(name: str, sizes: Sequence[Size], literals: Sequence[Literal | None]) -> Size:
    """The bound on a function's result, from those on its arguments."""
    total = sum(sizes, NOTHING)
    if name in SCALARS:
        return SCALAR
    if name in EXPANDING:
        return total * EXPANSION
    if name in MULTIPLYING and sizes:
        return total + sizes[0] * (len(sizes) if name == "concat_ws" else sum(sizes[1:], NOTHING))
    if name in REPEATING and len(sizes) > 1:
        times = (
            abs(float(given.text)) if (given := literals[1]) and is_number(given) else MOST_COMPUTED_LENGTH
        )
        return total + (sizes[0] if name == "repeat" else SCALAR) * times
    if name in RANGES:
        if not all(literal and literal.type.endswith(("INT", "INTEGER")) for literal in literals):
            raise ConditionError(f"{name} takes only whole numbers that are written out")
        start, stop = [0, 0, *(float(literal.text) for literal in literals[:2] if literal)][-2:]
        return SCALAR * (2 + abs(stop - start))
    if name in FORMATS:
        if not literals or not literals[0] or re.search(r"%[^a-zA-Z%]*\*|\{[^{}]+\{", literals[0].text):
            raise ConditionError(f"the format of {name}, with its widths, must be written out")
        fields = re.findall(r"%[^a-zA-Z%]*|\{[^{}]*", literals[0].text)
        widths = sum(float(digits) for field in fields for digits in re.findall(r"\d+", field))
        return total * (EXPANSION * (1 + len(fields))) + Size((widths,))
    return total
