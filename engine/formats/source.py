"""Any input as a checked stream of chunks, or as a matrix of queries."""

import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from engine.errors import InvalidInputError, ResultTooLargeError
from engine.formats.chunk import CHUNK_BYTES, Array, Chunk
from engine.formats.columns import Layout, listing
from engine.formats.files import FileOptions
from engine.formats.inputs import open_input, small_numbers
from engine.formats.labels import ROLES, ROW, names_columns, new_ids
from engine.formats.pieces import RawChunk
from engine.formats.reader import Reader
from engine.formats.values import (
    FLOAT64,
    QUERY_TYPES,
    STORED,
    Place,
    among,
    convert,
    refuse_unusable,
    stored_type,
    surely_usable,
)
from engine.settings import MAX_DIMENSIONS
from engine.system.process import memory_limit

TEXT_OPTIONS = ("header", "separator", "decimal", "quote", "skip")
_POLICIES = ("error", "drop", "mean")
# Fewer queries than this fit on any machine, so its memory need not be asked for.
_FEW_QUERY_VALUES = 1 << 24
# A query's one hit and its counts of pages take at least this.
_ANSWER_BYTES = 64
# The keys and attributes of this many rows are converted at once, without first judging their size.
_FEW_ROWS = 256


class Source:
    """Rows on their way into an index. It belongs to one thread, and is read once.

    Attributes
    ----------
    dimensions, dtype
        Those of every chunk.
    rows
        How many rows the chunks hold, or None if only reading them will tell.
    layout
        How the input was read, as JSON, to be given back for later inputs. None for a plain array.
    columns
        For a table, the names of its columns under "coordinates", "ids", "keys", "attributes" and "unused".
    stated_metric
        The input's own word for its distance, if it has one.
    dropped, filled
        How many rows were dropped, and how many values filled with a mean, in the chunks read so far.
    """

    layout: Layout | None = None
    columns: dict[str, list[str]] | None = None
    stated_metric: str | None = None
    dropped = 0
    filled = 0

    def __init__(self, first: Chunk, rows: int | None, rest: Iterator[Chunk] | None = None) -> None:
        self.dimensions: int = first.vectors.shape[1]
        self.dtype: np.dtype[Any] = first.vectors.dtype
        self.rows = rows
        self._chunks: Iterator[Chunk] | None = iter((first,)) if rest is None else chain(iter([first]), rest)

    def chunks(self) -> Iterator[Chunk]:
        """At least one chunk, perhaps empty. A bad row raises `InvalidInputError` when it is reached."""
        chunks, self._chunks = self._chunks, None
        if chunks is None:
            raise InvalidInputError("This source has been read already. Open the input again.")
        return chunks

    def describe(self) -> list[str]:
        """Lines that tell a user how the input was read. The counts are final after the last chunk."""
        return []


