"""Lists, maps and structs as a string of bytes for each row. docs/catalog.md gives the layout.

A row's bytes are *pieces* that follow from the type alone: at each level of it, which values are not
null, and then their lengths or bytes. So each step here handles one piece of all rows at once.

Of a level's values, row i has those from `bounds[i]` to `bounds[i + 1]`.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import ByteArray, IntArray
from engine.attributes import buffers
from engine.attributes.buffers import Storage, offsets_of
from engine.attributes.kernels import gather_spans

_LENGTH = np.dtype("<i4")

_Piece = tuple[IntArray, ByteArray]
"""Bounds, and the bytes that they divide among the rows."""


def encode(values: pa.Array) -> tuple[IntArray, ByteArray]:
    """The n + 1 offsets and the bytes of n values. A null has no bytes."""
    pieces = list(_contents(values.drop_null(), offsets_of(buffers.validity(values))))
    firsts = offsets_of(np.array([len(data) for _, data in pieces]))[:-1]
    bounds = np.column_stack([bounds for bounds, _ in pieces]) + firsts
    offsets, data = gather_spans(
        np.concatenate([data for _, data in pieces]), bounds[:-1].ravel(), np.diff(bounds, axis=0).ravel()
    )
    return offsets[:: len(pieces)].astype(np.int64), data


def _pieces(values: pa.Array, bounds: IntArray) -> Iterator[_Piece]:
    valid = buffers.validity(values)
    yield bounds, valid.view(np.uint8)
    yield from _contents(values.drop_null(), offsets_of(valid)[bounds])


def _contents(values: pa.Array, bounds: IntArray) -> Iterator[_Piece]:
    """The pieces of values that are not null."""
    storage = Storage.of(values.type)
    if storage is Storage.FIXED:
        yield bounds * buffers.fixed_width(values.type), buffers.fixed_bytes(values)
    elif storage is Storage.BYTES:
        offsets, data = buffers.string_bytes(values)
        yield _lengths(offsets, bounds)
        yield offsets[bounds], data
    elif storage is Storage.LIST:
        offsets, items = buffers.list_items(values)
        yield _lengths(offsets, bounds)
        yield from _pieces(items, offsets[bounds])
    elif storage is Storage.STRUCT:
        for field in values.flatten():
            yield from _pieces(field, bounds)


def _lengths(offsets: IntArray, bounds: IntArray) -> _Piece:
    return bounds * _LENGTH.itemsize, np.diff(offsets).astype(_LENGTH).view(np.uint8)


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
            return buffers.struct_array(kind, [self.values(field.type, bounds) for field in kind])
        offsets = offsets_of(self._piece(bounds * _LENGTH.itemsize).view(_LENGTH))
        if storage is Storage.BYTES:
            return buffers.string_array(kind, offsets, self._piece(offsets[bounds]))
        return buffers.list_array(kind, offsets, self.values(kind.field(0).type, offsets[bounds]))

    def _piece(self, bounds: IntArray) -> ByteArray:
        starts, lengths = self._places, bounds[1:] - bounds[:-1]
        self._places = starts + lengths
        return gather_spans(self._heap, starts, lengths)[1]
