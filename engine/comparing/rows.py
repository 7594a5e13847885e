"""A comparison's rows and queries, in memory: all of the input or a sample, less the rows held out."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from engine.arguments import parse_size, whole_number
from engine.attributes.buffers import arrow_integers
from engine.errors import InvalidInputError
from engine.formats import Chunk, open_source, read_queries
from engine.formats.inputs import Input, open_input
from engine.formats.labels import ROLES, names_columns
from engine.formats.source import TEXT_OPTIONS, file_options
from engine.metrics import stated_metric
from engine.progress import OnProgress
from engine.system.process import memory_limit

HELD_OUT = 200
READING = (*ROLES, "columns", "missing", *TEXT_OPTIONS)

# The rows are held once, and again by a build and by the scan.
_SHARE_OF_MEMORY = 8
# What a row costs in time and memory beside its values, as so many more bytes.
_ROW_OVERHEAD = 200
# Reading through more than this would take most of a minute, so stretches of the input stand for it.
_MOST_BYTES_READ, _STRETCHES = 4 << 30, 100


@dataclass(frozen=True)
class Workload:
    rows: Chunk
    queries: np.ndarray
    input_rows: int
    stated_metric: str | None
    notes: list[str]
    """How the input was read and divided."""

    @property
    def default_metric(self) -> str:
        return stated_metric(self.stated_metric)


def read_workload(
    vectors: Any, queries: Any, sample: int | str | None, reading: dict[str, Any], report: OnProgress | None
) -> Workload:
    """`reading` has arguments for `open_source`."""
    text = {name: reading[name] for name in TEXT_OPTIONS if name in reading}
    opened = open_input(vectors, file_options("train", None, None, text))
    source = open_source(opened, **reading)
    if queries is not None:
        queries = read_queries(
            queries, dimensions=source.dimensions, layout=source.layout, metric=reading.get("metric")
        )
    row_bytes = source.dimensions * source.dtype.itemsize
    most = _most_rows(sample, max(row_bytes, 4 * source.dimensions)) + HELD_OUT * (queries is None)
    has_values = any(
        reading.get(role) is not None and not names_columns(role, reading[role], True) for role in ROLES
    )
    total = opened.rows or 0
    if opened.seekable and not has_values and total > 2 * most and total * row_bytes > _MOST_BYTES_READ:
        chunks = _stretches(opened, most, reading | {"layout": source.layout, "dtype": source.dtype})
        rows, _ = _sampled(chunks, most, most, report)
        notes, how = source.describe(), f"{_STRETCHES} evenly spaced stretches"
    else:
        rows, total = _sampled(source.chunks(), most, source.rows, report)
        notes, how = source.describe(), "at random"
    if len(rows.vectors) < total:
        notes.append(f"Took a sample of {len(rows.vectors):,} of the {total:,} rows ({how})")
        if sample is None:
            warnings.warn(f"{notes[-1]}, to fit in memory. Set sample= for more.", RuntimeWarning, 4)
    if queries is None:
        count = len(rows.vectors)
        is_held = np.zeros(count, np.bool_)
        is_held[np.random.default_rng(0).choice(count, min(HELD_OUT, count // 2), replace=False)] = True
        rows, queries = _taken(rows, ~is_held), rows.vectors[is_held]
        notes.append(f"Held out {len(queries):,} rows as queries")
    if not len(rows.vectors) or not len(queries):
        raise InvalidInputError("A comparison needs at least one row to index, and one query.")
    return Workload(rows, queries, total + source.dropped, source.stated_metric, notes)


def _most_rows(sample: int | str | None, row_bytes: int) -> int:
    if not isinstance(sample, str | None):
        return whole_number(sample, "sample")
    size = memory_limit() // _SHARE_OF_MEMORY
    size = size if sample is None else min(size, parse_size(sample, "sample"))
    return max(size // (row_bytes + _ROW_OVERHEAD), 1)


def _stretches(opened: Input, most: int, reading: dict[str, Any]) -> Iterator[Chunk]:
    for number in range(_STRETCHES):
        start = number * (opened.rows or 0) // _STRETCHES
        yield from open_source(opened.window(start, start - (-most // _STRETCHES)), **reading).chunks()


def _sampled(
    chunks: Iterable[Chunk], most: int, expected: int | None, report: OnProgress | None
) -> tuple[Chunk, int]:
    """Each row draws a lot, and the least are kept, in their order. Also returns how many drew."""
    random, greatest, seen, held = np.random.default_rng(0), 1.0, 0, 0
    pieces: list[Chunk] = []
    lots: list[np.ndarray] = []

    def thin() -> tuple[float, int]:
        greatest = np.partition(np.concatenate(lots), most - 1)[most - 1]
        for at, drawn in enumerate(lots):
            pieces[at], lots[at] = _taken(pieces[at], drawn <= greatest), drawn[drawn <= greatest]
        return greatest, most

    for chunk in chunks:
        drawn = random.random(len(chunk.vectors))
        pieces.append(_taken(chunk, drawn <= greatest))
        lots.append(drawn[drawn <= greatest])
        seen, held = seen + len(drawn), held + len(lots[-1])
        if held > 1.5 * most:
            greatest, held = thin()
        if report:
            report("reading the input", seen, expected)
    if held > most:
        thin()
    return _joined(pieces), seen


def _taken(chunk: Chunk, is_kept: np.ndarray) -> Chunk:
    picks = np.flatnonzero(is_kept)
    arrays = (chunk.vectors, chunk.ids, chunk.row_numbers)
    vectors, ids, numbers = (None if each is None else each.take(picks, axis=0) for each in arrays)
    keys, attributes = (
        None if each is None else each.take(arrow_integers(picks)) for each in (chunk.keys, chunk.attributes)
    )
    assert vectors is not None and numbers is not None
    return Chunk(vectors, ids, numbers, keys, attributes)


def _joined(pieces: list[Chunk]) -> Chunk:
    def whole(name: str, concatenate: Any = np.concatenate) -> Any:
        parts = [getattr(piece, name) for piece in pieces]
        return None if parts[0] is None else concatenate(parts)

    columns = whole("keys", pa.concat_arrays), whole("attributes", pa.concat_tables)
    return Chunk(whole("vectors"), whole("ids"), whole("row_numbers"), *columns)
