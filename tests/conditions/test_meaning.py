"""Which rows pass. These tests need no pandas, so that they also run on the oldest libraries."""

import operator
import uuid
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from engine import InvalidInputError

NAN, BIG = float("nan"), 2**53
MIDNIGHT = 1577836800  # 2020-01-01
COLUMNS = {
    "i": [0, 1, 2, None],
    "x": [1.0, NAN, 5.0, None],
    "tenth": [0.1, 0.30000000000000004, 1e23, float(BIG)],
    "f": pa.array([0.1, 0.5, 2**24, NAN], pa.float32()),
    "h": pa.array(np.array([0.1, 0.5, 2048, NAN], np.float16)),
    "big": [BIG, BIG + 1, 2**63 - 1, -(2**63)],
    "price": [Decimal("0.10"), Decimal("1.25"), Decimal("-1.25"), None],
    "flag": [True, False, None, True],
    "s": ["5", "5.4", "It's", None],
    "d": [date(2020, 1, 1), date(2020, 1, 2), date(2019, 12, 31), None],
    "d64": pa.array([date(2020, 1, 1), date(2020, 1, 2), None, None], pa.date64()),
    "sec": pa.array([MIDNIGHT, MIDNIGHT + 1, -1, None], pa.timestamp("s")),
    "ns": pa.array([MIDNIGHT * 10**9 + n for n in (0, 1, 999, 1000)], pa.timestamp("ns", "Asia/Tokyo")),
    "clock": pa.array([0, 1, 3600 * 10**9, None], pa.time64("ns")),
    "span": pa.array([10**9, 10**9 + 1, -1, None], pa.duration("ns")),
    "xs": pa.array([[0.1, NAN], [NAN], [], None], pa.list_(pa.float32())),
    "ns_": [[1, 2], [3], [], None],
    "tags": [["a", "bb"], ["c"], [], None],
    "p": [{"x": NAN, "d": date(2020, 1, 1)}, {"x": 4.0, "d": None}, None, None],
    "m": pa.array([{"a": NAN}, {"a": 4.0}, {}, None], pa.map_(pa.string(), pa.float64())),
    "doc": ['{"a": {"b": 1}}', '{"a": {"b": 2}}', "{}", None],
    "raw": [b"a", b"\xff\0", b"", None],
    "u": pa.array([uuid.UUID(int=n).bytes for n in range(4)], pa.uuid()),
    "nothing": pa.nulls(4),
    "no_tags": [[], [], [], None],
}
NAN_IS_NULL = {
    "x > 3": [2],
    "x <> 1": [2],
    "not x < 3": [2],
    "x is null": [1, 3],
    "isnan(x)": [1, 3],
    "x = x": [0, 2],
    "x not in (1)": [2],
    "coalesce(x, 9) = 9": [1, 3],
    "greatest(x, 2) > 3": [2],
    "f > 1 or h > 1": [2],
    "x < 'nan' or x < 'nan'::double": [],
    "xs[1] > 0": [0],
    "list_max(xs) < 1": [0],
    "len(list_filter(xs, lambda v: v > 3)) > 0": [],
    "p.x > 3": [1],
    "m['a'] > 3": [1],
    "0/0 > 1 or not 0/0 > 1": [],
    "i / i > 0": [1, 2],
    "not i / i < 0": [1, 2],
    "1 / i > 0": [1, 2],
    "(1 // i is null) and (1 % i is null) and fmod(1, i) is null": [0, 3],
    "sqrt(i - 1) >= 0": [1, 2],
    "ln(i) < 9 or acos(i + 2) > 0": [1, 2],
    "x * 'inf'::double - 'inf'::double > 0": [],
    "sqrt(ln(exp(floor(x * 'inf'::double - 'inf'::double)))) is null": [0, 1, 2, 3],
    "coalesce(pow(-x, 0.5), 7) = 7": [0, 1, 2, 3],
    "replace(s, 'It''s', 'nan')::double > 5": [1],
}
NOTHING_IS_ROUNDED = {
    "d >= '2020-01-01 12:00:00'": [1],
    "'2020-01-01 12:00:00' > d": [0, 2],
    "d = '2020-01-01 12:00:00'": [],
    "d <> '2020-01-01 12:00:00'": [0, 1, 2],
    "d is distinct from '2020-01-01 12:00:00'": [0, 1, 2, 3],
    "d in ('2020-01-01 12:00', '2020-01-02', date '2019-12-31')": [1, 2],
    "d not in ['2020-01-01 12:00']": [0, 1, 2],
    "d between '2020-01-01 00:00:01' and '2020-01-02 00:00:01'": [1],
    "d not between '2020-01-01 00:00:01' and 'infinity'": [0, 2],
    "d64 >= '2020-01-01T12:00'": [1],
    "d + 1 >= '2020-01-02 12:00'": [1],
    "p.d >= '2020-01-01 12:00'": [],
    "case d when '2020-01-01 12:00' then true end": [],
    "nullif(d, '2020-01-01 12:00') is null": [3],
    "sec >= '2020-01-01 00:00:00.4'": [1],
    "sec < '1969-12-31 23:59:59.5'": [2],
    "sec = '2020-01-01 02:00:00+02'": [0],
    "coalesce(sec, sec) >= '2020-01-01 00:00:00.4'": [1],
    "ns > '2020-01-01'": [1, 2, 3],
    "ns = '2020-01-01 00:00:00.000000999'": [2],
    "ns >= timestamp '2020-01-01 00:00:00.0000000011'": [2, 3],
    "ns < '3000-01-01' and ns > date '1000-01-01'": [0, 1, 2, 3],
    "clock > '00:00:00'": [1, 2],
    "span > interval 1 second": [1],
    "span < '0 seconds'": [2],
    "i >= '1.4'": [2],
    "i in ('0.6', '2')": [2],
    "i = '1'": [1],
    "s < 'A' and s = 5": [0],
    "left(s, 1) = '5' and s in (5, 6)": [0],
    "(doc -> 'a' -> 'b') > 1.4": [1],
    "d - 200000 = '1472-06-02' and d - 200000 < '1472-06-02 00:00:01'": [0],
    "'1.5' = 2": [],
    "i < 1e400 and i > -1e999999999": [0, 1, 2],
    "i > 1e-999999999": [1, 2],
    "i = 1.00000000000000000000000000000000000000001": [],
    "big = 9007199254740993e0": [1],
    "big = 9007199254740992::double": [0],
    "big in (9007199254740992, 0.5e0)": [0],
    "big >= 9223372036854775808 or big < -9223372036854775808": [],
    "big > -1234567890123456789012345678901234567890123": [0, 1, 2, 3],
    "tenth in (0.1, 0.30000000000000004, 1e23)": [0, 1, 2],
    "tenth = 0.10000000000000001 and tenth = 0.100000000000000000000": [0],
    "tenth = 0.30000000000000004::double": [1],
    "tenth = 9007199254740993": [],
    "tenth >= 9007199254740993": [2],
    "f = 16777217 or h = 2049": [],
    "f > 0.1": [1, 2],
    "f = 0.1 and f = '0.1' and f in (0.1, 7) and 0.1 >= f": [0],
    "f = 0.10000000149011612": [0],
    "f = 0.100000001 or f <= 0.1000000001 or f = 1e-60 or f = 1e60": [],
    "coalesce(f, 0.3) in (0.1, 0.3)": [0, 3],
    "abs(f) = 0.1": [0],
    "case when i < 2 then f else 0.3 end in (0.1, 0.3)": [0, 2, 3],
    "round(f, 1) = 0.1 and round(f + 0.1, 5) = 0.2": [0],
    "f = 0.1::float and tenth::float = 0.1 and -f = -0.1 and f::varchar = '0.1'": [0],
    "d::varchar = d and d::varchar = date '2020-01-02' and d::varchar in (date '2020-01-02')": [1],
    "d || ' 12:00' = d or d || ' 12:00' in (date '2020-01-01')": [],
    "h < 0.1": [0],
    "0.1 in xs and list_has_any(xs, [0.1, 0.3]) and list_max(xs) = 0.1 and xs[1:1] = [0.1]": [0],
    "[v for v in xs if v <= 0.1][1] = 0.1": [0],
    "0.100000001 in xs": [],
    "price = '1.254' or price = 1.254": [],
    "price > -1.251 and price < '1.251'": [0, 1, 2],
    "price = 1e-1": [0],
    "price < 1000000000000000000000000000000000000.5": [0, 1, 2],
    "len(list_filter(ns_, lambda n: n >= '2.4')) > 0": [1],
}
ORDINARY = {
    "flag": [0, 3],
    "flag = 1 and flag is true and flag = 'true'": [0, 3],
    "i = true": [1],
    "i in (1, null)": [1],
    "i not in (1, null)": [],
    "i not in [1, null]": [0, 2],
    "i in (x, 2, x - 1)": [0, 2],
    "i in range(1, 3)": [1, 2],
    "-i ** 2 + 1 > 0 and i - -1 = 2 and ~i = -2": [1],
    "round(price * 2, 1) = 2.5 and abs(price) > 1": [1],
    "s <> 'It''s' and s::double > 5": [1],
    "try_cast(s as double) is null and try(s::int) is null": [2, 3],
    "s ilike 'it%' and s similar to 'I.*' and s glob 'I*' and s ~ 'I.*'": [2],
    "s like '%5%.%_%'": [1],
    "s not ilike '%i%T%''%'": [0, 1],
    "s collate nocase like '%i%T%s%'": [2],
    "sqrt(sqrt(abs(sin(cos(ln(x + 1) / 2) / 3)))) > 0.45": [0, 2],
    "s like '5!.4' escape '!'": [1],
    "s collate nocase = 'IT''S' and s collate nocase in ('IT''S')": [2],
    "s.lower().upper() = 'IT''S'": [2],
    "s[1:2] = '5.' and s[2:] = '.4' and s[:1] = '5'": [1],
    "'.' in s and position('.' in s) = 2 and substring(s from 2 for 1) = '.'": [1],
    "trim(both '5' from s) || 'x' = '.4x'": [1],
    "lpad(s, 3, '0') = '005' or repeat('x', i) = 'xx'": [0, 2],
    "printf('%03d', i) = '001' or format('{}!', i) = '2!'": [1, 2],
    "levenshtein(s, 'Its') = 1 and split_part(s, '''', 2) = 's'": [2],
    "regexp_matches(s, '^\\d$') and regexp_replace(s, '5', 'x', 'g') = 'x'": [0],
    "year(d) = 2020 and extract(day from d) = 2 and strftime(d, '%Y') = '2020'": [1],
    "d + interval 1 day > date '2020-01-02' and date_diff('day', '2020-01-01', d) = 1": [1],
    "date_trunc('month', sec) = d and sec::date = d": [0],
    "d - date '2020-01-01' = 1 and sec - d < interval '-1 hour'": [1],
    "hour(ns at time zone 'Asia/Tokyo') = 9": [0, 1, 2, 3],
    "'a' in tags and list_contains(tags, 'bb') and tags && ['a'] and tags = ['a', 'bb']": [0],
    "tags[:-:-1][1] = 'bb' and array_to_string(tags, ',') = 'a,bb'": [0],
    "[upper(t) for t in tags if len(t) > 1] = ['BB']": [0],
    "list_transform(ns_, lambda n, k: n * k + i) = array[1, 4]": [0],
    "list_aggregate(ns_, 'sum') = 3 and list_avg(ns_) < 3": [0],
    "(i, s) = (1, '5.4') and {'a': i}.a = 1": [1],
    "(doc -> 'a' ->> 'b')::int = 2 and (doc::json ->> '$.a.b') = '2'": [1],
    "md5_number_lower(s) <> 0 and array_to_json(ns_) = '[1,2]'": [0],
    "raw = 'a' or raw = '\\xff\\x00'::blob": [0, 1],
    "u in ('00000000-0000-0000-0000-000000000002')": [2],
    "if(i > 1, true, false) or ifnull(i, 7) = 7": [2, 3],
    "i::decimal(5, 2) = 1 and [i]::int[1] = [1]": [1],
    "nothing = 'a' or nothing > 1.5 or year(nothing) = 1 or nothing.x = 1 or 'a' in nothing or nothing": [],
    "nothing like 'a%' or nothing in (1, 2) or nothing = i or nothing = s or 'a' in no_tags": [],
    "coalesce(nothing, 'a') = 'a' and nothing is null and nothing is distinct from 1": [0, 1, 2, 3],
}


