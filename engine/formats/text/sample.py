"""A text file's first rows, and the separator that splits them."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import filterfalse, islice
from typing import NamedTuple

from engine.errors import InvalidInputError
from engine.formats.text.cells import GAPS, NUMBER, is_numeric, is_vector
from engine.formats.text.lines import BLOCK_BYTES, TextTable
from engine.formats.text.quoting import BLANKS, Syntax, is_comment, unquoted

CONVINCING = 8
"""Rows enough to show that a column's values are all of one kind."""

_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
# The longer the rows, the fewer are needed for a sample.
_FEWEST_ROWS, _MOST_ROWS, _MOST_CHARACTERS = 12, 200, 1 << 15
_HEAD_BYTES = 1 << 18
# A blank or colon counts only before a fraction, since "room 12" and "chr1:12" are ordinary labels.
_SWALLOWED = re.compile(rf"[^,;|\t]+([,;|\t]|(?: |(?<![0-9]):)(?=-?[0-9]*\.[0-9])) *(?:{NUMBER.pattern})")


class Row(NamedTuple):
    line: int
    text: str
    written: list[str]
    """The cells with their quotes and padding."""
    cells: list[str]

    @property
    def filled(self) -> int:
        """The width without separators at the end."""
        if self.cells and self.cells[-1]:
            return len(self.cells)
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1]), 0)


