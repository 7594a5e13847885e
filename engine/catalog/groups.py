"""For `group_by`: a number for each position, equal across parts wherever an attribute's values are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from engine.catalog import masks
from engine.catalog.caching import RecentValues
from engine.catalog.part import Part
from engine.catalog.snapshot import Selection, Snapshot
from engine.errors import InvalidInputError
from engine.pager.file import Reads

if TYPE_CHECKING:
    import pyarrow as pa

_KEPT_ATTRIBUTES = 4
# Values that no row has any longer are forgotten once they outnumber the rows by this many.
_SPARE_VALUES = 1 << 16
_NULL = 0
# Counting groups looks at so many positions first, and then at ever more.
_FIRST_COUNTED = 1024


class Groups(NamedTuple):
    """The group of each position of a part, and what was read to find them."""

    numbers: NDArray[np.int32]
    reads: Reads


class Numbering:
    """Gives each value of one type a number when it first sees it. Null is a value."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {None: _NULL}
        self._unused = itertools.count(_NULL + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    def of(self, values: pa.Array) -> NDArray[np.int32]:
        import pyarrow as pa

        from engine.attributes.buffers import fixed_bytes
        from engine.attributes.types import without_nan

        values = without_nan(getattr(values, "storage", values))
        if values.null_count == len(values):
            return np.full(len(values), _NULL, np.int32)
        if pa.types.is_temporal(values.type):  # Python's own times would drop nanoseconds.
            values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
        encoded, known = values.dictionary_encode("encode"), self._numbers
        numbers = [
            known[value] if value in known else known.setdefault(value, next(self._unused))
            for value in encoded.dictionary.to_pylist()
        ]
        return np.array(numbers, np.int32).take(fixed_bytes(encoded.indices).view(np.int32))


class _Attribute:
    """One attribute's numbering, and the groups of the segments that it has been asked about."""

    def __init__(self, field: pa.Field) -> None:
        self._field, self.numbering = field, Numbering()
        self._groups: WeakKeyDictionary[object, tuple[object, Groups]] = WeakKeyDictionary()

    def groups(self, part: Part) -> Groups:
        import pyarrow as pa

        owner, version = getattr(part, "files", part), part.columns.version([self._field.name])
        if (known := self._groups.get(owner)) is not None and known[0] == version:
            return known[1]
        groups = Groups(np.full(part.positions, _NULL, np.int32), Reads())
        for positions, _, batch in part.scan(pa.schema([self._field]), None, groups.reads, with_ids=False):
            groups.numbers[positions] = self.numbering.of(batch.column(0))
        self._groups[owner] = version, groups
        return groups


class Grouper:
    """Outlives a handle's snapshots, so that after a change only the new rows are numbered.

    Safe to share among threads.
    """

    def __init__(self) -> None:
        self._attributes: RecentValues[_Attribute] = RecentValues(_KEPT_ATTRIBUTES)

    def groups(self, snapshot: Snapshot, name: Any) -> list[Groups]:
        """For each of the snapshot's parts."""
        if isinstance(name, str) and not snapshot.rows and not snapshot.attribute_names:
            return []  # The attribute may come with its first rows.
        field = grouping_field(snapshot, name)
        most = 2 * (snapshot.rows + snapshot.deleted_rows) + _SPARE_VALUES
        attribute = self._attributes.get(
            (field.name, field.type), lambda: _Attribute(field), lambda kept: len(kept.numbering) <= most
        )
        return [attribute.groups(part) for part in snapshot.parts]


def grouping_field(snapshot: Snapshot, name: Any) -> pa.Field:
    """The attribute that `group_by` names. As in a condition, case does not matter."""
    from engine.attributes.schema import decode

    names = {each.lower(): each for each in snapshot.attribute_names}
    if not isinstance(name, str) or name.lower() not in names:
        choice = ", ".join(snapshot.attribute_names[:50]) or "this index has none"
        raise InvalidInputError(f"group_by must be the name of one attribute ({choice}), not {name!r}.")
    field = decode(snapshot.definition.schema).field(names[name.lower()])
    if field.type.num_fields:
        raise InvalidInputError(
            f"group_by needs one value for each row, but {field.name!r} holds {field.type}. "
            "Group by an attribute of text, numbers or times."
        )
    return field


def count_groups(groups: list[Groups], selection: Selection, enough: int) -> int:
    """How many groups the selected rows are in, or `enough` if they are in more."""
    seen: set[int] = set()
    for numbers in _selected_numbers(groups, selection):
        seen.update(np.unique(numbers)[:enough].tolist())
        if len(seen) >= enough:
            return enough
    return len(seen)


def _selected_numbers(groups: list[Groups], selection: Selection) -> Iterator[NDArray[np.int32]]:
    for (numbers, _), mask in zip(groups, selection.masks, strict=True):
        start, stop = 0, _FIRST_COUNTED
        while start < len(numbers):
            if mask is None:
                yield numbers[start:stop]
            else:
                positions = start + masks.members(mask[start >> 3 : stop >> 3])
                yield numbers[positions[positions < len(numbers)]]
            start, stop = stop, 8 * stop
