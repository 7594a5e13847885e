"""The values that a type of number or time can hold, and where a literal lies among them."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Context, Decimal, InvalidOperation
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from engine.conditions.database import ConditionError, ask
from engine.conditions.literals import Literal

Neighbours = tuple[str | None, str | None]
"""The greatest value not above a literal and the least not below it, where there are such."""

_BITS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
_SECONDS = {"s": Fraction(1), "ms": Fraction(1, 10**3), "us": Fraction(1, 10**6), "ns": Fraction(1, 10**9)}
_DAY = Fraction(86400)
_MOMENT = "TIMESTAMPTZ"
# DuckDB's parser drops these.
_BELOW_MICROSECONDS = re.compile(r"\.\d{6}(\d+)")
# Beyond 10 to this power, or its inverse, no type tells two numbers apart.
_EXTREME = 400


class Scale(NamedTuple):
    """The multiples of `step` that a type holds or, if that is 0, the floats."""

    kind: str
    """NUMBER, or the type as which a literal is read."""
    type: str
    """Of the values after `reading`."""
    step: Fraction = Fraction(0)
    """For times, in seconds."""
    least: int = -(1 << 63)
    most: int = (1 << 63) - 1
    places: int = 0
    reading: str = "{}"
    """Makes a number of a value."""

    def locate(self, literals: Sequence[Literal]) -> list[Neighbours | None]:
        """Each literal's neighbours, or None for null and NaN."""
        present = [literal for literal in literals if literal.type != "NULL"]
        for kind in {literal.type for literal in present} - {"VARCHAR"}:
            if getattr(scale_of(kind), "kind", None) != self.kind:
                wanted = {"NUMBER": "a number", _MOMENT: "a date"}.get(
                    self.kind, f"a value of type {self.kind}"
                )
                raise ConditionError(f"{wanted} is compared with a value of type {kind}")
        texts = [literal.text for literal in present]
        found = map(self._around_number, texts) if self.kind == "NUMBER" else iter(self._around_times(texts))
        return [None if literal.type == "NULL" else next(found) for literal in literals]

    def _around_number(self, text: str) -> Neighbours | None:
        try:
            value = Decimal(text)
        except InvalidOperation:
            raise ConditionError(f"a number is compared with the text {text[:50]!r}") from None
        if value.is_nan():
            return None
        if not self.step:
            return _around_float(value)
        if value.is_infinite() or (value and abs(value.adjusted()) > _EXTREME):
            value = Decimal(f"1e{_EXTREME if value.copy_abs() > 1 else -_EXTREME}").copy_sign(value)
        return self._around(*value.as_integer_ratio())

    def _around_times(self, texts: list[str]) -> list[Neighbours]:
        sql = f"""select list_transform(from_json(?, '["VARCHAR"]'), lambda t: epoch_us(t::{self.kind}))"""
        found = []
        for text, microseconds in zip(texts, *ask(sql, [json.dumps(texts)]), strict=True):
            if microseconds is None:  # infinity
                microseconds = (-1 if "-" in text else 1) * 10**_EXTREME
            finer = Fraction(f"0.{match[1][:_EXTREME]}") if (match := _BELOW_MICROSECONDS.search(text)) else 0
            if finer and self.kind == "INTERVAL":
                raise ConditionError(f"the interval {text[:50]!r} is finer than a microsecond")
            found.append(self._around(*((microseconds + finer) * _SECONDS["us"]).as_integer_ratio()))
        return found

    def _around(self, numerator: int, denominator: int) -> Neighbours:
        below, rest = divmod(numerator * self.step.denominator, denominator * self.step.numerator)
        above = below + bool(rest)
        return (
            self._text(min(below, self.most)) if below >= self.least else None,
            self._text(max(above, self.least)) if above <= self.most else None,
        )

    def _text(self, steps: int) -> str:
        return f"{Decimal(f'{steps}e-{self.places}'):f}" if self.places else str(steps)


def _around_float(value: Decimal) -> Neighbours:
    """Digits that are a float's own, printed to some length, mean that float: 0.1 does, 2**53 + 1 not."""
    nearest = float(value)
    exact, digits = Decimal(nearest), len(value.as_tuple().digits)
    is_whole = value.as_tuple().exponent == 0
    if Context(digits).plus(exact) == value or (not is_whole and Decimal(repr(nearest)) == value):
        return repr(nearest), repr(nearest)
    below, above = sorted([nearest, math.nextafter(nearest, math.inf if value > exact else -math.inf)])
    return repr(below), repr(above)


@lru_cache(maxsize=256)
def scale_of(kind: str) -> Scale | None:
    """Of a SQL type, if it is a number or a time."""
    if bits := _BITS.get(kind.removeprefix("U")):
        least = 0 if kind.startswith("U") else -(1 << (bits - 1))
        return Scale("NUMBER", kind, Fraction(1), least, least + (1 << bits) - 1)
    if match := re.fullmatch(r"DECIMAL\((\d+),(\d+)\)", kind):
        most, places = 10 ** int(match[1]) - 1, int(match[2])
        return Scale("NUMBER", kind, Fraction(1, 10**places), -most, most, places)
    if kind in ("FLOAT", "DOUBLE"):
        return Scale("NUMBER", "DOUBLE", reading="{}::DOUBLE")
    if kind == "DATE":
        return Scale(_MOMENT, "BIGINT", _DAY, reading="({} - DATE '1970-01-01')")
    if match := re.fullmatch(r"(TIMESTAMP)(?:TZ| WITH TIME ZONE)?(_.?S)?|TIME(_NS)?|INTERVAL", kind):
        unit = "ns" if kind.endswith("_NS") else "us"
        family = _MOMENT if match[1] else kind.removesuffix("_NS")
        return Scale(family, "BIGINT", _SECONDS[unit], reading=f"epoch_{unit}({{}})")
    return None


def stored_scale(kind: pa.DataType) -> Scale:
    """Of a column of times, read as the integers that it holds. DuckDB would drop some nanoseconds."""
    types = pa.types
    if types.is_date(kind):
        return Scale(_MOMENT, "BIGINT", _DAY if types.is_date32(kind) else _SECONDS["ms"])
    family = _MOMENT if types.is_timestamp(kind) else "TIME" if types.is_time(kind) else "INTERVAL"
    return Scale(family, "BIGINT", _SECONDS[kind.unit])
