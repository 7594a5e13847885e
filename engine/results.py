"""What queries return. A result owns its memory, and outlives the index."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from engine.extras import import_extra
from engine.pager.report import QueryIO
from engine.search.task import EXPECTED_LOSS, HITS, UNPROVEN, WHOLE_LOSS

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_SHOWN = 10


def joined_table(
    numbers: dict[str, np.ndarray], others: pa.Table | None, metadata: dict[str, str] | None = None
) -> pa.Table:
    """Contiguous arrays, and then other columns. One whose name is taken gets an underscore."""
    import pyarrow as pa

    # From their buffers, because handing pyarrow an array makes it import pandas.
    columns = {
        name: pa.Array.from_buffers(pa.from_numpy_dtype(each.dtype), len(each), [None, pa.py_buffer(each)])
        for name, each in numbers.items()
    }
    if others is not None:
        for name, column in zip(others.column_names, others.columns, strict=True):
            while name in columns:
                name += "_"
            columns[name] = column
    return pa.Table.from_arrays(list(columns.values()), list(columns), metadata=metadata)


class Origin(NamedTuple):
    """What a result has to know of its index."""

    block_size: int
    stored_rows: int
    metric: str

    def io(self, counters: np.ndarray) -> QueryIO:
        return QueryIO(counters, self.block_size, self.stored_rows)


class _Result:
    """Hits, with the counters of the queries that found them."""

    __slots__ = ("_columns", "_counters", "_origin", "distances", "has_keys", "ids")

    def __init__(
        self, distances: np.ndarray, ids: np.ndarray, counters: np.ndarray | bytearray, origin: Origin
    ) -> None:
        self.distances, self.ids, self._counters = distances, ids, counters
        self._origin = origin
        self._columns: pa.Table | Callable[[], pa.Table] | None = None
        self.has_keys = False

    @property
    def counters(self) -> np.ndarray:
        """A row for each query. One query's may be given as bytes, which are quicker to make."""
        counters = self._counters
        return np.frombuffer(counters, np.int64)[None] if isinstance(counters, bytearray) else counters

    def attach_columns(self, columns: pa.Table | Callable[[], pa.Table] | None, has_keys: bool) -> None:
        """Give the hits their keys and attributes, or a function that makes them when first needed."""
        self._columns, self.has_keys = columns, has_keys

    @property
    def columns(self) -> pa.Table | None:
        """The key, if there is one, and the attributes of each hit, in the order of `to_arrow`."""
        if callable(columns := self._columns):
            columns = self._columns = columns()
        return columns

    @property
    def counts(self) -> np.ndarray:
        """The number of hits of each query."""
        return self.counters[:, HITS]

    @property
    def offsets(self) -> np.ndarray:
        """Where each query's hits start among all hits, and where the last ends."""
        return np.concatenate([[0], self.counts.cumsum()])

    @property
    def exact(self) -> np.ndarray:
        """For each query, whether its answer is proven exact."""
        exact: np.ndarray = self.counters[:, UNPROVEN] == 0
        return exact

    @property
    def recall(self) -> float | None:
        """The mean share of the true hits that came back, as estimated from the queries that were checked.

        1.0 if every answer is exact. None under `max_pages` or `eps`, which estimate nothing.
        """
        losses = self.counters[~self.exact, EXPECTED_LOSS]
        return 1.0 - int(losses.sum()) / WHOLE_LOSS / max(len(self.counters), 1) if losses.all() else None

    @property
    def io(self) -> QueryIO:
        return self._origin.io(self.counters)

    @property
    def keys(self) -> np.ndarray | None:
        """Strings in the shape of `ids`, with None for padding. None if the index has no keys."""
        if self.columns is None or not self.has_keys:
            return None
        keys = np.full(self.ids.shape, None, object)
        keys[self.ids >= 0] = self.columns.column(0).to_pylist()
        return keys

    def _query_labels(self) -> np.ndarray:
        return np.arange(len(self.counters))

    def to_arrow(self) -> pa.Table:
        """A row per hit: query, rank (from 0), id, distance, then the key and attributes.

        An attribute whose name is taken gets an underscore: `rank_`.
        """
        is_hit, counts = self.ids >= 0, self.counts
        ranks = np.arange(counts.sum()) - np.repeat(self.offsets[:-1], counts)
        numbers = (np.repeat(self._query_labels(), counts), ranks, self.ids[is_hit], self.distances[is_hit])
        named = dict(zip(("query", "rank", "id", "distance"), numbers, strict=True))
        return joined_table(named, self.columns, {"metric": self._origin.metric})

    def to_pandas(self) -> Any:
        """`to_arrow` as a data frame. Whole numbers beside nulls stay whole, as Python objects."""
        import_extra("pandas", "pandas")
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.counters):,} queries, {self.counts.sum():,} hits, {self.io})"

    def _repr_html_(self) -> str:
        from engine.display import html_table, python_values

        table = self.to_arrow()
        rows = [
            list(row)
            for row in zip(
                *(python_values(each) for each in table.slice(0, _ROWS_SHOWN).columns), strict=True
            )
        ]
        return html_table(repr(self), table.column_names, rows, more=table.num_rows - len(rows))


class SearchResult(_Result):
    """The k nearest rows of each query. Unpacks as `distances, ids`.

    Attributes
    ----------
    distances, ids
        (m, k) float64 and int64, ordered by (distance, id). Short rows are padded with inf and -1.
    """

    __slots__ = ()

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.distances, self.ids))


class GraphResult(SearchResult):
    """The k nearest other rows of every row. Row i belongs to the id `query_ids[i]`, and those ascend."""

    __slots__ = ("query_ids",)
    query_ids: np.ndarray

    def _query_labels(self) -> np.ndarray:
        return self.query_ids


class RadiusResult(_Result):
    """The rows within a radius of each query. `hits[i]` is query i's (distances, ids).

    Attributes
    ----------
    distances, ids
        Every query's hits, one query after another, each ordered by (distance, id).
    """

    __slots__ = ("_offsets",)

    def __init__(self, distances: np.ndarray, ids: np.ndarray, counters: np.ndarray, origin: Origin) -> None:
        super().__init__(distances, ids, counters, origin)
        self._offsets = np.zeros(len(counters) + 1, np.int64)
        np.cumsum(self.counts, out=self._offsets[1:])

    @property
    def offsets(self) -> np.ndarray:
        """Query i's hits are `offsets[i]` up to `offsets[i + 1]`."""
        return self._offsets

    def __len__(self) -> int:
        return len(self.counters)

    def __getitem__(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        if not -len(self) <= query < len(self):
            raise IndexError(f"there is no query {query} among {len(self)}")
        query %= len(self)
        hits = slice(self._offsets[query], self._offsets[query + 1])
        return self.distances[hits], self.ids[hits]

    def __iter__(self) -> Iterator[None]:
        # Otherwise `distances, ids = hits` would quietly unpack two queries.
        raise TypeError(
            "radius hits cannot be iterated: use hits[i], hits.per_query(), or .distances and .ids"
        )

    def per_query(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each query's (distances, ids) in turn."""
        return (self[query] for query in range(len(self)))
