"""The form in which rows travel between the formats and the rest of the engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa

Array = NDArray[Any]

CHUNK_BYTES = 16 << 20


def chunk_bytes_for(memory: int) -> int:
    """A chunk is copied several times on its way into an index, and must leave room for the build."""
    return min(memory // 16, CHUNK_BYTES)


@dataclass(slots=True)
class Chunk:
    """Consecutive rows of an input, checked.

    Attributes
    ----------
    vectors
        (n, d), in C order and native byte order, of a stored type, finite and within `MAX_MAGNITUDE`.
        It may be a read-only view of the caller's array.
    ids
        int64 >= 0, if the caller gave ids. They are not checked for repeats.
    row_numbers
        int64: the input's row numbers from 0, dropped rows counted.
    keys
        Strings, without nulls.
    attributes
        A table with the same schema in every chunk of an input.
    gaps
        For each attribute that only some rows were given, the rows that were not. They are null.
    """

    vectors: Array
    ids: Array | None
    row_numbers: Array
    keys: pa.Array | None = None
    attributes: pa.Table | None = None
    gaps: dict[str, Array] | None = None


class LazyChunk(Chunk):
    """It may be given a function in place of `vectors`, which is called when they are first used."""

    __slots__ = ("_vectors",)
    _vectors: Any

    @property
    def vectors(self) -> Array:
        if callable(vectors := self._vectors):
            vectors = self._vectors = vectors()
        return cast(Array, vectors)

    @vectors.setter
    def vectors(self, vectors: Any) -> None:
        self._vectors = vectors

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, (self.vectors, self.ids, self.row_numbers, self.keys, self.attributes)
