"""Reads CSV, TSV and blank-separated text."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from engine.formats.chunk import CHUNK_BYTES
from engine.formats.pieces import Wanted
from engine.formats.text import cells
from engine.formats.text.dialect import Sniffed
from engine.formats.text.lines import BLOCK_BYTES, BOM, Records, read_ahead
from engine.formats.text.quoting import BLANKS, StrayQuoteError, Syntax, is_comment, unquoted

_TEXT, _NOT_UTF8 = pa.string(), b"\xff"
_TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# Each column of a block has a fixed cost, so a wide table gets longer blocks.
_COLUMN_BYTES = 3000
_QUOTE_ADVICE = "If quotes are part of the text, set quote='none' (--quote)"


class Delimited(Sniffed):
    """Gives each column in whichever type is asked for: null, int64, float64, a list of those, or string."""

    is_delimited = True

    @cached_property
    def _quotes_enclose(self) -> bool:
        """CSV has quoting. Other files may not, and one stray quote anywhere shows that."""
        syntax = self._syntax
        if syntax.quoted and not (self._surely_quoted or syntax.separator in ",;"):
            try:
                for _ in self.blocks(self._start, syntax.join):
                    pass
            except StrayQuoteError:
                return False
        return syntax.quoted

    def _syntax_of(self, block: Records) -> Syntax:
        return self._syntax._replace(quoted=block.has_quotes and self._quotes_enclose)

    def _join(self, lines: Records, more: bool) -> Records:
        syntax = self._syntax_of(lines)
        if not syntax.quoted:
            return lines
        try:
            block = syntax.join(lines, more)
        except StrayQuoteError as error:
            complaint = f"has a quote that does not close its cell. {_QUOTE_ADVICE}; otherwise correct it."
            raise self.refusal(error.args[0], complaint) from None
        if block is lines:
            return lines
        starts = lines.offsets.searchsorted(block.offsets)
        for record in () if self._surely_quoted else np.flatnonzero(np.diff(starts) > 1):
            first, last = starts[record], starts[record + 1] - 1
            if self._is_row(lines.text(last)) and self._is_row(lines.text(first)):
                raise self.refusal(
                    lines.lines[first],
                    f"has a quote that closes on line {lines.lines[last]}, but each line could be a row. "
                    f"{_QUOTE_ADVICE}; if they enclose one cell, quote='\"'.",
                )
        return block

    def _is_row(self, line: str) -> bool:
        """Whether a line would be a row if its quotes were text."""
        found = self._syntax._replace(quoted=False).split(line)
        numbers = [cell.strip() for cell, kind in zip(found, self.types, strict=False) if kind != pa.string()]
        numbers = [cell for cell in numbers if cell not in cells.GAPS]
        return len(found) == len(self.types) and bool(numbers) and all(map(cells.is_numeric, numbers))

    def _records(self) -> Iterator[Records]:
        """All but blank lines, and empty rows at the end."""
        size = min(max(BLOCK_BYTES, _COLUMN_BYTES * len(self.types)), 4 * BLOCK_BYTES)
        separator, waiting = self._syntax.separator, list[Records]()
        for block in self.blocks(self._start, self._join, size):
            block = block.only(~block.made_of(" " if separator == "\t" else " \t"))
            end = count = len(block.lines)
            if count and not block.text(count - 1).strip(f' \t"{separator}'):
                empty = block.made_of(f" \t{separator}")
                for record in np.flatnonzero(block.made_of(f' \t"{separator}') & ~empty).tolist():
                    written = self._syntax_of(block).split(block.text(record))
                    empty[record] = all(cell.strip() in ("", '""') for cell in written)
                end = int(np.flatnonzero(~empty).max(initial=-1)) + 1
            if end:
                yield from waiting
                waiting.clear()
                yield self._syntax_of(block).tightened(block.cut(0, end))
            if end < count:
                waiting.append(self._syntax_of(block).tightened(block.cut(end, count)))

    def _rows(self) -> Iterator[Records]:
        return map(self._evened, self._records())

    def _evened(self, block: Records) -> Records:
        """The block without its comments, and with exactly the table's number of cells in each record."""
        syntax, width = self._syntax_of(block), len(self.types)
        # Separators at the end of a line may come and go.
        required = max((p + 1 for p, kind in enumerate(self.types) if kind != pa.null()), default=1)
        texts, kept = block.texts(), np.ones(len(block.lines), bool)
        for record, text in enumerate(texts):
            found = syntax.split(text)
            if len(found) != width and is_comment(text):
                kept[record] = False
                self.note("skipped comments among the rows")
            elif len(found) != width:
                if "".join(found[width if len(found) >= required else 0 :]).strip():
                    option = "decimal=',' (--decimal)" if cells.NUMBER.fullmatch(text) and "," in text else ""
                    raise self.refusal(
                        block.lines[record],
                        f"has {len(found)} value(s) instead of {required}: {text[:60]!r}. Correct or remove "
                        f"the line, or set {option or 'separator= (--separator)'}."
                        f"{f' {_QUOTE_ADVICE}.' * syntax.quoted}",
                    )
                texts[record] = syntax.separator.join((found + [""] * width)[:width])
        return block.rewritten(texts).only(kept)

    def _columns(self, wanted: Wanted) -> Iterator[tuple[int, list[pa.Array]]]:
        if (line := self.doubtful_title) and (0, _TEXT) in wanted:
            raise self.refusal(line, f"may be a title or a row. Set skip={line} or skip={line - 1} (--skip).")
        rows = 0
        for block, columns in self._parsed(wanted):
            rows += len(block.lines)
            yield len(block.lines), columns
        if self._promised not in (None, rows):
            complaint = f"promises {self._promised:,} rows, but there are {rows:,}."
            raise self.refusal(1, f"{complaint} If the file was cut on purpose, set skip=1 (--skip).")
        if rows > 2:
            self._refuse_totals(block, [each for each in wanted if each[1] == pa.float64()][:1])

    def _refuse_totals(self, block: Records, summed: Wanted) -> None:
        written = self._syntax_of(block).split(block.text(len(block.lines) - 1))
        if summed and any(_TOTALS.fullmatch(unquoted(cell.strip())) for cell in written):
            total = 0.0
            for _, (column,) in self._parsed(summed):
                total += pc.sum(column.filter(pc.is_finite(column)), min_count=0).as_py()
            if (last := column[-1].as_py()) and math.isclose(total - last, last, rel_tol=1e-3):
                raise self.refusal(block.lines[-1], "is a row of totals, not data. Remove it.")

    def _parsed(self, wanted: Wanted) -> Iterator[tuple[Records, list[pa.Array]]]:
        types = dict(wanted)
        types |= {position: _TEXT for position, kind in wanted if kind != pa.float64()}
        # Looking for marks of gaps takes a tenth of Arrow's time, so it starts with the first that fails.
        attempts = [[""], list(cells.GAPS)]
        for block in read_ahead(self._records()):
            for gaps in attempts:
                try:
                    batch = self._parse(block, types, null_values=gaps)
                    break
                except pa.ArrowInvalid:
                    attempts = attempts[-1:]
            else:  # A comment, an uneven row, or a cell that is no plain number.
                if not len((block := self._evened(block)).lines):
                    continue
                batch = self._parse(block, dict.fromkeys(types, _TEXT))
            yield block, [self._typed(batch[position], position, kind, block) for position, kind in wanted]

    def _parse(self, block: Records, types: dict[int, pa.DataType], **nulls: object) -> dict[int, pa.Array]:
        syntax = self._syntax_of(block)
        lines = block.lines[-1] - block.lines[0] + len(block.text(len(block.lines) - 1).splitlines())
        spanning = syntax.quoted and bool(lines > len(block.lines))
        # Two threads share a long block, the first with a little over half, unless cells span lines:
        # Arrow drops an LF where it cuts after a CR. Nor can they hurry the thread that decompresses.
        share = max(BLOCK_BYTES, len(block.data)) * 33 // 64
        # A row must fit in a part. One of plain lines that does not is an error, and gets a second attempt.
        share += 0 if block.known_offsets is None else int(np.diff(block.offsets).max())
        share = len(block.data) + len(BOM) if spanning or self._compression else share
        # Arrow would drop a byte-order mark that starts a cell, and version 22 misses a quote after a NUL.
        hidden = syntax.quoted and b"\0" in block.data
        data = block.data.replace(b"\0", _NOT_UTF8) if hidden else block.data
        table = csv.read_csv(
            pa.py_buffer(BOM + data if data.startswith(BOM) else data),
            csv.ReadOptions(
                column_names=list(map(str, range(len(self.types)))),
                block_size=share,
                use_threads=len(block.data) > share,
            ),
            csv.ParseOptions(
                delimiter=syntax.separator,
                quote_char=syntax.quoted and '"',
                newlines_in_values=spanning,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(
                column_types={str(position): kind for position, kind in types.items()},
                include_columns=list(map(str, types)),
                decimal_point=self.decimal,
                check_utf8=False,
                **nulls,
            ),
        )
        columns = dict(zip(types, self._accounted(table, block).columns, strict=False))
        for position in (position for position in types if hidden and types[position] == _TEXT):
            columns[position] = pc.replace_substring(columns[position], _NOT_UTF8, b"\0")
        return columns

    def _typed(self, column: pa.Array, position: int, kind: pa.DataType, block: Records) -> pa.Array:
        if column.type != _TEXT:
            return column
        if kind != _TEXT:
            return cells.parse(column, kind, self.decimal, partial(self._place, block, position))
        if self._is_quoted_text(position) and pc.any(pc.is_in(column, pa.array(cells.GAPS - {""}))).as_py():
            bare = {"strings_can_be_null": True, "quoted_strings_can_be_null": False}
            column = self._parse(block, {position: kind}, null_values=list(cells.GAPS), **bare)[position]
        syntax = self._syntax_of(block)
        if syntax.padded and not syntax.quoted:
            column = pc.utf8_trim_whitespace(column)
        if syntax.separator != BLANKS:
            column = cells.unguard_formulas(column)
        return pc.if_else(pc.equal(column, ""), None, column)

    def _place(self, block: Records, position: int, row: int) -> str:
        return f"{self.file}, line {block.lines[row]}, column {self.names[position] or position + 1!r},"


def attribute_types(
    files: Iterable[tuple[Any, list[int]]], known: list[pa.DataType | None]
) -> list[pa.DataType]:
    """For each attribute, the type that holds its every cell, in `Delimited` files at these positions.

    `known` has the types in the index: text stays text, and beside any other type NA is a gap.
    """
    found = [
        set() if kind in (None, pa.null()) else {"text" if kind == pa.string() else "integer"}
        for kind in known
    ]
    for table, positions in files:
        for columns in table.read(
            [(position, pa.string()) for position in positions], BLOCK_BYTES, CHUNK_BYTES
        ):
            for seen, column in zip(found, columns, strict=True):
                if "text" not in seen:
                    seen |= cells.contents(column, table.decimal)
            if all("text" in seen for seen in found):
                return [pa.string()] * len(found)
    return list(map(cells.type_holding, found))
