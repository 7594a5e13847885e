"""Changed attributes of one part that are in the catalog, and in no file yet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from engine.arrays import IntArray
from engine.catalog.manifest import Edit

if TYPE_CHECKING:
    import pyarrow as pa

    from engine.attributes.table import MemoryTable


def edit_of(number: int, positions: IntArray, batch: pa.RecordBatch) -> Edit:
    import pyarrow as pa

    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as stream:
        stream.write_batch(batch)
    return Edit(number, positions, sink.getvalue().to_pybytes())


class Edits:
    """Immutable. They are decoded when they are first needed, which imports pyarrow."""

    def __init__(self, edits: tuple[Edit, ...] = (), size: int = 0) -> None:
        self._edits, self.bytes = edits, size
        # The tables for the first so many edits. Successors inherit it, and decode only the rest.
        self._folded: tuple[int, dict[str, MemoryTable]] = (0, {})

    def extended(self, edits: Iterable[Edit]) -> Edits:
        if not (new := tuple(edits)):
            return self
        size = sum(edit.positions.nbytes + len(edit.columns) for edit in new)
        successor = Edits(self._edits + new, self.bytes + size)
        successor._folded = self._folded
        return successor

    def packed(self, number: int, without: Collection[str] = ()) -> tuple[Edit, ...]:
        """An edit for each column, with only its latest values."""
        kept = (table for name, table in self.tables.items() if name not in without)
        return tuple(edit_of(number, *table.whole) for table in kept)

    @cached_property
    def tables(self) -> dict[str, MemoryTable]:
        """For each column that has been edited. One that later edits leave alone stays the same object."""
        done, tables = self._folded
        if done == len(self._edits):
            return tables
        import pyarrow as pa

        runs = defaultdict(list)
        for edit in self._edits[done:]:
            batch = pa.ipc.open_stream(edit.columns).read_next_batch()
            for name, values in zip(batch.schema.names, batch.columns, strict=True):
                runs[name].append((edit.positions, values))
        tables = tables | {name: _folded(name, tables.get(name), new) for name, new in runs.items()}
        self._folded = (len(self._edits), tables)
        return tables


NO_EDITS = Edits()


def _folded(name: str, old: MemoryTable | None, runs: list[tuple[IntArray, pa.Array]]) -> MemoryTable:
    import pyarrow as pa

    from engine.attributes.buffers import arrow_integers
    from engine.attributes.table import MemoryTable
    from engine.attributes.types import converted

    if old is not None and old.positions is not None:
        runs.insert(0, (old.positions, old.batch.column(0)))
    positions, values = runs[-1]
    if len(runs) > 1:
        positions = np.concatenate([each for each, _ in runs])
        order = np.argsort(positions, kind="stable")
        positions = positions[order]
        is_last = np.append(positions[1:] != positions[:-1], True)
        # The latest type holds the values of all earlier ones.
        values = pa.concat_arrays([converted(each, values.type) for _, each in runs])
        positions, values = positions[is_last], values.take(arrow_integers(order[is_last]))
    return MemoryTable(pa.RecordBatch.from_arrays([values], [name]), positions)
