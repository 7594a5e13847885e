"""Any input as a checked stream of chunks, or as a matrix of queries."""

import os
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.blocks import Block, BlockReader
from engine.formats.chunk import CHUNK_BYTES, Array, Chunk
from engine.formats.columns import Layout, is_number, listing
from engine.formats.files import FileOptions
from engine.formats.inputs import Input, small_numbers
from engine.formats.labels import as_attributes, as_ids, as_keys
from engine.formats.values import (
    FLOAT64,
    QUERY_TYPES,
    STORED,
    convert,
    refuse_unusable,
    stored_type,
    surely_usable,
)
from engine.settings import MAX_DIMENSIONS

_POLICIES = ("error", "drop", "mean")
_ROLES = ("ids", "keys", "attributes")
_row = "row {}".format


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
    dropped, filled
        How many rows were dropped, and how many values filled with a mean, in the chunks read so far.
    """

    layout: Layout | None = None
    columns: dict[str, list[str]] | None = None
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


class _Stream(Source):
    """The general case: applies the policy for gaps, converts, and joins labels to rows."""

    def __init__(
        self,
        data: Input,
        reader: BlockReader,
        dtype: np.dtype[Any] | None,
        exact: bool,
        missing: str,
        layout: Layout | None,
        queries: bool = False,
    ) -> None:
        if missing not in _POLICIES:
            raise InvalidInputError(f"missing={missing!r} is unknown. Use 'error', 'drop' or 'mean'.")
        self._reader, self._target, self._exact, self._missing = reader, dtype, exact, missing
        self._queries = queries
        self._attributes: Any = None
        self._given = _given_labels(reader.given)
        if data.rows is not None:
            self._check_lengths(data.rows, True)
        means = (layout or {}).get("means")
        if missing == "mean":
            self._means = np.array(means) if means else _column_means(data, reader)
        chunks = self._read()
        super().__init__(next(chunks), None if missing == "drop" else data.rows, chunks)
        self._record()

    def _record(self) -> None:
        layout: Layout = {}
        if plan := self._reader.plan:
            layout = plan.layout() | {"dimensions": self.dimensions}
            uses = {"coordinates": plan.coordinates} | {role: plan.labels.get(role, []) for role in _ROLES}
            self.columns = {use: plan.names(found) for use, found in (uses | {"unused": plan.unused}).items()}
        if text := [field.name for field in self._attributes or () if _type_name(field.type) == "text"]:
            layout["text"] = text
        if self._missing == "mean":
            layout["means"] = self._means.tolist()
        if layout or self._missing != "error":
            self.layout = layout | {"missing": self._missing}

    def describe(self) -> list[str]:
        lines = list(self._reader.notes())
        for use, names in (self.columns or {}).items():
            if use == "attributes" and names:
                names = [f"{field.name} ({_type_name(field.type)})" for field in self._attributes]
            if names:
                lines.append(f"{use.capitalize()}: {listing(names)}")
        if self._missing == "drop":
            lines.append(f"Rows dropped for missing values: {self.dropped:,}")
        if self._missing == "mean":
            lines.append(f"Missing values filled with their column's mean: {self.filled:,}")
        return lines

    def _read(self) -> Iterator[Chunk]:
        end = 0
        for block in self._reader.blocks():
            end = block.start + len(block.values)
            self._check_lengths(end, False)
            yield self._chunk(block)
        self._check_lengths(end, True)

    def _check_lengths(self, rows: int, final: bool) -> None:
        for role, values in self._given.items():
            if len(values) < rows or (final and len(values) > rows):
                raise InvalidInputError(
                    f"{role} has {len(values):,} entries, but the input has {'' if final else 'at least '}"
                    f"{rows:,} rows. Give one for each row."
                )

    def _chunk(self, block: Block) -> Chunk:
        values, kept = self._handle_gaps(block)
        place = block.place if kept is None else lambda row: block.place(int(kept[row]))
        dtype = self._type(block)
        vectors = convert(values, dtype, self._exact, place)
        # A cast to integers hides NaN, so it is looked for in what was cast.
        if not surely_usable(vectors) or (dtype.kind != "f" and values.dtype.kind == "f"):
            advice = "Correct the row, or use missing='drop' or 'mean' (--missing)."
            refuse_unusable(values, place, block.column, "Correct the query." if self._queries else advice)
        rows = slice(block.start, block.start + len(block.values))
        labels = {role: given[rows] for role, given in self._given.items()}
        if kept is not None:
            labels = {role: given.take(kept) for role, given in labels.items()}
        if block.labels:
            labels |= block.labels(place, kept)
        numbers = np.arange(rows.start, rows.stop) if kept is None else block.start + kept
        attributes = self._like_first(labels.get("attributes"), block)
        return Chunk(vectors, labels.get("ids"), numbers, labels.get("keys"), attributes)

    def _type(self, block: Block) -> np.dtype[Any]:
        if self._queries:
            return block.dtype if block.dtype in QUERY_TYPES else FLOAT64
        if self._target is None:
            self._target = FLOAT64 if self._missing == "mean" and block.dtype.kind != "f" else block.dtype
        return self._target

    def _handle_gaps(self, block: Block) -> tuple[Array, Array | None]:
        """The values to keep, and which rows they are if not all."""
        values = block.values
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
        dtype = self._type(block)
        # A mean is an estimate, so rounding it to the stored type loses nothing.
        with np.errstate(over="ignore"):
            means = self._means.astype(dtype) if dtype.kind == "f" else np.rint(self._means)
        return np.where(gaps, means, values), None

    def _like_first(self, attributes: Any, block: Block) -> Any:
        if attributes is None:
            return None
        if self._attributes is None:
            self._attributes = attributes.schema
        for field, first in zip(attributes.schema, self._attributes, strict=True):
            if field.type != first.type and not _compatible(attributes[field.name], first.type):
                raise InvalidInputError(
                    f"Attribute {field.name!r} is {field.type} from row {block.start} on, but {first.type} "
                    "before. Give it one type throughout."
                )
        return attributes if attributes.schema == self._attributes else attributes.cast(self._attributes)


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
    chunk_bytes: int = CHUNK_BYTES,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> Source:
    """Open rows for one pass in bounded memory.

    Parameters
    ----------
    data
        An (n, d) array-like, a table or a path; or an iterable of rows, or of any of those.
    dtype
        Convert to this type. Floats may round; overflow, or a fraction into integers, is an error.
    exact
        Refuse values that `dtype` cannot hold exactly.
    columns
        The coordinates: names, or numbers and ranges from 1, in a list or separated by commas.
    ids, keys, attributes
        Values for every row of the input, dropped ones included; or columns, as for `columns`.
    missing
        What to do with a row that lacks a coordinate: "error", "drop" or "mean".
    layout
        An earlier source's, whose columns and means are used unless others are given.
    dimensions
        The width required. With it, one (d,) row counts as n = 1.
    chunk_bytes
        About the most that a chunk takes.
    header, separator, decimal
        For text files, where their first lines leave a doubt.
    """
    target = None if dtype is None else stored_type(dtype)
    if type(data) is np.ndarray and columns is keys is attributes is None and missing == "error":
        rows = data[None] if data.ndim == 1 and dimensions else data
        if (
            _is_plain(rows, dimensions or rows.shape[-1] if rows.ndim else 0)
            and rows.nbytes <= chunk_bytes >> 3
            and (rows.dtype in STORED if target is None else rows.dtype == target)
            and not isinstance(ids, str)
            and surely_usable(rows)
        ):
            checked = None if ids is None else as_ids(ids, _row)
            if checked is None or len(checked) == len(rows):
                return Source(Chunk(rows, checked, np.arange(len(rows))), len(rows))
    given = zip(_ROLES, (ids, keys, attributes), strict=True)
    labels = {role: value for role, value in given if value is not None}
    if isinstance(attributes, list | tuple) and not attributes:
        del labels["attributes"]
    exact = exact or target is None
    source = Input(data, dimensions, FileOptions("train", header, separator, decimal))
    reader = BlockReader(source, columns, labels, layout, _ROLES, chunk_bytes, exact)
    return _Stream(source, reader, target, exact, missing, layout)


def open_queries(
    data: Any,
    *,
    dimensions: int,
    layout: Layout | None = None,
    columns: Any = None,
    missing: str = "error",
    chunk_bytes: int = CHUNK_BYTES,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
) -> Source:
    """Open queries for one pass, as `read_queries` reads them. A chunk's `row_numbers` number its queries."""
    source = Input(data, dimensions, FileOptions("test", header, separator, decimal))
    reader = BlockReader(source, columns, {}, layout, (), chunk_bytes, True)
    return _Stream(source, reader, None, True, missing, layout, queries=True)


