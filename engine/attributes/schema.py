"""Which columns an index has, and how new values are fitted to them.

An index's columns are its key, if it has one, and then its attributes. Columns are only ever added,
and a type only changes from "nothing but nulls so far", so old rows always fit the latest schema.
"""

import base64
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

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


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type in which values are kept: one layout for each kind of value."""
    types = pa.types
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return stored_type(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(stored_type(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, stored_type(field.type)) for field in kind])
    return kind


def widen(schema: pa.Schema, has_keys: bool, wants_keys: bool, given: pa.Schema | None) -> pa.Schema:
    """The schema with a key column if it is wanted, and any attributes of `given` that it lacks."""
    kinds = dict(zip(schema.names[has_keys:], schema.types[has_keys:], strict=True))
    for field in given or ():
        if field.name not in kinds or pa.types.is_null(kinds[field.name]):
            kinds[field.name] = stored_type(field.type)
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
        held[name] if name in held and held[name].type == kind else pa.nulls(rows, kind)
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
    """Convert to the column's type where no value changes. Arrow alone would turn "007" into 7."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary.cast(stored_type(values.type)).take(values.indices)
    try:
        if pa.types.is_run_end_encoded(values.type):
            values = pc.run_end_decode(values)
        values = values.cast(stored_type(values.type))
        if values.type == kind:
            return values
        if _comparable(values.type, kind):
            converted = values.cast(kind)
            if pa.types.is_nested(kind) or _same(converted.cast(values.type), values):
                return converted
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        pass
    raise InvalidInputError(
        f"The attribute {name!r} is stored as {kind}, which cannot hold these {values.type} values "
        "exactly. Cast them first, or rebuild the index with a wider type."
    )


def _comparable(source: pa.DataType, target: pa.DataType) -> bool:
    types = pa.types
    if source == target or types.is_null(source):
        return True
    if types.is_list(source) and types.is_list(target):
        inner = source.value_type
        return bool(inner == target.value_type or types.is_null(inner) or types.is_integer(inner)) and (
            _comparable(inner, target.value_type)
        )
    if types.is_timestamp(source) and types.is_timestamp(target):
        return (source.tz is None) == (target.tz is None)
    families = (
        lambda kind: types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind),
        lambda kind: types.is_date(kind) or types.is_timestamp(kind),
        types.is_time,
        types.is_duration,
    )
    return any(belongs(source) and belongs(target) for belongs in families)


def _same(left: pa.Array, right: pa.Array) -> bool:
    changed = pc.not_equal(left, right)
    if pa.types.is_floating(right.type):
        changed = pc.and_not(changed, pc.is_nan(right))
    return not pc.any(changed).as_py()
