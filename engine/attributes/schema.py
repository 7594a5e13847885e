"""Which columns an index has, and how new values are fitted to them.

An index's columns are its key, if it has one, and then its attributes. Columns are only ever added,
and a type, or a part of one, only changes from "nothing but nulls so far". So old rows always fit the
latest schema.
"""

import base64
from functools import lru_cache

import pyarrow as pa

from engine.attributes.types import completed, converted, is_storable, stored_type
from engine.errors import InvalidInputError

KEY = "key"
MAX_ATTRIBUTES = 4096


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


def widen(schema: pa.Schema, has_keys: bool, wants_keys: bool, given: pa.Schema | None) -> pa.Schema:
    """The schema with a key column if it is wanted, and any attributes of `given` that it lacks."""
    kinds = dict(zip(schema.names[has_keys:], schema.types[has_keys:], strict=True))
    for field in given or ():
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
    return pa.schema([(KEY, pa.string())] * wants_keys + list(kinds.items()))


def assemble(
    schema: pa.Schema,
    rows: int,
    keys: pa.Array | None,
    attributes: pa.Table | None,
    old: pa.RecordBatch | None = None,
) -> pa.RecordBatch:
    """A user's columns in the index's schema. Those not given come from `old`, or are null."""
    given = {} if attributes is None else dict(zip(attributes.column_names, attributes.columns, strict=True))
    if keys is not None:
        given[KEY] = keys
    arrays = []
    for number, (name, kind) in enumerate(zip(schema.names, schema.types, strict=True)):
        if name in given:
            arrays.append(_fit(name, given[name], kind))
        else:
            arrays.append(pa.nulls(rows, kind) if old is None else old.column(number))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def conform(batch: pa.RecordBatch | None, schema: pa.Schema, rows: int) -> pa.RecordBatch:
    """Stored columns, or none, in a later schema."""
    if batch is not None and batch.schema.equals(schema):
        return batch
    held = {} if batch is None else dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = [
        converted(held[name], kind) if name in held else pa.nulls(rows, kind)
        for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def concatenate(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """One or more batches of the same schema as one."""
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.RecordBatch.from_arrays([pa.concat_arrays(list(c)) for c in columns], schema=batches[0].schema)


def _fit(name: str, values: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    try:
        return converted(values, kind)
    except (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise InvalidInputError(
            f"The attribute {name!r} is stored as {kind}, which cannot hold these {stored_type(values.type)} "
            "values exactly. Cast them first, or rebuild the index with a wider type."
        ) from None
