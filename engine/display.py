"""How results and indexes look in a notebook."""

from collections.abc import Sequence
from html import escape
from typing import Any


def html_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[Any]], more: int = 0) -> str:
    """Every cell is escaped, because keys and attributes are users' text."""

    def line(tag: str, cells: Sequence[Any]) -> str:
        texts = (f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts) + "</tr>"

    head = f"<thead>{line('th', header)}</thead>" if header else ""
    body = "".join(line("td", row) for row in rows)
    foot = f"<p>and {more:,} more rows</p>" if more else ""
    return f"<p>{escape(caption)}</p><table>{head}<tbody>{body}</tbody></table>{foot}"
