"""`where`: one SQL expression over a row's attributes, parsed and evaluated by DuckDB.

The text is never pasted into a statement. It is parsed as a single expression, whose tree may name
only attributes and functions that depend on their arguments alone. It then runs on a connection that
has no access to files, extensions or Python's variables, and whose settings are locked.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.table import Table
from engine.attributes.types import converted
from engine.errors import InvalidInputError

MAX_CONDITION_LENGTH = 1 << 20

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    "memory_limit": "512MB",
    # With no worker threads, the connection survives a fork.
    "threads": 1,
}
# By default these follow the machine, and a condition must mean the same on every one.
_FINAL_SETTINGS = (
    "set global TimeZone = 'UTC'; set global Calendar = 'gregorian'; set lock_configuration = true"
)
_FORBIDDEN_NODES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "a * or COLUMNS",
    "POSITIONAL_REFERENCE": "a column by its position",
    "PARAMETER": "a parameter",
}
# The parser takes these for column names; DuckDB makes them functions if no column has the name.
_CLOCK_AND_SESSION = {
    "current_catalog", "current_date", "current_role", "current_schema", "current_time", "current_timestamp",
    "current_user", "localtime", "localtimestamp", "session_user", "user",
}  # fmt: skip

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Condition:
    """A checked condition on the attributes of one schema. Safe to share among threads."""

    def __init__(self, text: str, attributes: pa.Schema) -> None:
        self._text = text
        self._attributes = attributes
        if len(text) > MAX_CONDITION_LENGTH:
            raise InvalidInputError(
                f"where is over {MAX_CONDITION_LENGTH} characters long. Pass ids to allow."
            )
        with self._session() as connection:
            # DuckDB answers a lone surrogate with a TypeError that does not name the cause.
            text.encode()
            self._expression = duckdb.SQLExpression(text)
            named = self._named_columns(connection)
            # DuckDB needs a column to count rows by, even for a condition that names none.
            self._schema = pa.schema([f for f in attributes if f.name.lower() in named] or [("_", pa.null())])
            # A filter, unlike a projection, refuses whatever does not give one value for each row.
            nulls = [pa.nulls(0, kind) for kind in self._schema.types]
            (kind,) = (
                self._relation(connection, nulls).filter(self._expression).select(self._expression).types
            )
            # DuckDB would pass any number but 0, and a shell leaves just "year" of an unquoted year > 1990.
            if kind.id not in ("boolean", "null"):
                raise self._refusal(f"it gives {kind} values, not true or false")

    def matches(self, table: Table) -> Iterator[tuple[IntArray, IntArray]]:
        """The ids that pass, in pieces, each with the blocks that were needed."""
        stored = set(table.schema.names)
        names = [name for name in self._schema.names if name in stored]
        for ids, arrays, blocks in table.scan(names):
            yield ids[self._evaluate(dict(zip(names, arrays, strict=True)), len(ids))], blocks

    def passes_nulls(self) -> bool:
        """Whether a row that has no attributes passes."""
        return bool(self._evaluate({}, 1)[0])

    def _evaluate(self, columns: dict[str, pa.Array], rows: int) -> NDArray[np.bool_]:
        arrays = [converted(columns.get(f.name, pa.nulls(rows)), f.type) for f in self._schema]
        with self._session() as connection:
            verdict = duckdb.CaseExpression(self._expression, duckdb.SQLExpression("true"))
            relation = self._relation(connection, arrays).select(
                verdict.otherwise(duckdb.SQLExpression("false"))
            )
            (passes,) = relation.fetchnumpy().values()
        return np.asarray(passes)

    def _relation(self, connection: duckdb.DuckDBPyConnection, arrays: list[pa.Array]) -> Any:
        return connection.from_arrow(pa.Table.from_arrays(arrays, schema=self._schema))

    def _named_columns(self, connection: duckdb.DuckDBPyConnection) -> set[str]:
        """The names that the condition uses, in lower case. Refuses what could see beyond the row."""
        [(tree,)] = connection.execute("select json_serialize_sql(?)", [f"select {self._text}"]).fetchall()
        if '"error":true' in tree[:20]:
            raise self._refusal(json.loads(tree)["error_message"])
        # "year > 1990 is_open" would otherwise be the comparison alone, under a name.
        if word := json.loads(tree)["statements"][0]["node"]["select_list"][0]["alias"]:
            raise self._refusal(f"{word!r} is joined to the rest by no operator")
        known = {name.lower() for name in self._attributes.names}
        named: set[str] = set()

        def inspect(node: dict[str, Any]) -> None:
            if node.get("class") in _FORBIDDEN_NODES:
                raise self._refusal(f"a condition cannot hold {_FORBIDDEN_NODES[node['class']]}")
            names = {name.lower() for name in node.get("column_names", ())}
            unstable = (names - known) & _CLOCK_AND_SESSION
            unstable |= {node.get("function_name", "").lower()} & _unstable_functions()
            if node.get("function_name", "").lower() == "age" and len(node["arguments"]) == 1:
                unstable.add("age with one argument")
            if unstable:
                raise self._refusal(f"{unstable.pop()} does not depend on the row alone; write its value out")
            named.update(names)

        json.loads(tree, object_hook=inspect)
        return named

    @contextmanager
    def _session(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with _lock:
                yield _connection()
        except (duckdb.Error, RecursionError, UnicodeError) as error:
            raise self._refusal(str(error).split("\n")[0]) from None

    def _refusal(self, reason: str) -> InvalidInputError:
        names = ", ".join(self._attributes.names[:50])
        return InvalidInputError(
            f"Cannot use where={self._text[:200]!r}: {reason.rstrip('.!')}. Give one SQL condition on the "
            f"attributes ({names}), with text in single quotes."
        )


@lru_cache(maxsize=64)
def compile_condition(text: str, attributes: pa.Schema) -> Condition:
    """The condition for this text, parsed once."""
    return Condition(text, attributes)


@cache
def _connection() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=_SETTINGS).execute(_FINAL_SETTINGS)


@cache
def _unstable_functions() -> frozenset[str]:
    """Those that read the clock, the session or a catalog, or act on something. Needs the lock."""
    names = _connection().execute(r"""
        select function_name from duckdb_functions() where function_type in ('scalar', 'macro')
        group by function_name
        having bool_and(has_side_effects or stability <> 'CONSISTENT') or bool_or(regexp_matches(
            macro_definition, '(?i)\bselect\b|\bcurrent_|\b(now|random|sleep_ms|getvariable)\('))
    """)
    return frozenset(name for (name,) in names.fetchall()) | {"current_setting", "getvariable", "getenv"}
