"""Decides what each column of a table is for.

A *layout* records that decision as JSON. An index stores it, so that later tables are read like the first:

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
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from engine.errors import InvalidInputError
from engine.formats.pieces import Table, UnusedColumnsWarning

Layout = dict[str, Any]

_RANGE = re.compile(r"([0-9]{0,9})-([0-9]{0,9})")
# Numbers under these names are far more often labels than measurements. Many words end in "id" (humid,
# lipid), so the ending counts only after a break, a change of case, or a noun that is commonly numbered.
_NUMBERED = (
    "user|customer|client|account|member|person|student|employee|patient|subject|player|passenger|item|product"
    "|order|store|movie|image|track|post|event|session|sample|record|obj|object|doc|row|node|station|geo|geoname"
)
_IDENTIFIER = re.compile(
    r"(?i:|key_*|index|idx|level_\d|unnamed: \d+|#|nr\.?|no\.|row[_ .]?(num|number|nr|index|names?)"
    rf"|(.*[\W_])?(u|uu|gu)?id([\W_].*)?|({_NUMBERED})id)|.*[a-z0-9](ID|Id)|(ID|[Ii]d)[A-Z][a-z].*"
)


@dataclass
class ColumnPlan:
    """Column positions by purpose. `labels` has those of "ids", "keys" and "attributes" that are columns."""

    piece: Table
    labels: dict[str, list[int]]
    coordinates: list[int] = field(default_factory=list)
    attribute_names: list[str] = field(default_factory=list)
    assumed_empty: list[int] = field(default_factory=list)
    """Columns that were left out only because they seemed to have no values."""

    @property
    def unused(self) -> list[int]:
        return sorted(set(range(len(self.piece.names))).difference(self.coordinates, *self.labels.values()))

    @property
    def spare(self) -> list[int]:
        """The unused columns that hold data."""
        piece = self.piece
        return [p for p in self.unused if p not in piece.row_labels and str(piece.types[p]) != "null"]

    def names(self, positions: Iterable[int]) -> list[str]:
        return [self.piece.names[position] or str(position + 1) for position in positions]

    def layout(self) -> Layout:
        names = self.piece.names
        return {
            "columns": [names[position] for position in self.coordinates] if self.piece.named else None,
            "positions": self.coordinates,
            "width": len(names),
            "labels": {role: [[names[p], p] for p in positions] for role, positions in self.labels.items()},
        }

    def warn_of(self, positions: list[int], remedy: str) -> None:
        if positions:
            warnings.warn(
                f"Not used from {self.piece.file or 'the table'}: {listing(self.names(positions))}. "
                f"Keep them with ids=, keys= or attributes=, or {remedy}.",
                UnusedColumnsWarning,
                stacklevel=2,
            )


class Names:
    """The one rule for finding a column by name: as it is spelled, or else the only one in another case."""

    def __init__(self, names: Iterable[str], table: str | None = None) -> None:
        self._table = table or "the table"
        self._exact: dict[str, list[int]] = {}
        self._folded: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            self._exact.setdefault(name, []).append(position)
            self._folded.setdefault(name.casefold(), []).append(position)

    def find(self, name: str) -> int | None:
        if len(self._exact.get(name, ())) > 1:
            raise InvalidInputError(f"Several columns of {self._table} are named {name!r}. Rename them.")
        found = self._exact.get(name) or self._folded.get(name.casefold(), [])
        return found[0] if len(found) == 1 else None


def listing(names: Sequence[str], most: int = 12) -> str:
    """Names for a message, shortened in the middle."""
    if len(names) > most:
        return f"{', '.join(names[: most - 2])}, ..., {names[-1]} ({len(names):,} columns)"
    return ", ".join(names)


def make_plan(
    piece: Table, columns: Any, labels: dict[str, Any], layout: Layout | None, inherit: Collection[str]
) -> ColumnPlan:
    """ColumnPlan from the caller's choices, then from `layout`, then from the columns' types.

    The labels in `inherit` are taken from `layout` if the table has their columns.
    """
    names, layout = Names(piece.names, piece.file), layout if layout and "positions" in layout else None
    plan = ColumnPlan(piece, {role: _select(piece, names, choice, role) for role, choice in labels.items()})
    for role in ("ids", "keys"):
        if len(plan.labels.get(role, [0])) != 1:
            raise InvalidInputError(f"{role} must name one column, not {labels[role]!r}.")
    plan.attribute_names = [
        _sql_name(piece.names[p], p, piece.named) for p in plan.labels.get("attributes", ())
    ]
    recalled = layout and _recall_coordinates(plan, names, layout) if columns is None else None
    by_name = bool(layout and piece.named and layout["columns"] is not None)
    known = {
        role: _recall_labels(piece, names, layout, role)
        for role in (layout["labels"] if layout and (by_name or recalled or columns is not None) else ())
    }
    for role in inherit:
        if known.get(role):
            plan.labels[role] = list(known[role].values())
            plan.attribute_names = list(known[role]) if role == "attributes" else plan.attribute_names
    if columns is not None:
        plan.coordinates = _select(piece, names, columns, "columns")
    else:
        plan.coordinates = recalled or _default_coordinates(plan, warn=not layout)
    if "keys" in inherit and piece.key_column is not None and piece.key_column in plan.unused:
        plan.labels.setdefault("keys", [piece.key_column])
    return plan


def new_columns(plan: ColumnPlan, layout: Layout) -> list[int]:
    """The spare columns of a later table, if the table that `layout` describes had none."""
    used = {*layout["positions"], *(position for pairs in layout["labels"].values() for _, position in pairs)}
    names = Names(plan.piece.names)
    known = {p for role in layout["labels"] for p in _recall_labels(plan.piece, names, layout, role).values()}
    return (
        [position for position in plan.spare if position not in known] if len(used) == layout["width"] else []
    )


def _sql_name(name: str, position: int, named: bool) -> str:
    return name if named and name else f"column{position + 1}"


def _select(piece: Table, names: Names, choice: Any, argument: str) -> list[int]:
    """Positions for names, numbers from 1 and ranges, in a list or between commas, in the order given."""
    if isinstance(choice, str):
        items = [choice] if choice in piece.names else [item.strip() for item in choice.split(",")]
    else:
        items = list(choice) if isinstance(choice, Iterable) else [choice]
    positions: list[int] = []
    table, width = piece.file or "the table", len(piece.names)
    for item in items:
        text = str(item)
        number = int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None
        if (position := names.find(text)) is not None:
            first = last = position + 1
            certain = not isinstance(choice, str) and not isinstance(item, Integral)
            if not certain and number is not None and 1 <= number <= width and number != first:
                raise InvalidInputError(
                    f"{argument}: {text} is both a column's name and another's number. Use a range: "
                    f"'{first}-{first}' for the name, or '{number}-{number}' for the number."
                )
        elif number is not None:
            first = last = number
        elif isinstance(item, str) and text != "-" and (match := _RANGE.fullmatch(text)):
            first, last = int(match[1] or 1), int(match[2] or width)
        else:
            has = f"has {listing(piece.names) or 'none'}" if piece.named else "has no header: use numbers"
            raise InvalidInputError(f"{argument}: there is no column {item!r}; {table} {has}.")
        if not 1 <= first <= last <= width:
            raise InvalidInputError(f"{argument}: {text} is out of range; {table} has columns 1 to {width}.")
        positions += range(first - 1, last)
    if not positions:
        raise InvalidInputError(f"{argument} is empty. Name at least one column.")
    repeated, count = Counter(positions).most_common(1)[0]
    if count > 1:
        raise InvalidInputError(f"{argument} has column {piece.names[repeated]!r} twice. Name it once.")
    return positions


def _recall_coordinates(plan: ColumnPlan, names: Names, layout: Layout) -> list[int] | None:
    """The columns that match the layout's, or None if the table can only be the coordinates alone."""
    from engine.formats.arrow import is_vector

    piece, wanted, positions = plan.piece, layout["columns"], list(layout["positions"])
    if wanted is None or not piece.named:
        # An export can be as wide as the first table by chance, with its ids where that had a coordinate.
        fits = len(piece.names) == layout["width"] and not any(_is_identifier(piece, p) for p in positions)
        return positions if fits else None
    if (
        len(set(wanted)) < len(wanted)
        and [piece.names[p] for p in positions if p < len(piece.names)] == wanted
    ):
        return positions
    found = {name: position for name in wanted if (position := names.find(name)) is not None}
    if len(set(found.values())) == len(wanted):
        return list(found.values())
    # A column of whole vectors has no names to match, on either side.
    if any(map(is_vector, piece.types)) or (len(wanted) == 1 and layout.get("dimensions", 1) > 1):
        return None
    raise InvalidInputError(
        f"The coordinates are the columns {listing(wanted)}, but {piece.file or 'the table'} lacks "
        f"{listing([name for name in wanted if name not in found]) or 'some'}; it has "
        f"{listing(piece.names) or 'none'}. Rename its columns, choose others with columns= (--columns), "
        "or give plain rows."
    )


