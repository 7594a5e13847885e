"""Translated expressions, with the columns and the bound values that they use."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from engine.conditions.database import ConditionError, ask, quoted, session
from engine.conditions.functions import NOTHING, SCALAR, Size
from engine.conditions.literals import NULL, Literal, real
from engine.conditions.plain import Test
from engine.conditions.scales import Scale, scale_of

# The work for one row, beyond a few passes over it. In bytes made; so many also take well under a second.
MOST_WORK = 64 << 20
# Reading a byte counts as this much of making one.
READING = 0.25
# So does an operator on numbers, whose result DuckDB holds for only a few rows at a time.
_STEP = Size((READING,))
# A product of more columns' lengths than this is of no use for any real row.
_MOST_POWERS = 4

_INPUT = re.compile(r"\binput_\d+")
_VALUE = re.compile(r"\$(value_\d+)")


@dataclass(slots=True)
class Term:
    """An expression, whose SQL can stand beside any operator."""

    sql: str
    type: str | None = None
    """Asked of DuckDB when it is needed."""
    size: Size = SCALAR
    is_constant: bool = False
    is_bound: bool = False
    """Whether it holds a parameter's value, which must stay out of the SQL."""
    literal: Literal | None = None
    stored: tuple[str, Scale] | None = None
    """For a column of times, its integers."""
    order: tuple[str, ...] | None = None
    """For ordered categories."""
    is_float32: bool = False
    """Whether its floats are stored as such, and unchanged. DuckDB gets them as float64."""

    @property
    def compared(self) -> str:
        """What stands for it beside a literal."""
        return self.stored[0] if self.stored else self.sql


class Scope:
    """What the terms of one condition share."""

    def __init__(self) -> None:
        self.work = NOTHING
        self.lambdas: list[Size] = []
        """The sizes of the lists whose lambdas are being translated."""
        self.plain_inputs: dict[str, str] = {}
        """The columns that Arrow can compare, and their types."""
        self.tests: dict[str, Test] = {}
        """By its SQL, Arrow's equal of each term that has one."""
        self._types: dict[str, str] = {}
        self._values: dict[str, str] = {}

    def input(self, kind: str, size: Size = SCALAR) -> Term:
        """A new name for a column or a lambda's variable."""
        name = f"input_{len(self._types)}"
        self._types[name] = kind
        return Term(name, kind, size)

    def combine(self, sql: str, terms: Sequence[Term], kind: str | None = None, size: Size = SCALAR) -> Term:
        """An expression over these terms. Its work is counted before DuckDB has seen it."""
        read = (term.size * READING for term in terms if term.size is not SCALAR)
        self.spend(sum(read, _STEP if size is SCALAR else size))
        is_constant = all(term.is_constant for term in terms)
        return Term(f"({sql})", kind, size, is_constant, any(term.is_bound for term in terms))

    def tested(self, term: Term, test: Test | None) -> Term:
        """The term, which gives what this test does."""
        if test is not None:
            self.tests[term.sql] = test
        return term

    def spend(self, work: Size) -> None:
        """Count some work for each row."""
        self.work += work
        if not self.work.factors[0] <= MOST_WORK or len(self.work.factors) > _MOST_POWERS + 1:
            raise too_much_work()

    def literal(self, value: Literal, is_bound: bool = False) -> Term:
        """A literal as a term."""
        size = Size((1 + len(value.text) + sum(SCALAR.factors[0] + len(item.text) for item in value.items),))
        if value.type == "LIST":
            kinds = {item.type for item in value.items}
            if is_bound and len(kinds) == 1 and "NULL" not in kinds:
                sql = self.values([item.text for item in value.items], *kinds)
            else:
                sql = f"[{', '.join(self.literal(item, is_bound).sql for item in value.items)}]"
            return Term(sql, None, size, True, is_bound, value)
        if value.type == "NULL":
            sql = "NULL"
        elif not is_bound and re.match("DECIMAL|INTEGER", value.type):
            sql = f"({value.text})"  # DuckDB then fits its type to its neighbours'.
        else:
            sql = self.value(value.text, value.type, is_bound)
        return Term(
            sql, value.type, size if value.type in ("VARCHAR", "BLOB") else SCALAR, True, is_bound, value
        )

    def value(self, text: str, kind: str, is_bound: bool) -> str:
        """SQL for a value of a type. Bare text can still become a date, say."""
        if is_bound:
            text.encode()  # DuckDB answers a lone surrogate with an error that does not name the cause.
            self._values[name := f"value_{len(self._values)}"] = text
        sql = f"${name}" if is_bound else quoted(text)
        return sql if kind == "VARCHAR" else f"({sql}::{kind})"

    def values(self, texts: Sequence[str], kind: str) -> str:
        """SQL for a bound list. DuckDB takes one text much faster than a list of Python's."""
        bound = self.value(json.dumps(texts, ensure_ascii=False), "VARCHAR", True)
        return f"""(from_json({bound}, '["VARCHAR"]')::{kind}[])"""

    def bound_in(self, sql: str) -> dict[str, str]:
        """The values that some SQL needs."""
        return {name: self._values[name] for name in _VALUE.findall(sql) if name in self._values}

    def type_of(self, term: Term) -> str:
        """The name of a term's SQL type."""
        if term.type is None:
            names = sorted(self._types.keys() & set(_INPUT.findall(term.sql)))
            inputs = "".join(f", NULL::{self._types[name]} AS {name}" for name in names)
            sql = f"SELECT {term.sql} FROM (SELECT 0{inputs}) LIMIT 0"
            term.type = _type_of(sql, tuple(self.bound_in(sql).items()))
        return term.type

    def folded(self, term: Term) -> Term:
        """A constant expression of a number or a time as the literal that it gives."""
        if term.literal or not term.is_constant:
            return term
        sql = f"SELECT typeof(v), v::VARCHAR, try_cast(v AS DOUBLE) FROM (SELECT {term.sql} AS v)"
        kind, text, as_float = ask(sql, self.bound_in(sql))
        if text is not None and not scale_of(kind):
            return replace(term, type=kind)
        value = (
            NULL if text is None else real(as_float) if kind in ("FLOAT", "DOUBLE") else Literal(kind, text)
        )
        return self.literal(value, term.is_bound)


def too_much_work() -> ConditionError:
    """The error for a condition that could exhaust memory."""
    return ConditionError(f"it could take over {MOST_WORK >> 20} MB of text or lists for one row")


@lru_cache(maxsize=256)
def _type_of(sql: str, values: tuple[tuple[str, str], ...]) -> str:
    with session() as connection:
        return str(connection.execute(sql, dict(values)).description[0][1])
