import numpy as np
import pytest

import engine
from engine import InvalidInputError
from tests.checks import joined

ROWS = np.random.default_rng(0).normal(size=(60, 3))


@pytest.mark.parametrize(
    ("rows", "metric", "params", "message"),
    [
        (ROWS, "minkowski", {"p": 0.5}, "from 1 up"),
        (ROWS, "minkowski", {"p": np.nan}, "from 1 up"),
        (ROWS, "minkowski", {"p": "3"}, "from 1 up"),
        (ROWS, "minkowski", {"w": [1, 2, 3]}, "'w', but minkowski takes only 'p'"),
        (ROWS, "minkowski", [3], "must be a dict"),
        (ROWS, "cosine", {"p": 3}, "takes none"),
        (ROWS, None, {"period": [1, 2]}, "each of the 3 columns"),
        (ROWS, None, {"period": [1, 0, 2]}, "period must"),
        (ROWS, None, {"period": -np.inf}, "period must"),
        (ROWS, "mahalanobis", {"VI": np.eye(2)}, "3 × 3"),
        (ROWS, "mahalanobis", {"VI": np.diag([1, np.inf, 1])}, "finite"),
        (ROWS, "mahalanobis", {"VI": np.diag([1, -1, 1])}, "positive semi-definite"),
        (ROWS, "mahalanobis", {"VI": 1 - np.eye(3)}, "positive semi-definite"),
        (ROWS[:3], "mahalanobis", None, "too few"),
        (ROWS[:0], "mahalanobis", None, "too few"),
        (ROWS * [1, 0, 1] + 0.1, "mahalanobis", None, "no inverse"),
        (ROWS @ [[1, 0, 1], [0, 1, 1], [0, 0, 0]], "mahalanobis", None, "no inverse"),
        (ROWS * 1e140, "mahalanobis", None, "rescale"),
        (np.ones((2, 1025)), "mahalanobis", None, "at most 1,024"),
        (np.vstack([ROWS, [[0.1] * 3]]), "correlation", None, "row 60 is constant"),
        (ROWS[:, :1], "correlation", None, "two columns"),
        (ROWS, "jaccard", None, "packbits"),
        (ROWS, "periodic", None, "metric must be"),
        (ROWS, "function", None, "metric must be"),
    ],
)
def test_what_has_no_meaning_is_refused_and_leaves_nothing(tmp_path, rows, metric, params, message):
    with pytest.raises(InvalidInputError, match=message):
        engine.build(tmp_path / "rows.idx", rows, metric=metric, metric_params=params)
    assert not list(tmp_path.iterdir())


def test_a_constant_query_has_no_correlation(build):
    with pytest.raises(InvalidInputError, match="query row 1 is constant"):
        build(ROWS, metric="correlation").search(np.array([[1, 2, 3], [0.1, 0.1, 0.1]]))


def test_create_compares_the_parameters_of_an_index_that_exists(tmp_path):
    options = {"metric": "minkowski", "metric_params": {"p": 3}, "exist_ok": True}
    for _ in range(2):
        assert engine.create(tmp_path / "rows.idx", 3, **options).info.metric_params == {"p": 3}
    with pytest.raises(InvalidInputError, match=r"metric_params=\{'p': 3.0\}"):
        engine.create(tmp_path / "rows.idx", 3, **options | {"metric_params": {"p": 4}})


def test_a_join_needs_the_same_parameters_for_each_named_column(build):
    left = build({"x": [0.5], "y": [0.5]}, metric_params={"period": [4, 9]})
    columns = {"y": [8.5], "x": [0.5]}
    assert joined(left.join(2, build(columns, metric_params={"period": [9, 4]})))[2].tolist() == [1]
    for params in ({"period": [4, 9]}, None):
        with pytest.raises(InvalidInputError, match="same metric_params"):
            left.join(2, build(columns, metric_params=params))
