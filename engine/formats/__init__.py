"""People's data, in and out.

An input is a sequence of *parts*: arrays or tables, in memory or in files (`inputs`). A *plan* says
what each column of a table is for (`columns`). Parts are read in *blocks* (`blocks`), which a `Source`
checks and hands on as *chunks* (`source`).

Importing this package imports NumPy only, and arrays never need more.
"""

from engine.formats.chunk import Chunk
from engine.formats.columns import UnusedColumnsWarning
from engine.formats.source import Source, open_queries, open_source, read_queries

__all__ = [
    "Chunk",
    "Source",
    "UnusedColumnsWarning",
    "open_queries",
    "open_source",
    "read_queries",
]
