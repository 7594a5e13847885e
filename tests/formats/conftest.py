from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from engine.formats import open_source
from engine.settings import STORED_TYPES


@pytest.fixture
def read():
    """Read a whole input, checking what every chunk promises."""

    def read(data, **options):
        source = open_source(data, **options)
        chunks = list(source.chunks())
        for chunk in chunks:
            vectors = chunk.vectors
            assert type(vectors) is np.ndarray
            assert vectors.flags.c_contiguous and vectors.flags.aligned and vectors.dtype.isnative
            assert vectors.dtype == source.dtype and vectors.dtype.name in STORED_TYPES
            assert vectors.shape == (len(chunk.row_numbers), source.dimensions)
        first = chunks[0]
        vectors = np.concatenate([chunk.vectors for chunk in chunks])
        assert source.rows in (None, len(vectors))
        return SimpleNamespace(
            source=source,
            chunks=chunks,
            vectors=vectors,
            rows=vectors.tolist(),
            numbers=[int(number) for chunk in chunks for number in chunk.row_numbers],
            ids=None if first.ids is None else [int(id) for chunk in chunks for id in chunk.ids],
            keys=None if first.keys is None else [key for chunk in chunks for key in chunk.keys.to_pylist()],
            attributes=None
            if first.attributes is None
            else pa.concat_tables(chunk.attributes for chunk in chunks).to_pydict(),
        )

    return read


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save