def read_queries(data: Any, *, dimensions: int, layout: Layout | None = None) -> Array:
    """Read queries as a finite (m, d) array in C order, which may be a view of `data`.

    Nothing is rounded: float32 and float64 stay, and other types become float64. One (d,) row gives m = 1.
    A table is read with the columns in `layout`, by name where both have names.
    """
    if type(data) is list and data:
        data = small_numbers(data)
    if type(data) is np.ndarray and data.ndim:
        rows = data[None] if data.ndim == 1 else data
        if rows.dtype not in QUERY_TYPES and rows.dtype in STORED:
            rows = rows.astype(FLOAT64)
        if rows.dtype in QUERY_TYPES and _is_plain(rows, dimensions) and surely_usable(rows):
            return rows
    pieces = [
        # An iterable may fill the same buffer again.
        chunk.vectors if isinstance(data, np.ndarray | str | os.PathLike) else chunk.vectors.copy()
        for chunk in open_queries(data, dimensions=dimensions, layout=layout).chunks()
    ]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def _is_plain(rows: Array, width: int) -> bool:
    flags = rows.flags
    return (
        rows.ndim == 2
        and 0 < rows.shape[1] == width <= MAX_DIMENSIONS
        and flags.c_contiguous
        and flags.aligned
    )


def _given_labels(given: dict[str, Any]) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    if "ids" in given:
        labels["ids"] = as_ids(given["ids"], _row)
    if "keys" in given:
        labels["keys"] = as_keys(given["keys"], _row)
    if "attributes" in given and (table := as_attributes(given["attributes"])) is not None:
        labels["attributes"] = table
    return labels


def _column_means(data: Input, reader: BlockReader) -> Array:
    if not data.repeatable:
        raise InvalidInputError(
            "missing='mean' reads the input twice. Give a list or a file, not an iterator."
        )
    sums: Any = 0.0
    counts: Any = 0
    for block in reader.blocks(again=True):
        usable = np.isfinite(block.values)
        sums = sums + np.where(usable, block.values, 0).sum(axis=0, dtype=np.float64)
        counts = counts + usable.sum(axis=0)
    if not counts.all():
        raise InvalidInputError(
            f"There is no value in {block.column(int(counts.argmin()))} to take a mean of. Leave it out."
        )
    means: Array = sums / counts
    return means


def _compatible(column: Any, kind: Any) -> bool:
    """Whether a later chunk's attribute can take the first chunk's type unchanged."""
    import pyarrow as pa

    if column.null_count < len(column) and not (is_number(column.type) and is_number(kind)):
        return False
    try:
        return bool(column.cast(kind).cast(column.type).equals(column))
    except pa.ArrowException:
        return False


def _type_name(kind: Any) -> str:
    return {"string": "text", "int64": "integer", "double": "number"}.get(str(kind), str(kind))
