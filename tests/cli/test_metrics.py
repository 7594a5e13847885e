"""A metric's parameters, and a function."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import engine


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ("--metric minkowski --metric-param p=3", {"p": 3}),
        ("--metric-param period=40,7,inf", {"period": [40, 7, np.inf]}),
        ("--metric mahalanobis --metric-param VI=matrix.npy", {"VI": (np.eye(3) + 1).tolist()}),
    ],
)
def test_parameters_reach_the_index(run, points, options, parameters):
    np.save("matrix.npy", np.eye(3) + 1)
    run(f"build points.npy built.idx {options}")
    run(f"create empty.idx --dimensions 3 {options}")
    assert (
        engine.open("built.idx").info.metric_params
        == engine.open("empty.idx").info.metric_params
        == parameters
    )
    assert "Infinity" not in run("info built.idx --json").out


def test_a_function_goes_before_any_command(run, points):
    Path("mine.py").write_text("import numpy as np\n\ndef taxi(a, b):\n    return np.abs(a - b).sum()\n")
    assert "--tree vptree" in run("--function mine.py:taxi build points.npy taxi.idx", 1).err
    run("--function mine.py:taxi build points.npy taxi.idx --tree vptree")
    found = run("--function mine.py:taxi query taxi.idx --vector 1.5,2,3 -k 4").column("distance", float)
    assert found == sorted(cdist([[1.5, 2, 3]], points, "cityblock")[0])[:4]
    assert "--function FILE.py:NAME" in run("query taxi.idx --vector 1,2,3", 1).err
    assert "ok" in run("verify taxi.idx").out


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("build points.npy bad.idx --metric-param 3", "NAME=VALUE"),
        ("build points.npy bad.idx --metric-param p=3", "--metric-param has 'p', but euclidean takes"),
        ("--function absent.py:f info bad.idx", "no file 'absent.py'"),
        ("--function mine.py:g info bad.idx", "no function 'g'"),
        ("--function mine.py:f build points.npy bad.idx --metric cosine", "does not go with --metric"),
    ],
)
def test_misuse(run, points, line, complaint):
    Path("mine.py").write_text("f = max\n")
    done = run(line, None)
    assert done.status and complaint in done.err and not Path("bad.idx").exists()
