"""The types in which attributes are kept, and conversions to them that change no value."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from engine.attributes import buffers

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_COMMONEST = {kind.id for kind in (pa.string(), pa.int64(), pa.float64(), pa.bool_())}
# The most that DuckDB compares, and what an integer of 64 bits can need.
DECIMAL_DIGITS, _INTEGER_DIGITS = 38, 20


def stored_type(kind: pa.DataType) -> pa.DataType:
    """The type in which values are kept: one layout for each kind of value."""
    types = pa.types
    if kind.id in _COMMONEST:
        return kind
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return stored_type(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_map(kind) or types.is_struct(kind) or isinstance(kind, _LISTS):
        return _with_parts(kind, stored_type)
    if _is_arrows_extension(kind):
        under = stored_type(kind.storage_type)
        return kind if under == kind.storage_type and not under.num_fields else under
    return kind


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """A stored type, with every part that is not nested changed."""
    return _with_parts(kind, lambda part: with_leaves(part, change)) if kind.num_fields else change(kind)


def _with_parts(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    if pa.types.is_map(kind):
        return pa.map_(change(kind.key_type), change(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, change(field.type)) for field in kind])
    return pa.list_(change(kind.value_type))


def _is_arrows_extension(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.ExtensionType)


def is_storable(kind: pa.DataType) -> bool:
    """Whether a stored type reads the same in every process, and can be exported.

    A type defined in Python, such as pandas' period, is known only where its library has registered it.
    """
    types = pa.types
    if isinstance(kind, pa.ExtensionType) or types.is_union(kind) or types.is_interval(kind):
        return False
    fields = [kind.field(number) for number in range(kind.num_fields)]
    if types.is_struct(kind) and not 0 < len({field.name for field in fields}) == len(fields):
        return False
    return all(is_storable(field.type) for field in fields)


def completed(known: pa.DataType, given: pa.DataType) -> pa.DataType:
    """A stored type, with what `given` says of the parts that have had nothing but nulls.

    A decimal also gains the digits that `given` needs, since its first values say little about the next.
    """
    types = pa.types
    if types.is_null(known):
        return stored_type(given)
    if types.is_decimal(known) and (types.is_decimal(given) or types.is_integer(given)):
        digits, places = (given.precision, given.scale) if types.is_decimal(given) else (_INTEGER_DIGITS, 0)
        whole, places = max(known.precision - known.scale, digits - places), max(known.scale, places)
        digits = min(whole + places, DECIMAL_DIGITS)
        keeps_old = digits > known.precision and digits - places >= known.precision - known.scale
        return pa.decimal128(digits, places) if keeps_old else known
    if not known.num_fields or known == (given := stored_type(given)):
        return known
    if types.is_list(known) and types.is_list(given):
        return pa.list_(completed(known.value_type, given.value_type))
    if types.is_map(known) and types.is_map(given):
        return pa.map_(completed(known.key_type, given.key_type), completed(known.item_type, given.item_type))
    if types.is_struct(known) and types.is_struct(given):
        parts = {field.name: field.type for field in given}
        return pa.struct([(f.name, completed(f.type, parts.get(f.name, pa.null()))) for f in known])
    return known


def converted(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values as a stored type. Raises `ValueError` if one would change: Arrow would turn "007" into 7."""
    source, types = values.type, pa.types
    if source == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if types.is_dictionary(source):
        return converted(converted(values.dictionary, stored_type(source)).take(values.indices), kind)
    if types.is_run_end_encoded(source):
        return converted(pc.run_end_decode(values), kind)
    if _is_arrows_extension(source):
        return converted(values.storage, kind)
    if (isinstance(source, _LISTS) and types.is_list(kind)) or (types.is_map(source) and types.is_map(kind)):
        return _with_items(values, kind, lambda items: converted(items, kind.field(0).type))
    if types.is_struct(source) and types.is_struct(kind):
        return _converted_structs(values, kind)
    values = values.cast(stored_type(source))
    if values.type == kind or (types.is_floating(source) and types.is_float64(kind)):
        return values.cast(kind)
    values = without_nan(values)
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if _comparable(values.type, kind):
        # Arrow refuses by type to make a decimal of an integer, unless the widest would fit.
        wide = types.is_integer(source) and types.is_decimal(kind)
        result = (values.cast(pa.decimal128(_INTEGER_DIGITS)) if wide else values).cast(kind)
        if result.cast(values.type).equals(values):
            return result
    raise ValueError(f"{kind} cannot hold these values")


def without_nan(values: pa.Array) -> pa.Array:
    """Values of a stored type, with null for NaN at any depth but that of a map's keys."""
    kind = values.type
    if pa.types.is_floating(kind):
        is_nan = pc.is_nan(values)
        return pc.if_else(is_nan, pa.nulls(1, kind)[0], values) if is_nan.true_count else values
    if with_leaves(kind, lambda leaf: pa.null() if pa.types.is_floating(leaf) else leaf) == kind:
        return values
    if pa.types.is_struct(kind):
        fields = [
            without_nan(part) if field.nullable else part
            for field, part in zip(kind, values.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())
    return _with_items(values, kind, without_nan)


def _with_items(values: pa.Array, kind: pa.DataType, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    offsets, items = buffers.list_items(values)
    return buffers.with_nulls(buffers.list_array(kind, offsets, change(items)), buffers.validity(values))


def _converted_structs(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Fields are matched by name, and those that are absent are null."""
    given = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
    has_twins = len(given) < values.type.num_fields
    fields = [converted(given.pop(field.name, pa.nulls(len(values))), field.type) for field in kind]
    if given or has_twins:
        raise ValueError("a field has no place")
    return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())


def _comparable(source: pa.DataType, target: pa.DataType) -> bool:
    types = pa.types
    if types.is_timestamp(source) and types.is_timestamp(target):
        return (source.tz is None) == (target.tz is None)
    families = (
        lambda kind: types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind),
        lambda kind: types.is_date(kind) or types.is_timestamp(kind),
        types.is_time,
        types.is_duration,
    )
    return any(belongs(source) and belongs(target) for belongs in families)