class Sample:
    """The first rows as one separator splits them. The `usual` ones have numbers, and the commonest width."""

    def __init__(self, text: str, line: int, syntax: Syntax) -> None:
        self.syntax, self.separator = syntax, syntax.separator
        self.rows, table = list[Row](), list[Row]()
        for match in syntax.records(text):
            record = match[0].rstrip("\r\n")
            written = syntax.split(record)
            cells = list(map(str.strip, written)) if self.separator != BLANKS else written
            row = Row(line, record, written, list(map(unquoted, cells)) if '"' in record else cells)
            line += len(match[0].encode().splitlines())
            if len(cells) > 1 or record.strip(" \t\x1a"):
                self.rows.append(row)
            # Comments and empty rows say nothing about the table, however many there are.
            if any(row.cells) and not is_comment(record):
                table.append(row)
                if len(table) >= _MOST_ROWS or (
                    len(table) >= _FEWEST_ROWS and match.end() >= _MOST_CHARACTERS
                ):
                    break
        self._table = table = table or self.rows
        numeric = [row for row in table if any(map(is_numeric, reversed(row.cells)))] or table
        widths, everywhere = (Counter(len(row.cells) for row in rows[::-1]) for rows in (numeric, table))
        self.width = max(widths, key=lambda width: (widths[width], everywhere[width]), default=0)
        self.usual = [row for row in numeric if len(row.cells) == self.width]
        columns = zip(*(row.cells for row in self.usual), strict=True)
        self.numeric = [position for position, cells in enumerate(columns) if is_mostly_numeric(cells)]
        later = [row.filled for row in self.usual[len(self.usual) // 2 :]]
        self.filled = max(later + [position + 1 for position in self.numeric[-1:]], default=0)

    def fits(self, row: Row) -> bool:
        return len(row.cells) == self.width or (len(row.cells) >= self.filled and row.filled <= self.width)

    def numbers(self, row: Row) -> list[str]:
        """What a row has where the table has numbers."""
        return [row.cells[position] for position in self.numeric if position < len(row.cells)]

    def uncommented(self, row: Row) -> Row:
        """The row without the "# " that numpy.savetxt puts before a header."""
        if not row.text.startswith("# "):
            return row
        return row._replace(cells=[unquoted(cell.strip()) for cell in self.syntax.split(row.text[2:])])

    @cached_property
    def above(self) -> Row | None:
        """The nearest line above the first numbers, be it a comment."""
        rows = (row for row in reversed(self.rows) if row.line < self.usual[0].line)
        return next((row for row in rows if any(row.cells) and not GAPS.issuperset(row.cells)), None)

    def may_be_one_column(self) -> bool:
        """Whether the separators may be inside numbers: under one name, or before a zero as in 7,05."""
        texts, above = [row.text.strip() for row in self.usual], self.above
        if self.width < 2 or not all(is_numeric(text) and not is_vector(text) for text in texts):
            return False
        if above and (above.filled > 1 or re.fullmatch(r"[-+.;|\s0-9]+", above.text)):
            return False
        # A blank line sets off a title, unless it follows every line.
        first, second = self.usual[0].line, self.usual[:2][-1].line
        near = above and first - above.line in (1, second - first)
        named = above and near and not (is_comment(above.text) and len(above.text.split()) != 2)
        return bool(named) or any(re.search(",0[0-9]", text) for text in texts)

    def swallowed_separator(self) -> str | None:
        """Without a header: another separator, if every label seems to end with it and the first number."""
        if self.usual[0] is not self._table[0] and not self.objections[4]:
            return None
        for position in range(self.width - 1):
            if position + 1 in self.numeric and (position == 0 or position not in self.numeric):
                labels = [row.written[position].strip() for row in self.usual]
                found = [None if NUMBER.fullmatch(label) else _SWALLOWED.fullmatch(label) for label in labels]
                if all(found) and found[0]:
                    return found[0][1]
        return None

    def is_beyond_doubt(self) -> bool:
        """Whether there is a header over even rows, whose text has no numbers with blanks between them."""
        even = self.width > 1 and not any(self.objections[:-2]) and self.usual[0] is not self._table[0]
        even = even and not (self.above and is_comment(self.above.text))
        return even and not re.search("[0-9][ \t]+[-+.0-9]", "|".join(self.usual[-1].cells))

    @cached_property
    def objections(self) -> tuple[bool, bool, int, bool, bool, int, bool]:
        """To this separator, gravest first. The last two look inside the cells."""
        first, last, blanks = self._table.index(self.usual[0]), self.usual[-1], self.separator == BLANKS
        uneven = sum(not self.fits(row) for row in self._table[first:])
        only_padding = blanks and bool(re.search(r"[^ ][,;|] | [;|] |^[^ ]*\t[^ ]*$", last.text))
        above = self._table[first - 1]
        commented = bool(
            self.above and is_comment(self.above.text) and self.fits(self.uncommented(self.above))
        )
        bare = self.fits(above) and not re.search(r"[0-9]\.[0-9]", above.text)
        no_header = first > 0 and not (bare or commented)
        text = sum(not (is_numeric(cell) or cell in GAPS) for cell in last.cells) if self.numeric else 0
        # Blanks are so common inside cells that they yield, unless they split names or precede a list.
        yields = blanks and not (commented and first) and not re.match(r"-?[0-9]*\.[0-9]+,", last.cells[-1])
        return not self.numeric, self.filled < 2, uneven, only_padding, no_header, text, yields


def take_sample(
    source: TextTable, separator: str | None, decimal: str | None, quoted: bool, skip: int
) -> Sample:
    """The first rows, split by the separator to which there is least to object."""
    data, lines = b"", 0
    for block in source.blocks(skip + 1, size=_HEAD_BYTES):
        data, lines = data + block.data, lines + len(block.lines)
        enough = lines - data.count(b"\n#") >= 2 * _FEWEST_ROWS and len(data) > _HEAD_BYTES // 2
        if (enough and data.count(b'"') % 2 == 0) or (lines > 3 and len(data) >= BLOCK_BYTES):
            break
    text = data.decode()
    samples: list[Sample] = []
    for each in [separator] if separator else filter(text.__contains__, _SEPARATORS):
        if each != BLANKS or not any(sample.is_beyond_doubt() for sample in samples):
            samples.append(Sample(text, skip + 1, Syntax(each, quoted, True)))
    # With a decimal comma, 1,5 is one column.
    samples = [each for each in samples if separator or each.width > 1 + (each.separator == decimal)]
    samples = samples or [Sample(text, skip + 1, Syntax(";" if decimal == "," else ",", quoted, True))]
    best, *rivals = sorted(samples, key=lambda each: each.objections) if len(samples) > 1 else samples
    if not any(any(row.cells) for row in best.rows):
        raise InvalidInputError(f"{source.file} has no rows. Check that it is the right file.")
    if best.separator in ", " and not (separator or decimal) and best.may_be_one_column():
        raise source.refusal(
            best.usual[0].line,
            f"({best.usual[0].text[:40]!r}) may be one number or several. Set decimal=',' (--decimal) "
            f"or separator={best.separator!r} (--separator), or remove the thousands separators.",
        )
    others = [] if separator else [best.swallowed_separator()]
    for rival in rivals:
        *shape, text_cells, _ = best.objections
        *other_shape, _, yields = rival.objections
        as_good = shape == other_shape and len(rival.numeric) >= len(best.numeric) and not yields
        if (as_good and (text_cells or rival.separator == "\t")) or best.objections == rival.objections:
            others.append(rival.separator)
    if other := next(filter(None, others), None):
        complaint = f"can be split at {best.separator!r} or at {other!r}."
        raise source.refusal(best.usual[0].line, f"{complaint} Say which with separator= (--separator).")
    return best


def last_values(cells: Sequence[str]) -> list[str]:
    return list(islice(filterfalse(GAPS.__contains__, reversed(cells)), CONVINCING))


def is_mostly_numeric(cells: Sequence[str]) -> bool:
    values = last_values(cells)
    return 2 * sum(map(is_numeric, values)) >= len(values) > 0