class _Given:
    """Labels that were passed as values. Keys and attributes are converted as their rows are read."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.labels: dict[str, Any] = {"ids": new_ids(given["ids"])} if "ids" in given else {}
        self.schema: Any = None
        self._gaps: dict[str, Array] = {}
        if len(self.labels) < len(given):
            from engine.formats.tables import GivenAttributes, GivenKeys

            if "keys" in given:
                self.labels["keys"] = GivenKeys(given["keys"], "keys")
            if "attributes" in given and (attributes := GivenAttributes(given["attributes"])).columns:
                self.labels["attributes"], self.schema = attributes, attributes.schema
                self._gaps = attributes.gaps

    def check_lengths(self, rows: int, final: bool = True) -> None:
        for role, values in self.labels.items():
            if len(values) < rows or (final and len(values) > rows):
                raise InvalidInputError(
                    f"{role} has {len(values):,} entries, but the input has {'' if final else 'at least '}"
                    f"{rows:,} rows. Give one for each row."
                )

    def take(self, rows: slice, kept: Array | None, place: Place) -> dict[str, Any]:
        chosen = slice(None) if kept is None else kept
        labels = {
            role: values[rows][chosen] if role == "ids" else values.take(rows, kept, place)
            for role, values in self.labels.items()
        }
        if self._gaps:
            labels["gaps"] = {name: gaps[rows][chosen] for name, gaps in self._gaps.items()}
        return labels


class _Stream(Source):
    """The general case: applies the policy for gaps, converts, and joins labels to rows."""

    def __init__(
        self,
        reader: Reader,
        dtype: np.dtype[Any] | None,
        exact: bool,
        missing: str,
        layout: Layout | None,
        chunk_bytes: int,
        bits: bool,
        queries: bool = False,
    ) -> None:
        if missing not in _POLICIES:
            raise InvalidInputError(f"missing={missing!r} is unknown. Use 'error', 'drop' or 'mean'.")
        self._reader, self._target, self._exact, self._missing = reader, dtype, exact, missing
        self._queries, self.stated_metric = queries, reader.first.metric
        self._given, rows = _Given(reader.given), reader.input.rows
        self._schema = self._given.schema or reader.schema
        if rows is not None:
            self._given.check_lengths(rows)
        given_bytes = sum(values.row_bytes() for role, values in self._given.labels.items() if role != "ids")
        self._raw_chunks = partial(
            reader.raw_chunks, max(1, chunk_bytes // (1 + given_bytes)), chunk_bytes, exact, bits
        )
        if missing == "mean":
            self._means = np.array(layout["means"]) if layout and "means" in layout else self._column_means()
        chunks = self._read()
        super().__init__(next(chunks), None if missing == "drop" else rows, chunks)
        self._record()

    def _record(self) -> None:
        layout = _text_attributes(self._schema)
        if plan := self._reader.plan:
            layout |= plan.layout() | {"dimensions": self.dimensions}
            uses = {"coordinates": plan.coordinates} | {role: plan.labels.get(role, []) for role in ROLES}
            self.columns = {use: plan.names(found) for use, found in (uses | {"unused": plan.unused}).items()}
        if self._missing == "mean":
            layout["means"] = self._means.tolist()
        if layout or self._missing != "error":
            self.layout = layout | {"missing": self._missing}

    def describe(self) -> list[str]:
        lines = list(self._reader.notes)
        for use, names in (self.columns or {}).items():
            if use == "attributes" and names:
                names = [f"{field.name} ({_type_name(field.type)})" for field in self._schema]
            if names:
                lines.append(f"{use.capitalize()}: {listing(names)}")
        if self._missing == "drop":
            lines.append(f"Rows dropped for missing values: {self.dropped:,}")
        if self._missing == "mean":
            lines.append(f"Missing values filled with their column's mean: {self.filled:,}")
        return lines

    def _read(self) -> Iterator[Chunk]:
        end = 0
        for raw in self._raw_chunks():
            rows = slice(end, end := end + len(raw.values))
            self._given.check_lengths(end, final=False)
            yield self._chunk(raw, rows)
        self._given.check_lengths(end)

    def _chunk(self, raw: RawChunk, rows: slice) -> Chunk:
        values, kept = self._handle_gaps(raw)
        place = among(raw.place, kept)
        dtype = self._type(raw)
        vectors = convert(values, dtype, self._exact, place)
        # A cast to integers hides NaN, so it is looked for in what was cast.
        if not surely_usable(vectors) or (dtype.kind != "f" and values.dtype.kind == "f"):
            advice = "Correct the row, or use missing='drop' or 'mean' (--missing)."
            refuse_unusable(values, place, raw.column, "Correct the query." if self._queries else advice)
        labels = raw.labels(kept, place) | self._given.take(rows, kept, place)
        first = self._reader.input.start + rows.start
        numbers = np.arange(first, first + rows.stop - rows.start) if kept is None else first + kept
        return Chunk(vectors, labels.pop("ids", None), numbers, **labels)

    def _type(self, raw: RawChunk) -> np.dtype[Any]:
        if self._queries:
            return raw.dtype if raw.dtype in QUERY_TYPES else FLOAT64
        if self._target is None:
            self._target = FLOAT64 if self._missing == "mean" and raw.dtype.kind != "f" else raw.dtype
        return self._target

    def _handle_gaps(self, raw: RawChunk) -> tuple[Array, Array | None]:
        """The values to keep, and which rows they are if not all."""
        values = raw.values
        if self._missing == "error" or values.dtype.kind != "f":
            return values, None
        gaps = np.isnan(values)
        if not gaps.any():
            return values, None
        if self._missing == "drop":
            kept = np.flatnonzero(~gaps.any(axis=1))
            self.dropped += len(values) - len(kept)
            return values.take(kept, axis=0), kept
        self.filled += int(gaps.sum())
        dtype = self._type(raw)
        # A mean is an estimate, so rounding it to the stored type loses nothing.
        with np.errstate(over="ignore"):
            means = self._means.astype(dtype) if dtype.kind == "f" else np.rint(self._means)
        return np.where(gaps, means, values), None

    def _column_means(self) -> Array:
        self._reader.require_repeatable("missing='mean' reads the input twice")
        sums: Any = 0.0
        counts: Any = 0
        for raw in self._raw_chunks():
            usable = np.isfinite(raw.values)
            sums = sums + np.where(usable, raw.values, 0).sum(axis=0, dtype=np.float64)
            counts = counts + usable.sum(axis=0)
        if not counts.all():
            raise InvalidInputError(
                f"There is no value in {raw.column(int(counts.argmin()))} to take a mean of. Leave it out."
            )
        return np.asarray(sums / counts)


def open_source(
    data: Any,
    *,
    dtype: Any = None,
    exact: bool = False,
    columns: Any = None,
    ids: Any = None,
    keys: Any = None,
    attributes: Any = None,
    missing: str = "error",
    layout: Layout | None = None,
    dimensions: int | None = None,
    metric: str | None = None,
    most_rows: int = sys.maxsize,
    chunk_bytes: int = CHUNK_BYTES,
    **text: Any,
) -> Source:
    """Open rows for one pass in bounded memory. Arguments that are not described are those of `engine.build`.

    Parameters
    ----------
    exact
        Refuse values that `dtype` cannot hold exactly, where floats would otherwise round.
    layout
        An earlier source's, whose columns and means are used unless others are given.
    dimensions
        The width required. With it, one (d,) row counts as n = 1.
    most_rows
        Refuse at once an input that is known to have more.
    chunk_bytes
        About the most that a chunk takes.
    header, separator, decimal, quote, skip
        For text files, where their first lines leave a doubt.
    """
    target = None if dtype is None else stored_type(dtype)
    if type(data) is list and data and (type(data[0]) is not list or _are_few_lists(data)):
        data = small_numbers(data)
    labels = {} if ids is None else {"ids": ids}
    if keys is not None:
        labels["keys"] = keys
    if attributes is not None and not (isinstance(attributes, list | tuple) and not attributes):
        labels["attributes"] = attributes
    rows = _plain_rows(data, dimensions) if columns is None and missing == "error" else None
    if (
        rows is not None
        and rows.dtype in STORED
        and rows.nbytes <= chunk_bytes >> 3
        and (keys is attributes is None or len(rows) <= _FEW_ROWS)
        and not (labels and any(names_columns(role, value, False) for role, value in labels.items()))
        and surely_usable(rows)
    ):
        is_ready = target is None or rows.dtype == target
        return _one_chunk(rows if is_ready else convert(rows, np.dtype(target), exact, ROW), labels)
    opened = open_input(data, file_options("train", dimensions, layout, text))
    if (opened.rows or 0) > most_rows:
        raise InvalidInputError(
            f"The input has {opened.rows:,} rows, and an index takes at most {most_rows / 1e9:.1f} billion "
            "at once. Shard it with engine.distributed."
        )
    reader = Reader(opened, columns, labels, layout, ROLES, dimensions)
    # With a type and no width to go by, wide integers are bytes that the caller asks to have narrowed.
    bits = _packs_bits(metric) and (target is None or dimensions is not None)
    return _Stream(reader, target, exact or target is None, missing, layout, chunk_bytes, bits)


def open_queries(
    data: Any,
    *,
    dimensions: int,
    layout: Layout | None = None,
    columns: Any = None,
    keep: Any = None,
    missing: str = "error",
    metric: str | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    **text: Any,
) -> Source:
    """Open queries for one pass, as `read_queries` reads them. A chunk's `row_numbers` number its queries.

    The columns named in `keep` become the chunks' `attributes`.
    """
    opened = open_input(data, file_options("test", dimensions, layout, text))
    reader = Reader(opened, columns, {} if keep is None else {"attributes": keep}, layout, (), dimensions)
    return _Stream(reader, None, True, missing, layout, chunk_bytes, _packs_bits(metric), queries=True)


def read_queries(
    data: Any, *, dimensions: int, layout: Layout | None = None, metric: str | None = None
) -> Array:
    """Read queries as a finite (m, d) array in C order, which may be a view of `data`.

    Nothing is rounded: float32 and float64 stay, and other types become float64. One (d,) row gives m = 1.
    A table is read with the columns in `layout`, by name where both have names.
    """
    if type(data) is list and data:
        data = small_numbers(data)
    rows = _plain_rows(data, dimensions)
    if rows is not None and (rows.dtype in STORED or rows.dtype.kind == "i"):
        is_ready = rows.dtype in QUERY_TYPES
        _require_room(len(rows), dimensions, 0 if is_ready else FLOAT64.itemsize)
        if not is_ready:
            rows = rows.astype(FLOAT64) if rows.dtype in STORED else convert(rows, FLOAT64, True, ROW)
        if surely_usable(rows):
            return rows
    source = open_queries(data, dimensions=dimensions, layout=layout, metric=metric)
    _require_room(source.rows or 0, dimensions, source.dtype.itemsize)
    arrays, count = [], 0
    for chunk in source.chunks():
        _require_room(count := count + len(chunk.vectors), dimensions, source.dtype.itemsize)
        # An iterable may fill the same buffer again, and each view of a file holds a descriptor.
        arrays.append(chunk.vectors if isinstance(data, np.ndarray) else chunk.vectors.copy())
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _require_room(queries: int, dimensions: int, copied_bytes: int) -> None:
    """Refuse queries whose copy, at `copied_bytes` for each value, and answers would not fit in memory."""
    size = queries * (dimensions * copied_bytes + _ANSWER_BYTES)
    if queries * dimensions > _FEW_QUERY_VALUES and size > memory_limit() // 2:
        raise ResultTooLargeError(
            f"{queries:,} queries and their answers would take {size / 1e9:,.1f} GB or more, which is too "
            "much for this machine's memory. Send them in batches, or use `nearpage query`."
        )


def file_options(
    dataset: str, dimensions: int | None, layout: Layout | None, text: dict[str, Any]
) -> FileOptions:
    if unknown := text.keys() - TEXT_OPTIONS:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    return FileOptions(dataset, dimensions, text | {"known_names": (layout or {}).get("columns") or ()})


def _packs_bits(metric: str | None) -> bool:
    if metric is None:
        return False
    from engine.metrics import packs_bits  # It imports Numba.

    return packs_bits(metric)


def _are_few_lists(rows: list[Any]) -> bool:
    """Any other kind of row may have a mask, or names for its values."""
    return len(rows) <= _FEW_ROWS and set(map(type, rows)) == {list}


def _plain_rows(data: Any, dimensions: int | None) -> Array | None:
    """An array that needs no `Reader`, which would take longer than a small call's real work."""
    if type(data) is not np.ndarray:
        return None
    rows, flags = data[None] if data.ndim == 1 and dimensions else data, data.flags
    fits = rows.ndim == 2 and 0 < rows.shape[1] == (dimensions or rows.shape[1]) <= MAX_DIMENSIONS
    return rows if fits and flags.c_contiguous and flags.aligned else None


def _one_chunk(rows: Array, labels: dict[str, Any]) -> Source:
    count, text = len(rows), None
    if labels:
        given = _Given(labels)
        given.check_lengths(count)
        labels, text = given.take(slice(0, count), None, ROW), _text_attributes(given.schema)
    source = Source(Chunk(rows, labels.pop("ids", None), np.arange(count), **labels), count)
    source.layout = text | {"missing": "error"} if text else None
    return source


def _text_attributes(schema: Any) -> Layout:
    names = schema and [
        name for name, kind in zip(schema.names, schema.types, strict=True) if str(kind) == "string"
    ]
    return {"text": names} if names else {}


def _type_name(kind: Any) -> str:
    return {"string": "text", "int64": "integer", "double": "number"}.get(str(kind), str(kind))
