"""Formats that hold any table: CSV, TSV, JSON Lines, Parquet and Arrow."""

import base64
import csv
import io
import json
import math
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from engine.display import python_values
from engine.formats.arrow import plain
from engine.formats.output.target import Encoder, Target
from engine.formats.text.cells import guard_formulas

_JSON_BYTES = 4 << 20


def _strings(texts: list[str]) -> pa.Array:
    """As `pa.array`, which would import pandas, and that takes longer than most queries."""
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


class Delimited(Encoder):
    """Text is quoted and floats have their shortest exact form."""

    def __init__(self, target: Target, schema: pa.Schema) -> None:
        super().__init__(target, schema)
        separator = "\t" if target.format == "tsv" else ","
        self._options = arrow_csv.WriteOptions(include_header=False, delimiter=separator)
        # Arrow would quote every name.
        header = io.StringIO()
        names = guard_formulas(_strings(schema.names)).to_pylist()
        csv.writer(header, delimiter=separator).writerow(names)
        target.file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")

    def write(self, table: pa.Table) -> None:
        cells = pa.Table.from_arrays([_csv_column(column) for column in table.columns], table.column_names)
        arrow_csv.write_csv(cells, self.target.file, self._options)


class JsonLines(Encoder):
    """One object a line. JSON has no NaN or infinity, so they become null."""

    def write(self, table: pa.Table) -> None:
        for batch in table.to_batches(max(1, _JSON_BYTES * len(table) // max(1, table.nbytes))):
            pieces: list[Any] = []
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                pieces += [f"{',' if pieces else '{'}{_json(name)}:", _json_column(column)]
            lines = pc.binary_join_element_wise(*pieces, "}\n", "")
            self.target.file.write("".join(lines.to_pylist()).encode())


class Columnar(Encoder):
    """Parquet, or an Arrow IPC file."""

    def __init__(self, target: Target, schema: pa.Schema) -> None:
        import pyarrow.parquet as pq

        super().__init__(target, schema)
        if target.format == "arrow":
            self._writer = pa.ipc.new_file(target.file, schema)
        else:
            text = [field.name for field in schema if pa.types.is_string(field.type)]
            self._writer = pq.ParquetWriter(
                target.file, schema, use_dictionary=text, write_page_checksum=True
            )
        target.cleanup.callback(self._abandon)

    def write(self, table: pa.Table) -> None:
        self._writer.write_table(table)

    def finish(self) -> None:
        self._writer.close()

    def _abandon(self) -> None:
        # Otherwise the writer tries again when it is collected, on a closed file.
        with suppress(OSError, pa.ArrowException):
            self._writer.close()


def text_column(column: Any) -> Any:
    """Any column as strings: lists and structs as JSON, and bytes in Base64."""
    if pa.types.is_string(column.type):
        return column
    encode = _json if pa.types.is_nested(column.type) else _text
    return pa.array(
        [None if value is None else encode(value) for value in python_values(column)], pa.string()
    )


def _csv_column(column: Any) -> Any:
    column = plain(column)
    if pa.types.is_floating(column.type):
        # The shortest form of a float32 is another number when it is read as a float64.
        return column.cast(pa.float64())
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        # Beyond the year 32767, Arrow writes "<value out of range>".
        ends = (str(end.cast(pa.string())) for end in pc.min_max(column).values())
        return text_column(column) if any(end.startswith("<") for end in ends) else column
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    return guard_formulas(text_column(column))


def _json_column(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_floating(kind):
        column = column.cast(pa.float64())
        text = pc.if_else(pc.is_finite(column), column, None).cast(pa.string())
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        text = column.cast(pa.string())
    elif pa.types.is_fixed_size_list(kind) and not column.null_count:
        offsets = np.arange(len(column) + 1, dtype=np.int32) * kind.list_size
        items = pc.binary_join(pa.ListArray.from_arrays(offsets, _json_column(column.flatten())), ",")
        text = pc.binary_join_element_wise("[", items, "]", "")
    else:
        text = pa.array([_json(value) for value in python_values(column)], pa.string())
    return text.fill_null("null")


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def _finite(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_text)


def _json(value: Any) -> str:
    return _ENCODER.encode(_finite(value))
