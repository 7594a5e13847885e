"""Arrow columns to and from fixed-size records, one for each row.

A record holds the row's id, a byte for each column that says whether it has a value, and the values.
Text, bytes and nested values lie in a heap, and the record holds their start and length. A row thus
costs one block, and one more for each such column, however many columns there are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.attributes import buffers, nested
from engine.attributes.buffers import Storage
from engine.attributes.kernels import gather_spans

Records = NDArray[np.void]

_IN_HEAP = (Storage.BYTES, Storage.LIST, Storage.STRUCT)


class RecordFormat:
    """The records of one schema."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._types = schema.types
        self._storage = [Storage.of(kind) for kind in self._types]
        self.heap_columns = [n for n, s in enumerate(self._storage) if s in _IN_HEAP]
        fields: list[tuple[Any, ...]] = [("id", "<i8"), ("valid", "?", (len(schema),))]
        for number, storage in enumerate(self._storage):
            if number in self.heap_columns:
                fields += [(f"start{number}", "<i8"), (f"length{number}", "<i4")]
            elif storage is Storage.FIXED:
                width = buffers.fixed_width(self._types[number])
                fields.append((f"value{number}", f"<u{width}" if width in (1, 2, 4, 8) else f"V{width}"))
        self.dtype = np.dtype(fields)

    def pack(self, ids: IntArray, batch: pa.RecordBatch, to_heap: Callable[[ByteArray], int]) -> Records:
        """The records of one or more rows. `to_heap` stores bytes and returns where they start."""
        records = np.zeros(len(ids), self.dtype)
        records["id"] = ids
        for number, (storage, values) in enumerate(zip(self._storage, batch.columns, strict=True)):
            if storage is Storage.NOTHING:
                continue
            records["valid"][:, number] = buffers.validity(values)
            if storage is Storage.FIXED:
                field = records[f"value{number}"]
                field[:] = buffers.fixed_bytes(values).view(field.dtype)
            else:
                offsets, data = buffers.string_bytes(
                    values if storage is Storage.BYTES else nested.encode(values)
                )
                records[f"start{number}"] = to_heap(data) + offsets[:-1]
                records[f"length{number}"] = np.diff(offsets)
        return records

    def span(self, records: Records, column: int) -> tuple[IntArray, IntArray]:
        """Where a heap column's values start, and their lengths."""
        return records[f"start{column}"].astype(np.int64), records[f"length{column}"].astype(np.int64)

    def span_offset(self, column: int) -> int:
        """Where in a record a heap column's start lies. Its length follows."""
        assert self.dtype.fields is not None
        return self.dtype.fields[f"start{column}"][1]

    def batch_of(self, records: ByteArray, heap: ByteArray) -> pa.RecordBatch:
        """Every column of records that lie end to end."""
        arrays = self.unpack(records.view(self.dtype), heap, range(len(self.schema)))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def unpack(self, records: Records, heap: ByteArray, columns: Sequence[int]) -> list[pa.Array]:
        """Copies of some columns. The records, and their spans of the heap, must have been verified."""
        valid = records["valid"]
        complete = np.logical_and.reduce(valid, axis=0).tolist()
        arrays = []
        for number in columns:
            kind, storage = self._types[number], self._storage[number]
            present = None if complete[number] else valid[:, number]
            if storage is Storage.NOTHING or not len(records):
                values = pa.nulls(len(records), kind)
            elif storage is Storage.FIXED:
                values = buffers.fixed_array(kind, records[f"value{number}"].copy().view(np.uint8), present)
            elif storage is Storage.BYTES:
                values = buffers.string_array(kind, *gather_spans(heap, *self.span(records, number)), present)
            else:
                values = nested.decode(kind, heap, self.span(records, number)[0], valid[:, number])
            arrays.append(values)
        return arrays
