"""People's data, in and out.

Every input takes one path. `inputs` turns it into *parts*, each a matrix or a table (`parts`). A *plan* says
what each column of a table is for (`columns`). `reader` reads the parts in *blocks* of bounded size, which a
`Source` checks and hands on as *chunks* (`source`).

Importing this package imports NumPy only, and arrays never need more.
"""

from engine.formats.chunk import Chunk
from engine.formats.parts import GuessWarning, UnusedColumnsWarning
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
