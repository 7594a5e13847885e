import numpy as np
import pyarrow as pa
import pytest

from engine.attributes.schema import assemble, encode, schema_of, widen
from engine.conditions.condition import compile_condition
from engine.conditions.literals import parameters


def passing_rows(columns, where, **params):
    """The numbers of the rows that pass, with no index around them."""
    given = pa.table(columns)
    schema = widen(pa.schema([]), False, False, schema_of(given))
    batch = assemble(schema, len(given), None, given)
    condition = compile_condition(where, encode(schema), parameters(params))
    stored = dict(zip(schema.names, batch.columns, strict=True))
    return condition.passes(np.arange(len(given)), stored).nonzero()[0].tolist()


@pytest.fixture
def rows():
    return passing_rows
