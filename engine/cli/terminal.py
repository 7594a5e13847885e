"""Everything that people read. Text from their files is shown, never obeyed as markup or escape codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

# Control characters, the marks that reorder text, and the stand-ins for bytes that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """`text` with unprintable characters, except those in `keep`, spelled out as in Python."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(line: str) -> None:
    """Write a line to standard error, which leaves standard output to results."""
    print(printable(line), file=sys.stderr)


def print_json(value: Any) -> None:
    """JSON has no infinity, so that is null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(
    header: Sequence[str] | None,
    rows: Iterable[Sequence[str]],
    right: Iterable[int] = (),
    is_tight: bool = False,
) -> None:
    """Write a table to standard output, with the columns numbered in `right` aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=header is not None, show_edge=False, pad_edge=False)
    table.collapse_padding = is_tight
    for name in header or ():
        table.add_column(Text(printable(name)))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    for number in right:
        table.columns[number].justify = "right"
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def scan_share(pages: float, info: Any) -> str:
    scanned = max(info.rows, 1) * info.dimensions * info.dtype.itemsize
    return f"{percentage(100 * pages * info.block_size / scanned)} of a full scan's bytes"


def percentage(value: float) -> str:
    return f"{value:{'.3g' if value < 100 else ',.0f'}}%"


def byte_size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def duration(seconds: float) -> str:
    for unit, size in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:,.1f} s"
