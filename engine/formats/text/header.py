"""Tells a header and titles from the first rows. A line that could be a row is never skipped."""

import re
from collections.abc import Collection
from itertools import pairwise

from engine.formats.text.cells import GAPS, is_numeric
from engine.formats.text.lines import TextTable
from engine.formats.text.quoting import BLANKS, is_comment
from engine.formats.text.sample import CONVINCING, Row, Sample


def find_header(
    table: TextTable, sample: Sample, header: bool | None, titles: bool, known: Collection[str]
) -> tuple[Row | None, int]:
    """The header, if there is one, and the place in the sample of the first row."""
    rows = sample.rows
    # A vocabulary has the token #.
    starts = (i for i, row in enumerate(rows) if not is_comment(row.text) or _is_row(sample, row))
    fitting = (i for i in starts if sample.fits(rows[i]) and not _is_padded_title(sample, rows[i]))
    top = next(fitting if titles else starts, 0)
    # Empty rows are rows, unless they set off a title.
    titled = titles and top > 0 and (sample.fits(rows[top - 1]) or not is_comment(rows[top - 1].text))
    while titled and top < len(rows) - 1 and not any(rows[top].cells):
        top += 1
    found = _worded_header(sample, len(rows) if titles else top + 1)
    if header is False and found is not None:
        top, found = (found + 1 if titles and found + 1 < len(rows) else top), None
    elif header is not False and found is None:
        found = _other_header(table, sample, top, bool(header or (known and {*known} <= {*rows[top].cells})))
    skipped = [row for row in rows[: top if found is None else found] if any(row.cells)]
    for row in skipped:
        if not is_comment(row.text) and _may_be_a_row(sample, row, found is not None):
            raise table.refusal(
                row.line,
                f"({row.text[:40]!r}) may be a title, or a row without the {sample.filled} values that "
                f"others have. Correct it, with quotes around text, or set skip={row.line} (--skip).",
            )
    if skipped:
        lines = sorted({skipped[0].line, skipped[-1].line})
        table.note(f"skipped line{'s' * (len(lines) - 1)} {' to '.join(map(str, lines))} above the table")
    if found is None:
        row = rows[top]
        remark = row.text.startswith("# ") and sample.separator != BLANKS
        if titles and is_comment(row.text) and (remark or not _has_numbers(sample, row)):
            advice = f"Set skip={row.line} or skip={row.line - 1} (--skip)."
            raise table.refusal(row.line, f"may be a comment or a row. {advice}")
        table.doubtful_title = next(
            (row.line for row in skipped if _is_padded_title(sample, row) and sample.fits(row)), None
        )
        return None, top
    if not header and is_comment(rows[found].text):
        table.note(f"took the comment on line {rows[found].line} for column names")
    elif not header and _may_be_a_spoiled_row(sample, rows[found]) and not {*known} & {*rows[found].cells}:
        table.note(
            f"took line {rows[found].line} ({rows[found].text[:40]!r}) for column names, not for a row"
        )
    row = sample.uncommented(rows[found])
    return row._replace(cells=[""] * _lacks_first_name(sample, row) + row.cells), found + 1


def _has_numbers(sample: Sample, row: Row) -> bool:
    values = [cell for cell in sample.numbers(row) if cell not in GAPS]
    numbers = 2 * sum(map(is_numeric, values))
    commented = sample.separator == BLANKS and values[:1] == ["#"]
    return numbers >= len(sample.numeric) and numbers > len(values) and sample.fits(row) and not commented


def _is_row(sample: Sample, row: Row) -> bool:
    """Whether a line has the table's numbers, or gaps for them."""
    cells = sample.numbers(row)
    gappy = bool(cells) and sample.fits(row) and all(cell in GAPS or is_numeric(cell) for cell in cells)
    return gappy or _has_numbers(sample, row)


def _is_padded_title(sample: Sample, row: Row) -> bool:
    """A spreadsheet pads a title with separators. It is no row if the first column holds numbers."""
    words = row.filled == 1 < sample.filled and not (is_numeric(row.cells[0]) or row.cells[0] in GAPS)
    return words and 0 in sample.numeric


def _may_be_a_row(sample: Sample, row: Row, above_header: bool) -> bool:
    """Whether a line has the numbers for a row, however they are separated."""
    words, needed = re.findall(r'[^\s,;|"]+', row.text), len(sample.numeric)
    numbers = sum(map(is_numeric, words))
    if above_header:
        return numbers >= needed > 0 and 2 * numbers > len(words)
    beside_text = needed < sample.filled and any(map(is_numeric, row.cells))
    return numbers >= needed > 0 or 2 * numbers > len(words) or beside_text


