"""Works out from a text file's first lines how its table was saved, and where it starts.

Whatever is assumed here is either reported in `Dialect.notes` or checked on every later line.
"""

import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.text.cells import GAPS, NUMBER, VECTOR, is_numeric, is_vector, unguard_formulas
from engine.formats.text.lines import BLOCK_BYTES, TextFile
from engine.formats.text.quoting import BLANKS, Syntax, is_comment, unquoted

_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
# Rows and characters that make a sample: the longer the rows, the fewer are needed.
_ENOUGH = ((200, 0), (24, 1 << 15), (10, 1 << 19), (4, 1 << 21))
_HEAD_BYTES = 1 << 18
# Rows enough to show that a column's values are all of one kind.
_CONVINCING = 8
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class Row(NamedTuple):
    line: int
    text: str
    written: list[str]
    """The cells with their quotes and padding."""
    cells: list[str]

    @property
    def filled(self) -> int:
        """The width without separators at the end."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)


class Sample:
    """The first rows as one separator splits them, with the width and the numeric columns that most have."""

    def __init__(self, text: str, line: int, syntax: Syntax) -> None:
        self.syntax, self.rows = syntax, list[Row]()
        table: list[Row] = []
        for match in re.finditer(syntax._replace(quoted=syntax.quoted and '"' in text).record(False), text):
            record = match[0].rstrip("\r\n")
            written = syntax.split(record)
            cells = list(map(str.strip, written)) if syntax.separator != BLANKS else written
            row = Row(line, record, written, list(map(unquoted, cells)) if '"' in record else cells)
            line += len(match[0].encode().splitlines())
            if len(cells) > 1 or record.strip(" \t\x1a"):
                self.rows.append(row)
            # Comments and empty rows say nothing about the table, however many there are.
            if any(row.cells) and not is_comment(record):
                table.append(row)
                if any(len(table) >= rows and match.end() >= size for rows, size in _ENOUGH):
                    break
        self.table = table = table or self.rows
        numeric = [row for row in table if any(map(is_numeric, row.cells))] or table
        widths, everywhere = (Counter(len(row.cells) for row in rows[::-1]) for rows in (numeric, table))
        self.width = max(widths, key=lambda width: (widths[width], everywhere[width]), default=0)
        self.usual = [row for row in numeric if len(row.cells) == self.width]
        later = self.usual[len(self.usual) // 2 :]
        self.filled = max((row.filled for row in later), default=0)
        columns = zip(*(row.cells for row in later), strict=True)
        self.numeric = [position for position, cells in enumerate(columns) if _is_mostly_numeric(cells)]

    def fits(self, row: Row) -> bool:
        return len(row.cells) >= self.filled and row.filled <= self.width

    def numbers(self, row: Row) -> list[str]:
        """What a row has where the table has numbers."""
        return [row.cells[position] for position in self.numeric if position < len(row.cells)]

    def objections(self) -> tuple[int, ...]:
        """To this separator, gravest first: no numbers, uneven rows, lines left above, cells left as text."""
        uneven = [row.line for row in self.table if not self.fits(row)]
        inside = sum(line > self.usual[0].line for line in uneven)
        last = self.usual[-1].cells
        text = sum(not (is_numeric(cell) or cell in GAPS) for cell in last) if self.numeric else 0
        # Blanks are so common inside cells that they yield, except to a fraction that starts a list.
        blanks = self.syntax.separator == BLANKS and not re.match(r"-?[0-9]*\.[0-9]+,", last[-1])
        return not self.numeric, inside, len(uneven), text, blanks


class Dialect:
    """How to read a file.

    Attributes
    ----------
    start
        The line on which the rows begin.
    quoted_text
        The columns whose text is all in quotes, so that a bare NA is no text.
    surely_quoted
        Whether quotes are known to enclose cells.
    stated_rows
        The count on the first line of word2vec's format.
    """

    def __init__(
        self,
        source: TextFile,
        header: bool | None,
        separator: str | None,
        decimal: str | None,
        quote: str | None,
        skip: int | None,
        known_names: Collection[str],
    ) -> None:
        _check_options(separator, decimal, quote, skip)
        self._source, self.notes = source, list[str]()
        sample = self._sample = _sample(source, separator, decimal, quote != "none", skip or 0)
        rows, blanks = sample.rows, sample.syntax.separator == BLANKS
        self.stated_rows = None
        sizes = re.fullmatch(r"([0-9]{1,18}) ([0-9]{1,9}) *", rows[0].text)
        if sizes and blanks and int(sizes[2]) == sample.width - 1 > 1 and not header:
            self.stated_rows, above, first = int(sizes[1]), None, 1
        else:
            above, first = self._find_start(header, skip is None, set(known_names))
        self.start = above.line + len(f"{above.text}\n".encode().splitlines()) if above else rows[first].line
        body = [row for row in rows[first:] if sample.fits(row) and not is_comment(row.text)]

        self.names = self._names(above) if above else None
        width = len(self.names) if self.names else sample.width
        padding = [""] * width
        columns = list(zip(padding, *(row.cells + padding for row in body), strict=False))
        self.types = [_type(cells, self.names and self.names[p]) for p, cells in enumerate(columns)]
        self.decimal = decimal or _decimal(columns, sample.syntax.separator)
        if self.decimal == "," and not decimal:
            self.notes.append("read commas in numbers as decimal marks")
        words = self.types[0] == pa.string() and set(self.types[1:]) == {pa.float64()}
        self.is_vocabulary = self.stated_rows is not None or (blanks and words and not above)

        lines = [above, *body] if above else body
        quoted = quote != "none" and self.stated_rows is None
        self.syntax = Syntax(sample.syntax.separator, quoted, not blanks and _is_padded(lines))
        always = [any(map(_is_needlessly_quoted, row.written)) for row in body if '"' in row.text]
        in_header = bool(above and any(map(_is_needlessly_quoted, above.written)))
        self.surely_quoted = quote == '"' or in_header or sum(always) == len(body) > 0
        self.quoted_text = [p for p in range(width) if quoted and _is_quoted_text(body, p, in_header)]

    def _find_start(self, header: bool | None, titles: bool, known: set[str]) -> tuple[Row | None, int]:
        """The header, if there is one, and the place of the first row."""
        rows = self._sample.rows
        clean = next((i for i, row in enumerate(rows) if self._is_clean(row)), len(rows))
        found = None if header is False else self._worded_header(clean)
        if not titles:
            top = next((i for i, row in enumerate(rows) if not is_comment(row.text)), 0)
            found = found if found is not None and found <= top else None
        elif found is None:
            top = next((i for i, row in enumerate(rows) if self._may_be_data(row)), 0)
            # Empty rows are rows too, unless they set off a title.
            top = top if any(any(row.cells) for row in rows[:top]) else 0
        if found is None and header is not False:
            found = self._other_header(top, header, known)
        skipped = [row for row in rows[: top if found is None else found] if any(row.cells)]
        for row in skipped:
            if self._holds_a_row(row, found is not None) and not is_comment(row.text):
                raise self._source.refusal(
                    row.line,
                    f"({row.text[:40]!r}) may be a title, or a row that is not split like the others. "
                    f"Correct it, quoting text that has a separator, or set skip={row.line} (--skip).",
                )
        if skipped:
            first, last = skipped[0].line, skipped[-1].line
            lines = f"line {first}" if first == last else f"lines {first} to {last}"
            self.notes.append(f"skipped {lines} above the table")
        if found is not None and not header and is_comment(rows[found].text):
            self.notes.append(f"took the comment on line {rows[found].line} for column names")
        return (None, top) if found is None else (rows[found], found + 1)

    def _is_clean(self, row: Row) -> bool:
        values = [cell for cell in self._sample.numbers(row) if cell not in GAPS]
        enough = 2 * len(values) >= len(self._sample.numeric) > 0
        return enough and self._sample.fits(row) and all(map(is_numeric, values))

    def _may_be_data(self, row: Row) -> bool:
        """Whether the table may start here. If the row is malformed, reading it will say so."""
        if is_comment(row.text):
            return self._is_clean(row) and 0 not in self._sample.numeric
        if not self._sample.fits(row):
            return 2 * sum(map(is_numeric, row.cells)) > sum(map(bool, row.cells))
        cells = self._sample.numbers(row)
        # A spreadsheet pads a title with separators. Where the table starts with text, that could be a key.
        title = row.filled <= 1 and 0 in self._sample.numeric and row.cells[0] not in GAPS
        return any(map(is_numeric, cells)) or (GAPS.issuperset(cells) and any(row.cells) and not title)

    def _holds_a_row(self, row: Row, above_header: bool) -> bool:
        """Whether a line has the numbers for a row, however they are separated."""
        words, needed = re.findall(r'[^\s,;|"]+', row.text), len(self._sample.numeric)
        numbers = sum(map(is_numeric, words))
        if above_header:
            return numbers >= needed > 0 and 2 * numbers >= len(words)
        has_text = needed < self._sample.filled and any(map(is_numeric, row.cells))
        return numbers >= needed > 0 or 2 * numbers > len(words) or has_text

    def _is_worded(self, row: Row) -> bool:
        row, sample = self._uncommented(row), self._sample
        if not sample.filled <= row.filled <= sample.width or 2 * sum(map(bool, row.cells)) < row.filled:
            return False
        cells = sample.numbers(row)
        return not cells or not (any(map(is_numeric, cells)) or GAPS.issuperset(cells))

    def _worded_header(self, clean: int) -> int | None:
        rows = self._sample.rows
        found = [i for i in range(clean) if self._is_worded(rows[i])]
        bare = [i for i in found if not is_comment(rows[i].text)]
        if not bare:
            return found[-1] if found and found[-1] == clean - 1 else None
        if clean == len(rows):
            return bare[0]
        # Of several in a row, the first has the names and the rest are units or mistakes.
        header = bare.pop()
        while (
            bare and rows[bare[-1]].line == rows[header].line - 1 and self._sample.syntax.separator != BLANKS
        ):
            header = bare.pop()
        return header

    def _other_header(self, top: int, header: bool | None, known: set[str]) -> int | None:
        """A header that is short, or made of numbers."""
        sample = self._sample
        row, above = sample.rows[top], sample.rows[top - 1]
        if top and self._lacks_first_name(above):
            return top - 1
        if header or (known and known.issubset(row.cells)):
            return top
        if self._is_numbered_header(top):
            self.notes.append(f"took the numbers on line {row.line} for column names")
            return top
        names = above.filled if top and not is_comment(above.text) else 0
        if sample.syntax.separator != BLANKS and names >= max(2, sample.filled - 1):
            raise self._source.refusal(
                above.line,
                f"has {names} names, but line {row.line} has {len(row.cells)} values. "
                f"Correct the header, or leave it out with skip={above.line} (--skip).",
            )
        return None

    def _is_numbered_header(self, top: int) -> bool:
        """Whether a row of integers is names, such as the 0,1,2 that pandas writes."""
        sample = self._sample
        row, rest = sample.rows[top], [row for row in sample.rows[top + 1 :] if sample.fits(row)]
        cells = sample.numbers(row)
        numerals = [cell for cell in cells if is_numeric(cell)]
        if len(numerals) < 2 or not rest or not all(re.fullmatch("[0-9]{1,9}", cell) for cell in numerals):
            return False
        counts = numerals == [str(number) for number in range(len(numerals))]
        if counts and (not cells[0] or not GAPS.issuperset(set(cells) - set(numerals))):
            return True
        named = [position for position in sample.numeric if row.cells[position : position + 1] != [""]]
        below = [other.cells[p] for other in rest for p in named if is_numeric(other.cells[p])]
        fractional = 2 * sum(not cell.lstrip("-").isdigit() for cell in below) > len(below)
        if counts and fractional and (len(numerals) > 3 or len(rest) >= _CONVINCING):
            return True
        rising = all(int(a) < int(b) for a, b in pairwise(numerals))
        continued = str(len(numerals)) in sample.numbers(rest[0])[:1]
        if (counts and not continued and len(numerals) >= (3 if fractional else _CONVINCING)) or (
            rising and fractional and len(rest) >= _CONVINCING and len(numerals) > 2
        ):
            raise self._source.refusal(
                row.line,
                f"({', '.join(row.cells[:4])}...) may be names or a row. "
                "Say which with header=True or False (--header, --no-header), or name columns with words.",
            )
        return False

    def _lacks_first_name(self, row: Row) -> bool:
        """Whether this is a header as R writes it, with no name over the row labels."""
        sample = self._sample
        if not (len(row.cells) == sample.width - 1 > 1 and all(row.cells)) or is_comment(row.text):
            return False
        labels = [other.cells[0] for other in sample.rows if other.line > row.line]
        counted = labels == [str(number + 1) for number in range(len(labels))]
        named = 0 not in sample.numeric and (sample.syntax.separator != BLANKS or row.text[0] == '"')
        return (counted or named) and not any(map(is_numeric, row.cells))

    def _uncommented(self, row: Row) -> Row:
        """The row without the "# " that numpy.savetxt puts before a header."""
        if not row.text.startswith("# "):
            return row
        return row._replace(
            cells=[unquoted(cell.strip()) for cell in self._sample.syntax.split(row.text[2:])]
        )

    def _names(self, header: Row) -> list[str]:
        width, row = self._sample.width, self._uncommented(header)
        names = [""] * self._lacks_first_name(header) + row.cells + [""] * width
        if "'" in header.text:
            names = unguard_formulas(pa.array(names)).to_pylist()
        return names[: max(width, row.filled)]


def _check_options(separator: str | None, decimal: str | None, quote: str | None, skip: int | None) -> None:
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0'):
        raise InvalidInputError(f"separator={separator!r} is unusable. Give one character, such as ';'.")
    if decimal not in (None, ".", ","):
        raise InvalidInputError(f"decimal={decimal!r} is unknown. Use '.' or ','.")
    if quote not in (None, '"', "none"):
        raise InvalidInputError(f"quote={quote!r} is unknown. Use '\"' or 'none'.")
    if skip is not None and not str(skip).isdigit():
        raise InvalidInputError(f"skip={skip!r} is unusable. Give a number of lines.")


def _sample(source: TextFile, separator: str | None, decimal: str | None, quoted: bool, skip: int) -> Sample:
    """The first rows, split by the separator to which there is least to object."""
    data, lines = b"", 0
    for block in source.blocks(skip + 1, size=_HEAD_BYTES):
        data, lines = data + block.data, lines + len(block.lines)
        closed = lines >= _ENOUGH[1][0] and data.count(b'"') % 2 == 0
        if closed or (lines >= _ENOUGH[-1][0] and len(data) >= BLOCK_BYTES):
            break
    text = data.decode()
    tried = [separator] if separator else [each for each in _SEPARATORS if each in text]
    samples = [Sample(text, skip + 1, Syntax(each, quoted, True)) for each in tried]
    # With a decimal comma, 1,5 is one column.
    samples = [s for s in samples if separator or s.width > 1 + (s.syntax.separator == decimal)] or [
        Sample(text, skip + 1, Syntax(";" if decimal == "," else ",", quoted, True))
    ]
    if not any(any(row.cells) for row in samples[0].rows):
        raise InvalidInputError(f"{source.file} has no rows. Check that it is the right file.")
    if len(samples) > 1:
        samples.sort(key=Sample.objections)
        best, rival = samples[:2]
        if best.objections() == rival.objections() and best.usual[-1].cells != rival.usual[-1].cells:
            raise source.refusal(
                best.usual[0].line,
                f"can be split at {best.syntax.separator!r} or at {rival.syntax.separator!r}. "
                "Say which with separator= (--separator).",
            )
    return samples[0]


def _decimal(columns: list[tuple[str, ...]], separator: str) -> str:
    """The decimal mark. Where 1,234 leaves a doubt, the one under which reading it is an error."""
    if separator != ";" and not any("," in "".join(cells) for cells in columns):
        return "."
    marked = [c for cells in columns for c in cells if ("," in c or "." in c) and NUMBER.fullmatch(c)]
    certain = Counter("," if "," in cell else "." for cell in marked if not _GROUPED.fullmatch(cell))
    if certain or separator != ";":
        return "," if certain[","] > certain["."] else "."
    # Semicolons usually go with decimal commas, and then 1.234 among integers is a thousand and more.
    grouped = any(any(map(_GROUPED.fullmatch, cells)) and any(map(str.isdigit, cells)) for cells in columns)
    return "," if grouped or any("," in cell for cell in marked) else "."


def _is_padded(rows: list[Row]) -> bool:
    """Whether blanks around cells are layout: they stand around numbers or quotes, or in every row."""
    padded = [[cell.strip() for cell in row.written if cell != cell.strip()] for row in rows]
    layout = sum(any(is_numeric(cell) or cell[:1] == '"' for cell in cells) for cells in padded)
    every = all(len(cells) >= len(row.cells) - 1 > 0 for cells, row in zip(padded, rows, strict=True))
    return 2 * layout >= len(rows) > 1 or (every and len(rows) > 1) or layout > 1


def _is_needlessly_quoted(cell: str) -> bool:
    return re.fullmatch(r' *"[^",;|\s]+" *', cell) is not None


def _is_quoted_text(rows: list[Row], position: int, quoted_header: bool) -> bool:
    if not (quoted_header or any('"' in row.text for row in rows)):
        return False
    cells = {cell.strip() for row in rows for cell in row.written[position : position + 1]} - GAPS
    return all(cell[0] == '"' for cell in cells) and (quoted_header or any(map(_is_needlessly_quoted, cells)))


def _type(cells: tuple[str, ...], name: str | None) -> pa.DataType:
    if GAPS.issuperset(cells):
        return pa.float64() if name or any(cells) else pa.null()
    if not _is_mostly_numeric(cells):
        return pa.string()
    values = [cell for cell in cells if cell not in GAPS][:_CONVINCING]
    return VECTOR if 2 * sum(map(is_vector, values)) > len(values) else pa.float64()


def _is_mostly_numeric(cells: tuple[str, ...]) -> bool:
    values = [cell for cell in cells if cell not in GAPS][:_CONVINCING]
    return bool(values) and 2 * sum(map(is_numeric, values)) >= len(values)
