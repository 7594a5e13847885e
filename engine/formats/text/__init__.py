"""Tables in text files, as typed Arrow columns. Importing this package imports pyarrow.

One invariant: every line is accounted for, as (part of) a row, the header, a blank, a comment or a reported
title. `lines` numbers the lines, `header` says where the table starts, and Arrow parses the rows: it must
find exactly as many as were handed to it. Where two readings are plausible, the file is refused.
"""

from engine.formats.text.delimited import Delimited, attribute_types
from engine.formats.text.json_lines import JsonLines

__all__ = ["Delimited", "JsonLines", "attribute_types"]
