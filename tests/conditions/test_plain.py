"""Arrow's verdicts on plain conditions are DuckDB's."""

from datetime import date, datetime

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.conditions.condition import Condition
from engine.conditions.literals import parameters

NUMBERS = [0, 1, -1, 127, 300, 2**53 + 1, 2**63, 0.5, 0.1, -0.0, 1e300, float("inf"), "1.4"]
TIMES = [date(2020, 1, 1), datetime(2020, 1, 1, 12), "2020-01-02", date(9999, 1, 1)]
TEXTS = ["", "a", "A", "é", "z", "a\0b", "\U0001f600", "\uffff"]
COLUMNS = {
    "tiny": (pa.array([0, 1, -1, 127, None, -128, 5, 0], pa.int8()), NUMBERS),
    "huge": (pa.array([0, 1, 2**53, 2**53 + 1, 2**63, None, 2**64 - 1, 300], pa.uint64()), NUMBERS),
    "x": (pa.array([0.0, -0.0, 0.1, np.nan, np.inf, None, 1e300, 2.0**53]), NUMBERS),
    "f": (pa.array([0.0, -0.0, 0.1, np.nan, -np.inf, None, 0.5, 300], pa.float32()), NUMBERS),
    "s": (pa.array([None, *TEXTS[1:]]), TEXTS),
    "flag": (pa.array([True, False, None, True] * 2), [True, False]),
    "day": (pa.array([date(2020, 1, 1), date(2020, 1, 2), None, date(1900, 1, 1)] * 2), TIMES),
    "moment": (pa.array([1577836800, 1577880000, None, -1] * 2, pa.timestamp("s")), TIMES),
}
TABLE = pa.table({name: values for name, (values, _) in COLUMNS.items()})
FORMS = ["{} = {}", "{} != {}", "{} < {}", "{1} <= {0}", "{} between {} and {}", "{} not in ({}, {})"]


def verdicts(where, params):
    condition = Condition(where, TABLE.schema, parameters(params))
    columns = {name: values for name, (values, _) in COLUMNS.items()}
    return condition.is_plain, condition.passes(np.arange(len(TABLE)), columns).tolist()


@st.composite
def conditions(draw, params, depth=2):
    if depth and (form := draw(st.sampled_from(["", "not ({})", "({} and {})", "({} or {})"]))):
        return form.format(*(draw(conditions(params, depth - 1)) for _ in range(form.count("{"))))
    name, form = draw(st.sampled_from(list(COLUMNS))), draw(st.sampled_from([*FORMS, "{} is null"]))
    names = [f"v{len(params) + number}" for number in range(form.count("{") - 1)]
    params.update({each: draw(st.sampled_from(COLUMNS[name][1])) for each in names})
    return form.format(name, *(f"${each}" for each in names))


@settings(max_examples=100)
@given(st.data())
def test_both_judges_agree(data):
    params = {}
    where = data.draw(conditions(params))
    assert verdicts(f"coalesce({where}, false)", params) == (False, verdicts(where, params)[1])


def test_ordinary_conditions_are_plain():
    params = {"s": "a", "list": [0, 1], "since": date(2020, 1, 1)}
    where = "s = $s and tiny in $list and day >= $since and x < 0.5 and not flag and id < 5 or f is null"
    assert verdicts(where, params) == (True, [False, True, False, True, False, True, False, False])
