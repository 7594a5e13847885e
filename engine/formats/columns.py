"""Decides what each column of a table is for.

A *layout* records that decision as JSON, so that later files are read like the first:

==========  =================================================================
columns     the coordinates' names, or None if the table had no header
positions   the coordinates' positions, from 0
width       the number of columns in the table
labels      for "ids", "keys" and "attributes": a list of [name, position]
dimensions  the length of a row
text        the attributes that are text, however their later values look
missing     "error", "drop" or "mean"
means       for "mean": what fills each dimension's gaps
==========  =================================================================

A layout of an array has at most the last three. For rows that are being added, an index also gives
`not_text`: its other attributes, in which a cell such as NA is a gap.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from engine.errors import InvalidInputError
from engine.formats.parts import TablePart

Layout = dict[str, Any]

_RANGE = re.compile(r"([0-9]{0,9})-([0-9]{0,9})")
# Numbers under these names are far more often labels than measurements.
_LABEL_NAMES = re.compile(r"|id|key|index|unnamed: \d+|.*[_ ]id", re.IGNORECASE)


class UnusedColumnsWarning(UserWarning):
    """Columns were left out although the caller did not choose any."""


@dataclass
class ColumnPlan:
    """Column positions by purpose. `labels` has those of "ids", "keys" and "attributes" that are columns."""

    part: TablePart
    coordinates: list[int]
    labels: dict[str, list[int]] = field(default_factory=dict)
    recalled_attributes: list[str] | None = None
    """What an earlier table called the attributes, if they were found by its layout."""

    @property
    def attribute_names(self) -> list[str]:
        names, named = self.part.names, self.part.named
        return self.recalled_attributes or [
            _attribute_name(names[position], position, named)
            for position in self.labels.get("attributes", [])
        ]

    @property
    def label_positions(self) -> list[int]:
        return sorted({position for positions in self.labels.values() for position in positions})

    @property
    def unused(self) -> list[int]:
        return sorted(set(range(len(self.part.names))) - {*self.coordinates, *self.label_positions})

    def names(self, positions: Iterable[int]) -> list[str]:
        return [self.part.names[position] or str(position + 1) for position in positions]

    def layout(self) -> Layout:
        names = self.part.names
        return {
            "columns": [names[position] for position in self.coordinates] if self.part.named else None,
            "positions": self.coordinates,
            "width": len(names),
            "labels": {role: [[names[p], p] for p in positions] for role, positions in self.labels.items()},
        }


def _attribute_name(name: str, position: int, named: bool) -> str:
    """Columns without a name are called column1, column2..., which SQL accepts."""
    return name if named and name else f"column{position + 1}"


def make_plan(
    part: TablePart, columns: Any, labels: dict[str, Any], layout: Layout | None, inherit: Iterable[str]
) -> ColumnPlan:
    """ColumnPlan from the caller's choices, then from `layout`, then from the columns' types.

    The labels in `inherit` are taken from `layout` if the table has their columns.
    """
    plan = ColumnPlan(part, [], {role: select(part, choice, role) for role, choice in labels.items()})
    for role in ("ids", "keys"):
        if len(plan.labels.get(role, [0])) != 1:
            raise InvalidInputError(f"{role} must name one column, not {labels[role]!r}.")
    layout = layout if layout and "positions" in layout else None
    if layout:
        for role in inherit:
            if role not in plan.labels and (found := _recall_labels(part, layout, role)):
                plan.labels[role] = list(found.values())
                if role == "attributes":
                    plan.recalled_attributes = list(found)
    if columns is not None:
        plan.coordinates = select(part, columns, "columns")
    else:
        plan.coordinates = (layout and _recall_coordinates(part, layout)) or _default_coordinates(
            plan, layout
        )
    return plan


def select(part: TablePart, choice: Any, argument: str) -> list[int]:
    """Positions for names, numbers from 1 and ranges, in a list or between commas, in the order given."""
    finder = _Finder(part, argument)
    if isinstance(choice, str):
        items = [choice] if choice in finder.places else [item.strip() for item in choice.split(",")]
    else:
        items = list(choice) if isinstance(choice, Iterable) else [choice]
    positions = [position for item in items for position in finder.find(item, not isinstance(choice, str))]
    if not positions:
        raise InvalidInputError(f"{argument} is empty. Name at least one column.")
    position, count = Counter(positions).most_common(1)[0]
    if count > 1:
        raise InvalidInputError(f"{argument} has column {part.names[position]!r} twice. Name it once.")
    return positions


def is_list(kind: Any) -> bool:
    """Whether an Arrow type holds a whole vector in each row."""
    import pyarrow as pa

    kind = getattr(kind, "storage_type", kind)
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and (
        is_number(kind.value_type) or pa.types.is_null(kind.value_type)
    )


def is_number(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_floating(kind) or types.is_integer(kind) or types.is_decimal(kind))


def listing(names: Sequence[str], most: int = 12) -> str:
    """Names for a message, shortened in the middle."""
    if len(names) > most:
        return f"{', '.join(names[: most - 2])}, ..., {names[-1]} ({len(names):,} columns)"
    return ", ".join(names)


class _Finder:
    def __init__(self, part: TablePart, argument: str) -> None:
        self._part, self._argument = part, argument
        self._table = part.file or "the table"
        self.places: dict[str, list[int]] = {}
        for position, name in enumerate(part.names):
            self.places.setdefault(name, []).append(position)

    def spelled(self, name: str) -> str:
        """The table's spelling of a name: itself, or the only one that differs just in letter case."""
        if name in self.places:
            return name
        alike = [other for other in self.places if other.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else name

    def find(self, item: Any, listed: bool) -> list[int]:
        text, width = self.spelled(str(item)), len(self._part.names)
        number = int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None
        if text in self.places:
            position = self.only(text)
            certain = listed and not isinstance(item, Integral)
            if not certain and number is not None and 1 <= number <= width and number != position + 1:
                raise InvalidInputError(
                    f"{self._argument}: {text} is both a column's name and another's number. Use a range: "
                    f"'{position + 1}-{position + 1}' for the name, or '{number}-{number}' for the number."
                )
            return [position]
        if number is not None:
            first = last = number
        elif isinstance(item, str) and text != "-" and (match := _RANGE.fullmatch(text)):
            first, last = int(match[1] or 1), int(match[2] or width)
        else:
            has = f"has {listing(self._part.names)}" if self._part.named else "has no header: use numbers"
            raise InvalidInputError(f"{self._argument}: there is no column {item!r}; {self._table} {has}.")
        if not 1 <= first <= last <= width:
            raise InvalidInputError(
                f"{self._argument}: {text} is out of range; {self._table} has columns 1 to {width}."
            )
        return list(range(first - 1, last))

    def only(self, name: str) -> int:
        if len(self.places[name]) > 1:
            raise InvalidInputError(f"Several columns of {self._table} are named {name!r}. Rename them.")
        return self.places[name][0]


def _recall_coordinates(part: TablePart, layout: Layout) -> list[int] | None:
    """The columns that match the layout's, or None if the table can only be the coordinates alone."""
    wanted = layout["columns"]
    if wanted is None or not part.named:
        return list(layout["positions"]) if len(part.names) == layout["width"] else None
    pairs = list(zip(wanted, layout["positions"], strict=True))
    if len(set(wanted)) < len(wanted) and all(part.names[p : p + 1] == [name] for name, p in pairs):
        return list(layout["positions"])
    finder = _Finder(part, "columns")
    wanted = [finder.spelled(name) for name in wanted]
    absent = [name for name in wanted if name not in finder.places]
    if not absent and len(set(wanted)) == len(wanted):
        return [finder.only(name) for name in wanted]
    # A column of whole vectors has no names to match, on either side.
    if any(map(is_list, part.types)) or (len(wanted) == 1 and layout.get("dimensions", 1) > 1):
        return None
    raise InvalidInputError(
        f"The coordinates are the columns {listing(wanted)}, but {part.file or 'the table'} lacks "
        f"{listing(absent) or 'some'}; it has {listing(part.names)}. Rename its columns, or give plain rows."
    )


def _recall_labels(part: TablePart, layout: Layout, role: str) -> dict[str, int]:
    """The positions of those of the layout's labels that the table has, by the names that they had then."""
    known, named = layout["labels"].get(role, []), layout["columns"] is not None
    if named and part.named:
        finder = _Finder(part, role)
        return {
            _attribute_name(name, position, named): finder.only(spelled)
            for name, position in known
            if (spelled := finder.spelled(name)) in finder.places
        }
    if len(part.names) != layout["width"]:
        return {}
    return {_attribute_name(name, position, named): position for name, position in known}


def warn_of_new_columns(plan: ColumnPlan, layout: Layout) -> None:
    """Name the columns that a later table has beyond those of one whose columns were all used."""
    import pyarrow as pa

    used = {*layout["positions"], *(position for pairs in layout["labels"].values() for _, position in pairs)}
    known = {
        position for role in layout["labels"] for position in _recall_labels(plan.part, layout, role).values()
    }
    extra = [p for p in plan.unused if p not in known and not pa.types.is_null(plan.part.types[p])]
    if extra and len(used) == layout["width"]:
        _warn_of_unused(plan, extra, "leave them out of the table")


def _warn_of_unused(plan: ColumnPlan, positions: list[int], remedy: str) -> None:
    warnings.warn(
        f"Not used from {plan.part.file or 'the table'}: {listing(plan.names(positions))}. "
        f"Keep them with ids=, keys= or attributes=, or {remedy}.",
        UnusedColumnsWarning,
        stacklevel=2,
    )


def _default_coordinates(plan: ColumnPlan, layout: Layout | None) -> list[int]:
    """The one column of vectors, or else every column without another purpose."""
    import pyarrow as pa

    part = plan.part
    table = part.file or "the table"
    free = [position for position in plan.unused if not pa.types.is_null(part.types[position])]
    vectors = [position for position in free if is_list(part.types[position])]
    if len(vectors) > 1:
        raise InvalidInputError(
            f"There are several vector columns in {table}: {listing(plan.names(vectors))}. "
            "Choose with columns= (--columns)."
        )
    if vectors:
        if (others := [position for position in free if position not in vectors]) and not layout:
            _warn_of_unused(plan, others, "confirm with columns=")
        return vectors
    for position in free:
        name = plan.names([position])[0]
        if not is_number(part.types[position]):
            problem = "does not hold numbers"
        elif part.named and _LABEL_NAMES.fullmatch(part.names[position]):
            problem = "looks like an identifier, not a coordinate"
        else:
            continue
        raise InvalidInputError(
            f"Column {name!r} of {table} {problem}. Choose the coordinates with columns= (--columns), or "
            "give it a use with ids=, keys= or attributes= (--id-column, --key-column, --attributes)."
        )
    part.assumed_empty = [position for position in plan.unused if pa.types.is_null(part.types[position])]
    if not free:
        raise InvalidInputError(f"No column of {table} is left for the coordinates. Choose with columns=.")
    return free
