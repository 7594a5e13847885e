"""From DuckDB's tree of a condition to SQL that keeps our rules. What is not known here is refused."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.conditions import functions, plain, syntax
from engine.conditions.comparisons import among, are_float32, beside_floats, compare, require_unrounded
from engine.conditions.database import ConditionError, quoted
from engine.conditions.functions import EXPANSION, MOST_COMPUTED_LENGTH, NOTHING, SCALAR, Size
from engine.conditions.literals import NULL, Literal, Parameters, is_number, real
from engine.conditions.scales import scale_of
from engine.conditions.syntax import Node
from engine.conditions.terms import Scope, Term

_COMPARISONS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_NOT_DISTINCT_FROM": "IS NOT DISTINCT FROM",
}
_NEGATIONS = {
    "COMPARE_NOTEQUAL": "COMPARE_EQUAL",
    "COMPARE_DISTINCT_FROM": "COMPARE_NOT_DISTINCT_FROM",
    "COMPARE_NOT_IN": "COMPARE_IN",
    "COMPARE_NOT_BETWEEN": "COMPARE_BETWEEN",
    "OPERATOR_IS_NOT_NULL": "OPERATOR_IS_NULL",
}
_CALLS = {"OPERATOR_COALESCE": "coalesce", "ARRAY_CONSTRUCTOR": "list_value"}
_REFUSED = {"STAR": "a * or COLUMNS", "WINDOW": "a window function", "SUBQUERY": "a subquery"}
# Some rules write a term twice, which nesting would multiply. So the SQL is limited, by the text's length.
_SQL_FOR_A_CHARACTER, _SPARE_SQL = 32, 1 << 17
_MOST_NESTED_COPYING = 5
# The bytes of a list are taken as items of this size, a string's offset.
_ITEM = 4


class Translator:
    """Translates one condition. `column` gives the term for a name, or raises."""

    def __init__(
        self, text: str, parameters: Parameters, scope: Scope, column: Callable[[str], Term]
    ) -> None:
        self._text, self._source = text, text.encode()
        self._parameters = {name.lower(): value for name, value in parameters}
        self._unused = {name.lower(): name for name, _ in parameters}
        if len(self._unused) < len(parameters):
            raise ConditionError("two names in params differ only in case")
        self._scope, self._column = scope, column
        self._variables: dict[str, Term] = {}
        self._copying = 0

    def condition(self) -> str:
        """The SQL."""
        term = self._term(syntax.parse(self._text))
        if self._unused:
            raise ConditionError(f"params has {min(self._unused.values())!r}, which it does not use")
        # DuckDB would pass any number but 0, and a shell leaves just "year" of an unquoted year > 1990.
        if (kind := self._scope.type_of(term)) not in ("BOOLEAN", "NULL", '"NULL"'):
            raise ConditionError(f"it gives {kind} values, not true or false")
        return term.sql

    def _term(self, node: Node, keep_nan: bool = False) -> Term:
        scope, kind = self._scope, node.get("type", "")
        if kind in _NEGATIONS:
            return self._not(self._term(node | {"type": _NEGATIONS[kind]}))
        match node["class"]:
            case "COLUMN_REF":
                return self._named(*node["column_names"])
            case "CONSTANT":
                if literal := syntax.constant(node, self._source):
                    return scope.literal(literal)
                sql = syntax.printed(json.dumps(node | {"alias": ""}))
                return scope.combine(sql, [], size=Size((len(sql),)))
            case "PARAMETER":
                if (name := node["identifier"].lower()) not in self._parameters:
                    raise ConditionError(f"the parameter ${node['identifier']} has no value")
                self._unused.pop(name, None)
                return scope.literal(self._parameters[name], is_bound=True)
            case "COMPARISON":
                term = compare(scope, _COMPARISONS[kind], self._term(node["left"]), self._term(node["right"]))
            case "BETWEEN":
                value, lower, upper = (self._term(node[part]) for part in ("input", "lower", "upper"))
                term = self._joined(
                    "AND", [compare(scope, ">=", value, lower), compare(scope, "<=", value, upper)]
                )
            case "CONJUNCTION":
                term = self._joined(
                    kind.removeprefix("CONJUNCTION_"), list(map(self._term, node["children"]))
                )
            case "CASE":
                tests = [self._term(check["when_expr"]) for check in node["case_checks"]]
                results = [self._term(check["then_expr"]) for check in node["case_checks"]]
                term = self._case(tests, [*results, self._term(node["else_expr"])])
            case "CAST":
                term = self._cast(self._term(node["child"]), syntax.cast_type(node), node["try_cast"])
            case "COLLATE":
                child, names = self._term(node["child"]), node["collation"].split(".")
                sql = f"{child.sql} COLLATE " + ".".join(quoted(name, '"') for name in names)
                term = scope.combine(sql, [child], "VARCHAR", child.size * EXPANSION)
            case "LAMBDA":  # Outside a function of lists, the arrow is JSON's.
                term = self._call("json_extract", [node["lhs"], node["expr"]])
            case "FUNCTION":
                term = self._call(node["function_name"].lower(), syntax.arguments(node))
                if syntax.is_in_parameter(node, self._source):
                    # DuckDB would look for a substring, so that "Ann" were in "Anna".
                    given = self._parameters[syntax.arguments(node)[0]["identifier"].lower()]
                    if given.type == "VARCHAR":
                        raise ConditionError("the parameter after IN must be a list")
            case "OPERATOR" if kind in _CALLS:
                term = self._call(_CALLS[kind], node["children"])
            case "OPERATOR" if node["children"]:
                term = self._operator(kind, *map(self._term, node["children"]))
            case other:
                raise ConditionError(f"a condition cannot hold {_REFUSED.get(other, 'a ' + other.lower())}")
        if len(term.sql) > _SQL_FOR_A_CHARACTER * len(self._text) + _SPARE_SQL:
            raise ConditionError("it is nested too deeply")
        if keep_nan or term.literal or scope.type_of(term) not in ("FLOAT", "DOUBLE"):
            return term
        return self._only_if(
            "NOT isnan({})", replace(term, is_float32=term.is_float32 or term.type == "FLOAT")
        )

    def _named(self, name: str, *fields: str) -> Term:
        term = self._variables.get(name.lower()) or self._column(name)
        for field in fields:
            term = self._operator("STRUCT_EXTRACT", term, self._scope.literal(Literal("VARCHAR", field)))
        return term

    def _not(self, term: Term) -> Term:
        scope = self._scope
        test = plain.negation(scope.tests.get(term.sql))
        return scope.tested(scope.combine(f"NOT {term.sql}", [term], "BOOLEAN"), test)

    def _joined(self, word: str, terms: Sequence[Term]) -> Term:
        scope, texts = self._scope, [term.sql for term in terms]
        test = plain.joined(word, list(map(scope.tests.get, texts)))
        return scope.tested(scope.combine(f" {word} ".join(texts), terms, "BOOLEAN"), test)

    def _only_if(self, test: str, term: Term, otherwise: str = "NULL") -> Term:
        sql = f"(CASE WHEN {test.format(term.sql)} THEN {term.sql} ELSE {otherwise} END)"
        return replace(term, sql=sql, literal=None, stored=None)

    def _case(self, tests: Sequence[Term], results: Sequence[Term]) -> Term:
        results = beside_floats(self._scope, results)
        require_unrounded(self._scope, results)
        checks = " ".join(f"WHEN {a.sql} THEN {b.sql}" for a, b in zip(tests, results[:-1], strict=True))
        size = sum((result.size for result in results), NOTHING)
        term = self._scope.combine(f"CASE {checks} ELSE {results[-1].sql} END", [*tests, *results], size=size)
        return replace(term, order=_order_among(results), is_float32=are_float32(results))

    def _operator(self, kind: str, first: Term, *rest: Term) -> Term:
        scope = self._scope
        match kind:
            case "OPERATOR_NOT":
                return self._not(first)
            case "OPERATOR_IS_NULL":
                test = plain.is_null(first.compared) if first.compared in scope.plain_inputs else None
                return scope.tested(scope.combine(f"{first.sql} IS NULL", [first], "BOOLEAN"), test)
            case "OPERATOR_TRY":
                return replace(first, sql=f"TRY({first.sql})", literal=None, stored=None)
            case "COMPARE_IN":
                items = [scope.folded(item) for item in rest]
                singles = [item.literal for item in items if item.literal and item.literal.type != "LIST"]
                others = [item for item in items if not item.literal or item.literal.type == "LIST"]
                found = [among(scope, first, singles, any(t.is_bound for t in items))] if singles else []
                return self._joined("OR", found + [compare(scope, "=", first, item) for item in others])
            case "STRUCT_EXTRACT" | "ARRAY_EXTRACT" | "ARRAY_SLICE" if first.literal == NULL:
                return first
            case "STRUCT_EXTRACT" if rest[0].literal:
                sql = f"({first.sql})." + quoted(rest[0].literal.text, '"')
            case "ARRAY_EXTRACT":
                if scope.type_of(first).startswith("MAP"):
                    require_unrounded(scope, [first, *rest])
                sql = f"({first.sql})[{rest[0].sql}]"
            case "ARRAY_SLICE":
                # An end that is left out is an empty list in the tree, and a dash before a step.
                blanks = ("", "-" if len(rest) > 2 else "", "")
                ends = (b if end.sql == "[]" else end.sql for end, b in zip(rest, blanks, strict=False))
                sql = f"({first.sql})[{':'.join(ends)}]"
            case _:
                raise ConditionError(f"a condition cannot hold {kind.lower()}")
        return replace(scope.combine(sql, [first, *rest], size=first.size), is_float32=first.is_float32)

    def _cast(self, term: Term, target: str, is_tried: bool) -> Term:
        scope, literal = self._scope, term.literal
        if math.prod(map(int, re.findall(r"\[(\d+)\]", target))) > MOST_COMPUTED_LENGTH:
            raise ConditionError(f"an array can have {MOST_COMPUTED_LENGTH} items. Cast to a list")
        kind = scope.type_of(Term(f"NULL::{target}"))
        scale = scale_of(kind)
        if literal and not is_tried:
            # DuckDB would round a decimal twice on its way to a float, and drop a time's nanoseconds.
            if kind == "DOUBLE" and literal.type.startswith("DECIMAL"):
                return scope.literal(real(float(literal.text)), term.is_bound)
            is_time = kind in ("TIMESTAMP", "TIMESTAMP WITH TIME ZONE", "TIME")
            if literal.type == "VARCHAR" and is_time:
                return scope.literal(Literal(kind, literal.text), term.is_bound)
            if kind == "BOOLEAN" and literal.text in ("t", "f"):  # DuckDB 1's true and false
                return scope.literal(Literal(kind, str(literal.text == "t").lower()), term.is_bound)
        if term.is_float32 and kind == "VARCHAR" and scope.type_of(term) == "DOUBLE":
            term = self._cast(term, "FLOAT", is_tried)  # which prints with its own digits
        size = SCALAR if scale or kind == "BOOLEAN" else term.size * (1 if kind == term.type else EXPANSION)
        return scope.combine(f"{'TRY_' * is_tried}CAST({term.sql} AS {target})", [term], kind, size)

    def _call(self, name: str, nodes: Sequence[Node]) -> Term:
        if name in functions.AGGREGATING and len(nodes) == 2:
            summary = self._term(nodes[1]).literal
            return self._call(
                f"list_{summary.text.lower() if summary else 'aggregate by a column'}", nodes[:1]
            )
        if name not in functions.ALLOWED - functions.AGGREGATING or (name == "age" and len(nodes) < 2):
            raise ConditionError(f"{name} is not among the functions of a row that a condition can call")
        if name in functions.FILTERS or name in functions.TRANSFORMS:
            return self._each_item(name, nodes)
        self._copying += name in functions.COPYING
        if self._copying > _MOST_NESTED_COPYING:
            raise ConditionError("it is nested too deeply")
        terms = [self._term(node, keep_nan=name in functions.PASSING_NAN) for node in nodes]
        self._copying -= name in functions.COPYING
        labels = [node["alias"] for node in nodes]
        if name in ("struct_pack", "struct_insert"):  # A column gives its name to its field.
            first = name == "struct_insert"
            labels[first:] = (n["alias"] or n.get("column_names", [""])[-1] for n in nodes[first:])
        return self._rewritten(name, terms) or self._applied(name, terms, labels)

    def _rewritten(self, name: str, terms: Sequence[Term]) -> Term | None:
        """The calls that are put in other words."""
        scope, literals = self._scope, [term.literal for term in terms if term.literal]
        match name, terms:
            case "list_value", _ if len(literals) == len(terms) and all(x.type != "LIST" for x in literals):
                return scope.literal(Literal("LIST", items=tuple(literals)), any(t.is_bound for t in terms))
            case _, [Term(literal=Literal("LIST", _, items)) as values, term] if name in functions.MEMBERSHIP:
                return among(scope, term, [item for item in items if item != NULL], values.is_bound)
            case "contains", [Term(is_bound=True, literal=Literal(kind)), _] if kind != "NULL" and (
                kind != "VARCHAR" or scope.type_of(terms[1]) != kind
            ):
                raise ConditionError("the parameter after IN must be a list")
            case "isnan", [term]:
                return self._operator("OPERATOR_IS_NULL", term)
            case "nullif", [term, other]:
                return self._case([compare(scope, "=", term, other)], [scope.literal(NULL), term])
            case "if", [test, *results] if len(results) == 2:
                return self._case([test], results)
            case _, [term, Term(literal=Literal("VARCHAR", pattern))] if (
                name in functions.PATTERNS and pattern.count("%") > 2 and " COLLATE " not in term.sql
            ):
                return self._like(name, term, pattern, terms[1].is_bound)
            case _ if NULL in literals and (name in functions.TIMES or name in functions.NUMBERS):
                # A column of nothing but nulls has no type by which DuckDB could choose a function.
                return scope.literal(NULL)
        return None

    def _applied(self, name: str, terms: list[Term], labels: Sequence[str]) -> Term:
        scope, order = self._scope, _order_among(terms) if name in functions.ORDERING else None
        if order is not None and name not in functions.GATHERING | {"coalesce"}:
            raise ConditionError(f"{name} would not follow the order of the categories. Compare them instead")
        if order and name in functions.GATHERING:
            order = ()  # Lists and rows are compared as text, so only = and IN are left.
        if name in functions.KEEPING or name in functions.TESTS:
            terms = beside_floats(scope, terms)
        if name not in functions.TEXTUAL:
            require_unrounded(scope, terms)
        sizes = [term.size for term in terms]
        if name in functions.REPEATING and len(terms) > 1 and not is_number(terms[1].literal):
            failure = f"error('a length that {name} computes can be {MOST_COMPUTED_LENGTH} at most')"
            terms[1] = self._only_if(f"coalesce({{}} <= {MOST_COMPUTED_LENGTH}, true)", terms[1], failure)
        literals = [term.literal for term in terms]
        scope.spend(functions.extra_work(name, sizes, literals))
        size = functions.result_size(name, sizes, literals)
        if scope.lambdas and name in functions.MULTIPLYING and sum(not t.is_constant for t in terms) > 1:
            size *= scope.lambdas[-1]  # One item may be as long as its whole list.
        if name in functions.DIVISIONS and len(terms) == 2:
            terms[1] = self._only_if("{} <> 0", terms[1])
        if name in functions.DOMAINS:
            terms = [self._only_if(functions.DOMAINS[name], term) for term in terms]
        given = (
            f"{quoted(n, chr(34))} := {t.sql}" if n else t.sql for n, t in zip(labels, terms, strict=True)
        )
        sql = f"{name if name == 'coalesce' else quoted(name, chr(34))}({', '.join(given)})"
        term = scope.combine(sql, terms, "BOOLEAN" if name in functions.TESTS else None, size)
        keeps_floats = name in functions.KEEPING or (name, len(terms)) == ("-", 1)
        return replace(term, order=order, is_float32=keeps_floats and are_float32(terms))

    def _like(self, name: str, term: Term, pattern: str, is_bound: bool) -> Term:
        """As a regular expression, which takes linear time where LIKE would try every way to match.

        It knows no collation.
        """
        if name.endswith("*"):
            term, pattern = self._applied("lower", [term], [""]), pattern.lower()
        regex = "".join({"%": ".*", "_": "."}.get(c) or f"\\x{{{ord(c):x}}}" for c in pattern)
        sql = f"regexp_full_match({term.sql}, {self._scope.value(regex, 'VARCHAR', is_bound)}, 's')"
        found = self._scope.combine(sql, [term], "BOOLEAN")
        return self._not(found) if name.startswith("!") else found

    def _each_item(self, name: str, nodes: Sequence[Node]) -> Term:
        if len(nodes) != 2 or nodes[1]["class"] != "LAMBDA":
            raise ConditionError(f"{name} takes a list and a lambda")
        scope, items, head = self._scope, self._term(nodes[0]), nodes[1]["lhs"]
        given = syntax.arguments(head) if head["class"] == "FUNCTION" else [head]
        names = [each.get("column_names", [""])[0].lower() for each in given]
        kinds = (scope.type_of(Term(f"({items.sql})[1]")), "BIGINT")
        variables = [scope.input(kind, Size((_ITEM,))) for kind in kinds[: len(names)]]
        variables[0].is_float32 = items.is_float32
        outer, work, scope.work = self._variables, scope.work, NOTHING
        self._variables = outer | dict(zip(names, variables, strict=False))
        count = items.size * (1 / _ITEM)
        if any(variable.sql in items.sql for variable in outer.values()):
            count *= scope.lambdas[-1]  # One item may be as long as its whole list.
        scope.lambdas.append(items.size)
        body = self._term(nodes[1]["expr"])
        scope.lambdas.pop()
        self._variables, work, scope.work = outer, scope.work, work
        scope.spend((work + body.size) * count)
        sql = f"{name}({items.sql}, lambda {', '.join(each.sql for each in variables)}: {body.sql})"
        if name in functions.FILTERS:
            return replace(scope.combine(sql, [items, body], size=items.size), is_float32=items.is_float32)
        return replace(scope.combine(sql, [items, body], size=body.size * count), is_float32=body.is_float32)


def _order_among(terms: Sequence[Term]) -> tuple[str, ...] | None:
    """That of any ordered categories among the terms, and an empty one if they disagree."""
    orders = {term.order for term in terms if term.order is not None}
    return () if len(orders) > 1 else next(iter(orders), None)
