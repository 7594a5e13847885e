"""Works out from a text file's first lines how its table was saved.

Whatever is assumed here is either reported in `Dialect.notes` or checked on every later line.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from engine.errors import InvalidInputError
from engine.formats.cells import MISSING, NUMBER
from engine.formats.files import FileOptions
from engine.formats.lines import BLANKS, Record, open_lines, records

_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
# Lines and characters that make a sample: the longer the lines, the fewer are needed.
_ENOUGH = ((200, 0), (24, 1 << 15), (10, 1 << 19), (4, 1 << 21))
_MOST_LINES = 20_000
# Rows enough to show that a column's values are all of one kind.
_CONVINCING = 8

_GAPS = frozenset(MISSING)
# Meant as a number, though perhaps not one that can be read: 1,234.5 or 12%.
_NUMERAL = re.compile(rf"{NUMBER.pattern}|[+-]?[$€£]?[0-9][0-9.,'\u00a0\u202f]*%?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


@dataclass(frozen=True)
class Dialect:
    """How to read a file.

    Attributes
    ----------
    kinds
        For each column: "number", "text", or "blank" if it has neither a name nor values.
    padded
        Whether cells have blanks around them.
    plain
        Whether exactly one separator stands between cells.
    start_line, start_byte
        Where the rows begin.
    """

    separator: str
    decimal: str
    names: list[str] | None
    kinds: list[str]
    padded: bool
    plain: bool
    start_line: int
    start_byte: int
    notes: list[str]


def detect(path: str, options: FileOptions) -> Dialect:
    if options.decimal not in (None, ".", ","):
        raise InvalidInputError(f"decimal={options.decimal!r} is unknown. Use '.' or ','.")
    given = options.separator
    if given is not None and (len(given) != 1 or not given.isascii() or given in '"\r\n'):
        raise InvalidInputError(f"separator={given!r} is unusable. Give one character, such as ';'.")
    raw = _sample(path)
    lines = [raw[0].removeprefix("\ufeff"), *raw[1:]]
    separator = given or _separator(lines)
    rows = _split(lines, separator)
    if not rows:
        raise InvalidInputError(f"{path} has no rows. Check that it is the right file, and its quotes.")
    shape = _Shape(path, rows, separator)
    header, first = shape.header_and_first_row(options.header)
    body = [row.cells for row in rows[first:] if shape.fits(row)]
    names = shape.names(header) if header else None
    width = max(shape.width, len(names or ()))
    columns = _columns(body, width)
    decimal = options.decimal or _decimal(columns, separator)

    start = header.line + 1 + "".join(header.cells).count("\n") if header else rows[first].line
    skipped = [row.line for row in rows[:first] if row is not header]
    notes = [f"{path}: skipped {_line_range(skipped)} above the table"] if skipped else []
    if header and any(map(_is_numeral, header.cells)):
        notes.append(f"{path}: took the numbers on line {header.line} for column names")
    if decimal == ",":
        notes.append(f"{path}: read commas in numbers as decimal marks")
    data = [line.rstrip("\r\n") for line in lines[start - 1 :] if line.strip()]
    return Dialect(
        separator=separator,
        decimal=decimal,
        names=names,
        kinds=[_kind(cells, bool(names and names[position])) for position, cells in enumerate(columns)],
        padded=separator != BLANKS and _is_padded(data, separator),
        plain=separator != BLANKS or all(line == " ".join(line.split()) for line in data),
        start_line=start,
        start_byte=len("".join(raw).encode()) - len("".join(lines[start - 1 :]).encode()),
        notes=notes,
    )


def _sample(path: str) -> list[str]:
    sample, count, size = [], 0, 0
    with open_lines(path) as lines:
        for line in lines:
            sample.append(line)
            if "\0" in line:
                raise InvalidInputError(
                    f"{path} is not UTF-8 text (line {len(sample)} has a zero byte). "
                    "Save it as UTF-8 or, if it is a binary format, give it that format's suffix."
                )
            # Comments and empty rows say nothing about the table, however many there are.
            if line.strip(" \t\r\n,;|") and not line.startswith("#"):
                count, size = count + 1, size + len(line)
            enough = any(count >= lines and size >= characters for lines, characters in _ENOUGH)
            if enough or len(sample) >= _MOST_LINES:
                break
    return sample or [""]


def _split(lines: list[str], separator: str) -> list[Record]:
    """The rows that are not empty, with bare cells. Broken quoting is left for the reader to report."""
    rows: list[Record] = []
    done = 0
    while done < len(lines):
        try:
            rows.extend(records(lines[done:], separator, done + 1, padded=True))
            break
        except csv.Error as error:
            done = error.args[0]
            rows.append(Record(done, [cell.strip() for cell in lines[done - 1].split(separator)]))
    for row in rows:
        # Set off by a blank, a comment's mark is still no cell of its own.
        if separator == BLANKS and row.cells[:1] == ["#"]:
            row.cells[:2] = [" ".join(row.cells[:2])]
    return [row for row in rows if any(row.cells)]


def _tail(rows: list[Record]) -> list[list[str]]:
    """Rows that are surely the table's: those of the usual width, from the later half of the sample."""
    rows = [row for row in rows if not _is_comment(row)] or rows
    numeric = [row.cells for row in rows if any(map(_is_numeral, row.cells))] or [row.cells for row in rows]
    widths = Counter(len(cells) for cells in numeric)
    everywhere = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], everywhere[width], width), default=0)
    usual = [cells for cells in numeric if len(cells) == width]
    return usual[len(usual) // 2 :]


def _separator(lines: list[str]) -> str:
    """The separator that gives rows of one width with the largest share of numbers."""
    scores = {}
    text = "".join(lines)
    for separator in filter(text.__contains__, _SEPARATORS):
        rows = _split(lines, separator)
        tail = _tail(rows)[:4]
        if not tail or len(tail[0]) < 2:
            continue
        cells = [cell for row in tail for cell in row if cell not in _GAPS]
        numbers = sum(NUMBER.fullmatch(cell) is not None for cell in cells) / max(1, len(cells))
        later = rows[len(rows) // 2 :]
        regular = sum(len(row.cells) == len(tail[0]) for row in later) / len(later)
        # Blanks and commas also occur inside cells, so they must earn their place.
        prior = {BLANKS: 0.2 if numbers < 1 else 0.8, ",": 0.6}.get(separator, 1.0)
        scores[separator] = (numbers + 0.01) * regular * prior
    return max(scores, key=scores.__getitem__, default=",")


class _Shape:
    """The table's width and numeric columns, by which the lines above it are told from its rows."""

    def __init__(self, path: str, rows: list[Record], separator: str) -> None:
        self._path, self._rows, self._separator = path, rows, separator
        tail = _tail(rows)
        self.width = len(tail[0])
        columns = _columns(tail, self.width)
        self._numeric = [p for p, cells in enumerate(columns) if _mostly_numerals(cells)]
        self._filled = max(len(_trimmed(cells)) for cells in tail)

    def fits(self, row: Record) -> bool:
        return len(row.cells) >= self._filled and len(_trimmed(row.cells)) <= self.width

    def names(self, header: Record) -> list[str]:
        cells = _uncommented(header).cells
        if self._lacks_first_name(header):
            cells = ["", *cells]
        return (cells + [""] * self.width)[: max(self.width, len(_trimmed(cells)))]

    def header_and_first_row(self, header: bool | None) -> tuple[Record | None, int]:
        """The header, if there is one, and the place in the sample of the row after it or the titles."""
        rows = self._rows
        clean = next((i for i, row in enumerate(rows) if self._is_clean(row)), len(rows))
        if header is not False and (found := self._worded_header(clean)) is not None:
            return rows[found], found + 1
        first = next((i for i, row in enumerate(rows) if self._may_be_data(row)), 0)
        if header or (header is None and self._is_numbered_header(first)):
            return rows[first], first + 1
        if header is None and first and not _is_comment(above := rows[first - 1]):
            if self._lacks_first_name(above):
                return above, first
            names = _trimmed(above.cells)
            if self._separator != BLANKS and len(names) >= max(2, self._filled - 1):
                raise InvalidInputError(
                    f"{self._path}, line {above.line} has {len(names)} names, but line {rows[first].line} "
                    f"has {len(rows[first].cells)} values. Correct the header, or skip it with header=False "
                    "(--no-header)."
                )
        return None, first

    def _numeric_cells(self, row: Record) -> list[str]:
        return [row.cells[position] for position in self._numeric if position < len(row.cells)]

    def _is_clean(self, row: Record) -> bool:
        values = [cell for cell in self._numeric_cells(row) if cell not in _GAPS]
        enough = bool(values) and 2 * len(values) >= len(self._numeric)
        return enough and self.fits(row) and all(map(_is_numeral, values))

    def _may_be_data(self, row: Record) -> bool:
        """Whether skipping the row could lose data. If it is malformed, reading it will say so."""
        if self.fits(row) and not (_is_comment(row) and not self._is_clean(row)):
            cells = self._numeric_cells(row)
            return any(map(_is_numeral, cells)) or _GAPS.issuperset(cells)
        values = [cell for cell in row.cells if cell]
        return not _is_comment(row) and 2 * sum(map(_is_numeral, values)) > len(values)

    def _is_worded(self, row: Record) -> bool:
        row = _uncommented(row)
        names = _trimmed(row.cells)
        if not self._filled <= len(names) <= self.width or 2 * sum(map(bool, names)) < len(names):
            return False
        cells = self._numeric_cells(row)
        return not cells or not (any(map(_is_numeral, cells)) or _GAPS.issuperset(cells))

    def _worded_header(self, clean: int) -> int | None:
        rows = self._rows
        found = [i for i in range(clean) if self._is_worded(rows[i])]
        bare = [i for i in found if not _is_comment(rows[i])]
        if not bare:
            return found[-1] if found and found[-1] == clean - 1 else None
        if not self._numeric or clean == len(rows):
            return bare[0]
        # Of several in a row, the first has the names and the rest are units or mistakes.
        header = bare.pop()
        while bare and rows[bare[-1]].line == rows[header].line - 1 and self._separator != BLANKS:
            header = bare.pop()
        return header

    def _is_numbered_header(self, first: int) -> bool:
        """Whether a row of integers is names, such as the 0,1,2 that pandas writes."""
        row, rest = self._rows[first], [row for row in self._rows[first + 1 :] if self.fits(row)]
        cells = self._numeric_cells(row)
        numerals = [cell for cell in cells if _is_numeral(cell)]
        if len(numerals) < 2 or not rest or not all(re.fullmatch("[0-9]{1,9}", cell) for cell in numerals):
            return False
        counts = numerals == [str(number) for number in range(len(numerals))]
        if (
            counts
            and len(numerals) < len(cells)
            and (not cells[0] or not _GAPS.issuperset(set(cells) - set(numerals)))
        ):
            return True
        named = [position for position in self._numeric if row.cells[position : position + 1] != [""]]
        below = [other.cells[p] for other in rest for p in named if _is_numeral(other.cells[p])]
        fractional = 2 * sum(not cell.lstrip("-").isdigit() for cell in below) > len(below)
        if counts and fractional and (len(numerals) > 3 or len(rest) >= _CONVINCING):
            return True
        rising = all(int(a) < int(b) for a, b in pairwise(numerals))
        continued = str(len(numerals)) in self._numeric_cells(rest[0])[:1]
        if (counts and not continued and len(numerals) >= (3 if fractional else _CONVINCING)) or (
            rising and fractional and len(rest) >= _CONVINCING and len(numerals) > 2
        ):
            raise InvalidInputError(
                f"{self._path}, line {row.line} ({', '.join(row.cells[:4])}...) may be names or a row. "
                "Say which with header=True or False (--header, --no-header), or name columns with words."
            )
        return False

    def _lacks_first_name(self, row: Record) -> bool:
        """Whether this is a header as R writes it, with no name over the row labels."""
        if not (len(row.cells) == self.width - 1 > 1 and all(row.cells)) or _is_comment(row):
            return False
        labels = [other.cells[0] for other in self._rows if other.line > row.line]
        counted = labels == [str(number + 1) for number in range(len(labels))]
        return counted or (0 not in self._numeric and self._separator != BLANKS)


def _decimal(columns: list[list[str]], separator: str) -> str:
    """The decimal mark. Where 1,234 leaves a doubt, the one under which reading it is an error."""
    marked = [
        cell for cells in columns for cell in cells if ("," in cell or "." in cell) and NUMBER.fullmatch(cell)
    ]
    certain = Counter("," if "," in cell else "." for cell in marked if not _GROUPED.fullmatch(cell))
    if certain:
        return "," if certain[","] > certain["."] else "."
    if separator != ";":
        return "."
    # Semicolons usually go with decimal commas, and then 1.234 among integers is a thousand and more.
    grouped = any(any(map(_GROUPED.fullmatch, cells)) and any(map(str.isdigit, cells)) for cells in columns)
    return "," if grouped or any("," in cell for cell in marked) else "."


def _is_padded(lines: list[str], separator: str) -> bool:
    spaced = sum(line.count(separator + " ") + line.count(" " + separator) for line in lines)
    return 2 * spaced > sum(line.count(separator) for line in lines) or (
        bool(lines) and all(line.endswith(" ") for line in lines)
    )


def _columns(rows: list[list[str]], width: int) -> list[list[str]]:
    return [[row[position] for row in rows if position < len(row)] for position in range(width)]


def _kind(cells: list[str], named: bool) -> str:
    if not named and not any(cells):
        return "blank"
    return "number" if _GAPS.issuperset(cells) or _mostly_numerals(cells) else "text"


def _mostly_numerals(cells: list[str]) -> bool:
    values = [cell for cell in cells if cell not in _GAPS][: 3 * _CONVINCING]
    return bool(values) and 2 * sum(map(_is_numeral, values)) >= len(values)


def _is_numeral(cell: str) -> bool:
    return _NUMERAL.fullmatch(cell) is not None and cell not in _GAPS


def _is_comment(row: Record) -> bool:
    # Not #DIV/0! or the key #12.
    return row.cells[0].startswith(("# ", "##")) or row.cells[0] == "#"


def _uncommented(row: Record) -> Record:
    """The row without the "# " that numpy.savetxt puts before a header."""
    if row.cells[0].startswith("# "):
        return Record(row.line, [row.cells[0][2:].strip(), *row.cells[1:]])
    return row


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _line_range(lines: list[int]) -> str:
    return f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}"
