"""People's data, in and out.

Every input takes one path. `inputs` turns it into *pieces*, each a matrix or a table (`pieces`). A *column
plan* says what each column of a table is for (`columns`). `reader` reads the pieces in *raw chunks* of
bounded size, which a `Source` checks and hands on as *chunks* (`source`).

Importing this package imports NumPy only, and arrays never need more.
"""

from engine.errors import GuessWarning
from engine.formats.chunk import Chunk
from engine.formats.pieces import UnusedColumnsWarning
from engine.formats.source import Source, open_queries, open_source, read_queries

__all__ = [
    "Chunk",
    "GuessWarning",
    "Source",
    "UnusedColumnsWarning",
    "open_queries",
    "open_source",
    "read_queries",
]
