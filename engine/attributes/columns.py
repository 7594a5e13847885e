"""A part's columns: its table, and the patches that are laid over it. The uppermost value counts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from engine.arrays import IntArray
from engine.attributes import table as tables
from engine.attributes.buffers import arrow_integers, fixed_array, fixed_bytes, fixed_width
from engine.attributes.schema import conform
from engine.attributes.table import UNCOUNTED, Hits, Layer, Readers, Table
from engine.attributes.types import converted
from engine.pager.counter import IO_COUNTERS


class Columns:
    """Immutable, and safe to share among threads. `tables` begins with the lowest."""

    def __init__(self, stack: Sequence[Table], positions: int) -> None:
        self.tables, self._positions = tuple(stack), positions

    def sources(self, names: Sequence[str]) -> dict[Table, list[str]]:
        """The tables that these columns have to be read from, lowest first, and which from each."""
        sources = []
        for table in reversed(self.tables):
            if held := [name for name in names if name in table.numbers]:
                sources.append((table, held))
                if table.rows == self._positions:
                    names = [name for name in names if name not in table.numbers]
        return dict(reversed(sources))

    def version(self, names: Sequence[str]) -> tuple[object, ...]:
        """Equal for two states of a part only if these columns are."""
        return tuple(table.tag for table in self.sources(names))

    def rows_at_once(self, names: Sequence[str]) -> int:
        return tables.SCAN_BYTES // (8 + sum(table.record_bytes for table in self.sources(names))) + 1

    def read(
        self, schema: pa.Schema, positions: IntArray, readers: Readers = UNCOUNTED
    ) -> Iterator[tuple[slice, pa.RecordBatch]]:
        """Some columns at these positions, in pieces of bounded size. One that no table has is null."""
        sources, count = self.sources(schema.names), len(positions)
        step = self.rows_at_once(schema.names)
        for start in range(0, count, step):
            for at, batch in _read(sources, schema, positions[start : start + step], readers):
                yield slice(start + at.start, start + at.stop), batch


def _read(
    sources: dict[Table, list[str]], schema: pa.Schema, positions: IntArray, readers: Readers
) -> Iterator[tuple[slice, pa.RecordBatch]]:
    fetched, sizes = [], None
    for table, names in sources.items():
        rows = table.rows_at(positions, readers)
        held = np.arange(len(rows)) if rows is positions else np.flatnonzero(rows >= 0)
        heap_bytes, batch = table.fetch(rows if len(held) == len(rows) else rows[held], names, readers)
        fetched.append((held, batch))
        if heap_bytes is not None and heap_bytes.sum() * len(sources) > tables.SCAN_BYTES:
            sizes = np.zeros(len(positions), np.int64) if sizes is None else sizes
            sizes[held] += heap_bytes
    # Long values may lie together, so the pieces are cut by their real sizes.
    cuts = (
        [] if sizes is None else (np.flatnonzero(np.diff(sizes.cumsum() // tables.SCAN_BYTES)) + 1).tolist()
    )
    for start, stop in pairwise([0, *cuts, len(positions)]):
        layers = []
        for held, batch in fetched:
            at = slice(*held.searchsorted([start, stop]))
            layers.append((held[at] - start if start else held[at], batch(at)))
        yield slice(start, stop), overlaid(schema, stop - start, layers)


def overlaid(schema: pa.Schema, rows: int, layers: Sequence[Layer]) -> pa.RecordBatch:
    """So many rows, with each value from the last layer that has it, or null."""
    layers = [layer for layer in layers if len(layer[0])]
    if not layers or (len(layers) == 1 and len(layers[0][0]) == rows):
        return conform(layers[0][1] if layers else None, schema, rows)
    sources: dict[str, list[tuple[int, pa.Array]]] = defaultdict(list)
    for number, (_, batch) in enumerate(layers):
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            sources[name].append((number, values))
    orders: dict[tuple[int, ...], pa.Array] = {}
    arrays = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        numbers = tuple(number for number, _ in sources[name])
        stack = [converted(values, kind) for _, values in sources[name]] or [pa.nulls(rows, kind)]
        if len(stack[-1]) == rows:
            arrays.append(stack[-1])
            continue
        if (
            len(stack[0]) == rows
            and pa.types.is_primitive(kind)
            and not any(each.null_count for each in stack)
        ):
            arrays.append(_patched(stack, [layers[number][0] for number in numbers]))
            continue
        if numbers not in orders:
            orders[numbers] = _order(rows, [layers[number][0] for number in numbers])
        arrays.append(pa.concat_arrays(stack).take(orders[numbers]))
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _patched(stack: Sequence[pa.Array], layers: Sequence[IntArray]) -> pa.Array:
    """For values of a fixed width, whose first layer is whole. It is much quicker than Arrow's `take`."""
    item = f"V{fixed_width(stack[0].type)}"
    values = fixed_bytes(stack[0]).copy()
    for held, patch in zip(layers[1:], stack[1:], strict=True):
        values.view(item)[held] = fixed_bytes(patch).view(item)
    return fixed_array(stack[0].type, values)


def _order(rows: int, layers: Sequence[IntArray]) -> pa.Array:
    """Where each row's last value is among those of some layers, end to end. Null if it has none."""
    order, start = np.full(rows, -1), 0
    for held in layers:
        order[held] = np.arange(start, start := start + len(held))
    return arrow_integers(order, order >= 0)


class Gathered:
    """Copies of some hits' columns, which need no file and become Arrow arrays when they are asked for.

    Each table comes with the first place of its part. `places` must not change afterwards.
    """

    __slots__ = ("_layers", "_places", "_schema", "counters")

    def __init__(
        self,
        stack: Sequence[tuple[Table, int]],
        schema: pa.Schema,
        places: IntArray,
        ids: IntArray,
        offsets: IntArray,
    ) -> None:
        self._schema, self._places = schema, places
        self.counters = np.zeros((len(offsets) - 1, IO_COUNTERS), np.int64)
        """What each query read."""
        hits = Hits(places, ids, offsets, self.counters)
        self._layers = [table.take(hits, first_place) for table, first_place in stack]

    def batch(self, with_padding: bool = True) -> pa.RecordBatch:
        """A row for each place, null for padding."""
        layers, rows = [layer for decode in self._layers if (layer := decode())], len(self._places)
        if not with_padding and len(hits := (self._places >= 0).nonzero()[0]) < rows:
            layers, rows = [(hits.searchsorted(held), batch) for held, batch in layers], len(hits)
        return overlaid(self._schema, rows, layers)

    def __call__(self) -> pa.Table:
        """A row for each hit."""
        return pa.Table.from_batches([self.batch(with_padding=False)])

    def __reduce__(self) -> tuple[Any, ...]:
        # As the finished table, because a layer of pending rows holds all of them.
        return pa.table, (self(),)
