"""How a table was saved, as its first lines show. Each guess is either noted, or checked on every line."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache

import pyarrow as pa

from engine.errors import InvalidInputError
from engine.formats.text.cells import GAPS, NUMBER, VECTOR, is_vector, unguard_formulas
from engine.formats.text.header import find_header
from engine.formats.text.lines import TextTable
from engine.formats.text.quoting import BLANKS, Syntax
from engine.formats.text.sample import Row, is_mostly_numeric, last_values, take_sample

_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_NEEDLESSLY_QUOTED = re.compile(r' *"[^",;|\s]+" *')


class Sniffed(TextTable):
    """A delimited table whose `types` are guesses. None leaves an option to be worked out.

    A first row that has all of `known_names` is the header.
    """

    def __init__(
        self,
        file: str,
        compression: str | None,
        header: bool | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        quote: str | None = None,
        skip: int | None = None,
        known_names: Collection[str] = (),
    ) -> None:
        super().__init__(file, compression)
        _check_options(separator, decimal, quote, skip)
        sample = take_sample(self, separator, decimal, quote != "none", skip or 0)
        rows, blanks = sample.rows, sample.separator == BLANKS
        # word2vec's first line has the number of rows and of dimensions.
        sizes = re.fullmatch(f"([0-9]{{1,18}}) {sample.width - 1} *", rows[0].text)
        stands_out = sample.width > 2 or sample.numeric == [1]
        self._promised = int(sizes[1]) if sizes and blanks and stands_out and len(rows) > 1 else None
        above, first = None, 1
        if self._promised is None:
            above, first = find_header(self, sample, header, skip is None, known_names)
        self._start = above.line + len(f"{above.text}\n".encode().splitlines()) if above else rows[first].line
        body = [row for row in rows[first:] if sample.fits(row)]

        padding = [""] * max(sample.width, above.filled if above else 0)
        names = (above.cells + padding)[: len(padding)] if above else padding
        if above and "'" in above.text:
            names = unguard_formulas(pa.array(names)).to_pylist()
        self.named = above is not None
        columns = list(zip(padding, *(row.cells + padding for row in body), strict=False))
        numbers = [str(number + 1) for number in range(len(names))]
        self.describe(names if above else numbers, list(map(_type, columns, names, strict=True)))
        self.decimal = decimal or _decimal(columns, sample.separator)
        if self.decimal == "," and not decimal:
            self.note("read commas in numbers as decimal marks")
        words = self.types[0] == pa.string() and set(self.types[1:]) == {pa.float64()}
        if self._promised or (blanks and words and not above):
            self.key_column, self.row_labels = 0, {0}

        quoted = quote != "none" and self._promised is None
        self._syntax = Syntax(sample.separator, quoted, not blanks and _is_padded(body))
        # A writer that quotes where it need not leaves no doubt about quotes, and no text bare.
        needless = [
            row for row in rows if '"' in row.text and any(map(_NEEDLESSLY_QUOTED.fullmatch, row.written))
        ]
        in_header = bool(above and needless and needless[0].line == above.line)
        self._surely_quoted = quote == '"' or in_header or len(needless) >= len(body) > 1
        self._is_quoted_text = cache(
            lambda position: bool(needless) and _is_quoted(body, position, in_header)
        )


def _check_options(separator: str | None, decimal: str | None, quote: str | None, skip: int | None) -> None:
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0'):
        raise InvalidInputError(f"separator={separator!r} is unusable. Give one character, such as ';'.")
    if decimal not in (None, ".", ","):
        raise InvalidInputError(f"decimal={decimal!r} is unknown. Use '.' or ','.")
    if quote not in (None, '"', "none"):
        raise InvalidInputError(f"quote={quote!r} is unknown. Use '\"' or 'none'.")
    if skip is not None and (isinstance(skip, str) or not str(skip).isdigit()):
        raise InvalidInputError(f"skip={skip!r} is unusable. Give a number of lines.")


def _type(cells: Sequence[str], name: str) -> pa.DataType:
    if GAPS.issuperset(cells):
        return pa.float64() if name or any(cells) else pa.null()
    if not is_mostly_numeric(cells):
        return pa.string()
    return VECTOR if any(map(is_vector, last_values(cells)[:2])) else pa.float64()


def _decimal(columns: Sequence[Sequence[str]], separator: str) -> str:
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
    """Whether blanks around cells are layout: they stand outside quotes, or around most cells."""
    cells = [cell for row in rows if " " in row.text or "\t" in row.text for cell in row.written]
    padded = [bare for cell in cells if (bare := cell.strip()) != cell]
    most = sum(min(len(row.cells) // 2 + 0.5, len(row.cells) - 1) for row in rows)
    return len(padded) >= most > 0 or any(cell[:1] == '"' == cell[-1] for cell in padded)


def _is_quoted(rows: list[Row], position: int, quoted_header: bool) -> bool:
    cells = {cell.strip() for row in rows for cell in row.written[position : position + 1]} - GAPS
    return all(cell[0] == '"' for cell in cells) and (
        quoted_header or any(map(_NEEDLESSLY_QUOTED.fullmatch, cells))
    )
