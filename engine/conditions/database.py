"""A DuckDB database with no access to files, extensions or Python's variables, and locked settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import duckdb

from engine.system import process

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
    # Each condition runs on its caller's thread, and so waits for no other.
    "threads": 1,
}
# By default these follow the machine, and a condition must mean the same on every one.
_FINAL_SETTINGS = (
    "set global TimeZone = 'UTC'; set global Calendar = 'gregorian'; set lock_configuration = true"
)

# Each session holds a lock of its own, which only a fork waits for. None begins while the gate is held.
_gate = threading.Lock()
_sessions: WeakSet[threading.RLock] = WeakSet()


def _before_fork() -> None:
    """A child would inherit the locks of a thread inside DuckDB, and hang on them."""
    _gate.acquire()
    for busy in list(_sessions):
        with busy:
            pass


process.at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_gate.release)


class ConditionError(Exception):
    """Why a condition cannot be used, as part of a sentence."""


@contextmanager
def session() -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection for this thread alone, which must open no other meanwhile."""
    try:
        with (busy := threading.RLock()):
            with _gate:
                _sessions.add(busy)
                database = _database()
            with database.cursor() as connection:
                yield connection
    except duckdb.OutOfMemoryException as error:
        raise MemoryError(str(error).partition("\n")[0]) from None
    except duckdb.Error as error:
        if isinstance(error, duckdb.InternalException | duckdb.FatalException):
            _database.cache_clear()  # It may refuse every later query.
        raise ConditionError(str(error).partition("\n")[0]) from None
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB's word for whatever a signal's handler raised
            raise error.__cause__ or KeyboardInterrupt from None
        raise


def ask(sql: str, values: Any = None) -> list[Any]:
    """The one row of a query."""
    with session() as connection:
        return list(connection.execute(sql, values).fetchall()[0])


def quoted(text: str, mark: str = "'") -> str:
    """Text as a SQL literal or, between double quotes, as a name."""
    return mark + text.replace(mark, 2 * mark) + mark


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config=_SETTINGS).execute(_FINAL_SETTINGS)
