"""Arrow columns to and from fixed-size records, one for each row.

A record holds a byte for each column that says whether it has a value, and the values.
Text, bytes and nested values lie in a heap, and the record holds their start and length. A row thus
costs one block, and one more for each such column, however many columns there are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import ByteArray
from engine.attributes import buffers, nested
from engine.attributes.buffers import Storage
from engine.attributes.kernels import require_gatherable

Records = NDArray[np.void]

_IN_HEAP = (Storage.BYTES, Storage.LIST, Storage.STRUCT)


class RecordFormat:
    """The records of one schema."""

    def __init__(self, schema: pa.Schema, has_ids: bool = False) -> None:
        self.schema = schema
        self._types = schema.types
        self._storage = [Storage.of(kind) for kind in self._types]
        self.heap_columns = [n for n, s in enumerate(self._storage) if s in _IN_HEAP]
        fields: list[tuple[Any, ...]] = [("id", "<i8")] * has_ids + [("valid", "?", (len(schema),))]
        for number, storage in enumerate(self._storage):
            if number in self.heap_columns:
                fields += [(f"start{number}", "<i8"), (f"length{number}", "<i4")]
            elif storage is Storage.FIXED:
                width = buffers.fixed_width(self._types[number])
                fields.append((f"value{number}", f"<u{width}" if width in (1, 2, 4, 8) else f"V{width}"))
        self.dtype = np.dtype(fields)

    def pack(self, batch: pa.RecordBatch, to_heap: Callable[[ByteArray], int]) -> Records:
        """The records of one or more rows. `to_heap` stores bytes and returns where they start."""
        records = np.zeros(len(batch), self.dtype)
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

    def span_offset(self, column: int) -> int:
        """Where in a record a heap column's start lies. Its length follows."""
        assert self.dtype.fields is not None
        return self.dtype.fields[f"start{column}"][1]

    def batch_of(self, content: ByteArray, heap: ByteArray) -> pa.RecordBatch:
        """Every column of records that lie end to end, with a heap of one column after another."""
        records, arrays, start = content.view(self.dtype), [], 0
        is_full = records["valid"].all()
        for column in range(len(self._types)):
            values, size = self._unpacked(records, column, heap[start:], is_full)
            arrays.append(values)
            start += size
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def unpack(self, records: Records, column: int, heap: ByteArray) -> pa.Array:
        """One column. `heap` has any values that it has there, end to end, and is not copied."""
        return self._unpacked(records, column, heap, False)[0]

    def _unpacked(self, records: Records, column: int, heap: ByteArray, is_full: Any) -> tuple[pa.Array, int]:
        """Also how much of the heap's start it took. `is_full` promises that there is no null."""
        kind, storage, present = self._types[column], self._storage[column], None
        if storage is Storage.NOTHING or not len(records):
            return pa.nulls(len(records), kind), 0
        if not is_full and not (valid := records["valid"][:, column].copy()).all():
            present = valid
        if storage is Storage.FIXED:
            return buffers.fixed_array(kind, records[f"value{column}"].copy().view(np.uint8), present), 0
        offsets = buffers.offsets_of(records[f"length{column}"])
        require_gatherable(size := offsets.item(-1), columns=1)
        if storage is Storage.BYTES:
            return buffers.string_array(kind, offsets, heap[:size], present), size
        return nested.decode(kind, heap[:size], offsets[:-1], records["valid"][:, column].copy()), size
