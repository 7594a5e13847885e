"""Reads the pieces of an input in raw chunks of bounded size, every table by the first one's plan."""

import warnings
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from engine.errors import GuessWarning, InvalidInputError
from engine.formats.columns import ColumnPlan, Layout, listing, make_plan, new_columns
from engine.formats.inputs import Input
from engine.formats.labels import names_columns
from engine.formats.pieces import Matrix, Piece, Places, RawChunk, Table
from engine.formats.values import FLOAT64, STORED, convert, widened
from engine.settings import MAX_DIMENSIONS


class Reader:
    """Settles which columns are used for what. If the pieces are a list, a mismatch is found at once.

    Attributes
    ----------
    first, plan
        The first piece, and its plan if it is read as a table.
    given
        The labels that were passed as values rather than as names of columns.
    schema
        That of the attributes, if they are columns.
    notes
        What was assumed in order to read the pieces so far.
    """

    def __init__(
        self,
        data: Input,
        columns: Any,
        labels: dict[str, Any],
        layout: Layout | None,
        inherit: Collection[str],
        dimensions: int | None,
    ) -> None:
        self.input, self._columns, self._layout, self._dimensions = data, columns, layout or {}, dimensions
        pieces = iter(data.pieces)
        self.first = next(pieces)
        is_table = isinstance(self.first, Table)
        self._named = {role: value for role, value in labels.items() if names_columns(role, value, is_table)}
        self.given = {role: value for role, value in labels.items() if role not in self._named}
        self._inherit = [role for role in inherit if role not in labels]
        first = self._planned(self.first)
        self.plan = first if isinstance(first, ColumnPlan) else None
        if self.plan and inherit and columns is None and "positions" in self._layout:
            self.plan.warn_of(new_columns(self.plan, self._layout), "leave them out of the table")
        self._items: Any = chain([first], map(self._later, pieces))
        if isinstance(data.pieces, list):
            self._items = list(self._items)
        self.notes: dict[str, None] = {}
        self.schema: Any = None
        if self.plan and "attributes" in self.plan.labels:
            from engine.formats.tables import attribute_schema

            if self.plan.piece.is_delimited:
                self.require_repeatable("Attributes in text files are read twice")
            plans = self._items if isinstance(self._items, list) else [self.plan]
            self.schema = attribute_schema(plans, self._layout)

    def require_repeatable(self, reason: str) -> None:
        if not isinstance(self._items, list):
            raise InvalidInputError(f"{reason}. Give a list or a file, not an iterator.")

    def _planned(self, piece: Piece) -> ColumnPlan | Matrix:
        layout = self._layout
        if isinstance(piece, Matrix):
            recalled = layout.get("width") == piece.width and layout["columns"] is None
            # An array in memory that has the index's width is the coordinates themselves.
            recalled = recalled and (piece.file is not None or piece.width != self._dimensions)
            if self._columns is None and not self._named and not recalled:
                return piece
            from engine.formats.frames import ArrayColumns

            matrix, piece = piece, ArrayColumns(piece.array, piece.file)
            piece.span = matrix.span
        assert isinstance(piece, Table)
        return make_plan(piece, self._columns, self._named, layout, self._inherit)

    def _later(self, piece: Piece) -> ColumnPlan | Matrix:
        """Match a later piece to the first, by name where both have names."""
        first, name = self.plan, piece.file or "A later table"
        if first and isinstance(piece, Table):
            item: ColumnPlan | Matrix
            item = plan = make_plan(piece, None, {}, first.layout(), first.labels)
            known = set(first.names(first.spare))
            extra = [p for p in plan.spare if self._columns is None and plan.names([p])[0] not in known]
            if extra and not known and "positions" not in self._layout:
                raise InvalidInputError(
                    f"{name} has columns that the first one lacks: {listing(plan.names(extra))}. "
                    "Give every table the same columns, or choose with columns= (--columns)."
                )
            plan.warn_of(extra if self._inherit else [], "confirm with columns=")
        else:
            item = self._planned(piece)
        if _label_counts(item) != _label_counts(first):
            raise InvalidInputError(
                f"{name} does not have the same id, key and attribute columns as the first. "
                "Give every table the same columns."
            )
        return item

    def raw_chunks(self, most_rows: int, most_bytes: int, exact: bool, bits: bool) -> Iterator[RawChunk]:
        """At least one chunk. With `bits`, rows of wide unsigned integers are read as their bytes."""
        start, waiting = self.input.start, list[RawChunk]()
        for item in self._items:
            piece = item.piece if isinstance(item, ColumnPlan) else item
            places = partial(_place, piece, start, piece.span.start if piece.span else 0)
            if isinstance(item, ColumnPlan):
                from engine.formats.tables import table_raw_chunks

                raw_chunks = table_raw_chunks(
                    item, self.schema, self._dimensions, most_rows, most_bytes, exact, places
                )
            else:
                raw_chunks = _matrix_raw_chunks(item, most_rows, most_bytes, places)
            for raw in raw_chunks:
                self._tell_guesses(piece)
                if raw.values.ndim == 2:
                    self._fit(
                        raw, bits, piece.file or (f"the chunk at row {start}" if start else "the input")
                    )
                start += len(raw.values)
                waiting.append(raw)
                while waiting and self._dimensions:
                    raw = waiting.pop(0)
                    if raw.values.ndim == 1:
                        raw.values = np.full((len(raw.values), self._dimensions), np.nan)
                    yield raw
            self._tell_guesses(piece)
        if waiting:
            raise InvalidInputError(
                f"Column {waiting[0].names[0]!r} is empty, so it does not tell how long a row is. "
                "For an empty index, give a (0, d) array."
            )

    def _tell_guesses(self, piece: Piece) -> None:
        for note in piece.notes:
            if note not in self.notes:
                self.notes[note] = None
                warnings.warn(note, GuessWarning, stacklevel=2)

    def _fit(self, raw: RawChunk, bits: bool, name: str) -> None:
        """The first chunk to have a width sets it for all."""
        values = raw.values
        if bits and values.dtype.kind == "u" and self._dimensions != values.shape[1]:
            values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view(np.uint8)
            raw.values, raw.dtype = values, values.dtype
        width = values.shape[1]
        if self._dimensions not in (None, width):
            raise InvalidInputError(
                f"The rows of {name} have {width} dimensions, but {self._dimensions} are expected. "
                f"Give rows of {self._dimensions} numbers."
            )
        if not 1 <= width <= MAX_DIMENSIONS:
            raise InvalidInputError(
                f"The rows of {name} have {width} dimensions. Give rows of 1 to {MAX_DIMENSIONS:,} numbers."
            )
        self._dimensions = width


def _matrix_raw_chunks(piece: Matrix, most_rows: int, most_bytes: int, places: Places) -> Iterator[RawChunk]:
    native, done = piece.dtype.newbyteorder("="), 0
    # Sized for float64, which any chunk may become; the row numbers take one more column.
    for rows in piece.slices(min(most_rows, most_bytes // (8 * (piece.width + 1)))):
        values, place = piece.array[rows], partial(places, done)
        if np.ma.is_masked(values):
            values = np.where(values.mask, np.nan, convert(values.filled(0), FLOAT64, True, place))
        yield RawChunk(
            np.asarray(values, widened(values.dtype)), native if native in STORED else FLOAT64, place
        )
        done += len(values)


def _label_counts(item: ColumnPlan | Matrix | None) -> dict[str, int]:
    return {role: len(found) for role, found in item.labels.items()} if isinstance(item, ColumnPlan) else {}


def _place(piece: Piece, start: int, first: int, done: int, row: int) -> str:
    """Name a row of a raw chunk, `done` rows after row `start` of the input and row `first` of its piece."""
    location, number = piece.locate(first + done + row), f"row {start + done + row}"
    if location is None:
        return number
    return f"{number} of {piece.file}" if location.endswith(f", {number}") else f"{number} ({location})"