def _may_be_a_spoiled_row(sample: Sample, row: Row) -> bool:
    """Whether names over numbers look like values: a mark of a gap, or a fraction as in <0.1 or 1.5x."""
    names = filter(None, sample.numbers(row))
    return any(name in GAPS or re.match(r"\W?[0-9]*[.,][0-9]", name) for name in names)


def _is_worded(sample: Sample, row: Row) -> bool:
    row = sample.uncommented(row)
    cells = sample.numbers(row)
    # Only the first column, of row labels, may lack a name.
    named = not cells or (all(cells[1:]) and not GAPS.issuperset(cells))
    words = named and not any(map(is_numeric, cells))
    return words and sample.filled <= row.filled <= min(sample.width, 2 * sum(map(bool, row.cells)))


def _worded_header(sample: Sample, limit: int) -> int | None:
    """The row with words where the table has numbers, above the first that has those numbers."""
    rows = sample.rows[:limit]
    first = next((i for i, row in enumerate(rows) if _has_numbers(sample, row)), len(rows))
    found = [i for i in range(first) if _is_worded(sample, rows[i])]
    bare = [i for i in found if not is_comment(rows[i].text)]
    if not bare or first == len(rows):
        # A comment has names only if nothing but rows follows it.
        last = [i for i in found[-1:] if all(_is_row(sample, row) for row in rows[i + 1 : first])]
        return next(iter(bare or last), None)
    # Of several in a row, the first has the names and the rest are units or mistakes.
    header = bare.pop()
    if sample.separator == BLANKS and ", " in rows[header].text:  # Prose, so a comment below has the names.
        return found[-1]
    while bare and rows[bare[-1]].line == rows[header].line - 1 and sample.separator != BLANKS:
        header = bare.pop()
    return header


def _other_header(table: TextTable, sample: Sample, top: int, certain: bool) -> int | None:
    """A header that is short, or made of numbers."""
    row, above = sample.rows[top], sample.rows[top - 1]
    if top and _lacks_first_name(sample, above):
        return top - 1
    if certain:
        return top
    if _is_numbered_header(table, sample, top):
        table.note(f"took the numbers on line {row.line} for column names")
        return top
    worded = top and not (is_comment(above.text) or any(map(is_numeric, above.cells)))
    # A title has blanks after its commas. Names over twice as many values may mean decimal commas.
    fewest = max(2, sample.filled - 1) if f"{sample.separator} " in above.text else 2
    if worded and sample.separator != BLANKS and above.filled >= fewest:
        raise table.refusal(
            above.line,
            f"has {above.filled} names, but line {row.line} has {len(row.cells)} values. "
            f"Correct the header, or leave it out with skip={above.line} (--skip).",
        )
    return None


def _is_numbered_header(table: TextTable, sample: Sample, top: int) -> bool:
    """Whether a row of integers is names, such as the 0,1,2 that pandas writes."""
    row, rest = sample.rows[top], [row for row in sample.rows[top + 1 :] if sample.fits(row)]
    cells = sample.numbers(row)
    numerals = [cell for cell in cells if is_numeric(cell)]
    if (
        len(numerals) < 2
        or not (rest and sample.fits(row))
        or not all(re.fullmatch("[0-9]{1,9}", cell) for cell in numerals)
    ):
        return False
    counts = numerals == [str(number) for number in range(len(numerals))]
    below = [other.cells[p] for other in rest for p in sample.numeric if is_numeric(row.cells[p])]
    fractional = 2 * sum(not cell.lstrip("-").isdigit() and cell not in GAPS for cell in below) > len(below)
    over_labels = not cells[0] or not GAPS.issuperset(set(cells) - set(numerals))
    if counts and (over_labels or (fractional and (len(numerals) > 3 or len(rest) >= CONVINCING))):
        return True
    rising = all(int(a) < int(b) for a, b in pairwise(numerals))
    continued = str(len(numerals)) in sample.numbers(rest[0])[:1]
    if (counts and not continued and len(numerals) >= (3 if fractional else CONVINCING)) or (
        rising and fractional and len(rest) >= CONVINCING and len(numerals) > 2
    ):
        raise table.refusal(
            row.line,
            f"({', '.join(row.cells[:4])}...) may be names or a row. "
            "Say which with header=True or False (--header, --no-header), or name columns with words.",
        )
    return False


def _lacks_first_name(sample: Sample, row: Row) -> bool:
    """Whether this is a header as R writes it, with no name over the row labels."""
    if not (len(row.cells) == sample.width - 1 > 1 and all(row.cells)) or is_comment(row.text):
        return False
    labels = [other.cells[0] for other in sample.rows if other.line > row.line]
    counted = labels == [str(number + 1) for number in range(len(labels))]
    named = 0 not in sample.numeric and (sample.separator != BLANKS or row.text[0] == '"')
    return (counted or named) and not any(map(is_numeric, row.cells))
