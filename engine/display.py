"""How values are shown, and how results and indexes look in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np


def python_values(column: Any) -> list[Any]:
    """An Arrow column as a list. Times that Python cannot hold, such as the year 10000, become ISO text."""
    try:
        return list(column.to_pylist())
    except OverflowError, ValueError:
        return [_python_value(scalar) for scalar in column]


def _python_value(scalar: Any) -> Any:
    import pyarrow as pa

    kind = scalar.type
    try:
        return scalar.as_py()
    except OverflowError, ValueError:
        if pa.types.is_struct(kind):
            return {name: _python_value(field) for name, field in scalar.items()}
        if pa.types.is_nested(kind):
            return python_values(scalar.values)
        if pa.types.is_duration(kind):
            return f"{scalar.value} {kind.unit}"
        if pa.types.is_time(kind):
            return scalar.cast(pa.string()).as_py()
        unit: Any = "D" if kind == pa.date32() else getattr(kind, "unit", "ms")
        return str(np.datetime64(scalar.value, unit)) + ("+00:00" if getattr(kind, "tz", None) else "")


def html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[Any]], more: int = 0) -> str:
    """Every cell is escaped, because keys and attributes are users' text."""

    def line(tag: str, cells: Sequence[Any]) -> str:
        texts = (f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    head = f"<thead>{line('th', header)}</thead>" if header else ""
    body = "".join(line("td", row) for row in rows)
    foot = f"<p>and {more:,} more rows</p>" if more else ""
    return f"<p>{escape(caption)}</p><table>{head}<tbody>{body}</tbody></table>{foot}"
