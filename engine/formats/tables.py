"""Reads a table by its plan: coordinates as a matrix, and labels in their final form."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from types import GeneratorType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.attributes.schema import MAX_ATTRIBUTES, schema_of
from engine.attributes.types import converted, is_storable, stored_type, without_nan
from engine.errors import InvalidInputError
from engine.formats.arrow import REFUSALS, is_number, is_vector, plain
from engine.formats.chunk import CHUNK_BYTES, Array
from engine.formats.columns import ColumnPlan, Layout, make_plan
from engine.formats.files import FileOptions, open_path
from engine.formats.frames import Column, open_frame
from engine.formats.labels import ROW, as_keys, bad_id, new_ids
from engine.formats.pieces import Places, RawChunk, Table, Wanted
from engine.formats.values import FLOAT64, STORED, Place, among, convert

_LABEL_TYPES = {"ids": pa.int64(), "keys": pa.string()}


def _schema(names: list[str], types: list[pa.DataType], table: Table) -> pa.Schema:
    if len(set(names)) < len(names):
        raise InvalidInputError(f"Attributes need distinct names, but got {', '.join(names)}. Rename them.")
    kinds = zip(names, map(stored_type, types), strict=True)
    return pa.schema([pa.field(name, kind, metadata=table.metadata.get(name)) for name, kind in kinds])


def _attributes(columns: list[pa.Array], schema: pa.Schema, kept: Array | None) -> pa.Table:
    """Columns in the whole input's types, with null for NaN. Fields keep the order of ordered categories."""
    arrays = []
    for position, (column, kind) in enumerate(zip(columns, schema.types, strict=True)):
        try:
            values = converted(column, kind)
        except REFUSALS:
            raise InvalidInputError(
                f"Attribute {schema.names[position]!r} is {column.type} in some rows and {kind} in others, "
                "which cannot hold them exactly. Give it one type throughout."
            ) from None
        may_hold_nan = is_storable(kind) if kind.num_fields else pa.types.is_floating(kind)
        arrays.append(without_nan(values) if may_hold_nan else values)
        if getattr(column.type, "ordered", False):
            order = schema_of(pa.table([column], [""])).field(0).metadata
            schema = schema.set(position, schema.field(position).with_metadata(order))
    table = pa.Table.from_arrays(arrays, schema=schema)
    return table if kept is None else table.take(kept)


def attribute_schema(plans: list[ColumnPlan], layout: Layout) -> pa.Schema:
    """Of these tables. Text takes a pass, since its last line can show that numbers are codes."""
    first = plans[0]
    names, types = first.attribute_names, [first.piece.types[p] for p in first.labels["attributes"]]
    if first.piece.is_delimited:
        from engine.formats.text import attribute_types

        known = dict.fromkeys(layout.get("not_text", ()), pa.int64()) | dict.fromkeys(
            layout.get("text", ()), pa.string()
        )
        files = [(plan.piece, plan.labels["attributes"]) for plan in plans if plan.piece.is_delimited]
        types = attribute_types(files, [known.get(name) for name in names])
    return _schema(names, types, first.piece)


class GivenKeys(Column):
    """Keys that were passed as values."""

    def take(self, rows: slice, kept: Array | None, place: Place) -> pa.Array:
        return as_keys(self[rows] if kept is None else plain(self[rows]).take(kept), place)