@pytest.mark.parametrize(("where", "expected"), (NAN_IS_NULL | NOTHING_IS_ROUNDED | ORDINARY).items())
def test_the_right_rows_pass(rows, where, expected):
    assert rows(COLUMNS, where) == expected


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("s = 9007199254740993", "text is compared"),
        ("s > 5", "text is compared"),
        ("(d, i) = ('2020-01-01 12:00', 0)", "text is compared"),
        ("true\0 and false", "NUL"),
        ("s = i", "text is compared"),
        ("5 in tags", "text"),
        ("i = 'one'", "'one'"),
        ("d > 2020", "a date is compared"),
        ("d > '1 January'", "1 January"),
        ("coalesce(d, '2020-01-01 12:00') is null", "would be rounded"),
        ("greatest(i, '1.5') = 2", "would be rounded"),
        ("'1.5' in ns_", "would be rounded"),
        ("list_has_any(ns_, ['1.5'])", "would be rounded"),
        ("coalesce(x, 9007199254740993) > 0", "would be rounded"),
    ],
)
def test_what_sql_would_guess_at_is_refused(rows, where, cause):
    with pytest.raises(InvalidInputError, match=cause):
        rows(COLUMNS, where)


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.float32(), pa.decimal128(4, 1)], ids=str)
def test_numbers_compare_as_fractions_do(rows, kind):
    values = [0, 1, 2, 127]
    columns = {"a": pa.array(values, kind)}
    comparisons = {"=": operator.eq, "<>": operator.ne, "<": operator.lt, "<=": operator.le}
    comparisons |= {">": operator.gt, ">=": operator.ge}
    for text in ("-129", "-0.01", "1", "1.0000000000000000001", "126.99", "127.01", "1e30"):
        for sign, holds in comparisons.items():
            expected = [row for row, value in enumerate(values) if holds(value, Fraction(text))]
            assert rows(columns, f"a {sign} {text}") == rows(columns, f"a {sign} '{text}'") == expected


