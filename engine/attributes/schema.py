"""Which columns an index has, and how new values are fitted to them.

An index's columns are its key, if it has one, and then its attributes. Columns are only ever added,
and a type, or a part of one, only changes from "nothing but nulls or NaN so far", or to a decimal of more
digits. So old rows always fit the latest schema.
"""

import base64
import json
from collections.abc import Mapping
from functools import lru_cache, reduce

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.attributes.buffers import arrow_integers
from engine.attributes.types import completed, converted, is_storable, stored_type
from engine.errors import InvalidInputError

KEY = "key"
MAX_ATTRIBUTES = 4096
# In a field's metadata: its ordered categories, as a JSON list of text. Empty if their order is in doubt.
_ORDER = b"nearpage:order"


def encode(schema: pa.Schema) -> str:
    """The schema as text, for a manifest or a file's description."""
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=64)
def decode(text: str) -> pa.Schema:
    """The reverse of `encode`. Empty text means no columns."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))) if text else pa.schema([])


@lru_cache(maxsize=64)
def names_by_kind(encoded: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The columns of a schema that hold text, and those that hold other values."""
    typed = [field for field in decode(encoded) if not pa.types.is_null(field.type)]
    return (
        tuple(field.name for field in typed if pa.types.is_string(field.type)),
        tuple(field.name for field in typed if not pa.types.is_string(field.type)),
    )


def schema_of(attributes: pa.Table) -> pa.Schema:
    """A table's schema, with the categories of ordered dictionaries, which their types do not hold."""
    schema = attributes.schema
    for number, kind in enumerate(schema.types):
        if pa.types.is_dictionary(kind) and kind.ordered:
            lists = (chunk.dictionary.to_pylist() for chunk in attributes.column(number).chunks)
            # Numbers and times that ascend need no note. Text does, since its next category may not.
            orders = (tuple(map(str, o)) for o in lists if o and (isinstance(o[0], str) or o != sorted(o)))
            note = {_ORDER: json.dumps(reduce(_agreed, orders, None))}
            schema = schema.set(number, schema.field(number).with_metadata(note))
    return schema


def categories(field: pa.Field) -> tuple[str, ...] | None:
    """A column's ordered categories, if it has such."""
    if text := (field.metadata or {}).get(_ORDER):
        return None if (order := json.loads(text)) is None else tuple(order)
    return () if pa.types.is_dictionary(field.type) and field.type.ordered else None


def _agreed(known: tuple[str, ...] | None, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """The order that holds the other, or else an empty one."""
    if known is None or given is None:
        return given if known is None else known
    short, long = sorted((known, given), key=len)
    rest = iter(long)
    return long if known and all(category in rest for category in short) else ()


def widen(schema: pa.Schema, has_keys: bool, wants_keys: bool, given: pa.Schema | None) -> pa.Schema:
    """The schema with a key column if it is wanted, and any attributes of `given` that it lacks."""
    kinds = dict(zip(schema.names[has_keys:], schema.types[has_keys:], strict=True))
    orders = {field.name: categories(field) for field in schema if field.metadata}
    for field in given or ():
        orders[field.name] = _agreed(orders.get(field.name), categories(field))
        known = kinds.get(field.name, pa.null())
        kinds[field.name] = kind = completed(known, field.type)
        if kind != known and not is_storable(kind):
            raise InvalidInputError(
                f"The attribute {field.name!r} is {field.type}, which cannot be stored. Convert it to "
                "numbers, text, dates or times, or to lists or structs of those."
            )
    if len(kinds) > MAX_ATTRIBUTES:
        raise InvalidInputError(f"An index can have {MAX_ATTRIBUTES} attributes, not {len(kinds)}.")
    if wants_keys and KEY in kinds:
        raise InvalidInputError(f"An index with keys cannot have an attribute named {KEY!r}. Rename it.")
    spellings: dict[str, str] = {}
    for name in kinds:
        if (other := spellings.setdefault(name.lower(), name)) != name:
            raise InvalidInputError(
                f"The attributes {other!r} and {name!r} differ only in case, so a condition could not "
                "tell them apart. Rename one."
            )
    notes = {name: {_ORDER: json.dumps(order)} for name, order in orders.items() if order is not None}
    fields = [pa.field(name, kind, metadata=notes.get(name)) for name, kind in kinds.items()]
    return pa.schema([pa.field(KEY, pa.string())] * wants_keys + fields)


@lru_cache(maxsize=256)
def narrowed(encoded: str, *names: str) -> pa.Schema:
    """Some columns of a schema."""
    return pa.schema([decode(encoded).field(name) for name in names])


def assemble(
    schema: pa.Schema,
    rows: int,
    keys: pa.Array | None,
    attributes: pa.Table | None,
    old: pa.RecordBatch | None = None,
    gaps: Mapping[str, NDArray[np.bool_]] | None = None,
) -> pa.RecordBatch:
    """A user's columns in the index's schema. Those not given, and `gaps`, come from `old`, or are null."""
    given = {} if attributes is None else dict(zip(attributes.column_names, attributes.columns, strict=True))
    if keys is not None:
        given[KEY] = keys
    for name, is_gap in (gaps or {}).items():
        if old is not None:
            both = pa.concat_arrays([_fit(name, given[name], schema.field(name).type), old.column(name)])
            given[name] = both.take(arrow_integers(np.arange(rows) + rows * is_gap))
    return _in_schema(schema, rows, old, given)


def conform(batch: pa.RecordBatch | None, schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """Stored columns, or none, in a later schema."""
    if batch is not None and batch.schema.equals(schema, check_metadata=True):
        return batch
    return _in_schema(schema, rows, batch, {})


def _in_schema(
    schema: pa.Schema, rows: int, old: pa.RecordBatch | None, given: dict[str, pa.Array | pa.ChunkedArray]
) -> pa.RecordBatch:
    if old is not None:
        given = dict(zip(old.schema.names, old.columns, strict=True)) | given
    arrays = [
        _fit(name, given[name], kind) if name in given else pa.nulls(rows, kind)
        for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def concatenate(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """One or more batches of the same schema as one."""
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _fit(name: str, values: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    try:
        return converted(values, kind)
    except ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError:
        raise InvalidInputError(
            f"The attribute {name!r} is stored as {kind}, which cannot hold these {stored_type(values.type)} "
            "values exactly. Cast them first, or rebuild the index with a wider type."
        ) from None
