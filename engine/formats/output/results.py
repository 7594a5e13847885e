"""Writes a long table that arrives in pieces."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from engine.formats.output.encoders import Columnar, Delimited, JsonLines
from engine.formats.output.npz import Npz
from engine.formats.output.target import Destination, Encoder, Target, open_target
from engine.formats.output.truth import GroundTruth

_ENCODERS = {"csv": Delimited, "tsv": Delimited, "jsonl": JsonLines, "parquet": Columnar, "arrow": Columnar}
TABLE_FORMATS = (*_ENCODERS, "npz")
RESULT_FORMATS = (*TABLE_FORMATS, "ivecs", "gt", "ibin")

_NO_HITS = pa.schema({"query": pa.int64(), "rank": pa.int64(), "id": pa.int64(), "distance": pa.float64()})


class ResultWriter:
    """Takes Arrow tables with the columns of the first, and counts their `rows`. It belongs to one thread."""

    def __init__(self, target: Target) -> None:
        self._target, self.rows = target, 0
        self._encoder: Encoder | None = None

    def write(self, table: pa.Table) -> None:
        encoder = self._started(table.schema)
        if len(table):
            encoder.write(table if table.schema == encoder.schema else table.cast(encoder.schema))
            self.rows += len(table)

    def finish(self) -> None:
        self._started(_NO_HITS).finish()

    def _started(self, schema: pa.Schema) -> Encoder:
        if self._encoder is None:
            encoder = (_ENCODERS | {"npz": Npz}).get(self._target.format, GroundTruth)
            self._encoder = encoder(self._target, schema)
        return self._encoder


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
        The hits asked for per query, to which .ivecs, .gt, .ibin and .npz pad. None for a radius.
    queries
        The number of queries, so that those formats have a row for a query without hits.
    """
    with open_target(destination, format, RESULT_FORMATS) as target:
        target.k, target.queries = k, queries
        yield (writer := ResultWriter(target))
        writer.finish()
