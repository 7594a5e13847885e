"""Arrow arrays to and from plain bytes.

These go through buffers, because `pa.array` and `to_numpy` would import pandas.
"""

from enum import Enum, auto
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray


class Storage(Enum):
    """How the values of a stored type are kept."""

    NOTHING = auto()
    FIXED = auto()
    BYTES = auto()
    LIST = auto()
    """A map is a list of structs."""
    STRUCT = auto()

    @classmethod
    def of(cls, kind: pa.DataType) -> Storage:
        """The same for an extension type as for the type under it, since a reader may know only that."""
        kind, types = _underlying(kind), pa.types
        if types.is_null(kind):
            return cls.NOTHING
        if types.is_string(kind) or types.is_binary(kind):
            return cls.BYTES
        if types.is_struct(kind):
            return cls.STRUCT
        return cls.LIST if types.is_list(kind) or types.is_map(kind) else cls.FIXED


def _underlying(kind: pa.DataType) -> pa.DataType:
    return getattr(kind, "storage_type", kind)


def arrow_integers(values: IntArray, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Integers, with nulls where `valid` is false."""
    data = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.int64(), len(values), [_bits(valid), data])


def validity(values: pa.Array) -> NDArray[np.bool_]:
    """Whether each value is not null."""
    return fixed_bytes(values.is_valid()).view(bool) if values.null_count else np.ones(len(values), bool)


def with_nulls(present: pa.Array, valid: NDArray[np.bool_]) -> pa.Array:
    """These values where `valid` is true, and nulls between them."""
    return present if len(present) == len(valid) else present.take(arrow_integers(valid.cumsum() - 1, valid))


def fixed_width(kind: pa.DataType) -> int:
    """The bytes of each value. A boolean takes one."""
    return -(-int(_underlying(kind).bit_width) // 8)


def fixed_bytes(values: pa.Array) -> ByteArray:
    """The values of a type of fixed width, end to end."""
    if not len(values):
        return np.empty(0, np.uint8)
    data, width = np.frombuffer(values.buffers()[1] or b"", np.uint8), fixed_width(values.type)
    if pa.types.is_boolean(_underlying(values.type)):
        data = np.unpackbits(data, count=values.offset + len(values), bitorder="little")
    return data[values.offset * width : (values.offset + len(values)) * width]


def fixed_array(kind: pa.DataType, data: ByteArray, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """The reverse of `fixed_bytes`."""
    values = _bits(data) if pa.types.is_boolean(_underlying(kind)) else pa.py_buffer(data)
    return pa.Array.from_buffers(kind, len(data) // fixed_width(kind), [_bits(valid), values])


def string_bytes(values: pa.Array) -> tuple[IntArray, ByteArray]:
    """The n + 1 offsets, from 0, and the bytes of a string or binary array."""
    if not len(values):
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offsets_buffer, data = values.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(values) + 1, 4 * values.offset).astype(np.int64)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


def string_array(
    kind: pa.DataType, offsets: NDArray[Any], data: ByteArray, valid: NDArray[np.bool_] | None = None
) -> pa.Array:
    """The reverse of `string_bytes`."""
    starts = pa.py_buffer(offsets.astype(np.int32, copy=False))
    return pa.Array.from_buffers(kind, len(offsets) - 1, [_bits(valid), starts, pa.py_buffer(data)])


def list_items(values: pa.Array) -> tuple[IntArray, pa.Array]:
    """The offsets, from 0, and the items of the lists or maps that are not null."""
    if pa.types.is_map(values.type):
        # Arrow's own `view` misplaces the children of some types.
        kind, own = pa.list_(values.type.field(0)), values.buffers()[:2]
        values = pa.Array.from_buffers(kind, len(values), own, offset=values.offset, children=[values.values])
    lengths = fixed_bytes(pc.list_value_length(values).drop_null().cast(pa.int64())).view(np.int64)
    return offsets_of(lengths), values.flatten()


def list_array(kind: pa.DataType, offsets: IntArray, items: pa.Array) -> pa.Array:
    """The reverse of `list_items`."""
    starts = arrow_integers(offsets).cast(pa.int32())
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(starts, *items.flatten(), type=kind)
    return pa.ListArray.from_arrays(starts, items, type=kind)


def offsets_of(lengths: NDArray[Any]) -> IntArray:
    """Where each of these lengths starts when they lie end to end, and where the last ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:], dtype=np.int64)
    return offsets


def _bits(flags: NDArray[Any] | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))
