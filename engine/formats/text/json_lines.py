"""Reads JSON Lines: an object on each line, whose fields are the columns."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from engine.errors import InvalidInputError
from engine.formats.pieces import Wanted
from engine.formats.text.lines import Records, TextTable
from engine.formats.values import EXACT_INTEGERS

# Python's json module writes NaN, which not every version of Arrow reads.
_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+")|NaN')


class JsonLines(TextTable):
    """Opening reads the whole file, since its last line can add a field or widen a type."""

    def __init__(self, file: str, compression: str | None) -> None:
        super().__init__(file, compression)
        self._schema = pa.schema([])
        for block in self._rows():
            # Arrow takes text that looks like a date for one, which would change a key.
            found = pa.schema(_as_text(pa.struct(self._parse(block, None).schema), pa.types.is_timestamp))
            try:
                self._schema = pa.unify_schemas([self._schema, found], promote_options="permissive")
            except pa.ArrowTypeError as error:
                complaint = f"or a later one changes a field's type ({error}). Give it one type throughout."
                raise self.refusal(block.lines[0], complaint) from None
        self.describe(self._schema.names, self._schema.types)
        if not self.names:
            raise InvalidInputError(f"{file} has no rows. Check that it is the right file.")

    def _rows(self) -> Iterator[Records]:
        blocks = (block.only(~block.made_of(" \t")) for block in self.blocks())
        return (block for block in blocks if len(block.lines))

    def _columns(self, wanted: Wanted) -> Iterator[tuple[int, list[pa.Array]]]:
        # Arrow 22 loses items from lists of the type null.
        schema = pa.schema(_as_text(pa.struct(self._schema), pa.types.is_null))
        for block in self._rows():
            batch = self._accounted(self._parse(block, schema), block)
            for position, _ in wanted:
                if _has_huge_floats(column := batch.column(position)):
                    self._refuse_rounded(block, self.names[position], column)
            yield len(batch), [_retyped(batch.column(p), self.types[p]) for p, _ in wanted]

    def _refuse_rounded(self, block: Records, name: str, column: pa.Array) -> None:
        """Arrow rounds an integer to fit beside fractions, or beyond 64 bits."""
        for line, text, value in zip(block.lines, block.texts(), column.to_pylist(), strict=True):
            for lost in _numbers(json.loads(text).get(name)) - _numbers(value):
                if isinstance(lost, int):
                    raise self.refusal(line, f"has {lost}, which a float would round. Put it in quotes.")

    def _parse(self, block: Records, schema: pa.Schema | None) -> pa.Table:
        if isinstance(table := _table_or_complaint(block, schema), pa.Table):
            return table

        def fails_by(record: int) -> bool:
            return isinstance(_table_or_complaint(block.cut(0, record + 1), schema), str)

        # Arrow seldom says where.
        line = block.lines[bisect_left(range(len(block.lines)), True, key=fails_by)]
        advice = "Put one object on each line, and give each field one type."
        raise self.refusal(line, f"cannot be read as JSON Lines: {table}. {advice}")


def _table_or_complaint(block: Records, schema: pa.Schema | None) -> pa.Table | str:
    data = _TEXT_OR_NAN.sub(lambda m: m[1] or b"null", block.data) if b"NaN" in block.data else block.data
    read = pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        return pa.json.read_json(pa.py_buffer(data), read, pa.json.ParseOptions(schema))
    except pa.ArrowInvalid as error:
        return re.sub(r"^.*(parse error|_[A-Z]+): |(\.? in row |\. ).*", "", str(error))


def _has_huge_floats(column: pa.Array) -> bool:
    if pa.types.is_struct(column.type):
        return any(map(_has_huge_floats, column.flatten()))
    if pa.types.is_list(column.type):
        return _has_huge_floats(column.flatten())
    return column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= EXACT_INTEGERS


def _numbers(value: object) -> set[float]:
    if isinstance(value, dict | list):
        return set().union(*map(_numbers, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, int | float) else set()


def _retyped(column: pa.Array, kind: pa.DataType) -> pa.Array:
    return column if column.type == kind else pa.array(column.to_pylist(), kind)


def _as_text(kind: pa.DataType, replaced: Callable[[pa.DataType], bool]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_text(field.type, replaced)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_text(kind.value_type, replaced))
    return pa.string() if replaced(kind) else kind
