"""A DuckDB database with no access to files, extensions or Python's variables, and locked settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb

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

# One for each process, since a fork may have caught another thread inside the parent's.
_databases: dict[int, duckdb.DuckDBPyConnection] = {}


class ConditionError(Exception):
    """Why a condition cannot be used, as part of a sentence."""


@contextmanager
def session() -> Iterator[duckdb.DuckDBPyConnection]:
    """A connection for this thread alone."""
    try:
        with _database().cursor() as connection:
            yield connection
    except duckdb.OutOfMemoryException as error:
        raise MemoryError(str(error).partition("\n")[0]) from None
    except duckdb.Error as error:
        if isinstance(error, duckdb.InternalException | duckdb.FatalException):
            _databases.pop(os.getpid(), None)  # It may refuse every later query.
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


def _database() -> duckdb.DuckDBPyConnection:
    if (database := _databases.get(os.getpid())) is None:
        database = _databases[os.getpid()] = duckdb.connect(config=_SETTINGS).execute(_FINAL_SETTINGS)
    return database
