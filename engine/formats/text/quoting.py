"""Where cells and records end. Arrow lets a stray quote swallow lines, so quotes are checked here."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from engine.formats.text.lines import MAX_RECORD, Records, is_among, line_offsets

BLANKS = " "
"""The separator that stands for any run of spaces and tabs."""

_QUOTED = re.compile('"[^"]*+(?:""[^"]*+)*+"')


class StrayQuoteError(Exception):
    """A quote opens a cell on the line `args[0]`, and none closes it."""


class Syntax(NamedTuple):
    separator: str
    quoted: bool
    padded: bool

    @property
    def ends(self) -> str:
        return " \t" if self.separator == BLANKS else self.separator

    def split(self, text: str) -> list[str]:
        """One record's cells as they are written, with their quotes and padding."""
        if self.quoted and '"' in text:
            cells = _patterns(self, False)[0].findall(text + "\n")
        else:
            cells = text.replace(self.ends[-1], self.separator).split(self.separator)
        return list(filter(None, cells)) if self.separator == BLANKS else cells

    def records(self, text: str) -> Iterator[re.Match[str]]:
        """Whatever the text: a quote that nothing closes is part of its cell."""
        return _patterns(self._replace(quoted=self.quoted and '"' in text), False)[1].finditer(text)

    def join(self, block: Records, more: bool) -> Records:
        """Lines as records. If there are `more`, a last one that is still open is left out."""
        codes = np.frombuffer(block.data, np.uint8)
        quotes = np.flatnonzero(codes == ord('"'))
        before = np.searchsorted(quotes, block.offsets)
        # Usually quotes take turns to open and close. Index -1 is a line end, as a first cell needs.
        outside = codes.take(np.append(quotes[::2] - 1, quotes[1::2] + 1))
        if is_among(outside, f'{self.ends}"\r\n'.encode()).all():
            starts = before % 2 == 0
        else:
            starts = self._walk(block, np.flatnonzero(np.diff(before)))
        if starts.all():
            return block
        kept = np.flatnonzero(starts)
        end = block.offsets[kept[-1]]
        if not starts[-1] and (not more or len(block.data) - end > MAX_RECORD):
            raise StrayQuoteError(block.lines[kept[-1]])
        return Records(block.data[:end], block.offsets[kept], block.lines[kept[:-1]])

    def _walk(self, block: Records, with_quotes: np.ndarray) -> np.ndarray:
        """Which offsets start a record, up to the first record that does not end."""
        record, starts = (
            re.compile(_patterns(self, True)[1].pattern.encode()),
            np.ones(len(block.offsets), bool),
        )
        for line in with_quotes.tolist():
            if not starts[line]:
                continue
            if match := record.match(block.data, block.offsets[line]):
                starts[line + 1 : block.offsets.searchsorted(match.end())] = False
            elif not is_comment(block.text(line)):
                starts[line + 1 :] = False
        return starts

    def tightened(self, block: Records) -> Records:
        """The block as Arrow needs it: with one blank for a run of them, and no padding around quotes."""
        if self.quoted and (self.padded or self.separator == BLANKS):
            cells = (map(str.strip, row) if self.padded else row for row in map(self.split, block.texts()))
            return block.rewritten(list(map(self.separator.join, cells)))
        if self.separator != BLANKS:
            return block
        data = block.data.replace(b"\t", b" ")
        codes = np.frombuffer(data, np.uint8)
        low = codes <= ord(" ")
        if not (low[0] or (low[1:] & low[:-1]).any()):
            return Records(data, block.known_offsets, block.lines)
        gaps = (codes == ord(" ")) | (codes == ord("\n")) | (codes == ord("\r"))
        for step in (1, -1):  # Blanks that follow a blank or start a line, and then those that end one.
            kept = (codes != ord(" ")) | ~np.roll(gaps, step)
            codes, gaps = codes[kept], gaps[kept]
        return Records(data := codes.tobytes(), line_offsets(data), block.lines)


@cache
def _patterns(syntax: Syntax, strict: bool) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a cell and for a record. If they are strict, a cell that starts with a quote ends with one."""
    ends = re.escape(syntax.ends)
    pad = f"(?:(?![{ends}])[ \t])*+" if syntax.padded else ""
    cell = f'(?!{pad}")' * strict + f"[^{ends}\r\n]*+"
    if not syntax.quoted:
        return re.compile(cell), re.compile("[^\r\n]*+(?:\r\n?|\n)")
    cell = f"(?>{pad}{_QUOTED.pattern}{pad}(?=[{ends}\r\n])|{cell})"
    return re.compile(f"({cell})[{ends}\n]"), re.compile(f"{cell}(?:[{ends}]{cell})*+(?:\r\n?|\n)")


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell[:1] == '"' and _QUOTED.fullmatch(cell) else cell


def is_comment(text: str) -> bool:
    # Not #DIV/0! or the key #12.
    return text.lstrip(" ").startswith(("# ", "#\t", "##")) or text == "#"
