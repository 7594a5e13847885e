"""Plain conditions, judged by Arrow: columns beside literals, joined by AND, OR and NOT.

A call of DuckDB costs as much as a whole search, and an application makes one for each part, value and
change. The translation has already fitted each literal to its column, so only the comparison is left.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from engine.attributes.buffers import fixed_array, offsets_of, string_array

Test = Callable[[Mapping[str, pa.Array]], pa.Array]
"""Gives true, false or null for each row of a condition's inputs."""

TYPES = {"VARCHAR": pa.string(), "BOOLEAN": pa.bool_(), "DOUBLE": pa.float64()} | {
    prefix + name: pa.type_for_alias(f"{prefix.lower()}int{bits}")
    for name, bits in {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64}.items()
    for prefix in ("", "U")
}
"""Those that Arrow compares as DuckDB does."""

_COMPARISONS = {"=": pc.equal, "<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}
_JOINTS = {"AND": pc.and_kleene, "OR": pc.or_kleene}
_UNKNOWN = pa.nulls(1, pa.bool_())[0]


def _values(texts: Sequence[str], kind: str) -> pa.Array:
    if pa.types.is_integer(TYPES[kind]):
        return fixed_array(TYPES[kind], np.array(list(map(int, texts)), str(TYPES[kind])).view(np.uint8))
    encoded = [text.encode() for text in texts]
    offsets = offsets_of(np.array(list(map(len, encoded))))
    values = string_array(pa.string(), offsets, np.frombuffer(b"".join(encoded), np.uint8))
    return values if kind == "VARCHAR" else values.cast(TYPES[kind])


def comparison(name: str, operator: str, text: str, kind: str) -> Test | None:
    if operator not in _COMPARISONS:
        return None
    compare, value = _COMPARISONS[operator], _values([text], kind)[0]
    return lambda inputs: compare(inputs[name], value)


def membership(name: str, texts: Sequence[str], kind: str) -> Test | None:
    if kind == "DOUBLE":  # Arrow's hash tells 0.0 from -0.0.
        return None
    values = _values(texts, kind)

    def test(inputs: Mapping[str, pa.Array]) -> pa.Array:
        column = inputs[name]
        found = pc.is_in(column if column.type == values.type else column.cast(values.type), values)
        return pc.if_else(column.is_valid(), found, _UNKNOWN) if column.null_count else found

    return test


def flag(name: str) -> Test:
    return lambda inputs: inputs[name]


def is_null(name: str) -> Test:
    return lambda inputs: inputs[name].is_null()


def negation(test: Test | None) -> Test | None:
    return None if test is None else lambda inputs: pc.invert(test(inputs))


def joined(word: str, tests: Sequence[Test | None]) -> Test | None:
    known = [test for test in tests if test is not None]
    if len(known) < len(tests):
        return None
    return lambda inputs: reduce(_JOINTS[word], (test(inputs) for test in known))