@pytest.mark.parametrize(
    "name", ["_", "piece", "input_0", "$value_0", 'a "b".c', "select", "user", "é ü", "1", "ID"]
)
def test_any_name_works(rows, name):
    quoted = '"' + name.replace('"', '""') + '"'
    assert rows({name: [7, 8], "other": [1, 1]}, f"{quoted} > 7 and other = $one", one=1) == [1]
    assert rows({name: [7, 8]}, "true") == [0, 1]


@pytest.mark.parametrize(
    ("where", "value", "expected"),
    [
        ("s = $v", "It's", [2]),
        ("s = $V", "' or true --", []),
        ("s like $v || '%'", "5", [0, 1]),
        ("s in $v", ("5", "It's", None), [0, 2]),
        ("s not in $v", ["5", *map(str, range(10, 50))], [1, 2]),
        ("i in $v", np.arange(2, 99), [2]),
        ("i in $v", {1.5, 2}, [2]),
        ("i not in $v", [], [0, 1, 2]),
        ("len(list_filter(ns_, lambda n: n in $v)) > 0", range(3, 99), [1]),
        ("list_has_any(tags, $v)", pa.array(["c", "é\"'"]), [1]),
        ("$v in tags", "c", [1]),
        ("i >= $v", 1.4, [2]),
        ("i >= $v", "1.4", [2]),
        ("i + $v = 3 and round(x, $v) = 5", np.int8(1), [2]),
        ("$v is null or i = $v", None, [0, 1, 2, 3]),
        ("x < $v", NAN, []),
        ("x < $v", float("inf"), [0, 2]),
        ("big = $v", float(BIG), [0]),
        ("big < $v", 10**60, [0, 1, 2, 3]),
        ("tenth in $v", [0.1, 1e23], [0, 2]),
        ("f = $v", np.float32(0.1), [0]),
        ("f <= $v", 0.1, [0]),
        ("f in $v", [0.1, 0.5], [0, 1]),
        ("price = $v", 0.1, [0]),
        ("price = $v", Decimal("1.250"), [1]),
        ("flag = $v", False, [1]),
        ("d = $v", date(2020, 1, 2), [1]),
        ("d >= $v", datetime(2020, 1, 1, 12), [1]),
        ("d = $v", np.datetime64("2020-01"), [0]),
        ("sec = $v", datetime(2020, 1, 1, 2, tzinfo=timezone(timedelta(hours=2))), [0]),
        (
            "ns in $v",
            [np.datetime64("2020-01-01T00:00:00.000000999"), datetime(2020, 1, 1, tzinfo=UTC)],
            [0, 2],
        ),
        ("clock = $v", time(1), [2]),
        ("span = $v", timedelta(seconds=1), [0]),
        ("raw = $v", b"\xff\0", [1]),
        ("u in $v", [uuid.UUID(int=3)], [3]),
    ],
)
def test_parameters_are_values(rows, where, value, expected):
    assert rows(COLUMNS, where, v=value) == expected


