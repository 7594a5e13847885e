"""Reads CSV, TSV and blank-separated text.

Arrow reads for as long as the file is regular. From the first batch that it refuses or might misread,
Python's csv module carries on: it is slower, but skips empty rows and knows line numbers.
"""

import csv
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import reduce
from itertools import chain, islice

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
# A cell costs about 60 bytes while it is a Python string.
_CELLS_AT_ONCE = 1 << 16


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
        with closing(self._records()) as rows:
            return f"{self.file}, line {next(islice(rows, row, None)).line}"

    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        done = 0
        if self._dialect.plain and not (self._dialect.padded and others):
            try:
                for batch in self._regular_batches(numbers, others, batch_rows):
                    done += len(next(iter(batch.values())))
                    yield batch
            except (pa.ArrowInvalid, OSError):
                pass  # The second reader either copes, or finds the line and the cause.
            else:
                if done:
                    return
        yield from self._careful_batches(numbers + others, batch_rows, done)

    def _regular_batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        dialect, width = self._dialect, len(self.names)
        # Besides those asked for: the last column, into which an unclosed quote would swallow rows,
        # and one of numbers, by which empty rows are soon ruled out.
        types = dict.fromkeys([width - 1, *others], pa.string())
        witness = [position for position, kind in enumerate(self.types) if kind == pa.float64()][:1]
        types |= dict.fromkeys(numbers or set(witness) - set(others), pa.float64())
        convert = arrow_csv.ConvertOptions(
            column_types={str(position): kind for position, kind in types.items()},
            include_columns=[str(position) for position in types],
            null_values=MISSING,
            decimal_point=dialect.decimal,
        )
        read = arrow_csv.ReadOptions(column_names=[str(position) for position in range(width)])
        parse = arrow_csv.ParseOptions(delimiter=dialect.separator, newlines_in_values=True)
        stream = open_bytes(self.file)
        stream.read(dialect.start_byte)
        with arrow_csv.open_csv(stream, read, parse, convert) as reader:
            for batch in reader:
                columns = dict(zip(types, batch.columns, strict=True))
                if _has_empty_row(list(columns.values())) or _spans_lines(columns[width - 1]):
                    raise pa.ArrowInvalid
                if 0 < len(batch) <= batch_rows:
                    yield columns
                    continue
                for start in range(0, len(batch), batch_rows):
                    yield {position: column.slice(start, batch_rows) for position, column in columns.items()}

    def _careful_batches(self, positions: list[int], batch_rows: int, done: int) -> Iterator[Columns]:
        width = len(self.names)
        step = min(batch_rows, max(256, _CELLS_AT_ONCE // width))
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
                        yield record
            except csv.Error as error:
                line, cause = error.args
                raise InvalidInputError(
                    f"{self.file}, line {line}: {cause}. Close every quote, and double those inside a cell."
                ) from None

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
                f"{self.file}, line {line} has {len(cells)} values instead of {self._required}: "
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
