"""Comparisons that round nothing.

SQL converts a literal to the type beside it, so for a column of integers `a >= '1.4'` would pass 1. Here
the literal is replaced by its neighbour among the type's values, on the side that keeps the meaning.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from engine.conditions import plain
from engine.conditions.database import ConditionError
from engine.conditions.functions import SCALAR, Size
from engine.conditions.literals import NULL, Literal, as_float32, is_number
from engine.conditions.scales import Scale, scale_of
from engine.conditions.terms import Scope, Term

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MOMENTS = ("DATE", "TIMESTAMP", "TIMESTAMPTZ", "TIMESTAMP WITH TIME ZONE")
# Looking through so many values is quicker than hashing them.
_SHORT_LIST = 16
# A float64 tells apart all numbers of so many digits.
_FLOAT_DIGITS = 15


def compare(scope: Scope, operator: str, left: Term, right: Term) -> Term:
    """`operator` is =, <, <=, >, >= or IS NOT DISTINCT FROM."""
    for given, other in ((left, right), (right, left)):
        is_list = given.is_bound and given.literal and given.literal.type == "LIST"
        if is_list and not other.literal and scope.type_of(other)[-1] != "]":
            raise ConditionError("a list is compared with one value. Write `name in $list`, with no brackets")
    if operator in _MIRRORED and (left.order is not None or right.order is not None):
        left, right = _ranks(scope, left, right)
    if operator not in _MIRRORED:
        left, right = _read_as_time(scope, left, right), _read_as_time(scope, right, left)
    if _fixedness(left) > _fixedness(right):
        left, right, operator = right, left, _MIRRORED.get(operator, operator)
    if right.literal and (operator not in _MIRRORED or scope.type_of(left) == "JSON"):
        left = _read_as_numbers(scope, left, [right.literal], right.is_bound)
    sql, scale = _measured(scope, left)
    name, test = left.compared, None
    if scale:
        right = scope.folded(right)
    left, right = beside_floats(scope, [left, right])
    if not scale or not right.literal:
        _require_comparable(scope, left, right)
        # No more of the left is read than the right has.
        terms = [replace(left, size=SCALAR), right]
        if right.literal and right.literal.type == scope.plain_inputs.get(name):
            test = plain.comparison(name, operator, right.literal.text, right.literal.type)
        return scope.tested(scope.combine(f"{left.sql} {operator} {right.sql}", terms, "BOOLEAN"), test)
    (neighbours,) = scale.locate([_as_number(scale, left, right.literal, right.is_bound)])
    below, above = neighbours or (None, None)
    limit = below if operator in (">", "<=") else above if operator in _MIRRORED or below == above else None
    if neighbours is None:
        sql = f"{sql} {operator} NULL"
    elif limit is not None:
        sql = f"{sql} {operator} {scope.value(limit, scale.type, right.is_bound)}"
        if scope.plain_inputs.get(name) == scale.type:
            test = plain.comparison(name, operator, limit, scale.type)
    else:
        sql = "false" if operator.startswith("IS") else _always(sql, operator in ("<", ">"))
    return scope.tested(scope.combine(sql, [left, right], "BOOLEAN"), test)


def among(scope: Scope, term: Term, literals: Sequence[Literal], is_bound: bool) -> Term:
    """`term IN (literals)`."""
    if literals:
        term = _read_as_time(scope, term, scope.literal(literals[0], is_bound))
    term = _read_as_numbers(scope, term, literals, is_bound)
    sql, scale = _measured(scope, term)
    if scale:
        located = scale.locate([_as_number(scale, term, literal, is_bound) for literal in literals])
        texts = [pair[0] for pair in located if pair and pair[0] and pair[0] == pair[1]]
        kind, has_null = scale.type, None in located
    else:
        literals, has_null = [each for each in literals if each != NULL], NULL in literals
        kinds = {each.type: each for each in literals}
        for sample in kinds.values():
            _require_comparable(scope, term, scope.literal(sample, is_bound))
        kind, texts = scope.type_of(term), [each.text for each in literals]
        if kinds.keys() - {"VARCHAR", kind} or (kind != "VARCHAR" and not is_bound):
            kind = ""
    if not texts or term.literal == NULL:
        sql = _always(sql, False)
    elif not kind:
        sql = f"{sql} IN ({', '.join(scope.literal(each, is_bound).sql for each in literals)})"
    elif not is_bound or len(texts) <= _SHORT_LIST:
        sql = f"{sql} IN ({', '.join(scope.value(text, kind, is_bound) for text in texts)})"
    elif scope.lambdas:  # which can hold no subquery
        scope.spend(Size((len(texts),)))
        sql = f"list_contains({scope.values(texts, kind)}, {sql})"
    else:
        sql = f"{sql} IN (SELECT unnest({scope.values(texts, kind)}))"
    found = scope.combine(f"({sql}) OR NULL" if has_null else sql, [term], "BOOLEAN")
    if texts and not has_null and scope.plain_inputs.get(term.compared) == kind:
        is_fitted = scale or all(each.type == kind for each in literals)
        scope.tested(found, plain.membership(term.compared, texts, kind) if is_fitted else None)
    return replace(found, is_bound=found.is_bound or is_bound)


def require_unrounded(scope: Scope, terms: Sequence[Term]) -> None:
    """Refuse a literal that SQL would round to the type of another of these terms, or of its items."""
    literals = [each for term in terms if term.literal for each in term.literal.items or [term.literal]]
    texts = [each for each in literals if each.type == "VARCHAR" and re.match(r"\s*[-+.]?\d", each.text)]
    long_numbers = [each for each in literals if each.type in ("BIGINT", "HUGEINT")]
    for term in terms if texts or long_numbers else ():
        kind = "" if term.literal else re.sub(r"^MAP\((.+?), .*|(\[\d*\])+$", r"\1", scope.type_of(term))
        if scale := term.stored[1] if term.stored else scale_of(kind):
            suspects = texts + ([] if scale.step else long_numbers)
            for literal, pair in zip(suspects, scale.locate(suspects), strict=True):
                if pair and pair[0] != pair[1]:
                    raise ConditionError(
                        f"{literal.text[:50]!r} would be rounded to {kind}. Cast it to the type that you mean"
                    )


def are_float32(terms: Sequence[Term]) -> bool:
    """Whether there are floats among the terms that vary, and all are stored as float32."""
    floats = (term for term in terms if not term.is_constant and "DOUBLE" in (term.type or "DOUBLE"))
    return {term.is_float32 for term in floats} == {True}


def beside_floats(scope: Scope, terms: Sequence[Term]) -> list[Term]:
    """Beside a float32 that prints as 4.7, that literal is the same number."""
    if not are_float32(terms):
        return list(terms)
    return [scope.literal(as_float32(t.literal), t.is_bound) if t.literal else t for t in terms]


def _fixedness(term: Term) -> int:
    """The greater goes on the right, and is fitted to the other."""
    return term.is_constant + bool(term.literal) + (bool(term.literal) and term.type in ("VARCHAR", "NULL"))


def _measured(scope: Scope, term: Term) -> tuple[str, Scale | None]:
    if term.stored:
        return term.stored
    scale = scale_of(scope.type_of(term))
    return scale.reading.format(term.sql) if scale else term.sql, scale


def _read_as_numbers(scope: Scope, term: Term, literals: Sequence[Literal], is_bound: bool) -> Term:
    """SQL would give text the type of the numbers beside it, and so find '5.4' equal to 5."""
    numbers = (is_number(each) and len(each.text) <= _FLOAT_DIGITS for each in literals)
    if literals and not is_bound and all(numbers) and scope.type_of(term) in ("VARCHAR", "JSON"):
        return scope.combine(f"{term.sql}::DOUBLE", [term], "DOUBLE")
    return term


def _read_as_time(scope: Scope, term: Term, other: Term) -> Term:
    """Beside a date, SQL would drop the time of day from text."""
    if not term.literal and scope.type_of(term) == "VARCHAR" and scope.type_of(other) in _MOMENTS:
        return scope.combine(f"{term.sql}::TIMESTAMPTZ", [term])
    return term


def _as_number(scale: Scale, term: Term, literal: Literal, is_bound: bool) -> Literal:
    """As in SQL, `flag = true` suits a column of 0 and 1. For a parameter, it is a mistake."""
    if literal.type == "BOOLEAN" and scale.kind == "NUMBER" and not is_bound:
        return Literal("INTEGER", str(int(literal.text == "true")))
    if not term.is_float32 or scale.step:
        return literal
    is_quoted = literal.type == "VARCHAR" and re.fullmatch(r"-?\d*\.\d+", literal.text)
    return as_float32(Literal("DOUBLE", literal.text) if is_quoted else literal)


def _always(sql: str, verdict: bool) -> str:
    return f"CASE WHEN {sql} IS NOT NULL THEN {verdict} END"


def _require_comparable(scope: Scope, left: Term, right: Term) -> None:
    """Refuse text that SQL would round to the type of the other side."""
    kinds = [scope.type_of(left), scope.type_of(right)]
    for (text, other), term in zip((kinds, kinds[::-1]), (left, right), strict=True):
        is_plain = text.rstrip("[]") in ("VARCHAR", "JSON") and scale_of(other.rstrip("[]"))
        is_nested = other.startswith(("STRUCT", "TUPLE", "MAP")) and text.count("VARCHAR") > other.count(
            "VARCHAR"
        )
        if (is_plain or is_nested) and not term.literal:
            raise ConditionError(f"text is compared with a value of type {other}. Quote it, or cast the text")
    require_unrounded(scope, [left, right])


def _ranks(scope: Scope, *terms: Term) -> list[Term]:
    """The places of ordered categories, and of what they are compared with, in their order."""
    order, *others = {term.order for term in terms if term.order is not None}
    if others or not order:
        raise ConditionError("these categories have no single order. List those that you want with IN")
    ranks, unknown = [], "is none of the ordered categories"
    for term in terms:
        if term.literal and term.literal != NULL and term.literal.text not in order:
            raise ConditionError(f"{term.literal.text[:50]!r} {unknown} ({', '.join(order[:20])})")
        place = f"list_position({scope.values(order, 'VARCHAR')}, {term.sql}::VARCHAR)"
        failure = f"error(concat({term.sql}, ' {unknown}'))"
        sql = f"CASE WHEN {term.sql} IS NOT NULL THEN coalesce({place}, {failure}) END"
        ranks.append(scope.combine(sql, [term], "INTEGER"))
    return ranks
