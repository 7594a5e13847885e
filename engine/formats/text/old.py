"""Reads CSV, TSV and blank-separated text.

Arrow reads for as long as the file is regular. From the first batch that it refuses or might misread,
Python's csv module carries on: it is slower, but skips empty rows and knows line numbers.
"""

import csv
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import reduce
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from engine.errors import InvalidInputError
from engine.formats.cells import MISSING
from engine.formats.dialect import detect
from engine.formats.files import FileOptions
from engine.formats.lines import Record, open_bytes, open_lines, records
from engine.formats.parts import Columns, TablePart, numbered

_TYPES = {"number": pa.float64(), "text": pa.string(), "blank": pa.null()}
_TOTALS = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
# A cell costs about 60 bytes while it is a Python string.
_CELLS_AT_ONCE = 1 << 18


class TextPart(TablePart):
    """A text file, compressed or not. Empty rows and comments are not rows, and get no row number."""

    file: str

    def __init__(self, path: str, options: FileOptions) -> None:
        self.file = path
        self._dialect = dialect = detect(path, options)
        self.named = dialect.names is not None
        self.names = dialect.names or numbered(len(dialect.kinds))
        self.types = [_TYPES[kind] for kind in dialect.kinds]
        self.decimal = dialect.decimal
        self.notes = list(dialect.notes)
        # Separators at the end of a line may come and go.
        self._required = len(self.names)
        while self._required > 1 and dialect.kinds[self._required - 1] == "blank":
            self._required -= 1

    def locate(self, row: int) -> str:
        return f"{self.file}, line {self._record(row).line}"

    def refuse_totals(self, row: int) -> None:
        line, cells = self._record(row)
        if any(_TOTALS.fullmatch(cell.strip()) for cell in cells):
            raise InvalidInputError(f"{self.file}, line {line} is a row of totals, not data. Remove it.")

    def _record(self, row: int) -> Record:
        with closing(self._records()) as rows:
            return next(islice(rows, row, None))

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        done = 0
        if not (self._dialect.padded and others):
            regular = (
                self._separated(numbers, others) if self._dialect.plain else self._aligned(numbers + others)
            )
            try:
                for batch in regular:
                    rows = len(next(iter(batch.values())))
                    for start in range(0, rows, batch_rows):
                        whole = rows <= batch_rows
                        yield batch if whole else {p: c.slice(start, batch_rows) for p, c in batch.items()}
                    done += rows
            except (pa.ArrowInvalid, OSError):
                pass  # The second reader either copes, or finds the line and the cause.
            else:
                if done:
                    return
        yield from self._careful_batches(numbers + others, batch_rows, done)

    def _separated(self, numbers: list[int], others: list[int]) -> Iterator[Columns]:
        dialect, width = self._dialect, len(self.names)
        # Besides those asked for: the last column, into which an unclosed quote would swallow rows;
        # those assumed empty; and one of numbers, by which empty rows are soon ruled out.
        types = dict.fromkeys([width - 1, *others], pa.string())
        types |= dict.fromkeys(self.assumed_empty, pa.null())
        witness = [position for position, kind in enumerate(self.types) if kind == pa.float64()][:1]
        types |= dict.fromkeys(numbers or set(witness) - set(others), pa.float64())
        convert = arrow_csv.ConvertOptions(
            column_types={str(position): kind for position, kind in types.items()},
            include_columns=[str(position) for position in types],
            null_values=MISSING,
            decimal_point=dialect.decimal,
        )
        parse = arrow_csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True)
        for batch in self._arrow_batches(width, parse, convert):
            columns = dict(zip(types, batch.columns, strict=True))
            if _has_empty_row(list(columns.values())) or _spans_lines(columns[width - 1]):
                raise pa.ArrowInvalid
            yield columns

    def _aligned(self, positions: list[int]) -> Iterator[Columns]:
        """Columns lined up with blanks. With a quote as the separator, Arrow gives whole lines, or fails."""
        width = len(self.names)
        parse = arrow_csv.ParseOptions(delimiter='"', quote_char=False)
        for batch in self._arrow_batches(1, parse, arrow_csv.ConvertOptions(column_types={"0": pa.string()})):
            lines = pc.ascii_trim_whitespace(batch.column(0))
            rows = pc.ascii_split_whitespace(lines.filter(pc.not_equal(lines, "")))
            if pc.any(pc.not_equal(pc.list_value_length(rows), width)).as_py():
                raise pa.ArrowInvalid
            order = np.add.outer(positions, np.arange(len(rows)) * width).reshape(-1)
            cells = rows.flatten().take(order)
            yield {position: cells.slice(i * len(rows), len(rows)) for i, position in enumerate(positions)}

    def _arrow_batches(self, width: int, parse: Any, convert: Any) -> Iterator[pa.RecordBatch]:
        read = arrow_csv.ReadOptions(column_names=[str(position) for position in range(width)])
        stream = open_bytes(self.file)
        stream.read(self._dialect.start_byte)
        with arrow_csv.open_csv(stream, read, parse, convert) as reader:
            yield from reader

    def _careful_batches(self, positions: list[int], batch_rows: int, done: int) -> Iterator[Columns]:
        width = len(self.names)
        step = min(batch_rows, max(8, _CELLS_AT_ONCE // width))
        with closing(self._records()) as found:
            rows = (record.cells for record in islice(found, done, None))
            while True:
                batch = list(islice(rows, step))
                cells = pa.array(list(chain.from_iterable(zip(*batch, strict=True))), pa.string())
                yield {position: cells.slice(position * len(batch), len(batch)) for position in positions}
                if len(batch) < step:
                    return

    def _records(self) -> Generator[Record, None, None]:
        """Every row of the table, with exactly its number of cells."""
        dialect, width = self._dialect, len(self.names)
        with open_lines(self.file) as lines:
            lines = chain([next(lines, "").removeprefix("\ufeff")], lines)
            lines = islice(lines, dialect.start_line - 1, None)
            try:
                for record in records(lines, dialect.separator, dialect.start_line, dialect.padded):
                    cells = record.cells
                    usual = len(cells) == width and cells[0].strip()
                    if usual or self._is_row(record):
                        if self.assumed_empty:
                            self._check_empty(record)
                        yield record
            except csv.Error as error:
                line, cause = error.args
                raise InvalidInputError(
                    f"{self.file}, line {line}: {cause}. Close every quote, and double those inside a cell."
                ) from None

    def _check_empty(self, record: Record) -> None:
        for position in self.assumed_empty:
            if record.cells[position].strip() not in MISSING:
                raise InvalidInputError(
                    f"{self.file}, line {record.line} has a value in column {position + 1}, which is empty "
                    "in the first rows. Choose the coordinates with columns= (--columns)."
                )

    def _is_row(self, record: Record) -> bool:
        """Whether an unusual record is a row. If so, it is brought to the table's width."""
        line, cells = record
        width = len(self.names)
        if not "".join(cells).strip(" \t\r\n\x1a"):
            return False
        if len(cells) < self._required or "".join(cells[width:]).strip():
            if cells[0] == "#" or cells[0].startswith("# "):
                if (note := f"{self.file}: skipped comments among the rows") not in self.notes:
                    self.notes = [*self.notes, note]
                return False
            raise InvalidInputError(
                f"{self.file}, line {line} has {len(cells)} value(s) instead of {self._required}: "
                f"{self._dialect.separator.join(cells)[:60]!r}. Correct or remove the line."
            )
        cells[:] = (cells + [""] * width)[:width]
        return True


def _has_empty_row(columns: list[pa.Array]) -> bool:
    if any(column.null_count == 0 and not pa.types.is_string(column.type) for column in columns):
        return False
    empty = (
        pc.equal(pc.utf8_trim_whitespace(column), "") if pa.types.is_string(column.type) else column.is_null()
        for column in columns
    )
    return bool(pc.any(reduce(pc.and_, empty)).as_py())


def _spans_lines(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) and bool(pc.any(pc.match_substring(column, "\n")).as_py())
