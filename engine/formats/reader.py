"""Reads the parts of an input in blocks of bounded size, every table by the first one's plan."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.columns import Layout, Plan, listing, make_plan, new_columns
from engine.formats.inputs import Input
from engine.formats.labels import names_columns
from engine.formats.parts import Matrix, Part, Table
from engine.formats.values import FLOAT64, Place, check_width, convert, natural_type, widened


@dataclass
class Block:
    """Rows as they were read: of any numeric type and layout, with NaN for gaps."""

    values: Array
    dtype: np.dtype[Any]
    """The type in which they are stored by default."""
    place: Place
    names: Sequence[str]
    labels: Callable[[Array | None, Place], dict[str, Any]]

    def column(self, position: int) -> str:
        """Name a dimension in a message."""
        named = len(self.names) == self.values.shape[1]
        return f"column {self.names[position]!r}" if named else f"dimension {position}"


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
        start = self.input.start
        for item in self._items:
            if isinstance(item, Plan):
                from engine.formats.tables import TableReader

                part: Part = item.part
                reader: Any = TableReader(item, self.schema, self._dimensions)
            else:
                part, reader = item, _MatrixReader(item)
            row = 0 if part.span is None else part.span.start
            for batch in reader.batches(most_rows, most_bytes):
                self.notes |= dict.fromkeys(part.notes)
                place = partial(_place, part, start, row)
                values, dtype = reader.matrix(batch, place, exact), reader.dtype
                if bits and values.dtype.kind == "u" and self._dimensions != values.shape[1]:
                    values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).view(np.uint8)
                    dtype = values.dtype
                if values.shape[1] != self._dimensions:
                    name = part.file or (f"the chunk at row {start}" if start else "the input")
                    check_width(values.shape[1], self._dimensions, name)
                    self._dimensions = values.shape[1]
                yield Block(values, dtype, place, reader.names, partial(reader.labels, batch))
                start, row = start + len(values), row + len(values)
            self.notes |= dict.fromkeys(part.notes)


class _MatrixReader:
    """Reads a matrix, all of whose columns are coordinates, as `TableReader` reads a table."""

    names = ()

    def __init__(self, part: Matrix) -> None:
        self._part, self.dtype = part, natural_type(part.dtype)

    def batches(self, most_rows: int, most_bytes: int) -> Iterator[Any]:
        # Sized for float64, which any block may become; the row numbers take one more column.
        step = max(1, min(most_rows, most_bytes // (8 * (self._part.width + 1))))
        return (self._part.array[rows] for rows in self._part.slices(step))

    def matrix(self, batch: Any, place: Place, exact: bool) -> Array:
        if np.ma.is_masked(batch):
            return np.where(batch.mask, np.nan, convert(batch.filled(0), FLOAT64, True, place))
        return np.asarray(batch, widened(batch.dtype))

    def labels(self, batch: Any, kept: Array | None, place: Place) -> dict[str, Any]:
        return {}


def _label_counts(item: Plan | Matrix | None) -> dict[str, int]:
    return {role: len(found) for role, found in item.labels.items()} if isinstance(item, Plan) else {}


def _place(part: Part, start: int, first: int, row: int) -> str:
    """Name a row of the block that begins at row `start` of the input and row `first` of its part."""
    location, number = part.locate(first + row), f"row {start + row}"
    if location is None:
        return number
    return f"{number} of {part.file}" if location.endswith(f", {number}") else f"{number} ({location})"