def _recall_labels(piece: Table, names: Names, layout: Any, role: str) -> dict[str, int]:
    """The positions of those of the layout's labels that the table has, by the names that they had then."""
    named = layout["columns"] is not None
    found = {}
    for name, then in layout["labels"][role]:
        now = (
            names.find(name)
            if named and piece.named
            else then
            if len(piece.names) == layout["width"]
            else None
        )
        if now is not None:
            found[_sql_name(name, then, named)] = now
    return found


def _is_identifier(piece: Table, position: int) -> bool:
    return piece.named and _IDENTIFIER.fullmatch(piece.names[position]) is not None


def _default_coordinates(plan: ColumnPlan, warn: bool) -> list[int]:
    """The one column of vectors, or else every column without another purpose."""
    from engine.formats.arrow import is_number, is_vector

    piece, free, table = plan.piece, plan.spare, plan.piece.file or "the table"
    vectors = [position for position in free if is_vector(piece.types[position])]
    if len(vectors) > 1:
        raise InvalidInputError(
            f"There are several vector columns in {table}: {listing(plan.names(vectors))}. "
            "Choose with columns= (--columns)."
        )
    if vectors:
        plan.warn_of(
            [position for position in free if warn and position not in vectors], "confirm with columns="
        )
        return vectors
    for position in free:
        if not is_number(piece.types[position]):
            problem = "does not hold numbers"
        elif piece.names[position] in piece.partitions:
            problem = "is a partition of the folder, which is seldom a coordinate"
        elif _is_identifier(piece, position):
            problem = "looks like an identifier, not a coordinate"
        else:
            continue
        raise InvalidInputError(
            f"Column {plan.names([position])[0]!r} of {table} {problem}. Choose the coordinates with "
            "columns= (--columns), or give it a use with ids=, keys= or attributes= (--id-column, "
            "--key-column, --attributes)."
        )
    if not free:
        remedy = "For an empty index, give a (0, d) array" if piece.rows == 0 else "Choose with columns="
        raise InvalidInputError(f"No column of {table} is left for the coordinates. {remedy}.")
    plan.assumed_empty = sorted(set(plan.unused).difference(free, piece.row_labels))
    return free
