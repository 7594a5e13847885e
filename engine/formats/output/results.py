"""Writes a long table that arrives in pieces."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from engine.formats.output.encoders import Columnar, Delimited, Encoder, JsonLines
from engine.formats.output.npz import Npz
from engine.formats.output.target import Destination, Target, open_target
from engine.formats.output.truth import GroundTruth

_ENCODERS = {"csv": Delimited, "tsv": Delimited, "jsonl": JsonLines, "parquet": Columnar, "arrow": Columnar}
TABLE_FORMATS = (*_ENCODERS, "npz")
RESULT_FORMATS = (*TABLE_FORMATS, "ivecs", "gt")

_NO_HITS = pa.schema({"query": pa.int64(), "rank": pa.int64(), "id": pa.int64(), "distance": pa.float64()})


class ResultWriter:
    """Takes Arrow tables with the columns of the first. It belongs to one thread.

    Attributes
    ----------
    rows
        How many have been written.
    """

    def __init__(self, target: Target, k: int | None, queries: int | None) -> None:
        self._target, self._k, self._queries = target, k, queries
        self._encoder: Encoder | None = None
        self.rows = 0

    def write(self, table: pa.Table) -> None:
        encoder = self._encoder = self._encoder or self._start(table.schema)
        if len(table):
            encoder.write(table if table.schema == encoder.schema else table.cast(encoder.schema))
            self.rows += len(table)

    def _start(self, schema: pa.Schema) -> Encoder:
        if simple := _ENCODERS.get(self._target.format):
            return simple(self._target, schema)
        return (Npz if self._target.format == "npz" else GroundTruth)(
            self._target, schema, self._k, self._queries
        )

    @contextmanager
    def finishing(self) -> Iterator["ResultWriter"]:
        """Complete the file when the block ends without an error."""
        try:
            yield self
            (self._encoder or self._start(_NO_HITS)).finish()
        except BaseException:
            if self._encoder:
                self._encoder.abandon()
            raise


@contextmanager
def open_results(
    destination: Destination, *, format: str | None = None, k: int | None = None, queries: int | None = None
) -> Iterator[ResultWriter]:
    """Write tables to a file that appears, or is replaced, only if the `with` block ends without an error.

    Parameters
    ----------
    destination
        A path, an open binary file, or None or "-" for standard output.
    format
        One of `RESULT_FORMATS`. By default the path's suffix decides, and streams get CSV.
    k
        The hits asked for per query, to which .ivecs, .gt and .npz pad. None for a radius.
    queries
        The number of queries, so that those formats have a row for a query without hits.
    """
    with (
        open_target(destination, format, RESULT_FORMATS) as target,
        ResultWriter(target, k, queries).finishing() as writer,
    ):
        yield writer
