"""Keys and attributes: the columns stored beside a segment's rows, in the same order.

    kernels.py    gathers spans of bytes
    lookup.py     a static B-tree from a key's hash to a record
    excerpts.py   copies rows out of a table file, and counts their blocks
    buffers.py    Arrow arrays to and from plain bytes
    types.py      the types in which values are kept, and conversions that lose nothing
    schema.py     which columns an index has, and how new values are fitted to them
    nested.py     lists, maps and structs as bytes for each row
    records.py    Arrow columns to and from fixed-size records
    ordering.py   puts rows in order of position
    writer.py     writes a table file
    table.py      reads one, or the same columns held in memory
    format1.py    reads one that release 0.1.0 wrote
    columns.py    lays patches over a table, for scans and for hits
    vacancy.py    finds columns of floats that have held no value

All but the first three import pyarrow, so the catalog imports them on first use.
"""
