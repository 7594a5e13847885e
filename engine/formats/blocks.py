"""Reads the parts of an input in blocks of bounded size, every table by the first one's plan."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import Array
from engine.formats.columns import ColumnPlan, Layout, make_plan, warn_of_new_columns
from engine.formats.inputs import Input
from engine.formats.labels import names_columns
from engine.formats.parts import ArrayPart, Part, TablePart
from engine.formats.values import FLOAT64, Place, check_width, convert, natural_type


@dataclass
class Block:
    """Rows as they were read: of any numeric type and layout, with NaN for gaps."""

    values: Array
    dtype: np.dtype[Any]
    """The type in which they are stored by default."""
    start: int
    place: Place
    plan: ColumnPlan | None = None
    labels: Callable[[Place, Array | None], dict[str, Any]] | None = None

    def column(self, position: int) -> str:
        """Name a dimension in a message."""
        if self.plan and len(self.plan.coordinates) == self.values.shape[1]:
            return f"column {self.plan.names([self.plan.coordinates[position]])[0]!r}"
        return f"dimension {position}"


class BlockReader:
    """Opens the first part, and settles which columns are used for what.

    Attributes
    ----------
    plan
        The first part's, if it is a table.
    given
        The labels that were passed as values rather than as names of columns.
    """

    def __init__(
        self,
        source: Input,
        columns: Any,
        labels: dict[str, Any],
        layout: Layout | None,
        inherit: Collection[str],
        chunk_bytes: int,
        exact: bool,
    ) -> None:
        self._input, self._chunk_bytes, self._exact = source, chunk_bytes, exact
        self._dimensions = source.dimensions
        self._rest = source.parts()
        first = next(self._rest)
        table = isinstance(first, TablePart)
        self._named = {role: value for role, value in labels.items() if names_columns(role, value, table)}
        self.given = {role: value for role, value in labels.items() if role not in self._named}
        self._inherit = [role for role in inherit if role not in labels]
        self._columns, self._layout = columns, layout
        self._first = self._planned(first)
        self.plan = self._first if isinstance(self._first, ColumnPlan) else None
        if self.plan and inherit and columns is None and layout and "positions" in layout:
            warn_of_new_columns(self.plan, layout)
        self._types: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        if self.plan and self.plan.part.decimal and "attributes" in self.plan.labels:
            self._types = self._attribute_types(self.plan, layout or {})

    def notes(self) -> list[str]:
        """What was assumed in order to read the parts so far."""
        return list(self._notes)

    def _planned(self, part: Part) -> ColumnPlan | ArrayPart:
        layout = self._layout
        if isinstance(part, ArrayPart):
            width = part.array.shape[1]
            recalled = layout and layout.get("width") == width and layout["columns"] is None
            # An array in memory that has the index's width is the coordinates themselves.
            if not (self._columns is not None or self._named) and not (
                recalled and (part.file or width != self._dimensions)
            ):
                return part
            from engine.formats.frames import ArrayColumns

            part = ArrayColumns(part.array, part.file)
        return make_plan(part, self._columns, self._named, layout, self._inherit)

    def _later(self, part: Part) -> ColumnPlan | ArrayPart:
        """Match a later part to the first, by name where both have names."""
        if isinstance(part, TablePart) and self.plan:
            first = self.plan
            plan = make_plan(part, None, {}, first.layout(), first.labels)
            if plan.unused and not first.unused and self._columns is None and not self._layout:
                raise InvalidInputError(
                    f"{part.file or 'A later table'} has columns that the first one lacks: "
                    f"{', '.join(plan.names(plan.unused))}. Give every table the same columns."
                )
            planned: ColumnPlan | ArrayPart = plan
        else:
            planned = self._planned(part)
        if _label_counts(planned) != _label_counts(self._first):
            raise InvalidInputError(
                f"{part.file or 'A later chunk'} does not have the same id, key and attribute columns "
                "as the first. Give every table the same columns."
            )
        return planned

    def _parts(self, again: bool) -> Iterator[ColumnPlan | ArrayPart]:
        rest = self._rest
        if again:
            rest = self._input.parts()
            next(rest)
        return chain([self._first], map(self._later, rest))

    def _attribute_types(self, first: ColumnPlan, layout: Layout) -> dict[str, str]:
        """Look at every cell, since the last line can show that a column of numbers is text."""
        from engine.formats.cells import attribute_type, common_type

        if not self._input.repeatable:
            raise InvalidInputError("Attributes in text files are read twice. Give the paths as a list.")
        names = first.attribute_names
        known = dict.fromkeys(layout.get("not_text", ()), "integer") | dict.fromkeys(
            layout.get("text", ()), "text"
        )
        types = {name: known.get(name, "empty") for name in names}
        for plan in self._parts(again=True):
            if not isinstance(plan, ColumnPlan) or not plan.part.decimal:
                continue
            positions = plan.labels["attributes"]
            for batch in plan.part.batches([], positions, 1 << 16):
                for name, position in zip(names, positions, strict=True):
                    if types[name] != "text":
                        found = attribute_type(batch[position], plan.part.decimal)
                        types[name] = common_type(types[name], found)
                if set(types.values()) == {"text"}:
                    return types
        return types

    def blocks(self, again: bool = False) -> Iterator[Block]:
        """At least one block. `again` is for an extra pass, before the real one, over a repeatable input."""
        start = 0
        for item in self._parts(again):
            part = item.part if isinstance(item, ColumnPlan) else item
            place = partial(_place, part, start)
            blocks = (
                self._table(item, start, place)
                if isinstance(item, ColumnPlan)
                else self._array(item, start, place)
            )
            for block in blocks:
                if block.values.shape[1] != self._dimensions:
                    name = part.file or (f"the chunk at row {start}" if start else "the input")
                    check_width(block.values.shape[1], self._dimensions, name)
                    self._dimensions = block.values.shape[1]
                start += len(block.values)
                yield block

    def _array(self, part: ArrayPart, start: int, place: Callable[[int, int], str]) -> Iterator[Block]:
        dtype = natural_type(part.array.dtype)
        # Sized for float64, which any block may become; the row numbers take one more column.
        step = max(1, self._chunk_bytes // (8 * (part.array.shape[1] + 1)))
        for offset in range(0, max(1, part.rows), step):
            values, where = part.array[offset : offset + step], partial(place, offset)
            if np.ma.is_masked(values):
                values = np.where(values.mask, np.nan, convert(values.filled(0), FLOAT64, True, where))
            yield Block(np.asarray(values), dtype, start + offset, where)

    def _table(self, plan: ColumnPlan, start: int, place: Callable[[int, int], str]) -> Iterator[Block]:
        from engine.formats.tables import TableReader

        names = (self.plan or plan).attribute_names
        reader = TableReader(plan, {name: self._types.get(name, "text") for name in names}, self._dimensions)
        offset, total, last = 0, 0.0, math.nan
        for batch in reader.batches(self._chunk_bytes):
            where = partial(place, offset)
            values = reader.matrix(batch, where, self._exact)
            yield Block(values, reader.dtype, start + offset, where, plan, partial(reader.labels, batch))
            offset += len(values)
            if plan.part.decimal and len(values):
                total, last = total + float(np.nansum(values[:, 0])), float(values[-1, 0])
        if offset > 2 and last and math.isclose(total - last, last, rel_tol=1e-3):
            plan.part.refuse_totals(offset - 1)
        self._notes |= dict.fromkeys(plan.part.notes)


def _label_counts(item: ColumnPlan | ArrayPart) -> dict[str, int]:
    return (
        {role: len(positions) for role, positions in item.labels.items()}
        if isinstance(item, ColumnPlan)
        else {}
    )


def _place(part: Part, start: int, offset: int, row: int) -> str:
    location = part.locate(offset + row)
    number = f"row {start + offset + row}"
    if location is None:
        return number
    return f"{number} of {part.file}" if location.endswith(f", {number}") else f"{number} ({location})"
