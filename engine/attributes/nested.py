"""Lists, maps and structs as a string of bytes for each row. docs/catalog.md gives the layout.

A row's bytes are *pieces* that follow from the type alone: at each level of it, which values are not
null, and then their lengths or bytes. So each step here handles one piece of all rows at once.

Of a level's values, row i has those from `bounds[i]` to `bounds[i + 1]`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.attributes import buffers
from engine.attributes.buffers import Storage, offsets_of
from engine.attributes.kernels import gather_spans

_LENGTH = np.dtype("<i4")


def encode(values: pa.Array) -> pa.Array:
    """The bytes of each value. A null has none."""
    pieces = _contents(values.drop_null(), offsets_of(buffers.validity(values)))
    return pc.binary_join_element_wise(*pieces, _piece(np.zeros(2), np.empty(0))[0])


def _piece(bounds: NDArray[Any], data: NDArray[Any]) -> pa.Array:
    return buffers.string_array(pa.binary(), bounds * data.itemsize, data.view(np.uint8))


def _run(values: pa.Array, bounds: IntArray) -> Iterator[pa.Array]:
    valid = buffers.validity(values)
    yield _piece(bounds, valid)
    yield from _contents(values.drop_null(), offsets_of(valid)[bounds])


def _contents(values: pa.Array, bounds: IntArray) -> Iterator[pa.Array]:
    """The pieces of values that are not null."""
    storage = Storage.of(values.type)
    if storage is Storage.FIXED:
        yield _piece(bounds * buffers.fixed_width(values.type), buffers.fixed_bytes(values))
    elif storage is Storage.STRUCT:
        for field in values.flatten():
            yield from _run(field, bounds)
    elif storage is not Storage.NOTHING:
        offsets, items = (buffers.string_bytes if storage is Storage.BYTES else buffers.list_items)(values)
        yield _piece(bounds, np.diff(offsets).astype(_LENGTH))
        yield from (
            [_piece(offsets[bounds], items)] if storage is Storage.BYTES else _run(items, offsets[bounds])
        )


def decode(kind: pa.DataType, heap: ByteArray, starts: IntArray, valid: NDArray[np.bool_]) -> pa.Array:
    """The values whose bytes begin at `starts`."""
    return _Reader(heap, starts).values(kind, np.arange(len(valid) + 1), valid)


class _Reader:
    """A place in the bytes of each row."""

    def __init__(self, heap: ByteArray, starts: IntArray) -> None:
        self._heap, self._places = heap, starts

    def values(self, kind: pa.DataType, bounds: IntArray, valid: NDArray[np.bool_] | None = None) -> pa.Array:
        if valid is None:
            valid = self._piece(bounds).view(np.bool_)
        return buffers.with_nulls(self._contents(kind, offsets_of(valid)[bounds]), valid)

    def _contents(self, kind: pa.DataType, bounds: IntArray) -> pa.Array:
        if not bounds[-1]:
            return pa.nulls(0, kind)
        storage = Storage.of(kind)
        if storage is Storage.FIXED:
            return buffers.fixed_array(kind, self._piece(bounds * buffers.fixed_width(kind)))
        if storage is Storage.STRUCT:
            return pa.StructArray.from_arrays([self.values(f.type, bounds) for f in kind], fields=list(kind))
        offsets = offsets_of(self._piece(bounds * _LENGTH.itemsize).view(_LENGTH))
        if storage is Storage.BYTES:
            return buffers.string_array(kind, offsets, self._piece(offsets[bounds]))
        return buffers.list_array(kind, offsets, self.values(kind.field(0).type, offsets[bounds]))

    def _piece(self, bounds: IntArray) -> ByteArray:
        starts, lengths = self._places, bounds[1:] - bounds[:-1]
        self._places = starts + lengths
        return gather_spans(self._heap, starts, lengths)[1]
