"""Reads the parts of an input in blocks of bounded size, every table by the first one's plan."""

import warnings
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.columns import Layout, Plan, listing, make_plan, new_columns
from engine.formats.inputs import Input
from engine.formats.labels import names_columns
from engine.formats.parts import Block, GuessWarning, Matrix, Part, Places, Table
from engine.formats.values import FLOAT64, STORED, convert, widened
from engine.settings import MAX_DIMENSIONS


class Reader:
    """Settles which columns are used for what. If the parts are a list, a mismatch is found at once.

    Attributes
    ----------
    first, plan
        The first part, and its plan if it is read as a table.
    given
        The labels that were passed as values rather than as names of columns.
    schema
        That of the attributes, if they are columns.
    notes
        What was assumed in order to read the parts so far.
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
        parts = iter(data.parts)
        self.first = next(parts)
        is_table = isinstance(self.first, Table)
        self._named = {role: value for role, value in labels.items() if names_columns(role, value, is_table)}
        self.given = {role: value for role, value in labels.items() if role not in self._named}
        self._inherit = [role for role in inherit if role not in labels]
        first = self._planned(self.first)
        self.plan = first if isinstance(first, Plan) else None
        if self.plan and inherit and columns is None and "positions" in self._layout:
            self.plan.warn_of(new_columns(self.plan, self._layout), "leave them out of the table")
        self._items: Any = chain([first], map(self._later, parts))
        if isinstance(data.parts, list):
            self._items = list(self._items)
        self.notes: dict[str, None] = {}
        self.schema: Any = None
        if self.plan and "attributes" in self.plan.labels:
            from engine.formats.tables import attribute_schema

            if self.plan.part.delimited:
                self.require_repeatable("Attributes in text files are read twice")
            plans = self._items if isinstance(self._items, list) else [self.plan]
            self.schema = attribute_schema(plans, self._layout)

    def require_repeatable(self, reason: str) -> None:
        if not isinstance(self._items, list):
            raise InvalidInputError(f"{reason}. Give a list or a file, not an iterator.")

    def _planned(self, part: Part) -> Plan | Matrix:
        layout = self._layout
        if isinstance(part, Matrix):
            recalled = layout.get("width") == part.width and layout["columns"] is None
            # An array in memory that has the index's width is the coordinates themselves.
            recalled = recalled and (part.file is not None or part.width != self._dimensions)
            if self._columns is None and not self._named and not recalled:
                return part
            from engine.formats.frames import ArrayColumns

            matrix, part = part, ArrayColumns(part.array, part.file)
            part.span = matrix.span
        assert isinstance(part, Table)
        return make_plan(part, self._columns, self._named, layout, self._inherit)

    def _later(self, part: Part) -> Plan | Matrix:
        """Match a later part to the first, by name where both have names."""
        first, name = self.plan, part.file or "A later table"
        if first and isinstance(part, Table):
            item: Plan | Matrix
            item = plan = make_plan(part, None, {}, first.layout(), first.labels)
            known = set(first.names(first.spare))
            extra = [p for p in plan.spare if self._columns is None and plan.names([p])[0] not in known]
            if extra and not known and "positions" not in self._layout:
                raise InvalidInputError(
                    f"{name} has columns that the first one lacks: {listing(plan.names(extra))}. "
                    "Give every table the same columns, or choose with columns= (--columns)."
                )
            plan.warn_of(extra if self._inherit else [], "confirm with columns=")
        else:
            item = self._planned(part)
        if _label_counts(item) != _label_counts(first):
            raise InvalidInputError(
                f"{name} does not have the same id, key and attribute columns as the first. "
                "Give every table the same columns."
            )
        return item

    def blocks(self, most_rows: int, most_bytes: int, exact: bool, bits: bool) -> Iterator[Block]:
        """At least one block. With `bits`, rows of wide unsigned integers are read as their bytes."""
        start, waiting = self.input.start, list[Block]()
        for item in self._items:
            part = item.part if isinstance(item, Plan) else item
            places = partial(_place, part, start, part.span.start if part.span else 0)
            if isinstance(item, Plan):
                from engine.formats.tables import table_blocks

                blocks = table_blocks(
                    item, self.schema, self._dimensions, most_rows, most_bytes, exact, places
                )
            else:
                blocks = _matrix_blocks(item, most_rows, most_bytes, places)
            for block in blocks:
                self._tell_guesses(part)
                if block.values.ndim == 2:
                    self._fit(
                        block, bits, part.file or (f"the chunk at row {start}" if start else "the input")
                    )
                start += len(block.values)
                waiting.append(block)
                while waiting and self._dimensions:
                    block = waiting.pop(0)
                    if block.values.ndim == 1:
                        block.values = np.full((len(block.values), self._dimensions), np.nan)
                    yield block
            self._tell_guesses(part)
        if waiting:
            raise InvalidInputError(
                f"Column {waiting[0].names[0]!r} is empty, so it does not tell how long a row is. "
                "For an empty index, give a (0, d) array."
            )

    def _tell_guesses(self, part: Part) -> None:
        for note in part.notes:
            if note not in self.notes:
                self.notes[note] = None
                warnings.warn(note, GuessWarning, stacklevel=2)

    def _fit(self, block: Block, bits: bool, name: str) -> None:
        """The first block to have a width sets it for all."""
        values = block.values
        if bits and values.dtype.kind == "u" and self._dimensions != values.shape[1]:
            values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view(np.uint8)
            block.values, block.dtype = values, values.dtype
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


def _matrix_blocks(part: Matrix, most_rows: int, most_bytes: int, places: Places) -> Iterator[Block]:
    native, done = part.dtype.newbyteorder("="), 0
    # Sized for float64, which any block may become; the row numbers take one more column.
    for rows in part.slices(min(most_rows, most_bytes // (8 * (part.width + 1)))):
        values, place = part.array[rows], partial(places, done)
        if np.ma.is_masked(values):
            values = np.where(values.mask, np.nan, convert(values.filled(0), FLOAT64, True, place))
        yield Block(np.asarray(values, widened(values.dtype)), native if native in STORED else FLOAT64, place)
        done += len(values)


def _label_counts(item: Plan | Matrix | None) -> dict[str, int]:
    return {role: len(found) for role, found in item.labels.items()} if isinstance(item, Plan) else {}


def _place(part: Part, start: int, first: int, done: int, row: int) -> str:
    """Name a row of a block, `done` rows after row `start` of the input and row `first` of its part."""
    location, number = part.locate(first + done + row), f"row {start + done + row}"
    if location is None:
        return number
    return f"{number} of {part.file}" if location.endswith(f", {number}") else f"{number} ({location})"
