"""The command that changes attributes."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from engine.cli import options as shared
from engine.cli.opening import open_index
from engine.cli.options import UsageError, exactly_one, listed_ids, refuse_with, text_options
from engine.cli.terminal import counted, say

if TYPE_CHECKING:
    import pyarrow as pa


def update(
    index: shared.IndexPath,
    file: Annotated[Path | None, Argument(metavar="FILE", help="A table of ids or keys, and values.")] = None,
    values: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Or NAME:=JSON; repeat for more.")
    ] = None,
    ids: Annotated[list[str] | None, Option("--ids", metavar="LIST", help='Such as "3,14,15".')] = None,
    key: Annotated[list[str] | None, Option("--key", metavar="KEY", help="One key; repeat for more.")] = None,
    where: shared.Where = None,
    param: shared.Params = None,
    memory: shared.Memory = "1GB",
    timeout: shared.Timeout = 10.0,
    id_column: shared.IdColumn = None,
    key_column: shared.KeyColumn = None,
    attributes: shared.Attributes = None,
    header: shared.Header = None,
    separator: shared.Separator = None,
    decimal: shared.Decimal = None,
    quote: shared.Quote = None,
    skip: shared.Skip = None,
) -> None:
    """Change attributes, all or none, without rewriting vectors."""
    from engine.attributes.schema import decode
    from engine.formats.source import file_options
    from engine.formats.tables import read_labels

    named = {"--ids": ids, "--key": key, "--where": where}
    columns = {"--id-column": id_column, "--key-column": key_column}
    exactly_one({"FILE": file, "--set": values})
    exactly_one(columns if file else named)
    refuse_with("FILE" if file else "--set", named if file else columns | {"--attributes": attributes})
    params = shared.parameters(param, where)
    with open_index(index, writable=True, memory=memory, timeout=timeout) as opened:
        if file:
            reading = file_options("train", None, None, text_options(header, separator, decimal, quote, skip))
            labels = {"ids": id_column, "keys": key_column, "attributes": attributes}
            count = opened.update(**read_labels(file, reading, labels, opened.snapshot.layout_for_adding))
        else:
            given = _assigned(values or [], decode(opened.snapshot.definition.schema))
            count = opened.update(
                listed_ids(ids, None), keys=key, where=where, params=params, attributes=given
            )
    say(f"Updated {counted(count, 'row')} of {index}")


def _assigned(assignments: list[str], schema: pa.Schema) -> dict[str, Any]:
    import pyarrow as pa

    from engine.formats.arrow import REFUSALS

    values = {}
    for assignment in assignments:
        if not (parts := re.fullmatch(r"([^=]+?)(:?)=(.*)", assignment, re.DOTALL)) or parts[1] in values:
            raise UsageError(
                f"--set takes NAME=VALUE or NAME:=JSON, once for each name, not {assignment[:40]!r}."
            )
        name, is_json, text = parts.groups()
        kind = schema.field(name).type if name in schema.names else pa.null()
        try:
            value = json.loads(text) if is_json or kind.num_fields else _typed(text, kind)
            values[name] = value if isinstance(value, pa.Scalar) else pa.scalar(value)
        except (*REFUSALS, RecursionError):
            raise UsageError(
                f"--set {name}: {text[:40]!r} is not {'JSON of one type' if is_json else kind}."
            ) from None
    return values


def _typed(text: str, kind: pa.DataType) -> Any:
    """In the attribute's type. Without one, only what is written as a number or a boolean is not text."""
    import pyarrow as pa

    if kind != pa.null():
        return pa.scalar(text).cast(kind)
    return json.loads(text) if re.fullmatch(r"true|false|-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?", text) else text
