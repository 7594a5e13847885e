"""What an index writes can be read back."""

import numpy as np
import pyarrow as pa
import pytest

import engine
from engine.formats import open_source
from engine.formats.output import RESULT_FORMATS, ROW_FORMATS, open_results
from engine.formats.output.results import TABLE_FORMATS

ROWS = np.array([[3, 4], [6, 8], [4, 3]], np.float32)
LABELS = {
    "ids": [9, 2**53 + 1, 0],
    "keys": ["007", '\0=a,"b"\n1,2,"3', "2020-01-02"],
    "attributes": {"zip": ["01", None, "NA"], "n": [1, None, 2**60], "f": [0.1, 1e300, None]},
}


def contents(path):
    with engine.open(path) as index:
        table = index.search([0, 0], k=3).to_arrow()
        return table.to_pydict(), index.get(table["id"].to_pylist()).tolist()


@pytest.mark.parametrize("suffix", [*ROW_FORMATS, "csv.gz", "jsonl.gz", "ndjson", "pq", "feather"])
def test_an_index_is_built_again_from_its_export(run, suffix):
    table = suffix in TABLE_FORMATS or suffix not in ROW_FORMATS
    engine.build("a.idx", ROWS / 7 if table else ROWS, **LABELS if table else {}).close()
    run(f"export a.idx rows.{suffix}")
    run(f"build rows.{suffix} b.idx {'--id-column id --key-column key --attributes zip,n,f' * table}")
    assert contents("b.idx") == contents("a.idx")


@pytest.mark.parametrize("suffix", [*RESULT_FORMATS, "bin"])
def test_results_are_read_back(run, suffix):
    engine.build("a.idx", ROWS).close()
    run(f"query a.idx --vector 6,8 -k 3 --output hits.{suffix}")
    source = open_source(f"hits.{suffix}", columns="id" if suffix in TABLE_FORMATS else None)
    assert next(source.chunks()).vectors.reshape(-1).tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("metric", "distances"),
    [
        ("euclidean", [0, 25, 29]),
        ("sqeuclidean", [0, 25, 29]),
        ("inner_product", [100, 50, 48]),
        ("cosine", [0, 0, 0.08]),
        ("manhattan", [0, 7, 7]),
    ],
)
def test_ground_truth_has_the_distances_of_diskann(run, metric, distances):
    with engine.build("a.idx", ROWS, metric=metric) as index, open_results("a.gt", k=3, queries=1) as file:
        file.write(index.search([6, 8], k=3).to_arrow())
    run("query a.idx --vector 6,8 -k 3 --output a.ibin")
    for path in ("a.gt", "a.ibin"):
        assert np.fromfile(path, "<f4", offset=20) == pytest.approx(distances, abs=1e-7)


def test_a_notebook_shows_a_time_beyond_the_year_9999():
    times = pa.table({"t": pa.array([0, 0, 253402300800], pa.timestamp("s"))})
    with engine.build("a.idx", ROWS, attributes=times) as index:
        assert "<td>10000-01-01T00:00:00" in index.search([4, 3], k=1)._repr_html_()