@pytest.mark.parametrize(
    ("where", "params", "cause"),
    [
        ("i = $v", {}, r"\$v has no value"),
        ("i = $v", {"v": 1, "w": 2}, "'w', which it does not use"),
        ("i = $v", {"v": 1, "V": 2}, "only in case"),
        ("i = $v", {"v": "one"}, "'one'"),
        ("i = $v", {"v": True}, "BOOLEAN"),
        ("i = $v", {"v": [1]}, "a list is compared with one value"),
        ("s = $v", {"v": 5}, "text is compared"),
        ("s = $v", {"v": "\ud800"}, "surrogate"),
        ("i in $v", {"v": 1}, "must be a list"),
        ("s in $v", {"v": "abc"}, "must be a list"),
        ("s <> 'é' and s NOT IN $V", {"v": "abc"}, "must be a list"),
        ("i in $v", {"v": [[1]]}, "flat list"),
        ("i = $v", {"v": object()}, "of type object"),
    ],
)
def test_wrong_parameters_are_named(rows, where, params, cause):
    with pytest.raises(InvalidInputError, match=cause):
        rows(COLUMNS, where, **params)


def test_text_is_still_found_within_text(rows):
    columns = {"s": ["Ann", "Anna", "Bo"]}
    assert rows(columns, "contains($v, s)", v="Anna") == [0, 1]
    assert rows(columns, "$v in s", v="nna") == [1]
    assert rows(columns, "s in $v", v=["Anna"]) == [1]
