"""The two shapes that a piece of input can have: a matrix, or a table of columns."""

import errno
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.errors import InvalidInputError
from engine.formats.chunk import CHUNK_BYTES, Array
from engine.formats.values import Place, widened

if TYPE_CHECKING:
    import pyarrow as pa

Wanted = list[tuple[int, "pa.DataType"]]
"""Columns by position, each with the type in which to read it if it has none of its own."""
Batches = Iterator[list["pa.Array"]]
Places = Callable[[int, int], str]
"""Names a row, given how many of its piece were read before its chunk, and its number in the chunk."""

_SAVED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
# Arrow's codecs and thread pool report a shortage in words only.
_SHORTAGE = re.compile(r"bad_alloc|allocat|(enough|out of) memory|launch worker thread", re.IGNORECASE)


class UnusedColumnsWarning(UserWarning):
    """Columns were left out although the caller did not choose any."""


class Piece:
    """What matrices and tables share."""

    file: str | None = None
    rows: int | None = None
    seekable = False
    """Whether another process can be sent this piece, and read a `span` of it."""
    span: range | None = None
    """The rows to read, if not all."""
    metric: str | None = None
    """The file's own word for its distance."""
    notes: Sequence[str] = ()
    """What was assumed in order to read it."""

    def locate(self, row: int) -> str | None:
        """Where a row of this piece is, for a message."""
        return self.file and f"{self.file}, row {row}"

    def slices(self, step: int) -> Iterator[slice]:
        """At least one slice, which together cover the rows to read."""
        rows = range(self.rows or 0) if self.span is None else self.span
        step = max(1, step)
        for start in rows[::step] or [rows.start]:
            yield slice(start, min(start + step, rows.stop))


@dataclass(frozen=True)
class LazyArray:
    """An array that is made a slice of rows at a time, and holds no memory or descriptor in between."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[slice], Array]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        return self.read(rows)


class Matrix(Piece):
    """Rows in anything with `shape`, `dtype` and slicing: an array, a memory map, an HDF5 data set."""

    def __init__(
        self, array: Any, file: str | None = None, seekable: bool = False, metric: Any = None
    ) -> None:
        name, self.metric = file or "the input", metric
        if len(array.shape) != 2:
            raise InvalidInputError(
                f"Rows must have the shape (n, d), but {name} has the shape {tuple(array.shape)}. "
                "Use reshape(1, -1) for one row, or reshape(n, -1) for n rows."
            )
        self.array, self.file, self.seekable, self.dtype = array, file, seekable, widened(array.dtype)
        self.rows, self.width = map(int, array.shape)
        if self.dtype.kind not in "biuf":
            raise InvalidInputError(f"Rows must be real numbers, but {name} holds {array.dtype}.")


class Table(Piece, ABC):
    """Columns with names and types. Without a header, the names are the numbers from 1."""

    names: list[str]
    types: list[pa.DataType]
    named = True
    row_labels: set[int]
    """Columns that are no data, such as pandas' index. They are read only on request."""
    metadata: dict[str, Any]
    """Arrow's metadata of the columns that have some, by name."""
    partitions: Collection[str] = ()
    """The names of the columns by which a folder is divided."""
    distinct: Sequence[int] = ()
    """Columns whose reader may count on no value repeating."""
    key_column: int | None = None
    """The column that the format itself makes the key."""
    is_delimited = False
    """Whether the cells are text without types. `types` are then guesses from the first lines."""

    def describe(self, names: list[str], types: list[pa.DataType], schema: Any = None) -> None:
        """pandas' saved index is known by its name too, since its metadata is easily lost."""
        self.names, self.types = names, types
        index = ((schema and schema.pandas_metadata) or {}).get("index_columns", ())
        self.row_labels = {p for p, name in enumerate(names) if name in index or _SAVED_INDEX.fullmatch(name)}
        self.metadata = {field.name: field.metadata for field in schema or () if field.metadata}

    def is_empty(self) -> bool:
        """Whether it has no rows. A file that does not state their number is read up to the first."""
        if self.rows is not None or self.file is None or not self.names:
            return self.rows == 0
        import pyarrow as pa

        return not any(len(batch[0]) for batch in self.read([(0, pa.string())], CHUNK_BYTES, CHUNK_BYTES))

    @abstractmethod
    def read(self, wanted: Wanted, most_rows: int, most_bytes: int) -> Batches:
        """At least one batch, with an array for each column wanted. `most_bytes` is kept to roughly."""


@dataclass
class RawChunk:
    """Rows as they were read: of any numeric type and layout, with NaN for gaps.

    `values` is flat if none of them tells how long a row is. `dtype` is how they are stored by default.
    """

    values: Array
    dtype: np.dtype[Any]
    place: Place
    names: Sequence[str] = ()
    labels: Callable[[Array | None, Place], dict[str, Any]] = lambda kept, place: {}

    def column(self, position: int) -> str:
        """Name a dimension in a message."""
        named = len(self.names) == self.values.shape[1]
        return f"column {self.names[position]!r}" if named else f"dimension {position}"


def unreadable(path: str, kind: str, cause: object) -> InvalidInputError:
    """The error for a file that is not what its name says."""
    reason = str(cause).strip().partition("\n")[0].rstrip(".")
    return InvalidInputError(
        f"{path} cannot be read as {kind}: {reason}. Check its suffix, and that it is whole."
    )


@contextmanager
def reading(path: str, kind: str, *complaints: type[Exception]) -> Iterator[None]:
    """Blame the file for a library's complaints, but never for a failure of the system."""
    caught: tuple[type[Exception], ...] = (OSError, ValueError, EOFError, MemoryError, *complaints)
    try:
        yield
    except caught as error:
        if isinstance(error, InvalidInputError) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        if isinstance(error, MemoryError) or _SHORTAGE.search(str(error).replace(path, "")):
            raise OSError(errno.ENOMEM, "Out of memory while reading", path) from error
        raise unreadable(path, kind, error) from error