class GivenAttributes:
    """Attributes that were passed as values: as columns, or as a dict for each row.

    `gaps` marks, for each name that some of those dicts lack, the rows that lack it. They are null.
    """

    def __init__(self, given: Any) -> None:
        self.gaps: dict[str, Array] = {}
        if isinstance(given, list | tuple | GeneratorType):
            given = self._as_columns(list(given))
        is_table = isinstance(given, Mapping) or hasattr(given, "columns") or hasattr(given, "schema")
        if not is_table and not (isinstance(given, np.ndarray) and given.dtype.names):
            raise InvalidInputError(
                f"attributes must be a dict of columns, a list of dicts, a table or column names, "
                f"not {type(given).__name__}."
            )
        frame = open_frame(given, with_index=False)
        self.columns, self.schema = frame.columns, _schema(frame.names, frame.types, frame)

    def _as_columns(self, rows: Sequence[Any]) -> dict[Any, list[Any]]:
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping):
                raise InvalidInputError(
                    f"The attributes of row {number} are {row!r:.40}. Give each row a dict, {{}} for none."
                )
        counts = Counter(chain.from_iterable(rows))
        if len(counts) > MAX_ATTRIBUTES:
            raise InvalidInputError(f"An index can have {MAX_ATTRIBUTES} attributes, not {len(counts)}.")
        for name in (name for name, count in counts.items() if count < len(rows)):
            self.gaps[str(name)] = np.array([name not in row for row in rows])
        return {name: [row.get(name) for row in rows] for name in counts}

    def row_bytes(self) -> int:
        return sum(column.row_bytes() for column in self.columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def take(self, rows: slice, kept: Array | None, place: Place) -> pa.Table:
        return _attributes([column[rows] for column in self.columns], self.schema, kept)


def table_raw_chunks(
    plan: ColumnPlan,
    schema: Any,
    dimensions: int | None,
    most_rows: int,
    most_bytes: int,
    exact: bool,
    places: Places,
) -> Iterator[RawChunk]:
    """`schema` is that of the whole input's attributes, if they are columns."""
    piece, names = plan.piece, plan.names(plan.coordinates)
    kinds = [piece.types[position] for position in plan.coordinates]
    vectors = len(kinds) == 1 and is_vector(kinds[0])
    wanted = [(position, kinds[0] if vectors else pa.float64()) for position in plan.coordinates]
    wanted += _wanted_labels(plan, schema)
    wanted += [(position, pa.null()) for position in plan.assumed_empty if piece.is_delimited]
    piece.distinct, width, done = plan.labels.get("keys", ()), 0, 0
    if vectors:
        kind = getattr(kinds[0], "storage_type", kinds[0])
        width, kinds = getattr(kind, "list_size", 0), [kind.value_type]
    found = {_numpy_type(kind) for kind in set(kinds)}
    dtype = found.pop() if len(found) == 1 and found <= STORED else FLOAT64
    row_bytes = 8 * (len(wanted) + (width or dimensions or 0) * vectors)
    for batch in piece.read(wanted, max(1, min(most_rows, most_bytes // row_bytes)), most_bytes):
        place, first = partial(places, done), getattr(batch[0], "storage", batch[0])
        if len(names) == 1 and first.null_count == len(first) and (vectors or not len(first)):
            values = np.full((len(first), width) if width else len(first), np.nan)
        elif vectors:
            values = _list_matrix(first, names[0], width, place)
            width = values.shape[1]
        else:
            values = _matrix(batch[: len(names)], names, exact, place)
        yield RawChunk(values, dtype, place, names, partial(_labels, plan, schema, batch[len(names) :]))
        done += len(values)


def _matrix(columns: list[pa.Array], names: list[str], exact: bool, place: Place) -> Array:
    kind = columns[0].type
    if len(columns[0]) and kind in (pa.float32(), pa.float64()) and all(c.type == kind for c in columns):
        table = pa.RecordBatch.from_arrays(columns, names=[""] * len(columns))
        return np.asarray(table.to_tensor(null_to_nan=True).to_numpy())
    arrays = [_to_numpy(plain(column), name, 1, place) for column, name in zip(columns, names, strict=True)]
    if len({array.dtype for array in arrays}) > 1:
        arrays = [convert(array, FLOAT64, exact, place) for array in arrays]
    return np.array([array[:, 0] for array in arrays]).T


def _list_matrix(column: pa.Array, name: str, width: int, place: Place) -> Array:
    """A `width` of 0 stands for that of the first vector."""
    if not is_vector(column.type):
        raise InvalidInputError(f"Column {name!r} holds {column.type} from {place(0)} on, not vectors.")
    if getattr(column.type, "list_size", None) != width:
        lengths = pc.list_value_length(column)
        width = width or lengths.drop_null()[0].as_py()
        if (row := pc.index(pc.not_equal(lengths, width), True).as_py()) >= 0:
            raise InvalidInputError(
                f"The vector in {place(row)} has {lengths[row]} values, but those before it have {width}."
            )
    if not width:
        return np.empty((len(column), 0))
    if not column.null_count:
        return _to_numpy(column.flatten(), name, width, place)
    present, matrix = np.flatnonzero(column.is_valid()), np.full((len(column), width), np.nan)
    place = among(place, present)
    matrix[present] = convert(_to_numpy(column.flatten(), name, width, place), FLOAT64, True, place)
    return matrix


def read_labels(
    path: Path, options: FileOptions, labels: dict[str, Any], layout: Layout | None
) -> dict[str, Any]:
    """The ids or keys of a file without coordinates, and its attributes: by default, all other columns."""
    named, chunks = {role: choice for role, choice in labels.items() if choice is not None}, []
    plans = []
    for piece in open_path(str(path), options):
        if not isinstance(piece, Table):
            raise InvalidInputError(f"{path} has no named columns. Give a table, such as CSV or Parquet.")
        taken = piece.row_labels.union(*make_plan(piece, "1-1", named, None, ()).labels.values())
        spare = {"attributes": [f"{p + 1}-{p + 1}" for p in range(len(piece.names)) if p not in taken]}
        plans.append(make_plan(piece, "1-1", spare | named, None, ()))
    schema = attribute_schema(plans, layout or {})
    for plan in plans:
        for batch in plan.piece.read(_wanted_labels(plan, schema), CHUNK_BYTES // 8, CHUNK_BYTES):
            chunks.append(_labels(plan, schema, batch, None, ROW))
    joiners = {"ids": np.concatenate, "keys": pa.chunked_array, "attributes": pa.concat_tables}
    return {role: joiners[role]([chunk[role] for chunk in chunks]) for role in chunks[0]}


def _wanted_labels(plan: ColumnPlan, schema: Any) -> Wanted:
    wanted: Wanted = []
    for role, positions in plan.labels.items():
        types = map(_cell_type, schema.types) if role == "attributes" else [_LABEL_TYPES[role]]
        wanted += zip(positions, types, strict=True)
    return wanted


def _labels(
    plan: ColumnPlan, schema: Any, batch: list[pa.Array], kept: Array | None, place: Place
) -> dict[str, Any]:
    """The ids, keys and attributes that are columns, of the rows in `kept` (None for all)."""
    found: dict[str, Any] = {}
    for role, positions in plan.labels.items():
        columns, batch = batch[: len(positions)], batch[len(positions) :]
        if role == "attributes":
            found[role] = _attributes(columns, schema, kept)
            continue
        column = plain(columns[0]) if kept is None else plain(columns[0]).take(kept)
        if role == "keys":
            found[role] = as_keys(
                column.cast(pa.string()) if pa.types.is_integer(column.type) else column, place
            )
        elif column.null_count:
            raise bad_id("missing", place(column.is_null().index(True).as_py()))
        else:
            found[role] = new_ids(column.to_numpy(zero_copy_only=False), place)
    return found


def _cell_type(kind: pa.DataType) -> pa.DataType:
    """The type in which to read text for an attribute. An earlier table may have given it any."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return pa.int64() if pa.types.is_integer(kind) else pa.float64()
    return kind if pa.types.is_null(kind) else pa.string()


def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.byte_width}") if letter == "f" or pa.types.is_integer(kind) else FLOAT64


def _to_numpy(values: pa.Array, name: str, width: int, place: Place) -> Array:
    """Rows of `width` numbers, with NaN for nulls."""
    kind = values.type
    if not is_number(kind) and kind != pa.bool_():
        if values.null_count < len(values):
            raise InvalidInputError(
                f"Column {name!r} holds {kind}, not numbers. Convert it, or leave it out of columns=."
            )
        values = pa.nulls(len(values), pa.float64())
    elif pa.types.is_decimal(kind) or kind == pa.bool_():
        # Decimals go through text, since Arrow's direct cast does not always give the nearest float.
        values = (values if kind == pa.bool_() else values.cast(pa.string())).cast(pa.float64())
    elif pa.types.is_integer(kind) and values.null_count:
        # Arrow would round large integers on the way to floats. This refuses them.
        convert(values.fill_null(0).to_numpy().reshape(-1, width), FLOAT64, True, place)
    return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(-1, width)
