"""Where results go: to a file, down a pipe as CSV, or onto a terminal as a table."""

from __future__ import annotations

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from engine.cli.options import UsageError
from engine.cli.terminal import counted, print_table, printable, say
from engine.progress import OnProgress, reporting

if TYPE_CHECKING:
    import pyarrow as pa

ROWS_SHOWN = 200
_ROWS_AT_ONCE = 1 << 18
_GROUND_TRUTH = ("ivecs", "gt", "bin", "ibin")


class _Screen(io.RawIOBase):
    """Standard output as a binary file that lets no escape code through."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        sys.stdout.write(printable(self._decoder.decode(bytes(data)), keep="\n\t"))
        return len(data)


def is_standard_output(output: Path | None) -> bool:
    return output is None or str(output) == "-"


def is_on_screen(output: Path | None) -> bool:
    return is_standard_output(output) and sys.stdout.isatty()


def destination(output: Path | None, format: str | None) -> Path | IO[bytes] | None:
    """What the writers in `engine.formats.output` take."""
    if not is_on_screen(output):
        return None if is_standard_output(output) else output
    if format not in (None, "csv", "tsv", "jsonl"):
        raise UsageError(f"A terminal shows csv, tsv or jsonl, not {format}. Write a file with --output.")
    return cast(IO[bytes], _Screen())


def progress_bars(output: Path | None, format: str | None) -> AbstractContextManager[OnProgress | None]:
    """No bars while rows stream onto the same screen. A table is only drawn at the end."""
    return reporting(format is None or not is_on_screen(output))


def _format_name(output: Path | None, format: str | None) -> str:
    return format or (output.suffix[1:].lower() if output else "")


def require_named_columns(asker: str, output: Path | None, format: str | None) -> None:
    """Refuse the formats that hold nothing but the hits' ids and distances."""
    if (name := _format_name(output, format)) in _GROUND_TRUTH:
        raise UsageError(f"{asker} needs a format with named columns, such as csv or parquet, not {name}.")


def has_row_per_query(output: Path | None, format: str | None) -> bool:
    """Whether the format needs the number of queries beforehand, and their hits in order."""
    return _format_name(output, format) in ("npz", *_GROUND_TRUTH)


@contextmanager
def result_writer(
    output: Path | None, format: str | None, k: int | None = None, queries: int | None = None
) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function that takes the result a table at a time. The arguments are `open_results`'s."""
    from engine.formats.output import open_results

    if format is None and is_on_screen(output):
        preview = _Preview()
        yield preview.write
        preview.show()
    else:
        with open_results(destination(output, format), format=format, k=k, queries=queries) as writer:
            yield writer.write


def with_keys(table: pa.Table, index: Any, **keyed: str) -> pa.Table:
    """If the index has keys: with a new column of them for each column of ids in `keyed`."""
    import pyarrow as pa

    for name, column in keyed.items() if index.info.has_keys else ():
        ids = table[column].to_numpy()
        keys = index.snapshot.keys_of(ids) if hasattr(index, "snapshot") else index.keys_of(ids)
        table = table.append_column(name, keys if isinstance(keys, pa.Array) else pa.array(keys, pa.string()))
    return table


def write_with_keys(write: Callable[[pa.Table], None], index: Any, table: pa.Table, **keyed: str) -> None:
    """In pieces, since keys can be long."""
    for start in range(0, max(len(table), 1), _ROWS_AT_ONCE):
        write(with_keys(table.slice(start, _ROWS_AT_ONCE), index, **keyed))


class _Preview:
    """The first rows of a result, for a terminal."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._rows = 0

    def write(self, table: pa.Table) -> None:
        if self._rows < ROWS_SHOWN:
            self._tables.append(table.slice(0, ROWS_SHOWN - self._rows))
        self._rows += len(table)

    def show(self) -> None:
        import pyarrow as pa

        from engine.display import python_values
        from engine.formats.arrow import is_number

        if not self._rows:
            return
        table = pa.concat_tables(self._tables)
        cells = ([_cell(value) for value in python_values(column)] for column in table.columns)
        numeric = [number for number, field in enumerate(table.schema) if is_number(field.type)]
        print_table(table.column_names, zip(*cells, strict=True), right=numeric)
        if self._rows > len(table):
            say(f"{counted(self._rows - len(table), 'more row')} not shown. --output FILE writes all.")


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)
