"""`where`: one SQL condition on a row's id, key and attributes.

DuckDB parses the text and evaluates it, but never runs the text itself. Its tree is translated into
SQL of our own, which keeps these rules on every release of DuckDB:

1. NaN is null, whether it was stored or computed, and so is a division by zero.
2. No literal is rounded to fit what it is compared with.
3. Only listed functions are called, and the work for a row is bounded before any is done.
4. A parameter's value is bound, and is never part of the SQL.

    database.py     the connection, which can reach nothing
    literals.py     values that are written in a condition or given as parameters
    syntax.py       DuckDB's tree, alike for all its releases
    scales.py       the values that a type can hold, and where a literal lies among them
    functions.py    the functions that are allowed, and the work that each can take
    terms.py        translated expressions, their types and their bound values
    comparisons.py  =, <, IN and the like, exactly
    plain.py        the simplest conditions, which Arrow judges more quickly
    translation.py  from the tree to SQL
    condition.py    runs that on columns

These import pyarrow and DuckDB, so the catalog imports them on first use.
"""
