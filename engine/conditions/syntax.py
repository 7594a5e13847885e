"""DuckDB's tree of an expression. Its releases differ in constants, arguments and the types of casts."""

import json
import re
from functools import cache, lru_cache
from typing import Any

import duckdb

from engine.conditions.database import ConditionError, ask
from engine.conditions.literals import NULL, Literal, number

Node = dict[str, Any]

MAX_CONDITION_LENGTH = 1 << 20

# A tree takes hundreds of times the memory of its text.
_LONGEST_KEPT = 1 << 12
_CASE_WORD = re.compile(rb"(case|when|end)\b", re.IGNORECASE)
_IN = re.compile(rb"\$|(not\s+)?in\b", re.IGNORECASE)
_SELECT = "select "
_NUMBER = re.compile(rb"[\d.][\d_.]*(e[-+]?[\d_]+)?", re.IGNORECASE)


def parse(text: str) -> Node:
    """The tree of exactly one expression. It is shared, and must not be changed."""
    return (_parse if len(text) <= _LONGEST_KEPT else _parse.__wrapped__)(text)


@lru_cache(maxsize=64)
def _parse(text: str) -> Node:
    if len(text) > MAX_CONDITION_LENGTH:
        raise ConditionError(f"it is over {MAX_CONDITION_LENGTH} characters long. Pass ids to allow")
    if "\0" in text:  # DuckDB 1 would read no further.
        raise ConditionError("it holds a NUL character")
    if len(text) + _copied_bytes(text) > 2 * MAX_CONDITION_LENGTH:
        raise ConditionError("it is nested too deeply")
    first, *others = _statements(text)
    node, *more = first["node"].get("select_list") or [{}]
    if others or more or first["node"] | {"select_list": []} != _bare()["node"] | {"select_list": []}:
        raise ConditionError("it is more than one expression")
    # "year > 1990 is_open" would otherwise be the comparison alone, under a name.
    if node["alias"]:
        raise ConditionError(f"{node['alias']!r} is joined to the rest by no operator")
    return dict(node)


def _copied_bytes(text: str) -> int:
    """The parser copies the x of `CASE x WHEN` for each WHEN, and again for each CASE around it."""
    source, copied = text.encode(), 0
    cases: list[list[int]] = []  # Where each starts and then where its x ends, counting the copies.
    for start, kind in duckdb.tokenize(text) if _CASE_WORD.search(source) else ():
        match = _CASE_WORD.match(source, start) if kind == duckdb.token_type.keyword else None
        word = match[0].lower() if match else b""
        if word == b"case":
            cases.append([start + copied])
        elif word == b"when" and cases:
            cases[-1][1:] = cases[-1][1:] or [start + copied]
            copied += cases[-1][1] - cases[-1][0]
        elif word == b"end" and cases:
            cases.pop()
    return copied


def constant(node: Node, source: bytes) -> Literal | None:
    """The value of a constant in the encoded text `source`, unless it is of a rare kind."""
    if "literal" in node:
        kind, text = node["literal"]["kind"], node["literal"].get("text", "")
    else:
        kind, text = node["value"]["type"]["id"], node["value"].get("value")
    if kind in ("NULL", "NULL_LITERAL"):
        return NULL
    if kind in ("STRING", "VARCHAR"):
        return Literal("VARCHAR", text)
    if kind == "BOOLEAN":
        return Literal(kind, str(text).lower())
    if kind == "LIST":
        return Literal(kind)
    if kind not in ("INTEGER", "NUMERIC", "BIGINT", "HUGEINT", "UHUGEINT", "DECIMAL", "DOUBLE"):
        return None
    if not isinstance(text, str | int) or kind == "DECIMAL":
        # DuckDB 1 has already rounded or scaled it, so the digits come from the text.
        digits = _NUMBER.search(source, node["query_location"] - len(_SELECT))
        assert digits is not None
        text = (
            "-" * str(text["upper"] if isinstance(text, dict) else text).startswith("-") + digits[0].decode()
        )
    return number(str(text).replace("_", ""))


def arguments(node: Node) -> list[Node]:
    """Of a function. In `name.lower()`, the first stands before the dot."""
    if node["filter"] or node["distinct"] or node["order_bys"]["orders"]:
        raise ConditionError("a condition cannot hold an aggregate")
    given = node.get("children") or [
        each["expression"] | {"alias": each["name"]} for each in node.get("arguments", ())
    ]
    path = [name for name in (node["catalog"], node["schema"]) if name]
    if path in ([], ["main"], ["system", "main"]) and (
        given or not path or node["function_name"] == "list_value"
    ):
        return given
    return [{"class": "COLUMN_REF", "column_names": path, "alias": ""}, *given]


def is_in_parameter(node: Node, source: bytes) -> bool:
    """Whether a function was written `x IN $name`. Only its place tells that from `contains($name, x)`."""
    if node["function_name"] != "contains" or [each["class"] for each in arguments(node)[:1]] != [
        "PARAMETER"
    ]:
        return False
    return bool(_IN.match(source, min(node["query_location"] - len(_SELECT), len(source))))


def cast_type(node: Node) -> str:
    """The type of a cast, as SQL."""
    bare = node | {"child": _bare()["node"]["select_list"][0], "try_cast": False, "alias": ""}
    text = re.sub(r'"query_location\w*": \d+, ', "", json.dumps(bare))
    if set(re.findall(r'"class": "(\w+)"', text)) - {"CAST", "TYPE", "CONSTANT"}:
        raise ConditionError("a type cannot be computed")
    return printed(text).partition(" AS ")[2][:-1]


@lru_cache(maxsize=256)
def printed(node: str) -> str:
    """DuckDB's own SQL for a tree in JSON."""
    statement = _bare() | {"node": _bare()["node"] | {"select_list": [json.loads(node)]}}
    (sql,) = ask("select json_deserialize_sql(?)", [json.dumps({"error": False, "statements": [statement]})])
    return str(sql[len(_SELECT) :])


def _statements(text: str) -> list[Node]:
    tree = json.loads(*ask("select json_serialize_sql(?)", [_SELECT + text]))
    if tree["error"]:
        raise ConditionError(tree["error_message"].partition("\n")[0])
    return list(tree["statements"])


@cache
def _bare() -> Node:
    return _statements("null")[0]
