"""Arrow columns to and from fixed-size records, one for each row.

A record holds the row's id, a byte for each column that says whether it has a value, and the values.
Text, bytes and nested values lie in a heap, and the record holds their start and length. A row thus
costs one block, and one more for each such column, however many columns there are.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.attributes.kernels import gather_spans

Records = NDArray[np.void]


class Storage(Enum):
    """How a column's values are kept."""

    NOTHING = auto()
    FLAG = auto()
    FIXED = auto()
    BYTES = auto()
    NESTED = auto()

    @classmethod
    def of(cls, kind: pa.DataType) -> "Storage":
        """The storage for a type."""
        types = pa.types
        if types.is_null(kind):
            return cls.NOTHING
        if types.is_boolean(kind):
            return cls.FLAG
        if types.is_string(kind) or types.is_binary(kind):
            return cls.BYTES
        if types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
            return cls.FIXED
        return cls.NESTED


def arrow_integers(values: IntArray, valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """As `pa.array`, which would import pandas."""
    buffers = [None if valid is None else _bits(valid), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.int64(), len(values), buffers)


def string_bytes(values: pa.Array) -> tuple[IntArray, ByteArray]:
    """The n + 1 offsets, from 0, and the bytes of a string or binary array."""
    _, offsets_buffer, data = values.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(values) + 1, 4 * values.offset).astype(np.int64)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]


class RecordFormat:
    """The records of one schema."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._types = schema.types
        self._storage = [Storage.of(kind) for kind in self._types]
        self.heap_columns = [n for n, s in enumerate(self._storage) if s in (Storage.BYTES, Storage.NESTED)]
        fields: list[tuple[Any, ...]] = [("id", "<i8"), ("valid", "?", (len(schema),))]
        for number, storage in enumerate(self._storage):
            if number in self.heap_columns:
                fields += [(f"start{number}", "<i8"), (f"length{number}", "<i4")]
            elif storage is Storage.FLAG:
                fields.append((f"value{number}", "?"))
            elif storage is Storage.FIXED:
                width = self._types[number].bit_width // 8
                fields.append((f"value{number}", f"<u{width}" if width in (1, 2, 4, 8) else f"V{width}"))
        self.dtype = np.dtype(fields)

    def pack(self, ids: IntArray, batch: pa.RecordBatch, to_heap: Callable[[ByteArray], int]) -> Records:
        """The records of one or more rows. `to_heap` stores bytes and returns where they start."""
        records = np.zeros(len(ids), self.dtype)
        records["id"] = ids
        for number, (storage, values) in enumerate(zip(self._storage, batch.columns, strict=True)):
            if storage is Storage.NOTHING:
                continue
            records["valid"][:, number] = _flags(values.is_valid()) if values.null_count else True
            if storage is Storage.FLAG:
                records[f"value{number}"] = _flags(values)
            elif storage is Storage.FIXED:
                field = records[f"value{number}"]
                field[:] = np.frombuffer(
                    values.buffers()[1], field.dtype, len(ids), values.offset * field.itemsize
                )
            else:
                offsets, data = string_bytes(values) if storage is Storage.BYTES else _serialize_each(values)
                records[f"start{number}"] = to_heap(data) + offsets[:-1]
                records[f"length{number}"] = np.diff(offsets)
        return records

    def span(self, records: Records, column: int) -> tuple[IntArray, IntArray]:
        """Where a heap column's values start, and their lengths."""
        return records[f"start{column}"].astype(np.int64), records[f"length{column}"].astype(np.int64)

    def unpack(self, records: Records, heap: ByteArray, columns: Sequence[int]) -> list[pa.Array]:
        """Copies of some columns. The records, and their spans of the heap, must have been verified."""
        valid = records["valid"]
        complete = np.logical_and.reduce(valid, axis=0).tolist()
        arrays = []
        for number in columns:
            kind, storage = self._types[number], self._storage[number]
            if storage is Storage.NOTHING or not len(records):
                arrays.append(pa.nulls(len(records), kind))
                continue
            if storage is Storage.FLAG:
                buffers = [_bits(records[f"value{number}"])]
            elif storage is Storage.FIXED:
                buffers = [pa.py_buffer(records[f"value{number}"].copy().view(np.uint8))]
            else:
                offsets, data = gather_spans(heap, *self.span(records, number))
                if storage is Storage.NESTED:
                    arrays.append(_deserialize_each(offsets, data, kind))
                    continue
                buffers = [pa.py_buffer(offsets), pa.py_buffer(data)]
            validity = None if complete[number] else _bits(valid[:, number])
            arrays.append(pa.Array.from_buffers(kind, len(records), [validity, *buffers]))
        return arrays


def _flags(values: pa.Array) -> ByteArray:
    bits = np.unpackbits(np.frombuffer(values.buffers()[1], np.uint8), bitorder="little")
    return bits[values.offset : values.offset + len(values)]


def _bits(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _serialize_each(values: pa.Array) -> tuple[IntArray, ByteArray]:
    batch = pa.RecordBatch.from_arrays([values], ["value"])
    pieces = [batch.slice(row, 1).serialize().to_pybytes() for row in range(len(values))]
    return np.cumsum([0, *map(len, pieces)]), np.frombuffer(b"".join(pieces), np.uint8)


def _deserialize_each(offsets: NDArray[np.int32], data: ByteArray, kind: pa.DataType) -> pa.Array:
    schema, buffer = pa.schema([("value", kind)]), pa.py_buffer(data)
    spans = pairwise(offsets.tolist())
    return pa.concat_arrays([pa.ipc.read_record_batch(buffer[a:b], schema).column(0) for a, b in spans])
