"""The two shapes that a piece of input can have: an array, or a table of columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.errors import InvalidInputError

if TYPE_CHECKING:
    import pyarrow as pa

Columns = dict[int, "pa.Array"]
"""Some rows of a table, by column position."""


@dataclass
class ArrayPart:
    """Rows in anything with `shape`, `dtype` and slicing: an array, a memory map, an HDF5 data set."""

    array: Any
    file: str | None = None

    def __post_init__(self) -> None:
        shape, name = self.array.shape, self.file or "the input"
        if len(shape) != 2:
            raise InvalidInputError(
                f"Rows must have the shape (n, d), but {name} has the shape {tuple(shape)}. "
                "Use reshape(1, -1) for one row, or reshape(n, -1) for n rows."
            )
        if self.array.dtype.kind not in "biuf":
            raise InvalidInputError(f"Rows must be real numbers, but {name} holds {self.array.dtype}.")

    @property
    def rows(self) -> int:
        return int(self.array.shape[0])

    def locate(self, row: int) -> str | None:
        """Where a row of this part is, for a message."""
        return self.file and f"{self.file}, row {row}"


class TablePart(ABC):
    """Columns with names and types. Without a header, the names are the numbers from 1.

    A column of the null type is no data (row labels, or nothing at all): it is read only on request.
    """

    names: list[str]
    types: list["pa.DataType"]
    named: bool = True
    rows: int | None = None
    file: str | None = None
    decimal: str | None = None
    """The decimal mark, if the table is text. Its types are then guesses from the first lines."""
    assumed_empty: Sequence[int] = ()
    """Columns that were left out only for their null type. Text checks that they stay empty."""
    notes: Sequence[str] = ()
    """What was assumed in order to read the table."""

    @abstractmethod
    def batches(self, numbers: list[int], others: list[int], batch_rows: int) -> Iterator[Columns]:
        """Read the columns at these positions. Text gives strings, or float64 for `numbers`."""

    def locate(self, row: int) -> str | None:
        """Where a row of this part is, for a message."""
        return self.file and f"{self.file}, row {row}"

    def refuse_totals(self, row: int) -> None:  # noqa: B027
        """Raise if this row, which adds up those before it, says that it is a row of totals."""


Part = ArrayPart | TablePart


def numbered(width: int) -> list[str]:
    """The names of columns that have none."""
    return [str(number) for number in range(1, width + 1)]
