"""A condition on the columns of one schema, and its verdicts on rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from engine.arrays import IntArray
from engine.attributes.buffers import arrow_integers, fixed_bytes, validity
from engine.attributes.schema import categories, decode
from engine.attributes.types import DECIMAL_DIGITS, converted, with_leaves, without_nan
from engine.conditions import plain
from engine.conditions.database import ConditionError, session
from engine.conditions.functions import COLUMN, SCALAR
from engine.conditions.literals import NO_PARAMETERS, NULL, Parameters
from engine.conditions.scales import stored_scale
from engine.conditions.terms import MOST_WORK, Scope, Term, too_much_work
from engine.conditions.translation import Translator
from engine.errors import InvalidInputError

# However long a row is, a condition may make so many copies of it.
_FREE_COPIES = 8
_ID = pa.field("id", pa.int64())


class Condition:
    """Immutable, and safe to share among threads.

    `names` are the stored columns that it reads. An attribute hides the id or key of the same name.
    """

    def __init__(self, text: str, schema: pa.Schema, parameters: Parameters = NO_PARAMETERS) -> None:
        self._text, self._schema, self._scope = text, schema, Scope()
        # The key comes first, and so gives way.
        self._by_name = {name.lower(): name for name in schema.names}
        self._terms: dict[str | None, Term] = {}
        with self._explained():
            sql = Translator(text, parameters, self._scope, self._column).condition()
        # Unlike a bare expression, a CASE stops at the first part of an AND that fails.
        self._sql = f"SELECT CASE WHEN {sql} THEN true ELSE false END FROM piece"
        self._values = self._scope.bound_in(sql)
        self._test = self._scope.tests.get(sql)
        self.names = [name for name in self._terms if name is not None]
        self.uses_id = None in self._terms

    @property
    def is_plain(self) -> bool:
        """Whether Arrow judges it, and not DuckDB."""
        return self._test is not None

    def passes(
        self, ids: IntArray, columns: Mapping[str, pa.Array], only: NDArray[np.bool_] | None = None
    ) -> NDArray[np.bool_]:
        """Whether each row passes, or each of those marked in `only`. An absent column is null."""
        inputs = {"id": arrow_integers(ids) if self.uses_id else pa.nulls(len(ids))}
        for name, term in self._terms.items():
            if name is None:
                inputs[term.sql] = inputs["id"]
            elif not term.literal:
                kind = self._schema.field(name).type
                values = converted(columns[name], kind) if name in columns else pa.nulls(len(ids), kind)
                is_ready = term.type in ("VARCHAR", "BIGINT", "BOOLEAN")
                inputs[term.sql] = (
                    values if is_ready else without_nan(converted(values, with_leaves(kind, _for_duckdb)))
                )
                if term.stored:
                    inputs[term.stored[0]] = values.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        if self._test is not None:
            verdicts = self._test(inputs)
            passes = fixed_bytes(verdicts).view(np.bool_)
            passes = passes & validity(verdicts) if verdicts.null_count else passes
            return passes if only is None else passes[only]
        rows = pa.Table.from_arrays(list(inputs.values()), list(inputs))
        with self._explained():
            return self._verdicts(rows if only is None else rows.take(arrow_integers(only.nonzero()[0])))

    def _verdicts(self, rows: pa.Table) -> NDArray[np.bool_]:
        """In pieces of bounded work, which bounds both memory and the wait for Ctrl-C."""
        size = sum(column.nbytes for column in rows.columns if _has_length(column.type))
        if self._scope.work.of(len(rows), size) > MOST_WORK + _FREE_COPIES * size:
            if len(rows) < 2:
                raise too_much_work()
            half = len(rows) // 2
            return np.concatenate([self._verdicts(rows[:half]), self._verdicts(rows[half:])])
        with session() as connection:
            (passes,) = (
                connection.register("piece", rows).execute(self._sql, self._values).fetchnumpy().values()
            )
        return np.asarray(passes)

    def _column(self, given: str) -> Term:
        name = self._by_name.get(given.lower())
        if name is None and given.lower() != "id":
            raise ConditionError(f"no attribute is named {given!r}")
        if name not in self._terms:
            self._terms[name] = self._input(self._schema.field(name) if name else _ID)
        return self._terms[name]

    def _input(self, field: pa.Field) -> Term:
        if pa.types.is_null(field.type):
            return self._scope.literal(NULL)
        term = self._scope.input(_sql_type(field.type), COLUMN if _has_length(field.type) else SCALAR)
        term.order, term.is_float32 = categories(field), set(_float_bits(field.type)) == {32}
        if pa.types.is_temporal(field.type):
            term.stored = (self._scope.input("BIGINT").sql, stored_scale(field.type))
        kind = "BIGINT" if term.stored else term.type or ""
        if term.stored or plain.TYPES.get(kind) == _for_duckdb(field.type):
            self._scope.plain_inputs[term.compared] = kind
            self._scope.tested(term, plain.flag(term.sql) if kind == "BOOLEAN" else None)
        return term

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ConditionError, RecursionError, UnicodeError) as error:
            reason = (
                "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rstrip(".!")
            )
            names = ["id"] * ("id" not in self._by_name) + list(self._by_name.values())[:50]
            raise InvalidInputError(
                f"Cannot use where={self._text[:200]!r}: {reason}. Give one SQL condition on the row "
                f"({', '.join(names)}), with text in single quotes."
            ) from None


@lru_cache(maxsize=64)
def compile_condition(text: str, encoded_schema: str, parameters: Parameters) -> Condition:
    """The condition for this text and these values, translated once."""
    return Condition(text, decode(encoded_schema), parameters)


def _has_length(kind: pa.DataType) -> bool:
    return not pa.types.is_primitive(kind) and not pa.types.is_decimal(kind)


def _float_bits(kind: pa.DataType) -> Iterator[int]:
    if pa.types.is_floating(kind):
        yield kind.bit_width
    for number in range(kind.num_fields):
        yield from _float_bits(kind.field(number).type)


def _for_duckdb(kind: pa.DataType) -> pa.DataType:
    """Beside a float32, DuckDB would round every number to one. It reads no decimal of 256 bits."""
    if pa.types.is_decimal(kind) and kind.precision <= DECIMAL_DIGITS:
        return pa.decimal128(kind.precision, kind.scale)
    return pa.float64() if pa.types.is_floating(kind) else kind


@lru_cache(maxsize=256)
def _sql_type(kind: pa.DataType) -> str:
    empty = pa.Table.from_arrays([pa.nulls(0, with_leaves(kind, _for_duckdb))], ["value"])
    with session() as connection:
        return str(connection.from_arrow(empty).types[0])
